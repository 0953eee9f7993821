"""An integer tensor's role in the reference, and other values for it that are as valid."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._search.domains import Random
from ampcheck._search.subject import Site


class Use(enum.Enum):
    INDEX = "indices or labels"  # each is below the bound
    LENGTH = "lengths"  # each is at most the bound
    COUNTS = "lengths of segments"  # they add up to the bound
    OFFSETS = "offsets"  # from 0 to the bound
    STARTS = "starts of segments"
    ENDS = "ends of segments"
    RUNS = "labels in runs, as of packed sequences"
    NUMBERS = "numbers that the reference computes with, such as positions"
    UNKNOWN = "integers whose range the reference does not show"


SEGMENTS = (Use.COUNTS, Use.OFFSETS, Use.STARTS, Use.ENDS)
_LONG_SEGMENT = 2**12  # on average
_PATTERNS = {
    Use.INDEX: {
        "repeated": "has many repeats",
        "ends": "has the first and the last index",
        "same": "is all the same",
        "shuffled": "has other indices",
    },
    Use.NUMBERS: {"large": "has large values", "shuffled": "is in another order"},
    Use.RUNS: {"ragged": "has ragged runs"},
    Use.LENGTH: {
        "ragged": "has ragged lengths",
        "ends": "has the lengths 1 and the longest",
        "empty": "has a length of 0",
    },
    **{
        use: {
            "ragged": "has ragged segments",
            "single": "has segments of 1",
            "empty": "has an empty segment",
        }
        for use in SEGMENTS
    },
}


@dataclass(frozen=True)
class Role:
    use: Use
    example: Array
    bounds: tuple[tuple[Site, ...], ...] = ()  # the bound is the least of these products of lengths
    bound: int = 0  # in the example
    special: tuple[int, ...] = ()  # the values that the reference tests for, such as -100
    distinct: int = 0  # along how many of the last axes no value may repeat
    is_sorted: bool = False
    is_certain: bool = False  # whether each of the bounds is an axis that the values point into

    @property
    def patterns(self) -> dict[str, str]:
        """Their names and words."""
        found = dict(_PATTERNS.get(self.use, {}))
        if self.distinct == self.example.ndim or self.example.size < 2:
            found = {name: x for name, x in found.items() if name not in ("repeated", "same")}
        if self.use is Use.OFFSETS and not self.bounds:
            found = {"long": "has long segments", **found}
        some = {f"some{value:+}": f"has some {value}" for value in self.special}
        every = {f"all{value:+}": f"is all {value}" for value in self.special}
        return some | dict([*found.items()][:2]) | every | found

    def bound_at(self, lengths: Mapping[Site, int]) -> int:
        return min(
            (math.prod(map(lengths.__getitem__, x)) for x in self.bounds), default=self.bound
        )

    def sizes(self, x: Array, bound: int) -> Array:
        """The lengths that these values stand for."""
        edges = {Use.OFFSETS: x, Use.STARTS: np.r_[x.ravel(), bound], Use.ENDS: np.r_[0, x.ravel()]}
        return np.diff(edges[self.use]) if self.use in edges else x

    def values(self, shape: Shape, bound: int, pattern: str | None, random: Random) -> Array | None:
        """None if there are none. Without a pattern, they are most like the example's."""
        if (shape, bound, pattern) == (self.example.shape, self.bound, None):
            return self.example
        if 0 in shape or not bound:
            return (
                np.zeros(shape, self.example.dtype)
                if 0 in shape and self.use not in SEGMENTS
                else None
            )
        if pattern == "long":
            bound *= -(-_LONG_SEGMENT * shape[0] // bound)
        makers = {Use.INDEX: self._indices, Use.RUNS: self._runs, Use.NUMBERS: self._numbers}
        make = self._segments if self.use in SEGMENTS else makers.get(self.use, self._lengths)
        found = make(shape, bound, pattern, random)
        fits = found is not None and found.max() <= np.iinfo(self.example.dtype).max
        return np.asarray(found).astype(self.example.dtype) if fits else None

    def _numbers(self, shape: Shape, _: int, pattern: str | None, random: Random) -> Array:
        found = np.resize(self.example, shape).astype(np.int64)
        if pattern == "shuffled":
            return random.permuted(found, axis=-1) if shape else found
        return np.asarray(found + 70_000 * (pattern == "large"))

    def _runs(self, shape: Shape, _: int, pattern: str | None, random: Random) -> Array:
        """Each row counts up from the example's first label. Padding lies at its end."""
        places = np.arange(shape[-1]) / shape[-1]
        edges = np.arange(1, self.bound) / self.bound
        if pattern == "ragged":
            edges = random.random((*shape[:-1], 1, self.bound - 1))
        found = np.broadcast_to((places[:, None] >= edges).sum(-1), shape) + self.example.flat[0]
        padded = {"some-1": 0.8, "all-1": 0}.get(pattern or "", 1)
        return np.where(places < padded, found, -1)

    def _lengths(self, shape: Shape, bound: int, pattern: str | None, random: Random) -> Array:
        found = np.resize(self.example, shape).astype(np.int64)
        if self.use is Use.UNKNOWN:  # they may be lengths, which a slice would cut without a word
            return np.minimum(found, bound)
        if not pattern:
            return -(-found * bound // self.bound)
        found = np.asarray(random.integers(1, bound + 1, shape))
        if pattern == "ends":
            found.flat[-1], found.flat[0] = bound, 1
        elif pattern == "empty":
            found.flat[found.size // 2] = 0
        return found

    def _segments(
        self, shape: Shape, bound: int, pattern: str | None, random: Random
    ) -> Array | None:
        count = shape[0] - (self.use is Use.OFFSETS)
        filled = count - (pattern == "empty")
        if not 0 < filled <= bound:
            return None
        shares = np.resize(self.sizes(self.example, self.bound), filled) + 1e-3
        if pattern:
            shares = random.uniform(0.1, 1, filled) ** 2
        if pattern == "single":
            shares[np.arange(filled) != filled // 2] = 0
        ends = np.rint(np.cumsum(shares) / shares.sum() * (bound - filled)) + np.arange(filled) + 1
        edges = np.r_[0, ends]
        if pattern == "empty":
            edges = np.insert(edges, count // 2, edges[count // 2])
        forms = {Use.OFFSETS: edges, Use.STARTS: edges[:-1], Use.ENDS: edges[1:]}
        return np.asarray(forms.get(self.use, np.diff(edges)))

    def _indices(
        self, shape: Shape, bound: int, pattern: str | None, random: Random
    ) -> Array | None:
        size, old = math.prod(shape), self.example.ravel()
        is_unique = self.distinct or (
            not pattern and len(np.unique(old)) == old.size and size <= bound
        )
        width = (
            math.prod(shape[len(shape) - self.distinct :])
            if self.distinct
            else size
            if is_unique
            else 1
        )
        if width > bound:
            return None
        # The first of each row is random, and the others lie at distinct distances from it.
        found = random.integers(bound, size=(size // width, 1)) + random.choice(bound, width, False)
        found = random.permuted(found % bound, axis=1)
        if pattern in ("same", "repeated"):
            found = found[
                random.integers(min(len(found), 1 if pattern == "same" else 3), size=len(found))
            ]
        elif pattern == "ends":
            for at, end in ((-1, 0), (0, bound - 1)):
                row = found[at]
                row[row == end], row[at] = row[at], end
        found = np.sort(found, None) if self.is_sorted else found.ravel()
        kept = [value for value in self.special if value in old and not 0 <= value < self.bound]
        if pattern and pattern.startswith(("some", "all")):
            is_all = pattern.startswith("all")
            found[
                slice(None)
                if is_all
                else slice(size * 2 // 3, None)
                if self.is_sorted
                else slice(size > 1, None, 3)
            ] = int(pattern.lstrip("someal"))
        elif kept and not pattern:
            found[np.resize(old == kept[0], size) & (np.arange(size) > 0)] = kept[0]
        return found.reshape(shape)
