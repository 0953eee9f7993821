"""Writes a failing trial as a standalone script, and runs it to see that it shows the fault."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from ampcheck._audit.plan import Check
from ampcheck._errors import printable, shortened
from ampcheck._explain.script.calls import Reproducer
from ampcheck._explain.script.templates import templates_for
from ampcheck._explain.script.tensors import WHOLE_WORDS
from ampcheck._explain.script.verdicts import comparison
from ampcheck._explain.trial import Trial
from ampcheck._files import SCRIPT_MARK, require_writable
from ampcheck._machine import limited_to
from ampcheck._worker.client import STARTUP_SECONDS
from ampcheck._worker.watchdog import run_watched


def script_for(trial: Trial, result_id: str, path: Path, varies: bool = False) -> str:
    reproducer = Reproducer(trial)
    setup, compared = reproducer.setup(path.resolve().parent), comparison(reproducer, varies)
    body = f"{reproducer.statements}\n\n{setup}\n{compared}".lstrip()
    about = f"{result_id}: {trial.verdict.reason}. Exits 1 while the fault lives."
    comments = textwrap.wrap(printable(about), 98, **WHOLE_WORDS)
    # The first two lines are where Python would take a name's "coding:" for an encoding.
    heading = ["#!/usr/bin/env python3", SCRIPT_MARK, *(f"# {each}" for each in comments)]
    return "\n".join([*heading, *reproducer.imports(body), "", body, ""])


def failure_to_reproduce(path: Path, trial: Trial) -> str | None:
    """Why the script does not show the fault. None if it does."""
    try:
        ran = run_watched(
            [sys.executable, "-P", str(path.absolute())],
            timeout=trial.check.selection.timeout + (30 if trial.hangs else STARTUP_SECONDS),
            env=os.environ | limited_to(trial.check.threads),
        )
    except subprocess.TimeoutExpired:
        return None if trial.hangs else "it did not finish"
    if ran.returncode == 0:
        return "it exits 0"
    started, compared = (re.search(f"^{word} ", ran.stdout, re.M) for word in ("running", "got"))
    if started and bool(compared) == trial.verdict.measured:
        return None
    return f"it stops with {shortened(ran.stderr.strip().rpartition(chr(10))[2], 200)!r}"


def require_script(path: Path, checks: list[Check]) -> None:
    """Refuses before the run what could not be written after it."""
    for backend in {backend for check in checks for backend, _ in check.targets}:
        templates_for(backend, "cpu", any(c.kernel or c.kernel_grad for c in checks))
    require_writable(path)
