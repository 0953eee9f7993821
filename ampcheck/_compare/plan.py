"""From an example to checks, and to a row for all that they leave out. Both forms of `compare`."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ampcheck._audit.plan import Check, matches
from ampcheck._audit.selection import Selection
from ampcheck._compare.cases import CASES, EXAMPLE, Example
from ampcheck._compare.contract import Contract
from ampcheck._compare.flatten import Binding
from ampcheck._compare.matching import Match
from ampcheck._compare.notes import with_inputs_named, without_needless_blindness
from ampcheck._compare.reach import Reach
from ampcheck._compare.searching import Searcher, coverage_rows
from ampcheck._compare.variations import VARIATIONS, NewLayout
from ampcheck._errors import InputError, UnrelatedWeights, described, unknown
from ampcheck._formats import Format
from ampcheck._results import Finding, Reason, Result, Run, Status, Verdict
from ampcheck._results.wording import listed
from ampcheck._search.subject import Input
from ampcheck._search.wording import Exclusion
from ampcheck._spec.cases import Spec
from ampcheck._tensors import OUT, is_gradient
from ampcheck._usercode import Code

_MAY_OVERWRITE = Finding.of(
    Reason.ADVICE, 'If that is meant, give `may_overwrite` its name, or "cotangents".'
)


@dataclass(frozen=True)
class Caller:
    """How long the user wants to search, and how they write an option."""

    command: Callable[[str], str]  # that repeats the case of this name
    spelled: Callable[[Exclusion], str]
    effort: float


@dataclass(frozen=True)
class Plan:
    """A comparison in one dtype."""

    checks: list[Check]  # those that need no search
    gaps: dict[tuple[str, str], Verdict]  # by case and tensor
    searcher: Searcher
    searches: bool

    @property
    def match(self) -> Match:
        return self.searcher.example.match

    def with_settings(self, **changes: Any) -> "Plan":
        searcher = replace(self.searcher, template=self.searcher.template.with_settings(**changes))
        return replace(
            self, checks=[x.with_settings(**changes) for x in self.checks], searcher=searcher
        )

    def searched(self, earlier: Sequence[Result]) -> list[Result]:
        """The rows of the search, given those of the checks, and then one for each argument."""
        earlier = [row for row in earlier if row.dtype == self.searcher.template.format.name]
        if not (
            self.searches and (first := next((x for x in earlier if x.verdict.measured), None))
        ):
            return []
        found = self.searcher.search(earlier) if self.searcher.effort else "`effort` is 0"
        rows = coverage_rows(self.searcher.example, found).items()
        said = [
            replace(first, case=EXAMPLE, tensor=name, verdict=verdict) for name, verdict in rows
        ]
        return [*([] if isinstance(found, str) else found.results), *said]

    def reset(self) -> None:
        """Takes the last case's tensors out of the reference, which another plan may use."""
        self.searcher.example.reference.reset(self.match.ours)

    def completed(self, run: Run) -> Run:
        """The run with the rows for its gaps. Raises if the two sides had unrelated weights."""
        measured = [row for row in run.results if row.verdict.measured]
        # Weights that the kernel derives from the reference's look unrelated too, but it passes.
        outputs = [row for row in measured if not is_gradient(row.tensor)]
        first = [row.verdict for row in outputs if row.case == outputs[0].case]
        if self.match.unrelated and any(x.status is Status.FAIL and x.worst for x in first):
            raise UnrelatedWeights(
                "the results differ, and so do the weights: the kernel has none with the values "
                f"of the reference's {', '.join(self.match.unrelated)}. Copy those into the "
                "kernel's, as they are, transposed or packed, or give both the same names and "
                "shapes."
            )
        gaps = [
            replace(row, case=case or row.case, tensor=tensor, verdict=verdict)
            for row in measured[:1]
            for (case, tensor), verdict in self.gaps.items()
        ]
        on_example = (x for x in measured if x.case == EXAMPLE and x.verdict.status is Status.FAIL)
        advised = functools.partial(self._advised, {row.tensor for row in on_example})
        rows = with_inputs_named(self.searcher.example, without_needless_blindness(run.results))
        return replace(run, results=[*map(advised, rows), *gaps])

    def _advised(self, failed: Collection[str], row: Result) -> Result:
        """`failed` are the tensors that fail on the example."""
        found = [_MAY_OVERWRITE] * (Reason.INPUT_MODIFIED in row.verdict.reasons)
        is_new = row.verdict.status is Status.FAIL and row.tensor not in failed
        if is_new and (varied := self.searcher.example.varied_in(row.case)):
            is_special = row.case in ("nan", "minus_inf")
            condition = f"{varied[0]}.isfinite().all()" if is_special else None
            line = self.searcher.spelled(Exclusion(varied, condition))
            found.append(
                Finding.of(
                    Reason.ADVICE, f"If the kernel need not take such values, pass `{line}`."
                )
            )
        if self.match.differing and row.verdict.status is Status.FAIL and row.verdict.worst:
            note = (
                f"The kernel ran with its own {listed(self.match.differing)}, whose values are not "
                "the reference's. If that is no fault of the kernel, copy the reference's into it."
            )
            found.append(Finding.of(Reason.ADVICE, note))
        return replace(row, verdict=row.verdict.plus(*found))


def inputs_named(
    option: str, wanted: Sequence[str], reach: Reach, synonyms: Mapping[int, str], *others: str
) -> list[str]:
    """The tensors that an option names, also as whole arguments, and by the kernel's `synonyms`."""
    theirs = {name: synonyms.get(at, name) for at, name in reach.positional.items()}
    theirs = {f"arg{at}": name for at, name in synonyms.items()} | theirs
    labels = [
        *((x, x) for x in (*reach.tensors, *others)),
        *((reach.label(at), reach.name_of(x)) for at, x in reach.repeats),
    ]
    known: list[dict[str, list[str]]] = [defaultdict(list), defaultdict(list)]
    for label, name in labels:
        first, *rest = label.split(".")
        for side, head in zip(known, (theirs.get(first, first), first), strict=True):
            for end in range(len(rest) + 1):
                side[".".join([head, *rest[:end]])].append(name)
    found = known[0] | known[1]
    if mistakes := [each for each in wanted if each not in found]:
        raise InputError(f"{option}: {unknown('argument', mistakes[0], found)}")
    return list(dict.fromkeys(name for each in wanted for name in found[each]))


def require_cases(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if "=" not in pattern and not any(matches(name, name, [pattern]) for name in CASES):
            raise InputError(unknown("case", pattern, CASES))


def with_contract(
    example: Example, keep: Sequence[str], assume: Any, synonyms: Mapping[int, str]
) -> Example:
    """The example under `keep` and `assume`, which must hold for the example itself."""
    options = example.match.settable.scalars
    kept = inputs_named("keep", keep, example.reference.reach, synonyms, *options)
    defaults = {name: x.value for name, x in options.items() if x.is_argument}
    example = replace(example, contract=Contract(frozenset(kept), assume, defaults))
    try:
        holds = not assume or example.assumed(Input(example.arrays), example.storages.layouts)
    except Exception as error:
        raise InputError(f"`assume` fails on the example: {described(error)}") from error
    if not holds:
        raise InputError("`assume` is false for the example itself")
    return example


def plan(
    example: Example,
    kernel_for: Callable[[Binding], Code],
    selection: Selection,
    fmt: Format,
    unpaired: Mapping[str, Verdict],
    caller: Caller,
) -> Plan:
    """`unpaired` has a verdict by row."""
    require_cases(selection.cases)
    gaps = {("", tensor): verdict for tensor, verdict in unpaired.items()}
    for name in example.storages.separated:
        gaps["", f"memory:{name}"] = Verdict.of(Reason.NOT_AS_GIVEN, argument=name)
    # A case that is asked for by name runs whatever it costs.
    omitted = {} if selection.cases else example.omitted_cases()
    for name, why in omitted.items():
        gaps[name, OUT] = Verdict.of(Reason.NOT_VARIED, f"This case was not run: {why}.")
    names = [name for name in CASES if matches(name, name, selection.cases) and name not in omitted]
    cases = []
    for case in filter(None, map(example.case, names)):
        if example.allows_case(case):
            cases.append(case)
        else:
            gaps[case.name, OUT] = Verdict.of(Reason.EXCLUDED)
    code, kernel, scope = (
        example.code,
        kernel_for(example.match.theirs),
        ([fmt.name], [example.place]),
    )
    spec = Spec(Path(code.module), example.name, *scope, cases, code, kernel, None, caller.command)
    template = Check(selection, spec, example.given_case, fmt, kernel, None)
    searcher = Searcher(example, template, kernel_for, caller.spelled, caller.effort)
    checks = [replace(template, case=each) for each in cases]
    checks += [searcher.replayed(name) for name in selection.cases if "=" in name]
    if not checks:
        is_layout = isinstance(VARIATIONS[names[0]], NewLayout)
        lack = "it would change no layout" if is_layout else "no argument's values allow it"
        lack = "`assume` excludes it" if (names[0], OUT) in gaps else lack
        raise InputError(f"this example has no case {names[0]!r}: {lack}")
    return Plan(checks, gaps, searcher, searches=not selection.cases)
