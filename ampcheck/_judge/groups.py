"""The groups of elements whose errors are pooled: the whole, slices, rows, runs and tiles."""

import functools
import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Shape

_MOST_GROUPS = 2**14  # of one partition, which bounds the memory
_TILE = 128  # elements


@dataclass(frozen=True)
class Partition:
    """Cuts a tensor into boxes, which are numbered in row-major order from `first`."""

    widths: Shape
    counts: Shape
    first: int

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + math.prod(self.counts))

    def numbers(self, corner: Shape, shape: Shape) -> Array:
        """Of the boxes that a block touches."""
        along = (
            np.arange(at // width, (at + n - 1) // width + 1)
            for at, n, width in zip(corner, shape, self.widths, strict=True)
        )
        return np.asarray(self.first + np.ravel_multi_index(np.ix_(*along), self.counts).ravel())

    def sums(self, terms: Array, corner: Shape) -> Array:
        """[kinds, *block] -> [kinds, the boxes that the block touches]"""
        for axis, (at, width) in enumerate(zip(corner, self.widths, strict=True), start=1):
            length = terms.shape[axis]
            starts = [0, *range(width - at % width, length, width)] if width > 1 else range(length)
            if len(starts) == length:
                continue
            if len(starts) == 1 or not (at % width or length % width):
                terms = _in_runs(terms, axis, width)
            elif axis == terms.ndim - 1:
                terms = np.add.reduceat(terms, starts, axis)
            else:  # where `reduceat` is ten times as slow. Only the two outer boxes are cut short
                parts = np.split(terms, [starts[1], starts[-1]], axis)
                terms = np.concatenate([_in_runs(x, axis, width) for x in parts if x.size], axis)
        return terms.reshape(len(terms), -1)


def _in_runs(terms: Array, axis: int, width: int) -> Array:
    """The sums of runs of this width along an axis, or of the whole axis if it is shorter."""
    before, (length, *after) = terms.shape[:axis], terms.shape[axis:]
    # BLAS sums short runs several times as fast as NumPy does.
    ones = np.ones(min(width, length), terms.dtype)
    runs = terms.reshape(-1, len(ones), math.prod(after))
    summed = ones @ runs if runs.shape[-1] > 1 else runs[..., 0] @ ones
    return np.asarray(summed.reshape(*before, -1, *after))


@dataclass(frozen=True)
class Groups:
    """Group 0 is the whole as it is. The others pool scaled errors, and group 1 is the whole."""

    shape: Shape
    partitions: tuple[Partition, ...]
    slices: dict[int, Partition]  # by axis

    @property
    def count(self) -> int:
        return self.partitions[-1].span.stop if self.partitions else 2


@functools.lru_cache(maxsize=64)
def groups_of(shape: Shape) -> Groups:
    rank = len(shape)
    slices = {
        axis: _widened(shape, (*shape[:axis], 1, *shape[axis + 1 :]), 1)
        for axis in range(rank)
        if shape[axis] > 1
    }
    ones = (1,) * rank
    rows, runs = ((*ones[1:], *(min(n, most) for n in shape[-1:])) for most in (sys.maxsize, _TILE))
    boxes = _widened(shape, rows, 1), _widened(shape, runs, _TILE, 1), _widened(shape, ones, _TILE)
    every = dict.fromkeys([*slices.values(), *boxes])
    partitions, first = {}, 2
    for widths in (each for each in every if each != shape):
        partitions[widths] = Partition(widths, _counts(shape, widths), first)
        first = partitions[widths].span.stop
    by_axis = {axis: partitions[widths] for axis, widths in slices.items()}
    return Groups(shape, tuple(partitions.values()), by_axis)


def _counts(shape: Shape, widths: Shape) -> Shape:
    return tuple(-(-n // width) for n, width in zip(shape, widths, strict=True))


def _widened(shape: Shape, widths: Shape, least: int, first: int = 2) -> Shape:
    """Doubles the boxes until they are large and few enough, along the last `first` axes first."""

    def steps(widths: Shape) -> Iterator[Shape]:
        while open_axes := [at for at, n in enumerate(shape) if widths[at] < n]:
            yield widths
            at = min(open_axes, key=lambda at: (max(len(shape) - first - at, 0), widths[at], -at))
            widths = (*widths[:at], min(2 * widths[at], shape[at]), *widths[at + 1 :])

    def unfit(widths: Shape) -> bool:
        return math.prod(widths) < least or math.prod(_counts(shape, widths)) > _MOST_GROUPS

    return next(itertools.dropwhile(unfit, steps(widths)), shape)
