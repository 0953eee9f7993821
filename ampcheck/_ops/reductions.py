"""Reductions over some or all axes."""

import numpy as np

from ampcheck._ops.registry import Axes, Tensor, op
from ampcheck._ops.shapes import reduction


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


@op(reduction)
def std(
    x: Tensor, *, axis: Axes = None, correction: int | float = 1, keepdims: bool = False
) -> Tensor:
    """Standard deviation."""
    return np.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))
