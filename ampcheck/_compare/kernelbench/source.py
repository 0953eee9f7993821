"""Runs a problem's or a solution's file, with the numbers that `--set` and sizing replace."""

import ast
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._compare.kernelbench.literals import Size, resized
from ampcheck._errors import (
    BrokenSpec,
    InputError,
    described,
    line_in,
    shortened,
    shown_path,
    unknown,
)

Number = bool | int | float
Settings = tuple[tuple[str, Number | tuple[Number, ...]], ...]

_HOOK = "_ampcheck_set"


def seed_all(seed: int) -> None:
    """Both models are built from the same random numbers, as KernelBench builds them."""
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002  (it is the user's code that may use it)
    torch.manual_seed(seed % 2**64)


def parse_settings(texts: Iterable[str]) -> Settings:
    found = {}
    for text in texts:
        name, equals, written = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise InputError(f"--set {shortened(text)}: write NAME=VALUE, as in batch_size=4")
        value: Any = None
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = ast.literal_eval(written)
        if not is_settable(value):
            raise InputError(
                f"--set {shortened(text)}: the value must be a number, or a shape such as 8,64"
            )
        if name in found:
            raise InputError(f"--set {name} is given twice. Run the command once for each value.")
        found[name] = as_setting(value)
    return tuple(found.items())


def is_settable(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return bool(items) and all(isinstance(each, Number) for each in items)


def as_setting(value: Any) -> Any:
    """None if it is neither a number nor a shape."""
    return (tuple(value) if isinstance(value, list) else value) if is_settable(value) else None


def require_defined(settings: Settings, files: Sequence["Source"]) -> None:
    """Reads the files without running them."""
    names = dict.fromkeys(name for file in files for name in file.names())
    for name, _ in settings:
        if name not in names:
            raise InputError(f"--set: {unknown('module-level name', name, names)}")


@dataclass(frozen=True)
class Source:
    path: Path  # absolute
    settings: Settings
    lengths: tuple[tuple[Size, int], ...] = ()  # that replace these literals
    # The problem's variables at the stated sizes, and now. A solution's copy of one follows it.
    stated: Settings = ()
    shrunk: Settings = ()

    def __str__(self) -> str:
        return shown_path(self.path)

    @property
    def module_name(self) -> str:
        return f"_ampcheck_user_{hashlib.sha256(bytes(self.path)).hexdigest()[:12]}"

    @property
    def followed(self) -> set[str]:
        """The names and the literals that change with the problem's."""
        return {*dict(self.settings + self.shrunk), *(str(size) for size, _ in self.lengths)}

    def names(self) -> list[str]:
        """Those that it assigns at module level."""
        with self.blamed("cannot be imported"):
            self._rewritten(rewriter := _Rewriter(()))
        return rewriter.assigned

    def tree(self) -> ast.Module:
        with self.blamed("cannot be imported"):
            return self._parsed()

    def has_helpers(self) -> bool:
        """Whether it imports a module that lies beside it."""
        names = [
            name.partition(".")[0]
            for node in ast.walk(self.tree())
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in [getattr(node, "module", None) or "", *(x.name for x in node.names)]
        ]
        return any(self._beside(name) for name in names if name)

    def run(self, *required: str, inherited: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns its globals. It must define the `required` functions or classes itself."""
        spec = importlib.util.spec_from_loader(name := self.module_name, None)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        own = {*required, *vars(module)}
        vars(module).update({key: x for key, x in (inherited or {}).items() if key not in own})
        vars(module).update({"__file__": str(self.path), _HOOK: self._replacement})
        # Its neighbours come first while it loads, as for a script, and last afterwards.
        sys.path.insert(0, folder := str(self.path.parent))
        try:
            with self.blamed("cannot be imported"):
                tree = self._rewritten(_Rewriter(dict(self.settings), dict(self.shrunk)))
                exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        finally:
            sys.path[:] = [*(each for each in sys.path if each != folder), folder]
        if missing := [each for each in required if not callable(vars(module).get(each))]:
            raise BrokenSpec(
                f"{self} has no {missing[0]}. The problem comes first, and defines Model, "
                "get_init_inputs and get_inputs. The solution defines ModelNew."
            )
        return vars(module)

    @contextlib.contextmanager
    def keeping_neighbours(self) -> Iterator[None]:
        """Forgets the modules imported inside that would hide its neighbours of the same name."""
        before = set(sys.modules)
        yield
        new = {name: sys.modules[name] for name in sys.modules.keys() - before}
        for top in (name for name in new if "." not in name):
            beside = self._beside(top)
            if beside and beside.origin not in (None, getattr(new[top], "__file__", None)):
                for name in (name for name in new if name.partition(".")[0] == top):
                    del sys.modules[name]

    @contextlib.contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Words an error of the user's code, with its line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            where = line_in(str(self.path), error) or self
            cause = error if isinstance(error, InputError) else f"{what}: {described(error)}"
            raise BrokenSpec(f"{where}: {cause}") from None

    def _beside(self, module: str) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(module, [str(self.path.parent)])

    def _parsed(self) -> ast.Module:
        return ast.parse(self.path.read_bytes(), self.path)

    def _rewritten(self, rewriter: "_Rewriter") -> ast.Module:
        tree: ast.Module = rewriter.visit(resized(self._parsed(), dict(self.lengths)))
        return tree

    def _replacement(self, name: str, old: Any) -> Any:
        """The new value, as the same kind of thing as the old one."""
        if name not in dict(self.settings) and as_setting(old) != dict(self.stated)[name]:
            return old
        new = dict(self.shrunk + self.settings)[name]
        if not is_settable(old):
            raise InputError(f"--set {name}: it is a {type(old).__name__}, not a number or a shape")
        is_shape = isinstance(old, tuple | list)
        items = new if isinstance(new, tuple) else (new,)
        # `scale = 2` may well become 0.5. Where a size cannot, PyTorch says so.
        if not is_shape and isinstance(new, tuple):
            raise InputError(f"--set {name}: it is {old!r} here, so it takes one number")
        return type(old)(items) if is_shape else float(items[0]) if type(old) is float else new


class _Rewriter(ast.NodeTransformer):
    """Sets a name again after each statement that assigns it, so that derived values follow."""

    def __init__(self, wanted: Iterable[str], starred: Iterable[str] = ()) -> None:
        """`starred` are those that `import *` may assign."""
        self._starred = set(starred)
        self._wanted = {*wanted, *starred}
        self.assigned: list[str] = []

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            return node
        if isinstance(node, ast.ImportFrom):  # a solution may take its sizes from the problem
            names = [each.asname or each.name for each in node.names]
            names = sorted(self._starred) if names == ["*"] else names
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = (part for target in targets for part in ast.walk(target))
            names = [x.id for x in parts if isinstance(x, ast.Name) and type(x.ctx) is ast.Store]
            self.assigned += names
        else:
            return self.generic_visit(node)
        added = [
            ast.parse(f"{n} = {_HOOK}({n!r}, {n})").body[0] for n in names if n in self._wanted
        ]
        for part in (part for statement in added for part in ast.walk(statement)):
            ast.copy_location(part, node)
        return [node, *added]
