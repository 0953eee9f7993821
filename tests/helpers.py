import functools
import json
import os
import re
import subprocess
import sys
import textwrap
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from ampcheck import AuditError, assert_accurate
from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.plan import plan
from ampcheck._audit.run import run
from ampcheck._audit.selection import Selection
from ampcheck._cli import main
from ampcheck._emulation import is_emulating
from ampcheck._formats import BF16, FP16
from ampcheck._judge.judge import judge_tensor
from ampcheck._ops import OPS, Op
from ampcheck._oracle.arithmetic import Rounds
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twin import Twin
from ampcheck._precision import Precision
from ampcheck._results import Finding, Reason, Result, Run, Verdict
from ampcheck._results.file import to_json
from ampcheck._worker import own_workers

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs" / "examples"
HALVES = [FP16, BF16]
# A background job starts with SIGINT ignored, and these tests may be one.
IN_FOREGROUND = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "from ampcheck._cli import main; main()"
)
GPU = "emulated" if is_emulating() else "cuda"  # the place of the tests marked `gpu`


def reference(op, *inputs, fmt=FP16, cotangent=None, **attrs):
    """The oracle for a catalogue op, an Op or a bare formula. Float inputs are rounded first."""
    op = OPS[op] if isinstance(op, str) else op if isinstance(op, Op) else Op("test", op)
    arrays = [np.asarray(x) for x in inputs]
    arrays = [x if x.dtype.kind in "iub" else fmt.round(x) for x in arrays]
    defaults = {name: parameter.default for name, parameter in op.attrs.items()}

    def draw(output, shape, _):
        values = np.random.default_rng(7).normal(size=shape) if cotangent is None else cotangent
        return fmt.round(np.broadcast_to(values, shape))

    named = dict(zip(op.inputs, arrays, strict=True))
    return Reference(op, named, defaults | attrs, Precision.of(fmt, named), draw)


def run_of(ref, arithmetic, *variant):
    """The formula as a kernel: its tensors in their own dtypes."""
    found = {name: each.value for name, each in ref.run(arithmetic, *variant).items()}
    return {
        name: ref.format_of(name).round(x) if x.dtype.kind == "f" else x
        for name, x in found.items()
    }


def stepwise_run(ref):
    return run_of(ref, Twin(ref.precision, Rounds.EACH_STEP))


def verdict(got, ref, tensor="out", tolerance="auto"):
    return judge_tensor(ref.format_of(tensor).round(got), ref, tensor, tolerance)


def outcome(got, ref, tensor="out", tolerance="auto"):
    found = verdict(got, ref, tensor, tolerance)
    return found.status, found.reason


def outcomes_of(got, op, *inputs, **attrs):
    """(status, reason) by tensor, from `assert_accurate`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = assert_accurate(got, op, *inputs, **attrs)
    except AuditError as error:
        rows = error.results
    return {row["tensor"]: (row["status"], row["reason"]) for row in rows}


def normal(*shape, mean=0.0, std=1.0, seed=0):
    return np.random.default_rng(seed).normal(mean, std, shape)


def uniform(*shape, low=0.0, high=1.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape)


def audit(only=None, **selection):
    """Verdicts by result id. `only` is a set of `op/case`."""
    if only:
        selection["names"] = sorted({name.partition("/")[0] for name in only})
    chosen = Selection(**selection)
    checks = [c for c in plan(chosen) if not only or f"{c.spec.op}/{c.case.name}" in only]
    return {result.id: result.verdict for result in results_of(checks)}


def results_of(checks):
    with own_workers():
        return [result for each in run(checks, InlineExecutor()) for result in each.results]


def verdict_of(status, reason=None, detail=None, **figures):
    findings = [Finding.of(Reason.of(reason, status), detail or "")] if reason else []
    return Verdict(tuple(findings), **figures)


def saved(cli, verdicts, name="saved.json", spec="specs/s.yaml", complete=True, all_cases=True):
    """A results file of verdicts by `case` or `op:case`."""
    results = []
    for key, found in verdicts.items():
        op, case = key.split(":") if re.fullmatch(r"[^ :]+:\w+", key) else ("mean", key)
        where = (op, case, "torch", "cpu", "bf16", "out")
        results.append(Result(*where, found, source=f"{spec}:7", command="ampcheck run"))
    return cli.write(name, to_json(Run({"seed": 0}, results, complete, all_cases)))


@functools.cache
def catalogue(backend, *ops):
    return audit(names=ops, backends=[backend], places=["cpu"])


@dataclass
class Ran:
    code: int
    out: str
    err: str
    document: dict | None

    @property
    def rows(self):
        return {row["id"]: row for row in self.document["results"]}

    @property
    def outcomes(self):
        """(status, reason) by `case/tensor`, for a run with one backend, place and dtype."""
        rows = self.document["results"]
        return {f"{r['case']}/{r['tensor']}": (r["status"], r["reason"]) for r in rows}

    @property
    def said(self):
        """All output, with the wrapping undone."""
        return " ".join((self.out + self.err).split())


@dataclass
class Cli:
    folder: Path

    def __call__(self, *args):
        saved = self.folder / "results.json"
        saved.unlink(missing_ok=True)
        words = list(map(str, args))
        if words[0] in ("run", "report") and not {"--json", "--help"} & set(words):
            words += ["--json", str(saved)]
        with mock.patch.object(os, "execve", _as_a_child):
            result = CliRunner().invoke(main, words, catch_exceptions=False, env={"COLUMNS": "80"})
        document = json.loads(saved.read_text(), parse_constant=_refuse) if saved.exists() else None
        return Ran(result.exit_code, result.stdout, result.stderr, document)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return name


def _as_a_child(program, words, environment):
    """For a command that starts again under `emulate`, which would replace the tests' process."""
    ran = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    print(ran.stdout, end="")
    print(ran.stderr, end="", file=sys.stderr)
    sys.exit(ran.returncode)


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("waited in vain")


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
