"""Judges a [1024, 4096] by [4096, 1024] product in e4m3, beside doing that by hand in float64.

python benchmarks/scaled_matmul.py [ROUNDS]
"""

import statistics
import sys
import time

import torch

import ampcheck

M, K, N = 1024, 4096, 1024
SCALES = {
    "per tensor": ((), ()),
    "per row and column": ((M, 1), (1, N)),
    "per block of 128": ((M, K // 128), (K // 128, N // 128)),
}


def dequantized(x, scales, dtype):
    scales = torch.atleast_2d(scales).to(dtype)
    rows, columns = scales.shape
    tiles = x.to(dtype).unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    return (tiles * scales[:, None, :, None]).reshape(x.shape)


def product(x, y, x_scale, y_scale, dtype):
    return dequantized(x, x_scale, dtype) @ dequantized(y, y_scale, dtype)


def by_hand(got, *inputs):
    torch.testing.assert_close(got, product(*inputs, torch.float64).bfloat16(), atol=1, rtol=0.01)


def judged(got, *inputs):
    ampcheck.assert_accurate(got, "scaled_matmul", *inputs, strict=True)


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main(rounds=5):
    torch.manual_seed(0)
    x, y = (torch.randn(n, K).mul(100).to(torch.float8_e4m3fn) for n in (M, N))
    print("| Scales | By hand | `assert_accurate` | Ratio |\n|---|---|---|---|")
    for name, shapes in SCALES.items():
        inputs = x, y.T, *(0.01 + torch.rand(shape) / 100 for shape in shapes)
        got = product(*inputs, torch.float32).bfloat16()
        times = [[seconds(f, got, *inputs) for f in (by_hand, judged)] for _ in range(int(rounds))]
        hand, ours = map(statistics.median, zip(*times, strict=True))
        print(f"| {name} | {hand:.2f} s | {ours:.2f} s | {ours / hand:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
