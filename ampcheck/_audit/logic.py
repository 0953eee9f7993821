"""Tells logic from rounding, by running the kernel with its roundings switched off."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ampcheck._audit.blame import blame
from ampcheck._audit.calls import Replies, call_for
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.terms import terms_missing
from ampcheck._audit.verdicts import left_out_of
from ampcheck._audit.writers import written_by
from ampcheck._backends.registry import TORCH_BACKEND, TRITON_BACKEND
from ampcheck._exact import ExactRun, Line
from ampcheck._formats import USUAL, Array, format_of, widen
from ampcheck._judge.judge import Judge
from ampcheck._judge.logic import Difference
from ampcheck._oracle.oracles import evidence_for
from ampcheck._oracle.ties import with_ties_like
from ampcheck._results import Finding, Logic, Reason, Status, Verdict
from ampcheck._tensors import is_gradient
from ampcheck._worker.allocations import has_huge_strides
from ampcheck._worker.client import Worker
from ampcheck._worker.exact import ExactAnswer, execute_exactly
from ampcheck._worker.messages import Answer, Call, Tensors

_SEEDS = (1, 2)  # of the runs that show how large an innocent difference is
_MOST_RUNS, _MOST_IF_VARIATION = 16, 2  # of one call, after which no further line is looked for
_OF_OTHER_CALLS = (Reason.OTHER_CALL, Reason.STALE_RESULT, Reason.FROZEN_INPUT)


def with_logic(
    check: Check, judge: Judge, target: Target, replies: Replies, verdicts: Mapping[str, Verdict]
) -> dict[str, Verdict]:
    """The verdicts, with what exact runs add to them."""
    names = [name for name, x in verdicts.items() if _is_due(check, name, replies[name], x)]
    found = dict(verdicts)
    if names and (why := _why_not(check, judge, target, [replies[name] for name in names])):
        found |= {name: _unchecked(verdicts[name], why) for name in names}
    elif names:
        calls = list(_calls(check, judge, target, {name: replies[name] for name in names}))
        for name in sorted(names, key=lambda name: verdicts[name].badness, reverse=True):
            own = [each for each in calls if name in each.written]
            found[name] = _judged(check, name, verdicts[name], own)
    if check.spec.command and not check.case.is_variation:
        check.spec.failing.clear()
        check.spec.failing.update(name for name in names if found[name].status is Status.FAIL)
    return found


def _is_due(check: Check, name: str, reply: Answer | Verdict, verdict: Verdict) -> bool:
    """Integers and quantised results have to be exact anyway, and other faults have their names."""
    if not (verdict.measured and isinstance(reply, Answer) and name in reply.tensors):
        return False
    is_other = any(
        x.reason in _OF_OTHER_CALLS
        or (x.reason.status is Status.FAIL and not x.reason.is_about_values)
        for x in verdict.findings
    )
    is_news = (
        check.case.checks_logic or verdict.status is Status.FAIL
    ) and name not in check.spec.failing
    return (
        bool(check.kernel or check.kernel_grad)
        and (is_news or not check.case.is_variation)
        and format_of(reply.tensors[name]) in USUAL
        and check.case.tolerance(check.format.name, name) == "auto"
        and not (is_other or check.case.op.given_scales)
    )


def _why_not(check: Check, judge: Judge, target: Target, replies: list[Answer | Verdict]) -> str:
    if target[0] not in (TORCH_BACKEND, TRITON_BACKEND):
        return "the kernel is not on PyTorch's tensors"
    if any(each.interpreted is False for each in replies):
        return "Triton compiles the kernel for the GPU. With tensors on the CPU, it is checked"
    if judge.in_blocks or has_huge_strides(call_for(check, judge.reference, target[1])):
        return "the case is too large"
    return ""


def _unchecked(verdict: Verdict, why: str) -> Verdict:
    return replace(verdict, logic=Logic.UNCHECKED).plus(Finding.of(Reason.LOGIC_UNCHECKED, why=why))


@dataclass
class _Call:
    """One call of the kernel, with what it gave as written and in each exact run so far."""

    worker: Worker
    call: Call
    judge: Judge
    written: Tensors
    runs: dict[tuple[frozenset[Line], int], ExactAnswer] = field(default_factory=dict)

    def run(self, kept: frozenset[Line] = frozenset(), seed: int = 0) -> ExactAnswer:
        if (kept, seed) not in self.runs:
            reply = self.worker.run(execute_exactly, replace(self.call, exact=ExactRun(kept, seed)))
            if isinstance(reply, Verdict):
                reply = ExactAnswer(ExactRun(hidden=f"ends in `{reply.reason}` in that run"))
            self.runs[kept, seed] = reply
        return self.runs[kept, seed]

    def values(self, name: str, kept: frozenset[Line] = frozenset(), seed: int = 0) -> Array:
        """Raises _Unchecked if that run does not give them."""
        answer = self.run(kept, seed)
        found = answer.tensors.get(name)
        if answer.run.hidden or found is None or found.shape != self.written[name].shape:
            raise _Unchecked(f"the kernel {answer.run.hidden or 'has another result in that run'}")
        return found


class _Unchecked(Exception):
    """Why an exact run tells nothing."""


def _calls(check: Check, judge: Judge, target: Target, replies: Replies) -> Iterator[_Call]:
    """Forward and backward, under each choice of an autotuner that gives other bits."""
    forward, worker = call_for(check, judge.reference, target[1]), check.worker(target[0])
    for answer in {id(each): each for each in replies.values()}.values():
        assert isinstance(answer, Answer)
        call, reference = forward, judge.reference
        if any(map(is_gradient, answer.tensors)):
            has_outputs = not all(map(is_gradient, answer.tensors))
            call = replace(call, cotangents=dict(reference.cotangents), with_outputs=has_outputs)
            if left_out := left_out_of(answer, check.case):
                reference = reference.without_cotangents(left_out)
        own = replace(judge, reference=reference)
        for tuning, each in {0: answer, **answer.tuned}.items():
            if isinstance(each, Answer):
                yield _Call(worker, replace(call, tuning=tuning), own, each.tensors)


def _judged(check: Check, name: str, verdict: Verdict, calls: list[_Call]) -> Verdict:
    """A difference in any of the calls counts, and the least exact of them gets its line named."""
    right, why = [], ""
    for call in calls:
        try:
            difference, wrong = _compared(call, name, verdict.status is Status.FAIL)
        except _Unchecked as error:
            why = why or str(error)
            continue
        if wrong.any():
            return _as_wrong(check, verdict, difference, wrong, call.run())
        right.append((difference, call))
    if why:
        return _unchecked(verdict, why)
    if not verdict.is_finding or not any(x.is_about_values for x in verdict.reasons):
        return replace(verdict, logic=Logic.RIGHT)
    difference, call = max(
        right, key=lambda each: np.linalg.norm(each[0].rounded_error(each[0].written))
    )
    # What it lacks may lie where that comparison is blind: in tiny elements, in NaN or at a tie.
    (rounded,) = call.judge.verdicts([{name: difference.evidence.format.round(difference.wide)}])
    if rounded[name].status.severity >= verdict.status.severity:
        return _unchecked(verdict, "the error is one that the exact comparison is blind to")
    notes = [Finding(Reason.RIGHT_LOGIC)]
    is_worth_it = verdict.status is Status.FAIL or not check.case.is_variation
    most_runs = _MOST_IF_VARIATION if check.case.is_variation else _MOST_RUNS
    if is_worth_it and len(call.runs) < most_runs:
        with contextlib.suppress(_Unchecked):
            line = blame(difference, call.run().run.roundings, lambda x: call.values(name, x))
            notes += filter(None, [line])
    return replace(verdict, logic=Logic.RIGHT).plus(*notes)


def _compared(call: _Call, name: str, fails: bool) -> tuple[Difference, Array]:
    """The difference from the reference, and its wrong elements. Raises _Unchecked."""
    wide, answer = call.values(name), call.run()
    reference, run = with_ties_like(call.judge.reference, answer.tensors), answer.run
    difference = Difference(evidence_for(reference, name), wide, widen(call.written[name]))
    if (wrong := difference.beyond_floor).any():
        # A cast to fp8 is the op if the reference has one, and `rounded` cannot stand for another.
        is_the_op = reference.quantizes and not reference.precision.tested.is_quantized
        if why := run.inexact or (None if is_the_op else run.quantizes):
            raise _Unchecked(f"the kernel {why}")
        if run.has_own_tensors and answer.unread:
            raise _Unchecked(f"the kernel reads tensors of its own, and not {min(answer.unread)}")
        # Any number of roundings may have gone into a table, but they do not all go one way.
        is_a_factor = run.has_tables and not run.has_widened_tables and difference.is_a_factor
        if run.has_tables and not (fails or is_a_factor):
            raise _Unchecked("the kernel reads a table that was computed before the call")
        if difference.is_made_by_rounding:
            raise _Unchecked("the kernel's roundings are a part of what it computes")
        is_plain = difference.shows_as_written and not run.has_own_tensors
        trials = [call.values(name, seed=seed) for seed in _SEEDS if not is_plain]
        wrong = difference.wrong(trials, reference.nudged(name, answer.unread))
        if not (wrong.any() or difference.is_slight):
            raise _Unchecked("the result is too sensitive to numbers that were rounded beforehand")
    why = run.stand_in if difference.is_finite else "has NaN or inf even then"
    if why and not wrong.any():
        raise _Unchecked(f"the kernel {why}")
    return difference, wrong


def _as_wrong(
    check: Check, verdict: Verdict, difference: Difference, wrong: Array, answer: ExactAnswer
) -> Verdict:
    evidence, finding = difference.evidence, difference.finding(wrong)
    writers = answer.writers[evidence.tensor]
    found = [finding]
    if verdict.status is not Status.FAIL:  # its own worst elements show only its rounding
        verdict = replace(verdict, elements=difference.worst(wrong))
        found += terms_missing(
            check,
            evidence.reference,
            evidence.tensor,
            difference.wide,
            finding.facts,
            difference.resolution,
        )
    found += written_by(writers[evidence.spread(wrong)], writers, answer.run.writers)
    # A baseline may know the fault by what the usual rules saw. Their words would repeat it.
    others = (
        replace(x, said="")
        if x.reason.is_about_values and x.reason.rank < finding.reason.rank
        else x
        for x in verdict.findings
    )
    return replace(verdict, findings=(*others, *found), logic=Logic.WRONG)
