"""What a comparison's rows say of each other, and of the case that each comes from."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ampcheck._compare.cases import EXAMPLE, Example
from ampcheck._compare.variations import VARIATIONS, NewLayout
from ampcheck._results import Finding, Reason, Result
from ampcheck._results.wording import listed


def changed_in(example: Example, name: str) -> tuple[str, ...]:
    """The tensors for whose sake a variation was made."""
    if not isinstance(variation := VARIATIONS[name], NewLayout):
        return example.varied_in(name)
    if not (variation.layout and (case := example.case(name))):
        return ("the incoming gradients",)
    return tuple(key for key, x in case.inputs.items() if x.layout == variation.layout)


def about(example: Example, name: str) -> str:
    """A variation in words, with the names of its tensors."""
    return f"{listed(changed_in(example, name), 6)}: {VARIATIONS[name].about}"


def with_inputs_named(example: Example, rows: Sequence[Result]) -> Iterator[Result]:
    """A finding in a variation says how that differs from the example."""

    @functools.cache
    def note(case: str) -> Finding:
        said = f"The case `{case}` changes {about(example, case)}."
        return Finding.of(Reason.INPUT, said, tensors=changed_in(example, case))

    for row in rows:
        is_noted = row.verdict.is_finding and row.case in VARIATIONS
        yield replace(row, verdict=row.verdict.plus(note(row.case))) if is_noted else row


def without_needless_blindness(rows: Sequence[Result]) -> list[Result]:
    """Other inputs only look for gross faults, so they need not be sharp if the example is.

    A search has had such an example, so that holds for its cases when they are replayed too.
    """
    sharp = {
        (row.backend, row.place, row.dtype, row.tensor)
        for row in rows
        if row.case == EXAMPLE and row.verdict.measured and Reason.BLIND not in row.verdict.reasons
    }

    def plain(row: Result) -> Result:
        findings = tuple(x for x in row.verdict.findings if x.reason is not Reason.BLIND)
        return replace(row, verdict=replace(row.verdict, findings=findings))

    def is_needless(row: Result) -> bool:
        if is_replay and "=" in row.case:
            return not any(each.facts.get("zeros_pass") for each in row.verdict.findings)
        return (row.backend, row.place, row.dtype, row.tensor) in sharp

    is_replay = all(row.case != EXAMPLE for row in rows)
    return [plain(row) if is_needless(row) else row for row in rows]
