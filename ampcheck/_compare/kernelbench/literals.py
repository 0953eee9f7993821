"""The numbers that are written in a problem's or a solution's file."""

import ast
import contextlib
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# What a number is called if it tunes a kernel, and if it defines an op.
_TUNING = re.compile(r"(?i:block|tile|warp|stage|thread)|\bB[MNK]\b")
_WINDOW = re.compile("kernel|stride|pad|dilation|pool|patch|window", re.IGNORECASE)
# In a class, a small number without a name may be the size of a window.
_LEAST, _LEAST_IN_A_CLASS = 5, 17
_OPERATORS: dict[type, Callable[[int, int], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base ** min(power, 64),
    ast.LShift: lambda x, bits: x << min(bits, 64),
}


@dataclass(frozen=True)
class Size:
    """An integer that may be a length. Those without a name are one size if they are equal."""

    stated: int
    name: str = ""  # of a module-level variable, as in `dim` or `shape[1]`
    is_in_class: bool = False  # then the solution has to write it too

    def __str__(self) -> str:
        return self.name or str(self.stated)


@dataclass(frozen=True)
class _Literal:
    node: ast.expr
    value: Any
    called: str  # the variable, keyword, key or parameter that it is for
    size: Size | None


def sizes_in(tree: ast.Module) -> list[Size]:
    return list(dict.fromkeys(x.size for x in _literals(tree) if x.size))


def resized(tree: ast.Module, lengths: Mapping[Size, int]) -> ast.Module:
    new = {x.node: lengths[x.size] for x in _literals(tree) if x.size and x.size in lengths}

    class Replacer(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            if node in new:
                return ast.copy_location(ast.Constant(new[node]), node)
            return self.generic_visit(node)

    Replacer().visit(tree)
    return tree


@dataclass(frozen=True)
class Constants:
    """A solution's numbers, also those in its strings of CUDA."""

    integers: frozenset[int]
    candidates: frozenset[float]  # for a hard-coded size: those that tune no kernel

    @classmethod
    def of(cls, tree: ast.Module, follow: set[str]) -> "Constants":
        """`follow` are the sizes that change in the solution as they do in the problem."""
        found = []
        for x in _literals(tree):
            if isinstance(x.value, str):
                lines = x.value.splitlines()
                found += [(int(n), at) for at in lines for n in re.findall(r"\b\d{1,15}\b", at)]
            elif not (x.size and _follows(x.size, follow)):
                found.append((x.value, x.called))
        return cls(
            frozenset(x for x, _ in found if type(x) is int and x > 1),
            frozenset(x for x, called in found if x > 0 and not _TUNING.search(called)),
        )


def tuning_lines(tree: ast.Module) -> set[int]:
    """Those that only choose how a kernel is tuned."""

    def tunes(node: ast.AST) -> bool:
        if isinstance(node, ast.If):
            return all(map(tunes, node.body + node.orelse))
        return isinstance(node, ast.Assign) and bool(_TUNING.search(ast.unparse(node.targets[0])))

    statements = (x for x in ast.walk(tree) if isinstance(x, ast.stmt) and tunes(x))
    return {line for x in statements for line in range(x.lineno, (x.end_lineno or 0) + 1)}


def _follows(size: Size, follow: set[str]) -> bool:
    return bool(size.name or size.is_in_class) and str(size).partition("[")[0] in follow


def _literals(
    node: ast.AST, name: str = "", called: str = "", scope: type = ast.Module
) -> Iterator[_Literal]:
    """`name` is the module-level variable whose value the node is."""
    if isinstance(node, ast.expr) and (value := _value(node)) is not None:
        is_in_class = scope is ast.ClassDef
        is_size = type(value) is int and value >= (_LEAST_IN_A_CLASS if is_in_class else _LEAST)
        is_size &= not (_WINDOW.search(called) or (is_in_class and _TUNING.search(called)))
        yield _Literal(node, value, called, Size(value, name, is_in_class) if is_size else None)
        return
    if isinstance(node, ast.ClassDef | ast.FunctionDef) and scope is not ast.ClassDef:
        scope = type(node)
    for part, own, word in _parts(node, name):
        yield from _literals(part, own * (scope is ast.Module), word or called, scope)


def _parts(node: ast.AST, name: str) -> Iterator[tuple[ast.AST, str, str]]:
    """Its children, each with the variable that it is the value of, and what it is called."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Raise():  # a docstring or a message
            pass
        case ast.Assert(test):
            yield test, "", ""
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            names = map(ast.unparse, targets)
            yield from ((x, own, own) for x, own in zip(values, names, strict=True))
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value:
            yield value, ast.unparse(target), ast.unparse(target)
        case ast.Tuple(items) | ast.List(items):
            yield from ((x, name and f"{name}[{at}]", "") for at, x in enumerate(items))
        case ast.keyword(word, value):
            yield value, "", word or ""
        case ast.Dict(keys, values):
            for key, x in zip(keys, values, strict=True):
                yield from [(key, "", "")] if key else ()
                yield x, "", ast.unparse(key) if key else ""
        case ast.arguments(first, rest, _, named, named_defaults, _, defaults):
            given = [*[*first, *rest][len(first + rest) - len(defaults) :], *named]
            pairs = zip(given, [*defaults, *named_defaults], strict=True)
            yield from ((x, "", parameter.arg) for parameter, x in pairs if x)
        case _:
            yield from ((x, "", "") for x in ast.iter_child_nodes(node))


def _value(node: ast.expr) -> Any:
    """That of a number, a string, or arithmetic on integers such as `2048 * 2`. Else None."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float, str):
        return node.value
    if isinstance(node, ast.BinOp) and (function := _OPERATORS.get(type(node.op))):
        left, right = _value(node.left), _value(node.right)
        if type(left) is type(right) is int:
            with contextlib.suppress(ArithmeticError, ValueError):
                return function(left, right)
    return None
