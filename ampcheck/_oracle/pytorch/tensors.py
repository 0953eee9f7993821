"""The values that a tensor had before its last rounding."""

from typing import Any

import torch

from ampcheck._formats import widen
from ampcheck._torch.modes import no_dispatch_modes, no_function_modes
from ampcheck._torch.tensors import QUANTIZED, format_of_dtype, is_dense, is_packed, to_array


def remember_unrounded(rounded: Any, wide: Any) -> None:
    if is_dense(rounded):
        rounded.untyped_storage().unrounded = wide if wide.stride() == rounded.stride() else None


def copy_of(x: Any) -> Any:
    """A copy that knows them too."""
    found = x.clone()
    with no_function_modes(), no_dispatch_modes():
        wide = getattr(x.untyped_storage(), "unrounded", None)
        if wide is not None and not wide.storage_offset():
            remember_unrounded(found, wide.as_strided(x.shape, x.stride(), x.storage_offset()))
    return found


def unrounded(x: Any, dtype: Any = torch.float32) -> Any:
    """A tensor in a wide dtype, as it was before its last rounding wherever that is known."""
    if is_packed(format_of_dtype(x.dtype)):
        return torch.from_numpy(widen(to_array(x))).to(dtype)
    rounded, wide = x.detach().to(dtype), getattr(x.untyped_storage(), "unrounded", None)
    if wide is None or wide.storage_offset():
        return rounded
    wide = wide.as_strided(x.shape, x.stride(), x.storage_offset())
    # Something that does no arithmetic may have written to it since.
    size = rounded.abs().clamp_(min=torch.finfo(x.dtype).tiny * (x.dtype in QUANTIZED))
    is_current = (wide - rounded).abs_() <= size.mul_(2 * torch.finfo(x.dtype).eps)
    return torch.where(is_current, wide, rounded)
