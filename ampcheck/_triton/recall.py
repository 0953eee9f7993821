"""Skips a launch that was made before, on the same bytes. The interpreter would repeat itself.

An audit makes many: each backward call repeats a forward one, and of several autotuned kernels most
keep their configuration from one call to the next.
"""

import ctypes
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ampcheck._results import Finding, Reason
from ampcheck._triton import Launches
from ampcheck._triton.interpreter import LEEWAY
from ampcheck._triton.kernel import Kernel
from ampcheck._triton.memory import Span

_MOST_KEPT = 2**25  # bytes
_OVERHEAD = 2**10  # bytes of an outcome that changed nothing
# Reading a launch's tensors must cost little beside the launch, which may use a small part of them.
_FREE_BYTES, _BYTES_PER_SECOND = 2**17, 2**24


@dataclass(frozen=True)
class _Outcome:
    changed: dict[int, bytes]  # by their positions among the launch's tensors
    hazards: dict[Reason, Finding]
    work: float
    forecast: float

    @property
    def size(self) -> int:
        return _OVERHEAD + sum(map(len, self.changed.values()))


class Recall:
    def __init__(self) -> None:
        self._outcomes, self._size = OrderedDict[Hashable, _Outcome](), 0
        self._last_work: dict[Kernel, float] = {}

    def launch(
        self, kernel: Kernel, grid: Sequence[int], arguments: Sequence[Any], launches: Launches
    ) -> None:
        start, tensors = launches.spent, _tensors(arguments)
        most = min(_FREE_BYTES + self._last_work.get(kernel, 0) * _BYTES_PER_SECOND, _MOST_KEPT / 2)
        is_plain = launches.exact or launches.fault or not launches.recalls or kernel.sees_addresses
        if is_plain or sum(size for _, size in tensors) > most or _overlap(tensors):
            kernel.launch(grid, arguments, launches)
            self._last_work[kernel] = launches.spent - start
            return
        before, known = [ctypes.string_at(*each) for each in tensors], {*launches.hazards}
        given = tuple(_described(x, tensors, kernel.alignment) for x in arguments)
        contents = tuple(hashlib.sha256(each).digest() for each in before)
        key = kernel, tuple(grid), given, contents, launches.raises, frozenset(known)
        if (outcome := self._outcomes.get(key)) and _fits(outcome, launches):
            self._outcomes.move_to_end(key)
            for position, content in outcome.changed.items():
                ctypes.memmove(tensors[position][0], content, len(content))
            launches.hazards |= outcome.hazards
            launches.spent += outcome.work
            return
        forecast = kernel.launch(grid, arguments, launches)
        self._last_work[kernel] = work = launches.spent - start
        if not launches.fault:
            after = enumerate(ctypes.string_at(*each) for each in tensors)
            hazards = {reason: x for reason, x in launches.hazards.items() if reason not in known}
            changed = {n: content for n, content in after if content != before[n]}
            self._keep(key, _Outcome(changed, hazards, work, forecast))

    def _keep(self, key: Hashable, outcome: _Outcome) -> None:
        self._outcomes[key] = outcome
        self._size += outcome.size
        while self._size > _MOST_KEPT and self._outcomes:
            self._size -= self._outcomes.popitem(last=False)[1].size


def _tensors(arguments: Sequence[Any]) -> list[tuple[int, int]]:
    """The address and the size of each tensor that the arguments may reach."""
    spans = (x for x in arguments if isinstance(x, Span))
    return list(dict.fromkeys((x.start, x.end - x.start) for x in spans))


def _overlap(tensors: list[tuple[int, int]]) -> bool:
    return any(sum(one) > other[0] for one, other in itertools.pairwise(sorted(tensors)))


def _described(x: Any, tensors: list[tuple[int, int]], alignment: int) -> Hashable:
    """All that a kernel can tell of an argument, but for its tensor's bytes."""
    if not isinstance(x, Span):
        return repr(x)
    position = tensors.index((x.start, x.end - x.start))
    return x.name, position, x.address - x.start, x.start % alignment


def _fits(outcome: _Outcome, launches: Launches) -> bool:
    """Whether the launch would end within the present limit."""
    limit = launches.seconds
    return launches.spent + outcome.work <= limit and outcome.forecast <= LEEWAY * limit
