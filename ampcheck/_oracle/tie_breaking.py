"""An arithmetic that takes the other side in a formula's near ties, as in a top-k or an argmax."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._oracle.arithmetic import Part, Rounds, to_float32
from ampcheck._oracle.near_ties import Order, ranks
from ampcheck._oracle.primitive import Primitive
from ampcheck._oracle.twin import Twin
from ampcheck._oracle.values import Estimate, Provenance, Value
from ampcheck._precision import Precision


@dataclass(frozen=True)
class TieBreaking:
    """float64, with an eager twin's signed error beside each value to tell which ties are near.

    A worst-case bound would call nearly all scores tied after a long sum.
    """

    precision: Precision
    order: Order | None = None  # None leaves the scores alone
    # A maximum or a sorted value hardly changes with the element that it is taken from, though
    # its gradient goes elsewhere. This moves such a value, to show what follows from it.
    nudges: bool = False
    with_maxima: bool = True
    # For each choice that was made, the most scores that were nearly tied with each other.
    tied: list[int] = field(default_factory=list, compare=False)
    part: Part | None = None
    rounds = Rounds.NOWHERE

    def given(self, values: Array, provenance: Provenance) -> Value:
        return Value(widen(values), provenance=provenance)

    def constant(self, values: Array) -> Value:
        return Value(widen(values) if values.dtype.kind == "f" else values)

    def values(self, data: Value) -> Array:
        return data.value

    def estimate(self, data: Value) -> Estimate:
        return Estimate(data.value, np.broadcast_to(0.0, data.shape), data.provenance)

    def apply(self, step: Primitive, operands: Sequence[Value]) -> Value:
        result = np.asarray(step.compute(np, *(x.value for x in operands)))
        twin = Twin(self.precision, Rounds.EACH_STEP).apply(step, list(map(_of_twin, operands)))
        if result.dtype.kind != "f":
            return Value(result, provenance=twin.provenance)
        error = np.asarray(twin.value - result, np.float64)
        error[~np.isfinite(error)] = 0
        return Value(result.astype(np.float64, copy=False), error, twin.provenance)

    def scores(self, data: Value, axis: int | None, stable: bool = False) -> Array:
        """What a choice along this axis is made on: the ranks, with the near ties in `order`."""
        if data.dtype.kind != "f" or not data.value.size:
            return data.value
        error = np.zeros(data.shape) if data.error is None else data.error
        found, most_tied = ranks(data.value, error, axis, self.order or Order(), stable)
        self.tied.append(most_tied)
        return found if self.order else data.value


def _of_twin(x: Value) -> Value:
    value = x.value if x.error is None else x.value + x.error
    return Value(to_float32(np.asarray(value)), provenance=x.provenance)
