"""The insides of `nn.Module`: its calls, its own attributes, and what hides its children."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import checkpoint

from ampcheck._torch.flags import changed

_CALL = "_compiled_call_impl"  # if a module has one, `module(...)` goes there
_STANDARD = {*vars(torch.nn.Module()), _CALL}
_WRAPPED = "_orig_mod"  # by `torch.compile`

# (the module, what its call would do, args, kwargs) -> the call's result
Around = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def intercepted(modules: Iterable[Any], around: Around) -> Iterator[None]:
    """A context in which calls of these modules go to `around`.

    Unlike a hook it lies outside the user's own hooks, and can leave the module unrun.
    """

    def outer(module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(*args, **kwargs)
        return around(module, inner, args, kwargs)

    before = {module: vars(module).get(_CALL) for module in modules}
    try:
        for module, own in before.items():
            vars(module)[_CALL] = functools.partial(outer, module, own or module._call_impl)
        yield
    finally:
        for module, own in before.items():
            vars(module).pop(_CALL, None)
            if own:
                vars(module)[_CALL] = own


def attributes_of(module: Any) -> dict[str, Any]:
    """Those that its own code has set, but for parameters, buffers and children."""
    return {key: x for key, x in vars(module).items() if key not in _STANDARD}


def buffers_of(module: Any) -> dict[str, Any]:
    """The table itself."""
    return module._buffers  # type: ignore[no-any-return]


def parameters_of(module: Any) -> dict[str, Any]:
    """The table itself."""
    return module._parameters  # type: ignore[no-any-return]


def is_saved(module: Any, buffer: str) -> bool:
    """Whether the buffer is in the module's `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def is_bare_linear(module: Any) -> bool:
    """Whether its call is PyTorch's own `linear` of its parameters, with no hook around that."""
    everyones = torch.nn.modules.module
    hooks = [module._forward_hooks, module._forward_pre_hooks]
    hooks += everyones._global_forward_hooks, everyones._global_forward_pre_hooks
    code = getattr(module.forward, "__code__", None)
    is_own = code and code.co_filename == torch.nn.modules.linear.__file__
    is_own = is_own and torch.nn.functional.linear is torch._C._nn.linear
    is_linear = type(module) is torch.nn.Linear and "forward" not in vars(module)
    return bool(is_linear and is_own and not (any(hooks) or is_compiled(module)))


def is_compiled(module: Any) -> bool:
    """Whether its children's calls are traced, and so never happen."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    return is_script or is_wrapper(module) or vars(module).get(_CALL) is not None


def is_wrapper(module: Any) -> bool:
    """Whether it is what `torch.compile` returns."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return bool(frames and isinstance(module, frames.OptimizedModule))


def unwrapped(module: Any) -> Any:
    return getattr(module, _WRAPPED) if is_wrapper(module) else module


def plain_name(name: str) -> str:
    """A module's or a parameter's name, as it was before `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


@contextlib.contextmanager
def without_checkpoints() -> Iterator[None]:
    """A context in which `checkpoint` just calls its function, so backward repeats no call."""
    reentrant = SimpleNamespace(apply=lambda function, _, *args: function(*args))
    with (
        changed([checkpoint], "CheckpointFunction", reentrant),
        changed(
            [checkpoint], "_checkpoint_without_reentrant_generator", lambda *_, **__: iter([0])
        ),
    ):
        yield
