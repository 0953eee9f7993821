"""What follows the tables: the findings, the diagnostics and the totals."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from ampcheck._errors import printable
from ampcheck._reports.tables import is_about_the_op
from ampcheck._reports.text import (
    counted,
    grouped,
    is_qualified,
    label,
    plain,
    print_wrapped,
    styled,
)
from ampcheck._results import BLIND, NOTHING_JUDGED, Result, Status, worst_of
from ampcheck._tensors import is_gradient

_FINDINGS = (Status.WARN, Status.FAIL, Status.ERROR)
_PASS_NOTES = {
    "": "Some elements have no defined value, such as a gradient at NaN, and were not judged.",
    BLIND: "Passed, but all zeros or a 5% error would pass too.",
    NOTHING_JUDGED: "Empty, or without a defined value: only shape and dtype were checked.",
}


def print_findings(console: Console, results: Sequence[Result], brief: bool = False) -> None:
    """Every failure, worst first. Warnings and errors of one kind are one entry; so is, when
    `brief`, each kind of failure."""

    def kind(result: Result) -> tuple[object, ...]:
        verdict = result.verdict
        if verdict.status is Status.FAIL and not brief:
            return (result.id,)
        where = (result.op, result.backend, result.place, result.dtype, is_gradient(result.tensor))
        return (*where, verdict.status, verdict.reason)

    groups = grouped((r for r in results if r.verdict.status in _FINDINGS), kind).values()
    if groups:
        console.print("Findings", style="bold")
    for group in sorted(groups, key=lambda group: -group[0].verdict.status.severity):
        _print_finding(console, worst_of(group), len(group) - 1)


def _print_finding(console: Console, result: Result, others: int) -> None:
    verdict = result.verdict
    more = f" and {others} more" if others else ""
    console.print(styled(verdict) + plain(f" {result.id}{more}"), soft_wrap=True)
    print_wrapped(console, f"{verdict.reason}: {verdict.detail}")
    if worst := verdict.worst:
        where = f"at {list(worst.index)}: " if worst.index else ""
        print_wrapped(console, f"{where}got {worst.got:.8g}, expected {worst.expected:.8g}")
    # Never wrapped, so that it can be copied.
    console.print(f"  {printable(result.command)}", style="dim", soft_wrap=True)
    console.print()


def print_diagnostics(console: Console, results: Sequence[Result]) -> None:
    """What was not checked, then what was checked less than it seems: each cause once."""
    gaps = [r for r in results if r.verdict.status in (Status.SKIPPED, Status.UNSUPPORTED)]
    notes = [r for r in results if is_qualified(r.verdict)]
    if not gaps and not notes:
        return
    console.print("Diagnostics", style="bold")
    for group in grouped(gaps, lambda r: (r.backend, r.place, r.verdict.detail)).values():
        first = group[0]
        ops = f": {_listed(r.op for r in group)}" if is_about_the_op(first) else ""
        _print_diagnostic(console, group, f"{first.backend} on {first.place}{ops}")
    for group in grouped(notes, lambda r: r.verdict.reason).values():
        _print_diagnostic(console, group, f"in {_listed(r.backend for r in group)}")
    console.print()


def _print_diagnostic(console: Console, group: Sequence[Result], scope: str) -> None:
    verdict = min((result.verdict for result in group), key=lambda each: len(each.caveats))
    heading = f" {scope} ({counted(len(group), 'result')}, {verdict.reason or 'partly judged'})"
    console.print(styled(verdict) + plain(heading))
    print_wrapped(console, _PASS_NOTES.get(verdict.reason or "", verdict.detail or ""))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def print_totals(console: Console, results: Sequence[Result]) -> None:
    first = {label(result.verdict): result.verdict for result in results}
    counts = Counter(label(result.verdict) for result in results)
    order = sorted(counts, key=lambda word: (first[word].status is not Status.PASS, word != "pass"))
    parts = [styled(first[word], f"{counts[word]:,} {word}") for word in order]
    console.print(Text(f"{counted(len(results), 'result')}: ") + Text(", ").join(parts))
