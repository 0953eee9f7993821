"""float64 arithmetic that carries a running error bound beside each value."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import FP32, Array, Format, widen
from ampcheck._oracle.arithmetic import Part, Rounds
from ampcheck._oracle.primitive import Primitive
from ampcheck._oracle.tensor_cores import FP8_CORE, PROMOTION, takes_fp8
from ampcheck._oracle.values import Estimate, Provenance, Value, joint_provenance
from ampcheck._precision import Precision

_AMPLY_IN_FP32 = 2.0**60
FP32_ROUNDING = 2**thresholds.SPARE_BITS * FP32.unit_roundoff


@dataclass(frozen=True)
class Bounds:
    """Bounds the error of a kernel that computes in the accumulator's format, or does worse."""

    precision: Precision
    rounds: Rounds = Rounds.NOWHERE  # any other value also allows for tensor cores
    sequential: bool = False  # sums may use a single accumulator
    breaks_ties: bool = False  # tied gradients are shared out just as `builtin` does
    likely: bool = False  # a sum gets its typical error, not its worst
    smooth: bool = False  # ignore the error that kinks, branches and flushing to zero can add
    part: Part | None = None
    xp: Any = np  # or CuPy, for the tight bound

    def given(self, values: Array, provenance: Provenance) -> Value:
        return Value(self.xp.asarray(widen(values)), provenance=provenance)

    def constant(self, values: Array) -> Value:
        held = self._in_accumulator(values)
        if self.precision.inputs or not self.rounds.rounds_after(Provenance.NARROW):
            return held
        # An op with no float input, such as linspace, may compute with its scalars in 16 bits.
        stored = _rounded(held, self.precision.working) if self._is_narrow else held
        return dataclasses.replace(stored, provenance=Provenance.NARROW)

    def _in_accumulator(self, values: Array) -> Value:
        if values.dtype.kind != "f":
            return Value(self.xp.asarray(values))
        values, held = widen(values), self.precision.accumulator
        inexact = (held.nearest(values) != values) & np.isfinite(values)
        if not inexact.any():
            return Value(self.xp.asarray(values))
        error = np.where(inexact, rounding(np.abs(values), held, 2**thresholds.SPARE_BITS), 0)
        return Value(self.xp.asarray(values), self.xp.asarray(error))

    def values(self, data: Value) -> Array:
        return self._on_host(data.value)

    def estimate(self, data: Value) -> Estimate:
        error = 0.0 if data.error is None else self._on_host(data.error)
        bound = np.broadcast_to(error, data.shape)
        return Estimate(self.values(data), bound, data.provenance, data.truncation)

    def apply(self, step: Primitive, operands: Sequence[Value]) -> Value:
        provenance = joint_provenance(operands)
        stores = self._is_narrow and self.rounds.rounds_after(provenance)
        if step.marks is Provenance.ROUNDED:
            (x,) = operands
            fmt = self.precision.declared
            # If each step rounds, x is in the working format already.
            held = self.precision.working if stores else self.precision.accumulator
            is_lossy = self.rounds is not Rounds.NOWHERE and fmt.precision < held.precision
            x = _rounded(x, fmt) if is_lossy else x
            return Value(x.value, x.error, provenance | Provenance.ROUNDED, x.truncation)
        if stores:
            fmt = self.precision.working
            operands = [
                x if Provenance.NARROW in x.provenance else _rounded(x, fmt) for x in operands
            ]
        values = [operand.value for operand in operands]
        flushes = step.roundings and not self.smooth
        errors = [self._error_if_flushed(x) if flushes else x.error for x in operands]
        parts, provenance = [], provenance | step.marks
        if any(error is not x.error for error, x in zip(errors, operands, strict=True)):
            provenance |= Provenance.JUMP
        if step.interval and not (step.shares_a_tie and self.breaks_ties):
            centre, radius = step.interval(*values)
            result = self.xp.asarray(centre, np.float64)
            if np.any(radius):
                parts.append(radius)
                provenance |= Provenance.TIE if step.shares_a_tie else Provenance.NONE
        else:
            result = self.xp.asarray(step.compute(self.xp, *values))
        if result.dtype.kind == "f":
            result = result.astype(np.float64, copy=False)
        if any(error is not None for error in errors):
            parts.append(step.spread(step, result, values, errors))
        if step.jumps and any(map(np.any, parts)):
            parts, provenance = [] if self.smooth else parts, provenance | Provenance.JUMP
        products = _products(step, operands, result)
        is_promoted = Provenance.NARROW | Provenance.WIDE in provenance
        if is_promoted and _sums_products(step, operands, products):
            provenance |= Provenance.OPERAND
        truncation = max(x.truncation for x in operands)
        least = 0.0
        if step.roundings and result.dtype.kind == "f":
            magnitude = np.abs(result)
            least = float(magnitude.min()) if result.size else np.inf
            own, lost = self._own_error(step, magnitude, least, operands, stores)
            parts.append(own)
            truncation += lost
        if not parts:
            return Value(result, None, provenance, truncation, least, products)
        # inf and NaN are exact: exp(-inf) is 0 in every kernel.
        error, finite = sum(parts[1:], parts[0]), np.isfinite(result)
        whole = np.shape(error) == result.shape and finite.all()
        error = self.xp.asarray(error) if whole else np.where(finite, error, 0.0)
        return Value(result, error, provenance, truncation, least, products)

    @property
    def _is_narrow(self) -> bool:
        """Whether anything is rounded to a format other than the accumulator's."""
        precision = self.precision
        return self.rounds is not Rounds.NOWHERE and precision.is_wide(precision.accumulator)

    def _own_error(
        self,
        step: Primitive,
        magnitude: Array,
        least: float,
        operands: Sequence[Value],
        stores: bool,
    ) -> tuple[Any, float]:
        """The step's roundings, and the share of its result that tensor cores would lose."""
        scale = np.maximum(magnitude, step.fp32_scale) if step.fp32_scale else magnitude
        error = rounding(scale, self.precision.accumulator, 2**thresholds.SPARE_BITS, least)
        error = error if step.fp32_roundings == 1 else step.fp32_roundings * error
        part = self.part if self.part and self.part.continues(step, magnitude) else None
        if stores and not part:
            error = error + step.roundings * rounding(magnitude, self.precision.working, 1, least)
        if step.terms is None:
            return error, 0.0
        values = [operand.value for operand in operands]
        terms = self.xp.asarray(step.terms) / (part.share if part else 1)
        unit = self.precision.accumulator.unit_roundoff
        # Roundings in a long sum mostly cancel, so they grow as √n, not as n.
        growth = np.minimum(np.maximum(terms - 1, 0), 1 if self.likely else 4 * np.sqrt(terms))
        mass = self._mass(step, operands)
        error = error + growth * 2**thresholds.SPARE_BITS * unit * mass
        if self.sequential and part:  # one part cannot measure the drift, so assume the worst
            error = error + terms * unit / 2 * magnitude
        elif self.sequential and step.drift:
            # Twice, because the kernel's order of terms need not be ours.
            error = error + 2 * np.nan_to_num(step.drift(*values), posinf=0)
        if Provenance.PRODUCT not in step.marks:
            return error, 0.0
        on_cores, lost = self._on_tensor_cores(operands, float(terms), magnitude, mass)
        return error if on_cores is None else error + on_cores, lost

    def _mass(self, step: Primitive, operands: Sequence[Value]) -> Any:
        """The sum of the terms' magnitudes."""
        if Provenance.PRODUCT in step.marks and takes_fp8(operands):
            # These products are the largest, and fp32 halves their cost.
            mass = step.compute(self.xp, *(np.abs(x.value, dtype=np.float32) for x in operands))
            if mass.size and 1 / _AMPLY_IN_FP32 < mass.min() <= mass.max() < _AMPLY_IN_FP32:
                return self.xp.asarray(mass, np.float64)
        return step.compute(self.xp, *(np.abs(x.value) for x in operands))

    def _on_tensor_cores(
        self, operands: Sequence[Value], terms: float, magnitude: Array, mass: Array
    ) -> tuple[Array | None, float]:
        """The error that they add to a product, if it is allowed for, and the share they lose."""
        unit, of_mass, lost = self.precision.accumulator.unit_roundoff, 0.0, 0.0
        if takes_fp8(operands):
            # Each sum between two promotions may be large, whatever is left of them in the end.
            terms, unit = min(terms, PROMOTION), 2.0 ** -(FP8_CORE.fraction_bits + 1)
            of_mass = terms * unit
        elif (fmt := self.precision.tested).rounds_operands:
            # Each of two operands is cut off by up to an ULP.
            of_mass, lost = 4 * fmt.unit_roundoff, 2 * fmt.unit_roundoff
        elif not self.precision.is_wide(self.precision.accumulator):
            return None, 0.0
        lost += terms * unit * _loss_per_term(magnitude, mass)
        if self.rounds is Rounds.NOWHERE:
            return None, lost
        # Truncation loses up to an ULP of the running sum with each term.
        error = terms * 2 * unit * magnitude
        return error + of_mass * mass if of_mass else error, lost

    def _error_if_flushed(self, operand: Value) -> Array | None:
        """The operand's error, given that hardware may flush a subnormal intermediate.

        It is added when a value is used, so that the final output gets no such allowance.
        """
        least = self.precision.accumulator.smallest_normal
        if operand.error is None or operand.dtype.kind != "f" or operand.least >= least:
            return operand.error
        magnitude = np.abs(operand.value)
        tiny = magnitude < least
        if tiny.any():
            tiny = tiny & (magnitude > 0) & (operand.error > 0)
        return operand.error + np.where(tiny, magnitude, 0) if tiny.any() else operand.error

    def _on_host(self, array: Array) -> Array:
        return array if self.xp is np else np.asarray(self.xp.asnumpy(array))


def _products(step: Primitive, operands: Sequence[Value], result: Array) -> int:
    """An outer product is a matrix product of one term, and counts as a loop that is under way."""
    if step.marks is Provenance.TERM:
        is_outer = result.size > max(x.value.size for x in operands)
        return thresholds.LOOPED_TERMS if is_outer else 1
    return sum(x.products for x in operands) if step.adds else 0


def _sums_products(step: Primitive, operands: Sequence[Value], products: int) -> bool:
    if Provenance.SUM in step.marks:
        return bool(joint_provenance(operands) & Provenance.TERM or step.marks & Provenance.PRODUCT)
    return step.adds and products >= thresholds.LOOPED_TERMS


def _rounded(x: Value, fmt: Format) -> Value:
    """x, with the error of rounding it to that format."""
    if x.dtype.kind != "f":
        return x
    inexact = fmt.nearest(x.value) != x.value
    if x.error is None and not inexact.any():
        return x
    before = 0.0 if x.error is None else x.error
    moves = (inexact | (before != 0)) & np.isfinite(x.value)
    error = before + np.where(moves, rounding(np.abs(x.value), fmt), 0)
    return Value(x.value, error, x.provenance, x.truncation)


def rounding(magnitude: Array, fmt: Format, units: int = 1, least: float = 0.0) -> Any:
    """The largest error of one rounding. On underflow it is at most the value itself."""
    unit = units * fmt.unit_roundoff
    if least >= fmt.smallest_normal:
        return unit * magnitude
    return np.minimum(unit * np.maximum(magnitude, fmt.smallest_normal), magnitude)


def _loss_per_term(magnitude: Array, mass: Array) -> float:
    """What tensor cores lose per term, in roundings. It is most when the terms share a sign."""
    sample = slice(None, None, magnitude.size // 1024 | 1)
    size, mass = magnitude.ravel()[sample], mass.ravel()[sample]
    one_sign = float(np.sum(size**3 / (mass + 1e-300)) / (np.sum(size**2) + 1e-300))
    return 1 / 32 + (one_sign / 2 if one_sign < 1 else 1 / 2)
