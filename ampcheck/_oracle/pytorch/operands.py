"""An exact run in which the operands of each sum of products are rounded, as for tensor cores.

The sum may be a matrix product, a product and then a `sum`, or a loop that adds products up. To
tell, the run follows how each tensor was made.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ampcheck import _thresholds as thresholds
from ampcheck._oracle.pytorch.products import OPERANDS
from ampcheck._oracle.pytorch.twin import grid_of
from ampcheck._torch.modes import DispatchMode, no_function_modes
from ampcheck._torch.ops import MOVING, PICKING, schema_of
from ampcheck._torch.tensors import is_dense, tensors_in

_SUMMING = ("sum", "mean", "cumsum", "nansum")
_CONTRACTING = OPERANDS | {
    "mv": (0, 1),
    "dot": (0, 1),
    "addmv": (1, 2),
    "addr": (1, 2),
    "addbmm": (1, 2),
}


class _Products(NamedTuple):
    """Which products a tensor is made of."""

    number: int = 0  # how many it is the plain sum of
    is_product: bool = False  # of two tensors, elementwise
    is_inexact: bool = False  # one of those has a factor that 16 bits do not hold
    # It is something times a factor, as a decayed state is. A chunked kernel moves that factor
    # into the operands of the terms.
    is_scaled: bool = False


_NONE, _NUMBER = _Products(), operator.attrgetter("number")


class Lineage(NamedTuple):
    """How a tensor was made."""

    steps: int = 0  # the longest chain of roundings. A sum counts as many
    is_narrow: bool = False  # it depends on a 16-bit input
    has_rounded_operands: bool = False
    products: _Products = _NONE


_GIVEN = Lineage()


def lineage_of(x: Any) -> Lineage:
    return getattr(x.untyped_storage(), "lineage", _GIVEN) if is_dense(x) else _GIVEN


class OperandRounding(DispatchMode):
    """With `dtype` None it rounds nothing. Each seed gives other rounding errors."""

    def __init__(self, dtype: Any, seed: int) -> None:
        super().__init__()
        self._dtype = dtype
        # PyTorch would make a tensor of the number in each op.
        self._grid = torch.tensor(grid_of(seed), dtype=torch.float64, device="cpu")

    def mark_narrow(self, x: Any) -> None:
        x.untyped_storage().lineage = Lineage(is_narrow=self._dtype is not None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes():
            if op.is_view:  # it shares its storage, and so its lineage
                return op(*args, **kwargs or {})
            name, steps = _traits(op)
            floats = [x for x in tensors_in(args) if x.is_floating_point()]
            given, longest, is_narrow, has_rounded = [], 0, False, False
            for each in map(lineage_of, floats):
                given.append(each.products)
                longest = max(longest, each.steps)
                is_narrow |= each.is_narrow
                has_rounded |= each.has_rounded_operands
            for at in _summed(name, floats, given) if is_narrow else ():
                if (at or not schema_of(op).written) and not self._is_held(args[at]):
                    args, has_rounded = (*args[:at], self._rounded(args[at]), *args[at + 1 :]), True
            result = op(*args, **kwargs or {})
            lineage = Lineage(
                longest + steps if given else min(steps, 1),
                is_narrow,
                has_rounded,
                self._products(name, steps, floats, given, is_narrow),
            )
            for x in filter(is_dense, tensors_in(result)):
                x.untyped_storage().lineage = lineage
            return result

    def _products(
        self, name: str, steps: int, floats: list[Any], given: list[_Products], is_narrow: bool
    ) -> _Products:
        if name in ("add", "sub", "addcmul"):
            number = sum(each.number for each in given) + (name == "addcmul")
            return _Products(number, is_inexact=any(each.is_inexact for each in given))
        if name in ("mul", "div"):
            product = max((x for x in given if x.is_product), key=_NUMBER, default=_NONE)
            if name == "div" or len(floats) != 2:
                return product._replace(is_scaled=not product.is_product)
            is_outer = _is_outer(*floats)
            number = max(product.number, thresholds.LOOPED_TERMS * is_outer, 1)
            is_inexact = is_narrow and not all(map(self._is_held, floats))
            return _Products(number, True, is_inexact, is_scaled=not is_outer)
        if name in ("mm", "bmm") and floats[0].shape[-1] == 1:
            return _Products(thresholds.LOOPED_TERMS, is_product=True)
        return _NONE if steps else max(given, key=_NUMBER, default=_NONE)

    def _is_held(self, x: Any) -> bool:
        """Whether 16 bits hold it."""
        return not x.is_floating_point() or bool(x.to(self._dtype).equal(x))

    def _rounded(self, x: Any) -> Any:
        """What 16 bits hold, and what would overflow, stays as it is."""
        rounded = x.mul(self._grid).to(self._dtype).to(x.dtype).div_(self._grid)
        return torch.where(rounded.abs().lt(math.inf) & x.to(self._dtype).ne(x), rounded, x)


def _summed(name: str, floats: list[Any], given: list[_Products]) -> Sequence[int]:
    """The positions of the arguments to round. A product stands in for its factors."""
    looped = thresholds.LOOPED_TERMS
    if name in _CONTRACTING:
        return _CONTRACTING[name]
    if name in _SUMMING:
        return [0] * given[0].is_inexact
    if name == "addcmul" and len(floats) == 3:
        return [1, 2] * (_is_outer(*floats[1:]) or given[0].number + 1 >= looped)
    if name not in ("add", "sub") or len(floats) < 2:
        return []
    return [
        at
        for at, (term, other) in enumerate((given, given[::-1]))
        if term.is_product and (term.is_inexact or other.is_scaled)
        if term.number + other.number * (not other.is_product) >= looped
    ]


def _is_outer(a: Any, b: Any) -> bool:
    """An outer product is a matrix product of one term, and counts as a loop that is under way."""
    pairs = itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)
    return bool(math.prod(m if n == 1 else n for m, n in pairs) > max(a.numel(), b.numel()))


@functools.cache
def _traits(op: Any) -> tuple[str, int]:
    """The op's name without the mark of working in place, and how many steps it counts as."""
    name = schema_of(op).name.removesuffix("_")
    if name in MOVING | PICKING or torch.Tag.inplace_view in op.tags:
        return name, 0
    return name, 1 if torch.Tag.pointwise in op.tags else thresholds.FEW_STEPS + 1
