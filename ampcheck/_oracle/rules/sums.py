"""Accumulations: sums, running sums and scattered sums."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ampcheck._formats import Array, Shape
from ampcheck._oracle.primitive import Primitive, linear
from ampcheck._oracle.rules.movement import concatenate, concrete_key, positions
from ampcheck._oracle.traced import Traced, Untraceable, apply, as_traced, call, handles
from ampcheck._oracle.values import Provenance

_accumulation = functools.partial(Primitive, marks=Provenance.SUM)


def as_rows(x: Any, axis: Any, keepdims: bool) -> tuple[Any, Shape]:
    """x with the reduced axes merged into a last one, and the shape of the reduction's result."""
    reduced = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = [each for each in range(x.ndim) if each not in reduced]
    outer = tuple(x.shape[each] for each in kept)
    length = math.prod(x.shape[each] for each in reduced)
    rows = x.transpose([*kept, *sorted(reduced)]).reshape((*outer, length))
    ones = tuple(1 if each in reduced else size for each, size in enumerate(x.shape))
    return rows, ones if keepdims else outer


def require_float(dtype: Any) -> None:
    """A formula may ask for a wide accumulator, which it has anyway, but for no narrow one."""
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise Untraceable(f"computing in {np.dtype(dtype)} cannot be traced")


def _relative_drift(rows: Array) -> tuple[Array, Array]:
    """A sequential fp32 sum's running error relative to the running Σ|terms|, and that sum."""
    terms = rows.astype(np.float32)
    drift = np.abs(np.cumsum(terms, axis=-1) - np.cumsum(terms, axis=-1, dtype=np.float64))
    mass = np.cumsum(np.abs(rows), axis=-1)
    return drift / mass, mass


def _running_error(start: Array, rows: Array) -> Array:
    """The signed error of one fp32 accumulator, before the first term and after each."""
    first = np.broadcast_to(start, rows.shape[:-1])[..., None]
    terms = np.concatenate([first, rows], axis=-1)
    return np.asarray(np.cumsum(terms, axis=-1) - np.cumsum(terms, axis=-1, dtype=np.float64))


def _running_drift(rows: Array) -> Array:
    """The worst share so far counts, because the kernel's order of terms need not be ours."""
    share, mass = _relative_drift(rows)
    return np.asarray(np.fmax.accumulate(share, axis=-1) * mass)


def _total(rows: Traced, divisor: int | None = None) -> Traced:
    """Sums the last axis. Frameworks divide a mean before they store it, so that is one step."""
    length = rows.shape[-1]

    def divided(values: Any) -> Any:
        return values if divisor is None else values / float(divisor)

    def compute(xp: Any, a: Any) -> Any:
        # NumPy sums pairwise only along a contiguous axis.
        return divided(xp.sum(xp.ascontiguousarray(a), axis=-1))

    def pullback(g: Any, y: Any, a: Any) -> Any:
        return np.broadcast_to(np.expand_dims(divided(g), -1), a.shape)

    def drift(a: Array) -> Any:
        share, mass = _relative_drift(a)
        worst, whole = (np.fmax.reduce(each, axis=-1, initial=0) for each in (share, mass))
        return divided(worst * whole)

    def sequential(start: Array, a: Array) -> Any:
        return divided(_running_error(start * (divisor or 1), a)[..., -1])

    roundings = 0 if length == 1 else 1 if divisor is None else 2
    step = _accumulation(
        compute, [pullback], linear, roundings, terms=length, drift=drift, sequential=sequential
    )
    return apply(step, rows)


@handles("sum")
def _sum(x: Traced, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    require_float(dtype)
    rows, shape = as_rows(x, axis, keepdims)
    return _total(rows).reshape(shape)


@handles("mean")
def _mean(x: Traced, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    require_float(dtype)
    rows, shape = as_rows(x if x.dtype.kind == "f" else x * 1.0, axis, keepdims)
    return _total(rows, divisor=rows.shape[-1]).reshape(shape)


@handles("hypot.reduce")
def _euclidean_norm(x: Traced, axis: Any = 0, keepdims: bool = False) -> Any:
    """The Euclidean norm as one step, which is how frameworks with a norm kernel round it."""
    rows, shape = as_rows(x, axis, keepdims)
    step = _accumulation(
        lambda xp, a: xp.sqrt(xp.sum(xp.square(a.astype(np.float64)), axis=-1)),
        [lambda g, y, a: np.expand_dims(g, -1) * (a / np.expand_dims(y, -1))],
        linear,  # the triangle inequality
        terms=rows.shape[-1],
    )
    return apply(step, rows).reshape(shape)


@handles("cumsum")
def _cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    require_float(dtype)
    if axis is None:
        x, axis = x.ravel(), 0
    rows = np.moveaxis(x, axis, -1)
    step = _accumulation(
        # Libraries scan with one accumulator, which drifts in fp32.
        lambda xp, a: xp.cumsum(a, axis=-1, dtype=np.float64 if a.dtype.kind == "f" else None),
        [lambda g, y, a: np.flip(np.cumsum(np.flip(g, -1), axis=-1), -1)],
        linear,
        terms=np.arange(1, rows.shape[-1] + 1),
        drift=_running_drift,
        sequential=lambda _, a: _running_error(np.zeros((), np.float32), a)[..., 1:],
    )
    return call("moveaxis", apply(step, rows), -1, axis)


@handles("scatter_add")
def _scatter_add(terms: Traced, where: Array, shape: Shape) -> Traced:
    """Zeros of `shape`, with each term added at its flat position."""
    size = math.prod(shape)
    counts = np.bincount(where.ravel(), minlength=size).reshape(shape)

    def scattered(xp: Any, a: Any, accumulator: type, start: Any = None) -> Any:
        totals = xp.zeros(size, accumulator)
        if start is not None:
            totals += np.ravel(start)
        xp.add.at(totals, xp.asarray(where.ravel()), a.ravel().astype(accumulator))
        return totals.reshape(shape)

    def sequential(start: Array, a: Array) -> Any:
        return scattered(np, a, np.float32, start) - scattered(np, a, np.float64, start)

    step = _accumulation(
        # A scatter has one accumulator per target and, on a GPU, no fixed order. float64 keeps
        # both out of the result.
        lambda xp, a: scattered(xp, a, np.float64),
        [lambda g, y, a: np.take(g, where)],
        linear,
        roundings=int(counts.max(initial=0) > 1),
        terms=counts,
        drift=lambda a: np.abs(sequential(np.zeros((), np.float32), a)),
        sequential=sequential,
    )
    return apply(step, terms)


@handles("add.at")
def _add_at(target: Any, key: Any, values: Any) -> None:
    _, terms = as_traced(Traced.writable(target), values)
    where = np.asarray(positions(target)[concrete_key(key)])
    # What the target holds is one more term of each sum.
    every_term = concatenate([target, np.broadcast_to(terms, where.shape)], axis=None)
    target.node = _scatter_add(every_term, np.append(positions(target), where), target.shape).node
