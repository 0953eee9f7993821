"""Tells the huge values of a mask, such as -inf, finfo.min or -1e9, from values that grew.

A mask's values lie on a *side*, -1 or +1. A tensor is masked if the script wrote such a constant
into it, or if it has huge values on the side of a masked input.
"""

import math
import weakref
from typing import Any

import torch

from ampcheck._ranges.calls import Call
from ampcheck._ranges.tensors import computable, extremes, is_readable

Sides = frozenset[int]

HUGE = 8192.0  # the mildest mask in use is -1e4, and a score may have been added to it
NONE, BELOW, BOTH = Sides(), Sides({-1}), Sides({-1, 1})
_HALF_MAX = torch.finfo(torch.float16).max
_FILLS_SOME = {"masked_fill", "index_fill", "scatter", "constant_pad_nd", "where", "scalar_tensor"}
_FILLS_ALL = {"full", "full_like", "new_full", "fill"}
_NEGATES = {"neg", "abs", "sub", "rsub"}


def stripped(x: Any, sides: Sides) -> Any:
    """The tensor with zeros in place of the mask, and of every inf and NaN."""
    x = computable(x).nan_to_num(0, 0, 0)
    for side in sides:
        x.masked_fill_(x <= -HUGE if side < 0 else x >= HUGE, 0)
    return x


class Masks:
    def __init__(self) -> None:
        # It has every storage in which an op left huge values, masked or not.
        self._sides: weakref.WeakKeyDictionary[Any, Sides] = weakref.WeakKeyDictionary()

    def of_result(self, call: Call, result: Any, is_forward: bool) -> Sides:
        """The masked sides of a huge result. None starts in backward, where a scale is huge too."""
        name = call.op.name.removesuffix("_")
        # A product mixes its operands, but for the term that it adds to them.
        added = call.inputs[:1] if "add" in name else []
        passed = added if call.op.is_product else call.inputs
        sides = NONE.union(*(self._of_input(call, x, is_forward) for x in passed))
        if sides and name in _NEGATES:
            sides = BOTH
        if is_forward:
            sides |= _written_by(call, name, result)
        if sides:
            sides &= _huge_sides(result)
        self._sides[result.untyped_storage()] = sides
        return sides

    def _of_input(self, call: Call, x: Any, is_forward: bool) -> Sides:
        """The masked sides of an input. One from NumPy or a DataLoader goes by its looks."""
        known = self._sides.get(x.untyped_storage())
        if known is not None or not is_forward or call.values_of(x) is None:
            return known or NONE
        values = computable(call.values_of(x))
        low = extremes(values).low
        if low > -HUGE:
            return NONE
        is_mask = _is_usual(low) and (math.isinf(low) or _has_only(values, low))
        return BELOW if is_mask else NONE


def _written_by(call: Call, name: str, result: Any) -> Sides:
    if name in _FILLS_SOME or name in _FILLS_ALL:
        constants = [call.arguments.get(each) for each in ("value", "fill_value", "s", "other")]
        return Sides(
            int(math.copysign(1, each))
            for each in constants
            if isinstance(each, int | float)
            if _is_usual(each) or (each <= -HUGE and name in _FILLS_SOME)
        )
    is_by_constant = name == "mul" and any(_is_usual(-abs(each)) for each in call.scalars)
    if is_by_constant and all(_is_indicator(call.values_of(x)) for x in call.read):
        # As in `(1 - keep) * -1e9`. The 1e9 of `scores - hide * 1e9` at least leaves some zeros.
        return BOTH if (result == 0).any() else BELOW
    return NONE


def _is_usual(constant: float) -> bool:
    """Whether a whole tensor of this value is more likely a mask than data."""
    is_round = constant <= -HUGE and math.isclose(constant, -1e4, rel_tol=0.01)
    return is_round or constant <= -_HALF_MAX or constant == math.inf


def _is_indicator(x: Any) -> bool:
    if x is None or not is_readable(x):
        return False
    return x.dtype == torch.bool or _has_only(computable(x).abs(), 1)


def _has_only(x: Any, value: float) -> bool:
    return bool(((x == 0) | (x == value)).all())


def _huge_sides(x: Any) -> Sides:
    low, high = extremes(computable(x).nan_to_num(0))
    return Sides(side for side, end in ((-1, low), (1, high)) if side * end >= HUGE)
