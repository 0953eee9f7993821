"""What `capture` and `ranges` both need of a mode that watches a script's calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ampcheck._torch import modes
from ampcheck._torch.compiler import compiled_graphs, never_compile


@contextlib.contextmanager
def entered(mode: Any, hook: Callable[..., Any], if_compiled: Callable[[], None]) -> Iterator[None]:
    """A context under `mode`, whose method `hook` sees each call but for compiled kernels."""
    never_compile(hook)  # where torch.compile falls back to eager calls, it would trace through it
    graphs = compiled_graphs()
    mode.__enter__()
    try:
        yield
    finally:
        if modes.is_innermost(mode):  # unless the script has left one of its own on
            mode.__exit__(None, None, None)
    if compiled_graphs() > graphs:
        if_compiled()


@contextlib.contextmanager
def isolated(on_error: Callable[[Exception], None]) -> Iterator[None]:
    """Hides our work from the script's own modes, and keeps our errors from the script."""
    try:
        with modes.no_function_modes(), modes.no_dispatch_modes():
            yield
    except Exception as error:
        on_error(error)
