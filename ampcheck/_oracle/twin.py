"""A twin: the formula really run in fp32, rounding where some kind of kernel would."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ampcheck._formats import Array, Format, widen
from ampcheck._oracle.arithmetic import Part, Rounds, to_float32
from ampcheck._oracle.primitive import Primitive
from ampcheck._oracle.sampling import product_error
from ampcheck._oracle.tensor_cores import FP8_CORE, TensorCore, least_accurate, takes_fp8
from ampcheck._oracle.values import Estimate, Provenance, Value, joint_provenance
from ampcheck._precision import Precision

_SHORT, _MANY = 128, 4096  # terms of a sum, and elements of a product
_EXPONENT_BITS = np.uint32(0xFF << 23)


class Sums(enum.Enum):
    """How a twin accumulates. The value is a safety factor on the error of doing so."""

    PAIRWISE = 0.0
    SEQUENTIAL = 2.0  # a kernel's order of terms need not be ours
    TENSOR_CORES = 1.25  # the bias comes from a sample


@dataclass(frozen=True)
class Twin:
    precision: Precision
    rounds: Rounds = Rounds.AS_DECLARED
    sums: Sums = Sums.PAIRWISE
    spare_bits: int = 0  # bits dropped in each fp32 step, to allow for other orders of steps
    # A seed other than 0 scales the rounding grid by a factor near 1. That gives a fresh sample
    # of rounding errors, with the same size and correlation.
    seed: int = 0
    operands: Callable[[Array], Array] | None = None  # applied to a matrix product's operands
    fp8_core: TensorCore = FP8_CORE
    margin: float | None = None  # in place of the safety factor of `sums`
    # Send no gradient through a maximum that is only a stabilising shift. Kernels leave that path
    # out, and it would cancel errors that they keep.
    skips_maxima: bool = False
    watches_range: bool = False  # a step that leaves fp32's range gives NaN, and so marks the rest
    part: Part | None = None

    def given(self, values: Array, provenance: Provenance) -> Value:
        return Value(widen(values, np.float32), provenance=provenance)

    def constant(self, values: Array) -> Value:
        held = to_float32(values)
        if held.dtype.kind == "f" and self.spare_bits:
            held = np.where(held == values, held, self._drop_bits(held))
        if self.precision.inputs or not self.rounds.rounds_after(Provenance.NARROW):
            return Value(held)
        # An op with no float input, such as linspace, may compute with its scalars in 16 bits.
        return Value(self._narrow_operand(Value(held)), provenance=Provenance.NARROW)

    def values(self, data: Value) -> Array:
        return data.value

    def estimate(self, data: Value) -> Estimate:
        return Estimate(data.value, np.broadcast_to(0.0, data.shape), data.provenance)

    def apply(self, step: Primitive, operands: Sequence[Value]) -> Value:
        provenance = joint_provenance(operands)
        stores = self.rounds.rounds_after(provenance)
        values = [self._narrow_operand(x) if stores else x.value for x in operands]
        if self.operands and Provenance.PRODUCT in step.marks:
            values = list(map(self.operands, values))
        result = to_float32(np.asarray(step.compute(np, *values)))
        provenance |= step.marks
        if self.skips_maxima and step.marks is Provenance.MAXIMUM:
            return Value(np.zeros_like(result), provenance=provenance)
        if result.dtype.kind != "f":
            return Value(result, provenance=provenance)
        if self.watches_range and (lost := _out_of_range(step, result, values, provenance)).any():
            marked = np.where(lost, np.float32(np.nan), result)
            return Value(marked, provenance=provenance | Provenance.OUT_OF_RANGE)
        continues = bool(self.part and self.part.continues(step, result))
        if step.roundings and step.sequential and self.sums is not Sums.PAIRWISE:
            result = self._accumulate(step, operands, values, result)
        if step.roundings and self.spare_bits:
            # Library functions are less exact than arithmetic, as the bounds allow too.
            floor = np.copysign(np.float32(step.fp32_scale), result) if step.fp32_scale else 0
            result = np.asarray(self._drop_bits(result + floor, step.fp32_roundings) - floor)
        if step.marks is Provenance.ROUNDED and self.rounds is not Rounds.NOWHERE:
            result = self._rounded(result, self.precision.declared)
        elif stores and step.roundings and not continues:
            result = self._rounded(result, self.precision.working, is_composed=step.roundings > 2)
        return Value(result, provenance=provenance)

    def output(self, values: Array, fmt: Format) -> Array:
        """The last rounding. With a seed, even a result that the format holds exactly moves."""
        with np.errstate(all="ignore"):
            if not self.seed:
                return widen(_round_to_format(to_float32(values), fmt))
            return fmt.nearest(widen(values) * self._grid) / self._grid

    @property
    def _grid(self) -> float:
        # The golden ratio spreads the factors evenly over a binade.
        return float(np.float32(2 ** ((self.seed * 0.6180339887 + 0.5) % 1 - 0.5)))

    def _rounded(self, x: Array, fmt: Format, is_composed: bool = False) -> Array:
        """Values that the format holds exactly stay so with any seed.

        A function that frameworks compose of others loses one more bit.
        """
        fmt = dataclasses.replace(fmt, precision=fmt.precision - 1) if is_composed else fmt
        rounded = _round_to_format(x, fmt)
        if not self.seed:
            return rounded
        return np.where(rounded == x, x, _round_to_format(x * self._grid, fmt) / self._grid)

    def _narrow_operand(self, x: Value) -> Array:
        """An operand of a narrow step. One that would turn into 0 or inf stays in fp32."""
        if Provenance.NARROW in x.provenance or x.dtype.kind != "f":
            return x.value
        fmt = self.precision.working
        rounded = _round_to_format(x.value, fmt)
        return np.where((np.abs(rounded) <= fmt.largest) & (rounded != 0), rounded, x.value)

    def _drop_bits(self, x: Array, roundings: int = 1) -> Array:
        """Rounded to fewer bits, by Veltkamp's splitting."""
        scaled = x * self._grid if self.seed else x
        split = scaled * (2.0**self.spare_bits * roundings + 1)
        coarse = split - (split - scaled)
        return _finite_or(coarse / self._grid if self.seed else coarse, x)

    def _accumulate(
        self, step: Primitive, operands: Sequence[Value], values: list[Array], result: Array
    ) -> Array:
        """The result of an accumulation, with the error of this twin's way to make it."""
        assert step.sequential
        start, grid = np.zeros((), np.float32), self._grid
        continues = bool(self.part and self.part.continues(step, result))
        if self.part and continues:
            start = self.part.accumulators.get(result.shape, start)
            self.part.accumulators[result.shape] = start + result
        first = values[0]
        is_short = Provenance.PRODUCT in step.marks and first.shape[-1] <= _SHORT and not continues
        if is_short and result.size > _MANY and self.sums is Sums.SEQUENTIAL:
            return result  # BLAS has summed these sequentially
        sequential = self.sums is Sums.SEQUENTIAL
        if Provenance.PRODUCT not in step.marks:
            error = step.sequential(start * grid, first * grid) if sequential else 0.0
        elif dots := step.sequential if sequential else self._core(operands, values):
            left, right = first * grid, values[1]
            error, scatter = product_error(dots, left, right, result * grid, start * grid)
            if scatter is not None:
                random = np.random.default_rng(self.seed)
                error = error + scatter * random.standard_normal(result.shape, np.float32)
        else:
            return result
        error = _finite_or(error, 0)
        return np.asarray(to_float32(result + (self.margin or self.sums.value) / grid * error))

    def _core(self, operands: Sequence[Value], values: list[Array]) -> Callable[..., Array] | None:
        """None unless tensor cores take both operands as they are."""
        if takes_fp8(operands):
            return self.fp8_core.dot
        fmt = self.precision.tested if self.operands else self.precision.working
        core = least_accurate(fmt.name)
        if core and all(np.array_equal(self._rounded(x, fmt), x, equal_nan=True) for x in values):
            return functools.partial(core.dot, least_exponent=fmt.min_exponent)
        return None


def _finite_or(x: ArrayLike, other: ArrayLike) -> Array:
    """`np.where` is slow, and seldom needed here."""
    return np.asarray(x) if (finite := np.isfinite(x)).all() else np.where(finite, x, other)


def _round_to_format(x: Array, fmt: Format) -> Array:
    """From fp32 to fp32. It never overflows, since an inf would say nothing about the error."""
    x = np.asarray(x)
    binade = np.asarray(x.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
    np.clip(binade, fmt.smallest_normal, 2.0**127, out=binade)
    rounded = np.asarray(x / binade)
    rounded *= 0.5 / fmt.unit_roundoff
    np.rint(rounded, out=rounded)
    rounded *= 2 * fmt.unit_roundoff
    rounded *= binade
    return rounded


def _out_of_range(
    step: Primitive, result: Array, values: list[Array], provenance: Provenance
) -> Array:
    if step.may_be_cubed and Provenance.SUM in provenance:
        cube = np.abs(widen(result)) ** -3
        limits = np.finfo(np.float32)
        return np.asarray(((cube < limits.tiny) | (cube > limits.max)) & (result != 0))
    if not step.roundings or np.isfinite(result).all():
        return np.zeros((), bool)
    wide = step.compute(np, *(each.astype(np.float64) for each in values))
    return np.asarray(~np.isfinite(result) & np.isfinite(wide))
