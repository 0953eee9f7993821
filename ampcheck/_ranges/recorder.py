"""Measures the results of each op, and files them under the op's module and pass."""

import math
import re
from collections import Counter
from typing import Any

import torch

from ampcheck._formats import SPELLINGS, Format
from ampcheck._ranges import masks
from ampcheck._ranges.calls import Call, Result
from ampcheck._ranges.faults import Faults, Prediction
from ampcheck._ranges.record import Key, Pass, Record, Site
from ampcheck._ranges.rerun import WideCopies, rerun, rerun_sample
from ampcheck._ranges.saturation import Saturation
from ampcheck._ranges.sites import Sites, Unscaled
from ampcheck._ranges.tensors import extremes, has_floats, is_narrow, is_readable, sampled, to_numpy
from ampcheck._torch import autograd
from ampcheck._torch.autograd import accumulating_parameter, frames
from ampcheck._torch.tensors import name_of

# Histograms are made of the first calls at a site, and then of one in a few. The period is a
# prime, so that it does not fall in with a loop of the script's.
_FIRST, _PERIOD = 4, 7
# How much of what an in-place op overwrites is copied, to learn a magnitude if it overflows.
_KEPT_ELEMENTS = {Pass.FORWARD: 2**22, Pass.OPTIMIZER: 2**16, Pass.BACKWARD: math.inf}
_READS_NUMBER = ("_local_scalar_dense", "item")
# Weight decay's product and a copy from master weights are no steps of their own.
_STEPS = re.compile(r"(_foreach_)?(add|sub|addcdiv|addcmul)_|_fused_.*")
# A GradScaler is known by its own ops: the check for inf, and the product with the scale.
_CHECK = "_amp_foreach_non_finite_check_and_unscale_"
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


class Recorder:
    def __init__(self, record: Record, target: Format | None) -> None:
        self.record, self._target = record, target
        self._sites, self._masks, self._wide = Sites(), masks.Masks(), WideCopies()
        self._faults, self._prediction = Faults(record), Prediction(record, target)
        self._unscaled = Unscaled()
        self._saturation = Saturation(self._prediction.limit)
        self._calls: Counter[Site] = Counter()
        self._in_backward = False

    def finish(self) -> None:
        self._faults.finish()
        self.record.saturated = self._saturation.harmless()

    def view(self, call: Call) -> None:
        """Notes a view. It has no new values, but a backward, and a `grad` is stored as one."""
        if self._sites.has_new_node():
            self._sites.current(call)
        if call.op.name == "detach" and accumulating_parameter() is not None and call.inputs:
            site = self._sites.current(call)._replace(is_scaled=True)
            self._note_gradient(call.inputs[0], site)

    def before(self, call: Call) -> None:
        site = call.site = self._sites.current(call)
        in_backward = autograd.in_backward()
        self.record.backward_passes += in_backward and not self._in_backward
        self._in_backward = in_backward
        for module, parameter in self._sites.take_new_parameters():
            self._count_parameter(parameter, site._replace(module=module))
        if site.pass_ is Pass.BACKWARD:  # whole passes, since a wide copy needs the last op's
            call.site = site._replace(is_scaled=not self._unscaled.feed(call))
            call.weight = _weight(self.record.backward_passes - 1)
        else:
            call.weight = _weight(self._calls[site])
            self._calls[site] += 1
            self._follow_loss(call)
        if site.pass_ is Pass.FORWARD:
            self._prediction.check_pole(call)
        if call.written and all(map(is_readable, call.written)):
            call.keep_inputs(_KEPT_ELEMENTS[site.pass_])
            if site.pass_ is Pass.OPTIMIZER and call.weight and call.op.name != _CHECK:
                self._look_ahead(call)

    def _follow_loss(self, call: Call) -> None:
        """Notices the ops that scale a loss, start its backward or read it out."""
        site = call.site
        if site.op == "mul" and not site.module and _is_called_by(_SCALE):
            call.site = site._replace(is_scaled=True)
            self._faults.note_scale(call.read[1].item())
        elif site.op == "ones_like" and _is_called_by(autograd.FIRST_GRADIENT):
            call.site = site._replace(is_scaled=True)
            if has_floats(loss := call.arguments["self"]):
                if source := self._faults.source_of(loss, site, loss):
                    self._faults.note_harm(source)
                else:  # a larger scale must not overflow the loss itself
                    self._count(loss, extremes(loss).largest, call.site, 0)
        elif site.op in _READS_NUMBER and call.inputs:
            source = self._faults.inherited(call)
            if source and not source.is_meant:
                self._faults.note_harm(source)

    def _look_ahead(self, call: Call) -> None:
        """Runs an optimizer's op on a sample first, since its tensors are too large to copy."""
        call.samples = rerun_sample(call) if all(map(has_floats, call.written)) else None
        if not (call.samples and _STEPS.fullmatch(call.op.name)):
            return
        for x, after in zip(call.written, call.samples, strict=True):
            module, dtype = self._sites.owner_of(x), name_of(x.dtype)
            fmt = self._target or SPELLINGS.get(dtype)
            if module is not None and fmt:
                updates = self.record.updates[Key(module, Pass.OPTIMIZER, dtype)]
                weight = call.weight * x.numel() / after.numel()
                updates.add(to_numpy(sampled(x)), to_numpy(after), fmt, weight)

    def after(self, call: Call, returned: Any) -> None:
        if call.op.name == _CHECK:
            self._faults.note_check(call)
            self._wide.drop(call.written)
            return
        site, results = call.site, self._measured(call, returned)
        tensors = [each.x for each in results]
        is_carried = self._saturation.follow(call, tensors)
        if not results:
            self._faults.note_integers(call)
            return
        self.record.ops += 1
        self._unscaled.note(tensors, site.is_scaled)
        is_forward = site.pass_ is Pass.FORWARD and not site.is_scaled
        for result in results:
            if not result.span.largest < masks.HUGE:
                result.sides = self._masks.of_result(call, result.x, is_forward)
        self._trace_faults(call, results)
        has_overflowed = any(each.overflow is not None for each in results)
        wide = self._true_results(call, results, has_overflowed)
        for result in results:
            x, index = result.x, result.index
            values, span = (wide[index], extremes(wide[index])) if wide else (x, result.span)
            if result.sides or not span.is_finite:
                span = extremes(values := masks.stripped(values, result.sides))
            sample = call.samples[index] if call.samples else values
            largest = max(span.largest, result.overflow or 0)
            self._count(x, largest, site, call.weight, sample)
            if not (is_carried or _stays_wide(x, site)):
                has_overflowed |= self._prediction.check_result(site, x, largest)
            if call.op.is_product:
                self.record.products[name_of(x.dtype)] += 1
            if site.pass_ is Pass.BACKWARD and accumulating_parameter() is not None:
                self._note_gradient(x, site)
        if has_overflowed and is_forward:
            self._saturation.start(call, tensors)

    def _measured(self, call: Call, returned: Any) -> list[Result]:
        tensors = call.results(returned)
        if any(x.is_complex() or not is_readable(x) for x in tensors):
            self.record.notes.add(_UNREADABLE)
        return [Result(index, x, extremes(x)) for index, x in enumerate(tensors) if has_floats(x)]

    def _trace_faults(self, call: Call, results: list[Result]) -> None:
        if all(each.span.is_finite for each in results):
            self._faults.note_finite(call, [each.x for each in results])
        for result in results:
            x = result.x
            if not result.span.is_finite:
                source = self._faults.trace(call, result)
                if call.site.pass_ is Pass.OPTIMIZER and self._sites.owner_of(x) is not None:
                    self._faults.note_harm(source, to_weight=True)
            elif x.element_size() == 1 and result.span.largest == torch.finfo(x.dtype).max:
                self._faults.find_clipped(call, result)

    def _true_results(self, call: Call, results: list[Result], has_overflowed: bool) -> Any:
        """The results in fp32, where the op's own may have lost values that count, or None."""
        wide, narrow = None, [each.x for each in results if is_narrow(each.x.dtype)]
        if call.site.pass_ is not Pass.BACKWARD:
            # A result without zeros has lost nothing.
            is_wanted = call.weight and not call.samples and narrow and call.inputs
            if is_wanted and (has_overflowed or any(0 in to_numpy(sampled(x)) for x in narrow)):
                wide = rerun(call, torch.float32)
        elif (narrow and (call.weight or has_overflowed)) or self._wide.touch(call):
            if wide := self._wide.follow(call):
                for result in results:
                    self._wide.keep(result.x, wide[result.index])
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
