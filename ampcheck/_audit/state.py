"""Judges what a series of calls showed, beyond the values of its first answer."""

import contextlib
import dataclasses

import numpy as np

from ampcheck._audit.calls import Replies
from ampcheck._audit.verdicts import verdicts_on
from ampcheck._errors import InputError
from ampcheck._formats import Array, widen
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


def verdicts_on_series(
    judge: Judge, case: Case, everyones: list[Replies]
) -> list[dict[str, Verdict]]:
    """A call that gave other bits is judged too, in the same pass, and the worse one counts."""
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
    return [
        _with_history(judge, case, replies, verdicts)
        for replies, verdicts in zip(everyones, judged, strict=False)
    ]


def _other_replies(replies: Replies, step: Step) -> Replies:
    return {
        name: dataclasses.replace(reply, tensors=reply.history.others[step])
        for name, reply in replies.items()
        if isinstance(reply, Answer) and step in reply.history.others
    }


def _worse(own: Verdict, other: Verdict, step: Step) -> Verdict:
    milder, worse = sorted((other, own), key=lambda each: each.status.severity)
    if milder.status is worse.status or not (worse is other or own.is_finding):
        return own
    facts = {"call": _OTHER_CALLS[step], "is_worse": worse is other, "status": milder.status}
    is_frozen = worse is other and step is Step.FROZEN and other.status is Status.FAIL
    return worse.plus(
        Finding(Reason.OTHER_CALL, facts), *[Finding(Reason.FROZEN_INPUT)] * is_frozen
    )


def _with_history(
    judge: Judge, case: Case, replies: Replies, verdicts: dict[str, Verdict]
) -> dict[str, Verdict]:
    found = dict(verdicts)
    for name, reply in replies.items():
        if not isinstance(reply, Answer) or name not in reply.tensors:
            continue
        history, verdict = reply.history, verdicts[name]
        if name in history.overwritten:
            verdict = verdict.plus(Finding(Reason.OUTPUT_OVERWRITTEN))
        elif verdict.status is Status.FAIL:
            is_stale = name in history.stale and verdict.worst and _is_telling(reply.tensors[name])
            verdict = verdict.plus(Finding(Reason.STALE_RESULT)) if is_stale else verdict
        elif history.on_decoys and verdict.measured:
            verdict = _by_decoys(judge, case, name, reply, verdict)
        found[name] = dataclasses.replace(verdict, deterministic=history.repeats.get(name))
    return found


def _is_telling(x: Array) -> bool:
    """A kernel that returns zeros, NaN or one constant needs no memory to return them again."""
    values = widen(x.flat[:4096])
    values = np.unique(values[np.isfinite(values)])
    return len(values) > 1 or bool(x.size == 1 and values.any())


def _by_decoys(judge: Judge, case: Case, name: str, reply: Answer, verdict: Verdict) -> Verdict:
    """Two calls on the decoys differed. Only if that is by far are they worth a reference."""
    reference, history = judge.reference, reply.history
    first, last = history.on_decoys[0], history.on_decoys[-1]
    usual = max(verdict.rel_l2 or 0, reference.format_of(name).unit_roundoff)
    if _distance(first, last, name) <= _GROSS * usual:
        return verdict
    given = reference.cotangents if is_gradient(name) else {}
    cotangents = {key: history.decoys.get(cotangent_name(key), x) for key, x in given.items()}
    of_decoys = reference.but(
        op=dataclasses.replace(reference.op, differentiable=is_gradient(name)),
        inputs={key: history.decoys.get(key, x) for key, x in reference.inputs.items()},
        draw_cotangent=lambda output, *_: cotangents.get(output),
    )
    answers = [dataclasses.replace(reply, tensors=each) for each in (first, last)]
    together = [key for key in reply.tensors if is_gradient(key) == is_gradient(name)]
    with contextlib.suppress(InputError):  # the reference may refuse the decoys
        both = [dict.fromkeys(together, each) for each in answers]
        judged = verdicts_on(dataclasses.replace(judge, reference=of_decoys), case, both)
        early, late = (each[name] for each in judged)
        if (early.status is Status.FAIL) != (late.status is Status.FAIL):
            which, wrong = ("first", early) if early.status is Status.FAIL else ("last", late)
            hint = wrong.detail or ""
            if reply.tunings and wrong is early:
                hint += " An autotuner's trial ran before it. Is `reset_to_zero` missing?"
            return verdict.plus(Finding.of(Reason.UNREPEATABLE, which=which, hint=hint))
    return verdict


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
