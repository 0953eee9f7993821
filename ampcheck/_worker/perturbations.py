"""Other values for a call's tensors. They are as valid as its own, whatever those mean.

Rows move on by one, which keeps indices in range and masks binary. Floats shrink, which keeps
signs, zeros, order and upper limits. A tensor is spared whichever would break its structure.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from ampcheck._formats import BF16, Array, bits_of, format_of, same_bits, widen

_SAMPLE = 2**14  # elements, from which a tensor's structure is told


def perturbations_of(tensors: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Ever fewer, for a kernel that refuses some: all that can change, the signed floats, none."""
    with np.errstate(all="ignore"):
        made = {name: _perturbed(x) for name, x in tensors.items() if x.size}
        every = {name: x for name, x in made.items() if not same_bits(x, tensors[name])}
        signed = {name: x for name, x in every.items() if _is_signed(x)}
    if every:
        yield every
    if 0 < len(signed) < len(every):
        yield signed
    yield {}


def _perturbed(x: Array) -> Array:
    axis = next((axis for axis, size in enumerate(x.shape) if size > 1), None)
    moved = x if axis is None or _has_order(x, axis) else np.roll(x, 1, axis)
    return _shrunk(moved) if format_of(x) and not _has_scale(x) else moved


def _has_order(x: Array, axis: int) -> bool:
    """True for offsets, causal masks, and triangular and symmetric matrices."""
    rows = x.reshape(x.shape[axis], -1)
    part = _numbers(rows[:: max(len(rows) // 1024, 1), :: max(rows.shape[1] // 16, 1)])
    if (part[1:] >= part[:-1]).all() or (part[1:] <= part[:-1]).all():
        return True
    if axis != x.ndim - 2 or x.shape[-1] != x.shape[-2]:
        return False
    top, left = _numbers(rows[0, 1:]), _numbers(rows[1:, 0])
    return not top.any() or not left.any() or np.array_equal(top, left)


def _has_scale(x: Array) -> bool:
    """True for masks in floats, probabilities and unit vectors."""
    rows = _some_rows(x)
    values = np.unique(rows[:, :_SAMPLE])
    totals = rows.sum(axis=-1), np.square(rows).sum(axis=-1)
    is_normalised = rows.shape[-1] > 1 and any(np.allclose(each, 1, 0.02) for each in totals)
    return is_normalised or (len(values) == 2 and 0 in values)


def _is_signed(x: Array) -> bool:
    return bool(format_of(x) and 0.1 < np.mean(_some_rows(x) < 0) < 0.9)


def _some_rows(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    return _numbers(rows[:: max(x.size // _SAMPLE, 1)])


def _numbers(x: Array) -> Array:
    """A worker may hold bf16 as bits, which NumPy cannot cast."""
    if format_of(x) is BF16:
        return (bits_of(x).astype(np.uint32) << 16).view(np.float32)
    return widen(x, np.float32) if format_of(x) else x


def _shrunk(x: Array) -> Array:
    """By three quarters of a binade. That is no one factor, which a norm would cancel.

    NaN, inf and what is or might become subnormal stay as they are.
    """
    fmt, bits = format_of(x), bits_of(x).reshape(-1)
    assert fmt
    one = bits.dtype.type(1 << (fmt.precision - 1))
    all_ones = (2 ** (fmt.bits - fmt.precision) - 1) * one
    exponent = bits & all_ones
    can_shrink = (exponent > one) & (exponent < all_ones)
    return np.asarray(bits - can_shrink * (3 * (one >> 2))).view(x.dtype).reshape(x.shape)
