"""Makes a failing input smaller and plainer for as long as it fails in the same way."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ampcheck._explain.axes import Axis, Count, counts_of
from ampcheck._explain.trial import Trial
from ampcheck._formats import Array, format_of, widen
from ampcheck._results import Reason, Status, Verdict
from ampcheck._tensors import is_cotangent

# Counted and not timed, so that the same finding always shrinks to the same input.
_MOST_TRIALS = 600
_MOST_ELEMENTS = 2**28  # in all trials together
# Each such trial costs a wait, or a new worker.
_SLOW_REASONS: dict[Reason | None, int] = {Reason.TIMEOUT: 0, Reason.CRASH: 40}


@dataclass(frozen=True)
class Threshold:
    what: str  # a length, or an input's value
    good: float
    bad: float
    verdict: Verdict  # at `good`


class Shrinker:
    def __init__(self, failing: Trial, varies: bool = False) -> None:
        self.best, self._varies = failing, varies
        self._fault = _kind(failing.verdict)
        self._trials = _SLOW_REASONS.get(failing.verdict.reason, _MOST_TRIALS)
        self._elements = _MOST_ELEMENTS

    @property
    def gave_up(self) -> bool:
        return self._trials <= 0 or self._elements <= 0

    def halved(self, limit: int) -> Trial:
        """The case with at most `limit` elements, if cutting it costs little of its error."""
        error = self.best.verdict.budget_used or 0
        for axis in self.best.axes:
            self._halve(axis, limit, error / 2)
        return self.best

    def smallest(self) -> Trial:
        for name in self.best.odd_layouts:
            self._keeps(self.best.laid_out([name]))
        before = None
        while self.best is not before:
            before = self.best
            for axis in self._lengths():
                self._halve(axis)
            self._simplify()
            for axis in self._lengths():
                self._trim(axis)
        return self.best

    def thresholds(self) -> Iterator[Threshold]:
        """Where the fault begins, for repeating values. Random ones may pass by luck."""
        if self._varies:
            return
        if all(len(period_of(x)) <= 4 for x in self.best.arrays.values()):
            for axis in self._lengths():
                length = axis.length(self.best)
                shorter = axis.cut(self.best, 0, length - 1)
                if length > 4 and shorter and self._recovers(shorter):
                    what = f"the length of {axis}" if isinstance(axis, Axis) else axis.name
                    yield Threshold(what, length - 1, length, shorter.verdict)
        for name, x in self.best.inputs.items():
            if format_of(x) and len(period_of(x)) == 1:
                yield from self._value_threshold(name, x)

    def _lengths(self) -> list[Axis | Count]:
        return [*self.best.axes, *counts_of(self.best)]

    def _fails(self, trial: Trial) -> bool:
        self._trials -= 1
        self._elements -= trial.size
        if _kind(trial.verdict) != self._fault:
            return False
        # What fails once by luck would make a script that seldom fails.
        return not self._varies or any(trial.but().verdict.is_finding for _ in range(3))

    def _recovers(self, trial: Trial) -> bool:
        milder = not self.gave_up and not self._fails(trial) and trial.verdict.measured
        return milder and trial.verdict.status.severity < self._fault[0].severity

    def _keeps(self, trial: Trial | None, least_error: float = 0) -> bool:
        if trial is None or self.gave_up or not self._fails(trial):
            return False
        if kept := (trial.verdict.budget_used or 0) >= least_error:
            self.best = trial
        return kept

    def _halve(self, axis: Axis | Count, limit: int = -1, least: float = 0) -> None:
        while self.best.size > limit and (length := axis.length(self.best)) > 1:
            halves = (0, length // 2), (length // 2, length)
            if not any(self._keeps(axis.cut(self.best, *half), least) for half in halves):
                return

    def _trim(self, axis: Axis | Count) -> None:
        """Bisects for the most that can go from the end, and then from the start."""
        for from_end in (True, False):
            too_short = 0
            while (length := axis.length(self.best)) > too_short + 1:
                keep = (too_short + length) // 2
                start = 0 if from_end else length - keep
                if not self._keeps(axis.cut(self.best, start, start + keep)):
                    too_short = keep

    def _simplify(self) -> None:
        for name, x in self.best.arrays.items():
            period = period_of(x)
            if len(period) <= 1 and (not is_cotangent(name) or (widen(period) == 1).all()):
                continue
            starts = [period[:n] for n in range(1, min(len(period), 5))]
            constants = [np.ones(1, x.dtype), np.zeros(1, x.dtype)][: len(period)]
            for pattern in constants + starts:
                # The ones and zeros might be no valid indices.
                valid = x.dtype.kind not in "iu" or pattern.max() <= x.max()
                if valid and self._keeps(self._filled(name, pattern)):
                    break

    def _filled(self, name: str, pattern: Array) -> Trial:
        return self.best.with_arrays({name: np.resize(pattern, self.best.arrays[name].shape)})

    def _value_threshold(self, name: str, x: Array) -> Iterator[Threshold]:
        """Bisects over the bit patterns between the failing value and 1."""
        value, bits = x.ravel()[:1], f"u{x.itemsize}"
        is_slight = (self.best.verdict.budget_used or np.inf) < 4  # as a truncation is
        if is_slight or not np.isfinite(widen(value)).all() or not widen(value).all():
            return

        def number(pattern: int) -> Array:
            return np.array([pattern % 256**x.itemsize], bits).view(x.dtype)

        def at(pattern: int) -> Trial:
            return self._filled(name, number(pattern))

        bad = int(value.view(bits)[0])
        good = int(np.sign(widen(value)).astype(x.dtype).view(bits)[0])
        if good == bad or not self._recovers(at(good)):
            return
        while abs(bad - good) > 1 and not self.gave_up:
            middle = (bad + good) // 2
            good, bad = (good, middle) if self._fails(at(middle)) else (middle, bad)
        # Where rounding errors come and go there is a last failing value, but no threshold.
        beyond = (bad + (bad - good) * step for step in (1, 2, 3, 5, 8))
        before = (good + (good - bad) * step for step in (0, 1, 2, 3, 5, 8, 13, 21, 34))
        if all(self._recovers(at(n)) for n in before) and all(self._fails(at(n)) for n in beyond):
            values = (float(widen(number(each))[0]) for each in (good, bad))
            yield Threshold(name, next(values), next(values), at(good).verdict)


def _kind(verdict: Verdict) -> tuple[Status, str | None, bool]:
    """What a smaller input must keep. A result that is lost to 0 is a fault of its own."""
    return verdict.status, verdict.reason, bool(verdict.worst and verdict.worst.got == 0)


def period_of(x: Array) -> Array:
    """The shortest start of x, of up to 16 elements, that repeats to fill it. Else all of x."""
    flat = x.ravel()
    for length in range(1, min(flat.size, 17)):
        if flat[length:].tobytes() == flat[:-length].tobytes():
            return flat[:length]
    return flat
