"""Ops that make a tensor from attributes alone."""

import math

import numpy as np

from ampcheck._formats import Shape
from ampcheck._ops.registry import Tensor, op
from ampcheck._ops.shapes import require


def _spaced(start: float, stop: float, num: int) -> Shape:
    require(math.isfinite(start), "start", "start must be finite")
    require(math.isfinite(stop), "stop", "stop must be finite")
    require(num >= 0, "num", "num must not be negative")
    return (num,)


@op(_spaced, differentiable=False)
def linspace(*, start: float, stop: float, num: int) -> Tensor:
    """Evenly spaced values from start to stop, both included."""
    # Of the two customary forms, this has more roundings than start + i * step, so it admits both.
    along = np.arange(num) / max(num - 1, 1)
    return start * (np.ones_like(start) - along) + stop * along
