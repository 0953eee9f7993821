"""An exact run in which the operands of each sum of products are rounded, as for tensor cores.

The sum may be a matrix product, a product and then a `sum`, or a loop that adds products up. To
tell, the run follows how each tensor was made.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Lineage:
    """How a tensor was made."""

    steps: int = 0  # the longest chain of roundings. A sum counts as many
    is_narrow: bool = False  # it depends on a 16-bit input
    is_product: bool = False  # of two tensors, elementwise
    products: int = 0  # how many products it is the plain sum of
    is_inexact: bool = False  # one of those has a factor that 16 bits do not hold
    # It is something times a factor, as a decayed state is. A chunked kernel moves that factor
    # into the operands of the terms.
    is_scaled: bool = False
    has_rounded_operands: bool = False


def lineage_of(x: Any) -> Lineage:
    return getattr(x.untyped_storage(), "lineage", Lineage()) if is_dense(x) else Lineage()


class OperandRounding(DispatchMode):
    """With `dtype` None it rounds nothing. Each seed gives other rounding errors."""

    def __init__(self, dtype: Any, seed: int) -> None:
        super().__init__()
        self._dtype, self._grid = dtype, grid_of(seed)

    def mark_narrow(self, x: Any) -> None:
        x.untyped_storage().lineage = Lineage(is_narrow=self._dtype is not None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes():
            if op.is_view:  # it shares its storage, and so its lineage
                return op(*args, **kwargs or {})
            name, steps = _traits(op)
            floats = [x for x in tensors_in(args) if x.is_floating_point()]
            given = list(map(lineage_of, floats))
            is_narrow = any(each.is_narrow for each in given)
            summed = set(_summed(name, floats, given) if is_narrow else ())
            summed -= {0} if schema_of(op).written else set()
            rounded = [self._rounded(x) if at in summed else x for at, x in enumerate(args)]
            result = op(*rounded, **kwargs or {})
            lineage = dataclasses.replace(
                self._as_products(name, steps, floats, given, is_narrow),
                steps=max(each.steps for each in given) + steps if given else min(steps, 1),
                is_narrow=is_narrow,
                has_rounded_operands=any(rounded[at] is not args[at] for at in summed)
                or any(each.has_rounded_operands for each in given),
            )
            for x in filter(is_dense, tensors_in(result)):
                x.untyped_storage().lineage = lineage
            return result

    def _as_products(
        self, name: str, steps: int, floats: list[Any], given: list[Lineage], is_narrow: bool
    ) -> Lineage:
        """The part of a result's lineage that says which products it is made of."""
        if name in ("add", "sub", "addcmul"):
            products = sum(each.products for each in given) + (name == "addcmul")
            return Lineage(products=products, is_inexact=any(each.is_inexact for each in given))
        product = max(
            (x for x in given if x.is_product), key=lambda x: x.products, default=Lineage()
        )
        if name == "mul" and len(floats) == 2:
            is_outer = _is_outer(floats)
            products = max(product.products, thresholds.LOOPED_TERMS * is_outer, 1)
            is_inexact = is_narrow and any(self._rounded(x) is not x for x in floats)
            return Lineage(
                is_product=True, products=products, is_inexact=is_inexact, is_scaled=not is_outer
            )
        if name in ("mul", "div"):
            return dataclasses.replace(product, is_scaled=not product.is_product)
        if name in ("mm", "bmm") and floats[0].shape[-1] == 1:
            return Lineage(is_product=True, products=thresholds.LOOPED_TERMS)
        if steps:
            return Lineage()
        return max(given, key=lambda each: each.products, default=Lineage())

    def _rounded(self, x: Any) -> Any:
        """`x` itself if 16 bits hold it. What would overflow stays as it is."""
        if not x.is_floating_point() or (is_held := x.to(self._dtype) == x).all():
            return x
        rounded = (x * self._grid).to(self._dtype).to(x.dtype) / self._grid
        return torch.where(is_held | ~rounded.isfinite(), x, rounded)


def _summed(name: str, floats: list[Any], given: list[Lineage]) -> Sequence[int]:
    """The positions of the arguments to round. A product stands in for its factors."""
    looped = thresholds.LOOPED_TERMS
    if name in _CONTRACTING:
        return _CONTRACTING[name]
    if name in _SUMMING:
        return [0] * given[0].is_inexact
    if name == "addcmul" and len(floats) == 3:
        return [1, 2] * (_is_outer(floats[1:]) or given[0].products + 1 >= looped)
    if name not in ("add", "sub") or len(floats) < 2:
        return []
    return [
        at
        for at, (term, other) in enumerate((given, given[::-1]))
        if term.is_product and (term.is_inexact or other.is_scaled)
        if term.products + other.products * (not other.is_product) >= looped
    ]


def _is_outer(factors: list[Any]) -> bool:
    """An outer product is a matrix product of one term, and counts as a loop that is under way."""
    shape = torch.broadcast_shapes(*(x.shape for x in factors))
    return bool(shape.numel() > max(x.numel() for x in factors))


@functools.cache
def _traits(op: Any) -> tuple[str, int]:
    """The op's name without the mark of working in place, and how many steps it counts as."""
    name = schema_of(op).name.removesuffix("_")
    if name in MOVING.split() + PICKING.split() or torch.Tag.inplace_view in op.tags:
        return name, 0
    return name, 1 if torch.Tag.pointwise in op.tags else thresholds.FEW_STEPS + 1
