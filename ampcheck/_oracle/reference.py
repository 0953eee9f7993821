"""All that the judge may ask about one case in one dtype. Each answer is computed when asked."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ampcheck._formats import Array, Format, Shape, format_of, widen
from ampcheck._ops import Op
from ampcheck._oracle.arithmetic import Float32, OverflowWatch, Stepwise
from ampcheck._oracle.bounds import Bounded, Bounds
from ampcheck._oracle.evaluate import Evaluation
from ampcheck._tensors import gradient_name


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
    out_format: Format
    draw_cotangent: Callable[[Shape], Array]

    @cached_property
    def tight(self) -> dict[str, Estimate]:
        """Every output and gradient, with the error of a kernel that computes in fp32."""
        return self._estimates(Bounds())

    @cached_property
    def sequential(self) -> dict[str, Estimate]:
        return self._estimates(Bounds(sequential=True))

    @cached_property
    def loose(self) -> dict[str, Estimate]:
        return self._estimates(Bounds(self.format, sequential=True))

    @cached_property
    def twin(self) -> dict[str, Array]:
        return self.run(Stepwise(self.format))

    @cached_property
    def overflowed_in_fp32(self) -> dict[str, Array] | None:
        """The formula's results in fp32, if any step of it overflows there."""
        watch = OverflowWatch()
        tensors = self.run(watch)
        return tensors if watch.overflowed else None

    @cached_property
    def with_flushed_inputs(self) -> "Reference | None":
        inputs = {name: _flushed(array) for name, array in self.inputs.items()}
        if all(inputs[name] is array for name, array in self.inputs.items()):
            return None
        return dataclasses.replace(self, inputs=inputs)

    @cached_property
    def with_rounded_scalars(self) -> "Reference | None":
        attrs = {
            name: float(self.format.nearest(value)) if isinstance(value, float) else value
            for name, value in self.attrs.items()
        }
        # A scalar that turns into inf or 0 is lost, not rounded.
        lost = any(
            new != self.attrs[name] and (new == 0 or np.isinf(new))
            for name, new in attrs.items()
            if isinstance(new, float)
        )
        return None if lost or attrs == self.attrs else dataclasses.replace(self, attrs=attrs)

    @cached_property
    def cotangent(self) -> Array:
        return self.draw_cotangent(self.tight["out"].value.shape)

    def format_of(self, tensor: str) -> Format:
        """A gradient has its input's format."""
        formats = {gradient_name(name): format_of(array) for name, array in self.inputs.items()}
        return formats.get(tensor) or self.out_format

    def defined(self, tensor: str) -> Array:
        """Where the tensor has a true value to compare with."""
        value = self.tight[tensor].value
        for name, array in self.inputs.items():
            if tensor == gradient_name(name):
                return np.asarray(np.isfinite(value) & np.isfinite(widen(array)))
        if self.op.defines_nan or not np.isnan(value).any():
            return np.ones(value.shape, bool)
        # A NaN that comes from no NaN input may be an accident of how the formula is written.
        return ~(np.isnan(value) & np.isnan(self._without_nan_inputs[tensor]))

    @cached_property
    def _without_nan_inputs(self) -> dict[str, Array]:
        inputs = {
            name: np.where(np.isnan(array), 1.0, array) if array.dtype.kind == "f" else array
            for name, array in self.wide_inputs.items()
        }
        return self.outputs_for(inputs)

    def outputs_for(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self._bounded(self.op.exact or self.op.formula, Bounds(), inputs).outputs
        return {name: bounded.value for name, bounded in outputs.items()}

    @cached_property
    def wide_inputs(self) -> dict[str, Array]:
        return {name: widen(x) if format_of(x) else x for name, x in self.inputs.items()}

    def _bounded(self, formula: Any, bounds: Bounds, inputs: Mapping[str, Array]) -> Evaluation:
        data = {name: Bounded(x) if x.dtype.kind == "f" else x for name, x in inputs.items()}
        return Evaluation(formula, bounds, data, self.attrs)

    def _estimates(self, bounds: Bounds) -> dict[str, Estimate]:
        modelled = self._traced(self.op.formula, bounds)
        if self.op.exact is None:
            return modelled
        # The customary formula sets the budgets, so that a finer reference does not shrink them.
        return {
            name: Estimate(
                exact.value,
                np.where(np.isfinite(modelled[name].value), modelled[name].error, exact.error),
            )
            for name, exact in self._traced(self.op.exact, bounds).items()
        }

    def _traced(self, formula: Any, bounds: Bounds) -> dict[str, Estimate]:
        run = self._bounded(formula, bounds, self.wide_inputs)
        tensors = run.outputs
        if run.differentiable:
            out = tensors["out"].value
            # Nothing has a slope where its result is NaN or has left the format. The NaN spreads
            # to just the gradient elements that depend on such a result.
            alive = np.isfinite(self.out_format.nearest(out))
            cotangent = np.where(alive, widen(self.draw_cotangent(out.shape)), np.nan)
            tensors |= run.gradients(Bounded(cotangent))
        return {
            name: Estimate(
                each.value, np.broadcast_to(0.0 if each.error is None else each.error, each.shape)
            )
            for name, each in tensors.items()
        }

    def run(self, arithmetic: Float32) -> dict[str, Array]:
        """The formula really run, with its results rounded to their formats."""
        inputs = {name: arithmetic.constant(x) for name, x in self.wide_inputs.items()}
        run = Evaluation(self.op.formula, arithmetic, inputs, self.attrs)
        tensors = run.outputs
        if run.differentiable:
            tensors |= run.gradients(arithmetic.constant(widen(self.cotangent)))
        return {name: self.format_of(name).nearest(values) for name, values in tensors.items()}


def _flushed(array: Array) -> Array:
    fmt = format_of(array)
    if fmt is None or not (subnormal := fmt.is_subnormal(array)).any():
        return array
    wide = widen(array)
    return fmt.round(np.where(subnormal, np.copysign(0, wide), wide))
