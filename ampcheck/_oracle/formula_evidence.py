"""The evidence from a formula in NumPy: error bounds, and twins for each customary algorithm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array
from ampcheck._oracle import budgets, twins
from ampcheck._oracle.bounds import FP32_ROUNDING, Bounds
from ampcheck._oracle.distances import DerivedBudget, distance, energy, same
from ampcheck._oracle.evidence import Evidence, Excuse, Excuses, Observed, Runs, TwinRuns, Twins
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.near_ties import TieBreaks
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twins import TwinKind
from ampcheck._oracle.values import Estimate, Provenance
from ampcheck._results.reasons import Reason

_MANY = 1024  # elements, for which a shortcut is worth taking


@dataclass(frozen=True)
class FormulaEvidence(Evidence):
    @property
    def is_rounded(self) -> bool:
        return bool(self.tight.error.any())

    @property
    def is_pointwise(self) -> bool:
        return self.reference.op.pointwise

    def defined(self) -> Array:
        return budgets.defined(self.reference, self.tensor)

    @lazy
    def tie_breaks(self) -> TieBreaks | None:
        reference = self.reference
        is_shared = reference.op.shape is None and budgets.tied(reference, self.tensor).any()
        return reference.tie_breaks if reference.chooses or is_shared else None

    @lazy
    def estimate(self) -> Estimate:
        """A bound admits any share of a tied gradient. The tie breaks know which shares add up."""
        found = self.reference.tight[self.tensor]
        ties = Provenance.TIE in found.provenance and self.tie_breaks
        if not ties or (mask := ties.changed.get(self.tensor)) is None:
            return found
        even = self.reference.bounded(Bounds(self.reference.precision, breaks_ties=True))[
            self.tensor
        ]
        value, error = (
            np.where(mask, even.value, found.value),
            np.where(mask, even.error, found.error),
        )
        return found.but(value=value, error=error)

    @property
    def shares_a_gradient(self) -> Array | None:
        return self.undecided if Provenance.TIE in self.estimate.provenance else None

    def budgets(self, runs: TwinRuns) -> Iterator[DerivedBudget]:
        yield self.tight
        if self._sound is not self.tight:
            yield self._sound

    @lazy
    def _sound(self) -> DerivedBudget:
        if not budgets.may_exceed_tight(self.estimate):
            return self.tight
        error = self.pick(budgets.sound_bound(self.reference, self.tensor).error)
        return self.tight.with_error(error)

    @property
    def has_wider_budget(self) -> bool:
        return budgets.may_exceed_tight(self.estimate)

    def near_a_jump(self, reason: Reason | None = None) -> Array | None:
        # A rounding to 16 bits may carry an element across a jump too. In a sum these even out.
        rounds = reason in (Reason.SCALAR_ROUNDED, Reason.STEPWISE)
        if reason and not (rounds and Provenance.SUM not in self.estimate.provenance):
            return None
        near = budgets.near_a_jump(self.reference, self.tensor, stepwise_too=rounds)
        if not reason and Provenance.TIE in self.estimate.provenance:
            near = budgets.tied(self.reference, self.tensor) | (False if near is None else near)
        return None if near is None else near[self.judged]

    def misses(self, got: Array, estimate: Estimate) -> tuple[Array, Array, Array]:
        """A bundled op's indices are judged by the values that they select."""
        if not (values_at := self.reference.op.values_at):
            return super().misses(got, estimate)
        given = self.reference.wide_inputs | dict(self.reference.attrs)
        seen, valid = values_at(got.astype(np.int64), **given)
        seen, expected = self.pick(seen), self.pick(values_at(estimate.value, **given)[0])
        return seen, expected, ~(same(seen, expected) & valid[self.judged])

    def own_excuses(self, got: Array) -> Excuses:
        if self.is_float:
            return {
                Reason.OUT_OF_RANGE: lambda: self._out_of_range(got),
                Reason.SEQUENTIAL: lambda: self._sequential(got),
                Reason.STEPWISE: lambda: self._stepwise(got),
            }

        def right_for(other: Reference | None, is_loose: bool = False) -> Array:
            if other is None:
                return np.zeros(got.shape, bool)
            theirs = FormulaEvidence(other, self.tensor)
            bound = budgets.loose_bound(other, self.tensor) if is_loose else theirs.estimate
            return ~theirs.misses(self.spread(got), bound)[2]

        return {
            Reason.FLUSHED: lambda: right_for(self.reference.with_flushed_inputs),
            Reason.SCALAR_ROUNDED: lambda: right_for(self.reference.with_rounded_scalars),
            Reason.STEPWISE: lambda: right_for(self.reference, is_loose=True),
        }

    def shortcut(self, got: Array, outside: Array) -> Excuse | None:
        """A backward that reads the saved output, matched bit for bit but for a few near ties."""
        exact = self.tight.expected
        for kind in twins.saved_output_twins(self.reference, self.tensor):
            twin = self._result(kind)
            at = np.flatnonzero(outside & (got != twin))
            # If the twin is far off, reading a rounded output is not all that is wrong with it.
            is_near = energy(twin - exact) < thresholds.GROSS_ERROR**2 * energy(exact)
            if is_near and len(at) <= np.count_nonzero(outside) / 100:
                room = 2 * self.format.ulp(twin[at]) + self.tight.error[at]
                if (np.abs(got[at] - twin[at]) <= room).all():
                    return Excuse(Reason.STEPWISE, outside, kind)
        return None

    def _out_of_range(self, got: Array) -> Array:
        """Where the usual algorithm overflows, a kernel has NaN or inf, or loses whole terms."""
        overflows = np.zeros(got.shape, bool)
        for each in twins.out_of_fp32_range(self.reference, self.tensor):
            overflows |= each[self.judged]
        tight = self.tight
        terms = (tight.magnitude + tight.error / FP32_ROUNDING)[np.isfinite(tight.expected)]
        is_garbage = np.isfinite(got) & (np.abs(got - tight.expected) > terms.max(initial=0))
        return np.asarray(overflows & np.isfinite(tight.expected) & ~is_garbage)

    def _sequential(self, got: Array) -> Array:
        reference, tensor = self.reference, self.tensor
        # The first sound twin sums sequentially. If it does not drift, no wider bound is needed.
        if (
            Provenance.SUM not in self.estimate.provenance
            or self._sound.used(self._result(twins.sound_twins(reference, tensor)[0])).max() <= 1
        ):
            return np.zeros(got.shape, bool)
        return (
            self.budget_of(budgets.sound_bound(reference, tensor, sequential=True)).used(got) <= 1
        )

    def _stepwise(self, got: Array) -> Array:
        """This bound adds up worst cases and admits large errors. The pools catch those."""
        expected = self.tight.expected
        bound = self.pick(budgets.loose_bound(self.reference, self.tensor).error)
        if (unbounded := ~np.isfinite(bound)).any():
            kinds = twins.eager_twins(self.reference, self.tensor)
            gaps = [(self._result(kind) - expected)[unbounded] for kind in kinds]
            # A twin that overflows excuses nothing.
            most = np.nan_to_num(np.abs(gaps), nan=0, posinf=0).max()
            bound = np.where(unbounded, thresholds.UNBOUNDED * most, bound)
        if self.format.is_quantized:  # the last step's rounding is then not the result's
            bound = bound + (bound > 0) * self.tight.ulp / 2
        return distance(got, expected, self.format) <= bound

    def twins(self, runs: TwinRuns, observed: Observed) -> list[Twins]:
        reference, tensor, tight = self.reference, self.tensor, self.tight
        if not (runs or observed.is_over_budget) and self._budgets_are_sharper():
            return []
        bound = np.minimum(tight.error, self.format.largest)
        # The tight bound is in proportion to the terms, even where they cancel.
        scale = bound * (self.format.unit_roundoff / FP32_ROUNDING) + tight.ulp
        # Where the terms cancel entirely, a twin may well be exact. The budgets go by their size.
        scale[~(tight.magnitude >= 1e-7 * bound)] = np.inf
        counted = (scale < np.inf) & (True if observed.counted is None else observed.counted)

        def of_kinds(
            kinds: list[TwinKind], repeats: int, others: Sequence[TwinKind] = ()
        ) -> list[Runs]:
            """Every block has the same number of kinds and runs, so that pools can be added."""
            plain: list[Runs] = [[self._errors(kind)] for kind in kinds]
            if not repeats:
                return [max(plain, key=lambda each: energy(each[0] / scale * counted))]
            again = (twins.with_other_seeds(kind, repeats) for kind in kinds)
            families = [*([kind] for kind in others), *again]
            return plain + [list(map(self._errors, family)) for family in families]

        replay = cast(TwinKind | None, observed.excuse and observed.excuse.twin)
        is_ideal = observed.is_ideal and Provenance.ROUNDED not in self.estimate.provenance
        is_ideal &= self.format is not reference.precision.accumulator
        # The correctly rounded result is the best of sound twins, and costs no run.
        found = Twins(
            tight.expected,
            scale,
            [[self.ideal]],
        )
        if runs or scale.size < _MANY or not (replay or is_ideal):
            kinds = twins.sound_twins(reference, tensor)
            on_cores = twins.tensor_core_twins(reference, tensor) if runs.sound else []
            again = [each for kind in kinds for each in twins.with_other_seeds(kind, runs.sound)]
            worst = np.max([np.abs(self._inner(kind)) for kind in kinds], axis=0)
            found = Twins(
                tight.expected,
                scale,
                of_kinds(kinds, runs.sound, on_cores),
                inner=[worst, *map(self._inner, on_cores + again)],
                usual=[[self._errors(kind)] for kind in kinds],
                in_tf32=lambda: list(map(self._errors, twins.tf32_twins(reference, tensor))),
            )
        if replay and not runs:
            return [found.but(eager=of_kinds([replay], 0))]
        if runs or observed.excuse:
            saved = twins.saved_output_twins(reference, tensor)
            return [
                found.but(eager=of_kinds(twins.eager_twins(reference, tensor), runs.eager, saved))
            ]
        return [found.but(eager=found.sound)]

    def _budgets_are_sharper(self) -> bool:
        """Whether all that fp32 can lose is small beside the last rounding, as in most ops."""
        if self.has_wider_budget:
            return False
        wide = int(np.count_nonzero(self.tight.error_in_ulps > 1 / 8))
        # Without a sum, such elements are lone cancellations, whose budgets are still sharp.
        is_sum = Provenance.SUM in self.estimate.provenance
        return wide <= (0 if is_sum else self.tight.expected.size // 100)

    def _result(self, kind: TwinKind) -> Array:
        if kind not in self._results:
            self._results[kind] = self.pick(twins.result_of(kind, self.reference, self.tensor))
        return self._results[kind]

    @lazy
    def _results(self) -> dict[TwinKind, Array]:
        return {}

    def _errors(self, kind: TwinKind) -> Array:
        return self.usable(self._result(kind) - self.tight.expected)

    def _inner(self, kind: TwinKind) -> Array:
        """A twin's errors before its last rounding."""
        value = self.pick(self.reference.run(*kind)[self.tensor].value)
        return self.usable(value - self.tight.expected)
