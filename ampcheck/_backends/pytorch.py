"""PyTorch's transport, its autodiff and its precision flags."""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.backends import cuda, cudnn

from ampcheck._backends import TF32, Bundled, Context, Function, Shortcut
from ampcheck._backends.bindings.pytorch import bindings
from ampcheck._backends.cuda import require_device
from ampcheck._emulate import virtual_device
from ampcheck._emulation import CARD, is_emulating
from ampcheck._formats import BF16, EVERY_DTYPE, SPELLINGS, Array, Shape, format_of
from ampcheck._layouts import ALIGNMENT, extent
from ampcheck._places import EMULATED, PLACES, device_at, place_of_device
from ampcheck._results import Reason
from ampcheck._torch.compiler import recompile_limit, stance
from ampcheck._torch.flags import changed, full_fp32
from ampcheck._torch.memory import filled_tensors
from ampcheck._torch.tensors import (
    as_stored,
    dtype_of,
    format_of_dtype,
    from_array,
    is_packed,
    to_array,
    wait_for,
)
from ampcheck._torch.virtual.marks import ON_DEVICE, mark_tensor
from ampcheck.backend import Unavailable, Unsupported

_COMPILATIONS = 64  # of one function: each layout is another variant of it
_PRODUCTS = {"cpu": ("mkldnn.matmul", "mkldnn.conv"), "cuda": ("cuda.matmul", "cudnn.conv")}
# Each is `torch.backends.cuda.matmul.allow_NAME`.
_CUBLAS = {
    "fp16_reduced_precision_reduction": "cuBLAS's split-K reduction in fp16",
    "bf16_reduced_precision_reduction": "cuBLAS's split-K reduction in bf16",
    "fp16_accumulation": "cuBLAS's fp16 accumulator",
}


class Torch(Bundled):
    places = (*PLACES, EMULATED)
    ops = bindings()
    dtypes = EVERY_DTYPE
    no_kernel = (
        r"\"(.+?)\" not implemented for '\w+'|([\w.]+): Low precision dtypes not supported"
        r"|Could not run '(.+?)' with arguments from|Unsupported dtype \w+"
        r"|derivative for '?([\w:.]+)'? is not implemented"
        r"|Trying to backward through (\S+) but no autograd formula"
        r"|(Promotion) for Float8 Types is not supported"
        # On a card of another generation.
        r"|torch\.(\w+) is only supported on CUDA devices with compute capability"
        r"|scaling (?:only supported in CUDA for|requires cublasLt|is not currently supported on)"
    )
    refusals = RuntimeError, ValueError
    _bf16: Any = None  # bf16 is downloaded as it was uploaded: as ml_dtypes has it, or as bits

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self.device = self._cuda_device() if self.kind == "cuda" else torch.device(device_at(place))
        self._hardware = "cuda" if self.kind == "cuda" else "cpu"  # whose kernels and flags count

    def _cuda_device(self) -> Any:
        if is_emulating():
            raise Unavailable(Reason.NO_DEVICE, f"The only GPU here is the place `{EMULATED}`.")
        if torch.version.cuda is None and torch.version.hip is None:
            detail = f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
            raise Unavailable(Reason.CPU_ONLY_BUILD, detail)
        try:
            torch.cuda.init()
        except RuntimeError as error:
            said = str(error)
            reason = Reason.DRIVER_TOO_OLD if "too old" in said else Reason.NO_DEVICE
            reason = Reason.NO_DRIVER if "no NVIDIA driver" in said else reason
            raise Unavailable(reason, f"PyTorch cannot open CUDA; see nvidia-smi. {said}") from None
        require_device(self.index, torch.cuda.device_count())
        return torch.device("cuda", self.index)

    def describe(self) -> dict[str, Any]:
        found = {"torch": str(torch.__version__), "threads": torch.get_num_threads()}
        if self.kind == "cpu":
            found["device"] = torch.backends.cpu.get_cpu_capability()
        elif self.kind == EMULATED:
            found["device"] = CARD.name
        else:
            found["device"] = torch.cuda.get_device_name(self.device)
        return found | precision_flags(self._hardware)

    def selected(self) -> Context:
        if self.kind == EMULATED:
            return virtual_device()
        # Triton launches on the current device.
        return contextlib.nullcontext() if self.kind == "cpu" else torch.cuda.device(self.device)

    def synchronize(self) -> None:
        wait_for(self.device)

    def shortcuts(self) -> dict[str, Shortcut]:
        return shortcuts_on(self._hardware)

    def with_tf32(self) -> Context:
        owners = (cuda.matmul, cudnn.conv) if self.kind == "cuda" else ()
        return changed(owners, "fp32_precision", "tf32")

    def upload(self, array: Array) -> Any:
        return self._made(array, lambda x: torch.tensor(x, device=self.device))

    def borrow(self, array: Array) -> Any:
        if self.kind == "cuda" or is_packed(format_of(array)):
            return None
        tensor = self._made(array, torch.from_numpy)
        if self.kind == EMULATED:
            mark_tensor(tensor, ON_DEVICE)
        return tensor

    def _made(self, array: Array, make: Function) -> Any:
        if format_of(array) is BF16:
            self._bf16 = array.dtype
        return from_array(array, make)

    def download(self, tensor: Any) -> Array:
        return to_array(tensor, self._bf16)

    def place_of(self, tensor: Any) -> str:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the kernel returned {type(tensor).__name__}, not a torch.Tensor")
        return place_of_device(tensor.device)

    def strided(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        shape, strides, offset = as_stored(flat.dtype, shape, strides, offset)
        storage, skipped = flat.untyped_storage(), offset * flat.element_size()
        if extent(shape, strides) == math.prod(shape) and skipped % ALIGNMENT == 0:
            # Like a tensor that was allocated by itself, it begins its storage.
            storage, offset = storage[skipped:], 0
        # To autograd this is no view, so it is a leaf and may be changed in place as usual.
        return flat.new_empty(0).set_(storage, offset, shape, strides)

    def filled_allocations(self, byte: int, most: float) -> Context:
        return filled_tensors(byte, most)

    def creation_keywords(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        return {"dtype": dtype_of(SPELLINGS[dtype.name]), "device": self.device}

    def run(self, function: Function, inputs: Sequence[Any]) -> Any:
        with recompile_limit(lambda limit: max(limit, _COMPILATIONS)):
            return function(*inputs)

    def write(self, tensor: Any, array: Array) -> bool:
        if is_packed(format_of_dtype(tensor.dtype)):
            return False
        torch.clear_autocast_cache()  # it holds casts of the old values
        tensor.detach_().grad = None
        tensor.copy_(self.upload(array))  # it counts up `_version`, which a sound cache may rely on
        return True

    def run_for_gradients(
        self, function: Function, inputs: Sequence[Any], wrt: Sequence[int]
    ) -> Any:
        for position in wrt:
            inputs[position].requires_grad_()
        return self.run(function, inputs)

    def without_gradients(self) -> Context:
        return torch.no_grad()  # type: ignore[no-any-return]

    def without_compiling(self) -> Context:
        return stance("fail_on_recompile")

    def joint_gradients(
        self, function: Function, inputs: Sequence[Any], wrt: Sequence[int], cotangents: Any
    ) -> tuple[Sequence[Any], Sequence[bool]]:
        outputs, leaves = self.run_for_gradients(function, inputs, wrt), [inputs[at] for at in wrt]
        if not any(reached := [each.requires_grad for each in outputs]):
            detail = "The result is cut off from autograd. Use autograd.Function or --kernel-grad."
            raise Unsupported(Reason.NO_BACKWARD, detail)
        outputs, cotangents = (list(compress(each, reached)) for each in (outputs, cotangents))
        found = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
        return [each.to_dense() if each is not None else None for each in found], reached


def precision_flags(kind: str) -> dict[str, Any]:
    """The flags as the results record them."""
    narrow = _narrow_products(kind)
    if kind == "cpu":
        return {f"{name.replace('.', '_')}_fp32_precision": x for name, x in narrow.items()}
    found = {"matmul_tf32": "cuda.matmul" in narrow, "cudnn_tf32": "cudnn.conv" in narrow}
    return found | {name: getattr(cuda.matmul, f"allow_{name}") for name in _CUBLAS}


def shortcuts_on(kind: str) -> dict[str, Shortcut]:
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


def _narrow_products(kind: str) -> dict[str, str]:
    """The format of the operands, for each kind of fp32 product that does not keep them whole."""
    owners = {name: operator.attrgetter(name)(torch.backends) for name in _PRODUCTS[kind]}
    precisions = {name: owner.fp32_precision for name, owner in owners.items()}
    return {name: x for name, x in precisions.items() if x not in ("ieee", "none")}
