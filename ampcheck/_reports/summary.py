"""The matrix of `ampcheck report`: op by dtype by place."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ampcheck._reports.tables import is_about_the_op
from ampcheck._reports.text import label, new_table, plain, print_table, styled
from ampcheck._results import Reason, Result, Status, Verdict, grouped, worst_of

# One ordinary pass says more than the blind ones beside it, but a hidden cast is never hidden.
_PASS_RANKS = ("via fp32", "pass", "pass*", "blind", "unjudged")

Matrix = tuple[list[str], dict[str, list[Text]]]  # the columns' titles, and each op's cells


def print_summary(console: Console, results: Sequence[Result]) -> None:
    for backend, matrix in matrices(results):
        title = f"{backend}: the worst verdict, and how many results have it"
        print_table(console, title, as_table("op", *matrix))


def matrices(results: Sequence[Result]) -> Iterator[tuple[str, Matrix]]:
    """One for each backend that ran."""
    for backend, own in grouped(results, lambda r: r.backend).items():
        served = [result for result in own if result.verdict.reason != Reason.OTHER_PLACE]
        if any(result.verdict.status is not Status.SKIPPED for result in served):
            yield backend, matrix_of(served, lambda rows: styled(*cell_of(rows)))


def matrix_of(results: Sequence[Result], cell: Callable[[Sequence[Result]], Text]) -> Matrix:
    columns = sorted(grouped(results, lambda r: (r.place, r.dtype)), key=lambda each: each[0])
    rows = {}
    for op, of_op in grouped(results, lambda r: r.subject).items():
        cells = grouped(of_op, lambda r: (r.place, r.dtype))
        rows[op] = [cell(cells[column]) if cells[column] else Text("-") for column in columns]
    return [f"{place} {dtype}" for place, dtype in columns], rows


def as_table(corner: str, columns: list[str], rows: dict[str, list[Text]]) -> Table:
    table = new_table(corner, *columns)
    for op, cells in rows.items():
        table.add_row(plain(op), *cells)
    return table


def cell_of(results: Sequence[Result]) -> tuple[Verdict, str]:
    """The verdict that stands for these results, and its text."""
    rows = [result for result in results if is_about_the_op(result)] or results
    # A few cases that a binding leaves out say nothing about the library, and only lower the count.
    bound = [row for row in rows if row.verdict.reason != Reason.NO_BINDING] or rows
    verdict = worst_of(bound).verdict
    if verdict.status is Status.PASS:
        passes = (row.verdict for row in bound if row.verdict.status is Status.PASS)
        verdict = min(passes, key=lambda v: _PASS_RANKS.index(label(v)))
    count = sum(row.verdict.status is verdict.status for row in rows)
    if not verdict.is_finding and count == len(rows):
        return verdict, label(verdict)
    word = "no grad" if verdict.reason == Reason.NO_BACKWARD else label(verdict)
    return verdict, f"{word} {count}/{len(rows)}"
