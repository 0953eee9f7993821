"""One call from Python into PyTorch: its name, and whether it computes."""

from typing import Any

import torch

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


class Call:
    """What is known of a call before it runs. An unknown function counts as compute."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name, self.in_place = _name_of(function)
        self.in_place |= kwargs.get("out") is not None
        given = [*args, *kwargs.values()]
        self.tensors = tensors_in(given)
        self.dtypes = [each for each in given if isinstance(each, torch.dtype)]

    def may_compute(self) -> bool:
        """Whether it may compute on floats, as far as its name and arguments show."""
        if self.name in _DROPOUTS and not all(self.args[1:3]):  # p is 0, or it is not training
            return False
        floats = (x for x in self.tensors if x.is_floating_point() or x.is_complex())
        return self.name not in _NO_COMPUTE and any(x.numel() and not x.is_meta for x in floats)

    def computed(self, returned: Any) -> bool:
        """Whether it computed: not so a query, a view, or an op that hands its input back."""
        name, inputs = self.name, self.tensors
        if name in ("cat", "concat", "concatenate") and sum(x.numel() > 0 for x in inputs) < 2:
            return False  # a copy, as onto an empty cache
        # A user's operator may well write to an argument and return nothing.
        if self.in_place or (returned is None and "." in name):
            return True
        return any(not any(share_memory(out, x) for x in inputs) for out in tensors_in(returned))


def _name_of(function: Any) -> tuple[str, bool]:
    """One name for `mul`, `mul_`, `__mul__` and `__imul__`, and whether it works in place."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, Overload | OverloadPacket | HigherOrderOp):
        name = ".".join(str(function).split(".")[:2]).removeprefix("aten.")
    if name in _IN_PLACE_OPERATORS:
        return name[3:-2], True
    if name.startswith("__") and name.endswith("__"):
        return name[2:-2], False
    return name.removesuffix("_"), name.endswith("_")
