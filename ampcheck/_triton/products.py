"""`tl.dot` and `tl.dot_scaled`, as Triton has sm_89's tensor cores compute them."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ampcheck._triton import Function
from ampcheck._triton.casts import DType, to_float, unsigned
from ampcheck._triton.ttir import DTYPES, Operation

# For each `input_precision`: the bits of fp32 that a part of an operand keeps, and how many parts.
_PARTS = {"tf32": (19, 1), "tf32x3": (19, 2), "bf16x3": (16, 2), "bf16x6": (16, 3)}
_STEP_BYTES = 32  # of a row, in one instruction
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def dot(operation: Operation) -> Function:
    is_fp32 = operation.types[0].element == "f32"
    return functools.partial(_dot, operation.attribute("inputPrecision") if is_fp32 else "")


def _dot(precision: str, x: Any, y: Any, start: Any) -> Any:
    """Exact products that are summed in fp32. A sum in 16 bits is rounded by each instruction."""
    if start.dtype.kind == "i":
        return start + (x.astype(float) @ y.astype(float)).astype(np.int64).astype(start.dtype)
    terms = _STEP_BYTES // x.itemsize
    if start.itemsize == 2 and x.shape[-1] > terms:
        for k in range(0, x.shape[-1], terms):
            start = _dot(precision, x[..., k : k + terms], y[..., k : k + terms, :], start)
        return start
    wide = DTYPES["f64" if start.itemsize == 8 else "f32"]
    xs, ys = (_parts(np.array(to_float(each, wide), order="C"), precision) for each in (x, y))
    product = xs[0] @ ys[0]
    if len(xs) > 1:
        lesser = sum(xs[i] @ ys[j] for i in range(len(xs)) for j in range(len(xs) - i) if i + j)
        product += np.where(np.isnan(lesser), 0, lesser)  # inf - inf, in the parts of an inf
    return (product + start.astype(wide, copy=False)).astype(start.dtype, copy=False)


def _parts(x: Any, precision: str) -> list[Any]:
    """An operand as tensor cores take it: cut to TF32, or split into rounded parts."""
    if precision not in _PARTS:
        return [x]
    kept, count = _PARTS[precision]
    unit, parts = 1 << 32 - kept, []
    for _ in range(count):
        bits = (unsigned(x) + (unit // 2 if count > 1 else 0)) & (2**32 - unit)
        part, is_nan = bits.view(np.float32), np.isnan(x)
        parts.append(np.where(is_nan, x, part) if np.count_nonzero(is_nan) else part)
        x = x - parts[-1] if len(parts) < count else x
    return parts


def dot_scaled(operation: Operation) -> Function:
    """Each operand is widened to 16 bits and scaled there, and then multiplied as by `tl.dot`."""
    sides, has_scale = ("lhs", "rhs"), [" scale " in x for x in operation.text.split(",")[:2]]
    dtype = DTYPES["f16" if "fp16" in map(operation.attribute, sides) else "bf16"]
    keeps_nan = operation.attribute("fastMath") != "true"
    packed_axes = [-2 if operation.attribute(f"{x}_k_pack") == "false" else -1 for x in sides]

    def product(*operands: Any) -> Any:
        given, factors = iter(operands), []
        for side, is_scaled, axis in zip(sides, has_scale, packed_axes, strict=True):
            x = next(given).mT if side == "rhs" else next(given)  # the sum runs along the last axis
            x = _unpacked(x, axis) if operation.attribute(side) == "e2m1" else x
            x = x.astype(np.float32).astype(dtype)
            if is_scaled:
                scales = _scales(next(given), dtype, keeps_nan)
                x = x * scales.repeat(x.shape[-1] // scales.shape[-1], -1)
            factors.append(x)
        return _dot("", factors[0], factors[1].mT, next(given))

    return product


def _unpacked(x: Any, axis: int) -> Any:
    """The e2m1 numbers of these bytes, the low half of each first."""
    pairs = unsigned(x).swapaxes(axis, -1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
    return _E2M1[codes].swapaxes(axis, -1)


def _scales(x: Any, dtype: DType, keeps_nan: bool) -> Any:
    """An e8m0 byte is shifted into a float's exponent, so that 0 gives 0, and 255 inf."""
    if x.dtype.kind != "i":
        return x.astype(np.float32).astype(dtype)
    powers = (unsigned(x).astype(np.uint32) << 23).view(np.float32)
    return np.where(keeps_nan & np.isinf(powers), np.nan, powers).astype(dtype)
