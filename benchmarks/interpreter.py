"""Times launches of many programs: in gangs, one program at a time, and under TRITON_INTERPRET=1.

    python benchmarks/interpreter.py [ROUNDS]

The times are the least CPU time of a launch that is lowered already. No launch is recalled.
"""

import functools
import json
import math
import os
import subprocess
import sys
import time

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(X, Y, Z, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Z + at, tl.load(X + at, at < n) + tl.load(Y + at, at < n), at < n)


@triton.jit
def softmax_kernel(X, Y, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0) * n, tl.arange(0, BLOCK)
    x = tl.load(X + row + columns, columns < n, -float("inf")).to(tl.float32)
    powers = tl.exp(x - tl.max(x))
    tl.store(Y + row + columns, powers / tl.sum(powers), columns < n)


@triton.jit
def norm_kernel(X, W, Y, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0) * n, tl.arange(0, BLOCK)
    x = tl.load(X + row + columns, columns < n, 0).to(tl.float32)
    x = tl.where(columns < n, x - tl.sum(x) / n, 0)
    y = x * tl.rsqrt(tl.sum(x * x) / n + 1e-5) * tl.load(W + columns, columns < n)
    tl.store(Y + row + columns, y, columns < n)


@triton.jit
def total_kernel(X, TOTAL, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(TOTAL, tl.sum(tl.load(X + at, at < n, 0).to(tl.float32)))


@triton.jit
def matmul_kernel(A, B, C, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        terms = start + tl.arange(0, BLOCK)
        a = tl.load(A + rows * n + terms[None, :], (rows < n) & (terms[None, :] < n), 0)
        b = tl.load(B + terms[:, None] * n + columns, (terms[:, None] < n) & (columns < n), 0)
        total = tl.dot(a, b, total)
    tl.store(C + rows * n + columns, total, (rows < n) & (columns < n))


@triton.jit
def attention_kernel(Q, K, V, OUT, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """It is causal, so each program of a head has another number of rounds."""
    queries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1) * n * WIDTH + tl.arange(0, WIDTH)[None, :]
    q = tl.load(Q + head + queries[:, None] * WIDTH)
    most, weight = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(0, tl.program_id(0) * BLOCK + 1, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(q, tl.trans(tl.load(K + head + keys[:, None] * WIDTH))) / WIDTH
        scores = tl.where(keys[None, :] <= queries[:, None], scores, -float("inf"))
        new = tl.maximum(most, tl.max(scores, 1))
        powers, scale = tl.exp(scores - new[:, None]), tl.exp(most - new)
        v = tl.load(V + head + keys[:, None] * WIDTH)
        total = tl.dot(powers.to(v.dtype), v, total * scale[:, None])
        most, weight = new, weight * scale + tl.sum(powers, 1)
    tl.store(OUT + head + queries[:, None] * WIDTH, total / weight[:, None])


def normal(*shape, count=1):
    """In fp16, since Triton's own interpreter cannot compute in bf16."""
    return [torch.randn(shape).half() for _ in range(count)]


def launches():
    """By name: a kernel, its grid and its arguments."""
    torch.manual_seed(0)
    found = {}
    for block in (128, 1024):
        n, columns = 1024 * block - 5, block - 24
        rows = normal(1024, columns, count=2)
        found |= {
            f"add, block {block:,}": (add_kernel, (1024,), [*normal(n, count=3), n, block]),
            f"softmax, block {block:,}": (softmax_kernel, (1024,), [*rows, columns, block]),
            f"layer norm, block {block:,}": (
                norm_kernel,
                (1024,),
                [rows[0], *normal(columns), rows[1], columns, block],
            ),
            f"atomic sum, block {block:,}": (
                total_kernel,
                (1024,),
                [*normal(n), torch.zeros(1), n, block],
            ),
        }
    for block in (16, 64):
        n, grid = 16 * block - 3, (16, 16)
        square, heads = normal(n, n, count=3), normal(16, 16 * block, block, count=4)
        found |= {
            f"matmul, block {block}²": (matmul_kernel, grid, [*square, n, block]),
            f"attention, block {block}²": (
                attention_kernel,
                grid,
                [*heads, 16 * block, block, block],
            ),
        }
    return dict(sorted(found.items(), key=lambda each: each[0].partition(",")[0]))


def seconds(kernel, grid, arguments):
    start = time.process_time()
    kernel[grid](*arguments)
    return time.process_time() - start


def ours(launch, in_gangs):
    from ampcheck._triton import Launches

    with backend().launching(Launches(raises=True, in_gangs=in_gangs, recalls=False)):
        return seconds(*launch)


@functools.cache
def backend():
    from ampcheck._backends.triton_ import Triton

    return Triton("cpu")


def main(rounds=3):
    if os.environ.get("TRITON_INTERPRET"):
        print(json.dumps({name: seconds(*launch) for name, launch in launches().items()}))
        return
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    theirs = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    print("| Kernel | Programs | In gangs | One at a time | `TRITON_INTERPRET=1` |")
    print("|---|---|---|---|---|")
    for name, launch in launches().items():
        times = [[ours(launch, x) for x in (True, False)] for _ in range(1 + int(rounds))]
        together, alone = map(min, zip(*times, strict=True))
        others = (f"{x * 1e3:,.0f} ms, {x / together:.1f} times" for x in (alone, theirs[name]))
        fields = name, f"{math.prod(launch[1]):,}", f"{together * 1e3:.1f} ms", *others
        print(f"| {' | '.join(fields)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
