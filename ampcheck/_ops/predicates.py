"""Tests for NaN and inf, per element and over a whole tensor."""

import numpy as np

from ampcheck._ops.registry import Tensor, op, pointwise
from ampcheck._ops.shapes import reduction


@pointwise(differentiable=False)
def isnan(x: Tensor) -> Tensor:
    """Which elements are NaN."""
    return np.isnan(x)


@pointwise(differentiable=False)
def isinf(x: Tensor) -> Tensor:
    """Which elements are infinite."""
    return np.isinf(x)


@pointwise(differentiable=False)
def isfinite(x: Tensor) -> Tensor:
    """Which elements are neither NaN nor infinite."""
    return np.isfinite(x)


@op(reduction, differentiable=False)
def has_nan(x: Tensor) -> Tensor:
    """Whether any element is NaN."""
    return np.any(np.isnan(x))


@op(reduction, differentiable=False)
def has_inf(x: Tensor) -> Tensor:
    """Whether any element is infinite."""
    return np.any(np.isinf(x))


@op(reduction, differentiable=False)
def all_finite(x: Tensor) -> Tensor:
    """Whether no element is NaN or infinite."""
    return np.all(np.isfinite(x))
