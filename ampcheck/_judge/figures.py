"""What the judge measures in a block of a tensor. The blocks' figures add up to the tensor's."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._judge.patterns import Compared
from ampcheck._judge.pool import Pool
from ampcheck._judge.squares import Squares
from ampcheck._results import Element
from ampcheck._results.reasons import Reason, severity_of

SHOWN_ELEMENTS = 5  # of a finding


@dataclass(frozen=True)
class WorstElement:
    badness: float
    element: Element
    reason: Reason | None


@dataclass(frozen=True)
class Misses:
    """The elements that need the gravest reason. If none needs one, just the worst element."""

    reason: Reason | None = None
    worst: tuple[WorstElement, ...] = ()
    count: int = 0
    first: Shape = ()  # the corners of the box around them
    last: Shape = ()

    def __add__(self, other: "Misses") -> "Misses":
        if severity_of(self.reason) != severity_of(other.reason):
            return max(self, other, key=lambda each: severity_of(each.reason))
        worst = sorted(self.worst + other.worst, key=lambda c: (-c.badness, c.element.index))
        return Misses(
            worst[0].reason if worst else None,
            tuple(worst[:SHOWN_ELEMENTS]),
            self.count + other.count,
            tuple(map(min, self.first, other.first)),
            tuple(map(max, self.last, other.last)),
        )


@dataclass(frozen=True)
class Figures:
    judged: int = 0
    unjudged: int = 0
    blind: int = 0
    outside: int = 0
    unbounded: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: float | None = None
    budget_used: float | None = None
    finite_budget_used: float | None = None
    misses: Misses = Misses()
    rounds: bool = False  # whether some element may have an error before its last rounding
    exempts: bool = False  # whether some element is another right answer, or is not pooled
    rests_on_twins: bool = False  # whether the elements' budgets come from the twins' runs
    zeros_pass: bool = True  # element by element
    # The least relative errors, upward and downward, that put some element over its budget.
    too_high: float = math.inf
    too_low: float = math.inf
    truncation: float = 0.0  # the share that tensor cores would lose
    profile: tuple[tuple[float, float], ...] = ()
    error_map: Array | None = field(default=None, compare=False)
    squares: Squares | None = None  # None for bool and integers
    # One for each tier of twins, from the sound ones. None where the budgets are the sharper check.
    pools: tuple[Pool, ...] = ()
    compared: Compared | None = None  # only for the words on a tensor that is judged in one block

    @property
    def pool(self) -> Pool | None:
        return self.pools[0] if self.pools else None

    def __add__(self, other: "Figures") -> "Figures":
        def combined(name: str) -> object:
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine is None or theirs is None:
                return theirs if mine is None else mine
            return _COMBINE[name](mine, theirs) if name in _COMBINE else mine + theirs

        return Figures(**{name: combined(name) for name in vars(self)})  # type: ignore[arg-type]


_LARGEST = "max_abs max_rel max_ulp budget_used finite_budget_used truncation"
_ANY = "rounds exempts rests_on_twins"
_SMALLEST = "zeros_pass too_high too_low"
_COMBINE: dict[str, Callable[[Any, Any], object]] = {
    **dict.fromkeys(f"{_LARGEST} {_ANY}".split(), max),
    **dict.fromkeys(_SMALLEST.split(), min),
    "error_map": np.maximum,
    "pools": lambda one, other: tuple(map(operator.add, one, other)) or one or other,
}
