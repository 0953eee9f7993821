"""What PyTorch would compile for the device. This file imports no part of PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ampcheck._emulation import LEFT_OUT, refusal
from ampcheck._hooks import after_import, replacing, wrapping


@contextlib.contextmanager
def compiling_nothing() -> Iterator[None]:
    """A context in which compiled functions run as they are written, and CUDA C++ is refused."""
    with (
        after_import(
            "torch._dynamo", lambda: sys.modules["torch"].compiler.set_stance("force_eager")
        ),
        wrapping("torch._dynamo.eval_frame:_callback_from_stance", _eagerly),
        after_import("torch._subclasses.fake_tensor", _faking_on_the_cpu),
        wrapping("torch._subclasses.fake_utils:_check_fake_real_tensors", _as_on_the_cpu),
        wrapping("torch.utils.cpp_extension:_jit_compile", _build_for_cpu),
    ):
        yield


def _eagerly(usual: Callable[[Any], Any], callback: Any) -> Any:
    if not callback:  # as `torch.compiler.disable` asks
        return usual(callback)
    LEFT_OUT.eager_calls += 1
    return None


def _faking_on_the_cpu() -> contextlib.AbstractContextManager[object]:
    """Some ops trace even when eager. Autograd would abort on a fake tensor that is on CUDA."""
    torch, fake = sys.modules["torch"], sys.modules["torch._subclasses.fake_tensor"].FakeTensor
    construct = fake.__new__

    def moved(x: Any) -> Any:
        is_cuda = isinstance(x, torch.device | str) and str(x).startswith("cuda")
        return torch.device("cpu") if is_cuda else x

    @functools.wraps(construct)
    def on_the_cpu(*args: Any, **kwargs: Any) -> Any:
        return construct(*map(moved, args), **{name: moved(x) for name, x in kwargs.items()})

    return replacing(fake, {"__new__": staticmethod(on_the_cpu)})


def _as_on_the_cpu(check: Callable[..., None], real: Any, /, *args: Any, **kwargs: Any) -> None:
    """For `torch.library.opcheck`, which compares a tensor's device with that of its fake."""
    from ampcheck._torch.virtual.marks import ON_HOST, lent

    with lent([real], ON_HOST):
        check(real, *args, **kwargs)


def _build_for_cpu(build: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    with_cuda = kwargs.get("with_cuda", args[7:8] and args[7])
    if with_cuda or any(str(each).endswith((".cu", ".cuh")) for each in sources):
        raise refusal(f"CUDA C++ (the extension {name})")
    return build(name, sources, *args, **kwargs)
