"""Memory from `torch.empty`. It is zeroed, or its garbage would be findings by chance."""

import weakref
from pathlib import Path
from typing import Any

from ampcheck._ranges.calls import Call
from ampcheck._ranges.record import Record, Site
from ampcheck._ranges.tensors import extremes, has_floats

ALLOCATES = ("empty", "new_empty")
_COPIES = ("_to_copy", "clone")


class EmptyTensors:
    """Notes a computation on such memory that nothing has written, since the zeros hide that."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, x: Any) -> None:
        if has_floats(x):
            self._storages.add(x.zero_().untyped_storage())

    def follow(self, call: Call, site: Site, returned: Any) -> None:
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
                self._record.notes.add(
                    f"{site.op} at {Path(site.file or '?').name}:{site.line} reads a tensor from "
                    "torch.empty that was never written. Here it held zeros, but it may hold NaN."
                )
