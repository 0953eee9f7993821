"""float64 arithmetic that carries a running error bound beside each value."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import FP32, Array, Format, Shape
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.primitive import Primitive

# Kernels order and fuse their fp32 steps otherwise than the formula does, so each counts fourfold.
FP32_ROUNDING = 4 * FP32.unit_roundoff


@dataclass(frozen=True)
class Bounded:
    value: Array
    error: Array | None = None  # None: every kernel has exactly this value

    @lazy
    def magnitude(self) -> Array:
        return np.abs(self.value)

    @lazy
    def least(self) -> float:
        """Most arrays are clear of underflow, which one pass can tell for all that use them."""
        return float(self.magnitude.min()) if self.value.size else np.inf

    def within(self, error: Array) -> "Bounded":
        """It inherits the least magnitude, but not the magnitudes, which take memory."""
        bounded = Bounded(self.value, error)
        vars(bounded).update({key: x for key, x in vars(self).items() if key == "least"})
        return bounded

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype


@dataclass
class Bounds:
    """Bounds the error of a kernel that computes in fp32, or does worse in the ways named."""

    stored: Format | None = None  # each step's result is rounded to this format
    sequential: bool = False  # sums may use a single fp32 accumulator
    breaks_ties: bool = False  # tied gradients are shared out just as `builtin` does
    xp: Any = np  # or CuPy, for the tight bound
    met_a_tie: bool = field(default=False, init=False)

    def constant(self, values: Array) -> Bounded:
        if values.dtype.kind != "f":
            return self.given(values)
        values = values.astype(np.float64)
        held = self.stored or FP32
        inexact = (held.nearest(values) != values) & np.isfinite(values)
        if not inexact.any():
            return self.given(values)
        error = np.where(inexact, rounding(Bounded(values), held), 0)
        return Bounded(self.xp.asarray(values), self.xp.asarray(error))

    def given(self, values: Array) -> Bounded:
        """Values that every kernel has exactly."""
        return Bounded(self.xp.asarray(values))

    def on_host(self, array: Array) -> Array:
        return array if self.xp is np else np.asarray(self.xp.asnumpy(array))

    def values(self, data: Bounded) -> Array:
        return self.on_host(data.value)

    def apply(self, step: Primitive, operands: Sequence[Bounded]) -> Bounded:
        values = [operand.value for operand in operands]
        errors = [flushable(operand) if step.roundings else operand.error for operand in operands]
        parts = []
        if step.interval and not (step.shares_a_tie and self.breaks_ties):
            centre, radius = step.interval(*values)
            result = self.xp.asarray(centre, np.float64)
            if np.any(radius):
                parts.append(radius)
                self.met_a_tie |= step.shares_a_tie
        else:
            result = self.xp.asarray(step.compute(self.xp, *values))
        if result.dtype.kind == "f":
            result = result.astype(np.float64, copy=False)
        if any(error is not None for error in errors):
            parts.append(step.spread(step, result, values, errors))
        exact = Bounded(result)
        if step.roundings and result.dtype.kind == "f":
            parts.append(self.own_error(step, exact, operands))
        if not parts:
            return exact
        # inf and NaN are exact: exp(-inf) is 0 in every kernel.
        error, finite = sum(parts[1:], parts[0]), np.isfinite(result)
        whole = np.shape(error) == result.shape and finite.all()
        return exact.within(self.xp.asarray(error) if whole else np.where(finite, error, 0.0))

    def own_error(self, step: Primitive, result: Bounded, operands: Sequence[Bounded]) -> Any:
        scale = (
            Bounded(np.maximum(result.magnitude, step.fp32_scale)) if step.fp32_scale else result
        )
        error = rounding(scale, FP32, step.fp32_roundings)
        if self.stored not in (None, FP32):
            assert self.stored
            error += rounding(result, self.stored, step.roundings)
        if step.terms is not None:
            # Roundings in a long sum mostly cancel, so they grow as √n, not as n.
            terms = self.xp.asarray(step.terms)
            growth = np.minimum(np.maximum(terms - 1, 0), 4 * np.sqrt(terms))
            error = error + growth * FP32_ROUNDING * step.compute(
                self.xp, *(np.abs(x.value) for x in operands)
            )
        if step.drift and self.sequential:
            # Twice, because the kernel's order of terms need not be ours.
            error = error + 2 * np.nan_to_num(step.drift(*(x.value for x in operands)), posinf=0)
        return error


def rounding(x: Bounded, fmt: Format, times: int = 1) -> Any:
    """The most that roundings lose. Underflow is gradual, and never loses more than all."""
    unit = FP32_ROUNDING if fmt is FP32 else fmt.unit_roundoff
    if x.least >= fmt.smallest_normal:
        return times * unit * x.magnitude
    return times * np.minimum(unit * np.maximum(x.magnitude, fmt.smallest_normal), x.magnitude)


def flushable(operand: Bounded) -> Array | None:
    """The operand's error, given that hardware may flush a subnormal fp32 intermediate.

    It is charged when a value is used, so that the final output carries no such floor.
    """
    if operand.error is None or operand.dtype.kind != "f" or operand.least >= FP32.smallest_normal:
        return operand.error
    tiny = (operand.magnitude < FP32.smallest_normal) & (operand.error > 0)
    return np.where(tiny, operand.error + operand.magnitude, operand.error)
