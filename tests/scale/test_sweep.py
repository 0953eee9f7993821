import dataclasses
import json
import os
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import IN_FOREGROUND, ROOT, wait_until

from ampcheck._sweep.file import read_sweeps, to_json, updated
from ampcheck._sweep.plan import resumed
from ampcheck._sweep.record import Found, Sweep
from ampcheck._usercode import CodeRef, digest_of

SLAB = 2**24
ONE = 0x3C  # the slab of fp16's x from 1 to 1.25
NUMPY = ["--backend", "numpy", "--dtype", "fp16"]


def sweep(cli, op, slabs, *args, body=None, backend="numpy"):
    """Sweeps just these slabs, by resuming a sweep that has all the others."""
    code = None
    if body:
        cli.write("k.py", f"import numpy as np\ndef kernel(x, y):\n    {body}\n")
        code, args = CodeRef.parse("k.py:kernel", cli.folder), (*args, "--kernel", "k.py:kernel")
    done = Found(tuple(n for n in range(256) if n not in slabs))
    begun = Sweep(op, "fp16", backend, "cpu", code and str(code), digest_of([code]), found=done)
    cli.write("s.json", to_json([begun]))
    ran = cli("sweep", op, "--backend", backend, "--dtype", "fp16", "--json", "s.json", *args)
    return ran, read_sweeps(Path("s.json"))[-1]


@pytest.mark.slow
def test_the_histogram_counts_every_pair_once(cli):
    ran, swept = sweep(cli, "multiply", [ONE], "--jobs", 1)
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = values[ONE << 8 : ONE + 1 << 8, None].astype(float) * values.astype(float)
        equal = int(((exact.astype(np.float16) == exact) | np.isnan(exact)).sum())
    assert swept.found.histogram == {"equal": equal, "correctly_rounded": SLAB - equal}
    worst = swept.found.worst
    error = abs(Fraction(worst.got) - Fraction(worst.x) * Fraction(worst.y))
    assert (worst.ulps, error) == (0.5, Fraction(float(np.spacing(np.float16(worst.expected)))) / 2)
    with np.errstate(all="ignore"):
        errors = exact.astype(np.float16) - exact
    fits, squares = np.isfinite(errors), swept.found.squares[ONE]
    rel_l2 = np.linalg.norm(errors[fits]) / np.linalg.norm(exact[fits])
    assert (squares.rel_l2, squares.noise) == (pytest.approx(rel_l2), 1)
    assert "noise" not in ran.said  # the other slabs were stored without these figures
    assert (ran.code, "all 4,294,967,296 pairs" in ran.said) == (0, True)


@pytest.mark.slow
def test_one_wrong_pair_is_found(cli):
    body = "return np.where((x == 1.125) & (y == 3), np.float16(4.140625), x + y)"
    ran, swept = sweep(cli, "add", [ONE, ONE + 1], body=body)
    found = swept.found
    assert (ran.code, found.outside, found.histogram["4"], found.finding.status) == (
        1,
        1,
        1,
        "fail",
    )
    assert (found.worst.x, found.worst.y, found.worst.ulps) == (1.125, 3, 4)
    assert "at x=1.125, y=3: got 4.140625, expected 4.125" in ran.said


@pytest.mark.parametrize(
    ("op", "body", "code", "words"),
    [
        ("maximum", "return np.fmax(x, y)", 1, "fail nan_lost"),
        ("less", "return x <= y", 1, "tight budget: 256."),
        (
            "subtract",
            "return np.where(y == 3, np.float16('inf'), x - y)",
            1,
            "NaN or inf is wrong 256",
        ),
        ("add", "return (x + y).astype('f4')", 1, "fail wrong_dtype"),
        ("add", "x += y; return x", 1, "fail input_modified"),
        ("add", "raise ValueError('no')", 1, "error exception"),
        ("multiply", "r = x * y; return np.where(abs(r) < 2**-14, 0, r)", 0, "warn flushed"),
    ],
)
def test_verdicts(cli, op, body, code, words):
    ran, _ = sweep(cli, op, [ONE], "--jobs", 1, body=body)
    assert (ran.code, words in ran.said) == (code, True), ran.out


@pytest.mark.needs("distributed")
@pytest.mark.slow
def test_jobs_and_dask_give_the_same_sweep(cli, cluster):
    ways = ["--jobs", 1], ["--jobs", 2], ["--scheduler", cluster.scheduler_address]
    body = "return np.where(y == 3, x, x + y)"
    alone, *others = (sweep(cli, "add", [1, ONE, 200], *each, body=body)[1] for each in ways)
    assert (alone.found.outside, others) == (768, [alone, alone])


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_a_sweep_goes_on_after_an_interrupt(cli):
    """The last 240 slabs count as done from the start, to keep this short."""
    args = ["sweep", "multiply", "--backend", "torch", "--dtype", "bf16", "--jobs", "1"]
    path, done = Path("sweep-multiply.json"), Found(tuple(range(16, 256)))
    begun = Sweep("multiply", "bf16", "torch", "cpu", None, digest_of([]), found=done)
    before = to_json([begun])
    path.write_text(before)
    process = subprocess.Popen(
        [sys.executable, "-c", IN_FOREGROUND, *args],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
    )
    wait_until(lambda: len(read_sweeps(path)[-1].found.slabs) > 240)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert 240 < len(read_sweeps(path)[-1].found.slabs) < 256
    ran = cli(*args)
    found = read_sweeps(path)[-1].found
    assert (ran.code, "Resuming" in ran.said) == (0, True)
    assert (sum(found.histogram.values()), found.outside, found.worst.ulps) == (16 * SLAB, 0, 0.5)


@pytest.mark.slow
def test_a_finished_sweep_is_neither_reused_nor_lost(cli):
    _, finished = sweep(cli, "add", [ONE])
    other = dataclasses.replace(finished, dtype="bf16", found=Found((1,)), in_progress=True)
    anew = dataclasses.replace(finished, found=Found(), in_progress=True)
    assert resumed(anew, [finished, other], Path()) == anew
    assert updated([finished, other], [anew]) == [finished, other, anew]
    assert updated([other, anew], [finished]) == [other, finished]


@pytest.mark.slow
def test_a_kept_sweep_is_checked_against_the_library(cli):
    ran, kept = sweep(cli, "add", [])
    assert (ran.code, "Resuming" in ran.said, kept.found.histogram) == (0, True, {})
    older = dataclasses.replace(kept, library={"numpy": "1.0"}, in_progress=True)
    ran = cli("sweep", "add", *NUMPY, "--json", cli.write("s.json", to_json([older])))
    assert (ran.code, "--restart" in ran.said, "pass" in ran.out) == (2, True, False)


@pytest.mark.slow
def test_progress_is_not_kept_for_a_changed_module(cli):
    cli.write("part.py", "")
    _, kept = sweep(cli, "add", [], body="import part; return x + y")
    cli.write(
        "s.json", to_json([dataclasses.replace(kept, modules={"part": "0"}, in_progress=True)])
    )
    ran = cli("sweep", "add", *NUMPY, "--kernel", "k.py:kernel", "--json", "s.json")
    assert (ran.code, "The module part has changed" in ran.said) == (2, True)


@pytest.mark.slow
def test_progress_is_not_kept_for_a_changed_kernel(cli):
    sweep(cli, "add", [ONE], body="raise ValueError")
    cli.write("k.py", "def kernel(x, y):\n    return None\n")
    args = ["sweep", "add", *NUMPY, "--kernel", "k.py:kernel", "--json", "s.json"]
    ran = cli(*args)
    assert (ran.code, "--restart" in ran.said) == (2, True)
    assert "0 of 4,294,967,296 pairs" in cli(*args, "--restart").said


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["exp"], 2, "exhaustive for a unary op"),
        (["ad"], 2, "Did you mean 'add'"),
        (["add", "--dtype", "fp32"], 2, "up to 16 bits"),
        (["add", "--json", "-"], 2, "must name a file"),
        (["add", "--json", "mine.json"], 2, "left as it is"),
        (["add", "--place", "cuda:99", "--dtype", "fp16"], 3, "not available"),
        (["swiglu", *NUMPY], 3, "Nothing was measured"),
    ],
)
def test_refusals(cli, args, code, words):
    cli.write("mine.json", '{"format": 1, "results": []}')
    ran = cli("sweep", *args)
    assert (ran.code, words in ran.said) == (code, True), ran.said
    assert json.loads(Path("mine.json").read_text()) == {"format": 1, "results": []}


def test_the_format_1_sample_opens_whole():
    path = ROOT / "tests/samples/sweep1/sweep.json"
    stored = json.loads(path.read_text())
    stored["sweeps"][0]["found"]["squares"] = stored["sweeps"][0]["modules"] = {}
    assert json.loads(to_json(read_sweeps(path))) == stored
