"""Averages over a tensor's neighbouring or similar elements."""

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array

_SEGMENT = 32  # neighbouring elements
_NEIGHBOURS = np.ones(5)
_SIGNS = np.tile(np.random.default_rng(0).choice([-1.0, 1.0], 8191), 16)


def smoothed(variance: Array, exact: Array, counted: Array | None) -> Array:
    """A few runs say little of one element. So it is fitted by binade, by row and by column."""
    few = thresholds.MIN_ELEMENTS
    if variance.size < few or (counted is not None and not counted.any()):
        return variance
    binades = np.ascontiguousarray(exact).view(np.int64) >> 52
    binades &= 0x7FF
    if counted is not None:
        binades[~counted] = 0x7FF
    sums = np.bincount(binades.ravel(), variance.ravel(), 0x800)
    counts = np.bincount(binades.ravel(), minlength=0x800)
    # A sparse binade borrows from its nearest neighbours that have elements.
    filled = np.flatnonzero(counts[:-1] > 0)
    sums, counts = sums[filled], counts[filled]
    own, near = sums / counts, [np.convolve(x, _NEIGHBOURS)[2:-2] for x in (sums, counts)]
    by_binade = np.full(0x800, 1e-300)
    by_binade[filled] += np.where(counts < 2 * few, np.maximum(own, near[0] / near[1]), own)
    fitted = by_binade.take(binades, mode="wrap")  # which skips the check of the bounds
    for axes in (-1, tuple(range(exact.ndim - 1))) if exact.ndim > 1 else ():
        total = (variance / fitted).sum(axes, keepdims=True)
        count = exact.size // total.size if counted is None else counted.sum(axes, keepdims=True)
        fitted *= (total + few / 4) / (count + few / 4)  # a short row stays near the rest
    return np.asarray(fitted)


def typical_of(x: Array) -> float:
    """The median magnitude, without zeros, NaN and inf."""
    sample = np.abs(x.ravel()[:: x.size // 4096 | 1])
    sample = sample[(sample > 0) & (sample < np.inf)]
    sample.sort()  # several times as quick as np.median
    return float(sample[(n - 1) // 2] + sample[n // 2]) / 2 if (n := sample.size) else 0.0


def typical_by_row(matrix: Array) -> Array:
    """The median magnitude of each row, from a sample of its elements."""
    sample = np.abs(matrix[:, :: matrix.shape[1] // 32 | 1])
    sample.sort()
    return sample[:, sample.shape[1] // 2]


def locally(x: Array) -> Array:
    """For each element, the root mean square of a run of its neighbours."""
    starts = np.arange(0, max(x.size - _SEGMENT, 0) + 1, _SEGMENT)
    lengths = np.diff(starts, append=x.size)
    means = np.add.reduceat(np.square(x).ravel(), starts) / lengths
    return np.repeat(np.sqrt(means), lengths).reshape(x.shape)


def by_row(x: Array) -> Array:
    """For each element, its row's mean square as a multiple of the whole's."""
    rows = np.mean(np.square(x), axis=-1 if x.ndim else None, keepdims=True)
    return np.broadcast_to(rows / (rows.mean() or 1), x.shape)


def signs(count: int) -> Array:
    return _SIGNS[:count] if count <= len(_SIGNS) else np.resize(_SIGNS, count)
