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

from ampcheck._formats import SPELLINGS, Format
from ampcheck._ranges.calls import Call, Result
from ampcheck._ranges.record import Cause, Fault, Pass, Record, Scaler, Site
from ampcheck._ranges.rerun import rerun
from ampcheck._ranges.tensors import Extremes, computable, extremes, has_floats, is_narrow
from ampcheck._torch.tensors import name_of

_HAS_POLE = re.compile("div|log|sqrt|reciprocal")
_OUTGROWS_FLOAT64 = re.compile("exp|sinh|cosh|prod")
_KEEPS_ORDER = ("_to_copy", "argmax", "argmin")
_MOST_SKIPS = 10  # a GradScaler that ends on so many has lost its way
# The argument that must not be zero.
_POLES = dict.fromkeys(["log", "log2", "log10", "reciprocal", "rsqrt"], "self") | {"div": "other"}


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
        self._found_inf: bool | None = None  # None until this step's gradients are checked

    def note_finite(self, call: Call, results: list[Any]) -> None:
        """Notes a call with finite results, which has dropped any inf or NaN that it was given."""
        if not self._carried:
            return
        for x in call.inputs:
            source, values = self._carried.get(x.untyped_storage()), call.values_of(x)
            if source and not source.is_certain:
                source.is_discarded |= values is None or not extremes(values).is_finite
        for x in results:
            if x.nbytes == x.untyped_storage().nbytes():
                self._carried.pop(x.untyped_storage(), None)

    def note_integers(self, call: Call) -> None:
        """Notes a call with no float result. An argmax or a bucket may drop the inf of log(0)."""
        is_order = self._carried and call.op.name in _KEEPS_ORDER
        if is_order and not any(extremes(x).has_nan for x in call.inputs):
            self.note_finite(call, [])

    def find_clipped(self, call: Call, result: Result) -> None:
        """Notes an overflow, if a format without inf has stored its largest value instead."""
        wide, dtype = rerun(call, torch.float32), name_of(result.x.dtype)
        magnitude = extremes(wide[result.index]).largest if wide else 0.0
        if math.isfinite(magnitude) and math.isinf(SPELLINGS[dtype].nearest(magnitude)):
            fault = Fault(self._record.ops, call.site, Cause.OVERFLOW, dtype, magnitude=magnitude)
            self._register(Source(fault))
            result.overflow = magnitude

    def inherited(self, call: Call) -> Source | None:
        """The worst source among the call's inputs."""
        found = filter(None, (self.source_of(x, call.site, call.values_of(x)) for x in call.inputs))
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

    def trace(self, call: Call, result: Result) -> Source:
        """The source of a result that is not finite."""
        source, x, span = self.inherited(call), result.x, result.span
        unmasked = (
            end for side, end in zip((-1, 1), span, strict=True) if side not in result.sides
        )
        is_mask = not span.has_nan and all(map(math.isfinite, unmasked))
        may_be_new = not (source and (source.is_certain or is_mask))
        magnitude = _true_magnitude(call, result) if may_be_new else None
        if may_be_new and (cause := _own_cause(call, span, magnitude, source)):
            dtype, known = name_of(x.dtype), magnitude or None
            own = Fault(self._record.ops, call.site, cause, dtype, span.has_nan, known)
            # Models keep a -1e9 among their buffers, and `half()` casts it even if it is unused.
            source = self._register(Source(own, is_mask, is_discarded=is_mask and x.numel() == 1))
            if cause is Cause.OVERFLOW and not is_mask:
                result.overflow = magnitude or 0.0
        assert source
        # A mask has served once it is used. Anything else is judged by what last became of it.
        source.is_discarded &= source.is_mask
        self._carried[x.untyped_storage()] = source
        return source

    def _register(self, source: Source) -> Source:
        fault = source.fault
        may_be_probing = fault.is_curable or (fault.site.is_scaled and fault.cause is Cause.UNSEEN)
        return (self._this_step if may_be_probing else self._sources).setdefault(source.key, source)

    def note_harm(self, source: Source, to_weight: bool = False) -> None:
        source.has_done_harm = True
        if to_weight:  # so the step was not skipped, whatever the GradScaler found
            self._keep([source])

    def note_scale(self, scale: float) -> None:
        """Notes a GradScaler's product with its scale, which starts a step."""
        self._end_step()
        if 0 < scale < math.inf:  # a scaler that skips every step ends at zero
            self._record.scaler = self._record.scaler or Scaler(scale, scale)
            self._record.scaler.scale = scale

    def note_check(self, call: Call) -> None:
        """Notes a GradScaler's check for inf. A step has one per optimizer, device and dtype."""
        self._found_inf = self._found_inf or bool(call.arguments["found_inf"])

    def _end_step(self) -> None:
        scaler, is_skipped, self._found_inf = self._record.scaler, self._found_inf, None
        if scaler and is_skipped is not None:
            scaler.steps += 1
            scaler.skipped += is_skipped
            scaler.skipped_last = scaler.skipped_last + 1 if is_skipped else 0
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
        self._end_step()
        self._keep(self._this_step.values())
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


def _own_cause(
    call: Call, span: Extremes, magnitude: float | None, given: Source | None
) -> Cause | None:
    """How the call made its inf or NaN. None if it only passes on what it was `given`."""
    if magnitude:
        return Cause.OVERFLOW
    if given:
        is_new_nan = given.is_meant and span.has_nan and not given.fault.is_nan
        return Cause.UNDEFINED if is_new_nan else None
    if asked := [each for each in call.scalars if not math.isfinite(each)]:
        return Cause.WRITTEN if span.has_nan == any(map(math.isnan, asked)) else Cause.UNDEFINED
    if magnitude is None:  # there was no second run to ask
        return Cause.UNDEFINED if _HAS_POLE.search(call.op.name) else Cause.OVERFLOW
    is_growth = _OUTGROWS_FLOAT64.search(call.op.name) and not span.has_nan
    return Cause.OVERFLOW if is_growth else Cause.UNDEFINED


def _true_magnitude(call: Call, result: Result) -> float | None:
    """The largest finite true value among the elements that came out inf or NaN.

    It is 0 if they have none, and None if the call cannot be run again.
    """
    x, index, magnitude = result.x, result.index, None
    for dtype in [torch.float32, torch.float64] if is_narrow(x.dtype) else [torch.float64]:
        wide = rerun(call, dtype)
        if wide and wide[index].dtype == dtype and wide[index].shape == x.shape:
            values = wide[index].where(~computable(x).isfinite(), 0)
            magnitude = extremes(values.nan_to_num(0, 0, 0)).largest
            if extremes(values).is_finite:
                break
    return magnitude


class Prediction:
    """Notices the ops that would give inf or NaN in a narrower format than their own."""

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

    def check_pole(self, call: Call) -> None:
        """Notes a divisor that would be zero in the target format, as an eps of 1e-12 in fp16."""
        x = call.arguments.get(_POLES.get(call.op.name.removesuffix("_"), ""))
        if self._floor and isinstance(x, torch.Tensor) and has_floats(x):
            magnitudes = computable(x).abs()
            lost = magnitudes[(magnitudes > 0) & (magnitudes <= self._floor)]
            if lost.numel():
                self._note(call.site, Cause.UNDERFLOW, x, lost.min().item())

    def _note(self, site: Site, cause: Cause, x: Any, magnitude: float) -> None:
        dtype = name_of(x.dtype)
        fault = Fault(self._record.ops, site, cause, dtype, magnitude=magnitude, is_predicted=True)
        self._record.predicted.setdefault((site, dtype), fault)
