"""The ways a formula is really run: in fp32, or rounded to 16 bits after each step."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ampcheck._formats import Array, Format
from ampcheck._oracle.primitive import Primitive


class Arithmetic(Protocol):
    """Gives meaning to primitives. Its data is opaque, but has `shape` and `dtype`."""

    def constant(self, values: Array) -> Any:
        """A number of the formula or a float attribute, which a kernel has to round."""

    def apply(self, step: Primitive, operands: Sequence[Any]) -> Any: ...

    def values(self, data: Any) -> Array:
        """The data as a NumPy array on the host."""


class Float32:
    """fp32 throughout, on NumPy or CuPy."""

    def __init__(self, xp: Any = np) -> None:
        self.xp = xp

    def constant(self, values: Array) -> Any:
        return self.xp.asarray(_narrowed(values))

    def apply(self, step: Primitive, operands: Sequence[Any]) -> Any:
        return _narrowed(self.xp.asarray(step.compute(self.xp, *operands)))

    def values(self, data: Any) -> Array:
        return np.asarray(data if self.xp is np else self.xp.asnumpy(data))


class Stepwise(Float32):
    """The stepwise twin: what an eager framework does, with each step's result stored narrow."""

    def __init__(self, fmt: Format) -> None:
        super().__init__()
        self.format = fmt

    def constant(self, values: Array) -> Any:
        if values.dtype.kind != "f":
            return values
        # A constant that would turn into 0 or inf stays in fp32, as a careful kernel keeps it.
        rounded = self.format.nearest(values)
        return _narrowed(np.where(np.isfinite(rounded) & (rounded != 0), rounded, values))

    def apply(self, step: Primitive, operands: Sequence[Any]) -> Any:
        result = super().apply(step, operands)
        if step.roundings and result.dtype.kind == "f":
            return result.astype(self.format.dtype).astype(np.float32)  # from fp32 it rounds once
        return result


class OverflowWatch(Float32):
    """fp32 in which an overflow turns into NaN, and so marks all that depends on it."""

    overflowed = False

    def apply(self, step: Primitive, operands: Sequence[Any]) -> Any:
        result = super().apply(step, operands)
        if not step.roundings or np.isfinite(result).all():
            return result
        wide = step.compute(np, *(operand.astype(np.float64) for operand in operands))
        lost = ~np.isfinite(result) & np.isfinite(wide)
        self.overflowed |= bool(lost.any())
        return np.where(lost, np.float32(np.nan), result)


def _narrowed(array: Any) -> Any:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
