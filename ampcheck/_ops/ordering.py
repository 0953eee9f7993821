"""Ops that choose elements by size. Among equal values, any choice is right."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Array, Shape
from ampcheck._ops.cuts import by_other_axes
from ampcheck._ops.registry import Axes, Tensor, op
from ampcheck._ops.shapes import Operand, along_axis, axis_of, nonempty_reduction
from ampcheck._tensors import OUT, output_name


class Sorted(NamedTuple):
    values: Tensor
    indices: Array


def row_ids(x: Array, axis: Axes, **_: Any) -> list[Array]:
    """Gives each element the number of its row along `axis`."""
    reduced = np.arange(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    shape = [1 if each in reduced else size for each, size in enumerate(x.shape)]
    return [np.broadcast_to(np.arange(np.prod(shape, dtype=int)).reshape(shape), x.shape)]


def _values_at(indices: Array, x: Array, axis: int, **_: Any) -> tuple[Array, Array]:
    """An index is valid if it is in range and does not repeat an earlier one in its row."""
    order = np.argsort(indices, axis, stable=True)
    first = np.empty(indices.shape, bool)
    ascending = np.take_along_axis(indices, order, axis)
    np.put_along_axis(first, order, np.diff(ascending, axis=axis, prepend=-1) != 0, axis)
    valid = first & (indices >= 0) & (indices < x.shape[axis])
    return np.take_along_axis(x, np.where(valid, indices, 0), axis), valid


def _value_at(indices: Array, x: Array, axis: int | None, keepdims: bool) -> tuple[Array, Array]:
    rows = x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
    values, valid = _values_at(indices.reshape(-1, 1), rows, -1)
    return values.reshape(indices.shape), valid.reshape(indices.shape)


_sorting_op = functools.partial(
    op,
    cut=by_other_axes,
    tie_groups=row_ids,
    values_at=_values_at,
    outputs=(OUT, output_name("indices")),
)


def _value_op(function: Callable[..., Any], doc: str) -> None:
    @op(nonempty_reduction, function.__name__, doc, cut=by_other_axes, tie_groups=row_ids)
    def formula(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return function(x, axis=axis, keepdims=keepdims)


def _index_op(function: Callable[..., Any], doc: str) -> None:
    traits: dict[str, Any] = {"cut": by_other_axes, "differentiable": False, "values_at": _value_at}

    @op(nonempty_reduction, function.__name__, doc, **traits)
    def formula(x: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return function(x, axis=axis, keepdims=keepdims)


_value_op(np.max, "The largest value; NaN wins.")
_value_op(np.min, "The smallest value; NaN wins.")
_value_op(np.median, "The middle value, or the mean of the middle pair.")
_index_op(np.argmax, "Where the largest value is.")
_index_op(np.argmin, "Where the smallest value is.")


@_sorting_op(along_axis)
def sort(x: Tensor, *, axis: int = -1) -> Sorted:
    """Ascending values, NaN last, and their indices."""
    indices = np.argsort(x, axis=axis, stable=True)
    return Sorted(np.take_along_axis(x, indices, axis), indices)


def _topk_shape(x: Operand, k: int, axis: int) -> Shape:
    axis = axis_of(x, axis)
    require(0 <= k <= x.shape[axis], "k", f"k must be from 0 to {x.shape[axis]}")
    return (*x.shape[:axis], k, *x.shape[axis + 1 :])


@_sorting_op(_topk_shape)
def topk(x: Tensor, *, k: int, axis: int = -1) -> Sorted:
    """The k largest values, descending, NaN first, and their indices."""
    indices = np.take(np.argsort(x, axis=axis, stable=True), -1 - np.arange(k), axis)
    return Sorted(np.take_along_axis(x, indices, axis), indices)
