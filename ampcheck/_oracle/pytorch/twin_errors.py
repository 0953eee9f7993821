"""The errors of a sound kernel, from those of the reference in its own types."""

import math
from dataclasses import dataclass

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._floors import Floor, share_of
from ampcheck._formats import Array
from ampcheck._oracle.distances import norm
from ampcheck._oracle.evidence import Evidence
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.pytorch.averages import locally, signs, smoothed, typical_of
from ampcheck._oracle.pytorch.choices import Kind
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._tensors import is_gradient, output_label


@dataclass(frozen=True)
class Sound:
    """A sound kernel's errors before its last rounding."""

    runs: list[Array]
    deviation: Array  # what to expect of each element
    gain: float  # the systematic error that fp32 may leave


class TwinErrors:
    """Arrays are as in the evidence. They are 0 where an element has no one value that fits."""

    def __init__(self, evidence: Evidence, reference: TorchReference, floor: Floor) -> None:
        self._evidence, self._reference, self._tensor = evidence, reference, evidence.tensor
        self._floor = floor
        counted = np.isfinite(evidence.tight.nearest) | (not evidence.is_float)
        counted = counted if evidence.undecided is None else counted & ~evidence.undecided
        self._is_counted = None if counted.all() else counted
        self.exact = self._counted(evidence.tight.expected)
        self._by_count: dict[int, Sound] = {}

    def of(self, runs: list[dict[str, Array]]) -> list[Array]:
        """The errors of these runs. One in which a choice has changed the shape has none."""
        evidence = self._evidence
        return [
            self._counted(evidence.pick(x) - evidence.tight.expected)
            if (x := each.get(self._tensor)) is not None and x.shape == evidence.judged.shape
            else np.zeros(self.exact.shape)
            for each in runs
        ]

    def as_written(self, seed: int = 0) -> Array:
        return self.of([self._reference.twin(seed).tensors])[0] if seed else self._of_first_twin

    @lazy
    def _of_first_twin(self) -> Array:
        return self.of([self._reference.twin(0).tensors])[0]

    def rounded(self, errors: Array) -> Array:
        """The errors after the last rounding."""
        evidence = self._evidence
        rounded = evidence.format.nearest(self.exact + errors)
        return evidence.usable(np.subtract(rounded, self.exact, out=rounded))

    def deviation(self, runs: list[Array]) -> Array:
        """What to expect of each element."""
        evidence, counted, variance = self._evidence, self._is_counted, np.square(runs[0])
        for each in runs[1:]:
            variance += np.square(each)
        if runs[1:]:
            variance /= len(runs)
        mask = None if evidence.is_whole else evidence.judged
        mask = mask if counted is None else evidence.spread(counted)
        fitted = smoothed(evidence.spread(variance), evidence.spread(self.exact), mask)
        return evidence.pick(np.sqrt(fitted, out=fitted))

    @lazy
    def terms(self) -> Array:
        """The size of each element's terms, or 0 where that is not known."""
        terms = self._reference.terms.get(self._tensor)
        return 0 * self.exact if terms is None else self._counted(self._evidence.pick(terms))

    def sound(self, count: int) -> Sound:
        """From the code as written, and `count` - 1 runs of it with other roundings."""
        if count not in self._by_count:
            self._by_count[count] = self._sound(count)
        return self._by_count[count]

    def _sound(self, count: int) -> Sound:
        evidence, reference, exact = self._evidence, self._reference, self.exact
        precision, signal = reference.precision, exact
        # How the result was made costs a run to learn, and 16 bits hide it from a sound kernel.
        is_known = count > 1 or evidence.format is precision.accumulator
        if is_known and not (evidence.is_rounded or self._floor.inner):
            return Sound([0 * exact] * count, np.zeros(exact.shape), 0.0)
        if (name := output_label(self._tensor)) in reference.mutated:
            # An optimizer's step may be a millionth of the parameter, and is what must be right.
            signal = self._counted(exact - evidence.pick(reference.inputs[name]))
        raw = [self.as_written(), *(self.as_written(n) / math.sqrt(2) for n in range(1, count))]
        if self.ruined is not None:
            # It is no standard there. A decent kernel in 16 bits stands in for it.
            decent = precision.working.unit_roundoff * np.fmax(np.abs(exact), locally(exact))
            raw = [np.where(self.ruined, np.clip(x, -decent, decent), x) for x in raw]

        spare, unit = 2.0**thresholds.SPARE_BITS, precision.accumulator.unit_roundoff
        is_short, size = is_known and evidence.is_pointwise, norm(signal)
        most, gain = (spare, thresholds.FP32_GAIN / spare) if is_short else self._after_a_sum
        # That is for errors of fp32's size. Those of 16-bit steps count once.
        usual = sum(map(norm, raw)) / count
        factor = min(max(8 * unit * most * size / usual, 1), most) if usual else 1
        # A few elements may all lie where the function is steep, and fp32's errors are large.
        is_few = reference.extreme and exact.size <= thresholds.MIN_ELEMENTS
        factor = most if is_few and not reference.twin(0).rounds else factor
        floor = np.abs(exact)
        floor *= spare * unit
        floor += thresholds.FP32_FLOOR * typical_of(signal)
        gain *= min(size / ((size if signal is exact else norm(exact)) or 1), 1)
        if count > 1:
            # A result that cancels is as exact as its terms are, even if the twin's cancel exactly.
            cancels = self.terms > thresholds.CANCELS * np.abs(exact)
            roundings = 2 if is_short else most / spare * cancels
            floor += (roundings * unit + self._floor.inner * is_few) * self.terms
        if reference.extreme:
            share = share_of(self._tensor, evidence.format, precision.working)
            factor *= thresholds.EXTREME_FACTOR
            own = self._floor.beside(factor * usual / (size or 1))
            floor += own.around(signal, size / math.sqrt(evidence.judged.size), share)
            # Autograd's terms may cancel in each of a few elements, as in a norm over one.
            floor += self._floor.at_zero * (not size or (is_few and is_gradient(self._tensor)))
            gain += self._floor.gain(share)
        floor *= signs(exact.size)
        runs = [self._counted(errors * factor + floor) for errors in raw]
        return Sound(runs, self.deviation(runs), gain)

    @property
    def _after_a_sum(self) -> tuple[float, float]:
        """How many times the twin's errors count, and the gain that is allowed besides."""
        size, axis = self._reference.largest_input
        longest = max(size // self._evidence.judged.size, axis)
        # A sum in turn errs with the root of its length, and PyTorch's hardly does.
        return max(thresholds.AFTER_A_SUM, math.sqrt(longest) / 2), thresholds.FP32_GAIN

    @lazy
    def ruined(self) -> Array | None:
        """Where the reference in its own types is far off, and not because its terms cancel."""
        # An extreme case on which it is far off is dropped instead.
        if self._reference.extreme or self._far_off(self.exact) is None:
            return None
        size = self._counted(self._evidence.pick(self._reference.uncancelled(self._tensor)))
        return self._far_off(np.fmax(np.abs(self.exact), size))

    def _far_off(self, size: Array) -> Array | None:
        """Where the code as written is far off, beside elements of this size."""
        reference, errors = self._reference, self.as_written()
        gross = thresholds.GROSS_GRADIENT if is_gradient(self._tensor) else thresholds.GROSS_ERROR
        # A result may be 0 whatever the inputs, as the gradient of a bias before a norm is.
        cancels = thresholds.CANCELS / (16 if is_gradient(self._tensor) else 1)
        error, whole = norm(errors), norm(size)
        if error > cancels * whole:
            return None
        if error > gross * whole:
            return np.ones(size.shape, bool)
        least = thresholds.GROSS_LOCALLY * typical_of(size)
        if not max(errors.max(), -errors.min()) > least:
            return None
        found = locally(errors) > np.fmax(thresholds.GROSS_LOCALLY * locally(size), least)
        # One element that crosses a kink is no ruin.
        may_jump = found.any() and reference.choices.has(Kind.KINK, Kind.ROUND, Kind.POOL)
        is_jump = may_jump and "overflow" not in reference.twin(1).range_errors
        return found if found.any() and not is_jump else None

    def _counted(self, x: Array) -> Array:
        x = x if self._is_counted is None else np.where(self._is_counted, x, 0)
        return x if math.isfinite(x.sum()) else np.nan_to_num(x, nan=0, posinf=0, neginf=0)
