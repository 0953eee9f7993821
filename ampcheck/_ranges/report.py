"""Judges a record against a format. The terminal, the JSON and the page all show one `Report`."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from ampcheck._formats import FP32, SPELLINGS, Format
from ampcheck._ranges.record import Cause, Fault, Pass, Record, Scaler, Updates
from ampcheck._ranges.tally import Tally
from ampcheck._ranges.window import Window, window_of
from ampcheck._results.review import Exit

_SIGNALLED = (Exit.INTERRUPTED, 143)  # by Ctrl-C, and by SIGTERM


@dataclass(frozen=True)
class Row:
    module: str
    pass_: Pass
    tally: Tally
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
    discarded: list[Fault]
    window: Window | None  # of the gradients alone
    updates: dict[str, Updates]
    scaler: Scaler | None
    notes: list[str]
    has_failed: bool

    @property
    def incurable(self) -> list[Fault]:
        """The faults that no loss scale would prevent."""
        return [f for f in self.faults if not (f.site.is_scaled and f.cause is Cause.OVERFLOW)]

    @property
    def scale_by(self) -> Window | None:
        return self.window if self.window and self.window.is_open and not self.incurable else None

    @property
    def lost_updates(self) -> float | None:
        wanted = sum(each.wanted for each in self.updates.values())
        return sum(each.lost for each in self.updates.values()) / wanted if wanted else None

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
    dtypes = dict.fromkeys(key.dtype for key in record.tallies)
    # What a script keeps wider than its products, it would keep so after a port too.
    judged = [each for each in dtypes if _bits(each) == _bits(own)]
    if not target or target.numpy_name == own:
        judged = [each for each in judged if each == own]
    rows = _rows(record, judged, fmt)
    predicted = [
        replace(fault, dtype=fmt.name)
        for (dtype, is_scaled), fault in record.predicted.items()
        if dtype in judged and not (is_scaled and record.scaler)  # it would skip those steps
    ]
    gradients = sum((row.tally for row in rows if row.pass_ is Pass.BACKWARD), Tally())
    return Report(
        fmt,
        judged,
        is_prediction=bool(target and judged and SPELLINGS.get(own) is not target),
        script_status=script_status,
        ops=record.ops,
        backward_passes=record.backward_passes,
        rows=rows,
        faults=sorted(record.faults + predicted, key=lambda fault: fault.order),
        discarded=record.discarded,
        window=window_of(gradients, fmt) if record.backward_passes else None,
        updates={key.module: x for key, x in record.updates.items() if key.dtype in judged},
        scaler=record.scaler,
        notes=sorted(record.notes),
        has_failed=record.has_failed,
    )


def _own_dtype(record: Record) -> str:
    """The narrowest dtype of the script's matrix products, or else of any of its tensors."""
    dtypes = [each for each, _ in record.products.most_common()]
    return min(dtypes or [key.dtype for key in record.tallies], key=_bits, default=FP32.numpy_name)


def _bits(dtype: str) -> int:
    return SPELLINGS[dtype].bits if dtype in SPELLINGS else 64


def _rows(record: Record, judged: list[str], fmt: Format) -> list[Row]:
    growth = record.scaler.scale / record.scaler.first_scale if record.scaler else 1.0
    merged: dict[tuple[str, Pass], Tally] = defaultdict(Tally)
    for (module, pass_, dtype), tally in record.tallies.items():
        if dtype in judged:
            merged[module, pass_] += tally.times(growth) if pass_ is Pass.BACKWARD else tally
    return [
        Row(
            *key,
            tally,
            math.log2(fmt.largest) - math.log2(tally.largest) if tally.largest else math.inf,
            tally.lost(fmt),
            tally.subnormal(fmt),
            overflows=math.isinf(fmt.nearest(tally.largest)),
        )
        for key, tally in merged.items()
    ]
