"""A reference for a formula that cannot be traced: values only, for an explicit tolerance."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._tensors import gradient_name, named_outputs

# Central differences run the formula twice for each element of an input.
DIFFERENCED_ELEMENTS = 4096


@dataclass(frozen=True)
class UntracedReference(Reference):
    with_gradients: bool = False

    @cached_property
    def tight(self) -> dict[str, Estimate]:
        tensors = self.outputs_for(self.wide_inputs)
        out = tensors["out"]
        for name, x in self.wide_inputs.items():
            wanted = self.with_gradients and x.dtype.kind == out.dtype.kind == "f"
            if wanted and x.size <= DIFFERENCED_ELEMENTS:
                tensors[gradient_name(name)] = self._differenced(name, out)
        return {name: Estimate(value, np.zeros(value.shape)) for name, value in tensors.items()}

    def outputs_for(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            returned = self.op.formula(*(x.copy() for x in inputs.values()), **self.attrs)
        return {name: np.asarray(value) for name, value in named_outputs(returned).items()}

    def _differenced(self, name: str, out: Array) -> Array:
        x, cotangent = self.wide_inputs[name], widen(self.draw_cotangent(out.shape))

        def slope(index: tuple[int, ...], step: float) -> float:
            moved = x.copy()
            moved[index] += step
            change = self.outputs_for({**self.wide_inputs, name: moved})["out"] - out
            return float(np.sum(cotangent * change) / step)

        gradient = np.empty(x.shape)
        with np.errstate(all="ignore"):
            for index in np.ndindex(x.shape):
                step = 2.0**-20 * max(abs(float(x[index])), 2.0**-6)
                right, left = slope(index, step), slope(index, -step)
                # The two sides disagree at a kink, which has no one slope to compare with.
                smooth = abs(right - left) <= 0.01 * (abs(right) + abs(left)) + 1e-6
                gradient[index] = (right + left) / 2 if smooth else np.nan
        return gradient
