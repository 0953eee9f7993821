"""Cuts a large case into blocks that fit the cache. Each block is a small case of its own."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ampcheck._formats import Array, Shape
from ampcheck._ops.splits import SHARE_PARAMETERS, Follows, splits
from ampcheck._oracle.reference import Reference
from ampcheck._tensors import input_name, is_gradient

# Elements of a case's inputs and result together. Up to LARGE it is one block.
LARGE = 2**21
BLOCK = 2**18
# An input that stays whole is read again for each block. This bounds the work that adds.
_MOST_REREADING = 8

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Block:
    whole: Reference
    tensors: Sequence[str]  # those that this block has a finished part of
    follows: Mapping[str, Follows]
    region: Region  # of the result

    def region_of(self, tensor: str) -> Region:
        return self._cut(input_name(tensor)) if is_gradient(tensor) else self.region

    def reference(self) -> Reference:
        """Made anew each time, so that what it computes is freed with it."""
        whole, region = self.whole, self.region
        return dataclasses.replace(
            whole,
            inputs={name: part_of(x, self._cut(name)) for name, x in whole.inputs.items()},
            draw_cotangent=lambda _: part_of(whole.cotangent, region),
            wrt=tuple(input_name(name) for name in self.tensors if is_gradient(name)),
        )

    def _cut(self, name: str) -> Region:
        return tuple(slice(None) if at is None else self.region[at] for at in self.follows[name])


def part_of(array: Array, region: Region) -> Array:
    return array[region] if region else array  # a 0-d array must stay an array


def size_of(reference: Reference) -> int:
    out = math.prod(reference.out_shape) if reference.op.shape else 0
    return out + sum(x.size for x in reference.inputs.values())


def blocks_of(reference: Reference, tensors: Sequence[str], size: int = BLOCK) -> Iterator[Block]:
    """Between them, the blocks have each element of the tensors once."""
    shapes = {name: x.shape for name, x in reference.inputs.items()}
    follows = splits(reference.op, shapes, reference.attrs)
    # A gradient is finished only in a block that has all that its input takes part in.
    by_axes: dict[frozenset[int], list[str]] = {}
    for name in filter(is_gradient, tensors):
        by_axes.setdefault(_axes([follows[input_name(name)]]), []).append(name)
    if outputs := [name for name in tensors if not is_gradient(name)]:
        # Every block computes the outputs anyway, so they go with the finest cut.
        finest = min(
            filter(None, by_axes),
            key=lambda axes: _cuts(reference, follows, axes, size)[1],
            default=_axes(follows.values()),
        )
        by_axes.setdefault(finest, []).extend(outputs)
    for axes, names in by_axes.items():
        for region in _regions(reference, follows, axes, size):
            yield Block(reference, names, follows, region)


def sums_over_rows(block: Block) -> bool:
    """Whether the block is the gradients of parameters that all rows share."""
    shared = block.whole.op.name in SHARE_PARAMETERS and all(map(is_gradient, block.tensors))
    return shared and not any(_axes([block.follows[input_name(name)]]) for name in block.tensors)


def _regions(
    reference: Reference, follows: Mapping[str, Follows], axes: Collection[int], size: int
) -> Iterator[Region]:
    """In row-major order."""
    lengths, _ = _cuts(reference, follows, axes, size)
    starts = (
        range(0, max(n, 1), step) for n, step in zip(reference.out_shape, lengths, strict=True)
    )
    for corner in itertools.product(*starts):
        yield tuple(slice(at, at + step) for at, step in zip(corner, lengths, strict=True))


def _axes(follows: Collection[Follows]) -> frozenset[int]:
    return frozenset(at for each in follows for at in each if at is not None)


def _cuts(
    reference: Reference, follows: Mapping[str, Follows], axes: Collection[int], size: int
) -> tuple[Shape, int]:
    """The shape of a block's result, and its size. It halves the axis that saves the most."""
    out = tuple(max(n, 1) for n in reference.out_shape)

    def held(lengths: Shape) -> int:
        return math.prod(lengths) + sum(
            math.prod(
                n if at is None else lengths[at]
                for n, at in zip(x.shape, follows[name], strict=True)
            )
            for name, x in reference.inputs.items()
        )

    lengths = out
    while held(lengths) > size:
        halved = [
            (*lengths[:at], -(-lengths[at] // 2), *lengths[at + 1 :])
            for at in sorted(axes)
            if lengths[at] > 1
        ]
        # Of cuts that save about as much, the first axis keeps the blocks contiguous.
        least = min(map(held, halved), default=0)
        best = next((each for each in halved if held(each) <= 1.1 * least), None)
        if best is None or held(best) * math.prod(out) / math.prod(best) > _MOST_REREADING * held(
            out
        ):
            break
        lengths = best
    return lengths, held(lengths)
