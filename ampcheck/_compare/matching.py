"""Decides which tensors are a comparison's inputs, where the kernel gets each, and what is lost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ampcheck._compare.flatten import Binding, Stored, Target, rebound_tensors, views_among
from ampcheck._compare.inventory import (
    Inventory,
    has_known_dtype,
    is_judgeable,
    role_of,
    viewed_tensors,
    weight_of,
)
from ampcheck._compare.pairing import Pair, Role, Weight, pair_up, spare, unrelated
from ampcheck._compare.reach import Found, Reach, Slot
from ampcheck._compare.scalars import Numbers, Settable
from ampcheck._compare.watch import Effects
from ampcheck._errors import InputError
from ampcheck._precision import unknown_dtype
from ampcheck._results import Reason, Verdict
from ampcheck._search.domains import is_computed
from ampcheck._tensors import gradient_name, mutated_name
from ampcheck._torch.tensors import name_of

_NO_WEIGHT = Verdict.of(
    Reason.NO_COUNTERPART,
    "The kernel has no parameter of this name or with these values, so its gradient was not "
    "checked. Give both the same parameters, or pass them as arguments.",
)
_NO_STATE = Verdict.of(
    Reason.NO_COUNTERPART,
    "The reference changes this, and the kernel has nothing of its name and size, so the update "
    "was not checked. Use the same name, or pass it as an argument.",
)
_OPAQUE = Verdict.of(
    Reason.NO_COUNTERPART,
    "It is complex, sparse or of a subclass with its own ops, so its gradient or update was not "
    "checked. Pass a plain tensor.",
)
_FROZEN = Verdict.of(
    Reason.NO_COUNTERPART,
    "The kernel's own requires no gradient, so none was checked. Have both or neither require one.",
)
_IN_BACKWARD = Verdict.of(
    Reason.NO_COUNTERPART,
    "The reference changes this in its backward pass, where only gradients are checked. Compare "
    "two functions that call backward() themselves.",
)
_UNREACHED = Verdict.of(
    Reason.NO_COUNTERPART,
    "The reference changes or trains a tensor of this shape, and what holds it was not found, so "
    "that was not checked. Pass it as an argument.",
)


@dataclass(frozen=True)
class Match:
    ours: Binding
    theirs: Binding
    varied: frozenset[str]  # the inputs that are no arguments, and may still get other values
    writable: tuple[str, ...]  # those that the reference replaces, or writes in backward
    gaps: dict[str, Verdict]  # by row
    pairs: list[Pair]
    unpaired: list[Weight]
    unrelated: list[str]  # learned weights, in whose place the kernel has others
    differing: list[str]  # constants, for which the kernel has others of the same name
    unread: set[str]  # by the reference
    rigid: set[str]  # the inputs that can have no other shape
    own_lengths: set[int]  # of the kernel's tensors that are no inputs
    numbers: Numbers  # the kernel's
    settable: Settable

    @property
    def inputs(self) -> dict[str, Target | None]:
        """By the reference's name, where each goes in the kernel."""
        names = (each.name for each in self.ours.targets if each)
        return dict(zip(names, self.theirs.targets, strict=True))


def match(reference: Reach, effects: Effects, kernel: Inventory, guess: bool = False) -> Match:
    """`guess` is for a kernel that was written to have the reference's weights, in their order."""
    used, moved = _used(reference, effects), set(map(id, rebound_tensors(effects.stored)))
    rebound = [name for name, each in used.items() if id(each.tensor) in moved]
    changed = {*effects.written, *rebound}
    roles = {name: role_of(x, name in changed) for name, x in used.items() if is_judgeable(x)}
    targets: dict[str, Target | None] = {
        name: Target(kernel.shared[name])
        for name, role in roles.items()
        if name in kernel.shared
        # What only the kernel uses may be its scratch memory.
        if role is not Role.OTHER or name in effects.read or used[name].place.is_argument
    }
    idle = {name for name, each in used.items() if _is_idle_counter(each)}
    own = (name for name in roles if name not in kernel.shared and not (guess and name in idle))
    ours = [_weight(name, used[name], roles[name]) for name in own]
    pairs = _pairs(reference, ours, kernel, guess)
    others = {each.name: each for each in kernel.weights}
    for each in pairs:
        targets[each.ours] = Target(
            each.theirs, True, each.transposed, others[each.theirs].is_trained
        )
    unpaired = [each for each in ours if each.name not in targets]
    if guess and not spare(kernel.weights, pairs):
        # A parameter for which the kernel has nothing that could stand is varied like the rest.
        targets |= {each.name: None for each in unpaired if each.role is Role.LEARNED}
    targets = {name: targets[name] for name in used if name in targets}
    lost = {name: x for name, x in used.items() if name not in targets and name not in idle}
    stored, their_stored, unmatched = _stored(reference, effects.stored, targets, kernel)
    has_own_state = effects.has_caches or len(stored) < len(effects.stored)
    has_own_state |= bool(effects.written & lost.keys())
    traits = has_own_state, effects.has_results_on_host
    constants = [x for x in unpaired if x.is_computed or x.role in (Role.BUFFER, Role.OTHER)]
    constants = [x for x in constants if x.name in others]
    gaps = dict(_gaps(lost, effects)) | dict.fromkeys(map(mutated_name, unmatched), _NO_STATE)
    for name, target in targets.items() if torch.is_grad_enabled() else ():
        if target and not target.is_trained and used[name].tensor.requires_grad:
            gaps[gradient_name(name)] = _FROZEN
    return Match(
        ours=Binding(tuple(map(Target, targets)), stored, *traits),
        theirs=Binding(tuple(targets.values()), their_stored, *traits),
        varied=frozenset(name for name in targets if roles[name] is not Role.OTHER),
        writable=(*rebound, *effects.written_in_backward),
        gaps=gaps,
        pairs=pairs,
        unread=used.keys() - effects.read,
        rigid=viewed_tensors(reference) | set(_rigid(ours, targets, kernel)),
        own_lengths={
            n
            for name in others.keys() - {x.theirs for x in pairs}
            for n in others[name].values.shape
        },
        numbers=kernel.numbers,
        settable=Settable.of(reference, kernel.numbers),
        unpaired=unpaired,
        unrelated=unrelated(ours, kernel.weights, pairs),
        differing=[each.name for each in constants if each.digest != others[each.name].digest],
    )


def _weight(name: str, found: Found, role: Role) -> Weight:
    """A frozen parameter may well be a table, which the kernel has to get right itself."""
    weight = weight_of(name, found, role)
    is_frozen = role is Role.LEARNED and not weight.is_trained
    return replace(weight, is_computed=is_frozen and is_computed(weight.values))


def _pairs(reference: Reach, ours: list[Weight], kernel: Inventory, guess: bool) -> list[Pair]:
    """A tensor's `.grad` goes where that tensor goes."""
    tensors = ((x.name, reference.tensors[x.name]) for x in ours)
    owners = {name: x.gradient_of for name, x in tensors}
    attributes = set(kernel.gradients.values())
    theirs = [each for each in kernel.weights if each.name not in attributes]
    found = pair_up([each for each in ours if owners[each.name] is None], theirs, guess)
    paired, own = {each.ours: each for each in found}, {each.name for each in kernel.weights}
    for name, owner in owners.items():
        pair = None if owner is None else paired.get(reference.name_of(owner))
        if pair and (other := kernel.gradients.get(pair.theirs, "")) in own:
            found.append(replace(pair, ours=name, theirs=other))
    return found


def _rigid(
    ours: list[Weight], targets: Mapping[str, Target | None], kernel: Inventory
) -> Iterator[str]:
    """The inputs of which the kernel holds a view, or which it holds in another shape or layout."""
    shapes, others = (
        {x.name: x.values.shape for x in ours},
        {x.name: x.values for x in kernel.weights},
    )
    for name, target in targets.items():
        if not target or target.name in kernel.viewed:
            yield name
        elif target.is_own:
            own, shape = others[target.name], shapes[name][:: -1 if target.transposed else 1]
            yield from [name] * (own.shape != shape or not own.flags.c_contiguous)


def _used(reference: Reach, effects: Effects) -> dict[str, Found]:
    """The arguments, and all in a module or container of which the reference reads something.

    Other inputs may take it to another expert. A mere view of another tensor follows that one.
    """
    groups = {reference.tensors[name].group for name in effects.read}
    found = {n: x for n, x in reference.tensors.items() if x.place.is_argument or x.group in groups}
    for name, each in found.items():
        if each.place.is_argument:
            _require_dense(name, each.tensor)
    own = {
        id(x.tensor)
        for x in found.values()
        if x.place.is_argument or (x.is_learned and x.tensor.is_leaf)
    }
    tensors = [each.tensor for each in found.values()]
    views = views_among(tensors, lambda x: id(x) not in own, lambda x: id(x) in own)
    following = {id(view) for view, _ in views}
    return {name: each for name, each in found.items() if id(each.tensor) not in following}


def _require_dense(name: str, x: Any) -> None:
    if x.layout is not torch.strided or x.is_meta or x.is_nested:
        raise InputError(f"{name} is a sparse, nested or meta tensor. Pass a dense one.")
    if not has_known_dtype(x):
        raise InputError(unknown_dtype(name, name_of(x.dtype)))


def _is_idle_counter(found: Found) -> bool:
    """A batch norm's count of its calls, where nothing reads it. Fused kernels keep none."""
    is_counter = found.is_declared and found.slot[1] == "num_batches_tracked"
    return is_counter and getattr(found.place.through[-2].owner, "momentum", None) is not None


def _stored(
    reference: Reach, slots: list[Slot], targets: Mapping[str, Target | None], kernel: Inventory
) -> tuple[Stored, Stored, list[str]]:
    """Where each side stores its results, and the labels of those that the kernel does not."""
    numbers = {holder: number for number, holder in enumerate(reference.holders)}
    given = {id(reference.tensors[name].tensor): target for name, target in targets.items()}
    ours, theirs, unmatched = [], [], []
    for holder, key in slots:
        label, place = reference.slot_label(holder, key), reference.holders[holder]
        # A number that only the reference's code knows counts its calls.
        is_number = type(holder.saved.get(key)) in (int, float, bool) and not place.is_argument
        is_known = not is_number or key in kernel.keys
        if numbers[holder] in kernel.common and is_known:
            slot = kernel.common[numbers[holder]], key
        elif target := given.get(id(holder.saved.get(key))):
            slot = kernel.slots[target.name]
        elif kernel.has(owner := reference.label(place), key, isinstance(holder.owner, list)):
            slot = kernel.holders[owner], key
        else:
            unmatched += [label] * (not is_number)
            continue
        ours.append((label, numbers[holder], key))
        theirs.append((label, *slot))
    return tuple(ours), tuple(theirs), unmatched


def _gaps(lost: Mapping[str, Found], effects: Effects) -> Iterator[tuple[str, Verdict]]:
    """The rows for the reference's tensors that the kernel is not given."""
    for name, each in lost.items():
        if each.tensor.requires_grad and name in effects.read and torch.is_grad_enabled():
            yield gradient_name(name), _NO_WEIGHT if is_judgeable(each) else _OPAQUE
        if name in effects.written:
            yield mutated_name(name), _NO_STATE if is_judgeable(each) else _OPAQUE
    for name in sorted(effects.written_in_backward):
        yield mutated_name(name), _IN_BACKWARD
    for shape in effects.unreached_lost:
        yield f"tensor:{shape}", _UNREACHED
