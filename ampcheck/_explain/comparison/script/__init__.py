"""Writes a failing call as a script, and runs that to see that it shows the fault."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from ampcheck._errors import printable, shortened
from ampcheck._explain.comparison.script.assertions import (
    CALLING,
    ERROR,
    Request,
    Script,
    script_for,
)
from ampcheck._explain.comparison.script.expectation import expectation_of
from ampcheck._explain.experiments import memory
from ampcheck._explain.trial import RUNS_IF_VARYING, Trial
from ampcheck._files import saved_beside, write_whole
from ampcheck._machine import limited_to
from ampcheck._results import Reason, Result, Status
from ampcheck._worker.client import STARTUP_SECONDS
from ampcheck._worker.messages import ALLOCATIONS, Call
from ampcheck._worker.watchdog import run_watched


def reproduced(trial: Trial, row: Result, path: Path, at_least: float = 0) -> tuple[str, bool]:
    """Writes the script and runs it. Returns what to say, and whether it shows the fault.

    A mended kernel may keep `at_least` this share of the error.
    """
    request = _request(trial, row, path, at_least)
    worker = trial.check.worker(trial.backend)
    script = worker.run(functools.partial(script_for, request), _without_detached(trial))
    if not isinstance(script, Script):
        why = f", since {script}." if isinstance(script, str) else f". {script.detail}"
        return f"There is no script{why}", False
    if script.saved:
        write_whole(saved_beside(path), script.saved)
    write_whole(path, script.text)
    failure = _failure_to_reproduce(request, trial)
    files = f"{path} and {saved_beside(path).name}" if script.saved else path
    outcome = f"but it does not show the fault: {failure}" if failure else "and it shows the fault"
    lines = [f"Wrote {files} and ran it, {outcome}."]
    if request.is_interpreted:
        lines.append(f"It needs a GPU. Without one, run: ampcheck emulate {path}")
    if script.copied:
        lines.append(
            f"It has its own copy of {', '.join(script.copied)}, which cannot be imported."
        )
    return "\n".join(lines), not failure


def _without_detached(trial: Trial) -> Call:
    """Its call, without the cotangents of outputs that the kernel has cut off from autograd."""
    given, left_out = trial.call.cotangents, trial.returned.detached
    return replace(trial.call, cotangents={k: x for k, x in given.items() if k not in left_out})


def _request(trial: Trial, row: Result, path: Path, at_least: float) -> Request:
    verdict = trial.verdict
    first, is_measured = verdict.ranked[0], verdict.measured
    about = f"{row.id}: {row.verdict.reason}. It fails for as long as the kernel has that fault."
    is_outside = first.reason in (Reason.WROTE_OUTSIDE, Reason.READ_OUTSIDE)
    return Request(
        path,
        textwrap.wrap(printable(about), 98, break_long_words=False, break_on_hyphens=False),
        trial.tensor,
        first,
        expectation_of(trial).with_room(at_least)
        if verdict.worst and trial.got is not None
        else None,
        returns=is_measured,
        is_interpreted=bool(row.verdict.interpreted),
        is_guarded=is_outside or (is_measured and memory.depends_on(trial, trial.inputs)),
        is_unfilled=is_measured and memory.depends_on(trial, [ALLOCATIONS]),
        runs=RUNS_IF_VARYING if is_measured and trial.varies else 1,
    )


def _failure_to_reproduce(request: Request, trial: Trial) -> str | None:
    """Why the script does not show the fault. None if it does."""
    is_emulated = request.is_interpreted or trial.place == "emulated"
    path = str(request.path.absolute())
    python = [str(Path(__file__).parents[3] / "__main__.py"), "emulate"] * is_emulated
    try:
        ran = run_watched(
            [sys.executable, "-P", *python, path],
            timeout=trial.check.selection.timeout + STARTUP_SECONDS,
            env=os.environ | limited_to(trial.check.threads),
        )
    except subprocess.TimeoutExpired:
        return "it did not finish"
    if ran.returncode == 0:
        return "it exits 0"
    raised = re.findall(r"^([\w.]+(?:Error|Exception|Fault|Compile|Exit)\b.*)", ran.stderr, re.M)
    last = raised[-1] if raised else ran.stderr.strip().rpartition("\n")[2]
    if CALLING not in ran.stdout:
        return f"it stops with {shortened(last, 200)!r}"
    is_astray = request.is_guarded or bool(trial.odd_layouts)
    errors = re.findall(rf"^{ERROR} (\S+)", ran.stdout, re.M)
    if errors and request.expectation:
        # Another error would come from another input, and a mended kernel would have it too.
        ratio = float(errors[-1]) / (request.expectation.error or 1)
        is_steady = request.runs == 1 and not (is_astray or request.is_unfilled)
        return "its error is another" if is_steady and (ratio < 0.5 or ratio > 2) else None
    # Wrong values may be wrong indices, and a read outside a tensor may end the process.
    is_fatal = ran.returncode < 0 or "KernelFault" in last or ("Index" in last and is_astray)
    frames = re.findall(r'^  File "(.*)", line \d+, in (.*)', ran.stderr, re.M)
    is_ours = "AssertionError" in last and frames[-1:] == [(path, "<module>")]
    is_expected = is_ours if request.returns else trial.verdict.status is Status.ERROR
    return None if is_fatal or is_expected else f"it stops with {shortened(last, 200)!r}"
