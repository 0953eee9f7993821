"""Hooks into libraries that a program has yet to import, and may never import."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def after_import(name: str, context: Callable[[], Any]) -> Iterator[None]:
    """A context that enters `context()` as soon as the module `name` is there."""
    with contextlib.ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(context())
        else:
            finder = _Finder(name, lambda: stack.enter_context(context()))
            sys.meta_path.insert(0, finder)
            stack.callback(finder.leave)
        yield


class _Finder:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
        if wanted != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(wanted, path, target) for each in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            self._then()

    def leave(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)


def wrapping(target: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """A context in which `MODULE:FUNCTION` calls `wrapper`, with itself before the arguments."""
    module, _, path = target.partition(":")
    *classes, name = path.split(".")

    @contextlib.contextmanager
    def replaced() -> Iterator[None]:
        owner = functools.reduce(getattr, classes, sys.modules[module])
        stored, function = inspect.getattr_static(owner, name), getattr(owner, name)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(function, *args, **kwargs)

        setattr(owner, name, call)
        try:
            yield
        finally:
            setattr(owner, name, stored)

    return after_import(module, replaced)


def replacing(owner: Any, attributes: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """A context in which a module or a class has these attributes, be they new or not."""
    from unittest.mock import patch  # slow to import, and this file is read as Python starts

    return patch.multiple(owner, create=True, **attributes)  # type: ignore[no-any-return]


@contextlib.contextmanager
def with_path(path: list[str]) -> Iterator[None]:
    """A context for our own imports. A `yaml.py` beside the script is not ours to import."""
    theirs, sys.path = sys.path, path
    try:
        yield
    finally:
        sys.path = theirs
