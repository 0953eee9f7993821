"""A factor: one thing to vary beside the dimensions, and how it changes a draft of an input."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ampcheck._search.sizing import Sizer
from ampcheck._search.subject import Input, Site, Trace
from ampcheck._search.values import WITH_OPTIONS


class Sort(enum.Enum):
    OPTION = enum.auto()
    LEFT_OUT = enum.auto()
    ADDED = enum.auto()
    FULL = enum.auto()
    INTEGERS = enum.auto()
    VALUES = enum.auto()
    RANK = enum.auto()
    LAYOUT = enum.auto()


@dataclass
class Draft:
    """An input that is being put together."""

    lengths: dict[Site, int] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)  # of integers
    options: dict[str, Any] = field(default_factory=dict)
    steps: list[Callable[[Input], Input | None]] = field(default_factory=list)  # once it is sized
    has_gradients: bool = True
    values: set[str] = field(default_factory=set)  # the names of the patterns of floats

    def made(self, sizer: Sizer) -> Input | None:
        if given := sizer.sized(self.lengths, self.patterns, self.options):
            arrays = {name: x for name, x in given.arrays.items() if name not in self.options}
            given = replace(given, arrays=arrays)
        for step in self.steps:
            given = given and step(given)
        return given

    def traced(self, sizer: Sizer) -> Trace | None:
        return sizer.subject.run(given) if (given := self.made(sizer)) else None


@dataclass(frozen=True)
class Factor:
    sort: Sort
    arguments: tuple[str, ...]
    values: Mapping[Any, str]  # each with what is then true, in words
    apply: Callable[[Draft, Any], object]

    @property
    def alone(self) -> list[Any]:
        """The values that are worth trying with no other change."""
        known = WITH_OPTIONS if self.sort is Sort.VALUES else ()
        return [x for x in self.values if x not in known and self.sort is not Sort.LAYOUT]

    @property
    def is_guess(self) -> bool:
        """Whether nothing says that the kernel takes it, so that a refusal is no news."""
        return self.sort in (Sort.LEFT_OUT, Sort.ADDED, Sort.RANK, Sort.LAYOUT)


Setter = Callable[[Draft, Any], None]
Named = Iterator[tuple[str, Factor]]
