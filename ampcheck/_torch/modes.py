"""Modes, which see each call into PyTorch, and the guards that switch them off."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import overrides
from torch.utils import _python_dispatch

from ampcheck._torch.compiler import never_compile

no_dispatch_modes = torch._C._DisableTorchDispatch
no_function_modes = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
in_any_autocast = torch._C._is_any_autocast_enabled
function_modes = overrides._get_current_function_mode_stack
_TRUSTED = ("torch", "ampcheck")


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """The base of a mode that sees each ATen op, after autocast and autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would spend seconds on importing the compiler


@contextlib.contextmanager
def unseen_constructors() -> Iterator[None]:
    """A context in which dispatch modes do not see `Tensor(...)`, nor that of a subclass.

    A mode makes a plain tensor of the new one, and then the subclass's constructor raises.
    """
    construct = torch.Tensor.__new__

    def unseen(*args: Any, **kwargs: Any) -> Any:
        with no_dispatch_modes():
            return construct(*args, **kwargs)

    with mock.patch.object(torch.Tensor, "__new__", staticmethod(unseen)):
        yield


def has_users_modes() -> bool:
    """Whether a mode is on that may change what a function computes."""
    modes = (*function_modes(), *_python_dispatch._get_current_dispatch_mode_stack())
    return any(type(each).__module__.partition(".")[0] not in _TRUSTED for each in modes)


def is_innermost(mode: Any) -> bool:
    """Whether this function or dispatch mode is the last of its kind that was entered."""
    return mode in (
        overrides._get_current_function_mode(),
        _python_dispatch._get_current_dispatch_mode(),
    )


@contextlib.contextmanager
def on_this_thread(mode: DispatchMode) -> Iterator[None]:
    """Enters a mode. `with mode` would also save and restore flags that all threads share."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


@contextlib.contextmanager
def hidden_from_layers(mode: Any) -> Iterator[None]:
    """Hides a function mode from the transformer layers, which would skip their fused kernels."""

    def has_other_overrides(arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return overrides.has_torch_function_variadic(*arguments)  # Dynamo can trace this form
        if not is_innermost(mode):
            return torch._C._has_torch_function(arguments)
        with overrides._pop_mode_temporarily():
            return torch._C._has_torch_function(arguments)

    torch.jit._builtins._register_builtin(has_other_overrides, "aten::has_torch_function")
    never_compile(has_other_overrides)
    overrides.has_torch_function = has_other_overrides
    try:
        yield
    finally:
        overrides.has_torch_function = torch._C._has_torch_function
