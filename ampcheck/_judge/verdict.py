"""From a kernel's tensor to a verdict."""

import dataclasses

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._judge.exact import judge_exactly
from ampcheck._judge.excuses import EXCUSES
from ampcheck._judge.measure import Derived, Stated, distance
from ampcheck._judge.row import SHOWN_ELEMENTS, Row, tally
from ampcheck._oracle.reference import Reference
from ampcheck._results import BLIND, NOTHING_JUDGED, Status, Verdict
from ampcheck._spec.schema import Tolerance

# A row that lets an error of this share through is blind.
BLIND_ERROR = 0.05


def judge(
    got: Array,
    reference: Reference,
    tensor: str,
    tolerance: Tolerance = "auto",
    profiled: bool = False,
) -> Verdict:
    estimate = reference.tight[tensor]
    if misfit := _misfit(got, reference, tensor):
        return misfit
    judged = reference.defined(tensor)
    is_float = estimate.value.dtype.kind == "f"
    if tolerance == "auto" and is_float:
        judged = judged & np.isfinite(estimate.error)  # a budget without end passes nothing
    count = int(judged.sum())
    if not count:
        why = "has no element with a defined value and budget" if got.size else "is empty"
        detail = f"Only shape and dtype were checked: the tensor {why}."
        return Verdict(Status.PASS, NOTHING_JUDGED, detail, judged=0, unjudged=got.size, blind=0)
    row = Row(reference, tensor, judged, widen(got[judged]))
    with np.errstate(all="ignore"):
        verdict = _judge_floats(row, tolerance, profiled) if is_float else judge_exactly(row, got)
    return dataclasses.replace(verdict, judged=count, unjudged=got.size - count)


def _misfit(got: Array, reference: Reference, tensor: str) -> Verdict | None:
    expected = reference.tight[tensor].value
    if got.shape != expected.shape:
        detail = f"The shape is {list(got.shape)}, not {list(expected.shape)}."
        return Verdict(Status.FAIL, "wrong_shape", detail)
    wanted = reference.format_of(tensor).dtype if expected.dtype.kind == "f" else expected.dtype
    # Frameworks differ on the width of an index.
    if got.dtype != wanted and not (got.dtype.kind in "iu" and wanted.kind in "iu"):
        return Verdict(Status.FAIL, "wrong_dtype", f"The dtype is {got.dtype}, not {wanted}.")
    return None


def _judge_floats(row: Row, tolerance: Tolerance, profiled: bool) -> Verdict:
    tight = row.budget_of(row.reference.tight)
    expected, fmt = tight.expected, row.format
    budget: Derived | Stated = tight
    if tolerance != "auto":
        budget = Stated(
            expected,
            tolerance,
            fmt,
            tight.error if row.reference.approximate else np.zeros(expected.shape),
        )
    used = budget.used(row.got)
    outside = used > 1
    gap = distance(row.got, expected, fmt)
    gap[outside & np.isinf(row.got)] = used[outside & np.isinf(row.got)] = np.inf
    scale = np.where(np.isfinite(expected), np.maximum(np.abs(expected), fmt.smallest_normal), 1)
    zero_passes = budget.admits_zero()
    nonzero = ~(np.abs(expected) <= fmt.ulp(0) / 2)

    status, reason, detail, culprits = Status.PASS, None, None, ~outside
    if not outside.any():
        if detail := _blindness(budget, zero_passes, nonzero):
            reason = BLIND
    elif isinstance(budget, Stated):
        status, reason, culprits = Status.FAIL, "over_tolerance", outside
        detail = f"Beyond the spec's tolerance.{tally(outside)}"
    else:
        status, reason, detail, culprits = _excused(row, tight, outside, used)
    ulps = gap / fmt.ulp(expected)
    worst = row.worst(expected, culprits, used, SHOWN_ELEMENTS if outside.any() else 1)
    return Verdict(
        status,
        reason,
        detail,
        max_abs=float(gap.max()),
        max_rel=float((gap / scale)[expected != 0].max(initial=0)),
        max_ulp=float(ulps.max()),
        budget_used=float(used.max()),
        blind=int((zero_passes & nonzero).sum()),
        worst=worst[0],
        next_worst=worst[1:],
        outside=int(outside.sum()),
        unbounded=int(np.isinf(used).sum()),
        finite_budget_used=float(used[np.isfinite(used)].max(initial=0)),
        profile=row.profile(ulps) if profiled else (),
    )


def _blindness(budget: Derived | Stated, zero_passes: Array, nonzero: Array) -> str | None:
    if zero_passes.all():
        return "All zeros would pass too."
    expected, fmt = budget.expected, budget.format
    if not (nonzero & (np.abs(expected) <= fmt.largest)).any():
        return None  # zeros, NaN and inf have no 5% error
    for factor in (1 + BLIND_ERROR, 1 - BLIND_ERROR):
        # A sample settles it for most rows, at a fraction of the cost.
        parts = (budget.of(slice(None, None, len(expected) // 64 + 1)), budget)
        if all((part.used(fmt.nearest(part.expected * factor)) <= 1).all() for part in parts):
            return f"An error of {BLIND_ERROR:.0%} would pass too."
    return None


def _excused(
    row: Row, tight: Derived, outside: Array, used: Array
) -> tuple[Status, str, str, Array]:
    """Tries each excuse on the elements still outside. The last one needed names the verdict."""
    pending = outside
    for excuse in EXCUSES:
        left = pending & ~excuse.covers(row, pending)
        if not left.any():
            return Status.WARN, excuse.reason, f"{excuse.detail}{tally(pending)}", pending
        pending = left
    at = int(np.argmax(np.where(pending, used, -1)))
    reason, detail = _fault(row.got[at], float(row.format.nearest(tight.expected[at])), tight, at)
    return Status.FAIL, reason, f"{detail}{tally(pending)}", pending


def _fault(got: float, rounded: float, tight: Derived, at: int) -> tuple[str, str]:
    if np.isnan(rounded):
        return "nan_lost", "The result must be NaN."
    if np.isinf(rounded):
        return "inf_lost", "The result must be infinite."
    if not np.isfinite(got):
        return "not_finite", f"NaN or inf where the result fits {tight.format.name}."
    if not tight.error.any():
        return "not_exact", "The result must be exact."
    return "over_budget", "More error than rounding explains."
