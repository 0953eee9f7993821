"""Triton's side of the virtual CUDA device: a driver, and launches that return a handle."""

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import Autotuner, JITFunction
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from ampcheck._emulation import CARD, LEFT_OUT, refusal
from ampcheck._hooks import replacing
from ampcheck._triton import KernelFault, Launches, Uninterpretable
from ampcheck._triton.launchers import AUTOTUNE, launched_by
from ampcheck._triton.lowering import Lowering

_PROPERTIES = {
    "max_shared_mem": CARD.shared_memory_per_block_optin,
    "max_num_regs": CARD.regs_per_multiprocessor,
    "multiprocessor_count": CARD.multi_processor_count,
    "warpSize": CARD.warp_size,
    "sm_clock_rate": CARD.clock_rate,
    "mem_clock_rate": CARD.memory_clock_rate,
    "mem_bus_width": CARD.memory_bus_width,
}
_one_at_a_time = threading.RLock()  # a kernel's interpreter holds the state of its launch


class _Utils:
    def get_device_properties(self, device: int) -> dict[str, int]:
        return dict(_PROPERTIES)

    def load_binary(self, *_: Any) -> None:
        raise refusal("a kernel that is already compiled")


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        GPUDriver.__init__(self)
        self.utils = _Utils()
        self.launcher_cls = self.utils.load_binary

    def get_empty_cache_for_benchmark(self) -> Any:
        return torch.empty(0, device="cuda")


@contextlib.contextmanager
def launching_on_device(launches: Launches) -> Iterator[None]:
    """A context in which Triton finds the virtual device, and launches there."""
    driver, launch = _Driver(), functools.partial(_lowering().launch, launches)
    with (
        replacing(triton.runtime.driver, {"_default": driver, "_active": driver}),
        launched_by(JITFunction, launch),
        launched_by(InterpretedFunction, launch),
        launched_by(Autotuner, _tune),
    ):
        yield


def _tune(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has the autotuner choose its first configuration that runs. Timing here would say nothing."""
    has_run = False

    def bench(launch: Callable[[], None], quantiles: Any) -> list[float]:
        nonlocal has_run
        if not has_run:
            launch()
        seconds, has_run = float(has_run), True
        return [seconds] * len(quantiles)

    stand_in = copy.copy(tuner)  # it shares the cache, but none on the disk
    stand_in.do_bench, stand_in.cache_results = bench, False
    found = AUTOTUNE(stand_in, *args, **kwargs)
    tuner.best_config = stand_in.best_config
    return found


class DeviceLowering(Lowering):
    """Interprets launches on the virtual device's tensors."""

    has_device = True

    def launch(self, launches: Launches, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        grid, is_warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        if is_warmup:
            self._lower(kernel, args, dict(kwargs))
        else:
            for name, x in (*zip(kernel.arg_names, args, strict=False), *kwargs.items()):
                _require_device_memory(kernel.__name__, name, x)
            with _one_at_a_time, _counting(launches):
                super().launch(launches, kernel, *args, grid=grid, warmup=False, **kwargs)
        launch = functools.partial(self.launch, launches, kernel, warmup=False)
        return Handle(kernel, launch, args, kwargs, self._backend.parse_options)


_lowering = functools.cache(DeviceLowering)


def _require_device_memory(kernel: str, name: str, x: Any) -> None:
    if isinstance(x, tuple):
        for each in x:
            _require_device_memory(kernel, name, each)
    x = x.base if isinstance(x, TensorWrapper | TensorDescriptor) else x
    # Triton lets a null pointer through, and pinned memory is mapped for the device.
    if isinstance(x, torch.Tensor) and not (x.is_cuda or x.is_pinned()) and x.data_ptr():
        raise ValueError(
            f"Pointer argument ({name} of {kernel}) cannot be accessed from Triton (cpu tensor?)"
        )


@contextlib.contextmanager
def _counting(launches: Launches) -> Iterator[None]:
    """A context in which a launch that is cut short is counted, since its error may be caught."""
    try:
        yield
    except KernelFault:
        LEFT_OUT.faults += 1
        raise
    except Uninterpretable as what:
        launches.refusal = None
        raise refusal(*what.args) from None


class _NoAssembly(dict[str, str]):
    def __missing__(self, stage: str) -> str:
        raise refusal(f"a kernel's compiled {stage}")


class Handle:
    """What a launch returns in place of a compiled kernel. Its use of resources is nominal."""

    n_regs, n_spills, n_max_threads = 32, 0, CARD.max_threads_per_block
    function = module = packed_metadata = 0

    def __init__(
        self,
        kernel: Any,
        launch: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        parse_options: Callable[[dict[str, Any]], Any],
    ) -> None:
        self.name, self.asm, self._launch = kernel.__name__, _NoAssembly(), launch
        self._options = {name: x for name, x in kwargs.items() if name not in kernel.arg_names}
        self._names, self._parse_options = kernel.arg_names, parse_options
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        fixed = (each.name for each in getattr(kernel, "params", ()) if each.is_constexpr)
        self._constants = {name: given[name] for name in fixed if name in given}

    @functools.cached_property
    def metadata(self) -> Any:
        target = triton.runtime.driver.active.get_current_target()
        options = vars(self._parse_options(self._options))
        nominal = {"shared": 1024, "global_scratch_size": 0, "name": self.name, "target": target}
        return types.SimpleNamespace(**options | nominal)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            # A compiled kernel takes its constants again, and ignores them.
            given = dict(zip(self._names, args, strict=True)) | self._constants
            self._launch(grid=grid, **given, **self._options)

        return launch

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """Launches. The stream, the function, two kinds of metadata and two hooks come first."""
        self[x, y, z](*rest[6:])

    def launch_metadata(self, *_: Any) -> None: ...

    def _init_handles(self) -> None: ...
