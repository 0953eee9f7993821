"""Opens up the ops that PyTorch builds from others, such as `linear` and `rms_norm`.

Autograd does that before a watch sees them. Under inference_mode they arrive whole, with autocast
switched off, so their parts would be hidden and would run in other dtypes.
"""

import contextlib
import functools
from typing import Any

import torch

from ampcheck._oracle.pytorch.tensors import tensors_in
from ampcheck._ranges.tensors import is_dense

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def _has_kernel(function: Any, key: Any) -> bool:
    is_known = torch._C._dispatch_has_kernel(function.name())
    return bool(is_known and torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key))


def _device(args: Any) -> str:
    return "CUDA" if any(x.is_cuda for x in tensors_in(args)) else "CPU"


def is_composite(function: Any, args: Any) -> bool:
    """A device, or a kind of tensor, may have a kernel of its own for such an op."""
    if not _has_kernel(function, _COMPOSITE):
        return False
    is_plain = all(is_dense(x) and (x.is_cpu or x.is_cuda) for x in tensors_in(args))
    return is_plain and not _has_kernel(function, _device(args))


def run_parts(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Autocast leaves the parts alone if it has a rule for the whole.
    has_rule = _has_kernel(function, f"Autocast{_device(args)}")
    with (
        torch.overrides.enable_reentrant_dispatch(),
        torch._C._DisableAutocast() if has_rule else contextlib.nullcontext(),
    ):
        return function._op_dk(_COMPOSITE, *args, **kwargs)
