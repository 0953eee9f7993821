"""PyTorch's precision flags: what the results record of them, and the shortcuts among them."""

import functools
import operator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.backends import cuda, cudnn

from ampcheck._backends.shortcuts import TF32, Shortcut
from ampcheck._torch.flags import changed, full_fp32

_PRODUCTS = {"cpu": ("mkldnn.matmul", "mkldnn.conv"), "cuda": ("cuda.matmul", "cudnn.conv")}
# Each is `torch.backends.cuda.matmul.allow_NAME`.
_CUBLAS = {
    "fp16_reduced_precision_reduction": "cuBLAS's split-K reduction in fp16",
    "bf16_reduced_precision_reduction": "cuBLAS's split-K reduction in bf16",
    "fp16_accumulation": "cuBLAS's fp16 accumulator",
}


def flags(kind: str) -> dict[str, Any]:
    narrow = _narrow_products(kind)
    if kind == "cpu":
        return {f"{name.replace('.', '_')}_fp32_precision": x for name, x in narrow.items()}
    found = {"matmul_tf32": "cuda.matmul" in narrow, "cudnn_tf32": "cudnn.conv" in narrow}
    return found | {name: getattr(cuda.matmul, f"allow_{name}") for name in _CUBLAS}


def shortcuts(kind: str) -> dict[str, Shortcut]:
    found = {}
    if narrow := _narrow_products(kind):
        operands = " or ".join(dict.fromkeys(narrow.values())).replace("tf32", "TF32")
        remedy = " and ".join(f'torch.backends.{name}.fp32_precision = "ieee"' for name in narrow)
        found[TF32] = Shortcut(f"PyTorch's use of {operands} in fp32 products", remedy, full_fp32)
    for name, what in _CUBLAS.items() if kind == "cuda" else ():
        if getattr(cuda.matmul, flag := f"allow_{name}"):
            off = functools.partial(changed, [cuda.matmul], flag, False)
            found[name] = Shortcut(what, f"torch.backends.cuda.matmul.{flag} = False", off)
    return found


def with_tf32(kind: str) -> AbstractContextManager[object]:
    return changed((cuda.matmul, cudnn.conv) if kind == "cuda" else (), "fp32_precision", "tf32")


def _narrow_products(kind: str) -> dict[str, str]:
    """The format of the operands, for each kind of fp32 product that does not keep them whole."""
    owners = {name: operator.attrgetter(name)(torch.backends) for name in _PRODUCTS[kind]}
    precisions = {name: owner.fp32_precision for name, owner in owners.items()}
    return {name: x for name, x in precisions.items() if x not in ("ieee", "none")}
