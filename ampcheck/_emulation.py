"""The virtual CUDA device as plain data: what it says of itself, and what it could not run."""

import threading
from dataclasses import dataclass, field

CANNOT = "ampcheck cannot emulate "
EAGERLY = "torch.compile made no kernels, and its functions ran as they are written"
IS_ON = threading.Event()  # set while this process has the device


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


LEFT_OUT = LeftOut()


def refusal(cause: str, where: str = "") -> CannotEmulate:
    """The error to raise, which is now counted."""
    LEFT_OUT.causes.append(cause)
    return CannotEmulate(cause, where)


def is_emulating() -> bool:
    return IS_ON.is_set()


def require_device(index: int | None) -> None:
    """Refuses any device but the first."""
    if index is not None and index > 0:
        raise refusal("a second GPU")
