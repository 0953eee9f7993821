"""Learns what the reference does with each integer tensor, by giving it other values."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ampcheck._formats import Array
from ampcheck._search.integers import SEGMENTS, Role, Use
from ampcheck._search.subject import Input, Site, Subject, Trace, is_integer, is_same

_MOST_TENSORS = 8  # that are probed
_LARGEST_BOUND = 2**20
_USUAL_SENTINELS = (-1, -100)
_STORES = ("__setitem__", "index_put", "index_copy", "scatter", "put")

Bounds = dict[int, list[tuple[Site, ...]]]  # by value, the products of lengths that have it


def roles_of(subject: Subject, trace: Trace, lengths: Mapping[Site, int]) -> dict[str, Role]:
    """For each tensor of integers that may point into another. Those of one byte are data."""
    names = [n for n, x in subject.arrays.items() if is_integer(x) and x.itemsize > 1 and x.size]
    found: dict[str, Role] = {}
    for name in names:
        x, bounds = subject.arrays[name], _bounds(subject, name, lengths)
        role = None
        if len(found) < _MOST_TENSORS and name not in subject.unread:
            role = (
                _segments(subject, trace, name, bounds)
                or (prober := _Prober(subject, trace, name, bounds)).role()
                or prober.labels()
            )
        steps = np.diff(x.ravel().astype(np.int64))
        if not role and x.ndim == 1 and len(x) > 2 and x[0] == 0 and (steps > 1).all():
            role = Role(Use.OFFSETS, x, bound=int(x[-1]))  # into nothing that the call is given
        fitting = [bound for bound in bounds if bound >= x.max()]
        if not role and fitting and x.min() >= 0 and x.ndim < 2:
            role = _role(Use.UNKNOWN, x, bounds, fitting[0])
        if role:
            found[name] = _narrowed(subject, name, role)
    return found


def _narrowed(subject: Subject, name: str, role: Role) -> Role:
    """Without the axes that have the bound's length by chance, which small values use fully."""
    x, axes = (
        role.example,
        [each[0] for each in role.bounds if each[0][1] is not None and not each[1:]],
    )
    if role.use is Use.UNKNOWN or len(role.bounds) < 2 or role.bound < 2 or len(axes) > 8:
        return role
    small = x * (role.use in SEGMENTS) // 2 + (role.use in (Use.LENGTH, Use.COUNTS, Use.ENDS))
    given = subject.example.but(name, small.astype(x.dtype))
    if not (trace := subject.run(given)):
        return role
    found = [(site,) for site in axes if not subject.uses_last(given, trace, site)]
    numbers = [each for each in role.bounds if each[0][1] is None and not each[1:]]
    return replace(role, bounds=(*found, *numbers), is_certain=True) if found else role


def _role(use: Use, x: Array, bounds: Bounds, bound: int) -> Role:
    return Role(use, x, tuple(bounds[bound]), bound)


def _bounds(subject: Subject, name: str, lengths: Mapping[Site, int]) -> Bounds:
    """Each length, and the products of two that count the slots of a paged cache."""
    sites = [site for site in lengths if site[0] != name and lengths[site] > 0][:64]
    products: list[tuple[Site, ...]] = [(site,) for site in sites]
    for one, other in itertools.permutations(sites, 2):
        is_flattened = one[0] == other[0] and one[1] == 0
        x = subject.arrays.get(one[0])
        is_table = (
            x is not None and is_integer(x) and one[1] == x.ndim - 1 > 0 and one[0] != other[0]
        )
        if (is_flattened or is_table) and lengths[other] > 1:
            products.append((one, other))
    found = defaultdict(list)
    for each in products:
        found[math.prod(map(lengths.__getitem__, each))].append(each)
    most = min(_LARGEST_BOUND, np.iinfo(subject.arrays[name].dtype).max // 4)
    return {value: found[value] for value in sorted(found) if value <= most}


def _segments(subject: Subject, trace: Trace, name: str, bounds: Bounds) -> Role | None:
    x = subject.arrays[name].astype(np.int64)
    if x.ndim != 1 or len(x) < 2 or x.min() < 0:
        return None
    axes: Bounds = {
        n: [x for x in each if len(x) == 1 and x[0][1] is not None] for n, each in bounds.items()
    }

    def role(use: Use, total: int) -> Role | None:
        return _role(use, subject.arrays[name], axes, total) if axes.get(total) else None

    def ends_there(site: Site) -> bool:
        """Whether the last segment reaches the end of this axis, and no longer if it is shorter."""
        shorter = subject.example.but(
            name, (x - (np.arange(len(x)) == len(x) - 1)).astype(subject.arrays[name].dtype)
        )
        if not subject.uses_last(subject.example, trace, site):
            return False
        return not (other := subject.run(shorter)) or not subject.uses_last(shorter, other, site)

    steps, found = np.diff(x), None
    if (steps >= 0).all() and x[0] == 0:
        found = role(Use.OFFSETS, int(x[-1]))
        if not found and (steps > 1).all():
            found = role(Use.STARTS, int(x[-1] + steps[-1]))
    elif (steps > 0).all():
        found = role(Use.ENDS, int(x[-1]))
    if not found and any(ends_there(site) for (site,) in axes.get(int(x.sum()), [])[:3]):
        found = role(Use.COUNTS, int(x.sum()))
    return found


class _Prober:
    """Fills one tensor with one value after another."""

    def __init__(self, subject: Subject, trace: Trace, name: str, bounds: Bounds) -> None:
        self._subject, self._trace, self._name, self._bounds = subject, trace, name, bounds
        self._x = subject.arrays[name]
        self._with = functools.cache(lambda value: subject.run(self._filled(value)))

    def _filled(self, value: int) -> Input:
        return self._subject.example.but(self._name, np.full_like(self._x, value))

    def role(self) -> Role | None:
        candidates, run = [each for each in self._bounds if each >= self._x.max()], self._with
        if not candidates or not run(int(self._x.max())):
            return None
        # A value past the bound raises, or is no different from the bound itself.
        beyond = run(2 * candidates[-1] + 1)
        is_past: Callable[[int], bool] = lambda v: is_same(run(v), beyond) if beyond else not run(v)  # noqa: E731
        at = bisect.bisect_left(candidates, True, key=lambda each: is_past(each + 1))
        if at == len(candidates) and beyond and self._is_computed_with(2 * candidates[-1] + 1):
            return Role(Use.NUMBERS, self._x, bound=1)
        if at == len(candidates) or is_past(max((bound := candidates[at]) - 2, 0)):
            return None
        if not beyond:
            is_length = bool(run(bound))
            if not (is_length or run(bound - 1)):
                return None
        else:
            is_signed = self._x.dtype.kind == "i"
            is_length = not (is_past(bound - 1) or (is_signed and is_past(-1)))
        if is_length:
            return _role(Use.LENGTH, self._x, self._bounds, bound) if self._x.min() >= 0 else None
        found = _role(Use.INDEX, self._x, self._bounds, bound)
        return self._as_indices(found, tuple(self._special(bound, beyond))[:2])

    def labels(self) -> Role | None:
        """Labels with no bound in sight, as of experts. The example has each, many times over."""
        x, seen = self._x, np.unique(self._x[self._x >= 0])
        is_in_runs = len(seen) > 1 and 4 * len(seen) <= x.shape[-1]
        is_in_runs = is_in_runs and np.isin(np.diff(x), (0, 1)).all()
        if is_in_runs and 0 <= x.flat[0] <= 1 and self._is_matched():
            is_padded = self._trace.tests_sign and x.dtype.kind == "i"
            return Role(Use.RUNS, x, bound=len(seen), special=(-1,) * is_padded)
        is_full = 2 < len(seen) == seen[-1] + 1 <= x.size // 4 and x.min() >= -1
        # Rows in order are positions or documents, which a kernel may take to lie together.
        if not is_full or (x.ndim > 1 and (np.diff(x) >= 0).mean() > 0.9):
            return None
        has_sentinel = x.min() < 0 or (self._trace.tests_sign and x.dtype.kind == "i")
        return self._as_indices(Role(Use.INDEX, x, bound=len(seen)), (-1,) * int(has_sentinel))

    def _is_matched(self) -> bool:
        """Whether the reference only asks which are equal. Of a mask, it asks which are 0."""
        return is_same(
            self._subject.run(self._subject.example.but(self._name, self._x + 2)), self._trace
        )

    def _as_indices(self, found: Role, special: tuple[int, ...]) -> Role:
        flat = self._x.ravel()[self._x.ravel() >= 0]
        is_sorted = len(flat) >= 8 and (np.diff(flat) >= 0).all() and (np.diff(flat) == 0).any()
        distinct = self._distinct(found.bound)
        return replace(found, special=special, distinct=distinct, is_sorted=bool(is_sorted))

    def _is_computed_with(self, large: int) -> bool:
        """Whether the result still changes with a value that is far past every length."""
        runs = [self._with(large + n) for n in (0, 1, 2)]
        is_cheap = all(
            x and x.shapes == self._trace.shapes and x.calls == self._trace.calls for x in runs
        )
        is_packed = {"__and__", "__rshift__", "bitwise_and"} & {*self._trace.ops}
        return is_cheap and not is_packed and not any(map(is_same, runs, runs[1:]))

    def _special(self, bound: int, beyond: Trace | None) -> Iterator[int]:
        """The values that the reference tests for. PyTorch's own use of -1 is no test."""
        scalars, run = self._subject.scalars, self._with
        named = [
            x.value for name, x in scalars.items() if type(x.value) is int and _names_an_index(name)
        ]
        own = np.unique(self._x[(self._x < 0) | (self._x >= bound)]).tolist()
        for value in dict.fromkeys([*own[:2], *named, *_USUAL_SENTINELS]):
            if 0 <= value < bound:
                yield value
            elif np.iinfo(self._x.dtype).min < value and run(value):
                if is_same(run(value), beyond):  # it matches nothing, as any other stray value
                    is_meant = value in (*own, *named) or (value == -1 and self._trace.tests_sign)
                else:
                    is_own = value == -1 or not is_same(run(value), run(value - 1))
                    is_meant = is_own and not is_same(run(value), run(value % bound))
                yield from [value] * is_meant

    def _distinct(self, bound: int) -> int:
        """Along how many axes the values must differ."""
        x, valid = self._x, self._x[self._x >= 0]
        if x.size > 1 and len(np.unique(valid)) == valid.size and not self._takes_repeats():
            return x.ndim
        if x.ndim < 2 or x.shape[-1] < 2 or x.shape[-1] > bound:
            return 0
        rows = np.sort(x.reshape(-1, x.shape[-1]))
        if ((np.diff(rows) == 0) & (rows[:, 1:] >= 0)).any():
            return 0
        # As a token's experts are, unless chance explains it.
        chance = np.prod(1 - np.arange(x.shape[-1]) / bound) ** len(rows)
        return int(chance < 0.2 or bool({*self._trace.ops} & {*_STORES}))

    def _takes_repeats(self) -> bool:
        """Whether the order of equal indices makes no difference, as it does to a store."""
        if not (self._trace.written or {*self._trace.ops} & {*_STORES}):
            return True
        given, shape = self._filled(int(self._x.max())), self._x.shape
        axis = next(at for at, size in enumerate(shape) if size > 1)

        def turned(name: str, x: Array) -> Array:
            is_target = name in self._trace.written or shape[axis] not in x.shape
            return x if is_target else np.flip(x, x.shape.index(shape[axis])).copy()

        one = self._subject.run(given)
        other = self._subject.run(
            Input({name: turned(name, x) for name, x in given.arrays.items()})
        )
        if not (one and other):
            return False
        return all(
            any(_is_close(x, y) for y in (other.outputs[name], turned("", other.outputs[name])))
            for name, x in one.outputs.items()
        )


def _names_an_index(name: str) -> bool:
    return any(word in name.lower() for word in ("ignore", "pad", "null", "blank", "sentinel"))


def _is_close(one: Array, other: Array) -> bool:
    if one.shape != other.shape:
        return False
    room = 0.05 * np.abs(np.nan_to_num(one * 1.0)).max(initial=0)
    return bool(np.allclose(one, other, 0, room, True))
