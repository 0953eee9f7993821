"""Runs the experiments on one finding."""

import itertools
from dataclasses import dataclass

import numpy as np

from ampcheck._audit.plan import Check
from ampcheck._explain.causes import causes_of
from ampcheck._explain.experiments import state
from ampcheck._explain.shrink import Shrinker, Threshold
from ampcheck._explain.trial import Cause, Trial
from ampcheck._results import Reason, Result, Verdict

# The experiments run the oracle some dozens of times, so a larger case is cut down first.
_EXPERIMENT_ELEMENTS = 2**18
_TRIES = 10


@dataclass(frozen=True)
class Explanation:
    finding: Trial
    studied: Trial  # the finding, or a part of it that is about as wrong
    causes: list[Cause]
    in_fp32: Verdict | None
    smallest: Trial
    thresholds: list[Threshold]
    gave_up: bool  # the search for a smaller input ran out of trials


def reproduce(result: Result, check: Check) -> Trial | Cause | str:
    """The finding again, or why there is nothing to experiment on.

    A kernel that varies gets a few tries. If it takes more than one call to show, this gives its
    cause instead.
    """
    verdict, gone = result.verdict, "It did not come back in further runs, so no experiment ran."
    if verdict.reason in (Reason.DETACHED_OUTPUT, Reason.RACE, Reason.READ_UNWRITTEN):
        return "No value is wrong, so there is no experiment and no script."
    if verdict.reason in state.BY_REASON:
        return state.BY_REASON[verdict.reason]
    if verdict.reason in (Reason.OUT_OF_MEMORY, Reason.INTERNAL_ERROR):
        return gone
    first = state.as_tuned(Trial.of(check, result.backend, result.place, result.tensor), verdict)
    if verdict.is_finding and (cause := state.by_series(verdict, first)):
        return cause
    tries = itertools.chain([first], (first.but() for _ in range(_TRIES)))
    again = (t for t in tries if t.verdict.status is verdict.status or t.verdict.is_finding)
    return next(again, gone)


@np.errstate(all="ignore")
def explain_finding(finding: Trial) -> Explanation:
    studied = Shrinker(finding).halved(_EXPERIMENT_ELEMENTS)
    causes, in_fp32 = [] if finding.hangs else causes_of(studied), studied.in_fp32
    if in_fp32 and studied is not finding:  # this answer must hold for the whole case
        in_fp32 = finding.rounded_once(studied.varies)
    shrinker = Shrinker(studied, studied.varies)
    smallest, thresholds = shrinker.smallest(), list(shrinker.thresholds())
    return Explanation(finding, studied, causes, in_fp32, smallest, thresholds, shrinker.gave_up)
