"""Puts a watcher in the place of each closeness assertion. Its result stays what it was."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, MethodType
from typing import Any

from ampcheck._hooks import after_import, replacing
from ampcheck._tolerances.assertions import ASSERTIONS, Comparison, Reader


@dataclass(frozen=True)
class Seen:
    """One call."""

    caller: FrameType
    raises: bool  # or it returns a verdict, and so may be no assertion at all
    comparisons: Callable[[], Iterator[Comparison]]


_INSIDE = threading.local()  # one assertion calls another


class _Watcher:
    """It is equal to the function, so that tables of overrides still find that."""

    def __init__(self, function: Any, read: Reader, tell: Callable[[Seen], None]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._read, self._tell = function, read, tell

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _is_compiling() or getattr(_INSIDE, "is_set", False):
            return self._function(*args, **kwargs)
        _INSIDE.is_set = True
        try:
            return self._function(*args, **kwargs)
        finally:
            try:
                raises = self._function.__name__.startswith("assert")
                self._tell(Seen(sys._getframe(1), raises, lambda: self._read(*args, **kwargs)))
            finally:
                _INSIDE.is_set = False

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        is_method = owner is not None and hasattr(self._function, "__get__")
        return MethodType(self, owner) if is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce__(self) -> str:
        return str(self._function.__name__)


def _is_compiling() -> bool:
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_compiling()


@contextlib.contextmanager
def watching(tell: Callable[[Seen], None]) -> Iterator[None]:
    """A context in which each call is told. It imports neither library."""
    with contextlib.ExitStack() as stack:
        for module in ASSERTIONS:
            stack.enter_context(after_import(module, functools.partial(_replaced, module, tell)))
        yield


@contextlib.contextmanager
def _replaced(module: str, tell: Callable[[Seen], None]) -> Iterator[None]:
    # A plugin may have imported a function already, under any name.
    others = [x for n, x in sys.modules.items() if n.partition(".")[0] not in ("torch", "numpy")]
    with contextlib.ExitStack() as stack:
        for path, read in ASSERTIONS[module].items():
            *classes, name = path.split(".")
            owner = functools.reduce(getattr, classes, sys.modules[module])
            watcher = _Watcher(function := getattr(owner, name), read, tell)
            stack.enter_context(replacing(owner, {name: watcher}))
            for other in (x for x in others if type(x) is type(sys)):
                if aliases := [key for key, x in vars(other).items() if x is function]:
                    stack.enter_context(replacing(other, dict.fromkeys(aliases, watcher)))
        yield
