"""Families of kernels. Each function judges the member with a fault of the given size."""

import numpy as np
import torch
from expressions import nearest
from judging import BF16, FP32, by_formula, compared, in_fp32, randn, with_gradient, with_value


def fixed(got, reference, *args):
    return compared(lambda *_: got, reference, *args)


def exactly(function, *args):
    return function(*(x.double() for x in args))


def uniform(x):
    """Noise in the shape of `x`, with a deviation of 1."""
    generator = torch.Generator().manual_seed(7)
    return 12**0.5 * (torch.rand(x.shape, generator=generator, dtype=torch.float64) - 0.5)


def rms(x):
    return x.square().mean().sqrt()


# A gated projection in bf16, whose gate an eager kernel rounds.


def projection(x, gate, weight):
    return (x * gate) @ weight


def noise(exact, error, size):
    """`size` times an eager kernel's error."""
    return exact + size * error


def outlier(exact, error, size):
    """An eager kernel with one element `size` times as far off as any other."""
    return with_value(exact + error, (0, 0), exact[0, 0] + size * error.abs().max())


def gain(exact, error, size):
    """Too large by `size` roundings."""
    return exact * (1 + size * 2.0**-8)


def jitter(exact, error, size):
    """Relative errors with a deviation of `size` roundings."""
    return exact * (1 + size * 2.0**-8 * uniform(exact))


def in_one_row(fault):
    return lambda exact, error, size: with_value(exact, 3, fault(exact, error, size)[3])


def projected(oracle, fault, rows=64, columns=64, terms=256):
    """`oracle` is the formula, the reference in bf16, or the reference in fp32."""

    def family(size):
        args = *(randn(rows, terms, seed=n) for n in (1, 2)), randn(terms, columns, seed=3)
        exact = exactly(projection, *args)
        error = exactly(torch.matmul, args[0] * args[1], args[2]) - exact
        got = nearest(fault(exact, error, size), BF16)
        if oracle == "formula":
            return by_formula(got, projection, *args)
        return fixed(got, projection if oracle == "bf16" else in_fp32(projection), *args)

    return family


def gain_in_one_long_row(size):
    args = [randn(4, 4096, seed=seed) for seed in range(3)]
    got = in_one_row(gain)(exactly(lambda x, y, z: x * y * z, *args), None, size)
    return fixed(nearest(got, BF16), lambda x, y, z: x * y * z, *args)


def waves(*shape, fault=gain):
    """A sum of sines, which rounding after each step puts several roundings off."""

    def family(size):
        x, frequency = randn(*shape, 64, seed=1), 8 * randn(64, seed=2)
        exact = exactly(lambda x, frequency: (x * frequency).sin().sum(-1), x, frequency)
        got = nearest(fault(exact, None, size), BF16)
        return by_formula(got, lambda x, frequency: np.sin(x * frequency).sum(-1), x, frequency)

    return family


# References that lose digits to a large offset in bf16. The kernel does as they do.


def shifted(x, offset):
    return (x + offset) - offset


def offset_everywhere(offset):
    args = randn(16, 32), torch.full((16, 1), offset, dtype=BF16)
    return by_formula(shifted(*args), shifted, *args)


def offset_in_one_row(offset):
    offsets = with_value(torch.zeros(512, 1, dtype=BF16), 5, offset)
    return compared(shifted, shifted, randn(512, 32), offsets)


def gradient_at_a_position(position):
    def wave(x):
        return (x + position).sin()

    return compared(wave, wave, randn(16, 32, grad=True))[1:]


def saturated_gradient(count):
    """The backward of tanh reads its rounded output."""
    x, ones = torch.full((count,), 2.875, dtype=BF16), torch.ones(count, dtype=BF16)
    gradients = {"x": (1 - x.tanh().float() ** 2).to(BF16)}
    return by_formula(x.tanh(), lambda x: np.tanh(x), x, cotangent=ones, gradients=gradients)[1:]


def near_a_pole(size):
    """One difference nearly cancels, and its logarithm is `size` times as far off as in bf16."""
    x, y = (1 + randn(32, 32, seed=seed).abs() for seed in range(2))
    z = torch.zeros_like(x)
    x[0, 0], y[0, 0], z[0, 0] = 178 / 128, 173 / 128, 240 / 128
    exact, eager = exactly(lambda x, y, z: (x * y - z).log(), x, y, z), (x * y - z).log()
    got = with_value(eager, (0, 0), (exact + size * (eager - exact))[0, 0])
    return by_formula(got, lambda x, y, z: np.log(x * y - z), x, y, z)


# In fp32. Sizes are in its roundings.


def in_roundings(function, error, *shapes):
    def family(size):
        args = [randn(*shape, dtype=FP32, seed=seed) for seed, shape in enumerate(shapes)]
        exact = exactly(function, *args)
        return fixed((exact + size * 2.0**-24 * error(exact)).float(), function, *args)

    return family


fast_exp = in_roundings(lambda x: (4 * x).exp(), lambda y: y * uniform(y), (32, 32))
fast_tanh = in_roundings(torch.tanh, uniform, (32, 32))
reordered_sum = in_roundings(torch.matmul, lambda y: rms(y) * uniform(y), (32, 64), (64, 32))
short_constant = in_roundings(lambda x: x.mean(-1) + 1, lambda y: y, (1024, 8))


def powers(steps):
    """A decay whose constant is a millionth off, for a reference that applies it step by step."""

    def decayed(x):
        for _ in range(steps):
            x = x * 0.96875
        return x

    return in_roundings(decayed, lambda y: y, (32, 32))(24)


def looped_products(count):
    """The kernel rounds the operands of a sum of `count` products, and returns fp32."""

    def reference(k, decay, v):
        return sum(k[at] * decay[at].exp() * v[at].float() for at in range(count))

    k, v = randn(count, 16, 16, seed=1), randn(count, 16, 16, seed=2)
    decay = -randn(count, 16, 16, dtype=FP32).abs()
    return fixed(((k * decay.exp()).to(BF16).float() * v).sum(0), reference, k, decay, v)


# On the inputs that `compare` makes 32 times as large.


def when_large(kernel, reference, *args):
    return [x for x in compared(kernel, reference, *args, vary="large") if "large" in x["case"]]


def noisy_when_large(size):
    def reference(x):
        return (x * 0.3).sin()

    def kernel(x):
        exact = exactly(reference, x)
        return (exact + size * (reference(x) - exact)).to(BF16)

    return when_large(kernel, reference, randn(16, 32) / 2)


def with_a_trace(x, share):
    return (x + share * rms(x) * uniform(x)).float()


def output_when_large(share):
    return when_large(lambda x: with_a_trace(x.sin(), share), torch.sin, randn(16, 32, dtype=FP32))


def gradient_when_large(share):
    kernel = with_gradient(torch.sin, lambda g, x: with_a_trace(g * x.cos(), share))
    return when_large(kernel, torch.sin, randn(16, 32, dtype=FP32, grad=True))[1:]


# Choices


def runner_up(dtype):
    def family(gap):
        """The kernel picks a score that is `gap` below the best."""
        x = torch.tensor([[1, 1, 0.5]], dtype=dtype)
        bias = torch.tensor([[0, -gap, 0.0019]], dtype=dtype)
        return fixed(torch.tensor([1]), lambda x, bias: (x + bias).argmax(-1), x, bias)

    return family


def other_expert(size):
    """Of two tied experts the kernel takes the second, and is `size` roundings too large."""
    scores, experts = torch.ones(1, 2, dtype=BF16), randn(2, 32)
    got = (experts[1:].double().tanh() * (1 + size * 2.0**-8)).to(BF16)
    return fixed(got, lambda scores, experts: experts[scores.argmax(-1)].tanh(), scores, experts)


# Conventions


def small_sum(share=2.0**-6, trace=2.0**-14, rows=64):
    """One row's sum is a `share` of the others, and is off by a `trace` of those."""
    x = 1 + randn(rows, 16, dtype=FP32) / 16
    x[0] *= share
    got = x.sum(-1)
    got[0] += 16 * trace
    return by_formula(got, lambda x: x.sum(-1), x)


def floored_scale(floor):
    x = randn(4, 32)
    x[0] *= 2.0**-20
    scales = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=floor)
    got = (x / scales).to(torch.float8_e4m3fn), scales
    return by_formula(got, "quantize", x, to="fp8_e4m3", block=(1, 32))[1:]


def other_expert_in_fp32(excess):
    """Of two tied experts it takes the other one, and makes it too large by this share."""
    scores, experts = torch.ones(1, 2), randn(2, 64, dtype=FP32)
    return compared(
        lambda scores, experts: experts[1:].exp() * (1 + excess),
        lambda scores, experts: experts[scores.argmax(-1)].exp(),
        scores,
        experts,
    )


def left_of_pairs(left):
    """A sum of terms that cancel in pairs and leave this much. It is 6e-6 off."""
    x = randn(32, 64, dtype=FP32)
    x = torch.stack([x, -x], -1)
    error = 6e-6 * randn(32, dtype=FP32).sign()
    return compared(lambda x: left + error, lambda x: x.sum(-1).sum(-1) + left, x)


def scaled_exp(error):
    kernel = in_fp32(lambda x: (x / 8).exp() * (1 + error))
    return compared(kernel, in_fp32(lambda x: (x / 8).exp()), randn(64))


def with_a_stored_constant(error):
    """The power makes much of the constant's last digit."""
    one = torch.ones(())
    return compared(in_fp32(lambda x: x.exp() * one**1024 * (1 + error)), torch.exp, randn(64) / 8)
