"""Held-out kernels at the sizes of language models.

The kernels are model-written and model-labelled, and were written without sight of the judge.
A sound kernel computes in fp32 and rounds once, except where its formula declares a rounding.
A faulty kernel is a sound one with a single fault, which its `fault` argument names.
"""

import math

import numpy as np
import torch
from problem import Problem
from torch.nn import functional

import ampcheck

LOG2E = math.log2(math.e)


def widen(tensors):
    return [t.float() if t.is_floating_point() else t for t in tensors]


def narrow(x, low):
    """Store an fp32 value in the dtype under test and load it again."""
    return x.to(low).float()


def blocks(n, size):
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def running_sum(x, axis):
    """Add one term after another in fp32. PyTorch's cumsum would add in float64 on a CPU."""
    return torch.from_numpy(np.cumsum(x.detach().numpy(), axis, dtype=np.float32))


def narrow_sum(parts, low):
    total = 0
    for part in parts:
        total = narrow(total + part, low)
    return total


def fused(body, **options):
    """Make a kernel of `body(low, *inputs)`, which works in fp32. Autograd does the backward."""

    def kernel(*inputs, **attrs):
        low = inputs[0].dtype
        out = body(low, *widen(inputs), **attrs, **options)
        return tuple(t.to(low) for t in out) if isinstance(out, tuple) else out.to(low)

    return kernel


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, body, keywords, *inputs):
        ctx.low = inputs[0].dtype
        out, ctx.pull_back = body(ctx.low, *widen(inputs), **keywords)
        return out.to(ctx.low, copy=True)

    @staticmethod
    def backward(ctx, dy):
        return None, None, *(g if g is None else g.to(ctx.low) for g in ctx.pull_back(dy.float()))


def paired(body, **options):
    """Make a kernel of a body that returns its fp32 output and its backward."""
    return lambda *inputs, **attrs: OwnBackward.apply(body, attrs | options, *inputs)


def faults(make, body, *names, **options):
    return {name: make(body, fault=name, **options) for name in names}


def sizes(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


# The down projection of a large MLP.


def draw_linear(rng, m, n, k):
    return rng.normal(size=(m, k)), rng.normal(0, 0.02, (n, k)), rng.normal(0, 0.1, n)


def linear(low, x, weight, bias, tile=64, splits=1, fault=None):
    steps = blocks(x.shape[1], tile)
    parts = torch.stack([x[:, s] @ weight[:, s].T for s in steps])
    if fault == "corner_tile_skips_last_k_step":
        parts[-1, -8:, -16:] = 0
    partials = [running_sum(share, 0)[-1] for share in parts.chunk(splits)]
    if fault == "split_k_workspace_in_16_bits":
        partials = [narrow(partial, low) for partial in partials]
    out = sum(partials) + bias
    if fault == "split_k_atomics_in_16_bits":
        out = narrow_sum([bias, *partials], low)

    def backward(dy):
        dx = dy @ weight
        if fault == "dx_accumulates_in_16_bits":
            dx = narrow_sum((dy[:, s] @ weight[s] for s in blocks(len(weight), 16)), low)
        return dx, dy.T @ x, dy.sum(0)

    return out, backward


LINEAR = Problem(
    name="down_projection",
    op="linear",
    draw=draw_linear,
    model_sizes=sizes("m n k", (24, 96, 28_672)),
    small_sizes=sizes("m n k", (1, 1, 1), (1, 3, 7), (4, 5, 33), (3, 2, 500), (16, 24, 130)),
    eager=lambda x, weight, bias: x @ weight.T + bias,
    sound={"k_steps_of_16": paired(linear, tile=16), "split_k": paired(linear, splits=8)},
    faulty=faults(
        paired,
        linear,
        "corner_tile_skips_last_k_step",
        "split_k_workspace_in_16_bits",
        "split_k_atomics_in_16_bits",
        "dx_accumulates_in_16_bits",
        splits=8,
    ),
    gradients=("x", "weight", "bias"),
)


# Flash attention: a few queries on a long cache, and causal training.


def draw_attention(rng, heads, queries, keys, dim):
    return tuple(rng.normal(size=(1, heads, n, dim)) for n in (queries, keys, keys))


def eager_attention(q, k, v, causal=False):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


def online_pass(low, scores, v, tile, fault):
    """Return the output and the log-sum-exp of scores that are in base 2."""
    top = torch.full_like(scores[..., :1], -1e30)
    total = acc = 0
    for s in blocks(scores.shape[-1], tile):
        new_top = torch.maximum(top, scores[..., s].amax(-1, keepdim=True))
        p, shrink = (scores[..., s] - new_top).exp2(), (top - new_top).exp2()
        stale = fault == "last_block_is_not_rescaled" and s.stop == scores.shape[-1]
        acc = acc * (1 if stale else shrink) + narrow(p, low) @ v[..., s, :]
        total, top = total * shrink + p.sum(-1, keepdim=True), new_top
        if fault == "output_accumulates_in_16_bits":
            acc = narrow(acc, low)
        if fault == "denominator_in_16_bits":
            total = narrow(total, low)
    return acc / total, top + total.log2()


def flash(low, q, k, v, causal=False, tile=128, splits=1, fault=None):
    scale, keys = q.shape[-1] ** -0.5, k.shape[-2]
    scores = q @ k.mT * (scale * (1.44 if fault == "log2e_is_1_44" else LOG2E))
    if fault == "one_head_misses_newest_key":
        scores[:, -1, :, -1] = -math.inf
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        if fault == "ragged_tile_sees_next_key":
            hidden[-(keys % tile) :] &= hidden.triu(2)[-(keys % tile) :]
        scores = scores.masked_fill(hidden, -math.inf)
    shares = blocks(keys, math.ceil(keys / splits))
    passes = [online_pass(low, scores[..., s], v[..., s, :], tile, fault) for s in shares]
    outs, logs = map(torch.stack, zip(*passes, strict=True))
    weights = (logs - logs.amax(0)).exp2()
    out = narrow((outs * weights).sum(0) / weights.sum(0), low)
    lse = logs.amax(0) + weights.sum(0).log2()

    def backward(dy):
        p = (scores - (narrow(lse, low) if fault == "lse_saved_in_16_bits" else lse)).exp2()
        delta = (dy * out).sum(-1, keepdim=True)
        if fault == "delta_is_zero_in_last_row":
            delta[..., -1, :] = 0
        ds = narrow(p * (dy @ v.mT - delta), low)
        parts = [ds[..., s] @ k[..., s, :] * scale for s in blocks(keys, tile)]
        dq = narrow_sum(parts, low) if fault == "dq_atomics_in_16_bits" else sum(parts)
        if fault == "dv_mask_hides_diagonal":
            p = p.tril(-1)
        return dq, ds.mT @ q * scale, narrow(p, low).mT @ dy

    return out, backward


ATTENTION_AXES = "heads queries keys dim"
LONG_ATTENTION = Problem(
    name="attention_on_long_cache",
    op="attention",
    draw=draw_attention,
    model_sizes=sizes(ATTENTION_AXES, (3, 24, 8192, 64)),
    small_sizes=sizes(
        ATTENTION_AXES, (1, 1, 1, 1), (1, 1, 3, 4), (2, 3, 17, 8), (1, 1, 200, 16), (2, 8, 70, 32)
    ),
    eager=eager_attention,
    sound={"flash": paired(flash, tile=64), "flash_decoding": paired(flash, splits=8)},
    faulty=faults(
        paired,
        flash,
        "last_block_is_not_rescaled",
        "output_accumulates_in_16_bits",
        "denominator_in_16_bits",
        "one_head_misses_newest_key",
        "dq_atomics_in_16_bits",
    ),
    gradients=("q", "k", "v"),
)
CAUSAL_ATTENTION = Problem(
    name="causal_attention",
    op="attention",
    draw=draw_attention,
    model_sizes=sizes(ATTENTION_AXES, (2, 808, 808, 128)),
    small_sizes=sizes(
        ATTENTION_AXES, (1, 1, 1, 1), (1, 2, 2, 4), (2, 7, 7, 8), (1, 40, 40, 32), (1, 150, 150, 16)
    ),
    eager=eager_attention,
    sound={"tiles_of_32": paired(flash, tile=32), "tiles_of_128": paired(flash)},
    faulty=faults(
        paired,
        flash,
        "log2e_is_1_44",
        "ragged_tile_sees_next_key",
        "lse_saved_in_16_bits",
        "delta_is_zero_in_last_row",
        "dv_mask_hides_diagonal",
    ),
    attrs={"causal": True},
    gradients=("q", "k", "v"),
)


# RMSNorm over many rows, and LayerNorm over wide ones.


def draw_rms_norm(rng, rows, width):
    return rng.normal(0, 0.5, (rows, width)), rng.normal(1, 0.1, width)


def eager_rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def rms_norm(low, x, weight, eps, tile=256, fault=None):
    square = x.square().mean(-1, keepdim=True)
    rstd = (square + (1e-3 if fault == "eps_is_1e_3" else eps)).rsqrt()

    def backward(dy):
        r = narrow(rstd, low) if fault == "rstd_saved_in_16_bits" else rstd
        unit, g = x * r, dy * weight
        dx = (g - unit * (g * unit).mean(-1, keepdim=True)) * r
        terms = dy * unit
        if fault == "dweight_misses_last_row":
            terms = terms[:-1]
        parts = terms if tile == 1 else torch.stack([t.sum(0) for t in terms.split(tile)])
        if fault == "dweight_atomics_in_16_bits":
            return dx, narrow_sum(parts, low)
        return dx, running_sum(parts, 0)[-1]

    return x * rstd * weight, backward


RMS_NORM = Problem(
    name="rms_norm_of_many_rows",
    op="rms_norm",
    draw=draw_rms_norm,
    model_sizes=sizes("rows width", (65_536, 32)),
    small_sizes=sizes("rows width", (1, 1), (2, 3), (5, 16), (300, 8), (4, 1000)),
    eager=eager_rms_norm,
    sound={"two_stage_dweight": paired(rms_norm), "fp32_atomics": paired(rms_norm, tile=1)},
    faulty=faults(
        paired,
        rms_norm,
        "eps_is_1e_3",
        "rstd_saved_in_16_bits",
        "dweight_misses_last_row",
        "dweight_atomics_in_16_bits",
    ),
    attrs={"eps": 1e-6},
    gradients=("x", "weight"),
)


def draw_layer_norm(rng, rows, width):
    return rng.normal(0.3, 1.5, (rows, width)), rng.normal(1, 0.1, width), rng.normal(0, 0.1, width)


def eager_layer_norm(x, weight, bias, eps):
    return eager_rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + bias


def welford(x):
    count = mean = squares = 0
    for part in x.split(32, -1):
        n, centre = part.shape[-1], part.mean(-1, keepdim=True)
        gap, share = centre - mean, n / (count + n)
        squares = squares + (part - centre).square().sum(-1, keepdim=True) + gap**2 * count * share
        count, mean = count + n, mean + gap * share
    return mean, squares / count


def layer_norm(low, x, weight, bias, eps, online=False, fault=None):
    width = x.shape[-1]
    mean = x.mean(-1, keepdim=True)
    var = (x - mean).square().mean(-1, keepdim=True)
    if online:
        mean, var = welford(x)
    if fault == "padding_lanes_enter_variance":
        var = var + mean**2 * (-width % 1024) / width
    if fault == "mean_misses_last_vector":
        mean = x[:, :-8].sum(-1, keepdim=True) / width
    if fault == "warp_sums_meet_in_16_bits":
        sums = (t.sum(-1, keepdim=True) for t in (x - mean).square().split(128, -1))
        var = narrow_sum(sums, low) / width
    rstd = (var + eps).rsqrt()
    unit = (x - mean) * rstd

    def backward(dy):
        g = dy * weight
        shift = (dy if fault == "dx_mean_term_lacks_weight" else g).mean(-1, keepdim=True)
        dx = (g - shift - unit * (g * unit).mean(-1, keepdim=True)) * rstd
        return dx, (dy * unit).sum(0), dy.sum(0)

    return unit * weight + bias, backward


LAYER_NORM = Problem(
    name="wide_layer_norm",
    op="layer_norm",
    draw=draw_layer_norm,
    model_sizes=sizes("rows width", (96, 4544)),
    small_sizes=sizes("rows width", (1, 1), (1, 2), (3, 5), (40, 48), (3, 1100)),
    eager=eager_layer_norm,
    sound={"two_pass": paired(layer_norm), "welford": paired(layer_norm, online=True)},
    faulty=faults(
        paired,
        layer_norm,
        "padding_lanes_enter_variance",
        "mean_misses_last_vector",
        "warp_sums_meet_in_16_bits",
        "dx_mean_term_lacks_weight",
    ),
    attrs={"eps": 1e-5},
    gradients=("x", "weight", "bias"),
)


# The loss of each token, and the probabilities that a sampler draws from.


def draw_loss(rng, rows, vocab):
    return rng.normal(0, 2, (rows, vocab)), rng.integers(vocab, size=rows)


def eager_loss(x, target, reduction):
    return -x.log_softmax(-1).gather(-1, target.long()[:, None])[:, 0]


def cross_entropy(low, x, target, reduction, tile=2048, fault=None):
    seen = x[:, : x.shape[1] // tile * tile] if fault == "vocabulary_tail_dropped" else x
    top, total = x[:, :1], 0
    for part in seen.split(tile, -1):
        new_top = torch.maximum(top, part.amax(-1, keepdim=True))
        total = total * (top - new_top).exp() + (part - new_top).exp().sum(-1, keepdim=True)
        top = new_top
        if fault == "running_sum_in_16_bits":
            total = narrow(total, low)
    index = target.long()[:, None]

    def backward(dy):
        p = (x - top).exp() / total
        if fault == "backward_reads_16_bit_lse":
            p = (x - narrow(top + total.log(), low)).exp()
        hot = 0.998 if fault == "label_smoothing_left_in_backward" else 1.0
        p = p + (hot - 1) / x.shape[1]
        return p.scatter(-1, index, p.gather(-1, index) - hot) * dy[:, None], None

    return (top - x.gather(-1, index) + total.log())[:, 0], backward


CROSS_ENTROPY = Problem(
    name="token_loss",
    op="cross_entropy",
    draw=draw_loss,
    model_sizes=sizes("rows vocab", (16, 128_000)),
    small_sizes=sizes("rows vocab", (1, 1), (1, 2), (4, 11), (32, 100), (2, 2500)),
    eager=eager_loss,
    sound={"online": paired(cross_entropy), "whole_row": paired(cross_entropy, tile=1 << 17)},
    faulty=faults(
        paired,
        cross_entropy,
        "vocabulary_tail_dropped",
        "running_sum_in_16_bits",
        "backward_reads_16_bit_lse",
        "label_smoothing_left_in_backward",
    ),
    attrs={"reduction": "none"},
    gradients=("x",),
)


def softmax(low, x, axis, lanes=1024, base2=False, fault=None):
    shifted = x - x.amax(axis, keepdim=True)
    log2e = 1.4427 if fault == "log2e_has_five_digits" else LOG2E
    e = (shifted * log2e).exp2() if base2 else shifted.exp()
    terms = narrow(e, torch.float16) if fault == "sums_fp16_copy" else e
    if fault == "sum_misses_last_vector":
        terms = e[:, :-4]
    strided = functional.pad(terms, (0, -terms.shape[1] % lanes)).unflatten(1, (-1, lanes))
    p = e * running_sum(strided, 1)[:, -1].sum(-1, keepdim=True).reciprocal()

    def backward(dy):
        products = p * dy
        if fault == "backward_dot_in_bf16":
            products = narrow(products, torch.bfloat16)
        return (p * (dy - products.sum(axis, keepdim=True)),)

    return p, backward


SOFTMAX = Problem(
    name="sampler_softmax",
    op="softmax",
    draw=lambda rng, rows, vocab: (rng.normal(0, 3, (rows, vocab)),),
    model_sizes=sizes("rows vocab", (8, 128_000)),
    small_sizes=sizes("rows vocab", (1, 1), (2, 2), (3, 37), (16, 128), (1, 4000)),
    eager=lambda x, axis: x.softmax(axis),
    sound={"block": paired(softmax), "warp_exp2": paired(softmax, lanes=32, base2=True)},
    faulty=faults(
        paired,
        softmax,
        "log2e_has_five_digits",
        "sums_fp16_copy",
        "sum_misses_last_vector",
        "backward_dot_in_bf16",
        base2=True,
    ),
    attrs={"axis": -1},
    gradients=("x",),
    dtypes=("fp32",),
)


# The cumulative log-decay of gated linear attention.


def scan(low, x, tile, fault):
    pieces, carry = [], 0
    for part in x.split(tile, -1):
        local = running_sum(part, -1)
        pieces.append(local + carry)
        carry = carry + local[:, -2:-1] if fault == "carry_is_exclusive" else pieces[-1][:, -1:]
        if fault == "carry_in_16_bits":
            carry = narrow(carry, low)
    return torch.cat(pieces, -1)


def cumsum(low, x, axis, tile=256, fault=None):
    def backward(dy):
        if fault == "backward_subtracts_16_bit_prefix":
            return (dy.sum(axis, keepdim=True) - narrow(scan(low, dy, tile, None), low) + dy,)
        return (scan(low, dy.flip(axis), tile, None).flip(axis),)

    return scan(low, x, tile, fault), backward


CUMSUM = Problem(
    name="log_decay_scan",
    op="cumsum",
    draw=lambda rng, rows, steps: (rng.uniform(-0.1, 0, (rows, steps)),),
    model_sizes=sizes("rows steps", (32, 8192)),
    small_sizes=sizes("rows steps", (1, 1), (2, 3), (4, 65), (8, 300), (1, 3000)),
    eager=lambda x, axis: x.cumsum(axis),
    sound={"chunked": paired(cumsum, tile=64), "sequential": paired(cumsum, tile=8192)},
    faulty=faults(
        paired, cumsum, "carry_is_exclusive", "carry_in_16_bits", "backward_subtracts_16_bit_prefix"
    ),
    attrs={"axis": -1},
    gradients=("x",),
)


# Token embedding. The ids are log-uniform, so that some are frequent, as in text.


def draw_embedding(rng, vocab, width, tokens):
    index = ((vocab + 1) ** rng.uniform(size=tokens)).astype(np.int64) - 1
    return rng.normal(0, 0.02, (vocab, width)), index


def embedding(low, weight, index, tile=2048, direct=False, fault=None):
    index = index.long()

    def backward(dy):
        grad = torch.zeros_like(weight)
        if direct:
            return grad.index_add_(0, index, dy), None
        for s in blocks(len(index), tile):
            ids, slots = index[s].unique(return_inverse=True)
            terms = dy[s]
            if fault == "last_token_dropped" and s.stop == len(index):
                slots, terms = slots[:-1], terms[:-1]
            grad[ids] += dy.new_zeros(len(ids), dy.shape[1]).index_add_(0, slots, terms)
            if fault == "gradient_buffer_in_16_bits":
                grad[ids] = narrow(grad[ids], low)
        return grad, None

    return weight[index], backward


EMBEDDING = Problem(
    name="token_embedding",
    op="embedding",
    draw=draw_embedding,
    model_sizes=sizes("vocab width tokens", (128_000, 16, 65_536)),
    small_sizes=sizes("vocab width tokens", (1, 1, 1), (3, 2, 9), (50, 16, 40), (10, 1, 3000)),
    eager=lambda weight, index: weight[index.long()],
    sound={"fp32_atomics": paired(embedding, direct=True), "segments": paired(embedding)},
    faulty=faults(paired, embedding, "last_token_dropped", "gradient_buffer_in_16_bits"),
    gradients=("weight",),
)


# A gated MLP in one kernel. Tensor cores force a rounding before the second product.


def mlp_formula(x, gate, up, down):
    g = x @ gate
    return ampcheck.rounded(g / (1 + np.exp(-g)) * (x @ up)) @ down


def draw_mlp(rng, rows, width, hidden):
    gate, up = rng.normal(0, width**-0.5, (2, width, hidden))
    return rng.normal(size=(rows, width)), gate, up, rng.normal(0, hidden**-0.5, (hidden, width))


def mlp(low, x, gate, up, down, tile=256, rounds=True, fault=None):
    parts = []
    for s in blocks(len(down), tile):
        g = x @ gate[:, s]
        if fault == "sigmoid_argument_clamped_at_4":
            h = g * g.clamp(-4, 4).sigmoid() * (x @ up[:, s])
        else:
            h = g / (1 + (-g * LOG2E).exp2()) * (x @ up[:, s])
        if fault == "hidden_truncated":
            spare = 16 if low == torch.bfloat16 else 13
            h = (h.view(torch.int32) >> spare << spare).view(torch.float32)
        if fault == "last_row_misses_last_vector" and s.stop == len(down):
            h[-1, -8:] = 0
        parts.append((narrow(h, low) if rounds else h) @ down[s])
    return narrow_sum(parts, low) if fault == "output_updated_in_place" else sum(parts)


MLP = Problem(
    name="gated_mlp",
    op=mlp_formula,
    draw=draw_mlp,
    model_sizes=sizes("rows width hidden", (32, 64, 14_336)),
    small_sizes=sizes("rows width hidden", (1, 1, 1), (1, 2, 5), (3, 8, 24), (8, 12, 300)),
    eager=lambda x, gate, up, down: (functional.silu(x @ gate) * (x @ up)) @ down,
    sound={"tensor_cores": fused(mlp), "fp32_hidden": fused(mlp, tile=64, rounds=False)},
    faulty=faults(
        fused,
        mlp,
        "sigmoid_argument_clamped_at_4",
        "hidden_truncated",
        "last_row_misses_last_vector",
        "output_updated_in_place",
    ),
)


# GeGLU with a bias, and the tanh form of GELU.

ROOT = math.sqrt(2 / math.pi)


def geglu_formula(x, bias, up):
    z = x + bias
    return 0.5 * z * (1 + np.tanh(ROOT * (z + 0.044715 * z * z * z))) * up


def draw_geglu(rng, rows, width):
    x, up = rng.normal(size=(2, rows, width))
    return x, rng.normal(0, 0.1, width), up


def geglu(low, x, bias, up, logistic=False, fault=None):
    z = x + bias
    root = 0.8 if fault == "root_is_0_8" else ROOT
    inner = root * z * (1 + 0.044715 * z * z)
    cdf = (2 * inner).sigmoid() if logistic else 0.5 * (1 + inner.tanh())

    def backward(dy):
        cubic = 0.044715 * (2 if fault == "cube_differentiated_with_2" else 3)
        slope = cdf + 2 * z * cdf * (1 - cdf) * root * (1 + cubic * z * z)
        if fault == "backward_of_erf_form":
            slope = torch.special.ndtr(z) + z * (-z * z / 2).exp() * ROOT / 2
        dz = dy * up * slope
        rows = dz[: len(dz) // 32 * 32] if fault == "dbias_drops_ragged_rows" else dz
        return dz, rows.sum(0), dy * z * cdf

    return z * cdf * up, backward


GEGLU = Problem(
    name="bias_geglu",
    op=geglu_formula,
    draw=draw_geglu,
    model_sizes=sizes("rows width", (2049, 256)),
    small_sizes=sizes("rows width", (1, 1), (2, 3), (7, 33), (200, 8), (2, 2000)),
    eager=lambda x, bias, up: functional.gelu(x + bias, approximate="tanh") * up,
    sound={"tanh": paired(geglu), "logistic": paired(geglu, logistic=True)},
    faulty=faults(
        paired,
        geglu,
        "root_is_0_8",
        "cube_differentiated_with_2",
        "backward_of_erf_form",
        "dbias_drops_ragged_rows",
    ),
    gradients=("x", "bias", "up"),
)


# One step of AdamW on fp32 master weights.


def adamw_formula(param, grad, m, v, lr, beta1, beta2, eps, decay, step):
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad * grad
    update = m / (1 - beta1**step) / ((v / (1 - beta2**step)) ** 0.5 + eps)
    return param - lr * (update + decay * param), m, v


def draw_adamw(rng, n):
    grad, m = rng.normal(0, 1e-3, n), rng.normal(0, 3e-4, n)
    return rng.normal(0, 0.02, n), grad, m, rng.uniform(2e-7, 2e-6, n)


def adamw(low, param, grad, m, v, lr, beta1, beta2, eps, decay, step, lerp=False, fault=None):
    if lerp:
        m, v = m.lerp(grad, 1 - beta1), v.lerp(grad.square(), 1 - beta2)
    else:
        m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad.square()
    if fault == "step_counter_lags":
        step -= 1
    correction = math.sqrt(1 - beta2**step)
    if fault == "eps_before_bias_correction":
        eps /= correction
    update = lr / (1 - beta1**step) * m / (v.sqrt() / correction + eps)
    if fault == "update_passes_through_bf16":
        update = narrow(update, torch.bfloat16)
    if fault == "decay_after_update":
        return (param - update) * (1 - lr * decay), m, v
    return param * (1 - lr * decay) - update, m, v


ADAMW = Problem(
    name="adamw_step",
    op=adamw_formula,
    draw=draw_adamw,
    model_sizes=sizes("n", (500_000,)),
    small_sizes=sizes("n", (1,), (3,), (64,), (777,), (4096,)),
    # The formula uses only operators, so it takes tensors too.
    eager=adamw_formula,
    sound={"multiply_add": fused(adamw), "lerp": fused(adamw, lerp=True)},
    faulty=faults(
        fused,
        adamw,
        "step_counter_lags",
        "eps_before_bias_correction",
        "update_passes_through_bf16",
        "decay_after_update",
    ),
    attrs={"lr": 1e-3, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "decay": 0.1, "step": 5},
    dtypes=("fp32",),
)

PROBLEMS: list[Problem] = [
    LINEAR,
    LONG_ATTENTION,
    CAUSAL_ATTENTION,
    RMS_NORM,
    LAYER_NORM,
    CROSS_ENTROPY,
    SOFTMAX,
    CUMSUM,
    EMBEDDING,
    MLP,
    GEGLU,
    ADAMW,
]
