"""The report as one page: each module's histogram of exponents, against the format's range."""

import math
from pathlib import Path

from ampcheck._ranges import wording
from ampcheck._ranges.file import as_module
from ampcheck._ranges.report import Report
from ampcheck._reports.html.render import render_page


def to_html(report: Report, folder: Path) -> str:
    fmt, rows = report.fmt, map(as_module, report.rows)
    first = report.faults[0].site if report.faults else None
    data = {
        "title": wording.title(report),
        "overflow": wording.overflow_lines(report, folder) if report.ops else [],
        "state": "overflow" if first else "incomplete" if report.exit_code else "no overflow",
        "advice": wording.advice(report),
        "summary": wording.summary_lines(report, folder),
        "dtype": fmt.name,
        "limits": [math.log2(x) for x in (fmt.smallest / 2, fmt.smallest_normal, fmt.largest)],
        "first": first and [wording.module_name(first.module), first.pass_],
        "rows": [row | {"module": wording.module_name(row["module"])} for row in rows],
    }
    return render_page(__name__, "ampcheck ranges", data)
