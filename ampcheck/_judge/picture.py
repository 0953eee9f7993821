"""A small map of where in a tensor its error lies."""

import math

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._results.findings import Picture

_ROWS, _COLUMNS = 24, 64


def map_of(used: Array, corner: Shape, shape: Shape) -> Array:
    """For each cell of the whole tensor, the largest share of a budget that this block has there.

    Its columns are the last axis that is longer than 1, and its rows all the axes before that.
    """
    last = max((axis for axis, length in enumerate(shape) if length > 1), default=0)
    height, width = math.prod(shape[:last]), math.prod(shape[last:])
    found = np.zeros((min(height, _ROWS), min(width, _COLUMNS)))
    rows = np.zeros(1, np.int64)
    for axis in range(last):
        rows = (rows[:, None] * shape[axis] + corner[axis] + np.arange(used.shape[axis])).ravel()
    used = used.reshape(len(rows), -1)
    columns = np.arange(start := corner[last] if corner else 0, start + used.shape[1])
    (down, tops), (across, lefts) = (
        _cells(rows, len(found), height),
        _cells(columns, found.shape[1], width),
    )
    # NumPy is quick along the longer axis only.
    if len(rows) > len(columns):
        cells = np.maximum.reduceat(np.maximum.reduceat(used.T, tops, 1), lefts, 0).T
    else:
        cells = np.maximum.reduceat(np.maximum.reduceat(used, lefts, 1), tops, 0)
    found[down[:, None], across] = cells
    return found


def _cells(indices: Array, count: int, length: int) -> tuple[Array, Array]:
    """Of `count` cells along an axis, those that hold these indices, and where each begins."""
    edges = np.searchsorted(indices, -(-np.arange(count + 1) * length // count))
    cells = np.flatnonzero(edges[1:] > edges[:-1])
    return cells, edges[cells]


def picture_of(cells: Array, shape: Shape) -> Picture:
    with np.errstate(divide="ignore"):
        levels = np.clip(np.ceil(np.log2(cells)) + 4, 0, 14)
    digits = np.where(np.isfinite(cells), levels, 15).astype(int)
    return Picture(shape, tuple("".join(f"{x:x}" for x in row) for row in digits.tolist()))
