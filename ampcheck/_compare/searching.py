"""Runs the search on a comparison: each input becomes a check, and each failure a small case."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.plan import Check
from ampcheck._audit.run import run
from ampcheck._compare.cases import EXAMPLE, Example
from ampcheck._compare.flatten import Binding
from ampcheck._compare.probing import subject_of
from ampcheck._compare.scalars import Numbers
from ampcheck._compare.sides import LiveKernel
from ampcheck._compare.tied import tie_of
from ampcheck._errors import InputError
from ampcheck._floors import Floor
from ampcheck._results import Finding, Logic, Reason, Result, Status, Verdict
from ampcheck._search.drafts import Sort
from ampcheck._search.search import LONG, Search
from ampcheck._search.shrinking import needed, shrunk
from ampcheck._search.space import Changes, Made, Space
from ampcheck._search.trials import Outcome, Trials
from ampcheck._search.values import WITH_OPTIONS
from ampcheck._search.wording import Coverage, Exclusion, coverage_of, exclusion_of, needs_of
from ampcheck._tensors import gradient_name
from ampcheck._usercode import Code

_MOST_FAILURES = 3
_BAD = (Status.FAIL, Status.ERROR)
# For one call on a very long axis: calls of PyTorch, and estimated seconds of an interpreter.
_MOST_CALLS, _SECONDS_IF_LONGEST, _SECONDS_IF_LONG = 20_000, 0.2, 0.05
_MOST_PER_LENGTH = 2**10  # elements of one result, for each of that axis


@dataclass(frozen=True)
class Searched:
    results: list[Result]
    coverage: dict[str, Coverage]  # by argument


@dataclass(frozen=True)
class Searcher:
    example: Example
    template: Check  # the example's
    kernel_for: Callable[[Binding], Code]
    spelled: Callable[[Exclusion], str]  # as the user would write it
    effort: float

    def space(self, numbers: Numbers) -> Space | None:
        subject = subject_of(self.example, self.template.format, numbers)
        trace = subject.run(subject.example)
        if not (trace and trace.is_finite and self.example.allows(subject.example)):
            subject = replace(subject, arrays=self.example.arrays)
            trace = subject.run(subject.example)
        return Space(subject, trace, self.example.seed) if trace else None

    def replayed(self, name: str) -> Check:
        """The check for a case that a search has named."""
        space = self.space(replace(self.example.match.numbers, flattens=True))
        if not (space and (made := space.made(space.parsed(name)))):
            raise InputError(f"the reference has no result for the case {name!r}")
        if not self.example.allows(made.given):
            raise InputError(f"`assume` excludes the case {name!r}")
        check = self.check(name, made, 0)
        return replace(check, case=replace(check.case, seconds=float("inf")))

    def check(
        self, name: str, made: Made, long_axis: int, floors: Mapping[str, Floor] = {}
    ) -> Check:
        ours, theirs = self.example.bindings(made.given)
        case = self.example.searched_case(name, made.given, ours, made.has_gradients)
        tensors = {*floors, *made.trace.outputs}
        own = {x: replace(floors.get(x, Floor()), shift=made.shift) for x in tensors}
        # So the floor hides no wrong logic that the screen has not passed.
        case = replace(case, floors=own, checks_logic=not made.has_odd_values)
        if long_axis:
            seconds = _SECONDS_IF_LONGEST if long_axis >= LONG[0] else _SECONDS_IF_LONG
            case = replace(case, seconds=seconds * self.effort)
            elements = max(_MOST_PER_LENGTH * max(long_axis, LONG[1]), 4 * made.given.size)
            limits = int(_MOST_CALLS * self.effort), int(elements * max(self.effort, 1))
            theirs = replace(theirs, limits=limits)
        return replace(self.template, case=case, kernel=self.kernel_for(theirs))

    def search(self, earlier: Sequence[Result]) -> Searched | str:
        """Or why there was none. `earlier` are the rows of the cases that are always run."""
        if any(Reason.DEVICE_FAULT in row.verdict.reasons for row in earlier):
            return "the device has had a fault"
        plain = [row for row in earlier if row.case in (EXAMPLE, "normal")]
        known = {row.tensor for row in plain if row.verdict.status in _BAD}
        sound = [row for row in plain if row.verdict.measured and row.tensor not in known]
        if not any(row.direction == "forward" for row in sound):
            return "the example has to pass first"
        numbers, kernel = self.example.match.numbers, self.template.kernel
        if isinstance(kernel, LiveKernel):  # a library may have loaded its kernels only now
            numbers = Numbers.of(kernel.side.reach.again())
        if not (space := self.space(numbers)):
            return "the reference runs for too long"
        return _Run(self, space, known, sound, earlier).searched()


def _floor_of(example: Verdict) -> Floor:
    return Floor.after(example.rel_l2 or 0, example.noise or 1, example.max_abs or 0)


def _as_cancellation(row: Result) -> Result:
    """Over one element, terms may cancel wholly. So there, rounding alone is only a warning."""
    own = row.verdict
    if own.logic is not Logic.RIGHT or own.reasons != [Reason.OVER_BUDGET]:
        return row
    said = f"At a length of 1, where terms may cancel, rounding leaves it {own.rel_l2:.1%} off."
    rest = (each for each in own.findings if each.reason is not Reason.OVER_BUDGET)
    return replace(
        row, verdict=replace(own, findings=(Finding.of(Reason.CANCELLATION, said), *rest))
    )


def _symptoms(rows: Sequence[Result]) -> set[object]:
    return {(x.tensor, x.verdict.reason) for x in rows if x.verdict.status is Status.FAIL}


def _taken(earlier: Sequence[Result]) -> list[str]:
    """The fixed cases that have passed. A transposed image stands for channels last too."""
    outcomes = {
        name: _outcome_of([row.verdict for row in earlier if row.case == name])
        for name in ("sliced", "strided", "transposed", *WITH_OPTIONS)
    }
    outcomes["channels_last"] = outcomes["transposed"]
    return [name for name, outcome in outcomes.items() if outcome is Outcome.PASSED]


class _Broken(Exception):
    """The rows of a crash or of a fault on the device, after which nothing more counts."""


class _Run:
    def __init__(
        self,
        searcher: Searcher,
        space: Space,
        known: set[str],
        sound: list[Result],
        earlier: Sequence[Result],
    ) -> None:
        """Rows of the `known` tensors are left out, since those fail on any input."""
        self._searcher, self._space, self._known = searcher, space, known
        self._floors = {row.tensor: _floor_of(row.verdict) for row in sound[::-1]}
        self._trials = Trials(space, self._judge, searcher.effort)
        self._search = Search(self._trials, searcher.effort, _work_of(sound), _taken(earlier))
        self._rows: dict[str, list[Result]] = {}
        # Of the failures that need odd values. Too much error says nothing of its cause.
        self._symptoms = _symptoms(
            [x for x in earlier if x.verdict.reason is not Reason.OVER_BUDGET]
        )
        self._tied: dict[str, str] = {}
        self._failures: list[Changes] = []

    def searched(self) -> Searched:
        trials, failed, steps = self._trials, [], set[str]()
        refused: list[list[Result]] = []
        try:
            for changes in self._search.failures():
                before = set(trials.by_name)
                failed += self._shrunk(changes)
                steps |= trials.by_name.keys() - before
                if len(failed) == _MOST_FAILURES:
                    break
            passed = [(n, x) for n, x in trials.by_name.items() if x.outcome is Outcome.PASSED]
            refused += self._refusals()
        except _Broken as broken:
            passed = [(n, x) for n, x in trials.by_name.items() if x.outcome is Outcome.PASSED]
            failed.append(broken.args[0])
        own = (n for n, x in passed if n not in steps and self._tied.keys().isdisjoint(x.changes))
        results = list(itertools.chain(*map(self._rows.__getitem__, own), *refused, *failed))
        return Searched(results, coverage_of(trials, self._tied))

    def _judge(self, name: str, made: Made, long_axis: int) -> tuple[Outcome, float]:
        if not self._searcher.example.allows(made.given):
            return Outcome.INVALID, 0
        check = self._searcher.check(name, made, long_axis, self._floors)
        trained = tuple(x for x in check.case.gradients or () if gradient_name(x) in self._floors)
        case = replace(check.case, gradients=trained, forward=made.trace.run)
        (checked,) = run([replace(check, case=case)], InlineExecutor())
        if any(row.verdict.status is Status.ERROR for row in checked.results):
            raise _Broken(checked.results)
        rows = [row for row in checked.results if row.tensor not in self._known]
        may_cancel = made.has_a_length_of_1 and not (long_axis or made.has_odd_values)
        self._rows[name] = list(map(_as_cancellation, rows)) if may_cancel else rows
        return _outcome_of([row.verdict for row in self._rows[name]]), _work_of(checked.results)

    def _shrunk(self, changes: Changes) -> list[list[Result]]:
        """The rows of the smallest input that fails as this one does, if that is news."""
        search, changes = self._search, needed(self._search, changes)
        if list(filter(self._is_tied, search.own(changes))):
            return []
        failure = shrunk(search, changes)
        search.settle(needs := failure.needs or changes)
        # One bug may show along several dimensions, and then shrinks to much the same input.
        if any(self._is_alike(failure.changes, each) for each in self._failures):
            return []
        # One overflow shows on many odd values.
        if any(
            self._space.factors[x].sort is Sort.VALUES for x in needs.keys() & self._space.factors
        ):
            symptoms = _symptoms(self._rows[self._space.name_of(failure.changes)])
            if symptoms <= self._symptoms:
                return []
            self._symptoms |= symptoms
        self._failures.append(failure.changes)
        said = needs_of(self._space, failure) if failure.needs else "It fails on a smaller input."
        exclusion = exclusion_of(search, changes, needs, Outcome.FAILED)
        return [self._noted(failure.changes, needs, said, exclusion, Outcome.FAILED)]

    def _is_alike(self, one: Changes, other: Changes) -> bool:
        """Whether they differ only in that one has a further size."""
        fewer, more = sorted((one, other), key=len)
        return fewer.items() <= more.items() and (more.keys() - fewer).isdisjoint(
            self._space.factors
        )

    def _refusals(self) -> Iterator[list[Result]]:
        """For each thing that the kernel refuses, the rows of the first such input."""
        search, space, said = self._search, self._space, set[str]()
        for trial in list(self._trials.by_name.values()):
            # Every kernel has its limit, and the row of the argument gives that.
            is_refusal = trial.outcome is Outcome.REFUSED and not self._trials.long(trial.changes)
            if not is_refusal or not said.isdisjoint(search.own(trial.changes)):
                continue
            changes = needed(search, trial.changes, Outcome.REFUSED)
            said.update(needs := search.own(changes))
            if needs and not (space.is_guess(needs) or any(map(self._is_tied, needs))):
                when = " and ".join(itertools.starmap(space.words, needs.items()))
                exclusion = exclusion_of(search, changes, needs, Outcome.REFUSED)
                words = f"It refuses when {when}."
                yield self._noted(changes, needs, words, exclusion, Outcome.REFUSED)

    def _noted(
        self, changes: Changes, needs: Changes, said: str, exclusion: Exclusion, outcome: Outcome
    ) -> list[Result]:
        """An input's rows. Those with this outcome say what it needs, and how to exclude it."""
        line = self._searcher.spelled(exclusion)
        said = f"{said} If the kernel need not take that, pass `{line}`."
        # A baseline knows the fault by these. Its least length depends on the path of the search.
        sizes = self._space.dimensions
        changed = sorted(name if name in sizes else f"{name}={x}" for name, x in needs.items())
        note = Finding.of(Reason.NEEDS, said, changes=changed)
        return [
            replace(row, verdict=row.verdict.plus(note))
            if _outcome_of([row.verdict]) is outcome
            else row
            for row in self._rows[self._space.name_of(changes)]
        ]

    def _is_tied(self, name: str) -> bool:
        """Whether the code around the kernel was made for this dimension's length, as tests are."""
        dimension, search = self._space.dimensions.get(name), self._search
        if (
            dimension
            and name not in self._tied
            and (tie := tie_of(dimension, self._searcher.example))
        ):
            others = sorted({max(dimension.units // 2, 1), 2 * dimension.units} - {dimension.units})
            trials = (self._trials.tried(search.base | {name: units}) for units in others)
            if tie.shows(each.outcome is not Outcome.PASSED for each in trials):
                self._tied[name] = tie.why
                search.settled.add(name)
        return name in self._tied


def _outcome_of(verdicts: Sequence[Verdict]) -> Outcome:
    reasons = {each.reason for each in verdicts}
    if any(each.status in _BAD for each in verdicts):
        return Outcome.FAILED
    if Reason.REFUSED_INPUT in reasons:
        return Outcome.REFUSED
    if Reason.TOO_LARGE in reasons:
        return Outcome.TOO_COSTLY
    return Outcome.PASSED if any(each.measured for each in verdicts) else Outcome.INVALID


def _work_of(rows: Sequence[Result]) -> float:
    """Of one forward and one backward call, under each of an autotuner's configurations."""
    return sum({row.direction: row.verdict.work for row in rows}.values())


def coverage_rows(example: Example, found: Searched | str) -> dict[str, Verdict]:
    """A row for each argument and option, by its name."""
    kept, rows = example.unvaried(), {}
    coverage = found.coverage if isinstance(found, Searched) else {}
    options = [name for name, x in example.match.settable.scalars.items() if x.is_option]
    for name in dict.fromkeys([*example.arguments, *kept, *filter(coverage.get, options)]):
        own = coverage.get(name, Coverage())
        varied, stayed = list(own.varied), list(own.kept)
        is_kept = name in kept and not own.has_values
        if is_kept:
            stayed.insert(0, f"it keeps the example's values, since {kept[name]}")
        elif name in example.arguments and name not in kept:
            varied.insert(0, "it had other values")
        if isinstance(found, str) and name in example.arguments:
            stayed.append(f"there was no search, since {found}")
        parts = [("Varied", varied), ("Not varied", stayed)]
        said = " ".join([f"{name}.", *(f"{x}: {'; '.join(each)}." for x, each in parts if each)])
        rows[f"input:{name}"] = Verdict.of(
            Reason.NOT_VARIED if is_kept or not varied else Reason.VARIED, said
        )
    return rows
