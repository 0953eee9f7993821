"""All that the judge may ask about one case in one dtype. Each answer is computed when asked."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ampcheck._formats import Array, Format, Shape, bits_of, format_of, widen
from ampcheck._ops import Op, Variant
from ampcheck._ops.registry import result_shape
from ampcheck._oracle.arithmetic import Float32, OverflowWatch, Stepwise
from ampcheck._oracle.bounds import Bounded, Bounds, rounding
from ampcheck._oracle.evaluate import Evaluation
from ampcheck._oracle.lazy import lazy
from ampcheck._tensors import gradient_name, is_gradient, named_outputs

THE_FORMULA = Variant()


@dataclass(frozen=True)
class Estimate:
    """A true value, and how far rounding may carry a kernel from it before its last rounding."""

    value: Array
    error: Array


@dataclass(frozen=True)
class Reference:
    op: Op
    inputs: Mapping[str, Array]  # already rounded: the kernel gets these very bits
    attrs: Mapping[str, Any]
    format: Format
    out_formats: Mapping[str, Format]  # where an output is not in `format`
    draw_cotangent: Callable[[Shape], Array]
    wrt: tuple[str, ...] | None = None  # the inputs to differentiate; None: every float one

    # Whether `tight` holds the error of the reference itself, which a stated tolerance must admit.
    approximate: ClassVar[bool] = False

    @lazy
    def tight(self) -> dict[str, Estimate]:
        """Every output and gradient, with the error of a kernel that computes in fp32."""
        return self._estimates(self._tight_bounds)

    @lazy
    def _tight_bounds(self) -> Bounds:
        return Bounds()

    @lazy
    def sequential(self) -> dict[str, Estimate]:
        return self._estimates(Bounds(sequential=True))

    @lazy
    def loose(self) -> dict[str, Estimate]:
        """The widest bound among the op's customary algorithms, each rounded after every step."""
        bounds = Bounds(self.format, sequential=True)
        widest = self._estimates(bounds)
        for variant in self.op.variants:
            for name, other in self.estimates_by(variant, bounds).items():
                widest[name] = Estimate(
                    widest[name].value, np.fmax(widest[name].error, other.error)
                )
        # Backward kernels differ more than forward ones in how they order their factors.
        for name, each in widest.items():
            if is_gradient(name):
                spare = rounding(Bounded(each.value), self.format) * (each.error > 0)
                widest[name] = Estimate(each.value, each.error + spare)
        return widest

    @lazy
    def twins(self) -> list[dict[str, Array]]:
        return [self.run(Stepwise(self.format), each) for each in (THE_FORMULA, *self.op.variants)]

    @lazy
    def overflowed_in_fp32(self) -> list[dict[str, Array]]:
        """The results of each customary algorithm that overflows in fp32, with NaN where it did."""
        watches = [(OverflowWatch(), each) for each in (THE_FORMULA, *self.op.variants)]
        runs = [(self.run(watch, each), watch) for watch, each in watches]
        return [tensors for tensors, watch in runs if watch.overflowed]

    @lazy
    def with_flushed_inputs(self) -> "Reference | None":
        inputs = {name: _flushed(array) for name, array in self.inputs.items()}
        if all(inputs[name] is array for name, array in self.inputs.items()):
            return None
        return dataclasses.replace(self, inputs=inputs)

    @lazy
    def with_rounded_scalars(self) -> "Reference | None":
        attrs = {
            name: float(self.format.nearest(value)) if isinstance(value, float) else value
            for name, value in self.attrs.items()
        }
        # An attribute that turns into inf or 0 is lost, not rounded. For an operand, that is the
        # documented rule of type promotion.
        lost = any(
            new != self.attrs[name] and (new == 0 or np.isinf(new))
            for name, new in attrs.items()
            if isinstance(new, float) and name not in self.op.inputs
        )
        return None if lost or attrs == self.attrs else dataclasses.replace(self, attrs=attrs)

    @lazy
    def cotangent(self) -> Array:
        return self.draw_cotangent(self.out_shape)

    @lazy
    def out_shape(self) -> Shape:
        """From the op's shape rule if it has one, which costs nothing."""
        if self.op.shape is None:
            return self.tight["out"].value.shape
        return result_shape(self.op, {name: x.shape for name, x in self.inputs.items()}, self.attrs)

    def fields(self) -> dict[str, Any]:
        """For making a reference of another kind for the same case."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(Reference)}

    def format_of(self, tensor: str) -> Format:
        """A gradient has its input's format."""
        formats = {gradient_name(name): format_of(array) for name, array in self.inputs.items()}
        return formats.get(tensor) or self.out_formats.get(tensor, self.format)

    def defined(self, tensor: str) -> Array:
        """Where the tensor has one true value to compare with."""
        value = self.tight[tensor].value
        for name, array in self.wide_inputs.items():
            if tensor == gradient_name(name):
                return np.asarray(np.isfinite(value) & np.isfinite(array) & ~self.tied(tensor))
        # A NaN or inf that comes from no such input may be an accident of the formula.
        defined = np.ones(value.shape, bool)
        for trusted, is_odd in ((self.op.defines_nan, np.isnan), (self.op.defines_inf, np.isinf)):
            if not trusted and is_odd(value).any():
                tamed = {
                    name: np.where(is_odd(x), 1.0, x) if x.dtype.kind == "f" else x
                    for name, x in self.wide_inputs.items()
                }
                defined &= ~(is_odd(value) & is_odd(self.outputs_for(tamed)[tensor]))
        return defined

    def tied(self, tensor: str) -> Array:
        """Where a gradient depends on how a tie is shared out, which no one element can show."""
        estimate = self.tight[tensor]
        if not self._tight_bounds.met_a_tie:
            return np.zeros(estimate.value.shape, bool)
        untied = self._with_ties_broken[tensor].error
        return np.asarray(estimate.error > 2 * untied + self.format.ulp(estimate.value))

    @lazy
    def _with_ties_broken(self) -> dict[str, Estimate]:
        return self._estimates(Bounds(breaks_ties=True))

    def outputs_for(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self._bounded(Variant(self.op.exact), Bounds(), inputs).outputs
        return {name: bounded.value for name, bounded in outputs.items()}

    def plain_outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The formula on plain float64 arrays."""
        with np.errstate(all="ignore"):
            returned = self.op.formula(**{k: x.copy() for k, x in inputs.items()}, **self.attrs)
        return {name: np.asarray(value) for name, value in named_outputs(returned).items()}

    @lazy
    def wide_inputs(self) -> dict[str, Array]:
        return {name: widen(x) if format_of(x) else x for name, x in self.inputs.items()}

    def evaluation(self, arithmetic: Float32, variant: Variant = THE_FORMULA) -> Evaluation:
        inputs = {
            name: x.astype(np.float32) if x.dtype.kind == "f" else x
            for name, x in self.wide_inputs.items()
        }
        formula = variant.formula or self.op.formula
        return Evaluation(formula, arithmetic, inputs, self.attrs, variant.backward)

    def run(self, arithmetic: Float32, variant: Variant = THE_FORMULA) -> dict[str, Array]:
        """The formula really run, with its results rounded to their formats."""
        run = self.evaluation(arithmetic, variant)
        tensors = run.outputs
        if self.op.differentiable and run.differentiable and self.wrt != ():
            tensors |= run.gradients(self.cotangent.astype(np.float32), self.wrt)
        return {name: self.format_of(name).nearest(values) for name, values in tensors.items()}

    def _bounded(self, variant: Variant, bounds: Bounds, inputs: Mapping[str, Array]) -> Evaluation:
        data = {name: bounds.given(x) if x.dtype.kind == "f" else x for name, x in inputs.items()}
        formula = variant.formula or self.op.formula
        return Evaluation(formula, bounds, data, self.attrs, variant.backward)

    def _estimates(self, bounds: Bounds) -> dict[str, Estimate]:
        modelled = self.estimates_by(THE_FORMULA, bounds)
        if self.op.exact is None:
            return modelled
        # The customary formula sets the budgets, so that a finer reference does not shrink them.
        return {
            name: Estimate(
                exact.value,
                np.where(np.isfinite(modelled[name].value), modelled[name].error, exact.error),
            )
            for name, exact in self.estimates_by(Variant(self.op.exact), bounds).items()
        }

    def estimates_by(self, variant: Variant, bounds: Bounds) -> dict[str, Estimate]:
        run = self._bounded(variant, bounds, self.wide_inputs)
        tensors = run.outputs
        if self.op.differentiable and run.differentiable and self.wrt != ():
            out = bounds.values(tensors["out"])
            # Nothing has a slope where its result is NaN or has left the format. The NaN spreads
            # to just the gradient elements that depend on such a result.
            fmt, cotangent = self.format_of("out"), widen(self.draw_cotangent(out.shape))
            if not -fmt.largest <= out.min(initial=0) <= out.max(initial=0) <= fmt.largest:
                cotangent = np.where(np.isfinite(fmt.nearest(out)), cotangent, np.nan)
            tensors |= run.gradients(bounds.given(cotangent), self.wrt)
        return {
            name: Estimate(
                bounds.values(each),
                np.broadcast_to(
                    0.0 if each.error is None else bounds.on_host(each.error), each.shape
                ),
            )
            for name, each in tensors.items()
        }


@dataclass(frozen=True)
class Shortcut(Reference):
    """Has a quicker way to `tight`, which holds for these very inputs only."""

    plain: Reference = dataclasses.field(kw_only=True)

    @lazy
    def with_flushed_inputs(self) -> Reference | None:
        return self.plain.with_flushed_inputs

    @lazy
    def with_rounded_scalars(self) -> Reference | None:
        return self.plain.with_rounded_scalars


def _flushed(array: Array) -> Array:
    """On the bits, so that a large array needs no float64 copy."""
    fmt = format_of(array)
    if fmt is None:
        return array
    bits = bits_of(array)
    sign = bits.dtype.type(1 << (8 * array.itemsize - 1))
    magnitude = bits & ~sign
    subnormal = (magnitude > 0) & (magnitude < 1 << (fmt.precision - 1))
    return np.where(subnormal, bits & sign, bits).view(array.dtype) if subnormal.any() else array
