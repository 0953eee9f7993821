"""Runs real pytest on a suite in a folder of its own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

INSIDE = Path(__file__).with_name("plugin") / "inside"


@dataclass
class Ran:
    code: int
    said: str
    outcomes: dict[str, str]  # by test: passed, xfail, skip, failure or error


def run_pytest(folder, *args, emulated=False, **variables):
    report = folder / "outcomes.xml"
    report.unlink(missing_ok=True)
    python = [sys.executable, *["-m", "ampcheck", "emulate"] * emulated]
    command = [*python, "-m", "pytest", "-p", "no:cacheprovider", f"--junitxml={report}", *args]
    usual = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    ran = subprocess.run(
        command, cwd=folder, env=usual | variables, capture_output=True, text=True, check=False
    )
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): _outcome_of(case) for case in cases}
    return Ran(ran.returncode, ran.stdout + ran.stderr, outcomes)


def _outcome_of(case):
    for each in case:
        return each.get("type", "").removeprefix("pytest.") or each.tag
    return "passed"
