"""Experiments on what one call leaves to the next. Each series gets a process of its own."""

import dataclasses

from ampcheck._audit.series import is_users_code
from ampcheck._explain.shared_runs import SharedRuns
from ampcheck._explain.trial import Trial
from ampcheck._results import Reason, Result, Status, Verdict
from ampcheck._tensors import is_gradient
from ampcheck._worker import own_workers
from ampcheck._worker.history import differing
from ampcheck._worker.messages import Answer, Step

Found = tuple[str, str]  # a cause's code, and the evidence

TITLES = {
    "output_buffer": "an output buffer that is used again",
    "not_reset": "an accumulator or workspace that is not reset",
    "cache_by_shape": "a stale cache that is keyed by shape",
    "cache_by_address": "a stale cache that is keyed by data_ptr or id",
    "global_state": "global state between forward and backward",
    "earlier_case": "state that an earlier case left behind",
    "first_call": "a first call that differs from the later ones",
    "grad_mode": "a forward pass that depends on requires_grad",
    "cut_off": "a path that is cut off from autograd",
    "frozen": "a gradient that depends on which inputs are trained",
    "batch": "a result that depends on the batch",
}
# The audit's own calls were the experiment for these reasons.
_BY_REASON = {
    Reason.OUTPUT_OVERWRITTEN: (
        "output_buffer",
        "The result was right when it was returned, and had changed after a call on other values. "
        "Allocate the output in each call.",
    ),
    Reason.GRADIENT_LOST: (
        "cut_off",
        "The result does not require a gradient here, and does in another case. Look for a fast "
        "path or a fallback that goes around the autograd function.",
    ),
    Reason.FROZEN_INPUT: (
        "frozen",
        "The gradient is right while all inputs require one. Look for a test of only one input's "
        "requires_grad, or for the wrong index into needs_input_grad.",
    ),
    Reason.NOT_DETERMINISTIC: (
        "nondeterminism",
        "The values are accurate, but not the same in each call. Atomic additions do that.",
    ),
    Reason.NOT_BATCH_INVARIANT: (
        "batch",
        "The values are accurate, but depend on the other rows or on their number. Look for a "
        "tile size or a split of a sum that is chosen by the batch size.",
    ),
}
_REPEATS = 6


def by_reason(verdict: Verdict) -> Found | None:
    return _BY_REASON.get(verdict.reason) if verdict.reason else None


def by_series(result: Result, first: Trial) -> Found | None:
    """The cause of a finding that not every call shows. `first` is a new process's first call."""
    answer, is_users = first.answer, is_users_code(first.check, first.backend)
    is_odd = result.verdict.reason == Reason.UNREPEATABLE and first.verdict.is_finding
    if is_odd and not any(first.but().verdict.is_finding for _ in range(_REPEATS)):
        return "first_call", (
            f"The first call of a new process is wrong, and the next {_REPEATS} are right. Look "
            "for a buffer that is set up late, or an autotuner whose trials add into the output."
        )
    if not isinstance(answer, Answer) or first.verdict.is_finding:
        return None
    right = f"The first call of a new process gives `{first.verdict.status}`."
    again = [first.but() for _ in range(_REPEATS)] if is_users else []
    if again and all(each.verdict.is_finding for each in again):
        return "not_reset", f"{right} The same call then goes wrong {_REPEATS} times in a row."
    if any(_differs(answer, each.answer, first.tensor) for each in again):
        return None  # it varies, and the audit may have seen an unlucky run
    if not is_gradient(first.tensor) and (found := _with_gradients(first)) and found.is_finding:
        without = f"Without gradients the verdict is `{first.verdict.status}`."
        return "grad_mode", f"{without} On inputs that require them it is `{found.status}`."
    if not is_users:
        return None
    for code, steps, evidence in _SERIES:
        if (is_gradient(first.tensor) or Step.INTERLEAVED not in steps) and _fails(first, steps):
            return code, f"{right} {evidence}"
    if result.verdict.deterministic and result.verdict.measured:
        return "earlier_case", (
            f"{right} In the audit it was wrong each time, after other cases had run. Look for a "
            "cache whose key lacks a size, a dtype or an attribute."
        )
    return None


_SERIES = [
    (
        "not_reset",
        (Step.OWN, Step.OWN),
        "A second call on the very same tensors goes wrong.",
    ),
    (
        "cache_by_shape",
        (Step.PERTURBED_ELSEWHERE, Step.OWN),
        "It goes wrong after a call on other tensors of the same shapes.",
    ),
    (
        "cache_by_address",
        (Step.PERTURBED, Step.OWN),
        "It goes wrong after a call on other values in the same tensors, and stays right after "
        "one on other tensors.",
    ),
    (
        "global_state",
        (Step.INTERLEAVED,),
        "It goes wrong if another forward pass runs before the backward. Save what backward needs "
        "in its context.",
    ),
]


def only_without_gradients(runs: SharedRuns) -> str | None:
    finding = runs.finding
    if is_gradient(finding.tensor) or finding.verdict.status is not Status.FAIL or runs.varies:
        return None
    if not is_users_code(finding.check, finding.backend):  # a library's paths differ by design
        return None
    found = _with_gradients(finding)
    if found is None or found.status is not Status.PASS:
        return None
    return "Without gradients it fails. On inputs that require them, the same call passes."


def _with_gradients(trial: Trial) -> Verdict | None:
    answer = trial.call.inference and trial.ask_kernel(steps=(Step.FOR_GRADIENTS,))
    return trial.verdict_on(answer) if isinstance(answer, Answer) else None


def _fails(trial: Trial, steps: tuple[Step, ...]) -> bool:
    with own_workers():
        answer = trial.ask_kernel(steps=steps)
    if isinstance(answer, Answer) and Step.OWN in answer.history.others:
        answer = dataclasses.replace(answer, tensors=answer.history.others[Step.OWN])
    return trial.verdict_on(answer).is_finding


def _differs(first: Answer, again: Answer | Verdict, tensor: str) -> bool:
    return isinstance(again, Verdict) or tensor in differing(first.tensors, again.tensors)
