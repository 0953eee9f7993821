"""What the judge finds in one block of a tensor, and the verdict that the blocks add up to."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ampcheck._judge.excuses import EXCUSES
from ampcheck._judge.row import SHOWN_ELEMENTS, Ranked
from ampcheck._results import BLIND, NOTHING_JUDGED, Status, Verdict

# A row that lets an error of this share through is blind.
BLIND_ERROR = 0.05
NOT_EXACT = "not_exact", "The result must be exact."
OVER_BUDGET = "over_budget", "More error than rounding explains."

_EXCUSE_ORDER = {excuse.reason: order for order, excuse in enumerate(EXCUSES)}
_LARGEST = ("max_abs", "max_rel", "max_ulp", "budget_used", "finite_budget_used")
_COUNTS = ("judged", "unjudged", "blind", "outside", "unbounded")


@dataclass(frozen=True)
class Sight:
    """Which wrong results would pass too."""

    zeros: bool = False
    too_high: bool = False  # by BLIND_ERROR
    too_low: bool = False
    has_scale: bool = False  # zeros, NaN and inf cannot be too high or too low


@dataclass(frozen=True)
class Tally:
    verdict: Verdict  # without its worst elements, and with no count in its detail
    marked: int = 0  # the elements that the detail speaks of
    ranked: Sequence[Ranked] = ()
    sight: Sight = Sight()
    rounds: bool = False  # whether some element may have an error before its last rounding

    def moved(self, corner: Sequence[int]) -> "Tally":
        """With indices into the whole tensor, where this block starts at `corner`."""
        ranked = [
            (
                badness,
                dataclasses.replace(e, index=tuple(map(sum, zip(e.index, corner, strict=True)))),
            )
            for badness, e in self.ranked
        ]
        return dataclasses.replace(self, ranked=ranked)


def verdict_of(tallies: Sequence[Tally]) -> Verdict:
    if misfits := [each.verdict for each in tallies if each.verdict.judged is None]:
        return misfits[0]
    figures = _combined(tallies, _LARGEST, max) | _combined(tallies, _COUNTS, sum)
    if not figures["judged"]:
        why = (
            "has no element with a defined value and budget" if figures["unjudged"] else "is empty"
        )
        detail = f"Only shape and dtype were checked: the tensor {why}."
        return Verdict(Status.PASS, NOTHING_JUDGED, detail, **figures)
    tallies = [each for each in tallies if each.verdict.judged]
    gravest = max(map(_gravity, tallies))
    deciding = [each for each in tallies if _gravity(each) == gravest]
    ranked = sorted(
        ((badness, element, each.verdict) for each in deciding for badness, element in each.ranked),
        key=lambda entry: (-entry[0], entry[1].index),
    )
    _, worst, verdict = ranked[0]
    verdict = dataclasses.replace(verdict, worst=worst, **figures)
    if verdict.status is Status.PASS:
        blindness = _blindness([each.sight for each in tallies])
        return dataclasses.replace(verdict, reason=BLIND if blindness else None, detail=blindness)
    if verdict.reason == NOT_EXACT[0] and any(each.rounds for each in tallies):
        verdict = dataclasses.replace(verdict, reason=OVER_BUDGET[0], detail=OVER_BUDGET[1])
    marked, judged = sum(each.marked for each in deciding), figures["judged"]
    count = f" ({marked:,} of {judged:,} elements)" if judged > 1 else ""
    others = tuple(element for _, element, _ in ranked[1:SHOWN_ELEMENTS])
    return dataclasses.replace(verdict, detail=f"{verdict.detail}{count}", next_worst=others)


def _gravity(tally: Tally) -> tuple[int, int]:
    """Among warnings, the last excuse that is needed names the verdict."""
    return tally.verdict.status.severity, _EXCUSE_ORDER.get(tally.verdict.reason or "", 0)


def _combined(
    tallies: Sequence[Tally], names: Iterable[str], combine: Callable[[list[Any]], Any]
) -> dict[str, Any]:
    values = {name: [getattr(each.verdict, name) for each in tallies] for name in names}
    present = {name: [each for each in values[name] if each is not None] for name in names}
    return {name: combine(each) for name, each in present.items() if each}


def _blindness(sights: Sequence[Sight]) -> str | None:
    if all(each.zeros for each in sights):
        return "All zeros would pass too."
    off = all(each.too_high for each in sights) or all(each.too_low for each in sights)
    if off and any(each.has_scale for each in sights):
        return f"An error of {BLIND_ERROR:.0%} would pass too."
    return None
