"""A quick pass for a tensor that is its true value rounded once, or else is its twin's result.

The full measure passes these too, and costs ten times as much.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format, Shape, binade_of, format_of, same_bits, widen
from ampcheck._judge.groups import groups_of
from ampcheck._judge.squares import Squares
from ampcheck._oracle.bounds import FP32_ROUNDING
from ampcheck._oracle.distances import energy
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.pytorch.averages import typical_of
from ampcheck._oracle.tuning import single_threaded_blas
from ampcheck._results import Element, Verdict

_CHUNK = 2**15  # elements, so that the arrays stay in the cache
# Of each group of elements, this many and this share may be *turned*: rounded to another value.
_FEW, _RARE = 2, 1 / 64
_MORE_ERROR = 1.01  # what those may do to the squared error of the whole
_MOST_NOISE = 4.0  # of a twin that is taken at its word

Room = Callable[[Array], Array]  # from flat positions, the errors that fp32 may leave there


def passed_quickly(
    got: Array, exact: Array, twin: Array | None = None, room: Room | None = None
) -> Verdict | None:
    """The pass that the full measure would give, less the figures on how sharp that is.

    None says nothing about the tensor. `twin` is as it was before its last rounding. `room` is
    for a sum, whose errors are beyond the floor of every twin.
    """
    fmt = format_of(got)
    is_due = fmt and fmt.bits == 16 and got.shape == exact.shape and exact.dtype.kind == "f"
    if not (fmt and is_due and got.size >= thresholds.MIN_ELEMENTS):
        return None
    with np.errstate(all="ignore"), single_threaded_blas():
        tensor = _Tensor(got.ravel(), exact.ravel(), got.shape, fmt)
        is_twins = twin is not None and tensor.is_like(twin.ravel())
        return tensor.verdict() if is_twins or tensor.is_ideal(room) else None


class _Chunk(NamedTuple):
    sums: tuple[float, float, float]  # error², exact² and error·exact
    peaks: tuple[float, float, float]  # the largest absolute, relative and ULP error
    worst: int
    far: Array  # the positions of the errors of half an ULP or more
    beyond: int  # how many of those are more, if it is the first


class _Turned(NamedTuple):
    """The elements that are not the nearest value."""

    at: Array
    got: Array
    exact: Array
    nearest: Array


@dataclass
class _Tensor:
    got: Array  # flat, like `exact`
    exact: Array
    shape: Shape
    format: Format

    def is_ideal(self, room: Room | None) -> bool:
        """Whether it is the true value rounded once, but for a few errors of fp32's size."""
        if self._first.beyond > _FEW + _RARE * _CHUNK or not self._is_sharp:
            return False
        if not len(self._turned.at):
            return True
        at, got, true, nearest = self._turned
        # Where most results lie on the format's grid, a few turned ones would be all the error.
        is_slight = self._squares.error <= _MORE_ERROR * self._squares.rounding < math.inf
        if not (is_slight and np.mean(np.minimum(self._in_ulps(), 0.5) ** 2) > 1 / 24):
            return False
        floor = FP32_ROUNDING * np.abs(true) + thresholds.FP32_FLOOR * self._typical
        floor += (more := room(at) if room else 0)
        # A value on the grid is mostly one that no step has rounded.
        may_err = (nearest != true) | (more > 0)
        low, high = self.format.nearest([true - floor, true + floor])
        is_near = ((low <= got) & (got <= high) & may_err).all()
        return bool(is_near) and _are_scattered(at, self.shape)

    def is_like(self, twin: Array) -> bool:
        """Whether it is the twin's result, bit for bit, and that is near the truth."""
        if not (same_bits(self.got, twin.astype(self.got.dtype)) and self._is_sharp):
            return False
        # Where the twin is far off it is no standard, as when its terms cancel.
        _, got, true, _ = self._turned
        most = thresholds.GROSS_ERROR * np.maximum(np.abs(true), self._typical)
        is_decent = self._squares.error <= _MOST_NOISE**2 * self._squares.rounding < math.inf
        return is_decent and bool((np.abs(got - true) <= most).all())

    def verdict(self) -> Verdict:
        max_abs, max_rel, max_ulp = map(max, zip(*(x.peaks for x in self._chunks), strict=True))
        worst, squares = max(self._chunks, key=lambda each: each.peaks[-1]).worst, self._squares
        index = tuple(map(int, np.unravel_index(worst, self.shape)))
        return Verdict(
            max_abs=float(max_abs),
            max_rel=float(max_rel),
            max_ulp=float(max_ulp),
            rel_l2=squares.rel_l2,
            noise=squares.noise,
            gain=squares.gain,
            judged=squares.count,
            unjudged=0,
            elements=(Element(index, float(self.got[worst]), float(self.exact[worst])),),
            unbounded=0,
        )

    def _in_ulps(self) -> Array:
        """A sample of its errors."""
        some, true = (widen(x[:: x.size // 2048 | 1]) for x in (self.got, self.exact))
        return np.asarray(np.abs(some - true) / self.format.ulp(true))

    @property
    def _is_sharp(self) -> bool:
        """With NaN or inf there are other rules. Zeros and subnormals may make the check blind."""
        error, size, _ = self._sums
        return error < self.format.unit_roundoff**2 * size < math.inf

    @lazy
    def _typical(self) -> float:
        return typical_of(self.exact)

    @lazy
    def _turned(self) -> _Turned:
        far = np.concatenate([each.far for each in self._chunks])
        got, true = (widen(x.take(far)) for x in (self.got, self.exact))
        kept = np.flatnonzero(got != (nearest := self.format.nearest(true)))
        return _Turned(*(x.take(kept) for x in (far, got, true, nearest)))

    @lazy
    def _squares(self) -> Squares:
        (error, size, overlap), (_, got, true, nearest) = self._sums, self._turned
        rounding = error + (energy(nearest - true) - energy(got - true))
        return Squares(self.got.size, error, size, overlap, rounding)

    @lazy
    def _sums(self) -> list[float]:
        return [float(sum(x)) for x in zip(*(each.sums for each in self._chunks), strict=True)]

    @lazy
    def _first(self) -> _Chunk:
        return self._chunk(0)

    @lazy
    def _chunks(self) -> list[_Chunk]:
        return [self._first, *map(self._chunk, range(_CHUNK, self.got.size, _CHUNK))]

    def _chunk(self, start: int) -> _Chunk:
        """The figures of the elements from `start` on. It spares every pass that it can."""
        at, fmt = slice(start, start + _CHUNK), self.format
        error, size, binade = self._memory[:, : len(self.got[at])]
        error[:], size[:] = self.got[at], self.exact[at]
        error -= size
        sums = error.dot(error), size.dot(size), error.dot(size)
        gap = np.abs(error, out=error)
        np.maximum(np.abs(size, out=size), fmt.smallest_normal, out=size)
        # In these, half an ULP is the unit roundoff.
        steps = np.divide(gap, binade_of(size, binade), out=binade)
        (far,), worst = (steps >= fmt.unit_roundoff).nonzero(), int(steps.argmax())
        shares, ulps = np.divide(gap, size, out=size), steps[worst] / (2 * fmt.unit_roundoff)
        peaks = gap[gap.argmax()], shares[shares.argmax()], ulps
        beyond = 0 if start else int(np.count_nonzero(steps[far] > fmt.unit_roundoff))
        return _Chunk(sums, peaks, start + worst, start + far, beyond)

    @lazy
    def _memory(self) -> Array:
        return np.empty((3, min(self.got.size, _CHUNK)))


def _are_scattered(positions: Array, shape: Shape) -> bool:
    """Whether neither the whole nor any slice, row or tile has enough of them for a bias."""
    if len(positions) > _FEW + _RARE * math.prod(shape):
        return False
    index = np.array(np.unravel_index(positions, shape))
    for each in groups_of(shape).partitions:
        if len(positions) > (most := _FEW + _RARE * math.prod(each.widths)):
            corners = index // np.array(each.widths)[:, None]
            if np.bincount(np.ravel_multi_index(tuple(corners), each.counts)).max() > most:
                return False
    return True
