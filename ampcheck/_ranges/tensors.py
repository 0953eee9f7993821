"""Reads tensors cheaply: the extremes of all elements, and a sample of the rest."""

import functools
import math
from typing import Any, NamedTuple

import torch

from ampcheck._formats import Array
from ampcheck._torch.tensors import QUANTIZED, format_of_dtype, is_dense, is_packed

SAMPLE = 8192
_PACKED = [each for each in QUANTIZED if is_packed(format_of_dtype(each))]


class Extremes(NamedTuple):
    """A tensor's least and greatest element. Both are NaN if any element is."""

    low: float
    high: float

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low)

    @property
    def largest(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.largest)


def is_readable(x: Any) -> bool:
    """Whether its elements lie in its own storage, one to a place."""
    return is_dense(x) and x.dtype not in _PACKED


def has_floats(x: Any) -> bool:
    return bool(x.is_floating_point() and is_readable(x) and x.numel() and not x.is_meta)


@functools.cache
def is_narrow(dtype: Any) -> bool:
    """Whether its range is far short of fp32's."""
    return bool(torch.finfo(dtype).max < math.sqrt(torch.finfo(torch.float32).max))


def computable(x: Any) -> Any:
    """The tensor, in fp32 if it has 8 bits, on which PyTorch has little arithmetic."""
    return x.float() if x.element_size() == 1 else x


def extremes(x: Any) -> Extremes:
    """The least and the greatest element, with one wait for the device."""
    if not x.is_contiguous():  # PyTorch would copy a tensor that is only transposed
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    return Extremes(*torch.stack(torch.aminmax(computable(x))).tolist())


def sampled(x: Any) -> Any:
    """At most SAMPLE elements, evenly spaced, and at the same indices in tensors of one shape."""
    count = x.numel()
    step = -(-count // SAMPLE)
    while math.gcd(step, count) > 1:  # or it would meet the same few columns in every row
        step += 1
    if x.is_contiguous():
        return x.view(-1)[::step]
    return computable(x).take(torch.arange(0, count, step, device=x.device))


def to_numpy(x: Any) -> Array:
    values: Array = x.cpu().double().resolve_neg().detach().numpy()
    return values
