"""Bugs that people shipped, each with an ordinary example. No name gives the search a hint."""

import itertools

import torch
from reported import Call, bug, randn
from torch.nn import functional

BF16, TINY = torch.bfloat16, torch.finfo(torch.float32).tiny


def attend(a, b, c, diagonal=None):
    """On [heads, tokens, width], with fewer heads of keys."""
    b, c = (x.float().repeat_interleave(len(a) // len(b), 0) for x in (b, c))
    scores = a.float() @ b.mT / a.shape[-1] ** 0.5
    if diagonal is not None:
        scores = scores.masked_fill(~torch.ones(scores.shape[1:]).tril(diagonal).bool(), -torch.inf)
    return (scores.softmax(-1) @ c).to(a.dtype)


def rms_norm(a, counted=None):
    x = a.float()
    return (x * (x[:, :counted].square().sum(-1, True) / x.shape[1] + 1e-6).rsqrt()).to(a.dtype)


def layer_norm(a, b=None, c=None):
    b, c = (x if x is None else x.float() for x in (b, c))
    return functional.layer_norm(a.float(), a.shape[-1:], b, c).to(a.dtype)


@bug("one token", "A decode path keeps the old strides.")
def one_token():
    def kernel(a, b, c, *, faulty):
        out = attend(a, b, c)
        if faulty and a.shape[1] == 1 and len(a) > len(b):
            out[1::2] = 0
        return out

    keys = randn(2, 32, 16), randn(2, 32, 16)
    return (
        lambda a, b, c: attend(a, b, c),
        kernel,
        (randn(4, 32, 16), *keys),
        (randn(4, 1, 16), *keys),
    )


@bug("a ragged width", "A partial last warp is left out of the sum.")
def ragged_width():
    def kernel(a, *, faulty):
        return rms_norm(a, max(a.shape[1] // 32, 1) * 32 if faulty else None)

    return lambda a: rms_norm(a), kernel, (randn(16, 128),), (randn(4, 63),)


@bug("no power of two", "Padding lanes enter the variance.")
def padded_variance():
    def kernel(a, *, faulty):
        x, n = a.float(), a.shape[1]
        padding = 2 ** (n - 1).bit_length() - n
        mean = x.mean(-1, True)
        total = (x - mean).square().sum(-1, True) + faulty * padding * mean**2
        return ((x - mean) * (total / n + 1e-5).rsqrt()).to(a.dtype)

    return lambda a: layer_norm(a), kernel, (randn(16, 128),), (randn(16, 3),)


@bug("very many rows", "Rows past 65,536 are masked off.")
def many_rows():
    def kernel(a, b, *, faulty):
        out = functional.silu(a.float()) * b
        out[65536 if faulty else len(a) :] = 0
        return out.to(a.dtype)

    def reference(a, b):
        return (functional.silu(a.float()) * b).to(a.dtype)

    return reference, kernel, (randn(16, 64), randn(16, 64)), (randn(65537, 2), randn(65537, 2))


@bug("two equal axes made unequal", "The causal mask starts top left.")
def top_left():
    def reference(a, b, c):
        return attend(a, b, c, b.shape[1] - a.shape[1])

    def kernel(a, b, c, *, faulty):
        return attend(a, b, c, 0 if faulty else b.shape[1] - a.shape[1])

    keys = randn(2, 32, 32), randn(2, 32, 32)
    return reference, kernel, (randn(2, 32, 32), *keys), (randn(2, 1, 32), *keys)


@bug("a broadcast axis made full", "Every sequence gets the first one's rotary table.")
def first_table():
    def reference(a, b, c):
        first, second = a.float().chunk(2, -1)
        turned = torch.cat([-second, first], -1)
        return (a.float() * b[:, None] + turned * c[:, None]).to(a.dtype)

    def kernel(a, b, c, *, faulty):
        return reference(a, b[:1], c[:1]) if faulty else reference(a, b, c)

    angles = (torch.arange(32.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 16)).repeat(1, 2)
    a, tables = (
        randn(2, 4, 16, 32),
        [x.view(2, 16, 32).to(BF16) for x in (angles.cos(), angles.sin())],
    )
    return reference, kernel, (a, *(x[:1].clone() for x in tables)), (a, *tables)


@bug("ragged offsets", "A sequence's first state decays from the chunk's start.")
def ragged_offsets():
    def kernel(a, b, c, d, *, faulty):
        out = torch.empty(a.shape)
        for state, (start, end) in zip(c.float(), itertools.pairwise(d.tolist()), strict=False):
            state = state * b[start // 8 * 8 if faulty else start : start].float().sum(0).exp()
            for at in range(start, end):
                out[at] = state = b[at].float().exp() * state + a[at]
        return out.to(a.dtype)

    def reference(a, b, c, d):
        rows = []
        for number in range(len(d) - 1):
            state = c[number].float()
            for at in range(d[number], d[number + 1]):
                rows.append(state := b[at].float().exp() * state + a[at])
        return torch.stack(rows).to(a.dtype)

    floats = randn(32, 8), functional.logsigmoid(randn(32, 8) + 2), randn(2, 8)
    return (
        reference,
        kernel,
        (*floats, torch.tensor([0, 16, 32])),
        (*floats, torch.tensor([0, 5, 32])),
    )


@bug("a repeated index", "A store stands where an atomic belongs.")
def repeated_index():
    def reference(a, b, c):
        return a.float().index_add(0, b, c.float()).to(a.dtype)

    def kernel(a, b, c, *, faulty):
        return a.index_put((b,), a[b] + c) if faulty else reference(a, b, c)

    a, c = randn(64, 32), randn(16, 32)
    return reference, kernel, (a, torch.randperm(64)[:16], c), (a, torch.zeros(16, dtype=int), c)


@bug("a sentinel that the reference tests for", "Padding is written to the last slot.")
def sentinel():
    def reference(a, b, c):
        a[c[c >= 0]] = b[c >= 0]

    def kernel(a, b, c, *, faulty):
        for value, slot in zip(b, c.tolist(), strict=True):
            if faulty or slot >= 0:
                a[slot] = value

    a, b, slots = randn(64, 32), randn(16, 32), torch.randperm(63)[:16]
    return reference, kernel, (a, b, slots), (a, b, slots.index_fill(0, torch.tensor(3), -1))


@bug("NaN in memory that is not used", "A weight of 0 times NaN.")
def unused_memory():
    def reference(a, b, c, d, e):
        rows = []
        for query, pages, length in zip(a.float(), d, e.tolist(), strict=True):
            keys, values = (x[pages].flatten(0, 1)[:length].float() for x in (b, c))
            rows.append((keys @ query / 4).softmax(0) @ values)
        return torch.stack(rows).to(a.dtype)

    def kernel(a, b, c, d, e, *, faulty):
        keys, values = (x[d].flatten(1, 2).float() for x in (b, c))
        is_used = torch.arange(keys.shape[1]) < e[:, None]
        scores = (keys @ a.float()[..., None] / 4)[..., 0].masked_fill(~is_used, -torch.inf)
        values = values if faulty else values.masked_fill(~is_used[..., None], 0)
        return (scores.softmax(-1).masked_fill(~is_used, 0)[:, None] @ values)[:, 0].to(a.dtype)

    a, b, c, d = randn(4, 16), randn(16, 8, 16), randn(16, 8, 16), torch.randperm(16)[:8].view(4, 2)
    poisoned = c.index_fill(1, torch.tensor(7), torch.nan)
    return (
        reference,
        kernel,
        (a, b, c, d, torch.full((4,), 16)),
        (a, b, poisoned, d, torch.full((4,), 5)),
    )


@bug("a row far below zero", "The running maximum starts at the smallest positive float.")
def far_below_zero():
    def kernel(a, *, faulty):
        top = a.float().amax(-1, True)
        weights = (a - (top.clamp(min=TINY) if faulty else top)).exp()
        return (weights / weights.sum(-1, True)).to(a.dtype)

    return (
        lambda a: a.float().softmax(-1).to(a.dtype),
        kernel,
        (randn(16, 64),),
        (randn(2, 4) - 128,),
    )


@bug("exact zeros among probabilities", "0 times log 0.")
def zero_probability():
    def reference(a, b):
        return functional.kl_div(a.float(), b.float(), reduction="batchmean")

    def kernel(a, b, *, faulty):
        terms = b.float() * (b.float().log() - a)
        return (terms if faulty else terms.where(b != 0, 0)).sum() / len(a)

    a = randn(16, 64).log_softmax(-1)
    return reference, kernel, (a, randn(16, 64).softmax(-1)), (a, torch.eye(16, 64, dtype=BF16))


@bug("a bool flipped", "Without renormalising, a router returns raw logits.")
def flipped_bool():
    def reference(a, b, c=True):
        weights = a.float().softmax(-1).topk(b).values
        return weights / weights.sum(-1, True) if c else weights

    def kernel(a, b, c=True, *, faulty):
        return a.float().topk(b).values if faulty and not c else reference(a, b, c)

    return reference, kernel, (randn(16, 8), 2), (randn(16, 8), 2, False)


@bug("an optional tensor left out", "The weight is ignored when there is no bias.")
def without_bias():
    def kernel(a, b, c, *, faulty):
        return layer_norm(a) if faulty and c is None else layer_norm(a, b, c)

    a, b = randn(16, 64), randn(64)
    return lambda a, b, c: layer_norm(a, b, c), kernel, (a, b, randn(64)), (a, b, None)


@bug("another string option", "Without a reduction, every row gets the first row's cotangent.")
def other_reduction():
    def reference(a, b, c="mean"):
        return functional.cross_entropy(a.float(), b, reduction=c)

    def kernel(a, b, c="mean", *, faulty):
        loss = reference(a, b, c)
        if faulty and c == "none" and loss.requires_grad:
            loss.register_hook(lambda incoming: incoming[:1].expand_as(incoming))
        return loss

    args = randn(16, 64, grad=True), torch.randint(64, (16,))
    return reference, kernel, args, Call(*args, c="none")
