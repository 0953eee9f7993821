"""A reference for a formula that cannot be traced: values only, for an explicit tolerance."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._tensors import gradient_name

# Central differences run the formula twice for each element of an input.
DIFFERENCED_ELEMENTS = 4096


@dataclass(frozen=True)
class UntracedReference(Reference):
    approximate = True

    with_gradients: bool = False

    @lazy
    def tight(self) -> dict[str, Estimate]:
        outputs = self.outputs_for(self.wide_inputs)
        tensors = {name: Estimate(value, np.zeros(value.shape)) for name, value in outputs.items()}
        for name, x in self.wide_inputs.items():
            wanted = self.with_gradients and x.dtype.kind == outputs["out"].dtype.kind == "f"
            if wanted and x.size <= DIFFERENCED_ELEMENTS:
                tensors[gradient_name(name)] = self._differenced(name, outputs["out"])
        return tensors

    def outputs_for(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.plain_outputs(inputs)

    def _differenced(self, name: str, out: Array) -> Estimate:
        x, cotangent = self.wide_inputs[name], widen(self.draw_cotangent(out.shape))

        def slope(index: tuple[int, ...], step: float) -> float:
            moved = x.copy()
            moved[index] += step
            change = self.outputs_for({**self.wide_inputs, name: moved})["out"] - out
            return float(np.sum(cotangent * change) / step)

        with np.errstate(all="ignore"):
            steps = 2.0**-20 * np.maximum(np.abs(x), 2.0**-6)
            right, left = (
                np.reshape(
                    [slope(at, side * float(steps[at])) for at in np.ndindex(x.shape)], x.shape
                )
                for side in (1, -1)
            )
            # float64's own rounding of the outputs, which dividing by the step magnifies.
            noise = 2.0**-50 * np.linalg.norm(np.nan_to_num(cotangent * out).ravel()) / steps
            # The two sides disagree at a kink, which has no one slope to compare with.
            smooth = np.abs(right - left) <= 0.01 * (np.abs(right) + np.abs(left)) + 1e-6
            return Estimate(np.where(smooth, (right + left) / 2, np.nan), noise)
