"""Reductions that pick elements: extremes, sorting, and any and all."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._oracle.primitive import Primitive, additive
from ampcheck._oracle.rules.elementwise import indicator, subgradient, truth
from ampcheck._oracle.rules.movement import scatter
from ampcheck._oracle.rules.sums import as_rows
from ampcheck._oracle.tie_breaking import TieBreaking
from ampcheck._oracle.traced import HANDLERS, Traced, apply, as_traced, call, concrete, handles
from ampcheck._oracle.values import Provenance


def _max_pullback(g: Any, y: Any, rows: Any) -> Any:
    """For speed, this touches only the maximal elements of each row."""
    top = concrete(y)[..., None]
    at = np.flatnonzero((concrete(rows) == top) | np.isnan(top))
    row = at // rows.shape[-1]
    ties = np.where(np.isnan(top.ravel()[row]), 1, np.bincount(row)[row])
    share = np.take(g, row)
    # A maximum that only stabilises, as in softmax, gets a cotangent of 0 within its bound.
    known = g.arithmetic.estimate(share.node.data)
    is_shift = not np.any(np.abs(known.value) > 1e-6 * known.error)
    if not (alone := ties == 1).all():
        _, even = as_traced(g, 1 / ties)
        # Between two elements, how such a cotangent is shared cannot double an error.
        matters = bool(ties.max() > 2 or not is_shift)
        part = subgradient(even, indicator(alone), 1.0, tie=matters, jumps=not is_shift)
        share = np.where(alone, share, share * part)
    return scatter(share, at, rows.shape, Provenance.NONE if is_shift else Provenance.MAXIMUM)


_MAX = Primitive(lambda xp, a: xp.max(a, axis=-1), [_max_pullback], roundings=0, selects=True)


def _reordered(picked: Any, rows: Any, pick: Callable[..., Any]) -> Any:
    """The same values, whose gradients go to the other side of each near tie."""
    breaking, data = rows.arithmetic, rows.node.data
    if not isinstance(breaking, TieBreaking):
        return picked
    # Ties among exact values are the same in every kernel, so they keep their cotangents.
    is_exact = data.error is None or not data.error.any()
    if is_exact and (breaking.nudges or not breaking.with_maxima):
        return picked
    at, values = pick(breaking.scores(data, -1)), concrete(picked)
    if breaking.order is None:
        return picked
    other = np.take_along_axis(rows, at, -1)
    nudge = (np.abs(values) + 1) / 16 * (breaking.nudges & (at != pick(data.value)))
    return np.where(np.isfinite(values), other + (picked - other).detached() + nudge, picked)


@handles("max", "amax")
def _max(x: Traced, axis: Any = None, keepdims: bool = False) -> Any:
    rows, shape = as_rows(x, axis, keepdims)
    top = apply(_MAX, rows)
    if isinstance(x.arithmetic, TieBreaking) and x.arithmetic.with_maxima:
        top = _reordered(top[..., None], rows, functools.partial(np.argmax, axis=-1, keepdims=True))
    return top.reshape(shape)


@handles("any")
def _any(x: Traced, axis: Any = None, keepdims: bool = False) -> Any:
    rows, shape = as_rows(truth(x), axis, keepdims)
    step = Primitive(lambda xp, a: xp.any(a, axis=-1), spread=lambda *_: 0.0, roundings=0)
    return apply(step, rows).reshape(shape)


def _swappable_pullback(g: Any, y: Any, rows: Any) -> Any:
    """In sorted rows, a run of equal values may get each other's cotangents."""
    values = concrete(rows)
    run = np.cumsum(np.diff(values, prepend=np.nan) != 0) - 1
    reach = np.bincount(run, np.abs(concrete(g)).ravel()) * (np.bincount(run) > 1)
    reach = reach[run].reshape(values.shape)
    _, none = as_traced(g, np.zeros(values.shape))
    return np.where(reach > 0, g + subgradient(none, -2 * reach, 2 * reach, tie=True), g)


_SWAPPABLE = Primitive(lambda xp, a: a, [_swappable_pullback], additive, roundings=0)


@handles("sort")
def _sort(x: Any, axis: int | None = -1) -> Any:
    if axis is None:
        x, axis = x.ravel(), 0
    rows = np.moveaxis(x, axis, -1)
    order = functools.partial(np.argsort, stable=True)
    ascending = apply(_SWAPPABLE, np.take_along_axis(rows, order(concrete(rows)), -1))
    return call("moveaxis", _reordered(ascending, rows, order), -1, axis)


@handles("median")
def _median(x: Traced, axis: Any = None, keepdims: bool = False) -> Any:
    rows, shape = as_rows(x, axis, keepdims)
    length = rows.shape[-1]
    middle = np.mean(_sort(rows)[..., (length - 1) // 2 : length // 2 + 1], axis=-1)
    return np.where(np.any(np.isnan(rows), axis=-1), np.nan, middle).reshape(shape)


def _on_values(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*map(concrete, args), **kwargs)


def _choose(function: Any, x: Traced, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x.arithmetic, TieBreaking):
        return _on_values(function, x, *args, **kwargs)
    at, usual = _AXES[function]
    axis = args[at] if len(args) > at else kwargs.get("axis", usual)
    stable = bool(kwargs.get("stable")) or kwargs.get("kind") in ("stable", "mergesort")
    return _on_values(function, x.arithmetic.scores(x.node.data, axis, stable), *args, **kwargs)


# Where `axis` is among the arguments after the array, and its default.
_AXES: dict[Any, tuple[int, int | None]] = {
    np.argmax: (0, None),
    np.argmin: (0, None),
    np.argsort: (0, -1),
    np.argpartition: (1, -1),
}

HANDLERS["min"] = HANDLERS["amin"] = lambda x, *args, **kwargs: -_max(-x, *args, **kwargs)
HANDLERS["all"] = lambda x, *args, **kwargs: ~_any(~truth(x), *args, **kwargs)
# Their results are indices and counts, which have neither gradient nor rounding.
for _function in _AXES:
    HANDLERS[_function.__name__] = functools.partial(_choose, _function)
for _function in (np.nonzero, np.count_nonzero, np.searchsorted):
    HANDLERS[_function.__name__] = functools.partial(_on_values, _function)
