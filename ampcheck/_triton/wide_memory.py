"""Loads, stores and atomics of an exact run, on the wide values beside a launch's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ampcheck._exact import Line, Writer
from ampcheck._formats import USUAL, Array
from ampcheck._triton import Launches
from ampcheck._triton.casts import DType, unsigned
from ampcheck._triton.faults import Faults
from ampcheck._triton.memory import ATOMICS, Memory, Span, active, partial, turns
from ampcheck._triton.ttir import Operation
from ampcheck._triton.uses import Access, Uses

WIDENED = {fmt.dtype: fmt for fmt in USUAL}


class WideMemory(Memory):
    """It also stands in for `Checks`, since the kernel's other runs look for faults."""

    has_doubts = False

    def __init__(
        self, spans: Mapping[str, Span], uses: Uses, faults: Faults, launches: Launches
    ) -> None:
        super().__init__(spans, uses, faults, launches.memory_at)
        assert launches.exact
        self._run, self._shadow_at = launches.exact, launches.shadow_at
        self._beside: dict[tuple[int, DType], tuple[Array, Array | None]] = {}

    def decided(self, operation: Operation, x: Any) -> Any:
        return x

    def assume(self, operation: Operation, condition: Any) -> None: ...

    def read(
        self, access: Access, dtype: DType, pointers: Any, mask: Any = None, other: Any = None
    ) -> Any:
        mask, held = partial(mask), np.float64 if dtype in WIDENED else dtype
        (on,) = active(mask, pointers)
        values = np.zeros(len(on), held)
        for span, at, lanes in self._targets(access, dtype, on):
            values[lanes] = self._elements(access, span, dtype)[0].take(at)
        if mask is None:
            return values.reshape(pointers.shape)
        found = np.zeros(pointers.shape, held) if other is None else np.array(other, order="C")
        found[mask] = values
        return found

    def write(
        self,
        access: Access,
        dtype: DType,
        line: Line | None,
        pointers: Any,
        x: Any,
        mask: Any = None,
    ) -> None:
        pointers, x = active(partial(mask), pointers, x)
        for span, at, lanes in self._targets(access, dtype, pointers):
            self._put(access, span, dtype, line, at, x[lanes])
            self.changes += 1

    def update(
        self,
        access: Access,
        dtype: DType,
        line: Line | None,
        kind: str,
        pointers: Any,
        mask: Any,
        *operands: Any,
    ) -> Any:
        """An atomic. Returns the old values."""
        old = np.zeros(pointers.size, operands[0].dtype)
        positions = np.arange(pointers.size).reshape(pointers.shape)
        on, positions, *given = active(partial(mask), pointers, positions, *operands)
        fmt = self._run.rounds_to(line, WIDENED[dtype]) if dtype in WIDENED else None
        for span, at, lanes in self._targets(access, dtype, on):
            elements, _ = self._elements(access, span, dtype)
            own, *xs = (each[lanes] for each in (positions, *given))
            for turn in turns(at):
                old[own[turn]] = before = elements[at[turn]].astype(old.dtype)
                new = ATOMICS[kind](before, *(x[turn] for x in xs))
                self._put(access, span, dtype, line, at[turn], fmt.nearest(new) if fmt else new)
                self.changes += int(np.count_nonzero(unsigned(new) != unsigned(before)))
        return old.reshape(pointers.shape)

    def _put(
        self, access: Access, span: Span, dtype: DType, line: Line | None, at: Array, x: Array
    ) -> None:
        elements, writers = self._elements(access, span, dtype)
        span.elements(dtype)[at] = x.astype(np.float32) if dtype in WIDENED else x
        if writers is not None:
            elements[at], writers[at] = x, len(self._run.writers)
            program = tuple(np.atleast_1d(self._faults.program).tolist())
            self._run.writers.append(Writer(line, self._faults.kernel, program))

    def _elements(self, access: Access, span: Span, dtype: DType) -> tuple[Array, Array | None]:
        """The wide values and their writers, or else the memory itself and None."""
        if (key := (span.start, dtype)) not in self._beside:
            shadow = self._shadow_at(span.start)
            if shadow and shadow.dtype == dtype.name:
                first = (span.start - shadow.address) // dtype.itemsize
                self._beside[key] = shadow.values[first:], shadow.writers[first:]
            else:
                if (shadow or dtype in WIDENED) and not self._run.inexact:
                    where = self._faults.where(access.operation)
                    self._run.inexact = f"takes {span.name} for another type at {where}"
                self._beside[key] = span.elements(dtype), None
        return self._beside[key]
