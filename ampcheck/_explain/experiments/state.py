"""Experiments on what one call leaves to the next, and on whether calls agree."""

import dataclasses

from ampcheck._audit.series import is_users_code
from ampcheck._explain.trial import Cause, Observations, Trial
from ampcheck._results import Reason, Status, Verdict
from ampcheck._tensors import is_gradient
from ampcheck._worker import own_workers
from ampcheck._worker.history import differing
from ampcheck._worker.messages import Answer, Step

GRAD_MODE = "a forward pass that depends on requires_grad"
NONDETERMINISM = "non-determinism"
_NOT_RESET = "an accumulator or workspace that is not reset"

# The audit's own calls were the experiment for these reasons.
BY_REASON = {
    Reason.OUTPUT_OVERWRITTEN: Cause(
        "an output buffer that is used again",
        "The result was right when it was returned, and had changed after a call on other values. "
        "Allocate the output in each call.",
    ),
    Reason.GRADIENT_LOST: Cause(
        "a path that is cut off from autograd",
        "The result does not require a gradient here, and does in another case. Look for a fast "
        "path or a fallback that goes around the autograd function.",
    ),
    Reason.FROZEN_INPUT: Cause(
        "a gradient that depends on which inputs are trained",
        "The gradient is right while all inputs require one. Look for a test of only one input's "
        "requires_grad, or for the wrong index into needs_input_grad.",
    ),
    Reason.NOT_DETERMINISTIC: Cause(
        NONDETERMINISM,
        "The values are accurate, but not the same in each call. Atomic additions do that.",
    ),
    Reason.NOT_BATCH_INVARIANT: Cause(
        "a result that depends on the batch",
        "The values are accurate, but depend on the other rows or on their number. Look for a "
        "tile size or a split of a sum that is chosen by the batch size.",
    ),
}
# The cause of a fault that these calls bring out.
_BY_STEPS = {
    (Step.OWN, Step.OWN): Cause(_NOT_RESET, "A second call on the very same tensors goes wrong."),
    (Step.PERTURBED_ELSEWHERE, Step.OWN): Cause(
        "a stale cache that is keyed by shape",
        "It goes wrong after a call on other tensors of the same shapes.",
    ),
    (Step.PERTURBED, Step.OWN): Cause(
        "a stale cache that is keyed by data_ptr or id",
        "It goes wrong after a call on other values in the same tensors, and stays right after "
        "one on other tensors.",
    ),
    (Step.INTERLEAVED,): Cause(
        "global state between forward and backward",
        "It goes wrong if another forward pass runs before the backward. Save what backward needs "
        "in its context.",
    ),
}
_REPEATS = 6


def as_tuned(usual: Trial, verdict: Verdict) -> Trial:
    """The trial under the autotune configurations that the verdict names, if it names any."""
    found = [each.facts.get("configuration") for each in verdict.findings]
    named = (n for n, words in enumerate(usual.returned.tunings) if n and words in found)
    return next((usual.but(tuning=n) for n in named), usual)


def by_series(audited: Verdict, first: Trial) -> Cause | None:
    """The cause of a finding that not every call shows. `first` is a new process's first call."""
    answer, is_users = first.answer, is_users_code(first.check, first.backend)
    is_odd = audited.reason == Reason.UNREPEATABLE and first.verdict.is_finding
    if is_odd and not any(first.but().verdict.is_finding for _ in range(_REPEATS)):
        return Cause(
            "a first call that differs from the later ones",
            f"The first call of a new process is wrong, and the next {_REPEATS} are right. Look "
            "for a buffer that is set up late, or an autotuner whose trials add into the output.",
        )
    if not isinstance(answer, Answer) or first.verdict.is_finding:
        return None
    right = f"The first call of a new process gives `{first.verdict.status}`."
    again = [first.but() for _ in range(_REPEATS)] if is_users else []
    if again and all(each.verdict.is_finding for each in again):
        wrong = f"The same call then goes wrong {_REPEATS} times in a row."
        return Cause(_NOT_RESET, f"{right} {wrong}")
    if any(_differs(answer, each.answer, first.tensor) for each in again):
        return None  # it varies, and the audit may have seen an unlucky run
    if not is_gradient(first.tensor) and (found := _with_gradients(first)) and found.is_finding:
        without = f"Without gradients the verdict is `{first.verdict.status}`."
        return Cause(GRAD_MODE, f"{without} On inputs that require them it is `{found.status}`.")
    if not is_users:
        return None
    for steps, (title, evidence) in _BY_STEPS.items():
        if (is_gradient(first.tensor) or Step.INTERLEAVED not in steps) and _fails(first, steps):
            return Cause(title, f"{right} {evidence}")
    if audited.deterministic and audited.measured:
        return Cause(
            "state that an earlier case left behind",
            f"{right} In the audit it was wrong each time, after other cases had run. Look for a "
            "cache whose key lacks a size, a dtype or an attribute.",
        )
    return None


def varies(finding: Trial) -> Observations:
    if finding.varies:
        seen = dict.fromkeys(f"{run[finding.worst.index]:.6g}" for run in finding.reruns)
        again = f"{len(finding.reruns)} runs on the same bits"
        yield f"{again} gave these values for the worst element: {', '.join(seen)}."


def only_without_gradients(finding: Trial) -> Observations:
    if is_gradient(finding.tensor) or finding.verdict.status is not Status.FAIL or finding.varies:
        return
    # A library's paths differ by design.
    found = is_users_code(finding.check, finding.backend) and _with_gradients(finding)
    if found and found.status is Status.PASS:
        yield "Without gradients it fails. On inputs that require them, the same call passes."


def _with_gradients(trial: Trial) -> Verdict | None:
    answer = trial.call.inference and trial.ask_kernel(steps=(Step.FOR_GRADIENTS,))
    return trial.verdict_on(answer) if isinstance(answer, Answer) else None


def _fails(trial: Trial, steps: tuple[Step, ...]) -> bool:
    """Whether these calls end in a finding, in a process of their own."""
    with own_workers():
        answer = trial.ask_kernel(steps=steps)
    if isinstance(answer, Answer) and Step.OWN in answer.history.others:
        answer = dataclasses.replace(answer, tensors=answer.history.others[Step.OWN])
    return trial.verdict_on(answer).is_finding


def _differs(first: Answer, again: Answer | Verdict, tensor: str) -> bool:
    return isinstance(again, Verdict) or tensor in differing(first.tensors, again.tensors)
