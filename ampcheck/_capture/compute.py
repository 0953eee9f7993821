"""Which calls count as floating-point compute. Unknown functions count."""

from typing import Any

from ampcheck._torch.ops import HigherOrderOp, Overload, OverloadPacket
from ampcheck._torch.tensors import share_memory, tensors_in

_COPIES = """
    to type type_as float half bfloat16 double int long bool byte short char cpu cuda pin_memory
    clone contiguous copy reshape reshape_as flatten ravel setitem detach requires_grad
    share_memory set resize resize_as squeeze unsqueeze t transpose as_strided deepcopy
    _foreach_copy as_tensor asarray tensor new new_tensor
"""
_FILLS = """
    fill zero _foreach_zero normal uniform bernoulli random exponential empty_like zeros_like
    ones_like full_like rand_like randn_like randint_like new_empty new_zeros new_ones new_full
    new_empty_strided
"""
_BOOKKEEPING = "get backward grad"
_NO_COMPUTE = frozenset((_COPIES + _FILLS + _BOOKKEEPING).split())
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_AUGMENTED = "add sub mul div truediv floordiv mod pow"
_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in _AUGMENTED.split())


def name_of(function: Any) -> tuple[str, bool]:
    """One name for `mul`, `mul_`, `__mul__` and `__imul__`, and whether it works in place."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, Overload | OverloadPacket | HigherOrderOp):
        name = ".".join(str(function).split(".")[:2]).removeprefix("aten.")
    if name in _IN_PLACE_OPERATORS:
        return name[3:-2], True
    if name.startswith("__") and name.endswith("__"):
        return name[2:-2], False
    return name.removesuffix("_"), name.endswith("_")


def may_compute(name: str, args: Any, inputs: list[Any]) -> bool:
    """Whether the call may compute on floats, as far as its name and arguments show."""
    if name in _DROPOUTS and not all(args[1:3]):  # p is 0, or it is not training
        return False
    floats = (x for x in inputs if x.is_floating_point() or x.is_complex())
    return name not in _NO_COMPUTE and any(x.numel() and not x.is_meta for x in floats)


def computed(name: str, in_place: bool, inputs: list[Any], returned: Any) -> bool:
    """Whether the call computed: not so a query, a view, or an op that hands its input back."""
    if name in ("cat", "concat", "concatenate") and sum(x.numel() > 0 for x in inputs) < 2:
        return False  # a copy, as onto an empty cache
    # A user's operator may well write to an argument and return nothing.
    if in_place or (returned is None and "." in name):
        return True
    return any(not any(share_memory(out, x) for x in inputs) for out in tensors_in(returned))
