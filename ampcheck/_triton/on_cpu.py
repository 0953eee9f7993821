"""Takes the place of Triton's launcher for tensors on the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime.jit import TensorWrapper

from ampcheck._numpy_memory import filled_numpy_arrays
from ampcheck._results import Reason
from ampcheck._triton.interpreter import Meter, Pointer
from ampcheck._triton.launches import Launches, TooLarge
from ampcheck._triton.lowering import Lowering
from ampcheck._triton.memory import Span
from ampcheck._triton.tensors import reach_of
from ampcheck.backend import Unsupported

_MOST_PROGRAMS = 2**31 - 1, 65535, 65535  # along each axis of CUDA's grid


class OnCpu:
    """Interprets each launch, during one call of the user's function."""

    def __init__(self, lowering: Lowering, launches: Launches) -> None:
        self._lowering, self._launches, self._meter = lowering, launches, Meter(launches.seconds)

    def launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        self._launches.interpreted = True
        try:
            with filled_numpy_arrays(None):  # the interpreter's own arrays are not the kernel's
                self._launch(kernel, args, kwargs, grid, warmup)
        except (Unsupported, TooLarge) as refusal:
            self._launches.refusal = self._launches.refusal or refusal
            raise

    @contextlib.contextmanager
    def unmetered(self) -> Iterator[None]:
        """A context whose work is not counted. An autotuner's trial must not get a case skipped."""
        spent = self._meter.spent
        yield
        self._meter.spent = spent

    def _launch(self, kernel: Any, args: Any, kwargs: Any, grid: Any, warmup: bool) -> None:
        if warmup:
            detail = (
                f"{kernel.__name__}.warmup() asks for a compiled kernel. It needs --place cuda."
            )
            raise Unsupported(Reason.NOT_INTERPRETABLE, detail)
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        interpreter, bound, types = self._lowering.lower(kernel, args, kwargs)
        sizes = [int(each) for each in (*(grid(bound) if callable(grid) else grid), 1, 1)][:3]
        if not all(0 <= size <= most for size, most in zip(sizes, _MOST_PROGRAMS, strict=True)):
            raise ValueError(f"CUDA cannot launch {kernel.__name__} on the grid {sizes}")
        arguments = [x for name in bound for x in _flat(name, bound[name], types[name])]
        interpreter.launch(sizes, arguments, self._meter, self._launches)


def _flat(name: str, x: Any, kind: Any) -> list[Any]:
    """An argument as the parameters that the compiler has made of it."""
    if isinstance(kind, tuple):
        parts = enumerate(zip(x, kind, strict=True))
        return [each for n, part in parts for each in _flat(f"{name}[{n}]", *part)]
    if kind.startswith("tensordesc"):
        layout, flags = [*x.shape, *x.strides], [x.padding == "nan", x.round_f32_to_tf32]
        return [_pointer(name, x.base), *layout, *flags, *layout]
    return [] if kind == "constexpr" else [_pointer(name, x) if kind.startswith("*") else x]


def _pointer(name: str, x: Any) -> Pointer:
    tensor = x.base if isinstance(x, TensorWrapper) else x
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
        detail = f"The kernel's {name} is not a PyTorch tensor on the CPU. It needs --place cuda."
        raise Unsupported(Reason.NOT_INTERPRETABLE, detail)
    return Pointer(tensor.data_ptr(), Span(name, *reach_of(tensor)))
