"""Ways to be outside the tight budget and still be common practice. Each is a `warn`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import FP16, Array
from ampcheck._judge.measure import distance
from ampcheck._judge.row import Row
from ampcheck._oracle.reference import Reference
from ampcheck._tensors import is_gradient

# How many times the stepwise twin's L2 error a kernel may have.
TWIN_MARGIN = 4


@dataclass(frozen=True)
class Excuse:
    reason: str
    detail: str
    # (row, the elements not yet explained) -> the elements that this explains
    covers: Callable[[Row, Array], Array]


def _nowhere(row: Row) -> Array:
    return np.zeros(row.got.shape, bool)


def _right_for(row: Row, other: Reference | None) -> Array:
    """Where the kernel is right for other inputs or attributes."""
    if other is None or other.tight[row.tensor].value.shape != row.judged.shape:
        return _nowhere(row)
    right = row.budget_of(other.tight).used(row.got) <= 1
    if is_gradient(row.tensor):
        return right | ~other.defined(row.tensor)[row.judged]
    return right


def _flushed(row: Row, _: Array) -> Array:
    covered = _right_for(row, row.reference.with_flushed_inputs)
    # fp16's subnormals are large enough to matter. A kernel that returns one does not flush them,
    # so its zeros have another cause.
    if row.format is FP16 and FP16.is_subnormal(row.got).any():
        return covered
    if row.format is not FP16:  # flushing some steps and not others leaves errors of this size
        expected = row.budget_of(row.reference.tight).expected
        covered |= np.abs(row.got - expected) <= 4 * row.format.smallest_normal
    for reference in filter(None, (row.reference, row.reference.with_flushed_inputs)):
        tight = row.budget_of(reference.tight)
        covered |= (row.got == 0) & (
            np.abs(tight.expected) - tight.error < row.format.smallest_normal
        )
    return covered


def _scalar_rounded(row: Row, _: Array) -> Array:
    # Rounding a scalar changes every element, so a few that happen to match show nothing.
    right = _right_for(row, row.reference.with_rounded_scalars)
    return right if right.all() else _nowhere(row)


def _fp32_overflow(row: Row, _: Array) -> Array:
    # Where a customary algorithm goes wrong, kernels go wrong each in their own way.
    spoiled = _nowhere(row)
    for tensors in row.reference.overflowed_in_fp32:
        spoiled |= np.isnan(row.pick(tensors[row.tensor]))
    return np.asarray(spoiled & np.isfinite(row.budget_of(row.reference.tight).expected))


def _sequential(row: Row, _: Array) -> Array:
    return row.budget_of(row.reference.sequential).used(row.got) <= 1


def _stepwise(row: Row, pending: Array) -> Array:
    """Within the loose budget, and on the whole not much worse than the stepwise twin.

    Worst cases add up, so the loose budget alone would admit garbage.
    """
    fine, loose = row.budget_of(row.reference.sequential), row.budget_of(row.reference.loose)
    twins = np.array([row.pick(twin[row.tensor]) for twin in row.reference.twins])
    # A twin that overflows excuses nothing.
    twin_gap = np.nan_to_num(np.abs(twins - fine.expected), nan=0, posinf=0).max(axis=0)
    unbounded = ~np.isfinite(loose.error)
    stand_in = TWIN_MARGIN * twin_gap[unbounded].max(initial=0)
    budget = np.fmax(np.where(unbounded, stand_in, loose.error), fine.budget(row.got))
    gap = distance(row.got, fine.expected, row.format)
    within = gap <= budget

    # Errors are weighed by their budgets, or the largest elements alone would decide.
    counted = within & (pending | (fine.used(row.got) <= 1))

    def l2(errors: Array) -> float:
        return float(np.linalg.norm((errors / budget)[counted]))

    allowed = TWIN_MARGIN * max(l2(twin_gap), l2(np.nan_to_num(fine.budget(row.got))))
    return np.asarray(within & (l2(gap) <= allowed))


FLUSHED = Excuse("flushed_subnormals", "Subnormal values are treated as zero.", _flushed)
SCALAR_ROUNDED = Excuse("scalar_rounded", "A Python scalar is rounded to 16 bits.", _scalar_rounded)
OVERFLOW = Excuse("fp32_overflow", "The usual formula overflows even in fp32.", _fp32_overflow)
SEQUENTIAL = Excuse("sequential_sum", "As inexact as one fp32 accumulator.", _sequential)
STEPWISE = Excuse("stepwise_rounding", "As inexact as rounding after each step.", _stepwise)

# Conventions come first, so that they are named and not lost in the loose budget.
EXCUSES = (FLUSHED, SCALAR_ROUNDED, OVERFLOW, SEQUENTIAL, STEPWISE)
