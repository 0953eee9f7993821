"""Ways to be outside the tight budget and still be common practice. Each is a `warn`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format, widen
from ampcheck._judge.measure import Derived, distance, same
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._tensors import is_gradient

# How many times the stepwise twin's L2 error a kernel may have.
TWIN_MARGIN = 4


@dataclass(frozen=True)
class Row:
    """The judged elements of one tensor, flat."""

    reference: Reference
    tensor: str
    judged: Array  # a mask in the tensor's shape
    got: Array

    @property
    def format(self) -> Format:
        return self.reference.format_of(self.tensor)

    def pick(self, values: Array) -> Array:
        return widen(values[self.judged])

    def budget_of(self, estimates: dict[str, Estimate]) -> Derived:
        estimate = estimates[self.tensor]
        return Derived(self.pick(estimate.value), self.pick(estimate.error), self.format)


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
    if other is None:
        return _nowhere(row)
    right = row.budget_of(other.tight).used(row.got) <= 1
    if is_gradient(row.tensor):
        return right | ~other.defined(row.tensor)[row.judged]
    return right


def _flushed(row: Row, _: Array) -> Array:
    covered = _right_for(row, row.reference.with_flushed_inputs)
    if row.format.is_subnormal(row.got).any():
        return covered  # it does not flush its results, so their zeros have another cause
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
    overflowed = row.reference.overflowed_in_fp32
    if overflowed is None:
        return _nowhere(row)
    theirs = row.pick(overflowed[row.tensor])
    alike = same(row.got, theirs) | ~(np.isfinite(row.got) | np.isfinite(theirs))
    return np.asarray(alike & np.isfinite(row.budget_of(row.reference.tight).expected))


def _sequential(row: Row, _: Array) -> Array:
    return row.budget_of(row.reference.sequential).used(row.got) <= 1


def _stepwise(row: Row, pending: Array) -> Array:
    """Within the loose budget, and on the whole not much worse than the stepwise twin.

    Worst cases add up, so the loose budget alone would admit garbage.
    """
    fine, loose = row.budget_of(row.reference.sequential), row.budget_of(row.reference.loose)
    twin = row.pick(row.reference.twin[row.tensor])
    # A twin that overflows excuses nothing.
    twin_gap = np.where(np.isfinite(twin), distance(twin, fine.expected, row.format), 0)
    twin_gap[~np.isfinite(twin_gap)] = 0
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


# Conventions come first, so that they are named and not lost in the loose budget.
EXCUSES = (
    Excuse("flushed_subnormals", "Subnormal values are treated as zero.", _flushed),
    Excuse("scalar_rounded", "A Python scalar is rounded to 16 bits before use.", _scalar_rounded),
    Excuse("fp32_overflow", "The usual formula overflows here even in fp32.", _fp32_overflow),
    Excuse("sequential_sum", "As inexact as a long sum with one fp32 accumulator.", _sequential),
    Excuse("stepwise_rounding", "As inexact as rounding to 16 bits after each step.", _stepwise),
)
