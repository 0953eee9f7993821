"""Sees each ATen op, forward and backward, after autocast and autograd have had their turn."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ampcheck._errors import described
from ampcheck._formats import Format
from ampcheck._hooks import wrapping
from ampcheck._ranges.calls import Call, op_of
from ampcheck._ranges.record import Record
from ampcheck._ranges.recorder import Recorder
from ampcheck._ranges.tensors import extremes, has_floats, is_readable
from ampcheck._script.compiled import UNCOMPILED, noticing_compiled
from ampcheck._script.modes import entered, isolated
from ampcheck._torch import modes, ops
from ampcheck._torch.compiler import COMPILE_GRAPH, in_cuda_graph, keeps_ops
from ampcheck._torch.tensors import tensors_in

_COMPILED = f"Compiled code does not show its modules and lines. To see them, {UNCOMPILED}."
_GRAPHED = "The ops of a CUDA graph were not watched. Its warm-up calls were."
_NESTED = "The ops inside {} were not watched."
_ALLOCATES = ("empty", "new_empty")
_COPIES = ("_to_copy", "clone")


@contextlib.contextmanager
def watching(record: Record, target: Format | None) -> Iterator[None]:
    """A context whose ops go into `record`, those of the threads that start in it too."""
    watch = _Watch(record, recorder := Recorder(record, target))

    def compiling(compile_: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keeps_ops(graph):
            record.notes.add(_COMPILED)
        return compile_(graph, *args, **kwargs)

    with (
        entered(watch, watch.__torch_dispatch__, lambda: modes.on_this_thread(watch)),
        noticing_compiled(record.gaps.add, sees_ops=True),
        wrapping(COMPILE_GRAPH, compiling),
        modes.unseen_constructors(),
    ):
        yield
        with watch.lock:
            watch.is_stopped = True
    recorder.finish()


class _Watch(modes.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, record: Record, recorder: Recorder) -> None:
        super().__init__()
        self._record, self._recorder, self._process = record, recorder, os.getpid()
        self._empty = _EmptyTensors(record)
        self.lock, self.is_stopped = threading.RLock(), False  # autograd has a thread for each GPU

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run eagerly, with other results

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._can_watch(function):
            return function(*args, **kwargs)
        if device := _opened_on(function, args):
            with modes.on_this_thread(self):
                return ops.run_parts(function, device, args, kwargs)
        op = op_of(function)
        call = Call(op, dict(zip(op.parameters, args, strict=False)) | kwargs)
        allocates, is_prepared = op.name.startswith(_ALLOCATES), False
        with self.lock, isolated(self._note_error):
            if op.is_view:
                self._recorder.view(call)
            elif not allocates:
                self._recorder.before(call)
                is_prepared = True
        returned = function(*args, **kwargs)
        if is_prepared and not self.is_stopped:
            with self.lock, isolated(self._note_error):
                self._empty.follow(call, returned)
                self._recorder.after(call, returned)
        elif allocates:
            with self.lock, isolated(self._note_error):
                self._empty.add(returned)
        return returned

    def _can_watch(self, function: Any) -> bool:
        if self.is_stopped or os.getpid() != self._process:  # a late thread, or a forked worker
            return False
        if isinstance(function, ops.HigherOrderOp):
            self._record.gaps.add(_NESTED.format(function.name()))
            return False
        if in_cuda_graph():
            self._record.gaps.add(_GRAPHED)
            return False
        return True

    def _note_error(self, error: Exception) -> None:
        if not self._record.has_failed:
            self._record.notes.add(
                f"ampcheck failed to measure an op; please report it: {described(error)}"
            )
        self._record.has_failed = True


def _opened_on(op: Any, args: Any) -> str | None:
    """The kind of device, if the op is to be run as its parts.

    Autograd opens such ops before a watch sees them. Under inference_mode they arrive whole, with
    autocast switched off, so their parts would be hidden and would run in other dtypes.
    """
    tensors = tensors_in(args)
    device = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
    is_plain = (is_readable(x) and (x.is_cpu or x.is_cuda) for x in tensors)
    return device if ops.is_composite(op, device) and all(is_plain) else None


class _EmptyTensors:
    """Memory from `torch.empty`. It is zeroed, or its garbage would be findings by chance."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, x: Any) -> None:
        if has_floats(x):
            self._storages.add(x.zero_().untyped_storage())

    def follow(self, call: Call, returned: Any) -> None:
        """Notes a computation on memory that nothing has written, since the zeros hide that."""
        if not self._storages:
            return
        for x in filter(has_floats, call.written):
            self._storages.discard(x.untyped_storage())
        for x in (x for x in call.inputs if x.untyped_storage() in self._storages):
            if extremes(x).largest != 0:  # a kernel that is not watched has written it
                self._storages.discard(x.untyped_storage())
            elif call.op.name in _COPIES:
                self.add(returned)
            elif not call.op.name.startswith("copy"):
                self._storages.discard(x.untyped_storage())
                site = call.site
                self._record.notes.add(
                    f"{site.op} at {Path(site.file or '?').name}:{site.line} reads a tensor from "
                    "torch.empty that was never written. Here it held zeros, but it may hold NaN."
                )
