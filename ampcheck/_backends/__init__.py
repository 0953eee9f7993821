"""Per library, a transport and a table of bindings. Only workers import them, one each."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ampcheck.backend import Backend

Function = Callable[..., Any]
Context = contextlib.AbstractContextManager[object]

TF32 = "tf32"  # or any other way to give an fp32 product narrower operands


@dataclass(frozen=True)
class Shortcut:
    """A library's setting that trades accuracy for speed, as TF32 does."""

    what: str
    remedy: str  # the code that turns it off
    turned_off: Callable[[], Context]


class Bundled(Backend):
    """The base of the backends that come with ampcheck."""

    places: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    # How the library says that it lacks a kernel. The first group that takes part names that.
    no_kernel: str
    refusals: tuple[type[Exception], ...] = (Exception,)

    def missing_kernel(self, error: Exception) -> str | None:
        found = isinstance(error, self.refusals) and re.search(self.no_kernel, str(error))
        return next(filter(None, found.groups()), "") if found else None

    def shortcuts(self) -> Mapping[str, Shortcut]:
        """The shortcuts that are on at this moment, by name."""
        return {}

    def with_tf32(self) -> Context:
        """While it is entered, fp32 products use TF32 where they can. Many do by default."""
        return contextlib.nullcontext()


def shortcuts_of(backend: Backend) -> Mapping[str, Shortcut]:
    return backend.shortcuts() if isinstance(backend, Bundled) else {}


@contextlib.contextmanager
def switched(get: Callable[[], Any], put: Callable[[Any], object], value: Any) -> Iterator[None]:
    """A context in which a library's setting has this value."""
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)
