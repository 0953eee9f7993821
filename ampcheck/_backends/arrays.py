"""NumPy and CuPy: their shared transport, and their own functions called in 16 bits."""

import contextlib
import functools
from typing import Any

import numpy as np

from ampcheck._backends import Bundled, Context, Function, Shortcut
from ampcheck._backends.bindings import numpy_like
from ampcheck._backends.cuda import cupys_shortcuts, describe_cupy, open_cupy
from ampcheck._errors import described
from ampcheck._formats import EVERY_DTYPE, Array, Shape
from ampcheck._results import Reason
from ampcheck.backend import Unsupported


class ArrayTransport(Bundled):
    """NumPy on cpu, CuPy on cuda."""

    no_kernel = (
        r"ufunc '(\w+)' (?:not supported|did not contain a loop)"  # NumPy
        r"|Wrong type .* of arguments for (\w+)|([\w.]+) only supports"  # CuPy
        r"|Sorting arrays with dtype '\w+' is not supported"
        r"|Unsupported dtype|data type '\w' not understood|invalid data type for (einsum)"
    )
    refusals = TypeError, ValueError, NotImplementedError

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self.xp: Any = np if self.kind == "cpu" else open_cupy(self.index)
        if self.xp is np:
            self.dtypes = EVERY_DTYPE

    def describe(self) -> dict[str, Any]:
        return {"numpy": np.__version__} if self.xp is np else describe_cupy(self.xp, self.index)

    def selected(self) -> Context:
        return contextlib.nullcontext() if self.xp is np else self.xp.cuda.Device(self.index)

    def synchronize(self) -> None:
        if self.xp is not np:
            self.xp.cuda.Device(self.index).synchronize()

    def shortcuts(self) -> dict[str, Shortcut]:
        return {} if self.xp is np else cupys_shortcuts()

    def upload(self, array: Array) -> Any:
        return self.xp.array(array)

    def borrow(self, array: Array) -> Any:
        return array if self.xp is np else None

    def download(self, tensor: Any) -> Array:
        return np.asarray(tensor if self.xp is np else self.xp.asnumpy(tensor))

    def place_of(self, tensor: Any) -> str:
        number = getattr(getattr(tensor, "device", None), "id", None)
        return "cpu" if number is None else f"cuda:{number}"

    def strided(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        # as_strided cannot carry bf16 in NumPy, so it works on integers of the same width.
        bits = flat[offset:].view(f"u{flat.itemsize}")
        in_bytes = tuple(stride * flat.itemsize for stride in strides)
        return self.xp.lib.stride_tricks.as_strided(bits, shape, in_bytes).view(flat.dtype)

    def filled_allocations(self, byte: int, most: float) -> Context:
        if self.xp is np:  # NumPy's arrays are filled on every backend
            return contextlib.nullcontext()
        allocate = self.xp.cuda.get_allocator()

        def filled(size: int) -> Any:
            memory = allocate(size)
            memory.memset_async(byte, size)
            # Or the filling could land after a write from another stream.
            if not (stream := self.xp.cuda.get_current_stream()).is_capturing():
                stream.synchronize()
            return memory

        return self.xp.cuda.using_allocator(filled)  # type: ignore[no-any-return]

    def write(self, tensor: Any, array: Array) -> bool:
        tensor[...] = self.xp.asarray(array)
        return True

    def run(self, function: Function, inputs: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*inputs)


class NumPy(ArrayTransport):
    places = ("cpu",)
    ops = numpy_like.bindings(np)


class CuPy(ArrayTransport):
    places = ("cuda",)

    @functools.cached_property
    def ops(self) -> dict[str, Function]:  # type: ignore[override]
        own = numpy_like.bindings(self.xp)
        return {name: functools.partial(_if_it_compiles, each) for name, each in own.items()}


def _if_it_compiles(function: Function, *inputs: Any, **attrs: Any) -> Any:
    """Calls one of CuPy's own ops, which is unsupported if it does not compile for bfloat16.

    That type lacks some operators. A user's kernel that does not compile is an error.
    """
    from cupy.cuda.compiler import CompileException

    try:
        return function(*inputs, **attrs)
    except CompileException as error:
        if "bfloat16" not in str(error):
            raise
        detail = f"CuPy cannot compile its kernel for bf16. Run this op in fp32. {described(error)}"
        raise Unsupported(Reason.NO_KERNEL, detail) from None
