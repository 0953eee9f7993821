"""Fills the tensors that PyTorch leaves uninitialised, from a key in its dispatcher.

Every `empty` ends in one of two ops, whether Python or a C++ extension asks for it. The key is on
only in the calling thread and in autograd's, so all else runs as if this module did not exist.
PyTorch's own switch for this also picks other algorithms, and a mode would turn torch.compile off.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ampcheck._layouts import MOST_FILLED
from ampcheck._results import Reason
from ampcheck._torch.compiler import in_cuda_graph
from ampcheck._torch.ops import pass_by_in_higher_order_ops
from ampcheck.backend import Fallback

# For each byte, a key that PyTorch sets aside for other projects and has no kernels for.
FILLING_KEYS = {0xFF: "DeferredInit", 0: "TESTING_ONLY_GenericMode"}
_MOST_ELEMENTS = ContextVar("most_elements", default=math.inf)
_Fill = Callable[[Any], None] | None
_FILL = ContextVar[_Fill]("fill", default=None)


@contextlib.contextmanager
def filled_tensors(byte: int, most: float, fill: _Fill = None) -> Iterator[None]:
    """A context in which new tensors hold `byte`, or those on the CPU what `fill` puts there."""
    with contextlib.ExitStack() as stack:
        stack.callback(_FILL.reset, _FILL.set(fill))
        stack.callback(_MOST_ELEMENTS.reset, _MOST_ELEMENTS.set(most))
        try:
            stack.enter_context(torch._C._IncludeDispatchKeyGuard(_registered(byte)[0]))
        except (AttributeError, RuntimeError):  # another PyTorch, or the key is taken
            detail = "In this PyTorch, uninitialised tensors could not be filled with NaN."
            warnings.warn(Fallback(Reason.MEMORY_NOT_FILLED, detail), stacklevel=1)
        yield


def is_filling() -> bool:
    keys = map(torch._C._dispatch_key_parse, FILLING_KEYS.values())
    return any(map(torch._C._dispatch_tls_is_dispatch_key_included, keys))


@functools.cache
def _registered(byte: int) -> tuple[Any, Any]:
    """The key, and the libraries that must stay alive."""
    name = FILLING_KEYS[byte]
    key = torch._C._dispatch_key_parse(name)
    if torch._C._dispatch_has_backend_fallback(key):
        raise RuntimeError(f"{name} is in use")
    keys = torch._C.DispatchKeySet(key)

    def filling(op: Any) -> Any:
        def allocate(*args: Any, **kwargs: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(keys):
                return _filled(op(*args, **kwargs), byte)

        return allocate

    pass_by_in_higher_order_ops(key)
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, name)
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        aten.impl(op, filling(op), name)
    return key, (others, aten)


def _filled(x: Any, byte: int) -> Any:
    """The tensor, filled if it has memory. Those that a compiler traces with have none."""
    if type(x) is torch.Tensor and x.layout is torch.strided and not x.is_meta:
        if x.numel() > _MOST_ELEMENTS.get():  # none of it is touched yet
            raise MemoryError(f"it allocates {x.numel():,} elements")
        with contextlib.suppress(RuntimeError):  # such a tensor has no storage
            if (storage := x.untyped_storage()).nbytes() <= MOST_FILLED and storage.data_ptr():
                if (fill := _FILL.get()) and storage.device.type == "cpu":
                    fill(x)
                else:
                    storage.fill_(byte)
                # Or the filling could land after a write from another stream.
                if x.is_cuda and not in_cuda_graph():
                    torch.cuda.current_stream(x.device).synchronize()
    return x
