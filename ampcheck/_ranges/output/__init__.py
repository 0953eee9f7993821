"""Shows a report: in a terminal, as JSON, or as the page whose files lie here."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from ampcheck._ranges import wording
from ampcheck._ranges.histogram import EXPONENTS
from ampcheck._ranges.record import Fault
from ampcheck._ranges.report import Report, Row
from ampcheck._reports.html.render import render_page
from ampcheck._reports.text import new_table, plain, print_wrapped
from ampcheck._results.file import dumps

_WORST = 3  # at each end of the range
FORMAT = 1


def print_report(console: Console, report: Report, folder: Path) -> None:
    """Prints the first overflow, the worst few modules, and the advice."""
    console.print()
    if report.record.ops:
        print_wrapped(console, wording.title(report), indent="")
        console.print()
        first, *details = wording.overflow_lines(report, folder)
        console.print(plain(first, "bold red" if report.faults else "bold"), soft_wrap=True)
        for line in details:
            print_wrapped(console, line)
        console.print()
    if report.rows:
        console.print(_table(_worst(report.rows)))
        console.print()
    for line in wording.summary_lines(report, folder):
        print_wrapped(console, line, indent="")
    console.print()
    print_wrapped(console, wording.advice(report), indent="")


def _worst(rows: list[Row]) -> list[Row]:
    large = sorted(rows, key=lambda row: row.headroom)[:_WORST]
    small = [row for row in rows if row.lost and row not in large]
    return large + sorted(small, key=lambda row: -row.lost)[:_WORST]


def _table(rows: list[Row]) -> Table:
    table = new_table("module", "pass", "largest", "headroom", "lost", "subnormal", numbers=5)
    table.columns[1].justify = "left"
    for column in table.columns[1:]:
        column.no_wrap = True
    for row in rows:
        table.add_row(
            plain(wording.module_name(row.module)),
            row.pass_,
            f"{row.histogram.largest:.3g}",
            plain(
                f"{row.headroom:.1f} bits" if row.histogram.largest else "-",
                "bold red" if row.overflows else "",
            ),
            wording.percent(row.lost),
            wording.percent(row.subnormal),
        )
    return table


def to_json(report: Report, folder: Path) -> str:
    """The report as JSON. docs/models.md describes the keys."""
    faults, scaler = [_fault(each, folder) for each in report.faults], report.record.scaler
    document = {
        "format": FORMAT,
        "dtype": report.fmt.name,
        "measured_in": list(map(wording.dtype_name, report.judged)),
        "predicted": report.is_prediction,
        "complete": report.is_complete,
        "script_status": report.script_status,
        "gaps": sorted(report.record.gaps),
        "ops": report.record.ops,
        "backward_passes": report.record.backward_passes,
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
        "notes": wording.notes(report),
        "modules": list(map(_module, report.rows)),
    }
    return dumps(document) + "\n"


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


def _module(row: Row) -> dict[str, Any]:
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


def to_html(report: Report, folder: Path) -> str:
    """The report as one page: each module's histogram, against the format's range."""
    fmt, rows = report.fmt, map(_module, report.rows)
    first = report.faults[0].site if report.faults else None
    data = {
        "title": wording.title(report),
        "overflow": wording.overflow_lines(report, folder) if report.record.ops else [],
        "state": "overflow" if first else "incomplete" if report.exit_code else "no overflow",
        "advice": wording.advice(report),
        "summary": wording.summary_lines(report, folder),
        "dtype": fmt.name,
        "limits": [math.log2(x) for x in (fmt.smallest / 2, fmt.smallest_normal, fmt.largest)],
        "first": first and [wording.module_name(first.module), first.pass_],
        "rows": [row | {"module": wording.module_name(row["module"])} for row in rows],
    }
    return render_page(__name__, "ampcheck ranges", data)
