"""PyTorch's tensors for Triton kernels, which are interpreted on the CPU and compiled on a GPU."""

import functools
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import triton

from ampcheck._backends import Context, Function, Shortcut
from ampcheck._backends.pytorch import Torch
from ampcheck._formats import Shape
from ampcheck._places import EMULATED
from ampcheck._results import Reason
from ampcheck._torch.memory import filled_tensors
from ampcheck._torch.virtual.marks import memory_at
from ampcheck._triton import Launcher, Launches, confine, mark_unwritten, untested_triton
from ampcheck.backend import Unavailable

# For each kind of TF32 product, what it is and what to write instead.
_TF32 = {
    "dot": ("tl.dot's use of TF32 for fp32 operands", 'input_precision="ieee"'),
    "sum": (
        "the TF32 dot that Triton's compiler makes of a sum over a broadcast product",
        'tl.dot(a, b, input_precision="ieee") in place of that sum',
    ),
}


class Triton(Torch, Launcher):
    """The backend. It imports what leans on Triton's insides once the version is checked."""

    ops: Mapping[str, Function] = {}  # type: ignore[assignment]

    def __init__(self, place: str) -> None:
        super().__init__(place)
        if self.kind != "cuda" and (why := untested_triton(triton.__version__)):
            raise Unavailable(Reason.UNTESTED_VERSION, why)
        self._tuned: dict[Any, set[Any]] = {}

    def describe(self) -> dict[str, Any]:
        return {"triton": triton.__version__} | super().describe()

    def shortcuts(self) -> dict[str, Shortcut]:
        found = super().shortcuts()
        for kind in sorted(self._lowering.seen_tf32 if self._lowering else ()):
            off = functools.partial(patch.object, self._lowering, "without_tf32", kind)
            found[f"tf32_{kind}"] = Shortcut(*_TF32[kind], off)
        return found

    def filled_allocations(self, byte: int, most: float) -> Context:
        return filled_tensors(byte, most, mark_unwritten if byte and self.kind != "cuda" else None)

    def strided(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        confine(view := super().strided(flat, shape, strides, offset))
        return view

    def launching(self, launches: Launches) -> Context:
        from ampcheck._triton.launchers import replaced_launchers

        if self.kind == EMULATED:
            launches.memory_at = memory_at
        return replaced_launchers(launches, self._tuned, self._lowering)

    @functools.cached_property
    def _lowering(self) -> Any:
        if self.kind == "cuda":
            return None
        from ampcheck._triton.lowering import Lowering
        from ampcheck._triton.virtual import DeviceLowering

        return DeviceLowering() if self.kind == EMULATED else Lowering()
