"""The runs and measures that several experiments share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampcheck._explain.axes import Axis, axes_of
from ampcheck._explain.trial import Trial
from ampcheck._formats import BF16, FP16, FP32, Array, format_of
from ampcheck._oracle.distances import DerivedBudget, distance, same
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twins import TwinKind, eager_twins, result_of
from ampcheck._results import Element, Reason, Verdict
from ampcheck._tensors import is_cotangent
from ampcheck._worker.messages import Answer

_RERUNS = 6
RUNS_IF_VARYING = 100


@dataclass(frozen=True)
class SharedRuns:
    """A finding, and the further runs of its kernel. Each is made once, when it is first needed."""

    finding: Trial

    @lazy
    def axes(self) -> list[Axis]:
        return axes_of(self.finding)

    @property
    def worst_elements(self) -> list[Element]:
        verdict = self.finding.verdict
        return [verdict.worst, *verdict.next_worst] if verdict.worst else []

    @lazy
    def wrong(self) -> Array:
        """The elements beyond their budget. If only the pool objects, those not rounded rightly."""
        finding = self.finding
        if (beyond := outside(finding)).any() or finding.verdict.reason == Reason.OVER_TOLERANCE:
            return beyond
        rounded = finding.result_format.nearest(finding.expected)
        return np.asarray(finding.evidence.judged & (finding.got != rounded))

    @lazy
    def wide(self) -> Trial:
        return self.finding.in_format(FP32) if self.can_widen else self.finding

    @lazy
    def reruns(self) -> list[Array]:
        runs = [self.finding.got, *(self.finding.but().got for _ in range(_RERUNS))]
        return [run for run in runs if run is not None]

    @lazy
    def varies(self) -> bool:
        """Whether runs on the same bits differ by enough of the error to be its cause."""
        if self.finding.got is None or not self.worst_elements or not self.wrong.any():
            return False
        values = np.array([run[self.wrong] for run in self.reruns])
        error = np.abs(values[0] - self.finding.expected[self.wrong])
        moved = ~same(values, values[0]).all(axis=0) & ~(np.ptp(values, axis=0) < error / 2)
        return bool(moved.mean() >= 0.25)

    @lazy
    def in_fp32(self) -> Verdict | None:
        """The verdict on the kernel's fp32 result, rounded once. None if it has no such result."""
        if not self.can_widen or self._stays_narrow:
            return None
        return rounded_once(self.finding, self.wide, self.varies)

    @property
    def can_widen(self) -> bool:
        """Whether a run in fp32 makes sense: not where the operands or results are quantised."""
        formats = [self.finding.format, *self.finding.original.precision.outputs.values()]
        return self.finding.format.stored is not FP32 and not any(f.is_quantized for f in formats)

    @property
    def _stays_narrow(self) -> bool:
        """Whether the kernel takes fp32 only to cast it down, as its results' few digits show."""
        if self.ordinary_fp32.got is None or self.ordinary_fp32.expected.dtype.kind != "f":
            return False
        trials = [self.ordinary_fp32, *draws(self.wide)[1:]]
        pairs = [(t.got.ravel(), t.expected.ravel()) for t in trials if t.got is not None]
        got, expected = (np.concatenate(each) for each in zip(*pairs, strict=True))
        for fmt in (FP16, BF16) if self.finding.result_format is not FP32 else ():
            inexact = np.isfinite(got) & (fmt.nearest(expected) != FP32.nearest(expected))
            telling = np.unique(got[inexact & (np.abs(got) > 0)])
            if len(telling) > 3 and (fmt.nearest(telling) == telling).all():
                return True
        return False

    @property
    def cured_by_fp32(self) -> bool:
        return bool(self.in_fp32 and self.in_fp32.measured) and not self.shared_by_fp32

    @lazy
    def shared_by_fp32(self) -> bool:
        """Whether the fault is there with no 16-bit number involved."""
        if self.in_fp32 is None or not self.in_fp32.is_finding:
            return self.finding.format.stored is FP32
        if (
            self.varies
            or self.wide.got is None
            or not self.worst_elements
            or self.finding.original.op.values_at
        ):
            return True
        # fp32 may have a lesser fault of its own, in other elements.
        worst, fmt = self.worst_elements[0], self.finding.result_format
        results = np.array([worst.got, fmt.nearest(self.wide.got[worst.index])])
        narrow, wide = distance(results, np.full(2, worst.expected), fmt)
        return bool(wide > 0 and wide >= narrow / 2)

    def cut_to(self, length: int) -> Trial:
        trial = self.finding
        for axis in self.axes:
            trial = axis.cut(trial, 0, min(axis.length(trial), length)) or trial
        return trial

    @lazy
    def ordinary(self) -> Trial:
        return with_ordinary_values(self.finding)

    @lazy
    def ordinary_fp32(self) -> Trial:
        return with_ordinary_values(self.wide)


def rounded_once(finding: Trial, wide: Trial, varies: bool) -> Verdict | None:
    """The verdict on `wide`, rounded once. For a kernel that varies, the worst of many runs."""
    runs = [wide, *(wide.but() for _ in range(RUNS_IF_VARYING - 1 if varies else 0))]
    verdicts = filter(None, (_rounded_once(finding, run) for run in runs))
    return max(verdicts, key=lambda verdict: verdict.badness, default=None)


def _rounded_once(finding: Trial, wide: Trial) -> Verdict | None:
    answer = wide.answer
    if not isinstance(answer, Answer) or finding.tensor not in answer.tensors:
        return None
    if format_of(answer.tensors[finding.tensor]) not in (None, FP32):
        return None
    rounded = {
        name: finding.format_of(name).round(x) if format_of(x) else x
        for name, x in answer.tensors.items()
    }
    return finding.verdict_on(Answer(rounded, answer.fault.findings if answer.fault else ()))


def with_ordinary_values(trial: Trial, positive: bool = False, seed: int = 0) -> Trial:
    """The same shapes, filled with random values of order 1."""
    random = np.random.default_rng(seed)
    return trial.with_values(
        lambda _, x: random.uniform(0.5, 1.5, x.shape) if positive else random.normal(size=x.shape)
    )


def draws(trial: Trial, positive: bool = False) -> list[Trial]:
    """Trials on ordinary values: several, if one has too few results to say anything."""
    count = 1 if math.prod(trial.shape) >= 64 else 8
    return [with_ordinary_values(trial, positive, seed) for seed in range(count)]


def scaled(trial: Trial, factor: float) -> Trial:
    return trial.with_values(lambda name, x: x if is_cotangent(name) else x * factor)


def tight_budget(trial: Trial) -> Array:
    assert trial.got is not None
    error = trial.bound.error
    return DerivedBudget(trial.expected, error, trial.result_format).budget(trial.got)


def outside(trial: Trial) -> Array:
    assert trial.got is not None
    estimate = trial.bound
    budget = DerivedBudget(estimate.value.ravel(), estimate.error.ravel(), trial.result_format)
    beyond = (budget.used(trial.got.ravel()) > 1).reshape(trial.got.shape)
    return np.asarray(beyond & trial.evidence.judged)


def error_norm(trial: Trial, got: Array | None = None) -> float:
    """The L2 error over that of the result, where there is one. NaN if the kernel did not run."""
    got = trial.got if got is None else got
    if got is None:
        return np.nan
    counted = trial.evidence.defined() & (np.abs(trial.expected) <= trial.result_format.largest)
    gaps = np.nan_to_num((got - trial.expected)[counted], nan=np.inf, posinf=np.inf, neginf=np.inf)
    size = max(float(np.linalg.norm(trial.expected[counted])), trial.result_format.smallest_normal)
    return float(np.linalg.norm(gaps) / size)


def twin_errors(trial: Trial, kinds: Callable[[Reference, str], list[TwinKind]]) -> list[float]:
    reference, tensor = trial.reference, trial.tensor
    twins = [] if reference.approximate else kinds(reference, tensor)
    return [error_norm(trial, result_of(kind, reference, tensor)) for kind in twins]


def excess(trial: Trial) -> float:
    """The kernel's error as a multiple of what rounding after each step costs."""
    if trial.got is None:
        return np.nan
    errors = twin_errors(trial, eager_twins)
    errors.append(error_norm(trial, trial.expected + tight_budget(trial) / 2))
    usual = max([each for each in errors if 0 < each < np.inf], default=1e-300)
    return error_norm(trial) / usual


def relative_error(trial: Trial, element: Element) -> float:
    """One element's relative error, which is infinite where there is no finite result."""
    if trial.got is None:
        return np.inf
    got, expected = trial.got[element.index], trial.expected[element.index]
    error = 0.0 if got == expected else abs(got - expected) / abs(expected)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
