"""The exact run of a kernel, in gangs. Each store is credited to its program as it is otherwise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ampcheck._exact import Line, Writer
from ampcheck._formats import Array, Format
from ampcheck._triton.casts import DType
from ampcheck._triton.exact import ExactInterpreter
from ampcheck._triton.gang_memory import GangMemory, Lanes, OneAtATime, joined, masked
from ampcheck._triton.gangs import GangInterpreter
from ampcheck._triton.interpreter import Body
from ampcheck._triton.memory import ATOMICS, Span, partial, turns
from ampcheck._triton.uses import Access
from ampcheck._triton.wide_memory import WIDENED, WideMemory


class _WideGangMemory(GangMemory, WideMemory):
    grid: Sequence[int]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writes: list[tuple[Array, Lanes, Line | None]] = []  # each with its tensor's writers

    def read(
        self, access: Access, dtype: DType, pointers: Any, mask: Any = None, other: Any = None
    ) -> Any:
        mask, held = partial(mask), np.float64 if dtype in WIDENED else dtype
        span, at = self._loading(access, dtype, pointers, mask)
        found = span and self._elements(access, span, dtype)[0].take(at).astype(held, copy=False)
        return masked(found, mask, other, held)

    def write(
        self,
        access: Access,
        dtype: DType,
        line: Line | None,
        pointers: Any,
        x: Any,
        mask: Any = None,
    ) -> None:
        if found := self._storing(dtype, pointers, x, mask):
            span, lanes, values = found
            self._credit(access, span, dtype, line, lanes)
            self._set(span, dtype, lanes.at, values)

    def update(
        self,
        access: Access,
        dtype: DType,
        line: Line | None,
        kind: str,
        pointers: Any,
        mask: Any,
        *operands: Any,
    ) -> None:
        fmt = self._run.rounds_to(line, WIDENED[dtype]) if dtype in WIDENED else None
        if found := self._postponed(access, pointers, operands[0], mask, ATOMICS[kind], dtype, fmt):
            self._credit(access, found[0], dtype, line, found[1])

    def _apply(
        self, span: Span, at: Array, x: Array, update: Any, dtype: DType, *more: Any
    ) -> None:
        fmt: Format | None = more[0]
        elements, _ = self._beside[span.start, dtype]
        for turn in turns(at):
            new = update(elements[at[turn]].astype(x.dtype), x[turn])
            self._set(span, dtype, at[turn], fmt.nearest(new) if fmt else new)

    def _set(self, span: Span, dtype: DType, at: Array, x: Array) -> None:
        elements, writers = self._beside[span.start, dtype]
        self._overwrite(span.elements(dtype), at, x.astype(np.float32) if dtype in WIDENED else x)
        if writers is not None:
            self._overwrite(elements, at, x)

    def _credit(
        self, access: Access, span: Span, dtype: DType, line: Line | None, lanes: Lanes
    ) -> None:
        if (writers := self._elements(access, span, dtype)[1]) is not None:
            self._writes.append((writers, lanes, line))

    def end_gang(self, is_last: bool) -> None:
        """Numbers the writers in their programs' order, so an element's last is its highest."""
        super().end_gang(is_last)
        writes, self._writes, known = self._writes, [], self._run.writers
        if not writes:
            return
        keys = [lanes.by * np.int64(len(writes)) + n for n, (_, lanes, _) in enumerate(writes)]
        ordered = np.sort(joined([x[np.diff(x, prepend=-1) != 0] for x in keys]))
        for (writers, lanes, _), own in zip(writes, keys, strict=True):
            self._journal.save(writers, lanes.at)
            numbers = (ordered.searchsorted(own) + len(known)).astype(writers.dtype)
            np.maximum.at(writers, lanes.at, numbers)
        programs, positions = np.divmod(ordered, len(writes))
        axes = 3 if math.prod(self.grid) > self.grid[0] else 1
        places = np.transpose(np.unravel_index(programs - 1, self.grid, "F")[:axes]).tolist()
        pairs = zip(positions.tolist(), places, strict=True)
        known += (Writer(writes[n][2], self._faults.kernel, tuple(place)) for n, place in pairs)


class ExactGangInterpreter(ExactInterpreter, GangInterpreter):
    _Memory = _WideGangMemory
    _memory: _WideGangMemory

    def _run_all(self, grid: Sequence[int], kernel: Body, values: list[Any]) -> None:
        run, self._memory.grid = self._exact, grid
        self._notes = before = run.inexact, run.quantizes
        writers = len(run.writers)
        try:
            super()._run_all(grid, kernel, values)
        except OneAtATime:
            run.inexact, run.quantizes = before
            del run.writers[writers:]
            raise

    def _switch(self, programs: Array) -> None:
        """A note is from the first program that has one. Only the gang's first is sure to be it."""
        notes, self._notes = self._notes, (self._exact.inexact, self._exact.quantizes)
        if notes != self._notes and self._memory.programs[0] != self._first:
            raise OneAtATime("a note that an earlier program may have too")
        super()._switch(programs)
