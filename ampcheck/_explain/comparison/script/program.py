"""Writes the statements that bring a call's functions, objects and tensors into a script.

Code is imported, or read from its file, so that the script follows a fix. Only what has no name
there is copied: a lambda, or a function inside another.
"""

import ast
import builtins
import functools
import io
import keyword
import math
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ampcheck._compare.holders import tensors_under
from ampcheck._errors import described
from ampcheck._explain.comparison.script import definitions
from ampcheck._explain.comparison.script.definitions import Namespace, Unwritable
from ampcheck._torch.compiler import compiled_from

_DEFINITIONS = '''
def definitions(file, names, **variables):
    """Runs only the file's imports, and the statements that define these names."""
    tree = ast.parse(file.read_bytes())
    for each in (x for x in tree.body if isinstance(x, ast.Import)):
        each.names = [x for x in each.names if "ampcheck" not in x.name]

    def is_kept(x):
        if isinstance(x, (ast.Import, ast.ImportFrom)):
            return x.names and "ampcheck" not in ast.unparse(x)
        parts = ast.walk(x.targets[0]) if isinstance(x, ast.Assign) else [x]
        return any(getattr(y, "name", getattr(y, "id", None)) in names for y in parts)

    tree.body = list(filter(is_kept, tree.body))
    sys.modules[file.stem] = module = types.ModuleType(file.stem)
    vars(module).update(variables, __file__=str(file))
    exec(compile(tree, file, "exec"), vars(module))
    return module
'''
# The script's own.
_TAKEN = "ast sys types pickle Path here saved device definitions placed nan inf got expected error"
_TAKEN += " result before"


@dataclass
class _Loaded:
    """A file that the script reads with `definitions`."""

    file: str
    position: int  # of the statement that does so
    names: list[str] = field(default_factory=list)  # whose statements run
    given: dict[str, str | None] = field(default_factory=dict)  # the others. None: it is set later


class Program:
    def __init__(self, folder: Path, tensor: Callable[[Any, str], str], inputs: set[int]) -> None:
        """The script lies in `folder`. `tensor` defines a tensor, and returns its variable."""
        self._folder, self._tensor = folder, tensor
        self.statements: list[str] = []
        self.helpers: dict[str, str] = {}
        self.saved: dict[str, Any] = {}  # what goes into the file beside the script
        self.copied: list[str] = []  # the names of the functions that a fix will not reach
        self._inputs = inputs  # the tensors that no statement of the user's may make anew, by `id`
        self._folders: dict[str, None] = {}
        self._taken = {*_TAKEN.split(), *keyword.kwlist, *vars(builtins), "torch"}
        self._known: dict[int, tuple[Any, str]] = {id(torch): (torch, "torch")}
        self._loaded: dict[int, _Loaded] = {}  # by the `id` of a file's globals

    def known(self, value: Any) -> str | None:
        return self._known[id(value)][1] if id(value) in self._known else None

    def know(self, value: Any, name: str) -> str:
        self._known[id(value)] = value, name
        return name

    def fresh(self, hint: str) -> str:
        """A name that the script does not have yet."""
        name = stem = re.sub(r"\W+|^(?=\d)", "_", hint).rstrip("_") or "value"
        count = 1
        while name in self._taken:
            name = f"{stem}_{(count := count + 1)}"
        self._taken.add(name)
        return name

    def assign(self, hint: str, expression: str) -> str:
        self.statements.append(f"{(name := self.fresh(hint))} = {expression}")
        return name

    def variable(self, value: Any, hint: str) -> str:
        """A name for the value, which is defined here if need be."""
        if (expression := self.expression(value, hint)).isidentifier() and self.known(value):
            return expression
        name = self.assign(hint, expression)
        return name if _literal(value) else self.know(value, name)

    def file(self, path: str | Path) -> str:
        """An expression for a file, whose neighbours can then be imported."""
        self._folders[self._relative(Path(path).parent)] = None
        return f"here / {self._relative(Path(path))!r}"

    def expression(self, value: Any, hint: str = "value") -> str:
        if found := _literal(value) or self.known(value):
            return found
        if isinstance(value, torch.Tensor):
            return self.know(value, self._tensor(value, hint))
        if type(value) in (tuple, list):
            parts = [self.expression(x, f"{hint}_{at}") for at, x in enumerate(value)]
            inside = ", ".join(parts)
            return f"[{inside}]" if type(value) is list else f"({inside}{',' * (len(parts) == 1)})"
        if type(value) is dict:
            pairs = (
                (self.expression(k), self.expression(x, f"{hint}_{k}")) for k, x in value.items()
            )
            return f"{{{', '.join(f'{key}: {part}' for key, part in pairs)}}}"
        if type(value) is functools.partial:
            given = self.arguments([value.func, *value.args], value.keywords, {0: hint})
            return f"{self.variable(functools, 'functools')}.partial({given})"
        if isinstance(value, ModuleType):
            return self._module(vars(value), hint)
        owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else None
        if owner is not None and not isinstance(owner, ModuleType):
            return f"{self.variable(owner, getattr(owner, '__name__', hint))}.{value.__name__}"
        return self._code(value, hint) or self._pickled(value, hint)

    def arguments(self, args: Any, kwargs: Mapping[str, Any], names: Mapping[int, str]) -> str:
        def spelled(value: Any, hint: str) -> str:
            return _literal(value) or self.variable(value, hint)

        given = [spelled(x, names.get(at, f"arg{at}")) for at, x in enumerate(args)]
        return ", ".join([*given, *(f"{key}={spelled(x, key)}" for key, x in kwargs.items())])

    def global_in(self, home: Namespace, name: str) -> str:
        """An expression for a module's variable."""
        module = self._module(home, None)
        if not definitions.is_importable(home):
            self._load(home, name.partition(".")[0])
        return f"{module}.{name}"

    def text(self) -> str:
        """The statements, after those that they need."""
        for each in self._loaded.values():
            given = "".join(f", {key}={x}" for key, x in each.given.items() if x)
            call = f"definitions({self.file(each.file)}, {each.names}{given})"
            self.statements[each.position] += call
        folders = ", ".join(f"str(here / {each!r})" for each in self._folders)
        paths = [f"sys.path[:0] = [{folders}]"] * bool(folders)
        return "\n".join([*paths, *self.statements])

    def _code(self, value: Any, hint: str) -> str | None:
        """For a function or a class, also inside a decorator's object."""
        if str(type(value).__module__).startswith("torch.") and hasattr(value, "overloads"):
            return f"torch.ops.{value}"
        inner = definitions.innermost(value)
        is_code = isinstance(inner, FunctionType | BuiltinFunctionType | type)
        home = definitions.home_of(value) if callable(value) else None
        if home and not isinstance(value, torch.nn.Module) and self._can_reach(*home):
            return self.global_in(*home)
        if (original := compiled_from(value)) is not None:
            return f"torch.compile({self.variable(original, hint)})"
        return self._copy(value, inner, hint) if is_code else None

    def _module(self, home: Namespace, alias: str | None) -> str:
        if found := self.known(home):
            return found
        name, file = str(home["__name__"]), Path(home.get("__file__") or "")
        if name.partition(".")[0] == "ampcheck":
            raise Unwritable("the kernel itself uses ampcheck")
        if not definitions.is_importable(home):
            if alias:  # any of its names may be used
                raise Unwritable(f"to import {name} would run its tests")
            self.helpers["definitions"] = _DEFINITIONS
            self._loaded[id(home)] = loaded = _Loaded(str(file), len(self.statements))
            if package := home.get("__package__"):
                loaded.given["__package__"] = repr(package)
                self._folders[self._relative(file.parents[package.count(".") + 1])] = None
            return self.know(home, self.assign(file.stem, ""))
        if name == "torch":
            return name
        if file.name and not definitions.is_installed(file):
            depth = name.count(".") + (file.stem == "__init__")
            self._folders[self._relative(file.parents[depth])] = None
        variable = self.fresh(alias or name.rpartition(".")[2])
        self.statements.append(f"import {name}" + f" as {variable}" * (variable != name))
        self.know(sys.modules[name], variable)
        return self.know(home, variable)

    def _can_reach(self, home: Namespace, name: str) -> bool:
        file, first = home.get("__file__") or "", name.partition(".")[0]
        return definitions.is_importable(home) or (
            Path(file).is_file() and first in definitions.statements_of(file)
        )

    def _load(self, home: Namespace, first: str) -> None:
        """Has `definitions` make this name, and all that its statement needs."""
        loaded, todo = self._loaded[id(home)], [first]
        statements = definitions.statements_of(loaded.file)
        while todo:
            node, value = statements.get(name := todo.pop()), home.get(name)
            is_there = name in loaded.names or name in loaded.given
            if is_there or name not in home or isinstance(node, ast.Import | ast.ImportFrom):
                continue
            if node and not self._is_data(value):
                loaded.names.append(name)
                todo += definitions.free_names(node)
                todo += _ops_for(node, statements)
                continue
            loaded.given[name] = _literal(value)
            if not loaded.given[name]:
                self.statements.append(f"{self.known(home)}.{name} = {self.variable(value, name)}")

    def _is_data(self, value: Any) -> bool:
        """Whether its statement would make it with other values."""
        is_held = any(id(x) in self._inputs for x in tensors_under([value]))
        return is_held or isinstance(value, torch.Tensor | torch.nn.Module)

    def _copy(self, value: Any, inner: Any, hint: str) -> str:
        if isinstance(inner, BuiltinFunctionType):
            raise Unwritable(f"the compiled function {inner.__name__} cannot be imported")
        node, scope = definitions.definition_of(inner)
        if value is not inner and not getattr(node, "decorator_list", None):
            if isinstance(value, FunctionType):  # it was wrapped by a call
                node, scope = definitions.definition_of(inner := value)
            elif type(value).__name__ == "JITFunction":
                triton = self.variable(sys.modules["triton"], "triton")
                return f"{triton}.jit({self._copy(inner, inner, hint)})"
            else:
                raise Unwritable(f"{inner.__qualname__} is inside a {type(value).__name__}")
        if isinstance(node, ast.FunctionDef) and value is inner:
            node.decorator_list = []
        name = self.know(value, self.fresh(getattr(node, "name", hint)))
        if "torch.ops." in ast.unparse(node):
            self._register_ops(inner.__globals__ if isinstance(inner, FunctionType) else {}, node)
        # A decorator may name a library that only the function around it has imported.
        seen = {x: sys.modules[x] for x in ("torch", "triton") if x in sys.modules} | scope
        outer = (x for x in definitions.free_names(node) if x in seen)
        definitions.renamed(node, {x: self.variable(seen[x], x) for x in outer})
        if isinstance(node, ast.Lambda):
            self.statements.append(f"{name} = {ast.unparse(node)}")
        else:
            node.name = name
            self.statements.append(f"\n{ast.unparse(node)}\n")
        self.copied.append(name)
        return name

    def _register_ops(self, home: Namespace, node: ast.AST) -> None:
        """Runs what its file does for a function that finds an op by name."""
        if Path(file := home.get("__file__") or "").is_file():
            self._module(home, None)
            for name in _ops_for(node, definitions.statements_of(file)):
                self.global_in(home, name)

    def _pickled(self, value: Any, hint: str) -> str:
        """An object with its state. Its tensors and its classes are the script's."""
        program = self

        class Pickler(pickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                if part is value or not (torch.is_tensor(part) or definitions.is_users(part)):
                    return NotImplemented
                return eval, (program.expression(part, getattr(part, "__name__", hint)),)

        try:
            Pickler(stream := io.BytesIO()).dump(value)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise Unwritable(f"{hint} cannot be pickled: {described(error)}") from error
        self.saved[name := self.fresh(hint)] = stream.getvalue()
        self.statements.append(
            f"{name} = pickle.loads(saved[{name!r}])  # a {type(value).__name__}"
        )
        return self.know(value, name)

    def _relative(self, path: Path) -> str:
        return Path(os.path.relpath(path.resolve(), self._folder)).as_posix()


def _ops_for(node: ast.AST, statements: Mapping[str, ast.stmt]) -> list[str]:
    """The names of a file's custom ops, if this code of it may call one through `torch.ops`."""
    names = statements if "torch.ops." in ast.unparse(node) else ()
    return [x for x in names if re.search(r"\b(custom|triton)_op\(", ast.unparse(statements[x]))]


def _literal(value: Any) -> str | None:
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return "torch.device(device)"
    if type(value) in (tuple, torch.Size) and all(map(_literal, value)):
        return f"({', '.join(map(str, map(_literal, value)))}{',' * (len(value) == 1)})"
    is_plain = type(value) in (bool, int, float, str, bytes, type(None), torch.dtype)
    return repr(value) if is_plain else None
