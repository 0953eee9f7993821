"""The reference and its tight budget in float64 on a GPU, through CuPy.

The budgets behind a `warn` are seldom needed, and stay on the host.
"""

import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._errors import described
from ampcheck._oracle.bounds import Bounds
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Estimate, Reference, Shortcut


class Device:
    """The GPU is also what is being audited, so each op's first block is checked on the host."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy, self.index = cupy, index
        self._trusted: dict[str, bool] = {}
        self._checking = threading.Lock()

    def serving(self, block: Reference) -> Reference:
        there, name = _OnDevice(**block.fields(), device=self, plain=block), block.op.name
        with self._checking:
            if name not in self._trusted:
                self._trusted[name] = True
                if not all(map(_agree, there.tight.values(), block.tight.values())):
                    self.distrust(name, "It disagrees with the CPU.")
        return there if self._trusted[name] else block

    def distrust(self, op: str, why: str) -> None:
        if self._trusted[op]:
            self._trusted[op] = False
            print(f"The reference of {op} runs on the CPU, not the GPU. {why}", file=sys.stderr)


@dataclass(frozen=True)
class _OnDevice(Shortcut):
    device: Device = field(kw_only=True)

    @lazy
    def _tight_bounds(self) -> Bounds:
        return Bounds(xp=self.device.cupy)

    @lazy
    def tight(self) -> dict[str, Estimate]:
        try:
            with self.device.cupy.cuda.Device(self.device.index):  # it is a setting of the thread
                return self._estimates(self._tight_bounds)
        except Exception as error:  # most likely, the kernels have taken its memory
            self.device.distrust(self.op.name, described(error))
            vars(self)["_tight_bounds"] = self.plain._tight_bounds
            return self.plain.tight


def _agree(one: Estimate, other: Estimate) -> bool:
    """To a thousandth of the budget, which no verdict can feel."""
    with np.errstate(all="ignore"):
        gap = np.abs(one.value * 1.0 - other.value)
        same = (
            (one.value == other.value)
            | (gap <= other.error / 1000)
            | np.isnan(one.value * 1.0) & np.isnan(other.value * 1.0)
        )
    return bool(same.all()) and np.allclose(one.error, other.error, 1e-3, 0, equal_nan=True)
