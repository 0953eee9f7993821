"""Ranks the ops of a captured model by their error."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from ampcheck._reports import tables
from ampcheck._reports.text import new_table, plain, print_table, print_wrapped, times
from ampcheck._results import Result, grouped, worst_of

_LEGEND = {
    tables.WITNESS_MARK: "{} cases have no independent witness. " + tables.NO_WITNESS,
    tables.STATISTICS_MARK: (
        "In {} cases, tensors are drawn from statistics and are not the model's data."
    ),
}


def print_ranking(console: Console, results: Sequence[Result]) -> None:
    captured = [result for result in results if result.captured and tables.is_about_the_op(result)]
    for (backend, place), group in grouped(captured, lambda r: (r.backend, r.place)).items():
        print_table(console, f"Captured ops, worst first: {backend} on {place}", _table(group))
    marks = {(result.op, result.case): tables.marks_of(result) for result in captured}
    for mark, words in _LEGEND.items():
        if count := sum(mark in each for each in marks.values()):
            share = f"{count:,} of {len(marks):,}"
            print_wrapped(console, f"{mark.strip()}: {words.format(share)}", "")
            console.print()


def _table(results: Sequence[Result]) -> Table:
    table = new_table("op", "dtype", "calls", "noise", "verdict", "worst case", numbers=3)
    for column in table.columns[:-1]:
        column.no_wrap = True
    ops = grouped(results, lambda r: (r.op, r.dtype)).values()
    for rows in sorted(ops, key=lambda rows: worst_of(rows).verdict.badness, reverse=True):
        # An op that ran in some cases shows its figures for those.
        worst = worst_of([row for row in rows if row.verdict.status != "unsupported"] or rows)
        calls = {row.case: row.captured.calls for row in rows if row.captured}
        table.add_row(
            plain(worst.op),
            worst.dtype,
            f"{sum(calls.values()):,}",
            times(worst.verdict.noise),
            tables.verdict_of(sorted(rows, key=lambda row: row is not worst)),
            plain(worst.case) + plain(tables.marks_of(worst), "bold"),
        )
    return table
