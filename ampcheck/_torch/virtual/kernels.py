"""Where the device's kernel for an op is not simply the CPU's."""

import functools
import re
from typing import Any

import torch

from ampcheck._emulation import refusal
from ampcheck._torch.ops import schema_of

# cuBLAS and cuDNN sum these in fp32. Without hardware for 16 bits, the CPU's take 30 times as long.
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv", "convolution")
_INDICES = {"index", "indices", "target"}  # whose values only the device can check
_NARROW = (torch.float16, torch.bfloat16)


@functools.cache
def device_kernel(op: Any) -> Any:
    schema = schema_of(op)
    if schema.name not in _PRODUCTS:
        return op
    function = getattr(torch.ops.aten, schema.name.rstrip("_")).default
    return functools.partial(_product, op, function, "out_dtype" in schema.parameters)


def _product(op: Any, function: Any, has_out_dtype: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A product of 16-bit operands, in fp32. Only CUDA has the overloads with an `out_dtype`."""
    dtypes = [x.dtype for x in args if isinstance(x, torch.Tensor)]
    out = args[0] if schema_of(op).name.endswith("_") else kwargs.get("out")
    dtype = args[-1] if has_out_dtype else dtypes[-1]
    # The last two tensors are the factors. What is added to their product may have its type.
    is_valid = dtypes[-1] == dtypes[-2] and dtypes[0] in (dtype, dtypes[-1])
    is_valid &= dtype in (dtypes[-1], torch.float32) and (out is None or out.dtype == dtype)
    if has_out_dtype and not is_valid:
        raise RuntimeError(f"{op} cannot give {dtype} from operands of {dtypes}")
    if not has_out_dtype and not (is_valid and dtype in _NARROW):
        return op(*args, **kwargs)
    given = args[:-1] if has_out_dtype else args
    wide = (x.float() if getattr(x, "dtype", None) in _NARROW else x for x in given)
    result = function(*wide, **{name: x for name, x in kwargs.items() if name != "out"})
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)


def as_on_device(op: Any, error: Exception) -> Exception | None:
    """What to raise in place of an error of the CPU's kernel, if the device's would differ."""
    schema, said = schema_of(op), str(error).partition(" backend.")[0].partition("\n")[0]
    # cuBLAS has more kinds of scale. PyTorch's words stay in the message, since callers read them.
    if isinstance(error, NotImplementedError) or schema.name.startswith("_scaled_mm"):
        return refusal(f"{op}, for which PyTorch has no such kernel on the CPU ({said})")
    if _INDICES & {*schema.parameters} and re.search(r"(?<!Dimension )out of (range|bounds)", said):
        return torch.AcceleratorError(f"CUDA error: device-side assert triggered: {said}")  # type: ignore[no-any-return]
    return None
