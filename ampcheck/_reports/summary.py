"""The matrix of `ampcheck report`: op by dtype by place."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ampcheck._reports.tables import is_about_the_op
from ampcheck._reports.text import grouped, label, new_table, plain, styled
from ampcheck._results import Result, Status, worst_of


def print_summary(console: Console, results: Sequence[Result]) -> None:
    for backend, own in grouped(results, lambda r: r.backend).items():
        served = [result for result in own if result.verdict.reason != "other_place"]
        if all(result.verdict.status is Status.SKIPPED for result in served):
            continue
        columns = sorted(grouped(served, lambda r: (r.place, r.dtype)), key=lambda each: each[0])
        table = new_table("op", *(f"{place} {dtype}" for place, dtype in columns))
        for op, rows in grouped(served, lambda r: r.op).items():
            cells = grouped(rows, lambda r: (r.place, r.dtype))
            table.add_row(plain(op), *(_cell(cells[column]) for column in columns))
        console.print(plain(f"{backend}: the worst verdict, and how many results have it", "bold"))
        console.print(table)
        console.print()


def _cell(results: Sequence[Result]) -> Text:
    if not results:
        return Text("-")
    rows = [result for result in results if is_about_the_op(result)]
    if not rows:
        return styled(results[0].verdict)
    verdict = worst_of(rows).verdict
    if verdict.status is Status.PASS:
        # One sighted pass says more than the blind ones beside it. Without one, say so.
        ranks = ("via fp32", "pass", "pass*", "blind", "unjudged")
        return styled(min((row.verdict for row in rows), key=lambda v: ranks.index(label(v))))
    count = sum(label(row.verdict) == label(verdict) for row in rows)
    if verdict.status is Status.UNSUPPORTED and count == len(rows):
        return styled(verdict)
    word = "no grad" if verdict.reason == "no_backward" else label(verdict)
    return styled(verdict, f"{word} {count}/{len(rows)}")
