"""Sees each call from Python into PyTorch, and leaves the call itself as it is.

This is a function mode. A dispatch mode would see more, but PyTorch takes other paths under one,
which changes results.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import overrides

from ampcheck._capture.recorder import Recorder

if TYPE_CHECKING:  # the checker is not shown PyTorch

    class TorchFunctionMode:
        def __enter__(self) -> Any: ...
        def __exit__(self, *_: object) -> None: ...
else:
    from torch.overrides import TorchFunctionMode

_COMPILED = (
    "Calls inside torch.compile are neither recorded nor counted. "
    "To capture them, set TORCH_COMPILE_DISABLE=1."
)


class Watch(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._process = os.getpid()
        self._inside = threading.local()
        self._has_torch_function = overrides.has_torch_function

    def start(self) -> None:
        overrides.has_torch_function = self._has_other_overrides
        self.__enter__()

    def stop(self) -> None:
        overrides.has_torch_function = self._has_torch_function
        if overrides._get_current_function_mode() is self:
            self.__exit__(None, None, None)
        dynamo = sys.modules.get("torch._dynamo.utils")
        if dynamo and dynamo.counters["stats"]["unique_graphs"]:
            self._recorder.record.notes.add(_COMPILED)

    def _has_other_overrides(self, arguments: Any) -> Any:
        """The transformer layers ask this, and would leave their fused kernels because of us."""
        if torch.compiler.is_compiling() or overrides._get_current_function_mode() is not self:
            return self._has_torch_function(arguments)
        with overrides._pop_mode_temporarily():
            return self._has_torch_function(arguments)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or os.getpid() != self._process:
            return function(*args, **kwargs)
        outer = getattr(self._inside, "function", None)
        # A Python method that calls its C++ namesake arrives twice.
        composite = inspect.isfunction(function) and function is not outer
        if not composite or any(each is not torch.Tensor for each in types):
            return self._recorder.call(function, args, kwargs)
        self._inside.function = function
        try:
            with self:
                return overrides.redispatch_function(function, types, args, kwargs)
        finally:
            self._inside.function = outer
