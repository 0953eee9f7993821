"""A quick pass for a tensor that is its true value, rounded once. No twin does better than that."""

import math
from typing import NamedTuple

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format, Shape, format_of, widen
from ampcheck._judge.groups import groups_of
from ampcheck._judge.squares import Squares
from ampcheck._oracle.bounds import FP32_ROUNDING
from ampcheck._oracle.distances import energy
from ampcheck._oracle.pytorch.averages import typical_of
from ampcheck._oracle.tuning import single_threaded_blas
from ampcheck._results import Element, Verdict

_CHUNK = 2**14  # elements, so that the arrays stay in the cache
# Of each group of elements, this many and this share may be *turned*: not the nearest value.
_FEW, _RARE = 2, 1 / 64
_MORE_ERROR = 1.01  # what those may do to the squared error of the whole


class _Chunk(NamedTuple):
    sums: tuple[float, float, float, float]  # error², exact², error·exact, and error² in ULPs
    peaks: tuple[float, float, float]  # the largest absolute, relative and ULP error
    worst: int
    far: Array  # the positions of the errors of half an ULP or more


def passed_as_ideal(got: Array, exact: Array) -> Verdict | None:
    """The pass that it would get beside any twin, less the figures that need one.

    None says nothing about it. Only the full measure can fail a tensor.
    """
    fmt = format_of(got)
    is_due = fmt and fmt.bits == 16 and got.shape == exact.shape and exact.dtype == np.float64
    if not (fmt and is_due and got.size >= thresholds.MIN_ELEMENTS):
        return None
    with np.errstate(all="ignore"), single_threaded_blas():
        return _passed(got.ravel(), exact.ravel(), got.shape, fmt)


def _passed(got: Array, exact: Array, shape: Shape, fmt: Format) -> Verdict | None:
    chunks = []
    for start in range(0, got.size, _CHUNK):
        if not (chunk := _measured(got, exact, start, fmt)):
            return None
        chunks.append(chunk)
    error, size, overlap, in_ulps = np.sum([each.sums for each in chunks], axis=0).tolist()
    # With NaN or inf there are other rules. Zeros and subnormals may make the check blind.
    if not error < fmt.unit_roundoff**2 * size < math.inf:
        return None
    far, rounding = np.concatenate([each.far for each in chunks]), error
    if len(far) and len(turned := far[widen(got[far]) != fmt.nearest(exact[far])]):
        own, true = widen(got[turned]), exact[turned]
        rounding += energy(fmt.nearest(true) - true) - energy(own - true)
        # Where most results lie on the format's grid, a few turned ones would be all the error.
        is_slight = error <= _MORE_ERROR * rounding < math.inf and in_ulps > got.size / 24
        is_near = is_slight and _are_within_fp32(own, true, typical_of(exact), fmt)
        if not (is_near and _are_scattered(turned, shape)):
            return None
    squares = Squares(got.size, error, size, overlap, rounding)
    max_abs, max_rel, max_ulp = np.max([each.peaks for each in chunks], axis=0).tolist()
    worst = max(chunks, key=lambda each: each.peaks[-1]).worst
    index = tuple(map(int, np.unravel_index(worst, shape)))
    return Verdict(
        max_abs=max_abs,
        max_rel=max_rel,
        max_ulp=max_ulp,
        rel_l2=squares.rel_l2,
        noise=squares.noise,
        gain=squares.gain,
        judged=got.size,
        unjudged=0,
        elements=(Element(index, float(got[worst]), float(exact[worst])),),
        outside=0,
        unbounded=0,
    )


def _measured(got: Array, exact: Array, start: int, fmt: Format) -> _Chunk | None:
    """None if so many are turned that the rest is not worth a look."""
    true = exact[start : start + _CHUNK]
    error = widen(got[start : start + _CHUNK])
    error -= true
    gap, ulps = np.abs(error), fmt.ulp(true)
    far = np.flatnonzero(np.divide(gap, ulps, out=ulps) >= 0.5)
    if np.count_nonzero(ulps[far] > 0.5) > _FEW + _RARE * _CHUNK:
        return None
    sums, worst = (error.dot(error), true.dot(true), error.dot(true), ulps.dot(ulps)), ulps.argmax()
    size = np.abs(true, out=error).clip(fmt.smallest_normal, np.inf, out=error)
    peaks = gap.max(), np.divide(gap, size, out=size).max(), ulps[worst]
    return _Chunk(sums, peaks, start + int(worst), start + far)


def _are_within_fp32(got: Array, exact: Array, typical: float, fmt: Format) -> bool:
    """Whether each is the rounding of a value that is no further off than every sound twin is."""
    floor = FP32_ROUNDING * np.abs(exact) + thresholds.FP32_FLOOR * typical
    low, nearest, high = fmt.nearest([exact - floor, exact, exact + floor])
    return bool(((low <= got) & (got <= high) & (nearest != exact)).all())


def _are_scattered(positions: Array, shape: Shape) -> bool:
    """Whether neither the whole nor any slice, row or tile has enough of them for a bias."""
    index = np.array(np.unravel_index(positions, shape))
    for each in groups_of(shape).partitions:
        if len(positions) > (most := _FEW + _RARE * math.prod(each.widths)):
            corners = index // np.array(each.widths)[:, None]
            if np.bincount(np.ravel_multi_index(tuple(corners), each.counts)).max() > most:
                return False
    return len(positions) <= _FEW + _RARE * math.prod(shape)
