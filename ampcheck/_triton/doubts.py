"""Values that a GPU may hold otherwise, such as those of memory that nothing wrote.

Beside such a value go others that it might have, and each operation is carried out on them all.
Where the results agree, as after `tl.where` has discarded the lanes, the doubt ends. So no
operation needs a rule of its own, and a doubt that lasts is a true dependence.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from ampcheck._results import Reason
from ampcheck._triton import Function
from ampcheck._triton.casts import DType, unsigned


@dataclass(frozen=True)
class Doubt:
    """One other value of what an operation gave."""

    key: Hashable
    reason: Reason = field(compare=False)
    said: str = field(compare=False)  # of its origin
    loaded: tuple[Any, Any] | None = field(default=None, compare=False)  # pointers and values

    def is_put_back(self, pointers: Any, x: Any) -> Any:
        """The lanes of a store that only return what was loaded to where it was."""
        if not self.loaded or (self.loaded[1].shape, self.loaded[1].dtype) != (x.shape, x.dtype):
            return np.False_
        return (self.loaded[0] == pointers) & ~differs(self.loaded[1], x)


@dataclass(frozen=True)
class Doubtful:
    actual: Any
    others: dict[Doubt, Any]


def actual(x: Any) -> Any:
    return x.actual if type(x) is Doubtful else x


def under(doubt: Doubt, x: Any) -> Any:
    return x.others.get(doubt, x.actual) if type(x) is Doubtful else x


def doubts_of(*xs: Any) -> list[Doubt]:
    return list(dict.fromkeys(each for x in xs if type(x) is Doubtful for each in x.others))


def differs(x: Any, y: Any) -> Any:
    return unsigned(x) != unsigned(y)


def with_others(x: Any, others: Iterable[tuple[Doubt, Any]]) -> Any:
    """The value, doubtful if it was or if any of these differs from it."""
    known = x.others if type(x) is Doubtful else {}
    found = {doubt: each for doubt, each in others if differs(each, actual(x)).any()}
    return Doubtful(actual(x), known | found) if found else x


def unknown(x: Any, lanes: Any, key: Hashable, said: str, pointers: Any) -> Any:
    """A loaded value, of which nothing wrote these lanes."""
    others = []
    for n, guess in enumerate(_guesses(actual(x).dtype)):
        other = np.where(lanes, guess, actual(x))
        loaded = None if pointers is None else (pointers, other)
        others.append((Doubt((key, n), Reason.READ_UNWRITTEN, said, loaded), other))
    return with_others(x, others)


def across(function: Function, *xs: Any) -> Any:
    """The function's result, or its results, on operands that may be doubtful."""
    found = function(*map(actual, xs))
    others = {doubt: function(*(under(doubt, x) for x in xs)) for doubt in doubts_of(*xs)}
    if type(found) not in (list, tuple):
        return with_others(found, others.items())
    return [
        with_others(x, ((doubt, each[n]) for doubt, each in others.items()))
        for n, x in enumerate(found)
    ]


def _guesses(dtype: DType) -> Any:
    """They lie on both sides of any threshold."""
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype) if dtype.kind == "i" else ml_dtypes.finfo(dtype)
    return np.array([0, 1, limits.min, limits.max], dtype)
