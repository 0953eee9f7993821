"""What PyTorch would compile for the device. This file imports no part of PyTorch."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ampcheck._emulation import LEFT_OUT, refusal
from ampcheck._hooks import after_import, wrapping


@contextlib.contextmanager
def compiling_nothing() -> Iterator[None]:
    """A context in which compiled functions run as they are written, and CUDA C++ is refused."""
    with (
        after_import(
            "torch._dynamo", lambda: sys.modules["torch"].compiler.set_stance("force_eager")
        ),
        wrapping("torch._dynamo.eval_frame:_callback_from_stance", _eagerly),
        wrapping("torch.utils.cpp_extension:_jit_compile", _build_for_cpu),
    ):
        yield


def _eagerly(usual: Callable[[Any], Any], callback: Any) -> Any:
    if not callback:  # as `torch.compiler.disable` asks
        return usual(callback)
    LEFT_OUT.eager_calls += 1
    return None


def _build_for_cpu(build: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    with_cuda = kwargs.get("with_cuda", args[7:8] and args[7])
    if with_cuda or any(str(each).endswith((".cu", ".cuh")) for each in sources):
        raise refusal(f"CUDA C++ (the extension {name})")
    return build(name, sources, *args, **kwargs)
