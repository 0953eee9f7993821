"""The wide values beside the storages of an exact run. Views share them, as they share memory."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._exact import ExactRun, Shadow
from ampcheck._torch.tensors import format_of_dtype, is_dense, name_of, negated_view

NARROW = (torch.float16, torch.bfloat16, torch.float32)
WIDER = dict.fromkeys(NARROW, torch.float64) | {torch.complex64: torch.complex128}
REAL = {torch.complex64: torch.float32}


@dataclass
class _Beside:
    """Flat tensors, with an element for each of a storage's."""

    dtype: Any  # the storage's own
    values: Any
    writer: int = 0  # of all the elements, as for most ops' results
    writers: Any = None  # in its place, once they differ

    def each_writer(self) -> Any:
        if self.writers is None:
            self.writers = torch.full_like(self.values, self.writer, dtype=torch.int32)
        return self.writers


class Shadows:
    """A tensor always holds its wide values, rounded. If it does not, unseen code has written."""

    def __init__(self, run: ExactRun, inputs: Mapping[str, Any]) -> None:
        self._run = run
        self._beside = weakref.WeakKeyDictionary[Any, _Beside]()
        self._kept = weakref.WeakSet[Any]()  # the storages of those wide values
        floats = {name: x for name, x in inputs.items() if x.dtype in WIDER}
        for x in floats.values():
            self._made(x)
        self.unread = {x.untyped_storage(): name for name, x in floats.items()}

    def wide(self, x: Any) -> Any:
        """The wide values of a tensor that is about to be read or changed."""
        if has_no_memory(x):
            return torch.zeros(x.shape, dtype=WIDER[x.dtype], device=x.device)
        storage = x.untyped_storage()
        self.unread.pop(storage, None)
        if not (beside := self._beside.get(storage)):
            return self._adopted(x)
        found = _view(x, self._fitted(x, beside))
        if not _holds(x, found):
            if not self._run.inexact:  # or it was written as integers
                self._run.hidden = self._run.hidden or "runs compiled code, such as an extension"
            found = _view(x, self._made(x))
        return found

    def store(self, x: Any, values: Any, writer: Any) -> None:
        """`writer` is a position among the run's writers, or a tensor with one for each element."""
        if is_new := self._can_keep(x, values):
            beside = self._keep(x, values.view(-1))
        else:
            values = _view(x, beside := self._of(x)).copy_(values)
        x.copy_(values)
        if is_new and isinstance(writer, int):
            beside.writer = writer
        elif not x.is_complex():
            self.writers(x)[...] = writer

    def writer_of(self, x: Any) -> Any:
        """As `store` takes it."""
        beside = self._of(x)
        return beside.writer if beside.writers is None else self.writers(x).clone()

    def unwritten(self, x: Any) -> Any:
        """A new tensor, filled as in the kernel's other runs."""
        if is_dense(x) and not has_no_memory(x):
            x.untyped_storage().fill_(0xFF)
            if x.dtype in WIDER:
                self._made(x)
        return x

    def writers(self, x: Any) -> Any:
        return self._of(x).each_writer().as_strided(x.shape, x.stride(), x.storage_offset())

    def at(self, address: int) -> Shadow | None:
        """What lies beside the storage on the CPU that holds this address."""
        for storage, each in list(self._beside.items()):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                self.unread.pop(storage, None)
                arrays = map(_as_array, (each.values, each.each_writer()))
                return Shadow(storage.data_ptr(), name_of(each.dtype), *arrays)
        return None

    def _adopted(self, x: Any) -> Any:
        """A constant, or what the kernel has kept from before. It was rounded out of sight."""
        beside = self._made(x)
        self._run.has_own_tensors |= bool(x.any())
        is_table = x.numel() > 1 and bool(beside.values.frac().nan_to_num().any())
        self._run.has_tables |= is_table
        if is_table and beside.dtype is torch.float32:
            self._run.has_widened_tables |= any(_fits(beside.values, each) for each in NARROW[:2])
        if self._run.seed and (fmt := format_of_dtype(beside.dtype)):
            moved = self._run.moved(_as_array(beside.values.cpu()), fmt)
            beside.values.copy_(torch.from_numpy(moved))
        return _view(x, beside)

    def _of(self, x: Any) -> _Beside:
        beside = self._beside.get(x.untyped_storage())
        return self._fitted(x, beside) if beside else self._made(x)

    def _fitted(self, x: Any, beside: _Beside) -> _Beside:
        """That, or a new one if the storage has another dtype by now or was resized."""
        dtype, size = REAL.get(x.dtype, x.dtype), beside.values.numel()
        if beside.dtype is dtype and size >= x.untyped_storage().nbytes() // dtype.itemsize:
            return beside
        found = self._made(x)
        if beside.dtype is dtype:
            found.values[:size] = beside.values
        return found

    def _made(self, x: Any) -> _Beside:
        storage, dtype = x.untyped_storage(), REAL.get(x.dtype, x.dtype)
        size = storage.nbytes() // dtype.itemsize
        return self._keep(x, x.new_empty(0, dtype=dtype).set_(storage, 0, [size], [1]).double())

    def _can_keep(self, x: Any, values: Any) -> bool:
        """Whether both are an op's new results, so that the wide one needs no copy."""
        if x.untyped_storage() in self._beside or values.untyped_storage() in self._kept:
            return False
        is_alike = values.dtype is torch.float64 and values.stride() == x.stride()
        return is_alike and all(map(_fills_its_storage, (x, values)))

    def _keep(self, x: Any, values: Any) -> _Beside:
        found = _Beside(REAL.get(x.dtype, x.dtype), values)
        self._beside[x.untyped_storage()] = found
        self._kept.add(values.untyped_storage())
        return found


def _view(x: Any, beside: _Beside) -> Any:
    values = beside.values
    if x.is_complex():
        values = values.new_empty(0, dtype=WIDER[x.dtype]).set_(values.untyped_storage())
    found = values.as_strided(x.shape, x.stride(), x.storage_offset())
    found = found.conj() if x.is_conj() else found
    return negated_view(found) if x.is_neg() else found


def has_no_memory(x: Any) -> bool:
    """Autograd has zeros of this kind, as in the gradient of `sgn`."""
    return bool(x.is_meta or x._is_zerotensor())


def _fills_its_storage(x: Any) -> bool:
    is_whole = x.untyped_storage().nbytes() == x.nbytes > 0 and not x.storage_offset()
    return bool(is_whole and x.is_contiguous() and not x.is_neg())


def _fits(values: Any, dtype: Any) -> bool:
    return bool(values.to(dtype).double().isclose(values, 0, 0, True).all())


def _holds(x: Any, wide: Any) -> bool:
    """Whether these are the wide values to within a rounding, of whichever kind."""
    if x.is_complex() or torch.equal(x, rounded := wide.to(x.dtype)):
        return True
    limits = torch.finfo(x.dtype)
    close = rounded.double().isclose(x.detach().double(), 2 * limits.eps, limits.tiny, True)
    return bool(close.all())


def _as_array(x: Any) -> Any:
    return torch._C.TensorBase.numpy(x)  # the run has its own method in the place of this one
