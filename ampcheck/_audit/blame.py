"""Finds the line whose rounding causes most of an error, by switching roundings on in halves."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from ampcheck._exact import Line, Rounding, Way
from ampcheck._formats import FP16, FP32, Array
from ampcheck._judge.logic import Difference
from ampcheck._oracle.evidence import TwinRuns
from ampcheck._results import Finding, Reason

_VERBS = {
    Way.CASTS: "rounds to",
    Way.COMPUTES: "computes in",
    Way.MULTIPLIES: "multiplies in",
    Way.ACCUMULATES: "accumulates in",
}
_LEAST_SHARE = 0.25  # of what the lines add to the reference's error, for one to stand out
_LEAST_NAMED = 0.05  # of the whole error
_NOTICEABLE = 1.1  # times a sound kernel's squared error. With less, a few elements were flagged
_WORST = 8  # such elements
_BY_CHANCE = 5  # standard deviations of the overlap of two errors that are unrelated

Run = Callable[[frozenset[Line]], Array]  # the tensor, if these lines round and no others


@dataclass(frozen=True)
class _Gauge:
    """Squared errors, which add up. That of the result's own rounding is nobody's fault."""

    difference: Difference
    weights: Array | float = 1.0

    @classmethod
    def of(cls, difference: Difference) -> "_Gauge":
        """Of the whole tensor, or of its worst elements if the whole is as exact as is sound."""
        whole, written = cls(difference), difference.written
        sound = whole.ideal + norm(difference.references_error) ** 2
        if whole.squared(written) > _NOTICEABLE * sound:
            return whole
        budget = next(difference.evidence.budgets(TwinRuns()))
        weights = np.nan_to_num(1 / (budget.ulp + budget.error))
        weights[np.argsort(np.abs(difference.rounded_error(written)) * weights)[:-_WORST]] = 0
        return cls(difference, weights)

    def squared(self, values: Array) -> float:
        return float(norm(self.weights * self.difference.rounded_error(values)) ** 2)

    def excess(self, values: Array) -> float:
        return max(self.squared(values) - self.ideal, 0)

    def shared(self, values: Array) -> float:
        """The part that comes from roundings which the reference makes too."""
        own, theirs = self.difference.rounded_error(values), self.difference.references_error
        overlap = 0 if self.is_local else float(np.vdot(own, theirs))
        return overlap if overlap > _BY_CHANCE * norm(own) * norm(theirs) / own.size**0.5 else 0

    @property
    def is_local(self) -> bool:
        return bool(np.ndim(self.weights))

    @functools.cached_property
    def ideal(self) -> float:
        return self.squared(self.difference.wide)


def blame(difference: Difference, roundings: Mapping[Line, Rounding], run: Run) -> Finding | None:
    """The note that names the line, if one stands out."""
    gauge = _Gauge.of(difference)
    if not (roundings and (total := gauge.excess(difference.written))):
        return None
    # A rounding that the reference makes too is not why the kernel was flagged, unless all are so.
    has_own = gauge.shared(difference.written) < (1 - _LEAST_NAMED) * total

    def own_error_of(lines: list[Line]) -> float:
        values = run(frozenset(lines))
        return max(gauge.excess(values) - has_own * gauge.shared(values), 0)

    if not (line := _bisected(roundings, own_error_of, total)):
        return None
    # What no line causes by itself, as inside one of PyTorch's ops, is left too.
    alone, others = (gauge.excess(run(frozenset(x))) for x in ([line], roundings.keys() - {line}))
    left = max(others, total - alone)
    if (share := 1 - left / total) < _LEAST_NAMED:
        return None
    (fmt, way), size = roundings[line], norm(gauge.weights * difference.exact)
    range_of = fmt if fmt == FP16 else FP32  # bf16 and TF32 have the same
    does = f"{_VERBS[way]} {fmt.name}"
    return Finding.of(
        Reason.ROUNDING_LINE,
        at=str(line),
        does=f"leaves the range of {range_of.name}" if difference.overflows else does,
        share=share,
        left=math.sqrt(left + gauge.ideal) / float(size or 1),
        is_local=gauge.is_local,
    )


def _bisected(
    roundings: Mapping[Line, Rounding], error_of: Callable[[list[Line]], float], error: float
) -> Line | None:
    """A line that causes most of the error is always in the half that causes more."""
    lines, elsewhere = sorted(roundings, key=lambda x: (roundings[x].format == FP32, x)), 0.0
    while len(lines) > 1:
        narrow = sum(roundings[each].format != FP32 for each in lines)
        cut = narrow if 0 < narrow < len(lines) else len(lines) // 2
        first = error_of(lines[:cut])
        second = error_of(lines[cut:]) if 2 * first < error else 0
        lines, error = (lines[:cut], first) if first >= second else (lines[cut:], second)
        elsewhere += min(first, second)
        if error <= _LEAST_SHARE * (error + elsewhere):
            return None
    return lines[0]
