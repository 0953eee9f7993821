"""Finds accesses of two programs to one element that nothing puts in order.

Programs are ordered only as in CUDA's memory model: by an atomic that releases, and a later one at
the same address that acquires. So a race shows whichever of its two programs runs first here.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._results import Reason
from ampcheck._triton.casts import unsigned
from ampcheck._triton.faults import Faults
from ampcheck._triton.uses import LOAD, STORE, Access


@dataclass
class _Stretch:
    """What a program does between two releases."""

    bit: int | None = None  # it gets one when it is released


@dataclass(eq=False)
class Program:
    label: int | tuple[int, ...]  # its place on the grid
    stretch: _Stretch = field(default_factory=_Stretch)
    follows: int = 0  # a bit for each stretch that is known to lie before what it does now


class Shadow:
    """For each element of a tensor, the number of the last access of each kind, or 0."""

    def __init__(self, name: str, elements: Array, is_read: bool) -> None:
        self.name, self.elements = name, elements
        self.touched = np.zeros(len(elements), np.int32)  # by a load or a store
        self.changed = np.zeros(len(elements), np.int32) if is_read else None  # by a store
        self.updated: Array | None = None  # changed by an atomic


class Races:
    """The accesses of one launch. One that leaves an element as it was counts as a load."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._log: list[Any] = [None]  # by number, each access with its program and its stretch
        # A program's accesses are noted when it stops, or they would hide those of others from it.
        self._pending: list[tuple[Array, Array, int]] = []
        self._released: dict[int, int] = {}  # by address, a bit for each stretch
        self._releases = 0

    def switch_to(self, program: Program) -> None:
        for numbers, at, number in self._pending:
            numbers[at] = number
        self._pending.clear()
        self._program, self._first = program, len(self._log)

    def load(self, access: Access, shadow: Shadow, at: Array) -> None:
        self._check(access, shadow, at, shadow.changed)
        self._check(access, shadow, at, shadow.updated)
        self._pending.append((shadow.touched, at, self._logged(access)))

    def store(self, access: Access, shadow: Shadow, at: Array, x: Array) -> None:
        """Comes before the store itself."""
        number, changed = self._logged(access), shadow.changed
        self._check(access, shadow, at, shadow.updated)
        if changed is not None or np.count_nonzero(shadow.touched.take(at)):
            changes = at[unsigned(shadow.elements.take(at)) != unsigned(x)]
            self._check(access, shadow, changes, shadow.touched)
            if changed is not None:
                # Whoever stores the same value again may load it, no matter who came first.
                if len(changes) < len(at):
                    changed[at[changed.take(at) != 0]] = number
                changed[changes] = number
        self._pending.append((shadow.touched, at, number))

    def atomic(self, access: Access, shadow: Shadow, at: Array, changes: Array) -> None:
        """Atomics never race with one another."""
        self._check(access, shadow, at, shadow.changed)
        self._check(access, shadow, changes, shadow.touched)
        if shadow.updated is None:
            shadow.updated = np.zeros_like(shadow.touched)
        if access.is_used:  # it has seen the earlier ones, so it may reset a counter that is full
            shadow.updated[at] = 0
        self._pending.append((shadow.updated, changes, self._logged(access)))

    def acquire(self, addresses: list[int]) -> None:
        for stretches in {self._released.get(each, 0) for each in addresses}:
            self._program.follows |= stretches

    def release(self, addresses: list[int]) -> None:
        program = self._program
        program.stretch.bit, program.stretch = self._releases, _Stretch()
        program.follows |= 1 << self._releases
        self._releases += 1
        before = [self._released.get(each, 0) for each in addresses]
        joined = {each: each | program.follows for each in set(before)}
        self._released.update(zip(addresses, map(joined.__getitem__, before), strict=True))

    def _logged(self, access: Access) -> int:
        self._log.append((access, self._program, self._program.stretch))
        return len(self._log) - 1

    def _check(self, access: Access, shadow: Shadow, at: Array, numbers: Array | None) -> None:
        if numbers is None or not np.count_nonzero(earlier := numbers.take(at)):
            return
        own = self._program
        for number in np.unique(earlier[(earlier > 0) & (earlier < self._first)]).tolist():
            other, program, stretch = self._log[number]
            if program is not own and (stretch.bit is None or not own.follows >> stretch.bit & 1):
                self._report(access, shadow.name, at[earlier == number][0], other, program)
                return

    def _report(self, access: Access, name: str, index: int, other: Access, by: Program) -> None:
        faults = self._faults
        if not faults.has(Reason.RACE):
            does = "loads" if access.operation.name == LOAD else "changes"
            did = {LOAD: "loads", STORE: "stores"}.get(other.operation.name, "updates")
            said = (
                f"Programs of {faults.kernel} race for an element of {name}, and a GPU may run "
                f"them in either order. {faults.at(access.operation)} {does} index {index:,}. "
                f"Program {by.label} {did} it at {faults.where(other.operation)}."
            )
            faults.report(Reason.RACE, said, access.operation)
