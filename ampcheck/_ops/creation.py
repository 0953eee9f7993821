"""Ops that make a tensor from attributes alone."""

import math

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Shape
from ampcheck._ops.registry import Tensor, op


def _linspace_shape(start: float, stop: float, num: int) -> Shape:
    require(math.isfinite(start), "start", "start must be finite")
    require(math.isfinite(stop), "stop", "stop must be finite")
    require(num >= 0, "num", "num must not be negative")
    return (num,)


@op(_linspace_shape, differentiable=False)
def linspace(*, start: float, stop: float, num: int) -> Tensor:
    """Evenly spaced values from start to stop, both included."""
    # This rounds more often than start + i * step does, so its budget covers both forms.
    along = np.arange(num) / np.full_like(start, max(num - 1, 1))
    return start * (1 - along) + stop * along


def _logspace_shape(start: float, stop: float, num: int, base: float) -> Shape:
    require(0 < base < math.inf, "base", "base must be positive")
    return _linspace_shape(start, stop, num)


@op(_logspace_shape, differentiable=False)
def logspace(*, start: float, stop: float, num: int, base: float = 10.0) -> Tensor:
    """base to the powers of a linspace."""
    return base ** linspace(start=start, stop=stop, num=num)


def _arange_shape(start: float, stop: float, step: float) -> Shape:
    require(step and math.isfinite(step), "step", "step must be finite and not 0")
    require(0 <= (stop - start) / step < math.inf, "stop", "step must lead from start to stop")
    return (math.ceil((stop - start) / step),)


@op(_arange_shape, differentiable=False)
def arange(*, start: float = 0.0, stop: float, step: float = 1.0) -> Tensor:
    """start, start + step, and so on, short of stop."""
    count = math.ceil((float(stop) - float(start)) / float(step))
    return start + np.arange(count) * step
