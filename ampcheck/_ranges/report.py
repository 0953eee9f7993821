"""Judges a record against a format. The terminal, the JSON and the page all show one `Report`."""

import math
from collections import defaultdict
from dataclasses import replace

from ampcheck._formats import FP32, SPELLINGS, Format
from ampcheck._ranges.histogram import Histogram, Window, window_of
from ampcheck._ranges.record import Cause, Fault, Pass, Record
from ampcheck._results.review import Exit
from ampcheck._script.signals import SIGNALLED


class Row:
    def __init__(self, module: str, pass_: Pass, histogram: Histogram, fmt: Format) -> None:
        self.module, self.pass_, self.histogram = module, pass_, histogram
        self.lost, self.subnormal = histogram.lost(fmt), histogram.subnormal(fmt)
        largest = histogram.largest
        # In bits. It is negative if the largest value does not fit.
        self.headroom = math.log2(fmt.largest) - math.log2(largest) if largest else math.inf
        self.overflows = math.isinf(fmt.nearest(largest))


class Report:
    """Its rows and its faults are in the order of execution."""

    def __init__(self, record: Record, target: Format | None, script_status: int) -> None:
        self.record, self.script_status = record, script_status
        self.is_complete = not (script_status or record.has_failed or record.gaps)
        own = _own_dtype(record)
        self.fmt = target or SPELLINGS.get(own, FP32)
        dtypes = dict.fromkeys(key.dtype for key in record.histograms)
        # What a script keeps wider than its products, it would keep so after a port too.
        self.judged = [each for each in dtypes if _bits(each) == _bits(own)]
        if not target or target.numpy_name == own:
            self.judged = [each for each in self.judged if each == own]
        self.is_prediction = bool(target and self.judged and SPELLINGS.get(own) is not target)
        self.updates = {k.module: x for k, x in record.updates.items() if k.dtype in self.judged}
        self.faults, self.harmless = self._faults()
        self.incurable = [fault for fault in self.faults if not fault.is_curable]
        histograms = {
            key: histogram.times(record.growth) if key.is_scaled else histogram
            for key, histogram in record.histograms.items()
            if key.dtype in self.judged
        }
        merged: dict[tuple[str, Pass], Histogram] = defaultdict(Histogram)
        for key, histogram in histograms.items():
            merged[key.module, key.pass_] += histogram
        self.rows = [Row(*key, histogram, self.fmt) for key, histogram in merged.items()]
        self.window = self._window([x for key, x in histograms.items() if key.is_scaled])
        can_scale = self.window and self.window.is_open and not self.incurable
        self.scale_by = self.window if can_scale else None
        in_optimizer = (row.histogram for row in self.rows if row.pass_ is Pass.OPTIMIZER)
        self.lost_in_optimizer = sum(in_optimizer, Histogram()).lost(self.fmt)

    def _faults(self) -> tuple[list[Fault], list[Fault]]:
        """The findings, and the faults that were discarded or ended in a saturated function."""
        record = self.record
        predicted = [
            replace(fault, dtype=self.fmt.name)
            for fault in record.predicted.values()
            if fault.dtype in self.judged
            if not (fault.is_curable and record.scaler)  # it would skip those steps
        ]
        faults = sorted(record.faults + predicted, key=lambda fault: fault.order)
        saturated = [f for f in faults if f.cause is Cause.OVERFLOW and f.site in record.saturated]
        return [fault for fault in faults if fault not in saturated], saturated + record.discarded

    def _window(self, gradients: list[Histogram]) -> Window | None:
        record = self.record
        leaves = record.leaves.times(record.growth)
        window = window_of(gradients, leaves, self.fmt) if record.backward_passes else None
        if window and not record.scaler and any(fault.is_curable for fault in self.faults):
            return Window(window.min, min(window.max, 0.5))  # even if the magnitude is not known
        return window

    @property
    def lost_updates(self) -> float | None:
        wanted = sum(each.wanted for each in self.updates.values())
        return sum(each.lost for each in self.updates.values()) / wanted if wanted else None

    @property
    def exit_code(self) -> int:
        if self.script_status in SIGNALLED:
            return self.script_status
        if self.faults:
            return Exit.FINDINGS
        return Exit.OK if self.record.ops and self.is_complete else Exit.NOT_MEASURED


def _own_dtype(record: Record) -> str:
    """The narrowest dtype of the script's matrix products, or else of any of its tensors."""
    dtypes = [each for each, _ in record.products.most_common()]
    return min(
        dtypes or [key.dtype for key in record.histograms], key=_bits, default=FP32.numpy_name
    )


def _bits(dtype: str) -> int:
    return SPELLINGS[dtype].bits if dtype in SPELLINGS else 64
