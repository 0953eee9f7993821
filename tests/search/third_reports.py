"""A third set of twenty reported kernel bugs, imitated in plain PyTorch.

The imitations are model-written from public reports, without sight of the search. Each keeps the
reported cause; block sizes and layouts that a report does not give are made up. Reports were taken
in the order met, leaving out those that state no cause and those whose input neither the reference
nor the example shows to be valid.
"""

import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn


def cdiv(a, b):
    return -(-a // b)


def pair(x):
    return (x, x) if isinstance(x, int) else tuple(x)


def within(index, size):
    return bool(((index >= 0) & (index < size)).all())


def online_softmax(tiles):
    """Attention's output from tiles of scores [..., queries, keys] and values [..., keys, dim]."""
    top, total, acc = torch.tensor(-math.inf), 0.0, 0.0
    for scores, values in tiles:
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        base = new_top.masked_fill(new_top == -math.inf, 0)
        weights, decay = (scores - base).exp(), (top - base).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        acc = acc * decay + weights @ values
        top = new_top
    return acc / total


@bug(
    "https://github.com/vllm-project/vllm/issues/15908",
    "Every block of a request's token indices repeats the first block's.",
)
def draft_token_indices():
    def reference(cu_query_lens, num_rejected):
        starts, ends = cu_query_lens[:-1], cu_query_lens[1:] - num_rejected
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        return torch.cat([torch.arange(start, end) for start, end in spans])

    def kernel(cu_query_lens, num_rejected, *, faulty):
        block = 1024
        kept = cu_query_lens.diff() - num_rejected
        assert (kept >= 0).all()
        out, at = torch.zeros(int(kept.sum()), dtype=torch.int64), 0
        for first, count in zip(cu_query_lens[:-1].tolist(), kept.tolist(), strict=True):
            for start in range(0, count, block):
                lanes = torch.arange(min(block, count - start))
                out[at + start + lanes] = first + lanes + (0 if faulty else start)
            at += count
        return out

    example = (torch.arange(9) * 16, torch.randint(4, (8,)))
    trigger = (torch.tensor([0, 1200]), torch.tensor([1]))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/pull/30887",
    "Values behind the sliding window are loaded, so NaN in a freed page reaches the output.",
)
def values_behind_window():
    def reference(q, k_cache, v_cache, block_table, seq_lens, sliding_window):
        page, out = k_cache.shape[1], []
        for i, length in enumerate(seq_lens.tolist()):
            at = torch.arange(max(0, length - sliding_window), length)
            pages = block_table[i, at // page]
            k, v = k_cache[pages, at % page].float(), v_cache[pages, at % page].float()
            scores = torch.einsum("hd,nhd->hn", q[i].float(), k) * q.shape[-1] ** -0.5
            out.append(torch.einsum("hn,nhd->hd", scores.softmax(-1), v))
        return torch.stack(out).to(q.dtype)

    def kernel(q, k_cache, v_cache, block_table, seq_lens, sliding_window, *, faulty):
        assert sliding_window > 0
        assert (seq_lens > 0).all()
        tile, page = 32, k_cache.shape[1]

        def tiles(i, length):
            first = max(0, length - sliding_window)
            for start in range(first // tile * tile, length, tile):
                at = torch.arange(start, min(start + tile, length))
                behind = at < first
                pages = block_table[i, at // page]
                k, v = (x[pages, at % page].float().transpose(0, 1) for x in (k_cache, v_cache))
                if not faulty:
                    v = v.masked_fill(behind[:, None], 0)
                scores = q[i, :, None].float() @ k.mT * q.shape[-1] ** -0.5
                yield scores.masked_fill(behind, -math.inf), v

        out = [online_softmax(tiles(i, n))[:, 0] for i, n in enumerate(seq_lens.tolist())]
        return torch.stack(out).to(q.dtype)

    caches = randn(32, 16, 4, 64), randn(32, 16, 4, 64)
    table = torch.randperm(32).view(4, 8)
    example = (randn(4, 4, 64), *caches, table, torch.full((4,), 128), 64)
    freed = randn(3, 16, 1, 16)
    freed[0] = math.nan
    table = torch.tensor([[0, 1, 2]])
    trigger = (randn(1, 1, 16), randn(3, 16, 1, 16), freed, table, torch.tensor([36]), 16)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/sgl-project/sglang/pull/34273",
    "The sliding window of extend attention takes in one key too many.",
)
def window_one_too_wide():
    def reference(q, k, v, sliding_window=-1):
        queries, keys = q.shape[-2], k.shape[-2]
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        mask = distance >= 0
        if sliding_window > 0:
            mask &= distance < sliding_window
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.masked_fill(~mask, -math.inf).softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, sliding_window=-1, *, faulty):
        block, keys = 64, k.shape[-2]
        assert q.shape[-2] <= keys == v.shape[-2]
        rows = keys - q.shape[-2] + torch.arange(q.shape[-2])[:, None]

        def tiles():
            for start in range(0, keys, block):
                columns = torch.arange(start, min(start + block, keys))
                mask = rows >= columns
                if sliding_window > 0:
                    reach = columns + sliding_window
                    mask &= rows <= reach if faulty else rows < reach
                scores = q.float() @ k[..., columns, :].float().mT * q.shape[-1] ** -0.5
                yield scores.masked_fill(~mask, -math.inf), v[..., columns, :].float()

        return online_softmax(tiles()).to(q.dtype)

    example = (randn(4, 64, 64), randn(4, 128, 64), randn(4, 128, 64))
    trigger = Call(randn(1, 4, 16), randn(1, 8, 16), randn(1, 8, 16), sliding_window=4)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/issues/56578",
    "The soft cap's tanh is a ratio of exponentials, which is inf / inf for a large score.",
)
def softcap_overflow():
    def reference(q, k, v, softcap=50.0):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, softcap=50.0, *, faulty):
        assert k.shape[-2] == v.shape[-2] > 0

        def capped(scores):
            if not faulty:
                return softcap * (scores / softcap).tanh()
            up, down = (scores / softcap).exp(), (-scores / softcap).exp()
            return softcap * (up - down) / (up + down)

        def tiles():
            for keys, values in zip(k.split(32, -2), v.split(32, -2), strict=True):
                scores = q.float() @ keys.float().mT * q.shape[-1] ** -0.5
                yield capped(scores) if softcap > 0 else scores, values.float()

        return online_softmax(tiles()).to(q.dtype)

    example = tuple(randn(2, 4, 64, 64) for _ in range(3))
    trigger = (randn(1, 1, 8, 16) * 64, randn(1, 1, 8, 16) * 64, randn(1, 1, 8, 16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/hpcaitech/ColossalAI/pull/6444",
    "The keys' head count is read from the queries, so the next token's keys are rotated too.",
)
def rotary_key_heads():
    def reference(q, k, cos, sin):
        def rotate(x):
            a, b = x.float().chunk(2, -1)
            c, s = cos[:, None].float(), sin[:, None].float()
            return torch.cat([a * c - b * s, a * s + b * c], -1).to(x.dtype)

        return rotate(q), rotate(k)

    def kernel(q, k, cos, sin, *, faulty):
        tokens, q_heads, dim = q.shape
        assert (k.shape[0], k.shape[2]) == (tokens, dim)
        assert cos.shape == sin.shape == (tokens, dim / 2)

        def launch(x, heads):
            memory = x.float().reshape(-1, dim).clone()
            for head in range(heads):
                rows = torch.arange(tokens) * x.shape[1] + head
                inside = rows < len(memory)
                a, b = memory[rows[inside]].chunk(2, -1)
                c, s = cos[inside].float(), sin[inside].float()
                memory[rows[inside]] = torch.cat([a * c - b * s, a * s + b * c], -1)
            return memory.view(x.shape).to(x.dtype)

        return launch(q, q_heads), launch(k, q_heads if faulty else k.shape[1])

    def call(tokens, q_heads, k_heads, dim):
        angles = torch.randn(tokens, dim // 2)
        tables = angles.cos().bfloat16(), angles.sin().bfloat16()
        return randn(tokens, q_heads, dim), randn(tokens, k_heads, dim), *tables

    return reference, kernel, call(64, 8, 8, 64), call(4, 4, 2, 16)


@bug(
    "https://github.com/vllm-project/vllm/issues/49290",
    "Multimodal rotary always pairs the two halves, even when neighbours are asked for.",
)
def mrope_pairing():
    def reference(x, cos, sin, mrope_section, is_neox_style=True):
        def merge(table):
            parts = table.float().split(mrope_section, -1)
            return torch.cat([part[i] for i, part in enumerate(parts)], -1)[:, None]

        c, s = merge(cos), merge(sin)
        if is_neox_style:
            a, b = x.float().chunk(2, -1)
            return torch.cat([a * c - b * s, b * c + a * s], -1).to(x.dtype)
        a, b = x[..., ::2].float(), x[..., 1::2].float()
        return torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2).to(x.dtype)

    def kernel(x, cos, sin, mrope_section, is_neox_style=True, *, faulty):
        tokens, _, dim = x.shape
        time, height, width = mrope_section
        assert 2 * (time + height + width) == dim
        assert cos.shape == sin.shape == (3, tokens, dim // 2)
        lanes = torch.arange(dim // 2)
        axis = (lanes >= time).long() + (lanes >= time + height)
        c, s = (table[axis, :, lanes].T[:, None].float() for table in (cos, sin))
        halves = is_neox_style or faulty
        left, right = (lanes, lanes + dim // 2) if halves else (2 * lanes, 2 * lanes + 1)
        a, b = x[..., left].float(), x[..., right].float()
        out = torch.empty(x.shape)
        out[..., left], out[..., right] = a * c - b * s, b * c + a * s
        return out.to(x.dtype)

    angles = torch.randn(3, 32, 32)
    example = (randn(32, 4, 64), angles.cos().bfloat16(), angles.sin().bfloat16(), [16, 8, 8])
    return reference, kernel, example, Call(*example, is_neox_style=False)


@bug(
    "https://github.com/MetaX-MACA/vLLM-metax/issues/270",
    "The path for 8 of 128 experts leaves the selection bias in the routing weights.",
)
def router_special_case():
    def reference(gating, topk, bias=None, renormalize=False):
        scores = gating.float().softmax(-1)
        ids = (scores if bias is None else scores + bias).topk(topk, -1).indices
        weights = scores.gather(-1, ids)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights, ids

    def kernel(gating, topk, bias=None, renormalize=False, *, faulty):
        _, experts = gating.shape
        scores = gating.float().softmax(-1)
        weights, ids = (scores if bias is None else scores + bias).topk(topk, -1)
        if not (faulty and (experts, topk) == (128, 8)):
            weights = scores.gather(-1, ids)
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids

    example = (randn(32, 16), 2, torch.randn(16))
    trigger = (randn(2, 128), 8, torch.randn(128))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/pull/46408",
    "The sum over a token's experts takes in the unwritten slots whose id is -1.",
)
def sum_over_absent_experts():
    def reference(expert_out, topk_ids):
        local = (topk_ids >= 0)[..., None]
        return torch.where(local, expert_out.float(), 0).sum(1).to(expert_out.dtype)

    def kernel(expert_out, topk_ids, *, faulty):
        tokens, topk, hidden = expert_out.shape
        assert topk_ids.shape == (tokens, topk)
        acc = torch.zeros(tokens, hidden)
        for slot in range(topk):
            rows = expert_out[:, slot].float()
            acc += rows if faulty else rows.masked_fill(topk_ids[:, slot, None] < 0, 0)
        return acc.to(expert_out.dtype)

    example = (randn(32, 4, 128), torch.rand(32, 16).topk(4).indices)
    trigger = (randn(2, 2, 16), torch.tensor([[0, -1], [1, 2]]))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/pull/195829",
    "The row's maximum is added back before the target is taken off; a large offset eats the loss.",
)
def loss_under_common_offset():
    def reference(logits, target):
        return F.cross_entropy(logits.float(), target, reduction="none")

    def kernel(logits, target, *, faulty):
        rows, vocab = logits.shape
        live = target != -100
        assert target.shape == (rows,)
        assert within(target[live], vocab)
        top = logits.float().amax(-1)
        total = sum((x.float() - top[:, None]).exp().sum(-1) for x in logits.split(256, -1))
        chosen = logits[torch.arange(rows), target * live].float()
        loss = (top + total.log()) - chosen if faulty else total.log() - (chosen - top)
        return loss.masked_fill(~live, 0)

    example = (randn(32, 1024), torch.randint(1024, (32,)))
    trigger = (randn(4, 16) + 2.0**26, torch.randint(16, (4,)))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/apple/ml-cross-entropy/pull/53",
    "The target's logit gets the bias once for each block of the hidden dimension.",
)
def bias_once_a_block():
    def reference(hidden, classifier, target, bias=None):
        logits = hidden.float() @ classifier.float().T
        if bias is not None:
            logits = logits + bias.float()
        return F.cross_entropy(logits, target, reduction="none")

    def kernel(hidden, classifier, target, bias=None, *, faulty):
        (rows, dim), vocab = hidden.shape, len(classifier)
        live = target != -100
        assert classifier.shape == (vocab, dim)
        assert target.shape == (rows,)
        assert bias is None or bias.shape == (vocab,)
        assert within(target[live], vocab)
        logits = hidden.float() @ classifier.float().T
        if bias is not None:
            logits += bias.float()
        top, target = logits.amax(-1), target * live
        chosen = logits[torch.arange(rows), target]
        if faulty and bias is not None:
            # One program for each block of the dot product, and each of them adds the bias.
            chosen = chosen + (cdiv(dim, 128) - 1) * bias[target].float()
        loss = (logits - top[:, None]).exp().sum(-1).log() - (chosen - top)
        return loss.masked_fill(~live, 0)

    example = (randn(32, 256), randn(512, 256) / 16, torch.randint(512, (32,)))
    trigger = (randn(8, 256), randn(16, 256) / 16, torch.randint(16, (8,)), randn(16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/chelsea0x3b/dfdx/pull/588",
    "Gather finds an output's row by dividing by the input's width.",
)
def gather_row_width():
    def reference(x, index):
        return x.gather(1, index)

    def kernel(x, index, *, faulty):
        (rows, width), (out_rows, out_width) = x.shape, index.shape
        assert out_rows <= rows
        assert within(index, width)
        row = torch.arange(index.numel()) // (width if faulty else out_width)
        offsets = row * width + index.flatten()
        return x.flatten()[offsets.clamp(max=x.numel() - 1)].view(index.shape)

    example = (randn(16, 64), torch.randint(64, (16, 64)))
    trigger = (randn(10, 10), torch.arange(5).repeat(10, 1))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ModelCloud/GPTQModel/pull/2258",
    "Three-bit weights, some of which straddle two words, are unpacked from the wrong bits.",
)
def three_bit_unpacking():
    def reference(qweight, scales, zeros, g_idx, bits=4):
        words, columns = qweight[:, None], qweight.shape[1]
        if bits == 3:
            stream = (words >> torch.arange(32)[:, None]) & 1
            codes = (stream.reshape(-1, 3, columns) << torch.arange(3)[:, None]).sum(1)
        else:
            codes = (words >> torch.arange(0, 32, bits)[:, None]) & (2**bits - 1)
            codes = codes.reshape(-1, columns)
        return ((codes - zeros[g_idx]) * scales[g_idx].float()).to(scales.dtype)

    def kernel(qweight, scales, zeros, g_idx, bits=4, *, faulty):
        assert bits in (2, 3, 4, 8)
        assert len(g_idx) * bits == len(qweight) * 32
        assert within(g_idx, len(scales))
        words, k = F.pad(qweight.long() & 0xFFFFFFFF, (0, 0, 0, 1)), torch.arange(len(g_idx))
        if faulty:
            row, shift = (k // (32 // bits)).clamp(max=len(qweight) - 1), k % (32 // bits) * bits
        else:
            row, shift = k * bits // 32, k * bits % 32
        both = words[row] | (words[row + 1] & 0xFF) << 32
        codes = (both >> shift[:, None]) & (2**bits - 1)
        return ((codes - zeros[g_idx]) * scales[g_idx].float()).to(scales.dtype)

    def call(rows, columns, group, bits):
        qweight = torch.randint(-(2**31), 2**31, (rows * bits // 32, columns), dtype=torch.int32)
        scales = (torch.rand(rows // group, columns) / 16).bfloat16()
        zeros = torch.randint(2**bits, scales.shape, dtype=torch.int32)
        return qweight, scales, zeros, torch.arange(rows) // group, bits

    return reference, kernel, call(256, 64, 128, 4), call(32, 8, 32, 3)


@bug(
    "https://github.com/vllm-project/vllm/issues/47303",
    "The last block of K loads its scales with no mask, and a stray 0xff turns zeros into NaN.",
)
def scales_past_the_end():
    def reference(x, weight, scales):
        factors = torch.exp2(scales.float() - 127).repeat_interleave(32, -1)
        return (x.float() @ (weight.float() * factors).T).to(x.dtype)

    def kernel(x, weight, scales, *, faulty):
        block, (outputs, depth) = 128, weight.shape
        assert x.shape[-1] == depth
        assert scales.shape == (outputs, depth / 32)
        memory = F.pad(scales.flatten(), (0, block // 32), value=0xFF)
        left, right = (F.pad(each.float(), (0, -depth % block)) for each in (x, weight))
        acc = torch.zeros(*x.shape[:-1], outputs)
        for start in range(0, depth, block):
            k = start + torch.arange(block)
            loaded = memory[torch.arange(outputs)[:, None] * (depth // 32) + k // 32]
            if not faulty:
                loaded = loaded.masked_fill(k >= depth, 0)
            acc += left[..., k] @ (right[:, k] * torch.exp2(loaded.float() - 127)).T
        return acc.to(x.dtype)

    def call(rows, outputs, depth):
        weight = torch.randint(-7, 8, (outputs, depth), dtype=torch.int8)
        scales = torch.randint(120, 126, (outputs, depth // 32), dtype=torch.uint8)
        return randn(rows, depth), weight, scales

    return reference, kernel, call(16, 64, 256), call(2, 4, 160)


@bug(
    "https://github.com/flashinfer-ai/flashinfer/pull/527",
    "Appending to a paged cache takes the cache to be contiguous.",
)
def append_ignores_strides():
    def reference(key, value, k_cache, v_cache, page_table, positions):
        page = k_cache.shape[1]
        for i, position in enumerate(positions.tolist()):
            k_cache[page_table[i, position // page], position % page] = key[i]
            v_cache[page_table[i, position // page], position % page] = value[i]
        return k_cache, v_cache

    def kernel(key, value, k_cache, v_cache, page_table, positions, *, faulty):
        pages, page, heads, dim = k_cache.shape
        assert v_cache.shape == k_cache.shape
        assert within(positions, page_table.shape[1] * page)
        for new, cache in ((key, k_cache), (value, v_cache)):
            strides = (page * heads * dim, heads * dim, dim, 1) if faulty else cache.stride()
            memory = cache.as_strided(cache.shape, strides)
            for i, position in enumerate(positions.tolist()):
                number = int(page_table[i, position // page])
                assert 0 <= number < pages
                memory[number, position % page] = new[i]
        return k_cache, v_cache

    new = randn(4, 4, 64), randn(4, 4, 64)
    where = torch.randperm(16).view(4, 4), torch.randint(64, (4,))
    example = (*new, randn(16, 16, 4, 64), randn(16, 16, 4, 64), *where)
    trigger = (*new, *randn(16, 2, 16, 4, 64).unbind(1), *where)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/pytorch/pytorch/pull/36820",
    "Max pooling's backward grid has height and width swapped, and misses part of the longer.",
)
def pool_grid_swapped():
    def reference(x, kernel_size=2, stride=None):
        return F.max_pool3d(x.float(), kernel_size, stride).to(x.dtype)

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kernel_size, stride, faulty):
            out, ctx.winners = F.max_pool3d(x.float(), kernel_size, stride, return_indices=True)
            ctx.shape, ctx.faulty = x.shape, faulty
            return out.to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            height, width = reversed(grad.shape[-2:]) if ctx.faulty else grad.shape[-2:]
            covered = (..., slice(cdiv(height, 8) * 8), slice(cdiv(width, 32) * 32))
            winners, values = (x[covered].flatten(-3) for x in (ctx.winners, grad.float()))
            out = torch.zeros(ctx.shape).flatten(-3).scatter_add_(-1, winners, values)
            return out.view(ctx.shape).to(grad.dtype), None, None, None

    def kernel(x, kernel_size=2, stride=None, *, faulty):
        return Pool.apply(x, kernel_size, stride, faulty)

    example = (randn(2, 4, 8, 16, 16, grad=True),)
    trigger = (randn(1, 1, 2, 32, 4, grad=True),)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/tracel-ai/cubek/pull/648",
    "In ceil mode, average pooling's backward divides by the part of a window past the padding.",
)
def ceil_mode_divisor():
    def reference(x, kernel_size, stride, padding=0, ceil_mode=False, count_include_pad=True):
        out = F.avg_pool2d(x.float(), kernel_size, stride, padding, ceil_mode, count_include_pad)
        return out.to(x.dtype)

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, options, faulty):
            ctx.shape, ctx.options, ctx.faulty = x.shape, options, faulty
            return F.avg_pool2d(x.float(), *options).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            window, stride, padding, _, count_include_pad = ctx.options

            def shares(axis):
                size, at = ctx.shape[axis], torch.arange(ctx.shape[axis])
                extent, step, pad = (pair(x)[axis] for x in (window, stride or window, padding))
                start = torch.arange(grad.shape[axis])[:, None] * step - pad
                inside = (at >= start) & (at < start + extent)
                if not count_include_pad:
                    return inside / inside.sum(-1, keepdim=True)
                end = start + extent if ctx.faulty else (start + extent).clamp(max=size + pad)
                return inside / (end - start)

            return (shares(-2).T @ grad.float() @ shares(-1)).to(grad.dtype), None, None

    def kernel(
        x, kernel_size, stride, padding=0, ceil_mode=False, count_include_pad=True, *, faulty
    ):
        return Pool.apply(x, (kernel_size, stride, padding, ceil_mode, count_include_pad), faulty)

    example = (randn(2, 8, 32, 32, grad=True), 2, 2)
    trigger = Call(randn(1, 1, 5, 5, grad=True), 2, 2, ceil_mode=True)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/triton-lang/triton/issues/11406",
    "A tile's softmax drops the reduced axis, so along rows it is broadcast the wrong way.",
)
def softmax_dropped_axis():
    def reference(x, dim=0):
        return x.float().softmax(dim).to(x.dtype)

    def kernel(x, dim=0, *, faulty):
        assert x.dim() == 2
        tile = x.float()
        weights = (tile - tile.amax(dim, keepdim=not faulty)).exp()
        return (weights / weights.sum(dim, keepdim=not faulty)).to(x.dtype)

    return reference, kernel, (randn(64, 64),), Call(randn(4, 4), dim=1)


@bug(
    "https://github.com/bitsandbytes-foundation/bitsandbytes/pull/2040",
    "Adam decays the weights after the step, and so shrinks the step as well.",
)
def decay_after_step():
    def reference(p, grad, m, v, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        m = betas[0] * m + (1 - betas[0]) * grad
        v = betas[1] * v + (1 - betas[1]) * grad * grad
        update = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        return p * (1 - lr * weight_decay) - lr * update, m, v

    def kernel(
        p, grad, m, v, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, *, faulty
    ):
        assert p.shape == grad.shape == m.shape == v.shape
        assert step >= 1
        first, second = 1 - betas[0] ** step, 1 - betas[1] ** step
        m = betas[0] * m + (1 - betas[0]) * grad
        v = betas[1] * v + (1 - betas[1]) * grad * grad
        move, keep = lr * (m / first / ((v / second).sqrt() + eps)), 1 - lr * weight_decay
        return (p - move) * keep if faulty else p * keep - move, m, v

    example = (*(torch.randn(64, 64) for _ in range(3)), torch.rand(64, 64), 8)
    trigger = Call(*example, lr=0.5, weight_decay=0.5)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/jdermody/brightwire/issues/22",
    "Im2col splits its indices by the wrong side of the output and of the filter.",
)
def im2col_sides():
    def reference(x, kernel_size, stride=1):
        return F.unfold(x, kernel_size, stride=stride)

    def kernel(x, kernel_size, stride=1, *, faulty):
        height, width = x.shape[-2:]
        (tall, wide), (down, across) = pair(kernel_size), pair(stride)
        rows, columns = (height - tall) // down + 1, (width - wide) // across + 1
        assert min(rows, columns) > 0
        patch, tap = torch.arange(rows * columns), torch.arange(tall * wide)[:, None]
        patches, taps = (rows, tall) if faulty else (columns, wide)
        y, left = patch // patches * down + tap // taps, patch % patches * across + tap % taps
        offsets = (y * width + left).clamp(max=height * width - 1)
        return x.flatten(-2)[..., offsets].flatten(-3, -2)

    return reference, kernel, (randn(2, 4, 16, 16), 3), (randn(1, 1, 4, 6), 3)


@bug(
    "https://github.com/pytorch/pytorch/pull/173894",
    "Softplus takes exp of all that is under the threshold, which overflows if that is high.",
)
def softplus_high_threshold():
    def reference(x, beta=1.0, threshold=20.0):
        z = x.float() * beta
        soft = torch.logaddexp(z, torch.zeros_like(z)) / beta
        return torch.where(z > threshold, x.float(), soft).to(x.dtype)

    def kernel(x, beta=1.0, threshold=20.0, *, faulty):
        z = x.float() * beta
        soft = z.exp().log1p() if faulty else z.clamp(min=0) + (-z.abs()).exp().log1p()
        return torch.where(z > threshold, x.float(), soft / beta).to(x.dtype)

    trigger = Call(torch.tensor([0.5, -1.0, 2.0]).bfloat16(), beta=100.0, threshold=1000.0)
    return reference, kernel, (randn(32, 256),), trigger
