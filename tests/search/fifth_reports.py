"""Twenty reported kernel bugs, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Block sizes are
the imitations' own, and so is the mechanism where a report only names the fault. Reports whose
input nothing in the reference or the example shows to be valid are left out.
"""

import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def cdiv(a, b):
    return -(-a // b)


def memory(x):
    """What a pointer to the tensor's first element reaches, up to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span if x.numel() else 0,), (1,))


def offsets(shape, strides):
    found = torch.zeros((), dtype=torch.long)
    for size, stride in zip(shape, strides, strict=True):
        found = found[..., None] + torch.arange(size) * stride
    return found


def load(x, at):
    """Reads through a pointer. Beyond the tensor there are zeros."""
    flat = memory(x)
    inside = at < len(flat)
    return flat[at * inside].masked_fill(~inside, 0)


def store(x, at, values):
    """Writes through a pointer. What lands beyond the tensor is lost."""
    flat = memory(x)
    inside = at < len(flat)
    flat[at[inside]] = values[inside].to(x.dtype)


def are_within(index, size):
    return not index.is_floating_point() and bool(((index >= 0) & (index < size)).all())


def are_slots(slots, tokens, size):
    return slots.shape == (tokens,) and are_within(slots, size) and len(slots.unique()) == tokens


def partial_attention(scores, values):
    """One split's output, and its scores' log-sum-exp."""
    top = scores.amax(-1, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    return weights @ values / total.masked_fill(total == 0, 1), top + total.log()


@bug(
    "https://github.com/flagos-ai/FlagAttention/issues/25",
    "A row whose window misses the first block of keys takes -inf from -inf, and is NaN.",
)
def window_misses_a_block():
    def reference(q, k, v, window_size):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        rows, cols = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        scores = scores.masked_fill((cols > rows) | (cols <= rows - window_size), -math.inf)
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v, window_size, *, faulty):
        assert q.dim() == 4
        assert q.shape == k.shape == v.shape
        assert window_size > 0
        length, block = q.shape[-2], 128
        out = torch.empty_like(q)
        for start in range(0, length, block):
            rows = torch.arange(start, min(start + block, length))
            acc = torch.zeros_like(q[:, :, rows], dtype=torch.float32)
            total = torch.zeros_like(acc[..., :1])
            top = torch.full_like(total, -math.inf)
            for first in range(0, start + 1, block):
                cols = torch.arange(first, min(first + block, length))
                scores = q[:, :, rows].float() @ k[:, :, cols].float().mT / math.sqrt(q.shape[-1])
                distance = rows[:, None] - cols
                scores = scores.masked_fill((distance < 0) | (distance >= window_size), -math.inf)
                new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
                shift = new_top if faulty else new_top.masked_fill(new_top == -math.inf, 0)
                weights, decay = (scores - shift).exp(), (top - shift).exp()
                acc = acc * decay + weights @ v[:, :, cols].float()
                total, top = total * decay + weights.sum(-1, keepdim=True), new_top
            out[:, :, rows] = (acc / total).to(q.dtype)
        return out

    example = (*(randn(2, 4, 128, 64) for _ in range(3)), 32)
    trigger = (*(randn(1, 1, 192, 16) for _ in range(3)), 32)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ROCm/rocm-libraries/pull/8426",
    "With beta = 0 a softmax still scales what its output buffer held, so a NaN there stays.",
)
def softmax_reads_its_output():
    def reference(x, out, alpha=1.0, beta=0.0):
        result = alpha * x.float().softmax(-1)
        if beta != 0:
            result = result + beta * out.float()
        return out.copy_(result)

    def kernel(x, out, alpha=1.0, beta=0.0, *, faulty):
        assert x.dim() == 2
        assert x.shape == out.shape
        for start in range(0, len(x), 64):
            rows = slice(start, start + 64)
            tile = x[rows].float()
            tile = (tile - tile.amax(-1, keepdim=True)).exp()
            tile = alpha * (tile / tile.sum(-1, keepdim=True))
            if faulty or beta != 0:
                tile = tile + beta * out[rows].float()
            out[rows] = tile.to(out.dtype)
        return out

    example = (randn(64, 256), torch.zeros(64, 256, dtype=torch.bfloat16))
    trigger = (randn(2, 8), torch.full((2, 8), math.nan, dtype=torch.bfloat16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ROCm/AMDMIGraphX/pull/4919",
    "ScatterND reads an index's components side by side, though the indices are transposed.",
)
def scatter_nd_packed_indices():
    def reference(data, indices, updates):
        out = data.clone()
        out[indices.unbind(-1)] = updates
        return out

    def kernel(data, indices, updates, *, faulty):
        assert indices.dim() == 2
        count, depth = indices.shape
        assert updates.shape == (count, *data.shape[depth:])
        step = 1 if faulty else indices.stride(1)
        found = load(indices, offsets(indices.shape, (indices.stride(0), step)))
        out = data.clone()
        out[found.unbind(-1)] = updates
        return out

    def call(size, count, width):
        cells = torch.randperm(size * size)[:count]
        indices = torch.stack([cells // size, cells % size], -1)
        return randn(size, size, width), indices, randn(count, width)

    data, indices, updates = call(4, 4, 2)
    return reference, kernel, call(16, 32, 64), (data, indices.T.contiguous().T, updates)


@bug(
    "https://github.com/FlashML-org/FreeToken/pull/354",
    "A quantising cache store walks the values' rows by the keys' pitch.",
)
def one_pitch_for_keys_and_values():
    def reference(k, v, k_cache, v_cache, k_scale, v_scale, slots):
        for x, cache, scales in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
            scale = x.float().abs().amax(-1).clamp(min=1e-10) / FP8_MAX
            cache[slots] = (x.float() / scale[..., None]).clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)
            scales[slots] = scale
        return k_cache, v_cache, k_scale, v_scale

    def kernel(k, v, k_cache, v_cache, k_scale, v_scale, slots, *, faulty):
        assert k.dim() == 3
        assert k.shape == v.shape
        assert k_cache.shape == v_cache.shape == (len(k_cache), *k.shape[1:])
        assert k_scale.shape == v_scale.shape == k_cache.shape[:2]
        assert are_slots(slots, len(k), len(k_cache))
        for x, cache, scales in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
            pitch = k.stride(0) if faulty else x.stride(0)
            tile = load(x, offsets(x.shape, (pitch, *x.stride()[1:]))).float()
            scale = tile.abs().amax(-1).clamp(min=1e-10) / FP8_MAX
            cache[slots] = (tile / scale[..., None]).clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)
            scales[slots] = scale
        return k_cache, v_cache, k_scale, v_scale

    def call(k, v, size):
        caches = (torch.zeros(size, *k.shape[1:]).to(FP8) for _ in range(2))
        scales = (torch.ones(size, k.shape[1]) for _ in range(2))
        return k, v, *caches, *scales, torch.randperm(size)[: len(k)]

    example = call(randn(16, 4, 64), randn(16, 4, 64), 64)
    trigger = call(randn(4, 2, 8), randn(4, 6, 8)[:, 4:], 8)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ROCm/aiter/pull/5614",
    "Paged logits take a token's position for a table column, as if each page held one token.",
)
def pages_of_one_token():
    def reference(q, kv_cache, weights, context_lens, block_tables, max_model_len):
        logits = torch.full((len(q), max_model_len), -math.inf)
        for i, length in enumerate(context_lens.tolist()):
            pages = block_tables[i, : cdiv(length, kv_cache.shape[1])]
            keys = kv_cache[pages].flatten(0, 1)[:length].float()
            logits[i, :length] = weights[i].float() @ (q[i].float() @ keys.T).relu()
        return logits

    def kernel(q, kv_cache, weights, context_lens, block_tables, max_model_len, *, faulty):
        (batch, heads, dim), (pages, page_size, _) = q.shape, kv_cache.shape
        assert kv_cache.shape[2] == dim
        assert weights.shape == (batch, heads)
        assert context_lens.shape == block_tables.shape[:-1] == (batch,)
        assert are_within(context_lens, min(max_model_len, block_tables.shape[1] * page_size) + 1)
        logits = torch.full((batch, max_model_len), -math.inf)
        for i, length in enumerate(context_lens.tolist()):
            for start in range(0, length, 256):
                at = torch.arange(start, min(start + 256, length))
                column, within = (at, at * 0) if faulty else (at // page_size, at % page_size)
                page = load(block_tables[i], column * block_tables.stride(1))
                assert are_within(page, pages)
                scores = (q[i].float() @ kv_cache[page, within].float().T).relu()
                logits[i, at] = weights[i].float() @ scores
        return logits

    def call(batch, length, page_size):
        pages = batch * length // page_size
        tables = torch.randperm(pages).view(batch, -1).int()
        lens = torch.full((batch,), length, dtype=torch.int32)
        weights = torch.randn(batch, 8)
        return randn(batch, 8, 64), randn(pages, page_size, 64), weights, lens, tables, length

    return reference, kernel, call(4, 64, 1), call(1, 8, 4)


@bug(
    "https://github.com/vllm-project/vllm/issues/49716",
    "The scales' strides come from the cache's shape, so they land astray when pages are padded.",
)
def scales_in_padded_pages():
    def reference(key, key_cache, scale_cache, slot_mapping):
        scale = key.float().abs().amax(-1).clamp(min=1e-6) / 127
        page, within = slot_mapping // key_cache.shape[1], slot_mapping % key_cache.shape[1]
        key_cache[page, within] = (key.float() / scale[..., None]).round().to(torch.int8)
        scale_cache[page, within] = scale
        return key_cache, scale_cache

    def kernel(key, key_cache, scale_cache, slot_mapping, *, faulty):
        pages, page_size, heads, dim = key_cache.shape
        assert key.shape[1:] == (heads, dim)
        assert scale_cache.shape == (pages, page_size, heads)
        assert are_slots(slot_mapping, len(key), pages * page_size)
        page, within = slot_mapping // page_size, slot_mapping % page_size
        scale = key.float().abs().amax(-1).clamp(min=1e-6) / 127
        key_cache[page, within] = (key.float() / scale[..., None]).round().to(torch.int8)
        strides = (page_size * heads, heads, 1) if faulty else scale_cache.stride()
        rows = page * strides[0] + within * strides[1]
        store(scale_cache, rows[:, None] + torch.arange(heads) * strides[2], scale)
        return key_cache, scale_cache

    def call(tokens, pages, page_size, padding):
        cache = torch.zeros(pages, page_size + padding, 4, 64, dtype=torch.int8)[:, :page_size]
        scales = torch.zeros(pages, page_size + padding, 4)[:, :page_size]
        return randn(tokens, 4, 64), cache, scales, torch.randperm(pages * page_size)[:tokens]

    return reference, kernel, call(32, 8, 16, 0), call(4, 2, 2, 1)


@bug(
    "https://github.com/IntelPython/dpnp/pull/3063",
    "In a scan of three levels, every row's middle carries are added to the first row's.",
)
def scan_of_three_levels():
    def reference(x):
        return x.float().cumsum(-1).to(x.dtype)

    def kernel(x, *, faulty):
        chunk = 1024

        def scan(rows, is_middle):
            length = rows.shape[1]
            if length <= chunk:
                return rows.cumsum(-1)
            local = F.pad(rows, (0, -length % chunk)).unflatten(1, (-1, chunk)).cumsum(-1)
            carries = scan(local[..., -1], True)[:, :-1, None]
            if faulty and is_middle:
                local[0, 1:] += carries.sum(0)
            else:
                local[:, 1:] += carries
            return local.flatten(1)[:, :length]

        return scan(x.float().reshape(-1, x.shape[-1]), False).reshape(x.shape).to(x.dtype)

    return reference, kernel, (randn(8, 4096),), (randn(2, 2**20 + 4096),)


@bug(
    "https://github.com/state-spaces/mamba/pull/574",
    "Past softplus's threshold of 20, the backward pass takes the step's gradient for the step.",
)
def softplus_threshold_in_backward():
    def reference(dt, A, dt_bias, chunk_size, dt_softplus=True):
        steps = dt.float() + dt_bias.float()
        if dt_softplus:
            steps = F.softplus(steps)
        steps = F.pad(steps.mT, (0, -dt.shape[1] % chunk_size)).unflatten(-1, (-1, chunk_size))
        return (steps * A.float()[:, None, None]).cumsum(-1), steps

    class ChunkCumsum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, dt, A, dt_bias, chunk_size, dt_softplus, faulty):
            ctx.save_for_backward(dt, A, dt_bias)
            ctx.options = dt_softplus, faulty
            steps = dt.float() + dt_bias.float()
            if dt_softplus:
                steps = torch.where(steps <= 20, steps.exp().log1p(), steps)
            steps = F.pad(steps.mT, (0, -dt.shape[1] % chunk_size)).unflatten(-1, (-1, chunk_size))
            return (steps * A.float()[:, None, None]).cumsum(-1), steps.clone()

        @staticmethod
        def backward(ctx, d_cumsum, d_steps):
            (dt, A, dt_bias), (dt_softplus, faulty) = ctx.saved_tensors, ctx.options
            d_decay = d_cumsum.flip(-1).cumsum(-1).flip(-1).flatten(2).mT[:, : dt.shape[1]]
            ddt = d_decay * A.float() + d_steps.flatten(2).mT[:, : dt.shape[1]]
            steps = raw = dt.float() + dt_bias.float()
            if dt_softplus:
                steps = torch.where(raw <= 20, raw.exp().log1p(), ddt if faulty else raw)
                ddt = torch.where(raw <= 20, ddt * raw.sigmoid(), ddt)
            dA, d_bias = (d_decay * steps).sum((0, 1)), ddt.sum((0, 1))
            return ddt.to(dt.dtype), dA.to(A.dtype), d_bias.to(dt_bias.dtype), None, None, None

    def kernel(dt, A, dt_bias, chunk_size, dt_softplus=True, *, faulty):
        assert dt.dim() == 3
        assert A.shape == dt_bias.shape == dt.shape[2:]
        return ChunkCumsum.apply(dt, A, dt_bias, chunk_size, dt_softplus, faulty)

    def call(batch, length, heads, chunk_size, mean):
        dt = (randn(batch, length, heads) + mean).requires_grad_()
        A = (-torch.rand(heads).exp()).requires_grad_()
        return dt, A, randn(heads, dtype=torch.float32, grad=True), chunk_size

    return reference, kernel, call(2, 128, 8, 64, 0), call(1, 8, 2, 4, 24)


@bug(
    "https://github.com/torch/cunn/pull/470",
    "A depthwise convolution mixes up height and width, which only a square image hides.",
)
def depthwise_height_for_width():
    def reference(x, weight, bias, stride=1, padding=1):
        out = F.conv2d(x.float(), weight.float(), bias.float(), stride, padding, groups=x.shape[1])
        return out.to(x.dtype)

    def kernel(x, weight, bias, stride=1, padding=1, *, faulty):
        batch, channels, height, width = x.shape
        planes, per_group, *window = weight.shape
        assert per_group == 1
        assert planes % channels == 0
        assert bias.shape == (planes,)
        assert padding >= 0
        sizes = [
            (n + 2 * padding - k) // stride + 1 for n, k in zip(x.shape[2:], window, strict=True)
        ]
        image = x.float().reshape(batch * channels, 1, *x.shape[2:])
        if faulty:
            image = image.reshape(-1, 1, width, height)
        columns = F.unfold(image, window, padding=padding, stride=stride)
        columns = F.pad(columns, (0, math.prod(sizes) - columns.shape[-1]))
        filters = weight.float().reshape(channels, planes // channels, -1)
        out = filters @ columns.unflatten(0, (batch, channels))
        return (out.reshape(batch, planes, *sizes) + bias.float()[:, None, None]).to(x.dtype)

    example = (randn(2, 8, 16, 16), randn(8, 1, 3, 3), randn(8))
    trigger = (randn(1, 2, 4, 6), randn(2, 1, 3, 3), randn(2))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm-ascend/pull/13847",
    "Top-k keeps only what is strictly above its pivot, and loses the logits that tie there.",
)
def top_k_ties_at_the_pivot():
    def reference(logits, k):
        ordered = logits.sort(-1).values
        threshold = ordered.gather(-1, logits.shape[-1] - k.long()[:, None])
        return logits.masked_fill(logits < threshold, -math.inf)

    def kernel(logits, k, *, faulty):
        batch, vocab = logits.shape
        assert k.shape == (batch,)
        assert are_within(k - 1, vocab)
        out = logits.clone()
        for row, count in enumerate(k.tolist()):
            if count == vocab:
                continue
            last, pivot = logits[row].topk(count + 1).values[-2:]
            dropped = logits[row] <= pivot
            if not faulty:
                dropped &= logits[row] < last
            out[row] = logits[row].masked_fill(dropped, -math.inf)
        return out

    example = (torch.randn(8, 1024), torch.randint(1, 64, (8,), dtype=torch.int32))
    trigger = (torch.tensor([[3.0, 1.0, 0.0, 1.0]]), torch.tensor([2], dtype=torch.int32))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ServiceNow/Fast-LLM/issues/228",
    "The logits' scale misses the reloaded label logit, and the label's part of the gradient.",
)
def logit_scale_misses_the_label():
    def reference(logits, target, logits_scale_factor=1.0):
        return F.cross_entropy(logits.float() * logits_scale_factor, target)

    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target, scale, faulty):
            valid = (target != -100)[:, None]
            label = target[:, None] * valid
            scaled = logits.float() * scale
            shifted = scaled - scaled.amax(-1, keepdim=True)
            total = shifted.exp().sum(-1, keepdim=True)
            reloaded = (logits.float() if faulty else scaled).gather(1, label)
            losses = total.log() - (reloaded - scaled.amax(-1, keepdim=True))
            probs, hot = shifted.exp() / total, torch.zeros_like(scaled).scatter(1, label, 1.0)
            grad = probs * scale - hot if faulty else (probs - hot) * scale
            ctx.save_for_backward(torch.where(valid, grad / valid.sum(), 0))
            ctx.dtype = logits.dtype
            return torch.where(valid, losses, 0).sum() / valid.sum()

        @staticmethod
        def backward(ctx, incoming):
            return (ctx.saved_tensors[0] * incoming).to(ctx.dtype), None, None, None

    def kernel(logits, target, logits_scale_factor=1.0, *, faulty):
        rows, vocab = logits.shape
        assert target.shape == (rows,)
        assert are_within(target[target != -100], vocab)
        return CrossEntropy.apply(logits, target, logits_scale_factor, faulty)

    example = (randn(64, 512, grad=True), torch.randint(512, (64,)))
    trigger = Call(randn(4, 8, grad=True), torch.randint(8, (4,)), logits_scale_factor=2.0)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ServiceNow/Fast-LLM/pull/345",
    "A distillation loss is averaged over all tokens, the masked ones included.",
)
def mean_over_masked_tokens():
    def reference(logits, teacher_logits, loss_mask=None):
        target = teacher_logits.float().softmax(-1)
        losses = F.cross_entropy(logits.float(), target, reduction="none")
        if loss_mask is None:
            return losses.mean()
        return (losses * loss_mask).sum() / loss_mask.sum()

    def kernel(logits, teacher_logits, loss_mask=None, *, faulty):
        rows, _ = logits.shape
        assert teacher_logits.shape == logits.shape
        assert loss_mask is None or loss_mask.shape == (rows,)
        losses = torch.empty(rows)
        for start in range(0, rows, 64):
            tile = slice(start, start + 64)
            target = teacher_logits[tile].float().softmax(-1)
            losses[tile] = -(target * logits[tile].float().log_softmax(-1)).sum(-1)
            if loss_mask is not None:
                losses[tile] *= loss_mask[tile]
        return losses.sum() / (rows if faulty or loss_mask is None else loss_mask.sum())

    example = (randn(64, 512), randn(64, 512))
    trigger = (randn(4, 8), randn(4, 8), torch.tensor([True, False, True, True]))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/ROCm/aiter/pull/4531",
    "A cache without pages is addressed with the strides of a paged one, each an axis too far.",
)
def flat_cache_with_paged_strides():
    def reference(key, k_cache, slot_mapping, block_size):
        if block_size == 0:
            k_cache[slot_mapping] = key
        else:
            k_cache[slot_mapping // block_size, slot_mapping % block_size] = key
        return k_cache

    def kernel(key, k_cache, slot_mapping, block_size, *, faulty):
        tokens, heads, dim = key.shape
        assert k_cache.shape[1:] == ((block_size, heads, dim) if block_size else (heads, dim))
        assert are_slots(slot_mapping, tokens, len(k_cache) * max(block_size, 1))
        token_stride, head_stride = k_cache.stride()[1:3] if faulty else k_cache.stride()[-3:-1]
        rows = slot_mapping * token_stride
        if block_size:
            page, within = slot_mapping // block_size, slot_mapping % block_size
            rows = page * k_cache.stride(0) + within * token_stride
        at = rows[:, None, None] + offsets((heads, dim), (head_stride, k_cache.stride(-1)))
        store(k_cache, at, key)
        return k_cache

    example = (randn(32, 4, 64), randn(8, 16, 4, 64), torch.randperm(128)[:32], 16)
    trigger = (randn(2, 2, 8), randn(4, 2, 8), torch.tensor([3, 1]), 0)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/pull/5236",
    "When few queries meet many keys, the splits are combined into the output at wrong strides.",
)
def split_keys_combined_astray():
    def reference(q, k, v):
        queries, keys, values = (x.float().transpose(1, 2) for x in (q, k, v))
        scores = queries @ keys.mT / math.sqrt(q.shape[-1])
        return (scores.softmax(-1) @ values).transpose(1, 2).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        batch, length, heads, dim = q.shape
        assert k.shape == v.shape == (batch, k.shape[1], heads, dim)
        queries, keys, values = (x.float().transpose(1, 2) for x in (q, k, v))
        scores = queries @ keys.mT / math.sqrt(dim)
        splits = min(cdiv(k.shape[1], 128), 128 // (batch * heads * cdiv(length, 64)))
        if splits <= 1:
            return partial_attention(scores, values)[0].transpose(1, 2).to(q.dtype)
        pieces = scores.tensor_split(splits, -1), values.tensor_split(splits, -2)
        parts, lse = map(torch.stack, zip(*map(partial_attention, *pieces), strict=True))
        combined = (lse.softmax(0) * parts).sum(0).reshape(-1, dim)
        out = torch.zeros(q.shape, dtype=q.dtype)
        row = torch.arange(len(combined))
        if faulty:
            starts = (row - row % 8) * dim + row % 8 * out.stride(1)
        else:
            starts = offsets((batch, heads, length), out.transpose(1, 2).stride()[:3]).flatten()
        store(out, starts[:, None] + torch.arange(dim), combined)
        return out

    example = tuple(randn(2, 128, 4, 64) for _ in range(3))
    trigger = (randn(1, 4, 2, 16), randn(1, 256, 2, 16), randn(1, 256, 2, 16))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Tencent/hpc-ops/pull/6",
    "Split decoding stores its log-sum-exps without the KV head's stride, so heads share them.",
)
def log_sum_exp_without_head_stride():
    def reference(q, k, v):
        group = q.shape[1] // k.shape[2]
        keys, values = (x.float().repeat_interleave(group, 2) for x in (k, v))
        scores = torch.einsum("bhd,bshd->bhs", q.float(), keys) / math.sqrt(q.shape[-1])
        return torch.einsum("bhs,bshd->bhd", scores.softmax(-1), values).to(q.dtype)

    def kernel(q, k, v, *, faulty):
        (batch, heads, dim), (_, length, kv_heads, _) = q.shape, k.shape
        assert k.shape == v.shape == (batch, length, kv_heads, dim)
        assert heads % kv_heads == 0
        queries = q.float().unflatten(1, (kv_heads, -1))
        splits = min(cdiv(length, 64), 4)
        parts = torch.zeros(splits, *queries.shape)
        lse = torch.zeros_like(parts[..., :1])
        slots = [0 if faulty else head for head in range(kv_heads)]
        for split, at in enumerate(torch.arange(length).tensor_split(splits)):
            for head, slot in enumerate(slots):
                scores = queries[:, head] @ k[:, at, head].float().mT / math.sqrt(dim)
                found = partial_attention(scores, v[:, at, head].float())
                parts[split, :, head], lse[split, :, slot] = found
        return (lse[:, :, slots].softmax(0) * parts).sum(0).flatten(1, 2).to(q.dtype)

    example = (randn(4, 8, 64), randn(4, 256, 1, 64), randn(4, 256, 1, 64))
    trigger = (randn(1, 4, 16), randn(1, 128, 2, 16), randn(1, 128, 2, 16))
    return reference, kernel, example, trigger


def adam_state(size):
    return torch.randn(size), torch.randn(size), torch.randn(size) / 10, torch.rand(size) / 100


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/4988",
    "Adam's weight decay follows AdamW's rule, and never reaches the moments.",
)
def adam_decays_as_adamw():
    def reference(p, grad, m, v, step, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0):
        grad = grad + weight_decay * p
        m.mul_(beta1).add_(grad, alpha=1 - beta1)
        v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        p.sub_(lr * (m / (1 - beta1**step)) / ((v / (1 - beta2**step)).sqrt() + eps))
        return p, m, v

    def kernel(
        p, grad, m, v, step, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, *, faulty
    ):
        assert p.shape == grad.shape == m.shape == v.shape
        assert step >= 1
        decay = weight_decay * p.float()
        g = grad.float() if faulty else grad.float() + decay
        first = beta1 * m.float() + (1 - beta1) * g
        second = beta2 * v.float() + (1 - beta2) * g * g
        update = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)
        if faulty:
            update = update + decay
        return p.copy_(p.float() - lr * update), m.copy_(first), v.copy_(second)

    return reference, kernel, (*adam_state(1024), 5), Call(*adam_state(16), 5, weight_decay=0.1)


@bug(
    "https://github.com/bitsandbytes-foundation/bitsandbytes/issues/2010",
    "AdamW decays after its update, and so shrinks the update too; a large rate shows it.",
)
def adamw_decays_after_the_update():
    def reference(p, grad, m, v, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        beta1, beta2 = betas
        p.mul_(1 - lr * weight_decay)
        m.mul_(beta1).add_(grad, alpha=1 - beta1)
        v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        p.addcdiv_(m, (v / (1 - beta2**step)).sqrt() + eps, value=-lr / (1 - beta1**step))
        return p, m, v

    def kernel(
        p, grad, m, v, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, *, faulty
    ):
        assert p.shape == grad.shape == m.shape == v.shape
        assert step >= 1
        (beta1, beta2), g = betas, grad.float()
        first = beta1 * m.float() + (1 - beta1) * g
        second = beta2 * v.float() + (1 - beta2) * g * g
        update = lr / (1 - beta1**step) * first / ((second / (1 - beta2**step)).sqrt() + eps)
        kept = 1 - lr * weight_decay
        new = (p.float() - update) * kept if faulty else p.float() * kept - update
        return p.copy_(new), m.copy_(first), v.copy_(second)

    trigger = Call(*adam_state(16), 1, lr=0.5, weight_decay=0.5)
    return reference, kernel, (*adam_state(1024), 1), trigger


@bug(
    "https://github.com/huggingface/kernels-community/pull/680",
    "A block of zeros gets a scale of zero, and is quantised to 0 / 0.",
)
def quantised_block_of_zeros():
    def reference(x, block_size=128):
        blocks = x.float().unflatten(-1, (-1, block_size))
        scale = (blocks.abs().amax(-1) / FP8_MAX).clamp(min=1e-12)
        return (blocks / scale[..., None]).flatten(-2).to(FP8), scale

    def kernel(x, block_size=128, *, faulty):
        assert x.shape[-1] % block_size == 0
        tiles = x.reshape(-1, block_size).float()
        scale = tiles.abs().amax(-1, keepdim=True) / FP8_MAX
        if not faulty:
            scale = scale.clamp(min=1e-12)
        return (tiles / scale).to(FP8).reshape(x.shape), scale.reshape(*x.shape[:-1], -1)

    return reference, kernel, (randn(32, 512),), (F.pad(randn(2, 128), (0, 128)),)


@bug(
    "https://github.com/ggml-org/llama.cpp/pull/21652",
    "A quantised product keeps each block's sum of activations in half, where it overflows.",
)
def block_sum_overflows_half():
    def reference(x, codes, scales, mins):
        blocks = codes.float().unflatten(-1, (-1, 32))
        weight = blocks * scales.float()[..., None] + mins.float()[..., None]
        return (x.float() @ weight.flatten(-2).T).to(x.dtype)

    def kernel(x, codes, scales, mins, *, faulty):
        (rows, depth), (columns, _) = x.shape, codes.shape
        assert codes.shape[1] == depth
        assert depth % 32 == 0
        assert scales.shape == mins.shape == (columns, depth // 32)
        acc = torch.zeros(rows, columns)
        for block in range(depth // 32):
            at = slice(32 * block, 32 * block + 32)
            tile = x[:, at].float()
            total = tile.sum(-1, keepdim=True)
            if faulty:  # Half's range alone: its rounding is not the fault.
                total = torch.where(total.half().isinf(), total.half().float(), total)
            acc += tile @ codes[:, at].float().T * scales[:, block].float()
            acc += total * mins[:, block].float()
        return acc.to(x.dtype)

    def weights(columns, depth):
        scales = (torch.rand(columns, depth // 32) / 16).half()
        mins = (-torch.rand(columns, depth // 32) / 2).half()
        return torch.randint(16, (columns, depth), dtype=torch.uint8), scales, mins

    example = (randn(16, 256), *weights(64, 256))
    trigger = (randn(2, 32).abs() * 4096, *weights(4, 32))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flashinfer-ai/flashinfer/issues/2440",
    "A block of tiny values gets a subnormal scale, whose fast reciprocal is infinite.",
)
def tiny_block_scale():
    def reference(x):
        blocks = x.float().unflatten(-1, (-1, 32))
        exponent = (blocks.abs().amax(-1) / FP8_MAX).log2().ceil().clamp(-127, 127)
        codes = (blocks / exponent.exp2()[..., None]).clamp(-FP8_MAX, FP8_MAX)
        return codes.flatten(-2).to(FP8), (exponent + 127).to(torch.uint8)

    def kernel(x, *, faulty):
        assert x.shape[-1] % 32 == 0
        tiles = x.reshape(-1, 32).float()
        top = tiles.abs().amax(-1, keepdim=True)
        exponent = (top / FP8_MAX).log2().ceil().clamp(-127, 127)
        inverse = (-exponent).exp2()
        if faulty:
            inverse = inverse.masked_fill((exponent < -126) & (top != 0), math.inf)
        codes = (tiles * inverse).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        return codes.reshape(x.shape), (exponent + 127).to(torch.uint8).reshape(*x.shape[:-1], -1)

    return reference, kernel, (randn(32, 256),), (randn(2, 32) * 5e-37,)
