"""What follows the tables: the findings, the diagnostics and the totals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from ampcheck._errors import printable
from ampcheck._reports.faults import Fault, baseline_lists, baseline_totals, faults_of, named
from ampcheck._reports.properties import interpreted_lines
from ampcheck._reports.tables import is_about_the_op
from ampcheck._reports.text import counted, is_qualified, label, plain, print_wrapped, styled
from ampcheck._results import Reason, Result, Status, Verdict, grouped
from ampcheck._results.review import Review
from ampcheck._results.wording import listed

Note = tuple[Verdict, str, str]  # one of the verdicts, where it holds, and why

_MOST_CAUSES = 12
_PASS_NOTES = {
    "": "Some elements have no defined value, such as a gradient at NaN, and were not judged.",
    Reason.BLIND: "Passed, but all zeros or a 5% error might pass too.",
    Reason.NOTHING_JUDGED: "Empty, or without a defined value: only shape and dtype were checked.",
}


def print_findings(console: Console, review: Review, brief: bool = False) -> None:
    """One entry per fault, worst first. When `brief`, green warnings go by kind."""
    faults = faults_of(review)
    if faults:
        console.print("Findings", style="bold")
    for fault in faults:
        if fault.red or not brief:
            _print_fault(console, fault)
    mild = [result for fault in faults if brief and not fault.red for result in fault.results]
    kinds = grouped(mild, lambda r: (r.backend, r.place, r.verdict.reason))
    for (backend, place, reason), group in kinds.items():
        heading = f" {backend} on {place} ({counted(len(group), 'result')}, {reason})"
        console.print(styled(group[0].verdict) + plain(heading))
        print_wrapped(console, listed(result.op for result in group))
        console.print()


def _print_fault(console: Console, fault: Fault) -> None:
    more = f" ({fault.scope})" if len(fault.results) > 1 else ""
    console.print(styled(fault.worst.verdict) + plain(f" {fault.worst.id}{more}"), soft_wrap=True)
    for line in fault.lines:
        print_wrapped(console, line)
    for command in fault.worst.commands:  # never wrapped, so that it can be copied
        console.print(plain(f"  {command}", "dim"), soft_wrap=True)
    console.print()


def print_baseline(console: Console, review: Review) -> None:
    for title, lines in baseline_lists(review).items():
        console.print(title, style="bold")
        for line in lines:
            console.print(plain(f"  {line}"), soft_wrap=True)
    console.print(f"Against the baseline: {baseline_totals(review)}.")


def gaps_of(results: Sequence[Result]) -> list[Note]:
    """What was not checked: each cause once."""
    gaps = (r for r in results if r.verdict.status in (Status.SKIPPED, Status.UNSUPPORTED))
    # Missing kernels differ in the inner op that they name, and are still one cause.
    by_cause = grouped(gaps, lambda r: (r.backend, r.place, r.verdict.reason))
    return [_gap(group) for group in by_cause.values()]


def _gap(group: list[Result]) -> Note:
    first = max(group, key=lambda result: (result.verdict.is_forward_only, _has_needs(result)))
    verdict, what, why = _note(group, f"{first.backend} on {first.place}")
    causes = grouped(group, lambda r: r.verdict.detail or "")
    if first.verdict.is_forward_only:
        why = f"{listed(r.op for r in group)}: {first.verdict.detail}"
    elif first.module is not None:
        calls = ((listed(map(named, rows), _MOST_CAUSES), x) for x, rows in causes.items())
        why = "\n".join(f"{names}. {words}" for names, words in calls)
    elif verdict.reason in (Reason.NOT_VARIED, Reason.VARIED) or _has_needs(first):
        more = [f"The results have {len(causes) - _MOST_CAUSES} more."] * (
            len(causes) > _MOST_CAUSES
        )
        why = "\n".join([*causes][:_MOST_CAUSES] + more)
    elif verdict.reason is Reason.TOO_LARGE or verdict.is_left_out:
        why = f"{_skipped_cases(group)} {why}"
    elif verdict.reason is Reason.REFUSED_INPUT and len({r.op for r in group}) == 1:
        cases = ((listed((r.case for r in rows), 4), x) for x, rows in causes.items())
        why = "\n".join(f"In {names}: {words}" for names, words in list(cases)[:4])
    elif is_about_the_op(first) and len(causes) > 4:
        why = f"{listed(r.op for r in group)}. For {first.op}: {first.verdict.detail}"
    elif is_about_the_op(first):
        why = "\n".join(f"{listed(r.op for r in rows)}: {x}" for x, rows in causes.items())
    return verdict, what, why


def _has_needs(result: Result) -> bool:
    return any(each.reason is Reason.NEEDS for each in result.verdict.findings)


def _skipped_cases(group: list[Result]) -> str:
    names = [
        f"{op}/{case}" + " (gradients only)" * all(row.direction == "grad" for row in rows)
        for (op, case), rows in grouped(group, lambda r: (r.op, r.case)).items()
    ]
    return f"{counted(len(names), 'case')}: {listed(names)}."


def _note(group: Sequence[Result], scope: str) -> Note:
    verdict = min((result.verdict for result in group), key=lambda each: len(each.caveats))
    what = f"{scope} ({counted(len(group), 'result')}, {verdict.reason or 'partly judged'})"
    return verdict, what, _PASS_NOTES.get(verdict.reason or "", verdict.detail or "")


def print_diagnostics(console: Console, results: Sequence[Result]) -> None:
    """What was not checked, then what was checked less than it seems."""
    qualified = grouped((r for r in results if is_qualified(r.verdict)), lambda r: r.verdict.reason)
    notes = gaps_of(results)
    for group in qualified.values():
        notes.append(_note(group, f"in {listed(r.backend for r in group)}"))
    if notes:
        console.print("Diagnostics", style="bold")
        for verdict, what, why in notes:
            console.print(styled(verdict) + plain(f" {what}"))
            for line in why.split("\n"):
                print_wrapped(console, line)
        console.print()


def totals(results: Sequence[Result]) -> Text:
    first = {label(result.verdict): result.verdict for result in results}
    counts = Counter(label(result.verdict) for result in results)
    order = sorted(counts, key=lambda word: (first[word].status is not Status.PASS, word != "pass"))
    parts = [styled(first[word], f"{counts[word]:,} {word}") for word in order]
    return Text(f"{counted(len(results), 'result')}: ") + Text(", ").join(parts)


def _raised(result: Result) -> tuple[object, ...] | None:
    facts = result.verdict.ranked[0].facts if result.verdict.findings else {}
    return (result.op, facts["exception"], facts.get("source")) if "exception" in facts else None


def as_text(found: Review, with_expected: bool = True) -> str:
    """The findings and what was not checked, as plain text.

    Missing places, and what a comparison left out, are expected: they are no cause for a warning.
    """
    lines, faults = [], faults_of(found)
    for heading, *details in (fault.as_message for fault in faults):
        lines += [heading, *(f"  {line}" for line in details)]
    for title, news in baseline_lists(replace(found, fixed=[], stale=[])).items():
        lines += [title, *(f"  {line}" for line in news)]
    # What raises on the example has no need to refuse its variations too.
    raised = {_raised(fault.worst) for fault in faults} - {None}
    for verdict, what, why in gaps_of([r for r in found.run.results if _raised(r) not in raised]):
        is_expected = verdict.is_absent or verdict.is_left_out
        is_an_input = verdict.is_left_out and verdict.reason is not Reason.NOT_COMPARED
        if not is_expected or (with_expected and not (faults and is_an_input)):
            lines.append(f"{verdict.status} {what}: {why}".replace("\n", "\n  "))
    lines += interpreted_lines(found.run.results) if lines else []
    return printable("\n".join(lines))
