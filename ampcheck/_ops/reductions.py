"""Reductions over some or all axes, and scans along one."""

from typing import Any

import numpy as np

from ampcheck._formats import Shape
from ampcheck._ops.registry import Axes, Tensor, Variant, op
from ampcheck._ops.shapes import Operand, along_axis, filled_reduction, reduction, require


@op(reduction)
def sum_(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Sum."""
    return np.sum(x, axis=axis, keepdims=keepdims)


@op(reduction)
def mean(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Arithmetic mean."""
    return np.mean(x, axis=axis, keepdims=keepdims)


@op(reduction)
def var(
    x: Tensor, *, axis: Axes = None, correction: int | float = 1, keepdims: bool = False
) -> Tensor:
    """Variance, in two passes."""
    return np.var(x, axis=axis, ddof=correction, keepdims=keepdims)


def _unreduced(reduced: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """A reduction's result, or its cotangent, shaped to broadcast against x."""
    return reduced if keepdims or axis is None else np.expand_dims(reduced, axis)


def _freedom(x: Tensor, axis: Axes, correction: float) -> Any:
    count = np.prod(x.shape if axis is None else np.take(x.shape, axis))
    return np.maximum(count - correction, 0.0)


def _fused_std(x: Tensor, *, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    deviations = x - np.mean(x, axis=axis, keepdims=True)
    std = np.hypot.reduce(deviations, axis, keepdims=True) / np.sqrt(_freedom(x, axis, correction))
    return std if keepdims else np.squeeze(std, axis)


def _std_from_output(g: Tensor, out: Tensor, x: Tensor, correction: float, **attrs: Any) -> Tensor:
    deviations = x - np.mean(x, axis=attrs["axis"], keepdims=True)
    slopes = 2 / _freedom(x, attrs["axis"], correction) * deviations
    return _unreduced(g / (2 * out), x, **attrs) * slopes


@op(reduction, variants=(Variant(_fused_std, _std_from_output),))
def std(
    x: Tensor, *, axis: Axes = None, correction: int | float = 1, keepdims: bool = False
) -> Tensor:
    """Standard deviation."""
    return np.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


@op(reduction)
def nansum(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Sum of all but the NaNs."""
    return np.nansum(x, axis=axis, keepdims=keepdims)


@op(reduction)
def nanmean(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Mean of all but the NaNs."""
    return np.nanmean(x, axis=axis, keepdims=keepdims)


def _prod_from_output(g: Tensor, out: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return _unreduced(g, x, **attrs) * (_unreduced(out, x, **attrs) / x)


@op(reduction, variants=(Variant(backward=_prod_from_output),))
def prod(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Product."""
    return np.prod(x, axis=axis, keepdims=keepdims)


def _logsumexp_from_output(g: Tensor, out: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return _unreduced(g, x, **attrs) * np.exp(x - _unreduced(out, x, **attrs))


@op(filled_reduction, variants=(Variant(backward=_logsumexp_from_output),))
def logsumexp(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x)))."""
    largest = np.max(x, axis=axis, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0.0)
    result = np.log(np.sum(np.exp(x - shift), axis=axis, keepdims=True)) + shift
    return result if keepdims else np.squeeze(result, axis)


@op(filled_reduction, optional=("ord",))
def vector_norm(
    x: Tensor, *, axis: Axes = None, keepdims: bool = False, ord: int | float = 2
) -> Tensor:
    """The Euclidean norm, or that of order `ord`."""
    axes = tuple(range(x.ndim)) if axis is None else axis
    return np.linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)


def _diagonal(x: Operand) -> Shape:
    require(len(x.shape) == 2, x.name, f"{x.name} must be a matrix")
    return ()


@op(_diagonal)
def trace(x: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    return np.trace(x)


@op(along_axis)
def cumsum(x: Tensor, *, axis: int = -1) -> Tensor:
    """Running sum."""
    return np.cumsum(x, axis=axis)


def _from_the_end(terms: Tensor, axis: int) -> Tensor:
    return np.flip(np.cumsum(np.flip(terms, axis), axis=axis), axis)


def _cumprod_from_output(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _from_the_end(g * out, axis) / x


@op(along_axis, variants=(Variant(backward=_cumprod_from_output),))
def cumprod(x: Tensor, *, axis: int = -1) -> Tensor:
    """Running product."""
    return np.cumprod(x, axis=axis)


def _logcumsumexp_from_output(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    def part(weights: Tensor) -> Tensor:
        logs = np.flip(np.log(np.where(weights > 0, weights, 0.0)) - out, axis)
        return np.exp(x + np.flip(np.logaddexp.accumulate(logs, axis=axis), axis))

    return part(g) - part(-g)


@op(along_axis, variants=(Variant(backward=_logcumsumexp_from_output),))
def logcumsumexp(x: Tensor, *, axis: int = -1) -> Tensor:
    """Running logsumexp."""
    return np.logaddexp.accumulate(x, axis=axis)
