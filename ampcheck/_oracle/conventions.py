"""Ways to be off that are common practice, whatever the oracle. Each is a `warn`."""

import dataclasses

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array
from ampcheck._oracle.evidence import Evidence, Excuses, TwinRuns
from ampcheck._oracle.reference import Reference
from ampcheck._results.reasons import Reason


def conventions(evidence: Evidence, got: Array) -> Excuses:
    return {
        Reason.FLUSHED: lambda: _flushed(evidence, got),
        Reason.SCALE_FLOOR: lambda: _floored(evidence, got),
        Reason.SCALAR_ROUNDED: lambda: _scalar_rounded(evidence, got),
        Reason.CANCELLATION: lambda: _cancellation(evidence, got),
    }


def _is_right_for(evidence: Evidence, other: Reference, got: Array) -> Array:
    """Where the kernel is right for other inputs or attributes."""
    theirs = type(evidence)(other, evidence.tensor)
    if theirs.estimate.value.shape != evidence.judged.shape:
        return np.zeros(got.shape, bool)
    budget = evidence.budget_of(theirs.estimate)
    if not evidence.is_bound:  # the twins' errors are about the same for both
        budget = dataclasses.replace(budget, error=next(evidence.budgets(TwinRuns())).error)
    moves = evidence.is_bound | (budget.nearest != evidence.tight.nearest)
    has_none = (evidence.pick(theirs.defined()) == 0) & (~np.isfinite(got) | (got == 0))
    return np.asarray(((budget.used(got) <= 1) & moves) | has_none)


def _flushed(evidence: Evidence, got: Array) -> Array:
    reference, fmt, covered = evidence.reference, evidence.format, np.zeros(got.shape, bool)
    if flushed := reference.with_flushed_inputs:
        covered = _is_right_for(evidence, flushed, got)
    if fmt.is_quantized and evidence.tensor not in reference.op.scales:
        return covered  # no hardware flushes those, and they are a large part of the format
    if fmt.smallest_normal <= reference.precision.accumulator.smallest_normal:
        # Flushing some steps and not others leaves errors of this size.
        covered |= np.abs(got - evidence.tight.expected) <= 4 * fmt.smallest_normal
    elif fmt.is_subnormal(got).any():
        return covered  # a kernel that returns one does not flush, so its zeros have another cause
    for each in filter(None, (reference, flushed)):
        if (estimate := each.tight[evidence.tensor]).value.shape == evidence.judged.shape:
            tight = evidence.budget_of(estimate)
            covered |= (got == 0) & (tight.magnitude - tight.error < fmt.smallest_normal)
    return covered


def _floored(evidence: Evidence, got: Array) -> Array:
    """Quantizers keep a scale above some small constant, so as never to divide by 0."""
    if evidence.tensor not in evidence.reference.op.scales:
        return np.zeros(got.shape, bool)
    too_large = (got > evidence.tight.expected) & (evidence.tight.used(got) > 1)
    floor = got[too_large].min(initial=np.inf)
    is_floor = floor <= max(thresholds.HIGHEST_SCALE_FLOOR, evidence.format.smallest_normal)
    return np.asarray(too_large & (got == floor) & is_floor)


def _scalar_rounded(evidence: Evidence, got: Array) -> Array:
    # Rounding a scalar changes every element, so a few that happen to match show nothing.
    other = evidence.reference.with_rounded_scalars
    return np.full(got.shape, bool(other and _is_right_for(evidence, other, got).all()))


def _cancellation(evidence: Evidence, got: Array) -> Array:
    """Another algorithm may get a 0 of the reference as a difference of ordinary terms."""
    tight = evidence.tight
    sizes = tight.magnitude[np.isfinite(tight.magnitude) & (tight.magnitude > tight.error)]
    if not sizes.size or evidence.is_pointwise or not evidence.is_rounded:
        return np.zeros(got.shape, bool)
    usual, trace = np.median(sizes), thresholds.TRACE
    if evidence.has_rounded_operands:
        rounding = evidence.reference.precision.working.unit_roundoff
        trace = max(trace, thresholds.ROUNDED_OPERANDS * rounding)
    # A median of a few values says nothing about what is small.
    near_zero = thresholds.NEAR_ZERO * usual * (sizes.size >= thresholds.MIN_ELEMENTS)
    gap = np.abs(got - tight.expected) - evidence.format.ulp(got) / 2
    return np.asarray((tight.magnitude <= tight.error + near_zero) & (gap <= trace * usual))
