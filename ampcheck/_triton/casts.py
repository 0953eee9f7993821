"""Conversions between numbers, as the instructions that Triton emits for NVIDIA's GPUs do them."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ampcheck._formats import SPELLINGS

DType = np.dtype[Any]

_FEW = 2**12
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def unsigned(x: Any) -> Any:
    return x.view(_UNSIGNED[x.itemsize])


def signed(x: Any) -> Any:
    """The integers as signed ones. With one bit, true is -1."""
    return -x.astype(np.int8) if x.dtype.kind == "b" else x


def to_integer(x: Any, dtype: DType) -> Any:
    """The lowest bits of an integer."""
    return (x & 1).astype(bool) if dtype.kind == "b" else x.astype(dtype, copy=False)


def to_float(x: Any, dtype: DType) -> Any:
    """Rounds once, to nearest even. A cast to fp8 saturates, as `cvt.satfinite` does."""
    if x.size > _FEW and x.dtype == np.float16 and dtype == np.float32:
        return _every_half().take(unsigned(x))  # twice as quick as NumPy's cast
    if dtype.itemsize < 4:
        fits_fp32 = x.itemsize < 4 or x.dtype == np.float32
        x = x if fits_fp32 else SPELLINGS[dtype.name].nearest(x.astype(np.float64))
        x = x.astype(np.float32, copy=False)
    if dtype.itemsize == 1:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -largest, largest)
    return x.astype(dtype, copy=False)


@functools.cache
def _every_half() -> Any:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def to_float_toward_zero(x: Any, dtype: DType) -> Any:
    nearest = to_float(x, dtype)
    is_beyond = np.abs(nearest.astype(np.float64)) > np.abs(x.astype(np.float64))
    return (unsigned(nearest) - is_beyond).view(dtype)


def float_to_integer(x: Any, dtype: DType) -> Any:
    """Truncates and saturates, and NaN gives 0. There is no such instruction below 16 bits."""
    limits = np.iinfo(f"{dtype.kind}{max(dtype.itemsize, 2)}")
    wide = x.astype(np.float64)
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(limits.dtype)
    least, most = limits.dtype.type(limits.min), limits.dtype.type(limits.max)
    found = np.where(wide <= limits.min, least, np.where(wide >= limits.max, most, inside))
    return found.astype(f"i{dtype.itemsize}")
