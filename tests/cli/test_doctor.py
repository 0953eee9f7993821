"""The self-test says yes on a healthy machine, and no once the verdicts are broken."""

import dataclasses

import numpy as np
import pytest
from helpers import verdict_of

from ampcheck._audit import check, self_test
from ampcheck._backends import arrays
from ampcheck._judge import judge
from ampcheck._results import Status
from ampcheck._worker import allocations, guards

SELF_TEST = ("doctor", "--self-test")


def first_cases_only(monkeypatch, backend):
    module, kernels = self_test._KERNELS[backend]
    fewer = [dataclasses.replace(each, cases=each.cases[:1]) for each in kernels]
    monkeypatch.setitem(self_test._KERNELS, backend, (module, fewer))


@pytest.fixture
def numpy_alone(cli, in_this_process, monkeypatch):
    first_cases_only(monkeypatch, "numpy")
    return lambda *more: cli(*SELF_TEST, "--backend", "numpy", *more)


@pytest.mark.slow
def test_this_machine_can_be_trusted(cli):
    ran = cli(*SELF_TEST, "--backend", "builtin", "--place", "cpu")
    assert (ran.code, "builtin cpu 10 of 10 trusted" in ran.said) == (0, True)
    assert ran.out.endswith("ampcheck's verdicts can be trusted for: builtin on cpu.\n")


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.needs(name, *["torch"] * (name == "triton")))
        for name in ("torch", "triton", "jax", "paddle", "onnxruntime")
    ],
)
def test_each_librarys_kernels_get_their_verdicts(cli, monkeypatch, name):
    if name == "jax":  # it compiles for each case
        first_cases_only(monkeypatch, name)
    ran = cli(*SELF_TEST, "--backend", name, "--place", "cpu")
    assert (ran.code, f"can be trusted for: {name} on cpu." in ran.said) == (0, True)


def always(status, reason=None, **figures):
    return lambda *_: verdict_of(status, reason, **figures)


def two_ulps_off(self, tensor):
    return (np.asarray(tensor).view(f"u{tensor.itemsize}") + 2).view(tensor.dtype)


def raising(*_):
    raise ZeroDivisionError


BREAKS = {
    "all passes": (judge, "decide", always(Status.PASS, judged=9), "a dropped element"),
    "all fails": (judge, "decide", always(Status.FAIL, "over_budget"), "a sound kernel"),
    "all is blind": (judge, "decide", always(Status.PASS, "blind", judged=9), "a sound kernel"),
    "nothing is judged": (judge, "decide", always(Status.PASS, judged=0), "a sound kernel"),
    "the oracle raises": (check, "reference_for", raising, "a sound kernel"),
    "no result comes": (check, "_verdicts", lambda _: {}, "a sound kernel"),
    "the transport errs": (arrays.ArrayTransport, "download", two_ulps_off, "a sound kernel"),
    "guards go unread": (guards.Guarded, "written", lambda *_: None, "a write outside"),
    "memory is zeroed": (
        allocations,
        "filled_numpy_arrays",
        lambda _, real=allocations.filled_numpy_arrays: real(0),
        "a read of unwritten memory",
    ),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_broken_verdicts_are_not_trusted(numpy_alone, monkeypatch, fault):
    *where, missed = BREAKS[fault]
    monkeypatch.setattr(*where)
    ran = numpy_alone()
    assert ran.code == 1
    assert f"numpy on cpu, {missed} Expected" in ran.said
    assert "verdicts cannot be trusted on this machine for: numpy on cpu." in ran.said


def test_a_backend_without_a_self_test_is_never_trusted(cli, numpy_alone, monkeypatch):
    assert numpy_alone().code == 0
    monkeypatch.delitem(self_test._KERNELS, "builtin")
    ran = numpy_alone("--backend", "builtin", "--place", "cpu")
    assert (ran.code, "builtin cpu - not tested" in ran.said) == (3, True)
    assert "can be trusted for: numpy on cpu. Nothing is known of: builtin on cpu." in ran.said
    alone = cli(*SELF_TEST, "--backend", "builtin", "--place", "cpu")
    assert (alone.code, "trusted" in alone.said) == (3, False)


def test_an_absent_place_is_not_trusted(numpy_alone):
    ran = numpy_alone("--place", "cuda")
    assert (ran.code, "trusted" in ran.said) == (3, False)


@pytest.mark.parametrize("more", [["mean"], ["--dtype", "fp16"]])
def test_what_the_self_test_would_ignore_is_refused(numpy_alone, more):
    assert numpy_alone(*more).code == 2


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("broken", "words"),
    [("run", "An error in: mean."), ("describe", "Installed but not working: numpy on cpu.")],
)
def test_an_error_exits_1_only_with_strict(cli, monkeypatch, broken, words):
    command = "doctor", "mean", "--backend", "numpy", "--dtype", "fp16"
    assert cli(*command, "--strict").code == 0
    monkeypatch.setattr(arrays.NumPy, broken, raising)
    ran = cli(*command)
    assert f"{words} With --strict, that would exit 1." in ran.said
    assert (ran.code, cli(*command, "--strict").code) == (0 if broken == "run" else 3, 1)


@pytest.mark.gpu("cupy")
def test_the_gpu_can_be_trusted(cli):
    ran = cli(*SELF_TEST, "--place", "cuda")
    assert (ran.code, "builtin on cuda" in ran.said) == (0, True)
