"""The exact run of a kernel's IR: the same programs, branches and masks, on float64 values.

A value in fp8 keeps its type, since a cast to fp8 is the op itself.
"""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._exact import ExactRun, Line, Rounding, Way
from ampcheck._formats import BF16, FP16, FP32, SPELLINGS, TF32, Format, widen
from ampcheck._triton import Function, Launches
from ampcheck._triton.casts import DType, to_float
from ampcheck._triton.constants import Constants
from ampcheck._triton.interpreter import Interpreter, Step
from ampcheck._triton.memory import Span
from ampcheck._triton.ttir import DTYPES, MOST_KNOWN, Module, Operation, Region, Type, walk
from ampcheck._triton.uses import ATOMIC, LOAD, STORE, Access
from ampcheck._triton.wide_memory import WideMemory

_FORMATS = {"f16": FP16, "bf16": BF16, "f32": FP32}
_CASTS = ("arith.truncf", "arith.sitofp", "arith.uitofp", "tt.fp_to_fp")
_ARITHMETIC = re.compile(
    r"arith\.(add|sub|mul|div|rem)f|tt\.(precise_\w+|extern_elementwise|dot\w*)|math\.(?!absf)\w+"
)
_OF_BITS = re.compile(r"__nv_(\w+_as_\w+|nextafterf?)")


class ExactInterpreter(Interpreter):
    _Memory: type[WideMemory] = WideMemory

    def __init__(self, name: str, module: Module, library: Path, constants: Constants) -> None:
        self._constants = constants
        everything = list(walk(*(x for each in module.functions.values() for x in each.regions)))
        self._sums = {id(each) for outer in everything for each in _sums_in(outer)}
        self._constant_names = {x.results[0] for x in everything if x.name == "arith.constant"}
        self._seen: dict[Line | None, list[Rounding]] = {}
        super().__init__(name, module, library, flushes=False)

    def _open(self, spans: Mapping[str, Span], launches: Launches) -> None:
        assert launches.exact
        self._exact: ExactRun = launches.exact
        self._memory = self._checks = self._Memory(spans, self._uses, self._faults, launches)  # type: ignore[assignment]
        for line, roundings in self._seen.items():
            for each in roundings:
                self._exact.note(line, each)
        if not (self._constants.are_all_known or self._exact.inexact):
            self._exact.inexact = f"has a constant in {self._name} that Triton rounds to 16 bits"

    def _scalar(self, x: Any, dtype: DType) -> Any:
        if dtype.kind in "ib":
            return super()._scalar(x, dtype)
        return self._rounded(None, FP32, np.array(x, np.float64))

    def _steps(self, operation: Operation, region: Region) -> Iterator[Step]:
        """Hints are left out, since the kernel's other runs check them."""
        yield next(super()._steps(operation, region))

    def _function(self, operation: Operation, region: Region) -> Function:
        name, types, line = operation.name, operation.types, self._line(operation)
        if name in (LOAD, STORE, *ATOMIC):
            return self._access(Access.of(operation, region), line)
        if stateful := self._with_state(operation, region):
            return stateful
        if self._is_random(operation):
            return self._noting(operation, "inexact", "draws random numbers")
        if name.endswith("bitcast") or _OF_BITS.fullmatch(operation.attribute("symbol")):
            if any(map(_format, types)):
                return self._noting(operation, "inexact", "works on the bits of floats")
        elif name == "tt.dot_scaled":
            return self._noting(
                operation, "inexact", "calls tl.dot_scaled, whose sums stay in fp32"
            )
        elif name == "tt.fp_to_fp" and types[-1].dtype.itemsize == 1:
            target = SPELLINGS[types[-1].dtype.name].name
            return self._noting(operation, "quantizes", f"rounds to {target}")
        if not (types and (fmt := _format(types[-1]))):
            return self._pure(_widened(operation))
        if name == "arith.constant":
            return self._constant(operation, fmt)
        exact = self._pure(_widened(operation), _product if name == "tt.dot" else None)
        if name in _CASTS or _ARITHMETIC.fullmatch(name):
            return self._rounding(operation, line, fmt, exact)
        return exact

    def _rounding(
        self, operation: Operation, line: Line | None, fmt: Format, exact: Function
    ) -> Function:
        """An operation that rounds its result to `fmt`. Here it does so if its line is kept."""
        way = Way.CASTS if operation.name in _CASTS else Way.COMPUTES
        self._see(line, fmt, Way.ACCUMULATES if id(operation) in self._sums else way)
        as_written = None
        if operation.name == "tt.dot":
            is_tf32 = operation.attribute("inputPrecision") == "tf32"
            if is_tf32 and operation.types[0].element == "f32":
                self._see(line, TF32, Way.MULTIPLIES)
            if fmt is not FP32 or operation.types[0].element == "f32":
                as_written = self._narrowed(operation)
        # A constant has no line of its own, so it is rounded where it is used.
        are_constant = [name in self._constant_names for name in operation.operands]

        def run(*xs: Any) -> Any:
            if line in self._exact.kept:
                if as_written:
                    return as_written(*xs)
                pairs = zip(xs, are_constant, strict=True)
                xs = tuple(fmt.nearest(x) if is_so and _is_wide(x) else x for x, is_so in pairs)
            return self._rounded(line, fmt, exact(*xs))

        return run

    def _rounded(self, line: Line | None, fmt: Format, x: Any) -> Any:
        to = self._exact.rounds_to(line, fmt)
        return to_float(x, to.dtype).astype(np.float64) if to else x

    def _constant(self, operation: Operation, fmt: Format) -> Function:
        rounded = self._pure(operation)()
        value = float(rounded.flat[0])
        exact = np.float64(self._constants.unrounded(value, fmt))
        is_short = BF16.nearest(exact) == exact

        def run() -> Any:
            # Its author may have cut it off at the digits of fp32.
            moved = exact if is_short else self._exact.moved(np.array(exact), FP32)
            return np.broadcast_to(moved, rounded.shape)

        return run

    def _access(self, access: Access, line: Line | None) -> Function:
        operation = access.operation
        dtype = DTYPES[operation.types[-1].element]
        self._accesses.append(access)
        if operation.name == LOAD:
            return lambda *x: self._wide.read(access, dtype, *x)
        if operation.name == STORE:
            return lambda *x: self._wide.write(access, dtype, line, *x)
        kind = "cas" if operation.name == "tt.atomic_cas" else operation.words[0]
        if kind == "fadd" and (fmt := _format(operation.types[-1])):
            self._see(line, fmt, Way.ACCUMULATES)
        if kind == "cas":
            return lambda at, *x: self._wide.update(access, dtype, line, kind, at, None, *x)
        return lambda at, x, mask=None: self._wide.update(access, dtype, line, kind, at, mask, x)

    @property
    def _wide(self) -> WideMemory:
        assert isinstance(self._memory, WideMemory)
        return self._memory

    def _noting(self, operation: Operation, kind: str, does: str) -> Function:
        """An operation that runs as it is written, and notes that in the run's field `kind`."""
        function, line = self._narrowed(operation), self._line(operation)
        said = does + (f" at {line}" if line else "")

        def run(*xs: Any) -> Any:
            setattr(self._exact, kind, getattr(self._exact, kind) or said)
            return function(*xs)

        return run

    def _narrowed(self, operation: Operation) -> Function:
        """The operation in its own types, as a function of wide values."""
        function, types = self._pure(operation), operation.types
        is_cast = operation.name == "tt.fp_to_fp"  # which must not round twice

        def run(*xs: Any) -> Any:
            # The operands' types come first. A product's last operand has that of its result.
            kinds = [*types[: len(xs) - ("dot" in operation.name)], types[-1]]
            pairs = zip(xs, kinds, strict=False)
            narrow = (to_float(x, t.dtype) if _is_wide(x) and not is_cast else x for x, t in pairs)
            found = function(*narrow)
            return widen(found) if _format(types[-1]) else found

        return run

    def _see(self, line: Line | None, fmt: Format, way: Way) -> None:
        self._seen.setdefault(line, []).append(Rounding(fmt, way))

    def _line(self, operation: Operation) -> Line | None:
        lines = self._module.lines_of(operation.location)
        return next((Line(*x) for x in lines if not Path(x[0]).is_relative_to(self._library)), None)

    def _is_random(self, operation: Operation) -> bool:
        files = (Path(file) for file, _ in self._module.lines_of(operation.location))
        return operation.name == "tt.mulhiui" and self._library / "language/random.py" in files


def _format(kind: Type) -> Format | None:
    """That of a type whose values are wide here."""
    return None if kind.is_pointer else _FORMATS.get(kind.element)


def _is_wide(x: Any) -> bool:
    return bool(x.dtype == np.float64)


@functools.lru_cache(MOST_KNOWN)
def _widened(operation: Operation) -> Operation:
    found = copy.copy(operation)
    found.types = [replace(x, element="f64") if _format(x) else x for x in operation.types]
    return found


def _product(x: Any, y: Any, start: Any) -> Any:
    return x.astype(np.float64, order="C") @ y.astype(np.float64, order="C") + start


def _sums_in(outer: Operation) -> Iterator[Operation]:
    """The additions of a reduction or a scan, and those to a loop's own variables."""
    for each in walk(*outer.regions):
        is_carried = not {*outer.declared}.isdisjoint(each.operands)
        if each.name in ("arith.addf", "tt.dot") and (is_carried or outer.name[:3] == "tt."):
            yield each
