"""Sums of squares over a tensor, and the pooled figures that follow from them."""

import math
import operator
from dataclasses import dataclass

from ampcheck import _thresholds as thresholds


@dataclass(frozen=True)
class Squares:
    """Over the judged elements whose true value fits the format."""

    count: int = 0
    error: float = 0.0  # infinite if a NaN or inf is wrong
    exact: float = 0.0
    overlap: float = 0.0  # the sum of error times true value
    rounding: float = 0.0  # the error of the true value, rounded once
    spacing: float = 0.0  # what that would be for values that lie anywhere between two others
    twins: tuple[float, ...] = (0.0,)  # the error of each kind of sound twin
    bound: float = 0.0  # the tight error bound
    terms: float = 0.0  # the size of the terms of each result, as inferred from that bound
    from_tf32: float = 0.0  # the distance to a twin whose products are TF32's

    def __add__(self, other: "Squares") -> "Squares":
        sums = {name: x + getattr(other, name) for name, x in vars(self).items()}
        # For a kind of twin that a block did not need, its noisiest stands in.
        kinds = max(len(self.twins), len(other.twins))
        mine, theirs = (x.twins + (x.twin,) * (kinds - len(x.twins)) for x in (self, other))
        sums["twins"] = tuple(map(operator.add, mine, theirs))
        return Squares(**sums)

    @property
    def twin(self) -> float:
        """The error of the noisiest kind of sound twin."""
        return max(self.twins)

    @property
    def rel_l2(self) -> float:
        return ratio(self.error, self._size)

    @property
    def gain(self) -> float:
        return self.overlap / self._size if self._size else 0.0

    @property
    def noise(self) -> float:
        """Where rounding is exact or terms cancel, the ULP and a twin's error set the scale."""
        scale = self.rounding
        if scale <= 1e-12 * self.spacing or self.cancels:
            scale = max(scale, self.spacing, self.twin, self.bound / 32**2)
        return max(ratio(self.error, scale), 1.0)

    @property
    def cancels(self) -> bool:
        """Whether so little is left of the terms that a sound kernel has a harmful error too."""
        return thresholds.GROSS_ERROR**2 * self.exact <= self.twin or self.is_zero

    @property
    def is_uniform(self) -> bool:
        """Whether one factor explains most of the error that a sound kernel does not have."""
        if self.count < thresholds.MIN_ELEMENTS or self.cancels:
            return False
        # A far smaller share of the twin's error is chance, as when one row is most of the whole.
        excess, of_gain = self.error - self.twin, self.overlap**2 / self.exact
        return of_gain > 0.8 * excess > 0 and of_gain > self.twin / 64

    @property
    def is_zero(self) -> bool:
        """Whether the true result is 0, as far as fp32 can tell."""
        return self.exact <= self.bound / 100**2

    @property
    def _size(self) -> float:
        return self.terms if self.is_zero else self.exact


def ratio(square: float, other: float) -> float:
    """The ratio of two norms, from their squares."""
    return math.sqrt(square / other) if other else math.inf if square else 0.0
