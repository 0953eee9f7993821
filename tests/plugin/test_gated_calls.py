"""The gate on calls from Python, through real pytest. The cases are in inside/gated_calls.py."""

import json
import shutil

import junitparser
import pytest
import yaml
from helpers import ROOT
from suites import INSIDE, run_pytest

pytestmark = [pytest.mark.slow, pytest.mark.needs("torch")]

GATE = "--ampcheck-baseline=known.yaml"
REVERSED = "def pytest_collection_modifyitems(items):\n    items.reverse()\n"
DUE = {"green": "passed", "known": "xfail", "red": "failure", "skipped": "skip"}


def due(ran):
    return {name: DUE[name.split("_")[1]] for name in ran.outcomes}


def calls_in(path):
    return {name.partition("::")[2] for name in yaml.safe_load(path.read_bytes())["calls"]}


def test_a_suite_through_its_changes(cli):
    folder, source = cli.folder, (INSIDE / "gated_calls.py").read_text(encoding="utf-8")
    cli.write("test_calls.py", source)
    first = run_pytest(folder, GATE, "--ampcheck-update-baseline", WHEN="before")
    assert first.code == 0, first.said
    known = folder / "known.yaml"
    known.write_text(known.read_text().replace("{status: fail,", "{note: mine, status: fail,"))
    recorded = known.read_bytes()

    # Each call moves, and the tests run in another order.
    cli.write("test_calls.py", "#\n" * 7 + source)
    cli.write("conftest.py", REVERSED)
    ran = run_pytest(folder, GATE, "-k", "known or stronger", "-Werror", WHEN="later")
    assert (ran.code, "0 worse" in ran.said, "0 fixed, 0 stale" in ran.said) == (0, True, True)
    assert "Seed" not in ran.said

    outputs = "--ampcheck-json=r.json", "--ampcheck-html=r.html"
    for workers in ("-n0", "-n2"):
        ran = run_pytest(folder, GATE, *outputs, workers, WHEN="changed")
        assert (ran.code, ran.outcomes) == (1, due(ran)), ran.said
        assert ran.outcomes.keys() == first.outcomes.keys() - {"test_gone"}
        assert ran.said.count("= ampcheck =") == 1
    assert known.read_bytes() == recorded
    lines = ran.said.partition("= ampcheck =")[2].partition("\n=")[0].splitlines()[1:]
    assert lines[0].startswith("fail  test_calls.py::test_red_")
    are_known = ["; known" in line for line in lines if " in " in line and line.endswith(")")]
    assert are_known == sorted(are_known) != [False] * len(are_known)

    # From the JSON, the command comes to the same verdicts.
    pages = "--junit", "r.xml", "--markdown", "r.md"
    assert cli("report", "--from", "r.json", "--baseline", "known.yaml", *pages).code == 1
    cases = [case for suite in junitparser.JUnitXml.fromfile("r.xml") for case in suite]
    red = [x for x in cases if any(isinstance(r, junitparser.Failure) for r in x.result)]
    names = {(x.name if x.classname == "baseline" else x.classname).split("::")[-2] for x in red}
    failed = {name for name, outcome in ran.outcomes.items() if outcome == "failure"}
    assert {x.partition("#")[0] for x in names} == failed - {"test_red_behind_a_known_failure"}
    assert "test_calls.py::test_red_new_failure" in (folder / "r.md").read_text(encoding="utf-8")

    update = "--baseline", "known.yaml", "--update-baseline"
    before = calls_in(known)
    assert cli("report", "--from", "r.json", *update).code == 0
    assert cli("report", "--from", "r.json", "--baseline", "known.yaml").code == 0
    assert before - calls_in(known) == {
        "test_gone",
        "test_red_only_call_deleted",
        "test_red_one_of_two_calls_deleted#2",
    }
    findings = yaml.safe_load(known.read_bytes())["findings"]
    notes = {key.split("::")[1]: entry.get("note") for key, entry in findings.items()}
    assert notes["test_skipped"] == notes["test_red_worse_failure"] == "mine"
    assert "test_green_when_fixed" not in notes


def test_the_files_of_this_release_stay_readable(cli):
    for each in (ROOT / "tests/samples/calls4").iterdir():
        shutil.copy(each, cli.folder)
    assert cli("report", "--from", "saved.json").code == 1
    assert cli("report", "--from", "saved.json", "--baseline", "known.yaml").code == 0
    assert json.loads((cli.folder / "results.json").read_text())["calls"]
    assert run_pytest(cli.folder, "sample.py", GATE).outcomes == {"test_sum": "xfail"}
