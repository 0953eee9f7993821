"""Large weights are widened a part at a time, or else into memory that is quick to touch.

A model's largest are its vocabulary's, and in float64 those may outweigh all the rest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ampcheck._torch.modes import has_users_modes, no_dispatch_modes
from ampcheck._torch.tensors import is_plain

_LARGE = 2**22  # bytes, from which NumPy asks for huge pages
_ALIGNMENT = 64  # bytes, as in PyTorch. The order of a product's sums may depend on it
_PART, _LEAST_ROWS = 2**18, 256  # the elements that stay in the cache, and the rows


def wide_copy(x: Any, dtype: Any) -> Any:
    """`x.to(dtype)`, for a tensor that needs no gradient and is never resized.

    Most of a large cast's time goes to page faults, and NumPy's memory has far fewer.
    """
    size = x.numel() * dtype.itemsize
    if size < _LARGE or not (is_plain(x) and x.is_cpu and _has_no_gaps(x)):
        return x.to(dtype)
    with no_dispatch_modes():
        return _empty(x.numel(), dtype).as_strided(x.shape, x.stride()).copy_(x)


def _empty(count: int, dtype: Any) -> Any:
    """In NumPy's memory. glibc seldom reuses PyTorch's for the next tensor of the same size."""
    size = count * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype)


def _has_no_gaps(x: Any) -> bool:
    return bool(x.is_contiguous() or (x.ndim == 2 and x.t().is_contiguous()))


def has_large_weight(args: Sequence[Any]) -> bool:
    """Whether a usual call of `linear` or `embedding` has one, and no gradient."""
    if len(args) < 2 or type(weight := args[1]) is not torch.nn.Parameter:
        return False
    return weight.numel() > _PART and not torch.is_grad_enabled() and is_usual_call(args)


def is_usual_call(args: Sequence[Any]) -> bool:
    """Whether its tensors are plain and of the usual shapes, and nothing redefines the function."""
    tensors, weight = [x for x in args if x is not None], args[1]
    if has_users_modes() or not all(torch.is_tensor(x) and is_plain(x) for x in tensors):
        return False
    return weight.ndim == 2 and all(bias.shape == weight.shape[:1] for bias in tensors[2:])


def linear_in_parts(wide: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    """`linear`, computed in the dtype `wide` and returned in that of x."""
    dtype, leading, x = x.dtype, x.shape[:-1], x.to(wide).reshape(-1, weight.shape[1])
    found = x.new_empty(len(x), len(weight))
    # Each product packs x anew, so parts that are smaller than x would cost time.
    rows = max(max(_PART, x.numel()) // weight.shape[1], _LEAST_ROWS)
    count = min(rows, len(weight)) * weight.shape[1]
    memory = _empty(count, wide) if x.is_cpu else x.new_empty(count)
    for start in range(0, len(weight), rows):
        part = weight[at := slice(start, start + rows)]
        part = memory[: part.numel()].view(part.shape).copy_(part)
        torch.mm(x, part.T, out=found[:, at])
    found = found if bias is None else found.add_(bias.to(wide))
    return found.view(*leading, len(weight)).to(dtype)
