"""Baselines and results from the release that judged element by element only."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
from helpers import ROOT

from ampcheck._gate.baseline import read_baseline, to_yaml


@pytest.fixture
def report(cli):
    shutil.copytree(ROOT / "tests/samples/unpooled1", cli.folder, dirs_exist_ok=True)

    def run(recorded, kernel, *more):
        spec = "matmul.yaml" if "large" in recorded else "attention.yaml"
        known = f"{recorded}.known.yaml"
        return cli("report", spec, "--kernel", f"kernels.py:{kernel}", "--baseline", known, *more)

    return run


@pytest.mark.parametrize("kernel", ["slightly_large", "scaled_flash"])
@pytest.mark.slow
def test_what_only_the_sharper_judge_flags_is_listed_and_green(cli, report, kernel):
    ran = report(kernel, kernel, "--strict", "--junit", "j.xml", "--markdown", "m.md")
    assert (ran.code, ran.document["results"][0]["status"]) == (0, "fail")
    for said in (ran.said, (cli.folder / "m.md").read_text()):
        assert "1 seen only by the sharper judge" in said
        assert "then --update-baseline" in said
        assert ran.document["results"][0]["id"] in said
    assert 'failures="0"' in (cli.folder / "j.xml").read_text()
    assert report(kernel, kernel, "--update-baseline").code == 0
    assert "sharper" not in report(kernel, kernel).said


@pytest.mark.slow
def test_a_sound_flash_attention_is_now_fixed(report):
    ran = report("flash", "flash")
    assert (ran.code, "1 fixed" in ran.said) == (0, True)


@pytest.mark.parametrize(
    ("recorded", "kernel"),
    [
        ("slightly_large", "far_too_large"),
        ("flash", "drops_a_key"),
        ("flash", "scaled_flash"),
        ("scaled_flash", "drops_a_key"),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_got_worse_is_red(report, recorded, kernel):
    assert report(recorded, kernel).code == 1


@pytest.mark.slow
def test_once_updated_the_baseline_is_as_sharp_as_the_judge(cli, report):
    with (cli.folder / "kernels.py").open("a") as kernels:
        kernels.write("right, larger = _product(1), _product(1.005)\n")
    for before, after in (("right", "slightly_large"), ("slightly_large", "larger")):
        assert report("slightly_large", before, "--update-baseline").code == 0
        assert report("slightly_large", after).code == 1


@pytest.mark.slow
def test_an_update_keeps_what_it_did_not_look_at_as_it_was_judged(cli, report):
    assert (
        report("slightly_large", "slightly_large", "--update-baseline", "--dtype", "bf16").code == 0
    )
    ran = report("slightly_large", "slightly_large")
    assert (ran.code, "sharper" in ran.said) == (0, True)


def test_old_results_open_whole_and_make_a_baseline_of_their_own_kind(cli, report):
    ran = cli("report", "--from", "scaled_flash.json", "--baseline", "b.yaml", "--update-baseline")
    stored = json.loads((cli.folder / "scaled_flash.json").read_text())["results"]
    added = dict.fromkeys(
        ["rel_l2", "noise", "gain", "detects", "deterministic", "batch_invariant"]
    )
    assert ran.document["results"] == [row | added | {"findings": ANY} for row in stored]
    old = read_baseline(cli.folder / "scaled_flash.known.yaml")
    assert read_baseline(cli.folder / "b.yaml").model_copy(update={"checks": {}}) == old


def test_the_format_2_sample_opens_whole():
    sample = ROOT / "tests/samples/baseline2/baseline.yaml"
    upgraded = sample.read_text().replace("format: 2", "format: 4") + "checks:\nend: true\n"
    assert to_yaml(read_baseline(sample)) == upgraded


def test_the_format_3_sample_opens_whole_and_its_digests_still_hold(cli):
    shutil.copytree(ROOT / "tests/samples/baseline3", cli.folder, dirs_exist_ok=True)
    upgraded = Path("baseline.yaml").read_text().replace("format: 3", "format: 4")
    assert to_yaml(read_baseline(Path("baseline.yaml"))) == upgraded
    for source in (["--from", "saved.json"], ["spec.yaml", "--backend", "numpy"]):
        ran = cli("report", *source, "--baseline", "baseline.yaml")
        assert (ran.code, "0 worse, 2 known" in ran.said) == (0, True)


def test_what_format_3_could_not_say_of_an_unchanged_kernel_is_green(cli):
    """The release that wrote the sample kept advice in a cause, and let one fault hide another."""
    shutil.copytree(ROOT / "tests/samples/hidden3", cli.folder, dirs_exist_ok=True)
    for source in (["--from", "saved.json"], ["spec.yaml"]):
        ran = cli("report", *source, "--baseline", "baseline.yaml")
        assert (ran.code, "0 worse, 5 known" in ran.said) == (0, True)
    behind = [row.get("behind") for row in ran.rows.values()]
    assert behind[3:] == [["output_overwritten"], ["input_modified"]]
    cli.write("kernel.py", Path("kernel.py").read_text().replace("add(x, x", "add(x, 2 * x"))
    ran = cli("report", "spec.yaml", "--baseline", "baseline.yaml")
    assert (ran.code, "2 worse, 3 known" in ran.said) == (1, True)


def test_the_format_4_sample_opens_whole():
    sample = ROOT / "tests/samples/baseline4/baseline.yaml"
    assert to_yaml(read_baseline(sample)) == sample.read_text()
