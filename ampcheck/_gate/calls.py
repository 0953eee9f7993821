"""One call of a test against what the baseline has on it.

Its rows go through the gate of specs. But a search chooses its inputs by what passes and fails, so
a baseline holds a call to its options and not to a list of cases, and knows a finding of the search
by what it needs.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from ampcheck._gate.coverage import by_check, check_of, is_outdated
from ampcheck._gate.record import FORMAT, SECTIONS, Baseline, Called, Entry
from ampcheck._gate.review import review
from ampcheck._gate.update import updated
from ampcheck._gate.worsening import has_grown_noisier, may_be_chance
from ampcheck._results import Logic, Result, Run, Status
from ampcheck._results.calls import Call, Options
from ampcheck._results.review import Review, kernel_of

_EXAMPLE = "example"
_EXPECTED = "The test expects it."


@dataclass(frozen=True)
class Made:
    """A call and its rows, whose ids do not name the test."""

    call: Call
    rows: list[Result]
    catalogue: str | None

    @cached_property
    def run(self) -> Run:
        return Run({"seed": 0, "catalogue": self.catalogue}, self.rows)

    def is_redrawn(self, before: Called) -> bool:
        """Whether its example has other values than then, as one without a seed does."""
        return before.values not in (None, self.call.values)

    def is_given(self, row: Result) -> bool:
        """Whether the user wrote its case."""
        return not self.call.varies or row.case == _EXAMPLE

    def is_searched(self, key: str) -> bool:
        return self.call.varies and "=" in key.rsplit("/", 4)[0].partition("/")[2]


def review_call(made: Made, before: Called | None, strict: bool) -> Review:
    """`before` is None without a baseline."""
    strict = strict or made.call.options.strict
    found = _against(made, before, strict) if before else review(made.run, None, strict)
    return _excusing(found, dict.fromkeys(made.call.expected, _EXPECTED))


def _excusing(found: Review, notes: dict[str, str]) -> Review:
    red = {key: why for key, why in found.red.items() if key not in notes}
    return replace(found, red=red, known=notes | found.known)


def _against(made: Made, before: Called, strict: bool) -> Review:
    is_redrawn = made.is_redrawn(before)
    kin = dict(_kin(made, before, is_redrawn))
    failing = {row.id for row in made.rows if row.verdict.is_finding or row.verdict.is_gap}
    unseen = [x for x in before.findings if made.is_searched(x) and x not in failing]
    fixed = review(made.run, _as_baseline(before, before.findings), strict).fixed
    fixed = [key for key in dict.fromkeys(fixed + unseen) if key not in kin.values()]
    # A fix or another option sends the search down another path.
    has_turned = bool(fixed) or _options_of(before) != made.call.options
    entries = dict(before.findings)
    for row in (row for row in made.rows if row.id in kin):
        if has_turned or is_redrawn or row.verdict.status is Status.WARN:
            entries[row.id] = _of_any_size(before.findings[kin[row.id]])
    found = review(made.run, _as_baseline(before, entries), strict)
    excused, noisier = {}, {}
    for row in made.rows:
        verdict, entry, usual = row.verdict, entries.get(row.id), before.noise.get(row.id, 1)
        if row.id not in found.red:
            is_plain = made.is_given(row) and check_of(row.id) in before.checks
            if is_plain and not entry and (why := has_grown_noisier(verdict, usual)):
                noisier[row.id] = why
        elif verdict.is_gap and made.is_searched(row.id) and has_turned:
            excused[row.id] = ""
        elif is_redrawn and any(key.endswith(f"/{row.tensor}") for key in before.findings):
            excused |= {row.id: ""} if may_be_chance(verdict, entry, usual) else {}
    lost = found.lost | dict(_less(made, before))
    found = _excusing(replace(found, red=found.red | noisier, lost=lost), excused)
    # A search that a new fault or an option has cut short does not show that a finding is gone.
    doubtful = unseen if found.red or lost else []
    return replace(found, fixed=[key for key in fixed if key not in doubtful])


def _kin(made: Made, before: Called, is_redrawn: bool) -> Iterator[tuple[str, str]]:
    """For a finding of the search on an input that is new, the entry for the same fault."""
    for row in made.rows:
        verdict = row.verdict
        if not (made.is_searched(row.id) and (verdict.is_finding or verdict.is_gap)):
            continue
        if row.id in before.findings and not is_redrawn:
            continue
        alike = [
            key
            for key, entry in before.findings.items()
            if kernel_of(key) == kernel_of(row.id) and entry.needs == verdict.needs
            if entry.status is verdict.status and (entry.needs or entry.reason == verdict.reason)
        ]
        own = [key for key in alike if key.endswith(f"/{row.tensor}")]
        # With other values, a few elements of another gradient may be right by chance.
        for key in (own or alike * (is_redrawn and bool(verdict.needs)))[:1]:
            yield row.id, row.id if row.id in own else key


def _of_any_size(entry: Entry) -> Entry:
    """Errors on two inputs of a few elements cannot be compared. A first NaN is still news."""
    figures = {"noise": math.inf, "error": math.inf, "outside": sys.maxsize}
    figures["unbounded"] = sys.maxsize if entry.unbounded else 0
    return entry.model_copy(update=figures | {"unknown": (*entry.unknown, "cause")})


def _less(made: Made, before: Called) -> Iterator[tuple[str, str]]:
    """By check, how the call checks less than it did."""
    ran, known = by_check(made.rows), _as_baseline(before, {})
    for key, check in before.checks.items():
        is_dropped = not check.spec and is_outdated(kernel_of(f"{key}/")[0], made.run, known)
        if key not in ran and not is_dropped:
            yield key, "did not run: its case, its dtype, its backend or its place is gone"
    for row in filter(made.is_given, made.rows):
        if row.verdict.logic is Logic.UNCHECKED and row.tensor in before.logic:
            yield check_of(row.id), f"no longer has the logic of {row.tensor} checked"
    for why in _narrower(made.call.options, _options_of(before)):
        yield from ((key, why) for key in [*before.checks][:1])


def _narrower(now: Options, before: Options) -> Iterator[str]:
    if now.cases and not (before.cases and {*before.cases} <= {*now.cases}):
        yield f"now runs only the case {', '.join(now.cases)}"
    if now.effort < before.effort:
        yield f"now searches with effort={now.effort:g}, and did with {before.effort:g}"
    for option in ("keep", "may_overwrite"):
        if added := sorted({*getattr(now, option)} - {*getattr(before, option)}):
            yield f"now has {', '.join(added)} under `{option}`"
    if now.assume and now.assume != before.assume:
        yield f"now assumes `{now.assume}`" + f", and did `{before.assume}`" * bool(before.assume)
    if before.strict and not now.strict:
        yield "is no longer strict"
    if now.arguments != before.arguments:
        yield f"had the arguments ({before.arguments or ''}), and now has ({now.arguments or ''})"


def _options_of(called: Called) -> Options:
    return Options(**{each.name: getattr(called, each.name) for each in fields(Options)})


def has_the_options(made: Made, before: Called) -> bool:
    return _options_of(before) == made.call.options


def _as_baseline(called: Called, findings: dict[str, Entry]) -> Baseline:
    sections: dict[str, Any] = {name: getattr(called, name) for name in SECTIONS}
    sections["findings"] = findings
    return Baseline.model_construct(format=FORMAT, seed=0, catalogue=called.catalogue, **sections)


def record_call(made: Made, before: Called) -> Called:
    """What the baseline keeps of a call: that, its old notes, and what cannot run here."""
    absent = {check_of(row.id) for row in made.rows if row.verdict.is_absent}
    entries = before.findings | {k: before.findings[x] for k, x in _kin(made, before, True)}
    ids = {row.id for row in made.rows}
    old = _as_baseline(
        before, {k: x for k, x in entries.items() if k in ids or check_of(k) in absent}
    )
    new = updated(replace(made.run, results=list(_telling(made)), all_cases=True), old)
    given = [row for row in made.rows if made.is_given(row)]
    checks = {key: new.checks[key] for key in by_check(given) if key in new.checks}
    kernels = {kernel_of(row.id)[0] for row in made.rows}
    passes = (row for row in given if row.verdict.status is Status.PASS)
    noise = {row.id: float(f"{row.verdict.noise or 0:.2g}") for row in passes}
    checked = {row.tensor for row in given if row.verdict.logic}
    unchecked = {row.tensor for row in given if row.verdict.logic is Logic.UNCHECKED}
    return Called.model_construct(
        **vars(made.call.options),
        # Only a finding depends on them. An example that has no seed would change every line.
        values=made.call.values if new.findings else None,
        catalogue=None if all(each.spec for each in checks.values()) else made.catalogue,
        noise={key: each for key, each in noise.items() if each > 1},
        logic=tuple(sorted(checked - unchecked)),
        note=before.note,
        findings=new.findings,
        measured={key: each for key, each in new.measured.items() if key in kernels},
        unsupported={key: each for key, each in new.unsupported.items() if key in kernels},
        checks=checks,
    )


def _telling(made: Made) -> Iterator[Result]:
    """Without the warnings of the search that only repeat one, as a race does on each input."""
    seen = set()
    for row in made.rows:
        kind = row.tensor, *row.verdict.reasons
        if not (made.is_searched(row.id) and row.verdict.status is Status.WARN and kind in seen):
            yield row
        seen.add(kind)
