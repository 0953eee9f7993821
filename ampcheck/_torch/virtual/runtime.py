"""`torch.cuda` and `torch.accelerator`, by stand-ins for the C++ functions that they call."""

import contextlib
import itertools
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

import torch

from ampcheck._emulation import CARD, refusal, require_device
from ampcheck._hooks import replacing
from ampcheck._torch.virtual import random
from ampcheck._torch.virtual.marks import CUDA, USAGE

_VERSION = "13.0"  # of CUDA, where the build has none


class Event:
    """An event. Work is done as it is asked for, so its times are the CPU's."""

    device, cuda_event = CUDA, 0

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timed, self._time = enable_timing, None  # type: bool, float | None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...

    def synchronize(self) -> None: ...


class Stream:
    """A stream, which never has work left."""

    device, device_index, device_type = CUDA, 0, 1
    _numbers = itertools.count()

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        require_device(torch.cuda._get_device_index(device, optional=True) if device else None)
        self.priority = priority
        self.cuda_stream = self.stream_id = next(self._numbers)

    def __enter__(self) -> "Stream":
        _current.earlier = (*_current.earlier, _current.stream)
        _current.stream = self
        return self

    def __exit__(self, *_: Any) -> None:
        _current.stream, _current.earlier = _current.earlier[-1], _current.earlier[:-1]

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def synchronize(self) -> None: ...


_DEFAULT_STREAM = Stream()


class _Current(threading.local):
    stream = _DEFAULT_STREAM
    earlier: tuple[Stream, ...] = ()


_current = _Current()


def _set_stream(stream: Stream | None) -> None:
    _current.stream = stream or _current.stream


def _select(index: int) -> int:
    require_device(index)
    return 0 if index == 0 else -1


def _memory_stats(_: int) -> dict[str, Any]:
    """There is no caching allocator, so what counts its blocks and segments is 0."""
    used, none = dict(vars(USAGE)), dict.fromkeys(vars(USAGE), 0)
    sizes = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    counts = ("inactive_split_bytes", "allocation", "active", "segment", "inactive_split")
    pools = dict.fromkeys(sizes, used) | dict.fromkeys(counts, none)
    return {
        **{kind: {"all": x, "large_pool": x, "small_pool": none} for kind, x in pools.items()},
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), none),
        **dict.fromkeys(("num_ooms", "num_alloc_retries"), 0),
    }


def _reset_peak(_: int) -> None:
    USAGE.peak = USAGE.current


def _memory_info(_: int) -> tuple[int, int]:
    return CARD.total_memory - USAGE.current, CARD.total_memory


def _nothing(*_: Any, **__: Any) -> None: ...


def _refusing(cause: str) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise refusal(cause)

    return refuse


_IN_CPP = {
    "_cuda_getDeviceCount": lambda: 1,
    "_cuda_getDevice": lambda: 0,
    "_cuda_setDevice": _select,
    "_cuda_getArchFlags": lambda: f"sm_{CARD.major}{CARD.minor}",
    "_cuda_getCompiledVersion": lambda: 13000,
    "_cuda_getCurrentRawStream": lambda index: _current.stream.cuda_stream,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_synchronize": _nothing,
    "_cuda_sleep": _nothing,
    "_cuda_emptyCache": _nothing,
    "_cuda_ipc_collect": _nothing,
    "_cuda_clearCublasWorkspaces": _nothing,
    "_cuda_setMemoryFraction": _nothing,
    "_cuda_memoryStats": _memory_stats,
    "_cuda_resetPeakMemoryStats": _reset_peak,
    "_cuda_resetAccumulatedMemoryStats": _nothing,
    "_cuda_set_sync_debug_mode": _refusing("the detection of synchronising calls"),
    # A choice among CUDA's kernels for attention must leave the CPU one.
    "_set_sdp_use_math": _nothing,
    "_accelerator_getAccelerator": lambda: torch.device("cuda"),
    "_accelerator_getDeviceIndex": lambda: 0,
    "_accelerator_setDeviceIndex": _select,
    "_accelerator_exchangeDevice": _select,
    "_accelerator_maybeExchangeDevice": _select,
    "_accelerator_getStream": lambda index: _current.stream,
    "_accelerator_setStream": _set_stream,
    "_accelerator_synchronizeDevice": _nothing,
    "_accelerator_isAllocatorInitialized": lambda: True,
    "_accelerator_emptyCache": _nothing,
    "_accelerator_getDeviceStats": _memory_stats,
    "_accelerator_resetPeakStats": _reset_peak,
    "_accelerator_getMemoryInfo": _memory_info,
}
_STREAMS = {"Stream": Stream, "Event": Event}
_IN_CUDA = _STREAMS | {
    "_initialized": True,
    "_cached_device_count": 1,
    "_nvml_based_avail": lambda: False,
    "_exchange_device": _select,
    "_maybe_exchange_device": _select,
    "_get_device_properties": lambda index: CARD,
    "cudart": lambda: types.SimpleNamespace(cudaMemGetInfo=_memory_info),
    "current_stream": lambda device=None: _current.stream,
    "default_stream": lambda device=None: _DEFAULT_STREAM,
    "set_stream": _set_stream,
    "default_generators": (random.DEFAULT,),
}
_NVTX = dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _nothing)


@contextlib.contextmanager
def one_gpu() -> Iterator[None]:
    """A context in which PyTorch finds one GPU."""
    random.DEFAULT.manual_seed(torch.initial_seed())
    with (
        replacing(torch._C, _IN_CPP),
        replacing(torch.cuda, _IN_CUDA),
        replacing(torch.cuda.streams, _STREAMS),
        replacing(torch.cuda.graphs, {"_cuda_isCurrentStreamCapturing": lambda: False}),
        replacing(torch.cuda.CUDAGraph, {"__new__": _refusing("CUDA graphs")}),
        replacing(torch.cuda.nvtx, {"_nvtx": types.SimpleNamespace(**_NVTX)}),
        replacing(torch, {"Generator": random.Generator}),
        replacing(torch.version, {"cuda": torch.version.cuda or _VERSION}),
        replacing(torch.backends.cudnn, {"is_acceptable": lambda tensor: False}),
    ):
        yield
