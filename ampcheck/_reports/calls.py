"""What pytest shows of its tests' calls: why one test is red, and a summary of them all."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ampcheck._errors import printable
from ampcheck._reports.faults import baseline_lists, baseline_totals, faults_of
from ampcheck._reports.findings import as_text
from ampcheck._reports.text import counted
from ampcheck._results import Result, Run, Status, grouped, worst_of
from ampcheck._results.review import Review
from ampcheck._results.wording import listed

_MOST_LINES = 40


def for_pytest(message: str) -> str:
    """With pytest's spelling of the option."""
    return message.replace("--update-baseline", "--ampcheck-update-baseline")


def failure_text(review: Review) -> str | None:
    """For a test that is red against the baseline."""
    if not (review.red or review.lost):
        return None
    rows = [row for row in review.run.results if row.id in review.red]
    places = listed(review.run.calls[row.call or ""].source for row in rows)
    what = f"Worse than the baseline, at {places}" if rows else "The test checks less than it did"
    text = as_text(replace(review, run=replace(review.run, results=rows)), with_expected=False)
    return printable(f"{text}\n{what}. To accept that: --ampcheck-update-baseline")


def known_text(review: Review) -> str | None:
    """For a test that would fail without the baseline."""
    expected = {name for name, call in review.run.calls.items() if call.expected}
    rows = [
        row
        for row in review.run.results
        if row.id in review.known and row.call not in expected
        if row.verdict.status in (Status.FAIL, Status.ERROR)
    ]
    notes = dict.fromkeys(review.known[row.id] for row in rows)
    said = f"known finding: {listed(str(row.verdict.reason) for row in rows)}. {' '.join(notes)}"
    return printable(said.strip()) if rows else None


def summary_lines(review: Review) -> Iterator[tuple[str, str]]:
    """Each line and its colour. A call with findings gets one, and the worst comes first."""
    by_call = grouped(review.run.results, lambda row: row.call or row.op)
    worst = [_worst(rows, review) for rows in by_call.values()]
    notable = [row for row in worst if row.verdict.is_finding or row.id in review.red]
    notable.sort(key=lambda row: (row.id in review.red, row.verdict.badness), reverse=True)
    for row in notable[:_MOST_LINES]:
        yield printable(_line(row, review)), "red" if row.id in review.red else "yellow"
    if more := len(notable[_MOST_LINES:]):
        yield f"... and {more:,} more, which --ampcheck-html shows.", ""
    for title, lines in baseline_lists(review).items():
        yield from ((printable(x), "") for x in (for_pytest(title), *(f"  {x}" for x in lines)))
    counts = Counter(row.verdict.status for row in worst)
    parts = ", ".join(f"{counts[each]:,} {each}" for each in reversed(Status) if counts[each])
    calls, ops = len(review.run.calls), len(by_call) - len(review.run.calls)
    what = counted(calls, "call") + f" and {counted(ops, 'op')} of specs" * bool(ops)
    yield f"{what}: {parts}." if parts else "No test called ampcheck.", ""
    if review.has_baseline:
        yield f"Against the baseline: {baseline_totals(review)}.", ""


def _worst(rows: list[Result], review: Review) -> Result:
    """The row that best shows the worst news, or else the worst known fault."""
    own = Run({}, rows)
    faults = [x for x in faults_of(replace(review, run=own)) if x.red] or faults_of(Review(own))
    return faults[0].worst if faults else worst_of([x for x in rows if x.verdict.measured] or rows)


def _line(row: Result, review: Review) -> str:
    news = "known" if review.excuses(row.id) else review.red.get(row.id)
    what = "; ".join(filter(None, [row.verdict.reason, news]))
    return f"{row.verdict.status:5} {row.call or row.op}: {row.tensor} in {row.case} ({what})"
