"""Sees each call from Python into PyTorch, and leaves the call itself as it is.

This is a function mode. A dispatch mode would see more, but PyTorch takes other paths under one,
which changes results.
"""

import contextlib
import inspect
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import overrides

from ampcheck._capture.recorder import Recorder
from ampcheck._torch.compiler import compiled_graphs, never_compile
from ampcheck._torch.modes import hidden_from_layers, innermost_function_mode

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


class Watch(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._process = os.getpid()
        self._inside = threading.local()
        self._running = contextlib.ExitStack()
        self._graphs_before = compiled_graphs()

    def start(self) -> None:
        self._running.enter_context(hidden_from_layers(self))
        # Where torch.compile falls back to eager calls, it must not compile them through us.
        never_compile(Watch.__torch_function__)
        self.__enter__()

    def stop(self) -> None:
        self._running.close()
        if innermost_function_mode() is self:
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
