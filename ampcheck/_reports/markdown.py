"""Markdown that fits a GitHub job summary."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate

from ampcheck._errors import printable
from ampcheck._reports.faults import Fault, baseline_lists, baseline_totals, faults_of
from ampcheck._reports.findings import gaps_of, totals
from ampcheck._reports.properties import interpreted_lines
from ampcheck._reports.summary import matrices
from ampcheck._results.review import Outcome, Review

LIMIT = 1_000_000  # bytes; GitHub drops a summary over 1 MiB
_CUT = "\n\n*The rest does not fit a job summary. `--html` has it all.*\n"


def to_markdown(review: Review, outcome: Outcome) -> str:
    blocks = list(_blocks(review, outcome))
    fitting = bisect(list(accumulate(len(block.encode()) + 1 for block in blocks)), LIMIT)
    return "\n".join(blocks[:fitting]) + (_CUT if blocks[fitting:] else "\n")


def _blocks(review: Review, outcome: Outcome) -> Iterator[str]:
    """What matters most comes first, since the end may be cut."""
    results, faults = review.run.results, faults_of(review)
    yield f"# ampcheck: {'red' if outcome.code else 'green'}\n"
    if outcome.message:
        yield f"{_code(outcome.message)}\n"
    yield f"{totals(results).plain}.\n"
    yield from (f"{line}\n" for line in interpreted_lines(results))
    if review.has_baseline:
        yield f"Against the baseline: {baseline_totals(review)}.\n"
    yield from _section("Findings", (_entry(fault) for fault in faults if fault.red))
    for title, lines in baseline_lists(review).items():
        yield from _section(title, (f"- {_code(line)}" for line in lines))
    for backend, (columns, rows) in matrices(results):
        yield f"\n## {_code(backend)}\n"
        yield _row(["op", *map(_code, columns)])
        yield _row(["---"] * (len(columns) + 1))
        for op, cells in rows.items():
            yield _row([_code(op), *(cell.plain.replace("*", r"\*") for cell in cells)])
    yield from _section("Warnings", (_entry(fault) for fault in faults if not fault.red))
    gaps = gaps_of(results)
    yield from _section("Not checked", (f"- {_code(what)}: {_code(why)}" for _, what, why in gaps))


def _section(title: str, items: Iterable[str]) -> list[str]:
    lines = list(items)
    return [f"\n## {title}\n", *lines] if lines else []


def _entry(fault: Fault) -> str:
    heading = f"- **{fault.worst.verdict.status}** {_code(fault.worst.id)} ({_code(fault.scope)})"
    return "\n".join([heading, *(f"  - {_code(x)}" for x in (*fault.lines, *fault.worst.commands))])


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """Only in a code span does GitHub leave links, mentions, emoji and HTML alone."""
    text = printable(text).replace("\n", " ")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"
