"""Attention for a twin, with the roundings that tensor cores force on it."""

from typing import Any

import torch

from ampcheck._errors import InputError

ATTENTION = torch.nn.functional.scaled_dot_product_attention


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
    if dropout_p:
        raise InputError(
            "it draws random numbers (attention's dropout). Turn that off with .eval()"
        )
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    q, k, v = (x.to(dtype).float() for x in (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    bias = q.new_zeros(q.shape[-2], k.shape[-2])
    if is_causal:
        bias = torch.full_like(bias, -torch.inf).triu(1)
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        bias = torch.where(attn_mask, bias, -torch.inf) if is_bool else bias + attn_mask
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return _Flash.apply(q, k, v, bias, (scale, dtype, working))


class _Flash(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, settings: Any) -> Any:
        scale, dtype, _ = ctx.settings = settings
        with torch.autocast(q.device.type, enabled=False):
            scores = (q @ k.mT).mul_(scale) + bias
            # As in PyTorch, a query that sees no key gives zeros.
            weights = scores.sub_(
                scores.amax(-1, keepdim=True).nan_to_num(torch.nan, neginf=0)
            ).exp_()
            total = weights.sum(-1, keepdim=True).clamp(min=1)
            out = ((weights.to(dtype).float() @ v) / total).to(dtype)
        ctx.save_for_backward(q, k, v, weights.div_(total), out)
        return out

    @staticmethod
    def backward(ctx: Any, incoming: Any) -> Any:
        q, k, v, weights, out = ctx.saved_tensors
        scale, _, working = ctx.settings
        with torch.autocast(q.device.type, enabled=False):
            incoming = incoming.float()
            of_v = weights.to(out.dtype).float().mT @ incoming
            # The row sums come from the output as it was stored.
            sums = (incoming * out.to(working).float()).sum(-1, keepdim=True)
            of_scores = (incoming @ v.mT).sub_(sums)
            rounded = of_scores.mul_(weights).to(out.dtype).float()
            of_bias = of_scores if ctx.needs_input_grad[3] else None
            return rounded @ k * scale, rounded.mT @ q * scale, of_v, of_bias, None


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
