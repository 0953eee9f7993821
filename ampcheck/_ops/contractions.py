"""Matrix products, attention and rotary embeddings."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ampcheck._errors import require
from ampcheck._formats import Shape
from ampcheck._ops.cuts import Cut, broadcast
from ampcheck._ops.normalisation import affine, softmax
from ampcheck._ops.reductions import logsumexp
from ampcheck._ops.registry import OPS, Attrs, Fold, Inputs, MaskOrTensor, Op, Tensor, Variant, op
from ampcheck._ops.shapes import Operand, elementwise, require_rank, require_shape
from ampcheck._rounded import rounded

Causal = bool | Literal["bottom_right"]
EmptyRows = Literal["zero"] | None
Softmax = Callable[[Tensor], Tensor]


def _dot_shape(x: Operand, y: Operand) -> Shape:
    require_rank(x, 1)
    require_shape(y, x.shape)
    return ()


@op(_dot_shape, fold=lambda op, inputs, attrs: Fold(op, attrs))
def dot(x: Tensor, y: Tensor) -> Tensor:
    """The dot product of two vectors."""
    return x @ y


def _matmul_shape(x: Operand, y: Operand) -> Shape:
    for each in (x, y):
        require(each.shape, each.name, f"{each.name} must have at least one axis")
    inner = y.shape[max(len(y.shape) - 2, 0)]
    message = f"{x.name} {list(x.shape)} and {y.name} {list(y.shape)} differ in the inner axis"
    require(x.shape[-1] == inner, y.name, message)
    batch = elementwise(*(dataclasses.replace(each, shape=each.shape[:-2]) for each in (x, y)))
    return (*batch, *x.shape[-2:-1], *y.shape[1:][-1:])


def _cut_product(out: Shape, x: Operand, y: Operand) -> Cut:
    if min(len(x.shape), len(y.shape)) < 2:
        return {}
    rows, columns = len(out) - 2, len(out) - 1
    return {"x": (*broadcast(x, out)[:-2], rows), "y": (*broadcast(y, out)[:-2], None, columns)}


@op(_matmul_shape, cut=_cut_product)
def matmul(x: Tensor, y: Tensor) -> Tensor:
    """The matrix product, batched over the leading axes."""
    return x @ y


def _addmm_shape(rank: int, bias: Operand, x: Operand, y: Operand, **_: Any) -> Shape:
    require_rank(x, rank)
    require_rank(y, rank)
    require_shape(y, (*x.shape[:-2], *y.shape[-2:]))
    product = Operand("x @ y", _matmul_shape(x, y))
    require(elementwise(product, bias) == product.shape, bias.name, "bias is larger than x @ y")
    return product.shape


def _cut_addmm(out: Shape, bias: Operand, x: Operand, y: Operand, **_: Any) -> Cut:
    return {**_cut_product(out, x, y), "bias": broadcast(bias, out)}


@op(functools.partial(_addmm_shape, 2), cut=_cut_addmm, defines_nan=False)
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta · bias + alpha · x @ y."""
    return beta * bias + alpha * (x @ y)


@op(functools.partial(_addmm_shape, 3), cut=_cut_addmm, defines_nan=False)
def baddbmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """addmm for a batch of matrices."""
    return addmm(bias, x, y, beta=beta, alpha=alpha)


def _linear_shape(x: Operand, weight: Operand, bias: Operand) -> Shape:
    require_rank(weight, 2)
    require_shape(bias, weight.shape[:1])
    return _matmul_shape(x, dataclasses.replace(weight, shape=weight.shape[::-1]))


def _cut_linear(out: Shape, *_: Operand | None) -> Cut:
    *rows, features = range(len(out))
    return {"x": tuple(rows), "weight": (features,), "bias": (features,)}


@op(_linear_shape, cut=_cut_linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    """x @ weight.T + bias."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return affine(rows @ weight.T, None, bias).reshape(*x.shape[:-1], len(weight))


def _attention_shape(q: Operand, k: Operand, v: Operand, grouped: bool = False, **_: Any) -> Shape:
    for each in (q, k, v):
        filled = len(each.shape) > 1 and all(each.shape[-2:])
        require(filled, each.name, f"{each.name} must be [..., length, width]")
    batch = q.shape[:-2]
    if grouped:
        heads = k.shape[-3] if batch and len(k.shape) > 2 else 0
        require(heads and batch[-1] % heads == 0, k.name, "k's heads, on axis -3, must divide q's")
        batch = (*batch[:-1], heads)
    require_shape(k, (*batch, k.shape[-2], q.shape[-1]))
    require_shape(v, (*k.shape[:-1], v.shape[-1]))
    return (*q.shape[:-1], v.shape[-1])


def _scores_shape(q: Operand, k: Operand, *_: Operand, **__: Any) -> Shape:
    return (*q.shape[:-1], k.shape[-2])


def _masked_shape(q: Operand, k: Operand, v: Operand, mask: Operand, **attrs: Any) -> Shape:
    shape, scores = _attention_shape(q, k, v, **attrs), Operand("the scores", _scores_shape(q, k))
    require(elementwise(scores, mask) == scores.shape, mask.name, "mask is larger than the scores")
    return shape


def _scale(q: Tensor, scale: float | None) -> Any:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Grouped keys or values, each head repeated for the queries that share it."""
    return x if x.shape[:-2] == q.shape[:-2] else np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3)


def _per_shared_head(gradient: Tensor, x: Tensor) -> Tensor:
    if gradient.shape == x.shape:
        return gradient
    return np.sum(gradient.reshape(*x.shape[:-2], -1, *x.shape[-2:]), axis=-3)


def _causal_mask(queries: int, keys: int, causal: Causal) -> Tensor:
    """The causal mask as a view, which takes no memory."""
    diagonals = keys if causal == "bottom_right" else queries
    return sliding_window_view(np.arange(queries + keys - 1) < diagonals, keys)[::-1]


def _weights(softmax_of: Softmax, q: Tensor, k: Tensor, **attrs: Any) -> Tensor:
    """`attrs` has the scale, and those of `causal`, `mask` and `empty_rows` that the case has."""
    scale, causal, mask = attrs["scale"], attrs.get("causal"), attrs.get("mask")
    scores = (q @ _per_query_head(k, q).mT) * _scale(q, scale)
    mask = _causal_mask(q.shape[-2], k.shape[-2], causal) if causal else mask
    if mask is None:
        return softmax_of(scores)
    is_added = mask.dtype.kind == "f"
    scores = scores + mask if is_added else np.where(mask, scores, -np.inf)
    if not attrs.get("empty_rows"):
        return softmax_of(scores)
    sees = np.any(np.atleast_1d(mask != (-np.inf if is_added else 0)), axis=-1, keepdims=True)
    return np.where(sees, softmax_of(np.where(sees, scores, 0.0)), 0.0)


def _from_log_sum_exp(scores: Tensor) -> Tensor:
    """Flash attention's backward recomputes the softmax from the logsumexp saved in fp32."""
    return np.exp(scores - logsumexp(scores, axis=-1, keepdims=True))


def _attention_from_output(
    softmax_of: Softmax, g: Tensor, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **rest: Any
) -> Any:
    """Tiled kernels get the softmax's row sums from the saved output."""
    weights = _weights(softmax_of, q, k, **rest)
    row_sums = np.sum(g * rounded(out), axis=-1, keepdims=True)
    d_scores = weights * (g @ _per_query_head(v, q).mT - row_sums)
    d_product = rounded(d_scores * _scale(q, rest["scale"]))
    return {
        "q": d_product @ _per_query_head(k, q),
        "k": _per_shared_head(d_product.mT @ q, k),
        "v": _per_shared_head(rounded(weights).mT @ g, v),
        "mask": d_scores,
    }


def _cut_attention(out: Shape, q: Operand, k: Operand, v: Operand, *mask: Operand, **_: Any) -> Cut:
    """By batch, head and query. Grouped heads stay whole, since several share one head of k."""
    batch = tuple(at if n == k.shape[at] else None for at, n in enumerate(q.shape[:-2]))
    queries = (*batch, len(out) - 2)
    return {"q": queries, "k": batch, "v": batch} | {
        x.name: tuple(at if at in queries else None for at in broadcast(x, out)[:-1]) for x in mask
    }


def _causal_as_masked(inputs: Inputs, attrs: Attrs) -> tuple[Op, Inputs, Attrs] | None:
    """A block of queries needs its own rows of the causal mask."""
    if not attrs["causal"]:
        return None
    mask = _causal_mask(inputs["q"].shape[-2], inputs["k"].shape[-2], attrs["causal"])
    rest = {name: value for name, value in attrs.items() if name != "causal"}
    return OPS["masked_attention"], {**inputs, "mask": mask}, rest


_attention_op = functools.partial(
    op,
    cut=_cut_attention,
    scratch=_scores_shape,
    defines_nan=False,
    optional=("grouped", "empty_rows"),
    variants=(
        Variant(backward=functools.partial(_attention_from_output, softmax)),
        Variant(backward=functools.partial(_attention_from_output, _from_log_sum_exp), sound=True),
    ),
    leading_axes=("head", "batch"),
)


def _other_corner(attrs: Attrs) -> tuple[Attrs, str] | None:
    if not attrs["causal"]:
        return None
    if attrs["causal"] == "bottom_right":
        return {**attrs, "causal": True}, (
            'This is the result for a mask at the top left, but `causal` is "bottom_right", '
            "which `if causal` takes for true. If the kernel has no such mask, "
            "raise NotImplementedError for it."
        )
    return {**attrs, "causal": "bottom_right"}, (
        "This is the result for a mask at the bottom right, but `causal=True` means the top left. "
        "For a kernel that aligns it so, write `causal: bottom_right` in a spec of your own."
    )


@_attention_op(
    _attention_shape,
    cut_as=_causal_as_masked,
    later_values=(("causal", "bottom_right"),),
    mistaken_for=_other_corner,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
    empty_rows: EmptyRows = None,
) -> Tensor:
    """softmax(scale · q @ k.T) @ v, with `scale` 1 / sqrt(width) by default.
    `causal=True` starts the mask at the top left, so the first query sees the first key only.
    With `"bottom_right"` the last query sees every key, as with a cache. With `grouped`, k and v
    have fewer heads than q, on axis -3, and neighbouring heads of q share one. `empty_rows` is as
    in `masked_attention`."""
    weights = _weights(softmax, q, k, scale=scale, causal=causal, empty_rows=empty_rows)
    return rounded(weights) @ _per_query_head(v, q)


@_attention_op(_masked_shape)
def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: MaskOrTensor,
    *,
    scale: float | None = None,
    grouped: bool = False,
    empty_rows: EmptyRows = None,
) -> Tensor:
    """Attention where a bool mask is true, or with a float mask added to the scores.
    The mask broadcasts to the scores. A query that sees no key may give NaN or 0, unless
    `empty_rows="zero"`: then it gives zeros, and adds nothing to any gradient."""
    weights = _weights(softmax, q, k, scale=scale, mask=mask, empty_rows=empty_rows)
    return rounded(weights) @ _per_query_head(v, q)


def _rope_shape(x: Operand, cos: Operand, sin: Operand) -> Shape:
    even = len(x.shape) > 1 and x.shape[-1] % 2 == 0
    require(even, x.name, f"{x.name} must be [..., length, an even width]")
    for table in (cos, sin):
        require_shape(table, (x.shape[-2], x.shape[-1] // 2))
    return x.shape


@op(_rope_shape, cut=lambda out, *_: {"x": tuple(range(len(out) - 2))})
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding: turns element i together with element i + width/2."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
