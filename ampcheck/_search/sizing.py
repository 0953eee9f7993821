"""Makes the example's tensors in other sizes, with integers that fit those."""

import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._search.domains import Random
from ampcheck._search.integers import SEGMENTS, Role, Use
from ampcheck._search.resizing import resized
from ampcheck._search.roles import roles_of
from ampcheck._search.subject import Input, Site, Subject, Trace, is_same

_TUNING = re.compile("block|tile|chunk|warp|stage|split", re.IGNORECASE)


class Sizer:
    def __init__(self, subject: Subject, trace: Trace, seed: int) -> None:
        self.subject, self.trace, self._seed = subject, trace, seed % 2**64
        scalars = {name: x for name, x in subject.scalars.items() if type(x.value) is int}
        self.lengths: dict[Site, int] = {
            (name, axis): size
            for name, x in subject.arrays.items()
            for axis, size in enumerate(x.shape)
        } | {(name, None): x.value for name, x in scalars.items()}
        self.roles: dict[str, Role] = roles_of(subject, trace, self.lengths)
        # Only the kernel reads these, so the reference cannot tell which values are valid.
        self.unread = {
            name for name, x in scalars.items() if x.is_argument and self._is_ignored(name)
        }
        self.derived = {name: source for name in scalars if (source := self._source(name))}

    def _is_ignored(self, name: str) -> bool:
        value = self.subject.scalars[name].value
        others = (Input(self.subject.arrays, {name: x}) for x in (value // 2, value + 1))
        return all(is_same(self.subject.run(each), self.trace) for each in others)

    def _source(self, name: str) -> str | None:
        """The tensor that an integer follows: as its longest segment, or as its size."""
        value, is_unread = self.lengths[name, None], name in self.unread
        if not self.subject.scalars[name].is_argument or self.is_tuning(name):
            return None
        for source, role in self.roles.items():
            if role.use in (*SEGMENTS, Use.LENGTH) and value > 1:
                longest = role.sizes(role.example, role.bound).max()
                if (is_unread and value >= longest and "max" in name) or (
                    value == longest and (is_unread or "max" in name)
                ):
                    return source
        sized = (n for n, x in self.subject.arrays.items() if x.size == value not in x.shape)
        return next(sized, None) if is_unread else None

    def is_tuning(self, name: str) -> bool:
        return name in self.unread and bool(_TUNING.search(name))

    def random(self, *key: object) -> Random:
        """A stream for each tensor, so that one change leaves the others' values alone."""
        return np.random.default_rng([self._seed, zlib.crc32(repr(key).encode())])

    def sized(
        self,
        changed: Mapping[Site, int],
        patterns: Mapping[str, str] = {},
        options: Mapping[str, Any] = {},
    ) -> Input | None:
        """None if there is no such input."""
        numbers: dict[Site, int] = {
            (n, None): x for n, x in options.items() if type(x) is int and (n, None) in self.lengths
        }
        lengths, arrays = {**self.lengths, **changed, **numbers}, {}
        for name, x in self.subject.arrays.items():
            shape = tuple(lengths[name, axis] for axis in range(x.ndim))
            if (found := self._values(name, shape, lengths, patterns.get(name))) is None:
                return None
            arrays[name] = found
        if not all(self._orders(arrays, lengths)):
            return None
        scalars = {name: length for (name, axis), length in changed.items() if axis is None}
        for name, source in self.derived.items():
            scalars[name] = arrays[source].size
            if (role := self.roles.get(source)) and role.use is not Use.INDEX:
                old, new = (
                    role.sizes(role.example, role.bound),
                    self._sizes(source, arrays, lengths),
                )
                is_limit = self.lengths[name, None] > old.max()
                scalars[name] = int(max(new.max(initial=0), self.lengths[name, None] * is_limit))
        return Input(arrays, scalars | dict(options))

    def _values(
        self, name: str, shape: tuple[int, ...], lengths: Mapping[Site, int], pattern: str | None
    ) -> Array | None:
        x = self.subject.arrays[name]
        if not (role := self.roles.get(name)):
            return resized(x, shape, self.subject.domains.get(name), self.random(name))
        bound = role.bound_at(lengths)
        if name in self.subject.fixed:
            fits = bound == role.bound or (role.use not in SEGMENTS and x.max() < bound)
            return x if fits else None
        # Tensors that are equal in the example stay so, as the offsets of queries and keys do.
        return role.values(shape, bound, pattern, self.random(x.tobytes(), pattern))

    def _sizes(self, name: str, arrays: Mapping[str, Array], lengths: Mapping[Site, int]) -> Array:
        return self.roles[name].sizes(arrays[name], self.roles[name].bound_at(lengths))

    def _orders(self, arrays: Mapping[str, Array], lengths: Mapping[Site, int]) -> Iterator[bool]:
        """For lengths that are at most some others in the example, whether they still are."""
        names = [name for name, role in self.roles.items() if role.use in (*SEGMENTS, Use.LENGTH)]
        for pair in itertools.permutations(names, 2):
            old = [self._sizes(name, self.subject.arrays, self.lengths) for name in pair]
            new = [self._sizes(name, arrays, lengths) for name in pair]
            if old[0].shape == old[1].shape and new[0].shape == new[1].shape:
                yield bool((old[0] > old[1]).any() or (new[0] <= new[1]).all())
