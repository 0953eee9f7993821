"""Shape rules: each gives a result's shape without allocating, or raises KeyProblem."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._errors import KeyProblem, require
from ampcheck._formats import Shape


@dataclass(frozen=True)
class Operand:
    name: str
    shape: Shape
    span: tuple[int, int] | None = None  # an integer input's least and greatest value


def axis_of(x: Operand, axis: int, culprit: str = "axis") -> int:
    rank = len(x.shape)
    choices = f"use {-rank} to {rank - 1}" if rank else "a 0-d tensor has no axes"
    message = f"axis {axis} does not exist in {x.name} of shape {list(x.shape)}: {choices}"
    require(-rank <= axis < rank, culprit, message)
    return axis % rank


def axes_of(x: Operand, axis: int | Iterable[int] | None) -> list[int]:
    if axis is None:
        return list(range(len(x.shape)))
    axes = [axis_of(x, each) for each in ([axis] if isinstance(axis, int) else axis)]
    require(axes, "axis", "axis is an empty list: write null to reduce over all axes")
    require(len(set(axes)) == len(axes), "axis", "axis names the same axis twice")
    return axes


def require_index(index: Operand, length: int) -> None:
    if index.span:
        stray = index.span[0] if index.span[0] < -length else index.span[1]
        message = f"{index.name} can hold {stray}, which is outside an axis of length {length}"
        require(-length <= stray < length, index.name, message)


def elementwise(*operands: Operand, **_: Any) -> Shape:
    try:
        return np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        shapes = " and ".join(f"{each.name} {list(each.shape)}" for each in operands)
        raise KeyProblem(f"the shapes of {shapes} do not broadcast", operands[-1].name) from None


def reduction(
    x: Operand, axis: int | Iterable[int] | None = None, keepdims: bool = False, **_: Any
) -> Shape:
    axes = axes_of(x, axis)
    if keepdims:
        return tuple(1 if each in axes else size for each, size in enumerate(x.shape))
    return tuple(size for each, size in enumerate(x.shape) if each not in axes)


def nonempty_reduction(x: Operand, axis: int | Iterable[int] | None = None, **attrs: Any) -> Shape:
    """A reduction such as max, which is undefined along an empty axis."""
    filled = all(x.shape[each] for each in axes_of(x, axis))
    require(filled, x.name, f"{x.name} is empty along a reduced axis, where this op has no value")
    return reduction(x, axis, **attrs)


def along_axis(x: Operand, axis: int | Iterable[int] | None, **_: Any) -> Shape:
    axes_of(x, axis)
    return x.shape


def per_channel(x: Operand, *parameters: Operand | None, **_: Any) -> Shape:
    require(len(x.shape) > 1, x.name, f"{x.name} must be [batch, channels, ...]")
    for parameter in parameters:
        require_shape(parameter, x.shape[1:2])
    return x.shape


def require_shape(x: Operand | None, shape: Shape) -> None:
    """Checks an input's shape, unless the case leaves the input out."""
    if x:
        message = f"{x.name} must have the shape {list(shape)}, not {list(x.shape)}"
        require(x.shape == shape, x.name, message)


def require_rank(x: Operand, rank: int) -> None:
    axes = "one axis" if rank == 1 else f"{rank} axes"
    require(len(x.shape) == rank, x.name, f"{x.name} must have {axes}, not {len(x.shape)}")
