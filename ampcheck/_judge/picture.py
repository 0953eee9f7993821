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
    columns = np.arange(used.shape[1]) + (corner[last] if corner else 0)
    (down, tops), (across, lefts) = (
        np.unique(indices * cells // length, return_index=True)
        for indices, cells, length in zip(
            (rows, columns), found.shape, (height, width), strict=True
        )
    )
    bands = np.array([each.max(axis=0) for each in np.split(used, tops[1:])])
    found[np.ix_(down, across)] = np.maximum.reduceat(bands, lefts, axis=1)
    return found


def picture_of(cells: Array, shape: Shape) -> Picture:
    with np.errstate(divide="ignore"):
        levels = np.clip(np.ceil(np.log2(cells)) + 4, 0, 14)
    digits = np.where(np.isfinite(cells), levels, 15).astype(int)
    return Picture(shape, tuple("".join(f"{x:x}" for x in row) for row in digits.tolist()))
