"""The shortcuts that a comparison takes on its further cases change no verdict."""

import pytest
import torch
from comparing import in_fp32, outcomes, randn, rows_of


def chained(x, w):
    return (torch.softmax(x, -1) * w).cumsum(-1) @ w.t()


BUFFER = torch.zeros(24, 24).bfloat16()
KERNELS = {
    "sound": in_fp32(chained),
    "the reference itself": chained,
    "noisier": lambda x, w: chained(x, w).float().mul(1.3).to(x.dtype).div(1.3),
    "ignores strides": lambda x, w: chained(x.as_strided(x.shape, (x.shape[1], 1)), w),
    "ignores strides, into one buffer": lambda x, w: BUFFER.detach_().copy_(
        KERNELS["ignores strides"](x, w)
    ),
    "rows swapped": lambda x, w: chained(x, w).flip(0),
    "a little off": lambda x, w: chained(x, w) * 1.02,
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_case_gets_the_verdict_that_it_gets_without_them(name, monkeypatch):
    args = randn(24, 48, grad=True), randn(24, 48, grad=True)

    def verdicts():
        rows = rows_of(KERNELS[name], chained, args, vary=True, effort=0)
        return {(x["case"], x["tensor"]): (x["status"], x["reason"]) for x in rows}

    quick = verdicts()
    monkeypatch.setattr("ampcheck._audit.references._MOST_SHARED", 0)
    monkeypatch.setattr("ampcheck._judge.judge.passed_quickly", lambda *_: None)
    assert len(quick) > 40
    assert quick == verdicts()


def test_only_extreme_values_pass_without_a_measure_of_sharpness():
    rows = rows_of(in_fp32(chained), chained, (randn(24, 48), randn(24, 48)), vary=True, effort=0)
    brief = {x["case"] for x in rows if x["status"] == "pass" and x["detects"] is None}
    assert {"positive", "small"} <= brief
    assert brief.isdisjoint({"example", "normal", "transposed"})


def test_a_further_layout_costs_one_run_of_the_reference():
    def reference(x):
        strides.append(x.stride())
        return torch.softmax(x, -1) * 3

    strides, x = [], randn(24, 48, grad=True)
    (row, _) = rows_of(lambda x: torch.softmax(x, -1) * 3.1, reference, x, vary="transposed")
    assert row["status"] == "fail"
    assert strides.count((1, 24)) == 1 < strides.count((48, 1))


def test_a_reference_that_reads_the_memory_under_a_layout_is_run_in_that_layout():
    def first_stored(x):
        return x.as_strided((48,), (1,)) * 2

    x = randn(24, 48)
    assert outcomes(first_stored, first_stored, x, vary="transposed") == {"out": "pass"}
    (row,) = rows_of(lambda x: x[0] * 2, first_stored, x, vary="transposed")
    assert row["status"] == "fail"
