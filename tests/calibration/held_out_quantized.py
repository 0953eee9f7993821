"""A held-out set of sound and faulty fp8, fp4, int8, int4 and TF32 kernels, emulated on the CPU.

The kernels are model-written and model-labelled, and were written without sight of the judge.
Each faulty kernel has one fault. Kernels whose label is debatable are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import ml_dtypes
import torch
import torch.nn.functional as F

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

# Each format's fraction bits, least normal exponent, largest exponent and largest value.
FORMATS = {"e4m3": (3, -6, 8, 448.0), "e5m2": (2, -14, 15, 57344.0), "e2m1": (1, 0, 2, 6.0)}


@dataclass(frozen=True)
class Problem:
    """`draw(generator)` gives (inputs, unquantized). Call a kernel with (*inputs, **attrs)."""

    name: str
    op: str
    draw: Callable
    sound: dict
    faulty: dict
    attrs: dict = field(default_factory=dict)
    dtype: str | None = None


# Rounding and storage.


def exponent(x):
    return torch.frexp(x).exponent.float() - 1


def half_away(x):
    return (x.double().abs() + 0.5).floor().copysign(x).to(x.dtype)


def to_grid(x, bits, least=-100, rounding=torch.round):
    """Round to so many fraction bits, with subnormals below the least exponent and no top."""
    step = torch.exp2(exponent(x).clamp(min=least) - bits)
    return rounding(x / step) * step


def narrow(x, to, rounding=torch.round, flush=False):
    bits, least, _, top = FORMATS[to]
    x = to_grid(x.float(), bits, least, rounding).clamp(-top, top)
    return x * (x.abs() >= 2.0**least) if flush else x


def store(values, to):
    if to == "e2m1":
        return values.numpy().astype(ml_dtypes.float4_e2m1fn)
    return values.to(E4M3 if to == "e4m3" else torch.float8_e5m2)


def spread(scale, shape):
    """Repeat each scale over its block."""
    scale = torch.atleast_2d(scale.float())
    scale = scale.repeat_interleave(shape[0] // scale.shape[0], 0)
    return scale.repeat_interleave(shape[1] // scale.shape[1], 1)


def tiles(x, rows, cols):
    return x.float().reshape(x.shape[0] // rows, rows, x.shape[1] // cols, cols)


def amax(x, rows, cols):
    return tiles(x, rows, cols).abs().amax((1, 3))


# Ways to add.


def split_k(x, y, parts=4):
    return sum(a @ b for a, b in zip(x.chunk(parts, 1), y.chunk(parts, 0), strict=True))


def narrow_sum(x, y, dtype=BF16, step=64):
    total = torch.zeros(x.shape[0], y.shape[1], dtype=dtype)
    for a, b in zip(x.split(step, 1), y.split(step, 0), strict=True):
        total = (total + a @ b).to(dtype)
    return total.float()


def short_k(x, y, missing=32):
    return x[:, :-missing] @ y[:-missing]


def tensor_core(x, y, block=32, bits=13, least=-6, promote=128):
    """Add as an H100 does: align each block of products to its largest exponent and truncate."""
    ex, ey = (exponent(t).clamp(min=least).masked_fill(t == 0, -200) for t in (x, y))
    total = torch.zeros(x.shape[0], y.shape[1])
    for start in range(0, x.shape[1], promote):
        acc = torch.zeros_like(total)
        for k in range(start, start + promote, block):
            s = slice(k, k + block)
            top = (ex[:, s, None] + ey[s]).amax(1)
            top = top.maximum(exponent(acc).masked_fill(acc == 0, -200)).clamp(min=-100)
            step = torch.exp2(top - bits)
            terms = (x[:, s, None] * y[s] / step[:, None]).trunc()
            exact = (terms.sum(1, dtype=torch.float64) + (acc / step).trunc()) * step
            acc = to_grid(exact, min(23, bits), rounding=torch.trunc).float()
        total += acc
    return total


# Data.


def activations(generator, m, k, kind):
    x = torch.randn(m, k, generator=generator)
    if kind == "outliers":
        x[:, torch.randperm(k, generator=generator)[: k // 512]] *= 30
    elif kind == "relu":
        x = x.relu()
    elif kind == "swiglu":
        x = F.silu(x) * torch.randn(m, k, generator=generator)
    return x


def operands(generator, m, k, n, kind, dtype):
    x = activations(generator, m, k, kind).to(dtype)
    w = (0.02 * torch.randn(k, n, generator=generator)).to(dtype)
    return x, w, x.double() @ w.double()


def draw_scaled(generator, shape, kind, x_block, y_block, mx=False):
    def encode(t, block):
        scale = amax(t, *block) / 448
        if mx:
            scale = torch.exp2(scale.log2().ceil()).to(E8M0)
        return narrow(t / spread(scale, t.shape), "e4m3").to(E4M3), scale

    x, w, exact = operands(generator, *shape, kind, BF16)
    (x, xs), (y, ys) = encode(x, x_block), encode(w, y_block)
    if xs.numel() == 1:
        xs, ys = xs.reshape(()), ys.reshape(())
    return (x, y, xs, ys), exact


def draw_int8(generator):
    x, w, exact = operands(generator, 32, 4096, 256, "outliers", FP16)
    scales = (amax(w, 4096, 1) / 127).half()
    weight = (w.float() / scales).round().clamp(-127, 127).to(torch.int8)
    return (x, weight, scales, None, None), exact


def draw_int4(generator, shape, kind, dtype, group, zero_points):
    x, w, exact = operands(generator, *shape, kind, dtype)
    low, high = tiles(w, group, 1).amin((1, 3)), tiles(w, group, 1).amax((1, 3))
    scales = ((high - low) / 15).to(dtype)
    if zero_points:
        zeros, offsets = (-low / scales).round().clamp(0, 15).to(torch.uint8), None
        q = w / spread(scales, w.shape) + spread(zeros, w.shape)
    else:
        zeros, offsets = None, (low + 8 * scales.float()).to(dtype)
        q = (w - spread(offsets, w.shape)) / spread(scales, w.shape) + 8
    q = q.round().clamp(0, 15).to(torch.uint8)
    return (x, q[0::2] | (q[1::2] << 4), scales, zeros, offsets), exact


def draw_tensor(generator, kind, dtype=BF16, gain=1.0):
    x = (gain * activations(generator, 64, 4096, kind)).to(dtype)
    return (x,), x.double()


def draw_fp32(generator):
    x, w, exact = operands(generator, 16, 4096, 128, "relu", FP32)
    return (x, w), exact


# Changes to one input of a kernel.


def changed(kernel, index, change):
    def run(*inputs, **attrs):
        inputs = list(inputs)
        inputs[index] = change(inputs[index])
        return kernel(*inputs, **attrs)

    return run


def stale_last(t, dim):
    """Read the last entry along dim from the one before it."""
    n = t.shape[dim]
    return t.float().index_select(dim, torch.arange(n).clamp(max=n - 2))


def wrong_major(t):
    return t.float().T.reshape(t.shape)


def unswizzled(t):
    """Read scales stored in rows as if they were interleaved in tiles of 32 by 4."""
    return t.float().reshape(-1, 32, t.shape[1] // 4, 4).transpose(1, 2).reshape(t.shape)


# Products of fp8 operands.


def chopped(t):
    return to_grid(t, 7, rounding=torch.trunc).bfloat16()


def scale_last(x, y, xs, ys, dot=torch.mm, out=torch.Tensor.bfloat16):
    return out(dot(x.float(), y.float()) * xs * ys)


def scale_once(x, y, xs, ys, dot=torch.mm, keep=FP32):
    return (dot(x.float(), y.float()) * (xs * ys).to(keep)).bfloat16()


def dequantize_first(x, y, xs, ys, dot=torch.mm):
    return dot(x.float() * spread(xs, x.shape), y.float() * spread(ys, y.shape)).bfloat16()


def scale_blocks(x, y, xs, ys, dot=torch.mm, keep=FP32, clear=True):
    blocks = xs.shape[1]
    xs, ys = xs.float(), spread(ys, (blocks, y.shape[1]))
    total = part = 0
    x, y = x.float().chunk(blocks, 1), y.float().chunk(blocks, 0)
    for i in range(blocks):
        part = dot(x[i], y[i]) + (0 if clear else part)
        total = (total + part * (xs[:, i, None] * ys[i])).to(keep)
    return total.bfloat16()


# Products with integer weights.


def integers(weight, bits):
    if bits == 8:
        return weight.float()
    return torch.stack((weight & 15, weight >> 4), 1).flatten(0, 1).float()


def unpack(weight, scales, zeros, offsets, bits):
    q = integers(weight, bits)
    zeros = torch.tensor(8 if bits == 4 else 0) if zeros is None else zeros
    offsets = torch.tensor(0) if offsets is None else offsets
    return q, *(spread(t, q.shape) for t in (scales, zeros, offsets))


def weight_only(x, weight, scales, zeros, offsets, bits, dot=torch.mm, keep=torch.Tensor.float):
    q, s, z, o = unpack(weight, scales, zeros, offsets, bits)
    return dot(x.float(), keep((q - z) * s + o).float()).to(x.dtype)


def scale_groups(x, weight, scales, zeros, offsets, bits):
    """Multiply by the integers, then scale each group's sum and add its offset's share."""
    q, s, z, o = unpack(weight, scales, zeros, offsets, bits)
    size = len(q) // len(scales)
    total = 0
    for k in range(0, len(q), size):
        a = x[:, k : k + size].float()
        total = total + (a @ (q - z)[k : k + size]) * s[k] + a.sum(1, keepdim=True) * o[k]
    return total.to(x.dtype)


def biased_integers(x, weight, scales, zeros, offsets, bits):
    """Leave in the 1024 of the fast conversion to fp16, and cancel it only after scaling."""
    q, s, z, _ = unpack(weight, scales, zeros, offsets, bits)
    w = ((q + 1024) * s).half() - ((z + 1024) * s).half()
    return (x.float() @ w.float()).half()


# Quantisers.


def quantize_amax(x, to, block, scale, inverse=False, peak=amax, top=448, keep=FP32, **rules):
    scales = peak(x, 1, block) / top
    s = spread(scales, x.shape)
    scaled = x.float() * (1 / s).to(keep) if inverse else x / s
    return store(narrow(scaled, to, **rules), to), scales


def signed_peak(x, rows, cols):
    return tiles(x, rows, cols).amax((1, 3)).abs()


def half_peak(x, rows, cols):
    return tiles(x, rows, cols)[..., : cols // 2].abs().amax((1, 3))


def exponent_field(x):
    return (x.view(torch.int32) >> 23).float() - 127


def quantize_mx(x, to, block, scale, log=exponent, peak=amax, inverse=False, **rules):
    power = (log(peak(x, 1, block)) - FORMATS[to][2]).clamp(-127, 127)
    s = spread(power, x.shape)
    scaled = x * torch.exp2(-s) if inverse else x / torch.exp2(s)
    return store(narrow(scaled, to, **rules), to), (power + 127).to(torch.uint8).view(E8M0)


def quantize_nvfp4(x, to, block, scale, inverse=False, fault=None, **rules):
    tensor_scale = x.float().abs().max() / (448 * 6)
    peaks = amax(x, 1, 32).repeat_interleave(2, 1) if fault == "wide" else amax(x, 1, block)
    wanted = peaks * (1 / tensor_scale / 6) if inverse else peaks / 6 / tensor_scale
    scales = narrow(wanted, "e4m3", torch.trunc if fault == "truncated" else torch.round)
    s = spread(wanted if fault == "unrounded" else scales, x.shape)
    scaled = x * (1 / tensor_scale / s) if inverse else x / (s * tensor_scale)
    values = store(narrow(scaled, to, **rules), to)
    return values, scales.to(E4M3), 1 / tensor_scale if fault == "inverted" else tensor_scale


def cast(x, to, saturate, **rules):
    return store(narrow(x, to, **rules), to)


def cast_without_clamp(x, to, saturate):
    values = to_grid(x.float(), 3, -6)
    return values.masked_fill(values.abs() > 448, torch.nan).to(E4M3)


def cast_by_bits(x, to, saturate):
    """Round normal values with an integer add, and subnormal ones with a float add."""
    a = x.float().abs().clamp(max=448)
    i = a.view(torch.int32)
    normal = ((i + 0x7FFFF + ((i >> 20) & 1)) >> 20) - (120 << 3)
    small = (a + 2.0**14).view(torch.int32) & 0xFF
    return (torch.where(a < 2.0**-6, small, normal) + 128 * x.signbit()).byte().view(E4M3)


# Products in TF32.


def tf32(x, y, bits=10, rounding=torch.round, dot=torch.mm):
    return dot(to_grid(x, bits, rounding=rounding), to_grid(y, bits, rounding=rounding))


in_fp16 = partial(weight_only, keep=torch.Tensor.half)
in_bf16 = partial(weight_only, keep=torch.Tensor.bfloat16)

PROBLEMS = [
    Problem(
        "fp8 with a scale per tensor",
        "scaled_matmul",
        partial(
            draw_scaled,
            shape=(32, 4096, 128),
            kind="outliers",
            x_block=(32, 4096),
            y_block=(4096, 128),
        ),
        sound={
            "scales last": scale_last,
            "dequantises first": dequantize_first,
            "split-K with one combined scale": partial(scale_once, dot=split_k),
            "tensor cores with promotion": partial(scale_once, dot=tensor_core),
        },
        faulty={
            "reads the weights as e4m3fnuz": changed(
                scale_last, 1, lambda y: y.view(torch.float8_e4m3fnuz).float().nan_to_num()
            ),
            "overflows fp16 before scaling": partial(scale_last, dot=lambda x, y: (x @ y).half()),
            "drops the last 32 terms": partial(scale_last, dot=short_k),
            "sums in bf16": partial(scale_last, dot=narrow_sum),
            "truncates the result": partial(scale_last, out=chopped),
        },
    ),
    Problem(
        "fp8 with row and column scales after SwiGLU",
        "scaled_matmul",
        partial(
            draw_scaled,
            shape=(16, 14336, 128),
            kind="swiglu",
            x_block=(1, 14336),
            y_block=(14336, 1),
        ),
        sound={
            "scales last": scale_last,
            "split-K after dequantising": partial(dequantize_first, dot=split_k),
            "tensor cores with promotion": partial(scale_last, dot=tensor_core),
        },
        faulty={
            "uses the first row's scale for all": changed(scale_last, 2, lambda s: s[:1]),
            "last column takes its neighbour's scale": changed(
                scale_last, 3, partial(stale_last, dim=1)
            ),
            "drops the last 16 terms": partial(scale_last, dot=partial(short_k, missing=16)),
            "combined scale is subnormal in fp16": partial(scale_once, keep=FP16),
            "sums in bf16 every 256 terms": partial(scale_last, dot=partial(narrow_sum, step=256)),
        },
    ),
    Problem(
        "fp8 with blocks of 128",
        "scaled_matmul",
        partial(
            draw_scaled,
            shape=(16, 7168, 256),
            kind="outliers",
            x_block=(1, 128),
            y_block=(128, 128),
        ),
        sound={
            "scales each block's sum": scale_blocks,
            "dequantises first": dequantize_first,
            "tensor cores with promotion": partial(scale_blocks, dot=tensor_core),
        },
        faulty={
            "never clears the block's sum": partial(scale_blocks, clear=False),
            "reads activation scales in the wrong order": changed(scale_blocks, 2, wrong_major),
            "weight scales lag by a block": changed(scale_blocks, 3, lambda s: s.roll(1, 0)),
            "last block has a stale activation scale": changed(
                scale_blocks, 2, partial(stale_last, dim=1)
            ),
            "sums in bf16": partial(scale_blocks, keep=BF16),
            "truncates the weight scales to bf16": changed(scale_blocks, 3, chopped),
        },
    ),
    Problem(
        "MXFP8 after ReLU",
        "scaled_matmul",
        partial(
            draw_scaled,
            shape=(32, 2048, 256),
            kind="relu",
            x_block=(1, 32),
            y_block=(32, 1),
            mx=True,
        ),
        sound={
            "scales each block's sum": scale_blocks,
            "dequantises first": dequantize_first,
            "split-K": partial(dequantize_first, dot=split_k),
        },
        faulty={
            "takes the scale's bias as 128": changed(scale_blocks, 2, lambda s: s.float() / 2),
            "expects swizzled scales": changed(scale_blocks, 2, unswizzled),
            "one weight scale serves two blocks": changed(scale_blocks, 3, lambda s: s[::2]),
            "last block has a stale weight scale": changed(
                scale_blocks, 3, partial(stale_last, dim=0)
            ),
            "sums in bf16": partial(scale_blocks, keep=BF16),
        },
    ),
    Problem(
        "int8 weights with a scale per column",
        "weight_only_matmul",
        draw_int8,
        sound={
            "dequantises to fp32": weight_only,
            "dequantises to fp16": in_fp16,
            "scales last": scale_groups,
            "split-K": partial(in_fp16, dot=split_k),
        },
        faulty={
            "reads the weights as unsigned": changed(in_fp16, 1, lambda w: w.view(torch.uint8)),
            "takes the bias as 127 for 128": changed(in_fp16, 1, lambda w: w.float() + 1),
            "drops the last 8 terms": partial(in_fp16, dot=partial(short_k, missing=8)),
            "passes the scales through bf16": changed(in_fp16, 2, torch.Tensor.bfloat16),
        },
        attrs={"bits": 8},
    ),
    Problem(
        "int4 weights with zero points",
        "weight_only_matmul",
        partial(
            draw_int4,
            shape=(16, 11008, 128),
            kind="swiglu",
            dtype=FP16,
            group=128,
            zero_points=True,
        ),
        sound={
            "dequantises to fp16": in_fp16,
            "scales each group's sum": scale_groups,
            "split-K in fp32": partial(weight_only, dot=split_k),
        },
        faulty={
            "swaps the halves of each byte": changed(in_fp16, 1, lambda w: (w >> 4) | (w << 4)),
            "zero points are off by one": changed(in_fp16, 3, lambda z: z + 1),
            "cancels the conversion's bias after scaling": biased_integers,
            "last group has a stale scale": changed(in_fp16, 2, partial(stale_last, dim=0)),
            "last group has a stale zero point": changed(in_fp16, 3, partial(stale_last, dim=0)),
            "passes the activations through bf16": changed(
                in_fp16, 0, lambda x: x.bfloat16().half()
            ),
        },
        attrs={"bits": 4},
    ),
    Problem(
        "int4 weights with offsets",
        "weight_only_matmul",
        partial(
            draw_int4, shape=(32, 4096, 256), kind="normal", dtype=BF16, group=32, zero_points=False
        ),
        sound={
            "dequantises to bf16": in_bf16,
            "dequantises to fp32": weight_only,
            "scales each group's sum": scale_groups,
        },
        faulty={
            "reads the integers as signed": changed(in_bf16, 1, lambda w: w ^ 0x88),
            "ignores the offsets": changed(in_bf16, 4, lambda o: None),
            "one scale serves two groups": changed(in_bf16, 2, lambda s: s[::2]),
            "last group has a stale offset": changed(in_bf16, 4, partial(stale_last, dim=0)),
            "sums in bf16": partial(in_bf16, dot=narrow_sum),
            "truncates the dequantised weights": partial(weight_only, keep=chopped),
        },
        attrs={"bits": 4},
    ),
    Problem(
        "quantise to e4m3 in groups of 128",
        "quantize",
        partial(draw_tensor, kind="swiglu"),
        sound={
            "divides": quantize_amax,
            "multiplies by the reciprocal": partial(quantize_amax, inverse=True),
        },
        faulty={
            "takes the maximum without abs": partial(quantize_amax, peak=signed_peak),
            "takes the maximum of half the group": partial(quantize_amax, peak=half_peak),
            "scales to e4m3fnuz's 240": partial(quantize_amax, top=240),
            "truncates": partial(quantize_amax, rounding=torch.trunc),
            "keeps the reciprocal in bf16": partial(quantize_amax, inverse=True, keep=BF16),
            "flushes subnormals": partial(quantize_amax, flush=True),
        },
        attrs={"to": "e4m3", "block": 128, "scale": "amax"},
    ),
    Problem(
        "quantise to MXFP4",
        "quantize",
        partial(draw_tensor, kind="outliers"),
        sound={
            "divides": quantize_mx,
            "reads the exponent field": partial(quantize_mx, log=exponent_field, inverse=True),
            "takes a logarithm": partial(quantize_mx, log=lambda a: a.log2().floor()),
        },
        faulty={
            "exponent is one too small": partial(quantize_mx, log=lambda a: exponent(a) - 1),
            "rounds the logarithm": partial(quantize_mx, log=lambda a: a.log2().round()),
            "takes the maximum without abs": partial(quantize_mx, peak=signed_peak),
            "truncates": partial(quantize_mx, rounding=torch.trunc),
            "never gives one half": partial(quantize_mx, flush=True),
        },
        attrs={"to": "e2m1", "block": 32, "scale": "floor"},
    ),
    Problem(
        "quantise to NVFP4",
        "quantize",
        partial(draw_tensor, kind="outliers", dtype=FP16),
        sound={
            "divides": quantize_nvfp4,
            "multiplies by reciprocals": partial(quantize_nvfp4, inverse=True),
        },
        faulty={
            "returns the tensor scale's reciprocal": partial(quantize_nvfp4, fault="inverted"),
            "takes the maximum over 32 values": partial(quantize_nvfp4, fault="wide"),
            "never gives one half": partial(quantize_nvfp4, flush=True),
            "truncates the block scales": partial(quantize_nvfp4, fault="truncated"),
            "divides by the unrounded block scale": partial(quantize_nvfp4, fault="unrounded"),
        },
        attrs={"to": "e2m1", "block": 16, "scale": "nvfp4"},
    ),
    Problem(
        "saturating cast to e4m3",
        "cast",
        partial(draw_tensor, kind="outliers", dtype=FP16, gain=8.0),
        sound={
            "rounds on the grid": cast,
            "clamps and converts": lambda x, to, saturate: x.clamp(-448, 448).to(E4M3),
            "works on the bits": cast_by_bits,
        },
        faulty={
            "does not saturate": cast_without_clamp,
            "saturates at 240": changed(cast, 0, lambda x: x.clamp(-240, 240)),
            "truncates": partial(cast, rounding=torch.trunc),
            "flushes subnormals": partial(cast, flush=True),
            "rounds twice through bf16": changed(cast, 0, torch.Tensor.bfloat16),
            "rounds ties away from zero": partial(cast, rounding=half_away),
        },
        attrs={"to": "e4m3", "saturate": True},
    ),
    Problem(
        "TF32 after ReLU",
        "matmul",
        draw_fp32,
        sound={
            "full fp32": torch.mm,
            "rounds the operands": tf32,
            "truncates the operands with split-K": partial(tf32, rounding=torch.trunc, dot=split_k),
            "tensor cores": partial(
                tf32,
                rounding=half_away,
                dot=partial(tensor_core, block=8, bits=25, least=-126, promote=4096),
            ),
        },
        faulty={
            "drops the last 8 terms": partial(tf32, dot=partial(short_k, missing=8)),
            "rounds the operands to bf16": partial(tf32, bits=7),
            "rounds the weights to bf16": changed(tf32, 1, lambda y: y.bfloat16().float()),
            "passes the result through bf16": lambda x, y: tf32(x, y).bfloat16().float(),
            "sums in fp16": partial(tf32, dot=partial(narrow_sum, dtype=FP16, step=16)),
        },
        dtype="tf32",
    ),
]
