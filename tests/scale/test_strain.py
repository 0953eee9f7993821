import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and rlimits")

SPEC = """
    op: sum
    dtypes: [fp16]
    places: [cpu]
    kernel: k.py:kernel
    cases:
      - {name: before, inputs: {x: {values: [1]}}}
      - {name: bad, inputs: {x: {values: [2]}}}
      - {name: after, inputs: {x: {values: [3]}}}
"""


def program(*args, before="", **options):
    code = f"{before}\nfrom ampcheck._cli import main\nmain()"
    return subprocess.Popen(
        [sys.executable, "-c", code, *args],
        # Under a limit on files, Python would leave bytecode that is cut off.
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"},
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_results_that_a_full_disk_refuses_are_rescued(cli, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(cli.folder))
    ran = cli("report", "mean", "--case", "ones", "--json", "/dev/full", "--junit", "r.xml")
    assert (ran.code, "No space left" in ran.err, "4 pass" in ran.out) == (2, True, True)
    copy = re.search(r"The results are in (\S+)\.$", ran.err)[1]
    assert (cli("report", "--from", copy).code, Path("r.xml").exists()) == (0, True)


@pytest.mark.slow
def test_a_disk_that_fills_in_mid_write_keeps_the_old_file(cli):
    cli.write("r.json", "old")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    process = program("run", "mean", "--json", "r.json", before=limit, stdout=subprocess.PIPE)
    out, said = process.communicate(timeout=120)
    assert (process.returncode, "cannot write r.json" in said, "long_axis" in out) == (
        2,
        True,
        True,
    )
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("r.json", "old")]


@pytest.mark.slow
def test_a_full_standard_output(cli):
    with Path("/dev/full").open("w") as full:
        process = program("run", "mean", "--case", "ones", "--json", "r.json", stdout=full)
        _, said = process.communicate(timeout=120)
    assert (process.returncode, said) == (2, "cannot write the output: No space left on device\n")
    assert json.loads(Path("r.json").read_text())["complete"]


@pytest.mark.slow
def test_results_for_a_full_standard_output_are_rescued(cli, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(cli.folder))
    with Path("/dev/full").open("w") as full:
        args = ["report", "mean", "--case", "ones", "--json", "-", "--junit", "r.xml"]
        process = program(*args, stdout=full)
        _, said = process.communicate(timeout=120)
    copy = re.search(r"The results are in (\S+)\.$", said)[1]
    assert (process.returncode, Path(copy).exists(), Path("r.xml").exists()) == (2, True, True)


@pytest.mark.parametrize(
    ("backend", "fault", "reason"),
    [
        ("numpy", "import numpy; numpy.empty(2**50)", "out_of_memory"),
        pytest.param(
            "torch", "x.new_empty(2**50)", "out_of_memory", marks=pytest.mark.needs("torch")
        ),
        ("numpy", "import os; os.kill(os.getpid(), 9)", "crash"),
    ],
)
@pytest.mark.slow
def test_a_kernel_out_of_memory_costs_one_check(cli, backend, fault, reason):
    cli.write(
        "k.py", f"def kernel(x, **_):\n    if x[0] == 2:\n        {fault}\n    return x.sum()"
    )
    ran = cli("run", cli.write("s.yaml", SPEC), "--backend", backend)
    found = [ran.outcomes[f"{case}/out"] for case in ("before", "bad", "after")]
    assert found == [("pass", None), ("error", reason), ("pass", None)]
    assert "out of memory" in ran.said


@pytest.mark.slow
def test_a_killed_run_leaves_a_draft_of_its_results(cli):
    cli.write(
        "k.py",
        "import time\ndef kernel(x, **_):\n    time.sleep(600 * (x[0] == 2))\n    return x.sum()",
    )
    eager = "from ampcheck._cli import collect; collect._AUTOSAVE_SECONDS = 0"
    process = program("run", cli.write("s.yaml", SPEC), "--json", "r.json", before=eager)
    wait_until(Path("r.json").exists)
    process.kill()
    process.communicate()
    ran = cli("report", "--from", "r.json")
    assert (ran.code, ran.outcomes["before/out"], len(ran.rows)) == (3, ("pass", None), 2)


@pytest.mark.slow
def test_ten_thousand_cases(cli):
    case = "  - {{name: c{0}, inputs: {{x: {{values: [{0}, nan]}}}}}}\n"
    spec = "op: isnan\ndtypes: [fp16]\nplaces: [cpu]\ncases:\n" + "".join(
        map(case.format, range(10_000))
    )
    ran = cli("report", cli.write("s.yaml", spec), "--backend", "numpy")
    assert (ran.code, len(ran.rows), "10,000 results: 10,000 pass" in ran.said) == (0, 10_000, True)


@pytest.mark.parametrize(
    ("words", "unneeded"),
    [
        ("--help", "numpy pydantic rich yaml"),
        ("capture --help", "numpy pydantic rich yaml"),
        ("list", "ml_dtypes scipy torch ampcheck._judge ampcheck._oracle.evaluate"),
        ("validate", "ml_dtypes scipy torch ampcheck._judge ampcheck._oracle.evaluate"),
        ("run mean --dtype fp16 --case ones", "ml_dtypes scipy torch distributed"),
    ],
)
@pytest.mark.slow
def test_commands_import_only_what_they_need(cli, words, unneeded):
    tell = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    process = program(*words.split(), before=tell, stdout=subprocess.DEVNULL)
    imported = set(process.communicate(timeout=120)[1].split())
    assert (process.returncode, "click" in imported) == (0, True)
    assert imported & set(unneeded.split()) == set()
