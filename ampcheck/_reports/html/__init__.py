"""One self-contained HTML page: the data is JSON, and page.js draws it as text nodes."""

from typing import Any

from ampcheck._reports.faults import baseline_lists, baseline_totals, faults_of
from ampcheck._reports.findings import gaps_of, totals
from ampcheck._reports.html.render import render_page
from ampcheck._reports.properties import interpreted_lines
from ampcheck._reports.summary import cell_of
from ampcheck._reports.tables import is_about_the_op
from ampcheck._reports.text import label
from ampcheck._results import Reason, Result, Status, grouped
from ampcheck._results.review import Outcome, Review
from ampcheck._results.wording import worded


def to_html(review: Review, outcome: Outcome) -> str:
    results = review.run.results
    cells = grouped(results, lambda r: (r.subject, r.backend, r.place, r.dtype))
    # What is news comes first, and then what the baseline knows.
    faults = faults_of(review) + (faults_of(Review(review.run)) if review.known else [])
    ranks = {key: at for at, key in enumerate(dict.fromkeys(x.worst.id for x in faults), 1)}
    data = {
        "green": not outcome.code,
        "summary": [
            totals(results).plain if results else "No results",
            review.has_baseline and f"Against the baseline: {baseline_totals(review)}",
            outcome.message,
            *interpreted_lines(results),
        ],
        "environment": review.run.environment,
        "news": baseline_lists(review),
        "gaps": [f"{what}: {why}" for _, what, why in gaps_of([*filter(_is_no_note, results)])],
        # A run that is red for no result of its own opens on the reason.
        "overview": bool(outcome.code and not review.red),
        "cells": [
            _cell(key, rows, review, ranks)
            for key, rows in cells.items()
            if any(row.verdict.status is not Status.SKIPPED for row in rows)
        ],
    }
    return render_page(__name__, "ampcheck report", data)


def _is_no_note(result: Result) -> bool:
    """A note says what a comparison did with an argument."""
    return result.verdict.reason not in (Reason.VARIED, Reason.NOT_VARIED)


def _cell(
    key: tuple[str, ...], results: list[Result], review: Review, ranks: dict[str, int]
) -> dict[str, Any]:
    verdict, text = cell_of([x for x in results if x.verdict.status is not Status.SKIPPED])
    # Rows that are unsupported for one cause are shown as one.
    rows = grouped(
        filter(is_about_the_op, results),
        lambda r: r.verdict.detail if r.verdict.status is Status.UNSUPPORTED else r.id,
    )
    call = review.run.calls.get(results[0].call or "")
    left_out = (each for each in results if each.verdict.is_left_out)
    notes = (
        x.verdict.detail if x.case == "example" else f"{x.case}: {x.verdict.detail}"
        for x in left_out
    )
    return {
        "key": key,
        "status": verdict.status,
        "text": text,
        "red": any(result.id in review.red for result in results),
        "rank": min((ranks[each.id] for each in results if each.id in ranks), default=None),
        "source": call and call.source,
        "notes": list(dict.fromkeys(notes)),
        "rows": [_row(group, review, ranks) for group in rows.values()],
    }


def _row(group: list[Result], review: Review, ranks: dict[str, int]) -> list[Any]:
    """A list, since a hundred thousand rows of keys would triple the page. page.js names them."""
    result, verdict = group[0], group[0].verdict
    more: dict[str, Any] = {"profile": verdict.profile, "all": result.coverage == "exhaustive"}
    more["quantization"] = verdict.quantization_error and float(f"{verdict.quantization_error:.3g}")
    if verdict.is_finding or verdict.status is Status.UNSUPPORTED or result.id in review.red:
        elements = [each for each in (verdict.worst, *verdict.next_worst) if each]
        more |= {
            "said": [[x.reason.status and x.reason, worded(x)] for x in verdict.ranked],
            "rank": ranks.get(result.id),
            "change": review.red.get(result.id),
            "known": result.id in review.known and f"Known. {review.known[result.id]}",
            "elements": [[e.index, f"{e.got:.8g}", f"{e.expected:.8g}"] for e in elements],
            "picture": verdict.picture,
            "inputs": result.inputs,
            "command": "\n".join(result.commands),
        }
    case = result.case + (f" and {len(group) - 1} more" if len(group) > 1 else "")
    measured = verdict.max_abs, verdict.rel_l2, verdict.noise, verdict.gain, verdict.detects
    figures = [None if x is None else float(f"{x:.3g}") for x in measured]
    row = [case, result.tensor, verdict.status, label(verdict), *figures, result.length]
    return [*row, {name: value for name, value in more.items() if value}]
