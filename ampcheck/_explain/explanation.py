"""Runs the experiments on one finding."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ampcheck._audit.plan import Check
from ampcheck._explain.causes import Cause, causes_of
from ampcheck._explain.experiments import state
from ampcheck._explain.shared_runs import SharedRuns, rounded_once
from ampcheck._explain.shrink import Shrinker, Threshold
from ampcheck._explain.trial import Trial
from ampcheck._formats import FP32, Array, widen
from ampcheck._judge.judge import judge_tensor
from ampcheck._oracle.distances import DerivedBudget
from ampcheck._results import Element, Reason, Result, Verdict
from ampcheck._worker import own_workers
from ampcheck._worker.messages import Answer

# The experiments run the oracle some dozens of times, so a larger case is cut down first.
_EXPERIMENT_ELEMENTS = 2**18
_TRIES = 10


@dataclass(frozen=True)
class WorstElement:
    element: Element
    budget: float | None  # None for exact results and stated tolerances
    operands: dict[str, float]  # of the arrays that have one value at this element


@dataclass(frozen=True)
class Explanation:
    finding: Trial
    worst_elements: list[WorstElement]
    studied: Trial  # the finding, or a part of it that is about as wrong
    causes: list[Cause]
    can_widen: bool  # whether it makes sense to ask what fp32 does
    in_fp32: Verdict | None
    why_no_fp32: Verdict | None
    smallest: Trial
    thresholds: list[Threshold]
    gave_up: bool  # the search for a smaller input ran out of trials
    varies: bool

    @property
    def within_budget(self) -> bool:
        """Whether only a stated tolerance makes this a finding."""
        trial = self.studied
        if trial.reference.approximate or not isinstance(trial.answer, Answer):
            return False
        derived = judge_tensor(trial.answer.tensors[trial.tensor], trial.reference, trial.tensor)
        return not derived.is_finding


@contextlib.contextmanager
def reproduce(result: Result, check: Check) -> Iterator[Trial | Cause | None]:
    """The finding again, on a worker of its own. A kernel that varies gets a few tries.

    If it takes more than one call to show, this gives its cause instead.
    """
    if known := state.by_reason(result.verdict):
        yield Cause(*known)
        return
    if result.verdict.reason in (Reason.OUT_OF_MEMORY, Reason.INTERNAL_ERROR):
        yield None
        return
    with own_workers():
        first = _as_tuned(Trial.of(check, result.backend, result.place, result.tensor), result)
        if result.verdict.is_finding and (found := state.by_series(result, first)):
            yield Cause(*found)
            return
        tries = itertools.chain([first], (first.but() for _ in range(_TRIES)))
        expected = result.verdict.status
        again = (t for t in tries if t.verdict.status is expected or t.verdict.is_finding)
        yield next(again, None)


def _as_tuned(usual: Trial, result: Result) -> Trial:
    """The trial under the autotune configurations that the finding names, if it names any."""
    tunings = usual.answer.tunings if isinstance(usual.answer, Answer) else ()
    found = [each.facts.get("configuration") for each in result.verdict.findings]
    named = (n for n, words in enumerate(tunings) if n and words in found)
    return next((usual.but(tuning=n) for n in named), usual)


def explain_finding(finding: Trial) -> Explanation:
    runs = SharedRuns(Shrinker(finding).halved(_EXPERIMENT_ELEMENTS))
    hangs = finding.verdict.reason == Reason.TIMEOUT
    causes = [] if hangs else causes_of(runs)
    with np.errstate(all="ignore"):
        in_fp32 = None if hangs else runs.in_fp32
        refusal = None if hangs or in_fp32 or not runs.can_widen else runs.wide.answer
        if in_fp32 and runs.finding is not finding:  # this answer must hold for the whole case
            in_fp32 = rounded_once(finding, finding.in_format(FP32), runs.varies)
        shrinker = Shrinker(runs.finding, varies=runs.varies)
        smallest = shrinker.smallest()
        return Explanation(
            finding,
            worst_elements_of(finding),
            runs.finding,
            causes,
            runs.can_widen,
            in_fp32,
            refusal if isinstance(refusal, Verdict) else None,
            smallest,
            list(shrinker.thresholds()),
            shrinker.gave_up,
            runs.varies,
        )


def worst_elements_of(trial: Trial) -> list[WorstElement]:
    verdict = trial.verdict
    aligned = {
        name: np.broadcast_to(x, trial.shape)
        for name, x in trial.arrays.items()
        if _lines_up(x, trial)
    }
    return [
        WorstElement(
            each,
            _budget(trial, each),
            {name: float(widen(x[each.index])) for name, x in aligned.items()},
        )
        for each in filter(None, (verdict.worst, *verdict.next_worst))
    ]


def _budget(trial: Trial, element: Element) -> float | None:
    estimate = trial.estimate_at(element.index)
    derived = estimate.value.dtype.kind == "f" and trial.verdict.reason != Reason.OVER_TOLERANCE
    if not derived or not np.isfinite(element.expected):
        return None
    tight = DerivedBudget(estimate.value, estimate.error, trial.result_format)
    return float(tight.budget(np.array([element.got]))[0])


def _lines_up(x: Array, trial: Trial) -> bool:
    shape = trial.shape
    if trial.original.op.pointwise and x.ndim <= len(shape):
        return all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    return x.shape == shape
