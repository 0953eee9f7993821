"""JAX's transport and autodiff, eager and compiled."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ampcheck._backends import TF32, Bundled, Context, Function, Shortcut
from ampcheck._backends.bindings.jax_ import bindings
from ampcheck._backends.cuda import require_device
from ampcheck._formats import EVERY_DTYPE, Array
from ampcheck._results import Reason
from ampcheck.backend import Unavailable

_TF32 = Shortcut(
    "JAX's default precision for fp32 products, which is TF32",
    'jax.config.update("jax_default_matmul_precision", "highest")',
    lambda: jax.default_matmul_precision("highest"),
)


class Jax(Bundled):
    ops = bindings()
    dtypes = EVERY_DTYPE
    no_kernel = (
        r"Unsupported dtype|is not supported by (\w+) on"
        r"|Differentiation rule for '(\w+)' not implemented"
        r"|(Pure callback|IO callback)s? do(?:es)? not support JVP"
        r"|(\w+) does not accept dtype b?float"
        r"|have no available implicit dtype (promotion) path"
    )

    def __init__(self, place: str) -> None:
        super().__init__(place)
        try:
            devices = jax.devices(self.kind)
        except RuntimeError as error:
            detail = f'JAX finds no CUDA. It needs a driver and pip install "jax[cuda13]". {error}'
            reason = (
                Reason.CPU_ONLY_BUILD if "Unknown backend" in str(error) else Reason.CUDA_UNUSABLE
            )
            raise Unavailable(reason, detail) from None
        require_device(self.index, len(devices))
        self.device = devices[self.index]

    def describe(self) -> dict[str, Any]:
        return {
            "jax": jax.__version__,
            "device": self.device.device_kind,
            "x64": jax.config.jax_enable_x64,
            "matmul_precision": str(jax.config.jax_default_matmul_precision),
        }

    def selected(self) -> Context:
        return jax.default_device(self.device)  # type: ignore[no-any-return]

    def shortcuts(self) -> dict[str, Shortcut]:
        is_full = jax.config.jax_default_matmul_precision in ("highest", "float32", "F32_F32_F32")
        return {} if self.kind == "cpu" or is_full else {TF32: _TF32}

    def upload(self, array: Array) -> Any:
        return jax.device_put(array.copy(), self.device)

    def borrow(self, array: Array) -> Any:
        if self.kind != "cpu" or array.dtype.name.startswith("float4"):  # which XLA packs
            return None
        tensor = jax.device_put(array, self.device, may_alias=True)
        # JAX copies what it narrows, such as int64.
        return tensor if tensor.unsafe_buffer_pointer() == array.ctypes.data else None

    def download(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def place_of(self, tensor: Any) -> str:
        if not isinstance(tensor, jax.Array):
            raise TypeError(f"the kernel returned {type(tensor).__name__}, not a jax.Array")
        if tensor.device.platform == "cpu":
            return "cpu"
        # A device's id is not its position if JAX_CUDA_VISIBLE_DEVICES hides some.
        return f"cuda:{jax.devices('cuda').index(tensor.device)}"

    def creation_keywords(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        return {"dtype": dtype, "device": self.device}

    def run_for_gradients(
        self, function: Function, inputs: Sequence[Any], wrt: Sequence[int]
    ) -> Any:
        return self.run(lambda *arrays: _vjp(function, arrays, wrt)[0], inputs)

    def joint_gradients(
        self, function: Function, inputs: Sequence[Any], wrt: Sequence[int], cotangents: Any
    ) -> tuple[Sequence[Any], Sequence[bool]]:
        reached = [False] * len(cotangents)

        def note_tangents(primals: Any, tangents: Any) -> Any:
            """Notes the outputs behind `stop_gradient`, whose tangents are symbolic zeros."""
            reached[:] = [not isinstance(each, SymbolicZero) for each in tangents]
            return primals, tangents

        watched = jax.custom_jvp(lambda *outputs: outputs)
        watched.defjvp(note_tangents, symbolic_zeros=True)

        def backward(cotangents: Any, *arrays: Any) -> Any:
            outputs, pullback = _vjp(lambda *x: watched(*function(*x)), arrays, wrt)
            # An output of the wrong dtype has failed already; its gradient is still worth judging.
            pairs = zip(cotangents, outputs, strict=True)
            return pullback(tuple(g.astype(output.dtype) for g, output in pairs))

        return self.run(backward, [cotangents, *inputs]), reached


class JaxJit(Jax):
    def run(self, function: Function, inputs: Sequence[Any]) -> Any:
        return super().run(jax.jit(function), inputs)


def _vjp(function: Function, arrays: Sequence[Any], wrt: Sequence[int]) -> Any:
    """`jax.vjp` for the arrays at the positions `wrt`."""

    def of_floats(*floats: Any) -> Any:
        chosen = dict(zip(wrt, floats, strict=True))
        return function(*(chosen.get(at, array) for at, array in enumerate(arrays)))

    return jax.vjp(of_floats, *(arrays[position] for position in wrt))
