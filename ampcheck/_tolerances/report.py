"""The assertions by line, loosest first: as JSON and as a table."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ampcheck._errors import printable
from ampcheck._reports.text import counted
from ampcheck._results import grouped
from ampcheck._results.file import dumps

FORMAT = 1
_MOST_LINES = 25


@dataclass(frozen=True)
class Line:
    """An assertion. Each figure is that of its loosest call."""

    file: str
    line: int
    test: str  # in which it detects least
    calls: int
    detects: float
    slack: float
    accepts_zeros: bool
    calls_accepting_zeros: int
    calls_expecting_zeros: int

    @classmethod
    def of_call(cls, accepts_zeros: bool, expects_zeros: bool, **rest: Any) -> "Line":
        return cls(
            calls=1,
            accepts_zeros=accepts_zeros,
            calls_accepting_zeros=int(accepts_zeros),
            calls_expecting_zeros=int(expects_zeros),
            **rest,
        )


def by_line(parts: Iterable[Line]) -> list[Line]:
    lines = map(_joined, grouped(parts, lambda each: (each.file, each.line)).values())
    return sorted(lines, key=lambda x: (not x.accepts_zeros, -x.detects, -x.slack, x.file, x.line))


def _joined(parts: list[Line]) -> Line:
    loosest = min(parts, key=lambda each: (-each.detects, each.test))
    return Line(
        loosest.file,
        loosest.line,
        loosest.test,
        sum(each.calls for each in parts),
        loosest.detects,
        max(each.slack for each in parts),
        any(each.accepts_zeros for each in parts),
        sum(each.calls_accepting_zeros for each in parts),
        sum(each.calls_expecting_zeros for each in parts),
    )


def to_json(lines: list[Line], unmeasured: int, is_complete: bool) -> str:
    head = f'"format": {FORMAT}, "complete": {dumps(is_complete)}, "unmeasured": {unmeasured}'
    return "{" + head + ', "assertions": [\n' + ",\n".join(map(dumps, lines)) + "\n]}\n"


def table(lines: list[Line], unmeasured: int, in_full: bool) -> Iterator[str]:
    if lines:
        yield f"{'detects':>8} {'slack':>8} {'calls':>6}  assertion"
    for each in lines if in_full else lines[:_MOST_LINES]:
        figures = f"{_percent(each.detects):>8} {_times(each.slack):>8} {each.calls:>6,}"
        yield printable(f"{figures}  {each.file}:{each.line}{_on_zeros(each)}")
    if not in_full and lines[_MOST_LINES:]:
        yield f"... and {len(lines) - _MOST_LINES:,} tighter ones, which -v shows."
    if lines:
        blind = sum(each.calls_accepting_zeros > each.calls_expecting_zeros for each in lines)
        yield f"{counted(len(lines), 'assertion')}, of which {blind:,} would let zeros pass."
        yield "detects: the least relative error in the whole result that the assertion rejects."
        yield "slack: how many times larger the error that it saw could have been."
    else:
        yield "No test called assert_close, allclose or isclose of PyTorch or NumPy."
    if unmeasured:
        yield f"{counted(unmeasured, 'call')} could not be measured."


def _on_zeros(line: Line) -> str:
    def share(count: int) -> str:
        return f" in {count:,} of the calls" * (count < line.calls)

    blind, due = line.calls_accepting_zeros - line.calls_expecting_zeros, line.calls_expecting_zeros
    notes = [f"zeros would pass{share(blind)}"] * bool(blind)
    notes += [f"it expects zeros{share(due)}"] * bool(due)
    return f"  ({'; '.join(notes)})" * bool(notes)


def _percent(share: float) -> str:
    return "nothing" if math.isinf(share) else f"{_rounded(100 * share)}%" if share else "any"


def _times(slack: float) -> str:
    return "no error" if math.isinf(slack) else f"{_rounded(slack)}x"


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"
