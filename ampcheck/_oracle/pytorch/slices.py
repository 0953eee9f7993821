"""Blocks of a large tensor whose reference is in PyTorch. That runs whole, and its results are cut.

The judge keeps some twenty arrays the size of what it measures, which for logits is gigabytes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._oracle.blocks import Block
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.pytorch.reference import Arrays, TorchReference
from ampcheck._oracle.pytorch.runs import Values
from ampcheck._oracle.reference import Reference, Tensors
from ampcheck._oracle.regions import Region

_LEAST_ROWS = 16  # of a block, so that a twin's error can still be told by column


def slices_of(whole: Reference, tensors: Sequence[str], size: int) -> Iterator[Block]:
    """Blocks that cover each element once. What has ties, kinks, NaN or inf stays in one piece."""
    assert isinstance(whole, TorchReference)

    def is_cut(x: Array) -> bool:
        is_large = x.size > 2 * size and x.dtype.kind == "f"
        return is_large and not whole.choices.operands and bool(np.isfinite(x.sum()))

    cut = [name for name in tensors if is_cut(whole.tight[name].value)]
    if rest := [name for name in tensors if name not in cut]:
        yield Block(rest, dict.fromkeys(rest, ()), lambda: whole)
    for name in cut:
        for region in _regions(whole.tight[name].value.shape, size):
            make = functools.partial(_Slice, whole, name, region)
            yield Block([name], {name: region}, cast(Any, make))


def _regions(shape: Shape, size: int) -> Iterator[Region]:
    """Runs of whole rows, all about as long."""
    size = max(size, _LEAST_ROWS * shape[-1] * (len(shape) > 1))
    spans = []
    for axis, length in enumerate(shape):
        count = min(length, -(-math.prod(shape[axis:]) // size))
        edges = [length * at // count for at in range(count + 1)]
        spans.append([slice(*each) for each in itertools.pairwise(edges)])
    return itertools.product(*spans)


@dataclass(eq=False)
class _Slice:
    """Stands for the reference, to the evidence on one region of one tensor."""

    whole: TorchReference
    tensor: str
    region: Region

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def _cut(self, arrays: Mapping[str, Array]) -> Arrays:
        return {self.tensor: arrays[self.tensor][self.region]} if self.tensor in arrays else {}

    @lazy
    def tight(self) -> Tensors:
        x = self.whole.tight[self.tensor]
        return {self.tensor: x.but(value=x.value[self.region], error=x.error[self.region])}

    def twin(self, seed: int) -> Values:
        values = self.whole.twin(seed)
        return dataclasses.replace(values, tensors=self._cut(values.tensors))

    def with_rounded_operands(self, tensor: str, seed: int) -> Arrays:
        return self._cut(self.whole.with_rounded_operands(tensor, seed))

    def lost(self, gradient: str) -> Array | None:
        found = self.whole.lost(gradient)
        return None if found is None else found[self.region]

    def uncancelled(self, tensor: str) -> Array:
        return self.whole.uncancelled(tensor)[self.region]

    @property
    def terms(self) -> Arrays:
        return self._cut(self.whole.terms)

    @property
    def in_tf32(self) -> list[Arrays]:
        return list(map(self._cut, self.whole.in_tf32))

    @property
    def largest_input(self) -> tuple[int, int]:
        """With this region's share of the elements, since that tells how long a sum is."""
        size, axis = self.whole.largest_input
        own, whole = (each.tight[self.tensor].value.size for each in (self, self.whole))
        return size * own // whole, axis

    @property
    def with_flushed_inputs(self) -> "_Slice | None":
        other = cast(TorchReference | None, self.whole.with_flushed_inputs)
        return dataclasses.replace(self, whole=other) if other else None

    def with_scales_like(self, _: object) -> "_Slice":
        return self
