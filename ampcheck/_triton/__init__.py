"""All that leans on Triton's private names, its IR and its version. This file does not import it.

Kernels are interpreted on the CPU, from the IR that Triton's own compiler makes of them.

An audit notes a kernel's faults and goes on. To have them raise, as a test suite needs:

    with Triton("cpu").launching(Launches(raises=True)):
        kernel[grid](x, out)  # may raise KernelFault or Uninterpretable

Memory counts as unwritten only if `mark_unwritten` got its tensor when that was allocated.
"""

import contextlib
import ctypes
import os
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from ampcheck._emulation import causes_of
from ampcheck._errors import shown_path
from ampcheck._exact import ExactRun, Shadow
from ampcheck._layouts import MOST_FILLED, extent
from ampcheck._results import Finding, Reason, Verdict
from ampcheck.backend import Unsupported

Function = Callable[..., Any]

# Their IR is read from text, which may mean something else in another version.
_TESTED = "3.6", "3.7", "3.8", "3.9"
_GENERATOR = "triton.compiler.code_generator"
_REACH = "_ampcheck_reach"
# Four bytes that nothing has written. They are NaN in each float format of 16 bits or more.
# All bits set would not do, since that is -1, and the NaN that many of PyTorch's ops give.
UNWRITTEN = 0xFFF4_7FA9
# What launches a kernel, as `MODULE:FUNCTION`: on a GPU, and under TRITON_INTERPRET.
LAUNCH = (
    "triton.runtime.jit:JITFunction.run",
    "triton.runtime.interpreter:InterpretedFunction.run",
)


def untested_triton(version: str) -> str | None:
    """Why this version's kernels are not interpreted, or None if they are."""
    if version.startswith(tuple(f"{each}." for each in _TESTED)):
        return None
    return (
        f"Triton {version} is untested: ampcheck interprets the kernels of Triton {_TESTED[0]} to "
        f"{_TESTED[-1]}. Install a PyTorch that comes with one of those, or use --place cuda."
    )


def raised_in_launch(error: BaseException) -> bool:
    """Whether the error passed through Triton's launcher."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(f.f_globals.get("__name__", "").startswith("triton.runtime") for f, _ in frames)


def compiled_line(error: BaseException) -> str | None:
    """`file:line` in the kernel at which Triton's compiler raised this, if it did."""
    frames = (f for each in causes_of(error) for f, _ in traceback.walk_tb(each.__traceback__))
    visitors = (f.f_locals.get("self") for f in frames if f.f_globals.get("__name__") == _GENERATOR)
    lines = [
        f"{shown_path(Path(x.file_name))}:{x.begin_line + x.cur_node.lineno}"
        for x in visitors
        if x and hasattr(getattr(x, "cur_node", None), "lineno")
        if not x.jit_fn.__module__.startswith("triton.")
    ]
    return lines[-1] if lines else None


def uses_tritons_interpreter() -> bool:
    """Whether TRITON_INTERPRET is set, and Triton's own interpreter has run a kernel."""
    is_on = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")
    module = sys.modules.get("triton.runtime.interpreter")
    return bool(is_on and module and module.InterpretedFunction.rewritten_fn)


def skipped_launches() -> contextlib.AbstractContextManager[object]:
    """A context in which `kernel[grid](...)` does nothing."""
    if not (jit := sys.modules.get("triton.runtime.jit")):
        return contextlib.nullcontext()
    return patch.object(jit.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)


def confine(tensor: Any) -> None:
    """Says that the rest of this tensor's storage is only its guards."""
    start, size = tensor.data_ptr(), extent(tuple(tensor.shape), tensor.stride())
    setattr(tensor.untyped_storage(), _REACH, (start, start + size * tensor.element_size()))


def reach_of(tensor: Any) -> tuple[int, int]:
    """The addresses that a kernel may use. With a view, it may use the tensor behind it."""
    storage = tensor.untyped_storage()
    whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return getattr(storage, _REACH, whole)


def mark_unwritten(tensor: Any) -> None:
    """Fills a new tensor on the CPU, so that a kernel's use of what nothing wrote is noticed."""
    storage = tensor.untyped_storage()
    if 0 < (size := storage.nbytes()) <= MOST_FILLED:
        memory = np.frombuffer((ctypes.c_char * size).from_address(storage.data_ptr()), np.uint8)
        is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
        marked = 0 if is_fp8 else size - size % 4
        memory[:marked].view(np.uint32)[:], memory[marked:] = UNWRITTEN, 0xFF  # NaN too


class KernelFault(RuntimeError):
    """What a kernel did wrong. The traceback ends at its `line` in `file`."""

    def __init__(self, reason: Reason, detail: str, file: str, line: int) -> None:
        super().__init__(reason, detail, file, line)
        self.reason, self.detail, self.file, self.line = reason, detail, file, line

    def __str__(self) -> str:
        return self.detail


class Uninterpretable(Unsupported):
    """Its `cause` names what cannot be interpreted faithfully, and is fit to be counted."""

    def __init__(self, cause: str, where: str = "") -> None:
        detail = f"Only --place cuda can run {cause}." + f" It is at {where}." * bool(where)
        super().__init__(Reason.NOT_INTERPRETABLE, detail)
        self.cause, self.args = cause, (cause, where)

    def __str__(self) -> str:
        return self.detail


class TooLarge(Exception):
    """The interpreter would take too long."""


@dataclass
class Launches:
    """One series of calls: how a worker wants its kernels launched, and what that showed."""

    tuning: int = 0  # which choice of autotune configurations to take; 0 is the usual one
    seconds: float = float("inf")  # of estimated work, for each call
    raises: bool = False  # whether the first fault ends its launch, as a KernelFault
    # Shortcuts, which change no result. Tests and benchmarks turn them off.
    in_gangs: bool = True  # whether programs run together
    recalls: bool = True  # whether a launch that was made before is skipped
    # The start and the end of the tensor that holds an address, where that can be known.
    memory_at: Callable[[int], tuple[int, int] | None] = lambda address: None
    # For an exact run. `lend` gets each tensor of a launch, before its wide values are asked for.
    exact: ExactRun | None = None
    lend: Callable[[Any], None] = lambda tensor: None
    shadow_at: Callable[[int], Shadow | None] = lambda address: None
    spent: float = 0.0  # of the seconds, in the present call
    interpreted: bool | None = None  # None until a Triton kernel is launched
    fault: Verdict | None = None
    # Races and uses of unwritten memory. They only warn, since they may spoil nothing that is read.
    hazards: dict[Reason, Finding] = field(default_factory=dict)
    # It is raised again after the call, so that a fallback in the user's code cannot hide it.
    refusal: Exception | None = None
    # For each autotuned kernel, its configuration in words under each `tuning`.
    configurations: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tunings(self) -> tuple[str, ...]:
        """Each tuning in words: as many as give every kernel each of its configurations."""
        kernels = self.configurations.items()
        count = max((len(each) for _, each in kernels), default=0)
        return tuple(
            " and ".join(f"{name}({each[n % len(each)]})" for name, each in kernels)
            for n in range(count)
        )


class Launcher(ABC):
    @abstractmethod
    def launching(self, launches: Launches) -> contextlib.AbstractContextManager[object]:
        """While it is entered, kernels are launched as `launches` says, and are noted there."""
