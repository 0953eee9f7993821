"""Matrix products, attention and rotary embeddings."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._formats import Shape
from ampcheck._ops.normalisation import affine, softmax
from ampcheck._ops.reductions import logsumexp
from ampcheck._ops.registry import MaskOrTensor, Tensor, Variant, op
from ampcheck._ops.shapes import Operand, elementwise, ranked, require, shaped
from ampcheck._rounded import rounded


def _vectors(x: Operand, y: Operand) -> Shape:
    ranked(x, 1)
    shaped(y, x.shape)
    return ()


@op(_vectors)
def dot(x: Tensor, y: Tensor) -> Tensor:
    """The dot product of two vectors."""
    return x @ y


def _product(x: Operand, y: Operand) -> Shape:
    for each in (x, y):
        require(each.shape, each.name, f"{each.name} must have at least one axis")
    inner = y.shape[max(len(y.shape) - 2, 0)]
    message = f"{x.name} {list(x.shape)} and {y.name} {list(y.shape)} differ in the inner axis"
    require(x.shape[-1] == inner, y.name, message)
    batch = elementwise(*(dataclasses.replace(each, shape=each.shape[:-2]) for each in (x, y)))
    return (*batch, *x.shape[-2:-1], *y.shape[1:][-1:])


@op(_product)
def matmul(x: Tensor, y: Tensor) -> Tensor:
    """The matrix product, batched over the leading axes."""
    return x @ y


def _biased_product(rank: int, bias: Operand, x: Operand, y: Operand, **_: Any) -> Shape:
    ranked(x, rank)
    ranked(y, rank)
    shaped(y, (*x.shape[:-2], *y.shape[-2:]))
    product = Operand("x @ y", _product(x, y))
    require(elementwise(product, bias) == product.shape, bias.name, "bias is larger than x @ y")
    return product.shape


@op(functools.partial(_biased_product, 2), defines_nan=False)
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta · bias + alpha · x @ y."""
    return beta * bias + alpha * (x @ y)


@op(functools.partial(_biased_product, 3), defines_nan=False)
def baddbmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """addmm for a batch of matrices."""
    return addmm(bias, x, y, beta=beta, alpha=alpha)


def _layer(x: Operand, weight: Operand, bias: Operand) -> Shape:
    ranked(weight, 2)
    shaped(bias, weight.shape[:1])
    return _product(x, dataclasses.replace(weight, shape=weight.shape[::-1]))


@op(_layer)
def linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    """x @ weight.T + bias."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return affine(rows @ weight.T, None, bias).reshape(*x.shape[:-1], len(weight))


def _heads(q: Operand, k: Operand, v: Operand, grouped: bool = False, **_: Any) -> Shape:
    for each in (q, k, v):
        filled = len(each.shape) > 1 and all(each.shape[-2:])
        require(filled, each.name, f"{each.name} must be [..., length, width]")
    batch = q.shape[:-2]
    if grouped:
        heads = k.shape[-3] if batch and len(k.shape) > 2 else 0
        require(heads and batch[-1] % heads == 0, k.name, "k's heads, on axis -3, must divide q's")
        batch = (*batch[:-1], heads)
    shaped(k, (*batch, k.shape[-2], q.shape[-1]))
    shaped(v, (*k.shape[:-1], v.shape[-1]))
    return (*q.shape[:-1], v.shape[-1])


def _scores(q: Operand, k: Operand, *_: Operand, **__: Any) -> Shape:
    return (*q.shape[:-1], k.shape[-2])


def _masked_heads(q: Operand, k: Operand, v: Operand, mask: Operand, **attrs: Any) -> Shape:
    shape, scores = _heads(q, k, v, **attrs), Operand("the scores", _scores(q, k))
    require(elementwise(scores, mask) == scores.shape, mask.name, "mask is larger than the scores")
    return shape


def _factor(q: Tensor, scale: float | None) -> Any:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Grouped keys or values, each head repeated for the queries that share it."""
    return x if x.shape[:-2] == q.shape[:-2] else np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3)


def _per_shared_head(gradient: Tensor, x: Tensor) -> Tensor:
    if gradient.shape == x.shape:
        return gradient
    return np.sum(gradient.reshape(*x.shape[:-2], -1, *x.shape[-2:]), axis=-3)


def _masked_scores(
    q: Tensor, k: Tensor, scale: float | None, causal: bool = False, mask: Tensor = None
) -> Tensor:
    scores = (q @ _per_query_head(k, q).mT) * _factor(q, scale)
    mask = np.tri(q.shape[-2], k.shape[-2], dtype=bool) if causal else mask
    if mask is not None:
        scores = scores + mask if mask.dtype.kind == "f" else np.where(mask, scores, -np.inf)
    return scores


def _from_log_sum_exp(scores: Tensor) -> Tensor:
    """The softmax as flash attention's backward gets it back, from what forward saved in fp32."""
    return np.exp(scores - logsumexp(scores, axis=-1, keepdims=True))


def _attention_from_output(
    weigh: Callable[[Tensor], Tensor],
    g: Tensor,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grouped: bool = False,
    **rest: Any,
) -> Any:
    """Tiled kernels get the softmax's row sums from the saved output."""
    weights = weigh(_masked_scores(q, k, **rest))
    row_sums = np.sum(g * rounded(out), axis=-1, keepdims=True)
    of_scores = weights * (g @ _per_query_head(v, q).mT - row_sums)
    slopes = rounded(of_scores * _factor(q, rest["scale"]))
    return {
        "q": slopes @ _per_query_head(k, q),
        "k": _per_shared_head(slopes.mT @ q, k),
        "v": _per_shared_head(rounded(weights).mT @ g, v),
        "mask": of_scores,
    }


_attending = functools.partial(
    op,
    scratch=_scores,
    defines_nan=False,
    optional=("grouped",),
    variants=(
        Variant(backward=functools.partial(_attention_from_output, softmax)),
        Variant(backward=functools.partial(_attention_from_output, _from_log_sum_exp), sound=True),
    ),
    leading_axes=("head", "batch"),
)


@_attending(_heads)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
) -> Tensor:
    """softmax(scale · q @ k.T) @ v. With `causal`, query i sees the keys up to i."""
    return rounded(softmax(_masked_scores(q, k, scale, causal))) @ _per_query_head(v, q)


@_attending(_masked_heads)
def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: MaskOrTensor,
    *,
    scale: float | None = None,
    grouped: bool = False,
) -> Tensor:
    """Attention where a bool mask is true, or with a float mask added to the scores."""
    return rounded(softmax(_masked_scores(q, k, scale, mask=mask))) @ _per_query_head(v, q)


def _rotated(x: Operand, cos: Operand, sin: Operand) -> Shape:
    even = len(x.shape) > 1 and x.shape[-1] % 2 == 0
    require(even, x.name, f"{x.name} must be [..., length, an even width]")
    for table in (cos, sin):
        shaped(table, (x.shape[-2], x.shape[-1] // 2))
    return x.shape


@op(_rotated)
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding: turns element i together with element i + width/2."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
