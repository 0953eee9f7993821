"""Finds where a user's function or class is written, and which names it needs there."""

import ast
import contextlib
import functools
import inspect
import linecache
import re
import symtable
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda | ast.ClassDef
Namespace = dict[str, Any]  # a module's globals


class Unwritable(Exception):
    """Says what a script cannot be made to hold."""


def innermost(value: Any) -> Any:
    """The function inside its decorators, of which Triton's keep it as `fn`."""
    for _ in range(16):
        own = getattr(value, "__dict__", {}) if not isinstance(value, type) else {}
        is_triton = type(value).__module__.startswith("triton.")
        value = own.get("fn", value) if is_triton else own.get("__wrapped__", value)
    return value


def home_of(value: Any) -> tuple[Namespace, str] | None:
    """The globals that have it, and its dotted name there."""
    inner = innermost(value)
    module = sys.modules.get(str(getattr(inner, "__module__", None)))
    held = [x for x in getattr(value, "__dict__", {}).values() if isinstance(x, FunctionType)]
    homes = [getattr(each, "__globals__", None) for each in (inner, *_methods(value), *held)]
    for home in filter(None, [vars(module) if module else None, *homes]):
        for name in (getattr(inner, key, "") for key in ("__qualname__", "__name__")):
            first, *rest = str(name).split(".")
            with contextlib.suppress(AttributeError, KeyError):
                if functools.reduce(getattr, rest, home[first]) is value:
                    return home, name
        if name := next((key for key, x in home.items() if x is value), None):
            return home, name
    return None


def is_importable(home: Namespace) -> bool:
    """Whether an import gives that module, and neither needs ampcheck nor runs a comparison."""
    name, file = home.get("__name__", ""), Path(home.get("__file__") or "")
    if name == "__main__" or getattr(sys.modules.get(name), "__dict__", None) is not home:
        return False
    if file.suffix != ".py" or is_installed(file):
        return True
    is_named = name.rpartition(".")[2] in (file.stem, file.parent.name)
    text = "".join(linecache.getlines(str(file)))
    return is_named and not re.search(r"^(import|from) .*\bampcheck\b", text, re.M)


def is_installed(file: Path) -> bool:
    in_python = file.is_relative_to(Path(inspect.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def is_users(value: Any) -> bool:
    """Whether it is a module, a function or a class that `pickle` may not find by its name."""
    if not isinstance(inner := innermost(value), FunctionType | type):
        return isinstance(value, ModuleType)
    if not (home := home_of(value)):
        return inner.__module__ != "builtins"
    file = home[0].get("__file__")
    return not is_installed(Path(file)) if file else not is_importable(home[0])


def statements_of(file: str) -> dict[str, ast.stmt]:
    """By name, the statements at a file's top level that import, define or assign it once."""
    found: dict[str, ast.stmt] = {}
    others = set[str]()
    for node in _tree(file).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= {(x.asname or x.name).partition(".")[0]: node for x in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign) and (names := _assigned(node.targets[0])):
            others |= found.keys() & names
            found |= dict.fromkeys(names, node)
        else:
            table = symtable.symtable(ast.unparse(node), file, "exec")
            others |= {x.get_name() for x in table.get_symbols() if x.is_assigned()}
    return {name: node for name, node in found.items() if name not in others}


def _assigned(target: ast.expr) -> list[str]:
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return [x.id for x in parts if isinstance(x, ast.Name)]


def following(names: Iterable[str], *files: Path) -> set[str]:
    """These names, and the variables that the files derive from them."""
    found = set(names)
    for node in (x for file in files for x in _tree(str(file)).body if isinstance(x, ast.Assign)):
        found.update(_assigned(node.targets[0]) if found & {*free_names(node)} else ())
    return found


def free_names(node: ast.AST) -> list[str]:
    """Those that it takes from outside, were it at a file's top level."""

    def of(table: symtable.SymbolTable) -> Iterator[str]:
        used = (x for x in table.get_symbols() if x.is_referenced() or x.is_declared_global())
        yield from (x.get_name() for x in used if x.is_global())
        for each in table.get_children():
            yield from of(each)

    return list(dict.fromkeys(of(symtable.symtable(ast.unparse(node), "", "exec"))))


def definition_of(value: Any) -> tuple[Definition, Namespace]:
    """A function's or a class's syntax, fit for a file's top level, and the variables it sees."""
    functions = [*_methods(value)] if isinstance(value, type) else [value]
    nodes = _around(functions[0].__code__) if functions else []
    if isinstance(value, type):
        nodes = [x for x in nodes if isinstance(x, ast.ClassDef) and x.name == value.__name__]
    if not nodes:
        raise Unwritable(f"the source of {value.__qualname__} is not known")
    scope = dict(functions[0].__globals__)
    for each in functions:
        for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                scope[name] = cell.cell_contents
    scope.pop("__class__", None)
    node = _AtTopLevel().visit(nodes[-1])
    if not isinstance(node, ast.ClassDef):  # what its defaults were made from may be gone
        args = node.args
        names = [x.arg for x in (*args.posonlyargs, *args.args)][::-1][: len(args.defaults)][::-1]
        given = dict(zip(names, value.__defaults__ or (), strict=False))
        given |= value.__kwdefaults__ or {}
        scope |= {f"default_{name}": x for name, x in given.items()}
        args.defaults = [_default(*each) for each in zip(names, args.defaults, strict=True)]
        pairs = zip(args.kwonlyargs, args.kw_defaults, strict=True)
        args.kw_defaults = [x and _default(arg.arg, x) for arg, x in pairs]
    return node, scope


def _default(name: str, written: ast.expr) -> ast.expr:
    return written if isinstance(written, ast.Constant) else ast.Name(f"default_{name}")


def renamed(node: ast.AST, names: Mapping[str, str]) -> None:
    for each in ast.walk(node):
        if isinstance(each, ast.Name):
            each.id = names.get(each.id, each.id)
        elif isinstance(each, ast.arg):
            each.arg = names.get(each.arg, each.arg)
        elif isinstance(each, ast.Global):
            each.names = [names.get(name, name) for name in each.names]


class _AtTopLevel(ast.NodeTransformer):
    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.Global:
        return ast.Global(node.names)


def _methods(value: Any) -> Iterator[FunctionType]:
    for each in vars(value).values() if isinstance(value, type) else ():
        each = innermost(getattr(each, "fget", None) or getattr(each, "__func__", each))
        if isinstance(each, FunctionType) and each.__code__.co_filename != "<string>":
            yield each


def _around(code: CodeType) -> list[Definition]:
    """The definitions around this code, its own last. One line may have several lambdas."""
    places = [x for x in code.co_positions() if None not in x and x[2:] != (0, 0)]

    def holds(node: Any) -> bool:
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        if not isinstance(node, ast.Lambda):
            is_own = isinstance(node, ast.ClassDef) or node.name == code.co_name
            return bool(is_own and first <= code.co_firstlineno <= node.end_lineno)
        body: Any = node.body
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        is_inside = all(start <= (x[0], x[2]) and (x[1], x[3]) <= end for x in places)
        return code.co_name == "<lambda>" and first == code.co_firstlineno and is_inside

    return [x for x in ast.walk(_tree(code.co_filename)) if isinstance(x, Definition) and holds(x)]


def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell may have more than Python
        return ast.Module([], [])
