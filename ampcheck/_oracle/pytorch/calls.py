"""What a twin must see of each call before PyTorch takes it apart into ATen ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ampcheck._errors import InputError
from ampcheck._oracle.pytorch.attention import (
    ATTENTION,
    flash_attention,
    is_for_a_subclass,
    with_plain_mask,
)
from ampcheck._oracle.pytorch.choices import Choices
from ampcheck._oracle.pytorch.dtype_reads import READS, DtypeReads
from ampcheck._oracle.pytorch.exact import RECURRENT, REENTRANT, in_steps
from ampcheck._oracle.pytorch.spelled_out import spelled_out
from ampcheck._oracle.pytorch.tensors import remember_unrounded
from ampcheck._oracle.pytorch.twin import HALVES, Rounding
from ampcheck._torch.flags import changed
from ampcheck._torch.modes import in_any_autocast, no_dispatch_modes, no_function_modes
from ampcheck._torch.ops import forms_of

# They return their statistics and compute with them, in a dtype that depends on the device.
_NORMS = """
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_with_update
"""
_WITH_STATISTICS = {form for name in _NORMS.split() for form in forms_of(name)}
# Their results' dtypes follow some of their operands, and not the widest.
_NORM_GRADIENTS = {
    form
    for name in ("layer", "group", "batch")
    for form in forms_of(f"native_{name}_norm_backward")
}
_CASTS = [getattr(torch.Tensor, name) for name in ("to", "float", "half", "bfloat16", "type_as")]
_NUMBERS = int, float
_GET, _SET = torch.Tensor.__getitem__, torch.Tensor.__setitem__
_EXACT = (_GET, torch.Tensor.float)  # also on 16 bits


class Calls(TorchFunctionMode):  # type: ignore[misc]
    """Most references compute in fp32 between two casts, where `Rounding` changes nothing.

    It would still make a loop of small ops several times as slow. So it sees each such call only
    once, and is left out of a backward in which only casts round. With a seed it moves fp32 too,
    and is spared only slices and widening casts. Without `skips` it sees all.
    """

    def __init__(
        self, choices: Choices, rounding: Rounding, most_calls: float, skips: bool = True
    ) -> None:
        super().__init__()
        self.count, self.rounds_inside = 0, rounding.seed != 0
        self._choices, self._rounding, self._most_calls = choices, rounding, most_calls
        self._unchanged: dict[object, int] = {}  # by call, what it adds to the count of `Rounding`
        self._skips = skips
        self.reads = DtypeReads()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += 1
        if self.count > self._most_calls:
            raise InputError("it does not end on a NaN or inf")
        kwargs, roundings = kwargs or {}, self._rounding.count
        if function in REENTRANT:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if steps := spelled_out(function, args, kwargs, self._rounding.working):
            with self:
                result = steps(*args, **kwargs)
            self.rounds_inside |= self._rounding.count != roundings
            return result
        if function in READS:
            return self.reads.answer(function(*args, **kwargs))
        if function is ATTENTION:
            if is_for_a_subclass(types):
                return NotImplemented
            args, kwargs = with_plain_mask(args, kwargs)
        must_see = kwargs or not self._skips or self._rounding.has_quantized
        must_see = must_see or (self._rounding.seed and function not in _EXACT)
        with no_function_modes():  # an outer one would see each attribute that this reads
            signature = None if must_see else _signature(function, args)
        if signature in self._unchanged:
            self._rounding.count += self._unchanged[signature]
            with no_dispatch_modes():
                result = self._choices.call(function, args, {})
        else:
            result = self._result(function, args, kwargs)
        added = self._rounding.count - roundings
        if signature and function is not ATTENTION and (function in _EXACT or not added):
            self._unchanged[signature] = added
        if not added:
            return result
        if function not in _CASTS or not torch.is_grad_enabled():  # as in a custom Function
            self.rounds_inside = True
        elif result.grad_fn and result.dtype is torch.float32:
            result.grad_fn.register_hook(_after_cast)
        return result

    def _result(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is ATTENTION:
            return flash_attention(self._rounding.working, *args, **kwargs)
        if function in _WITH_STATISTICS:
            with changed([self._rounding], "widens", False):
                return function(*args, **kwargs)
        if function in _NORM_GRADIENTS:
            with no_dispatch_modes():
                own = function(*args, **kwargs)
            pairs = zip(function(*args, **kwargs), own, strict=True)
            return tuple(x if x is None else x.to(like.dtype) for x, like in pairs)
        if function in RECURRENT:
            return in_steps(function, args, kwargs)
        return self._choices.call(function, args, kwargs)


def _signature(function: Callable[..., Any], args: Any) -> object:
    """All that decides which ATen ops a call runs. None if it holds more than is worth reading."""
    found: list[object] = [function, in_any_autocast()]
    for each in args[::2] if function is _GET or function is _SET else args:  # without the index
        if isinstance(each, torch.Tensor) and (each.dtype not in HALVES or function in _EXACT):
            found += each.dtype, each.shape
        elif isinstance(each, _NUMBERS):
            found.append(each)
        else:
            return None
    return tuple(found)


def _after_cast(narrow: Any, wide: Any) -> None:
    if wide[0] is not None:
        with no_function_modes():
            remember_unrounded(narrow[0], wide[0])
