"""The oracle on a GPU: rehearsed against the installed CuPy, and run where there is one."""

import operator
import sys

import numpy as np
import pytest
from helpers import audit, normal, reference, uniform
from rehearsal import Rehearsal

from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._audit.survey import probes
from ampcheck._backends.cuda import open_cupy
from ampcheck._formats import FP32
from ampcheck._judge.judge import Judge
from ampcheck._oracle import primitive
from ampcheck._oracle.device import Device
from ampcheck._oracle.rules import special

pytestmark = pytest.mark.needs("cupy")


@pytest.fixture
def rehearsed(monkeypatch):
    import cupy
    import cupyx.scipy.special
    import scipy.special

    stand_in, functions = Rehearsal(cupy, np), Rehearsal(cupyx.scipy.special, scipy.special)
    monkeypatch.setattr(special, "_library", lambda xp: scipy.special if xp is np else functions)
    monkeypatch.setattr(primitive, "sys", type(sys)("sys"))
    primitive.sys.modules = {"cupy": stand_in}
    return stand_in


def assert_every_op_is_served(cupy, capsys):
    for check in probes(Selection(backends=["builtin"], dtypes=["bf16"])):
        plain = reference_for(check)
        first, second = plain.tight, plain.but(method=Device(cupy, 0)).tight
        for name, each in first.items():
            np.testing.assert_allclose(second[name].value, each.value, rtol=1e-9, atol=1e-12)
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_every_op_fits_the_installed_cupy(rehearsed, capsys):
    assert_every_op_is_served(rehearsed, capsys)


@pytest.mark.parametrize(
    ("exp", "words"), [(np.exp2, "disagrees with the CPU"), (None, "TypeError")]
)
def test_a_faulty_device_is_not_believed(rehearsed, capsys, exp, words):
    """Or a GPU whose exp is wrong would pass its own kernels."""
    faulty = type(np)("numpy")
    vars(faulty).update(vars(np) | {"exp": exp})
    rehearsed.worker = faulty
    ref = reference("exp", normal(64, 64), fmt=FP32)
    wrong = {"out": np.exp2(ref.inputs["x"])}
    judge = Judge(ref, device=Device(rehearsed, 0), large=0, block_size=1000)
    assert judge.verdicts([wrong])[0]["out"].status == "fail"
    assert capsys.readouterr().err.count(words) == 1


def judged_with(rehearsed, exp, x, got):
    rehearsed.worker = type(np)("numpy")
    vars(rehearsed.worker).update(vars(np) | {"exp": exp})
    ref = reference("exp", x, fmt=FP32)
    judge = Judge(ref, device=Device(rehearsed, 0), large=0, block_size=256)
    return judge.verdicts([{"out": FP32.round(got(ref.inputs["x"].astype(float)))}])[0][
        "out"
    ].status


@pytest.mark.parametrize("rare", [0.0, 40.0, -np.inf])
def test_a_fault_that_only_a_late_block_shows_is_no_pass(rehearsed, capsys, rare):
    """The kernel shares it, as one would that calls the same function of the GPU."""

    def exp(x):
        return np.where(x == rare, 7.0, np.exp(x))

    x = uniform(64, 64, low=1, high=2)
    x[37, 5] = rare
    assert judged_with(rehearsed, exp, x, exp) == "fail"
    assert "disagrees with the CPU" in capsys.readouterr().err


def test_a_fault_that_no_checked_block_shows_is_no_false_alarm(rehearsed, capsys):
    x = uniform(64, 64, low=1, high=2)
    x[37, 5] = 1.5
    assert judged_with(rehearsed, lambda x: np.where(x == 1.5, 7.0, np.exp(x)), x, np.exp) == "pass"
    assert not capsys.readouterr().err


def test_a_device_that_is_found_out_late_loses_its_earlier_blocks_too(rehearsed):
    def exp(x):
        return np.where(x == 1.5, 7.0, np.exp(x))

    # Row 64 begins the second block that the CPU checks. The kernel is wrong only before it.
    x = uniform(128, 64, low=1, high=2)
    x[13, 5] = x[64, 5] = 1.5
    assert judged_with(rehearsed, exp, x, lambda x: np.r_[exp(x[:64]), np.exp(x[64:])]) == "fail"


def test_the_reference_of_a_remainder_needs_no_fallback(rehearsed, capsys):
    x, y = [1e30, 1.0, -1e-30, 3.0, -3.0], [0.3, 0.1, 1e30, np.inf, np.inf]
    for op, right in (("remainder", operator.mod), ("floor_divide", operator.floordiv)):
        ref = reference(op, x, y, fmt=FP32).but(method=Device(rehearsed, 0))
        exact = map(right, *(each.tolist() for each in ref.inputs.values()))
        assert ref.tight["out"].value.tolist() == list(exact)
    assert not capsys.readouterr().err


@pytest.mark.gpu("cupy")
def test_every_op_on_a_gpu(capsys):
    assert_every_op_is_served(open_cupy(0), capsys)


@pytest.mark.gpu("cupy")
def test_a_large_case_on_a_gpu(cli, capsys):
    spec = "op: softmax\ncases: [{name: large, inputs: {x: {shape: [1024, 4096]}}}]"
    found = audit(names=[cli.write("s.yaml", spec)], places=["cuda"])
    assert {each.status for each in found.values()} == {"pass"}
    assert not capsys.readouterr().err
