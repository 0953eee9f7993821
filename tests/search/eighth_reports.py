"""Twenty reported kernel bugs, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Some reports are
review comments on a pull request. Where a report gives the symptom alone, the mechanism is a
plausible one that has that symptom. Memory that a faulty kernel leaves unwritten holds zeros.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn


def cdiv(a, b):
    return -(-a // b)


def tile(rows, stride, columns):
    """The offsets of rows that start `stride` apart and have adjacent columns."""
    return torch.arange(rows)[:, None] * stride + torch.arange(columns)


def load(tensor, offsets):
    """A read through the tensor's pointer, which stays inside the allocation."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = tensor.as_strided((size,), (1,), 0)
    return memory[(tensor.storage_offset() + offsets).clamp(max=size - 1)].float()


def rotary_cache(length, rotary_dim):
    frequencies = 10000.0 ** (-torch.arange(0, rotary_dim, 2) / rotary_dim)
    angles = torch.outer(torch.arange(length), frequencies)
    return torch.cat([angles.cos(), angles.sin()], -1)


@bug(
    "https://github.com/verl-project/verl/issues/2899",
    "The padding of the last vocabulary block enters the log-sum-exp as logits of zero.",
)
def linear_log_probs():
    def reference(hidden, weight, labels, temperature=1.0):
        logits = hidden.float() @ weight.float().T / temperature
        return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]

    def kernel(hidden, weight, labels, temperature=1.0, *, faulty):
        assert hidden.dim() == weight.dim() == 2
        assert labels.shape == hidden.shape[:1]
        vocab, block = len(weight), 256
        blocks = cdiv(vocab, block)
        logits = hidden.float() @ weight.float().T / temperature
        picked = logits.gather(1, labels[:, None])[:, 0]
        logits = F.pad(logits, (0, blocks * block - vocab), value=0.0 if faulty else -math.inf)
        tiles = logits.view(len(hidden), blocks, block)
        top = tiles.amax(2).amax(1)
        total = (tiles - top[:, None, None]).exp().sum(2).sum(1)
        return picked - top - total.log()

    def inputs(vocab):
        return randn(16, 64), randn(vocab, 64) / 8, torch.randint(vocab, (16,))

    return reference, kernel, inputs(1024), inputs(384)


@bug(
    "https://github.com/ROCm/aiter/pull/3158",
    "The backward pass of attention ignores the sliding window that the forward pass applied.",
)
def windowed_attention_backward():
    def reference(q, k, v, window=None):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        distance = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        hidden = distance < 0
        if window is not None:
            hidden |= distance >= window
        return (scores.masked_fill(hidden, -math.inf).softmax(-1) @ v.float()).to(q.dtype)

    def masked_scores(q, k, window):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        rows, columns = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        seen = columns <= rows
        if window is not None:
            seen &= columns > rows - window
        return torch.where(seen, scores, -math.inf)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, window, backward_window):
            scores = masked_scores(q, k, window)
            top = scores.amax(-1, keepdim=True)
            weights = (scores - top).exp()
            total = weights.sum(-1, keepdim=True)
            ctx.save_for_backward(q, k, v, top, total)
            ctx.window = backward_window
            return weights / total @ v

        @staticmethod
        def backward(ctx, grad):
            q, k, v, top, total = ctx.saved_tensors
            p = (masked_scores(q, k, ctx.window) - top).exp() / total
            dp = grad @ v.mT
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) / math.sqrt(q.shape[-1])
            return ds @ k, ds.mT @ q, p.mT @ grad, None, None

    def kernel(q, k, v, window=None, *, faulty):
        assert q.shape == k.shape == v.shape
        assert window is None or window >= 1
        backward_window = None if faulty else window
        return Attention.apply(q.float(), k.float(), v.float(), window, backward_window).to(q.dtype)

    def inputs(length):
        return tuple(randn(2, 4, length, 32, grad=True) for _ in range(3))

    return reference, kernel, inputs(64), Call(*inputs(16), window=4)


@bug(
    "https://github.com/vllm-project/vllm/pull/40792",
    "A block of 16 query heads straddles two KV heads when a larger group is no multiple of 16.",
)
def grouped_decode():
    def reference(q, k, v):
        group = q.shape[1] // k.shape[1]
        k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
        scores = torch.einsum("bhd,bhsd->bhs", q.float(), k) / math.sqrt(q.shape[-1])
        return torch.einsum("bhs,bhsd->bhd", scores.softmax(-1), v).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        batch, heads, dim = q.shape
        assert k.shape == v.shape == (batch, k.shape[1], k.shape[2], dim)
        assert heads % k.shape[1] == 0
        group = heads // k.shape[1]
        block = min(16, group)
        per_group = cdiv(group, block)
        out = torch.zeros(q.shape)
        for program in range(k.shape[1] * per_group):
            kv_head = program // per_group
            if faulty:
                first, limit = program * block, heads
            else:
                first, limit = kv_head * group + program % per_group * block, (kv_head + 1) * group
            own = slice(first, min(first + block, limit))
            scores = q[:, own].float() @ k[:, kv_head].float().mT / math.sqrt(dim)
            out[:, own] = scores.softmax(-1) @ v[:, kv_head].float()
        return out.to(q.dtype)

    example = randn(4, 16, 64), randn(4, 4, 128, 64), randn(4, 4, 128, 64)
    trigger = randn(1, 48, 16), randn(1, 2, 8, 16), randn(1, 2, 8, 16)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/triton-lang/triton/issues/621",
    "The launcher fixes the head dimension at 64, so wider heads use their first 64 columns.",
)
def attention_head_dim():
    def reference(q, k, v, sm_scale):
        scores = q.float() @ k.float().mT * sm_scale
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return (scores.masked_fill(future, -math.inf).softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, sm_scale, *, faulty):
        assert q.shape == k.shape == v.shape
        batch, heads, length, dim = q.shape
        width = 64 if faulty else dim
        offsets = tile(batch * heads * length, dim, width).view(batch, heads, length, width)
        queries, keys, values = (load(x.contiguous(), offsets) for x in (q, k, v))
        out = torch.zeros(q.shape)
        for first in range(0, length, 128):
            rows = torch.arange(first, min(first + 128, length))
            scores = queries[:, :, rows] @ keys.mT * sm_scale
            scores = torch.where(torch.arange(length) <= rows[:, None], scores, -math.inf)
            out[:, :, first : first + 128, :width] = (scores.softmax(-1) @ values)[..., :dim]
        return out.to(q.dtype)

    def inputs(*shape):
        return randn(*shape), randn(*shape), randn(*shape), 0.125

    return reference, kernel, inputs(2, 2, 128, 64), inputs(1, 1, 16, 128)


@bug(
    "https://github.com/PaddlePaddle/Paddle/pull/43722",
    "A cumulative sum does not launch when its lines exceed the 65,535 of a grid's second axis.",
)
def cumsum_grid():
    def reference(x, dim=0):
        return x.float().cumsum(dim).to(x.dtype)

    def kernel(x, dim=0, *, faulty):
        assert x.dim() > 0
        moved = x.movedim(dim, -1)
        lines = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1]).float()
        launches = not faulty or len(lines) <= 65535
        out = lines.cumsum(1) if launches else torch.zeros_like(lines)
        return out.reshape(moved.shape).movedim(-1, dim).to(x.dtype)

    return reference, kernel, (randn(8, 32, 64),), (randn(2, 256, 256),)


@bug(
    "https://github.com/unslothai/unsloth/pull/10675",
    "LayerNorm takes the stride of the rows but reads the columns as if they were adjacent.",
)
def layer_norm_columns():
    def reference(x, weight, bias, eps=1e-5):
        return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)

    def kernel(x, weight, bias, eps=1e-5, *, faulty):
        width = x.shape[-1]
        assert weight.shape == bias.shape == (width,)
        rows = x.reshape(-1, width)
        if not faulty:
            rows = rows.contiguous()
        values = load(rows, tile(len(rows), rows.stride(0), width))
        centred = values - values.mean(1, keepdim=True)
        inverse = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
        return (centred * inverse * weight.float() + bias.float()).view(x.shape).to(x.dtype)

    example = randn(2, 16, 256), randn(256), randn(256)
    trigger = randn(2, 4, 32)[..., ::2], randn(16), randn(16)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/38839",
    "Log-softmax adds the log of the sum to the maximum first, and a large maximum swallows it.",
)
def log_softmax_offset():
    def reference(x, dim=-1):
        return x.float().log_softmax(dim).to(x.dtype)

    def kernel(x, dim=-1, *, faulty):
        values = x.float()
        top = values.amax(dim, keepdim=True)
        log_total = (values - top).exp().sum(dim, keepdim=True).log()
        return (values - (top + log_total) if faulty else values - top - log_total).to(x.dtype)

    return reference, kernel, (randn(32, 256),), (randn(4, 4) - 1e7,)


@bug(
    "https://github.com/rusty1s/pytorch_scatter/issues/24",
    "A scattered maximum starts from zero, so a group of negative values gives zero.",
)
def scatter_max_start():
    def reference(src, index, dim_size):
        out = src.new_zeros(dim_size, src.shape[1])
        return out.scatter_reduce(0, index[:, None].expand_as(src), src, "amax", include_self=False)

    def kernel(src, index, dim_size, *, faulty):
        assert src.dim() == 2
        assert index.shape == src.shape[:1]
        assert ((index >= 0) & (index < dim_size)).all()
        out = torch.full((dim_size, src.shape[1]), 0.0 if faulty else -math.inf)
        for rows, targets in zip(src.float().split(1024), index.split(1024), strict=True):
            out = out.scatter_reduce(0, targets[:, None].expand_as(rows), rows, "amax")
        touched = torch.bincount(index, minlength=dim_size) > 0
        return torch.where(touched[:, None], out, 0.0).to(src.dtype)

    example = randn(256, 16), torch.randint(8, (256,)), 8
    trigger = -randn(4, 2).abs(), torch.tensor([0, 1, 0, 1]), 2
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/38985",
    "When nearest resizing shrinks, the gradient goes to a cell's last pixel and not its first.",
)
def nearest_backward():
    def reference(x, size):
        return F.interpolate(x.float(), size=size, mode="nearest").to(x.dtype)

    def sources(before, after):
        scale = torch.tensor(float(before)) / after
        return (torch.arange(after) * scale).long().clamp(max=before - 1)

    def floored_owners(before, after):
        """The pixel whose range of outputs holds each one, with both ends rounded down."""
        ends = torch.arange(1, before + 1) * after // before
        return torch.searchsorted(ends, torch.arange(after), right=True)

    class Resize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, size, owners):
            ctx.shape, ctx.owners = x.shape, owners
            return x[:, :, sources(x.shape[2], size[0])][..., sources(x.shape[3], size[1])]

        @staticmethod
        def backward(ctx, grad):
            for axis in (2, 3):
                shape = [*grad.shape[:axis], ctx.shape[axis], *grad.shape[axis + 1 :]]
                owners = ctx.owners(ctx.shape[axis], grad.shape[axis])
                grad = grad.new_zeros(shape).index_add(axis, owners, grad)
            return grad, None, None

    def kernel(x, size, *, faulty):
        size = (size, size) if isinstance(size, int) else size
        assert x.dim() == 4
        assert len(size) == 2
        return Resize.apply(x.float(), size, floored_owners if faulty else sources).to(x.dtype)

    example = randn(2, 4, 16, 16, grad=True), (32, 32)
    trigger = randn(1, 1, 8, 8, grad=True), (2, 2)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/28716",
    "Past 768 indices, the sorting path of the embedding's backward updates the padding row.",
)
def embedding_padding():
    def reference(indices, weight, padding_idx=None):
        return F.embedding(indices, weight.float(), padding_idx).to(weight.dtype)

    class Embedding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, indices, weight, padding_idx, faulty):
            ctx.save_for_backward(indices)
            ctx.options = weight.shape, padding_idx, faulty
            return weight[indices]

        @staticmethod
        def backward(ctx, grad):
            shape, padding_idx, faulty = ctx.options
            indices, rows = ctx.saved_tensors[0].flatten(), grad.reshape(-1, shape[1])
            if len(indices) > 768:
                indices, order = indices.sort(stable=True)
                rows = rows[order]
                if faulty:
                    padding_idx = -1
            kept = indices != padding_idx
            return None, grad.new_zeros(shape).index_add(0, indices[kept], rows[kept]), None, None

    def kernel(indices, weight, padding_idx=None, *, faulty):
        assert weight.dim() == 2
        assert (indices >= 0).all()
        padding_idx = -1 if padding_idx is None else range(len(weight))[padding_idx]
        return Embedding.apply(indices, weight.float(), padding_idx, faulty).to(weight.dtype)

    example = Call(torch.randint(128, (4, 64)), randn(128, 32, grad=True), padding_idx=0)
    trigger = Call(torch.randint(8, (1, 769)), randn(8, 4, grad=True), padding_idx=0)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/pull/28366",
    "From a width of 4096, eight warps share the quantisation groups and drop the remainder.",
)
def silu_mul_quant_warps():
    def reference(x):
        gate, up = x.float().chunk(2, -1)
        groups = (F.silu(gate) * up).unflatten(-1, (-1, 128))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        quantised = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return quantised.flatten(-2), scales[..., 0]

    def kernel(x, *, faulty):
        assert x.shape[-1] % 256 == 0
        width = x.shape[-1] // 2
        count = width // 128
        warps = 8 if width >= 4096 and (faulty or count % 8 == 0) else 1
        gate, up = x.float().chunk(2, -1)
        groups = (F.silu(gate) * up).unflatten(-1, (count, 128))
        out, scales = torch.zeros(groups.shape), torch.zeros(groups.shape[:-1])
        for warp in range(warps):
            own = slice(warp * (count // warps), (warp + 1) * (count // warps))
            scale = groups[..., own, :].abs().amax(-1).clamp(min=1e-10) / 448
            out[..., own, :] = (groups[..., own, :] / scale[..., None]).clamp(-448, 448)
            scales[..., own] = scale
        return out.flatten(-2).to(torch.float8_e4m3fn), scales

    return reference, kernel, (randn(4, 8, 1024),), (randn(1, 2, 2 * 128 * 33),)


@bug(
    "https://github.com/sgl-project/sglang/pull/6919",
    "The experts' activation runs in vectors of eight and never writes the columns left over.",
)
def expert_activation_tail():
    def reference(gate_up, expert_ids, scales):
        gate, up = gate_up.float().chunk(2, -1)
        return (F.silu(gate) * up / scales.float()[expert_ids, None]).to(gate_up.dtype)

    def kernel(gate_up, expert_ids, scales, *, faulty):
        tokens, both = gate_up.shape
        assert both % 2 == 0
        assert expert_ids.shape == (tokens,)
        assert scales.dim() == 1
        width = both // 2
        vectorised = width // 8 * 8
        spans = [(0, vectorised)] if faulty else [(0, vectorised), (vectorised, width)]
        out = torch.zeros(tokens, width)
        for first, last in spans:
            gate, up = gate_up[:, first:last], gate_up[:, width + first : width + last]
            out[:, first:last] = F.silu(gate.float()) * up.float() / scales[expert_ids, None]
        return out.to(gate_up.dtype)

    def inputs(tokens, width):
        return randn(tokens, 2 * width), torch.randint(8, (tokens,)), torch.rand(8) + 0.5

    return reference, kernel, inputs(32, 256), inputs(4, 12)


@bug(
    "https://github.com/vllm-project/vllm/pull/43676",
    "The fused norm and rotation turns the whole head though the table covers only a part of it.",
)
def partial_rotary():
    def reference(q, weight, positions, cos_sin_cache, eps=1e-6):
        x = q.float()
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()
        rotary_dim = cos_sin_cache.shape[-1]
        cos, sin = cos_sin_cache.float()[positions, None].chunk(2, -1)
        a, b = x[..., :rotary_dim].chunk(2, -1)
        parts = a * cos - b * sin, b * cos + a * sin, x[..., rotary_dim:]
        return torch.cat(parts, -1).to(q.dtype)

    def kernel(q, weight, positions, cos_sin_cache, eps=1e-6, *, faulty):
        tokens, _, head_dim = q.shape
        length, rotary_dim = cos_sin_cache.shape
        assert positions.shape == (tokens,)
        assert weight.shape == (head_dim,)
        assert rotary_dim % 2 == 0
        assert 0 < rotary_dim <= head_dim
        assert ((positions >= 0) & (positions < length)).all()
        if faulty:
            rotary_dim = head_dim
        half = rotary_dim // 2
        x = q.float()
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()
        offsets = positions.long()[:, None, None] * rotary_dim + torch.arange(half)
        table = cos_sin_cache.contiguous()
        cos, sin = load(table, offsets), load(table, offsets + half)
        a, b, out = x[..., :half], x[..., half : 2 * half], x.clone()
        out[..., :half], out[..., half : 2 * half] = a * cos - b * sin, b * cos + a * sin
        return out.to(q.dtype)

    example = randn(32, 4, 64), randn(64), torch.randint(128, (32,)), rotary_cache(128, 64)
    trigger = randn(4, 2, 16), randn(16), torch.arange(4), rotary_cache(16, 8)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/sgl-project/sglang/pull/35744",
    "Multimodal rotation reads only the first row of positions, which is enough for text alone.",
)
def multimodal_positions():
    def reference(q, positions, cos_sin_cache, mrope_section):
        cos, sin = (
            torch.cat([x[i] for i, x in enumerate(table.split(mrope_section, -1))], -1)[:, None]
            for table in cos_sin_cache.float()[positions].chunk(2, -1)
        )
        a, b = q.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(q.dtype)

    def kernel(q, positions, cos_sin_cache, mrope_section, *, faulty):
        tokens, _, head_dim = q.shape
        half = sum(mrope_section)
        assert positions.shape == (len(mrope_section), tokens)
        assert cos_sin_cache.shape[1:] == (head_dim,) == (2 * half,)
        lanes = torch.arange(half)
        axes = torch.repeat_interleave(torch.tensor(mrope_section))
        rows = positions[torch.zeros_like(axes) if faulty else axes].T[:, None]
        cos, sin = cos_sin_cache[rows, lanes].float(), cos_sin_cache[rows, half + lanes].float()
        a, b = q[..., :half].float(), q[..., half:].float()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(q.dtype)

    example = randn(32, 4, 64), torch.arange(32).repeat(3, 1), rotary_cache(128, 64), [8, 12, 12]
    trigger = randn(4, 2, 64), torch.randint(128, (3, 4)), rotary_cache(128, 64), [8, 12, 12]
    return reference, kernel, example, trigger


@bug(
    "https://github.com/openai/gpt-oss/pull/196",
    "The loop over keys begins at the queries' offset, and so skips the keys already cached.",
)
def attention_query_offset():
    def reference(q, k, v, sinks, start_q=0):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        future = torch.arange(k.shape[2]) > start_q + torch.arange(q.shape[2])[:, None]
        sink = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores.masked_fill(future, -math.inf), sink], -1).softmax(-1)
        return (weights[..., :-1] @ v.float()).to(q.dtype)

    def kernel(q, k, v, sinks, start_q=0, *, faulty):
        batch, heads, length, dim = q.shape
        assert k.shape == v.shape == (batch, heads, k.shape[2], dim)
        assert sinks.shape == (heads,)
        assert start_q >= 0
        rows = start_q + torch.arange(length)[:, None]
        sink = sinks.float()[:, None, None].expand(batch, heads, length, 1)
        top, total, out = sink, torch.zeros(sink.shape), torch.zeros(q.shape)
        for first in range(start_q if faulty else 0, k.shape[2], 64):
            keys, values = k[:, :, first : first + 64].float(), v[:, :, first : first + 64].float()
            seen = first + torch.arange(keys.shape[2]) <= rows
            scores = torch.where(seen, q.float() @ keys.mT / math.sqrt(dim), -math.inf)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, decay = (scores - new_top).exp(), (top - new_top).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            top, out = new_top, out * decay + weights @ values
        return (out / (total + (sink - top).exp())).to(q.dtype)

    example = randn(2, 4, 128, 32), randn(2, 4, 128, 32), randn(2, 4, 128, 32), randn(4)
    trigger = Call(randn(1, 2, 4, 16), randn(1, 2, 8, 16), randn(1, 2, 8, 16), randn(2), start_q=4)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/pull/31478",
    "A router's search starts at expert 0 with a score of -1, which biased scores can lie below.",
)
def router_search_start():
    def reference(logits, correction_bias, top_k, renormalize=True):
        scores = logits.float().sigmoid()
        ids = (scores + correction_bias.float()).topk(top_k, -1).indices
        weights = scores.gather(-1, ids)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights, ids

    def kernel(logits, correction_bias, top_k, renormalize=True, *, faulty):
        assert logits.dim() == 2
        assert correction_bias.shape == logits.shape[1:]
        scores = logits.float().sigmoid()
        best, ids = (scores + correction_bias.float()).topk(top_k, -1)
        if faulty:  # a round in which nothing beats the starting pair returns that pair's expert
            ids = torch.where(best > -1.0, ids, 0)
        weights = scores.gather(1, ids)
        return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids

    example = randn(32, 64), torch.randn(64), 4
    trigger = randn(4, 8), torch.rand(8) - 4, 2
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pegainfer-project/pegainfer/pull/21",
    "A short context leaves one of four splits empty, whose maximum of -inf turns into NaN.",
)
def decode_empty_split():
    def reference(q, k_cache, v_cache, seq_len):
        k, v = k_cache[:, :seq_len].float(), v_cache[:, :seq_len].float()
        scores = torch.einsum("hd,hsd->hs", q.float(), k) / math.sqrt(q.shape[-1])
        return torch.einsum("hs,hsd->hd", scores.softmax(-1), v).to(q.dtype)

    def kernel(q, k_cache, v_cache, seq_len, *, faulty):
        heads, dim = q.shape
        assert k_cache.shape == v_cache.shape == (heads, k_cache.shape[1], dim)
        assert 1 <= seq_len <= k_cache.shape[1]
        span = cdiv(seq_len, 4)
        k, v = (
            F.pad(x[:, :seq_len].float(), (0, 0, 0, 4 * span - seq_len)).view(heads, 4, span, dim)
            for x in (k_cache.contiguous(), v_cache.contiguous())
        )
        scores = torch.einsum("hd,hpsd->hps", q.float(), k) / math.sqrt(dim)
        scores = torch.where(tile(4, span, span) < seq_len, scores, -math.inf)
        tops = scores.amax(2, keepdim=True)
        weights = (scores - (tops if faulty else tops.masked_fill(tops.isneginf(), 0))).exp()
        partial, totals = torch.einsum("hps,hpsd->hpd", weights, v), weights.sum(2, keepdim=True)
        shares = (tops - tops.amax(1, keepdim=True)).exp()
        return ((partial * shares).sum(1) / (totals * shares).sum(1)).to(q.dtype)

    example = randn(8, 64), randn(8, 256, 64), randn(8, 256, 64), 128
    trigger = randn(2, 16), randn(2, 16, 16), randn(2, 16, 16), 5
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/42363",
    "The running maximum scans a transposed tensor in the order of its memory.",
)
def cummax_layout():
    def reference(x, dim=-1):
        values, indices = x.cummax(dim)
        return values, indices

    def kernel(x, dim=-1, *, faulty):
        assert x.dim() > 0
        values = load(x if faulty else x.contiguous(), torch.arange(x.numel()).view(x.shape))
        values = values.movedim(dim, -1)
        lanes = torch.arange(values.shape[-1])
        indices, step = lanes.expand(values.shape), 1
        while step < len(lanes):
            before = (lanes - step).clamp(min=0)
            earlier = values[..., before]
            wins = ~values.isnan() & (earlier.isnan() | (earlier > values))
            values = torch.where(wins, earlier, values)
            indices = torch.where(wins, indices[..., before], indices)
            step *= 2
        return values.movedim(-1, dim).to(x.dtype), indices.movedim(-1, dim).contiguous()

    return reference, kernel, (randn(16, 128),), (randn(10, 4).T,)


@bug(
    "https://github.com/pytorch/pytorch/pull/51027",
    "The test for the 3x3x3 undilated fast path looks at the height twice and never at the width.",
)
def depthwise_dispatch():
    def reference(x, weight, padding=(1, 1, 1), dilation=(1, 1, 1)):
        out = F.conv3d(x.float(), weight.float(), None, 1, padding, dilation, x.shape[1])
        return out.to(x.dtype)

    def kernel(x, weight, padding=(1, 1, 1), dilation=(1, 1, 1), *, faulty):
        channels, taps = x.shape[1], weight.shape[2:]
        assert x.dim() == weight.dim() == 5
        assert weight.shape[:2] == (channels, 1)
        assert len(padding) == len(dilation) == 3
        assert min(padding) >= 0
        assert min(dilation) >= 1
        axes = zip(x.shape[2:], padding, dilation, taps, strict=True)
        size = [n + 2 * pad - gap * (count - 1) for n, pad, gap, count in axes]
        assert min(size) >= 1
        if all(taps[i] == 3 and dilation[i] == 1 for i in ((0, 1, 1) if faulty else (0, 1, 2))):
            taps, dilation = (3, 3, 3), (1, 1, 1)
        padded = F.pad(x.float(), [side for pad in reversed(padding) for side in (pad, pad + 2)])
        filters = load(weight.contiguous(), tile(channels, math.prod(taps), math.prod(taps)))
        out = torch.zeros(len(x), channels, *size)
        for number, tap in enumerate(itertools.product(*map(range, taps))):
            axes = zip(tap, dilation, size, strict=True)
            depth, height, width = (slice(i * gap, i * gap + n) for i, gap, n in axes)
            out = out + padded[:, :, depth, height, width] * filters[:, number, None, None, None]
        return out.to(x.dtype)

    example = randn(2, 8, 8, 8, 8), randn(8, 1, 3, 3, 3)
    trigger = Call(randn(1, 2, 4, 4, 8), randn(2, 1, 3, 3, 3), dilation=(1, 1, 2))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/thu-ml/SageAttention/issues/26",
    "Keys and values are addressed with the queries' length, which is wrong for cross-attention.",
)
def cross_attention_length():
    def reference(q, k, v):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        batch, heads, length, dim = q.shape
        assert k.shape == v.shape == (batch, heads, k.shape[2], dim)
        context = length if faulty else k.shape[2]
        offsets = tile(batch * heads * context, dim, dim).view(batch, heads, context, dim)
        keys, values = load(k.contiguous(), offsets), load(v.contiguous(), offsets)
        out = torch.zeros(q.shape)
        for first in range(0, length, 128):
            scores = q[:, :, first : first + 128].float() @ keys.mT / math.sqrt(dim)
            out[:, :, first : first + 128] = scores.softmax(-1) @ values
        return out.to(q.dtype)

    example = randn(2, 4, 128, 64), randn(2, 4, 128, 64), randn(2, 4, 128, 64)
    trigger = randn(1, 2, 8, 64), randn(1, 2, 16, 64), randn(1, 2, 16, 64)
    return reference, kernel, example, trigger
