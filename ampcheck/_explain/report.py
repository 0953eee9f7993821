"""The output of `ampcheck explain`."""

from pathlib import Path

import numpy as np
from rich.console import Console

from ampcheck._audit.plan import Check
from ampcheck._explain.causes import Cause
from ampcheck._explain.explanation import Explanation, WorstElement, explain_finding, reproduce
from ampcheck._explain.script import failure_to_reproduce, script_for
from ampcheck._explain.shared_runs import RUNS_IF_VARYING
from ampcheck._explain.shrink import period_of
from ampcheck._explain.trial import Trial, layout_name
from ampcheck._files import write_whole
from ampcheck._formats import Array, format_of, widen
from ampcheck._reports.text import (
    make_console,
    new_table,
    plain,
    pooled_figures,
    print_wrapped,
    styled,
)
from ampcheck._results import Reason, Result, Status, Verdict
from ampcheck._results.review import Exit
from ampcheck._results.wording import described

_SHOWN_VALUES = 16


def explain_result(result: Result, check: Check, script: Path | None) -> Exit:
    console, verdict = make_console(), result.verdict
    if verdict.reason in (Reason.DETACHED_OUTPUT, Reason.RACE):
        print_wrapped(console, f"{verdict.status} {result.id}: {verdict.detail}", "")
        print_wrapped(console, "No value is wrong, so there is no experiment and no script.")
        return Exit.FINDINGS if script else Exit.OK
    with reproduce(result, check) as finding:
        if finding is None:
            print_wrapped(console, f"{verdict.status} {result.id}: {verdict.detail}", "")
            print_wrapped(console, "It did not come back in further runs, so no experiment ran.")
            return Exit.FINDINGS if script else Exit.OK
        if isinstance(finding, Cause):
            console.print(styled(verdict) + plain(f" {result.id}"), soft_wrap=True)
            print_wrapped(console, f"{verdict.reason}: {verdict.detail}")
            _heading(console, f"Likely cause: {finding.title}")
            print_wrapped(console, finding.evidence)
            if script:
                print_wrapped(console, "A script makes one plain call, so it cannot show this.")
            return Exit.FINDINGS if script else Exit.OK
        make_console(stderr=True).print(plain(f"Experimenting on {result.id}"), soft_wrap=True)
        found = explain_finding(finding)
        print_explanation(console, result, found)
        if not script:
            return Exit.OK
        write_whole(script, script_for(found.smallest, result.id, script, found.varies))
        failure = failure_to_reproduce(script, found.smallest)
    outcome = f"but it does not show the fault: {failure}" if failure else "and it shows the fault"
    console.print()
    print_wrapped(console, f"Wrote {script} and ran it, {outcome}.", "")
    return Exit.FINDINGS if failure else Exit.OK


def print_explanation(console: Console, result: Result, found: Explanation) -> None:
    verdict = found.finding.verdict
    console.print(styled(verdict) + plain(f" {result.id}"), soft_wrap=True)
    print_wrapped(console, f"{verdict.reason}: {verdict.detail}")
    if verdict.noise is not None:
        print_wrapped(console, pooled_figures(verdict))
    _print_case(console, found.finding)
    if found.worst_elements:
        _heading(console, "Worst elements")
        _print_worst_elements(console, found.worst_elements)
        if verdict.reason == Reason.WRONG_INDEX:
            print_wrapped(console, "These are the values that the indices select.", "")
    _print_causes(console, found)
    if found.can_widen:
        _print_fp32(console, found)
    _heading(console, "Smallest failing input" + " (the search hit its limit)" * found.gave_up)
    _print_case(console, found.smallest)
    smallest = found.smallest.verdict
    print_wrapped(console, described(smallest.worst) if smallest.worst else str(smallest.detail))
    for each in found.thresholds:
        good, bad = (f"{n:,}" if isinstance(n, int) else f"{n:.8g}" for n in (each.good, each.bad))
        print_wrapped(
            console,
            f"Threshold in {each.what}: it {_does(each.verdict)} at {good} "
            f"and {_does(smallest)} at {bad}.",
        )


def _does(verdict: Verdict) -> str:
    words = {Status.PASS: "passes", Status.WARN: "warns", Status.FAIL: "fails"}
    return words.get(verdict.status, f"ends in `{verdict.status}`")


def _heading(console: Console, text: str) -> None:
    console.print()
    console.print(plain(text, "bold"))


def _print_worst_elements(console: Console, worst_elements: list[WorstElement]) -> None:
    operands = [name.removeprefix("the ") for name in worst_elements[0].operands]
    table = new_table("index", *operands, "got", "expected", "budget", numbers=len(operands) + 3)
    for each in worst_elements:
        numbers = (*each.operands.values(), each.element.got, each.element.expected)
        budget = "-" if each.budget is None else f"{each.budget:.2g}"
        table.add_row(str(list(each.element.index)), *(f"{n:.6g}" for n in numbers), budget)
    console.print(table)


def _print_causes(console: Console, found: Explanation) -> None:
    for position, cause in enumerate(found.causes):
        _heading(console, f"{'Also' if position else 'Likely cause'}: {cause.title}")
        print_wrapped(console, cause.evidence)
    if not found.causes:
        _heading(console, "Likely cause: unknown")
        why = "No experiment on dtype, scale, length, order or layout gave evidence of one."
        if found.finding.verdict.worst is None:
            why = "There are no wrong values to experiment on: the message above is all we know."
        elif found.finding.verdict.reason == Reason.OVER_TOLERANCE and found.within_budget:
            why = "The kernel is within the derived budget. The spec's tolerance asks for more."
        print_wrapped(console, why)
    if found.studied is not found.finding:
        shapes = (f"{name} {list(x.shape)}" for name, x in found.studied.inputs.items())
        print_wrapped(console, f"The experiments ran on a part of the case: {', '.join(shapes)}.")


def _print_fp32(console: Console, found: Explanation) -> None:
    verdict = found.in_fp32
    _heading(console, f"In fp32, rounded once: {verdict.status if verdict else 'not known'}")
    if verdict is None:
        refusal = found.why_no_fp32
        answer = f"In fp32 it gave no result. {refusal.detail}" if refusal else None
        answer = answer or "The kernel gave no result that was computed in fp32."
    elif verdict.status is Status.PASS:
        runs = f" It passed {RUNS_IF_VARYING} runs." * found.varies
        answer = f"Keeping this op in fp32, out of autocast, cures this case.{runs}"
        answer = (
            f"It passes, which says little here. {verdict.detail}" if verdict.reason else answer
        )
    else:
        helps = verdict.status.severity < found.finding.verdict.status.severity
        answer = f"fp32 {'helps, but does not cure' if helps else 'does not cure'} this case: "
        answer += f"{described(verdict.worst)}." if verdict.worst else str(verdict.detail)
    print_wrapped(console, answer)


def _print_case(console: Console, trial: Trial) -> None:
    for name, x in trial.arrays.items():
        fmt, layout = format_of(x), trial.layouts.get(name, "contiguous")
        kind = (fmt.name if fmt else x.dtype.name) + f", {layout_name(layout)}" * (
            layout != "contiguous"
        )
        print_wrapped(console, f"{name.removeprefix('the ')} {list(x.shape)} {kind}: {_values(x)}")
    if trial.attrs:
        print_wrapped(console, ", ".join(f"{key}={value}" for key, value in trial.attrs.items()))


def _values(x: Array) -> str:
    period = widen(period_of(x))
    if len(period) <= _SHOWN_VALUES:
        listed = ", ".join(f"{value:.8g}" for value in period) or "empty"
        repeats = len(period) < x.size
        return f"all {listed}" if repeats and len(period) == 1 else listed + ", repeated" * repeats
    finite = period[np.isfinite(period)]
    words = [f"from {finite.min():.4g} to {finite.max():.4g}"] if finite.size else []
    odd = " and ".join(map(str, np.unique(period[~np.isfinite(period)])))
    return ", with ".join(filter(None, [*words, odd]))
