"""Attention with the roundings that tensor cores force on it. In float64 nothing is rounded."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ampcheck._errors import InputError
from ampcheck._torch.attention import Blocks, causal_offset, is_causal_bias
from ampcheck._torch.modes import no_autocast, no_function_modes

ATTENTION = torch.nn.functional.scaled_dot_product_attention
MASKED = -5000  # a score below this has had a mask's value added


def is_for_a_subclass(types: Any) -> bool:
    """Whether a mode must leave `ATTENTION` to a subclass of Tensor, and see what that calls.

    Not to `CausalBias`, which on CUDA calls kernels that take only 16 bits.
    """
    return any(each is not torch.Tensor and not is_causal_bias(each) for each in types)


def with_plain_mask(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of `ATTENTION`, with a tensor of bools in place of a `CausalBias`."""
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    if not is_causal_bias(type(mask)):
        return args, kwargs
    named = dict(zip(("query", "key"), args, strict=False)) | kwargs
    query, key = named["query"], named["key"]
    mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(
        causal_offset(mask)
    )
    if len(args) > 3:
        return (*args[:3], mask, *args[4:]), kwargs
    return args, kwargs | {"attn_mask": mask}


def flash_attention(
    working: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`ATTENTION`, as a flash attention kernel computes it."""
    if dropout_p:
        raise InputError(
            "it draws random numbers (attention's dropout). Turn that off with .eval()"
        )
    masked = functools.partial(_masked, mask=attn_mask, is_causal=is_causal)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return _attention(working, query, key, value, scale, enable_gqa, masked)[0]


def eager_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`ATTENTION` as models write it out, with scores and weights in the inputs' own type.

    Their masks are finite, so a query that sees no key takes what rounding leaves of its scores.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    seen = _masked(scores, attn_mask, is_causal)
    seen = torch.where(seen.isneginf().all(-1, keepdim=True), scores - scores.detach(), seen)
    return seen.softmax(-1).to(value.dtype) @ value


def hidden_rows(scores: Any, dim: int = -1) -> Any:
    """The rows in which a mask hides every score."""
    return (scores < MASKED).all(dim, keepdim=True)


def _masked(scores: Any, mask: Any, is_causal: bool) -> Any:
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    if mask is None:
        return scores
    return scores + (torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask)


def flex_attention(
    working: Any,
    query: Any,
    key: Any,
    value: Any,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    *_: Any,
) -> tuple[Any, Any, Any]:
    """The op behind `flex_attention`. Its two statistics are logarithms to base 2."""
    blocks = Blocks.of(block_mask)

    def modified(scores: Any) -> Any:
        at = [torch.arange(length, device=scores.device) for length in scores.shape]
        with _IndexingByTensors():
            scores = _for_each(score_mod, 0)(scores, *at).to(scores.dtype)
            seen = _for_each(blocks.mask_mod)(*at)
        rows, columns = (each // size for each, size in zip(at[2:], blocks.size, strict=True))
        seen = seen & _listed(*blocks.partial, rows, columns)
        if blocks.full:
            seen = seen | _listed(*blocks.full, rows, columns)
        return torch.where(seen, scores, -torch.inf)

    out, logsumexp, largest = _attention(working, query, key, value, scale, True, modified)
    return out, logsumexp / math.log(2), largest / math.log(2)


def _for_each(function: Callable[..., Any], *leading: int) -> Callable[..., Any]:
    """A function of one batch, head, query and key as one of all their combinations."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*leading, *(0 if at == axis else None for at in range(4))))
    return function


class _IndexingByTensors(TorchFunctionMode):  # type: ignore[misc]
    """PyTorch reads a 0-d index as a Python number, which under `vmap` it does not have."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__getitem__:
            x, key = args
            parts = key if isinstance(key, tuple) else (key,)
            if all(isinstance(each, torch.Tensor | int) for each in parts):
                return torch.ops.aten.index(x, [torch.as_tensor(each) for each in parts])
        return function(*args, **kwargs or {})


def _listed(counts: Any, indices: Any, rows: Any, columns: Any) -> Any:
    """For each query and key, whether its block is in a list. `rows` and `columns` are theirs."""
    spare = max(int(columns.max()) + 1, indices.shape[-1])  # a column for the lists' unused ends
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    blocks = indices.new_zeros((*counts.shape, spare + 1), dtype=torch.bool)
    blocks.scatter_(-1, torch.where(is_used, indices.long(), spare), True)
    return blocks[..., rows, :][..., columns]


def _attention(
    working: Any,
    query: Any,
    key: Any,
    value: Any,
    scale: float,
    is_grouped: bool,
    modified: Callable[[Any], Any],
) -> tuple[Any, Any, Any]:
    """The output, and each query's logsumexp and largest score. Modes see only `modified`."""
    with no_function_modes():
        device, dtype = query.device.type, query.dtype
        if torch.is_autocast_enabled(device) and dtype is not torch.float64:
            dtype = torch.get_autocast_dtype(device)
        wide = torch.promote_types(dtype, torch.float32)
        q, k, v = (x.to(dtype).to(wide) for x in (query, key, value))
        if is_grouped:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = _Scores.apply(q, k, scale, dtype)
    scores = modified(scores)
    with no_function_modes():
        return _Weighted.apply(scores, v, dtype, working)  # type: ignore[no-any-return]


def _rounded(x: Any, dtype: Any) -> Any:
    return x.to(dtype).to(x.dtype)


class _Scores(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, scale: float, dtype: Any) -> Any:
        ctx.save_for_backward(q, k)
        ctx.settings = scale, dtype
        with no_autocast():
            return (q @ k.mT).mul_(scale)

    @staticmethod
    def backward(ctx: Any, incoming: Any) -> Any:
        (q, k), (scale, dtype) = ctx.saved_tensors, ctx.settings
        with no_function_modes(), no_autocast():
            rounded = _rounded(incoming, dtype)
            return rounded @ k * scale, rounded.mT @ q * scale, None, None


class _Weighted(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, scores: Any, v: Any, dtype: Any, working: Any) -> Any:
        with no_autocast():
            largest = scores.amax(-1)
            # As in PyTorch, a query that sees no key gives zeros.
            weights = (scores - largest[..., None].nan_to_num(torch.nan, neginf=0)).exp_()
            total = weights.sum(-1, keepdim=True).clamp(min=1)
            out = ((_rounded(weights, dtype) @ v) / total).to(dtype)
        ctx.save_for_backward(v, weights.div_(total), out)
        ctx.mark_non_differentiable(largest)
        ctx.working = working
        return out, largest + total[..., 0].log(), largest

    @staticmethod
    def backward(ctx: Any, incoming: Any, of_logsumexp: Any, _: Any) -> Any:
        v, weights, out = ctx.saved_tensors
        with no_function_modes(), no_autocast():
            incoming = incoming.to(v.dtype)
            of_v = _rounded(weights, out.dtype).mT @ incoming
            # The row sums come from the output as it was stored.
            sums = (incoming * out.to(ctx.working).to(v.dtype)).sum(-1) - of_logsumexp
            return (incoming @ v.mT).sub_(sums[..., None]).mul_(weights), of_v, None, None


def row_sum_error(incoming: Any, weights: Any, axis: int, dtype: Any, random: Any) -> Any:
    """What flash attention adds to the gradient of the scores, for attention that is written out.

    Its backward takes each row's sum from the output as it was stored, and so has its rounding.
    """
    seen = weights > 0
    count = seen.sum(axis, keepdim=True).clamp(min=1)
    size = (incoming * seen).square().sum(axis, keepdim=True) / count
    size = (size * weights.square().sum(axis, keepdim=True)).sqrt()
    draws = torch.randn(size.shape, generator=random, dtype=size.dtype).to(size.device)
    return weights * (size * draws * torch.finfo(dtype).eps)
