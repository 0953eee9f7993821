"""Judges a record against a format. The terminal, the JSON and the page all show one `Report`."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from ampcheck._formats import FP32, SPELLINGS, Format
from ampcheck._ranges.histogram import Histogram
from ampcheck._ranges.record import Cause, Fault, Key, Pass, Record, Scaler, Updates
from ampcheck._ranges.window import Window, window_of
from ampcheck._results.review import Exit

_SIGNALLED = (Exit.INTERRUPTED, 143)  # by Ctrl-C, and by SIGTERM


@dataclass(frozen=True)
class Row:
    module: str
    pass_: Pass
    histogram: Histogram
    headroom: float  # in bits; negative if the largest value does not fit
    lost: float
    subnormal: float
    overflows: bool


@dataclass(frozen=True)
class Report:
    fmt: Format
    judged: list[str]  # the dtypes of the tensors in the rows
    is_prediction: bool
    script_status: int
    ops: int
    backward_passes: int
    rows: list[Row]  # in the order of execution
    faults: list[Fault]  # likewise
    harmless: list[Fault]  # their values were discarded, or ended in a saturated function
    window: Window | None  # of the gradients alone
    updates: dict[str, Updates]
    scaler: Scaler | None
    notes: list[str]
    has_failed: bool

    @property
    def incurable(self) -> list[Fault]:
        """The faults that no loss scale would prevent."""
        return [fault for fault in self.faults if not fault.is_curable]

    @property
    def scale_by(self) -> Window | None:
        return self.window if self.window and self.window.is_open and not self.incurable else None

    @property
    def lost_updates(self) -> float | None:
        wanted = sum(each.wanted for each in self.updates.values())
        return sum(each.lost for each in self.updates.values()) / wanted if wanted else None

    @property
    def lost_in_optimizer(self) -> float:
        histograms = (row.histogram for row in self.rows if row.pass_ is Pass.OPTIMIZER)
        return sum(histograms, Histogram()).lost(self.fmt)

    @property
    def is_complete(self) -> bool:
        return not (self.script_status or self.has_failed)

    @property
    def exit_code(self) -> int:
        if self.script_status in _SIGNALLED:
            return self.script_status
        if self.faults:
            return Exit.FINDINGS
        return Exit.OK if self.ops and self.is_complete else Exit.NOT_MEASURED


def report_of(record: Record, target: Format | None, script_status: int) -> Report:
    own = _own_dtype(record)
    fmt = target or SPELLINGS.get(own, FP32)
    dtypes = dict.fromkeys(key.dtype for key in record.histograms)
    # What a script keeps wider than its products, it would keep so after a port too.
    judged = [each for each in dtypes if _bits(each) == _bits(own)]
    if not target or target.numpy_name == own:
        judged = [each for each in judged if each == own]
    histograms = {
        key: histogram.times(record.growth) if key.is_scaled else histogram
        for key, histogram in record.histograms.items()
        if key.dtype in judged
    }
    predicted = [
        replace(fault, dtype=fmt.name)
        for fault in record.predicted.values()
        if fault.dtype in judged
        if not (fault.is_curable and record.scaler)  # it would skip those steps
    ]
    faults = sorted(record.faults + predicted, key=lambda fault: fault.order)
    saturated = [f for f in faults if f.cause is Cause.OVERFLOW and f.site in record.saturated]
    faults = [fault for fault in faults if fault not in saturated]
    gradients = [histogram for key, histogram in histograms.items() if key.is_scaled]
    leaves = record.leaves.times(record.growth)
    window = window_of(gradients, leaves, fmt) if record.backward_passes else None
    if window and not record.scaler and any(fault.is_curable for fault in faults):
        window = Window(window.min, min(window.max, 0.5))  # even if the magnitude is not known
    return Report(
        fmt,
        judged,
        is_prediction=bool(target and judged and SPELLINGS.get(own) is not target),
        script_status=script_status,
        ops=record.ops,
        backward_passes=record.backward_passes,
        rows=_rows(histograms, fmt),
        faults=faults,
        harmless=saturated + record.discarded,
        window=window,
        updates={key.module: x for key, x in record.updates.items() if key.dtype in judged},
        scaler=record.scaler,
        notes=sorted(record.notes),
        has_failed=record.has_failed,
    )


def _own_dtype(record: Record) -> str:
    """The narrowest dtype of the script's matrix products, or else of any of its tensors."""
    dtypes = [each for each, _ in record.products.most_common()]
    return min(
        dtypes or [key.dtype for key in record.histograms], key=_bits, default=FP32.numpy_name
    )


def _bits(dtype: str) -> int:
    return SPELLINGS[dtype].bits if dtype in SPELLINGS else 64


def _rows(histograms: dict[Key, Histogram], fmt: Format) -> list[Row]:
    merged: dict[tuple[str, Pass], Histogram] = defaultdict(Histogram)
    for key, histogram in histograms.items():
        merged[key.module, key.pass_] += histogram
    return [
        Row(
            *key,
            histogram,
            math.log2(fmt.largest) - math.log2(histogram.largest)
            if histogram.largest
            else math.inf,
            histogram.lost(fmt),
            histogram.subnormal(fmt),
            overflows=math.isinf(fmt.nearest(histogram.largest)),
        )
        for key, histogram in merged.items()
    ]
