"""Notices the ops that would give inf or NaN in a narrower format than their own."""

import math
from typing import Any

import torch

from ampcheck._formats import Format
from ampcheck._ranges.calls import Call
from ampcheck._ranges.record import Cause, Fault, Pass, Record, Site
from ampcheck._ranges.tensors import computable, has_floats
from ampcheck._torch.tensors import name_of

# The argument that must not be zero.
_POLES = dict.fromkeys(["log", "log2", "log10", "reciprocal", "rsqrt"], "self") | {"div": "other"}


class Prediction:
    def __init__(self, record: Record, target: Format | None) -> None:
        self._record = record
        self.limit = target.overflow_edge if target else math.inf
        self._floor = target.smallest / 2 if target else 0.0
        self._has_lost_gradient = False

    def check_result(self, site: Site, x: Any, largest: float) -> bool:
        """Whether the result would overflow in the target format, which is then noted."""
        is_over = self.limit <= largest and self.limit < torch.finfo(x.dtype).max
        # The optimizer would only pass on the inf of a gradient that has overflowed.
        if is_over and not (site.pass_ is Pass.OPTIMIZER and self._has_lost_gradient):
            self._note(site, Cause.OVERFLOW, x, largest)
            self._has_lost_gradient |= site.is_scaled
        return bool(is_over)

    def check_pole(self, call: Call, site: Site) -> None:
        """Notes a divisor that would be zero in the target format, as an eps of 1e-12 in fp16."""
        x = call.arguments.get(_POLES.get(call.op.name.removesuffix("_"), ""))
        if self._floor and isinstance(x, torch.Tensor) and has_floats(x):
            magnitudes = computable(x).abs()
            lost = magnitudes[(magnitudes > 0) & (magnitudes <= self._floor)]
            if lost.numel():
                self._note(site, Cause.UNDERFLOW, x, lost.min().item())

    def _note(self, site: Site, cause: Cause, x: Any, magnitude: float) -> None:
        dtype = name_of(x.dtype)
        fault = Fault(self._record.ops, site, cause, dtype, magnitude=magnitude, is_predicted=True)
        self._record.predicted.setdefault((site, dtype), fault)
