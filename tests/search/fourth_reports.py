"""A fourth set of reported kernel bugs, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Where a report
gives the input and the symptom but no cause, the mechanism is a guess, and a comment says so.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn

FP8 = torch.float8_e4m3fn


def cdiv(a, b):
    return -(-a // b)


def read_as_dense(x):
    """What a kernel reads if it takes x for contiguous. Past the allocation it finds zeros."""
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    memory = x.as_strided((min(room, x.numel()),), (1,))
    return F.pad(memory, (0, x.numel() - len(memory))).view(x.shape)


def ctc_forward(log_probs, targets, input_lengths, target_lengths):
    """The losses, and what the backward kernel needs."""
    assert targets.dim() == 2
    assert ((targets >= 0) & (targets < log_probs.shape[-1])).all()
    inputs = log_probs, targets, input_lengths.tolist(), target_lengths.tolist()
    loss, log_alpha = torch._ctc_loss(*inputs)
    return loss, (*inputs, loss.clone(), log_alpha)


def ctc_backward(grad, saved):
    return torch.ops.aten._ctc_loss_backward(grad.contiguous(), *saved, 0)


def ctc_inputs(frames, labels, input_lengths):
    batch = len(input_lengths)
    return (
        randn(frames, batch, 32, dtype=torch.float32, grad=True),
        torch.randint(1, 32, (batch, labels)),
        torch.tensor(input_lengths),
        torch.full((batch,), labels),
    )


@bug(
    "https://github.com/flagos-ai/FlagGems/pull/1084",
    "RMSNorm's backward kernel reads the incoming gradient as if it were contiguous.",
)
def rms_norm_backward_strided_gradient():
    # The backward op stands alone here, since the cotangents of `reported.py` are always dense.
    def reference(grad_out, x, weight, eps=1e-6):
        dy, xf = grad_out.float(), x.float()
        rstd = torch.rsqrt(xf.square().mean(-1, keepdim=True) + eps)
        normed, scaled = xf * rstd, dy * weight.float()
        dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
        return dx.to(x.dtype), (dy * normed).sum(0).to(weight.dtype)

    def kernel(grad_out, x, weight, eps=1e-6, *, faulty):
        assert x.dim() == 2
        assert grad_out.shape == x.shape
        dy = read_as_dense(grad_out if faulty else grad_out.contiguous()).float()
        dx, dw = torch.empty(x.shape), torch.zeros(x.shape[1])
        for start in range(0, len(x), 256):
            rows = slice(start, start + 256)
            tile = x[rows].float()
            rstd = torch.rsqrt(tile.square().mean(-1, keepdim=True) + eps)
            normed, scaled = tile * rstd, dy[rows] * weight.float()
            dx[rows] = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
            dw += (dy[rows] * normed).sum(0)
        return dx.to(x.dtype), dw.to(weight.dtype)

    example = randn(32, 256), randn(32, 256), randn(256)
    trigger = randn(8, 4).T, randn(4, 8), randn(8)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Dao-AILab/flash-attention/pull/2790",
    "A linear layer stores its last tile of columns unmasked, over the start of the next row.",
)
def linear_unmasked_store():
    def reference(x, weight, bias=None):
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(
            x.dtype
        )

    def kernel(x, weight, bias=None, *, faulty):
        assert x.dim() == weight.dim() == 2
        block, m, n = 32, len(x), len(weight)
        assert bias is None or bias.shape == (n,)
        memory = torch.zeros(m * n + block)
        for start in range(0, n, block):
            columns = torch.arange(start, start + block)
            acc = x.float() @ weight[columns % n].float().T
            if bias is not None:
                acc += bias[columns % n].float()
            offsets = torch.arange(m)[:, None] * n + columns
            mask = torch.ones(block, dtype=torch.bool) if faulty else columns < n
            memory[offsets[:, mask]] = acc[:, mask]
        return memory[: m * n].view(m, n).to(x.dtype)

    example = randn(64, 128), randn(128, 128), randn(128)
    trigger = randn(4, 16), randn(40, 16), randn(40)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/sgl-project/sglang/pull/40187",
    "With one expert a token and a scaling factor, the output is summed from an unwritten buffer.",
)
def moe_single_expert_scaled():
    def reference(x, w1, w2, topk_weights, topk_ids, routed_scaling_factor=1.0):
        out = torch.zeros(*topk_ids.shape, w2.shape[1])
        for expert in range(len(w1)):
            token, slot = torch.where(topk_ids == expert)
            gate, up = (x[token].float() @ w1[expert].float().T).chunk(2, -1)
            out[token, slot] = (F.silu(gate) * up) @ w2[expert].float().T
        return ((out * topk_weights[..., None]).sum(1) * routed_scaling_factor).to(x.dtype)

    def kernel(x, w1, w2, topk_weights, topk_ids, routed_scaling_factor=1.0, *, faulty):
        assert topk_weights.shape == topk_ids.shape
        assert ((topk_ids >= 0) & (topk_ids < len(w1))).all()
        tokens, topk = topk_ids.shape
        out, cache = torch.zeros(tokens, w2.shape[1]), torch.zeros(tokens * topk, w2.shape[1])
        needs_sum = topk != 1 or routed_scaling_factor != 1.0
        uses_cache = topk != 1 if faulty else needs_sum
        for expert in range(len(w1)):
            rows = (topk_ids.flatten() == expert).nonzero()[:, 0]
            gate, up = (x[rows // topk].float() @ w1[expert].float().T).chunk(2, -1)
            down = (F.silu(gate) * up) @ w2[expert].float().T
            (cache if uses_cache else out)[rows] = down * topk_weights.flatten()[rows, None]
        if needs_sum:
            out = cache.view(tokens, topk, w2.shape[1]).sum(1) * routed_scaling_factor
        return out.to(x.dtype)

    def inputs(topk):
        routing = torch.randn(16, 8).softmax(-1).topk(topk)
        return randn(16, 64), randn(8, 256, 64) / 8, randn(8, 64, 128) / 8, *routing

    return reference, kernel, inputs(2), Call(*inputs(1), routed_scaling_factor=1.5)


@bug(
    "https://github.com/flashinfer-ai/flashinfer/pull/363",
    "Batched decoding does not give zeros for a request whose KV cache is empty.",
)
def decode_empty_request():
    def reference(q, k, v, kv_indptr):
        out = []
        for i in range(len(q)):
            span = slice(kv_indptr[i], kv_indptr[i + 1])
            scores = torch.einsum("hd,nhd->hn", q[i].float(), k[span].float())
            probs = (scores / math.sqrt(q.shape[-1])).softmax(-1)
            out.append(torch.einsum("hn,nhd->hd", probs, v[span].float()))
        return torch.stack(out).to(q.dtype)

    def kernel(q, k, v, kv_indptr, *, faulty):
        assert q.shape[1:] == k.shape[1:]
        assert k.shape[:2] == v.shape[:2]
        assert len(kv_indptr) == len(q) + 1
        out = torch.zeros(*q.shape[:2], v.shape[-1])
        for i, (start, end) in enumerate(itertools.pairwise(kv_indptr.tolist())):
            assert 0 <= start <= end <= len(k)
            peak = torch.full((q.shape[1], 1), torch.finfo(torch.float32).min)
            total, acc = torch.zeros_like(peak), torch.zeros_like(out[i])
            for first in range(start, end, 128):
                tile = slice(first, min(first + 128, end))
                scores = torch.einsum("hd,nhd->hn", q[i].float(), k[tile].float())
                scores = scores / math.sqrt(q.shape[-1])
                higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
                weights, decay = (scores - higher).exp(), (peak - higher).exp()
                acc = acc * decay + torch.einsum("hn,nhd->hd", weights, v[tile].float())
                total, peak = total * decay + weights.sum(-1, keepdim=True), higher
            if faulty or end > start:  # The division by an empty sum is a guess.
                out[i] = acc / total
        return out.to(q.dtype)

    def inputs(*ends):
        k, v = randn(ends[-1], 4, 64), randn(ends[-1], 4, 64)
        return randn(len(ends), 4, 64), k, v, torch.tensor([0, *ends], dtype=torch.int32)

    return reference, kernel, inputs(64, 128, 192, 256), inputs(5, 5, 8)


@bug(
    "https://github.com/ROCm/aiter/pull/4181",
    "If K does not fill its tiles, an FP4 GEMM masks the activations by the packed K, half of it.",
)
def fp4_gemm_packed_bound():
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def dequantize(w, w_scales):
        codes = torch.stack([w & 15, w >> 4], -1).flatten(-2)
        return values[codes.long()] * torch.exp2(w_scales.float() - 127).repeat_interleave(32, -1)

    def reference(x, w, w_scales):
        return torch.bmm(x.float(), dequantize(w, w_scales).mT).to(x.dtype)

    def kernel(x, w, w_scales, *, faulty):
        batch, n, packed = w.shape
        k = 2 * packed
        assert x.shape[::2] == (batch, k)
        assert k % 32 == 0
        assert w_scales.shape == (batch, n, k // 32)
        block = min(256, 1 << (k - 1).bit_length())
        bound = packed if faulty and k % block else k
        acc = torch.zeros(batch, x.shape[1], n)
        for start in range(0, k, block):
            end = min(start + block, k)
            a = torch.where(torch.arange(start, end) < bound, x[..., start:end].float(), 0)
            b = dequantize(w[..., start // 2 : end // 2], w_scales[..., start // 32 : end // 32])
            acc += a @ b.mT
        return acc.to(x.dtype)

    def inputs(k):
        w = torch.randint(256, (2, 32, k // 2), dtype=torch.uint8)
        return randn(2, 16, k), w, torch.randint(124, 128, (2, 32, k // 32), dtype=torch.uint8)

    return reference, kernel, inputs(256), inputs(192)


@bug(
    "https://github.com/pytorch/pytorch/issues/60524",
    "Adaptive average pooling in 3D gives wrong gradients for a volume with unequal sides.",
)
def adaptive_pool_unequal_sides():
    def reference(x, output_size):
        return F.adaptive_avg_pool3d(x.float(), output_size).to(x.dtype)

    def shares(size, bins):
        index, at = torch.arange(bins)[:, None], torch.arange(size)
        inside = (at >= index * size // bins) & (at < cdiv((index + 1) * size, bins))
        return inside / inside.sum(-1, keepdim=True)

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, output_size, faulty):
            ctx.shape, ctx.faulty = x.shape, faulty
            return F.adaptive_avg_pool3d(x.float(), output_size).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            depth, height, width = ctx.shape[-3:]
            if ctx.faulty:  # Which extents are mixed up is a guess.
                height, width = width, height
            spread = map(shares, (depth, height, width), grad.shape[-3:])
            dx = torch.einsum("...abc,at,bh,cw->...thw", grad.float(), *spread)
            return dx.reshape(ctx.shape).to(grad.dtype), None, None

    def kernel(x, output_size, *, faulty):
        return Pool.apply(x, output_size, faulty)

    example = randn(2, 4, 8, 8, 8, grad=True), 2
    trigger = randn(1, 1, 2, 2, 4, grad=True), 2
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/27442",
    "CTC's backward steps its blocks by the wrong dimension, which shows past 1,024 labels.",
)
def ctc_long_target():
    def reference(logits, targets, input_lengths, target_lengths):
        log_probs = logits.float().log_softmax(-1)
        return F.ctc_loss(log_probs, targets, input_lengths, target_lengths, reduction="none")

    def label_posteriors(log_probs, labels):
        """For each frame and place in the target, the share of the paths that pass there."""

        def log_alpha(rows, order):
            loss, found = torch._ctc_loss(rows[:, None], order[None], [len(rows)], [len(order)])
            return loss, found[0, :, 1::2]

        loss, alpha = log_alpha(log_probs, labels)
        beta = log_alpha(log_probs.flip(0), labels.flip(0))[1].flip(0, 1)
        return (alpha + beta - log_probs[:, labels] + loss).exp()

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, log_probs, targets, input_lengths, target_lengths, faulty):
            loss, ctx.saved = ctc_forward(log_probs, targets, input_lengths, target_lengths)
            ctx.faulty = faulty
            return loss

        @staticmethod
        def backward(ctx, grad):
            log_probs, targets, input_lengths, target_lengths = ctx.saved[:4]
            out, threads = ctc_backward(grad, ctx.saved), 1024
            blocks = torch.arange(cdiv(max(target_lengths), threads))[:, None]
            places = (torch.arange(threads) + blocks * (1 if ctx.faulty else threads)).flatten()
            for i, (frames, length) in enumerate(zip(input_lengths, target_lengths, strict=True)):
                surplus = places.bincount(minlength=length)[:length] - 1
                if frames and surplus.any():
                    labels = targets[i, :length].long()
                    extra = label_posteriors(log_probs[:frames, i], labels) * surplus * grad[i]
                    out[:frames, i].index_add_(1, labels, -extra)
            return out, None, None, None, None

    def kernel(logits, targets, input_lengths, target_lengths, *, faulty):
        log_probs = logits.float().log_softmax(-1)
        return Loss.apply(log_probs, targets, input_lengths, target_lengths, faulty)

    return reference, kernel, ctc_inputs(64, 16, [64] * 4), ctc_inputs(1152, 1030, [1152])


@bug(
    "https://github.com/tensorflow/tensorflow/issues/41280",
    "CTC's gradient is not cleared for the frames past a sequence's length.",
)
def ctc_frames_past_length():
    def reference(logits, labels, logit_lengths, label_lengths):
        log_probs = logits.float().log_softmax(-1)
        return F.ctc_loss(log_probs, labels, logit_lengths, label_lengths, reduction="none")

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels, logit_lengths, label_lengths, faulty):
            log_probs = logits.log_softmax(-1)
            loss, ctx.saved = ctc_forward(log_probs, labels, logit_lengths, label_lengths)
            ctx.faulty = faulty
            return loss

        @staticmethod
        def backward(ctx, grad):
            probs, logit_lengths = ctx.saved[0].exp(), ctx.saved[2]
            found = ctc_backward(grad, ctx.saved)
            found = found - probs * found.sum(-1, keepdim=True)
            # The probabilities stand for whatever the buffer held before.
            out = probs if ctx.faulty else torch.zeros_like(probs)
            for i, frames in enumerate(logit_lengths):
                out[:frames, i] = found[:frames, i]
            return out, None, None, None, None

    def kernel(logits, labels, logit_lengths, label_lengths, *, faulty):
        return Loss.apply(logits.float(), labels, logit_lengths, label_lengths, faulty)

    return reference, kernel, ctc_inputs(64, 16, [64] * 4), ctc_inputs(16, 4, [16, 10])


@bug(
    "https://github.com/ROCm/pytorch/issues/657",
    "Batch norm gives NaN for a feature that does not vary over the batch.",
)
def batch_norm_constant_feature():
    def reference(x, weight, bias, eps=1e-5):
        var, mean = torch.var_mean(x.float(), 0, correction=0)
        return ((x.float() - mean) * torch.rsqrt(var + eps) * weight + bias).to(x.dtype)

    def kernel(x, weight, bias, eps=1e-5, *, faulty):
        assert x.dim() == 2
        xf = x.float()
        if faulty:  # That the variance comes from two running sums is a guess.
            mean = xf.sum(0) / len(x)
            var = xf.square().sum(0) / len(x) - mean.square()
        else:
            var, mean = torch.var_mean(xf, 0, correction=0)
        return ((xf - mean) * torch.rsqrt(var + eps) * weight + bias).to(x.dtype)

    affine = torch.randn(128), torch.randn(128)
    example = torch.randn(64, 128), *affine
    trigger = (20 * torch.randn(128)).repeat(64, 1), *affine
    return reference, kernel, example, trigger


@bug(
    "https://github.com/tensorflow/tensorflow/issues/34062",
    "With one value a channel, fused batch norm makes the moving variance NaN.",
)
def batch_norm_single_value():
    def reference(x, moving_mean, moving_var, momentum=0.99, eps=1e-3):
        var, mean = torch.var_mean(x.float(), (0, 1, 2), correction=0)
        y = (x.float() - mean) * torch.rsqrt(var + eps)
        count = x.numel() // x.shape[-1]
        unbiased = var * (count / max(count - 1, 1))
        return (
            y.to(x.dtype),
            moving_mean * momentum + mean * (1 - momentum),
            moving_var * momentum + unbiased * (1 - momentum),
        )

    def kernel(x, moving_mean, moving_var, momentum=0.99, eps=1e-3, *, faulty):
        assert x.dim() == 4
        rows = x.float().flatten(0, 2)
        var, mean = torch.var_mean(rows, 0, correction=0)
        y = (rows - mean) * torch.rsqrt(var + eps)
        count = torch.tensor(float(len(rows)))
        unbiased = var * (count / (count - 1 if faulty else (count - 1).clamp(min=1)))
        return (
            y.reshape(x.shape).to(x.dtype),
            moving_mean * momentum + mean * (1 - momentum),
            moving_var * momentum + unbiased * (1 - momentum),
        )

    moving = torch.zeros(32), torch.ones(32)
    return reference, kernel, (randn(4, 8, 8, 32), *moving), (randn(1, 1, 1, 32), *moving)


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/5220",
    "An embedding bag that takes the maximum gets the gradient of one that takes the mean.",
)
def embedding_bag_max_gradient():
    def reference(indices, weight, offsets, mode="mean"):
        return F.embedding_bag(indices, weight.float(), offsets, mode=mode).to(weight.dtype)

    class Bag(torch.autograd.Function):
        @staticmethod
        def forward(ctx, indices, weight, offsets, mode, faulty):
            out, _, _, winners = torch.embedding_bag(weight.float(), indices, offsets, False, mode)
            ctx.saved = indices.long(), offsets.long(), winners.long(), weight.shape, mode, faulty
            return out.to(weight.dtype)

        @staticmethod
        def backward(ctx, grad):
            indices, offsets, winners, shape, mode, faulty = ctx.saved
            sizes = offsets.diff(append=torch.tensor([len(indices)]))
            out, dy = torch.zeros(shape), grad.float()
            if mode == 2 and not faulty:
                out.scatter_add_(0, winners[sizes > 0], dy[sizes > 0])
            else:
                each = dy if mode == 0 else dy / sizes[:, None]
                out.index_add_(0, indices, each.repeat_interleave(sizes, 0))
            return None, out.to(grad.dtype), None, None, None

    def kernel(indices, weight, offsets, mode="mean", *, faulty):
        assert indices.dim() == offsets.dim() == 1
        assert (offsets.diff() >= 0).all()
        return Bag.apply(indices, weight, offsets, ("sum", "mean", "max").index(mode), faulty)

    example = torch.randint(128, (64,)), randn(128, 32, grad=True), torch.arange(0, 64, 8)
    return reference, kernel, example, Call(*example, mode="max")


@bug(
    "https://github.com/paiml/aprender/pull/2079",
    "The rotary kernel for adjacent pairs is launched on a flat grid, and writes only head 0.",
)
def rope_adjacent_pairs_first_head():
    def angles(positions, dim, theta):
        return positions.float()[:, None, None] * theta ** (-torch.arange(0, dim, 2) / dim)

    def reference(x, positions, theta=10000.0, neox=True):
        angle, xf = angles(positions, x.shape[-1], theta), x.float()
        a, b = xf.chunk(2, -1) if neox else (xf[..., ::2], xf[..., 1::2])
        pair = a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()
        return (torch.cat(pair, -1) if neox else torch.stack(pair, -1).flatten(-2)).to(x.dtype)

    def kernel(x, positions, theta=10000.0, neox=True, *, faulty):
        tokens, heads, dim = x.shape
        assert dim % 2 == 0
        assert positions.shape == (tokens,)
        angle, lane = angles(positions, dim, theta)[:, 0], torch.arange(dim // 2)
        first, second = (lane, lane + dim // 2) if neox else (2 * lane, 2 * lane + 1)
        out = torch.zeros(x.shape)
        for head in range(min(heads, 1) if faulty and not neox else heads):
            a, b = x[:, head, first].float(), x[:, head, second].float()
            out[:, head, first] = a * angle.cos() - b * angle.sin()
            out[:, head, second] = a * angle.sin() + b * angle.cos()
        return out.to(x.dtype)

    example = randn(16, 4, 64), torch.arange(16)
    return reference, kernel, example, Call(randn(2, 2, 8), torch.arange(2), neox=False)


@bug(
    "https://github.com/ROCm/vllm/pull/28",
    "A matrix-vector kernel sums by whole warps, but K does not always give it whole warps.",
)
def gemv_partial_warp():
    def reference(x, weight):
        return F.linear(x.float(), weight.float()).to(x.dtype)

    def kernel(x, weight, *, faulty):
        (m, k), warp, per_thread = weight.shape, 64, 8
        assert x.shape == (1, k)
        assert k % per_thread == 0
        threads = k // per_thread
        partial = (weight.float() * x.float()).reshape(m, threads, per_thread).sum(-1)
        warps = threads // warp if faulty else cdiv(threads, warp)
        lanes = F.pad(partial, (0, warp))[:, : warps * warp]
        return lanes.reshape(m, warps, warp).sum(-1).sum(-1)[None].to(x.dtype)

    example = randn(1, 1024), randn(128, 1024)
    trigger = randn(1, 600), randn(8, 600)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/sgl-project/sglang/pull/20819",
    "A block-scaled GEMM never advances its scales if a group spans more than one tile of K.",
)
def block_gemm_scale_step():
    def reference(a, b, a_scale, b_scale, group_n=128, group_k=128):
        n, k = b.shape
        left = a.float() * a_scale.repeat_interleave(group_k, 1)[:, :k]
        right = b_scale.repeat_interleave(group_n, 0).repeat_interleave(group_k, 1)[:n, :k]
        return (left @ (b.float() * right).T).bfloat16()

    def kernel(a, b, a_scale, b_scale, group_n=128, group_k=128, *, faulty):
        (m, k), n, block = a.shape, len(b), min(128, group_k)
        assert b.shape == (n, k)
        assert group_k % block == 0
        assert a_scale.shape == (m, cdiv(k, group_k))
        assert b_scale.shape == (cdiv(n, group_n), cdiv(k, group_k))
        acc, group, rows = torch.zeros(m, n), 0, torch.arange(n) // group_n
        for start in range(0, k, block):
            tile = slice(start, start + block)
            product = a[:, tile].float() @ b[:, tile].float().T
            acc += product * a_scale[:, group, None] * b_scale[rows, group]
            group += block // group_k if faulty else int((start + block) % group_k == 0)
        return acc.bfloat16()

    def inputs(groups):
        scales = torch.rand(16, groups) + 0.5, torch.rand(2, groups) + 0.5
        return randn(16, 512, dtype=FP8), randn(256, 512, dtype=FP8), *scales

    return reference, kernel, inputs(4), Call(*inputs(2), group_k=256)


@bug(
    "https://github.com/vllm-project/vllm/pull/53346",
    "Power-of-two scales lack their floor, so a group of zeros or tiny values gets another scale.",
)
def group_quant_scale_floor():
    def reference(x, group_size=128, eps=1e-10, use_ue8m0=False):
        groups = x.float().unflatten(-1, (-1, group_size))
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=eps) / 448
        if use_ue8m0:
            scale = scale.clamp(min=1e-10).log2().ceil().exp2()
        return (groups / scale).clamp(-448, 448).flatten(-2).to(FP8), scale[..., 0]

    def kernel(x, group_size=128, eps=1e-10, use_ue8m0=False, *, faulty):
        assert x.shape[-1] % group_size == 0
        block = 1 << (group_size - 1).bit_length()
        lanes = F.pad(x.float().reshape(-1, group_size), (0, block - group_size))
        scale = lanes.abs().amax(-1, keepdim=True).clamp(min=eps) / 448
        if use_ue8m0:
            scale = (scale if faulty else scale.clamp(min=1e-10)).log2().ceil().exp2()
        codes = (lanes / scale).clamp(-448, 448)[:, :group_size].reshape(x.shape)
        return codes.to(FP8), scale.view(*x.shape[:-1], x.shape[-1] // group_size)

    trigger = Call(torch.zeros(1, 128, dtype=torch.bfloat16), use_ue8m0=True)
    return reference, kernel, (randn(16, 512),), trigger


@bug(
    "https://github.com/tile-ai/TileOPs/pull/1512",
    "A chunk that ends in padding, sequence -1, gets the state of its padding instead of zero.",
)
def chunk_state_ends_in_padding():
    def reference(x, b, dt, da_cumsum, seq_idx):
        chunks = dt.shape[2:]
        seq = seq_idx.unflatten(1, chunks)
        mask = (seq[..., -1:] >= 0) & (seq == seq[..., -1:])
        weights = (da_cumsum[..., -1:] - da_cumsum).clamp(max=0).exp() * dt * mask[:, None]
        xs, bs = x.float().unflatten(1, chunks), b.float().unflatten(1, chunks)
        return torch.einsum("bclhp,bhcl,bcln->bchpn", xs, weights, bs)

    def kernel(x, b, dt, da_cumsum, seq_idx, *, faulty):
        batch, heads, chunks, size = dt.shape
        assert da_cumsum.shape == dt.shape
        assert x.shape[:3] == (batch, chunks * size, heads)
        assert b.shape[:2] == seq_idx.shape == x.shape[:2]
        out = torch.empty(batch, chunks, heads, x.shape[-1], b.shape[-1])
        for chunk in range(chunks):
            span = slice(chunk * size, (chunk + 1) * size)
            seq, decay = seq_idx[:, span], da_cumsum[:, :, chunk]
            live = seq == seq[:, -1:]
            if not faulty:
                live &= seq[:, -1:] >= 0
            scale = (decay[..., -1:] - decay).clamp(max=0).exp() * dt[:, :, chunk] * live[:, None]
            scaled = x[:, span].float().permute(0, 2, 3, 1) * scale[:, :, None]
            out[:, chunk] = scaled @ b[:, None, span].float()
        return out

    dt = torch.rand(2, 4, 4, 32) / 8
    data = randn(2, 128, 4, 16), randn(2, 128, 16), dt, -dt.cumsum(-1)
    seq_idx = (torch.arange(128, dtype=torch.int32) // 64).repeat(2, 1)
    padded = seq_idx.masked_fill(torch.arange(128) >= 112, -1)
    return reference, kernel, (*data, seq_idx), (*data, padded)


@bug(
    "https://github.com/vllm-project/vllm/issues/49012",
    "A cache writer takes axis 1 for the block size, which in a heads-first cache it is not.",
)
def cache_write_heads_first():
    def reference(key, key_cache, slot_mapping, layout="NHD"):
        pages = key_cache.transpose(1, 2) if layout == "HND" else key_cache
        block_size = pages.shape[1]
        pages[slot_mapping // block_size, slot_mapping % block_size] = key
        return key_cache

    def kernel(key, key_cache, slot_mapping, layout="NHD", *, faulty):
        assert layout in ("NHD", "HND")
        assert key_cache.is_contiguous()
        tokens, heads, dim = key.shape
        head_axis, slot_axis = (1, 2) if layout == "HND" else (2, 1)
        block_size = key_cache.shape[slot_axis]
        assert (key_cache.shape[head_axis], key_cache.shape[3]) == (heads, dim)
        assert slot_mapping.shape == (tokens,)
        assert ((slot_mapping >= 0) & (slot_mapping < len(key_cache) * block_size)).all()
        page, slot, head = (
            slot_mapping // block_size,
            slot_mapping % block_size,
            torch.arange(heads),
        )
        if layout == "HND" and not faulty:
            within = head * block_size + slot[:, None]
        else:
            within = slot[:, None] * heads + head
        key_cache.view(-1, dim)[page[:, None] * block_size * heads + within] = key
        return key_cache

    key, slots = randn(32, 4, 64), torch.randperm(128)[:32]
    example = key, randn(8, 16, 4, 64), slots
    return reference, kernel, example, Call(key, randn(8, 4, 16, 64), slots, layout="HND")


@bug(
    "https://github.com/GDzhu01/vllm-ascend-deepseekv4/pull/102",
    "Sampling a recovered token divides by noise that is zero, and that token always wins.",
)
def recovered_token_zero_noise():
    def reference(target_probs, draft_probs, q):
        probs = (target_probs - draft_probs).clamp(min=0)
        return (probs / q).masked_fill((q == 0) | q.isinf(), -math.inf).argmax(-1)

    def kernel(target_probs, draft_probs, q, *, faulty):
        assert target_probs.dim() == 2
        assert target_probs.shape == draft_probs.shape == q.shape
        block, scores, ids = 1024, [], []
        for start in range(0, q.shape[1], block):
            tile = slice(start, start + block)
            noise = q[:, tile]
            score = (target_probs[:, tile] - draft_probs[:, tile]).clamp(min=0) / noise
            if not faulty:
                score = torch.where((noise != 0) & ~noise.isinf(), score, -math.inf)
            best, at = score.max(-1)
            scores.append(best)
            ids.append(at + start)
        return torch.stack(ids, 1).gather(1, torch.stack(scores, 1).argmax(1, keepdim=True))[:, 0]

    example = *torch.randn(2, 8, 2048).softmax(-1).unbind(), torch.empty(8, 2048).exponential_()
    rows = [0.2, 0.1, 0.7], [0.1, 0.8, 0.1], [0.0, 1.0, 1.0]
    trigger = tuple(torch.tensor([row]) for row in rows)
    return reference, kernel, tuple(x.clone() for x in example), trigger


@bug(
    "https://github.com/FlashML-org/FreeToken/pull/345",
    "Top-k keeps the whole vocabulary when one token holds over some 40% of the probability.",
)
def top_k_dominant_token():
    def reference(probs, top_k):
        threshold = probs.topk(top_k).values[..., -1:]
        kept = torch.where(probs >= threshold, probs, 0)
        return kept / kept.sum(-1, keepdim=True)

    def kernel(probs, top_k, *, faulty):
        assert probs.dim() == 2
        assert 0 < top_k <= probs.shape[1]
        ranked = probs.float().sort(descending=True).values
        threshold = ranked[:, top_k - 1, None]
        if faulty:  # The estimate from a buffer of outliers is imitated by where it collapses.
            threshold = torch.where(ranked[:, :1] > 0.4 * ranked.sum(1, keepdim=True), 0, threshold)
        kept = torch.where(probs >= threshold, probs.float(), 0)
        return (kept / kept.sum(-1, keepdim=True)).to(probs.dtype)

    example = torch.randn(8, 4096).softmax(-1), 32
    trigger = torch.tensor([[0.5, 0.25, 0.15, 0.1]]), 2
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/issues/42684",
    "The top-k filter steps from row to row by the vocabulary's size, not by the logits' stride.",
)
def top_k_strided_logits():
    def reference(logits, k):
        ranked = logits.sort(descending=True).values
        threshold = ranked.gather(1, k.long()[:, None] - 1)
        return logits.masked_fill(logits < threshold, -math.inf)

    def kernel(logits, k, *, faulty):
        batch, vocab = logits.shape
        assert k.shape == (batch,)
        assert ((k > 0) & (k <= vocab)).all()
        rows = read_as_dense(logits if faulty else logits.contiguous()).float()
        out = torch.empty(batch, vocab)
        for i, count in enumerate(k.tolist()):
            pivot = rows[i].topk(count).values[-1]
            out[i] = torch.where(rows[i] < pivot, -math.inf, rows[i])
        return out.to(logits.dtype)

    example = torch.randn(8, 1024), torch.full((8,), 32, dtype=torch.int32)
    trigger = torch.randn(2, 16)[:, :12], torch.full((2,), 4, dtype=torch.int32)
    return reference, kernel, example, trigger
