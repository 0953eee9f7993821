"""Kernels from published packages, and the faults that the docs list for them."""

import importlib
import json
import math
import re
import subprocess
import sys
from unittest.mock import patch

import pytest
from helpers import ROOT

import ampcheck

pytestmark = [pytest.mark.slow, pytest.mark.needs("triton", "torch", "liger_kernel")]


@pytest.fixture
def tritons_interpreter():
    import triton

    if triton.__version__.startswith("3.6."):
        pytest.skip("Triton 3.6's own interpreter cannot run a loop with NumPy 2.4")


def benchmark():
    with patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
        return importlib.import_module("triton_libraries")


def audit(name, vary=False):
    import torch

    rows, _ = benchmark().audit(name, torch.bfloat16, vary)
    assert all(row["interpreted"] for row in rows)
    assert any(row["tensor"].startswith("grad:") for row in rows)
    return {row["tensor"]: (row["status"], row["reason"]) for row in rows}


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "rope", "geglu", "cross_entropy"])
def test_sound_kernels_of_liger_pass(name):
    assert set(audit(f"liger_{name}").values()) == {("pass", None)}


@pytest.mark.needs("fla")
def test_an_autotuned_scan_of_fla_is_exact_but_for_the_gradient_that_it_takes_from_its_output():
    passes = dict.fromkeys(["out", "grad:x"], ("pass", None))
    assert audit("fla_hgrn") == passes | {"grad:g": ("warn", "noisier")}


def test_ligers_faults_are_found():
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    assert audit("liger_cross_entropy", "transposed")["grad:input"][0] == "fail"
    assert audit("liger_group_norm")["grad:bias"][0] in ("warn", "fail")
    assert audit("liger_linear_cross_entropy")["grad:weight"] == ("fail", "frozen_input")
    assert audit("liger_rope", "permuted")["grad:q"] == ("fail", "input_modified")
    options = {"backend": "triton", "cases": "masked_vocabulary", "dtypes": "bf16"}
    with pytest.raises(ampcheck.AuditError, match="not_finite"):
        ampcheck.check(lambda x, axis: LigerSoftmaxFunction.apply(x), "softmax", **options)


@pytest.mark.usefixtures("tritons_interpreter")
def test_tritons_own_interpreter_confirms_them():
    page = (ROOT / "docs/examples/library_faults.md").read_text(encoding="utf-8")
    section = page.partition("## liger")[2]
    rows = re.findall(r"\| `(.+?)` \| (\S+) \| (\S+) \|\n", section.partition("\n## ")[0])
    expressions, gives, right = zip(*rows, strict=True)
    program = section.split("```")[1].removeprefix("python")
    program += f"import json\nprint(json.dumps([float(x) for x in [{', '.join(expressions)}]]))"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(ran.stdout) == pytest.approx([*map(float, gives)], rel=1e-5, nan_ok=True)
    exact = [(1 / 2 - 1) / 2, 1 / 2 - 1, math.log(4000), 1 / 4000]
    exact += [2 / 3 / math.sqrt(8 / 9 + 1e-5), 1, 1 - 1]
    assert exact == pytest.approx([*map(float, right)], rel=1e-5)


def test_the_benchmark_flags_a_failure_that_has_no_proof(capsys):
    script, call = benchmark(), ("liger_relu_squared", "bf16", "nan", False)
    assert script.report(*call)
    assert "| fail (nan_lost) |" in capsys.readouterr().out
    with patch("published.faults.FAULTS", []):
        assert not script.report(*call)
    assert "| fail (nan_lost), 1 WITHOUT PROOF |" in capsys.readouterr().out


@pytest.mark.usefixtures("tritons_interpreter")
def test_the_benchmarks_proofs_hold_without_ampcheck():
    program = "import runpy, sys; sys.modules['ampcheck'] = None; "
    program += "runpy.run_path(sys.argv[1], run_name='__main__')"
    proofs = ROOT / "benchmarks/published/faults.py"
    subprocess.run([sys.executable, "-c", program, proofs], check=True)
