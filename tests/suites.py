"""Runs real pytest on a suite in a folder of its own."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

INSIDE = Path(__file__).with_name("plugin") / "inside"


@dataclass
class Ran:
    code: int
    said: str
    outcomes: dict[str, str]  # by test: passed, xfail, skip, failure or error


def run_pytest(folder, *args, python=None, **variables):
    """With `python`, a list of arguments, it starts afresh. Else its process has PyTorch loaded."""
    report, log = folder / "outcomes.xml", folder / "pytest.log"
    report.unlink(missing_ok=True)
    args = ["-p", "no:cacheprovider", f"--junitxml={report}", *args]
    variables |= {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    if python is None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "scipy.special", "torch", "torch._dynamo"])
        (child := context.Process(target=_main, args=(folder, args, variables, log))).start()
        child.join()
        code = child.exitcode
    else:
        with log.open("w") as file:
            command = [sys.executable, *python, "-m", "pytest", *args]
            code = subprocess.call(command, cwd=folder, env=variables, stdout=file, stderr=file)
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): _outcome_of(case) for case in cases}
    return Ran(code, log.read_text(encoding="utf-8"), outcomes)


def _main(folder, args, variables, log):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(pytest.main(args))


def _outcome_of(case):
    for each in case:
        return each.get("type", "").removeprefix("pytest.") or each.tag
    return "passed"
