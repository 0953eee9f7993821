"""How one case is cut into blocks: how small they get, and where each tensor's part lies."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._ops.cuts import Follows
from ampcheck._ops.registry import Attrs, Fold, Inputs, Op, Shapes, apply_rule, result_shape
from ampcheck._tensors import OUT, input_name

Region = tuple[slice, ...]

# An uncut input is read again for each block. Halving stops before the total work grows by these
# factors: the first for blocks of up to _MODERATE times the usual size, the second for larger ones.
_MODERATE, _REREADS_IF_MODERATE, _REREADS = 16, 2.1, 8


@dataclass(frozen=True)
class Cuts:
    # The case, after the op's `cut_as`.
    op: Op
    inputs: Inputs
    attrs: Attrs
    extent: Shape  # the axes that are cut: the result's, or for a fold the first input's
    follows: Mapping[str, Follows]  # by input and output
    outputs: Mapping[str, Array]  # placeholders
    fold: Fold | None = None
    scratch: int = 0  # the elements of the largest intermediate, if that can dwarf the rest

    @property
    def axes(self) -> frozenset[int]:
        """Every axis of the extent that can be cut."""
        return self.axes_of(*self.inputs)

    def region_of(self, tensor: str, region: Region) -> Region:
        """The part of an input, a gradient or an output that lies in a region of the extent."""
        follows = self.follows[input_name(tensor)]
        return tuple(slice(None) if at is None else region[at] for at in follows)

    def axes_of(self, *tensors: str) -> frozenset[int]:
        return frozenset(at for name in tensors for at in self.follows[name] if at is not None)

    def share_of(self, region: Region) -> float:
        return math.prod(
            len(range(n)[span]) / n for n, span in zip(self.extent, region, strict=True)
        )

    def regions(self, axes: Collection[int], size: int) -> Iterator[Region]:
        """The blocks of a cut along these axes, in row-major order."""
        lengths, _ = self.block_extent(axes, size)
        starts = (range(0, max(n, 1), step) for n, step in zip(self.extent, lengths, strict=True))
        for corner in itertools.product(*starts):
            yield tuple(slice(at, at + step) for at, step in zip(corner, lengths, strict=True))

    def block_extent(self, axes: Collection[int], size: int) -> tuple[Shape, int]:
        """A block's extent and element count, from repeatedly halving the axis that saves most."""
        extent = tuple(max(n, 1) for n in self.extent)
        first = dict(itertools.islice(self.outputs.items(), 1))
        shapes = {name: x.shape for name, x in {**self.inputs, **first}.items()}

        def elements(lengths: Shape) -> int:
            return self.scratch * math.prod(lengths) // math.prod(extent) + sum(
                math.prod(_shape_within(lengths, shape, self.follows[name]))
                for name, shape in shapes.items()
            )

        lengths = extent
        while elements(lengths) > size:
            halved = [
                (*lengths[:at], -(-lengths[at] // 2), *lengths[at + 1 :])
                for at in sorted(axes)
                if lengths[at] > 1
            ]
            # Of cuts that save about as much, the first axis keeps the blocks contiguous.
            least = min(map(elements, halved), default=0)
            best = next((each for each in halved if elements(each) <= 1.1 * least), None)
            if best is None:
                break
            most = _REREADS_IF_MODERATE if elements(lengths) <= _MODERATE * size else _REREADS
            if elements(best) * math.prod(extent) / math.prod(best) > most * elements(extent):
                break
            lengths = best
        return lengths, elements(lengths)

    def inputs_in(self, region: Region) -> dict[str, Array]:
        return {name: part_of(x, self.region_of(name, region)) for name, x in self.inputs.items()}

    def with_extent(self, extent: Shape) -> "Cuts":
        """The same cuts, with the outputs and the intermediate of a case of this extent."""
        outputs = {
            name: _placeholder(_shape_within(extent, x.shape, self.follows[name]), x.dtype)
            for name, x in self.outputs.items()
        }
        scratch = self.scratch * math.prod(extent) // max(math.prod(self.extent), 1)
        return replace(self, extent=extent, outputs=outputs, scratch=scratch)


def cuts_of(op: Op, inputs: Inputs, attrs: Attrs) -> Cuts | None:
    if op.cut_as and (equivalent := op.cut_as(inputs, attrs)):
        return cuts_of(*equivalent)
    shapes = {name: x.shape for name, x in inputs.items()}
    out = result_shape(op, shapes, attrs)
    outputs = dict.fromkeys(op.outputs, _placeholder(out))
    if math.prod(out) == 1 and op.fold and (fold := op.fold(op, inputs, attrs)):
        extent = next(iter(shapes.values()))
        axes = tuple(range(min(map(len, shapes.values()))))
        follows = {name: _padded(axes, shape) for name, shape in shapes.items()}
        return Cuts(op, inputs, attrs, extent, follows | {OUT: _padded((), out)}, outputs, fold)
    found = apply_rule(functools.partial(op.cut, out), op, shapes, attrs) if op.cut and out else {}
    follows = {name: _padded(found.get(name, ()), shape) for name, shape in shapes.items()}
    if all(at is None for each in follows.values() for at in each):
        return None
    follows |= dict.fromkeys(outputs, tuple(range(len(out))))
    return Cuts(op, inputs, attrs, out, follows, outputs, None, scratch_size(op, shapes, attrs))


def _placeholder(shape: Shape, dtype: Any = np.float64) -> Array:
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _shape_within(extent: Shape, shape: Shape, follows: Follows) -> Shape:
    """A tensor's shape in a case of another extent."""
    return tuple(n if at is None else extent[at] for n, at in zip(shape, follows, strict=True))


def scratch_size(op: Op, shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(apply_rule(op.scratch, op, shapes, attrs)) if op.scratch else 0


def _padded(follows: Follows, shape: Shape) -> Follows:
    return (*follows, *[None] * (len(shape) - len(follows)))


def part_of(array: Array, region: Region) -> Array:
    return array[region] if region else array  # a 0-d array must stay an array
