"""A kernel may reach the reference's weights, as by `reference.eps`, and compute with its own."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ampcheck._compare.inventory import Inventory
from ampcheck._compare.matching import Match, match
from ampcheck._compare.pairing import Role, Weight, spare
from ampcheck._compare.reach import Reach
from ampcheck._compare.watch import Effects


def match_by_use(
    reference: Reach, effects: Effects, kernel: Inventory, reads: Callable[[], set[str]]
) -> Match:
    """A case's tensor goes into just one place, so a kernel that mixes both copies fails.

    `reads` runs the kernel and names the tensors that it used. Only a doubt is worth that call.
    """
    usual = match(reference, effects, kernel)
    held = {x for x in kernel.shared if x in usual.inputs}
    held = {x for x in held if not reference.tensors[x].place.is_argument}
    free = {x.name for x in kernel.weights} - {x.theirs for x in usual.pairs}
    if not (held and free):
        return usual

    def without(names: Collection[str]) -> Match:
        holders = {kernel.slots[kernel.shared[name]][0] for name in names}
        shared = {name: x for name, x in kernel.shared.items() if name not in names}
        common = {ours: theirs for ours, theirs in kernel.common.items() if theirs not in holders}
        return match(reference, effects, replace(kernel, shared=shared, common=common))

    apart = without(held)
    copies = {x.ours: x.theirs for x in apart.pairs if x.ours in held and x.theirs in free}
    packed = {x.name for x in spare(kernel.weights, apart.pairs) if _is_declared(x)}
    if not (copies or packed):
        return usual
    # Compiled code can read a tensor unseen, so it takes the use of another to show anything.
    if not (read := reads()) & {*copies.values(), *packed}:
        return usual
    unread = {name for name in held if kernel.shared[name] not in read}
    # A weight that the kernel has merely forgotten stays an input, or that fault would not show.
    return apart if unread == held and read & packed else without(unread & copies.keys())


def _is_declared(weight: Weight) -> bool:
    """Any other tensor may be scratch memory."""
    return weight.role is not Role.OTHER
