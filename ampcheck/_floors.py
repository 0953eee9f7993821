"""The error that counts as none on an input that ampcheck has made extreme, whatever the twins'."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format
from ampcheck._tensors import is_gradient


@dataclass(frozen=True)
class Floor:
    """That of one tensor, with what a search adds to it.

    At a length of 1 the reference may round nothing, or give exact zeros where a kernel's terms
    cancel. Its twins then set no standard, and so the example does.
    """

    inner: float = 0  # the relative error that the kernel may have before its last rounding
    at_zero: float = 0  # the absolute error, where a result has no size of its own
    shift: float = 0  # a relative error that all elements may share

    @classmethod
    def after(cls, rel_l2: float, noise: float, max_abs: float) -> Self:
        """From the figures of an example that has not failed. A last rounding does not count."""
        if not 0 < rel_l2 * max_abs < math.inf:
            return cls()
        inner, size = rel_l2 * math.sqrt(1 - noise**-2), max_abs / rel_l2
        at_zero = size * (inner + thresholds.FP32_FLOOR)
        return cls(min(thresholds.EXTREME_FACTOR * inner, thresholds.GROSS_ERROR), at_zero)

    def around(self, signal: Array, typical: float, share: float) -> Array:
        """For each element. `typical` is the root mean square of the `signal`."""
        own = (self.inner + self.shift) * np.maximum(np.abs(signal), typical)
        return np.asarray(own + share * typical)

    def gain(self, share: float) -> float:
        return (share + self.inner) / 2 + self.shift

    def beside(self, twins: float) -> Self:
        """What it adds to twins with this relative error, so that the larger of the two counts."""
        return replace(self, inner=math.sqrt(max(self.inner**2 - twins**2, 0)))


def share_of(tensor: str, fmt: Format, working: Format) -> float:
    """The share of a typical element by which any may be off."""
    least = thresholds.EXTREME_GRADIENT if is_gradient(tensor) else thresholds.EXTREME_OUTPUT
    return max((working if fmt.is_quantized else fmt).unit_roundoff, least)
