"""Sees each call from Python into PyTorch, and leaves the call itself as it is.

This is a function mode. A dispatch mode would see more, but PyTorch takes other paths under one,
which changes results.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import overrides

from ampcheck._capture.record import Options, Record
from ampcheck._capture.recorder import Recorder
from ampcheck._script.modes import entered
from ampcheck._torch.modes import hidden_from_layers

_COMPILED = (
    "Kernels that torch.compile generates are neither recorded nor counted. "
    "To capture them, set TORCH_COMPILE_DISABLE=1."
)
_NOT_THE_MODELS = (torch.Tensor.__repr__, torch.Tensor.__format__)  # they compute, to print


@contextlib.contextmanager
def watching(record: Record, options: Options) -> Iterator[None]:
    """A context whose calls go into `record`."""
    watch = _Watch(recorder := Recorder(record, options))
    note = functools.partial(record.notes.add, _COMPILED)
    with hidden_from_layers(watch), entered(watch, watch.__torch_function__, note):
        yield
    recorder.finish()


class _Watch(overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._process, self._inside = recorder, os.getpid(), threading.local()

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
