import dataclasses
import json
import shutil
from unittest.mock import ANY

import pytest
import yaml
from helpers import ROOT, saved, verdict_of

from ampcheck._gate.baseline import read_baseline
from ampcheck._results import Status

SAMPLES = ROOT / "tests/samples/format1"
PASSED = verdict_of(Status.PASS, budget_used=0.9)
FAILED = verdict_of(
    Status.FAIL, "over_budget", "Too much.", budget_used=40, finite_budget_used=40, outside=10
)
WARNED = verdict_of(
    Status.WARN, "stepwise_rounding", "A bit.", budget_used=1.5, finite_budget_used=1.5, outside=10
)
NO_KERNEL = verdict_of(Status.UNSUPPORTED, "no_kernel", "None.")
SKIPPED = verdict_of(Status.SKIPPED, "no_driver", "None.")
CRASHED = verdict_of(Status.ERROR, "crash", "Died.")


def changed(verdict, reason=None, **fields):
    if reason:
        fields["findings"] = verdict_of(verdict.status, reason, verdict.detail).findings
    return dataclasses.replace(verdict, **fields)


WITH_NAN = changed(FAILED, reason="not_finite", budget_used=float("inf"), unbounded=1)


def accept(cli, verdicts, **options):
    assert cli("report", "--from", saved(cli, verdicts, **options), "--update-baseline").code == 0
    return cli.folder / "ampcheck-baseline.yaml"


def gate(cli, verdicts, *args, **options):
    file = saved(cli, verdicts, **options)
    return cli("report", "--from", file, "--baseline", "ampcheck-baseline.yaml", *args)


@pytest.mark.parametrize(
    ("before", "after", "code", "words"),
    [
        (FAILED, FAILED, 0, "1 known"),
        (FAILED, changed(FAILED, finite_budget_used=70), 0, "1 known"),
        (FAILED, WARNED, 0, "1 known"),
        (FAILED, PASSED, 0, "Fixed mean/a/torch/cpu/bf16/out"),
        (FAILED, SKIPPED, 0, "0 known, 0 fixed, 0 stale"),
        (NO_KERNEL, NO_KERNEL, 0, "0 worse"),
        (PASSED, WARNED, 1, "new finding"),
        (NO_KERNEL, FAILED, 1, "was unsupported, now fail"),
        (WARNED, FAILED, 1, "was warn, now fail"),
        (FAILED, CRASHED, 1, "was fail, now error"),
        (CRASHED, FAILED, 1, "was crash, now over_budget"),
        (FAILED, changed(FAILED, reason="input_modified"), 1, "now input_modified"),
        (FAILED, changed(FAILED, finite_budget_used=90), 1, "error grew from 40 to 90"),
        (FAILED, WITH_NAN, 1, "NaN or infinite errors grew from 0 to 1"),
        (WITH_NAN, WITH_NAN, 0, "1 known"),
        (WITH_NAN, changed(WITH_NAN, finite_budget_used=900), 1, "error grew from 40 to 900"),
        (FAILED, changed(FAILED, outside=900), 1, "wrong elements grew from 10 to 900"),
        (PASSED, NO_KERNEL, 1, "was measured, and now has no kernel"),
        (FAILED, NO_KERNEL, 1, "was measured"),
        (
            PASSED,
            changed(PASSED, reason="fp32_fallback"),
            1,
            "was measured",
        ),
    ],
)
def test_what_is_red(cli, before, after, code, words):
    accept(cli, {"a": before, "b": PASSED})
    ran = gate(cli, {"a": after, "b": PASSED})
    assert (ran.code, words in ran.said) == (code, True)
    accept(cli, {"a": after, "b": PASSED})
    assert gate(cli, {"a": after, "b": PASSED}, "--strict").code == 0


def test_a_kernel_that_never_ran_is_red_only_under_strict(cli):
    accept(cli, {"a": PASSED})
    results = {"a": PASSED, "sum:a": NO_KERNEL}
    assert (gate(cli, results).code, gate(cli, results, "--strict").code) == (0, 1)


def test_deleting_a_figure_switches_no_check_off(cli):
    path = accept(cli, {"a": FAILED})
    path.write_text(path.read_text().replace("error: 40, ", ""))
    assert gate(cli, {"a": FAILED}).code == 1


def test_the_file_is_sorted_and_stable(cli):
    text = accept(cli, {"z": WARNED, "[a]/#b: 'c'": FAILED}).read_text()
    assert list(yaml.safe_load(text)["findings"]) == [
        "mean/[a]/#b: 'c'/torch/cpu/bf16/out",
        "mean/z/torch/cpu/bf16/out",
    ]
    again = {"[a]/#b: 'c'": changed(FAILED, finite_budget_used=40.001), "z": WARNED}
    assert accept(cli, again).read_text() == text


def test_notes_and_comments_survive_an_update(cli):
    verdicts = dict.fromkeys("abcd", FAILED)
    path = accept(cli, verdicts)
    lines = path.read_text().splitlines()
    at = lines.index("findings:")
    lines[at + 1] = lines[at + 1].replace("}", ", note: 'see #12: größe'}")
    lines[at + 2] += "  # trailing"
    lines[at + 3] = "  # above\n" + lines[at + 3]
    lines[at + 4] = "  mean/d/torch/cpu/bf16/out:\n    status: fail\n    # inside\n    note: no"
    path.write_bytes("\r\n".join(["# ours", *lines]).encode("utf-8-sig"))
    for _ in range(2):
        accept(cli, dict.fromkeys("abcd", WARNED))
        baseline = read_baseline(path)
        notes = [entry.note for entry in baseline.findings.values()]
        assert (baseline.note, notes) == (
            "ours",
            ["see #12: größe", "trailing", "above", "no inside"],
        )


def test_entries_outside_the_selection_survive_and_stale_ones_go(cli):
    path = accept(cli, {"a": FAILED, "b": FAILED, "sum:a": FAILED})
    text = path.read_text()
    assert accept(cli, {"a": FAILED}, all_cases=False).read_text() == text
    assert accept(cli, {"a": SKIPPED, "b": SKIPPED, "sum:a": FAILED}).read_text() == text
    assert len(read_baseline(accept(cli, {"c": PASSED}, spec="other.yaml")).findings) == 3
    ran = gate(cli, {"a": FAILED})
    assert (ran.code, "mean/b/torch/cpu/bf16 did not run" in ran.said) == (1, True)
    accept(cli, {"a": FAILED})
    assert [key[:6] for key in read_baseline(path).findings] == ["mean/a", "sum/a/"]


ATOMICS = """
    import numpy as np

    def grad(g, x, index, axis):
        order = np.random.default_rng().permutation(len(index))
        out = np.zeros_like(x)
        np.add.at(out, index[order], g[order] * SCALE)
        return out
"""


@pytest.mark.slow
def test_atomics_do_not_flake_but_can_still_regress(cli):
    cases = [
        {
            "name": f"c{n}",
            "inputs": {"x": {"shape": [8]}, "index": {"shape": [n], "integers": [0, 8]}},
        }
        for n in (16, 24, 32, 48, 64, 512)
    ]
    spec = cli.write("s.yaml", json.dumps({"op": "index_select", "cases": cases}))
    args = ("report", spec, "--place", "cpu", "--dtype", "fp16", "--baseline", "b.yaml")
    cli.write("k.py", ATOMICS.replace("SCALE", "1"))
    assert cli(*args, "--kernel-grad", "k.py:grad", "--update-baseline").code == 0
    assert "varies: true" in (cli.folder / "b.yaml").read_text()
    assert {cli(*args, "--kernel-grad", "k.py:grad").code for _ in range(4)} == {0}
    cli.write("worse.py", ATOMICS.replace("SCALE", "2"))
    assert cli(*args, "--kernel-grad", "worse.py:grad").code == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "--update-baseline writes it"),
        ("format: 5\nfindings:", "b.yaml:1: format 5 is newer"),
        ("op: mean", "not an ampcheck baseline"),
        ("format: 1\nseed: 3\nfindings:\nmeasured:\nunsupported:", "for --seed 3"),
        (
            "format: 1\nseed: 0\nfindings:\n  a/b/c/d/e/f: {status: fail, nite: x}",
            "b.yaml:4: unknown key",
        ),
        ("<<<<<<< HEAD\nformat: 1\n=======", "b.yaml:"),
    ],
)
def test_a_bad_baseline_is_refused_and_left_alone(cli, text, words):
    update = ["--update-baseline"] if text else []
    if text:
        cli.write("b.yaml", text)
    ran = cli("report", "mean", "--baseline", "b.yaml", *update)
    assert (ran.code, words in ran.said) == (2, True)
    assert not text or (cli.folder / "b.yaml").read_text() == text


def test_an_incomplete_run_is_never_green_and_never_recorded(cli):
    text = accept(cli, {"a": FAILED}).read_text()
    assert gate(cli, {"a": PASSED}, complete=False).code == 3
    assert gate(cli, {"a": PASSED}, "--update-baseline", complete=False).code == 3
    assert gate(cli, {"a": PASSED}, "--update-baseline", "--place", "cuda").code == 3
    assert (cli.folder / "ampcheck-baseline.yaml").read_text() == text


def test_the_format_1_samples_open_whole(cli):
    shutil.copy(SAMPLES / "baseline.yaml", "b.yaml")
    args = ("report", "--from", SAMPLES / "results.json", "--baseline", "b.yaml")
    ran = cli(*args, "--update-baseline")
    assert (ran.code, "1 known" in ran.said) == (0, True)
    new = read_baseline(cli.folder / "b.yaml")
    assert new.checks["sum/ones:axis=0/numpy/cpu/fp16"].tensors == ["out"]
    assert new.model_copy(update={"checks": {}}) == read_baseline(SAMPLES / "baseline.yaml")
    stored = json.loads((SAMPLES / "results.json").read_text())["results"]
    added = dict.fromkeys(
        ["rel_l2", "noise", "gain", "detects", "deterministic", "batch_invariant"]
    )
    assert ran.document["results"] == [row | added | {"findings": ANY} for row in stored]


TEAMS_KERNEL = """
    import torch

    def log_softmax(x, axis):
        return BODY
"""


@pytest.mark.needs("torch")
@pytest.mark.slow
@pytest.mark.usefixtures("shared_references")
def test_a_teams_story(cli):
    def ci(body, *more):
        cli.write("kernel.py", TEAMS_KERNEL.replace("BODY", body))
        selection = ("log_softmax", "--backend", "torch", "--dtype", "fp16")
        return cli("report", *selection, "--kernel", "kernel.py:log_softmax", *more)

    stock, known = "torch.log_softmax(x, axis)", ("--baseline", "known.yaml")
    first = ci(stock)
    assert (first.code, "got -inf, expected -11.156" in first.said) == (1, True)
    assert ci(stock, *known, "--update-baseline").code == 0
    green = ci(stock, *known)
    assert (green.code, "Findings" in green.said) == (0, False)
    worse = ci("torch.softmax(x, axis).log()", *known)
    assert worse.code == 1
    assert "fail log_softmax/big_" in worse.said
    assert "Changed: new finding" in worse.said
    fixed = ci("torch.log_softmax(x.float(), axis).to(x.dtype)", *known)
    assert fixed.code == 0
    assert "Fixed log_softmax/" in fixed.said
    assert "0 worse, 0 known" in fixed.said


def test_an_empty_file_can_become_a_baseline(cli):
    cli.write("ampcheck-baseline.yaml", "")
    assert gate(cli, {"a": FAILED}).code == 2
    assert len(read_baseline(accept(cli, {"a": FAILED})).findings) == 1
