"""CUDA's autocast. PyTorch's own kernels for it leave a tensor on the CPU as it is."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ampcheck._torch.ops import overload_named, schema_of
from ampcheck._torch.tensors import tensors_in
from ampcheck._torch.virtual.marks import is_on_device

_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")


def policies() -> dict[str, str]:
    """Each op's policy, from the lists in the header that PyTorch ships for extensions."""
    header = Path(torch.__path__[0], "include/ATen/autocast_mode.h").read_text(encoding="utf-8")
    macros = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", header.replace("\\\n", "")))
    found = {
        f"aten::{name}.{overload}".rstrip("."): policy
        for policy in _POLICIES
        for name, overload in re.findall(r"\b_\((\w+)(?:, *(\w+))?\)", macros[policy])
    }
    others = re.findall(r'"([\w.]+)"', macros["DIFFERENT_REDISPATCH_SIGNATURE"])
    return found | {f"aten::{name}": "FP32" for name in others}


@contextlib.contextmanager
def autocasting() -> Iterator[None]:
    """A context in which `torch.autocast("cuda")` casts the device's tensors."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel takes the place of another
            for name, policy in policies().items():
                library.impl(name, _kernel(name, policy), "AutocastCUDA")
        yield


def _kernel(name: str, policy: str) -> Any:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
            return _autocast(overload_named(name), policy, args, kwargs)

    return kernel


def _autocast(op: Any, policy: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if policy == "FP32_SET_OPT_DTYPE":
        given = dict(zip(schema_of(op).parameters, args, strict=False)) | kwargs
        if _is_eligible(args[0]) and given.get("dtype") is None:
            kwargs["dtype"] = torch.float32
        return op(*args, **kwargs)
    has_fp32 = any(x.dtype == torch.float32 for x in tensors_in(args) if _is_eligible(x))
    is_wide = policy == "FP32" or (policy == "PROMOTE" and has_fp32)
    dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
    return op(*_cast(args, dtype), **{name: _cast(x, dtype) for name, x in kwargs.items()})


def _is_eligible(x: Any) -> bool:
    return bool(is_on_device(x) and x.is_floating_point() and x.dtype != torch.float64)


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if isinstance(value, torch.Tensor) and _is_eligible(value) else value
