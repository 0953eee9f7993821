"""A small language model with all that makes real ones awkward, and ways to read the rows."""

import copy
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import ampcheck

WIDTH, HEADS, WORDS = 32, 2, 50
IDS = torch.randint(WORDS, (2, 12), generator=torch.Generator().manual_seed(0))


class Cache:
    def __init__(self):
        self.keys, self.values = {}, {}

    def update(self, layer, k, v):
        for table, new in ((self.keys, k), (self.values, v)):
            table[layer] = torch.cat([table[layer], new], 2) if layer in table else new
        return self.keys[layer], self.values[layer]


@dataclass
class Output:
    logits: torch.Tensor
    cache: Cache


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(WIDTH) / 4), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, True) + self.eps).rsqrt()).to(x.dtype)


class Rotary(nn.Module):
    def __init__(self, base=10_000):
        super().__init__()
        steps = torch.arange(0, 1, 2 * HEADS / WIDTH)
        self.register_buffer("frequencies", base**-steps, persistent=False)

    def forward(self, x, positions):
        angles = (positions[:, None].float() * self.frequencies.float()).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layer, self.scale, self.is_fused = layer, (WIDTH / HEADS) ** -0.5, False

    def forward(self, x, angles, mask, cache):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (y * angles[0] + y.roll(y.shape[-1] // 2, -1) * angles[1] for y in (q, k))
        k, v = cache.update(self.layer, k, v)
        if self.is_fused:
            mixed, weights = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale), None
        else:
            weights = (q @ k.mT * self.scale + mask).float().softmax(-1).to(x.dtype)
            mixed = weights @ v
        return self.out(mixed.transpose(1, 2).flatten(2)), weights


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class FusedMLP(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.packed = nn.Parameter(torch.cat([mlp.gate.weight, mlp.up.weight]).detach())
        self.turned = nn.Parameter(mlp.down.weight.detach().t().contiguous())
        self.activation = F.silu

    def forward(self, x):
        gate, up = F.linear(x, self.packed).chunk(2, -1)
        return (self.activation(gate) * up) @ self.turned


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), Attention(layer), Norm(), MLP()

    def forward(self, x, *rest):
        x = x + self.attention(self.norm1(x), *rest)[0]
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed, self.rotary = nn.Embedding(WORDS, WIDTH), Rotary()
        self.blocks = nn.ModuleList(map(Block, range(depth)))
        self.head, self.hidden = nn.Linear(WIDTH, WORDS, bias=False), -torch.inf
        self.head.weight = self.embed.weight

    def forward(self, ids, cache=None):
        cache, x = cache or Cache(), self.embed(ids)
        past, count = cache.keys[0].shape[2] if cache.keys else 0, ids.shape[1]
        angles = self.rotary(x, torch.arange(past, past + count, device=ids.device))
        mask = x.new_full((count, past + count), self.hidden).triu(past + 1)
        for block in self.blocks:
            x = block(x, angles, mask, cache)
        return Output(self.head(x), cache)


def models(dtype=torch.bfloat16, make=Model):
    """Two equal ones."""
    torch.manual_seed(0)
    model = make()
    for x in model.parameters():
        x.data = x.data.to(dtype)
    return model, copy.deepcopy(model)


def scale_output(module, factor=1.05):
    module.register_forward_hook(lambda _, __, out: out * factor)


class _WrongBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient * 1.05)


def spoil_backward(module):
    module.register_forward_hook(lambda _, __, out: _WrongBackward.apply(out))


def rows_of(*args, grad=False, **options):
    with torch.set_grad_enabled(grad), warnings.catch_warnings():
        warnings.simplefilter("ignore", ampcheck.AuditWarning)
        try:
            return ampcheck.compare_layers(*args, **options)
        except ampcheck.AuditError as error:
            return error.results


def without_quick_passes(monkeypatch):
    """Has every result measured in full."""
    monkeypatch.setattr("ampcheck._judge.judge.passed_quickly", lambda *_: None)
    monkeypatch.setattr("ampcheck._layers.judging.passed_without_a_twin", lambda *_: {})
    monkeypatch.setattr("ampcheck._layers.judging.passed_without_a_run", lambda *_: None)


def calls_with(rows, *statuses):
    return list(dict.fromkeys(row["case"] for row in rows if row["status"] in statuses))


def faulty(*args, **options):
    return calls_with(rows_of(*args, **options), "fail", "error")


def outputs_of(model, *args, only=lambda name: True):
    """As a user would dump them."""
    found, copied = {}, copy.deepcopy(model)
    for name, module in copied.named_modules():
        if only(name):
            module.register_forward_hook(lambda _, __, out, name=name: found.update({name: out}))
    with torch.no_grad():
        copied(*args)
    return found
