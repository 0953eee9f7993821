"""Spells a binding's call as source code, by running the binding on stand-ins."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ampcheck._rebind import rebound

_PRIVATE_OPS = "ampcheck._torch.ops"  # a script must call what lies behind these
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_OPERATORS |= {"pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"and": "&", "or": "|", "lshift": "<<", "rshift": ">>"}


class Code:
    """Source text, which attributes, calls and operators extend.

    Only a question that steers the binding, such as a shape, runs anything: the op itself may be
    the one that raises or crashes.
    """

    def __init__(self, text: str, script: "Script", compound: bool = False) -> None:
        self._text, self._script, self._compound = text, script, compound

    def __repr__(self) -> str:
        return self._text

    def _then(self, suffix: str) -> "Code":
        return Code(_operand(self) + suffix, self._script)

    def _value(self) -> Any:
        return eval(self._text, self._script.namespace)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim"):
            return getattr(self._value(), name)
        if name.startswith("__"):
            raise AttributeError(name)
        if all(part.isidentifier() for part in self._text.split(".")):
            getattr(self._value(), name)  # for hasattr
        return self._then(f".{name}")

    def __call__(self, *args: Any, **keywords: Any) -> "Code":
        if in_place := self._text.endswith(".add.at"):
            self._script.statements.append(f"out = {args[0]}")
            args[0]._text = "out"
        given = [*map(source, args), *(f"{key}={source(each)}" for key, each in keywords.items())]
        call = self._then(f"({', '.join(given)})")
        self._script.statements += [str(call)] * in_place
        return call

    def __getitem__(self, key: Any) -> "Code":
        parts = key if isinstance(key, tuple) else (key,)
        return self._then(f"[{', '.join(map(_subscript, parts))}]")

    def __bool__(self) -> bool:
        return bool(self._value())

    def __len__(self) -> int:
        return len(self._value())

    def __iter__(self) -> Iterator["Code"]:
        return (self[index] for index in range(len(self)))


def _operator(symbol: str, step: int) -> Callable[[Code, Any], Code]:
    def spelled(self: Code, other: Any) -> Code:
        return Code(f" {symbol} ".join(map(_operand, (self, other)[::step])), self._script, True)

    return spelled


for _name, _symbol in _OPERATORS.items():
    setattr(Code, f"__{_name}__", _operator(_symbol, 1))
    setattr(Code, f"__r{_name}__", _operator(_symbol, -1))


class Script:
    """What a reproducer has defined so far, and the statements that the call adds."""

    def __init__(self, preamble: str) -> None:
        self.namespace: dict[str, Any] = {}
        self.statements: list[str] = []
        exec(f"from math import inf\n{preamble}", self.namespace)

    def bindings(self, module: str, library: str) -> Any:
        """The table of a module of bindings, in which the library is a stand-in."""

        def stand_in(value: Any) -> Any:
            if isinstance(value, ModuleType) and value.__name__.startswith(library):
                return Code(value.__name__, self)
            home = getattr(value, "__module__", None) if inspect.isroutine(value) else None
            if home == library:
                return Code(f"{library}.{value.__name__}", self)
            return rebound(value, stand_in) if home == _PRIVATE_OPS else value

        table = importlib.import_module(f"ampcheck._backends.bindings.{module}").bindings
        # NumPy and CuPy share one table, which takes the library as its argument.
        return rebound(table, stand_in)(*[Code(library, self)] * table.__code__.co_argcount)


def source(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(source, value))}{',' * (len(value) == 1)})"
    return f"[{', '.join(map(source, value))}]" if isinstance(value, list) else repr(value)


def _operand(value: Any) -> str:
    bare = not value._compound if isinstance(value, Code) else not source(value).startswith("-")
    return source(value) if bare else f"({source(value)})"


def _subscript(key: Any) -> str:
    if isinstance(key, slice):
        return ":".join("" if each is None else source(each) for each in (key.start, key.stop))
    return "..." if key is ... else source(key)
