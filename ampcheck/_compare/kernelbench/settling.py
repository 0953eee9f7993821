"""Decides what a solution's results at smaller sizes say about the stated ones.

A failure counts if it stays as the sizes get more like the stated ones. A pass counts if it is of
the code that the stated sizes would run.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from ampcheck._audit.selection import Selection
from ampcheck._compare.cases import CASES, EXAMPLE
from ampcheck._compare.kernelbench.literals import Constants, tuning_lines
from ampcheck._compare.kernelbench.paths import Path, path_of
from ampcheck._compare.kernelbench.plan import workers_of
from ampcheck._compare.kernelbench.sizing import BUDGETS, Sizer, Sizes
from ampcheck._compare.kernelbench.source import Source
from ampcheck._formats import FP32
from ampcheck._results import Reason, Result, Status
from ampcheck._results.wording import listed
from ampcheck._worker.messages import Call

Whole = TypeVar("Whole")

_AXIS = re.compile(r"([^=]+)\.shape\[(\d+)\]")


@dataclass(frozen=True)
class Trial(Generic[Whole]):
    """A solution, judged at one set of sizes."""

    sizes: Sizes
    whole: Whole  # all that the judge has to say
    rows: Sequence[Result] = ()
    refusal: str | None = None  # why the solution does not load, or takes no weights
    has_reference: bool = True

    @property
    def failures(self) -> list[Result]:
        return [x for x in self.rows if x.verdict.status in (Status.FAIL, Status.ERROR)]

    @property
    def failed(self) -> bool:
        return bool(self.refusal or self.failures)

    @property
    def passed(self) -> bool:
        return not self.failed and any(row.verdict.measured for row in self.rows)

    @property
    def words(self) -> str:
        """What its first failure is."""
        return self.refusal or self.failures[0].verdict.detail or ""


# Judges these cases, or with None those that the user asked for, and the search.
Judge = Callable[[Sizes, Sequence[str] | None], Trial[Whole]]


@dataclass(frozen=True)
class Settled(Generic[Whole]):
    trial: Trial[Whole]
    note: str | None = None
    doubt: str | None = None  # why the trial says nothing of the stated sizes


class Settler(Generic[Whole]):
    def __init__(
        self, sizer: Sizer, solution: Source, selection: Selection, judge: Judge[Whole]
    ) -> None:
        self._sizer, self._solution, self._selection = sizer, solution, selection
        self._judge, self._budget = judge, BUDGETS[0]
        self._plain = list(selection.cases or [EXAMPLE, "normal"])
        self._path = functools.cache(self._traced)

    def settled(self) -> Settled[Whole]:
        first = self._first()
        has_own_sizes = any(map(_AXIS.search, self._selection.cases))
        if not first.sizes.changed or has_own_sizes or not (first.passed or first.failed):
            return Settled(first)
        found = self._confirmed(first) if first.passed else Settled(first)
        if found.trial.failed:
            found = self._blamed(found.trial)
        if found.doubt and self._sizer.is_within_limit:
            stated = self._judge(self._sizer.stated, self._selection.cases or list(CASES))
            if stated.passed or stated.failed:
                return Settled(stated, f"Judged at the stated sizes alone. {found.doubt}")
        return found

    def _first(self) -> Trial[Whole]:
        """At the largest sizes at which the solution can be run."""
        trials: list[Trial[Whole]] = []
        for budget, choices in self._sizer.choices():
            self._budget = budget
            for sizes in dict.fromkeys(choices):
                if (trial := self._judge(sizes, None)).has_reference:
                    break
            trials.append(trial)
            skipped = {x.case for x in trial.rows if x.verdict.reason is Reason.TOO_LARGE}
            if trial.failed or not skipped & ({*CASES} if trial.sizes.changed else {EXAMPLE}):
                break
        return trials[-1] if trials else self._judge(self._sizer.stated, None)

    def _confirmed(self, first: Trial[Whole]) -> Settled[Whole]:
        """A solution may keep other code for round sizes, or for large ones."""
        if (aligned := self._sizer.aligned(self._budget)) != first.sizes:
            trial = self._judge(aligned, self._plain)
            if trial.failed:
                return Settled(trial)
        if not self._missed(first.sizes):
            return Settled(first)
        for sizes in (x for x in self._witnesses() if not self._missed(x)):
            if (trial := self._judge(sizes, self._plain)).failed:
                return Settled(trial)
            if trial.passed:
                return Settled(first, f"It also passes at {sizes}, where it runs other code.")
        return Settled(first, doubt=self._other_code(first))

    def _blamed(self, trial: Trial[Whole]) -> Settled[Whole]:
        """Tries a failure again, at sizes that keep more of the stated ones."""
        if (cases := self._suspects(trial)) is None or self._raises_as_stated(trial):
            return Settled(trial)
        if not cases:
            return Settled(trial, doubt=f"It passes at {trial.sizes}. {_needs(trial)}")
        hangs = any(row.verdict.reason is Reason.TIMEOUT for row in trial.failures)
        witnesses = (x for x in self._witnesses() if not self._missed(x))
        failed = [trial] * (hangs or not self._missed(trial.sizes))
        for sizes in [self._sizer.aligned(self._budget)] if hangs else witnesses:
            probe = trial if sizes == trial.sizes else self._judge(sizes, cases[:1])
            if probe.passed and not self._passes_when_smaller(sizes, trial, cases[0]):
                further = self._plain + cases * (EXAMPLE not in cases)
                probe = self._judge(sizes, list(dict.fromkeys(further)))
                if not probe.failed:
                    said = f"It passes at {sizes}, but not at {trial.sizes}: {trial.words}"
                    return Settled(trial, doubt=said)
                trial, cases, failed = probe, self._suspects(probe) or cases, []
            failed += [probe] * probe.failed
        if not failed:
            return Settled(trial, doubt=self._other_code(trial))
        lost = [self._sizer.hard_coded(self._constants, each.sizes) for each in failed]
        if all(lost):
            numbers = listed(f"{x:g}" if x % 1 else str(int(x)) for x in lost[0])
            said = f"It has {numbers} written in it, and does not pass at {trial.sizes}"
            return Settled(trial, doubt=f"{said}: {trial.words}")
        # A wrong value tells more than a refusal, or than a stray read past a ragged end.
        telling = (x for x in failed if any(row.verdict.worst for row in x.failures))
        return Settled(next(telling, failed[0]))

    def _suspects(self, trial: Trial[Whole]) -> list[str] | None:
        """The cases to try at other sizes. None if a failure counts as it is."""
        stated, own = self._sizer.stated.survey.shapes, trial.sizes.survey.shapes
        found = self._plain[:1] * bool(trial.refusal)
        counts = False
        for row in trial.failures:
            lengths, rest = _needed(row)
            known = [(n, own[x][at], stated[x][at]) for (x, at), n in lengths.items() if x in own]
            if any(n > most or old == most for n, old, most in known):
                continue  # the stated problem has no such length
            if rest and all(n <= old for n, old, _ in known):
                found.append(",".join(rest))
            else:
                counts = True
        return None if counts else list(dict.fromkeys(found))

    def _witnesses(self) -> Iterator[Sizes]:
        """Sizes that keep more and more of what a solution may count on."""
        sizer, budget, seen = self._sizer, self._budget, set[Sizes | None]([None])

        def each() -> Iterator[Sizes | None]:
            yield sizer.aligned(budget)
            yield sizer.tailored(self._constants, budget)
            yield sizer.tied(budget)
            # Any integer may be derived from a size, as a number of blocks is.
            if max(self._constants.integers, default=0) > 4 or self._solution.has_helpers():
                yield from sizer.each_kept(budget)

        for sizes in each():
            if sizes and sizes not in seen:
                seen.add(sizes)
                yield sizes

    def _passes_when_smaller(self, sizes: Sizes, failure: Trial[Whole], case: str) -> bool:
        """Then these sizes pass for being short elsewhere, and not for what they keep."""
        least = self._sizer.least(sizes, failure.sizes)
        return bool(least and least != failure.sizes and self._judge(least, [case]).passed)

    def _raises_as_stated(self, trial: Trial[Whole]) -> bool:
        """An assertion may be one on the device too, which the stated sizes do not have."""
        if not (trial.refusal or trial.failures[0].verdict.reason is Reason.EXCEPTION):
            return False
        error = (path := self._path(self._sizer.stated)) and path.error
        if not error or error["exception"] == "AssertionError":
            return False
        return bool(error["message"]) and error["message"] in trial.words

    def _missed(self, sizes: Sizes) -> list[int]:
        """The lines with code that runs at the stated sizes, and not at these."""
        stated, own = self._path(self._sizer.stated), self._path(sizes)
        lines = {line for line, _ in stated.steps - own.steps} if stated and own else set()
        return sorted(lines - tuning_lines(self._solution.tree()))

    def _other_code(self, trial: Trial[Whole]) -> str:
        where = f"{self._solution}:{self._missed(trial.sizes)[0]}"
        said = f"From {where} on, the stated sizes run code that no smaller ones were judged on."
        ending = f"does not pass: {trial.words}" if trial.failed else "passes."
        return f"{said} At {trial.sizes} it {ending}"

    def _traced(self, sizes: Sizes) -> Path | None:
        sources = sizes.of_problem(self._sizer.problem), sizes.of_solution(self._solution)
        trace = functools.partial(path_of, *sources, self._selection.seed)
        dtype = (self._selection.dtypes or [FP32.name])[0]
        calls = workers_of(self._selection)
        found = (worker.run(trace, Call(place, "", dtype, (), {})) for worker, place in calls)
        return next((each for each in found if isinstance(each, Path)), None)

    @cached_property
    def _constants(self) -> Constants:
        aligned = self._sizer.aligned(self._budget)
        return Constants.of(self._solution.tree(), aligned.of_solution(self._solution).followed)


def _needed(row: Result) -> tuple[dict[tuple[str, int], int], list[str]]:
    """What a failure needs of its case: the lengths of these axes, and these other changes."""
    lengths: dict[tuple[str, int], int] = {}
    rest: list[str] = []
    for part in row.case.split(","):
        name, _, value = part.rpartition("=")
        if not row.verdict.needs or {name, part} & {*row.verdict.needs}:
            axes = _AXIS.findall(name)
            lengths |= {(tensor, int(axis)): int(value) for tensor, axis in axes}
            rest += [part] * (not axes)
    return lengths, rest


def _needs(trial: Trial[Whole]) -> str:
    notes = (x for row in trial.failures for x in row.verdict.findings if x.reason is Reason.NEEDS)
    return next((x.said or "" for x in notes), f"It fails in the case {trial.failures[0].case}.")
