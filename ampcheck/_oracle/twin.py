"""A twin: the formula really run in fp32, rounding where some kind of kernel would."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format, widen
from ampcheck._oracle.arithmetic import Part, Rounds, narrowed
from ampcheck._oracle.primitive import Primitive
from ampcheck._oracle.sampling import product_error
from ampcheck._oracle.tensor_cores import least_exact
from ampcheck._oracle.values import Estimate, Past, Value, joint_past
from ampcheck._precision import Precision

_SHORT, _MANY = 128, 4096  # terms of a sum, and elements of a product
_EXPONENT_BITS = np.uint32(0xFF << 23)


class Sums(enum.Enum):
    """How a twin accumulates, and how many times the error of that counts."""

    PAIRWISE = 0.0
    IN_TURN = 2.0  # a kernel's order of terms need not be ours
    TENSOR_CORES = 1.25  # the bias comes from a sample


@dataclass(frozen=True)
class Twin:
    precision: Precision
    rounds: Rounds = Rounds.AS_DECLARED
    sums: Sums = Sums.PAIRWISE
    spare_bits: int = 0  # that each fp32 step gives up, as room for other orders of steps
    # With another luck than 0, it rounds on a grid that is scaled by a factor near 1. The errors
    # are as large and move together as before, but are drawn anew.
    luck: int = 0
    operands: Callable[[Array], Array] | None = None  # what a matrix product does to them first
    # No gradient goes through a maximum that is only a shift. It would mend errors that kernels,
    # which leave it out, keep.
    skips_maxima: bool = False
    watches_range: bool = False  # a step that leaves fp32's range gives NaN, and so marks the rest
    part: Part | None = None

    def given(self, values: Array, past: Past) -> Value:
        return Value(widen(values, np.float32), past=past)

    def constant(self, values: Array) -> Value:
        held = narrowed(values)
        if held.dtype.kind == "f" and self.spare_bits:
            held = np.where(held == values, held, self._coarse(held))
        if self.precision.inputs or not self.rounds.step_with(Past.NARROW):
            return Value(held)
        # With no float tensor, the scalars are what a kernel computes with in 16 bits.
        return Value(self._met(Value(held)), past=Past.NARROW)

    def values(self, data: Value) -> Array:
        return data.value

    def estimate(self, data: Value) -> Estimate:
        return Estimate(data.value, np.broadcast_to(0.0, data.shape), data.past)

    def apply(self, step: Primitive, operands: Sequence[Value]) -> Value:
        past = joint_past(operands)
        stores = self.rounds.step_with(past)
        values = [self._met(x) if stores else x.value for x in operands]
        if self.operands and Past.PRODUCT in step.marks:
            values = list(map(self.operands, values))
        result = narrowed(np.asarray(step.compute(np, *values)))
        past |= step.marks
        if self.skips_maxima and step.marks is Past.MAXIMUM:
            return Value(np.zeros_like(result), past=past)
        if result.dtype.kind != "f":
            return Value(result, past=past)
        if self.watches_range and (lost := _out_of_range(step, result, values, past)).any():
            return Value(np.where(lost, np.float32(np.nan), result), past=past | Past.OUT_OF_RANGE)
        continues = bool(self.part and self.part.continues(step, result))
        if step.roundings and step.in_turn and self.sums is not Sums.PAIRWISE:
            result = self._summed(step, values, result, continues)
        if step.roundings and self.spare_bits:
            # Library functions are less exact than arithmetic, as the bounds allow too.
            floor = np.copysign(np.float32(step.fp32_scale), result) if step.fp32_scale else 0
            result = np.asarray(self._coarse(result + floor, step.fp32_roundings) - floor)
        declared = step.marks is Past.ROUNDED and self.rounds is not Rounds.NOWHERE
        if declared or (stores and step.roundings and not continues):
            result = self._stored(result, is_composed=step.roundings > 2)
        return Value(result, past=past)

    def output(self, values: Array, fmt: Format) -> Array:
        """The last rounding. With another luck, a result is not exact just because ours is."""
        with np.errstate(all="ignore"):
            if not self.luck:
                return widen(_rounded(narrowed(values), fmt))
            return fmt.nearest(widen(values) * self._grid) / self._grid

    @property
    def _grid(self) -> float:
        # The golden ratio spreads the factors evenly over a binade.
        return float(np.float32(2 ** ((self.luck * 0.6180339887 + 0.5) % 1 - 0.5)))

    def _stored(self, x: Array, is_composed: bool = False) -> Array:
        """Rounded to the dtype under test. What that holds exactly stays exact on any grid.

        A function that frameworks compose of others loses a bit more.
        """
        fmt = self.precision.working
        fmt = dataclasses.replace(fmt, precision=fmt.precision - 1) if is_composed else fmt
        rounded = _rounded(x, fmt)
        if not self.luck:
            return rounded
        return np.where(rounded == x, x, _rounded(x * self._grid, fmt) / self._grid)

    def _met(self, x: Value) -> Array:
        """An operand of a narrow step. One that would turn into 0 or inf stays in fp32."""
        if Past.NARROW in x.past or x.dtype.kind != "f":
            return x.value
        fmt = self.precision.working
        rounded = _rounded(x.value, fmt)
        return np.where((np.abs(rounded) <= fmt.largest) & (rounded != 0), rounded, x.value)

    def _coarse(self, x: Array, roundings: int = 1) -> Array:
        """Rounded to fewer bits, by Veltkamp's splitting."""
        scaled = x * self._grid if self.luck else x
        split = scaled * (2.0**self.spare_bits * roundings + 1)
        coarse = split - (split - scaled)
        return np.where(np.isfinite(split), coarse / self._grid if self.luck else coarse, x)

    def _summed(
        self, step: Primitive, values: list[Array], result: Array, continues: bool
    ) -> Array:
        """The result of an accumulation, with the error of this twin's way to make it."""
        assert step.in_turn
        start, grid = np.zeros((), np.float32), self._grid
        if self.part and continues:
            start = self.part.accumulators.get(result.shape, start)
            self.part.accumulators[result.shape] = start + result
        first = values[0]
        is_short = Past.PRODUCT in step.marks and first.shape[-1] <= _SHORT and not continues
        if is_short and result.size > _MANY and self.sums is Sums.IN_TURN:
            return result  # BLAS has summed these in turn
        if Past.PRODUCT not in step.marks:
            in_turn = self.sums is Sums.IN_TURN
            error = step.in_turn(start * grid, first * grid) if in_turn else 0.0
        elif dots := step.in_turn if self.sums is Sums.IN_TURN else self._tensor_core(values):
            error, scatter = product_error(
                dots, first * grid, values[1], result * grid, start * grid
            )
            if scatter is not None:
                random = np.random.default_rng(self.luck)
                error = error + scatter * random.standard_normal(result.shape, np.float32)
        else:
            return result
        error = np.where(np.isfinite(error), error, 0)
        return np.asarray(narrowed(result + self.sums.value / grid * error))

    def _tensor_core(self, operands: list[Array]) -> Callable[..., Array] | None:
        """None unless both operands are in the dtype under test, and tensor cores take that."""
        fmt = self.precision.working
        core = least_exact(fmt.name)
        if core and all(np.array_equal(self._stored(x), x, equal_nan=True) for x in operands):
            return functools.partial(core.dot, least_exponent=1 - fmt.max_exponent)
        return None


def _rounded(x: Array, fmt: Format) -> Array:
    """From fp32 to fp32. It does not overflow, since a twin that did would show nothing."""
    x = np.asarray(x)
    binade = np.asarray(x.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
    np.clip(binade, fmt.smallest_normal, 2.0**127, out=binade)
    rounded = np.asarray(x / binade)
    rounded *= 0.5 / fmt.unit_roundoff
    np.rint(rounded, out=rounded)
    rounded *= 2 * fmt.unit_roundoff
    rounded *= binade
    return rounded


def _out_of_range(step: Primitive, result: Array, values: list[Array], past: Past) -> Array:
    if step.may_be_cubed and Past.SUM in past:
        cube = np.abs(widen(result)) ** -3
        limits = np.finfo(np.float32)
        return np.asarray(((cube < limits.tiny) | (cube > limits.max)) & (result != 0))
    if not step.roundings or np.isfinite(result).all():
        return np.zeros((), bool)
    wide = step.compute(np, *(each.astype(np.float64) for each in values))
    return np.asarray(~np.isfinite(result) & np.isfinite(wide))
