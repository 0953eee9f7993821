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


class Provenance(enum.Flag):
    """What a value depends on. A step's result depends on all that its operands do."""

    NONE = 0
    NARROW = enum.auto()  # a tensor in the working format, or a narrower one
    WIDE = enum.auto()  # a tensor in a wider format
    QUANTIZED = enum.auto()  # a tensor of 8 bits or fewer
    ROUNDED = enum.auto()  # a rounding that the formula declares
    SUM = enum.auto()  # an accumulation
    PRODUCT = enum.auto()  # a matrix product
    TERM = enum.auto()  # an elementwise product
    OPERAND = enum.auto()  # a sum of products, of values that a wider tensor promoted from 16 bits
    MAXIMUM = enum.auto()  # the gradient of a maximum that is not just a stabilising shift
    JUMP = enum.auto()  # a kink, a choice that rounding could tip, or a value to be flushed
    TIE = enum.auto()  # a gradient that equal elements share
    OUT_OF_RANGE = enum.auto()  # a step that left the accumulator's range


@dataclass(frozen=True)
class Value:
    value: Array
    error: Array | None = None  # None: the value is exact, or comes from a twin
    provenance: Provenance = Provenance.NONE
    truncation: float = 0.0  # the share of it that tensor cores would lose
    # A lower bound on the magnitudes. It lets most arrays skip the check for underflow.
    least: float = 0.0
    products: int = 0  # how many products it is the plain sum of, as a loop's accumulator is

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
    provenance: Provenance = Provenance.NONE
    truncation: float = 0.0

    def but(self, **changes: Any) -> "Estimate":
        return dataclasses.replace(self, **changes)


def joint_provenance(operands: Sequence[Value | Estimate]) -> Provenance:
    return functools.reduce(operator.or_, (each.provenance for each in operands))
