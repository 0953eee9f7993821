"""PyTorch's global settings and random state, which the user's code may change as it runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ampcheck._torch.flags import PRODUCTS

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to set it
Autocast = tuple[tuple[bool, Any], ...]

_DEVICES = "cpu", "cuda"
_ATTRIBUTES = {
    torch.backends.cudnn: "enabled benchmark deterministic",
    torch.backends.mkldnn: "enabled deterministic",
    torch.backends.cuda.matmul: """
        allow_fp16_reduced_precision_reduction allow_bf16_reduced_precision_reduction
        allow_fp16_accumulation
    """,
    torch.utils.deterministic: "fill_uninitialized_memory",
}


@contextlib.contextmanager
def kept_settings() -> Iterator[None]:
    """A context that puts back whichever of them has changed."""
    before = read_settings()
    # To ask a GPU for its state would start CUDA.
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        write_settings(before)


def read_settings() -> list[Any]:
    return [read() for read, _ in _settings()]


def write_settings(values: Sequence[Any]) -> None:
    for (read, write), value in zip(_settings(), values, strict=True):
        if value is not None and read() != value:
            write(value)


def _settings() -> Iterator[Setting]:
    """An older flag for TF32 also sets the newer ones, so it comes first."""
    older = torch.backends.cudnn, "allow_tf32"
    yield _if_consistent(torch.get_float32_matmul_precision), torch.set_float32_matmul_precision
    yield _if_consistent(functools.partial(getattr, *older)), functools.partial(setattr, *older)
    for product in PRODUCTS:
        read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        yield functools.partial(read, *product), functools.partial(write, *product)
    for owner, names in _ATTRIBUTES.items():
        for name in names.split():
            yield functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        cuda = torch.backends.cuda
        yield getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    for device in _DEVICES:
        for pair in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            yield functools.partial(pair[0], device), functools.partial(pair[1], device)
    yield _determinism, lambda x: torch.use_deterministic_algorithms(x[0], warn_only=x[1])
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield _flushes_subnormals, torch.set_flush_denormal
    yield (
        torch.get_default_device,
        lambda x: torch.set_default_device(None if x.type == "cpu" else x),
    )


def _if_consistent(read: Callable[[], Any]) -> Callable[[], Any]:
    """PyTorch refuses to read an older flag that the newer ones contradict."""

    def or_none() -> Any:
        with contextlib.suppress(RuntimeError):
            return read()

    return or_none


def autocast_state() -> Autocast:
    """For each kind of device, whether autocast is on, and its dtype."""
    return tuple((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES)


@contextlib.contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, now, (is_on, dtype) in zip(_DEVICES, autocast_state(), state, strict=True):
            if now != (is_on, dtype):
                stack.enter_context(torch.autocast(device, dtype, is_on))
        yield


def _determinism() -> tuple[bool, bool]:
    is_on = torch.are_deterministic_algorithms_enabled()
    return is_on, torch.is_deterministic_algorithms_warn_only_enabled()


def _flushes_subnormals(least: float = 5e-324) -> bool:
    """It is a flag of the processor, so Python's own arithmetic shows it."""
    return least * 2 == 0
