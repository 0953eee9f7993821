"""The budget that a spec's explicit tolerance gives each element."""

from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format
from ampcheck._oracle.distances import distance, same, share
from ampcheck._oracle.lazy import lazy
from ampcheck._spec.schema import Tolerance


@dataclass(frozen=True)
class StatedBudget:
    expected: Array
    tolerance: Tolerance
    format: Format
    doubt: Array  # the reference's own error

    def of(self, elements: Array | slice) -> "StatedBudget":
        return StatedBudget(
            self.expected[elements], self.tolerance, self.format, self.doubt[elements]
        )

    def admitting_zero(self) -> Array:
        return np.flatnonzero(self.used(np.zeros(self.expected.shape)) <= 1)

    def used(self, got: Array, gap: Array | None = None) -> Array:
        if self.tolerance == "exact":
            return np.where(same(got, self.format.nearest(self.expected)), 0.0, np.inf)
        gap = distance(got, self.expected, self.format) if gap is None else gap
        return share(np.where(np.isinf(got) & (gap > 0), np.inf, gap), self._budget)

    def least_errors(self) -> list[float]:
        reach = self._budget + self.format.ulp(self.expected) / 2
        return [float((reach / np.abs(self.expected)).min(initial=np.inf))] * 2

    @lazy
    def _budget(self) -> Array:
        limit = self.tolerance
        if isinstance(limit, str) or limit.noise is not None:
            # A limit on the noise leaves one element free to be anything but NaN or inf.
            free = 0.0 if limit == "exact" else np.finfo(np.float64).max
            return np.full(self.expected.shape, free)
        finite = np.where(np.isfinite(self.expected), self.expected, 0)
        budget = (limit.ulp or 0) * self.format.ulp(finite) + (limit.rtol or 0) * np.abs(finite)
        return np.asarray(budget + self.doubt + (limit.atol or 0))
