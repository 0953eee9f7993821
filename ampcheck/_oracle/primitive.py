"""What the oracle knows about one step: its value, its derivatives and how it spreads error."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._oracle.values import Provenance

Errors = Sequence[Array | None]  # one bound per operand; None where the operand is exact
Spread = Callable[["Primitive", Array, Sequence[Array], Errors], Any]


def module_of(array: Any) -> Any:
    """NumPy or CuPy. Most NumPy functions dispatch to CuPy, but those that make arrays do not."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["cupy"]


def by_probing(step: "Primitive", result: Array, values: Sequence[Array], errors: Errors) -> Any:
    """Sums max|f(x ± e) - f(x)| over the operands.

    That is |f'|·e where f is smooth, and stays right at steps and at sqrt(0), where |f'|·e is not.
    """
    centre = result.astype(np.float64, copy=False)
    total: Any = 0.0
    for position, error in enumerate(errors):
        if error is None:
            continue
        moves = []
        for end in (values[position] - error, values[position] + error):
            moved = list(values)
            moved[position] = np.clip(end, *step.domain) if step.domain else end
            moves.append(np.abs(step.compute(module_of(result), *moved) - centre))
        total = total + np.fmax(*moves)
    return total


def linear(step: "Primitive", result: Array, values: Sequence[Array], errors: Errors) -> Any:
    """Copies and sums treat errors as they treat values."""
    pairs = zip(values, errors, strict=True)
    filled = (np.zeros_like(x, dtype=np.float64) if error is None else error for x, error in pairs)
    return step.compute(module_of(result), *filled)


def additive(_: "Primitive", __: Array, ___: Sequence[Array], errors: Errors) -> Any:
    return functools.reduce(np.add, (error for error in errors if error is not None))


def bilinear(step: "Primitive", result: Array, values: Sequence[Array], errors: Errors) -> Any:
    (left, right), (left_error, right_error) = values, errors
    pairs = []
    if left_error is not None:
        pairs.append((left_error, np.abs(right) + (0 if right_error is None else right_error)))
    if right_error is not None:
        pairs.append((np.abs(left), right_error))
    # fmax drops the NaN of 0·inf: an exact zero cancels even an unbounded error.
    products = (np.fmax(step.compute(module_of(result), *pair), 0) for pair in pairs)
    return functools.reduce(np.add, products)


@dataclass(frozen=True)
class Primitive:
    # (array module, *operands) -> result. The module is NumPy or CuPy.
    compute: Callable[..., Any]
    # Per operand, (cotangent, result, *operands) -> its cotangent, written in traced NumPy so that
    # the backward pass gets budgets too. None where no gradient flows.
    pullbacks: Sequence[Callable[..., Any] | None] = ()
    spread: Spread = by_probing  # how the operands' errors propagate to the result
    # Roundings that a 16-bit implementation may make here; 0 for an exact step.
    roundings: int = 1
    # A library function is less accurate in fp32 than one correct rounding.
    fp32_roundings: int = 1
    # Near its zeros, a function that sums terms of this size is only as accurate as they are.
    fp32_scale: float = 0.0
    domain: tuple[float, float] | None = None
    # Accumulations only: terms per result, and (*operands) -> a one-accumulator fp32 sum's error.
    terms: int | Array | None = None
    drift: Callable[..., Any] | None = None
    # For twins: (the accumulator's start, terms) -> the signed error of a sequential fp32 sum.
    # A matrix product has a `sampling.Dots` here instead.
    sequential: Callable[..., Any] | None = None
    marks: Provenance = Provenance.NONE  # what it adds to the provenance of its result
    # The customary backward of a norm takes the cube of this value's reciprocal.
    may_be_cubed: bool = False
    jumps: bool = False  # it is not continuous, or it stands for the slope at a kink
    elementwise: bool = False
    adds: bool = False  # it is an addition or a subtraction
    # Leaves some operand elements unused, which then must contribute exactly zero to a gradient.
    selects: bool = False
    # Replaces `compute` in the `Bounds` arithmetic: (*operands) -> (value, error).
    interval: Callable[..., tuple[Any, Any]] | None = None
    # The interval is one element's share of a tie, so the shares together must add up.
    shares_a_tie: bool = False
