"""Reads Triton IR from its text, since Triton's bindings hide most attributes."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from ampcheck._formats import Shape

# An integer has no sign in the IR, and is held as a signed one. So is an address.
DTYPES: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
}

MOST_KNOWN = 2**14  # operations that are remembered, since a kernel's variants share most of them

_VALUE = re.compile(r"%[\w$.#-]+")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_ATTRIBUTES = re.compile(r"\{[^{}]*\}")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|(?<![\w%]))(!tt\.ptr<)?((?:i|f|bf)\d+(?:E\w+)?)\b")
_OPERATION = re.compile(r'(?:(%[^=]+) = )?"?([\w.]+)"?(.*?)(?: loc\((#loc\d*)\))?$')


@dataclass(frozen=True)
class Type:
    shape: Shape
    element: str  # for a pointer, what it points to
    is_pointer: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES["i64" if self.is_pointer else self.element]


@dataclass
class Block:
    arguments: list[str]
    operations: list["Operation"] = field(default_factory=list)


Region = dict[str, Block]  # by label, the entry first


@dataclass(eq=False)
class Operation:
    """One without regions is shared by all kernels that have its line, and must not change."""

    name: str
    results: list[str]
    text: str  # all that follows the name
    location: str | None
    regions: list[Region] = field(default_factory=list)

    @functools.cached_property
    def values(self) -> list[str]:
        """Its operands, and the arguments that it declares for a region, as they are written."""
        return values_in(self.text)

    @functools.cached_property
    def declared(self) -> list[str]:
        """A loop's variables, which it names with their first values: `%i = %start`."""
        return re.findall(r"(%[\w$.-]+) = ", self.text) if self.regions else []

    @functools.cached_property
    def successors(self) -> list[tuple[str, list[str]]]:
        """The blocks that a branch may go to, each with its arguments."""
        return [(label, values_in(x)) for label, x in re.findall(r"(\^\w+)([^^]*)", self.text)]

    @functools.cached_property
    def operands(self) -> list[str]:
        return [name for name in self.values if name not in self.declared]

    @property
    def bare(self) -> str:
        """Its text without strings and attributes, which have numbers and types of their own."""
        return _ATTRIBUTES.sub("", _STRING.sub("", self.text))

    @functools.cached_property
    def words(self) -> list[str]:
        return self.bare.replace(",", " ").split()

    @functools.cached_property
    def types(self) -> list[Type]:
        """Its types as they are written, which mostly is with the result's last."""
        return [_type(*each) for each in _TYPE.findall(self.bare)]

    @functools.cached_property
    def size(self) -> int:
        """The elements of its largest block."""
        return max((math.prod(each.shape) for each in self.types), default=0)

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name} = "?([\w-]+)', self.text)
        return found[1] if found else ""


@dataclass(frozen=True)
class Module:
    functions: dict[str, Operation]  # the kernel first
    locations: dict[str, str]

    def lines_of(self, location: str | None) -> Iterator[tuple[str, int]]:
        """Files and lines, from the innermost call outwards."""
        text = self.locations.get(location or "", "")
        for file, line, inner in re.findall(r'"((?:[^"\\]|\\.)*)":(\d+):\d+|(#loc\d*)', text):
            yield from self.lines_of(inner) if inner else [(_unescaped(file), int(line))]


def parse(text: str) -> Module:
    lines = (line.strip() for line in text.splitlines() if line.startswith("  "))
    (top,) = _region(lines)[0].values()
    return Module({symbol_of(each): each for each in top.operations}, _locations(text))


def lines_with(name: str, text: str) -> list[tuple[str, int]]:
    """The innermost lines of the operations of this name. It is quicker than to parse them all."""
    found = re.findall(rf" {re.escape(name)} .* loc\((#loc\d*)\)$", text, re.M)
    module = Module({}, _locations(text) if found else {})
    return [line for each in found for line in itertools.islice(module.lines_of(each), 1)]


def _locations(text: str) -> dict[str, str]:
    return dict(re.findall(r"\n(#loc\d*) = loc(.*)", "\n" + text))


def walk(*regions: Region) -> Iterator[Operation]:
    """The operations of these regions, and of all regions inside them."""
    for region in regions:
        for block in region.values():
            for operation in block.operations:
                yield operation
                if operation.regions:
                    yield from walk(*operation.regions)


def symbol_of(operation: Operation) -> str:
    return re.findall(r'@("[^"]*"|[^(]+)', operation.text)[0]  # type: ignore[no-any-return]


def values_in(text: str) -> list[str]:
    return _VALUE.findall(_STRING.sub("", text))


def _region(lines: Iterator[str]) -> tuple[Region, str]:
    """The next region, and the line that closes it."""
    region: Region = {}
    for line in lines:
        if line.startswith("}"):
            return region, line
        if line.startswith("^"):
            region[re.split(r"[(:]", line)[0]] = Block(values_in(line))
        else:
            region = region or {"^bb0": Block([])}
            found = _operation(line, lines) if line.endswith("{") else _without_regions(line)
            region[next(reversed(region))].operations.append(found)
    return region, ""


@functools.cache
def _type(shape: str, pointer: str, element: str) -> Type:
    return Type(tuple(map(int, shape.split("x")[:-1])), element, bool(pointer))


@functools.lru_cache(MOST_KNOWN)
def _without_regions(line: str) -> Operation:
    return _operation(line, iter(()))


def _operation(line: str, lines: Iterator[str]) -> Operation:
    found = _OPERATION.match(line)
    assert found, line
    results: list[str] = []
    for name, _, count in (each.partition(":") for each in (found[1] or "").split(", ") if each):
        results += [f"{name}#{n}" for n in range(int(count))] if count else [name]
    operation = Operation(found[2], results, found[3], found[4])
    while line.endswith("{"):
        region, line = _region(lines)
        operation.regions.append(region)
        operation.text += line
        operation.location = next(iter(re.findall(r"loc\((#loc\d*)\)$", line)), None)
    return operation


def _unescaped(text: str) -> str:
    """The text of a string, in which MLIR writes a byte outside ASCII as two hex digits."""
    escape = re.compile(rb"\\([0-9A-F]{2})|\\(.)")
    raw = escape.sub(lambda found: found[2] or bytes.fromhex(found[1].decode()), text.encode())
    return raw.decode(errors="replace")
