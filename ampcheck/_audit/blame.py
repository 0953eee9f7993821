"""Finds the line whose rounding causes most of an error, by switching roundings on in halves."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ampcheck._errors import shown_path
from ampcheck._exact import Line, Rounding, Way
from ampcheck._formats import FP32, Array
from ampcheck._judge.logic import Difference
from ampcheck._results import Finding, Reason

_VERBS = {
    Way.CASTS: "rounds to",
    Way.COMPUTES: "computes in",
    Way.MULTIPLIES: "multiplies in",
    Way.ACCUMULATES: "accumulates in",
}
_LEAST_SHARE = 0.25  # of what the lines add to the reference's error, for one to stand out
_LEAST_NAMED = 0.05  # of the whole error
_LEAST_EXCESS = 0.01  # beside the result's own rounding. Less is not what a finding is about

Run = Callable[[frozenset[Line]], Array]  # the tensor, if these lines round and no others


def shown(line: Line) -> str:
    return f"{shown_path(Path(line.file))}:{line.number}"


def blame(difference: Difference, roundings: Mapping[Line, Rounding], run: Run) -> Finding | None:
    """The note that names the line, if one stands out.

    Independent errors add up as squares. That of the result's own rounding is nobody's fault, and
    a rounding that the reference makes too is not why the kernel was flagged.
    """
    ideal = difference.squared_error(difference.wide)
    total = difference.squared_error(difference.written) - ideal
    if not (roundings and total > _LEAST_EXCESS * ideal):
        return None
    has_own = difference.shared_error(difference.written) < (1 - _LEAST_NAMED) * total

    def error_of(lines: Iterable[Line]) -> float:
        return max(difference.squared_error(run(frozenset(lines))) - ideal, 0)

    def own_error_of(lines: list[Line]) -> float:
        return max(error_of(lines) - has_own * difference.shared_error(run(frozenset(lines))), 0)

    lines = sorted(roundings, key=lambda x: (roundings[x].format is FP32, x))
    error, elsewhere = total, 0.0
    while len(lines) > 1:
        narrow = sum(roundings[each].format is not FP32 for each in lines)
        cut = narrow if 0 < narrow < len(lines) else len(lines) // 2
        first = own_error_of(lines[:cut])
        second = own_error_of(lines[cut:]) if 2 * first < error else 0
        lines, error = (lines[:cut], first) if first >= second else (lines[cut:], second)
        elsewhere += min(first, second)
        if error <= _LEAST_SHARE * (error + elsewhere):
            return None
    # What no line causes by itself, as inside one of PyTorch's ops, is left too.
    (line,), left = lines, max(error_of(roundings.keys() - lines), total - error_of(lines))
    if (share := 1 - left / total) < _LEAST_NAMED:
        return None
    (fmt, way), size = roundings[line], float((difference.exact**2).sum())
    return Finding.of(
        Reason.ROUNDING_LINE,
        at=shown(line),
        does=f"{'leaves the range of' if difference.overflows else _VERBS[way]} {fmt.name}",
        share=share,
        left=math.sqrt((left + ideal) / (size or 1)),
    )
