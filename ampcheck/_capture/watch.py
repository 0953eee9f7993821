"""Sees each call from Python into PyTorch, and leaves the call itself as it is.

This is a function mode. A dispatch mode would see more, but PyTorch takes other paths under one,
which changes results.
"""

import inspect
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import overrides

from ampcheck._capture.recorder import Recorder
from ampcheck._script.blind_spots import compiled_graphs

if TYPE_CHECKING:  # mypy is set to skip PyTorch

    class TorchFunctionMode:
        def __enter__(self) -> Any: ...
        def __exit__(self, *_: object) -> None: ...
else:
    from torch.overrides import TorchFunctionMode

_COMPILED = (
    "Kernels that torch.compile generates are neither recorded nor counted. "
    "To capture them, set TORCH_COMPILE_DISABLE=1."
)
_NOT_THE_MODELS = (torch.Tensor.__repr__, torch.Tensor.__format__)  # they compute, to print


def _has_other_overrides(arguments: Any) -> Any:
    """Hides our mode from the transformer layers, which would else skip their fused kernels."""
    if torch.compiler.is_compiling():
        return overrides.has_torch_function_variadic(*arguments)  # Dynamo can trace this form
    if not isinstance(overrides._get_current_function_mode(), Watch):
        return torch._C._has_torch_function(arguments)
    with overrides._pop_mode_temporarily():
        return torch._C._has_torch_function(arguments)


class Watch(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._process = os.getpid()
        self._inside = threading.local()
        self._graphs_before = compiled_graphs()

    def start(self) -> None:
        overrides.has_torch_function = _has_other_overrides
        torch.jit._builtins._register_builtin(_has_other_overrides, "aten::has_torch_function")
        # Where torch.compile falls back to eager calls, it must not compile them through us.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for ours in (Watch.__torch_function__, _has_other_overrides):
            frames.set_code_exec_strategy(ours.__code__, skip)
        self.__enter__()

    def stop(self) -> None:
        overrides.has_torch_function = torch._C._has_torch_function
        if overrides._get_current_function_mode() is self:
            self.__exit__(None, None, None)
        if compiled_graphs() > self._graphs_before:
            self._recorder.record.notes.add(_COMPILED)
        self._recorder.finish()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or os.getpid() != self._process:
            return function(*args, **kwargs)
        outer = getattr(self._inside, "function", None)
        # A Python method that calls its C++ namesake arrives twice.
        composite = inspect.isfunction(function) and function is not outer
        if (
            not composite
            or function in _NOT_THE_MODELS
            or any(each is not torch.Tensor for each in types)
        ):
            return self._recorder.call(function, args, kwargs)
        self._inside.function = function
        try:
            with self:
                return overrides.redispatch_function(function, types, args, kwargs)
        finally:
            self._inside.function = outer
