"""From a block of a kernel's tensor to its figures."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._judge.block import JudgedBlock
from ampcheck._judge.distances import DerivedBudget, StatedBudget, distance, special_lost
from ampcheck._judge.empirical import measure_by_twins, measure_integers_by_twins
from ampcheck._judge.exact import measure_exactly
from ampcheck._judge.excuses import excused
from ampcheck._judge.figures import Figures
from ampcheck._judge.pooling import Errors, TwinRuns, pooled
from ampcheck._judge.scope import judged_elements
from ampcheck._judge.squares import MIN_ELEMENTS
from ampcheck._oracle.budgets import may_exceed_tight
from ampcheck._oracle.reference import Reference
from ampcheck._results.reasons import Reason
from ampcheck._spec.schema import Tolerance

_SAMPLE = 1024  # elements, for how small an error the budgets would show


@dataclass(frozen=True)
class Request:
    tensor: str
    shape: Shape  # of the whole tensor
    corner: Shape  # where the block starts in it
    tolerance: Tolerance = "auto"
    # None for elements that were picked by their error, and so are no fair sample for a pool.
    twin_runs: TwinRuns | None = None
    profiled: bool = False


def measure(got: Array, reference: Reference, request: Request) -> Figures:
    judged = judged_elements(reference, request.tensor, request.tolerance)
    found, count = Figures(), int(np.count_nonzero(judged))
    if count:
        block = JudgedBlock(reference, request.tensor, request.corner, judged, got)
        with np.errstate(all="ignore"):
            is_float = block.estimate.value.dtype.kind == "f"
            if reference.empirical and not (is_float and request.tolerance != "auto"):
                runs = max(request.twin_runs.sound if request.twin_runs else 1, 1)
                found = (measure_by_twins if is_float else measure_integers_by_twins)(block, runs)
            else:
                found = _measure_floats(block, request) if is_float else measure_exactly(block)
    return dataclasses.replace(found, judged=count, unjudged=got.size - count)


def pool_again(got: Array, reference: Reference, request: Request) -> Figures:
    """Measures just the pooled errors again. No element may be exempt from them."""
    assert request.twin_runs
    judged = judged_elements(reference, request.tensor)
    if not judged.any():
        return Figures()
    block = JudgedBlock(reference, request.tensor, request.corner, judged, got)
    with np.errstate(all="ignore"):
        errors = Errors(block, block.got - block.tight.expected)
        squares, pool = pooled(block, errors, None, request.shape, request.twin_runs)
    return Figures(squares=squares, pool=pool)


def _measure_floats(block: JudgedBlock, request: Request) -> Figures:
    tight, got = block.tight, block.got
    errors = got - tight.expected
    gap = distance(got, tight.expected, block.format, errors)
    first: DerivedBudget | StatedBudget = tight
    if request.tolerance != "auto":
        doubt = tight.error if block.reference.approximate else np.zeros(got.shape)
        first = StatedBudget(tight.expected, request.tolerance, block.format, doubt)
    budget, (used, most) = first, _used(first, got, gap)
    figures = _for_baseline(used, most)
    if first is tight and most > 1 and block.sound is not tight:
        budget, (used, most) = block.sound, _used(block.sound, got, gap)
    reason, marked, excuses = None, used > 1, None
    if most > 1:
        gap[np.isinf(used)] = np.inf
        if isinstance(budget, StatedBudget):
            reason = Reason.OVER_TOLERANCE
        else:
            excuses = excused(block, marked)
            marked = excuses.marked
            reason = excuses.reason or _fault(block, int(np.argmax(np.where(marked, used, -1))))
    signed = Errors(block, errors)
    squares, pool = signed.squares, None
    if isinstance(budget, DerivedBudget) and request.twin_runs:
        squares, pool = pooled(block, signed, excuses, request.shape, request.twin_runs)
    zero_passes, ulps = first.admitting_zero(), gap / tight.ulp
    too_high, too_low = _least_errors(block, budget)
    return dataclasses.replace(
        figures,
        blind=int(np.count_nonzero(tight.nearest[zero_passes])),
        max_abs=float(gap.max()),
        max_rel=_max_relative(gap, tight),
        max_ulp=float(ulps.max()),
        budget_used=most,
        finding=block.finding(reason, marked, used, got, tight.expected),
        rounds=bool(tight.error.max()),
        exempts=bool(excuses and excuses.exempt.any()),
        zeros_pass=len(zero_passes) == got.size,
        too_high=too_high,
        too_low=too_low,
        truncation=block.estimate.truncation,
        profile=block.profile(ulps) if request.profiled else (),
        squares=squares,
        pool=pool,
    )


def _used(budget: DerivedBudget | StatedBudget, got: Array, gap: Array) -> tuple[Array, float]:
    """The share of its budget that each element uses, and the largest."""
    used = budget.used(got, gap)
    if (most := float(used.max())) > 1 and (overflowed := np.isinf(got) & (used > 1)).any():
        used[overflowed] = most = np.inf
    return used, most


def _for_baseline(used: Array, most: float) -> Figures:
    return Figures(
        outside=int(np.count_nonzero(used > 1)) if most > 1 else 0,
        unbounded=0 if most < np.inf else int(np.isinf(used).sum()),
        finite_budget_used=most if most < np.inf else float(used[np.isfinite(used)].max(initial=0)),
    )


def _least_errors(block: JudgedBlock, budget: DerivedBudget | StatedBudget) -> list[float]:
    if budget is block.tight and may_exceed_tight(block.estimate):
        # The tight budget would overstate how sharp the check is. For all but a tiny tensor,
        # the pooled errors give the figure more cheaply than the wider budget would.
        if block.got.size >= MIN_ELEMENTS:
            return [math.inf] * 2
        budget = block.sound
    return budget.of(_sample(block.tight)).least_errors()


def _sample(tight: DerivedBudget) -> Array:
    """Some of the elements that can be too large or too small, if there are any."""

    def with_scale(among: Array) -> Array:
        nearest = tight.nearest[among]
        return np.asarray(among[np.isfinite(nearest) & (nearest != 0)])

    size = tight.expected.size
    found = with_scale(np.arange(0, size, size // _SAMPLE | 1))
    return found if len(found) else with_scale(np.arange(size))[:_SAMPLE]


def _max_relative(gap: Array, tight: DerivedBudget) -> float:
    magnitude, least = tight.magnitude, tight.format.smallest_normal
    if magnitude.min() >= least and magnitude.max() < np.inf:
        return float((gap / magnitude).max())
    scale = np.where(np.isfinite(magnitude), np.maximum(magnitude, least), 1)
    return float((gap / scale)[magnitude != 0].max(initial=0))


def _fault(block: JudgedBlock, worst: int) -> Reason:
    expected = block.tight.nearest[worst]
    if not np.isfinite([expected, block.got[worst]]).all():
        return special_lost(expected, block.format)
    return Reason.OVER_BUDGET if block.tight.error.any() else Reason.NOT_EXACT
