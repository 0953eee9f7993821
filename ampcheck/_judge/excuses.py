"""Ways for an element to be outside its budget and still be common practice. Each is a `warn`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array
from ampcheck._judge.block import JudgedBlock
from ampcheck._judge.distances import distance
from ampcheck._judge.squares import GROSS_ERROR, MIN_ELEMENTS
from ampcheck._oracle.budgets import defined, loose_bound, near_a_jump, sound_bound
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twins import (
    TwinKind,
    eager_twins,
    out_of_fp32_range,
    saved_output_twins,
    sound_twins,
)
from ampcheck._oracle.values import Provenance
from ampcheck._results.reasons import Reason, in_order
from ampcheck._tensors import is_gradient

# Where the loose bound is infinite, an element may be this many times as far off as a twin's.
_TWIN_MARGIN = 4
# As shares of the tensor's median magnitude: what counts as near 0, and the residue that fp32 may
# leave when terms cancel.
_NEAR_ZERO, _TRACE = 2.0**-4, 2.0**-13
_HIGHEST_FLOOR = 2.0**-15  # of a scale. An amax of 1e-4 over fp4's largest value is below it


@dataclass(frozen=True)
class Excused:
    reason: Reason | None  # None if some elements have no excuse
    marked: Array  # the elements that need this reason, or have none
    # Those that a convention explains, such as flushing. They stay out of the pooled errors.
    exempt: Array
    twin: TwinKind | None = None  # a twin that makes the very same errors, if one does


def excused(block: JudgedBlock, outside: Array) -> Excused:
    """Tries each excuse on the elements still outside. The last one needed names the verdict."""
    pending, exempt = outside, _nowhere(block)
    for kind in saved_output_twins(block.reference, block.tensor):
        if _reproduces(block, kind, outside):  # then no wider bound has to be computed
            return Excused(Reason.STEPWISE, outside, exempt, kind)
    for reason, covers in in_order(_EXCUSES):
        covered = pending & covers(block)
        exempt = exempt | covered if reason in _CONVENTIONS else exempt
        if not (pending & ~covered).any():
            return Excused(reason, pending, exempt | _across_a_jump(block, reason))
        pending = pending & ~covered
    return Excused(None, pending, exempt)


def _reproduces(block: JudgedBlock, kind: TwinKind, outside: Array) -> bool:
    """Bit for bit, but for the few elements where a near tie was rounded the other way."""
    twin, exact = block.twin(kind), block.tight.expected
    at = np.flatnonzero(outside & (block.got != twin))
    # If the twin is far off, reading a rounded output is not all that is wrong with it.
    is_near = np.dot(twin, twin) - 2 * np.dot(twin, exact) < (GROSS_ERROR**2 - 1) * np.dot(
        exact, exact
    )
    if len(at) > np.count_nonzero(outside) / 100 or not is_near:
        return False
    room = 2 * block.format.ulp(twin[at]) + block.tight.error[at]
    return bool((np.abs(block.got[at] - twin[at]) <= room).all())


def _across_a_jump(block: JudgedBlock, reason: Reason) -> Array:
    """The elements that a rounding to 16 bits may carry across a jump. In a sum these even out."""
    rounds = (
        reason in (Reason.SCALAR_ROUNDED, Reason.STEPWISE)
        and Provenance.SUM not in block.estimate.provenance
    )
    near = near_a_jump(block.reference, block.tensor, stepwise_too=True) if rounds else None
    return _nowhere(block) if near is None else near[block.judged]


def _nowhere(block: JudgedBlock) -> Array:
    return np.zeros(block.got.shape, bool)


def _right_for(block: JudgedBlock, other: Reference | None) -> Array:
    """Where the kernel is right for other inputs or attributes."""
    if other is None or other.tight[block.tensor].value.shape != block.judged.shape:
        return _nowhere(block)
    right = block.budget_of(other.tight[block.tensor]).used(block.got) <= 1
    if is_gradient(block.tensor):
        return right | ~defined(other, block.tensor)[block.judged]
    return right


def _flushed(block: JudgedBlock) -> Array:
    reference, least = block.reference, block.format.smallest_normal
    covered = _right_for(block, reference.with_flushed_inputs)
    if block.format.is_quantized and block.tensor not in reference.op.scales:
        return covered  # no hardware flushes those, and they are a large part of the format
    if least <= reference.precision.accumulator.smallest_normal:
        # Flushing some steps and not others leaves errors of this size.
        covered |= np.abs(block.got - block.tight.expected) <= 4 * least
    elif block.format.is_subnormal(block.got).any():
        return covered  # a kernel that returns one does not flush, so its zeros have another cause
    for each in filter(None, (reference, reference.with_flushed_inputs)):
        tight = block.budget_of(each.tight[block.tensor])
        covered |= (block.got == 0) & (tight.magnitude - tight.error < least)
    return covered


def _floored(block: JudgedBlock) -> Array:
    """Quantizers keep a scale above some small constant, so as never to divide by 0."""
    if block.tensor not in block.reference.op.scales:
        return _nowhere(block)
    too_large = (block.got > block.tight.expected) & (block.tight.used(block.got) > 1)
    floor = block.got[too_large].min(initial=np.inf)
    is_floor = floor <= max(_HIGHEST_FLOOR, block.format.smallest_normal)
    return np.asarray(too_large & (block.got == floor) & is_floor)


def _scalar_rounded(block: JudgedBlock) -> Array:
    # Rounding a scalar changes every element, so a few that happen to match show nothing.
    right = _right_for(block, block.reference.with_rounded_scalars)
    return right if right.all() else _nowhere(block)


def _out_of_range(block: JudgedBlock) -> Array:
    # Where the usual algorithm overflows, each kernel is wrong in its own way.
    overflows = _nowhere(block)
    for each in out_of_fp32_range(block.reference, block.tensor):
        overflows |= each[block.judged]
    return np.asarray(overflows & np.isfinite(block.tight.expected))


def _sequential(block: JudgedBlock) -> Array:
    if Provenance.SUM not in block.estimate.provenance:
        return _nowhere(block)
    # The first sound twin sums sequentially. If it does not drift, the wider bound is not needed.
    if block.sound.used(block.twin(sound_twins(block.reference, block.tensor)[0])).max() <= 1:
        return _nowhere(block)
    return (
        block.budget_of(sound_bound(block.reference, block.tensor, sequential=True)).used(block.got)
        <= 1
    )


def _stepwise(block: JudgedBlock) -> Array:
    """This bound adds up worst cases and admits large errors. The pooled check catches those."""
    expected, bound = (
        block.tight.expected,
        block.pick(loose_bound(block.reference, block.tensor).error),
    )
    if (unbounded := ~np.isfinite(bound)).any():
        gaps = [
            (block.twin(k) - expected)[unbounded]
            for k in eager_twins(block.reference, block.tensor)
        ]
        # A twin that overflows excuses nothing.
        most = np.nan_to_num(np.abs(gaps), nan=0, posinf=0).max()
        bound = np.where(unbounded, _TWIN_MARGIN * most, bound)
    if block.format.is_quantized:  # the last step's rounding is then not the result's
        bound = bound + (bound > 0) * block.tight.ulp / 2
    return distance(block.got, expected, block.format) <= bound


def _cancellation(block: JudgedBlock) -> Array:
    """Another algorithm may get a 0 of the formula as a difference of ordinary terms."""
    tight = block.tight
    sizes = tight.magnitude[np.isfinite(tight.magnitude) & (tight.magnitude > tight.error)]
    if block.reference.op.pointwise or not sizes.size or not tight.error.any():
        return _nowhere(block)
    usual = np.median(sizes)
    # A median of a few values says nothing about what is small.
    near_zero = tight.magnitude <= tight.error + _NEAR_ZERO * usual * (sizes.size >= MIN_ELEMENTS)
    gap = np.abs(block.got - tight.expected) - block.format.ulp(block.got) / 2
    return np.asarray(near_zero & (gap <= _TRACE * usual))


_EXCUSES: dict[Reason, Callable[[JudgedBlock], Array]] = {
    Reason.FLUSHED: _flushed,
    Reason.SCALE_FLOOR: _floored,
    Reason.SCALAR_ROUNDED: _scalar_rounded,
    Reason.OUT_OF_RANGE: _out_of_range,
    Reason.SEQUENTIAL: _sequential,
    Reason.STEPWISE: _stepwise,
    Reason.CANCELLATION: _cancellation,
}
_CONVENTIONS = (Reason.FLUSHED, Reason.SCALE_FLOOR, Reason.OUT_OF_RANGE, Reason.CANCELLATION)
