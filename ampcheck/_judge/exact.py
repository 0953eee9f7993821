"""Bool and integer results, which are right or wrong."""

import dataclasses

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._judge.excuses import FLUSHED, SCALAR_ROUNDED, STEPWISE
from ampcheck._judge.measure import same
from ampcheck._judge.row import Row
from ampcheck._judge.tally import NOT_EXACT, Tally
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._results import Status, Verdict


def judge_exactly(row: Row, got: Array) -> Tally:
    """`got` is the whole tensor. Indices are judged by the values that they select."""
    reference, estimate = row.reference, row.reference.tight[row.tensor]
    seen, expected, wrong = _compared(row, got, reference, estimate)
    gap = np.where(same(seen, expected), 0, np.nan_to_num(np.abs(seen - expected), nan=np.inf))
    shown = dataclasses.replace(row, got=seen)
    figures = Verdict(Status.PASS, max_abs=float(gap.max()), budget_used=0.0, blind=0, outside=0)
    if not wrong.any():
        return Tally(figures, ranked=shown.worst(expected, None, gap))
    status, (reason, detail) = Status.FAIL, NOT_EXACT
    if reference.op.picks:
        reason = "wrong_index"
        detail = "An index is out of range, repeated, or selects another value than is shown."
    pending = wrong
    for excuse, other, budget in (
        (FLUSHED, reference.with_flushed_inputs, "tight"),
        (SCALAR_ROUNDED, reference.with_rounded_scalars, "tight"),
        (STEPWISE, reference, "loose"),
    ):
        if other is not None:
            pending = pending & _compared(row, got, other, getattr(other, budget)[row.tensor])[2]
        if not pending.any():
            status, reason, detail, pending = Status.WARN, excuse.reason, excuse.detail, wrong
            break
    verdict = dataclasses.replace(
        figures,
        status=status,
        reason=reason,
        detail=detail,
        budget_used=np.inf,
        outside=int(wrong.sum()),
    )
    return Tally(verdict, int(pending.sum()), shown.worst(expected, pending, gap))


def _compared(
    row: Row, got: Array, reference: Reference, estimate: Estimate
) -> tuple[Array, Array, Array]:
    """What the kernel has, what it should have, and where it is wrong."""
    if picks := reference.op.picks:
        given = reference.wide_inputs | dict(reference.attrs)
        seen, valid = picks(got.astype(np.int64), **given)
        seen, expected = row.pick(seen), row.pick(picks(estimate.value, **given)[0])
        return seen, expected, ~(same(seen, expected) & valid[row.judged])
    expected = row.pick(estimate.value)
    # A comparison of two values that rounding can swap has no wrong answer.
    return row.got, expected, np.abs(widen(row.got) - expected) > row.pick(estimate.error)
