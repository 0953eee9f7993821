"""Which memory stands for the device's. The mark is on the storage, so that views share it."""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

CUDA = torch.device("cuda", 0)
# PyTorch copies a CPU tensor that is sent to `cpu:0`, so a kernel gets to see the request.
HOST = torch.device("cpu", 0)

_BLOCK = 512  # bytes, to which CUDA's caching allocator rounds


class Memory(enum.Enum):
    HOST = enum.auto()
    PINNED = enum.auto()
    DEVICE = enum.auto()


class Mark(NamedTuple):
    memory: Memory
    # C++ asks for a tensor beside another by its device, which is the CPU for both kinds. Such a
    # tensor goes with any other, and takes the mark of what is first written to it.
    is_guess: bool = False


ON_HOST, ON_DEVICE, PINNED = Mark(Memory.HOST), Mark(Memory.DEVICE), Mark(Memory.PINNED)


@dataclass
class Usage:
    """Bytes of device memory, by the names of `torch.cuda.memory_stats`."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0


USAGE = Usage()
# By a storage's address. Asking for the storage itself would be a call that modes see.
_MARKS: dict[int, Mark] = {}
_STORAGES = weakref.WeakSet[Any]()


class _Entry:
    """Lives on a storage, and so keeps its mark for as long as the storage has that address."""

    def __init__(self, address: int) -> None:
        self.address, self.size = address, 0
        self._marks, self._usage = _MARKS, USAGE  # globals may be gone as Python ends

    def set(self, mark: Mark, size: int) -> None:
        self._marks[self.address] = mark
        size = -(-size // _BLOCK) * _BLOCK if mark.memory is Memory.DEVICE else 0
        self._usage.current += size - self.size
        self._usage.allocated += max(size - self.size, 0)
        self._usage.freed = self._usage.allocated - self._usage.current
        self._usage.peak, self.size = max(self._usage.peak, self._usage.current), size

    def __del__(self) -> None:
        self._usage.current -= self.size
        self._marks.pop(self.address, None)

    def __reduce__(self) -> Any:
        return int, ()  # a copy of the storage's attributes must not own the address


def storage_id(x: Any) -> int:
    """What tells x's storage from any other. It is 0 if there is none, as for a sparse tensor."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return int(torch._C._storage_id(x)) if torch._C._has_storage(x) else 0


def mark_at(address: int) -> Mark:
    return _MARKS.get(address, ON_HOST)


def memory_of(x: Any) -> Memory:
    return mark_at(storage_id(x)).memory


def is_on_device(x: Any) -> bool:
    return memory_of(x) is Memory.DEVICE


def mark_storage(storage: Any, mark: Mark) -> None:
    if not hasattr(storage, "_ampcheck_entry"):
        storage._ampcheck_entry = _Entry(storage._cdata)
        _STORAGES.add(storage)
    storage._ampcheck_entry.set(mark, storage.nbytes())


def mark_tensor(x: Any, mark: Mark) -> None:
    with torch._C.DisableTorchFunction():
        mark_storage(x.untyped_storage(), mark)


def memory_at(address: int) -> tuple[int, int] | None:
    """The start and the end of the storage that holds this address, if a kernel can reach it."""
    for storage in list(_STORAGES):
        start = storage.data_ptr() if mark_at(storage._cdata).memory is not Memory.HOST else 0
        if 0 < start <= address < start + storage.nbytes():
            return start, start + storage.nbytes()
    return None


@contextlib.contextmanager
def lent(tensors: Iterable[Any], mark: Mark = ON_DEVICE) -> Iterator[None]:
    """A context in which these tensors and all their views have this mark."""
    dense = [x for x in tensors if not torch.nn.parameter.is_lazy(x) and storage_id(x)]
    with contextlib.ExitStack() as stack:
        for storage in (x.untyped_storage() for x in dense if not x.is_meta):
            stack.callback(mark_storage, storage, mark_at(storage._cdata))
            mark_storage(storage, mark)
        yield


def register_with_serialization() -> None:
    """Has `torch.save` and pickle name the device, and `torch.load` put a storage back there."""

    def tag(storage: Any) -> str | None:
        return str(CUDA) if mark_at(storage._cdata).memory is Memory.DEVICE else None

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        mark_storage(storage, ON_DEVICE)
        return storage

    torch.serialization.register_package(0, tag, restore)
