"""From a kernel's replies to a verdict for each tensor."""

import dataclasses
import functools
from collections.abc import Sequence

from ampcheck._audit.calls import NO_REFERENCE_GRADIENT, Replies
from ampcheck._audit.misfits import with_values_judged
from ampcheck._audit.plan import Check
from ampcheck._backends.registry import traits_of
from ampcheck._formats import format_of
from ampcheck._judge.judge import Judge
from ampcheck._oracle.device import Device
from ampcheck._oracle.reference import Reference
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._spec.cases import Case
from ampcheck._tensors import OUT, is_gradient, output_label
from ampcheck._worker.messages import Answer


def verdicts_on(judge: Judge, case: Case, everyones: Sequence[Replies]) -> list[dict[str, Verdict]]:
    reference = judge.reference

    def is_known(name: str) -> bool:
        return not reference.approximate or name in reference.tight

    def verdict(name: str, reply: Answer | Verdict, judged: dict[str, Verdict]) -> Verdict:
        if isinstance(reply, Verdict):
            return reply
        if name in judged:
            found = judged[name].plus(*reply.findings)
            return _with_cotangents_left_out(found, reply, case) if is_gradient(name) else found
        if not is_known(name):
            return NO_REFERENCE_GRADIENT
        return Verdict.of(Reason.NO_BACKWARD if is_gradient(name) else Reason.MISSING_OUTPUT)

    tensors = [
        {
            name: reply.tensors[name]
            for name, reply in replies.items()
            if isinstance(reply, Answer) and name in reply.tensors and is_known(name)
        }
        for replies in everyones
    ]
    skipped = [_left_out(replies, case) for replies in everyones]
    judged: dict[int, dict[str, Verdict]] = {}
    # Backends share a reference unless their gradients come from other cotangents.
    for outputs in dict.fromkeys(skipped):
        numbers = [number for number, each in enumerate(skipped) if each == outputs]
        own = reference.without_cotangents(outputs) if outputs else reference
        theirs = dataclasses.replace(judge, reference=own)
        for n, found in zip(numbers, theirs.verdicts([tensors[n] for n in numbers]), strict=True):
            judged[n] = {
                k: with_values_judged(theirs, k, x, found[k]) for k, x in tensors[n].items()
            }
    return [
        {name: verdict(name, reply, judged[number]) for name, reply in replies.items()}
        for number, replies in enumerate(everyones)
    ]


def _left_out(replies: Replies, case: Case) -> tuple[str, ...]:
    answers = (reply for name, reply in replies.items() if is_gradient(name))
    return left_out_of(
        next((each for each in answers if isinstance(each, Answer)), Answer({})), case
    )


def left_out_of(answer: Answer, case: Case) -> tuple[str, ...]:
    """The outputs whose cotangents do not count. One that the spec states is not excused."""
    return (*answer.unchecked, *(name for name in answer.detached if name not in case.cotangents))


def _with_cotangents_left_out(verdict: Verdict, answer: Answer, case: Case) -> Verdict:
    if answer.unchecked:
        why = (
            "this backward takes one cotangent. "
            "A --kernel-grad whose first parameter is `cotangents` gets all."
        )
        return with_unchecked(verdict, answer.unchecked, why)
    detached = [name for name in answer.detached if name not in case.cotangents]
    if not detached:
        return verdict
    label = output_label(detached[0])
    return verdict.plus(Finding.of(Reason.DETACHED_OUTPUT, outputs=tuple(detached), label=label))


def with_unchecked(verdict: Verdict, outputs: Sequence[str], why: str) -> Verdict:
    return verdict.plus(Finding.of(Reason.ONE_COTANGENT, outputs=tuple(outputs), why=why))


def judge_for(
    check: Check, reference: Reference, threads: int, device: Device | None = None
) -> Judge:
    tolerance = functools.partial(check.case.tolerance, check.format.name)
    return Judge(reference, tolerance, check.exhaustive, threads, device)


def other_dtype_rules(
    check: Check, reference: Reference, backend: str, verdicts: dict[str, Verdict]
) -> dict[str, Verdict] | None:
    """A captured case has its model's mix of dtypes, which another library's op need not take."""
    if not check.case.origin or check.kernel or traits_of(backend).mixes_dtypes:
        return None
    out, mixed = verdicts[OUT], len({format_of(x) for x in reference.inputs.values()} - {None}) > 1
    if out.reason != Reason.WRONG_DTYPE and not (mixed and out.reason == Reason.EXCEPTION):
        return None
    detail = f"The library does not combine dtypes as the captured call did. {out.detail}"
    return dict.fromkeys(verdicts, Verdict.of(Reason.NO_KERNEL, detail))
