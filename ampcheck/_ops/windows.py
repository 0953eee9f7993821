"""Convolutions and pools, over [batch, channels, *spatial]. A size, stride, padding or dilation is
one number for all spatial axes, or one for each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ampcheck._errors import require
from ampcheck._formats import Array, Shape
from ampcheck._ops.cuts import Cut, by_plane
from ampcheck._ops.normalisation import affine
from ampcheck._ops.ordering import row_ids
from ampcheck._ops.registry import Tensor, op
from ampcheck._ops.shapes import Operand, require_rank, require_shape

Sizes = int | tuple[int, ...]  # one for all spatial axes, or one for each


def per_axis(sizes: Sizes, rank: int) -> Shape:
    return (sizes,) * rank if isinstance(sizes, int) else sizes


def _windows(
    x: Tensor, size: Shape, stride: Sizes, padding: Sizes, dilation: Sizes = 1, fill: float = 0.0
) -> Tensor:
    """[batch, channels, *positions, elements of the window]"""
    rank = len(size)
    if any(margins := per_axis(padding, rank)):
        x = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in margins)], constant_values=fill)
    gaps = per_axis(dilation, rank)
    reach = tuple(gap * (each - 1) + 1 for each, gap in zip(size, gaps, strict=True))
    plane = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    steps = tuple(slice(None, None, step) for step in (*per_axis(stride, rank), *gaps))
    where = sliding_window_view(plane, reach)[steps]
    flat = x.reshape(*x.shape[:2], plane.size)
    return np.take(flat, where.reshape(*where.shape[:rank], math.prod(size)), axis=2)


def _require_sizes(rank: int, least: int, **given: Sizes) -> list[Shape]:
    for name, sizes in given.items():
        each = per_axis(sizes, rank)
        message = f"{name} must be one number or {rank}, each at least {least}"
        require(len(each) == rank and min(each) >= least, name, message)
    return [per_axis(sizes, rank) for sizes in given.values()]


def _positions(
    x: Operand, size: Shape, stride: Sizes, padding: Sizes, dilation: Sizes = 1
) -> Shape:
    strides, gaps = _require_sizes(len(size), 1, stride=stride, dilation=dilation)
    (margins,) = _require_sizes(len(size), 0, padding=padding)
    axes = zip(x.shape[2:], size, strides, margins, gaps, strict=True)
    counts = tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)
    require(min(counts) > 0 and min(size) > 0, x.name, f"the window does not fit {x.name}")
    return counts


def _conv_shape(
    rank: int, x: Operand, weight: Operand, bias: Operand, groups: int, **attrs: Any
) -> Shape:
    require_rank(x, rank + 2)
    require_rank(weight, rank + 2)
    require_shape(bias, weight.shape[:1])
    divides = groups > 0 and weight.shape[0] % groups == 0
    require(divides, "groups", "groups must divide the filters")
    message = f"weight must have {x.shape[1]} / {groups} channels on axis 1"
    require(weight.shape[1] * groups == x.shape[1], weight.name, message)
    return (x.shape[0], weight.shape[0], *_positions(x, weight.shape[2:], **attrs))


def _conv_scratch(x: Operand, weight: Operand, bias: Operand, groups: int, **a: Any) -> Shape:
    return (*x.shape[:2], *_positions(x, weight.shape[2:], **a), *weight.shape[2:])


def _cut_conv(*_: Any, groups: int, **__: Any) -> Cut:
    """By sample, and by filter unless the filters are in groups."""
    return {"x": (0,)} if groups > 1 else {"x": (0,), "weight": (1,), "bias": (1,)}


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlation; weight is [filters, channels / groups, *window]."""
    patches = _windows(x, weight.shape[2:], stride, padding, dilation)
    positions, window = patches.shape[2:-1], patches.shape[-1]
    patches = patches.reshape(len(x), groups, weight.shape[1], math.prod(positions), window)
    filters = weight.reshape(groups, len(weight) // groups, weight.shape[1], window)
    out = np.einsum("ngcpw,gfcw->ngfp", patches, filters).reshape(len(x), len(weight), *positions)
    return affine(out, None, bias, (-1, *[1] * len(positions)))


def _pool_shape(
    rank: int, x: Operand, kernel_size: Sizes, stride: Sizes | None, padding: Sizes
) -> Shape:
    require_rank(x, rank + 2)
    (size,) = _require_sizes(rank, 1, kernel_size=kernel_size)
    positions = _positions(x, size, size if stride is None else stride, padding)
    fits = all(2 * p <= k for p, k in zip(per_axis(padding, rank), size, strict=True))
    require(fits, "padding", "padding must be at most half the kernel_size")
    return (*x.shape[:2], *positions)


def _pool_scratch(x: Operand, **attrs: Any) -> Shape:
    rank = len(x.shape) - 2
    return (*_pool_shape(rank, x, **attrs), *per_axis(attrs["kernel_size"], rank))


def avg_pool(
    x: Tensor, *, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Tensor:
    """The mean of each window, padding included."""
    size = per_axis(kernel_size, x.ndim - 2)
    return np.mean(_windows(x, size, stride or size, padding), axis=-1)


def max_pool(
    x: Tensor, *, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> Tensor:
    """The largest value of each window."""
    size = per_axis(kernel_size, x.ndim - 2)
    return np.max(_windows(x, size, stride or size, padding, fill=-np.inf), axis=-1)


def _plane_ids(x: Array, **_: Any) -> list[Array]:
    return row_ids(x, tuple(range(2, x.ndim)))


def _adaptive_shape(rank: int, x: Operand, output_size: Sizes) -> Shape:
    require_rank(x, rank + 2)
    require(all(x.shape[2:]), x.name, f"{x.name} has nothing to average")
    return (*x.shape[:2], *_require_sizes(rank, 1, output_size=output_size)[0])


def adaptive_avg_pool(x: Tensor, *, output_size: Sizes) -> Tensor:
    """The means of `output_size` nearly equal bins along each spatial axis."""
    for axis, count in enumerate(per_axis(output_size, x.ndim - 2), start=2):
        length = x.shape[axis]
        bins = (np.arange(i * length // count, -(-(i + 1) * length // count)) for i in range(count))
        x = np.stack([np.mean(np.take(x, each, axis), axis=axis) for each in bins], axis)
    return x


def _for_ranks(ranks: Shape, formula: Any, shape: Callable[..., Shape], **traits: Any) -> None:
    for rank in ranks:
        op(functools.partial(shape, rank), f"{formula.__name__}{rank}d", **traits)(formula)


_pool = functools.partial(_for_ranks, (2, 3), cut=by_plane)

_for_ranks((1, 2), conv, _conv_shape, cut=_cut_conv, scratch=_conv_scratch, defines_nan=False)
_pool(avg_pool, _pool_shape, scratch=_pool_scratch)
_pool(max_pool, _pool_shape, scratch=_pool_scratch, tie_groups=_plane_ids)
_pool(adaptive_avg_pool, _adaptive_shape)
