"""Layouts in memory. Strides count elements."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ampcheck._formats import Array, Shape, bits_of, format_of


@dataclass(frozen=True)
class View:
    """Where a tensor of a PyTorch example lies in its storage."""

    strides: Shape
    offset: int
    storage: str  # the same for all tensors that share one


Layout = str | Shape | View  # a name, strides, or both strides and a place

ALIGNMENT = 256  # bytes, as CUDA's allocator has it
MOST_FILLED = 2**30  # bytes of new memory. More is a workspace, most of which may never be touched
INT32_RANGE = 2**31
ROW_GUARD = 1024  # elements on either side of a row that lies far from the others


def strides_of(shape: Shape, layout: Layout, position: int = 0) -> Shape:
    """A layout's strides. They vary with the tensor's `position` in a call, so no two are alike."""
    if not isinstance(layout, str):
        return layout.strides if isinstance(layout, View) else layout
    if layout == "expanded":
        return (0,) * len(shape)
    if layout == "huge_stride":
        return _huge(shape, position)
    if layout == "sliced" and len(shape) > 1:
        # Rows stay as aligned as dense ones are, and no stride is a product of the sizes.
        width = shape[-1] + min(shape[-1], 64) * (1 + position)
        return _dense((shape[0], *(size + 1 for size in shape[1:-1]), width), "contiguous")
    return tuple(stride * (1 + (layout == "strided")) for stride in _dense(shape, layout))


def described_layout(layout: Layout) -> str:
    return layout if isinstance(layout, str) else f"strides {list(strides_of((), layout))}"


def _dense(shape: Shape, layout: str) -> Shape:
    axes = list(range(len(shape)))[::-1]  # the fastest first
    if layout == "transposed":
        axes.reverse()
    elif layout == "channels_last" and len(shape) > 2:
        axes = [1, *axes[:-2], 0]
    elif layout == "permuted" and len(shape) > 2:
        axes[1], axes[2] = axes[2], axes[1]
    strides, size = [0] * len(shape), 1
    for axis in axes:
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def in_order_of(shape: Shape, strides: Shape) -> Shape:
    """Dense strides, with the axes in the order that those others have."""
    found, size = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda at: (strides[at], -at)):
        found[axis], size = size, size * shape[axis]
    return tuple(found)


def _huge(shape: Shape, position: int) -> Shape:
    """Strides for which, on each axis but the last, the last row lies past 2³¹.

    The stride itself fits an int32, if the axis has more than two rows.
    """
    axes, size = [axis for axis, rows in enumerate(shape[:-1]) if rows > 1], math.prod(shape)
    strides = list(_dense(shape, "contiguous"))
    if axes and (len(axes) > 3 or size * max(shape[:-1]) > 2**28):
        # Rows on many or long axes would need too many addresses, so only one gets the stride.
        axes = [next((axis for axis in axes if shape[axis] > 2), axes[0])]
        size //= shape[axes[0]]
        strides = list(_dense((*shape[: axes[0]], 1, *shape[axes[0] + 1 :]), "contiguous"))
        strides[axes[0]] = 0
    # Each step is a multiple of the tensor's size, so no two elements meet.
    unit = (size // ALIGNMENT + 1) * ALIGNMENT
    for axis in axes:
        strides[axis] += (INT32_RANGE // (shape[axis] - 1) // unit + 1 + position) * unit
    return tuple(strides)


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    pairs = zip(shape, strides, _dense(shape, "contiguous"), strict=True)
    return all(size < 2 or stride == dense for size, stride, dense in pairs)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory a tensor spans."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether an axis steps into the span of the faster ones, so elements may share memory."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += max(size - 1, 0) * stride
    return False


def far_rows(shape: Sequence[int], strides: Sequence[int]) -> tuple[Shape, Shape] | None:
    """For a tensor that spans far more memory than it fills: the shape and strides of its rows.

    The last axis of these is one row's span, with `ROW_GUARD` elements on either side.
    """
    if extent(shape, strides) <= max(2**24, 16 * math.prod(shape)):
        return None
    axes = sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1)
    span = 1
    while axes and axes[0][0] < span + 2 * ROW_GUARD:
        stride, size = axes.pop(0)
        span += (size - 1) * stride
    steps, sizes = zip(*axes[::-1], (1, span + 2 * ROW_GUARD), strict=True)
    return sizes, steps


class Placed(NamedTuple):
    values: Array
    strides: Shape
    offset: int  # of its first element, in elements past an aligned address

    @property
    def end(self) -> int:
        return self.offset + extent(self.values.shape, self.strides)

    def within(self, flat: Array) -> Array:
        """Its elements in this memory."""
        return view_of(flat, self.values.shape, self.strides, self.offset)


def placement(array: Array, layout: Layout, position: int = 0) -> Placed:
    if layout == "expanded" and (bits_of(array) != bits_of(array).flat[0]).any():
        layout = "contiguous"  # an experiment has changed the values, which now need room
    offset = layout.offset if isinstance(layout, View) else int(layout == "offset")
    return Placed(array, strides_of(array.shape, layout, position), offset)


def view_of(flat: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    in_bytes = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, in_bytes)


def by_storage(arrays: Mapping[str, Array], layouts: Mapping[str, Layout]) -> list[list[str]]:
    """The names, in a list for each storage."""
    groups: dict[object, list[str]] = {}
    for name, x in arrays.items():
        is_view = isinstance(layout := layouts.get(name), View) and x.size
        groups.setdefault(layout.storage if is_view else (name,), []).append(name)  # type: ignore[union-attr]
    return list(groups.values())


def laid_out(tensors: Sequence[Placed]) -> Array:
    """A storage with these tensors, and NaN between them. Where two overlap, the last wins."""
    dtype, bits = tensors[0].values.dtype, bits_of(tensors[0].values).dtype
    nan = np.iinfo(bits).max if format_of(tensors[0].values) else 0
    flat = np.full(max(each.end for each in tensors), nan, bits)
    for each in tensors:
        each.within(flat)[...] = bits_of(each.values)
    return flat.view(dtype)
