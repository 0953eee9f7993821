"""NumPy functions that are compositions of others, and so need no rules of their own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._oracle.rules.elementwise import truth
from ampcheck._oracle.rules.sums import as_rows, require_float
from ampcheck._oracle.traced import HANDLERS, Traced, call, concrete, constant, handles


def _copy(x: Traced) -> Traced:
    return Traced(x.arithmetic, x.node)


@handles("astype")
def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    kind = np.dtype(dtype).kind
    if kind == "b":
        return truth(x)
    if kind in "iu":
        return concrete(x).astype(dtype)
    require_float(dtype)
    if x.dtype.kind != "f":
        return np.where(x, 1.0, 0.0) if x.dtype == bool else x * 1.0
    return call("as_float32", x) if np.dtype(dtype) == np.float32 else _copy(x)


@handles("full_like")
def _full_like(x: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    shape = x.shape if shape is None else shape
    if isinstance(fill_value, Traced):
        return np.broadcast_to(fill_value, shape)
    return constant(x.arithmetic, np.full(shape, fill_value, dtype or x.dtype))


@handles("clip")
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@handles("round", "around")
def _round(x: Any, decimals: int = 0) -> Any:
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


@handles("nan_to_num")
def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if (posinf is None or neginf is None) and np.isinf(concrete(x)).any():
        return call("nan_to_num of inf without posinf and neginf")  # the default is per dtype
    if posinf is not None and neginf is not None:
        x = np.where(np.isinf(x), np.where(x > 0, posinf, neginf), x)
    return np.where(np.isnan(x), nan, x)


@handles("var")
def _var(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = None,
) -> Any:
    rows, shape = as_rows(x, axis, keepdims)
    count = rows.shape[-1]
    freedom = count - float(ddof if correction is None else correction)
    # The deviations sum to zero, so no gradient flows through the mean. Customary backward kernels
    # leave that path out, and with it a chance for the mean's rounding to cancel.
    deviations = rows - rows.mean(axis=-1, dtype=dtype, keepdims=True).detached()
    biased = np.mean(np.square(deviations), axis=-1).reshape(shape)
    return biased if freedom == count else biased * (count / freedom if freedom > 0 else math.inf)


@handles("prod")
def _prod(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    rows, shape = as_rows(x, axis, keepdims)
    while rows.shape[-1] != 1:
        if rows.shape[-1] % 2 or not rows.shape[-1]:
            rows = np.concatenate([rows, np.ones((*rows.shape[:-1], 1))], axis=-1)
        else:
            rows = rows[..., ::2] * rows[..., 1::2]
    return rows.reshape(shape)


def _scan(combine: Callable[[Any, Any], Any], x: Any, axis: int | None = 0) -> Any:
    """Every prefix's combination, in log2(n) rounds."""
    if axis is None:
        x, axis = x.ravel(), 0
    rows, reach = np.moveaxis(x, axis, -1), 1
    while reach < rows.shape[-1]:
        combined = combine(rows[..., :-reach], rows[..., reach:])
        rows, reach = np.concatenate([rows[..., :reach], combined], axis=-1), 2 * reach
    return np.moveaxis(rows, -1, axis)


@handles("norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    over_matrices = (x.ndim if axis is None else np.size(axis)) > 1
    if over_matrices and ord not in (None, "fro"):
        return call(f"the matrix norm {ord!r}")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)


@handles("vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    order = float(ord)
    if math.isinf(order):
        return call("max" if order > 0 else "min", np.abs(x), axis, keepdims)
    if order == 2:
        return np.sqrt(np.sum(np.square(x), axis=axis, keepdims=keepdims))
    if order in (0, 1):
        return np.sum(np.abs(x) if order else 1.0 * (x != 0), axis=axis, keepdims=keepdims)
    return np.sum(np.abs(x) ** order, axis=axis, keepdims=keepdims) ** (1 / order)


@handles("nansum")
def _nansum(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sum(np.where(np.isnan(x), 0.0, x), axis=axis, keepdims=keepdims)


@handles("nanmean")
def _nanmean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    present = np.mean(~np.isnan(concrete(x)), axis=axis, keepdims=keepdims)
    return np.mean(np.where(np.isnan(x), 0.0, x), axis=axis, keepdims=keepdims) / present


@handles("average")
def _average(x: Any, axis: Any = None, weights: Any = None, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(x, axis=axis, keepdims=keepdims)
    if np.shape(weights) != np.shape(x):
        weights = np.expand_dims(weights, tuple(range(1, np.ndim(x) - axis % np.ndim(x))))
    total = functools.partial(np.sum, axis=axis, keepdims=keepdims)
    return total(x * weights) / total(np.broadcast_to(weights, np.shape(x)))


@handles("diff")
def _diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        x = np.delete(x, 0, axis) - np.delete(x, -1, axis)
    return x


def _bitwise(name: str, logical: str, *operands: Any) -> Any:
    if all(np.result_type(getattr(each, "dtype", each)).kind == "b" for each in operands):
        return call(logical, *operands)
    return getattr(np, name)(*map(concrete, operands))


HANDLERS.update(
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    size=lambda x, axis=None: x.size if axis is None else x.shape[axis],
    result_type=lambda *each: np.result_type(*(getattr(x, "dtype", x) for x in each)),
    copy=_copy,
    positive=_copy,
    zeros_like=lambda x, dtype=None, shape=None: _full_like(x, 0, dtype, shape),
    empty_like=lambda x, dtype=None, shape=None: _full_like(x, 0, dtype, shape),
    ones_like=lambda x, dtype=None, shape=None: _full_like(x, 1, dtype, shape),
    fabs=np.abs,
    float_power=np.power,
    reciprocal=lambda x: 1.0 / x,
    deg2rad=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    sinc=lambda x: np.where(x == 0, 1.0, np.sin(np.pi * x) / (np.pi * x)),
    heaviside=lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0.0)),
    fmax=lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.maximum(a, b))),
    fmin=lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.minimum(a, b))),
    isposinf=lambda x: np.isinf(x) & (x > 0),
    isneginf=lambda x: np.isinf(x) & (x < 0),
    std=lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs)),
    cumprod=lambda x, axis=None: _scan(np.multiply, x, axis),
    trace=lambda x, offset=0, axis1=0, axis2=1: np.diagonal(x, offset, axis1, axis2).sum(-1),
    diag=lambda x: np.diagonal(x) if x.ndim == 2 else np.where(np.eye(x.size) > 0, x, 0.0),
    minimum=lambda a, b: -np.maximum(np.negative(a), np.negative(b)),
    tril=lambda x, k=0: np.where(np.tril(np.ones(x.shape[-2:], bool), k), x, 0.0),
    triu=lambda x, k=0: np.where(np.tril(np.ones(x.shape[-2:], bool), k - 1), 0.0, x),
    vecdot=lambda a, b, axis=-1: np.sum(a * b, axis=axis),
    matrix_transpose=lambda x: x.mT,
    append=lambda x, values, axis=None: np.concatenate([x, values], axis),
)
_LOGIC = {"invert": "not", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
for _name, _logic in _LOGIC.items():
    HANDLERS[_name] = functools.partial(_bitwise, _name, f"logical_{_logic}")
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
for _ufunc, _reduction in _REDUCTIONS.items():
    HANDLERS[f"{_ufunc}.reduce"] = functools.partial(call, _reduction, axis=0)
for _combine in (np.multiply, np.maximum, np.minimum, np.logaddexp):
    HANDLERS[f"{_combine.__name__}.accumulate"] = functools.partial(_scan, _combine)
HANDLERS["add.accumulate"] = functools.partial(call, "cumsum", axis=0)
