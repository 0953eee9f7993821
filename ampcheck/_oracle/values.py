"""What flows through a formula: a value, its error bound, and what it has depended on."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._oracle.lazy import lazy


class Past(enum.Flag):
    """What a value depends on. A step's result has the past of all its operands."""

    NONE = 0
    NARROW = enum.auto()  # a tensor in the dtype under test
    WIDE = enum.auto()  # a tensor in a wider format
    ROUNDED = enum.auto()  # a rounding that the formula declares
    SUM = enum.auto()
    PRODUCT = enum.auto()  # of matrices
    TIE = enum.auto()
    OUT_OF_RANGE = enum.auto()  # a step that left the accumulator's range


@dataclass(frozen=True)
class Value:
    value: Array
    error: Array | None = None  # None: every kernel has exactly this value, or it is a twin's
    past: Past = Past.NONE
    truncation: float = 0.0  # the share of it that tensor cores would lose

    @lazy
    def magnitude(self) -> Array:
        return np.abs(self.value)

    @lazy
    def least(self) -> float:
        """Most arrays are clear of underflow, which one pass can tell for all that use them."""
        return float(np.abs(self.value).min()) if self.value.size else np.inf

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype


@dataclass(frozen=True)
class Estimate:
    """A tensor's true value, and how far a kernel may be from it before its last rounding.

    From a twin, it is the twin's value before that rounding, with no error.
    """

    value: Array
    error: Array
    past: Past = Past.NONE
    truncation: float = 0.0

    def but(self, **changes: Any) -> "Estimate":
        return dataclasses.replace(self, **changes)


def past_of(operands: Sequence[Value | Estimate]) -> Past:
    return functools.reduce(operator.or_, (each.past for each in operands))
