"""From an example to checks, and to a row for all that they leave out. Both forms of `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck._audit.plan import Check, matches
from ampcheck._audit.selection import Selection
from ampcheck._compare.cases import CASES, EXAMPLE, Example
from ampcheck._compare.variations import VARIATIONS, NewLayout
from ampcheck._errors import InputError, unknown
from ampcheck._formats import Format
from ampcheck._results import Finding, Reason, Result, Run, Status, Verdict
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
    unrelated: Sequence[str]  # weights of the reference, in whose place the kernel has others

    def completed(self, run: Run) -> Run:
        """The run with the rows for its gaps. Raises if the two sides had unrelated weights."""
        measured = [row for row in run.results if row.verdict.measured]
        # Weights that the kernel derives from the reference's look unrelated too, but it passes.
        outputs = [row for row in measured if not is_gradient(row.tensor)]
        first = [row.verdict for row in outputs if row.case == outputs[0].case]
        if self.unrelated and any(x.status is Status.FAIL and x.worst for x in first):
            raise InputError(
                "the results differ, and so do the weights: the kernel has none with the values "
                f"of the reference's {', '.join(self.unrelated)}. Copy those into the kernel's, as "
                "they are, transposed or packed, or give both the same names and shapes."
            )
        gaps = [
            replace(row, case=case or row.case, tensor=tensor, verdict=verdict)
            for row in measured[:1]
            for (case, tensor), verdict in self.gaps.items()
        ]
        return replace(run, results=[*map(_advised, run.results), *gaps])


def _advised(row: Result) -> Result:
    is_overwritten = Reason.INPUT_MODIFIED in row.verdict.reasons
    return replace(row, verdict=row.verdict.plus(_MAY_OVERWRITE)) if is_overwritten else row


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
    unrelated: Sequence[str],
) -> Plan:
    """`command` repeats the case of that name. `unpaired` has a verdict by row."""
    require_cases(selection.cases)
    gaps = {("", tensor): verdict for tensor, verdict in unpaired.items()}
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
    return Plan([Check(selection, spec, x, fmt, kernel, None) for x in cases], gaps, unrelated)
