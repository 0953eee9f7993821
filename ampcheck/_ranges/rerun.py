"""Runs a call again in a wider type, to learn the values that its own type could not hold.

Once a value has overflowed or flushed to zero, all that follow from it are wrong too. Their wide
copies are what they would have been.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ampcheck._ranges.calls import Call
from ampcheck._ranges.tensors import has_floats, is_readable, sampled
from ampcheck._torch.tensors import pytree, tensors_in

_OPAQUE = ("workspace", "reserve", "reserveSpace")  # bytes laid out for the first run's dtype


def rerun(
    call: Call, dtype: Any, wide_of: Callable[[Any], Any] = lambda _: None
) -> list[Any] | None:
    """The call's results in `dtype`, or None if it cannot be repeated."""
    if any(call.values_of(x) is None for x in call.written):
        return None
    # Some of batch norm's ops give no sign of updating its statistics, so all vectors are copied.
    written = set(map(id, call.written))

    def widened(x: Any) -> Any:
        if not x.is_floating_point():
            return call.values_of(x).clone() if id(x) in written else x
        wide = wide_of(x)
        values = call.values_of(x) if wide is None else wide
        return values.to(_at_least(dtype, x.dtype), copy=id(x) in written or x.dim() <= 1)

    return _run(call, dtype, widened)


def _at_least(dtype: Any, own: Any) -> Any:
    """`dtype`, unless `own` has more bytes.

    A kernel for 16 bits keeps its statistics in fp32, as flash attention does its logsumexp, and
    may read them without a look at their dtype.
    """
    return own if own.itemsize > dtype.itemsize else dtype


def rerun_sample(call: Call) -> list[Any] | None:
    """What an elementwise call that has yet to run will write, at the `sampled` elements."""
    shapes = {x.shape for x in call.written}
    is_elementwise = torch.Tag.pointwise in call.op.function.tags or call.op.name.startswith(
        ("_foreach_", "_fused_")
    )
    if not is_elementwise or any(x.dim() and x.shape not in shapes for x in call.read):
        return None

    def sample(x: Any) -> Any:
        if x.dim():
            return sampled(x).cpu().to(torch.float64, copy=True)
        return x.to("cpu", copy=True)  # such as a step count, which a fused kernel takes as it is

    return _run(call, torch.float64, sample)


def _run(call: Call, dtype: Any, convert: Callable[[Any], Any]) -> list[Any] | None:
    if not _is_repeatable(call):
        return None

    def argument(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return _at_least(dtype, value)
        return convert(value) if isinstance(value, torch.Tensor) else value

    # The op may have no kernel for the type, or the device no memory for it.
    with contextlib.suppress(RuntimeError, TypeError):
        again = Call(call.op, pytree.tree_map(argument, call.arguments))
        if "half_to_float" in again.arguments:
            again.arguments["half_to_float"] = False
        return again.results(again.op.function(**again.arguments))
    return None


def _is_repeatable(call: Call) -> bool:
    """Whether a second run gives the same, and changes nothing that the script can see."""
    function = call.op.function
    # A backward kernel is handed the seed of its forward.
    is_random = (
        torch.Tag.nondeterministic_seeded in function.tags and "backward" not in call.op.name
    )
    is_opaque = any(x.numel() for name in _OPAQUE for x in tensors_in(call.arguments.get(name)))
    is_plain = function.namespace == "aten" and all(map(is_readable, call.read))
    return is_plain and not (is_random or is_opaque)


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
