"""Follows a GradScaler by its own ops: the product with the scale, and the check for inf."""

import math

from ampcheck._ranges.calls import Call
from ampcheck._ranges.faults import Faults
from ampcheck._ranges.record import Record, Scaler

CHECK = "_amp_foreach_non_finite_check_and_unscale_"


class Scaling:
    def __init__(self, record: Record, faults: Faults) -> None:
        self._record, self._faults = record, faults
        self._found_inf: bool | None = None  # None until this step's gradients are checked

    @property
    def growth(self) -> float:
        """The scale now, over the first one."""
        scaler = self._record.scaler
        return scaler.scale / scaler.first_scale if scaler else 1.0

    def note_scale(self, scale: float) -> None:
        self.end_step()
        if 0 < scale < math.inf:  # a scaler that skips every step ends at zero
            self._record.scaler = self._record.scaler or Scaler(scale, scale)
            self._record.scaler.scale = scale

    def note_check(self, call: Call) -> None:
        """There is one for each optimizer, device and dtype."""
        self._found_inf = self._found_inf or bool(call.arguments["found_inf"])

    def end_step(self) -> None:
        scaler, is_skipped = self._record.scaler, self._found_inf
        if scaler and is_skipped is not None:
            scaler.steps += 1
            scaler.skipped += is_skipped
            scaler.skipped_last = scaler.skipped_last + 1 if is_skipped else 0
            self._faults.end_step(is_skipped)
        self._found_inf = None
