"""A virtual CUDA device for PyTorch and Triton. This file imports neither."""

import atexit
import collections
import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ampcheck._emulation import EAGERLY, IS_ON, LEFT_OUT
from ampcheck._hooks import after_import, wrapping
from ampcheck._torch import lack_of_pytorch
from ampcheck._torch.virtual.compiling import compiling_nothing

_STARTUP = Path(__file__).with_name("startup")


def environment(usual: Mapping[str, str]) -> dict[str, str]:
    """The variables under which each Python process has the device, and so do its children."""

    def with_first(name: str, first: str, separator: str) -> str:
        return separator.join(
            filter(None, dict.fromkeys([first, *usual.get(name, "").split(separator)]))
        )

    return {
        **usual,
        "PYTHONPATH": with_first("PYTHONPATH", str(_STARTUP), os.pathsep),
        "PYTEST_PLUGINS": with_first("PYTEST_PLUGINS", "ampcheck._pytest_emulate", ","),
    }


def start() -> None:
    """Gives this process the device until it ends, and then says what was not emulated."""
    context = virtual_device()
    context.__enter__()
    atexit.register(_say_what_was_left_out, context)  # this also keeps the context alive


@contextlib.contextmanager
def virtual_device() -> Iterator[None]:
    """A context with the device. Each library gets its part once the program has imported it."""
    if IS_ON.is_set():
        yield
        return
    IS_ON.set()
    try:
        with after_import("torch", _pytorch), after_import("triton", _triton), compiling_nothing():
            yield
    finally:
        IS_ON.clear()


@contextlib.contextmanager
def _pytorch() -> Iterator[None]:
    if lack := lack_of_pytorch("emulate"):
        raise ImportError(lack)
    from ampcheck._torch.virtual import autocast, dispatch, runtime, tensors
    from ampcheck._triton import mark_unwritten

    with (
        dispatch.dispatching(on_allocation=mark_unwritten),
        autocast.autocasting(),
        tensors.showing_marks(),
        runtime.one_gpu(),
    ):
        yield


@contextlib.contextmanager
def _triton() -> Iterator[None]:
    import triton

    from ampcheck._torch.virtual.marks import memory_at
    from ampcheck._triton import LAUNCH, Launches, untested_triton

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(why)  # and no skip, or a whole suite would stay green

    with contextlib.ExitStack() as stack:
        if why := untested_triton(triton.__version__):
            for each in LAUNCH:
                stack.enter_context(wrapping(each, refuse))
        else:
            from ampcheck._triton.virtual import launching_on_device

            stack.enter_context(launching_on_device(Launches(raises=True, memory_at=memory_at)))
        yield


def _say_what_was_left_out(_: object) -> None:
    for cause, count in collections.Counter(LEFT_OUT.causes).most_common():
        print(f"ampcheck emulate: {count} x not run: {cause}", file=sys.stderr)
    if LEFT_OUT.eager_calls:
        print(f"ampcheck emulate: {EAGERLY}", file=sys.stderr)
