"""Twenty reported kernel bugs, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Where a report
gives the symptom and not the faulty line, the mechanism is a likely one, and the contents of
uninitialised memory are made up.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from reported import Call, bug, randn


def cdiv(a, b):
    return -(-a // b)


def next_power_of_2(n):
    return 1 << (n - 1).bit_length()


def load(x, offsets):
    """What a pointer to x finds at these offsets. Reads past the allocation wrap around."""
    size = x.untyped_storage().nbytes() // x.element_size()
    return x.as_strided((size,), (1,), 0)[(x.storage_offset() + offsets) % size]


def load_as_contiguous(x):
    return load(x, torch.arange(x.numel())).view(x.shape)


def online_attention(q, k, v, floor=-math.inf, block=64):
    """Attention over tiles of keys, with a running maximum of q.k that starts at floor."""
    assert q.shape[:-2] == k.shape[:-2]
    assert k.shape[:-1] == v.shape[:-1]
    assert k.shape[-2] > 0
    scale = q.shape[-1] ** -0.5
    top = torch.full((*q.shape[:-1], 1), floor * scale)
    total, acc = torch.zeros_like(top), torch.zeros(*q.shape[:-1], v.shape[-1])
    for keys, values in zip(k.split(block, -2), v.split(block, -2), strict=True):
        scores = q.float() @ keys.float().mT * scale
        top, previous = torch.maximum(top, scores.amax(-1, keepdim=True)), top
        shift = top.masked_fill(top == -math.inf, 0)
        weights, rescale = (scores - shift).exp(), (previous - shift).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        acc = acc * rescale + weights @ values.float()
    if floor > -math.inf:
        total = total.masked_fill(total == 0, 1)
    return (acc / total).to(q.dtype)


def attention_gradients(q, k, v, probs, dout):
    dprobs = dout @ v.mT
    dscores = probs * (dprobs - (probs * dprobs).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return dscores @ k, dscores.mT @ q, probs.mT @ dout


@bug(
    "https://github.com/flashinfer-ai/flashinfer/pull/3774",
    "Top-k accepts a token by its probability alone, so every tie at the boundary is kept.",
)
def top_k_keeps_ties():
    def reference(probs, top_k):
        order = probs.argsort(dim=-1, descending=True, stable=True)
        kept = probs.scatter(-1, order[..., top_k:], 0.0)
        return kept / kept.sum(-1, keepdim=True)

    def kernel(probs, top_k, *, faulty):
        assert top_k > 0
        pivot = probs.topk(min(top_k, probs.shape[-1])).values[..., -1:]
        above, tied = probs > pivot, probs == pivot
        if not faulty:
            tied &= above.sum(-1, keepdim=True) + tied.cumsum(-1) <= top_k
        kept = probs.masked_fill(~(above | tied | probs.isnan()), 0)
        return kept / kept.sum(-1, keepdim=True)

    example = (torch.randn(8, 1024).softmax(-1), 16)
    trigger = (torch.tensor([[0.4, 0.3, 0.3, 0.0]]), 2)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ml-explore/mlx/pull/4366",
    "A dense view with swapped batch axes takes the contiguous kernel, which sorts the wrong rows.",
)
def sort_takes_dense_for_ordered():
    def reference(x, axis=-1):
        return torch.sort(x, dim=axis).values

    def kernel(x, axis=-1, *, faulty):
        rows = x.movedim(axis, -1)
        by_stride = sorted(range(rows.dim()), key=rows.stride, reverse=True)
        dense = rows.permute(by_stride).is_contiguous() and rows.stride(-1) == 1
        if dense if faulty else rows.is_contiguous():
            rows = load_as_contiguous(rows)
        return rows.sort(-1).values.movedim(-1, axis)

    example = (randn(4, 8, 128),)
    trigger = (randn(3, 4, 8).transpose(0, 1),)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/NVIDIA/Megatron-LM/issues/132",
    "Each lane loads four scores, but with 64 keys or fewer it reduces only the first one or two.",
)
def masked_softmax_of_short_rows():
    def reference(scores, mask, scale=1.0):
        masked = (scores.float() * scale).masked_fill(mask, -10000.0)
        return masked.softmax(-1).to(scores.dtype)

    def kernel(scores, mask, scale=1.0, *, faulty):
        keys = scores.shape[-1]
        assert 0 < keys <= 2048
        iterations = max(next_power_of_2(keys) // 32, 1)
        per_load = 4 if faulty or iterations >= 4 else 1
        reduced = torch.arange(keys) % per_load < iterations
        elements = torch.where(mask, -10000.0, scores.float() * scale)
        exps = (elements - elements[..., reduced].amax(-1, keepdim=True)).exp()
        return (exps / exps[..., reduced].sum(-1, keepdim=True)).to(scores.dtype)

    example = (randn(2, 4, 128, 128), torch.rand(2, 1, 128, 128) < 0.25)
    trigger = (randn(2, 4, 24, 24), torch.rand(2, 1, 24, 24) < 0.25)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Dao-AILab/flash-attention/issues/443",
    "Backward leaves a tile's padding keys unmasked: under a very low lse they put NaN into dq.",
)
def padding_keys_overflow_in_backward():
    def reference(q, k, v):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, faulty):
            ctx.save_for_backward(q, k, v)
            ctx.faulty = faulty
            return online_attention(q, k, v)

        @staticmethod
        def backward(ctx, dout):
            q, k, v = (x.float() for x in ctx.saved_tensors)
            keys = k.shape[-2]
            k, v = (F.pad(x, (0, 0, 0, -keys % 64)) for x in (k, v))
            scores = q @ k.mT * q.shape[-1] ** -0.5
            if not ctx.faulty:
                scores[..., keys:] = -math.inf
            probs = (scores - scores[..., :keys].amax(-1, keepdim=True)).exp()
            probs = probs / probs[..., :keys].sum(-1, keepdim=True)
            dq, dk, dv = attention_gradients(q, k, v, probs, dout.float())
            return dq, dk[..., :keys, :], dv[..., :keys, :], None

    def kernel(q, k, v, *, faulty):
        return Attention.apply(q, k, v, faulty)

    example = tuple(randn(2, 4, 128, 32, grad=True) for _ in range(3))
    q, k = ((randn(1, 1, n, 32) * 10).requires_grad_() for n in (64, 2))
    trigger = (q, k, randn(1, 1, 2, 32, grad=True))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/6447",
    "The lanes past the end of a row are not masked, so argmin can name a column that is absent.",
)
def argmin_reads_past_the_row():
    def reference(x, dim=1):
        return torch.argmin(x, dim=dim)

    def kernel(x, dim=1, *, faulty):
        rows = x.movedim(dim, -1).float().contiguous()
        width = rows.shape[-1]
        lanes = torch.arange(next_power_of_2(width))
        tile = load(rows, torch.arange(0, rows.numel(), width)[:, None] + lanes)
        if not faulty:
            tile = tile.masked_fill(lanes >= width, math.inf)
        return tile.argmin(-1).view(rows.shape[:-1])

    example = (randn(32, 64),)
    trigger = (randn(32, 20),)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/microsoft/onnxruntime/pull/29631",
    "Average pooling takes the leading pad for both sides, which changes the last divisors.",
)
def average_pool_drops_the_end_pad():
    def reference(x, kernel_size, stride, pads=(0, 0)):
        return F.avg_pool1d(F.pad(x.float(), pads), kernel_size, stride).to(x.dtype)

    def kernel(x, kernel_size, stride, pads=(0, 0), *, faulty):
        (begin, end), length = pads, x.shape[-1]
        assert 0 <= begin < kernel_size
        assert 0 <= end < kernel_size
        assert stride > 0
        assert begin + length + end >= kernel_size
        outputs = (begin + length + end - kernel_size) // stride + 1
        taps = torch.arange(outputs)[:, None] * stride - begin + torch.arange(kernel_size)
        windows = x.float()[..., taps.clamp(0, length - 1)]
        total = windows.masked_fill((taps < 0) | (taps >= length), 0).sum(-1)
        divisor = (taps < length + (begin if faulty else end)).sum(-1)
        return (total / divisor).to(x.dtype)

    example = Call(randn(4, 16, 128), 4, 2, pads=(1, 1))
    trigger = Call(randn(1, 2, 9), 4, 2, pads=(0, 3))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/kekzl/imp/pull/2056",
    "Each of 256 threads proposes one expert, so experts from 256 on are never chosen.",
)
def router_sees_256_experts():
    def reference(logits, top_k):
        values, experts = logits.float().sort(dim=-1, descending=True, stable=True)
        return values[:, :top_k].softmax(-1), experts[:, :top_k]

    def kernel(logits, top_k, *, faulty):
        tokens, count = logits.shape
        assert 0 < top_k <= min(count, 256)
        assert count <= 4096
        slots_per_thread = 1 if faulty else 16
        values = logits.float()[:, : 256 * slots_per_thread]
        candidates = torch.arange(values.shape[1]).expand_as(values)
        chosen = []
        for _ in range(top_k):
            best = values.gather(1, candidates).argmax(1, keepdim=True)
            chosen.append(candidates.gather(1, best))
            candidates = candidates[candidates != chosen[-1]].view(tokens, -1)
        experts = torch.cat(chosen, 1)
        return values.gather(1, experts).softmax(-1), experts

    example = (randn(16, 64, dtype=torch.float32), 4)
    trigger = (randn(2, 512, dtype=torch.float32), 4)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/inclusionAI/cuLA/pull/107",
    "Softplus blends its two branches by multiplying, so an overflow in the unused one gives NaN.",
)
def softplus_gate_blends_infinity():
    def reference(a, a_log, dt_bias, beta=1.0, threshold=20.0):
        step = F.softplus(a.float() + dt_bias.float(), beta, threshold)
        return torch.exp(-a_log.float().exp()[:, None] * step).to(a.dtype)

    def kernel(a, a_log, dt_bias, beta=1.0, threshold=20.0, *, faulty):
        x = a.float() + dt_bias.float()
        curved, use_curved = (beta * x).exp().log1p() / beta, beta * x <= threshold
        if faulty:
            step = use_curved.float() * curved + (1 - use_curved.float()) * x
        else:
            step = torch.where(use_curved, curved, x)
        return (-a_log.float().exp()[:, None] * step).exp().to(a.dtype)

    example = (randn(16, 4, 64), randn(4), randn(4, 64))
    trigger = (randn(2, 4, 64) * 64, randn(4), randn(4, 64))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/deepspeedai/DeepSpeed/issues/581",
    "Variance plus epsilon underflows in half precision, so a constant row comes out as NaN.",
)
def layer_norm_loses_epsilon():
    def reference(x, weight, bias, eps=1e-12):
        out = F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps)
        return out.to(x.dtype)

    def kernel(x, weight, bias, eps=1e-12, *, faulty):
        assert weight.shape == bias.shape == x.shape[-1:]
        centred = x.float() - x.float().mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True) + eps
        if faulty:  # Of the conversion to half, only the underflow is imitated.
            variance = variance.masked_fill(variance.half() == 0, 0)
        return (centred * variance.rsqrt() * weight.float() + bias.float()).to(x.dtype)

    weight, bias = (randn(256, dtype=torch.float16) for _ in range(2))
    example = (randn(4, 16, 256, dtype=torch.float16), weight, bias)
    trigger = (F.pad(randn(1, 3, 256, dtype=torch.float16), (0, 0, 0, 1)), weight, bias)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/deepspeedai/DeepSpeed/pull/2448",
    "Rotate-half fetches its partner by a warp shuffle, which cannot reach beyond 32 lanes.",
)
def rotary_shuffles_within_a_warp():
    def reference(x, rotary_dim, offset=0):
        inv_freq = 10000.0 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
        angles = torch.outer(torch.arange(x.shape[-2]) + offset, inv_freq).repeat(1, 2)
        head, rest = x.float()[..., :rotary_dim], x.float()[..., rotary_dim:]
        first, second = head.chunk(2, -1)
        rotated = head * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
        return torch.cat([rotated, rest], -1).to(x.dtype)

    def kernel(x, rotary_dim, offset=0, *, faulty):
        assert 0 < rotary_dim <= x.shape[-1]
        assert rotary_dim % 2 == 0
        lane, half = torch.arange(rotary_dim), rotary_dim // 2
        partner = (lane + half) % rotary_dim
        if faulty:
            partner = (lane // 32 * 32 + partner % 32).clamp(max=rotary_dim - 1)
        inv_freq = 10000.0 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
        angles = (torch.arange(x.shape[-2]) + offset)[:, None] * inv_freq[lane % half]
        other = x.float()[..., partner] * torch.where(lane < half, -1.0, 1.0)
        out = x.clone()
        out[..., :rotary_dim] = x.float()[..., lane] * angles.cos() + other * angles.sin()
        return out

    example = (randn(2, 4, 32, 128), 32)
    trigger = (randn(1, 1, 4, 128), 64)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/deepspeedai/DeepSpeed/pull/3433",
    "A block takes several rows, so a group that is no whole number of blocks spills its scale.",
)
def dequantize_blocks_cross_groups():
    def reference(weight, scales):
        groups = weight.float().reshape(len(scales), -1)
        return (groups * scales[:, None]).reshape(weight.shape).bfloat16()

    def kernel(weight, scales, *, faulty):
        (rows, hidden), (groups,) = weight.shape, scales.shape
        assert rows % groups == 0
        assert hidden % 4 == 0
        rows_per_block = max(1024 // (hidden // 4), 1) if faulty else 1
        blocks_per_group = cdiv(rows, rows_per_block * groups)
        group = torch.arange(rows) // rows_per_block // blocks_per_group
        return (weight.float() * scales[group, None]).bfloat16()

    def inputs(rows, hidden, groups):
        weight = torch.randint(-127, 128, (rows, hidden), dtype=torch.int8)
        return weight, torch.rand(groups) / 127

    return reference, kernel, inputs(256, 512, 8), inputs(48, 768, 4)


@bug(
    "https://github.com/flagos-ai/FlagGems/pull/790",
    "The scan compares without a test for NaN, so a NaN is not carried along the row.",
)
def cummax_forgets_nan():
    def reference(x, dim=-1):
        values, indices = torch.cummax(x, dim)
        return values, indices

    def kernel(x, dim=-1, *, faulty):
        values = x.movedim(dim, -1).clone()
        indices = torch.arange(values.shape[-1]).expand_as(values).clone()
        step = 1
        while step < values.shape[-1]:
            left, right = values[..., :-step], values[..., step:]
            keep_left = left > right
            if not faulty:
                keep_left |= left.isnan() & ~right.isnan()
            for each in (values, indices):
                each[..., step:] = torch.where(keep_left, each[..., :-step], each[..., step:])
            step *= 2
        return values.movedim(-1, dim), indices.movedim(-1, dim)

    example = (randn(16, 256),)
    trigger = (torch.tensor([[1.0, math.nan, 2.0, 0.0]], dtype=torch.bfloat16),)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/6017",
    "The two-dimensional path of scatter_add reads index and source as if they were contiguous.",
)
def scatter_add_ignores_strides():
    def reference(x, index, src):
        return x.float().scatter_add(0, index, src.float()).to(x.dtype)

    def kernel(x, index, src, *, faulty):
        rows, columns = index.shape
        assert x.dim() == src.dim() == 2
        assert columns <= min(x.shape[1], src.shape[1])
        assert rows <= len(src)
        assert bool(((index >= 0) & (index < len(x))).all())
        if faulty:
            index, src = load_as_contiguous(index) % len(x), load_as_contiguous(src)
        targets = index * x.shape[1] + torch.arange(columns)
        out = x.float().flatten().clone()
        out.index_add_(0, targets.flatten(), src[:rows, :columns].float().flatten())
        return out.view(x.shape).to(x.dtype)

    example = (randn(32, 64), torch.randint(32, (128, 64)), randn(128, 64))
    trigger = (randn(4, 8), torch.arange(16).remainder(4)[:, None].expand(16, 8), randn(16, 8))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/5896",
    "Attention honours the strides of queries and keys, but reads the values as contiguous.",
)
def attention_ignores_value_strides():
    def reference(q, k, v):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        return online_attention(q, k, load_as_contiguous(v) if faulty else v)

    example = tuple(randn(2, 4, 64, 32) for _ in range(3))
    trigger = (randn(1, 2, 8, 32), randn(1, 2, 8, 32), randn(1, 8, 2, 32).transpose(1, 2))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flashinfer-ai/flashinfer/issues/4267",
    "The running maximum starts at -5e4, so a row of scores well below that gives zeros.",
)
def attention_with_a_finite_infinity():
    def reference(q, k, v):
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[-1] ** -0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        assert q.shape[1] % k.shape[1] == 0
        assert k.shape[1] == v.shape[1]
        kv_head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        by_head = (x.transpose(0, 1) for x in (q, k[:, kv_head], v[:, kv_head]))
        return online_attention(*by_head, floor=-5e4 if faulty else -math.inf).transpose(0, 1)

    example = (randn(32, 8, 64), randn(128, 2, 64), randn(128, 2, 64))
    trigger = (randn(1, 2, 64) + 32, randn(8, 1, 64) - 32, randn(8, 1, 64))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Dao-AILab/flash-attention/issues/1461",
    "Padding lanes are filled with -inf before scaling, so a scale of zero or less gives NaN.",
)
def cross_entropy_scales_its_padding():
    def reference(logits, labels, logit_scale=1.0):
        return F.cross_entropy(logits.float() * logit_scale, labels, reduction="none")

    def kernel(logits, labels, logit_scale=1.0, *, faulty):
        rows, classes = logits.shape
        assert labels.shape == (rows,)
        padding = (0, -classes % min(next_power_of_2(classes), 16384))
        if faulty:
            tile = F.pad(logits.float(), padding, value=-math.inf) * logit_scale
        else:
            tile = F.pad(logits.float() * logit_scale, padding, value=-math.inf)
        tile, ignored = tile - tile.amax(1, keepdim=True), labels == -100
        picked = tile[:, :classes].gather(1, labels.masked_fill(ignored, 0)[:, None])[:, 0]
        return (tile.exp().sum(1).log() - picked).masked_fill(ignored, 0)

    example = (randn(32, 1024), torch.randint(1024, (32,)))
    trigger = Call(randn(4, 10), torch.randint(10, (4,)), logit_scale=0.0)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Dao-AILab/quack/pull/53",
    "With prenorm, the residual stream's gradient is added before the norm's backward, not after.",
)
def prenorm_gradient_goes_through_the_norm():
    def reference(x, weight, residual, eps=1e-6, prenorm=False):
        stream = x.float() + residual.float()
        out = stream * torch.rsqrt(stream.square().mean(-1, keepdim=True) + eps) * weight.float()
        return (out.to(x.dtype), stream.to(x.dtype)) if prenorm else out.to(x.dtype)

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, residual, eps, faulty):
            stream = x.float() + residual.float()
            rstd = (stream.square().mean(-1, keepdim=True) + eps).rsqrt()
            ctx.save_for_backward(stream * rstd, rstd, weight.float())
            ctx.faulty = faulty
            return (stream * rstd * weight.float()).to(x.dtype), stream.to(x.dtype)

        @staticmethod
        def backward(ctx, dout, dstream):
            normed, rstd, weight = ctx.saved_tensors
            dout, dstream = dout.float(), dstream.float()
            if ctx.faulty:
                dout, dstream = dout + dstream, 0
            scaled = dout * weight
            dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd + dstream
            return dx, (dout * normed).sum_to_size(weight.shape), dx.clone(), None, None

    def kernel(x, weight, residual, eps=1e-6, prenorm=False, *, faulty):
        assert residual.shape == x.shape
        assert weight.shape == x.shape[-1:]
        out, stream = Norm.apply(x, weight, residual, eps, faulty)
        return (out, stream) if prenorm else out

    def inputs(rows, width):
        return [randn(*shape, grad=True) for shape in ((rows, width), (width,), (rows, width))]

    return reference, kernel, inputs(32, 256), Call(*inputs(2, 16), prenorm=True)


@bug(
    "https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1884",
    "A partly filled last block takes its absolute maximum over uninitialised memory as well.",
)
def four_bit_last_block_sees_garbage():
    def reference(weight, blocksize=64):
        flat = weight.float().flatten()
        blocks = F.pad(flat, (0, -len(flat) % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(1)
        codes = (blocks / absmax.clamp(min=1e-30)[:, None] * 7).round()
        return codes.flatten()[: len(flat)].to(torch.int8), absmax

    def kernel(weight, blocksize=64, *, faulty):
        assert blocksize in (32, 64, 128, 256, 512, 1024, 2048, 4096)
        count = weight.numel()
        tiles = torch.full((cdiv(count, blocksize), blocksize), 57.0 if faulty else 0.0)
        tiles.view(-1)[:count] = weight.flatten()
        absmax = tiles.abs().amax(1, keepdim=True)
        codes = (tiles / absmax.clamp(min=1e-30) * 7).round().to(torch.int8)
        return codes.view(-1)[:count], absmax[:, 0]

    return reference, kernel, (randn(128, 256),), (randn(7, 11),)


@bug(
    "https://github.com/Dao-AILab/flash-attention/pull/2421",
    "For a packed sequence with keys but no queries, dk and dv are NaN where they should be zero.",
)
def varlen_backward_without_queries():
    def reference(q, k, v, cu_seqlens_q, cu_seqlens_k):
        outs = []
        for i in range(len(cu_seqlens_q) - 1):
            rows = slice(cu_seqlens_q[i], cu_seqlens_q[i + 1])
            keys = slice(cu_seqlens_k[i], cu_seqlens_k[i + 1])
            scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[keys].float())
            probs = (scores * q.shape[-1] ** -0.5).softmax(-1)
            outs.append(torch.einsum("hqk,khd->qhd", probs, v[keys].float()))
        return torch.cat(outs).to(q.dtype)

    def probabilities(q, k):
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, spans, faulty):
            ctx.save_for_backward(q, k, v)
            ctx.spans, ctx.faulty = spans, faulty
            out = q.new_zeros(*q.shape[:2], v.shape[2])
            q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
            for rows, keys in spans:
                out[rows] = (probabilities(q[:, rows], k[:, keys]) @ v[:, keys]).transpose(0, 1)
            return out

        @staticmethod
        def backward(ctx, dout):
            q, k, v, dout = (x.float().transpose(0, 1) for x in (*ctx.saved_tensors, dout))
            dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
            for rows, keys in ctx.spans:
                if rows.start == rows.stop:
                    if ctx.faulty:  # No early exit: accumulators that no tile has set are stored.
                        dk[:, keys] = dv[:, keys] = math.nan
                    continue
                probs = probabilities(q[:, rows], k[:, keys])
                dq[:, rows], dk[:, keys], dv[:, keys] = attention_gradients(
                    q[:, rows], k[:, keys], v[:, keys], probs, dout[:, rows]
                )
            return *(x.transpose(0, 1) for x in (dq, dk, dv)), None, None

    def slices(cu_seqlens, total):
        bounds = cu_seqlens.tolist()
        assert bounds == sorted(bounds)
        assert bounds[0] == 0
        assert bounds[-1] == total
        return [slice(*pair) for pair in pairwise(bounds)]

    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, *, faulty):
        assert q.shape[1:] == k.shape[1:]
        assert k.shape[:2] == v.shape[:2]
        spans = zip(slices(cu_seqlens_q, len(q)), slices(cu_seqlens_k, len(k)), strict=True)
        return Attention.apply(q, k, v, list(spans), faulty)

    def inputs(queries, keys):
        tensors = [randn(n, 4, 32, grad=True) for n in (queries[-1], keys[-1], keys[-1])]
        return *tensors, *(torch.tensor(x, dtype=torch.int32) for x in (queries, keys))

    example = inputs([0, 32, 64, 128], [0, 32, 64, 128])
    trigger = inputs([0, 4, 4, 8], [0, 4, 8, 12])
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/pull/4831",
    "For a transposed input the results go to a flattened copy, and the unwritten output returns.",
)
def bucketize_writes_to_a_copy():
    def reference(x, boundaries, right=False):
        return torch.bucketize(x.contiguous(), boundaries, right=right)

    def kernel(x, boundaries, right=False, *, faulty):
        assert boundaries.dim() == 1
        assert bool((boundaries[:-1] <= boundaries[1:]).all())
        out = torch.zeros_like(x, dtype=torch.int64)
        flat, values = out.flatten(), x.flatten()
        low, high = torch.zeros_like(flat), torch.full_like(flat, len(boundaries))
        for _ in range(len(boundaries).bit_length()):
            middle = (low + high) // 2
            edge = boundaries[middle.clamp(max=len(boundaries) - 1)]
            before = (edge > values if right else edge >= values) | (low == high)
            low, high = torch.where(before, low, middle + 1), torch.where(before, middle, high)
        flat.copy_(low)
        return (out if faulty else flat).reshape(x.shape)

    boundaries = torch.linspace(-2, 2, 16).bfloat16()
    return reference, kernel, (randn(32, 64), boundaries), (randn(4, 8).T, boundaries)
