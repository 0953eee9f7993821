"""The text of an explanation, from a comparison's results and its plans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ampcheck._audit.plan import Check
from ampcheck._compare.plan import Plan
from ampcheck._errors import printable
from ampcheck._explain.comparison.causes import likely_causes
from ampcheck._explain.comparison.script import reproduced
from ampcheck._explain.comparison.smallest import smallest, space_of
from ampcheck._explain.comparison.trial import ComparedTrial
from ampcheck._explain.experiments import state
from ampcheck._explain.report import described_inputs
from ampcheck._explain.trial import Trial
from ampcheck._gate.outcome import outcome_of
from ampcheck._gate.review import review
from ampcheck._reports.faults import Fault, faults_of
from ampcheck._reports.findings import as_text
from ampcheck._results import Logic, Reason, Result, Run, Status, Verdict
from ampcheck._results.review import Exit
from ampcheck._results.wording import described, worded
from ampcheck._tensors import is_cotangent
from ampcheck._worker import own_workers

# The experiments call the kernel dozens of times, so a costly case gives way to the smallest.
_MOST_ELEMENTS, _MOST_WORK = 2**18, 0.2
_TRIES = 10
_NO_FURTHER_CALL = (
    Reason.DEVICE_FAULT,
    Reason.OUT_OF_MEMORY,
    Reason.INTERNAL_ERROR,
    Reason.TIMEOUT,
)


@dataclass(frozen=True)
class Explained:
    text: str
    code: Exit


@np.errstate(all="ignore")
def explained(run: Run, plans: Sequence[Plan], script: Path | None, strict: bool) -> Explained:
    faults = faults_of(found := review(run, None, strict))
    if not faults:
        outcome = outcome_of(found)
        said = outcome.message or "There is no finding to explain."
        return Explained(
            _joined(said, as_text(found, with_expected=bool(outcome.code))), outcome.code
        )
    plan = next(x for x in plans if x.searcher.template.format.name == faults[0].worst.dtype)
    with own_workers():
        sections, is_shown = _sections(faults[0], plan, script)
    others = [f"  {each.as_message[0]}" for each in faults[1:]]
    sections += ["\n".join(["Other findings, which are not explained", *others])] * bool(others)
    return Explained(printable("\n\n".join(sections)), Exit.OK if is_shown else Exit.FINDINGS)


def _sections(fault: Fault, plan: Plan, script: Path | None) -> tuple[list[str], bool]:
    """With whether the script, if one is wanted, shows the fault."""
    row, (heading, *details) = fault.worst, fault.as_message
    sections = [_section(heading, *(x for x in details if x not in row.commands[1:]))]
    # A row that launched nothing is named after PyTorch's backend, even if Triton's has run it.
    backends = plan.searcher.template.selection.backends
    backend = row.backend if row.backend in backends or not backends else backends[0]
    plan = plan.with_settings(backends=[backend], places=[row.place])
    searcher, check = plan.searcher, next((x for x in plan.checks if x.case.name == row.case), None)
    if row.verdict.reason in _NO_FURTHER_CALL:
        return [*sections, "After that, no further call was made."], not script
    if check and "=" not in row.case and (space := space_of(searcher, check)):
        small_check, small_row = smallest(searcher, space, check, row)
    else:  # the search has shrunk it
        space, check = None, check or searcher.replayed(row.case)
        small_check, small_row = check, row

    def trial_of(row: Result, check: Check) -> Trial | None:
        first = ComparedTrial.like(row, _for_values(check, row.verdict), searcher.example, space)
        return _again(state.as_tuned(first, row.verdict), row.verdict)

    small = trial_of(small_row, small_check)
    is_cheap = small_check is not check and row.verdict.work <= _MOST_WORK
    is_cheap &= sum(math.prod(x.shape) for x in check.case.inputs.values()) <= _MOST_ELEMENTS
    studied = (is_cheap and trial_of(row, check)) or small
    for at, cause in enumerate(likely_causes(row.verdict, studied)):
        sections.append(
            _section(f"{'Also' if at else 'Likely cause'}: {cause.title}", cause.evidence)
        )
    shown = small or ComparedTrial.like(small_row, small_check, searcher.example, space)
    sections.append(_smallest_input(shown, small_row, is_searched=not space))
    if not script:
        return sections, True
    if small_row.verdict.logic is Logic.WRONG and not small:
        said, is_shown = _reproduced_in_fp32(shown, small_row, script)
    elif small:
        said, is_shown = reproduced(small, small_row, script)
    else:
        said, is_shown = "There is no script, since it would make one plain call.", False
    return [*sections, said], is_shown


def _reproduced_in_fp32(trial: Trial, row: Result, script: Path) -> tuple[str, bool]:
    """For wrong logic that 16 bits hide. A script cannot switch rounding off, but may widen."""
    found, exact = trial.wide.verdict, row.verdict.ranked[0].facts.get("rel_l2", 0)
    if not (
        found.is_finding and found.worst and math.isclose(found.rel_l2 or 0, exact, rel_tol=0.1)
    ):
        return "There is no script, since the kernel's rounding hides this in fp32 too.", False
    said, is_shown = reproduced(trial.wide, row, script, at_least=0.5)
    return (
        f"{said}\nIts inputs are in fp32, since rounding to {row.dtype} hides the fault.",
        is_shown,
    )


def _for_values(check: Check, verdict: Verdict) -> Check:
    """Wrong values lead the message, so an input that is written to must not stand in their way."""
    if not any(x.is_about_values and x.status is Status.FAIL for x in verdict.reasons):
        return check
    changed = (x.facts["tensors"] for x in verdict.findings if x.reason is Reason.INPUT_MODIFIED)
    names = {"cotangents" if is_cotangent(x) else x for each in changed for x in each}
    case = replace(check.case, may_overwrite={*check.case.may_overwrite, *names})
    return replace(check, case=case)


def _again(first: Trial, audited: Verdict) -> Trial | None:
    """A plain call that shows the finding. A kernel that varies gets a few tries."""
    if audited.reason in state.BY_REASON:
        return None
    tries = (first.but() if at else first for at in range(_TRIES if audited.varies else 1))
    return next((x for x in tries if x.verdict.status.severity >= audited.status.severity), None)


def _smallest_input(trial: Trial, row: Result, is_searched: bool) -> str:
    verdict = row.verdict
    lines = [*described_inputs(trial), *[f"The search's case is {row.case}."] * is_searched]
    lines.append(worded(verdict.ranked[0], row.tensor))
    return _section(
        "Smallest failing input", *lines, *[described(verdict.worst)] if verdict.worst else []
    )


def _section(heading: str, *lines: str) -> str:
    return "\n".join([heading, *(f"  {line}" for line in lines)])


def _joined(*parts: str) -> str:
    return "\n".join(filter(None, parts))
