"""From an example to checks, and to a row for all that they leave out. Both forms of `compare`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck._audit.plan import Check, matches
from ampcheck._audit.selection import Selection
from ampcheck._compare.cases import CASES, EXAMPLE, Example
from ampcheck._compare.matching import Match
from ampcheck._compare.reach import Reach
from ampcheck._compare.variations import VARIATIONS, NewLayout
from ampcheck._errors import InputError, unknown
from ampcheck._formats import Format
from ampcheck._results import Finding, Reason, Result, Run, Status, Verdict
from ampcheck._results.wording import listed
from ampcheck._spec.cases import Spec
from ampcheck._tensors import OUT, is_gradient
from ampcheck._usercode import Code

_MAY_OVERWRITE = Finding.of(
    Reason.ADVICE, 'If that is meant, give `may_overwrite` its name, or "cotangents".'
)


@dataclass(frozen=True)
class Plan:
    checks: list[Check]
    gaps: dict[tuple[str, str], Verdict]  # by case and tensor
    match: Match

    def completed(self, run: Run) -> Run:
        """The run with the rows for its gaps. Raises if the two sides had unrelated weights."""
        measured = [row for row in run.results if row.verdict.measured]
        # Weights that the kernel derives from the reference's look unrelated too, but it passes.
        outputs = [row for row in measured if not is_gradient(row.tensor)]
        first = [row.verdict for row in outputs if row.case == outputs[0].case]
        if self.match.unrelated and any(x.status is Status.FAIL and x.worst for x in first):
            raise InputError(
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
        return replace(run, results=[*map(self._advised, run.results), *gaps])

    def _advised(self, row: Result) -> Result:
        found = [_MAY_OVERWRITE] * (Reason.INPUT_MODIFIED in row.verdict.reasons)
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
    names = {id(each.tensor): name for name, each in reach.tensors.items()}
    labels = [
        *((x, x) for x in (*reach.tensors, *others)),
        *((reach.label(at), names[id(x)]) for at, x in reach.repeats),
    ]
    known: list[dict[str, list[str]]] = [defaultdict(list), defaultdict(list)]
    for label, name in labels:
        first, *rest = label.split(".")
        for side, head in zip(known, (theirs.get(first, first), first), strict=True):
            for end in range(len(rest) + 1):
                side[".".join([head, *rest[:end]])].append(name)
    found = known[0] | known[1]
    if mistakes := [each for each in wanted if each not in found]:
        raise InputError(f"{option}: {unknown('tensor argument', mistakes[0], found)}")
    return list(dict.fromkeys(name for each in wanted for name in found[each]))


def require_cases(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, name, [pattern]) for name in CASES):
            raise InputError(unknown("case", pattern, CASES))


def plan(
    example: Example,
    kernel: Code,
    selection: Selection,
    fmt: Format,
    command: Callable[[str], str],
    unpaired: Mapping[str, Verdict],
) -> Plan:
    """`command` repeats the case of that name. `unpaired` has a verdict by row."""
    require_cases(selection.cases)
    gaps = {("", tensor): verdict for tensor, verdict in unpaired.items()}
    for name in example.storages.separated:
        gaps["", f"input:{name}"] = Verdict.of(Reason.NOT_AS_GIVEN, argument=name)
    # A case that is asked for by name runs whatever it costs.
    omitted = {} if selection.cases else example.omitted_cases()
    names = [name for name in CASES if matches(name, name, selection.cases) and name not in omitted]
    if not (cases := list(filter(None, map(example.case, names)))):
        is_layout = isinstance(VARIATIONS[names[0]], NewLayout)
        lack = "it would change no layout" if is_layout else "no argument's values allow it"
        raise InputError(f"this example has no case {names[0]!r}: {lack}")
    for name, why in {} if selection.cases else example.unvaried().items():
        gaps[EXAMPLE, f"input:{name}"] = Verdict.of(Reason.NOT_VARIED, argument=name, why=why)
    for name, why in omitted.items():
        gaps[name, OUT] = Verdict.of(Reason.NOT_VARIED, f"This case was not run: {why}.")
    code, scope = example.code, ([fmt.name], [example.place])
    spec = Spec(Path(code.module), example.name, *scope, cases, code, kernel, None, command)
    return Plan([Check(selection, spec, x, fmt, kernel, None) for x in cases], gaps, example.match)
