"""Wide copies of large weights, in memory that is quick to touch."""

from typing import Any

import numpy as np
import torch

from ampcheck._torch.modes import no_dispatch_modes
from ampcheck._torch.tensors import is_plain

_LARGE = 2**22  # bytes, from which NumPy asks for huge pages
_ALIGNMENT = 64  # bytes, as in PyTorch. The order of a product's sums may depend on it


def wide_copy(x: Any, dtype: Any) -> Any:
    """`x.to(dtype)`, for a tensor that needs no gradient and is never resized.

    Most of a large cast's time goes to page faults, and NumPy's memory has far fewer.
    """
    size = x.numel() * dtype.itemsize
    if size < _LARGE or not (is_plain(x) and x.is_cpu and _has_no_gaps(x)):
        return x.to(dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    with no_dispatch_modes():
        flat = torch.from_numpy(memory[start : start + size]).view(dtype)
        return flat.as_strided(x.shape, x.stride()).copy_(x)


def _has_no_gaps(x: Any) -> bool:
    return bool(x.is_contiguous() or (x.ndim == 2 and x.t().is_contiguous()))
