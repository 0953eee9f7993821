"""Tensors, and our formats in them. fp4 is packed two to a byte, along the axis of stride 1."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ampcheck._formats import FORMATS, SPELLINGS, USUAL, Array, Format, Shape, format_of
from ampcheck._layouts import Placed
from ampcheck._results import Reason
from ampcheck.backend import Unsupported

_SEQUENCES = list, tuple

pytree = _pytree
share_memory = torch._C._is_alias_of
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor  # by `torch.func`
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
negated_view = torch._neg_view  # it shares the memory, as `z.conj().imag` does
ScriptTable = torch.jit._script.OrderedDictWrapper  # one of those below, in TorchScript
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # the dicts behind a module's attributes


def is_packed(fmt: Format | None) -> bool:
    return bool(fmt and fmt.bits < 8)


def dtype_of(fmt: Format) -> Any:
    return getattr(torch, fmt.numpy_name + "_x2" * is_packed(fmt))


QUANTIZED = tuple(dtype_of(fmt) for fmt in FORMATS.values() if fmt.is_quantized)


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def format_of_dtype(dtype: Any) -> Format | None:
    return SPELLINGS.get(name_of(dtype))


def tensors_in(value: Any) -> list[Any]:
    """The value if it is a tensor, or those in its lists and tuples. Modes ask at each op."""
    found = []
    for each in value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif isinstance(each, _SEQUENCES):
            found += tensors_in(each)
    return found


def from_array(array: Array, make: Callable[[Array], Any]) -> Any:
    """The array as a tensor, through `make`, which need only know NumPy's own dtypes."""
    if not (fmt := format_of(array)) or hasattr(np, fmt.numpy_name):
        return make(array)
    bits = array.view(f"i{array.itemsize}")
    if is_packed(fmt):
        _require_pairs(array.ndim and array.shape[-1] % 2 == 0)
        bits = bits[..., ::2] | bits[..., 1::2] << 4
    return make(bits).view(dtype_of(fmt))


def to_array(tensor: Any, bf16: Any = None) -> Array:
    """The tensor as an array, bit for bit. `bf16` is that format's dtype, if not ml_dtypes'."""
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor._is_zerotensor():  # autograd's zeros without memory, as in the gradient of `sgn`
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if not (fmt := format_of_dtype(tensor.dtype)) or hasattr(np, fmt.numpy_name):
        return np.asarray(tensor.numpy())
    if fmt in USUAL:
        return np.asarray(tensor.view(torch.int16).numpy().view(bf16 or fmt.dtype))
    bits = tensor.view(torch.uint8).numpy()
    if is_packed(fmt):
        axis = _packed_axis(tensor.stride())
        pairs = np.stack([bits & 15, bits >> 4], axis + 1)
        bits = pairs.reshape(*bits.shape[:axis], 2 * bits.shape[axis], *bits.shape[axis + 1 :])
    return np.asarray(bits.view(fmt.dtype))


def wait_for(device: Any) -> None:
    """Waits for all of a device's streams. A copy to the host waits only for the current one."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)


def as_stored(dtype: Any, shape: Shape, strides: Shape, offset: int) -> tuple[Shape, Shape, int]:
    """A view's geometry, from our elements to PyTorch's."""
    if not is_packed(format_of_dtype(dtype)):
        return shape, strides, offset
    axes = [at for at, n in enumerate(shape) if strides[at] == 1 and n % 2 == 0]
    others = [step for at, step in enumerate(strides) if at not in axes and shape[at] > 1]
    _require_pairs(axes and not any(each % 2 for each in (*others, offset)))
    return (
        tuple(n // 2 if at in axes else n for at, n in enumerate(shape)),
        tuple(1 if at in axes else step // 2 for at, step in enumerate(strides)),
        offset // 2,
    )


def views_in(flat: Any, placed: Mapping[str, Placed], origin: int = 0) -> dict[str, Any]:
    """Tensors in one storage, which begins at `flat[origin]`. Autograd takes none for a view."""
    storage, found = flat.untyped_storage(), {}
    if origin:  # it ends with them too, which tells Triton's interpreter how far they reach
        size = flat.element_size() / (2 if is_packed(format_of_dtype(flat.dtype)) else 1)
        end = origin + max(each.end for each in placed.values())
        storage = storage[int(origin * size) : math.ceil(end * size)]
    for name, each in placed.items():
        shape, strides, offset = as_stored(flat.dtype, each.values.shape, *each[1:])
        found[name] = flat.new_empty(0).set_(storage, offset, shape, strides)
    return found


def strides_in_elements(tensor: Any) -> Shape:
    if not is_packed(format_of_dtype(tensor.dtype)):
        return tuple(tensor.stride())
    axis = _packed_axis(tensor.stride())
    return tuple(1 if at == axis else 2 * step for at, step in enumerate(tensor.stride()))


def writes_to(x: Any) -> int:
    """How many writes PyTorch has counted. It counts none through `.data`, or in inference."""
    return 0 if x.is_inference() else int(x._version)


def set_writes(x: Any, count: int) -> None:
    if writes_to(x) != count:
        torch._C._autograd._unsafe_set_version_counter((x,), (count,))


def base_of(x: Any) -> Any:
    """The tensor of which autograd takes x for a view, or else x."""
    return x._base if x._is_view() else x


def has_own_ops(kind: Any) -> bool:
    """Whether this type of tensor takes its ops apart. A `Parameter` does not."""
    return kind.__torch_dispatch__ is not _NO_DISPATCH


def is_dense(x: Any) -> bool:
    """Whether its elements lie in its own storage: it is not sparse, nested or a wrapper."""
    is_subclass = has_own_ops(type(x))
    return x.layout == torch.strided and not (is_subclass or x.is_nested or _is_transformed(x))


def is_plain(x: Any) -> bool:
    """Whether a tensor of the same values can stand for it. For a `CausalBias`, none can."""
    is_special = torch.nn.parameter.is_lazy(x) or has_own_functions(type(x))
    return not is_special and is_dense(x) and not (x.is_meta or x.is_quantized)


def has_own_functions(kind: Any) -> bool:
    """Whether this type of tensor may change what a function does. A `Parameter` does not."""
    own = (x for x in kind.__mro__ if x.__module__ != "torch" and x is not torch.nn.Parameter)
    return any("__torch_function__" in vars(each) for each in own)


def _packed_axis(strides: Shape) -> int:
    return max((at for at, step in enumerate(strides) if step == 1), default=len(strides) - 1)


def _require_pairs(condition: object) -> None:
    if not condition:
        detail = "PyTorch packs fp4 in pairs, which this shape or layout does not have."
        raise Unsupported(Reason.NO_DTYPE, detail)
