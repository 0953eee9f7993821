"""Kernels for the exact run. A constant argument chooses each one's fault."""

import torch
import triton
import triton.language as tl


@triton.jit
def norm_kernel(X, Y, n, count, eps, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    x = tl.load(X + at, tl.arange(0, BLOCK) < n, 0).to(tl.float32)
    tl.store(Y + at, x * tl.rsqrt(tl.sum(x * x) / count + eps), tl.arange(0, BLOCK) < n)


def rms_norm(x, fewer=0, eps=1e-6):
    y, n = torch.empty_like(x), x.shape[1]
    norm_kernel[(len(x),)](x.contiguous(), y, n, n - fewer, eps, triton.next_power_of_2(n))
    return y


@triton.jit
def sum_kernel(X, Y, n, end, KIND: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], KIND)
    for start in range(0, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(X + tl.program_id(0) * n + at, at < end, 0).to(KIND)  # the sum
    tl.store(Y + tl.program_id(0), tl.sum(total.to(tl.float32)))


def row_sums(x, fewer=0, kind=tl.float32, block=1024):
    y, n = x.new_empty(len(x)), x.shape[1]
    sum_kernel[(len(x),)](x, y, n, n - fewer, kind, block)
    return y


@triton.jit
def map_kernel(X, Y, WAY: tl.constexpr):
    row = tl.program_id(0)
    at = row * 64 + tl.arange(0, 64)
    x = tl.load(X + at)
    wide = x.to(tl.float32)
    if WAY == "narrow_constant":
        y = x * 0.1
    elif WAY == "folded_constant":
        y = x * 1.0001
    elif WAY == "exp2":
        y = tl.exp2(wide * 8 * 1.44269504)
    elif WAY == "bits":
        y = ((wide * 0.1).to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(
            tl.float32, bitcast=True
        )
    elif WAY == "random":
        y = wide * 0.1 * (1 + (tl.rand(0, at) - 0.5) / 4096)
    elif WAY == "magic":
        y = (wide + 12582912.0) - 12582912.0
    elif WAY == "fp8":
        y = (wide * 3).to(tl.float8e4nv).to(tl.float32) * 0.1
    elif WAY == "sort":
        y = tl.sort(wide) * 0.1
    else:
        y = wide * tl.where((row == 2) | (row == 3) | (row == 6), 0.10001, 0.1)
    tl.store(Y + at, y)  # the store


def mapped(x, way):
    map_kernel[(len(x),)](x, y := torch.empty_like(x), way)
    return y


@triton.jit
def atomic_kernel(X, Y, IS_MAX: tl.constexpr):
    x = tl.load(X + tl.program_id(0) * 64 + tl.arange(0, 64))
    if IS_MAX:
        tl.atomic_max(Y + tl.arange(0, 64), x.to(tl.float32) * 0.1)
    else:
        tl.atomic_add(Y + tl.arange(0, 64), x)  # the atomic


def column_sums(x):
    atomic_kernel[(len(x),)](x, y := x.new_zeros(64), False)
    return y


def column_maxima(x):
    atomic_kernel[(len(x),)](x, y := torch.full([64], -torch.inf), True)
    return y.to(x.dtype)


@triton.jit
def dot_kernel(A, B, C):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    product = tl.dot(tl.load(A + at), tl.load(B + at))  # the product
    tl.store(C + at, product)


def product(a, b):
    dot_kernel[(1,)](a, b, c := torch.empty_like(a))
    return c


@triton.autotune([triton.Config({"FACTOR": x}) for x in (0.1, 0.10002)], key=[])
@triton.jit
def tuned_kernel(X, Y, FACTOR: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + at, tl.load(X + at).to(tl.float32) * FACTOR)


def tuned(x):
    tuned_kernel[(len(x),)](x, y := torch.empty_like(x))
    return y
