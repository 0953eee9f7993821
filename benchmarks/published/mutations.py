"""Mechanical edits of a Triton kernel's source. Each keeps every line at its number."""

import ast
import contextlib
import inspect
from dataclasses import dataclass

FAULTS = "constant", "bound", "mask", "sign", "operand"
CAST = "cast"
_COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
_OPPOSITES = {ast.Add: "-", ast.Sub: "+"}


@dataclass(frozen=True)
class Mutant:
    function: object  # as `triton.jit` made it
    kind: str
    node: ast.AST
    text: str  # in the node's place

    @property
    def lines(self):
        """The node's, in its file."""
        source, first = inspect.getsourcelines(self.function.fn)
        before = first - 1 + next(at for at, x in enumerate(source) if x.lstrip()[:4] == "def ")
        return range(before + self.node.lineno, before + self.node.end_lineno + 1)

    @property
    def places(self):
        return [(inspect.getsourcefile(self.function.fn), line) for line in self.lines]

    def __str__(self):
        change = f"`{ast.unparse(self.node)}` to `{self.text}`"
        return f"{self.kind} at {self.function.__name__}:{self.lines[0]}, {change}"

    def planted(self):
        """A context in which the function has this edit."""
        node, lines = self.node, self.function.src.encode().splitlines(keepends=True)
        head = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        tail = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(
            lines[node.end_lineno :]
        )
        padding = " \\\n" * (node.end_lineno - node.lineno)
        text = self.text + padding + ";" * bool(padding and isinstance(node, ast.stmt))
        return with_sources({self.function: head.decode() + text + tail.decode()})


@contextlib.contextmanager
def with_sources(sources):
    with contextlib.ExitStack() as stack:
        for function, source in sources.items():
            stack.callback(function._unsafe_update_src, function.src)
            function._unsafe_update_src(source)
        yield


def mutants_of(function, narrow):
    """All of them. `narrow` is the type to which a planted cast rounds, such as `tl.bfloat16`."""
    (definition,) = ast.parse(function.src).body
    for statement in definition.body:
        for node in ast.walk(statement):
            for kind, text in _edits(node, narrow):
                yield Mutant(function, kind, node, text)


def _edits(node, narrow):
    def of(x):
        return f"({ast.unparse(x)})"

    match node:
        case ast.Constant(float(x)):
            yield "constant", repr(x * 1.0002 or 0.01)
        case ast.Constant(int(x)) if not isinstance(x, bool):
            yield "constant", repr(x + 1)
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            yield "bound", f"({of(left)} {_COMPARISONS[type(op)]} {of(right)})"
            yield "bound", f"({ast.unparse(node)} - 1)"
        case ast.Call(ast.Name("range"), [*_, _] as ends):
            shorter = [of(x) + " - 1" * (at == (len(ends) > 1)) for at, x in enumerate(ends)]
            yield "bound", f"range({', '.join(shorter)})"
        case ast.Call(ast.Attribute(_, "where"), [_, kept, _]):
            yield "mask", of(kept)
        case ast.Call(function, args, keywords) if any(x.arg == "mask" for x in keywords):
            rest = [x for x in keywords if x.arg not in ("mask", "other")]
            yield "mask", ast.unparse(ast.Call(function, args, rest))
        case ast.UnaryOp(ast.USub(), operand):
            yield "sign", of(operand)
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (("mask", of(left)), ("mask", of(right)))
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            yield "sign", f"({of(left)} {_OPPOSITES[type(op)]} {of(right)})"
            yield "operand", of(left)
        case ast.BinOp(left, ast.Mult(), right):
            yield from (("operand", f"({of(x)} * {of(x)})") for x in (left, right))
        case ast.BinOp(left, ast.Div(), right):
            yield "operand", f"({of(right)} / {of(left)})"
            yield "bound", f"({of(left)} / ({of(right)} - 1))"
        case ast.AugAssign(target, ast.Add() | ast.Sub() as op, value):
            yield "sign", f"{ast.unparse(target)} {_OPPOSITES[type(op)]}= {of(value)}"
    match node:
        case ast.Assign([ast.Name(x)]) | ast.AugAssign(ast.Name(x)):
            rounded = f"{x}.to({narrow}).to(tl.float32) if {x}.dtype == tl.float32 else {x}"
            yield CAST, f"{ast.unparse(node)}; {x} = {rounded}"
