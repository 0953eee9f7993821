"""What TF32 and fp8 tensor cores do to a twin's products. Later seeds err √2 times as much."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ampcheck._formats import Array
from ampcheck._oracle.sampling import product_error
from ampcheck._oracle.tensor_cores import FP8_CORE
from ampcheck._oracle.twin import Sums
from ampcheck._torch.tensors import QUANTIZED, is_dense

# By ATen op, the positions of the arguments that go into its products.
OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    "convolution_backward": (0, 1, 2),
}
MARKED = weakref.WeakSet[Any]()  # the storages of which `holds_quantized` is true


def in_tf32(to_tf32: Callable[[Array], Array], grid: float | None, x: Any) -> Any:
    if x.dtype is not torch.float32:
        return x

    def narrowed(x: Any) -> Any:
        return torch.from_numpy(to_tf32(x.numpy(force=True))).to(x.device)

    if grid is None:
        return narrowed(x)
    moved = x + 2**0.5 * (narrowed(x * grid) / grid - x).nan_to_num(0, 0, 0)
    return torch.where(narrowed(x) == x, x, moved)


def holds_quantized(x: Any) -> bool:
    """Whether it is in fp8 or fp4, or was made from such a tensor with no product on the way."""
    return x.dtype in QUANTIZED or bool(MARKED and is_dense(x) and x.untyped_storage() in MARKED)


def mark_quantized(tensors: Iterable[Any]) -> None:
    MARKED.update(x.untyped_storage() for x in tensors if is_dense(x))


def fp8_error(a: Any, b: Any, random: Any, seed: int) -> Any:
    """Of a @ b, with the sums added into fp32 as often as a sound kernel does it."""
    if not (a.numel() and b.numel()):  # an empty group
        return a @ b
    left, right, product = (x.numpy(force=True) for x in (a, b, a @ b))
    with np.errstate(all="ignore"):
        found = product_error(FP8_CORE.dot, left, right, product, np.zeros(()))
    error, scatter = (None if x is None else torch.from_numpy(x).float() for x in found)
    if scatter is not None:
        error = error + scatter * torch.randn(scatter.shape, generator=random)
    factor = Sums.TENSOR_CORES.value * (2**0.5 if seed else 1)
    return torch.nan_to_num(error, 0, 0, 0).to(a.device) * factor
