"""Loads, stores and atomics on the tensors of a launch. None ever leaves its tensor.

A pointer is an address whose top bits number the argument that it was derived from. So it is known
which tensor a pointer has strayed from, even if it now points into another.
"""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._results import Reason
from ampcheck._triton import UNWRITTEN, Function, Uninterpretable
from ampcheck._triton.casts import DType, unsigned
from ampcheck._triton.faults import Faults
from ampcheck._triton.races import Races, Shadow
from ampcheck._triton.uses import LOAD, Access, Uses

TAG = 52  # the lowest bit of the argument's number
_HALF = 1 << TAG - 1
_MOST_SPANS = 2 ** (63 - TAG) - 2
MOST_WATCHED = 2**26  # elements of a tensor whose accesses are noted
_SEARCH_GAIN = 16  # how much faster a whole tensor is searched than single elements are
_WORD = np.dtype(np.uint32)

ATOMICS: dict[str, Function] = {
    "add": np.add,
    "fadd": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, x: np.maximum(unsigned(old), unsigned(x)).view(x.dtype),
    "umin": lambda old, x: np.minimum(unsigned(old), unsigned(x)).view(x.dtype),
    "exch": lambda old, x: x,
    "cas": lambda old, expected, x: np.where(unsigned(old) == unsigned(expected), x, old),
}


@dataclass
class Span:
    """A pointer argument, and the memory that it may reach."""

    name: str
    address: int
    start: int
    end: int
    _views: dict[DType, Array] = field(default_factory=dict)
    _asked: int = 0

    def elements(self, dtype: DType) -> Array:
        if dtype not in self._views:
            count = (self.end - self.start) // dtype.itemsize
            memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(self.start)
            self._views[dtype] = np.frombuffer(memoryview(memory), dtype, count)
        return self._views[dtype]

    def may_be_unwritten(self, count: int) -> bool:
        """Asked before so many elements are looked at. Once it pays, the whole is searched."""
        self._asked += count
        return self._asked * _SEARCH_GAIN < len(self.elements(_WORD)) or self._has_unwritten

    @functools.cached_property
    def _has_unwritten(self) -> bool:
        return UNWRITTEN in self.elements(_WORD)

    def unwritten(self, size: int, at: Array) -> Array:
        """Whether each element is in a word that nothing wrote. Fewer bytes could be a value."""
        words, at = self.elements(_WORD), at if size == 4 else at * size >> 2
        found: Array = words.take(at, mode="clip") == UNWRITTEN
        return found & (at < len(words)) if size < 4 else found


@dataclass(frozen=True)
class Unwritten:
    """The lanes of an access that found memory that nothing wrote, and the first one's element."""

    lanes: Array
    tensor: str
    index: int


_Targets = list[tuple[Span, Array, Any]]


class Memory:
    """The tensors of one launch."""

    def __init__(
        self, spans: Mapping[str, Span], uses: Uses, faults: Faults, memory_at: Function
    ) -> None:
        """`spans` are by the kernel's parameters. Several may be of one tensor."""
        self._spans, self._faults = dict(enumerate(spans.values(), 1)), faults
        self.pointers = {
            name: np.int64((number << TAG) + span.address)
            for number, (name, span) in enumerate(spans.items(), 1)
        }
        self._read, self._written, self._acquired = (
            {spans[name].start for name in names & spans.keys()}
            for names in (uses.read, uses.written, uses.acquired)
        )
        self._memory_at = memory_at
        self._shadows: dict[tuple[int, int, int], Shadow] = {}
        self.races, self.changes = Races(faults), 0

    def address_of(self, pointers: Any) -> Any:
        return pointers - (number_of(pointers) << TAG)

    def pointer_to(self, addresses: Any) -> Any:
        numbers = np.zeros_like(addresses)
        for number in itertools.count(1):
            if numbers.all() or not (number in self._spans or self._adopt(addresses[numbers == 0])):
                break
            span = self._spans[number]
            numbers = np.where((span.start <= addresses) & (addresses < span.end), number, numbers)
        return addresses + (numbers << TAG)

    def _adopt(self, addresses: Array) -> bool:
        """Takes on a tensor that is no argument, if any of these addresses is in one."""
        known = filter(None, map(self._memory_at, np.unique(addresses).tolist()))
        if len(self._spans) == _MOST_SPANS or not (reach := next(known, None)):
            return False
        self._spans[len(self._spans) + 1] = Span(
            "a tensor that it has by address", reach[0], *reach
        )
        for uses in (self._read, self._written, self._acquired):
            uses.add(reach[0])
        return True

    def load(
        self, access: Access, dtype: DType, pointers: Any, mask: Any, other: Any
    ) -> tuple[Any, Unwritten | None]:
        """The values. A masked one with no `other` is 0, as on NVIDIA's GPUs, and a stray NaN."""
        mask = partial(mask)
        (on,) = active(mask, pointers)
        targets = self._targets(access, dtype, on)
        for span, at, _ in targets:
            if access.acquires:  # it is volatile, and so is meant to see what others store
                self.races.acquire(_addresses(span, dtype, at))
            elif shadow := self._shadow(span, dtype):
                self.races.load(access, shadow, at)
        if len(targets) == 1 and len(targets[0][1]) == len(on):
            values = targets[0][0].elements(dtype).take(targets[0][1])
        else:
            values = np.full(len(on), 0 if dtype.kind in "ib" else np.nan, dtype)
            for span, at, lanes in targets:
                values[lanes] = span.elements(dtype)[at]
        if mask is None:
            found = values.reshape(pointers.shape)
        else:
            found = np.zeros(pointers.shape, dtype) if other is None else np.array(other, order="C")
            found[mask] = values
        return found, _unwritten(targets, dtype, pointers, mask)

    def store(self, access: Access, pointers: Any, x: Any, mask: Any) -> None:
        pointers, x = active(partial(mask), pointers, x)
        for span, at, lanes in self._targets(access, x.dtype, pointers):
            values = x[lanes]
            if shadow := self._shadow(span, x.dtype):
                self.races.store(access, shadow, at, values)
            span.elements(x.dtype)[at] = values
            self.changes += 1

    def atomic(
        self, access: Access, update: Function, pointers: Any, operands: list[Any], mask: Any
    ) -> tuple[Any, Unwritten | None]:
        """Returns the old values. Lanes with one address take turns, and each turn rounds."""
        dtype, shape = operands[0].dtype, pointers.shape
        mask = partial(mask)
        positions = np.arange(pointers.size).reshape(shape)
        on, positions, *operands = active(mask, pointers, positions, *operands)
        old, targets = np.zeros(shape, dtype).reshape(-1), self._targets(access, dtype, on)
        unwritten = _unwritten(targets, dtype, pointers, mask)
        for span, at, lanes in targets:
            elements = span.elements(dtype)
            own, *xs = (each[lanes] for each in (positions, *operands))
            for turn in turns(at):
                old[own[turn]] = before = elements[at[turn]]
                elements[at[turn]] = update(before, *(x[turn] for x in xs))
            changes = at[unsigned(elements.take(at)) != unsigned(old.take(own))]
            self.changes += len(changes)
            self._order(access, span, dtype, at, changes)
        return old.reshape(shape), unwritten

    def _order(self, access: Access, span: Span, dtype: DType, at: Array, changes: Array) -> None:
        """An atomic comes after what it acquires, and is itself part of what it releases."""
        addresses = _addresses(span, dtype, at) if span.start in self._acquired else []
        if access.acquires:
            self.races.acquire(addresses)
        if shadow := self._shadow(span, dtype):
            self.races.atomic(access, shadow, at, changes)
        if access.releases and addresses:
            self.races.release(addresses)

    def _shadow(self, span: Span, dtype: DType) -> Shadow | None:
        """None for a tensor that the kernel only reads."""
        if span.start not in self._written:
            return None
        key, elements = (span.start, span.end, dtype.itemsize), span.elements(dtype)
        if key not in self._shadows and len(elements) <= MOST_WATCHED:
            self._shadows[key] = Shadow(span.name, elements, span.start in self._read)
        return self._shadows.get(key)

    def _targets(self, access: Access, dtype: DType, pointers: Array) -> _Targets:
        """Each tensor that is reached, with the indices, and the lanes that have those."""
        if not len(pointers):
            return []
        number = number_of(int(pointers[0]))
        if span := self._spans.get(number):
            elements, at = span.elements(dtype), self._indices(number, dtype, pointers)
            if at.view(np.uint64).max() < len(elements):
                return [(span, at, ...)]
        numbers, found = number_of(pointers), []
        for number in np.unique(numbers).tolist():
            if number == 0:
                raise Uninterpretable("a pointer, made from an integer, to none of its arguments")
            if not (span := self._spans.get(number)):
                self._stray(access, "its tensors", "an address far from all")
                continue
            lanes = np.flatnonzero(numbers == number)
            elements, at = span.elements(dtype), self._indices(number, dtype, pointers[lanes])
            if not (inside := (at >= 0) & (at < len(elements))).all():
                where = f"index {at[~inside][0]:,} of {len(elements):,} elements"
                self._stray(access, span.name, where)
            found.append((span, at[inside], lanes[inside]))
        return found

    def _stray(self, access: Access, tensor: str, where: str) -> None:
        faults, reads = self._faults, access.operation.name == LOAD
        cause = f"{faults.kernel} {'reads' if reads else 'writes'} outside {tensor}."
        said = f"{cause} {faults.at(access.operation)} reaches {where}."
        reason = Reason.READ_OUTSIDE if reads else Reason.WROTE_OUTSIDE
        faults.report(reason, said, access.operation, cause)

    def _indices(self, number: int, dtype: DType, pointers: Array) -> Array:
        span, size = self._spans[number], dtype.itemsize
        offsets = pointers - ((number << TAG) + span.start)
        if np.bitwise_or.reduce(offsets) % size:
            raise Uninterpretable(f"an access to {span.name} that is not aligned to {size} bytes")
        offsets >>= size.bit_length() - 1
        return offsets


def _unwritten(targets: _Targets, dtype: DType, pointers: Any, mask: Any) -> Unwritten | None:
    found = None
    for span, at, lanes in targets:
        if span.may_be_unwritten(len(at)) and (hits := span.unwritten(dtype.itemsize, at)).any():
            found = found or Unwritten(np.zeros(pointers.shape, bool), span.name, at[hits][0])
            (positions,) = active(mask, np.arange(pointers.size).reshape(pointers.shape))
            found.lanes.put(positions[lanes][hits], True)
    return found


def _addresses(span: Span, dtype: DType, at: Array) -> list[int]:
    return list(set((span.start + at * dtype.itemsize).tolist()))


def number_of(pointers: Any) -> Any:
    return pointers + _HALF >> TAG


def partial(mask: Any) -> Any:
    """The mask, or None if it leaves no lane out. To count is faster than `all`."""
    return None if mask is None or np.count_nonzero(mask) == mask.size else mask


def active(mask: Any, *xs: Any) -> list[Array]:
    return [x.reshape(-1) for x in xs] if mask is None else [x[mask] for x in xs]


def turns(indices: Array) -> Iterator[Array]:
    """Groups of positions, in none of which an index repeats."""
    order = np.argsort(indices, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
    by_rank = order[np.argsort(ranks, kind="stable")]
    yield from np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1])
