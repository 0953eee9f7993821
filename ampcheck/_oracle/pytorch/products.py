"""What TF32 and fp8 tensor cores do to a twin's products. Later seeds err √2 times as much."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ampcheck._formats import FP32, TF32
from ampcheck._oracle.sampling import product_error
from ampcheck._oracle.tensor_cores import FP8_CORE
from ampcheck._oracle.twin import Sums

# By ATen op, the positions of the arguments that go into its products.
OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    "convolution_backward": (0, 1, 2),
}


def in_tf32(x: Any, grid: float | None) -> Any:
    """Cut off, as by bare tensor cores. A kernel that rounds instead does better."""
    if x.dtype is not torch.float32:
        return x

    def cut(x: Any) -> Any:
        return (x.view(torch.int32) & -(2 ** (FP32.bits - TF32.bits))).view(torch.float32)

    if grid is None:
        return cut(x)
    moved = x + 2**0.5 * (cut(x * grid) / grid - x).nan_to_num(0, 0, 0)
    return torch.where(cut(x) == x, x, moved)


def fp8_error(a: Any, b: Any, random: Any, seed: int) -> Any:
    """Of a @ b, with the sums added into fp32 as often as a sound kernel does it."""
    product, arrays = a @ b, [x.numpy(force=True) for x in (a, b)]
    with np.errstate(all="ignore"):
        found = product_error(FP8_CORE.dot, *arrays, product.numpy(force=True), np.zeros(()))
    error, scatter = (None if x is None else torch.from_numpy(x).float() for x in found)
    if scatter is not None:
        error = error + scatter * torch.randn(scatter.shape, generator=random)
    factor = Sums.TENSOR_CORES.value * (2**0.5 if seed else 1)
    return torch.nan_to_num(error, 0, 0, 0).to(a.device) * factor


def scaled_mm(
    x: Any,
    y: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    """`torch._scaled_mm` with scales per tensor or row, in steps that can run in float64."""
    product = functional.linear(x.to(scale_a.dtype), y.T.to(scale_a.dtype)) * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype or x.dtype)
