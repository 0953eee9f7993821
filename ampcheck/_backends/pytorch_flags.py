"""PyTorch's precision flags: what the results record of them, and the shortcuts among them."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.backends import cuda, cudnn

from ampcheck._backends.shortcuts import TF32, Shortcut
from ampcheck._torch.flags import changed, full_fp32

_HALVES = ("fp16", "bf16")
# Before 2.9 there is only `allow_tf32`. Since then, reading it raises once the new flag is set.
_HAS_FP32_PRECISION = hasattr(cudnn, "conv")


def flags(kind: str) -> dict[str, Any]:
    narrow = _narrow_products(kind)
    if kind == "cpu":
        return {f"{name.replace('.', '_')}_fp32_precision": x for name, x in narrow.items()}
    return {
        "matmul_tf32": "cuda.matmul" in narrow,
        "cudnn_tf32": "cudnn.conv" in narrow or "cudnn" in narrow,
        **{
            _reduction(dtype): getattr(cuda.matmul, f"allow_{_reduction(dtype)}")
            for dtype in _HALVES
        },
        "fp16_accumulation": getattr(cuda.matmul, "allow_fp16_accumulation", False),
    }


def shortcuts(kind: str) -> dict[str, Shortcut]:
    found = {}
    if narrow := _narrow_products(kind):
        operands = " or ".join(dict.fromkeys(narrow.values())).replace("tf32", "TF32")
        setting = 'fp32_precision = "ieee"' if _HAS_FP32_PRECISION else "allow_tf32 = False"
        remedy = " and ".join(f"torch.backends.{name}.{setting}" for name in narrow)
        off = full_fp32 if _HAS_FP32_PRECISION else _without_allow_tf32
        found[TF32] = Shortcut(f"PyTorch's use of {operands} in fp32 products", remedy, off)
    causes = {_reduction(dtype): f"cuBLAS's split-K reduction in {dtype}" for dtype in _HALVES}
    causes["fp16_accumulation"] = "cuBLAS's fp16 accumulator"
    for name, what in causes.items() if kind == "cuda" else ():
        if getattr(cuda.matmul, flag := f"allow_{name}", False):
            remedy = f"torch.backends.cuda.matmul.{flag} = False"
            found[name] = Shortcut(what, remedy, functools.partial(_cleared, flag))
    return found


def with_tf32(kind: str) -> AbstractContextManager[object]:
    if kind == "cuda" and _HAS_FP32_PRECISION:
        return changed((cuda.matmul, cudnn.conv), "fp32_precision", "tf32")
    return changed((cuda.matmul, cudnn) if kind == "cuda" else (), "allow_tf32", True)


def _reduction(dtype: str) -> str:
    return f"{dtype}_reduced_precision_reduction"


def _narrow_products(kind: str) -> dict[str, str]:
    """The format of the operands, for each kind of fp32 product that does not keep them whole."""
    if not _HAS_FP32_PRECISION:
        older = {"cuda.matmul": cuda.matmul.allow_tf32, "cudnn": cudnn.allow_tf32}
        return {name: "tf32" for name, is_on in older.items() if is_on and kind == "cuda"}
    names = ("mkldnn.matmul", "mkldnn.conv") if kind == "cpu" else ("cuda.matmul", "cudnn.conv")
    owners = {name: functools.reduce(getattr, name.split("."), torch.backends) for name in names}
    precisions = {name: owner.fp32_precision for name, owner in owners.items()}
    return {name: x for name, x in precisions.items() if x not in ("ieee", "none")}


def _without_allow_tf32() -> Any:
    return changed((cuda.matmul, cudnn), "allow_tf32", False)


def _cleared(flag: str) -> Any:
    return changed([cuda.matmul], flag, False)
