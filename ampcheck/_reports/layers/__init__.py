"""A model's results, call by call: as a table, and as a plot along its depth."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from ampcheck._errors import printable
from ampcheck._reports.findings import print_diagnostics, print_findings, totals
from ampcheck._reports.html.render import render_page
from ampcheck._reports.text import (
    counted,
    new_table,
    plain,
    print_table,
    scientific,
    styled,
    times,
)
from ampcheck._results import Result, Status, grouped
from ampcheck._results.review import Outcome, Review

_MOST_LINES = 24  # of the table, unless more calls than that are red


def _calls(results: Sequence[Result]) -> list[Result]:
    """For each call, its worst row. Of equally good ones, that is the result with most error."""

    def rank(row: Result) -> tuple[int, bool, float]:
        return row.verdict.status.severity, row.direction == "forward", row.verdict.rel_l2 or 0

    return [max(rows, key=rank) for rows in grouped(results, lambda row: row.case).values()]


def headline(review: Review) -> str:
    calls = [x for x in _calls(review.run.results) if x.verdict.status is not Status.SKIPPED]
    if red := [each.case for each in calls if each.id in review.red]:
        return f"The first faulty module is {red[0]}. Of {counted(len(calls), 'call')}, " + (
            f"{len(red):,} are faulty." if red[1:] else "no other is."
        )
    return f"No module is faulty, of {counted(len(calls), 'call')} that were compared."


def print_layers(console: Console, review: Review) -> None:
    results = review.run.results
    calls = [x for x in _calls(results) if x.verdict.status is not Status.SKIPPED]
    calls.sort(key=lambda row: (row.id not in review.red, row.verdict.status is Status.PASS))
    shown = calls[: max(_MOST_LINES, sum(row.id in review.red for row in calls))]
    table = new_table("module", "own error", "noise", "inherited", "tensor", "verdict", numbers=3)
    for row in shown:
        own, noise = scientific(row.verdict.rel_l2), times(row.verdict.noise)
        figures = own, noise, scientific(row.inherited_error)
        table.add_row(plain(row.case), *figures, plain(row.tensor), styled(row.verdict))
    if len(calls) > len(shown):
        table.add_row(plain(f"and {len(calls) - len(shown):,} more", "dim"))
    if calls:
        print_table(console, headline(review), table)
    if results:
        print_findings(console, review)
        print_diagnostics(console, results)
        console.print(totals(results))


def to_html(review: Review, outcome: Outcome) -> str:
    def as_row(row: Result) -> dict[str, Any]:
        verdict = row.verdict
        words = {"call": row.case, "tensor": row.tensor, "detail": verdict.detail or ""}
        return {key: printable(x) for key, x in words.items()} | {
            "status": verdict.status,
            "own": verdict.rel_l2,
            "noise": verdict.noise,
            "inherited": row.inherited_error,
            "commands": row.commands if verdict.is_finding else [],
        }

    data = {
        "red": bool(outcome.code),
        "summary": [printable(x) for x in (headline(review), outcome.message) if x],
        "calls": list(map(as_row, _calls(review.run.results))),
    }
    return render_page(__package__, "ampcheck layers", data)
