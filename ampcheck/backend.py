"""The protocol for backends. Register a subclass under the entry-point group `ampcheck.backends`.

A backend is a transport, which moves bits to a library's arrays and back, and a table of that
library's ops. It lives in a worker process. docs/backends.md walks through one.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

__all__ = ["Backend", "Fallback", "Unavailable", "Unsupported"]


class _Explained(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        """`reason` is a short, stable code. `detail` tells a person what to do."""
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class Unavailable(_Explained):
    """Raise it from `Backend.__init__`: the place or library is not on this machine."""


class Unsupported(_Explained):
    """Raise it from an op: the place is there, but has no kernel for this call."""


class Fallback(_Explained, UserWarning):
    """Pass it to `warnings.warn` in an op: the result is not from the kernel that was asked for."""


class Backend(ABC):
    """One library on one place. Only `upload`, `download` and `place_of` must be written."""

    #: The kinds of place that it runs on. `cuda` covers `cuda:1` too.
    places: ClassVar[tuple[str, ...]] = ("cpu",)

    #: Op name -> function, called like a `--kernel`: inputs by position, attributes by keyword.
    ops: Mapping[str, Callable[..., Any]] = {}

    #: The float dtypes that `upload` and `download` carry, as NumPy and ml_dtypes name them.
    dtypes: Sequence[str] = ("float16", "bfloat16", "float32")

    def __init__(self, place: str) -> None:
        """Opens the place, or raises Unavailable."""
        self.place = place
        self.kind, _, number = place.partition(":")
        self.index = int(number or 0)

    def describe(self) -> dict[str, Any]:
        """Versions, the device and precision flags, as JSON values."""
        return {}

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """While it is entered, the place is the library's current device. All work runs inside.

        One process may have several places open, and may be the user's own.
        """
        return contextlib.nullcontext()

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """A copy of a contiguous array on the place, bit for bit. bf16 is `ml_dtypes.bfloat16`."""

    @abstractmethod
    def download(self, tensor: Any) -> NDArray[Any]:
        """The inverse of `upload`."""

    @abstractmethod
    def place_of(self, tensor: Any) -> str:
        """Where the tensor lies, such as `cpu` or `cuda:0`."""

    def synchronize(self) -> None:
        """Waits until the device has finished its work on every stream."""
        return

    def strided(
        self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        """A view of the 1-D tensor `flat`, counted in elements. None if there are no such views."""
        return None

    def borrow(self, array: NDArray[Any]) -> Any:
        """A tensor in the very memory of this contiguous array. None if the place cannot use it."""
        return None

    def filled_allocations(
        self, byte: int, most: float
    ) -> contextlib.AbstractContextManager[object]:
        """While it is entered, memory that the library would leave uninitialised holds `byte`.

        On the CPU, a tensor of over `most` elements should be refused with MemoryError.
        """
        return contextlib.nullcontext()

    def write(self, tensor: Any, array: NDArray[Any]) -> bool:
        """Puts new values into a tensor, and makes it forget its gradient. False if it cannot."""
        return False

    def creation_keywords(self, dtype: np.dtype[Any]) -> dict[str, Any]:
        """The library's own `dtype` and `device`, for an op without inputs."""
        return {"dtype": dtype, "device": self.place}

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Calls the op. A compiling backend compiles here."""
        return function(*inputs)

    def run_for_gradients(
        self, function: Callable[..., Any], inputs: Sequence[Any], wrt: Sequence[int]
    ) -> Any:
        """Calls the op as `gradients` would, but runs no backward. None if that cannot be done."""
        return None

    def without_gradients(self) -> contextlib.AbstractContextManager[object]:
        """While it is entered, autodiff is switched off, as for inference."""
        return contextlib.nullcontext()

    def without_compiling(self) -> contextlib.AbstractContextManager[object]:
        """While it is entered, a call that would start a slow compiler raises."""
        return contextlib.nullcontext()

    def gradients(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        wrt: Sequence[int],
        cotangent: Any,
    ) -> Sequence[Any]:
        """The gradients of the tensor `function(*inputs)` for the inputs at the positions `wrt`.

        None stands for an input that no gradient reaches. The default asks `joint_gradients`.
        """
        if joint := self.joint_gradients(lambda *x: [function(*x)], inputs, wrt, [cotangent]):
            return joint[0]
        raise Unsupported(
            "no_autodiff",
            "This backend has no autodiff, so no gradient was checked. "
            "Pass --kernel-grad to audit a backward of your own.",
        )

    def joint_gradients(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Any],
        wrt: Sequence[int],
        cotangents: Sequence[Any],
    ) -> tuple[Sequence[Any], Sequence[bool]] | None:
        """As `gradients`, for a function that returns a list of tensors, with a cotangent each.

        It also returns whether each of them takes part in autodiff. With this default, only the
        first cotangent is used, and the results say so.
        """
        return None

    def missing_kernel(self, error: Exception) -> str | None:
        """If the library raised `error` to say that it lacks a kernel: the name of that kernel.

        An empty string if the library names none, and None for any other error.
        """
        return None
