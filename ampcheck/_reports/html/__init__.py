"""One self-contained HTML page: the data is JSON, and page.js draws it as text nodes."""

from typing import Any

from ampcheck._reports.faults import baseline_lists, baseline_totals
from ampcheck._reports.findings import gaps_of, totals
from ampcheck._reports.html.render import render_page
from ampcheck._reports.properties import interpreted_lines
from ampcheck._reports.summary import cell_of
from ampcheck._reports.tables import is_about_the_op
from ampcheck._reports.text import label
from ampcheck._results import Result, Status, grouped
from ampcheck._results.review import Outcome, Review


def to_html(review: Review, outcome: Outcome) -> str:
    results = review.run.results
    ran = [result for result in results if result.verdict.status is not Status.SKIPPED]
    cells = grouped(ran, lambda r: (r.op, r.backend, r.place, r.dtype))
    data = {
        "green": not outcome.code,
        "summary": [
            totals(results).plain,
            review.has_baseline and f"Against the baseline: {baseline_totals(review)}",
            outcome.message,
            *interpreted_lines(results),
        ],
        "environment": review.run.environment,
        "lists": {
            **baseline_lists(review),
            "Not checked": [f"{what}: {why}" for _, what, why in gaps_of(results)],
        },
        "cells": [_cell(key, rows, review) for key, rows in cells.items()],
    }
    return render_page(__name__, "ampcheck report", data)


def _cell(key: tuple[str, ...], results: list[Result], review: Review) -> dict[str, Any]:
    verdict, text = cell_of(results)
    # Rows that are unsupported for one cause are shown as one.
    rows = grouped(
        filter(is_about_the_op, results),
        lambda r: r.verdict.detail if r.verdict.status is Status.UNSUPPORTED else r.id,
    )
    return {
        "key": key,
        "status": verdict.status,
        "text": text,
        "red": any(result.id in review.red for result in results),
        "rows": [_row(group, review) for group in rows.values()],
    }


def _row(group: list[Result], review: Review) -> list[Any]:
    """A list, since a hundred thousand rows of keys would triple the page. page.js names them."""
    result, verdict = group[0], group[0].verdict
    more: dict[str, Any] = {"profile": verdict.profile, "all": result.coverage == "exhaustive"}
    more["quantization"] = verdict.quantization_error and float(f"{verdict.quantization_error:.3g}")
    if verdict.is_finding or verdict.status is Status.UNSUPPORTED:
        elements = [each for each in (verdict.worst, *verdict.next_worst) if each]
        more |= {
            "detail": f"{verdict.reason}: {verdict.detail}",
            "change": review.red.get(result.id),
            "known": result.id in review.known and f"Known. {review.known[result.id]}",
            "elements": [[e.index, f"{e.got:.8g}", f"{e.expected:.8g}"] for e in elements],
            "command": "\n".join(result.commands),
        }
    case = result.case + (f" and {len(group) - 1} more" if len(group) > 1 else "")
    measured = verdict.max_abs, verdict.rel_l2, verdict.noise, verdict.gain, verdict.detects
    figures = [None if x is None else float(f"{x:.3g}") for x in measured]
    row = [case, result.tensor, verdict.status, label(verdict), *figures, result.length]
    return [*row, {name: value for name, value in more.items() if value}]
