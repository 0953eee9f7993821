"""The reference's run by itself, which shows its calls and the model's inherited error."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ampcheck._errors import InputError, described, is_device_fault, is_out_of_memory
from ampcheck._layers.trace import Call, trace
from ampcheck._oracle.pytorch.attention import ATTENTION
from ampcheck._oracle.pytorch.calls import Calls
from ampcheck._oracle.pytorch.runs import as_written
from ampcheck._oracle.pytorch.twin import HALVES
from ampcheck._oracle.pytorch.weights import has_large_weight, linear_in_parts
from ampcheck._torch.compiler import CompilerNotLoaded, load_compiler
from ampcheck._torch.modes import in_any_autocast, no_dispatch_modes

_COMMON = "add sub mul neg pow rsqrt mean silu to float view reshape transpose contiguous cat"
_OWN_KERNELS = {
    function
    for name in _COMMON.split()
    for owner in (torch, torch.Tensor, F)
    if callable(function := getattr(owner, name, None))
}


def free_run(reference: Any, given: Any) -> Call:
    """Its call, in its own types and on its own values."""
    try:
        with torch.no_grad(), as_written(_Quickly):
            return trace(reference, given[0], given[1], into_compiled=True)
    except CompilerNotLoaded:
        load_compiler()
        return free_run(reference, given)
    except Exception as error:
        if is_device_fault(error) or is_out_of_memory(error):
            raise
        cause = error if isinstance(error, InputError) else f"it fails: {described(error)}"
        raise InputError(f"the reference: {cause}") from error


class _Quickly(Calls):
    """A twin keeps each result as it was before its rounding, which nothing reads in this run."""

    def _result(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is F.linear and not (kwargs or in_any_autocast()) and has_large_weight(args):
            dtype, *others = {x.dtype for x in args if x is not None}
            if dtype in HALVES and not others:
                with no_dispatch_modes():
                    return linear_in_parts(torch.float32, *args)
        is_attention = function is ATTENTION and len(args) < 5 and not kwargs.get("dropout_p")
        if is_attention or function in _OWN_KERNELS:
            with contextlib.suppress(NotImplementedError), no_dispatch_modes():
                return function(*args, **kwargs)
        return super()._result(function, args, kwargs)
