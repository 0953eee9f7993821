"""An fp8 matrix product in Triton. x has a scale for each 1 by 128 block, and y for each tile."""

import torch
import triton
import triton.language as tl

BLOCK, ROWS = 128, 16


@triton.jit
def matmul_kernel(
    x_ptr, y_ptr, x_scale_ptr, y_scale_ptr, out_ptr, m, n, k, y_scale_step,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    blocks = tl.cdiv(k, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for block in range(blocks):
        at = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + rows * k + at[None, :], (rows < m) & (at[None, :] < k), 0.0)
        y = tl.load(y_ptr + columns * k + at[:, None], (columns < n) & (at[:, None] < k), 0.0)
        x_scale = tl.load(x_scale_ptr + rows * blocks + block, rows < m, 0.0)
        y_scale = tl.load(y_scale_ptr + block * y_scale_step + tl.program_id(1))
        # Each block's sum leaves the tensor cores here, and is added in fp32.
        total += tl.dot(x, y) * x_scale * y_scale
    tl.store(out_ptr + rows * n + columns, total, (rows < m) & (columns < n))


def launch(x, y, x_scale, y_scale, y_scale_step):
    (m, k), n = x.shape, y.shape[1]
    blocks, tiles = triton.cdiv(k, BLOCK), triton.cdiv(n, BLOCK)
    if (x_scale.shape, y_scale.shape) != ((m, blocks), (blocks, tiles)):
        raise NotImplementedError("only blocks of 128")
    tensors = [each.contiguous() for each in (x, y.T, x_scale, y_scale)]
    out = torch.empty(m, n, dtype=torch.bfloat16, device=x.device)
    matmul_kernel[triton.cdiv(m, ROWS), tiles](*tensors, out, m, n, k, y_scale_step, BLOCK, ROWS)
    return out


def faulty(x, y, x_scale, y_scale):
    return launch(x, y, x_scale, y_scale, y_scale_step=0)


def fixed(x, y, x_scale, y_scale):
    return launch(x, y, x_scale, y_scale, y_scale_step=triton.cdiv(y.shape[1], BLOCK))
