"""A finding: one thing that a check saw, as data. `wording.py` puts it into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ampcheck._errors import RemoteTraceback
from ampcheck._results.reasons import Reason


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float


@dataclass(frozen=True)
class Picture:
    """A tensor as a grid of cells, with a hexadecimal digit for the worst element of each.

    A digit d says that it used at most 2^(d - 4) of its budget. `e` has no limit, and `f` is NaN
    or inf.
    """

    shape: tuple[int, ...]
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Span:
    """The part of one axis of a tensor that holds a fault."""

    axis: int
    name: str | None  # of one step along it, such as "row" or "head"
    ranges: tuple[tuple[int, int], ...]  # the first and the last index of each
    step: int = 1  # between the indices of a range


@dataclass(frozen=True)
class Finding:
    reason: Reason  # it carries the status
    facts: Mapping[str, Any] = field(default_factory=dict)  # figures and names, as JSON holds them
    region: tuple[Span, ...] = ()  # the axes along which the fault is confined, the last one first
    said: str | None = None  # in place of the reason's sentence: a backend's words, or a file's
    cause: str | None = None  # the part of `said` by which a baseline knows this fault again
    raised: Any = field(default=None, compare=False)  # an exception, which no file keeps

    @classmethod
    def of(cls, reason: Reason, /, said: str | None = None, **facts: Any) -> "Finding":
        return cls(reason, facts, said=said)

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the exception's traceback as text, since not all can be pickled."""
        return vars(self) | {"raised": self.raised and RemoteTraceback.of(self.raised)}


def region_of(
    ranges: Mapping[int, Sequence[range]], rank: int, leading_axes: Sequence[str] = ()
) -> tuple[Span, ...]:
    """The region with these ranges by axis. `leading_axes` names those before the rows."""
    names = ("element",) if rank == 1 else ("column", "row", *leading_axes)
    by_axis = dict(zip(reversed(range(rank)), names, strict=False))
    return tuple(
        Span(axis, by_axis.get(axis), tuple((x[0], x[-1]) for x in spans), spans[0].step)
        for axis, spans in sorted(ranges.items(), reverse=True)
    )
