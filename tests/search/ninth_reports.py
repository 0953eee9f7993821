"""Twenty reported kernel bugs, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Where a report
gives the symptom but not the whole cause, the mechanism is a plausible one that has that symptom.
Memory that a kernel never writes, or reads past the end of an allocation, holds zeros here.
"""

import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn


def cdiv(a, b):
    return -(-a // b)


def next_power_of_2(n):
    return 1 << max(n - 1, 0).bit_length()


def load(x, offsets):
    """What a kernel reads at these offsets from the tensor's data pointer."""
    size = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    memory = F.pad(x.detach().as_strided((size,), (1,)), (0, 1))
    return memory[offsets.clamp(max=size)]


def load_as_dense(x):
    return load(x, torch.arange(x.numel()).view(x.shape))


@bug(
    "https://github.com/ROCm/aiter/issues/5292",
    "The two mixing tensors are addressed as if dense, whatever their strides.",
)
def hyper_connection_mix_strides():
    def reference(x, residual, post_mix, comb_mix):
        mixed = torch.bmm(comb_mix.float().mT, residual.float())
        return (post_mix.float()[:, :, None] * x.float()[:, None, :] + mixed).to(x.dtype)

    def kernel(x, residual, post_mix, comb_mix, *, faulty):
        tokens, streams, hidden = residual.shape
        assert streams == 4
        assert x.shape == (tokens, hidden)
        assert post_mix.shape == (tokens, streams)
        assert comb_mix.shape == (tokens, streams, streams)
        if not faulty:
            post_mix, comb_mix = post_mix.contiguous(), comb_mix.contiguous()
        post, comb = load_as_dense(post_mix).float(), load_as_dense(comb_mix).float()
        out = x.new_zeros(tokens, streams, hidden)
        for warp in range(streams):
            mixed = (comb[:, :, warp, None] * residual.float()).sum(1)
            out[:, warp] = post[:, warp, None] * x.float() + mixed
        return out

    def inputs(tokens, hidden):
        post_mix, comb_mix = torch.randn(tokens, 4), torch.randn(tokens, 4, 4)
        return randn(tokens, hidden), randn(tokens, 4, hidden), post_mix, comb_mix

    x, residual, post_mix, comb_mix = inputs(2, 8)
    return reference, kernel, inputs(32, 256), (x, residual, post_mix, comb_mix.mT)


@bug(
    "https://github.com/ggml-org/ggml/issues/1497",
    "A copy into a strided slot of a cache writes its elements one after another.",
)
def copy_into_strided_slot():
    def reference(src, dst):
        return dst.copy_(src)

    def kernel(src, dst, *, faulty):
        assert src.shape == dst.shape
        strides = torch.empty(dst.shape).stride() if faulty else dst.stride()
        dst.as_strided(dst.shape, strides).copy_(src)
        return dst

    example = (randn(16, 64), randn(16, 64))
    trigger = (randn(8, 1), randn(8, 4)[:, 2:3])
    return reference, kernel, example, trigger


def rms_reference(x, weight, eps):
    inv_rms = torch.rsqrt((wide := x.float()).square().mean(-1, keepdim=True) + eps)
    return (wide * inv_rms * weight.float()).to(x.dtype)


def rms_function(backward_rows):
    """An RMSNorm with a right forward, and the given backward over a matrix of rows."""

    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps, faulty):
            assert weight.shape == x.shape[-1:]
            rows = x.reshape(-1, x.shape[-1]).contiguous().float()
            inv_rms = torch.rsqrt(rows.square().mean(1, keepdim=True) + eps)
            ctx.save_for_backward(x, weight, inv_rms)
            ctx.faulty = faulty
            return (rows * inv_rms * weight.float()).to(x.dtype).view(x.shape)

        @staticmethod
        def backward(ctx, dy):
            x, weight, inv_rms = ctx.saved_tensors
            rows, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, x.shape[-1]).float()
            dx, dw = backward_rows(rows, weight.float(), inv_rms, dy, ctx.faulty)
            return dx.to(x.dtype).reshape(x.shape), dw.to(weight.dtype), None, None

    return RMSNorm.apply


@bug(
    "https://github.com/ByteDance-Seed/VeOmni/pull/958",
    "RMSNorm's backward, unlike its forward, takes the input's column stride to be 1.",
)
def rms_backward_column_stride():
    def reference(x, weight, eps=1e-6):
        return rms_reference(x, weight, eps)

    def backward_rows(x, weight, inv_rms, dy, faulty):
        x = x if faulty else x.contiguous()
        offsets = torch.arange(x.shape[0])[:, None] * x.stride(0) + torch.arange(x.shape[1])
        normed, scaled = load(x, offsets).float() * inv_rms, dy * weight
        dx = inv_rms * (scaled - normed * (scaled * normed).mean(1, keepdim=True))
        return dx, (dy * normed).sum(0)

    apply = rms_function(backward_rows)

    def kernel(x, weight, eps=1e-6, *, faulty):
        return apply(x, weight, eps, faulty)

    example = (randn(2, 16, 256, grad=True), randn(256, grad=True))
    trigger = (randn(1, 4, 32)[..., ::2].requires_grad_(), randn(16, grad=True))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/BobMcDear/attorch/issues/17",
    "With several narrow rows to a block, each row's correction is broadcast along the wrong axis.",
)
def rms_backward_broadcast_axis():
    def reference(x, weight, eps=1e-5):
        return rms_reference(x, weight, eps)

    def backward_rows(x, weight, inv_rms, dy, faulty):
        rows, width = x.shape
        block_rows = min(next_power_of_2(rows // 1024), 128) if width < 64 else 1
        block_width = next_power_of_2(width)
        normed, scaled = x.float() * inv_rms, dy * weight
        correction = (scaled * normed).mean(1, keepdim=True)
        if faulty and block_rows > 1:
            assert block_rows == block_width, "incompatible block shapes"
            blocks = F.pad(correction[:, 0], (0, -rows % block_rows)).view(-1, block_rows)
            correction = blocks.repeat_interleave(block_rows, 0)[:rows, :width]
        return inv_rms * (scaled - normed * correction), (dy * normed).sum(0)

    apply = rms_function(backward_rows)

    def kernel(x, weight, eps=1e-5, *, faulty):
        return apply(x, weight, eps, faulty)

    example = (randn(64, 256, grad=True), randn(256, grad=True))
    trigger = (randn(2048, 2, grad=True), randn(2, grad=True))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/xlite-dev/LeetCUDA/pull/317",
    "A misplaced bracket adds epsilon to the row's length instead of to its variance.",
)
def layer_norm_epsilon_bracket():
    def reference(x, weight, bias, eps=1e-5):
        return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)

    def kernel(x, weight, bias, eps=1e-5, *, faulty):
        width = x.shape[-1]
        assert weight.shape == bias.shape == (width,)
        centred = x.float() - x.double().mean(-1, keepdim=True).float()
        squares = centred.square().sum(-1, keepdim=True)
        inv_std = torch.rsqrt(squares / (width + eps) if faulty else squares / width + eps)
        return (centred * inv_std * weight.float() + bias.float()).to(x.dtype)

    example = (randn(32, 256), randn(256), randn(256))
    trigger = (randn(2, 32) / 1024, randn(32), randn(32))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/karpathy/llm.c/issues/776",
    "Threads whose index in the block passes the row's length leave, though each warp has a row.",
)
def softmax_warps_leave_early():
    def reference(x):
        return x.float().softmax(-1).to(x.dtype)

    def kernel(x, *, faulty):
        warps, width = 4, x.shape[-1]
        rows = x.reshape(-1, width).float()
        warp, lane = torch.arange(len(rows))[:, None] % warps, torch.arange(width) % 32
        alive = (warp * 32 + lane if faulty else lane) < width
        rows = rows.masked_fill(~alive, -math.inf)
        weights = (rows - rows.amax(1, keepdim=True)).exp()
        out = torch.where(alive, weights / weights.sum(1, keepdim=True), 0)
        return out.to(x.dtype).reshape(x.shape)

    return reference, kernel, (randn(32, 1024),), (randn(4, 64),)


@bug(
    "https://github.com/local-inference-lab/b12x/pull/24",
    "Decode stores only the first eight packed query heads of each KV head.",
)
def decode_second_row_slot():
    def reference(q, k, v):
        group = q.shape[1] // k.shape[1]
        keys, values = (each.float().repeat_interleave(group, 1) for each in (k, v))
        scores = torch.einsum("bhd,bhsd->bhs", q.float(), keys) / math.sqrt(q.shape[-1])
        return torch.einsum("bhs,bhsd->bhd", scores.softmax(-1), values).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        batch, heads, dim = q.shape
        kv_heads, length = k.shape[1:3]
        assert k.shape == v.shape == (batch, kv_heads, length, dim)
        assert heads % kv_heads == 0
        group = heads // kv_heads
        packed = q.float().reshape(batch, kv_heads, group, dim)
        result = (packed @ k.float().mT / math.sqrt(dim)).softmax(-1) @ v.float()
        out = q.new_zeros(batch, kv_heads, group, dim)
        for slot in range(1 if faulty else cdiv(group, 8)):
            rows = slice(8 * slot, 8 * slot + 8)
            out[:, :, rows] = result[:, :, rows]
        return out.view(batch, heads, dim)

    example = (randn(2, 8, 64), randn(2, 2, 128, 64), randn(2, 2, 128, 64))
    trigger = (randn(1, 16, 16), randn(1, 1, 8, 16), randn(1, 1, 8, 16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/mlc-ai/mlc-llm/pull/2543",
    "Prefill tiles advance by whole tokens, and fall short when the GQA group does not divide one.",
)
def prefill_uncommon_group_size():
    def reference(q, k, v):
        group = q.shape[1] // k.shape[1]
        keys, values = (each.float().repeat_interleave(group, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), keys) / math.sqrt(q.shape[-1])
        future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        tile_rows = 32
        length, heads, dim = q.shape
        kv_heads = k.shape[1]
        assert k.shape == v.shape == (length, kv_heads, dim)
        assert heads % kv_heads == 0
        group = heads // kv_heads
        packed = q.float().reshape(length, kv_heads, group, dim).transpose(0, 1).flatten(1, 2)
        keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
        out = torch.zeros(packed.shape)
        for tile in range(cdiv(length * group, tile_rows)):
            start = tile * (tile_rows // group) * group if faulty else tile * tile_rows
            rows = torch.arange(start, min(start + tile_rows, length * group))
            scores = packed[:, rows] @ keys / math.sqrt(dim)
            future = torch.arange(length) > rows[:, None] // group
            out[:, rows] = scores.masked_fill(future, -math.inf).softmax(-1) @ values
        return out.unflatten(1, (length, group)).transpose(0, 1).reshape(q.shape).to(q.dtype)

    example = (randn(64, 8, 64), randn(64, 2, 64), randn(64, 2, 64))
    trigger = (randn(16, 6, 16), randn(16, 1, 16), randn(16, 1, 16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Dao-AILab/flash-attention/pull/978",
    "A query with no key to attend to gets a log-sum-exp of plus infinity, not minus infinity.",
)
def lse_of_no_keys():
    def reference(q, k, v, causal=True):
        queries, keys = q.shape[-2], k.shape[-2]
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        if causal:
            future = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
            scores = scores.masked_fill(future, -math.inf)
        weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        return (weights @ v.float()).to(q.dtype), scores.logsumexp(-1)

    def kernel(q, k, v, causal=True, *, faulty):
        block = 64
        batch, heads, queries, dim = q.shape
        keys = k.shape[2]
        assert k.shape == v.shape == (batch, heads, keys, dim)
        peak = torch.full((batch, heads, queries, 1), -math.inf)
        total, acc = torch.zeros(peak.shape), torch.zeros(q.shape)
        for start in range(0, keys, block):
            columns = torch.arange(start, min(start + block, keys))
            scores = q.float() @ k[:, :, columns].float().mT / math.sqrt(dim)
            if causal:
                future = columns > torch.arange(queries)[:, None] + keys - queries
                scores = scores.masked_fill(future, -math.inf)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            shift = new_peak.masked_fill(new_peak.isneginf(), 0)
            rescale, weights = (peak - shift).exp(), (scores - shift).exp()
            total = total * rescale + weights.sum(-1, keepdim=True)
            acc = acc * rescale + weights @ v[:, :, columns].float()
            peak = new_peak
        empty = total == 0
        lse = (peak + total.log()).masked_fill(empty, math.inf if faulty else -math.inf)
        return (acc / total.masked_fill(empty, 1)).to(q.dtype), lse[..., 0]

    example = tuple(randn(2, 4, 128, 64) for _ in range(3))
    trigger = (randn(1, 1, 4, 16), randn(1, 1, 2, 16), randn(1, 1, 2, 16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/XPU-Forces/mojo_opset/pull/253",
    "Multimodal rotary steps through its tables by half a head, even when they are narrower.",
)
def mrope_table_stride():
    def reference(q, cos, sin, mrope_section):
        def merged(table):
            parts = table.float().split(mrope_section, -1)
            return torch.cat([part[axis] for axis, part in enumerate(parts)], -1)[:, None]

        c, s, half = merged(cos), merged(sin), cos.shape[-1]
        first, second = q[..., :half].float(), q[..., half : 2 * half].float()
        rotated = torch.cat([first * c - second * s, second * c + first * s], -1)
        return torch.cat([rotated.to(q.dtype), q[..., 2 * half :]], -1)

    def kernel(q, cos, sin, mrope_section, *, faulty):
        tokens, _, head_dim = q.shape
        time, height, width = mrope_section
        half = time + height + width
        assert cos.shape == sin.shape == (3, tokens, half)
        assert 2 * half <= head_dim
        lane, stride = torch.arange(half), head_dim // 2 if faulty else half
        axis = (lane >= time).long() + (lane >= time + height)
        offsets = (axis * tokens + torch.arange(tokens)[:, None]) * stride + lane
        c, s = (load(table.contiguous(), offsets).float()[:, None] for table in (cos, sin))
        first, second, out = q[..., lane].float(), q[..., half + lane].float(), q.clone()
        out[..., :half] = first * c - second * s
        out[..., half : 2 * half] = second * c + first * s
        return out

    def inputs(tokens, heads, head_dim, section):
        angles = torch.rand(3, tokens, sum(section)) * math.tau
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        return randn(tokens, heads, head_dim), cos, sin, section

    return reference, kernel, inputs(32, 4, 128, [16, 24, 24]), inputs(4, 1, 256, [16, 24, 24])


@bug(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/2428",
    "Soft cross entropy's backward assumes that each row of targets sums to 1; forward does not.",
)
def soft_targets_not_normalised():
    def reference(logits, targets):
        return -(targets.float() * logits.float().log_softmax(-1)).sum(-1).mean()

    class SoftCrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, targets, faulty):
            shifted = logits.float() - logits.float().amax(-1, keepdim=True)
            log_probs = shifted - shifted.exp().sum(-1, keepdim=True).log()
            ctx.save_for_backward(log_probs, targets)
            ctx.faulty, ctx.dtype = faulty, logits.dtype
            return -(targets.float() * log_probs).sum(-1).mean()

        @staticmethod
        def backward(ctx, dloss):
            log_probs, targets = ctx.saved_tensors
            scale = dloss / log_probs.shape[:-1].numel()
            mass = 1 if ctx.faulty else targets.float().sum(-1, keepdim=True)
            dlogits = (mass * log_probs.exp() - targets.float()) * scale
            return dlogits.to(ctx.dtype), (-log_probs * scale).to(targets.dtype), None

    def kernel(logits, targets, *, faulty):
        assert logits.shape == targets.shape
        return SoftCrossEntropy.apply(logits, targets, faulty)

    example = (randn(32, 512, grad=True), torch.randn(32, 512).softmax(-1))
    trigger = (randn(2, 8, grad=True), torch.randn(2, 8).softmax(-1) / 2)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/pull/23298",
    "CTC's recursion is skipped for a sample whose target is empty, so its loss is infinite.",
)
def ctc_empty_target():
    def reference(log_probs, targets, input_lengths, target_lengths):
        lengths = input_lengths, target_lengths
        return F.ctc_loss(log_probs.float(), targets, *lengths, reduction="none")

    def kernel(log_probs, targets, input_lengths, target_lengths, *, faulty):
        steps, batch, classes = log_probs.shape
        assert targets.dim() == 2
        assert input_lengths.shape == target_lengths.shape == targets.shape[:1] == (batch,)
        assert ((input_lengths >= 0) & (input_lengths <= steps)).all()
        assert ((target_lengths >= 0) & (target_lengths <= targets.shape[1])).all()
        state, last = torch.arange(2 * targets.shape[1] + 1), 2 * target_lengths.long()[:, None]
        labels = torch.zeros(batch, len(state), dtype=torch.long)
        labels[:, 1::2] = targets
        live = state <= last
        labels = labels * live
        assert ((labels >= 0) & (labels < classes)).all()
        if faulty:
            live = live & (last > 0)
        may_skip = labels != F.pad(labels, (2, 0))[:, :-2]
        alpha = torch.where(state == 0, 0.0, -math.inf).expand(batch, -1)
        for step in range(steps):
            before = F.pad(alpha, (2, 0), value=-math.inf)
            skip = before[:, :-2].masked_fill(~may_skip, -math.inf)
            paths = torch.stack([alpha, before[:, 1:-1], skip]).logsumexp(0)
            new = (paths + log_probs[step].float().gather(1, labels)).masked_fill(~live, -math.inf)
            alpha = torch.where(step < input_lengths[:, None], new, alpha)
        ends = (state == last) | (state == last - 1)
        return -alpha.masked_fill(~ends, -math.inf).logsumexp(1)

    def inputs(steps, target_lengths):
        batch = len(target_lengths)
        log_probs = torch.randn(steps, batch, 16).log_softmax(-1)
        targets = torch.randint(1, 16, (batch, max(target_lengths)))
        return log_probs, targets, torch.full((batch,), steps), torch.tensor(target_lengths)

    return reference, kernel, inputs(32, [8, 8, 8, 8]), inputs(8, [2, 0])


@bug(
    "https://github.com/flashinfer-ai/flashinfer/pull/2889",
    "The flag that turns off renormalising the chosen experts' weights never reaches the kernel.",
)
def router_always_renormalises():
    def reference(logits, top_k, norm_topk_prob=True):
        weights, experts = logits.float().softmax(-1).topk(top_k)
        if norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights, experts

    def route(logits, top_k, normalise=True):
        weights, experts = logits.float().softmax(-1).topk(top_k)
        return weights / (weights.sum(-1, keepdim=True) if normalise else 1), experts

    def kernel(logits, top_k, norm_topk_prob=True, *, faulty):
        assert logits.dim() == 2
        assert 0 < top_k <= logits.shape[1]
        return route(logits, top_k) if faulty else route(logits, top_k, norm_topk_prob)

    example = (torch.randn(32, 64), 4)
    trigger = Call(torch.randn(2, 8), 2, norm_topk_prob=False)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/sgl-project/sglang/issues/35257",
    "Top-k keeps only 2,048 candidates from the threshold's coarse bin, and may drop larger ones.",
)
def topk_crowded_bin():
    def reference(scores, k):
        return scores.argsort(dim=-1, descending=True, stable=True)[:, :k]

    def coarse_bins(row):
        bits = row.half().view(torch.int16).int()
        ordered = torch.where(bits < 0, -(bits & 0x7FFF), bits)
        return ordered.masked_fill(row.isnan(), 0x7FFF) >> 4

    def kernel(scores, k, *, faulty):
        capacity = 2048
        assert scores.dim() == 2
        assert 0 < k <= min(capacity, scores.shape[1])
        out = torch.zeros(len(scores), k, dtype=torch.long)
        for index, row in enumerate(scores):
            bins = coarse_bins(row)
            threshold = bins.topk(k).values[-1]
            above, tied = (bins > threshold).nonzero()[:, 0], (bins == threshold).nonzero()[:, 0]
            if faulty:
                tied = tied[:capacity]
            candidates = torch.cat([above, tied])
            out[index] = candidates[row[candidates].argsort(descending=True, stable=True)[:k]]
        return out

    example = (torch.randn(4, 8192), 512)
    trigger = (1 + torch.rand(1, 4096) / 128, 512)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/JuliaGPU/AcceleratedKernels.jl/issues/127",
    "An exclusive scan is shifted only in its first block, whose last element is never carried.",
)
def exclusive_scan_across_blocks():
    def reference(x, inclusive=True):
        sums = x.float().cumsum(-1)
        return (sums if inclusive else F.pad(sums, (1, 0))[..., :-1]).to(x.dtype)

    def kernel(x, inclusive=True, *, faulty):
        block = 512
        out, carry = x.new_zeros(x.shape), torch.zeros(*x.shape[:-1], 1, dtype=torch.float64)
        for start in range(0, x.shape[-1], block):
            sums = carry + x[..., start : start + block].double().cumsum(-1)
            shift = not inclusive and (start == 0 or not faulty)
            result = torch.cat([carry, sums[..., :-1]], -1) if shift else sums
            out[..., start : start + block] = result.float()
            carry = (result if faulty else sums)[..., -1:]
        return out

    return reference, kernel, (randn(4096),), Call(randn(1024), inclusive=False)


@bug(
    "https://github.com/pytorch/pytorch/issues/11739",
    "The mean of an empty bag of embeddings is 0 / 0 instead of 0.",
)
def empty_embedding_bag():
    def reference(indices, weight, offsets):
        return F.embedding_bag(indices, weight.float(), offsets, mode="mean").to(weight.dtype)

    def kernel(indices, weight, offsets, *, faulty):
        assert indices.dim() == offsets.dim() == 1
        assert weight.dim() == 2
        assert ((indices >= 0) & (indices < len(weight))).all()
        bounds = [*offsets.tolist(), len(indices)]
        assert bounds[0] == 0
        assert bounds == sorted(bounds)
        out = weight.new_zeros(len(offsets), weight.shape[1])
        for bag in range(len(offsets)):
            rows = weight[indices[bounds[bag] : bounds[bag + 1]]].float()
            out[bag] = rows.sum(0) / (len(rows) if faulty else max(len(rows), 1))
        return out

    example = (torch.randint(256, (64,)), randn(256, 64), torch.arange(0, 64, 8))
    trigger = (torch.randint(8, (4,)), randn(8, 4), torch.tensor([0, 2, 2]))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/pull/27731",
    "The sorting backward for many indices gives the padding row a gradient, and may drop another.",
)
def embedding_backward_padding_row():
    def reference(indices, weight, padding_idx=None):
        return F.embedding(indices, weight.float(), padding_idx).to(weight.dtype)

    class Embedding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, indices, weight, padding_idx, faulty):
            ctx.save_for_backward(indices)
            ctx.shape, ctx.padding_idx, ctx.faulty = weight.shape, padding_idx, faulty
            return weight[indices]

        @staticmethod
        def backward(ctx, dy):
            indices = ctx.saved_tensors[0].flatten().long()
            dweight = torch.zeros(ctx.shape)
            dweight.index_add_(0, indices, dy.reshape(-1, ctx.shape[1]).float())
            if ctx.padding_idx is not None:
                rows, counts = indices.unique(return_counts=True)
                segment_starts = counts.cumsum(0) - counts
                compared = segment_starts if ctx.faulty and len(indices) > 768 else rows
                dweight[rows[compared == ctx.padding_idx]] = 0
            return None, dweight.to(dy.dtype), None, None

    def kernel(indices, weight, padding_idx=None, *, faulty):
        rows, _ = weight.shape
        assert ((indices >= 0) & (indices < rows)).all()
        if padding_idx is not None:
            assert -rows <= padding_idx < rows
            padding_idx %= rows
        return Embedding.apply(indices, weight, padding_idx, faulty)

    example = Call(torch.randint(128, (4, 64)), randn(128, 64, grad=True), padding_idx=1)
    trigger = Call(torch.randint(8, (4, 256)), randn(8, 4, grad=True), padding_idx=1)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/NVIDIA/Model-Optimizer/pull/381",
    "Per-channel FP8 fake quantisation gives a channel of zeros an infinite scale, and so NaN.",
)
def fake_quant_zero_channel():
    def reference(x):
        scale = 448 / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12)
        codes = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() / scale).to(x.dtype)

    def kernel(x, *, faulty):
        rows = x.reshape(-1, x.shape[-1]).float()
        amax = rows.abs().amax(1)
        scale = 448 / (amax if faulty else amax.clamp(min=1e-12))
        scale = scale[torch.arange(x.numel()) // x.shape[-1]]
        codes = (rows.flatten() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() / scale).to(x.dtype).view(x.shape)

    pruned = randn(2, 16)
    pruned[1] = 0
    return reference, kernel, (randn(64, 256),), (pruned,)


@bug(
    "https://github.com/intel/llm-scaler/pull/484",
    "Gated GELU forms tanh from an exponential that overflows for gates above about 10.",
)
def gelu_tanh_overflow():
    def reference(x):
        gate, up = x.float().chunk(2, -1)
        return (F.gelu(gate, approximate="tanh") * up).to(x.dtype)

    def kernel(x, *, faulty):
        assert x.shape[-1] % 2 == 0
        half = x.shape[-1] // 2
        gate, up = x[..., :half].float(), x[..., half:].float()
        twice = 2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        power = (twice if faulty else twice.clamp(-30, 30)).exp()
        return (0.5 * gate * (1 + (power - 1) / (power + 1)) * up).to(x.dtype)

    return reference, kernel, (randn(32, 512),), (randn(2, 32) * 16,)


@bug(
    "https://github.com/apache/tvm/issues/19524",
    "A transposed convolution is wrong once output padding adds rows and columns to its result.",
)
def conv_transpose_output_padding():
    def reference(x, weight, stride=2, padding=1, output_padding=0):
        options = {"stride": stride, "padding": padding, "output_padding": output_padding}
        return F.conv_transpose2d(x.float(), weight.float(), **options).to(x.dtype)

    def kernel(x, weight, stride=2, padding=1, output_padding=0, *, faulty):
        batch, channels, height, width = x.shape
        _, filters, taps_y, taps_x = weight.shape
        assert weight.shape[0] == channels
        assert padding >= 0
        assert 0 <= output_padding < stride
        span_y, span_x = (height - 1) * stride + 1, (width - 1) * stride + 1
        full_y, full_x = span_y + taps_y - 1, span_x + taps_x - 1
        acc = torch.zeros(batch, filters, full_y + output_padding, full_x + output_padding)
        for i in range(taps_y):
            for j in range(taps_x):
                part = torch.einsum("bchw,cf->bfhw", x.float(), weight[:, :, i, j].float())
                acc[:, :, i : i + span_y : stride, j : j + span_x : stride] += part
        out_y, out_x = (size - 2 * padding + output_padding for size in (full_y, full_x))
        assert min(out_y, out_x) > 0
        out = acc[:, :, padding : padding + out_y, padding : padding + out_x]
        if faulty:
            inside_y = torch.arange(out_y) < full_y - 2 * padding
            inside_x = torch.arange(out_x) < full_x - 2 * padding
            out = torch.where(inside_y[:, None] & inside_x, out, 0)
        return out.to(x.dtype).contiguous()

    example = (randn(2, 16, 16, 16), randn(16, 8, 4, 4))
    trigger = Call(randn(1, 2, 4, 4), randn(2, 2, 3, 3), output_padding=1)
    return reference, kernel, example, trigger
