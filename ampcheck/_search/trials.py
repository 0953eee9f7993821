"""Gives the kernel one input after another, and keeps each outcome and what it has cost.

A cost is counted and never timed, so that one seed gives one search.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ampcheck._search.space import Changes, Made, Space
from ampcheck._search.subject import Trace

_MOST_ELEMENTS, _MOST_CALLS = 2**19 + 2**16, 1000  # of an input, and of the reference on it
_ELEMENTS_PER_CALL = 2**8  # that cost as much as one call that the reference makes


class Outcome(enum.Enum):
    INVALID = enum.auto()  # the reference or the user's contract does not allow it
    TOO_COSTLY = enum.auto()
    REFUSED = enum.auto()
    PASSED = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class Trial:
    changes: Changes
    outcome: Outcome
    work: float = 0  # the seconds that an interpreter has estimated for it


# The outcome and the work, from a case's name, its input, and its very long axis's length or 0.
Judge = Callable[[str, Made, int], tuple[Outcome, float]]


class Trials:
    def __init__(
        self, space: Space, judge: Judge, effort: float = 1, longest: float = math.inf
    ) -> None:
        """No dimension gets more units than `longest`."""
        self.space, self._judge, self._effort = space, judge, max(effort, 1)
        self._longest = longest
        self.by_name: dict[str, Trial] = {}
        self._traces: dict[str, Trace | None] = {}

    def plain(self, changes: Changes) -> dict[str, Any]:
        """Without the lengths that are the example's anyway."""
        wholes = ((n, x) for n, x in self.space.dimensions.items() if not x.is_part)
        usual = {name for name, each in wholes if changes.get(name) == each.units}
        return {name: value for name, value in changes.items() if name not in usual}

    def known(self, changes: Changes) -> Trial | None:
        name = self.space.name_of(self.plain(changes))
        return self.by_name.get(name) if name else Trial({}, Outcome.PASSED)

    def tried(self, changes: Changes) -> Trial:
        if found := self.known(changes):
            return found
        name, changes = self.space.name_of(own := self.plain(changes)), own
        if not self._is_affordable(changes):
            found = Trial(changes, Outcome.TOO_COSTLY)
        elif made := self.space.made(changes):
            lengths = (self.space.dimensions[x].length_at(changes[x]) for x in self.long(changes))
            found = Trial(changes, *self._judge(name, made, max(lengths, default=0)))
        return self.by_name.setdefault(name, found or Trial(changes, Outcome.INVALID))

    def long(self, changes: Changes) -> list[str]:
        """The dimensions that are far longer than in the example."""
        own = ((name, x) for name, x in self.space.dimensions.items() if name in changes)
        return [name for name, x in own if x.length_at(changes[name]) > max(4 * x.length, 128)]

    def cost(self, changes: Changes) -> float:
        """Of the reference and the judge, in elements."""
        trace = self._trace(changes)
        return self._size(changes) + _ELEMENTS_PER_CALL * trace.calls if trace else math.inf

    def _is_affordable(self, changes: Changes) -> bool:
        """The cost of a long axis may grow with its square, so it is told from two short ones."""
        example, effort = self.space.trace, self._effort
        most = max(_MOST_ELEMENTS, self.space.subject.example.size) * effort
        if self._size(changes) > most or any(
            changes[x] > self._longest for x in self.long(changes)
        ):
            return False
        for name in self.long(changes)[:1]:
            short, long = (self._trace({**changes, name: units}) for units in (16, 32))
            if short and long:
                times = changes[name] / 32
                sizes = ((short.sizes.get(op), size) for op, size in long.sizes.items())
                peaks = [
                    new * times ** round(math.log2(new / old)) for old, new in sizes if old and new
                ]
                calls = long.calls + (long.calls - short.calls) * 2 * (times - 1)
                fits = max(peaks, default=0) <= max([2 * most, *example.sizes.values()])
                fits &= len(long.outputs) == len(short.outputs)  # each output is a row
                return fits and bool(calls <= max(_MOST_CALLS, 2 * example.calls) * effort)
        return True

    def _size(self, changes: Changes) -> int:
        lengths = dict(self.space.sizer.lengths)
        for name, dimension in self.space.dimensions.items():
            lengths |= dimension.lengths(changes[name]) if name in changes else {}
        arrays = self.space.subject.arrays.items()
        return sum(math.prod(lengths[name, at] for at in range(x.ndim)) for name, x in arrays)

    def _trace(self, changes: Changes) -> Trace | None:
        if not (name := self.space.name_of(self.plain(changes))):
            return self.space.trace
        if name not in self._traces:
            given = self.space.sized(changes)
            self._traces[name] = self.space.subject.run(given) if given else None
        return self._traces[name]
