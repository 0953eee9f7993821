"""Ops as their tests write them, each with the contract that a real kernel would rely on.

Each returns a reference, an example, that contract, and things that the search has to reach.
"""

import itertools

import torch
from reported import Call, randn
from torch import nn
from torch.nn import functional

BF16 = torch.bfloat16


def within(x, low, high):
    return bool(((low <= x) & (x < high)).all())


def is_unique(x):
    return len(x.unique()) == x.numel()


def are_offsets(x, total):
    return x[0] == 0 and x[-1] == total and bool((x.diff() >= 0).all())


def gated():
    def reference(x):
        gate, up = x.float().chunk(2, -1)
        return (functional.silu(gate) * up).to(x.dtype)

    return (
        reference,
        Call(randn(8, 64)),
        lambda x: x.shape[1] % 2 == 0,
        [lambda x: x.shape[1] == 66],
    )


def square_matmul():
    def reference(a, b, bias=None, alpha=1.0):
        return (alpha * a.float() @ b.float() + (0 if bias is None else bias)).to(a.dtype)

    def holds(a, b, bias=None, alpha=1.0):
        return a.shape[1] == len(b) and (bias is None or bias.shape == b.shape[1:])

    reached = [
        lambda a, b, **_: len(a) != a.shape[1] == b.shape[1],
        lambda a, b, **_: len(a) == b.shape[1] != len(b),
        lambda a, b, bias=None, alpha=1: bias is not None and alpha != 1,
    ]
    return reference, Call(randn(32, 32), randn(32, 32)), holds, reached


def sizes_as_arguments():
    def reference(x, rows, columns, n_elements, block_size):
        return x.view(rows, -1).float().cumsum(1).to(x.dtype)

    def holds(x, rows, columns, n_elements, block_size):
        return x.shape == (rows, columns) and (n_elements, block_size) == (x.numel(), 64)

    reached = [lambda x, *_: len(x) == 1, lambda x, *_: x.shape[1] == 65]
    return reference, Call(randn(8, 64), 8, 64, 512, 64), holds, reached


def scan():
    def reference(x, decay):
        states = [torch.zeros_like(x[:, 0]).float()]
        for at in range(x.shape[1]):
            states.append(decay[:, at].float().exp() * states[-1] + x[:, at])
        return torch.stack(states[1:], 1).to(x.dtype)

    def holds(x, decay):
        return x.shape == decay.shape and decay.max() <= 0

    reached = [lambda x, _: len(x) > 1, lambda x, _: x.shape[1] == 1]
    return reference, Call(randn(1, 16, 8), functional.logsigmoid(randn(1, 16, 8))), holds, reached


def grouped_heads():
    def reference(q, k, v, causal=False, scale=None):
        options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), **options
        ).to(q.dtype)

    def holds(q, k, v, **_):
        fits = len(q) == len(k) and q.shape[1] % k.shape[1] == 0 and q.shape[3] == k.shape[3]
        return fits and k.shape[:3] == v.shape[:3]

    reached = [
        lambda q, k, v, **_: q.shape[1] > k.shape[1],
        lambda q, k, v, causal=False, **_: causal and q.shape[2] != k.shape[2],
        lambda q, k, v, scale=None, **_: scale is not None,
    ]
    return reference, Call(*(randn(2, 4, 16, 8) for _ in range(3))), holds, reached


def packed_sequences():
    def reference(q, k, offsets, max_seqlen):
        parts = (slice(*each) for each in itertools.pairwise(offsets.tolist()))
        return torch.cat(
            [(q[s].float() @ k[s].float().T).softmax(-1) @ k[s].float() for s in parts]
        ).to(q.dtype)

    def holds(q, k, offsets, max_seqlen):
        return (
            q.shape == k.shape
            and are_offsets(offsets, len(q))
            and max_seqlen >= offsets.diff().max()
        )

    reached = [
        lambda q, k, o, _: 0 in o.diff(),
        lambda q, k, o, _: len(o) != 5,
        lambda q, *_: len(q) == 33,
    ]
    return (
        reference,
        Call(randn(32, 32), randn(32, 32), torch.arange(5, dtype=torch.int32) * 8, 8),
        holds,
        reached,
    )


def experts():
    def reference(x, weights, counts):
        parts = x.float().split(counts.tolist())
        return torch.cat([part @ w.float() for part, w in zip(parts, weights, strict=True)]).to(
            x.dtype
        )

    def holds(x, weights, counts):
        return counts.sum() == len(x) and counts.min() >= 0 and len(counts) == len(weights)

    reached = [lambda x, w, counts: 0 in counts, lambda x, w, counts: len(counts) != 4]
    return reference, Call(randn(32, 16), randn(4, 16, 8), torch.full((4,), 8)), holds, reached


def routed():
    def reference(x, weights, ids, gates):
        out = torch.zeros(x.shape)
        for expert, w in enumerate(weights):
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            out[tokens] += gates[tokens, places, None] * (x[tokens].float() * w)
        return out.to(x.dtype)

    def holds(x, weights, ids, gates):
        is_distinct = bool((ids.sort().values.diff() > 0).all())
        return (
            within(ids, 0, len(weights))
            and is_distinct
            and ids.shape == gates.shape
            and len(ids) == len(x)
        )

    gates, ids = torch.randn(16, 8).softmax(-1).topk(2)
    reached = [
        lambda x, w, ids, g: len(ids) > 8 and len(ids.unique()) == 2,
        lambda x, w, ids, g: ids.shape[1] == 3,
    ]
    return reference, Call(randn(16, 32), randn(8, 32), ids, gates), holds, reached


def cache_write():
    def reference(key, cache, slots):
        for value, slot in zip(key, slots.tolist(), strict=True):
            cache[slot // cache.shape[1], slot % cache.shape[1]] = value

    def holds(key, cache, slots):
        return within(slots, 0, len(cache) * cache.shape[1]) and is_unique(slots)

    reached = [
        lambda key, cache, slots: slots.max() == len(cache) * cache.shape[1] - 1 and 0 in slots,
        lambda key, cache, _: cache.shape[1] == 5,
    ]
    return reference, Call(randn(8, 16), randn(16, 4, 16), torch.randperm(60)[:8]), holds, reached


def state_update():
    def reference(x, states, slots):
        states[slots] = 0.5 * states[slots] + x
        return states[slots] * 2

    def holds(x, states, slots):
        return within(slots, 0, len(states)) and is_unique(slots) and len(x) == len(slots)

    return (
        reference,
        Call(randn(4, 8), randn(16, 8), torch.arange(4)),
        holds,
        [lambda x, s, slots: 15 in slots],
    )


def decode():
    def reference(q, cache, lengths):
        rows = [
            (keys[:n].float() @ x.float()).softmax(0) @ keys[:n].float()
            for x, keys, n in zip(q, cache, lengths, strict=True)
        ]
        return torch.stack(rows).to(q.dtype)

    def holds(q, cache, lengths):
        return within(lengths, 0, cache.shape[1] + 1)

    reached = [
        lambda q, c, n: c.isnan().any(),
        lambda q, c, n: {1, c.shape[1]} <= {*n.tolist()},
        lambda q, c, n: 0 in n,
    ]
    return reference, Call(randn(4, 32), randn(4, 32, 32), torch.full((4,), 16)), holds, reached


def rotary_by_position():
    def reference(x, positions, table):
        cos, sin = table[positions][:, None].chunk(2, -1)
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def holds(x, positions, table):
        return (
            within(positions, 0, len(table))
            and x.shape[2] == table.shape[1]
            and len(x) == len(positions)
        )

    angles = torch.arange(64.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 8)
    table = torch.cat([angles.cos(), angles.sin()], -1)
    reached = [lambda x, p, t: len(t) - 1 in p, lambda x, p, t: x.shape[2] == 18]
    return reference, Call(randn(8, 4, 16), torch.arange(8), table), holds, reached


def longer_table():
    def holds(x, table):
        return len(table) >= x.shape[1] and table.shape[1] == x.shape[2]

    return (
        lambda x, table: x + table[: x.shape[1]],
        Call(randn(2, 8, 4), randn(32, 4)),
        holds,
        [lambda x, _: x.shape[1] == 9],
    )


def labels():
    def reference(x, target, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
        options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        return functional.cross_entropy(x.float(), target, reduction=reduction, **options)

    def holds(x, target, ignore_index=-100, **_):
        return within(target[target != ignore_index], 0, x.shape[1])

    reached = [
        lambda x, t, **_: -100 in t and (t >= 0).any(),
        lambda x, t, reduction="mean", **_: (t == -100).all() and reduction != "mean",
        lambda x, t, label_smoothing=0, **_: label_smoothing > 0 and -100 in t,
    ]
    return reference, Call(randn(16, 32), torch.randint(32, (16,))), holds, reached


def embedding():
    def holds(ids, table):
        return within(ids, 0, len(table))

    reached = [lambda ids, table: ids.numel() > 8 and len(ids.unique()) == 1]
    return (
        lambda ids, table: table[ids],
        Call(torch.randperm(64)[:16], randn(64, 8)),
        holds,
        reached,
    )


def block_scales():
    def reference(x, scales, group=16):
        return (x.float().unflatten(1, (-1, group)) * scales[..., None]).flatten(1).to(BF16)

    def holds(x, scales, group=16):
        return scales.shape == (len(x), x.shape[1] // group) and scales.min() > 0

    x = torch.randint(-128, 128, (8, 64), dtype=torch.int8)
    return reference, Call(x, torch.rand(8, 4) + 0.5), holds, [lambda x, _, **__: x.shape[1] == 80]


def padding_mask():
    def reference(x, mask):
        return x.float().masked_fill(~mask[:, None], -1e9).softmax(-1).to(x.dtype)

    def holds(x, mask):
        return mask.shape == x.shape[::2] and mask.any(-1).all()

    mask = torch.arange(16) < torch.tensor([[16], [12]])
    return (
        reference,
        Call(randn(2, 4, 16), mask),
        holds,
        [lambda x, mask: x.shape[2] > 8 and not mask[:, :8].any()],
    )


def convolution():
    def reference(x, weight, bias, activation="silu"):
        out = functional.conv1d(
            x.float(),
            weight[:, None].float(),
            bias if bias is None else bias.float(),
            padding=weight.shape[1] - 1,
            groups=len(weight),
        )
        out = out[..., : x.shape[2]]
        return {"silu": functional.silu, "relu": torch.relu}[activation](out).to(x.dtype)

    def holds(x, weight, bias, activation="silu"):
        return x.shape[1] == len(weight) and (bias is None or len(bias) == len(weight))

    reached = [
        lambda x, w, b, **_: x.shape[2] < w.shape[1],
        lambda x, w, b, **_: b is None,
        lambda *_, activation="silu": activation == "relu",
    ]
    return reference, Call(randn(2, 8, 16), randn(8, 4), randn(8)), holds, reached


def derived_metadata():
    def holds(x, ids, order):
        return ids.shape == order.shape and bool((ids[order].diff() >= 0).all())

    ids = torch.randint(4, (16,))
    return lambda x, ids, order: x[ids] * 2, Call(randn(4, 8), ids, ids.argsort()), holds, []


def a_module():
    def holds(x):
        return x.ndim == 2

    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8))
    return model, Call(torch.randn(4, 16)), holds, [lambda x: x.shape[1] == 17]


CONTRACTS = [
    *(gated, square_matmul, sizes_as_arguments, scan, grouped_heads, packed_sequences, experts),
    *(routed, cache_write, state_update, decode, rotary_by_position, longer_table, labels),
    *(embedding, block_scales, padding_mask, convolution, derived_metadata, a_module),
]
