"""The exact run: PyTorch code in which every 16- and 32-bit float type means float64."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, redispatch_function

from ampcheck._errors import InputError
from ampcheck._formats import Array, Format, Shape
from ampcheck._oracle.pytorch.attention import (
    ATTENTION,
    flash_attention,
    is_for_a_subclass,
    with_plain_mask,
)
from ampcheck._oracle.pytorch.choices import Choices
from ampcheck._oracle.pytorch.dtype_reads import READS, DtypeReads
from ampcheck._oracle.pytorch.spelled_out import spelled_out
from ampcheck._oracle.pytorch.tensors import remember_unrounded
from ampcheck._oracle.pytorch.weights import has_large_weight, linear_in_parts, wide_copy
from ampcheck._torch import ops
from ampcheck._torch.flags import changed
from ampcheck._torch.modes import function_modes
from ampcheck._torch.tensors import QUANTIZED, format_of_dtype, has_own_functions

# Factors near 1 for a tensor of this shape, which the code holds itself in this format.
Nudge = Callable[[Shape, Format], Array]

# Casts to fp8 and to integers are the op itself, as in quantisation, and stay.
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_WIDER = dict.fromkeys(_NARROW, torch.float64) | {torch.complex64: torch.complex128}
_CASTS = {
    **dict.fromkeys((torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16), torch.float64),
    torch.Tensor.cfloat: torch.complex128,
}
# By fused optimizer, the position of its step counts. CUDA reads them as fp32, and does not check.
_STEP_COUNTS = {
    form: position
    for name, position in {"_fused_adam_": 5, "_fused_adamw_": 5, "_fused_adagrad_": 3}.items()
    for form in ops.forms_of(name)
}
_CONVERSIONS = (torch.Tensor.to, torch.Tensor.type_as)
# These run more of the user's code, or hide calls that a mode must see.
REENTRANT = (torch.autograd.grad, torch.nn.functional.multi_head_attention_forward)
_LEAVING = [
    getattr(torch.Tensor, name)
    for name in ("numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr")
]
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def in_steps(recurrent: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A recurrent layer taken apart, since a kernel must round the state for each product."""
    with changed((torch.backends.mkldnn, torch.backends.cudnn), "enabled", False):
        return recurrent(*args, **kwargs)


def require_open(op: Any) -> None:
    if op.namespace not in ("aten", "prims", "profiler"):
        raise InputError(f"it cannot run in float64: {op} is a custom op, whose insides are hidden")


class Exact(TorchFunctionMode):  # type: ignore[misc]
    def __init__(
        self, choices: Choices, reads: DtypeReads, shows_products: bool, nudge: Nudge | None
    ) -> None:
        """With `shows_products`, attention is taken apart into its matrix products."""
        super().__init__()
        self._nudge = nudge
        self._choices, self._reads, self._shows_products = choices, reads, shows_products
        # Of tensors that the code holds itself. A write must reach the copy that later reads get.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if type(function) is ops.Overload:
            require_open(function)
        if function in READS:
            return self._reads.answer(function(*args, **kwargs))
        if function in _CASTS:
            return self._widened(args[0]).to(_CASTS[function])
        if function in _LEAVING and args[0].is_floating_point():
            raise InputError(f"it cannot run in float64: {function.__name__}() leaves PyTorch")
        if function is torch.Tensor.view and _reads_bits(*args, *kwargs.values()):
            raise InputError("it cannot run in float64: view(dtype) reinterprets a float's bits")
        if function is ATTENTION:
            if is_for_a_subclass(types):
                return NotImplemented
            args, kwargs = with_plain_mask(args, kwargs)
        if function is F.linear and not kwargs and self._reads_in_parts(args):
            x, weight, *bias = args
            return linear_in_parts(torch.float64, self._widened(x), weight, *self._widened(bias))
        is_lookup = function is F.embedding and kwargs.get("max_norm") is None
        if is_lookup and self._reads_in_parts(args):
            return function(*args, **kwargs).double()
        args = self._widened(tuple(args))
        kwargs = {key: self._widened(each) for key, each in kwargs.items()}
        if function in REENTRANT:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if steps := spelled_out(function, args, kwargs, torch.float64):
            with self:
                return steps(*args, **kwargs)
        result = self._result(function, args, kwargs)
        if getattr(result, "dtype", None) in _NARROW:
            name = getattr(function, "__name__", function)
            raise InputError(f"it cannot run in float64: {name}() returns {result.dtype}")
        quantizes = function in _CONVERSIONS and result.dtype in QUANTIZED
        if quantizes and args[0].dtype is torch.float64:
            remember_unrounded(result, args[0].detach().clone())  # in case it is an output
        return result

    def _reads_in_parts(self, args: Any) -> bool:
        """Whether a layer's weight is large, and has no float64 copy that the code may write to."""
        is_plain = not (self._nudge or self._shows_products) and has_large_weight(args)
        return is_plain and args[1].dtype in _NARROW and id(args[1]) not in self._copies

    def _result(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is ATTENTION and self._shows_products:
            return flash_attention(torch.float64, *args, **kwargs)
        if function is ATTENTION:  # the code may have chosen a kernel that has no float64
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                return function(*args, **kwargs)
        if function in RECURRENT:
            return in_steps(function, args, kwargs)
        if 0 < (at := _STEP_COUNTS.get(function, 0)) < len(args):
            args = *args[:at], [each.float() for each in args[at]], *args[at + 1 :]
        return self._choices.call(function, args, kwargs)

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.dtype not in _WIDER:
                return value
            if id(value) not in self._copies:
                own, dtype = value.detach(), _WIDER[value.dtype]
                is_weight, fmt = isinstance(value, torch.nn.Parameter), format_of_dtype(own.dtype)
                wide = wide_copy(own, dtype) if is_weight else own.to(dtype)
                if self._nudge and fmt:
                    wide *= torch.tensor(self._nudge(tuple(wide.shape), fmt), device=wide.device)
                if type(wide) is torch.Tensor and has_own_functions(type(value)):
                    vars(wide := wide.as_subclass(type(value))).update(vars(value))
                self._copies[id(value)] = value, wide
            return self._copies[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        return _WIDER.get(value, value) if type(value) is torch.dtype else value


def forget_copies(tensors: Iterable[Any]) -> None:
    """Has an exact run, if this is one, free its float64 copies of tensors that it only reads."""
    for mode in function_modes():
        for x in tensors if isinstance(mode, Exact) else ():
            mode._copies.pop(id(x), None)


def _reads_bits(x: Any, *args: Any) -> bool:
    dtype = args[0] if args and isinstance(args[0], torch.dtype) else None
    return dtype is not None and (x.dtype in (*_NARROW, torch.float64) or dtype in _NARROW)
