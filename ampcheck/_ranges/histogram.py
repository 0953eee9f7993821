"""The magnitudes of many tensors in constant memory, and the loss scales that would fit them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ampcheck._formats import Array, Format

# Bin e holds the magnitudes from 2^e to just under 2^(e+1). The two end bins hold all beyond.
EXPONENTS = np.arange(-200, 200)
MOST_LOST = 0.01
# Of a module's summed magnitudes. For a bell curve, that is the smallest 1% of them.
_NEGLIGIBLE = 1e-4
_MARGIN = 1.25  # a kernel's partial sums can be larger than its result
_ROOM = 16


def _bins(exponents: Array, weights: Array | None = None) -> Array:
    positions = exponents.clip(EXPONENTS[0], EXPONENTS[-1]) - EXPONENTS[0]
    return np.bincount(positions, weights, len(EXPONENTS))


@dataclass
class Histogram:
    largest: float = 0.0
    counts: Array = field(default_factory=lambda: np.zeros(len(EXPONENTS)))

    def add(self, sample: Array, weight: float) -> None:
        """Counts each value `weight` times. Zeros, inf and NaN have no exponent."""
        _, exponents = np.frexp(sample[np.isfinite(sample) & (sample != 0)])
        self.counts += weight * _bins(exponents - 1)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(max(self.largest, other.largest), self.counts + other.counts)

    def times(self, factor: float) -> "Histogram":
        shifted = EXPONENTS + round(math.log2(factor))
        return Histogram(self.largest * factor, _bins(shifted, self.counts))

    def with_tail_raised(self, share: float) -> "Histogram":
        """A copy whose smallest values, up to `share` of the sum, are raised to the next one."""
        sums = (self.counts * 2.0**EXPONENTS).cumsum()
        lowest = EXPONENTS[(sums > share * sums[-1]).argmax()]
        return Histogram(self.largest, _bins(EXPONENTS.clip(lowest), self.counts))

    def lost(self, fmt: Format) -> float:
        """The share of the nonzero values that round to zero."""
        return self._share_under(fmt.smallest / 2)

    def subnormal(self, fmt: Format) -> float:
        return self._share_under(fmt.smallest_normal) - self.lost(fmt)

    def percentile(self, share: float) -> float:
        """The largest power of two that at most `share` of the values lie under."""
        passed = self.counts.cumsum() > share * self.counts.sum()
        return float(2.0 ** EXPONENTS[passed.argmax()])

    def _share_under(self, power_of_two: float) -> float:
        total = self.counts.sum()
        return float(self.counts[math.log2(power_of_two) > EXPONENTS].sum() / total) if total else 0


class Window(NamedTuple):
    """Powers of two by which the loss could be multiplied. It is empty if `min` is the larger."""

    min: float
    max: float

    @property
    def is_open(self) -> bool:
        return self.min <= self.max

    @property
    def advised(self) -> float:
        """The scale to choose: high, since subnormals lose digits, but with room for a spike."""
        middle = 2.0 ** math.ceil(math.log2(self.min * self.max) / 2)
        return max(middle, self.max / _ROOM)


def window_of(modules: list[Histogram], leaves: Histogram, fmt: Format) -> Window | None:
    """The scales that fit the modules' gradients and each `grad`. None if all are zero."""
    # Most of a softmax's gradient is far too small to matter, and would close every window.
    flowing = sum((each.with_tail_raised(_NEGLIGIBLE) for each in modules), Histogram())
    if not (flowing.largest and flowing.counts.any()):
        return None
    most = 2.0 ** math.floor(math.log2(fmt.largest / _MARGIN) - math.log2(flowing.largest))
    if flowing.largest <= fmt.largest:  # the present scale needs no margin, since it was tried
        most = max(most, 1.0)
    smallest = min(each.percentile(MOST_LOST) for each in (flowing, leaves) if each.counts.any())
    return Window(fmt.smallest / 2 / smallest, most)
