"""Steps that move elements and change none."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ampcheck._formats import Array, Shape
from ampcheck._oracle.primitive import Primitive, linear
from ampcheck._oracle.traced import HANDLERS, Traced, apply, as_traced, call, concrete, handles
from ampcheck._oracle.values import Provenance

_move = functools.partial(Primitive, spread=linear, roundings=0)


def _shape_only(x: Traced) -> Array:
    """An array of x's shape that takes no memory, for NumPy to work out shapes on."""
    return np.empty(x.shape, dtype=np.dtype([]))


def positions(x: Traced) -> Array:
    return np.arange(x.size).reshape(x.shape)


@handles("reshape")
def reshape(x: Traced, shape: Any) -> Traced:
    shape = _shape_only(x).reshape(shape).shape
    return apply(_move(lambda xp, a: a.reshape(shape), [lambda g, y, a: g.reshape(a.shape)]), x)


@handles("transpose")
def transpose(x: Traced, axes: Any = None) -> Traced:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    back = np.argsort(order).tolist()
    return apply(_move(lambda xp, a: a.transpose(order), [lambda g, y, a: transpose(g, back)]), x)


@handles("broadcast_to")
def _broadcast_to(x: Traced, shape: Shape) -> Traced:
    return apply(_move(lambda xp, a: xp.broadcast_to(a, shape), [lambda g, y, a: g]), x)


def gather(x: Traced, where: Any) -> Traced:
    """x's elements at the flat positions `where`. All indexing comes down to this."""
    where = np.asarray(where)

    def compute(xp: Any, a: Any) -> Any:
        return xp.take(a.ravel(), xp.asarray(where.ravel())).reshape(where.shape)

    def pullback(g: Traced, y: Traced, a: Traced) -> Any:
        return call("scatter_add", g, where, a.shape)

    return apply(_move(compute, [pullback], selects=True), x)


def scatter(x: Traced, where: Array, shape: Shape, marks: Provenance) -> Traced:
    """Zeros, with x's elements at the distinct flat positions `where`. Only pullbacks use it."""

    def compute(xp: Any, a: Any) -> Any:
        zeros = xp.zeros(math.prod(shape), a.dtype)
        xp.put(zeros, xp.asarray(where), a)
        return zeros.reshape(shape)

    return apply(_move(compute, marks=marks), x)


@handles("concatenate")
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    parts = as_traced(*arrays)
    if axis is None:
        return concatenate([part.ravel() for part in parts])
    along = normalize_axis_index(axis, parts[0].ndim)
    edges = [0, *itertools.accumulate(part.shape[along] for part in parts)]
    pullbacks = [
        functools.partial(lambda span, g, *_: np.take(g, span, along), np.arange(start, stop))
        for start, stop in itertools.pairwise(edges)
    ]
    return apply(_move(lambda xp, *each: xp.concatenate(each, along), pullbacks), *parts)


def concrete_key(key: Any) -> Any:
    return tuple(map(concrete, key)) if isinstance(key, tuple) else concrete(key)


@handles("getitem")
def _getitem(x: Traced, key: Any) -> Traced:
    return gather(x, positions(x)[concrete_key(key)])


@handles("setitem")
def _setitem(x: Traced, key: Any, value: Any) -> Traced:
    x, new = as_traced(x, value)
    where = positions(x)
    where[concrete_key(key)] = x.size + positions(new)
    return gather(concatenate([x, new], axis=None), where)


@handles("put_along_axis")
def _put_along_axis(x: Any, indices: Any, values: Any, axis: int) -> None:
    _, new = as_traced(Traced.writable(x), values)
    where = positions(x)
    np.put_along_axis(where, concrete(indices), x.size + positions(new), axis)
    x.node = gather(concatenate([x, new], axis=None), where).node


@handles("pad")
def _pad(x: Traced, pad_width: Any, mode: Any = "constant", constant_values: Any = 0.0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return gather(x, np.pad(positions(x), pad_width, mode))
    if mode != "constant" or np.ndim(constant_values):
        return call(f"pad with mode {mode!r} and these values")
    filled = concatenate([x, constant_values], axis=None)
    return gather(filled, np.pad(positions(x), pad_width, constant_values=x.size))


def _through_positions(function: Callable[..., Any], x: Traced, *args: Any, **kwargs: Any) -> Any:
    """Lets NumPy's own function move the positions, then fetches the elements from there."""
    keywords = {name: concrete(value) for name, value in kwargs.items()}
    moved = function(positions(x), *map(concrete, args), **keywords)
    return [gather(x, part) for part in moved] if isinstance(moved, list) else gather(x, moved)


def _through_shape(function: Callable[..., Any], x: Traced, *args: Any, **kwargs: Any) -> Traced:
    return reshape(x, function(_shape_only(x), *args, **kwargs).shape)


def _through_axes(function: Callable[..., Any], x: Traced, *args: Any, **kwargs: Any) -> Traced:
    numbered = np.empty(range(x.ndim), dtype=np.dtype([]))  # each axis is as long as its number
    return transpose(x, function(numbered, *args, **kwargs).shape)


def _through_joined(function: Callable[..., Any], arrays: Any, *args: Any, **kwargs: Any) -> Any:
    parts = as_traced(*arrays)
    starts = [0, *itertools.accumulate(part.size for part in parts)]
    each = [start + positions(part) for start, part in zip(starts, parts, strict=False)]
    return gather(concatenate(parts, axis=None), function(each, *args, **kwargs))


def _register(route: Callable[..., Any], *functions: Callable[..., Any]) -> None:
    HANDLERS.update({each.__name__: functools.partial(route, each) for each in functions})


_register(_through_shape, np.ravel, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d)
_register(_through_axes, np.moveaxis, np.swapaxes)
_register(_through_joined, np.stack, np.hstack, np.vstack, np.column_stack)
_register(_through_positions, np.take, np.take_along_axis, np.repeat, np.tile, np.roll, np.delete)
_register(_through_positions, np.flip, np.fliplr, np.flipud, np.diagonal, np.split, np.array_split)
_register(_through_positions, np.lib.stride_tricks.sliding_window_view)
