"""The operations that only compute, for a gang of programs.

A value has an axis of programs before its own. Along any axis it may have one element that stands
for all, so what programs share is computed once, and an operation on elements needs no change.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ampcheck._formats import Shape
from ampcheck._triton import Function
from ampcheck._triton.operations import gather, histogram, order_of
from ampcheck._triton.ttir import MOST_KNOWN, Operation


def full(x: Any, shape: Shape) -> Any:
    """The value with each element written out. This is quicker than `np.broadcast_to`."""
    if x.shape == shape:
        return x
    found = np.empty(shape, x.dtype)
    found[...] = x
    return found


def whole(xs: Sequence[Any], shape: Shape) -> list[Any]:
    """Blocks of one shape, for as many programs as any of them has."""
    shape = max(map(len, xs)), *shape
    return [full(x, shape) for x in xs]


@functools.lru_cache(MOST_KNOWN)
def for_gang(operation: Operation, function: Function) -> Function:
    """`function` carries out the operation for one program."""
    if adapt := _ADAPTERS.get(operation.name):
        return adapt(function, operation, *(x.shape for x in operation.types if x.shape))
    return function


def _constant(function: Function, *_: Any) -> Function:
    x = function()[None]
    found = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)].copy()
    return lambda: found


def _expanded(function: Function, operation: Operation, *_: Shape) -> Function:
    index = (*[slice(None)] * (1 + int(operation.attribute("axis"))), None)
    return lambda x: x[index]


def _splat(function: Function, operation: Operation, *shapes: Shape) -> Function:
    index = (slice(None), *[None] * len(shapes[-1]))
    return lambda x: x[index]


def _select(function: Function, operation: Operation, *shapes: Shape) -> Function:
    """One condition may choose between whole blocks."""
    if len(shapes) != 1:
        return function
    return lambda c, x, y: np.where(c.reshape(c.shape + (1,) * (x.ndim - c.ndim)), x, y)


def _reshape(function: Function, operation: Operation, *shapes: Shape) -> Function:
    return lambda x: whole([x], shapes[0])[0].reshape(-1, *shapes[-1])


def _transpose(function: Function, operation: Operation, *_: Shape) -> Function:
    order = 0, *(axis + 1 for axis in order_of(operation))
    return lambda x: x.transpose(order)


def _product(function: Function, operation: Operation, *shapes: Shape) -> Function:
    def product(*xs: Any) -> Any:
        factors = zip(xs[:-1], shapes, strict=False)
        return function(*(full(x, (len(x), *shape)) for x, shape in factors), xs[-1])

    return product


def _cat(function: Function, operation: Operation, *shapes: Shape) -> Function:
    return lambda *xs: np.concatenate(whole(xs, shapes[0]), 1)


def _gather(function: Function, operation: Operation, *shapes: Shape) -> Function:
    axis = int(operation.attribute("axis")) + 1
    return lambda x, indices: gather(axis, full(x, (len(x), *shapes[0])), indices)


def _histogram(function: Function, operation: Operation, *shapes: Shape) -> Function:
    count = functools.partial(histogram, shapes[-1][0])
    return lambda *xs: np.stack([*map(count, *whole(xs, shapes[0]))])


_ADAPTERS: dict[str, Callable[..., Function]] = {
    "arith.constant": _constant,
    "arith.select": _select,
    "tt.broadcast": lambda *_: lambda x: x,
    "tt.cat": _cat,
    "tt.dot": _product,
    "tt.dot_scaled": _product,
    "tt.expand_dims": _expanded,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.join": lambda *_: lambda x, y: np.stack(np.broadcast_arrays(x, y), -1),
    "tt.make_range": _constant,
    "tt.reshape": _reshape,
    "tt.splat": _splat,
    "tt.split": lambda *_: lambda x: (x[..., 0], x[..., -1]),
    "tt.trans": _transpose,
    "tt.unsplat": lambda *_: lambda x: x.reshape(-1),
    "ub.poison": _constant,
}
