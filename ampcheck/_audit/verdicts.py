"""From a kernel's replies to a verdict for each tensor."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ampcheck._audit.calls import NO_REFERENCE_GRADIENT, Replies
from ampcheck._audit.plan import Check
from ampcheck._formats import Array, widen
from ampcheck._judge.judge import Judge, Tensors
from ampcheck._memo import Memo
from ampcheck._oracle.device import Device
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Reference
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._spec.cases import Case
from ampcheck._tensors import is_gradient, output_label
from ampcheck._worker.messages import Answer


def verdicts_on(judge: Judge, case: Case, everyones: Sequence[Replies]) -> list[dict[str, Verdict]]:
    reference = judge.reference

    def is_known(name: str) -> bool:
        return not reference.approximate or name in reference.tight

    def verdict(name: str, reply: Answer | Verdict, judged: dict[str, Verdict]) -> Verdict:
        if isinstance(reply, Verdict):
            return reply
        if name in judged:
            gaps = _cotangents_left_out(reply, case) if is_gradient(name) else ()
            return judged[name].plus(*reply.findings, *gaps)
        if not is_known(name):
            return NO_REFERENCE_GRADIENT
        return Verdict.of(Reason.NO_BACKWARD if is_gradient(name) else Reason.MISSING_OUTPUT)

    # Gradients come first, since a run of the reference that is made for them serves the outputs.
    tensors = [
        {
            name: reply.tensors[name]
            for name in sorted(replies, key=is_gradient, reverse=True)
            if isinstance(reply := replies[name], Answer)
            and name in reply.tensors
            and is_known(name)
        }
        for replies in everyones
    ]
    skipped = [_left_out(replies, case) for replies in everyones]
    judged: dict[int, dict[str, Verdict]] = {}
    # Backends share a reference unless their gradients come from other cotangents.
    for outputs in dict.fromkeys(skipped):
        numbers = [number for number, each in enumerate(skipped) if each == outputs]
        theirs = judge  # a copy would not have the verdicts that it remembers
        if outputs:
            theirs = dataclasses.replace(judge, reference=reference.without_cotangents(outputs))
        for n, found in zip(numbers, theirs.verdicts([tensors[n] for n in numbers]), strict=True):
            judged[n] = {k: _with_values(theirs, k, x, found[k]) for k, x in tensors[n].items()}
    return [
        {name: verdict(name, reply, judged[number]) for name, reply in replies.items()}
        for number, replies in enumerate(everyones)
    ]


def _left_out(replies: Replies, case: Case) -> tuple[str, ...]:
    answers = (x for name, x in replies.items() if is_gradient(name) and isinstance(x, Answer))
    return left_out_of(next(answers, Answer({})), case)


def left_out_of(answer: Answer, case: Case) -> tuple[str, ...]:
    """The outputs whose cotangents do not count. One that the spec states is not excused."""
    return (*answer.unchecked, *(name for name in answer.detached if name not in case.cotangents))


def _cotangents_left_out(answer: Answer, case: Case) -> Iterator[Finding]:
    if answer.unchecked:
        why = (
            "this backward takes one cotangent. "
            "A --kernel-grad whose first parameter is `cotangents` gets all."
        )
        yield Finding.of(Reason.ONE_COTANGENT, outputs=answer.unchecked, why=why)
    elif detached := left_out_of(answer, case):
        yield Finding.of(Reason.DETACHED_OUTPUT, outputs=detached, label=output_label(detached[0]))


def _with_values(judge: Judge, name: str, got: Array, verdict: Verdict) -> Verdict:
    """Adds, for a tensor of the wrong shape or dtype, the verdict on it once reshaped or cast."""

    def judged(x: Array) -> Verdict:
        return judge.verdicts([{name: x}])[0][name]

    if verdict.reason is Reason.WRONG_SHAPE and got.size == math.prod(shape := judge.shape(name)):
        got = got.reshape(shape)
        return _with_values(judge, name, got, judged(got)).plus(*verdict.findings)
    if verdict.reason is Reason.WRONG_DTYPE and np.can_cast(got.dtype, np.float64):
        wide, fmt = widen(got), judge.reference.format_of(name)
        # The reference may be too large to hold whole, so the judge says which type is due.
        for kind in (None, np.int64, bool):
            with np.errstate(all="ignore"):
                values = judged(wide.astype(kind) if kind else fmt.round(wide))
            if values.reason is not Reason.WRONG_DTYPE:
                return values.plus(*verdict.findings)
    return verdict


def judge_for(
    check: Check, reference: Reference, threads: int, device: Device | None = None
) -> Judge:
    tolerance = functools.partial(check.case.tolerance, check.format.name)
    given = reference, tolerance, check.exhaustive, threads, device, check.case.floors
    if reference in check.spec.references.values():
        return check.spec.judges.setdefault(reference, _Remembering(*given))  # type: ignore[no-any-return]
    # Only gross faults count on extreme values, so how sharp the check was is of no interest.
    return Judge(*given, is_brief=check.case.extreme)


class _Remembering(Judge):
    """The judge of cases that share a reference. In most layouts a kernel gives the same bits."""

    def verdicts(self, answers: Sequence[Tensors]) -> list[dict[str, Verdict]]:
        dense = ({name: np.asarray(x, order="C") for name, x in each.items()} for each in answers)
        anew = super().verdicts
        return [self._memo.get(each, functools.partial(anew, [each]))[0] for each in dense]

    @lazy
    def _memo(self) -> Memo:
        return Memo.keeping()
