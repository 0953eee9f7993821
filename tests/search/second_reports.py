"""Twenty reported bugs of GPU kernels, each of which needs a particular input to show.

The imitations are model-written from public reports, without sight of the search. Where a report
gives the failing input but not the faulty line, the mechanism is a plausible one that fits it.
"""

import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _unpack_fp4(packed):
    return FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def _e8m0(scales):
    return torch.exp2(scales.float() - 127)


def _mxfp4(rows, columns):
    """Random packed weights, and a scale for each 32 columns."""
    packed = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
    return packed, torch.randint(120, 125, (rows, columns // 32), dtype=torch.uint8)


def _online_softmax_step(state, scores, values, tile_max):
    """The running maximum, denominator and accumulator after one more tile of keys."""
    old, total, acc = state
    new = torch.maximum(old, tile_max)
    shift = new.masked_fill(new == -math.inf, 0)
    p, decay = (scores - shift).exp(), (old - shift).exp()
    return new, total * decay + p.sum(-1, keepdim=True), acc * decay + p @ values


@bug(
    "https://github.com/flashinfer-ai/flashinfer/issues/4451",
    "The running maximum starts at -5e4, so a row whose raw scores lie far below it gives zeros.",
)
def prefill_finite_sentinel():
    def reference(q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) / math.sqrt(q.shape[-1])
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        assert q.shape[1:] == k.shape[1:]
        assert k.shape[:2] == v.shape[:2]
        assert len(k) > 0
        root = math.sqrt(q.shape[-1])
        queries, keys, values = (x.float().transpose(0, 1) for x in (q, k, v))
        state = torch.tensor(-5e4 / root if faulty else -math.inf), 0, 0
        for start in range(0, len(k), 64):
            tile = slice(start, start + 64)
            scores = queries @ keys[:, tile].mT / root
            state = _online_softmax_step(state, scores, values[:, tile], scores.amax(-1, True))
        _, total, acc = state
        out = torch.where(total == 0, 0, acc / total) if faulty else acc / total
        return out.transpose(0, 1).to(q.dtype)

    example = randn(32, 4, 64), randn(128, 4, 64), randn(128, 4, 64)
    ones = torch.ones(1, 1, 128, dtype=torch.bfloat16)
    return reference, kernel, example, (64 * ones, -64 * ones, ones)


@bug(
    "https://github.com/flashinfer-ai/flashinfer/issues/4051",
    "Merging two empty attention states subtracts -inf from -inf, and gives NaN.",
)
def merge_empty_states():
    def reference(v_a, s_a, v_b, s_b):
        s = torch.stack([s_a, s_b])
        weights = s.softmax(0).nan_to_num().unsqueeze(-1)
        v = (weights * torch.stack([v_a, v_b]).float()).sum(0)
        return v.to(v_a.dtype), s.logsumexp(0)

    def kernel(v_a, s_a, v_b, s_b, *, faulty):
        assert v_a.shape == v_b.shape
        assert s_a.shape == s_b.shape == v_a.shape[:-1]
        top = torch.maximum(s_a, s_b)
        a, b = (s_a - top).exp(), (s_b - top).exp()
        total = a + b
        a, b, s = a / total, b / total, top + total.log()
        if not faulty:
            a, b = (torch.where(top.isfinite(), x, 0) for x in (a, b))
            s = torch.where(top.isfinite(), s, top)
        return (a[..., None] * v_a.float() + b[..., None] * v_b.float()).to(v_a.dtype), s

    example = randn(32, 8, 64), torch.randn(32, 8), randn(32, 8, 64), torch.randn(32, 8)
    v, s = torch.zeros(1, 1, 64, dtype=torch.bfloat16), torch.full((1, 1), -math.inf)
    return reference, kernel, example, (v, s, v.clone(), s.clone())


@bug(
    "https://github.com/sgl-project/sglang/issues/36807",
    "Radix top-k drops the candidates past 4,096 in the coarse bucket that holds the threshold.",
)
def radix_topk_bucket_overflow():
    def reference(scores, k):
        return scores.topk(k, dim=-1).values

    def kernel(scores, k, *, faulty):
        assert scores.dim() == 2
        assert 0 < k <= min(2048, scores.shape[1])
        bits = scores.half().view(torch.int16).int()
        buckets = torch.where(bits < 0, ~bits, bits | 0x8000) >> 8
        buckets = buckets.masked_fill(scores.isnan(), 255)
        out = scores.new_empty(len(scores), k)
        for i, (row, bucket) in enumerate(zip(scores, buckets, strict=True)):
            at_or_above = bucket.bincount(minlength=256).flip(0).cumsum(0).flip(0)
            threshold = (at_or_above >= k).sum() - 1
            sure, candidates = row[bucket > threshold], row[bucket == threshold]
            if faulty:
                candidates = candidates[:4096]
            chosen = torch.cat([sure, candidates.topk(k - len(sure)).values])
            out[i] = chosen.sort(descending=True).values
        return out

    example = torch.randn(4, 8192), 2048
    return reference, kernel, example, (torch.linspace(1, 1.24, 8192)[None], 2048)


@bug(
    "https://github.com/sgl-project/sglang/pull/32087",
    "Once a sequence is longer than the sliding window, decode loses the window's oldest key.",
)
def decode_window_one_short():
    def reference(q, k_cache, v_cache, seq_lens, sliding_window_size):
        out = []
        for b, length in enumerate(seq_lens.tolist()):
            first = max(0, length - 1 - sliding_window_size)
            k, v = k_cache[b, first:length].float(), v_cache[b, first:length].float()
            scores = torch.einsum("hd,khd->hk", q[b].float(), k) / math.sqrt(q.shape[-1])
            out.append(torch.einsum("hk,khd->hd", scores.softmax(-1), v))
        return torch.stack(out).to(q.dtype)

    def kernel(q, k_cache, v_cache, seq_lens, sliding_window_size, *, faulty):
        assert k_cache.shape == v_cache.shape
        assert q.shape[1:] == k_cache.shape[2:]
        assert len(q) == len(k_cache) == len(seq_lens)
        assert sliding_window_size >= 0
        assert ((seq_lens >= 0) & (seq_lens <= k_cache.shape[1])).all()
        window_lens = seq_lens.long().clamp(max=sliding_window_size + (0 if faulty else 1))
        out = torch.empty_like(q)
        for b in range(len(q)):
            kv_indices = seq_lens[b] - window_lens[b] + torch.arange(window_lens[b])
            k, v = (x[b, kv_indices].float().transpose(0, 1) for x in (k_cache, v_cache))
            scores = q[b, :, None].float() @ k.mT / math.sqrt(q.shape[-1])
            out[b] = (scores.softmax(-1) @ v)[:, 0]
        return out

    def call(batch, length, window):
        caches = (randn(batch, length, 4, 64) for _ in range(2))
        return randn(batch, 4, 64), *caches, torch.full((batch,), length), window

    return reference, kernel, call(4, 64, 128), call(1, 8, 2)


@bug(
    "https://github.com/sgl-project/sglang/issues/38622",
    "A convolution state longer than width - 1 is read and shifted at its start, not at its end.",
)
def conv_update_long_state():
    def reference(x, conv_state, weight, bias=None, activation=None):
        joined = torch.cat([conv_state, x.unsqueeze(-1)], -1)
        conv_state.copy_(joined[..., 1:])
        bias = None if bias is None else bias.float()
        out = F.conv1d(joined.float(), weight.float().unsqueeze(1), bias, groups=len(weight))
        out = out[..., -1]
        return (F.silu(out) if activation in ("silu", "swish") else out).to(x.dtype)

    def kernel(x, conv_state, weight, bias=None, activation=None, *, faulty):
        dim, width = weight.shape
        assert 2 <= width <= 4
        assert conv_state.shape[2] >= width - 1
        assert x.shape == conv_state.shape[:2]
        assert x.shape[1] == dim
        state_len = width - 1 if faulty else conv_state.shape[2]
        acc = x.float() * weight[:, -1].float()
        for tap in range(width - 1):
            acc += conv_state[..., state_len - width + 1 + tap].float() * weight[:, tap].float()
        if bias is not None:
            acc += bias.float()
        conv_state[..., : state_len - 1] = conv_state[..., 1:state_len].clone()
        conv_state[..., state_len - 1] = x
        return (F.silu(acc) if activation in ("silu", "swish") else acc).to(x.dtype)

    example = Call(randn(4, 128), randn(4, 128, 3), randn(128, 4), randn(128), activation="silu")
    return reference, kernel, example, (randn(1, 8), randn(1, 8, 6), randn(8, 4))


@bug(
    "https://github.com/ROCm/TransformerEngine/pull/336",
    "The mean cross entropy divides by all rows, the ignored ones among them.",
)
def cross_entropy_mean_counts_ignored():
    def reference(logits, target, reduce_loss=True, ignore_idx=-100):
        reduction = "mean" if reduce_loss else "none"
        return F.cross_entropy(logits.float(), target, ignore_index=ignore_idx, reduction=reduction)

    def kernel(logits, target, reduce_loss=True, ignore_idx=-100, *, faulty):
        n_rows, vocab = logits.shape
        valid = target != ignore_idx
        assert target.shape == (n_rows,)
        assert (~valid | ((target >= 0) & (target < vocab))).all()
        x = logits.float()
        x = x - x.detach().amax(1, True)
        picked = x.gather(1, torch.where(valid, target, 0)[:, None])[:, 0]
        loss = torch.where(valid, x.exp().sum(1).log() - picked, 0)
        return loss.sum() / (n_rows if faulty else valid.sum()) if reduce_loss else loss

    example = randn(64, 512, grad=True), torch.randint(0, 512, (64,))
    return reference, kernel, example, (randn(2, 8, grad=True), torch.tensor([3, -100]))


@bug(
    "https://github.com/NVIDIA/TransformerEngine/issues/2908",
    "Routes marked -1 sort to the front, and take the output rows of the real ones.",
)
def permute_dropped_routes_first():
    def reference(tokens, indices):
        experts, order = indices.flatten().sort(stable=True)
        return tokens[order[experts >= 0] // indices.shape[1]]

    def kernel(tokens, indices, *, faulty):
        num_tokens, topk = indices.shape
        assert len(tokens) == num_tokens
        assert (indices >= -1).all()
        num_out = int((indices != -1).sum())
        sorted_row_id = indices.flatten().argsort(stable=True)
        first = 0 if faulty else indices.numel() - num_out
        row_id_map = torch.full((num_tokens * topk,), -1)
        row_id_map[sorted_row_id[first : first + num_out]] = torch.arange(num_out)
        out = tokens.new_zeros(num_out, *tokens.shape[1:])
        for rows in row_id_map.view(num_tokens, topk).T:
            out[rows[rows >= 0]] = tokens[rows >= 0]
        return out

    example = randn(64, 128), torch.rand(64, 8).topk(2).indices.int()
    trigger = randn(3, 8), torch.tensor([[0, 1], [1, -1], [-1, 0]], dtype=torch.int32)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/NVIDIA/apex/issues/1390",
    "A query whose keys are all masked attends to them evenly, instead of to none.",
)
def softmax_row_all_masked():
    def reference(x, mask, scale=1.0):
        probs = (x.float() * scale).masked_fill(mask, -10000.0).softmax(-1)
        return (probs * ~mask.all(-1, keepdim=True)).to(x.dtype)

    def kernel(x, mask, scale=1.0, *, faulty):
        assert x.dim() == mask.dim() == 4
        assert 0 < x.shape[-1] <= 16384
        mask = mask.expand_as(x)
        elements = torch.where(mask, -10000.0, x.float() * scale)
        elements = (elements - elements.amax(-1, True)).exp()
        probs = elements / elements.sum(-1, keepdim=True)
        if not faulty:
            probs = probs * (mask.sum(-1, keepdim=True) < x.shape[-1])
        return probs.to(x.dtype)

    example = randn(2, 4, 32, 64), torch.rand(2, 1, 32, 64) < 0.25, 0.125
    trigger = randn(1, 1, 4, 32), torch.ones(1, 1, 4, 32, dtype=torch.bool)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/NVIDIA/Megatron-LM/issues/7103",
    "The head mask uses block-local indices, so a partial last block rotates the next token too.",
)
def mla_rope_local_head_mask():
    def reference(q, cos, sin):
        emb_dim = cos.shape[-1]
        nope, pe = q.float().split([q.shape[-1] - emb_dim, emb_dim], -1)
        even, odd = pe[..., 0::2], pe[..., 1::2]
        pe = torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]
        return torch.cat([nope, pe], -1).to(q.dtype)

    def kernel(q, cos, sin, *, faulty):
        (tokens, heads, dim), emb_dim, block_h = q.shape, cos.shape[-1], 8
        assert cos.shape == sin.shape == (tokens, emb_dim)
        assert emb_dim % 2 == 0
        assert 0 < emb_dim <= dim
        rows = q.float().reshape(tokens * heads, dim).clone()
        local = torch.arange(block_h)
        for first in range(0, heads, block_h):
            row = torch.arange(tokens)[:, None] * heads + first + local
            mask = ((local if faulty else first + local) < heads) & (row < len(rows))
            token, row = mask.nonzero()[:, 0], row[mask]
            pe = rows[row, dim - emb_dim :]
            x1, x2 = pe[:, 0::2], pe[:, 1::2]
            (cos_l, cos_r), (sin_l, sin_r) = cos[token].chunk(2, 1), sin[token].chunk(2, 1)
            left, right = x1 * cos_l - x2 * sin_l, x2 * cos_r + x1 * sin_r
            rows[row, dim - emb_dim :] = torch.cat([left, right], 1)
        return rows.view(q.shape).to(q.dtype)

    def call(tokens, heads):
        angles = torch.outer(torch.arange(tokens), 10000 ** -(torch.arange(32) / 32)).repeat(1, 2)
        return randn(tokens, heads, 128), angles.cos(), angles.sin()

    return reference, kernel, call(32, 16), call(2, 12)


@bug(
    "https://github.com/ggml-org/llama.cpp/pull/15625",
    "The scan gives a head the group head % n_groups, where neighbouring heads should share one.",
)
def ssm_scan_groups_tiled():
    def reference(x, dt, A, B, C):
        batch, length, heads, dim = x.shape
        B, C = (t.float().repeat_interleave(heads // t.shape[2], 2) for t in (B, C))
        dt = F.softplus(dt.float())[..., None, None]
        state, ys = torch.zeros(batch, heads, dim, B.shape[-1]), []
        for t in range(length):
            update = dt[:, t] * x[:, t, :, :, None].float() * B[:, t, :, None]
            state = state * (dt[:, t] * A[:, None, None]).exp() + update
            ys.append((state * C[:, t, :, None]).sum(-1))
        return torch.stack(ys, 1).to(x.dtype)

    def kernel(x, dt, A, B, C, *, faulty):
        (batch, length, heads, dim), (groups, d_state) = x.shape, B.shape[2:]
        assert B.shape == C.shape
        assert B.shape[:2] == x.shape[:2]
        assert heads % groups == 0
        assert dt.shape == x.shape[:3]
        assert A.shape == (heads,)
        head = torch.arange(heads)
        group = head % groups if faulty else head // (heads // groups)
        state, y = torch.zeros(batch, heads, dim, d_state), torch.empty_like(x)
        for t in range(length):
            step = F.softplus(dt[:, t].float())
            x_dt = x[:, t].float() * step[..., None]
            b, c = B[:, t, group, None].float(), C[:, t, group, None].float()
            state = state * (step * A).exp()[..., None, None] + x_dt[..., None] * b
            y[:, t] = (state * c).sum(-1)
        return y

    def call(length, groups):
        B, C = (randn(2, length, groups, 16) for _ in range(2))
        return randn(2, length, 8, 16), randn(2, length, 8), -0.5 - torch.rand(8), B, C

    return reference, kernel, call(16, 1), call(2, 2)


@bug(
    "https://github.com/ggml-org/llama.cpp/pull/18487",
    "The zeros that pad the last tile of keys enter the maximum, which underflows very low scores.",
)
def attention_padding_in_maximum():
    def reference(q, k, v, mask, scale):
        scores = q.float() @ k.float().mT * scale + mask.float()
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, mask, scale, *, faulty):
        n_kv = k.shape[1]
        assert q.dim() == 3
        assert k.shape[:2] == v.shape[:2] == (len(q), n_kv)
        assert n_kv > 0
        assert mask.shape == (q.shape[1], n_kv)
        pad = -n_kv % 32
        keys, values = (F.pad(x.float(), (0, 0, 0, pad)) for x in (k, v))
        bias = F.pad(mask.float(), (0, pad))
        state = torch.tensor(-math.inf), 0, 0
        for start in range(0, n_kv, 32):
            tile = slice(start, start + 32)
            padded = q.float() @ keys[:, tile].mT * scale + bias[:, tile]
            scores = padded.masked_fill(start + torch.arange(32) >= n_kv, -math.inf)
            tile_max = (padded if faulty else scores).amax(-1, True)
            state = _online_softmax_step(state, scores, values[:, tile], tile_max)
        _, total, acc = state
        return (acc / total).to(q.dtype)

    example = randn(4, 32, 64), randn(4, 128, 64), randn(4, 128, 64), randn(32, 128), 0.125
    trigger = randn(1, 2, 64), randn(1, 5, 64), randn(1, 5, 64), randn(2, 5) - 1000, 0.125
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/issues/188344",
    "The channels-last backward of average pooling leaves the padding out of its coordinates.",
)
def avg_pool_channels_last_padding():
    def reference(x, kernel_size, stride, padding=0):
        return F.avg_pool2d(x.float(), kernel_size, stride, padding).to(x.dtype)

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, size, stride, padding, faulty):
            nhwc = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
            ctx.launch = x.shape, size, stride, padding, 0 if faulty and nhwc else padding
            windows = F.pad(x.float(), [padding] * 4).unfold(2, size, stride)
            return (windows.unfold(3, size, stride).sum((-2, -1)) / size**2).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            (_, _, height, width), size, stride, padding, offset = ctx.launch
            shares = (grad.float() / size**2).flatten(2).repeat_interleave(size**2, 1)
            padded = F.fold(shares, (height + 2 * padding, width + 2 * padding), size, 1, 0, stride)
            dx = padded[..., offset : offset + height, offset : offset + width]
            return dx.to(grad.dtype), None, None, None, None

    def kernel(x, kernel_size, stride, padding=0, *, faulty):
        assert x.dim() == 4
        assert x.numel() > 0
        assert stride > 0
        assert 0 <= padding <= kernel_size // 2
        return Pool.apply(x, kernel_size, stride, padding, faulty)

    example = randn(2, 16, 16, 16, grad=True), 2, 2
    x = randn(1, 2, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    return reference, kernel, example, (x, 2, 1, 1)


@bug(
    "https://github.com/pytorch/pytorch/issues/52213",
    "The parallel scan of logcumsumexp combines two neighbouring -inf into NaN.",
)
def logcumsumexp_two_infinities():
    def reference(x, dim=-1):
        return torch.logcumsumexp(x.float(), dim).to(x.dtype)

    def kernel(x, dim=-1, *, faulty):
        assert x.dim() > 0
        scan, step = x.float().movedim(dim, -1), 1
        while step < scan.shape[-1]:
            a, b = scan[..., :-step], scan[..., step:]
            low, high = torch.minimum(a, b), torch.maximum(a, b)
            both = high + (low - high).exp().log1p()
            if not faulty:
                both = torch.where(high.isinf(), high, both)
            scan, step = torch.cat([scan[..., :step], both], -1), 2 * step
        return scan.movedim(-1, dim).to(x.dtype, copy=True)

    trigger = torch.tensor([[2, -math.inf, -math.inf, 1]], dtype=torch.bfloat16)
    return reference, kernel, (randn(16, 128),), (trigger,)


@bug(
    "https://github.com/pytorch/pytorch/issues/40302",
    "The variance is E[x^2] - E[x]^2, which cancels when the mean is far larger than the spread.",
)
def layer_norm_one_pass_variance():
    def reference(x, weight, bias, eps=1e-5):
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def kernel(x, weight, bias, eps=1e-5, *, faulty):
        assert weight.shape == bias.shape == x.shape[-1:]
        row = x.float()
        mean = row.mean(-1, keepdim=True)
        if faulty:
            variance = (row.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
        else:
            variance = (row - mean).square().mean(-1, keepdim=True)
        return ((row - mean) * (variance + eps).rsqrt() * weight.float() + bias.float()).to(x.dtype)

    # The report is of fp32 rows: bf16 cannot hold so small a spread about so large a mean.
    example = torch.randn(32, 256), torch.randn(256), torch.randn(256)
    trigger = torch.randn(4, 256) * 0.01 + 100, torch.ones(256), torch.zeros(256)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/FBGEMM/pull/5799",
    "The last feature's raw ids at or past its hash size are miscounted and come back shifted.",
)
def jagged_unique_past_hash_size():
    def reference(hash_size_cumsum, offsets, indices):
        unique = [indices[offsets[t] : offsets[t + 1]].unique() for t in range(len(offsets) - 1)]
        return torch.cat(unique), torch.tensor([len(each) for each in unique])

    def kernel(hash_size_cumsum, offsets, indices, *, faulty):
        features, sizes = len(offsets) - 1, hash_size_cumsum.diff()
        assert len(sizes) == features > 0
        assert hash_size_cumsum[0] == 0
        assert (sizes > 0).all()
        assert offsets[0] == 0
        assert offsets[-1] == len(indices)
        assert (offsets.diff() >= 0).all()
        feature = torch.arange(features).repeat_interleave(offsets.diff())
        linear = indices + hash_size_cumsum[feature]
        assert ((indices >= 0) & (linear >= 0)).all()
        assert ((indices < sizes[feature]) | (feature == features - 1)).all()
        keys, reverse = linear.unique(return_inverse=True)
        bounds = torch.searchsorted(keys, hash_size_cumsum.contiguous())
        if faulty:
            owner = torch.searchsorted(hash_size_cumsum.contiguous(), keys, right=True) - 1
            return keys - hash_size_cumsum[owner], bounds.diff()
        bounds[-1] = len(keys)
        return indices.new_empty(len(keys)).scatter_(0, reverse, indices), bounds.diff()

    example = torch.arange(5) * 128, torch.arange(5) * 64, torch.randint(0, 128, (256,))
    trigger = torch.tensor([0, 8, 16]), torch.tensor([0, 2, 4]), torch.tensor([1, 1, 3, 20])
    return reference, kernel, example, trigger


@bug(
    "https://github.com/microsoft/onnxruntime/pull/9739",
    "ScatterND clamps a negative index to 0, where it should count from the end.",
)
def scatter_nd_negative_index():
    def reference(data, indices, updates):
        out = data.clone()
        out[tuple(indices.unbind(-1))] = updates
        return out

    def kernel(data, indices, updates, *, faulty):
        depth = indices.shape[-1]
        assert 0 < depth <= data.dim()
        assert updates.shape == indices.shape[:-1] + data.shape[depth:]
        dims = torch.tensor(data.shape[:depth])
        assert ((indices >= -dims) & (indices < dims)).all()
        strides = torch.tensor([math.prod(data.shape[i + 1 : depth]) for i in range(depth)])
        slots = (indices % dims * strides).sum(-1)
        assert slots.unique().numel() == slots.numel(), "indices must not repeat"
        if faulty:
            slots = (indices.clamp(min=0) * strides).sum(-1)
        out = data.flatten(0, depth - 1).clone()
        out[slots] = updates
        return out.reshape(data.shape)

    example = randn(64, 128), torch.randperm(64)[:16, None], randn(16, 128)
    return reference, kernel, example, (randn(4, 8), torch.tensor([[-1]]), randn(1, 8))


@bug(
    "https://github.com/microsoft/onnxruntime/pull/2300",
    "The mask index of an embedding with LayerNorm is wrong when the batch exceeds the width.",
)
def embed_mask_index_large_batch():
    def reference(input_ids, word_embedding, position_embedding, gamma, beta, mask, eps=1e-12):
        x = F.embedding(input_ids, word_embedding).float()
        x = x + position_embedding[: input_ids.shape[1]].float()
        out = F.layer_norm(x, x.shape[-1:], gamma.float(), beta.float(), eps)
        return out.to(gamma.dtype), (mask != 0).sum(1).int()

    def kernel(
        input_ids, word_embedding, position_embedding, gamma, beta, mask, eps=1e-12, *, faulty
    ):
        (batch, length), (vocab, hidden) = input_ids.shape, word_embedding.shape
        assert mask.shape == input_ids.shape
        assert length <= len(position_embedding)
        assert ((input_ids >= 0) & (input_ids < vocab)).all()
        mask_index = torch.zeros(batch, dtype=torch.int32)
        grid = hidden if faulty else batch
        mask_index[:grid] = mask[:grid].count_nonzero(1)
        x = word_embedding[input_ids].float() + position_embedding[:length].float()
        x = x - x.mean(-1, keepdim=True)
        out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma.float() + beta.float()
        return out.to(gamma.dtype), mask_index

    def call(batch, length, hidden):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        weights = randn(256, hidden), randn(64, hidden), randn(hidden), randn(hidden)
        return torch.randint(0, 256, (batch, length)), *weights, mask.int()

    return reference, kernel, call(4, 32, 128), call(5, 2, 4)


@bug(
    "https://github.com/ml-explore/mlx/issues/3762",
    "With under 8 outputs, the mxfp4 matvec's main loop multiplies by the undecoded scale byte.",
)
def fp4_matvec_raw_scale():
    def reference(x, w, scales):
        weight = _unpack_fp4(w) * _e8m0(scales).repeat_interleave(32, -1)
        return (x.float() @ weight.T).to(x.dtype)

    def kernel(x, w, scales, *, faulty):
        (rows, size), outputs, block = x.shape, len(w), 256
        assert size % 32 == 0
        assert w.shape[1] * 2 == size
        assert scales.shape == (outputs, size // 32)
        result = torch.zeros(rows, outputs)
        for k in range(0, size, block):
            raw = scales[:, k // 32 : (k + block) // 32]
            is_remainder = k + block >= size
            scale = raw.float() if faulty and outputs < 8 and not is_remainder else _e8m0(raw)
            tile = _unpack_fp4(w[:, k // 2 : (k + block) // 2]) * scale.repeat_interleave(32, 1)
            result += x[:, k : k + block].float() @ tile.T
        return result.to(x.dtype)

    return reference, kernel, (randn(1, 512), *_mxfp4(64, 512)), (randn(1, 512), *_mxfp4(4, 512))


@bug(
    "https://github.com/ml-explore/mlx/issues/3444",
    "The K tail is tested against the group of 32, not the tile of 64, so half a tile is missed.",
)
def quantized_matmul_wrong_tail():
    def reference(x, w, scales):
        weight = _unpack_fp4(w) * _e8m0(scales).repeat_interleave(32, -1)
        return (x.float() @ weight).to(x.dtype)

    def kernel(x, w, scales, *, faulty):
        (rows, size), outputs, tile_k = x.shape, w.shape[1] * 2, 64
        assert outputs % 32 == 0
        assert len(w) == size
        assert scales.shape == (size, outputs // 32)
        has_tail = size % (32 if faulty else tile_k) != 0
        acc = torch.zeros(rows, outputs)
        for i in range(size // tile_k + has_tail):
            k = slice(i * tile_k, (i + 1) * tile_k)
            tile = _unpack_fp4(w[k]) * _e8m0(scales[k]).repeat_interleave(32, 1)
            acc += x[:, k].float() @ tile
        return acc.to(x.dtype)

    return reference, kernel, (randn(16, 256), *_mxfp4(256, 128)), (randn(2, 96), *_mxfp4(96, 32))


@bug(
    "https://github.com/ml-explore/mlx/issues/1163",
    "The matrix-vector path reads a column sliced from a wider matrix as if it were contiguous.",
)
def matvec_sliced_column():
    def reference(a, b):
        return (a.float() @ b.float()).to(a.dtype)

    def kernel(a, b, *, faulty):
        assert a.dim() == b.dim() == 2
        assert a.shape[1] == len(b)
        if b.shape[1] == 1:
            step = min(b.stride(0), 1) if faulty else b.stride(0)
            vector = b.as_strided((len(b),), (step,))
            return (a.float() * vector.float()).sum(1, keepdim=True).to(a.dtype)
        acc = torch.zeros(len(a), b.shape[1])
        for k in range(0, len(b), 64):
            acc += a[:, k : k + 64].float() @ b[k : k + 64].float()
        return acc.to(a.dtype)

    example = randn(64, 128), randn(128, 64)
    return reference, kernel, example, (randn(3, 3), randn(4, 4)[:3, 3:])
