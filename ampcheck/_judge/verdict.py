"""From a kernel's tensor to a verdict."""

import dataclasses

import numpy as np

from ampcheck._formats import Array
from ampcheck._judge.exact import judge_exactly
from ampcheck._judge.excuses import EXCUSES
from ampcheck._judge.measure import Derived, Stated, distance
from ampcheck._judge.row import Row, picked
from ampcheck._judge.tally import BLIND_ERROR, NOT_EXACT, OVER_BUDGET, Sight, Tally, verdict_of
from ampcheck._oracle.reference import Reference
from ampcheck._results import Status, Verdict, wrong_shape
from ampcheck._spec.schema import Tolerance


def judge(
    got: Array,
    reference: Reference,
    tensor: str,
    tolerance: Tolerance = "auto",
    profiled: bool = False,
) -> Verdict:
    """The tensor as one block."""
    return verdict_of([tally(got, reference, tensor, tolerance, profiled)])


def tally(
    got: Array, reference: Reference, tensor: str, tolerance: Tolerance, profiled: bool = False
) -> Tally:
    estimate = reference.tight[tensor]
    if misfit := wrong_shape(got.shape, estimate.value.shape) or _wrong_dtype(
        got, reference, tensor
    ):
        return Tally(misfit)
    judged = reference.defined(tensor)
    is_float = estimate.value.dtype.kind == "f"
    if tolerance == "auto" and is_float:
        judged = judged & np.isfinite(estimate.error)  # a budget without end passes nothing
    found, count = Tally(Verdict(Status.PASS, blind=0)), int(np.count_nonzero(judged))
    if count:
        row = Row(reference, tensor, judged, picked(got, judged))
        with np.errstate(all="ignore"):
            found = _judge_floats(row, tolerance, profiled) if is_float else judge_exactly(row, got)
    verdict = dataclasses.replace(found.verdict, judged=count, unjudged=got.size - count)
    return dataclasses.replace(found, verdict=verdict)


def _wrong_dtype(got: Array, reference: Reference, tensor: str) -> Verdict | None:
    expected = reference.tight[tensor].value
    wanted = reference.format_of(tensor).dtype if expected.dtype.kind == "f" else expected.dtype
    # Frameworks differ on the width of an index.
    if got.dtype != wanted and not (got.dtype.kind in "iu" and wanted.kind in "iu"):
        return Verdict(Status.FAIL, "wrong_dtype", f"The dtype is {got.dtype}, not {wanted}.")
    return None


def _judge_floats(row: Row, tolerance: Tolerance, profiled: bool) -> Tally:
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
    gap = distance(row.got, expected, fmt)
    used = budget.used(row.got, gap)
    zero_passes, nonzero = budget.admits_zero(), ~(tight.magnitude <= fmt.ulp(0) / 2)
    status, reason, detail, culprits, sight = Status.PASS, None, None, None, Sight()
    if not (outside := used > 1).any():
        sight = _sight(budget, zero_passes, nonzero & (tight.magnitude <= fmt.largest))
    else:
        overflowed = outside & np.isinf(row.got)
        gap[overflowed] = used[overflowed] = np.inf
        if isinstance(budget, Stated):
            status, reason, culprits = Status.FAIL, "over_tolerance", outside
            detail = "Beyond the spec's tolerance."
        else:
            status, reason, detail, culprits = _excused(row, tight, outside, used)
    ulps, most = gap / fmt.ulp(expected), float(used.max())
    verdict = Verdict(
        status,
        reason,
        detail,
        max_abs=float(gap.max()),
        max_rel=_max_relative(gap, tight),
        max_ulp=float(ulps.max()),
        budget_used=most,
        blind=int(np.count_nonzero(zero_passes & nonzero)),
        outside=int(np.count_nonzero(outside)),
        unbounded=0 if most < np.inf else int(np.isinf(used).sum()),
        finite_budget_used=most if most < np.inf else float(used[np.isfinite(used)].max(initial=0)),
        profile=row.profile(ulps) if profiled else (),
    )
    marked = 0 if culprits is None else int(np.count_nonzero(culprits))
    return Tally(
        verdict, marked, row.worst(expected, culprits, used), sight, bool(tight.error.max())
    )


def _max_relative(gap: Array, tight: Derived) -> float:
    magnitude, least = tight.magnitude, tight.format.smallest_normal
    if magnitude.min() >= least and magnitude.max() < np.inf:
        return float((gap / magnitude).max())
    scale = np.where(np.isfinite(magnitude), np.maximum(magnitude, least), 1)
    return float((gap / scale)[magnitude != 0].max(initial=0))


def _sight(budget: Derived | Stated, zero_passes: Array, has_scale: Array) -> Sight:
    def passes(factor: float) -> bool:
        # A sample settles it for most rows, at a fraction of the cost.
        parts = (budget.of(slice(None, None, len(has_scale) // 64 + 1)), budget)
        return all((p.used(p.format.nearest(p.expected * factor)) <= 1).all() for p in parts)

    off = passes(1 + BLIND_ERROR), passes(1 - BLIND_ERROR)
    return Sight(bool(zero_passes.all()), *off, bool(has_scale.any()))


def _excused(
    row: Row, tight: Derived, outside: Array, used: Array
) -> tuple[Status, str, str, Array]:
    """Tries each excuse on the elements still outside. The last one needed names the verdict."""
    pending = outside
    for excuse in EXCUSES:
        left = pending & ~excuse.covers(row, pending)
        if not left.any():
            return Status.WARN, excuse.reason, excuse.detail, pending
        pending = left
    at = int(np.argmax(np.where(pending, used, -1)))
    reason, detail = _fault(row.got[at], float(row.format.nearest(tight.expected[at])), tight)
    return Status.FAIL, reason, detail, pending


def _fault(got: float, rounded: float, tight: Derived) -> tuple[str, str]:
    if np.isnan(rounded):
        return "nan_lost", "The result must be NaN."
    if np.isinf(rounded):
        return "inf_lost", "The result must be infinite."
    if not np.isfinite(got):
        return "not_finite", f"NaN or inf where the result fits {tight.format.name}."
    return OVER_BUDGET if tight.error.any() else NOT_EXACT
