"""Loads, stores and atomics of a gang. It reports no fault, but gives up and undoes its work.

Its programs run in step, and not in their order. That makes no difference as long as none touches
what another stores, which is checked when the gang ends. Atomics wait until then.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._triton import UNWRITTEN, Function
from ampcheck._triton.casts import DType, unsigned
from ampcheck._triton.faults import Faults
from ampcheck._triton.gang_operations import full
from ampcheck._triton.memory import MOST_WATCHED, TAG, Memory, Span, Unwritten, number_of, partial
from ampcheck._triton.uses import LOAD, STORE, Access, Uses

_MOST_NOTED = 2**24  # lanes of one gang's accesses
_COPY_GAIN = 8  # how much faster a whole tensor is copied than single elements are
_CALL = 512  # elements that take as long as a call of NumPy
_PARTS = {size: np.array([UNWRITTEN], np.uint32).view(f"u{size}") for size in (1, 2)}


class OneAtATime(Exception):
    """The launch needs its programs' order, or has a fault that must be placed."""


@dataclass
class Lanes:
    """The lanes of an access that are not masked, in the order of their programs."""

    at: Array  # their elements
    programs: Array  # all that made the access
    width: int  # the lanes of one
    chosen: Array | None  # the positions of these lanes among all, unless they are all

    def of(self, x: Any, shape: Shape) -> Array:
        flat: Array = full(x, shape).reshape(-1)
        return flat if self.chosen is None else flat.take(self.chosen)

    @property
    def by(self) -> Array:
        """The program of each."""
        if self.chosen is None:
            return self.programs.repeat(self.width)
        return self.programs.take(self.chosen >> self.width.bit_length() - 1)


@dataclass
class _Watched:
    """A tensor that the kernel may write."""

    span: Span
    size: int  # of an element
    is_read: bool
    loads: list[Lanes] = field(default_factory=list)  # by the present gang
    stores: list[Lanes] = field(default_factory=list)
    kinds: set[Any] = field(default_factory=set)  # of all accesses
    owners: Array | None = None  # the program that stored each element, or 0
    touched: Array | None = None  # by an earlier gang

    def check(self, is_last: bool) -> None:
        """Raises if one program has touched what another has stored."""
        loads, stores, self.loads, self.stores = self.loads, self.stores, [], []
        count, seen = (self.span.end - self.span.start) // self.size, []
        if stores:
            at = joined([x.at for x in stores])
            is_rising = not self.is_read and (at[1:] > at[:-1]).all()  # so no element comes twice
            seen.append(slice(at[0], at[-1] + 1) if is_rising and at[-1] - at[0] < len(at) else at)
            if self.touched is not None and self.touched[seen[0]].any():
                raise OneAtATime("a store of an element that an earlier gang has touched")
            if not is_rising:
                self.owners = np.zeros(count, np.int32) if self.owners is None else self.owners
                self.owners[at] = by = joined([x.by for x in stores])
                if (self.owners.take(at) != by).any():
                    raise OneAtATime("a store of an element that another program stores")
        if loads:
            seen.append(at := joined([x.at for x in loads]))
        if loads and self.owners is not None:
            owners = self.owners.take(at)
            if ((owners != joined([x.by for x in loads])) & (owners != 0)).any():
                raise OneAtATime("a load of an element that another program stores")
        for each in () if is_last else seen:
            self.touched = np.zeros(count, bool) if self.touched is None else self.touched
            self.touched[each] = True


class _Journal:
    """What arrays held before a launch."""

    def __init__(self) -> None:
        self._entries: list[tuple[Array, Any, Array]] = []
        self._costs = defaultdict[int, int](int)  # by array, until it is copied whole

    def save(self, array: Array, at: Array) -> None:
        if (cost := self._costs[id(array)]) * _COPY_GAIN <= len(array):
            self._costs[id(array)] = cost = cost + len(at) + _CALL
            is_whole = cost * _COPY_GAIN > len(array)
            self._entries.append((array, ..., array.copy()) if is_whole else (array, at, array[at]))

    def undo(self) -> None:
        for array, at, old in reversed(self._entries):
            array[at] = old


class GangMemory(Memory):
    """The tensors of one launch, for one gang after another."""

    programs: Array  # those that are running, numbered from 1
    is_alone = False  # whether the launch has one program

    def __init__(self, spans: Mapping[str, Span], uses: Uses, faults: Faults, *more: Any) -> None:
        super().__init__(spans, uses, faults, *more)
        self._journal, self._noted = _Journal(), 0
        self._watched: dict[int, _Watched] = {}
        self._atomics = defaultdict[int, list[Any]](list)

    def undo(self) -> None:
        self._journal.undo()

    def end_gang(self, is_last: bool) -> None:
        for each in self._watched.values():
            each.check(is_last)
        for start, waiting in self._atomics.items():
            at, by, x = map(joined, zip(*waiting, strict=True))
            order = np.argsort(by, kind="stable") if waiting[1:] else slice(None)
            watched = self._watched[start]
            self._apply(watched.span, at[order], x[order], *next(iter(watched.kinds)))
        self._atomics.clear()
        self._noted = 0

    def pointer_to(self, addresses: Any) -> Any:
        raise OneAtATime("a pointer that is made from an integer")

    def load(
        self, access: Access, dtype: DType, pointers: Any, mask: Any, other: Any
    ) -> tuple[Any, Unwritten | None]:
        mask = partial(mask)
        span, at = self._loading(access, dtype, pointers, mask)
        if span is None:
            return masked(None, mask, other, dtype), None
        values, unwritten = span.elements(dtype).take(at), None
        if span.may_be_unwritten(at.size):
            lanes = span.unwritten(dtype.itemsize, at)
            if np.count_nonzero(lanes := lanes if mask is None else lanes & mask):
                unwritten = Unwritten(lanes, span.name, 0)
        if dtype.itemsize < 4 and span.start in self._written and not self.is_alone:
            # Whether a word is unwritten depends on its other elements, and so on others' stores.
            lanes = _look_unwritten(values, at) & (True if mask is None else mask)
            if np.count_nonzero(lanes & ~unwritten.lanes if unwritten else lanes):
                raise OneAtATime("a load from a word that is partly written")
        return masked(values, mask, other, dtype), unwritten

    def store(self, access: Access, pointers: Any, x: Any, mask: Any) -> None:
        if found := self._storing(x.dtype, pointers, x, mask):
            span, lanes, values = found
            self._overwrite(span.elements(x.dtype), lanes.at, values)

    def atomic(
        self, access: Access, update: Function, pointers: Any, operands: list[Any], mask: Any
    ) -> tuple[Any, Unwritten | None]:
        dtype = operands[0].dtype
        if found := self._postponed(access, pointers, operands[0], mask, update, dtype):
            span, at = found[0], found[1].at
            if _look_unwritten(span.elements(dtype).take(at), at).any():
                raise OneAtATime("an atomic on memory that nothing wrote")
        return None, None

    def _apply(self, span: Span, at: Array, x: Array, update: Any, dtype: DType, *_: Any) -> None:
        """Carries out atomics, in the order of their lanes."""
        self._journal.save(span.elements(dtype), at)
        update.at(span.elements(dtype), at, x)

    def _overwrite(self, array: Array, at: Array, x: Any) -> None:
        self._journal.save(array, at)
        array[at] = x

    def _loading(
        self, access: Access, dtype: DType, pointers: Any, mask: Any
    ) -> tuple[Span | None, Array]:
        """The tensor, unless all lanes are masked, and for each lane an index inside it."""
        if access.acquires:
            raise OneAtATime("a volatile load")
        span, at = self._reached(dtype, pointers, mask)
        if span and span.start in self._written and not self.is_alone:
            self._watch(span, dtype, LOAD).loads.append(self._lanes(at, mask)[0])
        return span, at

    def _storing(
        self, dtype: DType, pointers: Any, x: Any, mask: Any, kind: object = STORE
    ) -> tuple[Span, Lanes, Array] | None:
        span, at = self._reached(dtype, pointers, mask := partial(mask))
        if span is None:
            return None
        watched, (lanes, shape) = self._watch(span, dtype, kind), self._lanes(at, mask, x)
        if kind == STORE and not self.is_alone:
            watched.stores.append(lanes)
        return span, lanes, lanes.of(x, shape)

    def _postponed(
        self, access: Access, pointers: Any, x: Any, mask: Any, *kind: Any
    ) -> tuple[Span, Lanes, Array] | None:
        """Keeps an atomic for `_apply`, which also gets its `kind`."""
        update, dtype, *_ = kind
        if access.is_used or not isinstance(update, np.ufunc) or self.is_alone:
            raise OneAtATime("an atomic that cannot wait")
        if found := self._storing(dtype, pointers, x, mask, kind):
            span, lanes, values = found
            self._atomics[span.start].append((lanes.at, lanes.by, values))
        return found

    def _reached(self, dtype: DType, pointers: Any, mask: Any) -> tuple[Span | None, Array]:
        if mask is not None and not np.count_nonzero(mask):
            return None, pointers
        number, size = number_of(pointers.item(0)), dtype.itemsize
        if span := self._spans.get(number):
            at = pointers - ((number << TAG) + span.start)
            # No offset is greater than all their bits together, which mostly settles it.
            bits, end = int(np.bitwise_or.reduce(at, None)), span.end - span.start - size
            if mask is not None and (bits % size or not 0 <= bits <= end):
                at = at * mask
                bits = int(np.bitwise_or.reduce(at, None))
            if bits % size == 0 and bits >= 0 and (bits <= end or at.max() <= end):
                at >>= size.bit_length() - 1
                return span, at
        raise OneAtATime("an access that is not all inside one tensor")

    def _lanes(self, at: Array, mask: Any, *xs: Any) -> tuple[Lanes, Shape]:
        given = (at, *xs) if mask is None else (at, mask, *xs)
        shape = len(self.programs), *np.broadcast(*given).shape[1:]
        at, chosen = full(at, shape).reshape(-1), None
        if mask is not None:
            (chosen,) = full(mask, shape).reshape(-1).nonzero()
        lanes = Lanes(at, self.programs, len(at) // shape[0], chosen)
        lanes.at = at if chosen is None else at.take(chosen)
        self._noted += 0 if self.is_alone else len(lanes.at)
        if self._noted > _MOST_NOTED:
            raise OneAtATime("too many accesses to keep")
        return lanes, shape

    def _watch(self, span: Span, dtype: DType, kind: object) -> _Watched:
        if not (found := self._watched.get(span.start)):
            found = _Watched(span, dtype.itemsize, span.start in self._read)
            self._watched[span.start] = found
            others = (x for x in self._spans.values() if (x.start, x.end) != (span.start, span.end))
            if any(x.start < span.end and span.start < x.end for x in others):
                raise OneAtATime("tensors that overlap")
            if len(span.elements(dtype)) > MOST_WATCHED:
                raise OneAtATime("a tensor that is too large to watch")
        found.kinds.add(kind)
        if found.size != dtype.itemsize or (len(found.kinds) > 1 and found.kinds != {LOAD, STORE}):
            raise OneAtATime("accesses of several kinds to one tensor")
        return found


def masked(values: Any, mask: Any, other: Any, dtype: Any) -> Any:
    """What a load gives. Without `values`, all lanes are masked."""
    if mask is None:
        return values
    other = np.zeros((1,) * mask.ndim, dtype) if other is None else other
    return other if values is None else np.where(mask, values, other)


def _look_unwritten(values: Array, at: Array) -> Any:
    """Whether each element has the bits that it would have in a word that nothing wrote."""
    if values.itemsize >= 4:
        return unsigned(values).astype(np.uint32, copy=False) == UNWRITTEN
    parts = _PARTS[values.itemsize]
    return unsigned(values) == parts.take(at & len(parts) - 1)


def joined(arrays: Any) -> Array:
    found: Array = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return found
