"""Follows each inf and NaN from the op that made it, and decides which are findings.

An overflow counts even if it ends in a number, since `rsqrt(inf)` is a wrong answer. The others
count unless the script drops them, as `where(x > 0, log(x), 0)` and a masked softmax do.
"""

import math
import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._formats import SPELLINGS
from ampcheck._ranges.calls import Call
from ampcheck._ranges.masks import Sides
from ampcheck._ranges.record import Cause, Fault, Pass, Record, Site
from ampcheck._ranges.rerun import rerun
from ampcheck._ranges.tensors import Extremes, computable, extremes, is_narrow
from ampcheck._torch.tensors import name_of

_HAS_POLE = re.compile("div|log|sqrt|reciprocal")
_OUTGROWS_FLOAT64 = re.compile("exp|sinh|cosh|prod")
_KEEPS_ORDER = ("_to_copy", "argmax", "argmin")
_MOST_SKIPS = 10  # a GradScaler that ends on so many has lost its way


@dataclass
class Source:
    """A fault, and what has become of its values."""

    fault: Fault
    is_mask: bool = False
    is_discarded: bool = False
    has_done_harm: bool = False  # it reached the loss, a gradient or a weight

    @property
    def is_meant(self) -> bool:
        return self.is_mask or self.fault.cause is Cause.WRITTEN

    @property
    def is_certain(self) -> bool:
        return self.has_done_harm or (self.fault.cause is Cause.OVERFLOW and not self.is_mask)

    @property
    def is_finding(self) -> bool:
        return self.is_certain or not (self.is_discarded or self.fault.cause is Cause.WRITTEN)

    @property
    def key(self) -> tuple[Site, Cause, bool]:
        return self.fault.site, self.fault.cause, self.is_mask


class Faults:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._carried: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
        # One for each place in the code, however often it runs.
        self._sources: dict[Any, Source] = {}
        self._this_step: dict[Any, Source] = {}  # a GradScaler may yet skip these
        self._last_skipped: list[Source] = []

    def note_finite(self, call: Call, results: list[Any]) -> None:
        """Notes a call with finite results, which has dropped any inf or NaN that it was given."""
        if not self._carried:
            return
        for x in call.inputs:
            source = self._carried.get(x.untyped_storage())
            if source and not source.is_certain and _may_hold_fault(call.values_of(x)):
                source.is_discarded = True
        for x in results:
            if x.nbytes == x.untyped_storage().nbytes():
                self._carried.pop(x.untyped_storage(), None)

    def note_integers(self, call: Call) -> None:
        """Notes a call with no float result. An argmax or a bucket may drop the inf of log(0)."""
        is_order = self._carried and call.op.name in _KEEPS_ORDER
        if is_order and not any(extremes(x).has_nan for x in call.inputs):
            self.note_finite(call, [])

    def find_clipped(self, call: Call, site: Site, index: int, result: Any) -> float | None:
        """The true magnitude, if a format without inf has stored its largest value instead."""
        wide, dtype = rerun(call, torch.float32), name_of(result.dtype)
        magnitude = extremes(wide[index]).largest if wide else 0.0
        if not (math.isfinite(magnitude) and math.isinf(SPELLINGS[dtype].nearest(magnitude))):
            return None
        fault = Fault(self._record.ops, site, Cause.OVERFLOW, dtype, magnitude=magnitude)
        self._register(Source(fault))
        return magnitude

    def inherited(self, call: Call, site: Site) -> Source | None:
        """The worst source among the call's inputs."""
        found = filter(None, (self.source_of(x, site, call.values_of(x)) for x in call.inputs))
        return min(found, key=lambda s: (not s.is_certain, s.is_meant, s.fault.order), default=None)

    def source_of(self, x: Any, site: Site, values: Any) -> Source | None:
        """The source of an inf or NaN in `x`, if any. `values` is None if they are overwritten."""
        known = self._carried.get(x.untyped_storage())
        if values is None:
            return known
        span = extremes(values)
        if span.is_finite:
            return None
        if not known:
            # In torch.tensor([math.inf, ...]). A narrow one may as well have been too large.
            is_plain = x.numel() == 1 or not (span.has_nan or is_narrow(x.dtype))
            is_literal = site.op == "lift_fresh" and is_plain
            is_mask = span.high < math.inf and not site.is_scaled
            cause = Cause.WRITTEN if is_literal or is_mask else Cause.UNSEEN
            fault = Fault(self._record.ops, site, cause, name_of(x.dtype), span.has_nan)
            known = self._carried[x.untyped_storage()] = self._register(Source(fault))
        return known

    def trace(
        self, call: Call, site: Site, index: int, result: Any, span: Extremes, sides: Sides
    ) -> tuple[Source, Fault | None]:
        """The source of a result that is not finite, and the fault if this call made it."""
        source = self.inherited(call, site)
        ends = ((-1, span.low), (1, span.high))
        is_mask = not span.has_nan and all(
            math.isfinite(x) for side, x in ends if side not in sides
        )
        own = None
        if not (source and (source.is_certain or is_mask)):
            own = self._own_fault(call, site, index, result, span, source)
        if own:
            # Models keep a -1e9 among their buffers, and `half()` casts it even if it is unused.
            is_buffer = is_mask and result.numel() == 1
            source = self._register(Source(own, is_mask, is_discarded=is_buffer))
        assert source
        # A mask has served once it is used. Anything else is judged by what last became of it.
        source.is_discarded &= source.is_mask
        self._carried[result.untyped_storage()] = source
        return source, own

    def _own_fault(
        self, call: Call, site: Site, index: int, result: Any, span: Extremes, given: Source | None
    ) -> Fault | None:
        def fault(cause: Cause, magnitude: float | None = None) -> Fault:
            dtype = name_of(result.dtype)
            return Fault(self._record.ops, site, cause, dtype, span.has_nan, magnitude)

        magnitude = _true_magnitude(call, index, result)
        if magnitude:
            return fault(Cause.OVERFLOW, magnitude)
        if given:
            is_new_nan = given.is_meant and span.has_nan and not given.fault.is_nan
            return fault(Cause.UNDEFINED) if is_new_nan else None
        if asked := [each for each in call.scalars if not math.isfinite(each)]:
            is_as_asked = span.has_nan == any(map(math.isnan, asked))
            return fault(Cause.WRITTEN if is_as_asked else Cause.UNDEFINED)
        if magnitude is None:  # there was no second run to ask
            return fault(Cause.UNDEFINED if _HAS_POLE.search(site.op) else Cause.OVERFLOW)
        is_growth = _OUTGROWS_FLOAT64.search(site.op) and not span.has_nan
        return fault(Cause.OVERFLOW if is_growth else Cause.UNDEFINED)

    def _register(self, source: Source) -> Source:
        fault = source.fault
        may_be_probing = fault.is_curable or (fault.site.is_scaled and fault.cause is Cause.UNSEEN)
        return (self._this_step if may_be_probing else self._sources).setdefault(source.key, source)

    def note_harm(self, source: Source, to_weight: bool = False) -> None:
        source.has_done_harm = True
        if to_weight:  # so the step was not skipped, whatever the GradScaler found
            self._keep([source])

    def end_step(self, is_skipped: bool) -> None:
        sources, self._this_step = list(self._this_step.values()), {}
        if is_skipped:
            self._last_skipped = sources
        else:
            self._keep(sources)

    def _keep(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if source.key not in self._sources or not self._sources[source.key].is_finding:
                self._sources[source.key] = source

    def finish(self) -> None:
        self.end_step(is_skipped=False)
        scaler = self._record.scaler
        if scaler and scaler.skipped_last >= min(scaler.steps, _MOST_SKIPS):
            self._keep(self._last_skipped)
        sources = sorted(self._sources.values(), key=lambda each: each.fault.order)
        self._record.faults = [each.fault for each in sources if each.is_finding]
        self._record.discarded = [
            each.fault
            for each in sources
            if not (each.is_finding or each.is_meant or each.fault.site.pass_ is Pass.BACKWARD)
        ]


def _may_hold_fault(values: Any) -> bool:
    return values is None or not extremes(values).is_finite


def _true_magnitude(call: Call, index: int, result: Any) -> float | None:
    """The largest finite true value among the elements that came out inf or NaN.

    It is 0 if they have none, and None if the call cannot be run again.
    """
    not_finite, magnitude = ~computable(result).isfinite(), None
    for dtype in [torch.float32, torch.float64] if is_narrow(result.dtype) else [torch.float64]:
        wide = rerun(call, dtype)
        if wide and wide[index].dtype == dtype and wide[index].shape == result.shape:
            values = wide[index].where(not_finite, 0)
            magnitude = extremes(values.nan_to_num(0, 0, 0)).largest
            if extremes(values).is_finite:
                break
    return magnitude
