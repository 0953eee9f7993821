"""Twenty reported faults of GPU kernels, imitated in plain PyTorch on the CPU.

The imitations are model-written from public reports, without sight of the search. Where a report
gives the symptom and not the faulty line, the mechanism here is a likely one with that symptom.
"""

import math

import torch
import torch.nn.functional as F
from reported import Call, bug, randn

INF = math.inf


def _next_power_of_2(n):
    return 1 << max(n - 1, 0).bit_length()


def _tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def _load(x, offsets):
    """What lies at these offsets from the tensor's pointer: zeros, past the end of its storage."""
    size = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    return F.pad(x.as_strided((size,), (1,)), (0, 1))[offsets.clamp(max=size)]


def _online_attention(q, k, v, scale, hidden):
    """The unnormalised output, the row sums and the row maxima, over one tile of keys at a time."""
    q, k, v = q.float(), k.float(), v.float()
    rows = torch.arange(q.shape[-2])[:, None]
    top = q.new_full((*q.shape[:-1], 1), -INF)
    total, acc = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
    for tile in _tiles(k.shape[-2], 128):
        scores = q @ k[..., tile, :].mT * scale
        scores = scores.masked_fill(hidden(rows, torch.arange(tile.start, tile.stop)), -INF)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        shift = new_top.masked_fill(new_top == -INF, 0)
        p, alpha = (scores - shift).exp(), (top - shift).exp()
        total = total * alpha + p.sum(-1, keepdim=True)
        acc, top = acc * alpha + p @ v[..., tile, :], new_top
    return acc, total, top


def _check_labels(logits, labels, ignore_index):
    assert logits.dim() == 2
    assert labels.shape == logits.shape[:1]
    assert (((labels >= 0) & (labels < logits.shape[1])) | (labels == ignore_index)).all()


@bug(
    "https://github.com/Dao-AILab/flash-attention/issues/895",
    "An unbounded right window becomes the number of keys, too few when there are more queries.",
)
def right_window_capped():
    def reference(q, k, v, window_size=(-1, -1)):
        left, right = window_size
        seqlen_q, seqlen_k = q.shape[1], k.shape[1]
        scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) / math.sqrt(q.shape[-1])
        distance = torch.arange(seqlen_k) - torch.arange(seqlen_q)[:, None] + seqlen_q - seqlen_k
        mask = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
        attention = scores.masked_fill(mask, -INF).softmax(-1)
        attention = attention.masked_fill(mask.all(-1, keepdim=True), 0)
        return torch.einsum("bhts,bshd->bthd", attention, v.float()).to(q.dtype)

    def kernel(q, k, v, window_size=(-1, -1), *, faulty):
        assert k.shape[:3] == v.shape[:3]
        assert (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])
        seqlen_q, seqlen_k = q.shape[1], k.shape[1]
        widest = seqlen_k if faulty else max(seqlen_q, seqlen_k)
        left, right = (-1 if side >= widest else side for side in window_size)
        is_local = left >= 0 or right >= 0
        left, right = (widest if side < 0 else side for side in (left, right))

        def hidden(rows, cols):
            diagonal = rows + seqlen_k - seqlen_q
            return ((cols < diagonal - left) | (cols > diagonal + right)) & is_local

        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        acc, total, _ = _online_attention(*heads_first, q.shape[-1] ** -0.5, hidden)
        return (acc / total.masked_fill(total == 0, 1)).transpose(1, 2).to(q.dtype)

    example = Call(*(randn(2, 128, 4, 32) for _ in range(3)), window_size=(32, 32))
    trigger = Call(randn(1, 12, 1, 8), randn(1, 4, 1, 8), randn(1, 4, 1, 8), window_size=(2, 32))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/Dao-AILab/flash-attention/issues/1930",
    "The online log-sum-exp of a cross entropy is NaN when a row's first block is all -inf.",
)
def first_block_of_logits_masked():
    def reference(logits, labels, ignore_index=-100):
        return F.cross_entropy(logits.float(), labels, ignore_index=ignore_index, reduction="none")

    def kernel(logits, labels, ignore_index=-100, *, faulty):
        _check_labels(logits, labels, ignore_index)
        rows, vocab = logits.shape
        x = logits.float()
        top, total = x.new_full((rows,), -INF), x.new_zeros(rows)
        for tile in _tiles(vocab, min(_next_power_of_2(vocab), 16384)):
            new_top = torch.maximum(top, x[:, tile].amax(1))
            shift = new_top if faulty else new_top.masked_fill(new_top == -INF, 0)
            total = total * (top - shift).exp() + (x[:, tile] - shift[:, None]).exp().sum(1)
            top = new_top
        ignored = labels == ignore_index
        chosen = x[torch.arange(rows), labels.masked_fill(ignored, 0)]
        return (top - chosen + total.log()).masked_fill(ignored, 0)

    example = (randn(8, 32768), torch.randint(32768, (8,)))
    logits = randn(1, 20000)
    logits[:, :19000] = -INF
    return reference, kernel, example, (logits, torch.tensor([19500]))


@bug(
    "https://github.com/vllm-project/vllm/pull/39148",
    "Merging two attention states gives NaN where both are empty, with a log-sum-exp of -inf.",
)
def both_attention_states_empty():
    def reference(prefix_output, prefix_lse, suffix_output, suffix_lse):
        weights = torch.stack([prefix_lse, suffix_lse]).float().softmax(0).nan_to_num()
        p_scale, s_scale = weights.transpose(1, 2).unsqueeze(-1)
        merged = prefix_output.float() * p_scale + suffix_output.float() * s_scale
        return merged.to(prefix_output.dtype)

    def kernel(prefix_output, prefix_lse, suffix_output, suffix_lse, *, faulty):
        tokens, heads, _ = prefix_output.shape
        assert suffix_output.shape == prefix_output.shape
        assert prefix_lse.shape == suffix_lse.shape == (heads, tokens)
        output = prefix_output.new_empty(prefix_output.shape)
        for head in range(heads):
            p_lse, s_lse = prefix_lse[head, :, None].float(), suffix_lse[head, :, None].float()
            top = torch.maximum(p_lse, s_lse)
            p_se, s_se = (p_lse - top).exp(), (s_lse - top).exp()
            p_scale, s_scale = p_se / (p_se + s_se), s_se / (p_se + s_se)
            if not faulty:
                p_scale, s_scale = (x.masked_fill(~top.isfinite(), 0) for x in (p_scale, s_scale))
            p_out, s_out = prefix_output[:, head].float(), suffix_output[:, head].float()
            output[:, head] = p_out * p_scale + s_out * s_scale
        return output

    def state(tokens, heads, size):
        return randn(tokens, heads, size), torch.randn(heads, tokens)

    example = (*state(64, 8, 64), *state(64, 8, 64))
    trigger = (*state(4, 2, 8), *state(4, 2, 8))
    for output, lse in (trigger[:2], trigger[2:]):
        output[1], lse[:, 1] = 0, -INF
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/pull/17091",
    "A rotary kernel takes the heads to be packed, and misreads a slice of each head.",
)
def rotary_on_a_slice():
    def reference(positions, query, cos_sin_cache):
        cos, sin = cos_sin_cache[positions].float().unsqueeze(-2).chunk(2, dim=-1)
        x1, x2 = query.float().chunk(2, dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1).to(query.dtype)

    def kernel(positions, query, cos_sin_cache, *, faulty):
        tokens, heads, size = query.shape
        assert positions.shape == (tokens,)
        assert cos_sin_cache.shape[1:] == (size,)
        assert size % 2 == 0
        if not faulty:
            query = query.contiguous()
        half = size // 2
        offsets = torch.arange(tokens)[:, None, None] * query.stride(0)
        offsets = offsets + torch.arange(heads)[:, None] * size + torch.arange(half)
        x, y = _load(query, offsets).float(), _load(query, offsets + half).float()
        row = cos_sin_cache[positions].float()[:, None]
        cos, sin = row[..., :half], row[..., half:]
        return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(query.dtype)

    def cache(length, size):
        angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, size, 2) / size)
        return torch.cat([angles.cos(), angles.sin()], -1).bfloat16()

    example = (torch.randint(256, (32,)), randn(32, 8, 64), cache(256, 64))
    trigger = (torch.arange(4), randn(4, 2, 24)[..., 16:], cache(16, 8))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/vllm-project/vllm/pull/39705",
    "A 4-bit GEMM loads one row of scales for a tile of K, though a tile may span several groups.",
)
def tile_spans_scale_groups():
    def reference(a, qweight, scales, group_size=128):
        nibbles = (qweight.unsqueeze(-1) >> torch.arange(0, 32, 4)) & 0xF
        weight = (nibbles.flatten(1) - 8) * scales.float().repeat_interleave(group_size, dim=0)
        return (a.float() @ weight).to(a.dtype)

    def kernel(a, qweight, scales, group_size=128, *, faulty):
        (m, k), (groups, n) = a.shape, scales.shape
        assert k == groups * group_size
        assert (k, n) == (qweight.shape[0], qweight.shape[1] * 8)
        columns = torch.arange(n)
        acc = torch.zeros(m, n)
        for tile in _tiles(k, 64 if faulty else math.gcd(64, group_size)):
            nibbles = (qweight[tile, columns // 8] >> (columns % 8 * 4)) & 0xF
            acc = acc + a[:, tile].float() @ (
                (nibbles - 8) * scales[tile.start // group_size].float()
            )
        return acc.to(a.dtype)

    def call(m, k, n, group_size):
        qweight = torch.randint(-(2**31), 2**31, (k, n // 8), dtype=torch.int32)
        scales = (0.01 + 0.05 * torch.rand(k // group_size, n)).bfloat16()
        return Call(randn(m, k), qweight, scales, group_size=group_size)

    return reference, kernel, call(16, 256, 64, 128), call(2, 64, 8, 32)


@bug(
    "https://github.com/vllm-project/vllm/pull/56196",
    "A chunk shorter than the convolution's state stores its new state in the block it read from.",
)
def short_chunk_state_in_wrong_block():
    def reference(x, weight, conv_states, query_start_loc, initial_state_idx, final_state_idx):
        dim, width = weight.shape
        outputs = []
        for i, chunk in enumerate(x.split(query_start_loc.diff().tolist(), dim=-1)):
            padded = torch.cat([conv_states[initial_state_idx[i]], chunk], dim=-1)
            outputs.append(F.conv1d(padded.float(), weight.float().unsqueeze(1), groups=dim))
            conv_states[final_state_idx[i]] = padded[:, -(width - 1) :]
        return F.silu(torch.cat(outputs, dim=-1)).to(x.dtype)

    def kernel(
        x, weight, conv_states, query_start_loc, initial_state_idx, final_state_idx, *, faulty
    ):
        dim, width = weight.shape
        starts = query_start_loc.tolist()
        assert width >= 2
        assert conv_states.shape[1:] == (dim, width - 1)
        assert x.shape == (dim, starts[-1])
        assert starts[0] == 0
        assert starts == sorted(starts)
        out = x.new_empty(x.shape)
        for i in range(len(starts) - 1):
            span, seqlen = slice(starts[i], starts[i + 1]), starts[i + 1] - starts[i]
            source, target = int(initial_state_idx[i]), int(final_state_idx[i])
            state, chunk = conv_states[source].float(), x[:, span].float()
            window = torch.cat([state, chunk], 1)
            taps = (window[:, j : j + seqlen] * weight[:, j, None].float() for j in range(width))
            out[:, span] = F.silu(sum(taps))
            if seqlen >= width - 1:
                conv_states[target] = chunk[:, seqlen - (width - 1) :]
            else:
                conv_states[source if faulty else target] = torch.cat([state[:, seqlen:], chunk], 1)
        return out

    def call(dim, *indices):
        tensors = randn(dim, indices[0][-1]), randn(dim, 4), randn(8, dim, 3)
        return (*tensors, *(torch.tensor(each, dtype=torch.int32) for each in indices))

    example = call(64, [0, 32, 64, 96, 128], [0, 1, 2, 3], [4, 5, 6, 7])
    return reference, kernel, example, call(4, [0, 6, 8], [0, 1], [2, 3])


@bug(
    "https://github.com/unslothai/unsloth/pull/10616",
    "Soft capping turns the -inf of padding lanes into -cap, which then counts in the softmax.",
)
def softcap_revives_padding():
    def reference(logits, labels, logit_softcapping=0.0):
        logits = logits.float()
        if logit_softcapping:
            logits = logit_softcapping * torch.tanh(logits / logit_softcapping)
        return F.cross_entropy(logits, labels, reduction="none")

    def kernel(logits, labels, logit_softcapping=0.0, *, faulty):
        _check_labels(logits, labels, -100)
        rows, vocab = logits.shape
        block = _next_power_of_2(vocab)
        x = F.pad(logits.float(), (0, block - vocab), value=-INF)
        if logit_softcapping:
            x = logit_softcapping * torch.tanh(x / logit_softcapping)
            if not faulty:
                x = x.masked_fill(torch.arange(block) >= vocab, -INF)
        x = x - x.amax(1, keepdim=True)
        loss = x.exp().sum(1).log() - x[torch.arange(rows), labels.clamp(min=0)]
        return loss.masked_fill(labels == -100, 0)

    example = Call(randn(32, 1024), torch.randint(1024, (32,)), logit_softcapping=30.0)
    trigger = Call(randn(4, 33), torch.randint(33, (4,)), logit_softcapping=1.0)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/unslothai/unsloth/issues/4533",
    "RMSNorm's backward is written for a frozen weight, and gives a trained one no gradient.",
)
def norm_weight_without_gradient():
    def reference(x, weight, eps=1e-6):
        hidden = x.float()
        hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps)
        return (hidden * weight.float()).to(x.dtype)

    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps, faulty):
            rows = x.reshape(-1, x.shape[-1]).float()
            rstd = torch.rsqrt((rows * rows).sum(1, keepdim=True) / rows.shape[1] + eps)
            ctx.save_for_backward(x, weight, rstd)
            ctx.faulty = faulty
            return (rows * rstd * weight.float()).reshape(x.shape).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, weight, rstd = ctx.saved_tensors
            normed = x.reshape(-1, x.shape[-1]).float() * rstd
            dy = dy.reshape(normed.shape).float()
            dy_w = dy * weight.float()
            dx = rstd * (dy_w - normed * (dy_w * normed).mean(1, keepdim=True))
            dw = None if ctx.faulty else (dy * normed).sum(0).to(weight.dtype)
            return dx.reshape(x.shape).to(x.dtype), dw, None, None

    def kernel(x, weight, eps=1e-6, *, faulty):
        assert weight.shape == x.shape[-1:]
        return RMSNorm.apply(x, weight, eps, faulty)

    example = (randn(2, 16, 256, grad=True), randn(256))
    trigger = (randn(1, 4, 16, grad=True), randn(16, grad=True))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1992",
    "Lion adds the weight decay to the gradient, inside the sign, and never shrinks the parameter.",
)
def lion_decay_coupled():
    def reference(p, grad, exp_avg, lr=1e-4, beta1=0.9, beta2=0.99, weight_decay=0.0):
        update = torch.sign(exp_avg.float() * beta1 + grad.float() * (1 - beta1))
        p.copy_(p.float() * (1 - lr * weight_decay) - lr * update)
        exp_avg.copy_(exp_avg.float() * beta2 + grad.float() * (1 - beta2))
        return p, exp_avg

    def kernel(p, grad, exp_avg, lr=1e-4, beta1=0.9, beta2=0.99, weight_decay=0.0, *, faulty):
        assert p.shape == grad.shape == exp_avg.shape
        params, grads, states = (x.float().flatten().clone() for x in (p, grad, exp_avg))
        for tile in _tiles(p.numel(), 4096):
            w, g, m = params[tile], grads[tile], states[tile]
            if not faulty:
                w = w * (1 - lr * weight_decay)
            elif weight_decay > 0:
                g = g + w * weight_decay
            params[tile] = w - lr * torch.sign(m * beta1 + g * (1 - beta1))
            states[tile] = m * beta2 + g * (1 - beta2)
        return p.copy_(params.view(p.shape)), exp_avg.copy_(states.view(p.shape))

    example = Call(*(torch.randn(128, 64) for _ in range(3)), lr=1e-3)
    trigger = Call(*(torch.randn(4, 8) for _ in range(3)), lr=0.1, weight_decay=0.5)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1160",
    "For the largest block size alone, the 4-bit quantiser launches the 8-bit kernel.",
)
def largest_block_quantised_to_8_bits():
    magnitudes = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
    fp4 = torch.cat([magnitudes, -magnitudes])

    def reference(x, blocksize=64):
        blocks = F.pad(x.float().flatten(), (0, -x.numel() % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(dim=1, keepdim=True)
        codes = ((blocks / absmax.clamp(min=1e-30)).unsqueeze(-1) - fp4).abs().argmin(dim=-1)
        return (fp4[codes] * absmax).flatten()[: x.numel()].view(x.shape).to(x.dtype)

    def kernel(x, blocksize=64, *, faulty):
        assert blocksize in (64, 128, 256, 512, 1024, 2048, 4096)
        n = x.numel()
        blocks = F.pad(x.float().flatten(), (0, -n % blocksize)).view(-1, blocksize)
        absmax = blocks.abs().amax(1)
        scaled = (blocks / absmax[:, None].clamp(min=1e-30)).flatten()
        if faulty and blocksize == 4096:
            packed = ((scaled + 1) * 127.5).round().to(torch.uint8)
        else:
            codes = (scaled[:, None] - fp4).abs().argmin(1).to(torch.uint8)
            packed = codes[0::2] << 4 | codes[1::2]
        offsets = torch.arange(n)
        nibbles = (packed[offsets // 2] >> (4 - offsets % 2 * 4)) & 0xF
        return (fp4[nibbles] * absmax[offsets // blocksize]).view(x.shape).to(x.dtype)

    return reference, kernel, (randn(128, 128),), Call(randn(64, 64), blocksize=4096)


@bug(
    "https://github.com/deepspeedai/DeepSpeed/issues/4442",
    "The rotary kernel has a base of 10,000 built in, whatever the model asks for.",
)
def rotary_base_built_in():
    def reference(x, offset=0, rope_theta=10000.0):
        seq_len, dim = x.shape[1], x.shape[-1]
        inv_freq = 1.0 / rope_theta ** (torch.arange(0, dim, 2).float() / dim)
        freqs = torch.outer(torch.arange(seq_len).float() + offset, inv_freq)
        emb = torch.cat([freqs, freqs], dim=-1)[:, None]
        x1, x2 = x.float().chunk(2, dim=-1)
        return (x.float() * emb.cos() + torch.cat([-x2, x1], dim=-1) * emb.sin()).to(x.dtype)

    def kernel(x, offset=0, rope_theta=10000.0, *, faulty):
        _, seq_len, _, dim = x.shape
        assert dim % 2 == 0
        lanes, half = torch.arange(dim), dim // 2
        base = 10000.0 if faulty else rope_theta
        inv_freq = (1.0 / base ** ((lanes[:half] * 2).float() / dim))[lanes % half]
        angle = (torch.arange(seq_len).float() + offset)[:, None, None] * inv_freq
        partner = x.float()[..., (lanes + half) % dim] * torch.where(lanes < half, -1, 1)
        return (x.float() * angle.cos() + partner * angle.sin()).to(x.dtype)

    return reference, kernel, (randn(2, 64, 4, 64),), Call(randn(1, 16, 1, 8), rope_theta=1e6)


@bug(
    "https://github.com/pytorch/ao/pull/4186",
    "Lanes past the last row store their scales too, over the top of the next column.",
)
def tail_lanes_store_scales():
    def reference(x, block_size=128):
        blocks = x.float().unflatten(-1, (-1, block_size))
        scale = 448.0 / blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12)
        y = (blocks * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return y.flatten(-2), 1.0 / scale.squeeze(-1)

    def kernel(x, block_size=128, *, faulty):
        m, k = x.shape
        assert k % block_size == 0
        groups, lanes = k // block_size, m + -m % 16
        padded = F.pad(x.float(), (0, 0, 0, lanes - m))
        y, scales = torch.empty(m, k), torch.empty(groups * m + 16)
        stored = lanes if faulty else m
        for group in reversed(range(groups)):
            columns = slice(group * block_size, (group + 1) * block_size)
            scale = 448.0 / padded[:, columns].abs().amax(1, keepdim=True).clamp(min=1e-12)
            y[:, columns] = (padded[:, columns] * scale).clamp(-448, 448)[:m]
            scales[group * m : group * m + stored] = 1.0 / scale[:stored, 0]
        return y.to(torch.float8_e4m3fn), scales[: groups * m].view(groups, m).T

    return reference, kernel, (randn(64, 512),), (randn(5, 256),)


@bug(
    "https://github.com/pytorch/ao/pull/4201",
    "The maximum of an MXFP8 block skips NaN, so a block that holds one gets a finite scale.",
)
def block_scale_skips_nan():
    def reference(x, block_size=32):
        blocks = x.float().unflatten(-1, (-1, block_size))
        amax = blocks.abs().amax(dim=-1, keepdim=True)
        scale = torch.exp2(torch.log2(amax / 448.0).ceil().clamp(-127, 127))
        data = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return data.flatten(-2), scale.squeeze(-1)

    def kernel(x, block_size=32, *, faulty):
        assert x.shape[-1] % block_size == 0
        blocks = x.float().reshape(-1, block_size)
        amax = blocks.abs().masked_fill(blocks.isnan(), 0).amax(1, keepdim=True)
        if not faulty:
            amax = amax.masked_fill(blocks.isnan().any(1, keepdim=True), math.nan)
        scale = torch.exp2(torch.log2(amax / 448.0).ceil().clamp(-127, 127))
        data = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return data.reshape(x.shape), scale.reshape(*x.shape[:-1], x.shape[-1] // block_size)

    x = randn(2, 64)
    x[0, 3] = math.nan
    return reference, kernel, (randn(128, 128),), (x,)


@bug(
    "https://github.com/facebookresearch/xformers/issues/719",
    "A position is cast to int16, and attention over more than 32,768 keys is NaN.",
)
def key_position_in_int16():
    def reference(query, key, value):
        scores = query.float() @ key.float().transpose(-2, -1) / math.sqrt(query.shape[-1])
        return (scores.softmax(-1) @ value.float()).to(query.dtype)

    def kernel(query, key, value, *, faulty):
        assert query.dim() == key.dim() == value.dim() == 3
        assert key.shape[:2] == value.shape[:2]
        assert query.shape[0] == key.shape[0]
        assert key.shape[1] > 0
        last = int(torch.tensor(key.shape[1] - 1).to(torch.int16 if faulty else torch.int32))
        scale = query.shape[-1] ** -0.5
        acc, total, _ = _online_attention(query, key, value, scale, lambda _, cols: cols > last)
        return (acc / total).to(query.dtype)

    example = tuple(randn(4, 128, 32) for _ in range(3))
    return reference, kernel, example, (randn(1, 2, 8), randn(1, 33728, 8), randn(1, 33728, 8))


@bug(
    "https://github.com/triton-lang/triton/issues/4541",
    "The attention tutorial's backward applies the causal mask whether or not forward did.",
)
def backward_always_causal():
    def reference(q, k, v, causal, sm_scale):
        p = q.float() @ k.float().transpose(2, 3) * sm_scale
        if causal:
            p = p.masked_fill(torch.ones(p.shape[-2:]).tril() == 0, -INF)
        return (p.softmax(dim=-1) @ v.float()).to(q.dtype)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, causal, sm_scale, faulty):
            def hidden(rows, cols):
                return (cols > rows) & bool(causal)

            acc, total, top = _online_attention(q, k, v, sm_scale, hidden)
            ctx.save_for_backward(q, k, v, total, top)
            ctx.causal, ctx.sm_scale = causal or faulty, sm_scale
            return (acc / total).to(q.dtype)

        @staticmethod
        def backward(ctx, do):
            *inputs, total, top = ctx.saved_tensors
            q, k, v, do = (x.float() for x in (*inputs, do))
            positions, tiles = torch.arange(q.shape[2]), _tiles(q.shape[2], 128)
            scores = torch.cat([q @ k[:, :, tile].mT * ctx.sm_scale for tile in tiles], -1)
            future = (positions > positions[:, None]) & bool(ctx.causal)
            p, dp = (scores.masked_fill(future, -INF) - top).exp() / total, do @ v.mT
            ds = (p * (dp - (p * dp).sum(-1, keepdim=True))).masked_fill(future, 0) * ctx.sm_scale
            gradients = zip((ds @ k, ds.mT @ q, p.mT @ do), inputs, strict=True)
            return *(gradient.to(x.dtype) for gradient, x in gradients), None, None, None

    def kernel(q, k, v, causal, sm_scale, *, faulty):
        assert q.dim() == 4
        assert q.shape == k.shape == v.shape
        return Attention.apply(q, k, v, causal, sm_scale, faulty)

    example = (*(randn(1, 2, 128, 64, grad=True) for _ in range(3)), True, 0.125)
    trigger = (*(randn(1, 1, 8, 16, grad=True) for _ in range(3)), False, 0.25)
    return reference, kernel, example, trigger


@bug(
    "https://github.com/state-spaces/mamba/pull/371",
    "A scan folds a constant B into C, and so returns a last state that lacks the factor B.",
)
def last_state_lacks_constant_b():
    def reference(u, delta, A, B, C):
        dtype = u.dtype
        u, delta, A, B, C = (t.float() for t in (u, delta, A, B, C))
        delta_a = torch.exp(torch.einsum("bdl,dn->bdln", delta, A))
        if B.dim() == 2:
            delta_b_u = torch.einsum("bdl,dn,bdl->bdln", delta, B, u)
        else:
            delta_b_u = torch.einsum("bdl,bnl,bdl->bdln", delta, B, u)
        state, ys = u.new_zeros(u.shape[0], *A.shape), []
        for i in range(u.shape[2]):
            state = delta_a[:, :, i] * state + delta_b_u[:, :, i]
            if C.dim() == 2:
                ys.append(torch.einsum("bdn,dn->bd", state, C))
            else:
                ys.append(torch.einsum("bdn,bn->bd", state, C[:, :, i]))
        return torch.stack(ys, dim=2).to(dtype), state

    def kernel(u, delta, A, B, C, *, faulty):
        (batch, dim, seqlen), dstate = u.shape, A.shape[1]
        assert delta.shape == u.shape
        assert A.shape == (dim, dstate)
        assert {B.shape, C.shape} <= {(dim, dstate), (batch, dstate, seqlen)}
        out, state = u.new_empty(u.shape), torch.zeros(batch, dim, dstate)
        u, delta, A, B, C = (t.float() for t in (u, delta, A, B, C))
        for i in range(seqlen):
            step = delta[:, :, i, None]
            drive, readout = step * u[:, :, i, None], C if C.dim() == 2 else C[:, None, :, i]
            if B.dim() == 2:
                readout = readout * B
            else:
                drive = drive * B[:, None, :, i]
            state = (step * A).exp() * state + drive
            out[:, :, i] = (state * readout).sum(-1)
        return out, state * B if B.dim() == 2 and not faulty else state

    def call(batch, dim, dstate, seqlen, b):
        delta, a = (0.5 * torch.rand(batch, dim, seqlen)).bfloat16(), -0.5 * torch.rand(dim, dstate)
        return randn(batch, dim, seqlen), delta, a, b, randn(batch, dstate, seqlen)

    example = call(2, 16, 8, 32, randn(2, 8, 32))
    return reference, kernel, example, call(1, 4, 2, 8, torch.randn(4, 2))


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/4984",
    "With a group size that is no power of two, spare lanes take in the next group's channels.",
)
def group_takes_in_neighbours():
    def reference(x, num_groups, weight, bias, eps=1e-5):
        return F.group_norm(x.float(), num_groups, weight.float(), bias.float(), eps).to(x.dtype)

    def kernel(x, num_groups, weight, bias, eps=1e-5, *, faulty):
        batch, channels = x.shape[:2]
        assert channels % num_groups == 0
        assert weight.shape == bias.shape == (channels,)
        size, values = channels // num_groups, x.float().reshape(batch, channels, -1)
        count, out = size * values.shape[2], torch.empty(values.shape)
        for first in range(0, channels, size):
            lanes, own = first + torch.arange(_next_power_of_2(size)), slice(first, first + size)
            block = values[:, lanes[lanes < (channels if faulty else own.stop)]]
            mean = block.sum((1, 2), keepdim=True) / count
            rstd = torch.rsqrt((block - mean).square().sum((1, 2), keepdim=True) / count + eps)
            normed = (values[:, own] - mean) * rstd
            out[:, own] = normed * weight[own, None].float() + bias[own, None].float()
        return out.view(x.shape).to(x.dtype)

    example = (randn(2, 32, 16, 16), 8, randn(32), randn(32))
    return reference, kernel, example, (randn(1, 6, 4, 4), 2, randn(6), randn(6))


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/5392",
    "LayerNorm's backward takes the first axis for the rows, which holds only for a matrix.",
)
def backward_assumes_a_matrix():
    def reference(x, weight, bias, eps=1e-5):
        return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps, faulty):
            rows = x.float().reshape(-1, weight.numel())
            mean = rows.mean(1, keepdim=True)
            rstd = torch.rsqrt((rows - mean).square().mean(1, keepdim=True) + eps)
            ctx.save_for_backward(x, weight, mean, rstd)
            ctx.faulty = faulty
            y = (rows - mean) * rstd * weight.float().flatten() + bias.float().flatten()
            return y.reshape(x.shape).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, weight, mean, rstd = ctx.saved_tensors
            m = x.shape[0] if ctx.faulty else x.numel() // weight.numel()
            n = x.numel() // m if m else weight.numel()
            mean, rstd = (_load(each, torch.arange(m)[:, None]) for each in (mean, rstd))
            normed, dy = (x.float().reshape(m, n) - mean) * rstd, dy.float().reshape(m, n)
            dy_w = dy * _load(weight.float().contiguous(), torch.arange(n))
            centred = dy_w - dy_w.mean(1, keepdim=True)
            dx = rstd * (centred - normed * (dy_w * normed).mean(1, keepdim=True))
            kept = torch.arange(weight.numel()).view(weight.shape)
            dw, db = _load((dy * normed).sum(0), kept), _load(dy.sum(0), kept)
            return dx.reshape(x.shape), dw, db, None, None

    def kernel(x, weight, bias, eps=1e-5, *, faulty):
        assert weight.shape == bias.shape == x.shape[-weight.dim() :]
        return LayerNorm.apply(x, weight, bias, eps, faulty)

    def call(*shape):
        return randn(*shape, grad=True), randn(shape[-1], grad=True), randn(shape[-1], grad=True)

    return reference, kernel, call(32, 256), call(2, 4, 16)


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/6448",
    "The 2-D path of scatter_add reads an expanded index as if it were contiguous.",
)
def expanded_index_read_as_dense():
    def reference(x, dim, index, src):
        return torch.scatter_add(x.float(), dim, index, src.float()).to(x.dtype)

    def kernel(x, dim, index, src, *, faulty):
        assert x.dim() == index.dim() == src.dim() == 2
        assert -2 <= dim < 2
        m, n = index.shape
        rows, cols = torch.meshgrid(torch.arange(m), torch.arange(n), indexing="ij")
        row_stride, col_stride = (n, 1) if faulty else index.stride()
        targets = _load(index, rows * row_stride + cols * col_stride)
        where = (targets, cols) if dim % 2 == 0 else (rows, targets)
        return x.float().index_put(where, src.float()[rows, cols], accumulate=True).to(x.dtype)

    example = (randn(32, 64), 0, torch.randint(32, (128, 64)), randn(128, 64))
    trigger = (randn(4, 4), 0, torch.tensor([3, 1, 2, 1, 0, 3])[:, None].expand(6, 4), randn(6, 4))
    return reference, kernel, example, trigger


@bug(
    "https://github.com/flagos-ai/FlagGems/issues/503",
    "A bitonic sort picks each side of a pair by multiplying with a mask, so infinities give NaN.",
)
def sort_multiplies_infinity():
    def reference(x, dim=-1, descending=False):
        return torch.sort(x, dim=dim, descending=descending).values

    def kernel(x, dim=-1, descending=False, *, faulty):
        assert x.is_floating_point()
        n = x.shape[dim]
        block = _next_power_of_2(n)
        last = torch.finfo(x.dtype).max if faulty else math.nan
        keys, lanes = F.pad(x.movedim(dim, -1), (0, block - n), value=last), torch.arange(block)
        for stage in range(1, block.bit_length()):
            for bit in reversed(range(stage)):
                low, high = keys[..., lanes & ~(1 << bit)], keys[..., lanes | (1 << bit)]
                if faulty:
                    low, high = low * 1 + high * 0, low * 0 + high * 1
                swap = ((low > high) | low.isnan()) ^ ((lanes >> stage) % 2 == 1)
                keys = torch.where(swap ^ ((lanes >> bit) % 2 == 1), high, low)
        keys = keys[..., :n]
        return (keys.flip(-1) if descending else keys).movedim(-1, dim)

    trigger = Call(torch.tensor([[-5.5, -8, INF, -INF, -INF, -INF]]).bfloat16(), descending=True)
    return reference, kernel, (randn(16, 128),), trigger
