"""Groups findings, so that one fault is one entry and not forty rows."""

from collections.abc import Iterable
from dataclasses import dataclass

from ampcheck._gate.baseline import kernel_of
from ampcheck._gate.review import Review
from ampcheck._reports.text import counted, grouped
from ampcheck._results import Element, Result, worst_of


@dataclass(frozen=True)
class Fault:
    """The findings of one status in one op, backend, place and direction."""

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
        verdict = self.worst.verdict
        lines = [f"Changed: {self.change}."] if self.change else []
        lines.append(f"{verdict.reason}: {verdict.detail}")
        if (origin := self.worst.captured) and origin.statistics:
            lines.append(
                f"Drawn from statistics, not the model's data: {', '.join(origin.statistics)}."
            )
        return lines + ([described(verdict.worst)] if verdict.worst else [])


def faults_of(review: Review, each_failure: bool = False) -> list[Fault]:
    """All that is red or a finding and not known to the baseline, worst first."""

    def kind(result: Result) -> tuple[object, ...]:
        if each_failure and result.verdict.status == "fail":
            return (result.id,)
        where = result.op, result.backend, result.place, result.direction
        return (*where, result.verdict.status, review.red.get(result.id, "-").partition(" ")[0])

    news = (
        result
        for result in review.run.results
        if result.id in review.red or (result.verdict.is_finding and result.id not in review.known)
    )
    # Without a baseline, the diagnostics already say what is unsupported.
    news = (each for each in news if each.verdict.is_finding or review.has_baseline)
    faults = [
        Fault(group, worst, worst.id in review.red, review.red.get(worst.id, ""))
        for group in grouped(news, kind).values()
        for worst in [worst_of(group)]
    ]
    return sorted(faults, key=lambda fault: (fault.red, fault.worst.verdict.badness), reverse=True)


def described(element: Element) -> str:
    where = f"at {list(element.index)}: " if element.index else ""
    return f"{where}got {element.got:.8g}, expected {element.expected:.8g}"


def by_kernel(ids: Iterable[str]) -> list[str]:
    """A line for each kernel among these result ids."""
    groups: dict[tuple[str, str], list[str]] = {}
    for each in ids:
        groups.setdefault(kernel_of(each), []).append(each)
    return [first + (f" and {len(rest)} more" if rest else "") for first, *rest in groups.values()]


def baseline_totals(review: Review) -> str:
    counts = {
        "worse": review.red,
        "known": review.known,
        "fixed": review.fixed,
        "stale": review.stale,
    }
    return ", ".join(f"{len(ids):,} {word}" for word, ids in counts.items())
