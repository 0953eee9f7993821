"""JAX's ops. Layers that live in Flax or Optax, such as the norms and losses, are not JAX's."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax, nn
from jax.scipy import special

from ampcheck._backends import Function
from ampcheck._backends.bindings import attention_by_position, numpy_like, require, rope, same_names
from ampcheck._ops.windows import per_axis

_NN = "relu leaky_relu elu selu silu mish sigmoid log_sigmoid softmax log_softmax logsumexp"


def _conv(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    rank = x.ndim - 2
    out = lax.conv_general_dilated(
        x,
        weight,
        per_axis(stride, rank),
        [(each, each) for each in per_axis(padding, rank)],
        rhs_dilation=per_axis(dilation, rank),
        feature_group_count=groups,
    )
    return out if bias is None else out + bias.reshape(-1, *[1] * rank)


def _pool(combine: Any, start: float, x: Any, kernel_size: Any, stride: Any, padding: Any) -> Any:
    size, steps = (per_axis(each, x.ndim - 2) for each in (kernel_size, stride or kernel_size))
    margins = [(each, each) for each in (0, 0, *per_axis(padding, x.ndim - 2))]
    return lax.reduce_window(x, start, combine, (1, 1, *size), (1, 1, *steps), margins)


def _avg_pool(x: Any, kernel_size: Any, **rest: Any) -> Any:
    total = _pool(lax.add, 0.0, x, kernel_size, **rest)
    return total / math.prod(per_axis(kernel_size, x.ndim - 2))


def _max_pool(x: Any, **attrs: Any) -> Any:
    return _pool(lax.max, -math.inf, x, **attrs)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    unit = nn.standardize(x, epsilon=eps)
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias


def _attend(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None) -> Any:
    require(v.shape == k.shape, "JAX needs keys and values of one width")
    masks = {} if mask is None else {"mask" if mask.dtype == "bool" else "bias": mask}
    return nn.dot_product_attention(q, k, v, scale=scale, is_causal=causal, **masks)


def _softplus(x: Any, beta: float) -> Any:
    require(beta == 1, "JAX has no beta")
    return nn.softplus(x)


def _hardtanh(x: Any, min: float, max: float) -> Any:
    require((min, max) == (-1, 1), "JAX's limits are -1 and 1")
    return nn.hard_tanh(x)


def _scaled_matmul(x: Any, y: Any, x_scale: Any, y_scale: Any, dtype: Any) -> Any:
    (rows, inner), columns = x.shape, y.shape[1]
    if x_scale.shape in ((), (rows, 1)) and y_scale.shape in ((), (1, columns)):
        product = lax.dot(x, y, preferred_element_type=jnp.float32)
        return (product * x_scale.astype("float32") * y_scale.astype("float32")).astype(dtype)
    blocks = x_scale.shape[-1] if x_scale.ndim else 0
    fits = (x_scale.shape, y_scale.shape) == ((rows, blocks), (blocks, columns))
    require(fits and inner % blocks == 0, "scaled_dot takes whole blocks in each row and column")
    return lax.scaled_dot(x, y, lhs_scale=x_scale, rhs_scale=y_scale, preferred_element_type=dtype)


def bindings() -> dict[str, Function]:
    return {
        **numpy_like.bindings(jnp),
        **same_names(special, "erf erfc erfinv digamma logit"),
        **same_names(nn, _NN),
        "rsqrt": lax.rsqrt,
        "lgamma": special.gammaln,
        "gelu": lambda x, approximate: nn.gelu(x, approximate == "tanh"),
        "softplus": _softplus,
        "hardtanh": _hardtanh,
        "hardswish": nn.hard_swish,
        "swiglu": lambda x, y: nn.silu(x) * y,
        "logcumsumexp": lambda x, axis: lax.cumlogsumexp(x, axis % x.ndim),
        "layer_norm": _layer_norm,
        "conv1d": _conv,
        "conv2d": _conv,
        "avg_pool2d": _avg_pool,
        "avg_pool3d": _avg_pool,
        "max_pool2d": _max_pool,
        "max_pool3d": _max_pool,
        "attention": attention_by_position(jnp, _attend),
        "masked_attention": attention_by_position(jnp, _attend),
        "rope": rope(jnp.concatenate),
        "scaled_matmul": _scaled_matmul,
        "topk": lambda x, k, axis: lax.top_k(x, k, axis=axis),
    }
