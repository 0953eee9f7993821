"""Paddle's transport and autodiff."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from ampcheck._backends import TF32, Bundled, Context, Function, Shortcut, switched
from ampcheck._backends.bindings.paddle_ import bindings
from ampcheck._backends.cuda import require_device
from ampcheck._formats import EVERY_DTYPE, SPELLINGS, Array, Shape, format_of
from ampcheck._results import Reason
from ampcheck.backend import Unavailable, Unsupported


class Paddle(Bundled):
    ops = bindings()
    dtypes = tuple(name for name in EVERY_DTYPE if hasattr(paddle, name))
    no_kernel = (
        r"kernel `(\w+)` is not\s+registered|Check data type error for op: (\w+)"
        r"|The data type of '\w+' in (\w+) must be"
    )

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self.device = "cpu" if self.kind == "cpu" else f"gpu:{self.index}"
        if self.kind == "cuda":
            if not paddle.is_compiled_with_cuda():
                detail = "This Paddle was built without CUDA. Install paddlepaddle-gpu instead."
                raise Unavailable(Reason.CPU_ONLY_BUILD, detail)
            require_device(self.index, paddle.device.cuda.device_count())

    def describe(self) -> dict[str, Any]:
        name = paddle.device.cuda.get_device_name(self.index) if self.kind == "cuda" else "cpu"
        return {"paddle": paddle.__version__, "device": name}

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        # With that flag on, a missing GPU kernel would quietly run on the CPU.
        with (
            switched(paddle.get_device, paddle.set_device, self.device),
            _flags_off(["FLAGS_enable_api_kernel_fallback"]),
        ):
            yield

    def synchronize(self) -> None:
        if self.device != "cpu":
            paddle.device.synchronize(self.device)

    def shortcuts(self) -> dict[str, Shortcut]:
        is_on = self.kind == "cuda" and (core.get_cudnn_switch() or core.get_cublas_switch())
        found = Shortcut("Paddle's use of TF32", "NVIDIA_TF32_OVERRIDE=0", _without_tf32)
        return {TF32: found} if is_on else {}

    def upload(self, array: Array) -> Any:
        if (fmt := format_of(array)) and fmt.is_quantized:
            return self.upload(array.view(np.int8)).view(getattr(paddle, fmt.numpy_name))
        # To Paddle, uint16 means bf16.
        bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        return paddle.to_tensor(bits, place=self.device)

    def download(self, tensor: Any) -> Array:
        # It hands bf16 and fp8 over as integers.
        array, fmt = np.asarray(tensor.numpy()), SPELLINGS.get(str(tensor.dtype).rpartition(".")[2])
        return array.view(fmt.dtype) if fmt else array

    def place_of(self, tensor: Any) -> str:
        if not isinstance(tensor, paddle.Tensor):
            raise TypeError(f"the kernel returned {type(tensor).__name__}, not a paddle.Tensor")
        return f"cuda:{tensor.place.gpu_device_id()}" if tensor.place.is_gpu_place() else "cpu"

    def strided(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        return paddle.as_strided(flat, shape, strides, offset * flat.element_size())

    def creation_keywords(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        return {"dtype": getattr(paddle, dtype.name), "device": self.device}

    def write(self, tensor: Any, array: Array) -> bool:
        if tensor.is_leaf and tensor.is_contiguous():
            with contextlib.suppress(ValueError, RuntimeError):  # not for each rank and dtype
                tensor.clear_gradient(False)
                tensor.stop_gradient = True
                tensor[...] = self.upload(array)
                return True
        return False

    def run_for_gradients(
        self, function: Function, inputs: Sequence[Any], wrt: Sequence[int]
    ) -> Any:
        for position in wrt:
            inputs[position].stop_gradient = False
        return function(*inputs)

    def without_gradients(self) -> Context:
        return paddle.no_grad()  # type: ignore[no-any-return]

    def joint_gradients(
        self, function: Function, inputs: Sequence[Any], wrt: Sequence[int], cotangents: Any
    ) -> tuple[Sequence[Any], Sequence[bool]]:
        outputs, leaves = self.run_for_gradients(function, inputs, wrt), [inputs[at] for at in wrt]
        if not any(reached := [not each.stop_gradient for each in outputs]):
            detail = "The result is cut off from autograd. Give the backward with --kernel-grad."
            raise Unsupported(Reason.NO_BACKWARD, detail)
        # An output of the wrong dtype has failed already; its gradient is still worth judging.
        pairs = zip(cotangents, outputs, strict=True)
        cotangents = [g if g.dtype == x.dtype else g.astype(x.dtype) for g, x in pairs]
        outputs, cotangents = (list(compress(each, reached)) for each in (outputs, cotangents))
        return list(paddle.grad(outputs, leaves, cotangents, allow_unused=True)), reached


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """A context without TF32. Some kernels read the two switches, and some the two flags."""
    flags = ("FLAGS_cudnn_allow_tf32", "FLAGS_cublas_allow_tf32")
    with (
        switched(core.get_cudnn_switch, core.set_cudnn_switch, False),
        switched(core.get_cublas_switch, core.set_cublas_switch, False),
        _flags_off([name for name in flags if core.globals().is_public(name)]),
    ):
        yield


def _flags_off(names: list[str]) -> Context:
    return switched(lambda: paddle.get_flags(names), paddle.set_flags, dict.fromkeys(names, False))
