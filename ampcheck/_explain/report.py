"""The output of `ampcheck explain`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import Console

from ampcheck._audit.plan import Check
from ampcheck._explain.explanation import Explanation, explain_finding, reproduce
from ampcheck._explain.script import failure_to_reproduce, script_for
from ampcheck._explain.shrink import period_of
from ampcheck._explain.trial import RUNS_IF_VARYING, Cause, Trial
from ampcheck._files import write_whole
from ampcheck._formats import Array, format_of, widen
from ampcheck._judge.judge import judge_tensor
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
from ampcheck._worker import own_workers

_SHOWN_VALUES = 16


def explain_result(result: Result, check: Check, script: Path | None) -> Exit:
    console = make_console()
    with own_workers():
        if not isinstance(finding := reproduce(result, check), Trial):
            _print_untried(console, result, finding, script)
            return Exit.FINDINGS if script else Exit.OK
        make_console(stderr=True).print(plain(f"Experimenting on {result.id}"), soft_wrap=True)
        found = explain_finding(finding)
        _print_explanation(console, result, found)
        if not script:
            return Exit.OK
        write_whole(script, script_for(found.smallest, result.id, script, found.studied.varies))
        failure = failure_to_reproduce(script, found.smallest)
    outcome = f"but it does not show the fault: {failure}" if failure else "and it shows the fault"
    console.print()
    print_wrapped(console, f"Wrote {script} and ran it, {outcome}.", "")
    return Exit.FINDINGS if failure else Exit.OK


def _print_untried(console: Console, result: Result, why: Cause | str, script: Path | None) -> None:
    if isinstance(why, str):
        print_wrapped(console, f"{result.verdict.status} {result.id}: {result.verdict.detail}", "")
        print_wrapped(console, why)
        return
    _print_verdict(console, result, result.verdict)
    _section(console, f"Likely cause: {why.title}", why.evidence)
    if script:
        print_wrapped(console, "A script makes one plain call, so it cannot show this.")


def _print_verdict(console: Console, result: Result, verdict: Verdict) -> None:
    console.print(styled(verdict) + plain(f" {result.id}"), soft_wrap=True)
    print_wrapped(console, f"{verdict.reason}: {verdict.detail}")


def _print_explanation(console: Console, result: Result, found: Explanation) -> None:
    _print_verdict(console, result, verdict := found.finding.verdict)
    if verdict.noise is not None:
        print_wrapped(console, pooled_figures(verdict))
    _print_case(console, found.finding)
    if verdict.worst:
        _print_worst_elements(console, found.finding)
    _print_causes(console, found)
    if found.finding.can_widen:
        _print_fp32(console, found)
    _section(console, "Smallest failing input" + " (the search hit its limit)" * found.gave_up)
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


def _section(console: Console, heading: str, text: str | None = None) -> None:
    console.print()
    console.print(plain(heading, "bold"))
    if text:
        print_wrapped(console, text)


@np.errstate(all="ignore")
def _print_worst_elements(console: Console, trial: Trial) -> None:
    """With a column for each array that has one value at an element."""
    operands = {name.removeprefix("the "): x for name, x in trial.arrays.items()}
    operands = {name: x for name, x in operands.items() if _lines_up(x, trial)}
    table = new_table("index", *operands, "got", "expected", "budget", numbers=len(operands) + 3)
    for each in trial.worst_elements:
        values = (widen(np.broadcast_to(x, trial.shape)[each.index]) for x in operands.values())
        numbers = (f"{n:.6g}" for n in (*map(float, values), each.got, each.expected))
        is_derived = trial.verdict.reason != Reason.OVER_TOLERANCE and np.isfinite(each.expected)
        budget = trial.budget_at(each) if is_derived else None
        table.add_row(str(list(each.index)), *numbers, "-" if budget is None else f"{budget:.2g}")
    _section(console, "Worst elements")
    console.print(table)
    if trial.verdict.reason == Reason.WRONG_INDEX:
        print_wrapped(console, "These are the values that the indices select.", "")


def _lines_up(x: Array, trial: Trial) -> bool:
    if trial.op.pointwise and x.ndim <= len(trial.shape):
        return all(n in (1, m) for n, m in zip(x.shape[::-1], trial.shape[::-1], strict=False))
    return x.shape == trial.shape


def _print_causes(console: Console, found: Explanation) -> None:
    causes = found.causes or [Cause("unknown", _why_unknown(found))]
    for position, (title, evidence) in enumerate(causes):
        _section(console, f"{'Also' if position else 'Likely cause'}: {title}", evidence)
    if found.studied is not found.finding:
        shapes = (f"{name} {list(x.shape)}" for name, x in found.studied.inputs.items())
        print_wrapped(console, f"The experiments ran on a part of the case: {', '.join(shapes)}.")


def _why_unknown(found: Explanation) -> str:
    verdict, trial = found.finding.verdict, found.studied
    if verdict.worst is None:
        return "There are no wrong values to experiment on: the message above is all we know."
    if verdict.reason == Reason.OVER_TOLERANCE and not trial.reference.approximate:
        derived = judge_tensor(trial.returned.tensors[trial.tensor], trial.reference, trial.tensor)
        if not derived.is_finding:
            return "The kernel is within the derived budget. The spec's tolerance asks for more."
    return "No experiment on dtype, scale, length, order or layout gave evidence of one."


def _print_fp32(console: Console, found: Explanation) -> None:
    if (verdict := found.in_fp32) is None:
        answer = "The kernel gave no result that was computed in fp32."
        if not found.finding.hangs and isinstance(refusal := found.studied.wide.answer, Verdict):
            answer = f"In fp32 it gave no result. {refusal.detail}"
    elif verdict.status is Status.PASS and verdict.reason:
        answer = f"It passes, which says little here. {verdict.detail}"
    elif verdict.status is Status.PASS:
        runs = f" It passed {RUNS_IF_VARYING} runs." * found.studied.varies
        answer = f"Keeping this op in fp32, out of autocast, cures this case.{runs}"
    else:
        helps = verdict.status.severity < found.finding.verdict.status.severity
        answer = f"fp32 {'helps, but does not cure' if helps else 'does not cure'} this case: "
        answer += f"{described(verdict.worst)}." if verdict.worst else str(verdict.detail)
    status = verdict.status if verdict else "not known"
    _section(console, f"In fp32, rounded once: {status}", answer)


def described_inputs(trial: Trial) -> Iterator[str]:
    for name, x in trial.arrays.items():
        fmt, layout = format_of(x), trial.odd_layouts.get(name)
        kind = (fmt.name if fmt else x.dtype.name) + f", {layout}" * bool(layout)
        yield f"{name.removeprefix('the ')} {list(x.shape)} {kind}: {_values(x)}"


def _print_case(console: Console, trial: Trial) -> None:
    for line in described_inputs(trial):
        print_wrapped(console, line)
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
