"""Near ties: scores so close that a sound kernel may put them in either order.

An oracle runs its reference again with such scores in other orders. Each result is as right as the
first. Where one element depends on several ties, as a sum over rows does, so is any mixture.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format
from ampcheck._oracle.distances import distance
from ampcheck._oracle.lazy import lazy
from ampcheck._tensors import is_gradient

_MOST_TURNS, _MOST_TURNS_FOR_INDICES, _SHUFFLES = 32, 256, 16


@dataclass(frozen=True)
class Order:
    """A way to break ties: each run of nearly tied scores is rotated, or with a seed shuffled."""

    turn: int = 0
    seed: int = 0
    indices: bytes = b""  # or else a kernel's go first in it, or with a turn of -1 last


def ranks(
    scores: Array, error: Array, axis: int | None, order: Order, stable: bool = False
) -> tuple[Array, int]:
    """The scores' ranks along the axis in that order, and the most scores that nearly tie.

    `error` is a twin's. A stable sort leaves no choice among equal scores. Kernels differ on
    where NaN ranks, so in a row that has one, all scores tie.
    """
    x, error = (
        each.reshape(1, -1) if axis is None else np.atleast_2d(np.moveaxis(each, axis, -1))
        for each in (np.atleast_1d(scores), np.atleast_1d(error))
    )
    by_size = np.argsort(x, stable=True)
    ascending = np.take_along_axis(x, by_size, -1)
    previous = np.insert(ascending[..., :-1], 0, np.nan, axis=-1)
    equal = ascending == previous
    with np.errstate(invalid="ignore"):
        is_near = equal | (ascending - previous <= _margin(ascending, error))
    is_near[..., 1:] |= np.isnan(ascending[..., -1:])
    starts = ~is_near.ravel()
    if stable:
        group = np.cumsum(starts) - 1
        starts |= (np.bincount(group, ~starts & ~equal.ravel()) == 0)[group]
    group = np.cumsum(starts) - 1
    first, count = np.flatnonzero(starts)[group], np.bincount(group)[group]
    places = first + (np.arange(x.size) - first + order.turn) % count
    if order.seed:
        places = np.lexsort((np.random.default_rng(order.seed).random(x.size), group))
    wanted = np.frombuffer(order.indices, np.int64)
    if wanted.size and wanted.size % (x.size // x.shape[-1]) == 0:
        at = 0 if axis is None or scores.ndim < 2 else axis % scores.ndim
        wanted = wanted.reshape(*x.shape[:at], -1, *x.shape[at:-1]).clip(0, x.shape[-1] - 1)
        wanted, key = np.moveaxis(wanted, at, -1), np.full(x.shape, np.inf)
        np.put_along_axis(key, wanted, np.arange(wanted.shape[-1]), -1)
        key = order.turn * np.take_along_axis(key, by_size, -1).ravel()
        places = np.argsort(np.lexsort((key, group)))
    found = np.empty(x.shape)
    np.put_along_axis(found, by_size, places.reshape(x.shape) % x.shape[-1], -1)
    if axis is None or scores.ndim < 2:
        return found.reshape(scores.shape), int(count.max())
    return np.moveaxis(found, -1, axis), int(count.max())


def _margin(ascending: Array, error: Array) -> Array:
    worst = np.abs(error).max(-1, keepdims=True)
    size = np.abs(np.nan_to_num(ascending, posinf=0, neginf=0)) * error.any()
    # The twin may be lucky in one row.
    margin = thresholds.NEAR_TIE * np.maximum(worst, np.median(worst))
    return np.asarray(margin + thresholds.NEAR_TIE_IN_FP32 * size)


class TieBreaks:
    """A reference's tensors under each order. A run is made when it is first needed."""

    def __init__(
        self,
        plain: Mapping[str, Array],
        run: Callable[[Order], Mapping[str, Array]],
        most_tied: int,
        format_of: Callable[[str], Format],
    ) -> None:
        self._plain, self._run, self._format_of = plain, run, format_of
        self._most_tied = most_tied
        self._changes: dict[Order, dict[str, tuple[Array, Array]]] = {}

    @lazy
    def changed(self) -> dict[str, Array]:
        """By tensor, the elements that follow from a near tie, for the tensors that have any."""
        found: dict[str, Array] = {}
        for order in self._rotations(3):
            for name, (at, _) in self._changes_in(order).items():
                found.setdefault(name, np.zeros(self._plain[name].shape, bool)).flat[at] = True
        return found

    def nearest(
        self, tensor: str, got: Array, outside: Array, room_of: Callable[[Array], Array]
    ) -> tuple[Array, Array, Array]:
        """The right answer that is nearest to `got`, the room around it, and where it holds."""
        plain, fmt = self._plain[tensor].astype(np.float64), self._format_of(tensor)
        best, low, high = plain.copy(), plain.copy(), plain.copy()
        sums, values, mixed = _Sums(plain), [plain[outside]], np.zeros(outside.sum(), bool)
        gap, pending = _distance(got, plain, fmt), outside
        is_integer = self._plain[tensor].dtype.kind != "f"
        turns = _MOST_TURNS_FOR_INDICES if is_integer else _MOST_TURNS
        # Thousands of scores may tie, so the kernel's own indices are tried as an order too.
        own = [Order(turn, 0, got.astype(np.int64).tobytes()) for turn in (1, -1) if is_integer]

        for order, run in self._runs(tensor, plain, [*own, *self._rotations(turns)]):
            if order.seed:
                mixed |= ~np.any(np.isclose(values, run[outside], 1e-6, 0, equal_nan=True), axis=0)
            elif not order.indices:
                values.append(run[outside])
            new = _distance(got, run, fmt)
            best, gap = np.where(new < gap, run, best), np.minimum(new, gap)
            low, high = np.fmin(low, run), np.fmax(high, run)
            room = room_of(best)
            sums.add(run)
            refused = sums.broken_by(got, low, high, room, slack=0 if is_integer else 1 / 8)
            if not (pending := outside & ((gap > room) | refused)).any():
                break
        if pending.any():
            # Tied elements may share a gradient, and the sampled mixtures are not all there are.
            between, reach = np.full(plain.shape, is_gradient(tensor)), np.zeros(plain.shape)
            is_index = np.diff(np.sort(values[1:], axis=0), axis=0).all(axis=0)
            mixed &= ~(is_index & is_integer & (turns < self._most_tied))
            between[outside] |= mixed
            reach[outside] = (high - low)[outside] * mixed
            inside = np.fmin(np.fmax(got, low - reach), high + reach)
            best = np.where(between & (_distance(got, inside, fmt) < gap), inside, best)
        is_tied = (low < high) | self.changed.get(tensor, False)
        return best, room_of(best), np.asarray(is_tied & ~refused)

    def _rotations(self, most: int) -> list[Order]:
        """By 0, 1, -1, 2 and so on. With enough of them, each score gets to each place."""
        return [Order((n + 1) // 2 * (n % 2 or -1)) for n in range(min(most, self._most_tied))]

    def _runs(self, tensor: str, plain: Array, first: list[Order]) -> Iterator[tuple[Order, Array]]:
        for order in first + [Order(seed=seed + 1) for seed in range(_SHUFFLES)]:
            at, values = self._changes_in(order).get(tensor, ([], []))
            run = plain.copy()
            run.flat[at] = values
            yield order, run

    def _changes_in(self, order: Order) -> dict[str, tuple[Array, Array]]:
        """By tensor, the flat positions that differ from the plain run, and their values."""
        if order not in self._changes:
            self._changes[order] = {}
            for name, x in self._run(order).items():
                plain = self._plain.get(name)
                # A shape may depend on the data. The kernel's must be that of the plain run.
                if plain is not None and x.shape == plain.shape:
                    at = np.flatnonzero(_differ(plain, x, self._format_of(name)))
                    self._changes[order] |= {name: (at, x.flat[at])} if len(at) else {}
        return self._changes[order]


class _Sums:
    """The sums along an axis that are the same in every order, as if one of two ties is kept."""

    def __init__(self, plain: Array) -> None:
        last_two = [(-2, -1)] * (plain.ndim > 2)  # as in a pooling window
        self._plain, self._axes = _countable(plain), [*range(plain.ndim), *last_two]
        self._steady: list[Array | bool] = [True] * len(self._axes)

    def add(self, run: Array) -> None:
        change = _countable(run) - self._plain
        for at, axis in enumerate(self._axes):
            total, size = (x.sum(axis, keepdims=True) for x in (change, np.abs(change)))
            self._steady[at] &= np.abs(total) <= 1e-9 * size

    def broken_by(self, got: Array, low: Array, high: Array, room: Array, slack: float) -> Array:
        span = np.abs(_countable(high) - _countable(low))
        change, room = (np.where(span > 0, x, 0) for x in (_countable(got) - self._plain, room))
        broken = np.zeros(got.shape, bool)
        for steady, axis in zip(self._steady, self._axes, strict=True):
            most = span.max(axis, keepdims=True, initial=0) * slack + room.sum(axis, keepdims=True)
            broken |= steady & (np.abs(change.sum(axis, keepdims=True)) > most)
        return broken


def _countable(x: Array) -> Array:
    """With the imaginary unit for NaN and inf, so that a sum counts them."""
    return np.where(np.isfinite(x), x, 1j)


def _distance(got: Array, value: Array, fmt: Format) -> Array:
    return distance(got.ravel(), value.ravel(), fmt).reshape(got.shape)


def _differ(one: Array, other: Array, fmt: Format) -> Array:
    """By enough to matter beside a rounding."""
    if one.dtype.kind != "f":
        return np.asarray(one != other)
    with np.errstate(all="ignore"):
        size = np.abs(one[np.isfinite(one)]).sum() / max(one.size, 1)
        is_near = np.abs(one - other) <= fmt.ulp(one) / 8 + 1e-9 * size
    return np.asarray(~(is_near | (one == other) | (np.isnan(one) & np.isnan(other))))
