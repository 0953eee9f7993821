"""Judges all the calls of a check: those of a series, and those under each autotune choice."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ampcheck._audit.calls import Replies
from ampcheck._audit.verdicts import verdicts_on
from ampcheck._errors import InputError
from ampcheck._formats import Array, widen
from ampcheck._judge.judge import Judge
from ampcheck._oracle.reference import Reference
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._spec.cases import Case
from ampcheck._tensors import is_gradient
from ampcheck._worker.messages import Answer, History, Step, Tensors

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
    calls = [_other_calls(replies) for replies in everyones]
    judged = verdicts_on(judge, case, [*everyones, *(x for each in calls for x in each.values())])
    firsts, rest = judged[: len(everyones)], iter(judged[len(everyones) :])
    for replies, verdicts, own in zip(everyones, firsts, calls, strict=True):
        others = {key: next(rest) for key in own}
        for name, reply in replies.items():
            verdict, more = verdicts[name], {k: x[name] for k, x in others.items() if name in x}
            for step in filter(more.__contains__, _OTHER_CALLS):
                verdict = _worse(verdict, more[step], step)
            if isinstance(reply, Answer) and name in reply.tensors:
                verdict = verdict.plus(*_of_state(judge, case, name, reply, verdict))
                tuned = {words: more.get(n, verdict) for n, words in enumerate(reply.tunings)}
                verdict = _worst_tuning(tuned) if tuned else verdict
            verdicts[name] = verdict
    return firsts


def _other_calls(replies: Replies) -> Mapping[Step | int, Replies]:
    """The replies that differ from the first, by their step or their autotune choice."""
    found: dict[Step | int, dict[str, Answer | Verdict]] = defaultdict(dict)
    for name, reply in replies.items():
        if isinstance(reply, Answer):
            for step, tensors in reply.history.others.items():
                found[step][name] = dataclasses.replace(reply, tensors=tensors)
            for number, other in reply.tuned.items():
                found[number][name] = other
    return found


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
        is_stale = name in history.stale and _is_telling(reply.tensors[name])
        if is_stale and _should_differ(judge.reference, name, history):
            yield Finding(Reason.STALE_RESULT)
    elif history.on_perturbed and verdict.measured:
        yield from _on_perturbed(judge, case, name, reply, verdict)


def _is_telling(x: Array) -> bool:
    """A kernel that returns zeros, NaN or one constant needs no memory to return them again."""
    values = widen(x.flat[:4096])
    values = np.unique(values[np.isfinite(values)])
    return len(values) > 1 or bool(x.size == 1 and values.any())


def _should_differ(reference: Reference, name: str, history: History) -> bool:
    """Whether the right result is another for the perturbed inputs. That of `sign` is not."""
    if reference.is_large:  # it is not run whole
        return True
    with contextlib.suppress(InputError, KeyError), np.errstate(all="ignore"):
        own, other = (
            x.tight[name].value for x in (reference, reference.on(name, history.perturbed))
        )
        room = reference.format_of(name).unit_roundoff
        return own.shape != other.shape or not np.allclose(own, other, room, 0, equal_nan=True)
    return False


def _on_perturbed(
    judge: Judge, case: Case, name: str, reply: Answer, verdict: Verdict
) -> Iterator[Finding]:
    """Judges two calls on the perturbed inputs, if they differ enough to be worth a reference."""
    reference, history = judge.reference, reply.history
    first, last = history.on_perturbed[0], history.on_perturbed[-1]
    usual = max(verdict.rel_l2 or 0, reference.format_of(name).unit_roundoff)
    if _distance(first, last, name) <= _GROSS * usual:
        return
    of_perturbed = reference.on(name, history.perturbed)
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
