"""Ops that pick, place and move elements."""

import functools
from typing import Any, Literal

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Shape
from ampcheck._ops import shapes
from ampcheck._ops.cuts import Cut, by_other_axes, by_row
from ampcheck._ops.registry import Axes, Index, Tensor, op
from ampcheck._ops.shapes import Operand, axis_of, require_index, require_rank, require_shape


def _select_shape(x: Operand, index: Operand, axis: int) -> Shape:
    axis = axis_of(x, axis)
    require_rank(index, 1)
    require_index(index, x.shape[axis])
    return (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


@op(_select_shape, cut=by_other_axes)
def index_select(x: Tensor, index: Index, *, axis: int = 0) -> Tensor:
    """The slices of x at `index` along an axis."""
    return np.take(x, index, axis=axis)


def _embedding_shape(weight: Operand, index: Operand) -> Shape:
    require_rank(weight, 2)
    require_index(index, weight.shape[0])
    return (*index.shape, weight.shape[1])


def _cut_embedding(out: Shape, *_: Operand) -> Cut:
    return {"weight": (None, len(out) - 1), "index": tuple(range(len(out) - 1))}


@op(_embedding_shape, cut=_cut_embedding)
def embedding(weight: Tensor, index: Index) -> Tensor:
    """The rows of weight at `index`, which may have any shape."""
    return np.take(weight, index, axis=0)


def _gather_shape(x: Operand, index: Operand, axis: int) -> Shape:
    axis = axis_of(x, axis)
    require_rank(index, len(x.shape))
    require_shape(index, (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :]))
    require_index(index, x.shape[axis])
    return index.shape


@op(_gather_shape, cut=by_other_axes)
def take_along_axis(x: Tensor, index: Index, *, axis: int = -1) -> Tensor:
    """For each row along the axis, its elements at that row's indices."""
    return np.take_along_axis(x, index, axis)


def slices_at(index: Any, x: Any, axis: int) -> tuple[Any, ...]:
    """The NumPy index of the slices that index_select would take."""
    return (*[slice(None)] * (axis % x.ndim), index)


def elements_at(index: Any, axis: int, xp: Any = np) -> tuple[Any, ...]:
    """The NumPy index of the elements that take_along_axis would take."""
    key = list(xp.ix_(*map(xp.arange, index.shape)))
    key[axis] = index
    return tuple(key)


def _add_at(x: Tensor, key: Any, source: Tensor) -> Tensor:
    out = x.copy()
    np.add.at(out, key, source)
    return out


def _added_shape(taken: Any, x: Operand, index: Operand, source: Operand, axis: int) -> Shape:
    """`source` must have the shape of what the rule `taken` would take from x."""
    require_shape(source, taken(x, index, axis))
    return x.shape


@op(functools.partial(_added_shape, _select_shape), cut=by_other_axes)
def index_add(x: Tensor, index: Index, source: Tensor, *, axis: int = 0) -> Tensor:
    """x with source's slices added at `index`."""
    return _add_at(x, slices_at(index, x, axis), source)


@op(functools.partial(_added_shape, _gather_shape), cut=by_other_axes)
def scatter_add(x: Tensor, index: Index, source: Tensor, *, axis: int = 0) -> Tensor:
    """x with each element of source added at its own index along the axis."""
    return _add_at(x, elements_at(index, axis), source)


def _concat_shape(x: Operand, y: Operand, axis: int) -> Shape:
    axis = axis_of(x, axis)
    require_rank(y, len(x.shape))
    require_shape(y, (*x.shape[:axis], y.shape[axis], *x.shape[axis + 1 :]))
    return (*x.shape[:axis], x.shape[axis] + y.shape[axis], *x.shape[axis + 1 :])


@op(_concat_shape, cut=by_other_axes)
def concat(x: Tensor, y: Tensor, *, axis: int = 0) -> Tensor:
    """x followed by y."""
    return np.concatenate([x, y], axis=axis)


def _tile_shape(x: Operand, repetitions: tuple[int, ...]) -> Shape:
    usable = len(repetitions) == len(x.shape) and min(repetitions, default=1) > 0
    require(usable, "repetitions", f"repetitions needs a positive number for each axis of {x.name}")
    return tuple(size * times for size, times in zip(x.shape, repetitions, strict=True))


@op(_tile_shape)
def tile(x: Tensor, *, repetitions: tuple[int, ...]) -> Tensor:
    """x repeated along each axis."""
    return np.tile(x, repetitions)


def _pad_shape(x: Operand, before: int, after: int, mode: str, value: float) -> Shape:
    length = x.shape[axis_of(x, -1, x.name)]
    require(min(before, after) >= 0, "before", "before and after must not be negative")
    has_source = length or mode == "constant"
    require(has_source, "mode", "an empty axis can be padded with a constant only")
    fits = mode != "reflect" or max(before, after) < length
    require(fits, "mode", "a reflection must be shorter than the axis")
    return (*x.shape[:-1], before + length + after)


@op(_pad_shape, cut=by_row)
def pad(
    x: Tensor,
    *,
    before: int,
    after: int,
    mode: Literal["constant", "reflect", "edge"] = "constant",
    value: float = 0.0,
) -> Tensor:
    """Lengthen the last axis."""
    widths = [*[(0, 0)] * (x.ndim - 1), (before, after)]
    if mode == "constant":
        return np.pad(x, widths, constant_values=value)
    return np.pad(x, widths, mode)


@op(shapes.along_axis, cut=by_other_axes)
def flip(x: Tensor, *, axis: Axes = None) -> Tensor:
    """Reverse the order along the axes."""
    return np.flip(x, axis)
