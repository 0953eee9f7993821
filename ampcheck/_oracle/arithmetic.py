"""What gives a formula's steps their meaning, and the plainest case: fp32 throughout."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ampcheck._formats import Array, Shape, widen
from ampcheck._oracle.primitive import Primitive
from ampcheck._oracle.values import Estimate, Past


class Rounds(enum.Enum):
    """Where a kernel rounds to the dtype under test, before the end."""

    NOWHERE = enum.auto()
    AS_DECLARED = enum.auto()  # where the formula says `rounded`
    EACH_STEP = enum.auto()
    # As EACH_STEP, until a wider tensor takes part. That is eager frameworks' type promotion.
    UNTIL_PROMOTED = enum.auto()

    def step_with(self, past: Past) -> bool:
        """Scalars and tables are worked out in fp32, and rounded when they meet a narrow tensor.

        So a β of 0.999 does not become 1 before 1 - β is taken, nor does a position lose digits.
        """
        if self is Rounds.UNTIL_PROMOTED:
            return Past.NARROW in past and Past.WIDE not in past
        return self is Rounds.EACH_STEP and Past.NARROW in past


class Arithmetic(Protocol):
    """Its data is opaque, but has `shape` and `dtype`. Equal arithmetics give equal results."""

    @property
    def rounds(self) -> Rounds: ...

    def given(self, values: Array, past: Past) -> Any:
        """An input or a cotangent, which every kernel has exactly."""

    def constant(self, values: Array) -> Any:
        """A number of the formula or a float attribute, which a kernel has to round."""

    def apply(self, step: Primitive, operands: Sequence[Any]) -> Any: ...

    def values(self, data: Any) -> Array:
        """The data as a NumPy array on the host."""

    def estimate(self, data: Any) -> Estimate: ...


@dataclass(frozen=True, eq=False)
class Part:
    """Says that a run is one of several whose results are added up.

    A sum whose result has the size of such a tensor stands for a longer one, and goes on from
    what the earlier parts left in its accumulator.
    """

    sizes: Collection[int]
    share: float = 1.0  # of all the terms
    accumulators: dict[Shape, Array] = field(default_factory=dict)

    def continues(self, step: Primitive, result: Array) -> bool:
        return step.terms is not None and result.size in self.sizes


@dataclass(frozen=True)
class Float32:
    """fp32 throughout, on NumPy or CuPy. It is the `builtin` kernel."""

    xp: Any = np
    rounds = Rounds.NOWHERE

    def given(self, values: Array, past: Past) -> Any:
        return self.xp.asarray(narrowed(widen(values)))

    def constant(self, values: Array) -> Any:
        return self.xp.asarray(narrowed(values))

    def apply(self, step: Primitive, operands: Sequence[Any]) -> Any:
        return narrowed(self.xp.asarray(step.compute(self.xp, *operands)))

    def values(self, data: Any) -> Array:
        return np.asarray(data if self.xp is np else self.xp.asnumpy(data))

    def estimate(self, data: Any) -> Estimate:
        return Estimate(self.values(data), np.broadcast_to(0.0, data.shape))


def narrowed(array: Any) -> Any:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
