"""A call's tensors on the place."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._formats import Array, same_bits
from ampcheck._layouts import Layout, View, by_storage, far_rows, is_contiguous, overlaps, placement
from ampcheck._places import EMULATED
from ampcheck._results import Finding, Reason
from ampcheck._worker.guards import CannotReserve, Guarded
from ampcheck.backend import Backend


@dataclass(frozen=True)
class _Storage:
    tensors: dict[str, Any]
    is_writable: bool  # whether its tensors can take any other values
    guarded: Guarded | None = None
    on_device: Any = None  # the place's copy of the guarded memory. None: it uses the host's


class Uploads:
    """Puts tensors on the place, and later tells whether the kernel wrote to them or outside."""

    def __init__(self, backend: Backend, zeroed: Collection[str] = ()) -> None:
        """The tensors named in `zeroed` lie between zeros, and the others between NaNs."""
        self.backend, self._zeroed = backend, zeroed
        self.ignored_layout = False
        self._storages: dict[int, _Storage] = {}  # by position in the call
        self._arrays: Mapping[str, Array] = {}

    def put(self, arrays: Mapping[str, Array], layouts: Mapping[str, Layout]) -> dict[str, Any]:
        """A call's tensors. For the next call, it writes into the same ones if the library can."""
        self._arrays = arrays
        for position, names in enumerate(by_storage(arrays, layouts)):
            if not self._rewritten(self._storages.get(position)):
                own = {name: layouts.get(name, "contiguous") for name in names}
                self._storages[position] = self._new(own, position)
        tensors = self._tensors()
        return {name: tensors[name] for name in arrays}

    def changed(self) -> list[str]:
        return [
            name
            for name, tensor in self._tensors().items()
            if not same_bits(self._arrays[name], self.backend.download(tensor))
        ]

    def overruns(self) -> list[Finding]:
        """The finding on a kernel that wrote outside a tensor, if it did."""
        found = []
        for each in self._storages.values():
            if guarded := each.guarded:
                is_shared = each.on_device is None
                flat = guarded.flat if is_shared else self.backend.download(each.on_device)
                if where := guarded.written(flat):
                    found.append(f"{where} {', '.join(each.tensors)}")
        return [Finding.of(Reason.WROTE_OUTSIDE, where=" and ".join(found))] if found else []

    def _tensors(self) -> dict[str, Any]:
        return {name: x for each in self._storages.values() for name, x in each.tensors.items()}

    def _rewritten(self, old: _Storage | None) -> bool:
        if not (old and old.is_writable):
            return False
        return all(self.backend.write(x, self._arrays[name]) for name, x in old.tensors.items())

    def _new(self, layouts: Mapping[str, Layout], position: int) -> _Storage:
        array = self._arrays[name := next(iter(layouts))]
        guarded = self._guarded(layouts, position) if array.size else None
        return guarded or _Storage({name: self.backend.upload(array)}, bool(array.size))

    def _guarded(self, layouts: Mapping[str, Layout], position: int) -> _Storage | None:
        backend, name = self.backend, next(iter(layouts))
        placed = {key: placement(self._arrays[key], x, position) for key, x in layouts.items()}
        array, strides, offset = placed[name]
        is_far = far_rows(array.shape, strides) is not None
        has_views, borrows = _overrides(backend, "strided"), _overrides(backend, "borrow")
        if is_far and not (
            has_views and backend.kind in ("cpu", EMULATED) and _can_share(backend, array)
        ):
            detail = "This library cannot put a strided tensor in reserved memory on this place."
            raise CannotReserve(detail)
        if has_views:
            guarded = Guarded([*placed.values()], position, name in self._zeroed)
            shared = backend.borrow(guarded.flat)
            flat = backend.upload(guarded.flat) if shared is None else shared
            if isinstance(layouts[name], View):  # only a PyTorch example has those
                from ampcheck._torch.tensors import views_in

                views = views_in(flat, placed, guarded.origin)
            else:
                views = {name: backend.strided(flat, array.shape, strides, guarded.origin + offset)}
            if views[name] is not None:
                is_writable = not any(overlaps(x.values.shape, x.strides) for x in placed.values())
                return _Storage(views, is_writable, guarded, flat if shared is None else None)
        if offset or not is_contiguous(array.shape, strides):
            self.ignored_layout = True
        if not borrows:
            return None
        guarded = Guarded([placement(array, "contiguous")], position, name in self._zeroed)
        tensor = backend.borrow(guarded.flat[guarded.origin :][: array.size].reshape(array.shape))
        return None if tensor is None else _Storage({name: tensor}, True, guarded)


def _can_share(backend: Backend, array: Array) -> bool:
    return backend.borrow(np.zeros(2, array.dtype)) is not None


def _overrides(backend: Backend, method: str) -> bool:
    """Asked first, so that no memory is prepared for a backend that cannot use it."""
    return getattr(type(backend), method) is not getattr(Backend, method)
