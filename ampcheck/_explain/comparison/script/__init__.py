"""Writes a failing call as a script, and runs that to see that it shows the fault."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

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


def reproduced(trial: Trial, row: Result, path: Path) -> tuple[str, bool]:
    """Writes the script and runs it. Returns what to say, and whether it shows the fault."""
    request = _request(trial, row, path)
    worker = trial.check.worker(trial.backend)
    script = worker.run(functools.partial(script_for, request), _without_detached(trial))
    if not isinstance(script, Script):
        why = script if isinstance(script, str) else script.detail
        return f"There is no script, since {why}.", False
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


def _request(trial: Trial, row: Result, path: Path) -> Request:
    verdict = trial.verdict
    first, is_measured = verdict.ranked[0], verdict.measured
    about = f"{row.id}: {first.reason}. It fails for as long as the kernel has that fault."
    is_outside = first.reason in (Reason.WROTE_OUTSIDE, Reason.READ_OUTSIDE)
    return Request(
        path,
        textwrap.wrap(printable(about), 98, break_long_words=False, break_on_hyphens=False),
        trial.tensor,
        first,
        expectation_of(trial) if verdict.worst and trial.got is not None else None,
        returns=is_measured,
        is_interpreted=bool(row.verdict.interpreted),
        is_guarded=is_outside or (is_measured and memory.depends_on(trial, trial.inputs)),
        is_unfilled=is_measured and memory.depends_on(trial, [ALLOCATIONS]),
        runs=RUNS_IF_VARYING if is_measured and trial.varies else 1,
    )


def _failure_to_reproduce(request: Request, trial: Trial) -> str | None:
    """Why the script does not show the fault. None if it does."""
    is_emulated = request.is_interpreted or trial.place == "emulated"
    python = [str(Path(__file__).parents[3] / "__main__.py"), "emulate"] * is_emulated
    try:
        ran = run_watched(
            [sys.executable, "-P", *python, str(request.path.absolute())],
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
    errors = re.findall(rf"^{ERROR} (\S+)", ran.stdout, re.M)
    if errors and request.expectation:
        # Another error would come from another input, and a mended kernel would have it too.
        ratio = float(errors[-1]) / (request.expectation.error or 1)
        is_steady = request.runs == 1 and not (
            request.is_guarded or request.is_unfilled or trial.odd_layouts
        )
        return (
            "its error is another"
            if is_steady and not (0.5 < ratio < 2 or np.isnan(ratio))
            else None
        )
    is_fatal = ran.returncode < 0 or "KernelFault" in last
    is_expected = (
        "AssertionError" in last if request.returns else trial.verdict.status is Status.ERROR
    )
    return None if is_fatal or is_expected else f"it stops with {shortened(last, 200)!r}"
