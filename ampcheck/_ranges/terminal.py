"""The report in a terminal: the first overflow, the worst few modules, and the advice."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from ampcheck._ranges import wording
from ampcheck._ranges.report import Report, Row
from ampcheck._reports.text import new_table, plain, print_wrapped

_WORST = 3  # at each end of the range


def print_report(console: Console, report: Report, folder: Path) -> None:
    console.print()
    if report.ops:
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
    small = [row for row in rows if row.lost and not any(row is each for each in large)]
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
