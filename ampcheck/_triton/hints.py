"""What `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy` let the compiler believe.

It uses the first two to load and store up to 16 bytes at once. Sound kernels, Triton's tutorials
among them, give hints that are false for other lanes, so only a harmed access is a fault.
"""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ampcheck._formats import Shape
from ampcheck._triton.doubts import differs
from ampcheck._triton.ttir import DTYPES, MOST_KNOWN, Operation

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Hints:
    """Each has a number for each axis, or none. They speak of runs that divide the axis evenly."""

    contiguity: list[int]
    divisibility: list[int]  # of the first value of a contiguous run. For a pointer, in bytes
    constancy: list[int]
    unit: int  # from one contiguous value to the next
    shape: Shape

    @classmethod
    @functools.lru_cache(MOST_KNOWN)
    def of(cls, operation: Operation) -> "Hints | None":
        if "dense<" not in operation.text:
            return None
        names = "contiguity", "divisibility", "constancy"
        found = [_numbers(name, operation.text) for name in names]
        if not any(found) or len(operation.results) != 1:
            return None
        types = operation.types
        kind = types[0 if operation.name in ("tt.addptr", "tt.load") else -1] if types else None
        is_pointer = kind and kind.is_pointer and operation.name != "tt.load"
        unit = DTYPES[kind.element].itemsize if kind and is_pointer else 1
        return cls(found[0], found[1], found[2], unit, kind.shape if kind else ())

    def promised(self, x: Any) -> Any:
        """The nearest values of which the contiguity and the divisibility are true."""
        if x.dtype.kind != "i":
            return x
        given = zip(self.contiguity, x.shape, strict=False)
        runs = [math.gcd(*each) for each in given] or _runs(x, self.unit)
        found = x
        for axis in range(x.ndim) if self.contiguity else ():
            found = _continued(found, axis, runs[axis], self.unit)
        if not self.divisibility:
            return found
        # Along other axes it would speak of every element. Nobody means that, and nothing uses it.
        axis = max(reversed(range(x.ndim)), key=runs.__getitem__, default=0)
        starts = _firsts(found, axis, runs[axis]) if x.ndim else found
        power = self.divisibility[axis] & -self.divisibility[axis]
        return (found - (starts & np.int64(max(power, 1) - 1))).astype(x.dtype)

    def constant(self, x: Any) -> Any:
        """The values as a GPU may take them, which computes one for each constant run."""
        for axis, run in enumerate(self.constancy[: x.ndim]):
            x = _firsts(x, axis, math.gcd(run, x.shape[axis]))
        return x


def hold_for_all(hints: Hints, xs: Any) -> bool:
    """Whether the hints are true of each of these values, which lie along the first axis."""
    if xs.ndim == 1:
        hints, xs = replace(hints, contiguity=[1], constancy=[]), xs[:, None]
    if hints.contiguity:  # or else each value has runs of its own
        numbers = hints.contiguity, hints.divisibility, hints.constancy
        contiguity, divisibility, constancy = ([1, *x] if x else x for x in numbers)
        hints, xs = Hints(contiguity, divisibility, constancy, hints.unit, xs.shape), [xs]
    return not any(
        (differs(hints.promised(x), x) | differs(hints.constant(x), x)).any() for x in xs
    )


def harmed(size: int, believed: tuple[Any, Any], pointers: Any, mask: Any) -> tuple[bool, Any]:
    """Whether a vector of an access is misaligned, and the lanes that it takes from another place.

    `believed` has the pointers and the mask as the hints promise them, which set a vector's width.
    """
    for axis, run in sorted(enumerate(_runs(believed[0], size)), key=lambda each: -each[1]):
        width = min(run, VECTOR_BYTES // size)
        while width > 1:
            excess, every = width * size - 1, (*[slice(None)] * axis, slice(None, None, width))
            is_aligned = not (believed[0][every] & excess).any()
            if is_aligned and (_firsts(believed[1], axis, width) == believed[1]).all():
                is_on = _firsts(mask, axis, width)
                is_moved = _continued(pointers, axis, width, size) != pointers
                is_misaligned = (mask[every] & (pointers[every] & excess != 0)).any()
                return bool(is_misaligned), (is_on & is_moved) | (is_on != mask)
            width //= 2
    return False, np.False_


def _numbers(name: str, text: str) -> list[int]:
    found = re.search(rf"\btt\.{name} = dense<\[?([\d, ]+)\]?> : tensor<(\d+)x", text)
    numbers = [int(each) for each in found[1].split(",")] if found else []
    return numbers * (int(found[2]) // len(numbers)) if found else []


def _runs(x: Any, unit: int) -> list[int]:
    """Along each axis, the greatest contiguity that is true."""
    found = []
    for axis, length in enumerate(x.shape):
        if length == 1 or x.item(math.prod(x.shape[axis + 1 :])) - x.item(0) != unit:
            found.append(1)
            continue
        others = tuple(n for n in range(x.ndim) if n != axis)
        breaks = np.flatnonzero((np.diff(x, axis=axis) != unit).any(others)) + 1
        found.append(int(np.gcd.reduce(breaks, initial=length)))
    return found


def _firsts(x: Any, axis: int, run: int) -> Any:
    """Each value replaced by the first of its run."""
    return x[*[slice(None)] * axis, ::run].repeat(run, axis)


def _continued(x: Any, axis: int, run: int, unit: int) -> Any:
    """Each run made contiguous from its first value."""
    steps = (np.arange(x.shape[axis]) % run * unit).astype(x.dtype)
    return _firsts(x, axis, run) + steps.reshape(-1, *[1] * (x.ndim - axis - 1))
