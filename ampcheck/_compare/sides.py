"""The reference and the kernel, each as a function that starts from the example's state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._compare.flatten import Binding, flat_function
from ampcheck._compare.reach import Reach
from ampcheck._compare.snapshot import Snapshot
from ampcheck._compare.watch import Effects
from ampcheck._usercode import LiveCode


@dataclass(frozen=True)
class Side:
    reach: Reach
    binding: Binding
    reset: Callable[[Binding], None]  # before a call with that binding

    def function(
        self, binding: Binding, instead: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        return flat_function(self.reach, binding, lambda: self.reset(binding), instead)


@dataclass(frozen=True, kw_only=True)
class LiveKernel(LiveCode):
    """A side under one binding, as a check's kernel."""

    side: Side = field(compare=False)
    binding: Binding = field(compare=False)

    @classmethod
    def of(cls, side: Side, binding: Binding) -> "LiveKernel":
        return cls(side.function(binding), side.reach.function, side=side, binding=binding)


def reference_side(reach: Reach, binding: Binding, snapshot: Snapshot, effects: Effects) -> Side:
    """Each run starts afresh, since nothing of a run in float64 may reach the next."""
    inputs = {each.name for each in binding.targets if each}
    written = snapshot.of(reach.tensors[name].tensor for name in effects.written - inputs)
    saved = snapshot.of(each.tensor for each in reach.tensors.values())

    def reset(_: Binding) -> None:
        for holder in reach.holders:
            holder.restore()
        for each in (*written, *effects.unreached, *(x for x in saved if x.is_written)):
            each.restore()

    return Side(reach, binding, reset)


def kernel_side(reach: Reach, binding: Binding, snapshot: Snapshot, other: Side | None) -> Side:
    """What a kernel keeps between calls stays, since the series of calls looks for its faults.

    But it starts afresh if it may have state of its own, or has written to a parameter or buffer.
    """
    inputs = {each.name for each in binding.targets if each}
    own = [each for name, each in reach.tensors.items() if name not in inputs]
    saved = snapshot.of(each.tensor for each in own)
    declared = snapshot.of(each.tensor for each in own if each.is_declared)
    holders = list(reach.holders)
    always = [
        holder
        for holder, place in reach.holders.items()
        if place.in_arguments or any(map(torch.is_tensor, holder.saved))
    ]

    last = binding

    def reset(coming: Binding) -> None:
        nonlocal last
        # What it has derived from its weights is of no use with others.
        is_whole = binding.has_own_state or coming.resizes_weights or last.resizes_weights
        is_fresh = is_whole or any(each.is_changed for each in declared)
        if other:
            other.reset(other.binding)
        for number, keys, _ in last.settings:
            holders[number].restore_entry(keys[0])
        last = coming
        for holder in reach.holders if is_fresh else always:
            if holder.is_state or is_whole:
                holder.restore()
        for _, number, key in binding.stored:
            holders[number].restore_entry(key)
        for each in saved if is_fresh else ():
            each.restore()

    return Side(reach, binding, reset)
