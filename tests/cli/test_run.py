import json
import os
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

CPU_BF16 = ("--place", "cpu", "--dtype", "bf16")
SPEC = "op: mean\ncases:\n  - {name: NAME, inputs: {x: {shape: [4096], constant: 1}}}\n"


@pytest.mark.slow
def test_the_main_job(cli):
    ran = cli("run", "mean", "--dtype", "BFloat16")
    assert ran.code == 0
    assert ran.rows["mean/long_axis/builtin/cpu/bf16/out"]["max_abs"] > 0
    assert ran.rows["mean/long_first/builtin/cpu/bf16/grad:x"]["max_abs"] > 0
    assert "case max error rel L2 noise grad error verdict" in ran.said
    assert "builtin on cuda" in ran.said
    assert max(map(len, ran.out.splitlines())) <= 80
    assert "\x1b" not in ran.out
    assert cli("run", "mean", "--dtype", "bf16").document == ran.document
    assert cli("run", "mean", "--dtype", "bf16", "--seed", 1).rows != ran.rows


@pytest.mark.slow
def test_numpys_fault_and_the_command_that_repeats_it(cli):
    ran = cli("run", "mean", "--dtype", "bf16", "--backend", "numpy", "--seed", 3)
    assert ran.code == 1
    assert ran.rows["mean/ones/numpy/cpu/bf16/out"]["worst"] == {
        "index": [],
        "got": 0.0625,
        "expected": 1,
    }
    # One bug is one finding, however many cases show it.
    assert sum(row["status"] == "fail" for row in ran.rows.values()) > 10
    (heading,) = (line for line in ran.out.splitlines() if line.startswith(("fail ", "warn ")))
    assert ran.said.count("has no autodiff") == 1
    assert ran.rows[heading.split()[1]]["command"] in ran.out
    row = ran.rows["mean/axes:axis=[0,1,2]/numpy/cpu/bf16/out"]
    assert cli(*shlex.split(row["command"])[1:]).rows[row["id"]] == row


def test_results_keep_the_shape_of_format_1(cli):
    stored = json.loads((ROOT / "tests/samples/format1/results.json").read_text())
    ran = cli(
        "run", "sum", "--backend", "numpy", "--dtype", "fp16", "--case", "ones", "--case", "o*w"
    )
    assert stored.keys() <= ran.document.keys()
    assert ran.document["format"] == stored["format"] == 1
    for row in stored["results"]:
        assert row.keys() <= ran.rows[row["id"]].keys()
    assert ran.rows["sum/ones:axis=0/numpy/cpu/fp16/out"]["worst"] == {
        "index": [0],
        "got": 2048,
        "expected": 4096,
    }
    assert ran.rows["sum/overflow/numpy/cpu/fp16/out"]["worst"]["got"] == "inf"


@pytest.mark.slow
def test_every_key_of_a_spec_runs(cli):
    ran = cli("run", ROOT / "tests/samples/format1/spec.yaml", "--place", "cpu")
    assert ran.code == 0
    assert {row["status"] for row in ran.rows.values()} == {"pass"}


@pytest.mark.slow
def test_fp32_is_a_control(cli):
    ran = cli(
        "report", "mean", "isnan", "linspace", "--dtype", "fp32", "--place", "cpu", "--strict"
    )
    assert ran.code == 0
    assert "op cpu fp32" in ran.said


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        ("run maen", 2, "Did you mean 'mean'?"),
        ("run gone.yaml", 2, "gone.yaml: No such file"),
        ("run mean --dtype bf61", 2, "Did you mean 'bf16'?"),
        ("run mean --backend troch", 2, "Did you mean 'torch'?"),
        ("run mean --place gpu", 2, "Did you mean 'cuda'?"),
        ("run mean --case long_axs", 2, "Did you mean 'long_axis'?"),
        ("run mean --max-elements 100", 2, "over the limit of 100"),
        ("run mean --case ones --place cpu --place cuda:99", 3, "not available: cuda:99"),
        ("run mean --case ones --backend numpy --place cuda", 3, "numpy runs on cpu only"),
        ("run mean --case empty:axis=1 --place cpu", 3, "Nothing was measured. Only shape"),
        ("run mean --case ones --backend numpy --dtype fp16", 0, "1 pass"),
        ("run mean --case ones --backend numpy --dtype fp16 --strict", 1, "--strict"),
        ("report sum mean --case ones --backend numpy", 1, "sum fail 1/2 fail 2/2"),
    ],
)
def test_exit_codes(cli, args, code, words):
    ran = cli(*args.split())
    assert ran.code == code
    assert words in ran.said


def test_a_bad_output_path_is_refused_before_the_run(cli):
    cli.write("file", "")
    ran = cli("run", "mean", "--json", "file/results.json")
    assert (ran.code, ran.out) == (2, "")
    assert "cannot write" in ran.err


def test_json_on_standard_output(cli):
    ran = cli("run", "mean", "--case", "ones", *CPU_BF16, "--json", "-")
    assert len(json.loads(ran.out)["results"]) == 2


@pytest.mark.slow
def test_names_stay_text(cli):
    name = "[red]a[/b] :smile: $(x)"
    cli.write("s.yaml", SPEC.replace("NAME", json.dumps(name)))
    ran = cli("run", "s.yaml", "--backend", "numpy", *CPU_BF16)
    assert ran.out.count(name) == 4  # the table, the finding and its two commands
    assert name in cli("list", "s.yaml").out
    assert cli(*shlex.split(ran.document["results"][0]["command"])[1:]).rows == ran.rows


@pytest.mark.slow
def test_own_specs_come_before_the_bundled_ones(cli):
    cli.write("specs/my_mean.yml", SPEC.replace("NAME", "mine"))
    assert set(cli("run", "mean", *CPU_BF16).outcomes) == {"mine/out", "mine/grad:x"}
    assert "specs/my_mean.yml" in cli("list").out
    cli.write("specs/twin.yaml", SPEC.replace("NAME", "mine"))
    assert "would share an id" in cli("validate").said


def test_validate_reports_every_bad_file(cli):
    cli.write("d/a.yaml", SPEC.replace("shape", "shap"))
    cli.write("d/b.yaml", SPEC.replace("mean", "men"))
    ran = cli("validate", "d")
    assert ran.code == 2
    assert [line[:11] for line in ran.err.splitlines()] == ["d/a.yaml:3:", "d/b.yaml:1:"]


@pytest.mark.slow
def test_new(cli):
    ops = [path.stem for path in (ROOT / "specs").glob("*.yaml")]
    assert {cli("new", op).code for op in ops} == {0}
    assert cli("validate", "specs").said.startswith(f"Valid: {len(ops)} specs, ")
    assert "patterns" in cli("list", "exp").out
    cli.write("specs/mean.yaml", "my work")
    assert cli("new", "mean").code == 2
    assert (cli.folder / "specs/mean.yaml").read_text() == "my work"


@pytest.mark.slow
def test_new_own_op(cli):
    assert "--own" in cli("new", "my_norm").said
    assert cli("new", "my_norm", "--own").code == 0
    outcomes = cli("run", "my_norm", *CPU_BF16).outcomes
    assert outcomes["first/out"] == outcomes["len4099/grad:x"] == ("pass", None)


@pytest.mark.slow
def test_an_ascii_pipe(cli):
    cli.write("s.yaml", SPEC.replace("NAME", "größe"))
    command = [sys.executable, "-m", "ampcheck", "run", "s.yaml", *CPU_BF16]
    env = os.environ | {"PYTHONIOENCODING": "ascii", "NO_COLOR": "1", "PYTHONPATH": str(ROOT)}
    ran = subprocess.run(command, env=env, capture_output=True, check=True)
    assert rb"gr\xf6\xdfe" in ran.stdout


@pytest.mark.slow
def test_results_do_not_depend_on_the_jobs(cli):
    args = ("report", "softmax", "max", "--backend", "builtin,numpy", *CPU_BF16)
    assert cli(*args, "--jobs", 1).document == cli(*args, "--jobs", 3).document
