"""`ampcheck emulate`, as a user runs it. What it runs here lies in `inside`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.needs("torch"), pytest.mark.slow]
INSIDE = Path(__file__).with_name("inside")


def emulate(*words, cwd=INSIDE):
    command = [sys.executable, "-m", "ampcheck", "emulate", *map(str, words)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def pytest_on(*words):
    return emulate("-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-rA", *words)


@pytest.mark.parametrize(
    "file",
    ["device_checks.py", pytest.param("kernel_checks.py", marks=pytest.mark.needs("triton"))],
)
def test_programs_find_what_they_expect(file):
    ran = pytest_on(file)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r"= \d+ passed in", ran.stdout), ran.stdout


@pytest.mark.needs("triton")
def test_faults_are_red_and_what_needs_a_gpu_is_counted_also_under_xdist():
    ran = pytest_on("-n", 1, "mixed_outcomes.py", "needs_an_extension.py")
    outcomes = {y: x for x, y in re.findall(r"^(PASSED|FAILED) \S+::test_(\w+)", ran.stdout, re.M)}
    assert ran.returncode == 1
    assert outcomes == {
        "sound": "PASSED",
        "a_caught_fault": "PASSED",
        "stray_store": "FAILED",
        "race": "FAILED",
        "unwritten": "FAILED",
        "wrong_value": "FAILED",
        "wrong_after_a_fallback": "FAILED",
    }, ran.stdout
    assert re.search(r"mixed_outcomes\.py:\d+: KernelFault", ran.stdout)
    counted = ran.stdout.partition("not emulated")[2]
    for line in (
        "1 passed, in which a fault ended a launch",
        "3 skipped: CUDA graphs",
        "1 skipped: CUDA C++ (the extension fast)",
        "1 skipped: inline assembly",
        "1 skipped: a second GPU",
        "1 skipped: aten._cudnn_ctc_loss",
        "1 skipped: a library that calls CUDA itself",
    ):
        assert line in counted, counted


def test_a_script_runs_as_under_python_and_says_what_it_caught(tmp_path):
    (tmp_path / "beside.py").write_text("CODE = 7")
    (tmp_path / "script.py").write_text(
        "import contextlib, sys\n"
        "print(__name__, sys.argv, {'numpy', 'torch'} & set(sys.modules))\n"
        "import beside, torch\n"
        "with contextlib.suppress(RuntimeError): torch.cuda.CUDAGraph()\n"
        "sys.exit(beside.CODE * torch.ones(1).cuda().is_cuda)"
    )
    ran = emulate("script.py", "--help", "-k", "a b", "--", cwd=tmp_path)
    assert ran.stdout == "__main__ ['script.py', '--help', '-k', 'a b', '--'] set()\n"
    assert (ran.returncode, ran.stderr) == (7, "ampcheck emulate: 1 x not run: CUDA graphs\n")


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert emulate("-c", "import sitecustomize; print(sitecustomize.MINE)").stdout == "1\n"
