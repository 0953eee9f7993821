"""The traced array: it looks like a NumPy array, and turns every call into primitives."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ampcheck._formats import Array, Shape
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.primitive import Primitive

Handler = TypeVar("Handler", bound=Callable[..., Any])

# The traced version of each NumPy and SciPy function, by the function's name.
HANDLERS: dict[str, Callable[..., Any]] = {}

_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "prod", "ravel", "repeat", "round", "squeeze"),
    *("std", "sum", "swapaxes", "take", "trace", "var"),
}
_serial_numbers = itertools.count()


class Untraceable(Exception):
    """The formula did something whose derivative and rounding the oracle does not know."""


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@dataclass(frozen=True, eq=False)
class Node:
    """One value of the computation. Only values that a gradient reaches remember their origin."""

    data: Any
    differentiable: bool = False
    step: Primitive | None = None
    operands: tuple["Node", ...] = ()
    literal: float | None = None  # a float attribute, before any arithmetic rounded it
    serial: int = field(default_factory=_serial_numbers.__next__)


class Traced(NDArrayOperatorsMixin):
    def __init__(self, arithmetic: Arithmetic, node: Node) -> None:
        self.arithmetic = arithmetic
        self.node = node  # assignment in place swaps the node; nodes never change

    @property
    def shape(self) -> Shape:
        return tuple(self.node.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float64 for floats in every arithmetic, so that the formula takes the same path."""
        dtype = self.node.data.dtype
        return np.dtype(np.float64 if dtype.kind == "f" else dtype)

    @property
    def T(self) -> Any:
        return call("transpose", self)

    @property
    def mT(self) -> Any:
        return call("swapaxes", self, -1, -2)

    def reshape(self, *shape: Any) -> Any:
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    @staticmethod
    def writable(target: Any) -> "Traced":
        if not isinstance(target, Traced):
            raise Untraceable("writing into a plain array cannot be traced; use np.zeros_like(x)")
        return target

    def detached(self) -> "Traced":
        """The same values with their error, but without a gradient."""
        return Traced(self.arithmetic, Node(self.node.data))

    def flatten(self) -> Any:
        return call("ravel", self)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: call(name, self, *args, **kwargs)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise Untraceable(f"the array attribute .{name} cannot be traced")
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return call("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.node = call("setitem", self, key, value).node

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(concrete(self))

    def __int__(self) -> int:
        return int(concrete(self))

    def __index__(self) -> int:
        return int(concrete(self).__index__())

    def __float__(self) -> float:
        return float(self.__array__()) if self.node.literal is None else self.node.literal

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.node.differentiable:
            raise Untraceable("this call needs a plain array or float, which cannot be traced")
        return np.asarray(concrete(self), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatch(function.__name__, function, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (target,) = kwargs.pop("out", (None,))
        result = _dispatch(name, getattr(ufunc, method), inputs, kwargs)
        if target is None:
            return result
        Traced.writable(target).node = call("broadcast_to", result, target.shape).node
        return target


def _dispatch(name: str, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy itself may do what we cannot trace, as long as no input flows into it."""
    traced = [each for each in args if isinstance(each, Traced)]
    if name not in HANDLERS and traced and not any(each.node.differentiable for each in traced):
        return original(*map(concrete, args), **kwargs)
    return call(name, *args, **kwargs)


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    if name not in HANDLERS:
        raise Untraceable(f"{name}() cannot be traced")
    return HANDLERS[name](*args, **kwargs)


def concrete(value: Any) -> Any:
    """A traced array's values on the host, for indexing and branching. Anything else as it is."""
    return value.arithmetic.values(value.node.data) if isinstance(value, Traced) else value


def constant(arithmetic: Arithmetic, values: Any, literal: float | None = None) -> Traced:
    return Traced(arithmetic, Node(arithmetic.constant(np.asarray(values)), literal=literal))


def as_traced(*operands: Any) -> list[Traced]:
    """Makes constants of the operands that are not traced yet."""
    arithmetic = next(operand.arithmetic for operand in operands if isinstance(operand, Traced))
    arrays = [each if isinstance(each, Traced) else np.asarray(each) for each in operands]
    # Integers beside floats are floats to a kernel, and may be too long for its significand.
    floats = any(array.dtype.kind == "f" for array in arrays)
    return [
        array
        if isinstance(array, Traced)
        else constant(arithmetic, array * 1.0 if floats and array.dtype.kind in "iu" else array)
        for array in arrays
    ]


def apply(step: Primitive, *operands: Any) -> Traced:
    traced = as_traced(*operands)
    arithmetic, nodes = traced[0].arithmetic, tuple(operand.node for operand in traced)
    data = arithmetic.apply(step, [node.data for node in nodes])
    if data.dtype.kind == "f" and any(node.differentiable for node in nodes):
        return Traced(arithmetic, Node(data, True, step, nodes))
    return Traced(arithmetic, Node(data))
