"""PyTorch's ops."""

from typing import Any

import torch
from torch.nn import functional

from ampcheck._backends import Function
from ampcheck._backends.bindings import casting, classifying, require, same_names, torch_like
from ampcheck._torch.ops import int4_mm, int8_mm, scaled_mm

_REDUCTIONS = "sum mean var std nansum nanmean argmax argmin"
_ALONG_AN_AXIS = "cumsum cumprod logcumsumexp softmax log_softmax sort topk"


def _reduction(function: Function) -> Function:
    return lambda x, axis, keepdims, **rest: function(x, dim=axis, keepdim=keepdims, **rest)


def _over_named_axes(function: Function) -> Function:
    return lambda x, axis, keepdims: function(
        x, tuple(range(x.ndim)) if axis is None else axis, keepdims
    )


def _over_one_axis(function: Function) -> Function:
    def bound(x: Any, axis: Any, keepdims: bool) -> Any:
        if axis is None:
            out = function(x.reshape([-1]), 0, keepdims)
            return out.reshape([1] * x.ndim) if keepdims else out
        require(isinstance(axis, int) or len(axis) == 1, "this library's op takes one axis")
        return function(x, axis if isinstance(axis, int) else axis[0], keepdims)

    return bound


def _along(function: Function) -> Function:
    return lambda *inputs, axis, **rest: function(*inputs, dim=axis, **rest)


def _from_front(index: Any, length: int) -> Any:
    """The indices counted from the front, since PyTorch takes no negative ones."""
    return torch.where(index < 0, index + length, index) if (index < 0).any() else index


def _indexed(function: Function) -> Function:
    return lambda x, index, *rest, axis: function(x, axis, _from_front(index, x.shape[axis]), *rest)


def _median(x: Any, axis: int, keepdims: bool) -> Any:
    require(x.shape[axis] % 2, "PyTorch takes the lower of the middle pair, not their mean")
    return torch.median(x, axis, keepdims).values


def _batch_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    require(x.numel() > x.shape[1], "PyTorch refuses one value per channel")
    return functional.batch_norm(x, None, None, weight, bias, training=True, eps=eps)


def _instance_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    require(x.shape[2:].numel() > 1, "PyTorch refuses one value per channel")
    return functional.instance_norm(x, weight=weight, bias=bias, eps=eps)


def _attention(
    *inputs: Any, scale: Any, causal: Any = False, grouped: bool = False, empty_rows: Any = None
) -> Any:
    """Attention. `empty_rows` is moot, since PyTorch gives zeros for a query that sees no key."""
    if causal == "bottom_right":
        queries, keys = (each.shape[-2] for each in inputs[:2])
        mask = inputs[0].new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
        inputs, causal = (*inputs, mask), False
    return functional.scaled_dot_product_attention(
        *inputs, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def _class_loss(function: Function) -> Function:
    return classifying(lambda x, target, **rest: function(x, target.long(), **rest))


def _pad(x: Any, before: int, after: int, mode: str, value: float) -> Any:
    if mode == "constant":
        return functional.pad(x, (before, after), value=value)
    require(x.ndim in (2, 3), "PyTorch reflects the last axis of 2 or 3 axes only")
    return functional.pad(x, (before, after), "replicate" if mode == "edge" else mode)


def _cast(x: Any, dtype: Any, **rest: Any) -> Any:
    require(torch.float4_e2m1fn_x2 not in (x.dtype, dtype), "PyTorch only stores fp4")
    return casting(torch, torch.Tensor.to)(x, dtype, **rest)


def _scaled_matmul(x: Any, y: Any, x_scale: Any, y_scale: Any, dtype: Any) -> Any:
    fp8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    require(x.dtype in fp8 and y.dtype in fp8, "_scaled_mm takes fp8. For fp4, use torchao")
    require(x_scale.dtype == y_scale.dtype == torch.float32, "for MX scales, use torchao")
    (rows, inner), columns = x.shape, y.shape[1]
    shapes = tuple(x_scale.shape), tuple(y_scale.shape)
    if x.is_cuda:
        is_aligned = x.stride(1) == y.stride(0) == 1 and not (inner % 16 or columns % 16)
        require(is_aligned, "cuBLAS needs a column-major y, and sizes that 16 divides")
        require(not x.dtype == y.dtype == torch.float8_e5m2, "cuBLAS takes no two e5m2 operands")
        if shapes == ((rows, inner / 128), (inner / 128, columns / 128)) and inner % 512 == 0:
            x_scale, y_scale = (each.T.contiguous().T for each in (x_scale, y_scale))
            return scaled_mm(x, y, x_scale, y_scale, out_dtype=dtype)
    is_simple = x_scale.numel() == y_scale.numel() == 1 or shapes == ((rows, 1), (1, columns))
    require(is_simple, "here _scaled_mm takes scales per tensor, or per row and column")
    return scaled_mm(x, y, x_scale, y_scale, out_dtype=dtype)


def _weight_only_matmul(
    x: Any, weight: Any, scales: Any, zeros: Any, offsets: Any, bits: int
) -> Any:
    require(zeros is None, "PyTorch's packed products take no zero points")
    has_columns = scales.shape[1:] == weight.shape[1:] and scales.dtype == x.dtype
    require(has_columns, "PyTorch needs scales for each column, in the dtype of x")
    x, columns = x.contiguous(), weight.shape[1]
    if bits == 8:
        is_plain = len(scales) == 1 and offsets is None and weight.dtype == torch.int8
        require(is_plain, "PyTorch's int8 product takes int8, with one scale for each column")
        return int8_mm(x, weight.T.contiguous(), scales[0].contiguous())
    group = x.shape[1] / len(scales)
    require(
        group in (32, 64, 128, 256) and columns % 16 == 0,
        "PyTorch's int4 product takes groups of 32 to 256, and columns in sixteens",
    )
    require(offsets is None or offsets.shape == scales.shape, "it needs an offset for each scale")
    pairs = torch.stack([scales, torch.zeros_like(scales) if offsets is None else offsets], -1)
    if x.is_cuda:
        require(x.dtype == torch.bfloat16 and x.shape[1] % 128 == 0, "on CUDA, int4 needs bf16")
    return int4_mm(x, weight, int(group), pairs)


def bindings() -> dict[str, Function]:
    return {
        **torch_like(torch, functional, torch.cat),
        **same_names(torch, "exp2 erfc nan_to_num sigmoid remainder pow floor_divide"),
        **same_names(functional, "gelu linear avg_pool2d avg_pool3d huber_loss"),
        **same_names(torch, _REDUCTIONS, _reduction),
        **same_names(torch, _ALONG_AN_AXIS, _along),
        **same_names(torch, "index_select index_add scatter_add", _indexed),
        **same_names(functional, "normalize cosine_similarity", _along),
        **same_names(functional, "cross_entropy nll_loss", _class_loss),
        "log_sigmoid": functional.logsigmoid,
        "hardtanh": lambda x, min, max: functional.hardtanh(x, min, max),
        "swiglu": lambda x, y: functional.silu(x) * y,
        "prod": _over_one_axis(torch.prod),
        "max": _over_named_axes(torch.amax),
        "min": _over_named_axes(torch.amin),
        "median": _over_one_axis(_median),
        "logsumexp": _over_named_axes(torch.logsumexp),
        "vector_norm": _reduction(torch.linalg.vector_norm),
        "group_norm": lambda x, weight, bias, groups, eps: torch.group_norm(
            x, groups, weight, bias, eps
        ),
        "batch_norm": _batch_norm,
        "batch_norm_eval": functional.batch_norm,
        "instance_norm": _instance_norm,
        "attention": _attention,
        "masked_attention": _attention,
        "take_along_axis": _indexed(torch.gather),
        "embedding": lambda weight, i: functional.embedding(_from_front(i, len(weight)), weight),
        "pad": _pad,
        "flip": lambda x, axis: x.flip(tuple(range(x.ndim)) if axis is None else axis),
        "linspace": lambda start, stop, num, **rest: torch.linspace(start, stop, num, **rest),
        "logspace": lambda start, stop, num, **rest: torch.logspace(start, stop, num, **rest),
        "arange": lambda start, stop, step, **rest: torch.arange(start, stop, step, **rest),
        "cast": _cast,
        "scaled_matmul": _scaled_matmul,
        "weight_only_matmul": _weight_only_matmul,
    }
