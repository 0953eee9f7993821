"""Cuts a large case into blocks that fit the cache. Each block is a small case of its own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array
from ampcheck._oracle import partial_sums
from ampcheck._oracle.evaluate import plain_outputs
from ampcheck._oracle.probing import nearly_equal
from ampcheck._oracle.reference import Method, Reference, directly
from ampcheck._oracle.regions import Cuts, Region, part_of
from ampcheck._tensors import OUT, input_name, is_gradient

BLOCK = 2**18
# A gradient whose blocks would be this many times the usual size is added up from parts.
_OVERSIZED = 32


@dataclass(frozen=True)
class Block:
    tensors: Sequence[str]  # the outputs and gradients of which this block has final values
    regions: Mapping[str, Region]  # where each of them lies in the whole
    make: Callable[[], Reference]  # builds a new one each time, so that its results are freed


def blocks_of(
    whole: Reference, tensors: Sequence[str], size: int = BLOCK, usual: Method = directly
) -> Iterator[Block]:
    """Blocks that cover each element of the tensors once. Most are run by the `usual` method."""
    cuts = whole.cuts
    assert cuts
    if cuts.fold:
        yield from _of_fold(whole, cuts, tensors, size)
        return

    def held(axes: frozenset[int]) -> int:
        return cuts.block_extent(axes, size)[1]

    def is_summed(axes: frozenset[int]) -> bool:
        oversized = not axes or held(axes) > (size if cuts.scratch else _OVERSIZED * size)
        return oversized and 2 * held(cuts.axes) <= held(axes)

    # A gradient can be cut only along its input's axes. Along others, blocks give partial sums.
    by_axes: dict[frozenset[int], list[str]] = {}
    for name in filter(is_gradient, tensors):
        by_axes.setdefault(cuts.axes_of(input_name(name)), []).append(name)
    if outputs := [name for name in tensors if not is_gradient(name)]:
        # Every block computes the outputs anyway, so they go with the finest cut.
        unsummed = (axes for axes in by_axes if axes and not is_summed(axes))
        finest = min(unsummed, key=held, default=cuts.axes)
        by_axes.setdefault(finest, []).extend(outputs)
    # If an intermediate is far larger than the tensors, compute them all in one summed pass.
    coarsest = min(by_axes, key=len)
    if cuts.scratch and is_summed(coarsest) and all(coarsest <= axes for axes in by_axes):
        kept = dataclasses.replace(cuts, scratch=0).block_extent(coarsest, size)[1]
        by_axes = {coarsest: list(tensors)} if kept <= _OVERSIZED * size else by_axes
    for axes, names in by_axes.items():
        wrt = tuple(input_name(name) for name in names if is_gradient(name))
        method = usual
        if is_summed(axes):
            method = functools.partial(partial_sums.summed, cuts, cuts.axes - axes, size, names)
        for region in cuts.regions(axes, size):
            make = functools.partial(partial_sums.part, whole, cuts, region, wrt=wrt, method=method)
            yield Block(names, {name: cuts.region_of(name, region) for name in names}, make)


def _of_fold(whole: Reference, cuts: Cuts, tensors: Sequence[str], size: int) -> Iterator[Block]:
    """A full reduction. Its one result comes from all parts, and each gradient block needs it."""
    wrt = tuple(input_name(name) for name in tensors if is_gradient(name))
    shared = tuple(name for name in wrt if not cuts.axes_of(name))
    method = functools.partial(partial_sums.folded, cuts, size)
    top = whole.but(wrt=wrt, method=functools.partial(method, shared))
    if names := [name for name in tensors if input_name(name) in (OUT, *shared)]:
        yield Block(names, dict.fromkeys(names, ()), lambda: top)
    own = [name for name in tensors if name not in names]
    own_inputs = tuple(map(input_name, own))
    for number, region in enumerate(cuts.regions(cuts.axes, size) if own else ()):
        make = functools.partial(partial_sums.term, top, cuts, region, number, own_inputs)
        yield Block(own, {name: cuts.region_of(name, region) for name in own}, make)


def sample_of(whole: Reference) -> Reference:
    """A small case as it is, or the first block of a large one, without gradients."""
    if not (whole.is_large and (cuts := whole.cuts)):
        return whole
    region = next(cuts.regions(cuts.axes, BLOCK))
    return partial_sums.part(whole, cuts, region, wrt=())


def cuts_hold(whole: Reference, size: int = BLOCK) -> bool:
    """Whether a user's formula gives the same in blocks as whole. This runs the whole case."""
    assert whole.cuts
    cuts, true = whole.cuts, plain_outputs(whole.op, whole.inputs, whole.attrs)
    if any(x.shape != cuts.outputs[name].shape for name, x in true.items()):
        return False
    found: dict[str, Array] = {name: np.empty_like(x) for name, x in true.items()}
    forward = whole.but(op=dataclasses.replace(whole.op, differentiable=False))
    for block in blocks_of(forward, list(true), size):
        for name, estimate in block.make().tight.items():
            if name in found:
                part_of(found[name], block.regions[name])[...] = estimate.value
    return all(nearly_equal(found[name], x) for name, x in true.items())
