"""A shortcut is a library's setting that trades accuracy for speed, as TF32 does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ampcheck.backend import Backend

TF32 = "tf32"  # or any other way to give an fp32 product narrower operands


@dataclass(frozen=True)
class Shortcut:
    what: str
    remedy: str  # the code that turns it off
    turned_off: Callable[[], contextlib.AbstractContextManager[object]]


class WithShortcuts(Backend):
    def shortcuts(self) -> Mapping[str, Shortcut]:
        """The shortcuts that are on at this moment, by name."""
        return {}

    def with_tf32(self) -> contextlib.AbstractContextManager[object]:
        """While it is entered, fp32 products use TF32 where they can. Many do by default."""
        return contextlib.nullcontext()


def shortcuts_of(backend: Backend) -> Mapping[str, Shortcut]:
    return backend.shortcuts() if isinstance(backend, WithShortcuts) else {}


@contextlib.contextmanager
def switched(get: Callable[[], Any], put: Callable[[Any], object], value: Any) -> Iterator[None]:
    """A context in which a library's setting has this value."""
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)
