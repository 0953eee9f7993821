"""Finds the overflows that change nothing, because they end in a function that has saturated.

GPT-2's GELU is one: x**3 overflows fp16 from x = 41, and tanh gives 1 for the true value too.
"""

import math
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._ranges.calls import Call
from ampcheck._ranges.record import Site
from ampcheck._ranges.rerun import WideCopies, rerun

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "clone", "_to_copy"}
# A clamp gives the same result too, but it is there to hide the overflow.
_SATURATING = {"tanh", "sigmoid", "erf"}


@dataclass
class _Overflowed:
    """A tensor with an overflow in it."""

    start: Site
    is_read: bool = False


class Saturation:
    """Computes on from an overflow twice: with its true values, and with its infinities."""

    def __init__(self, limit: float) -> None:
        self._limit = limit  # from which a value overflows in a predicted format
        self._true, self._overflowed = WideCopies(), WideCopies()
        self._carriers: weakref.WeakKeyDictionary[Any, _Overflowed] = weakref.WeakKeyDictionary()
        self._unread: Counter[Site] = Counter()
        self._escaped: set[Site] = set()

    def harmless(self) -> set[Site]:
        return {site for site, count in self._unread.items() if not count} - self._escaped

    def start(self, call: Call, results: list[Any]) -> None:
        """Begins to follow the results of a call that overflowed."""
        if call.site not in self._escaped and not self._extend(call, call.site, results):
            self._escaped.add(call.site)

    def follow(self, call: Call, results: list[Any]) -> bool:
        """Returns whether the call only carries on with an earlier overflow."""
        found = (self._carriers.get(x.untyped_storage()) for x in call.inputs if self._carriers)
        carriers = list(filter(None, found))
        for carrier in carriers:
            self._unread[carrier.start] -= not carrier.is_read
            carrier.is_read = True
        starts, name = {each.start for each in carriers}, call.op.name.removesuffix("_")
        if len(starts) == 1 and not starts & self._escaped:
            if name in _ARITHMETIC and self._extend(call, carriers[0].start, results):
                return True
            both = name in _SATURATING and self._both(call)
            if both and torch.allclose(*both, rtol=1e-6, atol=1e-8):
                for x in call.written:
                    self._carriers.pop(x.untyped_storage(), None)
                return True
        self._escaped |= starts
        return False

    def _extend(self, call: Call, start: Site, results: list[Any]) -> bool:
        if not (len(results) == 1 and (both := self._both(call))):
            return False
        (x,), (true, overflowed) = results, both
        is_over = overflowed.abs() >= min(self._limit, torch.finfo(x.dtype).max)
        self._true.keep(x, true)
        self._overflowed.keep(x, overflowed.where(~is_over, overflowed * math.inf))
        self._carriers[x.untyped_storage()] = _Overflowed(start)
        self._unread[start] += 1
        return bool(true.isfinite().all())

    def _both(self, call: Call) -> tuple[Any, Any] | None:
        true = rerun(call, torch.float32, self._true.of)
        overflowed = rerun(call, torch.float32, self._overflowed.of)
        return (true[0], overflowed[0]) if true and overflowed else None
