"""The evidence from a reference in PyTorch. It is only run, so twins stand in for error bounds."""

import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._floors import Floor
from ampcheck._formats import Array, widen
from ampcheck._oracle.distances import DerivedBudget, energy
from ampcheck._oracle.evidence import Alternative, Evidence, Excuses, Observed, TwinRuns, Twins
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.near_ties import TieBreaks
from ampcheck._oracle.pytorch.averages import by_row, typical_of
from ampcheck._oracle.pytorch.choices import Crossing
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.twin_errors import Sound, TwinErrors
from ampcheck._results.reasons import Reason
from ampcheck._tensors import is_gradient

_DEVIATIONS = 8  # make an element's budget. It ranks the elements, and the pools decide
_OPERAND_RUNS = 4
_OF_A_ROW = thresholds.GROSS_ERROR / 16  # the most that another row's size may add to an error


@dataclass(frozen=True)
class TorchEvidence(Evidence):
    reference: TorchReference
    floor: Floor = Floor()  # noqa: RUF009  (it is frozen)
    is_bound = False

    @lazy
    def is_rounded(self) -> bool:
        return bool(self._errors.as_written().any() or self.reference.lineage(self.tensor).steps)

    @property
    def is_pointwise(self) -> bool:
        return self.reference.lineage(self.tensor).steps <= thresholds.FEW_STEPS

    @lazy
    def has_rounded_operands(self) -> bool:
        if not self.reference.lineage(self.tensor).has_rounded_operands:
            return False
        # A reference that rounds as much itself needs no further twin.
        (errors,) = self._errors.of([self.reference.with_rounded_operands(self.tensor, 0)])
        return energy(errors) > 1.5 * energy(self._errors.as_written())

    @property
    def tie_breaks(self) -> TieBreaks | None:
        reference = self.reference
        return reference.tie_breaks if is_gradient(self.tensor) else reference.output_tie_breaks

    @property
    def undecided(self) -> Array | None:
        """The twins rank scores as the exact run does, but they may round the other way."""
        return super().undecided if self.reference.has_ties_in_a_rounding else None

    def defined(self) -> Array:
        reference, value = self.reference, self.estimate.value
        is_known = np.ones(value.shape, bool) & ~reference.undefined.get(self.tensor, np.False_)
        if not is_gradient(self.tensor):
            return np.asarray(is_known)
        is_lost = ~np.isfinite(reference.twin(0).tensors[self.tensor])
        # A result that is NaN or too large for its dtype has no gradient.
        is_lost &= is_lost.any() and reference.overflows
        return np.asarray(is_known & np.isfinite(value) & ~is_lost)

    def budgets(self, runs: TwinRuns) -> Iterator[DerivedBudget]:
        deviation = self._sound(runs).deviation
        # With few elements, the deviation itself is uncertain.
        factor = _DEVIATIONS * (1 + (deviation.size < thresholds.MIN_ELEMENTS))
        yield self.tight.with_error(factor * deviation)

    def alternatives(
        self, got: Array, outside: Array, others: Mapping[str, Array]
    ) -> Iterator[Alternative]:
        yield from super().alternatives(got, outside, others)
        if (lost := self.reference.lost(self.tensor)) is not None:
            yield Alternative(got, 0.0, (self.pick(lost) > 0) & ~np.isfinite(got))
        if self.is_float and self.reference.is_meaningless:
            yield Alternative(got, 0.0, np.isnan(got) & np.isinf(self.tight.expected))
        if not self.is_float:
            yield self._as_twins_round()
        elif is_gradient(self.tensor) and (sides := self.reference.at_kinks):
            yield self._subgradients(sides, others)

    def _as_twins_round(self) -> Alternative:
        """Integers that rounding moves in the reference too. A kernel may move twice as many."""
        exact = self.pick(self.estimate.value)
        twins = [np.abs(self._errors.as_written(seed)) for seed in range(2 * _OPERAND_RUNS)]
        crossed = np.abs([*twins, *self._errors.of(self.reference.across(Crossing.ALL_NEAR))])
        usual = max(map(np.count_nonzero, twins))
        most = thresholds.NOISIER * usual + thresholds.PASS_LUCK * math.sqrt(usual)
        return Alternative(exact, np.minimum(crossed.max(axis=0), np.max(twins)), most=most)

    def _subgradients(
        self, sides: list[dict[str, Array]], others: Mapping[str, Array]
    ) -> Alternative:
        """At a kink, any slope between those of its two sides is right."""
        exact, up, down = self.reference.tight, *self._errors.of(sides)
        # Both sides at once is for a clamp, whose two kinks face in opposite directions.
        ends = [np.zeros(up.shape), up, down, up + down]
        low, high = np.min(ends, axis=0), np.max(ends, axis=0)
        where = high - low > 1e-9 * (self.tight.magnitude + typical_of(self.tight.expected))
        own = others.get(self.tensor, exact[self.tensor].value)
        error = self.pick(widen(own)) - self.tight.expected
        for name in self.reference.kinked if where.any() else ():
            # Two tensors that tie in a maximum share one gradient, so their parts must add up.
            got = others.get(name)
            if name != self.tensor and got is not None and got.shape == self.judged.shape:
                theirs, their_up = (
                    self.pick(widen(x) - exact[name].value) for x in (got, sides[0][name])
                )
                is_shared = np.isclose(their_up, -up, 1e-9, 0) & (up != 0)
                where &= ~(is_shared & (np.abs(error + theirs) > (high - low) / 4))
        middle, radius = self.tight.expected + (low + high) / 2, (high - low) / 2
        rounding = self.reference.precision.working.unit_roundoff * thresholds.ALTERNATIVE_ROUNDINGS
        room = radius * (1 + 2 * rounding) + self.format.ulp(np.abs(middle) + radius) / 2
        return Alternative(middle, room, where)

    def own_excuses(self, got: Array) -> Excuses:
        """What is wrong with the reference in its own types. Leaving fp16's range is never one."""
        if not self.is_float:
            return {}
        reference, tight = self.reference, self.tight

        def overflows_too() -> Array:
            twins = self.pick(reference.twin(0).tensors[self.tensor])
            is_lost = ~np.isfinite(twins) & ~np.isfinite(got) & np.isfinite(tight.nearest)
            return np.asarray(is_lost & (is_lost.any() and not reference.twin(1).range_errors))

        def no_further_off() -> Array:
            if self._errors.ruined is None or "overflow" in reference.twin(1).range_errors:
                return np.zeros(got.shape, bool)
            room = np.abs(self._errors.as_written())
            room += self.around(tight.magnitude + room).room
            return np.asarray(self._errors.ruined & (np.abs(got - tight.expected) <= room))

        return {Reason.OUT_OF_RANGE: overflows_too, Reason.INEXACT_REFERENCE: no_further_off}

    def twins(self, runs: TwinRuns, observed: Observed) -> list[Twins]:
        own = self._sound(runs)
        if (count := len(own.runs)) not in self._tiers_by_count:
            self._tiers_by_count[count] = self._tiers(own)
        tiers = self._tiers_by_count[count]
        if runs.eager and self.has_rounded_operands:
            return [*tiers, self._with_rounded_operands(tiers[-1], own)]
        return tiers

    @lazy
    def _tiers_by_count(self) -> dict[int, list[Twins]]:
        return {}

    def _tiers(self, own: Sound) -> list[Twins]:
        """The sound twins, and if they ran several times, the noisier ones."""
        errors = self._errors
        rounded, exact = list(map(errors.rounded, own.runs)), errors.exact
        gains = own.gain, -own.gain - self.estimate.truncation
        sound = [rounded[:1], [self.ideal]]
        first = Twins(exact, self._scale(own.deviation), sound, sound, Reason.NOISIER)
        first = first.but(inner=own.runs, usual=[rounded], gains=gains)
        if len(own.runs) == 1:
            return [first]
        crossed = errors.of(self.reference.across(Crossing.NEAR))
        in_tf32 = errors.of(self.reference.in_tf32)
        # Where one large element is most of the error, any other twin may round it better.
        as_written = [errors.rounded(errors.as_written())] if errors.ruined is None else sound[0]
        sound = [*sound, as_written]  # every block of a tensor must have the same kinds
        first = first.but(
            # What is left of terms that cancel entirely is no size to be in proportion to.
            signal=np.where(np.abs(exact) < own.deviation / 1024, 0, exact),
            # Equal results near a tie may all round the other way.
            sound=[*sound, *([errors.rounded(gain * exact)] for gain in gains), rounded],
            eager=(),
            jumps=np.sum(crossed, axis=0) if crossed else None,
            in_tf32=lambda: in_tf32,
        )
        return [first, self._noisier(first, own, rounded)]

    def _noisier(self, sound: Twins, own: Sound, rounded: list[Array]) -> Twins:
        """One more 16-bit rounding inside shows most where terms cancel.

        So these twins keep the pattern of the inner errors, which grow until the whole has doubled.
        """
        errors, factor, usual = self._errors, thresholds.NOISIER, energy(*rounded)
        # A few different results may lie on the format's grid by chance, which says nothing.
        sample = np.abs(errors.exact[:: errors.exact.size // 1024 | 1])
        is_few = len(np.unique(sample)) < thresholds.MIN_ELEMENTS and self.is_rounded
        least = energy(self.tight.ulp) / 12 * is_few
        # Where all of the result cancels, the roundings that count are those of its terms.
        most = thresholds.CANCELS**2 * energy(errors.exact)
        cancels = self.is_rounded and energy(errors.terms) > most
        of_terms = errors.terms * self.format.unit_roundoff * factor * cancels
        growth = factor**2 * max(usual, least) - min(energy(self.ideal), usual)
        growth = math.sqrt(growth / (energy(*own.runs) or 1))
        trace = np.hypot(of_terms, math.sqrt(energy(of_terms) / of_terms.size))
        if is_gradient(self.tensor):
            trace += self._spread_out(2 * usual)
        elif self.estimate.truncation:
            # One huge row, such as a model's first token, excuses no gross error in the others.
            rows = self.pick(by_row(self.spread(errors.exact))) * energy(errors.exact) / trace.size
            trace += np.minimum(self._spread_out(2 * usual), _OF_A_ROW * np.sqrt(rows))
        inner = [growth * each + np.copysign(trace, each) for each in own.runs]
        noisier = list(map(errors.rounded, inner))
        whole = noisier if is_few or cancels else [factor * each for each in rounded]
        margin, of_parts = thresholds.WARN_NOISE  # these errors have it in them already
        return Twins(
            sound.signal,
            self._scale(growth * own.deviation + trace),
            eager=[[factor / margin * rounded[0]], [each / margin for each in noisier]],
            reason=Reason.NOISIER,
            jumps=None if sound.jumps is None else factor / margin * sound.jumps,
            most=[energy(each) / of_parts**2 for each in whole],
        )

    def _with_rounded_operands(self, noisier: Twins, own: Sound) -> Twins:
        """Another algorithm has other sums, so half of its error need not lie where these do."""
        errors, factor = self._errors, thresholds.ROUNDED_OPERANDS / 2
        seeds = range(_OPERAND_RUNS)
        runs = errors.of([self.reference.with_rounded_operands(self.tensor, n) for n in seeds])
        trace = self._spread_out(energy(*runs))
        inner = [
            base + factor * (each + np.copysign(trace, each))
            for base, each in zip(own.runs, runs, strict=False)
        ]
        eager = [[errors.rounded(each) / thresholds.WARN_NOISE[0] for each in inner]]
        scale = self._scale(errors.deviation(inner) + trace)
        return noisier.but(scale=scale, eager=eager, reason=Reason.ROUNDED_OPERANDS, most=())

    def _spread_out(self, squared_error: float) -> Array:
        """In sums of mixed signs, an element's error goes by its row's size and not by its own."""
        rows = self.pick(by_row(self.spread(self._errors.exact)))
        return np.asarray(np.sqrt(squared_error / rows.size * (rows + 1) / 2))

    def _scale(self, deviation: Array) -> Array:
        scale = math.sqrt(12) * deviation  # one rounding has ULP/√12
        return np.add(scale, self.tight.ulp, out=scale)

    def _sound(self, runs: TwinRuns) -> Sound:
        return self._errors.sound(max(runs.sound, runs.eager, 1))

    @lazy
    def _errors(self) -> TwinErrors:
        # A cycle would keep all these arrays until Python next looks for cycles.
        return TwinErrors(weakref.proxy(self), self.reference, self.floor)
