"""The pages of `ampcheck doctor`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ampcheck._reports.findings import print_diagnostics, print_findings
from ampcheck._reports.summary import as_table, matrix_of
from ampcheck._reports.text import STYLES, label, new_table, plain, print_wrapped
from ampcheck._results import Reason, Result, Run, Status, Verdict, grouped
from ampcheck._results.review import Review
from ampcheck._results.self_test import Trial, is_trusted
from ampcheck._results.wording import listed
from ampcheck._tensors import is_gradient

_LEGEND = (
    "FB: forward and backward. F: forward, with no backward to look for. F only: forward, but the "
    "backward kernel is missing. via fp32: no 16-bit kernel ran. This says what runs, not what is "
    "right: `ampcheck run` says that."
)
_NO_TEST = "ampcheck has no kernels for this backend"


def print_machine(
    console: Console,
    environment: Mapping[str, Any],
    refusals: Mapping[tuple[str, str], Verdict | None],
) -> None:
    names = "ampcheck", "python", "numpy", "ml_dtypes"
    versions = ", ".join(f"{name} {environment[name]}" for name in names)
    console.print(plain(f"{versions}\n{environment['platform']}, {environment['cpus']} CPUs\n"))
    columns = [*(Column(no_wrap=True) for _ in range(3)), Column(overflow="fold")]
    table = Table.grid(*columns, padding=(0, 2))
    for (backend, place), refusal in refusals.items():
        if refusal is None:
            facts = environment["backends"][backend][place].items()
            state, said = Text("ready", "green"), ", ".join(f"{k} {v}" for k, v in facts)
        elif refusal.reason == Reason.OTHER_PLACE:
            continue
        else:
            state, said = Text("no", "yellow"), f"{refusal.reason}: {refusal.detail}"
        table.add_row(plain(backend), plain(place), state, plain(said))
    console.print(table)


def print_support(console: Console, results: Sequence[Result]) -> None:
    ran = [result for result in results if result.verdict.status is not Status.SKIPPED]
    for backend, own in grouped(ran, lambda r: r.backend).items():
        console.print()
        console.print(as_table(backend, *matrix_of(own, _cell)))
    if ran:
        console.print(f"\n{_LEGEND}\n")
    errors = [result for result in ran if result.verdict.status is Status.ERROR]
    print_findings(console, Review(Run({}, errors), red={r.id: "" for r in errors}), brief=True)
    print_diagnostics(console, [r for r in ran if r.verdict.status is Status.UNSUPPORTED])


def print_trials(console: Console, trials: Mapping[tuple[str, str], Sequence[Trial]]) -> None:
    table = new_table("backend", "place", "right", "verdicts", "on")
    for target, own in trials.items():
        state = Text("trusted", "green") if is_trusted(own) else Text("NOT TRUSTED", "bold red")
        right = f"{sum(trial.is_right for trial in own)} of {len(own)}"
        kernels = listed(trial.about for trial in own)
        cells = (right, state, kernels) if own else ("-", Text("not tested", "yellow"), _NO_TEST)
        table.add_row(*map(plain, target), *cells)
    console.print()
    console.print(table)
    console.print()
    for (backend, place), own in trials.items():
        for about, wrong in grouped((t for t in own if not t.is_right), lambda t: t.about).items():
            console.print(plain(f"{backend} on {place}, {about}", "bold red"))
            _print_miss(console, wrong[0])
            console.print()


def _print_miss(console: Console, trial: Trial) -> None:
    due = f"fail ({trial.reason})" if trial.reason else "pass"
    if (result := trial.result) is None:
        print_wrapped(console, f"Expected {due}, and got no result.")
        return
    verdict = result.verdict
    got = f"{label(verdict)} ({verdict.reason})" if verdict.reason else label(verdict)
    detail = verdict.detail or ""
    print_wrapped(console, f"Expected {due} for {result.tensor}, and got {got}. {detail}")
    console.print(plain(f"  {result.command}"), soft_wrap=True)


def _cell(results: Sequence[Result]) -> Text:
    forward = results[0].verdict
    backward = next((r.verdict for r in results if is_gradient(r.tensor)), None)
    if forward.status in (Status.UNSUPPORTED, Status.ERROR):
        word = "error" if forward.status is Status.ERROR else (forward.reason or "")
        return Text(word.replace("_", " "), STYLES[forward.status])
    how = " via fp32" if any(Reason.FP32_FALLBACK in r.verdict.caveats for r in results) else ""
    if backward is None or backward.reason in (Reason.NO_AUTODIFF, Reason.NO_REFERENCE_GRADIENT):
        return Text(f"F{how}", "green")
    if backward.status in (Status.UNSUPPORTED, Status.ERROR):
        word = "F, B error" if backward.status is Status.ERROR else "F only"
        return Text(word + how, "bold yellow")
    return Text(f"FB{how}", "green")
