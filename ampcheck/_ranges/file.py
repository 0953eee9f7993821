"""The report as JSON. docs/models.md describes the keys."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._ranges import wording
from ampcheck._ranges.histogram import EXPONENTS
from ampcheck._ranges.record import Fault
from ampcheck._ranges.report import Report, Row
from ampcheck._results.file import dumps

FORMAT = 1


def to_json(report: Report, folder: Path) -> str:
    return dumps(_document(report, folder)) + "\n"


def _document(report: Report, folder: Path) -> dict[str, Any]:
    faults, scaler = [_fault(each, folder) for each in report.faults], report.scaler
    return {
        "format": FORMAT,
        "dtype": report.fmt.name,
        "measured_in": list(map(wording.dtype_name, report.judged)),
        "predicted": report.is_prediction,
        "complete": report.is_complete,
        "script_status": report.script_status,
        "ops": report.ops,
        "backward_passes": report.backward_passes,
        "first_overflow": faults[0] if faults else None,
        "overflows": faults,
        "harmless": [_fault(each, folder) for each in report.harmless],
        "scale_by": report.scale_by and report.scale_by._asdict(),
        "grad_scaler": scaler
        and {"scale": scaler.scale, "steps": scaler.steps, "skipped": scaler.skipped},
        "lost_updates": report.lost_updates,
        "updates": [
            {"module": module, "lost": each.lost / each.wanted}
            for module, each in report.updates.items()
            if each.wanted
        ],
        "advice": wording.advice(report),
        "notes": [*report.notes, wording.UNWATCHED],
        "modules": list(map(as_module, report.rows)),
    }


def _fault(fault: Fault, folder: Path) -> dict[str, Any]:
    site = fault.site
    return {
        "module": site.module,
        "op": site.op,
        "pass": site.pass_,
        "file": site.file and wording.shown_file(site.file, folder),
        "line": site.line,
        "library": site.library and wording.shown_file(site.library, folder),
        "forward_op": site.forward_op,
        "cause": fault.cause,
        "dtype": wording.dtype_name(fault.dtype),
        "magnitude": fault.magnitude,
        "predicted": fault.is_predicted,
    }


def as_module(row: Row) -> dict[str, Any]:
    counts = row.histogram.counts
    return {
        "module": row.module,
        "pass": row.pass_,
        "max_abs": row.histogram.largest,
        "headroom": row.headroom if math.isfinite(row.headroom) else None,
        "underflow": row.lost,
        "subnormal": row.subnormal,
        "histogram": {str(EXPONENTS[at]): round(counts[at]) for at in np.flatnonzero(counts)},
    }
