"""Measures the results of each op, and files them under the op's module and pass."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._formats import SPELLINGS, Format
from ampcheck._ranges import masks, scaling, updates
from ampcheck._ranges.calls import Call
from ampcheck._ranges.faults import Faults
from ampcheck._ranges.prediction import Prediction
from ampcheck._ranges.record import Cause, Key, Pass, Record, Site
from ampcheck._ranges.rerun import rerun, rerun_sample
from ampcheck._ranges.saturation import Saturation
from ampcheck._ranges.sites import Sites
from ampcheck._ranges.tensors import (
    Extremes,
    extremes,
    has_floats,
    is_narrow,
    is_readable,
    sampled,
    to_numpy,
)
from ampcheck._ranges.wide_copies import WideCopies
from ampcheck._torch import autograd
from ampcheck._torch.autograd import accumulating_parameter, frames
from ampcheck._torch.tensors import name_of

# Histograms are made of the first calls at a site, and then of one in a few. The period is a
# prime, so that it does not fall in with a loop of the script's.
_FIRST, _PERIOD = 4, 7
# How much of what an in-place op overwrites is copied, to learn a magnitude if it overflows.
_KEPT_ELEMENTS = {Pass.FORWARD: 2**22, Pass.OPTIMIZER: 2**16, Pass.BACKWARD: math.inf}
_READS_NUMBER = ("_local_scalar_dense", "item")
_SCALE = torch.amp.GradScaler.scale.__code__
_UNREADABLE = "Sparse, nested, complex and subclassed tensors were not measured."
_NO_WIDE_COPY = (
    "A backward op could not be repeated in fp32, so the gradients after it are less sure. "
    "Run again at the scale that you choose."
)


def _weight(calls_before: int) -> int:
    """How many calls this one stands for in a histogram."""
    if calls_before < _FIRST:
        return 1
    return 0 if (calls_before - _FIRST + 1) % _PERIOD else _PERIOD


@dataclass
class Pending:
    """What is known before the op runs."""

    call: Call
    site: Site
    weight: int
    samples: list[Any] | None = None  # of the true results


class Recorder:
    def __init__(self, record: Record, target: Format | None) -> None:
        self.record, self._target = record, target
        self._sites, self._masks, self._wide = Sites(), masks.Masks(), WideCopies()
        self._faults = Faults(record)
        self._scaling = scaling.Scaling(record, self._faults)
        self._unscaled = scaling.Unscaled()
        self._prediction = Prediction(record, target)
        self._saturation = Saturation(self._prediction.limit)
        self._calls: Counter[Site] = Counter()
        self._in_backward = False

    def finish(self) -> None:
        self._scaling.end_step()
        self._faults.finish()
        self.record.saturated = self._saturation.harmless()

    def view(self, call: Call) -> None:
        """Notes a view. It has no new values, but a backward, and a `grad` is stored as one."""
        if self._sites.has_new_node():
            self._sites.current(call)
        if call.op.name == "detach" and accumulating_parameter() is not None and call.inputs:
            site = self._sites.current(call)._replace(is_scaled=True)
            self._note_gradient(call.inputs[0], site)

    def before(self, call: Call) -> Pending:
        site = self._sites.current(call)
        in_backward = autograd.in_backward()
        self.record.backward_passes += in_backward and not self._in_backward
        self._in_backward = in_backward
        for module, parameter in self._sites.take_new_parameters():
            self._count_parameter(parameter, site._replace(module=module))
        if site.pass_ is Pass.BACKWARD:  # whole passes, since a wide copy needs the last op's
            site = site._replace(is_scaled=not self._unscaled.feed(call))
            pending = Pending(call, site, _weight(self.record.backward_passes - 1))
        else:
            pending = Pending(call, site, _weight(self._calls[site]))
            self._calls[site] += 1
            self._follow_loss(pending)
        if site.pass_ is Pass.FORWARD:
            self._prediction.check_pole(call, site)
        if call.written and all(map(is_readable, call.written)):
            call.keep_inputs(_KEPT_ELEMENTS[site.pass_])
            if site.pass_ is Pass.OPTIMIZER and pending.weight and call.op.name != scaling.CHECK:
                self._look_ahead(pending)
        return pending

    def _follow_loss(self, pending: Pending) -> None:
        """Notices the ops that scale a loss, start its backward or read it out."""
        call, site = pending.call, pending.site
        if site.op == "mul" and not site.module and _is_called_by(_SCALE):
            self._scaling.note_scale(call.read[1].item())
            pending.site = site._replace(is_scaled=True)
        elif site.op == "ones_like" and _is_called_by(autograd.FIRST_GRADIENT):
            loss = call.arguments["self"]
            if has_floats(loss):
                if source := self._faults.source_of(loss, site, loss):
                    self._faults.note_harm(source)
                else:  # a larger scale must not overflow the loss itself
                    self._count(loss, extremes(loss).largest, site._replace(is_scaled=True), 0)
            pending.site = site._replace(is_scaled=True)
        elif site.op in _READS_NUMBER and call.inputs:
            source = self._faults.inherited(call, site)
            if source and not source.is_meant:
                self._faults.note_harm(source)

    def _look_ahead(self, pending: Pending) -> None:
        """Runs an optimizer's op on a sample first, since its tensors are too large to copy."""
        call = pending.call
        pending.samples = rerun_sample(call) if all(map(has_floats, call.written)) else None
        if not (pending.samples and updates.STEPS.fullmatch(call.op.name)):
            return
        for x, after in zip(call.written, pending.samples, strict=True):
            module, dtype = self._sites.owner_of(x), name_of(x.dtype)
            fmt = self._target or SPELLINGS.get(dtype)
            if module is not None and fmt:
                counts = self.record.updates[Key(module, Pass.OPTIMIZER, dtype)]
                updates.count(counts, x, after, fmt, pending.weight)

    def after(self, pending: Pending, returned: Any) -> None:
        call, site = pending.call, pending.site
        if call.op.name == scaling.CHECK:
            self._scaling.note_check(call)
            self._wide.drop(call.written)
            return
        results = self._measurable(call, returned)
        tensors = list(results.values())
        is_carried = self._saturation.follow(call, tensors)
        if not results:
            self._faults.note_integers(call)
            return
        self.record.ops += 1
        self._unscaled.note(tensors, site.is_scaled)
        spans = {index: extremes(x) for index, x in results.items()}
        is_forward = site.pass_ is Pass.FORWARD and not site.is_scaled
        sides = {
            index: self._masks.of_result(call, results[index], is_forward)
            for index, span in spans.items()
            if not span.largest < masks.HUGE
        }
        magnitudes = self._trace_faults(pending, results, spans, sides)
        has_overflowed = bool(magnitudes)
        wide = self._true_results(pending, results, has_overflowed)
        for index, x in results.items():
            values, span = (wide[index], extremes(wide[index])) if wide else (x, spans[index])
            if sides.get(index) or not span.is_finite:
                values = masks.stripped(values, sides.get(index, masks.NONE))
                span = extremes(values)
            sample = pending.samples[index] if pending.samples else values
            largest = max(span.largest, magnitudes.get(index, 0))
            self._count(x, largest, site, pending.weight, sample)
            if not (is_carried or _stays_wide(x, site)):
                has_overflowed |= self._prediction.check_result(site, x, largest)
            if call.op.is_product:
                self.record.products[name_of(x.dtype)] += 1
            if site.pass_ is Pass.BACKWARD and accumulating_parameter() is not None:
                self._note_gradient(x, site)
        if has_overflowed and is_forward:
            self._saturation.start(call, site, tensors)

    def _measurable(self, call: Call, returned: Any) -> dict[int, Any]:
        results = dict(enumerate(call.results(returned)))
        if any(x.is_complex() or not is_readable(x) for x in results.values()):
            self.record.notes.add(_UNREADABLE)
        return {index: x for index, x in results.items() if has_floats(x)}

    def _trace_faults(
        self,
        pending: Pending,
        results: dict[int, Any],
        spans: dict[int, Extremes],
        sides: dict[int, masks.Sides],
    ) -> dict[int, float]:
        """Returns the true magnitude of each result that overflowed in this call, or 0."""
        call, site, magnitudes = pending.call, pending.site, {}
        not_finite = [index for index, span in spans.items() if not span.is_finite]
        if not not_finite:
            self._faults.note_finite(call, list(results.values()))
        for index, x in results.items():
            is_at_end = x.element_size() == 1 and spans[index].largest == torch.finfo(x.dtype).max
            if is_at_end and (magnitude := self._faults.find_clipped(call, site, index, x)):
                magnitudes[index] = magnitude
        for index in not_finite:
            x = results[index]
            source, own = self._faults.trace(call, site, index, x, spans[index], sides[index])
            if own and own.cause is Cause.OVERFLOW and not source.is_mask:
                magnitudes[index] = own.magnitude or 0.0
            if site.pass_ is Pass.OPTIMIZER and self._sites.owner_of(x) is not None:
                self._faults.note_harm(source, to_weight=True)
        return magnitudes

    def _true_results(
        self, pending: Pending, results: dict[int, Any], has_overflowed: bool
    ) -> list[Any] | None:
        """The results in fp32, where the op's own may have lost values that count."""
        call, wide = pending.call, None
        narrow = [x for x in results.values() if is_narrow(x.dtype)]
        if pending.site.pass_ is not Pass.BACKWARD:
            # A result without zeros has lost nothing.
            is_wanted = pending.weight and not pending.samples and narrow and call.inputs
            if is_wanted and (has_overflowed or any(0 in to_numpy(sampled(x)) for x in narrow)):
                wide = rerun(call, torch.float32)
        elif (narrow and (pending.weight or has_overflowed)) or self._wide.touch(call):
            wide = self._wide.follow(call)
            if wide:
                for index, x in results.items():
                    self._wide.keep(x, wide[index])
                return wide
            self.record.notes.add(_NO_WIDE_COPY)
        self._wide.drop(call.written)
        return wide

    def _note_gradient(self, gradient: Any, site: Site) -> None:
        self._sites.note_gradient(accumulating_parameter(), gradient)
        if source := self._faults.source_of(gradient, site, gradient):
            self._faults.note_harm(source)
        if weight := _weight(self.record.backward_passes - 1):
            wide = self._wide.of(gradient)
            sample = to_numpy(sampled(gradient if wide is None else wide)) / self.record.growth
            self.record.leaves.add(sample, weight * gradient.numel() / sample.size)

    def _count_parameter(self, x: Any, site: Site) -> None:
        site = Site(site.module, "parameter", Pass.WEIGHTS, site.file, site.line)
        span = extremes(x)
        largest = (span if span.is_finite else extremes(masks.stripped(x, masks.NONE))).largest
        self._count(x, largest, site, 1, x)
        self._prediction.check_result(site, x, largest)
        self._unscaled.note([x], is_scaled=False)

    def _count(self, x: Any, largest: float, site: Site, weight: int, values: Any = None) -> None:
        """Adds `x` to its histogram. `values` are its true ones, or a sample of those."""
        if _stays_wide(x, site):
            return
        growth = self.record.growth if site.is_scaled else 1.0
        pass_ = Pass.BACKWARD if site.is_scaled else site.pass_
        histogram = self.record.histograms[
            Key(site.module, pass_, name_of(x.dtype), site.is_scaled)
        ]
        histogram.largest = max(histogram.largest, largest / growth)
        if weight:
            sample = to_numpy(sampled(values))
            histogram.add(sample / growth, weight * x.numel() / sample.size)


def _stays_wide(x: Any, site: Site) -> bool:
    """Whether a port would leave it in fp32, as the scaled loss and a GradScaler's numbers."""
    if site.module or x.numel() != 1 or x.element_size() <= 2:
        return False
    return site.is_scaled or any(each.f_code.co_filename == _SCALE.co_filename for each in frames())


def _is_called_by(code: Any) -> bool:
    return any(each.f_code is code for each in frames())
