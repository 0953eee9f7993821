"""A digest of all that Triton's compiler makes a kernel's IR from.

Triton's own key would not do. It leaves out the file, a constant that is read as `module.NAME`, and
a global that has changed since the first launch. This one knows a few kinds of value, and a kernel
that refers to any other kind, such as a `constexpr_function` of the user's, gets none.
"""

import ast
import functools
import hashlib
import os
import types
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton._C import libtriton
from triton.compiler import code_generator
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable, JITFunction

from ampcheck._version import __version__

LIBRARY = Path(triton.__file__).parent
_INSIDE = f"{LIBRARY}{os.sep}"
_PLAIN = type(None), bool, int, float, str
_COMPILER = code_generator.CodeGenerator, TritonSemantic, tl.tensor, tl.constexpr, tl.core, tl.math


class _Opaque(Exception):
    """There is no telling what the compiler makes of a value."""


def fingerprint(kernel: Any, *given: Any) -> str | None:
    """Of a kernel with what it is given: its signature, its constants and its options."""
    knobs, describe = triton.knobs, _Describer()
    settings = knobs.language.knobs, knobs.compilation.knobs
    try:
        described = describe((kernel, *given))
    except _Opaque:
        return None
    flags = sorted(libtriton.get_cache_invalidating_env_vars().items())
    whole = _installation(), _patches(), settings, flags, described
    return hashlib.sha256(ascii(whole).encode()).hexdigest()


@functools.cache
def _installation() -> str:
    """A build of Triton from its sources keeps its version, so the files' dates count too."""
    files = [x for folder in ("compiler", "language") for x in (LIBRARY / folder).rglob("*.py")]
    files += [LIBRARY / "backends/nvidia/compiler.py", Path(libtriton.__file__)]
    own = [Path(__file__).with_name(f"{x}.py").read_bytes() for x in ("lowering", "constants")]
    dates = [(str(x), x.stat().st_size, x.stat().st_mtime_ns) for x in sorted(files)]
    return hashlib.sha256(ascii((__version__, triton.__version__, dates, own)).encode()).hexdigest()


def _patches() -> list[Any]:
    """The functions that another library, or the user, has put into the compiler."""
    functions = (x for each in _COMPILER for x in vars(each).values() if hasattr(x, "__code__"))
    codes = (x.__code__ for x in functions if not x.__code__.co_filename.startswith(_INSIDE))
    return [(x.co_filename, x.co_qualname, x.co_code, x.co_names, _literals(x)) for x in codes]


def _literals(code: types.CodeType) -> list[Any]:
    return [x for x in code.co_consts if type(x) in _PLAIN]


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def __call__(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if type(x) is dict:
            return [(self(key), self(each)) for key, each in x.items()]
        if type(x) in (tuple, list):
            return type(x).__name__, *map(self, x)
        if type(x) is tl.constexpr:
            return "constexpr", self(x.value)
        if type(x) is tl.dtype:
            return "dtype", x.name
        if type(x) is libtriton.ir.PROPAGATE_NAN:
            return "enum", str(x)
        if _is_tritons(own := x.fn if isinstance(x, JITCallable | InterpretedFunction) else x):
            return "triton", own.__module__, own.__qualname__
        if type(x) is JITFunction:
            return self._function(x)
        raise _Opaque

    def _function(self, x: Any) -> Any:
        if id(x) in self._seen:
            return "again", self._seen[id(x)]
        self._seen[id(x)] = len(self._seen)
        scope, (paths, assigned) = x.get_capture_scope(), _names_in(x.src)
        used = [
            (path, self(_resolved(scope[path[0]], path[1:])))
            for path in paths
            if path[0] in scope and (path[0] not in assigned or _is_readable(scope[path[0]]))
        ]
        place = x.fn.__code__.co_filename, x.starting_line_number, x.raw_src, x.fn.__qualname__
        defaults = self((x.fn.__defaults__, x.fn.__kwdefaults__))
        return "jit", x.src, place, x.fn.__module__, self(x.noinline), defaults, used


def _is_tritons(x: Any) -> bool:
    """Whether it is a function or a class of Triton's language that asks nothing of the device."""
    if not isinstance(x, types.FunctionType | type):
        return False
    is_inside = isinstance(x, type) or x.__code__.co_filename.startswith(_INSIDE)
    module = x.__module__ or ""
    is_language = module.startswith("triton.language.") or module == "triton"
    return is_inside and is_language and "target_info" not in module


def _is_readable(x: Any) -> bool:
    """Whether a kernel may read this global, as it would before it assigns to the same name."""
    is_special = callable(x) or isinstance(x, types.ModuleType | tuple | tl.dtype) or x is None
    is_tritons = type(x).__module__.startswith("triton")
    return bool(is_special or is_tritons or triton.knobs.compilation.allow_non_constexpr_globals)


def _resolved(x: Any, attributes: tuple[str, ...]) -> Any:
    """The first value on the path that is no module or class."""
    for name in attributes:
        if isinstance(x, JITCallable):  # an attribute may have been set on it
            raise _Opaque
        if isinstance(x, types.ModuleType | type):
            x = getattr(x, name, None)
    return x


@functools.lru_cache(2**10)
def _names_in(source: str) -> tuple[list[tuple[str, ...]], set[str]]:
    """The names that a function may read from outside, with attributes, and those that it sets."""
    function: Any = ast.parse(source).body[0]
    parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
    paths, assigned = set(), set()

    def visit(node: ast.AST, local: set[str], attributes: tuple[str, ...] = ()) -> None:
        if isinstance(node, ast.Attribute):
            visit(node.value, local, (node.attr, *attributes))
        elif isinstance(node, ast.Name) and node.id not in local:
            paths.add((node.id, *attributes))
            assigned.update([node.id] * isinstance(node.ctx, ast.Store))
        else:
            for each in ast.iter_child_nodes(node):
                visit(each, local)

    visit(function.args, set())
    outside = {path[0] for path in paths}
    for statement in function.body:
        visit(statement, parameters)
    return sorted(paths), assigned - outside
