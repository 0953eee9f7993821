"""A call's tensors on the place."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ampcheck._formats import Array, same_bits
from ampcheck._layouts import Layout, far_rows, is_contiguous, overlaps, placement
from ampcheck._results import Finding, Reason
from ampcheck._worker.guards import CannotReserve, Guarded
from ampcheck.backend import Backend


@dataclass(frozen=True)
class _Sent:
    tensor: Any
    values: Array
    guarded: Guarded | None = None
    on_device: Any = None  # the place's copy of the guarded memory. None: it uses the host's

    @property
    def is_writable(self) -> bool:
        shares = self.guarded and overlaps(self.guarded.shape, self.guarded.strides)
        return bool(self.values.size and not shares)


class Uploads:
    """Puts tensors on the place, and later tells whether the kernel wrote to them or outside."""

    def __init__(self, backend: Backend, zeroed: Collection[str] = ()) -> None:
        """The tensors named in `zeroed` lie between zeros, and the others between NaNs."""
        self.backend, self._zeroed = backend, zeroed
        self.ignored_layout = False
        self._sent: dict[str, _Sent] = {}

    def put(self, name: str, array: Array, layout: Layout | None = None) -> Any:
        """Under a name that it knows, it writes into the same tensor if the library can."""
        old = self._sent.get(name)
        if old and old.is_writable and self.backend.write(old.tensor, array):
            self._sent[name] = replace(old, values=array)
            return old.tensor
        sent = self._guarded(name, array, layout or "contiguous") if array.size else None
        self._sent[name] = sent or _Sent(self.backend.upload(array), array)
        return self._sent[name].tensor

    def changed(self) -> list[str]:
        return [
            name
            for name, sent in self._sent.items()
            if not same_bits(sent.values, self.backend.download(sent.tensor))
        ]

    def overruns(self) -> list[Finding]:
        """The finding on a kernel that wrote outside a tensor, if it did."""
        found = []
        for name, sent in self._sent.items():
            if guarded := sent.guarded:
                is_shared = sent.on_device is None
                flat = guarded.flat if is_shared else self.backend.download(sent.on_device)
                found += [f"{where} {name}"] if (where := guarded.written(flat)) else []
        return [Finding.of(Reason.WROTE_OUTSIDE, where=" and ".join(found))] if found else []

    def _guarded(self, name: str, array: Array, layout: Layout) -> _Sent | None:
        backend, position = self.backend, [*self._sent, name].index(name)
        strides, offset = placement(array, layout, position)
        is_far = far_rows(array.shape, strides) is not None
        has_views, borrows = _overrides(backend, "strided"), _overrides(backend, "borrow")
        if is_far and not (has_views and backend.kind == "cpu" and _can_share(backend, array)):
            detail = "This library cannot put a strided tensor in reserved memory on this place."
            raise CannotReserve(detail)
        if has_views:
            guarded = Guarded(array, strides, offset, position, name in self._zeroed)
            shared = backend.borrow(guarded.flat)
            flat = backend.upload(guarded.flat) if shared is None else shared
            if (view := backend.strided(flat, array.shape, strides, guarded.start)) is not None:
                return _Sent(view, array, guarded, flat if shared is None else None)
        if offset or not is_contiguous(array.shape, strides):
            self.ignored_layout = True
        if not borrows:
            return None
        guarded = Guarded(array, *placement(array, "contiguous"), position, name in self._zeroed)
        tensor = backend.borrow(guarded.flat[guarded.start :][: array.size].reshape(array.shape))
        return None if tensor is None else _Sent(tensor, array, guarded)


def _can_share(backend: Backend, array: Array) -> bool:
    return backend.borrow(np.zeros(2, array.dtype)) is not None


def _overrides(backend: Backend, method: str) -> bool:
    """Asked first, so that no memory is prepared for a backend that cannot use it."""
    return getattr(type(backend), method) is not getattr(Backend, method)
