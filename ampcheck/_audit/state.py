"""Judges all the calls of a check: those of a series, and those under each autotune choice."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from ampcheck._audit.calls import Replies
from ampcheck._audit.verdicts import verdicts_on
from ampcheck._errors import InputError
from ampcheck._formats import Array, same_bits, widen
from ampcheck._judge.judge import Judge
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._spec.cases import Case
from ampcheck._tensors import cotangent_name, is_gradient
from ampcheck._worker.messages import Answer, Step, Tensors

_GROSS = 8  # times a kernel's usual error: more than another order of summing explains

_OTHER_CALLS = {
    Step.OWN: "repeated",
    Step.INTERLEAVED: "interleaved",
    Step.FOR_GRADIENTS: "with_gradients",
    Step.FROZEN: "frozen",
}


def verdicts_on_calls(
    judge: Judge, case: Case, everyones: list[Replies]
) -> list[dict[str, Verdict]]:
    """For each backend and tensor, the figures of its worst call and the findings of all."""
    # A call that gave other bits is judged in the same pass as the first.
    others = [
        (number, step, found)
        for number, replies in enumerate(everyones)
        for step in _OTHER_CALLS
        if (found := _other_replies(replies, step))
    ]
    judged = verdicts_on(judge, case, [*everyones, *(found for *_, found in others)])
    for (number, step, _), verdicts in zip(others, judged[len(everyones) :], strict=True):
        own = judged[number]
        judged[number] = own | {name: _worse(own[name], x, step) for name, x in verdicts.items()}
    for replies, verdicts in zip(everyones, judged, strict=False):
        tuned = _under_other_tunings(judge, case, replies)
        for name, reply in replies.items():
            if isinstance(reply, Answer) and name in reply.tensors:
                usual = verdicts[name].plus(*_of_state(judge, case, name, reply, verdicts[name]))
                each = {x: tuned.get(n, {}).get(name, usual) for n, x in enumerate(reply.tunings)}
                verdicts[name] = _worst_tuning(each) if each else usual
    return judged[: len(everyones)]


def _other_replies(replies: Replies, step: Step) -> Replies:
    return {
        name: dataclasses.replace(reply, tensors=reply.history.others[step])
        for name, reply in replies.items()
        if isinstance(reply, Answer) and step in reply.history.others
    }


def _worse(own: Verdict, other: Verdict, step: Step) -> Verdict:
    is_worse = other.status.severity > own.status.severity
    worse, milder = (other, own) if is_worse else (own, other)
    found = _further(worse, [milder])
    if worse.status is not milder.status and (is_worse or own.is_finding):
        call = _OTHER_CALLS[step]
        found += [Finding.of(Reason.OTHER_CALL, call=call, is_worse=is_worse, status=milder.status)]
    if is_worse and step is Step.FROZEN and other.status is Status.FAIL:
        found += [Finding(Reason.FROZEN_INPUT)]
    return worse.plus(*found)


def _further(worst: Verdict, others: Iterable[Verdict]) -> list[Finding]:
    """The problems of other calls that the worst one lacks. A smaller error is none."""
    has_error = any(reason.is_about_values for reason in worst.reasons)
    found = {
        each.reason: each
        for other in others
        for each in other.findings
        if each.reason.is_problem and each.reason not in worst.reasons
        if not (has_error and each.reason.is_about_values and each.reason.status is Status.WARN)
    }
    return list(found.values())


def _under_other_tunings(
    judge: Judge, case: Case, replies: Replies
) -> dict[int, dict[str, Verdict]]:
    """By number, the verdicts under each autotune choice that changed an answer."""
    answers = {name: x for name, x in replies.items() if isinstance(x, Answer)}
    judged = {}
    for number in sorted({number for x in answers.values() for number in x.tuned}):
        own = {name: x.tuned[number] for name, x in answers.items() if number in x.tuned}
        if not all(_is_same(own[name], answers[name], name) for name in own):
            judged[number] = verdicts_on(judge, case, [own])[0]
    return judged


def _is_same(other: Answer | Verdict, usual: Answer, name: str) -> bool:
    if isinstance(other, Verdict) or name not in usual.tensors:
        return False
    is_alike = all(each in usual.findings for each in other.findings)
    return is_alike and same_bits(usual.tensors[name], other.tensors.get(name))


def _worst_tuning(by_tuning: dict[str, Verdict]) -> Verdict:
    """Any configuration may win on some machine, so the worst counts."""
    tuning, worst = max(by_tuning.items(), key=lambda each: each[1].status.severity)
    found = _further(worst, by_tuning.values())
    alike = sum(each.status is worst.status for each in by_tuning.values())
    if worst.status is not Status.PASS and alike < len(by_tuning):
        share = {"alike": alike, "all": len(by_tuning), "configuration": tuning}
        found += [Finding(Reason.SOME_CONFIGURATIONS, share)]
    if left_out := [words for words, each in by_tuning.items() if each.status is Status.SKIPPED]:
        found += [Finding.of(Reason.CONFIGURATION_SKIPPED, configurations="; ".join(left_out))]
    return worst.plus(*found)


def _of_state(
    judge: Judge, case: Case, name: str, reply: Answer, verdict: Verdict
) -> Iterator[Finding]:
    """What one call left to the next."""
    history = reply.history
    if name in history.overwritten:
        yield Finding(Reason.OUTPUT_OVERWRITTEN)
    elif any(each.is_about_values and each.status is Status.FAIL for each in verdict.reasons):
        if name in history.stale and _is_telling(reply.tensors[name]):
            yield Finding(Reason.STALE_RESULT)
    elif history.on_perturbed and verdict.measured:
        yield from _on_perturbed(judge, case, name, reply, verdict)


def _is_telling(x: Array) -> bool:
    """A kernel that returns zeros, NaN or one constant needs no memory to return them again."""
    values = widen(x.flat[:4096])
    values = np.unique(values[np.isfinite(values)])
    return len(values) > 1 or bool(x.size == 1 and values.any())


def _on_perturbed(
    judge: Judge, case: Case, name: str, reply: Answer, verdict: Verdict
) -> Iterator[Finding]:
    """Judges two calls on the perturbed inputs, if they differ enough to be worth a reference."""
    reference, history = judge.reference, reply.history
    first, last = history.on_perturbed[0], history.on_perturbed[-1]
    usual = max(verdict.rel_l2 or 0, reference.format_of(name).unit_roundoff)
    if _distance(first, last, name) <= _GROSS * usual:
        return
    given = reference.cotangents if is_gradient(name) else {}
    cotangents = {key: history.perturbed.get(cotangent_name(key), x) for key, x in given.items()}
    of_perturbed = reference.but(
        op=dataclasses.replace(reference.op, differentiable=is_gradient(name)),
        inputs={key: history.perturbed.get(key, x) for key, x in reference.inputs.items()},
        draw_cotangent=lambda output, *_: cotangents.get(output),
    )
    answers = [dataclasses.replace(reply, tensors=each, findings=()) for each in (first, last)]
    together = [key for key in reply.tensors if is_gradient(key) == is_gradient(name)]
    with contextlib.suppress(InputError):  # the reference may refuse the perturbed inputs
        both = [dict.fromkeys(together, each) for each in answers]
        judged = verdicts_on(dataclasses.replace(judge, reference=of_perturbed), case, both)
        early, late = (each[name] for each in judged)
        if (early.status is Status.FAIL) != (late.status is Status.FAIL):
            which, wrong = ("first", early) if early.status is Status.FAIL else ("last", late)
            hint = wrong.detail or ""
            if reply.tunings and wrong is early:
                hint += " An autotuner's trial ran before it. Is `reset_to_zero` missing?"
            yield Finding.of(Reason.UNREPEATABLE, which=which, hint=hint)


def _distance(first: Tensors, last: Tensors, name: str) -> float:
    """Relative, in L2. It is inf if they differ in more than finite values."""
    if name not in first or name not in last or first[name].shape != last[name].shape:
        return np.inf
    one, other = widen(first[name]), widen(last[name])
    finite = np.isfinite(one)
    if not np.array_equal(finite, np.isfinite(other)):
        return np.inf
    gap, size = (np.linalg.norm(x) for x in (one[finite] - other[finite], other[finite]))
    return float(gap) / max(float(size), 1e-100)
