"""Follows the loss scale: which tensors grow with it, and what a GradScaler does to it."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

from ampcheck._ranges.calls import Call
from ampcheck._ranges.faults import Faults
from ampcheck._ranges.record import Record, Scaler
from ampcheck._ranges.tensors import has_floats
from ampcheck._torch.autograd import backward_number, incoming_gradients
from ampcheck._torch.tensors import tensors_in

CHECK = "_amp_foreach_non_finite_check_and_unscale_"


class Unscaled:
    """The tensors that are known not to grow with the loss scale.

    Backward has such ops too. That of rsqrt cubes the forward result, and no scale changes that.
    """

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._task = -1

    def note(self, tensors: Iterable[Any], is_scaled: bool) -> None:
        for x in tensors:
            (self._storages.discard if is_scaled else self._storages.add)(x.untyped_storage())

    def feed(self, call: Call) -> bool:
        """Whether a call in backward reads only such tensors."""
        if self._task != (task := backward_number()):
            self._task = task
            self.note(filter(has_floats, tensors_in(incoming_gradients())), is_scaled=True)
        floats = [x for x in call.read if x.is_floating_point()]
        known = (has_floats(x) and x.untyped_storage() in self._storages for x in floats)
        return bool(floats) and all(known)


class Scaling:
    """Knows a GradScaler by its own ops: the product with the scale, and the check for inf."""

    def __init__(self, record: Record, faults: Faults) -> None:
        self._record, self._faults = record, faults
        self._found_inf: bool | None = None  # None until this step's gradients are checked

    def note_scale(self, scale: float) -> None:
        self.end_step()
        if 0 < scale < math.inf:  # a scaler that skips every step ends at zero
            self._record.scaler = self._record.scaler or Scaler(scale, scale)
            self._record.scaler.scale = scale

    def note_check(self, call: Call) -> None:
        """Notes a check for inf. A step has one for each optimizer, device and dtype."""
        self._found_inf = self._found_inf or bool(call.arguments["found_inf"])

    def end_step(self) -> None:
        scaler, is_skipped = self._record.scaler, self._found_inf
        if scaler and is_skipped is not None:
            scaler.steps += 1
            scaler.skipped += is_skipped
            scaler.skipped_last = scaler.skipped_last + 1 if is_skipped else 0
            self._faults.end_step(is_skipped)
        self._found_inf = None
