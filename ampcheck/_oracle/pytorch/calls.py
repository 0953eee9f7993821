"""What a twin must see of each call before PyTorch takes it apart into ATen ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ampcheck._errors import InputError
from ampcheck._oracle.pytorch.attention import ATTENTION, flash_attention
from ampcheck._oracle.pytorch.choices import Choices
from ampcheck._oracle.pytorch.dtype_reads import READS, DtypeReads
from ampcheck._oracle.pytorch.exact import REENTRANT, SPELLED_OUT
from ampcheck._oracle.pytorch.tensors import remember_unrounded
from ampcheck._oracle.pytorch.twin import HALVES, Rounding
from ampcheck._torch.flags import changed
from ampcheck._torch.modes import in_any_autocast, no_dispatch_modes

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# They return their statistics and compute with them, in a dtype that depends on the device.
_WITH_STATISTICS = (torch.native_batch_norm, torch.native_layer_norm, torch.native_group_norm)
_CASTS = [getattr(torch.Tensor, name) for name in ("to", "float", "half", "bfloat16", "type_as")]


class Calls(TorchFunctionMode):  # type: ignore[misc]
    """Most references compute in fp32 between two casts, where `Rounding` changes nothing.

    It would still make a loop of small ops several times as slow. So it sees each such call only
    once, and is left out of a backward in which only casts round.
    """

    def __init__(self, choices: Choices, rounding: Rounding, most_calls: float) -> None:
        super().__init__()
        self.count, self.rounds_inside = 0, rounding.seed != 0
        self._choices, self._rounding, self._most_calls = choices, rounding, most_calls
        self._in_fp32: set[object] = set()
        self.reads = DtypeReads()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += 1
        if self.count > self._most_calls:
            raise InputError("it does not end on a NaN or inf")
        if function in REENTRANT:
            with self:
                return redispatch_function(function, types, args, kwargs or {})
        if function in SPELLED_OUT:
            with self:
                return SPELLED_OUT[function](*args, **kwargs or {})
        if function in READS:
            return self.reads.answer(function(*args, **kwargs or {}))
        signature = None if kwargs or self._rounding.seed else _signature(function, args)
        if signature in self._in_fp32:
            with no_dispatch_modes():
                return self._choices.call(function, args, {})
        roundings = self._rounding.count
        result = self._result(function, args, kwargs or {})
        if self._rounding.count == roundings:
            if signature and function is not ATTENTION:
                self._in_fp32.add(signature)
        elif function not in _CASTS or not torch.is_grad_enabled():  # as in a custom Function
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
        if function in _RECURRENT:
            # Taken apart, since a kernel must round the state for each step's product.
            with changed((torch.backends.mkldnn, torch.backends.cudnn), "enabled", False):
                return function(*args, **kwargs)
        return self._choices.call(function, args, kwargs)


def _signature(function: Callable[..., Any], args: Any) -> object:
    """All that decides which ATen ops a call runs. None if it holds more than is worth reading."""
    found: list[object] = [function, in_any_autocast()]
    for each in args[:1] if function is torch.Tensor.__getitem__ else args:
        if isinstance(each, torch.Tensor) and each.dtype not in HALVES:
            found += each.dtype, each.shape
        elif isinstance(each, int | float):
            found.append(each)
        else:
            return None
    return tuple(found)


def _after_cast(narrow: Any, wide: Any) -> None:
    if wide[0] is not None:
        remember_unrounded(narrow[0], wide[0])
