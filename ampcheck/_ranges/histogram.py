"""The magnitudes of many tensors, in constant memory."""

import math
from dataclasses import dataclass, field

import numpy as np

from ampcheck._formats import Array, Format

# Bin e holds the magnitudes from 2^e to just under 2^(e+1). The two end bins hold all beyond.
EXPONENTS = np.arange(-200, 200)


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
