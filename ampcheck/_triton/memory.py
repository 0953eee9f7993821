"""Loads, stores and atomics on the tensors of a launch. None ever leaves its tensor.

A pointer is an address whose top bits number the argument that it was derived from. So it is known
which tensor a pointer has strayed from, even if it now points into another.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._triton import Function, Uninterpretable
from ampcheck._triton.casts import DType, unsigned

_TAG = 52  # the lowest bit of the argument's number
_HALF = 1 << _TAG - 1
_MOST_WATCHED = 2**26  # elements of a tensor whose writers are noted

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

    def elements(self, dtype: DType) -> Array:
        if dtype not in self._views:
            count = (self.end - self.start) // dtype.itemsize
            memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(self.start)
            self._views[dtype] = np.frombuffer(memoryview(memory), dtype, count)
        return self._views[dtype]


class Memory:
    """The tensors of one launch."""

    def __init__(
        self, on_stray: Callable[[str, str], None], on_race: Callable[[str, int], None]
    ) -> None:
        """Starts with no tensor. The callbacks get a tensor's name, and where an access went."""
        self._spans: dict[int, Span] = {}
        self._on_stray, self._on_race = on_stray, on_race
        self._writers: dict[tuple[int, int, int], Array] = {}
        self._may_lock = False  # with atomics, programs can take turns

    def pointer(self, span: Span) -> Any:
        self._spans[number := len(self._spans) + 1] = span
        return np.int64((number << _TAG) + span.address)

    def address_of(self, pointers: Any) -> Any:
        return pointers - (_number(pointers) << _TAG)

    def pointer_to(self, addresses: Any) -> Any:
        numbers = np.zeros_like(addresses)
        for number, span in self._spans.items():
            numbers = np.where((span.start <= addresses) & (addresses < span.end), number, numbers)
        return addresses + (numbers << _TAG)

    def load(self, dtype: DType, pointers: Any, mask: Any = None, other: Any = None) -> Any:
        """The values. A masked one with no `other` is 0, as on NVIDIA's GPUs, and a stray NaN."""
        if mask is None or mask.all():
            return self._read(dtype, pointers.reshape(-1)).reshape(pointers.shape)
        found = np.zeros(pointers.shape, dtype) if other is None else np.array(other, order="C")
        found[mask] = self._read(dtype, pointers[mask])
        return found

    def store(self, program: int, pointers: Any, x: Any, mask: Any = None) -> None:
        """Stores for a program. Programs are numbered from 1, in the order in which they run."""
        pointers, x = _active(mask, pointers, x)
        for span, at, lanes in self._targets(x.dtype, pointers):
            values = x[lanes]
            self._note_writer(program, span, at, values)
            span.elements(x.dtype)[at] = values

    def _note_writer(self, program: int, span: Span, at: Array, x: Array) -> None:
        """Reports a race if this changes what another program stored."""
        elements = span.elements(x.dtype)
        if self._may_lock or len(elements) > _MOST_WATCHED:
            return
        if (key := (span.start, span.end, x.itemsize)) not in self._writers:
            self._writers[key] = np.zeros(len(elements), np.int32)
        if (earlier := self._writers[key].take(at)).any():
            is_others = (earlier != 0) & (earlier != program)
            if (changes := is_others & (unsigned(elements[at]) != unsigned(x))).any():
                self._on_race(span.name, int(at[changes][0]))
        self._writers[key][at] = program

    def atomic(self, update: Function, pointers: Any, operands: list[Any], mask: Any) -> Any:
        """Returns the old values. Lanes with one address take turns, and each turn rounds."""
        self._may_lock = True
        dtype, shape = operands[0].dtype, pointers.shape
        positions = np.arange(pointers.size).reshape(shape)
        pointers, positions, *operands = _active(mask, pointers, positions, *operands)
        old = np.zeros(shape, dtype).reshape(-1)
        for span, at, lanes in self._targets(dtype, pointers):
            elements = span.elements(dtype)
            own, *xs = (each[lanes] for each in (positions, *operands))
            for turn in _turns(at):
                old[own[turn]] = before = elements[at[turn]]
                elements[at[turn]] = update(before, *(x[turn] for x in xs))
        return old.reshape(shape)

    def _read(self, dtype: DType, pointers: Array) -> Array:
        targets = self._targets(dtype, pointers)
        if len(targets) == 1 and len(targets[0][1]) == len(pointers):
            return targets[0][0].elements(dtype).take(targets[0][1])
        found = np.full(len(pointers), 0 if dtype.kind in "ib" else np.nan, dtype)
        for span, at, lanes in targets:
            found[lanes] = span.elements(dtype)[at]
        return found

    def _targets(self, dtype: DType, pointers: Array) -> list[tuple[Span, Array, Any]]:
        """Each tensor that is reached, with the indices, and the lanes that have those."""
        if not len(pointers):
            return []
        number = _number(int(pointers[0]))
        if span := self._spans.get(number):
            elements, at = span.elements(dtype), self._indices(number, dtype, pointers)
            if at.view(np.uint64).max() < len(elements):
                return [(span, at, ...)]
        numbers, found = _number(pointers), []
        for number in np.unique(numbers).tolist():
            if number == 0:
                raise Uninterpretable("a pointer, made from an integer, to none of its arguments")
            if not (span := self._spans.get(number)):
                self._on_stray("its tensors", "an address far from all")
                continue
            lanes = np.flatnonzero(numbers == number)
            elements, at = span.elements(dtype), self._indices(number, dtype, pointers[lanes])
            if not (inside := (at >= 0) & (at < len(elements))).all():
                self._on_stray(span.name, f"index {at[~inside][0]:,} of {len(elements):,} elements")
            found.append((span, at[inside], lanes[inside]))
        return found

    def _indices(self, number: int, dtype: DType, pointers: Array) -> Array:
        span, size = self._spans[number], dtype.itemsize
        offsets = pointers - ((number << _TAG) + span.start)
        if np.bitwise_or.reduce(offsets) % size:
            raise Uninterpretable(f"an access to {span.name} that is not aligned to {size} bytes")
        offsets >>= size.bit_length() - 1
        return offsets


def _number(pointers: Any) -> Any:
    return pointers + _HALF >> _TAG


def _active(mask: Any, *xs: Any) -> list[Array]:
    return [x.reshape(-1) for x in xs] if mask is None or mask.all() else [x[mask] for x in xs]


def _turns(indices: Array) -> Iterator[Array]:
    """Groups of positions, in none of which an index repeats."""
    order = np.argsort(indices, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
    by_rank = order[np.argsort(ranks, kind="stable")]
    yield from np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1])
