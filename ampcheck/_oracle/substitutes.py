"""Lets a user's formula call NumPy and SciPy functions that do not dispatch to a traced array.

`np.asarray(x)`, `np.zeros(shape)` and `scipy.special.softmax(x)` are common in references, and
none of them dispatches. The formula is copied with a namespace in which those names do.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np

from ampcheck._ops.registry import UserFormula
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.traced import Traced, call, constant
from ampcheck._rebind import rebound
from ampcheck._rounded import ROUNDING

_ARITHMETIC: ContextVar[Arithmetic | None] = ContextVar("arithmetic", default=None)


@contextlib.contextmanager
def tracing_in(arithmetic: Arithmetic) -> Iterator[None]:
    def rounded(x: Any) -> Any:
        return call("rounded", x if isinstance(x, Traced) else constant(arithmetic, x))

    with contextlib.ExitStack() as stack:
        stack.callback(_ARITHMETIC.reset, _ARITHMETIC.set(arithmetic))
        stack.callback(ROUNDING.reset, ROUNDING.set(rounded))
        yield


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    return rebound(function, _substitute)


def with_substitutes(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A user's formula as a copy that can be traced. A bundled one as it is."""
    return _traceable_copy(formula) if isinstance(formula, UserFormula) else formula


@functools.lru_cache
def _traceable_copy(formula: UserFormula) -> UserFormula:
    return dataclasses.replace(formula, function=traceable(formula.function))


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _substitute(getattr(self._module, name))


def _substitute(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return _Module(value) if value.__name__ in ("numpy", "scipy", "scipy.special") else value
    if isinstance(value, np.ufunc):
        return functools.partial(_trace_input, value) if value.__name__ in _AMPLIFYING else value
    if callable(value) and str(getattr(value, "__module__", "")).startswith(("numpy", "scipy")):
        route = _ROUTES.get(getattr(value, "__name__", ""))
        return functools.partial(route, value) if route else value
    return value


def _holds_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_traced, value))
    return isinstance(value, Traced)


def _asarray(original: Any, value: Any, dtype: Any = None, **options: Any) -> Any:
    if not _holds_traced(value):
        return original(value, dtype=dtype, **options)
    if not isinstance(value, Traced):
        value = np.stack([_asarray(original, each) for each in value])
    return value.copy() if dtype is None else value.astype(dtype)


def _allocate(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A fresh float array is traced, so that the formula can assign into it."""
    array, arithmetic = original(*args, **kwargs), _ARITHMETIC.get()
    if original is np.empty:
        array[...] = 0
    return constant(arithmetic, array) if arithmetic and array.dtype.kind == "f" else array


def _trace_input(original: Any, x: Any, **options: Any) -> Any:
    """A kernel builds its tables in fp32, and these functions magnify their argument's rounding."""
    arithmetic = _ARITHMETIC.get()
    if arithmetic and isinstance(x, np.ndarray) and x.dtype.kind == "f" and not options:
        x = constant(arithmetic, x)
    return original(x, **options)


def _call_handler(original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    function = functools.partial(call, original.__name__) if isinstance(x, Traced) else original
    return function(x, *args, **kwargs)


_AMPLIFYING = ("sin", "cos", "tan", "exp")
_ROUTES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("array", "asarray", "asanyarray", "ascontiguousarray"), _asarray),
    **dict.fromkeys(("zeros", "ones", "empty", "full"), _allocate),
    **dict.fromkeys(("logsumexp", "softmax", "log_softmax", "softplus"), _call_handler),
}
