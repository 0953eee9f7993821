"""Keeps fp32 values beside a script's narrow tensors.

Once a value has overflowed or flushed to zero, all that follow from it are wrong too. Their copies
are what they would have been.
"""

import weakref
from typing import Any

import torch

from ampcheck._ranges.calls import Call
from ampcheck._ranges.rerun import rerun
from ampcheck._ranges.tensors import has_floats


class WideCopies:
    """The fp32 values of narrow tensors. A copy covers a storage, so that views find theirs."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def of(self, x: Any) -> Any:
        whole = self._by_storage.get(x.untyped_storage()) if self._by_storage else None
        if whole is None or whole.numel() != _capacity(x):
            return None
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def touch(self, call: Call) -> bool:
        return any(self.of(x) is not None for x in call.inputs)

    def follow(self, call: Call) -> list[Any] | None:
        """The call's results from the wide copies of its inputs."""
        # Flash attention has no fp32 kernel, and bf16 has the same range.
        return rerun(call, torch.float32, self.of) or rerun(call, torch.bfloat16, self.of)

    def keep(self, x: Any, wide: Any) -> None:
        if wide.stride() == x.stride() and _capacity(wide) == wide.numel() == _capacity(x):
            self._by_storage[x.untyped_storage()] = wide.as_strided([x.numel()], [1], 0)
            return
        if self.of(x) is None:
            whole = x.as_strided([_capacity(x)], [1], 0)
            self._by_storage[x.untyped_storage()] = whole.to(wide.dtype, copy=True)
        self.of(x).copy_(wide)

    def drop(self, tensors: list[Any]) -> None:
        for x in tensors:
            if self._by_storage and has_floats(x):
                self._by_storage.pop(x.untyped_storage(), None)


def _capacity(x: Any) -> int:
    return int(x.untyped_storage().nbytes() // x.element_size())
