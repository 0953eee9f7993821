"""Groups findings, so that one fault is one entry and not forty rows."""

import math
import re
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace

from ampcheck._reports.text import counted
from ampcheck._results import Finding, Result, Status, Verdict, grouped, worst_of
from ampcheck._results.reasons import Reason
from ampcheck._results.review import Review, kernel_of
from ampcheck._results.wording import described, listed, percent, worded
from ampcheck._tensors import OUT

# The warnings that are small amounts of a failure.
_BY_DEGREE = {Reason.STEPWISE, Reason.NOISIER, Reason.ROUNDED_OPERANDS, Reason.BIASED}
_BESIDE_THE_VALUES = {Reason.INPUT_MODIFIED, Reason.WRONG_DTYPE, Reason.WRONG_DEVICE}
_PASSED = Finding.of(Reason.of("pass", Status.PASS), "It is within its budget.")  # but noisier
_FAR_WORSE = 10  # times the error that is shown
_STALE_INPUT = "modified by an inplace operation"  # in PyTorch's words
_ADVICE = {Reason.ADVICE, Reason.NEEDS, Reason.LOGIC_UNCHECKED}


@dataclass(frozen=True)
class Fault:
    """The findings in one op, backend and place that look like one bug."""

    results: list[Result]
    worst: Result
    red: bool
    change: str  # against the baseline

    @property
    def scope(self) -> str:
        dtypes = " and ".join(dict.fromkeys(result.dtype for result in self.results))
        return f"{counted(len(self.results), 'result')} in {dtypes}"

    @property
    def lines(self) -> list[str]:
        first, *rest = self._findings
        changed = [f"Changed: {self.change}."] * bool(self.change)
        return [*changed, f"{first.reason}: {worded(first)}", *self._details(rest)]

    @property
    def as_message(self) -> list[str]:
        """The lines of a test's failure. The first, which is all that a summary has, says most."""
        (first, *rest), worst = self._findings, self.worst
        return [
            f"{worst.verdict.status}: {worded(first, named(worst))}",
            *[f"Changed: {self.change}."] * bool(self.change),
            *self._details(rest),
            f"{first.reason} in {worst.id} ({self.scope})",
            *worst.commands,
        ]

    @property
    def _findings(self) -> list[Finding]:
        """Worst first. But wrong values are more harm than an input that was written to."""
        ranked = self.worst.verdict.ranked or [_PASSED]
        if self.worst.verdict.reason is not Reason.INPUT_MODIFIED:
            return ranked
        is_wrong = (
            x for x in ranked if x.reason.is_about_values and x.reason.status is Status.FAIL
        )
        return [first := next(is_wrong, ranked[0]), *(x for x in ranked if x is not first)]

    def _details(self, findings: list[Finding]) -> list[str]:
        """What else is known of the worst row, where else the fault shows, and then warnings."""
        verdict, said = self.worst.verdict, [(x.reason, worded(x)) for x in findings]
        also = [(x.status, f"Also {x}: {words}") for x, words in said if x.is_problem and words]
        grave = [line for status, line in also if status is not Status.WARN]
        lines = [words for reason, words in said if not reason.status and reason not in _ADVICE]
        if any(x.is_about_values for x in verdict.reasons) and verdict.elements:
            lines.append(described(verdict.elements[0]))
        elif verdict.reason in _BESIDE_THE_VALUES and verdict.judged and len(verdict.reasons) == 1:
            lines.append("Its values are right.")
        lines += [*grave, *(words for reason, words in said if reason in _ADVICE)]
        if (origin := self.worst.captured) and origin.statistics:
            drawn = ", ".join(origin.statistics)
            lines.append(f"Drawn from statistics, not the model's data: {drawn}.")
        if origin and not origin.witness:
            lines.append("No independent witness: the reference is the same call in float64.")
        lines += self._far_worse
        alike, milder = self._other_tensors
        lines += [f"Also in {', '.join(alike)}."] * bool(alike) + self._further
        lines += [f"Also in the module {listed(self._elsewhere, 8)}."] * bool(self._elsewhere)
        lines += [line for _, line in also if line not in grave]
        lines += [f"Only a warning in {', '.join(milder)}."] * bool(milder)
        return list(filter(None, lines + [words for reason, words in said if reason.is_caveat]))

    @property
    def _elsewhere(self) -> list[str]:
        """In a model, the later calls of this kind of module that are as bad."""
        worst = self.worst
        alike = (r for r in self.results if r.verdict.status is worst.verdict.status)
        return [r.case for r in alike if r.module is not None and r.case != worst.case]

    @property
    def _far_worse(self) -> list[str]:
        """The plainest case is shown, and a tiny error there must not pass for the whole harm."""
        own = (each for each in self.results if each.tensor == self.worst.tensor)
        row, shown = max(own, key=lambda r: _size_of(r.verdict)), _size_of(self.worst.verdict)
        is_news = (size := _size_of(row.verdict)) > _FAR_WORSE * shown > 0
        return [f"In the case `{row.case}` it is off by {percent(size)}."] if is_news else []

    @property
    def _other_tensors(self) -> tuple[list[str], list[str]]:
        """With their errors: those that are as bad as the worst, and those that merely warn."""
        found: tuple[list[str], list[str]] = [], []
        own = (r for r in self.results if r.module is None or r.case == self.worst.case)
        for tensor, rows in grouped(own, lambda r: r.tensor).items():
            if tensor == self.worst.tensor:
                continue
            verdict = max(
                rows, key=lambda r: (r.verdict.status.severity, r.case == self.worst.case)
            ).verdict
            size = _size_of(verdict)
            name = f"{tensor} ({f'off by {percent(size)}' if size else verdict.reason})"
            found[verdict.status is Status.WARN is not self.worst.verdict.status].append(name)
        return found

    @property
    def _further(self) -> list[str]:
        """The problems that only its other results have. Wrong values count as one problem."""
        first: dict[object, tuple[Result, Finding]] = {}
        for result in (self.worst, *self.results):
            for each in (each for each in result.verdict.ranked if each.reason.is_problem):
                of_values = each.reason.is_about_values
                if not (of_values and each.reason.status is not self.worst.verdict.status):
                    first.setdefault(of_values or each.reason, (result, each))
        needs = {
            worded(x): r
            for r in self.results
            for x in r.verdict.findings
            if x.reason is Reason.NEEDS
        }
        return [
            f"Also {each.reason}, in {result.case}/{result.tensor}: {worded(each)}"
            for result, each in first.values()
            if result is not self.worst
        ] + [f"In {r.case}: {words}" for words, r in needs.items() if r.case != self.worst.case]


def faults_of(review: Review) -> list[Fault]:
    """All that is red, or a finding that the baseline does not excuse. Worst first."""
    news = (
        result
        for result in review.run.results
        if result.id in review.red or (result.verdict.is_finding and not review.excuses(result.id))
    )
    # Without a baseline, the diagnostics already say what is unsupported.
    news = (each for each in news if each.verdict.is_finding or review.has_baseline)
    faults = []
    for results in grouped(news, lambda r: (r.subject, r.backend, r.place, _code_of(r))).values():
        for first, *rest in _of_one_bug(results, review):
            own = [r for r in first if r.module is None or r.case == first[0].case]
            worst = worst_of(min(grouped(own, _oddness).items())[1])
            red = any(each.id in review.red for each in first)
            members = [each for group in (first, *rest) for each in group]
            faults.append(Fault(members, worst, red, review.red.get(worst.id, "")))
    order = {result.id: at for at, result in enumerate(review.run.results)}

    def rank(fault: Fault) -> tuple[bool, bool, int, float]:
        """In a model, the first fault is the one to look at."""
        severity, size = fault.worst.verdict.badness
        size = size if fault.worst.module is None else -order[fault.worst.id]
        return fault.red, any(_spoils_backward(fault, x) for x in faults), severity, size

    return sorted(faults, key=rank, reverse=True)


def _spoils_backward(fault: Fault, other: Fault) -> bool:
    """Whether the other is autograd's refusal of an input that this one has changed."""
    row = other.worst
    is_refusal = row.verdict.status is Status.ERROR and _STALE_INPUT in (row.verdict.detail or "")
    writes = (x for x in fault.results if Reason.INPUT_MODIFIED in x.verdict.reasons)
    return is_refusal and any(replace(x, tensor=row.tensor).id == row.id for x in writes)


def _code_of(result: Result) -> str | None:
    """The kernel, or in a model the kind of module, which is the same in every layer."""
    return result.kernel if result.module is None else re.sub(r"\.\d+\b", ".*", result.module)


def named(result: Result) -> str:
    """Its tensor, and in a model its module."""
    if result.module is None:
        return result.tensor
    return result.case if result.tensor == OUT else f"{result.tensor} of {result.case}"


def _size_of(verdict: Verdict) -> float:
    """The relative error that its findings state, or 0."""
    sizes = (each.facts.get("rel_l2") for each in verdict.ranked)
    return next((each for each in sizes if isinstance(each, float)), 0)


def _oddness(result: Result) -> tuple[bool, bool, float]:
    """What also fails on plain inputs, or with one argument changed, is best shown there."""
    notes = (x for x in result.verdict.findings if x.reason is Reason.INPUT)
    changed = next((len(x.facts.get("tensors", ())) for x in notes), math.inf)
    return result.case != "example", not (result.case == "normal" and changed < math.inf), changed


def _of_one_bug(results: list[Result], review: Review) -> list[list[list[Result]]]:
    """One kernel's findings, by kind. The kinds that follow from a graver one come after it."""

    def kind(r: Result) -> tuple[object, ...]:
        is_convention = r.verdict.status is Status.WARN and r.verdict.reason not in _BY_DEGREE
        return r.direction, r.verdict.status, is_convention, review.red.get(r.id, "").split(" ")[0]

    bugs: list[list[list[Result]]] = []
    kinds = grouped(results, kind).values()
    for group in sorted(kinds, key=lambda g: (-g[0].verdict.status.severity, g[0].direction)):
        cause = next((bug for bug in bugs if _follows(group, bug, review)), None)
        if cause:
            cause.append(group)
        else:
            bugs.append([group])
    return bugs


def _follows(group: list[Result], bug: list[list[Result]], review: Review) -> bool:
    """A failure is milder in some cases, and a wrong forward spoils the gradients of its cases."""
    new, old = group[0], bug[0][0]
    is_milder = old.verdict.status is Status.FAIL and new.verdict.reason in _BY_DEGREE
    if not (is_milder or new.verdict.status is old.verdict.status):
        return False
    if new.direction == old.direction:
        return is_milder and (old.id in review.red or new.id not in review.red)
    cases = {(each.case, each.dtype) for results in bug for each in results}
    shared = sum((each.case, each.dtype) in cases for each in group)
    return 2 * shared >= len(group) and (old.id in review.red or new.id not in review.red)


def baseline_totals(review: Review) -> str:
    usual: dict[str, Sized] = {"worse": review.red, "known": review.known}
    usual |= {"fixed": review.fixed, "stale": review.stale}
    rare = {
        "seen only by the sharper judge": review.sharper,
        "in cases that are new in this release": review.added,
        "not measured as before": review.lost,
    }
    counts = usual | {word: ids for word, ids in rare.items() if ids}
    return ", ".join(f"{len(ids):,} {word}" for word, ids in counts.items())


def baseline_lists(review: Review) -> dict[str, list[str]]:
    """By title, the news that is not a red result."""
    sharper, added, look = review.sharper, review.added, "look, then --update-baseline"
    lists = {
        "Not measured as in the baseline, which is red": _by_op(review.lost),
        "No longer measured as before, which the baseline now accepts": _by_op(review.given_up),
        "Compared loosely, since the example's values differ from the baseline's. Seed them": [
            listed(review.redrawn, 4)
        ]
        * bool(review.redrawn),
        "Fixed": _by_kernel(dict.fromkeys(review.fixed)),
        "Stale: these cases are gone": _by_kernel(dict.fromkeys(review.stale)),
        f"Flagged by a sharper judge than the baseline's: {look}": _by_kernel(sharper),
        f"Found by bundled cases that are newer than the baseline: {look}": _by_kernel(added),
    }
    return {title: lines for title, lines in lists.items() if lines}


def _by_kernel(said: Mapping[str, str | None]) -> list[str]:
    """A line for each kernel among these result ids, with the words on the first of them."""
    return [
        first + f" and {len(rest)} more" * bool(rest) + f": {said[first]}" * bool(said[first])
        for first, *rest in grouped(said, lambda key: (_call_of(key), kernel_of(key))).values()
    ]


def _by_op(lost: dict[str, str]) -> list[str]:
    return [
        first + f" (and {len(rest)} more)" * bool(rest) + f" {lost[first]}."
        for first, *rest in grouped(
            lost, lambda k: (_call_of(k) or k.split("/")[0], lost[k])
        ).values()
    ]


def _call_of(key: str) -> str:
    return key.rpartition("::")[0]
