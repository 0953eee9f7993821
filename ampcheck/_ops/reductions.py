"""Reductions over some or all axes, and scans along one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Array, Shape
from ampcheck._ops.cuts import by_other_axes
from ampcheck._ops.registry import OPS, Attrs, Axes, Fold, Inputs, Op, Tensor, Variant, op
from ampcheck._ops.shapes import Operand, along_axis, nonempty_reduction, reduction

_axis_op = functools.partial(op, cut=by_other_axes)
_ALL_AXES = {"axis": None, "keepdims": False}


def _fold_sum(op: Op, *_: Any) -> Fold:
    return Fold(op, _ALL_AXES)


def _fold_mean(total: str, count: int) -> Fold:
    return Fold(OPS[total], _ALL_AXES, lambda parts, shares: np.sum(parts) / float(count))


def _fold_nanmean(_: Op, inputs: Inputs, __: Attrs) -> Fold:
    return _fold_mean("nansum", inputs["x"].size - int(np.sum(np.isnan(inputs["x"]))))


def _prod_from_output(g: Tensor, out: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return _keep_dims(g, x, **attrs) * (_keep_dims(out, x, **attrs) / x)


def _reduction(function: Callable[..., Any], doc: str, **traits: Any) -> None:
    @_axis_op(reduction, function.__name__, doc, **traits)
    def formula(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return function(x, axis=axis, keepdims=keepdims)


def _predicate(name: str, function: Callable[[Any], Any], doc: str) -> None:
    @op(reduction, name, doc, differentiable=False)
    def formula(x: Tensor) -> Tensor:
        return function(x)


_reduction(np.sum, "Sum.", fold=_fold_sum)
_reduction(
    np.mean, "Arithmetic mean.", fold=lambda _, given, __: _fold_mean("sum", given["x"].size)
)
_reduction(np.nansum, "Sum of all but the NaNs.", fold=_fold_sum)
_reduction(np.nanmean, "Mean of all but the NaNs.", fold=_fold_nanmean)
_reduction(np.prod, "Product.", variants=(Variant(backward=_prod_from_output),))
_predicate("has_nan", lambda x: np.any(np.isnan(x)), "Whether any element is NaN.")
_predicate("has_inf", lambda x: np.any(np.isinf(x)), "Whether any element is infinite.")
_predicate("all_finite", lambda x: np.all(np.isfinite(x)), "Whether no element is NaN or infinite.")


def _moments(x: Tensor) -> Tensor:
    return np.stack([np.mean(x), np.var(x)])


def _fold_variance(op: Op, inputs: Inputs, attrs: Attrs, root: bool = False) -> Fold:
    count = inputs["x"].size

    def combine(parts: Tensor, shares: Array) -> Tensor:
        """The variance within the blocks, plus that between them."""
        means, variances = parts[:, 0], parts[:, 1]
        between = np.square(means - np.sum(means * shares))
        variance = np.sum((variances + between) * shares) * (count / (count - attrs["correction"]))
        return np.sqrt(variance) if root else variance

    return Fold(Op(op.name, _moments), {}, combine)


@_axis_op(reduction, fold=_fold_variance)
def var(
    x: Tensor, *, axis: Axes = None, correction: int | float = 1, keepdims: bool = False
) -> Tensor:
    """Variance, in two passes."""
    return np.var(x, axis=axis, ddof=correction, keepdims=keepdims)


def _keep_dims(reduced: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """A reduction's result, or its cotangent, shaped to broadcast against x."""
    return reduced if keepdims or axis is None else np.expand_dims(reduced, axis)


def _divisor(x: Tensor, axis: Axes, correction: float) -> Any:
    count = np.prod(x.shape if axis is None else np.take(x.shape, axis))
    return np.maximum(count - correction, 0.0)


def _fused_std(x: Tensor, *, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    deviations = x - np.mean(x, axis=axis, keepdims=True)
    std = np.hypot.reduce(deviations, axis, keepdims=True) / np.sqrt(_divisor(x, axis, correction))
    return std if keepdims else np.squeeze(std, axis)


def _std_from_output(g: Tensor, out: Tensor, x: Tensor, correction: float, **attrs: Any) -> Tensor:
    deviations = x - np.mean(x, axis=attrs["axis"], keepdims=True)
    slopes = 2 / _divisor(x, attrs["axis"], correction) * deviations
    return _keep_dims(g / (2 * out), x, **attrs) * slopes


_fold_std = functools.partial(_fold_variance, root=True)


@_axis_op(reduction, fold=_fold_std, variants=(Variant(_fused_std, _std_from_output),))
def std(
    x: Tensor, *, axis: Axes = None, correction: int | float = 1, keepdims: bool = False
) -> Tensor:
    """Standard deviation."""
    return np.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


def _logsumexp_from_output(g: Tensor, out: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return _keep_dims(g, x, **attrs) * np.exp(x - _keep_dims(out, x, **attrs))


def _fold_by_itself(op: Op, _: Inputs, attrs: Attrs) -> Fold:
    """For an op that gives the whole's result when it is applied to the blocks' results."""
    whole = {**attrs, **_ALL_AXES}
    return Fold(op, whole, lambda parts, shares: op.formula(parts, **whole))


@_axis_op(
    nonempty_reduction, fold=_fold_by_itself, variants=(Variant(backward=_logsumexp_from_output),)
)
def logsumexp(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x)))."""
    largest = np.max(x, axis=axis, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0.0)
    result = np.log(np.sum(np.exp(x - shift), axis=axis, keepdims=True)) + shift
    return result if keepdims else np.squeeze(result, axis)


def _fold_norm(op: Op, inputs: Inputs, attrs: Attrs) -> Fold | None:
    return _fold_by_itself(op, inputs, attrs) if 0 < attrs.get("ord", 2) < math.inf else None


@_axis_op(nonempty_reduction, fold=_fold_norm, optional=("ord",))
def vector_norm(
    x: Tensor, *, axis: Axes = None, keepdims: bool = False, ord: int | float = 2
) -> Tensor:
    """The Euclidean norm, or that of order `ord`."""
    axes = tuple(range(x.ndim)) if axis is None else axis
    return np.linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)


def _trace_shape(x: Operand) -> Shape:
    require(len(x.shape) == 2, x.name, f"{x.name} must be a matrix")
    return ()


@op(_trace_shape)
def trace(x: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    return np.trace(x)


def _cumprod_from_output(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return np.flip(np.cumsum(np.flip(g * out, axis), axis=axis), axis) / x


def _logcumsumexp_from_output(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    def part(weights: Tensor) -> Tensor:
        logs = np.flip(np.log(np.where(weights > 0, weights, 0.0)) - out, axis)
        return np.exp(x + np.flip(np.logaddexp.accumulate(logs, axis=axis), axis))

    return part(g) - part(-g)


def _scan(name: str, function: Callable[..., Any], doc: str, *backward: Any) -> None:
    @_axis_op(along_axis, name, doc, variants=tuple(Variant(backward=each) for each in backward))
    def formula(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis=axis)


_scan("cumsum", np.cumsum, "Running sum.")
_scan("cumprod", np.cumprod, "Running product.", _cumprod_from_output)
_scan("logcumsumexp", np.logaddexp.accumulate, "Running logsumexp.", _logcumsumexp_from_output)
