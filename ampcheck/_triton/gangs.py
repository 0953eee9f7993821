"""Runs many programs in step, as one array: a *gang*. It gives what they give one at a time.

Where they branch apart, each side runs as a smaller gang. At a fault, or wherever their order could
matter, all is undone and OneAtATime is raised.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._results import Reason
from ampcheck._triton import Function, Launches, TooLarge, Uninterpretable
from ampcheck._triton.casts import unsigned
from ampcheck._triton.checks import Checks
from ampcheck._triton.doubts import Doubtful, across, actual, differs, doubts_of, under, unknown
from ampcheck._triton.faults import Faults
from ampcheck._triton.gang_memory import GangMemory, OneAtATime
from ampcheck._triton.gang_operations import for_gang, full, whole
from ampcheck._triton.hints import Hints, hold_for_all
from ampcheck._triton.interpreter import (
    LEEWAY,
    PATIENCE,
    WITH_EFFECT,
    Body,
    Interpreter,
    Step,
    Steps,
)
from ampcheck._triton.memory import Span, Unwritten
from ampcheck._triton.ttir import Operation, Region, walk
from ampcheck._triton.uses import ATOMIC, Access

LANES = 2**17  # of a gang's largest block, so that its arrays stay in the processor's cache
_MOST_VALUES = 256  # of that size, which a gang holds until it ends
_WITH_STATE = {*WITH_EFFECT, "tt.get_program_id", "tt.get_num_programs"} - {"scf.if"}


class _GivingUp(Faults):
    """It gives up even at a known kind of fault, so that equal launches always run alike."""

    def has(self, reason: Reason) -> bool:
        return False

    def report(self, reason: Reason, *_: Any) -> None:
        raise OneAtATime(reason)

    def at(self, operation: Operation) -> str:
        return ""


class _GangChecks(Checks):
    """No unwritten value counts as put back, since only its own program may do that."""

    def _unwritten(self, access: Access, x: Any, found: Unwritten, pointers: Any = None) -> Any:
        if type(x) is Doubtful:  # one program's new doubt would take the place of another's old one
            raise OneAtATime("a doubtful load of unwritten memory")
        self.has_doubts = True
        return unknown(x, found.lanes, id(access), "", None)


class _Part(dict[str, Any]):
    """The values of some of a gang's programs. Each is cut out when it is first used."""

    def __init__(self, values: dict[str, Any], positions: Array) -> None:
        self._whole, self._positions = values, positions

    def __missing__(self, name: str) -> Any:
        self[name] = found = _cut(self._whole[name], self._positions)
        return found


class GangInterpreter(Interpreter):
    _Faults, _program_axes = _GivingUp, 1
    _memory: GangMemory

    @functools.cached_property
    def _width(self) -> int:
        """The elements of the largest block. It counts for more if very many values are kept."""
        regions = (x for each in self._module.functions.values() for x in each.regions)
        sizes = [each.size for each in walk(*regions)]
        return max(*sizes, sum(sizes) // _MOST_VALUES, 1)

    def _open(self, spans: Mapping[str, Span], launches: Launches) -> None:
        self._memory = GangMemory(spans, self._uses, self._faults, launches.memory_at)
        self._checks = _GangChecks(self._memory, self._faults)

    def _run_all(self, grid: Sequence[int], kernel: Body, values: list[Any]) -> None:
        launches, memory, count = self._launches, self._memory, math.prod(grid)
        values, spent = [np.reshape(x, 1) for x in values], 0.0
        memory.is_alone, self._is_combining = count == 1, False
        gangs = max(math.ceil(count * self._width / LANES), 1)
        size = max(math.ceil(count / gangs), 1)
        try:
            if count >= 2**31:
                raise OneAtATime("too many programs to number")
            for first in range(0, count, size):
                programs = np.arange(first + 1, min(first + size, count) + 1, dtype=np.int32)
                self._start(programs, launches.seconds - launches.spent - spent, count)
                kernel(*values)
                self._switch(programs)
                memory.end_gang(first + size >= count)
                spent = self._count(spent, programs, count)
        except (OneAtATime, Uninterpretable, AssertionError) as why:
            memory.undo()
            raise OneAtATime(*why.args) from None
        launches.spent += spent

    # Work is counted for each program, since the limit must strike where it does one at a time.

    def _start(self, programs: Array, left: float, count: int) -> None:
        self._first, self._memory.programs, self._values = int(programs[0]), programs, {}
        self._work, self._pending, self._total = np.zeros(len(programs)), 0.0, 0.0
        # With more, the launch is too large, which its first program mostly shows sooner.
        self._most = min(left, LEEWAY * self._launches.seconds / count) * len(programs)

    def _spend(self, seconds: float) -> None:
        self._pending += seconds  # for each running program

    def _switch(self, programs: Array) -> None:
        running = self._memory.programs
        self._work[running - self._first] += self._pending
        self._total += self._pending * len(running)
        self._pending, self._memory.programs = 0.0, programs

    def _expect(self, seconds: float) -> None:
        """Gives up if so much more work for each running program would be too much."""
        if self._total + (self._pending + seconds) * len(self._memory.programs) > self._most:
            raise OneAtATime("too much work")

    def _count(self, before: float, programs: Array, count: int) -> float:
        """The launch's work so far. Raises TooLarge as it would be raised one at a time."""
        launches, spent = self._launches, before + self._work.cumsum()
        forecasts = spent / programs * count * (programs < count)
        self._forecast = max(self._forecast, float(forecasts.max()))
        is_over = launches.spent + spent > launches.seconds
        if is_over[-1] or self._forecast > LEEWAY * launches.seconds:
            last = (is_over | (forecasts > LEEWAY * launches.seconds)).argmax()
            launches.spent = min(launches.spent + float(spent[last]), launches.seconds)
            raise TooLarge
        return float(spent[-1])

    # Operations

    def _with_state(self, operation: Operation, region: Region) -> Function | None:
        if operation.name == "tt.get_program_id":
            return functools.partial(self._program_id, "xyz".index(operation.words[0]))
        if operation.name == "tt.get_num_programs":
            return lambda: self._grid["xyz".index(operation.words[0])].reshape(1)
        return super()._with_state(operation, region)

    def _pure(self, operation: Operation, function: Function | None = None) -> Function:
        return for_gang(operation, super()._pure(operation, function))

    def _steps(self, operation: Operation, region: Region) -> Iterator[Step]:
        steps = super()._steps(operation, region)
        function, operands, results, is_pure, _ = next(steps)
        if operation.name in ATOMIC:
            function = functools.partial(_with_all_lanes, function, operation.types[-1].shape)
        yield function, operands, results, is_pure and not operation.regions, operation
        yield from steps

    def _program_id(self, axis: int) -> Array:
        if self._grid[axis] == 1:
            return np.zeros(1, np.int32)
        found: Array = (self._memory.programs - 1) // math.prod(self._grid[:axis])
        return found % self._grid[axis]

    def _hint(self, hints: Hints, operation: Operation, x: Any) -> Any:
        is_known = not operation.regions and actual(x).ndim == len(hints.shape) + 1
        if not (is_known and hold_for_all(hints, whole([actual(x)], hints.shape)[0])):
            raise OneAtATime("a hint that is false")
        return x

    def _combining(self, operation: Operation, combine: Body) -> Function:
        function, shape = super()._combining(operation, combine), operation.types[0].shape
        inside = [*walk(*operation.regions)]
        own = {name for x in inside for name in x.results}
        own.update(*(block.arguments for block in operation.regions[0].values()))
        outer = {name for x in inside for name in x.values} - own
        is_simple = len(operation.regions[0]) == 1 and not any(
            x.name in _WITH_STATE or any(each.shape for each in x.types) for x in inside
        )

        def combined(*xs: Any) -> Any:
            return function(*whole(xs, shape))

        def run(*xs: Any) -> Any:
            if not is_simple or any(np.shape(self._values[name]) != (1,) for name in outer):
                raise OneAtATime("a reduction's function that does more than compute")
            self._is_combining, before = True, self._pending
            doubts = doubts_of(*xs) if self._checks.has_doubts else []
            found = across(combined, *xs) if doubts else combined(*xs)
            self._is_combining = False
            if doubts:  # a program repeats the work only for the doubts that it has itself
                once = (self._pending - before) / (1 + len(doubts))
                self._pending, running = before + once, self._memory.programs - self._first
                for doubt in doubts:
                    lanes = whole([differs(under(doubt, x), actual(x)) for x in xs], shape)
                    self._work[running] += once * np.any(lanes, (0, *range(2, len(shape) + 2)))
            return found

        return run

    # Control flow

    def _run(self, blocks: dict[str, Steps], block: Steps, *given: Any) -> list[Any]:
        while True:
            found = self._execute(block, given)
            if block.branch is None:
                return found
            condition, ways = self._condition(block.branch), block.branch.successors
            if 0 < (taken := np.count_nonzero(condition)) < condition.size:
                sides = (functools.partial(self._go, blocks, *each) for each in ways)
                return self._apart(condition, *sides)
            label, names = ways[0 if taken else 1]
            block, given = blocks[label], tuple(self._values[name] for name in names)

    def _go(self, blocks: dict[str, Steps], label: str, names: list[str]) -> list[Any]:
        return self._run(blocks, blocks[label], *(self._values[name] for name in names))

    def _if(self, operation: Operation, then: Body, otherwise: Body, condition: Any) -> list[Any]:
        if self._is_combining:  # the condition is one of lanes, and not of programs
            return super()._if(operation, then, otherwise, condition)
        condition = self._checks.decided(operation, condition)
        if 0 < (taken := np.count_nonzero(condition)) < len(condition):
            return self._apart(condition, then, otherwise)
        return then() if taken else otherwise()

    def _for(self, operation: Operation, body: Body, is_unsigned: bool, *xs: Any) -> list[Any]:
        bounds, carried = [self._checks.decided(operation, x) for x in xs[:3]], list(xs[3:])
        ranges = np.broadcast(*(map(unsigned, bounds) if is_unsigned else bounds))
        counts = [_rounds(*map(int, each)) for each in ranges]

        def rounds(count: int, counter: Any, step: Any, *carried: Any) -> list[Any]:
            for left in reversed(range(count)):
                before = self._pending
                carried, counter = (*body(counter, *carried),), counter + step
                self._expect(max(self._pending - before, 0) * left if left == count - 1 else 0)
            return [counter, step, *carried]

        carried = [bounds[0], bounds[2], *carried]
        if min(counts) == max(counts):
            return rounds(counts[0], *carried)[2:]
        # The programs go on together, and each leaves when it has had its rounds.
        each_has, positions, done, parts = np.array(counts), np.arange(len(counts)), 0, []
        for count in sorted(set(counts)):
            carried = self._among(positions, functools.partial(rounds, count - done, *carried))
            leaves = each_has[positions] == count
            parts.append((positions[leaves], [_cut(x, leaves) for x in carried[2:]]))
            positions, carried = positions[~leaves], [_cut(x, ~leaves) for x in carried]
            done = count
        return _merged(parts)

    def _while(self, operation: Operation, before: Body, after: Body, *given: Any) -> list[Any]:
        positions, carried, parts = np.arange(len(self._memory.programs)), list(given), []
        for _ in range(PATIENCE):  # a program that goes on longer may have to give way
            condition, *found = self._among(positions, functools.partial(before, *carried))
            stays = full(self._checks.decided(operation, condition), positions.shape)
            if not stays.all():
                parts.append((positions[~stays], [_cut(x, ~stays) for x in found]))
                if not stays.any():
                    return _merged(parts)
                positions, found = positions[stays], [_cut(x, stays) for x in found]
            carried = self._among(positions, functools.partial(after, *found))
            self._expect(0)
        raise OneAtATime("a loop that may never end")

    def _apart(self, condition: Array, then: Body, otherwise: Body) -> list[Any]:
        sides = (condition.nonzero()[0], then), ((~condition).nonzero()[0], otherwise)
        return _merged([(positions, self._among(positions, body)) for positions, body in sides])

    def _among(self, positions: Array, body: Body) -> list[Any]:
        """Runs the body for these of the running programs."""
        programs, values = self._memory.programs, self._values
        if len(positions) == len(programs):
            return body()
        self._switch(programs[positions])
        self._values = _Part(values, positions)
        found = body()
        self._switch(programs)
        self._values = values
        return found


def _with_all_lanes(atomic: Function, shape: Shape, pointers: Any, *xs: Any) -> Any:
    """In an atomic each lane counts, even if it is like another."""
    return atomic(across(lambda x: whole([x], shape)[0], pointers), *xs)


def _rounds(start: int, end: int, step: int) -> int:
    if start < end and step <= 0:
        raise OneAtATime("a loop that never ends")
    return max(-((start - end) // max(step, 1)), 0)


def _cut(x: Any, positions: Array) -> Any:
    if type(x) is Doubtful:
        return across(lambda each: _cut(each, positions), x)
    return x if len(x) == 1 else x[positions]


def _merged(parts: list[tuple[Array, list[Any]]]) -> list[Any]:
    """The values of a gang, from those of its parts at their positions."""

    def merged(*xs: Any) -> Any:
        shape = map(max, zip(*(x.shape[1:] for x in xs), strict=True))
        found = np.empty((sum(len(at) for at, _ in parts), *shape), xs[0].dtype)
        for (at, _), x in zip(parts, xs, strict=True):
            found[at] = x
        return found

    each_value = zip(*(values for _, values in parts), strict=True)
    return [across(merged, *xs) for xs in each_value] if parts[1:] else parts[0][1]
