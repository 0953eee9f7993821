"""A backend from another package, found through its entry point."""

import shutil
import tomllib

import pytest
from helpers import EXAMPLES

FLAKY = """
    import numpy as np
    from ampcheck_toy import Buffer, Toy

    class Flaky(Toy):
        \"\"\"After one bad kernel nothing works again, as with a poisoned CUDA context.\"\"\"

        poisoned = False

        def upload(self, array):
            if self.poisoned:
                raise RuntimeError("illegal address")
            return super().upload(array)

        def run(self, function, inputs):
            if inputs[0].data.size == 4096:
                self.poisoned = True
                raise RuntimeError("illegal address")
            return function(*inputs)

    class Fallen(Toy):
        def place_of(self, tensor):
            return "cpu"
"""


@pytest.fixture(autouse=True)
def installed(cli, monkeypatch):
    """What pip would put on the path."""
    project = tomllib.loads((EXAMPLES / "plugin/pyproject.toml").read_text())["project"]
    points = project["entry-points"]["ampcheck.backends"]
    points |= {"flaky": "more:Flaky", "fallen": "more:Fallen", "broken": "more:np"}
    lines = "".join(f"{name} = {target}\n" for name, target in points.items())
    cli.write("site/toy-1.0.dist-info/entry_points.txt", f"[ampcheck.backends]\n{lines}")
    cli.write("site/toy-1.0.dist-info/METADATA", "Name: toy\nVersion: 1.0\n")
    cli.write("site/more.py", FLAKY)
    shutil.copy(EXAMPLES / "plugin/ampcheck_toy.py", cli.folder / "site")
    monkeypatch.syspath_prepend(cli.folder / "site")


@pytest.mark.slow
def test_a_new_accelerator(cli):
    ran = cli("run", "mean", "sum", "--case", "offset", "--backend", "toy", "--place", "npu")
    assert ran.code == 0
    assert ran.rows["mean/offset/toy/npu/fp16/out"]["status"] == "pass"
    assert ran.rows["mean/offset/toy/npu/bf16/out"]["reason"] == "no_kernel"
    assert ran.rows["sum/offset/toy/npu/fp16/out"]["reason"] == "no_binding"
    assert ran.document["environment"]["backends"] == {"toy": {"npu": {"toy": "1.0"}}}
    assert cli("run", "mean", "--backend", "toy", "--place", "npu:1").code == 3
    assert "toy runs on npu only" in cli("run", "mean", "--backend", "toy").said
    assert "toy npu ready" in cli("doctor", "mean", "--backend", "toy").said


def run_mean(cli, backend):
    cases = ("--case", "ones", "--case", "offset")
    return cli("run", "mean", *cases, "--backend", backend, "--place", "npu", "--dtype", "fp16")


@pytest.mark.slow
def test_a_poisoned_device_costs_one_check(cli):
    outcomes = run_mean(cli, "flaky").outcomes
    assert (outcomes["ones/out"], outcomes["offset/out"]) == (
        ("error", "device_fault"),
        ("pass", None),
    )


def test_a_result_on_another_device_fails(cli):
    assert run_mean(cli, "fallen").outcomes["ones/out"] == ("fail", "wrong_device")


def test_a_plugin_is_never_called_trusted(cli):
    ran = cli("doctor", "--self-test", "--backend", "toy")
    assert (ran.code, "toy npu - not tested" in ran.said, "trusted" in ran.said) == (3, True, False)


def test_a_broken_plugin_is_named(cli):
    assert run_mean(cli, "broken").outcomes["ones/out"] == ("skipped", "import_failed")
