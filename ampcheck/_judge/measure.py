"""The one measurement: from a block of a tensor, and the evidence on it, to its figures."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format, Shape
from ampcheck._judge.block import Block
from ampcheck._judge.exemptions import against_nearest, excused
from ampcheck._judge.figures import Figures
from ampcheck._judge.patterns import Compared
from ampcheck._judge.picture import map_of
from ampcheck._judge.pool import Pool
from ampcheck._judge.pooling import Errors, pooled
from ampcheck._judge.scope import as_judged
from ampcheck._judge.tolerance import StatedBudget
from ampcheck._oracle.distances import DerivedBudget, distance, same
from ampcheck._oracle.evidence import Evidence, TwinRuns
from ampcheck._results.reasons import Reason
from ampcheck._spec.schema import Tolerance
from ampcheck._tensors import is_gradient

_SAMPLE = 1024  # elements, for how small an error the budgets would show
_MOST_COMPARED = 2**22  # elements of a tensor in whose errors a pattern is looked for
_WHOLLY_WRONG = 1e9  # budgets, for an integer

Budget = DerivedBudget | StatedBudget


@dataclass(frozen=True)
class Request:
    shape: Shape  # of the whole tensor
    corner: Shape  # where the block starts in it
    tolerance: Tolerance = "auto"
    # None for elements that were picked by their error, and so are no fair sample for a pool.
    twin_runs: TwinRuns | None = None
    profiled: bool = False
    others: Mapping[str, Array] = field(default_factory=dict)  # the kernel's tensors in this block


def measure(got: Array, evidence: Evidence, request: Request) -> Figures:
    found, count = Figures(), int(np.count_nonzero(evidence.judged))
    if count:
        with np.errstate(all="ignore"):
            found = (_floats if evidence.is_float else _integers)(got, evidence, request)
    count -= found.unjudged
    return dataclasses.replace(found, judged=count, unjudged=got.size - count)


def pool_again(got: Array, evidence: Evidence, request: Request) -> Figures:
    """Just the pooled errors, for a block whose elements are settled."""
    assert request.twin_runs is not None
    if not evidence.judged.any():
        return Figures()
    with np.errstate(all="ignore"):
        errors = Errors(evidence, evidence.pick(as_judged(got, evidence)))
        squares, pools = pooled(errors, None, request.shape, request.corner, request.twin_runs)
    return Figures(squares=squares, pools=pools)


def _integers(values: Array, evidence: Evidence, request: Request) -> Figures:
    seen, expected, wrong = evidence.misses(values, evidence.estimate)
    got, reason, marked = evidence.pick(values), None, wrong
    if wrong.any():
        moved = against_nearest(evidence, got, evidence.alternatives(got, wrong, request.others))
        wrong = marked = wrong & ((moved == got) | (moved != evidence.tight.expected))
    gap = np.where(same(seen, expected), 0, np.nan_to_num(np.abs(seen - expected), nan=np.inf))
    if wrong.any():
        found = excused(evidence, got, wrong)
        if found.last and not found.without.any():
            reason = found.last.reason
        else:
            marked = found.without
            reason = Reason.WRONG_INDEX if evidence.reference.op.values_at else Reason.NOT_EXACT
    return Figures(
        outside=int(wrong.sum()),
        max_abs=float(gap.max()),
        budget_used=np.inf if reason else 0.0,
        misses=Block(evidence, request.corner).misses(reason, marked, gap, seen, expected),
        compared=_compared(evidence, request, seen, expected, marked) if reason else None,
        error_map=_map(marked * _WHOLLY_WRONG, evidence, request) if reason else None,
    )


@dataclass(frozen=True)
class _Tested:
    """A block's elements against their budgets."""

    got: Array
    gap: Array
    first: Budget  # the tightest, against which a baseline counts
    of_first: Figures
    budget: Budget  # the widest that was needed
    used: Array
    most: float


def _tested(evidence: Evidence, got: Array, budgets: Iterable[Budget]) -> _Tested:
    gap, found = distance(got, evidence.tight.expected, evidence.format), None
    for budget in budgets:
        used = budget.used(got, gap)
        if (most := float(used.max())) > 1 and (overflowed := np.isinf(got) & (used > 1)).any():
            used[overflowed] = most = np.inf
        if found and (tied := evidence.shares_a_gradient) is not None:
            used = np.where(tied, found.used, used)
            most = float(used.max())
        first = (found.first, found.of_first) if found else (budget, _for_baseline(used, most))
        found = _Tested(got, gap, *first, budget, used, most)
        if most <= 1:
            break
    assert found
    return found


def _floats(values: Array, evidence: Evidence, request: Request) -> Figures:
    tight, runs, fmt = evidence.tight, request.twin_runs or TwinRuns(), evidence.format
    is_stated = request.tolerance != "auto"

    def test(got: Array) -> _Tested:
        if not is_stated:
            return _tested(evidence, got, evidence.budgets(runs))
        doubt = tight.error if evidence.reference.approximate else np.zeros(got.shape)
        return _tested(evidence, got, [StatedBudget(tight.expected, request.tolerance, fmt, doubt)])

    got = evidence.pick(as_judged(values, evidence))
    tested = test(got)
    # Budgets that are no bounds may hide another right answer, which would show in the pools.
    if tested.most > 1 or (runs and not evidence.is_bound):
        alternatives = evidence.alternatives(got, tested.used > 1, request.others)
        if (moved := against_nearest(evidence, got, alternatives)) is not got:
            tested = test(moved)
    used, gap = tested.used, tested.gap
    reason, marked, exempt = None, used > 1, None
    if tested.most > 1:
        gap[np.isinf(used)] = np.inf
        if is_stated:
            reason = Reason.OVER_TOLERANCE
        elif (certain := _certain(evidence, tested) & marked).any() or runs.eager:
            exempt = excused(evidence, tested.got, marked)
            if (marked := exempt.without & certain).any():
                reason = _fault(evidence, got, int(np.argmax(np.where(marked, used, -1))))
                exempt = dataclasses.replace(exempt, last=None)
            elif exempt.last:
                reason, marked = exempt.last.reason, exempt.last.covers
    errors = Errors(evidence, tested.got)
    squares, pools = errors.squares, tuple[Pool, ...]()
    if not is_stated and request.twin_runs is not None:
        squares, pools = pooled(errors, exempt, request.shape, request.corner, runs)
    block, ulps = Block(evidence, request.corner), gap / tight.ulp
    zero_passes = tested.first.admitting_zero()
    # A gradient that is NaN, as the reference's is, shows nothing of the kernel.
    is_lost = tested.got is not got and is_gradient(evidence.tensor)
    lost = int(np.count_nonzero(np.isfinite(tested.got) & ~np.isfinite(got))) if is_lost else 0
    too_high, too_low = _least_errors(evidence, tested.budget, runs)
    is_exempt = tested.got is not got or bool(exempt and exempt.unpooled.any())
    rests_on_twins = not (evidence.is_bound or is_stated)
    # A finding that rests on one run of a twin is measured again, and only then described.
    is_final = not (rests_on_twins and pools and not runs)
    return dataclasses.replace(
        tested.of_first,
        unjudged=lost,
        blind=int(np.count_nonzero(tight.nearest[zero_passes])),
        max_abs=float(gap.max()),
        max_rel=_max_relative(gap, tight),
        max_ulp=float(ulps.max()),
        budget_used=tested.most,
        misses=block.misses(reason, marked, used, got, tight.expected),
        rounds=not evidence.is_bound or evidence.is_rounded,
        exempts=is_exempt,
        rests_on_twins=rests_on_twins,
        zeros_pass=len(zero_passes) == got.size,
        too_high=too_high,
        too_low=too_low,
        truncation=evidence.estimate.truncation,
        profile=block.profile(ulps) if request.profiled else (),
        error_map=_map(used, evidence, request) if is_final else None,
        squares=squares,
        pools=pools,
        compared=_compared(evidence, request, tested.got, tight.expected, used > 1)
        if (reason or pools) and is_final
        else None,
    )


def _compared(evidence: Evidence, request: Request, *picked: Array) -> Compared | None:
    is_whole = evidence.judged.shape == request.shape and evidence.judged.size <= _MOST_COMPARED
    return Compared(*map(evidence.spread, picked)) if is_whole else None


def _map(used: Array, evidence: Evidence, request: Request) -> Array:
    return map_of(evidence.spread(used), request.corner, request.shape)


def _certain(evidence: Evidence, tested: _Tested) -> Array:
    """Where being over budget is a fault by itself. Elsewhere the pools decide."""
    if evidence.is_bound:
        return np.ones((), bool)
    certain = ~np.isfinite(tested.got + evidence.tight.nearest)
    return np.asarray(certain if evidence.undecided is None else certain | evidence.undecided)


def _for_baseline(used: Array, most: float) -> Figures:
    return Figures(
        outside=int(np.count_nonzero(used > 1)) if most > 1 else 0,
        unbounded=0 if most < np.inf else int(np.isinf(used).sum()),
        finite_budget_used=most if most < np.inf else float(used[np.isfinite(used)].max(initial=0)),
    )


def _least_errors(evidence: Evidence, budget: Budget, runs: TwinRuns) -> list[float]:
    """The least relative errors, upward and downward, that the elements alone would show."""
    if budget is evidence.tight and evidence.has_wider_budget:
        # The tight budget would overstate how sharp the check is. For all but a tiny tensor,
        # the pooled errors give the figure more cheaply than the wider budget would.
        if budget.expected.size >= thresholds.MIN_ELEMENTS:
            return [math.inf] * 2
        *_, budget = evidence.budgets(runs)
    slack = 1 if evidence.is_bound or isinstance(budget, StatedBudget) else thresholds.PASS_PEAK
    return [slack * each for each in budget.of(_sample(evidence.tight)).least_errors()]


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


def _fault(evidence: Evidence, got: Array, worst: int) -> Reason:
    expected = evidence.tight.nearest[worst]
    if not np.isfinite([expected, got[worst]]).all():
        return _special_lost(expected, evidence.format)
    is_exact = evidence.is_bound and not evidence.is_rounded
    return Reason.NOT_EXACT if is_exact else Reason.OVER_BUDGET


def _special_lost(expected: float, fmt: Format) -> Reason:
    if np.isfinite(expected):
        return Reason.NOT_FINITE
    if np.isnan(expected):
        return Reason.NAN_LOST
    return Reason.INF_LOST if fmt.has_inf else Reason.OVERFLOW_LOST
