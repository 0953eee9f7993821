"""Runs a kernel's Triton IR on the CPU, one program after another."""

import functools
import itertools
import linecache
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._errors import shortened, shown_path
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._triton import Function, KernelFault, Launches, TooLarge, Uninterpretable
from ampcheck._triton.casts import to_float, unsigned
from ampcheck._triton.memory import ATOMICS, Memory, Span
from ampcheck._triton.operations import function_for
from ampcheck._triton.ttir import DTYPES, Module, Operation, Region, symbol_of, values_in

# Work is estimated and never timed, so that every machine skips the same cases.
_OPERATION_SECONDS, _ELEMENT_SECONDS, _PRODUCT_SECONDS = 2.5e-6, 2e-9, 5e-11
_WEIGHTS = {"tt.load": 6, "tt.store": 6, "tt.atomic_rmw": 40, "tt.atomic_cas": 40, "tt.scan": 8}
_VIEWS = ("arith.constant", "tt.make_range", "tt.splat", "tt.broadcast", "tt.expand_dims")

_WITHOUT_EFFECT = ("gpu.barrier", "ttg.barrier", "llvm.intr.assume", "tt.print")
_RETURNS = ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return")


@dataclass(frozen=True)
class _Block:
    arguments: list[str]
    steps: list[tuple[Function, list[str], list[str], Operation]]  # with operands and results
    end: Operation | None  # an empty `scf.yield` is not written
    returned: list[str]
    seconds: float


_Body = Callable[..., list[Any]]


class Interpreter:
    def __init__(self, name: str, module: Module, library: Path) -> None:
        """Prepares a kernel. A fault is placed at the innermost line outside `library`."""
        self._name, self._module, self._library = name, module, library
        self._functions = {
            symbol: self._body(each.regions[0], each.values)
            for symbol, each in module.functions.items()
        }
        self._values: dict[str, Any] = {}

    def launch(self, grid: Sequence[int], arguments: Sequence[Any], launches: Launches) -> None:
        symbol, kernel = next(iter(self._module.functions.items()))
        self._launches, self._grid = launches, [*map(np.int32, grid)]
        self._memory = Memory(self._report_stray, self._report_race)
        values = [
            self._argument(x, kind.dtype) for x, kind in zip(arguments, kernel.types, strict=True)
        ]
        start, count = launches.spent, math.prod(grid)
        try:
            with np.errstate(all="ignore"):
                for done, (z, y, x) in enumerate(_programs(*grid), 1):
                    self._program, self._number = (x, y, z), done
                    self._functions[symbol](*values)
                    # Programs may differ, so only a forecast that is far too high ends it early.
                    if (launches.spent - start) / done * count > 2 * launches.seconds:
                        raise TooLarge
        except Uninterpretable as what:
            raise Uninterpretable(what.cause, self._where()) from None
        except KernelFault as fault:
            _raise_at_its_line(fault.with_traceback(None), self._name)
        finally:
            self._values.clear()

    def _argument(self, x: Any, dtype: np.dtype[Any]) -> Any:
        if isinstance(x, Span):
            return self._memory.pointer(x)
        return np.array(x).astype(dtype) if dtype.kind in "ib" else to_float(np.float64(x), dtype)

    def _body(self, region: Region, arguments: list[str] | None = None) -> _Body:
        """A region as a function. `arguments` are its first block's, if declared outside it."""
        blocks = {
            label: self._block(block.operations, block.arguments or arguments or [])
            for label, block in region.items()
        }
        return functools.partial(self._run, blocks, next(iter(blocks.values()), _EMPTY))

    def _block(self, operations: list[Operation], arguments: list[str]) -> _Block:
        last = operations[-1].name if operations else ""
        end = operations[-1] if last in _RETURNS or last.startswith("cf.") else None
        steps = [
            (self._function(each), _operands(each), each.results, each)
            for each in operations
            if each is not end and each.name not in _WITHOUT_EFFECT
        ]
        seconds = _OPERATION_SECONDS + sum(_seconds(each) for *_, each in steps)
        return _Block(arguments, steps, end, end.values if end else [], seconds)

    def _run(self, blocks: dict[str, _Block], block: _Block, *given: Any) -> list[Any]:
        values, launches = self._values, self._launches
        while True:
            launches.spent += block.seconds
            if launches.spent > launches.seconds:
                raise TooLarge
            values.update(zip(block.arguments, given, strict=False))
            for function, operands, results, self._operation in block.steps:
                found = function(*[values[name] for name in operands])
                if type(found) in (list, tuple):
                    values.update(zip(results, found, strict=True))
                elif results:
                    values[results[0]] = found
            if block.end is None or block.end.name in _RETURNS:
                return [values[name] for name in block.returned]
            label, names = self._branch(block.end)
            block, given = blocks[label], tuple(values[name] for name in names)

    def _branch(self, operation: Operation) -> tuple[str, list[str]]:
        self._operation, taken = operation, 0
        if operation.name == "cf.cond_br":
            if (condition := self._values[operation.values[0]]).ndim:
                raise Uninterpretable("an early return in the function of a reduction or a scan")
            taken = 0 if condition else 1
        elif operation.name != "cf.br":
            raise Uninterpretable(f"the operation {operation.name}")
        label, arguments = re.findall(r"(\^\w+)([^^]*)", operation.text)[taken]
        return label, values_in(arguments)

    def _function(self, operation: Operation) -> Function:
        """The operation as a function. One that cannot be interpreted raises when reached."""
        try:
            if unknown := [each.element for each in operation.types if each.element not in DTYPES]:
                raise Uninterpretable(f"the type {unknown[0]}")
            return self._with_state(operation) or function_for(operation)
        except Uninterpretable as error:
            return functools.partial(_refuse, error.cause)

    def _with_state(self, operation: Operation) -> Function | None:
        words, declared = operation.text.replace(",", " ").split(), _declared(operation)
        match operation.name:
            case "tt.get_program_id":
                return lambda: np.int32(self._program["xyz".index(words[0])])
            case "tt.get_num_programs":
                return lambda: self._grid["xyz".index(words[0])]
            case "tt.load":
                dtype = DTYPES[operation.types[-1].element]
                return lambda *x: self._memory.load(dtype, *x)
            case "tt.store":
                return lambda *x: self._memory.store(self._number, *x)
            case "tt.atomic_rmw":
                update = ATOMICS[words[0]]
                return lambda at, x, mask=None: self._memory.atomic(update, at, [x], mask)
            case "tt.atomic_cas":
                return lambda at, *x: self._memory.atomic(ATOMICS["cas"], at, [*x], None)
            case "tt.ptr_to_int":
                return lambda x: self._memory.address_of(x)
            case "tt.int_to_ptr":
                return lambda x: self._memory.pointer_to(x)
            case "tt.assert":
                return self._assert
            case "tt.call":
                return functools.partial(self._call, symbol_of(operation))
            case "scf.if":
                return functools.partial(_if, *map(self._body, [*operation.regions, {}][:2]))
            case "scf.for":
                body = self._body(operation.regions[0], declared)
                return functools.partial(_for, body, words[0] == "unsigned")
            case "scf.while":
                before, after = operation.regions
                return functools.partial(_while, self._body(before, declared), self._body(after))
            case "tt.reduce" | "tt.scan":
                combine, axis = self._body(operation.regions[0]), int(operation.attribute("axis"))
                if operation.name == "tt.reduce":
                    return functools.partial(_reduce, combine, axis)
                order = -1 if operation.attribute("reverse") == "true" else 1
                return functools.partial(_scan, combine, axis, order)
        return None

    def _call(self, symbol: str, *arguments: Any) -> list[Any]:
        callers, self._values = self._values, {}
        try:
            return self._functions[symbol](*arguments)
        finally:
            self._values = callers

    def _assert(self, condition: Any) -> None:
        if not condition.all():
            raise AssertionError(f"the kernel's assertion fails at {self._where()}")

    def _report_stray(self, tensor: str, where: str) -> None:
        reads = self._operation.name == "tt.load"
        # A baseline knows a fault by its cause, which must outlast an edit of the file.
        cause = f"{self._name} {'reads' if reads else 'writes'} outside {tensor}."
        said = f"{cause} At {self._where()}, {self._who()} reaches {where}."
        reason = Reason.READ_OUTSIDE if reads else Reason.WROTE_OUTSIDE
        self._raise_if_asked(reason, said)
        fault = Verdict((Finding(reason, said=said, cause=cause),))
        self._launches.fault = self._launches.fault or fault

    def _report_race(self, tensor: str, index: int) -> None:
        said = (
            f"Programs of {self._name} store different values to one element of {tensor}, and a "
            f"GPU may keep either. At {self._where()}, {self._who()} changes index {index:,}."
        )
        self._raise_if_asked(Reason.RACE, said)
        self._launches.race = self._launches.race or said

    def _raise_if_asked(self, reason: Reason, said: str) -> None:
        if self._launches.raises:
            raise KernelFault(reason, said, *self._line())

    def _who(self) -> str:
        return f"program {self._program if max(self._grid[1:]) > 1 else self._program[0]}"

    def _line(self) -> tuple[str, int]:
        lines = self._module.lines_of(self._operation.location)
        return next((at for at in lines if not Path(at[0]).is_relative_to(self._library)), ("", 0))

    def _where(self) -> str:
        file, line = self._line()
        source = shortened(linecache.getline(file, line).strip(), 100)
        return (
            f"{shown_path(Path(file))}:{line}, `{source}`" if file else f"some line of {self._name}"
        )


def _raise_at_its_line(fault: KernelFault, kernel: str) -> None:
    """No Python frame runs a kernel's source, so one is made for the traceback."""
    width = len(linecache.getline(fault.file, fault.line).rstrip())
    code = compile(f"raise({'fault':{max(width - 7, 5)}})", fault.file, "exec")
    exec(code.replace(co_name=kernel, co_firstlineno=fault.line), {"fault": fault})


_EMPTY = _Block([], [], None, [], 0.0)


def _programs(x: int, y: int, z: int) -> Any:
    """Each program's (z, y, x). `itertools.product` would first list a range, however long."""
    return ((k, j, i) for k, j in itertools.product(range(z), range(y)) for i in range(x))


def _declared(operation: Operation) -> list[str]:
    """A loop's variables, which it names with their first values: `%i = %start`."""
    return re.findall(r"(%[\w$.-]+) = ", operation.text) if operation.regions else []


def _operands(operation: Operation) -> list[str]:
    return [name for name in operation.values if name not in _declared(operation)]


def _seconds(operation: Operation) -> float:
    shapes = [each.shape for each in operation.types]
    is_free = operation.name in _VIEWS or operation.name.startswith("scf.")
    size = 0 if is_free else max(map(math.prod, shapes), default=0)
    weight = _WEIGHTS.get(operation.name, 1)
    if operation.name.startswith("math.") or operation.name == "tt.extern_elementwise":
        weight = 5
    seconds = weight * (_OPERATION_SECONDS + size * _ELEMENT_SECONDS)
    if operation.name == "tt.dot":
        seconds += 5 * seconds + math.prod(shapes[0]) * shapes[1][-1] * _PRODUCT_SECONDS
    return seconds


def _refuse(what: str, *_: Any) -> None:
    raise Uninterpretable(what)


def _if(then: _Body, otherwise: _Body, condition: Any) -> list[Any]:
    if not condition.ndim:
        return then() if condition else otherwise()
    # The function of a reduction is written for scalars, and is run on many at once.
    return [np.where(condition, *pair) for pair in zip(then(), otherwise(), strict=True)]


def _for(body: _Body, is_unsigned: bool, *operands: Any) -> list[Any]:
    bounds, carried = operands[:3], list(operands[3:])
    for i in range(*(int(unsigned(x) if is_unsigned else x) for x in bounds)):
        carried = body(np.int64(i).astype(bounds[0].dtype), *carried)
    return carried


def _while(before: _Body, after: _Body, *carried: Any) -> list[Any]:
    while (found := before(*carried))[0]:
        carried = (*after(*found[1:]),)
    return found[1:]


def _reduce(combine: _Body, axis: int, *operands: Any) -> list[Any]:
    """Reduces as a balanced tree. Every axis of a block is a power of two long."""
    xs, leading = list(operands), (slice(None),) * axis
    while half := xs[0].shape[axis] // 2:
        left, right = ([x[*leading, part] for x in xs] for part in (slice(half), slice(half, None)))
        xs = _combined(combine, left, right)
    return [x[*leading, 0] for x in xs]


def _scan(combine: _Body, axis: int, order: int, *operands: Any) -> list[Any]:
    """Scans in rounds, each of which doubles the run of elements that a result covers."""
    xs, reach = [x.swapaxes(0, axis)[::order].copy() for x in operands], 1
    while reach < len(xs[0]):
        found = _combined(combine, [x[:-reach] for x in xs], [x[reach:] for x in xs])
        xs = [np.concatenate([x[:reach], new]) for x, new in zip(xs, found, strict=True)]
        reach *= 2
    return [x[::order].swapaxes(0, axis) for x in xs]


def _combined(combine: _Body, left: list[Any], right: list[Any]) -> list[Any]:
    shape = left[0].shape
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x in combine(*left, *right)]
