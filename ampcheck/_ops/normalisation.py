"""Ops that divide by a statistic of their input. Where an infinite operand makes the formula NaN,
0 and the limit are right too."""

import functools
from typing import Any

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Shape
from ampcheck._ops import cuts
from ampcheck._ops.registry import Tensor, Variant, op
from ampcheck._ops.shapes import Operand, nonempty_reduction, per_channel, require_shape

_norm_op = functools.partial(op, defines_nan=False)


def _row_shape(x: Operand, axis: int, **_: Any) -> Shape:
    nonempty_reduction(x, axis)
    return x.shape


def _softmax_backward(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return out * (g - np.sum(g * out, axis=axis, keepdims=True))


@_norm_op(_row_shape, cut=cuts.by_other_axes, variants=(Variant(backward=_softmax_backward),))
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x))."""
    weights = np.exp(x - np.max(x, axis=axis, keepdims=True))
    return weights / np.sum(weights, axis=axis, keepdims=True)


def _log_softmax_backward(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return g - np.exp(out) * np.sum(g, axis=axis, keepdims=True)


@_norm_op(_row_shape, cut=cuts.by_other_axes, variants=(Variant(backward=_log_softmax_backward),))
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """x - logsumexp(x)."""
    shifted = x - np.max(x, axis=axis, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=True))


def _standardise(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    # Kernels fold mean · scale into the bias. The factor 1 stands for that product's rounding,
    # which is there even where the mean is exact.
    mean = 1.0 * np.mean(x, axis=axes, keepdims=True)
    return (x - mean) * (1 / np.sqrt(np.var(x, axis=axes, keepdims=True) + eps))


def affine(x: Tensor, weight: Tensor, bias: Tensor, shape: Shape | None = None) -> Tensor:
    """x · weight + bias, with both reshaped to `shape` if it is given. Either may be None."""
    x = x if weight is None else x * weight.reshape(shape or weight.shape)
    return x if bias is None else x + bias.reshape(shape or bias.shape)


def _affine_backward(
    g: Tensor, x: Tensor, weight: Tensor, axes: tuple[int, ...], eps: float
) -> tuple[Tensor, Tensor]:
    """The textbook backward, from saved statistics: x's gradient, and the terms of the weight's."""
    scale = 1 / np.sqrt(np.var(x, axis=axes, keepdims=True) + eps)
    unit = (x - np.mean(x, axis=axes, keepdims=True)) * scale
    weighted = g if weight is None else g * weight
    along, level = (np.mean(each, axis=axes, keepdims=True) for each in (weighted * unit, weighted))
    return scale * (weighted - level - unit * along), g * unit


def _layer_backward(
    g: Tensor, _: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Any:
    grad, terms = _affine_backward(g, x, weight, (-1,), eps)
    return {"x": grad, "weight": terms, "bias": g}  # the oracle sums them over the rows


def _channel_backward(
    g: Tensor, _: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float, groups: int = 0
) -> Any:
    """With no groups, the statistics run over the batch."""
    channels = x.shape[1]
    shape = (len(x), groups or channels, channels // groups if groups else 1, -1)
    axes = (2, 3) if groups else (0, 3)
    grouped = None if weight is None else weight.reshape(*shape[1:3], 1)
    grad, terms = _affine_backward(g.reshape(shape), x.reshape(shape), grouped, axes, eps)
    sums = [each.reshape(len(x), channels, -1).sum(-1).sum(0) for each in (terms, g)]
    return {"x": grad.reshape(x.shape), "weight": sums[0], "bias": sums[1]}


def _instance_backward(g: Tensor, out: Tensor, x: Tensor, **rest: Any) -> Any:
    return _channel_backward(g, out, x, groups=x.shape[1], **rest)


def _layer_norm_shape(x: Operand, *parameters: Operand, **_: Any) -> Shape:
    nonempty_reduction(x, -1)
    for parameter in parameters:
        require_shape(parameter, x.shape[-1:])
    return x.shape


@_norm_op(_layer_norm_shape, cut=cuts.by_row, variants=(Variant(backward=_layer_backward),))
def layer_norm(
    x: Tensor, weight: Tensor = None, bias: Tensor = None, *, eps: float = 1e-5
) -> Tensor:
    """Standardise the last axis, then scale and shift."""
    return affine(_standardise(x, (-1,), eps), weight, bias)


@_norm_op(_layer_norm_shape, cut=cuts.by_row)
def rms_norm(x: Tensor, weight: Tensor = None, *, eps: float = 1e-6) -> Tensor:
    """Divide the last axis by its root mean square, then scale."""
    return affine(x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True) + eps), weight, None)


def _channel_affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return affine(x, weight, bias, (-1, *[1] * (x.ndim - 2)))


def _group_shape(x: Operand, *parameters: Operand, groups: int, eps: float) -> Shape:
    shape = per_channel(x, *parameters)
    message = f"groups must divide the {shape[1]} channels"
    require(groups > 0 and shape[1] % groups == 0, "groups", message)
    return shape


@_norm_op(_group_shape, cut=cuts.fixed(x=(0,)), variants=(Variant(backward=_channel_backward),))
def group_norm(
    x: Tensor, weight: Tensor = None, bias: Tensor = None, *, groups: int = 1, eps: float = 1e-5
) -> Tensor:
    """Standardise each sample's groups of channels; x is [batch, channels, ...]."""
    grouped = x.reshape(len(x), groups, x.size // max(len(x) * groups, 1))
    return _channel_affine(_standardise(grouped, (-1,), eps).reshape(x.shape), weight, bias)


_BY_CHANNEL = cuts.fixed(x=(None, 1), weight=(1,), bias=(1,))


@_norm_op(per_channel, cut=_BY_CHANNEL, variants=(Variant(backward=_channel_backward),))
def batch_norm(
    x: Tensor, weight: Tensor = None, bias: Tensor = None, *, eps: float = 1e-5
) -> Tensor:
    """Standardise each channel over the batch, as in training."""
    return _channel_affine(_standardise(x, (0, *range(2, x.ndim)), eps), weight, bias)


@_norm_op(per_channel, cut=cuts.by_plane, buffers=("mean", "var"))
def batch_norm_eval(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor = None,
    bias: Tensor = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel by its running mean and variance, as in evaluation."""
    # The factor 1 stands for a rounding, as in `_standardise`.
    mean, var = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in (1.0 * mean, var))
    return _channel_affine((x - mean) * (1 / np.sqrt(var + eps)), weight, bias)


def _instance_shape(x: Operand, *parameters: Operand, eps: float) -> Shape:
    require(len(x.shape) > 2, x.name, f"{x.name} must be [batch, channels, at least one more axis]")
    return per_channel(x, *parameters)


@_norm_op(_instance_shape, cut=cuts.by_plane, variants=(Variant(backward=_instance_backward),))
def instance_norm(
    x: Tensor, weight: Tensor = None, bias: Tensor = None, *, eps: float = 1e-5
) -> Tensor:
    """Standardise each channel of each sample."""
    return _channel_affine(_standardise(x, tuple(range(2, x.ndim)), eps), weight, bias)


def _by_fused_norm(x: Tensor, *, axis: int, eps: float) -> Tensor:
    return x / np.maximum(np.hypot.reduce(x, axis=axis, keepdims=True), eps)


def _by_fused_norms(x: Tensor, y: Tensor, *, axis: int, eps: float) -> Tensor:
    x, y = (_by_fused_norm(each, axis=axis, eps=eps) for each in (x, y))
    return np.sum(x * y, axis=axis)


@_norm_op(_row_shape, cut=cuts.by_other_axes, variants=(Variant(_by_fused_norm),))
def normalize(x: Tensor, *, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """x / max(‖x‖, eps)."""
    return x / np.maximum(np.sqrt(np.sum(np.square(x), axis=axis, keepdims=True)), eps)


def _cosine_shape(x: Operand, y: Operand, axis: int, eps: float) -> Shape:
    require_shape(y, x.shape)
    return nonempty_reduction(x, axis)


@_norm_op(_cosine_shape, cut=cuts.by_other_axes, variants=(Variant(_by_fused_norms),))
def cosine_similarity(x: Tensor, y: Tensor, *, axis: int = -1, eps: float = 1e-8) -> Tensor:
    """The dot product of normalize(x) and normalize(y)."""
    return np.sum(normalize(x, axis=axis, eps=eps) * normalize(y, axis=axis, eps=eps), axis=axis)
