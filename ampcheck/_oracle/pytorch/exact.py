"""The exact run: PyTorch code in which every 16- and 32-bit float type means float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from ampcheck._errors import InputError
from ampcheck._oracle.pytorch.attention import ATTENTION, flash_attention
from ampcheck._oracle.pytorch.choices import Choices
from ampcheck._oracle.pytorch.dtype_reads import READS, DtypeReads
from ampcheck._oracle.pytorch.products import scaled_mm
from ampcheck._oracle.pytorch.tensors import remember_unrounded
from ampcheck._torch import ops
from ampcheck._torch.tensors import QUANTIZED

# Casts to fp8 and to integers are the op itself, as in quantisation, and stay.
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_CONVERSIONS = (torch.Tensor.to, torch.Tensor.type_as)
# These run more of the user's code, or hide calls that a mode must see.
REENTRANT = (torch.autograd.grad, torch.nn.functional.multi_head_attention_forward)
_LEAVING = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr)


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    limits = torch.finfo(x.dtype if x.is_floating_point() else torch.float32)
    posinf = limits.max if posinf is None else posinf
    return torch.ops.aten.nan_to_num(x, nan, posinf, limits.min if neginf is None else neginf)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return torch.ops.aten.rms_norm(input, normalized_shape, weight, eps)


# These look up a constant of their input's dtype. Here they do so where a run can see it.
SPELLED_OUT: dict[Any, Any] = {
    torch.nan_to_num: _nan_to_num,
    torch.Tensor.nan_to_num: _nan_to_num,
    torch.rms_norm: _rms_norm,
    torch.nn.functional.rms_norm: _rms_norm,
    ops.scaled_mm: scaled_mm,  # and this has no float64 kernel
}


def require_open(op: Any) -> None:
    if op.namespace not in ("aten", "prims", "profiler"):
        raise InputError(f"it cannot run in float64: {op} is a custom op, whose insides are hidden")


class Exact(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, choices: Choices, reads: DtypeReads, shows_products: bool) -> None:
        """With `shows_products`, attention is taken apart into its matrix products."""
        super().__init__()
        self._spelled_out = SPELLED_OUT
        if shows_products:
            self._spelled_out = SPELLED_OUT | {ATTENTION: partial(flash_attention, torch.float64)}
        self._choices, self._reads = choices, reads
        # Of tensors that the code holds itself. A write must reach the copy that later reads get.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if type(function) is ops.Overload:
            require_open(function)
        if function in READS:
            return self._reads.answer(function(*args, **kwargs or {}))
        if function in _CASTS:
            return self._widened(args[0]).double()
        if function in _LEAVING and args[0].is_floating_point():
            raise InputError(f"it cannot run in float64: {function.__name__}() leaves PyTorch")
        if function is torch.Tensor.view and _reads_bits(*args):
            raise InputError("it cannot run in float64: view(dtype) reinterprets a float's bits")
        args = self._widened(tuple(args))
        kwargs = {key: self._widened(each) for key, each in kwargs.items()} if kwargs else {}
        if function in REENTRANT:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if function in self._spelled_out:
            with self:
                return self._spelled_out[function](*args, **kwargs)
        result = self._choices.call(function, args, kwargs)
        if getattr(result, "dtype", None) in _NARROW:
            name = getattr(function, "__name__", function)
            raise InputError(f"it cannot run in float64: {name}() returns {result.dtype}")
        quantizes = function in _CONVERSIONS and result.dtype in QUANTIZED
        if quantizes and args[0].dtype is torch.float64:
            remember_unrounded(result, args[0].detach().clone())  # in case it is an output
        return result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.dtype not in _NARROW:
                return value
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.detach().double()
            return self._copies[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        return torch.float64 if type(value) is torch.dtype and value in _NARROW else value


def _reads_bits(x: Any, *args: Any) -> bool:
    dtype = args[0] if args and isinstance(args[0], torch.dtype) else None
    return dtype is not None and (x.dtype in (*_NARROW, torch.float64) or dtype in _NARROW)
