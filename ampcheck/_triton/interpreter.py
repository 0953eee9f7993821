"""Runs a kernel's Triton IR on the CPU, program by program."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._results import Reason
from ampcheck._triton import Function, KernelFault, Launches, TooLarge, Uninterpretable
from ampcheck._triton.casts import to_float, unsigned
from ampcheck._triton.checks import Checks
from ampcheck._triton.doubts import Doubtful, across, actual, differs
from ampcheck._triton.faults import Faults, raise_at
from ampcheck._triton.hints import Hints
from ampcheck._triton.memory import Memory, Span
from ampcheck._triton.operations import function_for
from ampcheck._triton.races import Program
from ampcheck._triton.ttir import DTYPES, MOST_KNOWN, Module, Operation, Region, symbol_of
from ampcheck._triton.turns import Stuck, give_way, in_turns
from ampcheck._triton.uses import ATOMIC, LOAD, STORE, Access, Uses

# Work is estimated and never timed, so that every machine skips the same cases.
_OPERATION_SECONDS, _ELEMENT_SECONDS, _PRODUCT_SECONDS = 2.5e-6, 2e-9, 5e-11
_TICK = 2.0**-40  # a block's work is a multiple of it, so that sums are the same in any order
_WEIGHTS = {"tt.load": 6, "tt.store": 6, "tt.atomic_rmw": 40, "tt.atomic_cas": 40, "tt.scan": 8}
LEEWAY = 2  # programs may differ, so only a forecast that is far too high ends a launch early
_VIEWS = ("arith.constant", "tt.make_range", "tt.splat", "tt.broadcast", "tt.expand_dims")

_WITHOUT_EFFECT = ("gpu.barrier", "ttg.barrier", "tt.print")
_RETURNS = ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return")
_ASSUME = "llvm.intr.assume"
WITH_EFFECT = (
    LOAD,
    STORE,
    *ATOMIC,
    _ASSUME,
    "tt.assert",
    "tt.call",
    "scf.if",
    "scf.for",
    "scf.while",
)
PATIENCE = 1024  # rounds of a loop that changes no memory, after which others get a turn
_SHORT = 16  # NumPy is slow along an axis of up to so many elements
_SEVERAL = list, tuple

# A function, its operands and its results, whether it only computes, and its operation.
Step = tuple[Function, list[str], list[str], bool, Operation]


@dataclass(frozen=True)
class Steps:
    """A block of the IR, ready to run."""

    arguments: list[str]
    steps: list[Step]
    branch: Operation | None  # to another block. Without one, it returns
    returned: list[str]
    seconds: float


Body = Callable[..., list[Any]]


class Interpreter:
    _Faults = Faults
    _program_axes = 0  # that a value has before its own

    def __init__(self, name: str, module: Module, library: Path, flushes: bool) -> None:
        """Prepares a kernel. A fault is placed at the innermost line outside `library`."""
        self._name, self._module, self._library, self._flushes = name, module, library, flushes
        self._accesses: list[Access] = []
        self._functions = {
            symbol: self._body(each.regions[0], each.values)
            for symbol, each in module.functions.items()
        }
        self._uses = Uses.of(module, self._accesses)
        self._values: dict[str, Any] = {}

    def launch(self, grid: Sequence[int], arguments: Sequence[Any], launches: Launches) -> float:
        """Returns the highest forecast of its work that was made."""
        symbol, kernel = next(iter(self._module.functions.items()))
        given = dict(zip(kernel.values, arguments, strict=True))
        self._launches, self._grid = launches, [*map(np.int32, grid)]
        self._forecast = 0.0
        self._faults = self._Faults(self._name, self._module, self._library, launches)
        spans = {name: replace(x) for name, x in given.items() if isinstance(x, Span)}
        self._open(spans, launches)
        memory = self._memory
        values = [
            memory.pointers[name] if name in spans else self._scalar(x, kind.dtype)
            for (name, x), kind in zip(given.items(), kernel.types, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                self._run_all(grid, self._functions[symbol], values)
        finally:
            self._values = {}
            del self._memory, self._checks
        return self._forecast

    def _run_all(self, grid: Sequence[int], kernel: Body, values: list[Any]) -> None:
        programs, faults = self._programs(grid, functools.partial(kernel, *values)), self._faults
        try:
            with contextlib.suppress(_Ended):
                in_turns(programs, lambda: self._memory.changes)
        except Uninterpretable as what:
            raise Uninterpretable(what.cause, faults.where(self._operation)) from None
        except KernelFault as fault:
            raise_at(fault, fault.file, fault.line, self._name)
        except AssertionError as error:
            raise_at(error, *faults.line(self._operation), self._name)

    def _open(self, spans: Mapping[str, Span], launches: Launches) -> None:
        self._memory = Memory(spans, self._uses, self._faults, launches.memory_at)
        self._checks = Checks(self._memory, self._faults)

    def _scalar(self, x: Any, dtype: np.dtype[Any]) -> Any:
        return np.array(x).astype(dtype) if dtype.kind in "ib" else to_float(np.float64(x), dtype)

    def _programs(self, grid: Sequence[int], body: Body) -> Iterator[Body]:
        launches, (width, height, depth) = self._launches, grid
        start, count = launches.spent, math.prod(grid)
        # `itertools.product` would first list a range, however long.
        rows = itertools.product(range(depth), range(height))
        for done, place in enumerate((x, y, z) for z, y in rows for x in range(width)):
            self._forecast = max(self._forecast, (launches.spent - start) / (done or 1) * count)
            if self._forecast > LEEWAY * launches.seconds:
                raise TooLarge
            self._switch_to(place, Program(place if count > width else place[0]), {})
            yield body

    def _switch_to(self, place: tuple[int, ...], program: Program, values: dict[str, Any]) -> None:
        self._place, self._program, self._values = place, program, values
        self._faults.program = program.label
        self._memory.races.switch_to(program)

    def _body(self, region: Region, arguments: list[str] | None = None) -> Body:
        """A region as a function. `arguments` are its first block's, if declared outside it."""
        blocks = {
            label: self._block(block.operations, block.arguments or arguments or [], region)
            for label, block in region.items()
        }
        return functools.partial(self._run, blocks, next(iter(blocks.values()), _EMPTY))

    def _block(self, operations: list[Operation], arguments: list[str], region: Region) -> Steps:
        last = operations[-1].name if operations else ""
        end = operations[-1] if last in _RETURNS or last.startswith("cf.") else None
        body = [each for each in operations if each is not end and each.name not in _WITHOUT_EFFECT]
        steps = [step for each in body for step in self._steps(each, region)]
        seconds = _OPERATION_SECONDS + sum(_seconds(x) for x in body if x.name != _ASSUME)
        branch = None if last in _RETURNS else end
        returned = end.values if end and not branch else []  # an empty `scf.yield` is not written
        return Steps(arguments, steps, branch, returned, round(seconds / _TICK) * _TICK)

    def _steps(self, operation: Operation, region: Region) -> Iterator[Step]:
        """The operation's own step, which raises if it cannot be interpreted, and its hints'."""
        results, hints = operation.results, None
        try:
            if unknown := [each.element for each in operation.types if each.element not in DTYPES]:
                raise Uninterpretable(f"the type {unknown[0]}")
            function = self._function(operation, region)
            hints = Hints.of(operation)
        except Uninterpretable as error:
            function = functools.partial(_refuse, error.cause)
        yield function, operation.operands, results, operation.name not in WITH_EFFECT, operation
        if hints:
            yield (
                functools.partial(self._hint, hints, operation),
                results,
                results,
                False,
                operation,
            )

    def _hint(self, hints: Hints, operation: Operation, x: Any) -> Any:
        return self._checks.hint(hints, operation, x)

    def _function(self, operation: Operation, region: Region) -> Function:
        return self._with_state(operation, region) or self._pure(operation)

    def _pure(self, operation: Operation, function: Function | None = None) -> Function:
        """An operation that only computes: by `function`, or else as usual."""
        return function or function_for(operation, self._flushes)

    def _run(self, blocks: dict[str, Steps], block: Steps, *given: Any) -> list[Any]:
        while True:
            found = self._execute(block, given)
            if block.branch is None:
                return found
            label, names = block.branch.successors[0 if self._condition(block.branch) else 1]
            block, given = blocks[label], tuple(self._values[name] for name in names)

    def _execute(self, block: Steps, given: Sequence[Any]) -> list[Any]:
        values, checks = self._values, self._checks
        value_of = values.__getitem__
        self._spend(block.seconds)
        values.update(zip(block.arguments, given, strict=False))
        for function, operands, results, is_pure, self._operation in block.steps:
            if checks.has_doubts and is_pure and Doubtful in map(type, map(value_of, operands)):
                found = across(function, *map(value_of, operands))
            else:
                found = function(*map(value_of, operands))
            if type(found) in _SEVERAL:
                values.update(zip(results, found, strict=True))
            elif results:
                values[results[0]] = found
        return [*map(value_of, block.returned)]

    def _spend(self, seconds: float) -> None:
        launches = self._launches
        launches.spent += seconds
        if launches.spent > launches.seconds:
            launches.spent = launches.seconds
            raise TooLarge

    def _condition(self, branch: Operation) -> Any:
        """Whether it goes to its first successor."""
        self._operation = branch
        if branch.name == "cf.br":
            return np.True_
        if branch.name != "cf.cond_br":
            raise Uninterpretable(f"the operation {branch.name}")
        condition = self._checks.decided(branch, self._values[branch.values[0]])
        if condition.ndim > self._program_axes:
            raise Uninterpretable("an early return in the function of a reduction or a scan")
        return condition

    def _with_state(self, operation: Operation, region: Region) -> Function | None:
        if operation.name.startswith(("arith.", "math.")):
            return None
        words, declared = operation.words, operation.declared
        if operation.name in (LOAD, STORE, *ATOMIC):
            self._accesses.append(access := Access.of(operation, region))
        match operation.name:
            case "tt.get_program_id":
                return lambda: np.int32(self._place["xyz".index(words[0])])
            case "tt.get_num_programs":
                return lambda: self._grid["xyz".index(words[0])]
            case "tt.load":
                dtype = DTYPES[operation.types[-1].element]
                return lambda *x: self._checks.load(access, dtype, *x)
            case "tt.store":
                return lambda *x: self._checks.store(access, *x)
            case "tt.atomic_rmw":
                return lambda at, x, mask=None: self._checks.atomic(access, words[0], at, mask, x)
            case "tt.atomic_cas":
                return lambda at, *x: self._checks.atomic(access, "cas", at, None, *x)
            case "tt.ptr_to_int":
                return lambda x: self._memory.address_of(x)
            case "tt.int_to_ptr":
                return lambda x: self._memory.pointer_to(x)
            case "llvm.intr.assume":
                return lambda x: self._checks.assume(operation, x)
            case "tt.assert":
                return functools.partial(self._assert, operation)
            case "tt.call":
                return functools.partial(self._call, symbol_of(operation))
            case "scf.if":
                branches = map(self._body, [*operation.regions, {}][:2])
                return functools.partial(self._if, operation, *branches)
            case "scf.for":
                body = self._body(operation.regions[0], declared)
                return functools.partial(self._for, operation, body, words[0] == "unsigned")
            case "scf.while":
                before, after = operation.regions
                bodies = self._body(before, declared), self._body(after)
                return functools.partial(self._while, operation, *bodies)
            case "tt.reduce" | "tt.scan":
                return self._combining(operation, self._body(operation.regions[0]))
        return None

    def _combining(self, operation: Operation, combine: Body) -> Function:
        axis = int(operation.attribute("axis")) + self._program_axes
        if operation.name == "tt.reduce":
            return functools.partial(_reduce, combine, axis)
        order = -1 if operation.attribute("reverse") == "true" else 1
        return functools.partial(_scan, combine, axis, order)

    def _call(self, symbol: str, *arguments: Any) -> list[Any]:
        callers, self._values = self._values, {}
        try:
            return self._functions[symbol](*arguments)
        finally:
            self._values = callers

    def _assert(self, operation: Operation, condition: Any) -> None:
        if not self._checks.decided(operation, condition).all():
            raise AssertionError(f"the kernel's assertion fails at {self._faults.where(operation)}")

    def _if(self, operation: Operation, then: Body, otherwise: Body, condition: Any) -> list[Any]:
        if not (condition := self._checks.decided(operation, condition)).ndim:
            return then() if condition else otherwise()
        # The function of a reduction is written for scalars, and is run on many at once.
        return [np.where(condition, *pair) for pair in zip(then(), otherwise(), strict=True)]

    def _for(self, operation: Operation, body: Body, is_unsigned: bool, *xs: Any) -> list[Any]:
        """It goes on while the counter is below the end. Triton reverses only a constant step."""
        bounds, carried = [self._checks.decided(operation, x) for x in xs[:3]], list(xs[3:])
        start, end, step = (int(unsigned(x) if is_unsigned else x) for x in bounds)
        if start < end and step <= 0:
            self._never_ends(operation, f"counts up from {start:,} to {end:,} by {step:,}")
        for i in range(start, end, max(step, 1)):
            carried = body(np.int64(i).astype(bounds[0].dtype), *carried)
        return carried

    def _while(self, operation: Operation, before: Body, after: Body, *carried: Any) -> list[Any]:
        memory, idle = self._memory, 0
        while True:
            changes, last = memory.changes, carried
            condition, *found = before(*carried)
            if not self._checks.decided(operation, condition):
                return found
            carried = (*after(*found),)
            if memory.changes == changes:
                pairs, idle = zip(map(actual, last), map(actual, carried), strict=True), idle + 1
                is_spinning = not any(differs(*each).any() for each in pairs)
                if is_spinning or idle % PATIENCE == 0:
                    self._wait(operation, changes if is_spinning else None)

    def _wait(self, operation: Operation, until_changed: int | None) -> None:
        own = self._place, self._program, self._values
        try:
            give_way(until_changed)
        except Stuck:
            self._switch_to(*own)
            self._never_ends(operation, "waits for what no program that can run will do")
        self._switch_to(*own)

    def _never_ends(self, operation: Operation, does: str) -> None:
        said = f"{self._name} never ends. {self._faults.at(operation)} {does}."
        self._faults.report(Reason.NEVER_ENDS, said, operation)
        raise _Ended


class _Ended(Exception):
    """The launch cannot go on after its fault."""


_EMPTY = Steps([], [], None, [], 0.0)


@functools.lru_cache(MOST_KNOWN)
def _seconds(operation: Operation) -> float:
    is_free = operation.name in _VIEWS or operation.name.startswith("scf.")
    size = 0 if is_free else operation.size
    weight = _WEIGHTS.get(operation.name, 1)
    if operation.name.startswith("math.") or operation.name == "tt.extern_elementwise":
        weight = 5
    seconds = weight * (_OPERATION_SECONDS + size * _ELEMENT_SECONDS)
    if operation.name in ("tt.dot", "tt.dot_scaled"):
        shapes = [each.shape for each in operation.types]
        seconds += 5 * seconds + math.prod(shapes[0]) * shapes[-1][-1] * _PRODUCT_SECONDS
    return seconds


def _refuse(what: str, *_: Any) -> None:
    raise Uninterpretable(what)


def _reduce(combine: Body, axis: int, *operands: Any) -> list[Any]:
    """Reduces as a balanced tree. Every axis of a block is a power of two long."""
    order = axis, *(n for n in range(operands[0].ndim) if n != axis)
    xs = [x.transpose(order) for x in operands]
    while half := len(xs[0]) // 2:
        if half <= _SHORT:
            xs = [np.ascontiguousarray(x) for x in xs]
        xs = _combined(combine, [x[:half] for x in xs], [x[half:] for x in xs])
    return [x[0] for x in xs]


def _scan(combine: Body, axis: int, order: int, *operands: Any) -> list[Any]:
    """Scans in rounds, each of which doubles the run of elements that a result covers."""
    xs, reach = [x.swapaxes(0, axis)[::order].copy() for x in operands], 1
    while reach < len(xs[0]):
        found = _combined(combine, [x[:-reach] for x in xs], [x[reach:] for x in xs])
        xs = [np.concatenate([x[:reach], new]) for x, new in zip(xs, found, strict=True)]
        reach *= 2
    return [x[::order].swapaxes(0, axis) for x in xs]


def _combined(combine: Body, left: list[Any], right: list[Any]) -> list[Any]:
    shape = left[0].shape
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x in combine(*left, *right)]
