"""Compares a kernel's exact run with its reference's, in which no rounding can hide a fault."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array
from ampcheck._judge.figures import SHOWN_ELEMENTS
from ampcheck._judge.patterns import Compared
from ampcheck._oracle.evidence import Evidence
from ampcheck._oracle.lazy import lazy
from ampcheck._results.findings import Element, Finding, region_of
from ampcheck._results.reasons import Reason

_SENTINEL = 4096  # times an ordinary value: a mask's, which is no size for others to go by
_AS_IN_FP32 = 2.0**-14  # a relative error. Below it, a difference that is in doubt counts as none
_CANCELLED = 1e9  # times the result: an error that means no share of it
_ALONG = 0.99  # the cosine between an error and the result, if it is a multiple of that
_MOST = 0.9  # of the elements. The doubt of the rest, as at a jump, is not their neighbours'


@dataclass(frozen=True)
class Difference:
    """That of one tensor. Arrays hold the judged elements, flat, and 0 where there is no number."""

    evidence: Evidence
    wide: Array  # from the kernel's exact run, in the tensor's shape
    written: Array  # from the kernel as it is written, in the tensor's shape

    @lazy
    def exact(self) -> Array:
        return self._counted(self.evidence.tight.expected)

    @lazy
    def error(self) -> Array:
        """The exact run's."""
        return self._error_of(self.wide)

    @lazy
    def beyond_floor(self) -> Array:
        """The elements that differ by more than a constant's last digits do, and have no tie."""
        found = np.abs(self.error) > self._floor
        return found & ~self._has_other_answers(found) if found.any() else found

    def wrong(self, trials: Sequence[Array], of_reference: Sequence[Array]) -> Array:
        """The elements that differ by far more than those runs move either side.

        A few may be spared by chance, so together they must be most of what differs.
        """
        moves = [self._error_of(x) - self.error for x in trials]
        doubt = np.max(np.abs([0 * self.error, *moves, *map(self._error_of, of_reference)]), axis=0)
        doubt += np.quantile(doubt, _MOST)
        differing = self.beyond_floor
        found = differing & (np.abs(self.error) > self._floor + thresholds.LOGIC_DOUBT * doubt)
        is_most = 2 * found.sum() >= differing.sum()
        return np.asarray(found & (is_most or 2 * self._energy(found) >= self._energy(differing)))

    @property
    def is_made_by_rounding(self) -> bool:
        """Whether only the exact run is off, as when a large number is added to round a value."""
        where = self.beyond_floor
        written = np.abs(self._error_of(self.written, math.inf)) + self.evidence.tight.ulp / 2
        return bool(2 * norm(written[where]) < norm(self.error[where]))

    @property
    def shows_as_written(self) -> bool:
        """Whether the kernel's own result has this error, and its roundings add little."""
        apart = self._error_of(self.written, math.inf) - self.error
        where = self.beyond_floor
        return bool(4 * thresholds.LOGIC_DOUBT * norm(apart[where]) < norm(self.error[where]))

    @property
    def is_a_factor(self) -> bool:
        """Whether many elements differ, and all by nearly the same share of themselves."""
        sizes = norm(self.error) * norm(self.exact)
        are_many = self.beyond_floor.sum() >= thresholds.MIN_ELEMENTS
        return bool(are_many and abs(np.vdot(self.error, self.exact)) > _ALONG * sizes)

    @property
    def is_slight(self) -> bool:
        """Whether it is as small as fp32 would leave it, or nothing beside the kernel's error."""
        sizes = norm(self.exact) * _AS_IN_FP32, norm(self._error_of(self.written)) / 1024
        return bool(norm(self.error[self.beyond_floor]) <= max(sizes))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.evidence.pick(self.wide)[self._counts]).all())

    @property
    def overflows(self) -> bool:
        """Whether the kernel as written has NaN or inf in the place of a number."""
        return not np.isfinite(self.evidence.pick(self.written)[self._counts]).all()

    @property
    def resolution(self) -> float:
        """The relative error of the whole that the comparison leaves to a right kernel."""
        return float(norm(self._floor) / (2 * norm(self.exact) or 1))

    def finding(self, wrong: Array) -> Finding:
        """How large the difference is, where these wrong elements lie, and what they hold."""
        evidence, size = self.evidence, norm(self.exact)
        error, exact, where = map(evidence.spread, (self.error, self.exact, wrong))
        pattern = Compared(exact + error, exact, where).pattern(self.resolution, {})
        facts = dict(pattern.facts)
        if size > norm(error) / _CANCELLED:
            facts["rel_l2"], gain = float(norm(error) / size), np.vdot(error, exact) / size**2
            if abs(gain) > 0.9 * facts["rel_l2"] and abs(1 + gain) > 0.005:
                facts["gain"] = float(gain)
        if wrong.size > 1:
            facts |= {"count": int(wrong.sum()), "judged": wrong.size}
        region = region_of(pattern.spans, error.ndim, evidence.reference.op.leading_axes)
        return Finding(Reason.WRONG_LOGIC, facts, region)

    def worst(self, wrong: Array) -> tuple[Element, ...]:
        """Of these elements, as the exact run has them."""
        error, exact = map(self.evidence.spread, (self.error * wrong, self.exact))
        order = np.argsort(-np.abs(error), None)[: min(SHOWN_ELEMENTS, wrong.sum())]
        places = (tuple(map(int, np.unravel_index(each, error.shape))) for each in order)
        return tuple(Element(at, float(self.wide[at]), float(exact[at])) for at in places)

    def rounded_error(self, values: Array) -> Array:
        """That of these values in the tensor's format. A NaN or an inf counts as a gross error."""
        gross = np.abs(self.exact) + self._typical + self.evidence.format.smallest
        return self._error_of(self.evidence.format.nearest(values), gross)

    @lazy
    def references_error(self) -> Array:
        """That of the reference in its own types, before its last rounding. A formula has none."""
        twin = self.evidence.reference.as_written(self.evidence.tensor)
        return 0 * self.exact if twin is None else self._error_of(twin)

    def _energy(self, where: Array) -> float:
        return float(np.sum(self.error[where] ** 2))

    @np.errstate(all="ignore")
    def _error_of(self, values: Array, if_lost: Array | float = 0) -> Array:
        error = self.evidence.pick(values) - self.exact
        is_finite = np.isfinite(error)
        return self._counted(error if is_finite.all() else np.where(is_finite, error, if_lost))

    def _counted(self, x: Array) -> Array:
        return x if self._counts.all() else np.where(self._counts, x, 0)

    @lazy
    def _counts(self) -> Array:
        """NaN, inf and what overflows are the business of the usual rules."""
        return np.asarray(np.isfinite(self.evidence.tight.nearest))

    @lazy
    def _typical(self) -> float:
        if not (sizes := np.abs(self.exact)).size:
            return 0
        if sizes.max() > _SENTINEL:
            sizes = sizes[sizes <= _SENTINEL * max(1, np.quantile(sizes, 1 - _MOST))]
        return float(norm(sizes) / math.sqrt(sizes.size))

    @lazy
    def _floor(self) -> Array:
        """A formula's bound for fp32 is part of it, and a reference in PyTorch has none."""
        own = thresholds.LOGIC * (np.abs(self.exact) + self._typical)
        return np.asarray(own + self.evidence.tight.error + self.evidence.format.smallest / 16)

    def _has_other_answers(self, differing: Array) -> Array:
        evidence = self.evidence
        found, ties = np.zeros_like(differing), evidence.tie_breaks
        if ties and evidence.tensor in ties.changed:
            found |= evidence.pick(ties.changed[evidence.tensor]) > 0
        if (near := evidence.near_a_jump()) is not None:
            found |= near
        for each in evidence.alternatives(evidence.pick(self.wide), differing, {}):
            found |= each.where
        return found
