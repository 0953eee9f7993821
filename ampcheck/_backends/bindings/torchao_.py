"""torchao's quantizers, and products of its MX and NVFP4 tensors. Scales are not swizzled."""

from typing import Any

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor
from torchao.quantization.quantize_.common import KernelPreference

from ampcheck._backends import Function
from ampcheck._backends.bindings import require

_FP8, _FP4 = (torch.float8_e4m3fn, torch.float8_e5m2), torch.float4_e2m1fn_x2


def _quantize(x: Any, to: str, dtype: Any, block: Any = None, scale: str = "amax") -> Any:
    if scale == "amax":
        return _float8(x, dtype, block)
    require(x.dtype in (torch.bfloat16, torch.float32), "torchao's MX formats take bf16 and fp32")
    is_whole = isinstance(block, int) and x.shape[-1] % block == 0
    require(is_whole and x.is_contiguous(), "torchao needs whole blocks of a contiguous tensor")
    if scale == "nvfp4":
        require((dtype, block) == (_FP4, 16), "NVFP4 is e2m1 in blocks of 16")
        outer = per_tensor_amax_to_scale(x.abs().max())
        found = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer)
        return found.qdata.view(dtype), found.scale, found.per_tensor_scale
    require(dtype in (*_FP8, _FP4), "MX has no such format")
    found = MXTensor.to_mx(x, dtype, block, ScaleCalculationMode(scale))
    return found.qdata.view(dtype), found.scale


def _float8(x: Any, dtype: Any, block: Any) -> Any:
    require(dtype in _FP8, "torchao's amax scales are for e4m3 and e5m2")
    if block in (None, "row"):
        granularity = PerRow() if block else PerTensor()
    else:
        granularity = PerBlock(lengths := (1, block) if isinstance(block, int) else block)
        is_whole = x.ndim == 2 and not any(n % b for n, b in zip(x.shape, lengths, strict=True))
        require(is_whole, "torchao needs whole blocks of a matrix")
    found = Float8Tensor.from_hp(x, dtype, granularity, kernel_preference=KernelPreference.TORCH)
    return found.qdata, found.scale if block else found.scale.reshape(())


def _scaled_matmul(x: Any, y: Any, x_scale: Any, y_scale: Any, dtype: Any) -> Any:
    is_laid_out = x.is_contiguous() and y.T.is_contiguous() and x.dtype == y.dtype
    require(is_laid_out, "torchao needs a row-major x and a column-major y, of one format")
    length = x.shape[1] * (2 if x.dtype == _FP4 else 1)

    def has(block: int, held: Any) -> bool:
        shapes = (len(x), length / block), (length / block, y.shape[1])
        return (x_scale.shape, y_scale.shape) == shapes and x_scale.dtype == y_scale.dtype == held

    operands = [
        (data.view(torch.uint8) if data.dtype == _FP4 else data, scale.contiguous())
        for data, scale in ((x, x_scale), (y.T, y_scale.T))
    ]
    if x.dtype == _FP4 and has(16, torch.float8_e4m3fn):
        # Its own product needs a B200, so this is what runs elsewhere.
        left, right = (NVFP4Tensor(*each, 16, dtype).dequantize(dtype) for each in operands)
        return left @ right.T
    require(has(32, torch.float8_e8m0fnu) and x.dtype in (*_FP8, _FP4), "this is not MX or NVFP4")
    rest = x.dtype, 32, dtype, KernelPreference.EMULATED, None, False
    left, right = (MXTensor(*each, *rest) for each in operands)
    return torch.mm(left, right.t())


def bindings() -> dict[str, Function]:
    return {"quantize": _quantize, "scaled_matmul": _scaled_matmul}
