"""No output replaces an input, and no stale, cut or foreign file reads as a finished run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import junitparser
import numpy as np
import pytest
from helpers import ROOT, saved, verdict_of, wait_until

from ampcheck._results import Status

PASSED = verdict_of(Status.PASS)
SPEC = """
    op: mine
    reference: ref.py:same
    kernel: k.py:kernel
    dtypes: [fp16]
    places: [cpu]
    cases:
      - {name: a, inputs: {x: {file: x.npy}}, gradients: []}
      - {name: b, inputs: {x: {shape: [3]}}, gradients: []}
"""
KERNEL = """
    import importlib

    def kernel(x):
        return x * importlib.import_module("parts.scale").SCALE
"""
OUTPUTS = ("--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--html", "r.html")


@pytest.fixture
def project(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading ref.py adds its folder
    cli.write("s.yaml", SPEC)
    cli.write("k.py", KERNEL)
    cli.write("ref.py", "def same(x):\n    return x * 1\n")
    cli.write("parts/scale.py", "SCALE = 1\n")
    cli.write("parts/__init__.py", "")
    np.save("x.npy", np.arange(4.0))


def contents():
    files = (path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize(
    "words",
    [
        "run s.yaml --jobs 1 --json parts/../s.yaml",
        "run s.yaml --jobs 1 --json link.json",
        "run s.yaml --jobs 1 --json x.npy --case b",
        "report s.yaml --html k.py",
        "report s.yaml --junit ref.py",
        "report s.yaml --markdown parts/scale.py",
        "report s.yaml --baseline parts/__init__.py --update-baseline",
        "report s.yaml --baseline b.yaml --html b.yaml",
        "report s.yaml --baseline b.yaml --update-baseline --html ./b.yaml",
        "report s.yaml --html out --junit out/r.xml",
        "report s.yaml --json - --html -",
        "report --from saved.json --json parts/../saved.json",
        "explain s.yaml --script parts/scale.py",
        "explain s.yaml --script x.npy",
        "sweep add --json parts/__init__.py",
    ],
)
def test_an_output_is_refused_and_nothing_is_lost(cli, project, words):
    Path("link.json").symlink_to("s.yaml")
    cli("report", "--from", saved(cli, {"a": PASSED}), "--baseline", "b.yaml", "--update-baseline")
    Path("results.json").unlink()
    before = contents()
    ran = cli(*words.split())
    assert (ran.code, "overwrit" in ran.said, contents()) == (2, True, before)


@pytest.mark.parametrize("words", [["maen"], ["s.yaml", "--kernel", "kk.py:kernel"]])
def test_bad_usage_keeps_the_earlier_results(cli, project, words):
    before = Path(saved(cli, {"a": PASSED})).read_text()
    assert cli("run", *words, "--json", "saved.json").code == 2
    assert Path("saved.json").read_text() == before


@pytest.mark.parametrize("broken", ["s.yaml", "ref.py", "k.py"])
def test_a_file_that_does_not_load_outdates_the_earlier_results(cli, project, broken):
    assert cli("report", "--from", saved(cli, {"a": PASSED}), *OUTPUTS).code == 0
    cli.write(broken, "import no_such_module\n")
    assert cli("report", "s.yaml", "--jobs", "1", *OUTPUTS).code == 2
    again = cli("report", "--from", "r.json")
    assert (again.code, len(again.rows)) == (3, 1)
    assert junitparser.JUnitXml.fromfile("r.xml").errors
    assert Path("r.md").read_text().startswith("# ampcheck: red")


@pytest.mark.parametrize(
    "words",
    [
        "run mean --kernel a.py:f --kernel b.py:f",
        "run mean --seed=1 --seed 2",
        "report --baseline a --baseline b",
        "report --html a --html b",
        "sweep add --kernel a.py:f --kernel b.py:f",
        "new mean -o a --out b",
        "compare k.py k.py --set n=1 --set n=2",
    ],
)
def test_a_second_value_is_refused(cli, project, words):
    ran = cli(*words.split())
    assert (ran.code, "Run the command once for each" in ran.said) == (2, True)


def test_a_run_that_is_killed_as_it_loads_leaves_no_output_that_looks_finished(cli, project):
    assert cli("report", "--from", saved(cli, {"a": PASSED}), *OUTPUTS).code == 0
    cli.write("ref.py", "import time\nopen('loading', 'w')\ntime.sleep(600)\n")
    command = [sys.executable, "-m", "ampcheck", "report", "s.yaml", "--jobs", "1", *OUTPUTS]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        wait_until(Path("loading").exists)
        process.kill()
    assert cli("report", "--from", "r.json").code == 3
    assert junitparser.JUnitXml.fromfile("r.xml").errors == 1
    assert all("has not finished" in Path(name).read_text() for name in ("r.md", "r.html"))


@pytest.mark.slow
def test_shards_between_which_an_imported_module_changed(cli, project):
    def shard(number):
        assert cli("run", "s.yaml", "--shard", f"{number}/2", "--json", f"{number}.json").code == 0
        return f"{number}.json"

    merge = ("report", "--from", shard(1), "--from", shard(2))
    assert cli(*merge).code == 0
    cli.write("parts/scale.py", "SCALE = 2 - 1\n")
    shard(2)
    ran = cli(*merge, "--json", "merged.json")
    assert (ran.code, "parts.scale changed between them" in ran.said) == (3, True)
    assert cli("report", "--from", "merged.json", "--update-baseline").code == 3


def test_results_that_lack_rows_are_incomplete(cli):
    document = json.loads(Path(saved(cli, {"a": PASSED, "b": PASSED})).read_text())
    document["results"].pop()
    assert cli("report", "--from", cli.write("cut.json", json.dumps(document))).code == 3


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"seed": [0, 1]},
        {"seed": "x"},
        {"seed": 0, "merged_with": [1]},
        {"seed": 0, "threads": []},
    ],
)
def test_results_with_no_one_seed_make_no_baseline(cli, environment):
    document = json.loads(Path(saved(cli, {"a": PASSED})).read_text()) | {
        "environment": environment
    }
    ran = cli("report", "--from", cli.write("r.json", json.dumps(document)), "--update-baseline")
    assert (ran.code, Path("ampcheck-baseline.yaml").exists()) == (2, False)
