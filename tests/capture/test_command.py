"""`ampcheck capture` in a process of its own, and the audit of what it writes."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from helpers import EXAMPLES, ROOT

from ampcheck._capture import folder
from ampcheck._errors import InputError

SAMPLE = ROOT / "tests/samples/capture1"


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)


def capture(*words):
    return python("-m", "ampcheck", "capture", *words)


TRAIN = """
    import os, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    from torch import nn
    from data import Noise

    if __name__ == "__main__":
        print(sys.argv, sys.path[0], __file__, torch.get_num_threads())
        os.chdir("scripts")
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
        net = nn.Sequential(nn.Conv1d(4, 4, 1), nn.GELU(), layer)
        for x in torch.utils.data.DataLoader(Noise(), batch_size=2, num_workers=1):
            with torch.autocast("cpu"):
                loss = torch.rrelu(net(x), training=True).square().cummax(0).values.mean()
            loss.backward()
            print(loss.item().hex(), net[0].weight.grad.tolist(), torch.rand(1).item())
"""
DATA = """
    import torch

    class Noise(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index): return torch.randn(4, 16).erf()
"""


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_a_script_runs_as_it_does_alone_and_its_ops_are_ranked(cli):
    cli.write("scripts/data.py", DATA)
    script = cli.write("scripts/train.py", TRAIN)
    ran = capture(script, "--out", "found", "--", "--out", "x")
    assert (ran.returncode, ran.stdout) == (0, python(script, "--out", "x").stdout)
    summary = json.loads((cli.folder / "found/captured.json").read_text())
    reasons = Counter()
    for each in summary["not_covered"]:
        reasons[each["reason"]] += each["calls"]
    # A step: conv, gelu, 4 linear, attention, relu, 2 add, 2 layer_norm, and the loss's 4.
    # The second has the kinds of the first, whose two layer_norms are alike too.
    assert reasons == {"it draws random numbers": 2, "its case has the values of a like call": 16}
    assert (summary["calls"], summary["covered"], summary["no_witness"]) == (32, 14, 2)
    assert "Covered 14 of 32 floating-point compute calls (43.7%)" in ran.stderr
    assert "torch.cummax [self]" in ran.stderr

    audit = cli("run", "found", "--backend", "torch")
    rows = audit.rows.values()
    assert {row["status"] for row in rows} <= {"pass", "warn", "fail"}
    assert [r["tensor"] for r in rows if r["op"] == "conv1d"] == ["out", "grad:weight", "grad:bias"]
    lines = audit.out.partition("Captured ops, worst first")[2].split("\n\n")[0].splitlines()[3:]
    order = {"pass": 0, "warn": 1, "fail": 2}
    worst = sorted(rows, key=lambda row: (order[row["status"]], row["budget_used"]), reverse=True)
    ranked = [tuple(line.split()[:2]) for line in lines]
    assert ranked[:3] == list(dict.fromkeys((row["op"], row["dtype"]) for row in worst))[:3]
    assert sum(int(line.split()[2]) for line in lines) == 30
    assert {row["op"] for row in rows if not row["captured"]["witness"]} == {"torch.cummax"}
    assert [line.split()[0] for line in lines if "[self]" in line] == ["torch.cummax"]


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_an_interrupted_script_leaves_what_was_captured(cli):
    cli.write("s.py", "import torch\ntorch.ones(9).exp()\nraise KeyboardInterrupt")
    assert capture("s.py", "--out", "found").returncode == 130
    assert cli("validate", "found").out == "Valid: 1 spec, 1 case.\n"


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        ("print(1)", 3, "Nothing was captured"),
        ("raise SystemExit(7)", 7, "Nothing was captured"),
        ("raise SystemExit('no data')", 1, "no data"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 143, "Nothing was captured"),
        ("1 / 0", 1, 's.py", line 1, in <module>'),
    ],
)
def test_exit_codes(cli, script, code, said):
    ran = capture(cli.write("s.py", script), "--out", "found")
    assert (ran.returncode, said in ran.stderr) == (code, True)
    assert "run_script" not in ran.stderr
    assert list((cli.folder / "found").iterdir()) == []


@pytest.mark.needs("torch")
def test_refusals_come_before_the_script_runs(cli):
    script = cli.write("s.py", "open('ran', 'w')")
    cli.write("old/relu.captured.yaml", "edited")
    cli.write("calls/captured_calls.py", "edited")
    for out, said in (
        ("old", "--overwrite"),
        ("calls", "--overwrite"),
        ("s.py/specs", "cannot write"),
    ):
        ran = cli("capture", script, "--out", out)
        assert (ran.code, said in ran.said) == (2, True)
    assert not (cli.folder / "ran").exists()


def test_a_missing_torch_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    ran = cli("capture", cli.write("s.py", ""), "--out", "found")
    assert (ran.code, "torch is not installed" in ran.said) == (3, True)


def test_overwriting_replaces_the_old_capture_and_nothing_else(cli):
    kept, stale, new = (f"captured-tensors/{digit * 16}.npy" for digit in "012")
    for name in (
        "relu.captured.yaml",
        "captured_calls.py",
        "captured-tensors/mine.npy",
        kept,
        stale,
    ):
        cli.write(name, "old")
    cli.write("relu.yaml", f"file: {kept}")
    capture_ = (cli.folder, {"exp.captured.yaml": "new"}, {new: b"new"})
    with pytest.raises(InputError, match="earlier capture"):
        folder.write(*capture_, overwrite=False)
    folder.write(*capture_, overwrite=True)
    left = {path.relative_to(cli.folder).as_posix() for path in cli.folder.rglob("*.*")}
    assert left == {"exp.captured.yaml", "relu.yaml", "captured-tensors/mine.npy", kept, new}


@pytest.mark.slow
def test_the_stored_sample_opens_whole(cli):
    ran = cli("run", SAMPLE)
    assert ran.code == 0
    rows = ran.rows.values()
    calls = {(row["op"], row["case"]): row["captured"]["calls"] for row in rows}
    assert sum(calls.values()) == json.loads((SAMPLE / "captured.json").read_text())["covered"]
    assert {row["status"] for row in rows} == {"pass"}
    assert "not the model's data" in ran.said
    assert "[stats]" in ran.out.partition("worst case")[2].split("\n\n")[0]
    saved = (cli.folder / "results.json").rename(cli.folder / "saved.json")
    assert cli("report", "--from", saved).rows == ran.rows


@pytest.mark.needs("jax")
@pytest.mark.slow
def test_another_library_replays_the_sample_or_says_why_not(cli):
    specs = [SAMPLE / f"{op}.captured.yaml" for op in ("masked_attention", "layer_norm")]
    rows = cli("run", *specs, "--backend", "jax").rows.values()
    attention, norm = (row for row in rows if row["tensor"] == "out")
    assert (attention["status"] in ("pass", "warn"), attention["judged"]) == (True, 32)
    # A bf16 input beside fp32 weights gives bf16 in PyTorch, and fp32 in JAX.
    assert (norm["status"], "does not combine dtypes" in norm["detail"]) == ("unsupported", True)


@pytest.mark.skipif(
    not os.environ.get("AMPCHECK_TEST_MODELS"),
    reason="downloads models: set AMPCHECK_TEST_MODELS=1",
)
@pytest.mark.parametrize("script", ["distilgpt2.py", "resnet50.py"])
def test_pretrained_models(cli, script):
    path = EXAMPLES / "capture" / script
    ran = capture(path, "--out", "found")
    assert (ran.returncode, ran.stdout) == (0, python(path).stdout)
    summary = json.loads((cli.folder / "found/captured.json").read_text())
    refused = (x["calls"] for x in summary["not_covered"] if "its case" not in x["reason"])
    assert summary["calls"] - sum(refused) >= 0.9 * summary["calls"] > 50
    rows = cli("run", "found", "--backend", "torch").rows.values()
    assert all(row["judged"] for row in rows)
