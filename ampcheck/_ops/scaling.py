"""Blocks of elements that share a scale."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape

_LEAST_RAGGED_BLOCK = 16


def exactly(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of plain arrays, as one step that has no rounding error and no gradient.

    Arrays that are not NumPy's take the call over by NumPy's own protocol.
    """
    for each in operands:
        if not isinstance(each, np.ndarray | np.generic):
            return each.__array_function__(exactly, (), (function, *operands), {})
    return function(*operands)


def block_length(length: int, count: int) -> int | None:
    """The length of `count` blocks along an axis, if they fit. 300 in three is 128, 128 and 44."""
    if count == 1 or not length:
        return max(length, 1) if count <= 1 else None
    if not 0 < count <= length:
        return None
    power = 1 << (-(-length // count) - 1).bit_length()
    if power >= _LEAST_RAGGED_BLOCK and -(-length // power) == count:
        return power
    return None if length % count else length // count


def block_shape(shape: Shape, counts: Shape) -> Shape:
    return tuple(block_length(n, count) or 1 for n, count in zip(shape, counts, strict=True))


def per_element(scales: Any, shape: Shape, block: Shape | None = None) -> Any:
    """Each element's scale, in a shape that broadcasts to `shape`."""
    if scales.size == 1:
        return scales.reshape(())
    for axis, length in enumerate(block or block_shape(shape, scales.shape)):
        if length > 1 and scales.shape[axis] > 1:
            scales = np.repeat(scales, length, axis)[(*[slice(None)] * axis, slice(shape[axis]))]
    return scales


def block_maxima(x: Array, block: Shape) -> Any:
    """Each block's largest value, where none is negative. The last of an axis may be short."""
    padded = np.pad(x, [(0, -n % length) for n, length in zip(x.shape, block, strict=True)])
    split = [
        each for n, size in zip(padded.shape, block, strict=True) for each in (n // size, size)
    ]
    return padded.reshape(split).max(axis=tuple(range(1, len(split), 2)))
