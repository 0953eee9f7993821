"""What follows the tables: the findings, the diagnostics and the totals."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ampcheck._reports.text import counted, grouped, label, plain, print_wrapped, printable, styled
from ampcheck._results import BLIND, NOTHING_JUDGED, Result, Status, worst_of
from ampcheck._tensors import is_gradient

_FINDINGS = (Status.WARN, Status.FAIL, Status.ERROR)
_PASS_NOTES = {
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
    """What was not checked, or checked less than it seems: each cause once."""

    def cause(result: Result) -> tuple[str, str | None, str, str, str | None]:
        verdict = result.verdict
        detail = _PASS_NOTES.get(verdict.reason or "", verdict.detail)
        return label(verdict), verdict.reason, result.backend, result.place, detail

    notes = [r for r in results if r.verdict.status not in _FINDINGS and r.verdict.reason]
    if notes:
        console.print("Diagnostics", style="bold")
    groups = grouped(notes, cause)
    for (_, reason, backend, place, detail), group in sorted(groups.items(), key=_gaps_first):
        verdict = group[0].verdict
        scope = (
            f": {_listed(group)}" if reason in ("no_kernel", "no_backward", "no_binding") else ""
        )
        heading = f" {backend} on {place}{scope} ({counted(len(group), 'result')}, {reason})"
        console.print(styled(verdict) + plain(heading))
        print_wrapped(console, detail or "")
    if notes:
        console.print()


def _gaps_first(item: tuple[object, list[Result]]) -> bool:
    return item[1][0].verdict.status is Status.PASS


def _listed(results: Sequence[Result]) -> str:
    return ", ".join(dict.fromkeys(result.op for result in results))


def print_totals(console: Console, results: Sequence[Result]) -> None:
    first = {label(result.verdict): result.verdict for result in results}
    counts = Counter(label(result.verdict) for result in results)
    order = sorted(counts, key=lambda word: (first[word].status is not Status.PASS, word != "pass"))
    parts = [styled(first[word], f"{counts[word]:,} {word}") for word in order]
    console.print(Text(f"{counted(len(results), 'result')}: ") + Text(", ").join(parts))
