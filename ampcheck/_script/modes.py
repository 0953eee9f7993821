"""What `capture` and `ranges` both need of a mode that watches a script's calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ampcheck._hooks import wrapping
from ampcheck._torch import modes
from ampcheck._torch.compiler import never_compile


@contextlib.contextmanager
def entered(mode: Any, hook: Callable[..., Any], on_thread: Callable[[], Any]) -> Iterator[None]:
    """A context under `mode`, whose method `hook` sees each call but for compiled kernels.

    A mode belongs to one thread, so each thread that starts here enters `on_thread()`.
    """

    def running(run: Callable[[Any], None], thread: Any) -> None:
        with on_thread():
            run(thread)

    never_compile(hook)  # where torch.compile falls back to eager calls, it would trace through it
    mode.__enter__()
    try:
        # A subclass of Thread may replace `run`.
        with wrapping("threading:Thread._bootstrap_inner", running):
            yield
    finally:
        if modes.is_innermost(mode):  # unless the script has left one of its own on
            mode.__exit__(None, None, None)


@contextlib.contextmanager
def isolated(on_error: Callable[[Exception], None]) -> Iterator[None]:
    """Hides our work from the script's own modes, and keeps our errors from the script."""
    try:
        with modes.no_function_modes(), modes.no_dispatch_modes():
            yield
    except Exception as error:
        on_error(error)


class ModuleNames:
    """Names the modules that are running. Hooks would change what some modules do."""

    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()

    def name(self, modules: list[Any]) -> str:
        """The path of the first of `modules`, which is the stack of them, innermost first."""
        module, *outer = modules
        if module not in self._names:
            within = self.name(outer) if outer else None
            if module not in self._names:  # the outermost, or one that its caller does not own
                self._name_submodules(module, within)
        return str(self._names[module])

    def _name_submodules(self, root: Any, within: str | None) -> None:
        own = f"{within}.{type(root).__name__}" if within else type(root).__name__
        for path, module in root.named_modules():
            # A path such as `0.1` says too little alone.
            alone = path and not within and not path[0].isdigit()
            self._names.setdefault(module, path if alone else f"{own}.{path}" if path else own)
