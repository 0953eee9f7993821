"""Cases in other layouts share the example's reference, and that changes no verdict."""

import pytest
import torch
from comparing import in_fp32, outcomes, randn, rows_of


def chained(x, w):
    return (torch.softmax(x, -1) * w).cumsum(-1) @ w.t()


BUFFER = torch.zeros(24, 24).bfloat16()
SHARING = {
    "sound": in_fp32(chained),
    "the reference itself": chained,
    "noisier": lambda x, w: chained(x, w).float().mul(1.3).to(x.dtype).div(1.3),
    "ignores strides": lambda x, w: chained(x.as_strided(x.shape, (x.shape[1], 1)), w),
    "ignores strides, into one buffer": lambda x, w: BUFFER.detach_().copy_(
        SHARING["ignores strides"](x, w)
    ),
    "a little off": lambda x, w: chained(x, w) * 1.02,
}


@pytest.mark.parametrize("name", SHARING)
def test_layouts_that_share_the_examples_reference_get_the_verdicts_of_their_own(name, monkeypatch):
    args = randn(24, 48, grad=True), randn(24, 48, grad=True)

    def verdicts():
        rows = rows_of(SHARING[name], chained, args, vary=True, effort=0)
        return {(x["case"], x["tensor"]): (x["status"], x["reason"]) for x in rows}

    shared = verdicts()
    monkeypatch.setattr("ampcheck._audit.references._MOST_SHARED", 0)
    assert len(shared) > 20
    assert shared == verdicts()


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
