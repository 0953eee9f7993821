"""The virtual CUDA device as plain data: what it says of itself, and what it could not run."""

import contextlib
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field

from ampcheck._errors import InputError, is_device_fault, is_out_of_memory

CANNOT = "ampcheck cannot emulate "
EAGERLY = "torch.compile made no kernels, and its functions ran as they are written"
WAS_EMULATED = (
    "The CUDA device was emulated. Its kernels were the CPU's, and Triton's were interpreted."
)
IS_ON = threading.Event()  # set while this process has the device

# How PyTorch and Triton say that there is no GPU, or that a custom op has a kernel only for one.
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|0 active drivers|support for cuda dev"
    r"|without ATen_cuda|accelerator device when none|has no attribute '_cuda_|dummy base class"
    r"|Could not run '(?!aten::)[^']+' with arguments from the 'CPU' .*\[CUDA"
    r"|no kernel registered for this device type|with arguments from the 'CUDA' backend"
)


@dataclass(frozen=True)
class Card:
    """The device's properties, by PyTorch's names. Triton's kernels are lowered for sm_89."""

    name: str = "NVIDIA L4 (emulated by ampcheck)"
    major: int = 8
    minor: int = 9
    total_memory: int = 24 << 30
    multi_processor_count: int = 58
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 1536
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 99 << 10
    shared_memory_per_multiprocessor: int = 100 << 10
    L2_cache_size: int = 48 << 20
    warp_size: int = 32
    clock_rate: int = 2_040_000  # kHz
    memory_clock_rate: int = 6_251_000
    memory_bus_width: int = 192
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = name  # as PyTorch has it for NVIDIA's cards
    uuid: str = "00000000-0000-0000-0000-000000000000"


CARD = Card()


class CannotEmulate(NotImplementedError):
    """Only a real GPU can go on. Its `cause` says what was asked for, and is fit to be counted."""

    def __init__(self, cause: str, where: str = "") -> None:
        super().__init__(cause, where)
        self.cause, self.where = cause, where

    def __str__(self) -> str:
        return f"{CANNOT}{self.cause}." + f" It is at {self.where}." * bool(self.where)


@dataclass
class LeftOut:
    """What this process has not run as a GPU would. A program may catch the error and go on."""

    causes: list[str] = field(default_factory=list)  # one for each refusal
    eager_calls: int = 0  # of functions that were to be compiled
    faults: int = 0  # of launches, which a fault ended


LEFT_OUT = LeftOut()


def refusal(cause: str, where: str = "") -> CannotEmulate:
    """The error to raise, which is now counted."""
    LEFT_OUT.causes.append(cause)
    return CannotEmulate(cause, where)


@contextlib.contextmanager
def all_emulated() -> Iterator[None]:
    """A context that raises if its code got round a refusal, or had a compiled function not run."""
    refusals, eager_calls = len(LEFT_OUT.causes), LEFT_OUT.eager_calls
    yield
    if caught := LEFT_OUT.causes[refusals:]:
        raise CannotEmulate(caught[0])
    if LEFT_OUT.eager_calls > eager_calls:
        raise refusal("the kernels that torch.compile makes for a GPU")


class NeedsCuda(Exception):
    """A command's code asked for CUDA and found none. The command starts again, with the device."""


def lacks_cuda(error: BaseException) -> bool:
    """Whether the code that raised this asked for CUDA, and PyTorch has none."""
    torch = sys.modules.get("torch")
    return any(map(_asks_for_cuda, causes_of(error))) and not (torch and torch.cuda.is_available())


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those from which it was raised or which it words anew."""
    while error:
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)


def _asks_for_cuda(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    line = frames[-1].line or "" if frames else ""
    is_demand = isinstance(error, AssertionError | SystemExit) or line.startswith("raise ")
    if isinstance(error, InputError) or is_device_fault(error) or is_out_of_memory(error):
        return False
    names_it = is_demand and re.search(r"cuda|\bgpus?\b", f"{line} {error}", re.I)
    return bool(names_it or _NO_GPU.search(str(error)))


def is_emulating() -> bool:
    return IS_ON.is_set()


def require_device(index: int | None) -> None:
    """Refuses any device but the first."""
    if index is not None and index > 0:
        raise refusal("a second GPU")
