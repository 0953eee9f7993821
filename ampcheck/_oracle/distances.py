"""Distances and budgets, per element. Arrays here are flat float64."""

import math
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format
from ampcheck._oracle.lazy import lazy


def same(got: Array, expected: Array) -> Array:
    return np.asarray((got == expected) | (np.isnan(got) & np.isnan(expected)))


def distance(got: Array, expected: Array, fmt: Format, errors: Array | None = None) -> Array:
    """|got - expected|, with 0 for matching NaN or inf and inf for a mismatch.

    An overflow to inf counts as the value just past the largest, so that near the boundary either
    side can be right. `errors` is got - expected, for a caller that has it.
    """
    gap: Array = np.abs(got - expected if errors is None else errors)
    if not gap.max(initial=0) < np.inf:
        odd = ~np.isfinite(gap)
        got, expected = got[odd], expected[odd]
        to_overflow = fmt.past_largest - np.sign(got) * expected
        mismatch = np.where(np.isinf(got) & np.isfinite(expected), to_overflow, np.inf)
        gap[odd] = np.where(same(got, fmt.nearest(expected)), 0, mismatch)
    return gap


def energy(*runs: Array) -> float:
    """The squared L2 norm, on average over the runs."""
    return sum(float(each.dot(each)) for each in runs) / len(runs)


def norm(x: Array) -> float:
    return math.sqrt(x.dot(x))


def share(gap: Array, budget: Array) -> Array:
    """The share of the budget used: at most 1 where the element is within it."""
    if budget.min(initial=1) > 0 and budget.max(initial=1) < np.inf:
        return np.asarray(gap / budget)
    return np.where(gap == 0, 0.0, np.where(np.isfinite(budget), gap / budget, np.inf))


@dataclass(frozen=True)
class DerivedBudget:
    """How far each element may be from its true value: an error, and the last rounding."""

    expected: Array
    error: Array
    format: Format

    @lazy
    def magnitude(self) -> Array:
        return np.abs(self.expected)

    @lazy
    def ulp(self) -> Array:
        return self.format.ulp(self.expected)

    @lazy
    def nearest(self) -> Array:
        return self.format.nearest(self.expected, self.ulp)

    @lazy
    def rounding(self) -> Array:
        """The errors of `nearest`."""
        return np.asarray(self.nearest - self.expected)

    def least_errors(self) -> list[float]:
        """The least relative errors, upward and downward, that put some element over its budget."""
        ulp, reach = self.ulp, self.ulp / 2 + self.error
        # Take the first value beyond the budget. A result rounds to it from half an ULP away.
        above = (np.floor((self.magnitude + reach) / ulp) + 0.5) * ulp - self.magnitude
        below = self.magnitude - (np.ceil((self.magnitude - reach) / ulp) - 0.5) * ulp
        return [float((gap / self.magnitude).min(initial=np.inf)) for gap in (above, below)]

    def with_error(self, error: Array) -> "DerivedBudget":
        other = DerivedBudget(self.expected, error, self.format)
        vars(other).update(magnitude=self.magnitude, ulp=self.ulp)
        return other

    def of(self, elements: Array | slice) -> "DerivedBudget":
        return DerivedBudget(self.expected[elements], self.error[elements], self.format)

    def admitting_zero(self) -> Array:
        """The positions at which 0 is within the budget."""
        near = self._near_a_power  # a budget that reaches 0 spans one
        near = near[self.magnitude[near] <= 2 * self.error[near] + self.ulp[near]]
        return np.asarray(near[self.of(near).used(np.zeros(len(near))) <= 1] if len(near) else near)

    def budget(self, got: Array) -> Array:
        """The bound, and half an ULP for the last rounding.

        Below a power of two the gaps are half as wide, so the ULP is that of the side `got` is on.
        """
        # The 2⁻⁵³ moves an exact power of two into the binade on that side.
        reach = np.copysign(self.error + self.magnitude * 2.0**-53, np.abs(got) - self.magnitude)
        return np.asarray(self.format.ulp(np.maximum(self.magnitude + reach, 0)) / 2 + self.error)

    def used(self, got: Array, gap: Array | None = None) -> Array:
        """`gap` is the distance, for a caller that has it."""
        gap = distance(got, self.expected, self.format) if gap is None else gap
        budget, near = 0.5 * self.ulp, self._near_a_power
        budget += self.error
        used = np.divide(gap, budget, out=budget)
        if len(near):
            used[near] = share(gap[near], self.of(near).budget(got[near]))
        # With no error before the last rounding, even a tie has just one right answer.
        if (tie := used == 1).any():
            tie &= self.error == 0
            used[tie] = np.where(got[tie] == self.nearest[tie], 1, 1 + 2.0**-20)
        return used

    @lazy
    def error_in_ulps(self) -> Array:
        return np.asarray(self.error / self.ulp)

    @lazy
    def _near_a_power(self) -> Array:
        """The few elements that are within their bound of a power of two, or are not normal."""
        quarter = 0.25 / self.format.unit_roundoff  # of the ULPs up to the binade's end
        edge = self.magnitude / self.ulp
        edge -= 3 * quarter
        np.abs(edge, out=edge)
        edge += self.error_in_ulps
        return np.flatnonzero(~(edge < quarter))
