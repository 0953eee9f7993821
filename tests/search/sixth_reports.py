"""Twenty reported kernel bugs, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Each keeps the
reported fault and simplifies the kernel around it; block sizes are not always the original's.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn


def _cdiv(a, b):
    return -(-a // b)


def _load(tensor, offsets):
    """What lies at these offsets from the tensor's pointer, or 0 outside its allocation."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    where = offsets + tensor.storage_offset()
    found = tensor.as_strided((size,), (1,), 0)[where.clamp(0, size - 1)]
    return found.masked_fill((where < 0) | (where >= size), 0)


@bug(
    "https://github.com/pie-project/pie/pull/603",
    "A partial rotation takes its frequencies and its pairs from the head's width.",
)
def partial_rope_uses_head_width():
    def reference(x, positions, rotary_dim=None, theta=10000.0):
        dim = x.shape[-1] if rotary_dim is None else rotary_dim
        inv_freq = theta ** (-torch.arange(0, dim, 2).float() / dim)
        angles = positions.float()[:, None, None] * inv_freq
        x1, x2 = x[..., :dim].float().chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)
        return torch.cat([rotated.to(x.dtype), x[..., dim:]], -1)

    def kernel(x, positions, rotary_dim=None, theta=10000.0, *, faulty):
        tokens, _, head_dim = x.shape
        dim = head_dim if rotary_dim is None else rotary_dim
        assert positions.shape == (tokens,)
        assert 0 < dim <= head_dim
        assert dim % 2 == 0
        width = head_dim if faulty else dim
        pair = torch.arange(dim // 2)
        partner = pair + width // 2
        angles = positions.float()[:, None, None] * theta ** (-(2 * pair).float() / width)
        first, second = x[..., pair].float(), x[..., partner].float()
        out = x.clone()
        out[..., pair] = (first * angles.cos() - second * angles.sin()).to(x.dtype)
        out[..., partner] = (second * angles.cos() + first * angles.sin()).to(x.dtype)
        return out

    example = (randn(32, 4, 64), torch.arange(32))
    trigger = Call(randn(4, 1, 16), torch.arange(4), rotary_dim=8)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/sgl-project/sglang/pull/3705",
    "Experts of dropped groups score 0, and so beat kept experts whose biased score is negative.",
)
def dropped_groups_score_zero():
    def reference(logits, bias, topk, num_groups, topk_groups):
        scores = logits.float().sigmoid()
        choice = (scores + bias.float()).unflatten(-1, (num_groups, -1))
        group_scores = choice.topk(2, -1).values.sum(-1)
        kept = torch.zeros_like(group_scores, dtype=torch.bool)
        kept.scatter_(-1, group_scores.topk(topk_groups, -1).indices, True)
        ids = choice.masked_fill(~kept[..., None], -math.inf).flatten(-2).topk(topk, -1).indices
        weights = scores.gather(-1, ids)
        return weights / weights.sum(-1, keepdim=True), ids

    def kernel(logits, bias, topk, num_groups, topk_groups, *, faulty):
        tokens, experts = logits.shape
        assert bias.shape == (experts,)
        assert experts % num_groups == 0
        per_group = experts // num_groups
        assert topk <= topk_groups * per_group
        scores = logits.float().sigmoid()
        choice = scores + bias.float()
        group_scores = choice.reshape(tokens, num_groups, per_group).topk(2, -1).values.sum(-1)
        best_groups = group_scores.topk(topk_groups, -1).indices
        group_of_lane = torch.arange(experts) // per_group
        live = (group_of_lane[None, :, None] == best_groups[:, None, :]).any(-1)
        ids = torch.where(live, choice, 0.0 if faulty else -math.inf).topk(topk, -1).indices
        weights = scores.gather(-1, ids)
        return weights / weights.sum(-1, keepdim=True), ids

    example = (randn(16, 64), torch.rand(64), 4, 8, 4)
    trigger = (randn(4, 16), torch.rand(16) - 3, 2, 4, 2)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/microsoft/onnxruntime/issues/29637",
    "A dilated pooling window that starts in the padding is moved to 0, off its own taps.",
)
def dilated_pool_clamps_window_start():
    def reference(x, kernel_size, stride=1, padding=0, dilation=1):
        return F.max_pool1d(x.float(), kernel_size, stride, padding, dilation).to(x.dtype)

    def kernel(x, kernel_size, stride=1, padding=0, dilation=1, *, faulty):
        assert min(kernel_size, stride, dilation) > 0
        assert 0 <= padding <= kernel_size // 2
        length, span = x.shape[-1], (kernel_size - 1) * dilation + 1
        start = torch.arange((length + 2 * padding - span) // stride + 1) * stride - padding
        end = (start + span).clamp(max=length)
        start = torch.where(start < 0, 0 if faulty else start % dilation, start)
        best = torch.full((*x.shape[:-1], len(start)), -math.inf)
        for tap in range(kernel_size):
            at = start + tap * dilation
            value = x[..., at.clamp(max=length - 1)].float()
            best = torch.maximum(best, value.masked_fill(at >= end, -math.inf))
        return best.to(x.dtype)

    example = Call(randn(2, 8, 64), 3, stride=2, padding=1)
    signal = torch.tensor([[[1, 9, 2, 8, 3, 7, 4, 6, 5]]], dtype=torch.bfloat16)
    return reference, kernel, example, Call(signal, 2, padding=1, dilation=2)


@bug(
    "https://github.com/vllm-project/vllm/pull/37329",
    "A group size of -1, for one scale a channel, goes into the scales' offset as it is.",
)
def channelwise_group_size_steps_backwards():
    def reference(x, qweight, scales, group_size):
        if group_size == -1:
            group_size = qweight.shape[0]
        weight = qweight.float() * scales.float().repeat_interleave(group_size, 0)
        return (x.float() @ weight).to(x.dtype)

    def kernel(x, qweight, scales, group_size, *, faulty):
        (rows, depth), columns, block = x.shape, qweight.shape[1], 32
        assert group_size == -1 or group_size % block == 0
        size = depth if group_size == -1 else group_size
        assert qweight.shape == (depth, columns)
        assert depth % size == 0
        assert scales.shape == (depth // size, columns)
        scales, total = scales.contiguous(), torch.zeros(rows, columns)
        for k in range(0, depth, block):
            group = k // (group_size if faulty else size)
            scale = _load(scales, group * columns + torch.arange(columns)).float()
            total += x[:, k : k + block].float() @ (qweight[k : k + block].float() * scale)
        return total.to(x.dtype)

    def inputs(rows, depth, columns, groups):
        qweight = torch.randint(-128, 128, (depth, columns), dtype=torch.int8)
        return randn(rows, depth), qweight, (torch.rand(groups, columns) / 64).bfloat16()

    return reference, kernel, (*inputs(16, 256, 64, 2), 128), (*inputs(2, 64, 8, 1), -1)


@bug(
    "https://github.com/flashinfer-ai/flashinfer/issues/5339",
    "With row indices, min-p is looked up by the output's position and not by the sampled row.",
)
def min_p_of_the_output_position():
    # Both return the distribution that the sampler would draw from.
    def reference(probs, min_p, indices=None):
        kept = probs * (probs >= min_p[:, None] * probs.amax(-1, keepdim=True))
        kept = kept / kept.sum(-1, keepdim=True)
        return kept if indices is None else kept[indices]

    def kernel(probs, min_p, indices=None, *, faulty):
        batch, _ = probs.shape
        assert min_p.shape == (batch,)
        rows = torch.arange(batch) if indices is None else indices
        assert rows.ndim == 1
        assert rows.dtype in (torch.int32, torch.int64)
        program = torch.arange(len(rows))
        fraction = _load(min_p.contiguous(), program) if faulty else min_p[rows]
        row = probs[rows]
        kept = row * (row >= fraction[:, None] * row.amax(-1, keepdim=True))
        return kept / kept.sum(-1, keepdim=True)

    example = (torch.randn(8, 256).softmax(-1), torch.rand(8) / 4)
    probs, min_p = torch.randn(3, 8).softmax(-1), torch.tensor([0.9, 0.9, 0.05])
    return reference, kernel, example, (probs, min_p, torch.tensor([2, 2, 2]))


@bug(
    "https://github.com/ModelTC/LightLLM/issues/1467",
    "RMSNorm follows the column stride while it sums squares, but not while it normalises.",
)
def second_pass_forgets_column_stride():
    def reference(x, weight, eps=1e-6):
        rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        return (x.float() * rstd * weight.float()).to(x.dtype)

    def kernel(x, weight, eps=1e-6, *, faulty):
        width = x.shape[-1]
        assert weight.shape == (width,)
        flat = x.view(-1, width)
        start = torch.arange(len(flat))[:, None] * flat.stride(0)
        blocks = torch.arange(width).split(1024)
        squares = torch.zeros(len(flat), 1)
        for cols in blocks:
            part = _load(flat, start + cols * flat.stride(1)).float()
            squares += part.square().sum(-1, keepdim=True)
        rstd, out = torch.rsqrt(squares / width + eps), torch.empty(flat.shape)
        for cols in blocks:
            part = _load(flat, start + cols * (1 if faulty else flat.stride(1))).float()
            out[:, cols] = part * rstd * weight[cols].float()
        return out.to(x.dtype).view(x.shape)

    return reference, kernel, (randn(16, 256), randn(256)), (randn(8, 4).T, randn(8))


@bug(
    "https://github.com/tracel-ai/burn/issues/5195",
    "scatter_nd finds an update by the first stride alone, though updates span several axes.",
)
def scatter_nd_has_one_batch_axis():
    def reference(data, indices, values):
        out = data.float().index_put(indices.unbind(-1), values.float(), accumulate=True)
        return out.to(data.dtype)

    def kernel(data, indices, values, *, faulty):
        *batch, depth = indices.shape
        outer, inner = data.shape[:depth], data.shape[depth:]
        assert batch
        assert 0 < depth <= data.ndim
        assert indices.dtype in (torch.int32, torch.int64)
        assert values.shape == (*batch, *inner)
        values, width = values.contiguous(), math.prod(inner)
        target = torch.zeros(math.prod(batch), dtype=torch.int64)
        for index, size in zip(indices.reshape(-1, depth).T, outer, strict=True):
            assert ((index >= -size) & (index < size)).all()
            target = target * size + index % size
        step = math.prod(values.shape[1:]) if faulty else width
        updates = _load(values, torch.arange(len(target))[:, None] * step + torch.arange(width))
        out = data.float().reshape(math.prod(outer), width).index_add(0, target, updates.float())
        return out.view(data.shape).to(data.dtype)

    example = (randn(16, 8, 32), torch.randint(0, 8, (16, 2)), randn(16, 32))
    trigger = (randn(4, 4, 2), torch.randint(0, 4, (2, 3, 2)), randn(2, 3, 2))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/LMCache/LMCache/pull/3092",
    "The query's head number indexes keys and values, even where they have fewer heads.",
)
def query_head_indexes_kv():
    def reference(q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).float() for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) / math.sqrt(q.shape[-1])
        future = torch.ones(len(q), len(k), dtype=torch.bool).triu(1)
        probs = scores.masked_fill(future, -math.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", probs, v).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        (tokens, heads, dim), kv_heads = q.shape, k.shape[1]
        assert k.shape == v.shape == (tokens, kv_heads, dim)
        assert heads % kv_heads == 0
        k, v, out = k.contiguous(), v.contiguous(), torch.empty(q.shape)
        token = torch.arange(tokens)
        for head in range(heads):
            kv_head = head if faulty else head // (heads // kv_heads)
            offsets = (token[:, None] * kv_heads + kv_head) * dim + torch.arange(dim)
            scores = q[:, head].float() @ _load(k, offsets).float().T / math.sqrt(dim)
            scores = torch.where(token[:, None] >= token, scores, -math.inf)
            out[:, head] = scores.softmax(-1) @ _load(v, offsets).float()
        return out.to(q.dtype)

    example = (randn(64, 4, 32), randn(64, 4, 32), randn(64, 4, 32))
    return reference, kernel, example, (randn(4, 4, 8), randn(4, 2, 8), randn(4, 2, 8))


@bug(
    "https://github.com/state-spaces/mamba/pull/547",
    "The backward of a grouped, gated RMSNorm is not told the group size, and takes the whole row.",
)
def norm_backward_loses_group_size():
    def reference(x, z, weight, group_size=None, eps=1e-5):
        gated = (x.float() * F.silu(z.float())).unflatten(-1, (-1, group_size or x.shape[-1]))
        normed = gated * torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)
        return (normed.flatten(-2) * weight.float()).to(x.dtype)

    class GatedNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, z, weight, size, eps, faulty):
            gated = (x.float() * F.silu(z.float())).reshape(len(x), -1, size)
            rstd = torch.rsqrt(gated.square().mean(-1, keepdim=True) + eps)
            ctx.save_for_backward(x, z, weight, rstd)
            ctx.size = x.shape[1] if faulty else size
            return ((gated * rstd).reshape(x.shape) * weight.float()).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            *inputs, rstd = ctx.saved_tensors
            x, z, weight, dy = (each.float() for each in (*inputs, dy))
            grouped = (len(x), x.shape[1] // ctx.size, ctx.size)
            rstd, gate = rstd[:, : grouped[1]], z.sigmoid()
            normed, wdy = (x * z * gate).reshape(grouped) * rstd, (dy * weight).reshape(grouped)
            dgated = (wdy - normed * (normed * wdy).mean(-1, keepdim=True)) * rstd
            dgated = dgated.reshape(x.shape)
            dx, dz = dgated * z * gate, dgated * x * gate * (1 + z * (1 - gate))
            dweight = (dy * normed.reshape(x.shape)).sum(0)
            found = zip((dx, dz, dweight), inputs, strict=True)
            return *(grad.to(like.dtype) for grad, like in found), None, None, None

    def kernel(x, z, weight, group_size=None, eps=1e-5, *, faulty):
        width = x.shape[-1]
        size = group_size or width
        assert z.shape == x.shape
        assert weight.shape == (width,)
        assert size > 0
        assert width % size == 0
        rows = x.reshape(-1, width), z.reshape(-1, width)
        return GatedNorm.apply(*rows, weight, size, eps, faulty).view(x.shape)

    def inputs(rows, width):
        return [randn(*shape, grad=True) for shape in ((rows, width), (rows, width), (width,))]

    return reference, kernel, inputs(16, 256), Call(*inputs(4, 16), group_size=8)


@bug(
    "https://github.com/BobMcDear/attorch/issues/18",
    "With many narrow rows, the last, partial block has no place among the weight's partial sums.",
)
def weight_gradient_drops_last_block():
    def reference(x, weight, eps=1e-5):
        rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        return (x.float() * rstd * weight.float()).to(x.dtype)

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps, faulty):
            rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
            ctx.save_for_backward(x, weight, rstd)
            ctx.faulty = faulty
            return (x.float() * rstd * weight.float()).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, weight, rstd = ctx.saved_tensors
            rows, width = x.shape
            block = min(1 << max(rows // 1024 - 1, 0).bit_length(), 128) if width < 64 else 1
            programs = _cdiv(rows, block)
            normed, wdy = x.float() * rstd, dy.float() * weight.float()
            dx = (wdy - normed * (normed * wdy).mean(-1, keepdim=True)) * rstd
            terms = F.pad(dy.float() * normed, (0, 0, 0, programs * block - rows))
            partial = terms.reshape(programs, block, width).sum(1)
            allocated = rows // block if ctx.faulty else programs
            return dx.to(x.dtype), partial[:allocated].sum(0).to(weight.dtype), None, None

    def kernel(x, weight, eps=1e-5, *, faulty):
        assert weight.shape == x.shape[-1:]
        return Norm.apply(x.reshape(-1, x.shape[-1]), weight, eps, faulty).view(x.shape)

    example = (randn(64, 128, grad=True), randn(128, grad=True))
    return reference, kernel, example, (randn(5127, 32, grad=True), randn(32, grad=True))


@bug(
    "https://github.com/ROCm/aiter/issues/4288",
    "Per-token quantisation gives a row of zeros the scale 0, and divides by it.",
)
def zero_row_has_zero_scale():
    def reference(x):
        scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (x.float() / scale).to(torch.float8_e4m3fn), scale

    def kernel(x, *, faulty):
        _, width = x.shape
        lanes = F.pad(x.float(), (0, (1 << (width - 1).bit_length()) - width))
        largest = lanes.abs().amax(-1, keepdim=True)
        scale = (largest if faulty else largest.clamp(min=1e-10)) / 448
        return (lanes / scale)[:, :width].to(torch.float8_e4m3fn), scale

    padded = torch.cat([randn(1, 16), torch.zeros(1, 16, dtype=torch.bfloat16)])
    return reference, kernel, (randn(16, 256),), (padded,)


@bug(
    "https://github.com/open-lm-engine/accelerated-model-architectures/pull/436",
    "Fused SGD takes every step for the first, and so never applies its dampening.",
)
def every_step_is_the_first():
    def reference(param, grad, buffer, lr, momentum=0.9, dampening=0.0, weight_decay=0.0):
        step = grad + weight_decay * param
        if buffer is not None:
            step = momentum * buffer + (1 - dampening) * step
        return param - lr * step, step

    def kernel(param, grad, buffer, lr, momentum=0.9, dampening=0.0, weight_decay=0.0, *, faulty):
        is_first_step = faulty or buffer is None
        buffer = torch.zeros_like(param) if buffer is None else buffer
        assert param.shape == grad.shape == buffer.shape
        assert param.dtype == grad.dtype == buffer.dtype == torch.float32
        new_param, new_buffer = torch.empty(param.numel()), torch.empty(param.numel())
        flat = [each.flatten() for each in (param, grad, buffer)]
        for start in range(0, param.numel(), 4096):
            block = slice(start, start + 4096)
            p, g, m = (each[block] for each in flat)
            g = g + weight_decay * p
            m = momentum * m + (g if is_first_step else (1 - dampening) * g)
            new_param[block], new_buffer[block] = p - lr * m, m
        return new_param.view(param.shape), new_buffer.view(param.shape)

    example = Call(*(torch.randn(64, 64) for _ in range(3)), lr=0.01)
    trigger = Call(*(torch.randn(8) for _ in range(3)), lr=0.01, dampening=0.5)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/93630",
    "Among equal maxima, argmax returns a later index in place of the first.",
)
def argmax_breaks_ties_late():
    def reference(x, dim=0):
        return x.argmax(dim)

    def kernel(x, dim=0, *, faulty):
        x, block = x.movedim(dim, -1), 64
        length = x.shape[-1]
        assert length > 0
        assert x.dtype in (torch.bfloat16, torch.float16, torch.float32)
        best = x.float().amax(-1, keepdim=True)
        found = torch.full(x.shape[:-1], -1 if faulty else length)
        for lanes in torch.arange(length).split(block):
            part = x[..., lanes].float()
            hit = (part == best) | part.isnan()
            if faulty:
                found = torch.maximum(found, torch.where(hit, lanes, -1).amax(-1))
            else:
                found = torch.minimum(found, torch.where(hit, lanes, length).amin(-1))
        return found

    tied = torch.tensor([[3, 2], [4, 2], [1, 1], [4, 2]], dtype=torch.bfloat16)
    return reference, kernel, (randn(16, 16),), (tied,)


@bug(
    "https://github.com/ggml-org/llama.cpp/issues/10683",
    "A softmax with ALiBi counts heads on through the batch, and so takes the wrong slopes.",
)
def alibi_head_runs_through_batch():
    def reference(x, mask, scale=1.0, max_bias=0.0):
        heads = x.shape[1]
        slopes = torch.ones(heads)
        if max_bias > 0:
            n = 2 ** math.floor(math.log2(heads))
            powers = [h + 1 if h < n else h - n + 0.5 for h in range(heads)]
            slopes = 2 ** (-max_bias / n * torch.tensor(powers))
        return (x.float() * scale + slopes[:, None, None] * mask.float()).softmax(-1).to(x.dtype)

    def kernel(x, mask, scale=1.0, max_bias=0.0, *, faulty):
        batch, heads, queries, keys = x.shape
        assert mask.shape == (queries, keys)
        row = torch.arange(batch * heads * queries)
        count = batch * heads if faulty else heads
        head, n = row // queries % count, 1 << (count.bit_length() - 1)
        slope = torch.ones(len(row))
        if max_bias > 0:
            slope = 2 ** (-max_bias / n * torch.where(head < n, head + 1, head - n + 0.5))
        scores = x.reshape(-1, keys).float() * scale + slope[:, None] * mask[row % queries].float()
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(x.dtype).view(x.shape)

    example = Call(randn(2, 4, 16, 64), randn(16, 64), scale=0.125)
    trigger = Call(randn(2, 4, 4, 8), randn(4, 8), scale=0.125, max_bias=8.0)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ggml-org/llama.cpp/pull/8311",
    "Stream-K rounds its cuts as if the depth were a multiple of 128, and sums some blocks twice.",
)
def stream_k_cuts_inside_an_iteration():
    def reference(x, qweight, scales):
        weight = qweight.float() * scales.float().repeat_interleave(32, 1)
        return (x.float() @ weight.T).to(x.dtype)

    def kernel(x, qweight, scales, *, faulty):
        (rows, depth), columns = x.shape, len(qweight)
        blocks, per_iteration, tile, programs = depth // 32, 4, 32, 8
        assert depth % 32 == 0
        assert qweight.shape == (columns, depth)
        assert scales.shape == (columns, blocks)
        work = _cdiv(columns, tile) * blocks
        cuts = [program * work // programs for program in range(programs + 1)]
        cuts = [cut - (cut if faulty else cut % blocks) % per_iteration for cut in cuts]
        total = torch.zeros(rows, columns)
        for at, stop in itertools.pairwise(cuts):
            while at < stop:
                number, first = divmod(at, blocks)
                last = min(blocks, first + stop - at)
                cols = slice(number * tile, (number + 1) * tile)
                for block in range(first, last, per_iteration):
                    ks = slice(32 * block, 32 * (block + per_iteration))
                    scale = scales[cols, block : block + per_iteration].float()
                    weight = qweight[cols, ks].float() * scale.repeat_interleave(32, 1)
                    total[:, cols] += x[:, ks].float() @ weight.T
                at += last - first
        return total.to(x.dtype)

    def inputs(rows, depth, columns):
        qweight = torch.randint(-127, 128, (columns, depth), dtype=torch.int8)
        return randn(rows, depth), qweight, (torch.rand(columns, depth // 32) / 64).bfloat16()

    return reference, kernel, inputs(16, 256, 64), inputs(2, 192, 64)


@bug(
    "https://github.com/flashinfer-ai/flashinfer/pull/1178",
    "An online softmax turns a row to NaN when one of its blocks holds nothing but -inf.",
)
def softmax_block_of_masked_logits():
    def reference(logits, temperature=1.0):
        return (logits.float() / temperature).softmax(-1).to(logits.dtype)

    def kernel(logits, temperature=1.0, *, faulty):
        rows, _ = logits.shape
        scaled = logits.float() / temperature
        top, total = torch.full((rows, 1), -math.inf), torch.zeros(rows, 1)
        for block in scaled.split(1024, -1):
            block_top = block.amax(-1, keepdim=True)
            block_total = (block - block_top).exp().sum(-1, keepdim=True)
            new_top = torch.maximum(top, block_top)
            merged = total * (top - new_top).exp() + block_total * (block_top - new_top).exp()
            total = merged if faulty else torch.where(block_top == -math.inf, total, merged)
            top = new_top
        return ((scaled - top).exp() / total).to(logits.dtype)

    masked = randn(1, 2048)
    masked[:, 50:] = -math.inf
    return reference, kernel, (randn(4, 4096),), (masked,)


@bug(
    "https://github.com/vllm-project/vllm/pull/55109",
    "A cache gather takes the block table's width for its row stride, wrongly for a narrowed view.",
)
def block_table_width_for_stride():
    def reference(cache, block_table, seq_lens):
        out = cache.new_zeros(len(seq_lens), block_table.shape[1] * cache.shape[1], cache.shape[2])
        for i, length in enumerate(seq_lens.tolist()):
            out[i, :length] = cache[block_table[i]].flatten(0, 1)[:length]
        return out

    def kernel(cache, block_table, seq_lens, *, faulty):
        (_, page, dim), (batch, width) = cache.shape, block_table.shape
        assert seq_lens.shape == (batch,)
        assert (seq_lens >= 0).all()
        assert width == 1 or block_table.stride(1) == 1
        out = cache.new_zeros(batch, width * page, dim)
        row_stride = width if faulty else block_table.stride(0)
        for request in range(batch):
            token = torch.arange(min(int(seq_lens[request]), width * page))
            physical = _load(block_table, request * row_stride + token // page)
            out[request, token] = cache[physical, token % page]
        return out

    table = torch.randperm(32).int().view(4, 8)
    example = (randn(32, 16, 64), table, torch.randint(1, 129, (4,), dtype=torch.int32))
    narrowed = torch.randperm(8).int().view(2, 4)[:, :2]
    trigger = (randn(8, 4, 8), narrowed, torch.tensor([8, 6], dtype=torch.int32))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/5218",
    "With aligned corners, a steep upsampling's backward scans too few outputs for each input.",
)
def upsample_backward_window_too_short():
    def reference(x, size, align_corners=False):
        out = F.interpolate(x.float(), size=size, mode="linear", align_corners=align_corners)
        return out.to(x.dtype)

    def taps(width, size, align_corners):
        at = torch.arange(size).float()
        if align_corners:
            source = at * ((width - 1) / max(size - 1, 1))
        else:
            source = ((at + 0.5) * (width / size) - 0.5).clamp(min=0)
        left = source.long().clamp(max=width - 1)
        share = (source - left).clamp(0, 1)
        return (left, 1 - share), ((left + 1).clamp(max=width - 1), share)

    class Upsample(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, size, align_corners, faulty):
            ctx.options = x.shape[-1], size, align_corners, faulty
            found = taps(x.shape[-1], size, align_corners)
            return sum(x[..., index].float() * share for index, share in found).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            width, size, align_corners, faulty = ctx.options
            stretch = (size - 1) / max(width - 1, 1) if align_corners else size / width
            reach = math.ceil(size / width if faulty else stretch) + 2
            dx = torch.zeros(*dy.shape[:-1], width)
            for index, share in taps(width, size, align_corners):
                centre = index * stretch if align_corners else (index + 0.5) * stretch - 0.5
                scanned = (torch.arange(size) - centre.floor()).abs() <= reach
                dx.index_add_(-1, index, torch.where(scanned, dy.float() * share, 0))
            return dx.to(dy.dtype), None, None, None

    def kernel(x, size, align_corners=False, *, faulty):
        assert x.ndim == 3
        assert size > 0
        return Upsample.apply(x, size, align_corners, faulty)

    example = (randn(2, 4, 32, grad=True), 64)
    trigger = Call(randn(1, 2, 2, grad=True), 16, align_corners=True)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/NVIDIA/TensorRT-LLM/issues/17477",
    "In a row with no key to attend to, each masked score equals the maximum and gets weight 1.",
)
def masked_row_attends_to_everything():
    def reference(q, k, v, key_mask):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        hidden = ~key_mask[:, None, None, :]
        probs = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
        return (probs @ v.float()).to(q.dtype)

    def kernel(q, k, v, key_mask, *, faulty):
        (batch, heads, queries, dim), keys = q.shape, k.shape[2]
        assert k.shape == v.shape == (batch, heads, keys, dim)
        assert key_mask.shape == (batch, keys)
        lowest = torch.finfo(torch.float32).min
        top = torch.full((batch, heads, queries, 1), lowest)
        total, out = torch.zeros_like(top), torch.zeros(q.shape)
        for start in range(0, keys, 64):
            block = slice(start, start + 64)
            scores = q.float() @ k[:, :, block].float().mT / math.sqrt(dim)
            scores = torch.where(key_mask[:, None, None, block], scores, lowest)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            shift = new_top if faulty else torch.where(new_top == lowest, 0, new_top)
            weights, decay = (scores - shift).exp(), (top - new_top).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out, top = out * decay + weights @ v[:, :, block].float(), new_top
        return (out / torch.where(total == 0, 1, total)).to(q.dtype)

    def inputs(heads, tokens, dim, lengths):
        key_mask = torch.arange(tokens) < torch.tensor(lengths)[:, None]
        return *(randn(len(lengths), heads, tokens, dim) for _ in range(3)), key_mask

    return reference, kernel, inputs(2, 128, 32, [128, 96]), inputs(1, 4, 8, [4, 0])


@bug(
    "https://github.com/ggml-org/ggml/pull/993",
    "The 1-D im2col reads its batch size from the 2-D layout's axis, and does one sample only.",
)
def im2col_1d_batch_from_wrong_axis():
    def reference(x, weight, stride=1, padding=0, dilation=1):
        return F.conv1d(x.float(), weight.float(), None, stride, padding, dilation).to(x.dtype)

    def kernel(x, weight, stride=1, padding=0, dilation=1, *, faulty):
        (batch, channels, length), (filters, _, taps) = x.shape, weight.shape
        assert weight.shape[1] == channels
        assert min(stride, dilation, padding + 1) > 0
        positions = (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        at = torch.arange(positions)[:, None] * stride + torch.arange(taps) * dilation - padding
        outside = (at < 0) | (at >= length)
        columns = torch.zeros(batch, positions, channels, taps)
        extents = (length, channels, batch, 1)  # innermost first, always four
        samples = extents[3 if faulty else 2]
        patches = x[:samples, :, at.clamp(0, length - 1)].float().masked_fill(outside, 0)
        columns[:samples] = patches.transpose(1, 2)
        return (weight.float().reshape(filters, -1) @ columns.flatten(2).mT).to(x.dtype)

    example = Call(randn(1, 16, 64), randn(32, 16, 3), padding=1)
    return reference, kernel, example, Call(randn(2, 2, 8), randn(2, 2, 3), padding=1)
