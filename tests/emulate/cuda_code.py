"""Launchers that are written for CUDA alone."""

import contextlib

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], ["n"])
@triton.jit
def scale_kernel(x_ptr, scale_ptr, out_ptr, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x_ptr + at, at < n).to(tl.float32) * tl.load(scale_ptr)
    tl.store(out_ptr + at, y * (1.1 if FAULT == BLOCK else 1), at < n)


def doubled(x, fault=0, scale=None):
    out = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    scale = torch.tensor([2.0]).cuda() if scale is None else scale
    scale_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](
        x.contiguous(), scale, out, x.numel(), fault
    )
    return out


def with_a_fallback(x):
    with contextlib.suppress(RuntimeError):
        torch.cuda.CUDAGraph()
    return 2 * x.cuda()
