"""Activation functions. `gelu`, `silu`, `mish` and `hardswish` may be NaN or 0 at -inf.

They multiply x by a gate, which is -inf · 0 there. Kinks are written with maximum and minimum, so
that any subgradient is accepted.
"""

import math
from typing import Literal

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Shape
from ampcheck._ops import cuts, special
from ampcheck._ops.registry import Tensor, Variant, op, pointwise
from ampcheck._ops.shapes import Operand, per_channel
from ampcheck._ops.unary import clip_shape

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@pointwise()
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return np.maximum(x, 0.0)


@pointwise(defines_nan=False)
def leaky_relu(x: Tensor, *, negative_slope: float = 0.01) -> Tensor:
    """x, or negative_slope · x below zero."""
    return np.maximum(x, 0.0) + negative_slope * np.minimum(x, 0.0)


@op(per_channel, cut=cuts.by_plane, defines_nan=False)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """leaky_relu with a learned slope for each channel, which is axis 1."""
    return leaky_relu(x, negative_slope=weight.reshape(-1, *[1] * (x.ndim - 2)))


@pointwise()
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """x, or alpha · (exp(x) - 1) below zero."""
    return np.maximum(x, 0.0) + alpha * np.expm1(np.minimum(x, 0.0))


@pointwise()
def selu(x: Tensor) -> Tensor:
    """The self-normalising elu."""
    return _SELU_SCALE * elu(x, alpha=_SELU_ALPHA)


def _tanh_argument(x: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))


def _exact_gelu(x: Tensor, *, approximate: str) -> Tensor:
    """1 + erf and 1 + tanh cancel in the left tail."""
    if approximate == "tanh":
        return x * special.expit(2 * _tanh_argument(x))
    return 0.5 * x * special.erfc(-x / math.sqrt(2))


@pointwise(exact=_exact_gelu, defines_nan=False)
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x times the normal distribution function, or its tanh approximation."""
    gate = np.tanh(_tanh_argument(x)) if approximate == "tanh" else special.erf(x / math.sqrt(2))
    return 0.5 * x * (1 + gate)


@pointwise()
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return special.expit(x)


@pointwise(defines_nan=False)
def silu(x: Tensor) -> Tensor:
    """x · sigmoid(x)."""
    return x * sigmoid(x)


@pointwise(defines_nan=False, variants=(Variant(lambda x, y: x * (sigmoid(x) * y)),))
def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) · y."""
    return silu(x) * y


def _softplus_shape(x: Operand, beta: float) -> Shape:
    require(0 < beta < math.inf, "beta", "beta must be positive")
    return x.shape


def _softplus_from_output(g: Tensor, out: Tensor, x: Tensor, *, beta: float = 1.0) -> Tensor:
    return g * np.exp(beta * (x - out))


@pointwise(_softplus_shape, variants=(Variant(backward=_softplus_from_output),))
def softplus(x: Tensor, *, beta: float = 1.0) -> Tensor:
    """log(1 + exp(beta · x)) / beta."""
    return np.logaddexp(0.0, x) if beta == 1 else np.logaddexp(0.0, beta * x) / beta


@pointwise(variants=(Variant(backward=lambda g, out, x: _softplus_from_output(g, -out, -x)),))
def log_sigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x))."""
    return -softplus(-x)


@pointwise(defines_nan=False)
def mish(x: Tensor) -> Tensor:
    """x · tanh(softplus(x))."""
    return x * np.tanh(softplus(x))


@pointwise(clip_shape)
def hardtanh(x: Tensor, *, min: float = -1.0, max: float = 1.0) -> Tensor:
    """Limit to [min, max]."""
    return np.clip(x, min, max)


@pointwise(defines_nan=False)
def hardswish(x: Tensor) -> Tensor:
    """x · clip(x + 3, 0, 6) / 6."""
    return x * np.clip(x + 3, 0.0, 6.0) / 6
