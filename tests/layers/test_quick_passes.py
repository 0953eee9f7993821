"""A result that is rounded just once passes without a twin, and gets the same row."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from small_models import (
    IDS,
    Model,
    calls_with,
    models,
    rows_of,
    scale_output,
    without_ideal_results,
)
from torch import nn

from ampcheck._layers import judging
from ampcheck._oracle.pytorch.runs import Problem

BF16, FP16 = torch.bfloat16, torch.float16
NEED_A_TWIN = ("budget_used", "finite_budget_used", "detects", "blind")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def both_ways(*args, **options):
    """The rows, and whether each took the shortcut. The full measure must say the same."""
    quick = rows_of(*args, **options)
    with pytest.MonkeyPatch.context() as patch:
        without_ideal_results(patch)
        plain = rows_of(*args, **options)
    taken = [one["detects"] is None is not other["detects"] for one, other in zip(quick, plain)]  # noqa: B905
    for one, other, is_taken in zip(quick, plain, taken, strict=True):
        if is_taken:  # its worst element is the one with the most ULPs
            assert (other["status"], other["reason"]) == ("pass", None)
            figures = ("max_abs", "max_rel", "max_ulp", "rel_l2", "noise", "gain")
            other = {**other, **{k: pytest.approx(other[k], rel=1e-9) for k in figures}}
            assert one == other | dict.fromkeys(NEED_A_TWIN) | {"worst": one["worst"]}
        else:
            assert repr(one) == repr(other)  # for NaN
    return quick, taken


def outcome(got, function, *inputs):
    """Whether this answer takes the shortcut, and its status."""
    ((row,), (is_taken,)) = both_ways(Formula(lambda *_: got), Formula(function), inputs)
    return "quick" if is_taken else row["status"]


@pytest.mark.parametrize(("dtype", "grad"), [(BF16, False), (FP16, False), (BF16, True)])
def test_a_model_gets_the_same_rows(dtype, grad):
    model, reference = models(dtype, lambda: Model(depth=1))
    scale_output(model.blocks[0].mlp.up)
    rows, taken = both_ways(model, reference, IDS, grad=grad)
    assert calls_with(rows, "fail", "error") == ["blocks.0.mlp.up"]
    quick = {row["case"] for row in itertools.compress(rows, taken) if row["tensor"] == "out"}
    assert quick >= {"embed", "blocks.0.mlp.gate", "blocks.0.mlp.act", "head"}
    assert not quick & {"blocks.0.norm1", "blocks.0.mlp.up"}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("fault", ["gain", "noise", "offset"])
def test_a_growing_fault_leaves_the_shortcut_before_it_fails(fault, dtype):
    x, weight = randn(32, 64).to(dtype), randn(128, 64, seed=1).to(dtype)
    exact = x.double() @ weight.double().T
    error = {"gain": exact, "noise": 8 * randn(32, 128, seed=2), "offset": 8}[fault]
    sizes = (2.0**power for power in (-24, -22, -21, -20, -19, -16, -7))
    found = [outcome((exact + each * error).to(dtype), F.linear, x, weight) for each in sizes]
    assert found[0] == "quick"
    assert found[-2] != "quick"
    assert found[-1] == "fail"


@pytest.mark.parametrize("wrong", ["next", "zero", "negated", "nan", "inf"])
def test_one_wrong_element_leaves_the_shortcut(wrong):
    x, y = (randn(160, 128, seed=seed).bfloat16() for seed in (0, 1))  # it has two chunks
    got = (x.double() * y.double()).bfloat16()
    assert outcome(got, torch.mul, x, y) == "quick"
    right = float(got[-1, -1])
    others = {"next": right * (1 + 2**-7), "zero": 0, "negated": -right}
    got[-1, -1] = others[wrong] if wrong in others else float(wrong)
    found = outcome(got, torch.mul, x, y)
    assert found != "quick" if wrong == "next" else found == "fail"


@pytest.mark.parametrize(("count", "expected"), [(6, "quick"), (7, "pass"), (256, "pass")])
def test_ties_that_go_one_way_in_a_row_leave_the_shortcut(count, expected):
    x = (1 + randn(512, 256).abs() % 1).bfloat16()
    y = (randn(512, 256, seed=1) / 64).bfloat16()
    # These sums are ties that round up, and the kernel rounds them down.
    at = 7, slice(None) if count == 256 else slice(0, 40 * count, 40)
    x[at], y[at] = 1 + 2**-7, 2**-8
    got = (x.double() + y.double()).bfloat16()
    got[at] = x[at]
    assert outcome(got, torch.add, x, y) == expected


@pytest.mark.parametrize(("count", "is_quick"), [(2, True), (256, False)])
def test_a_row_of_tiny_values_must_not_be_lost(count, is_quick):
    """Each is within what fp32 may leave beside a typical element."""
    x, y = (randn(512, 256, seed=seed).bfloat16() for seed in (0, 1))
    x[3], y[3] = 1.1 * 2**-11, 1.1 * 2**-11
    got = (x.double() * y.double()).bfloat16()
    got[3, :count] = 0
    assert (outcome(got, torch.mul, x, y) == "quick") == is_quick


def test_a_trace_in_place_of_an_exact_zero_is_measured_in_full():
    x, y = (randn(32, 32, seed=seed).bfloat16() for seed in (0, 1))
    x[0, 0] = 0
    got = (x.double() * y.double()).bfloat16()
    got[0, 0] = 2**-24
    assert outcome(got, torch.mul, x, y) != "quick"


@pytest.mark.parametrize("scale", [0, 2**-24, 2**-19, 2**16])
def test_zeros_subnormals_and_overflows_are_measured_in_full(scale):
    x = randn(32, 32).half()
    assert outcome((x.double() * scale).half(), lambda x: x * scale, x) != "quick"


def test_a_result_that_is_right_to_its_last_bit_is_not_blind_beside_a_noisy_reference():
    x, y = (randn(32, 32, seed=seed).bfloat16() for seed in (0, 1))
    reference = Formula(lambda x, y: (x + 16 * y) - 16 * y)
    found = [
        rows_of(Formula(each), reference, (x, y))[0] for each in (lambda x, _: x * 1, reference)
    ]
    assert [(row["status"], row["reason"]) for row in found] == [("pass", None), ("pass", "blind")]


def test_what_the_reference_reads_of_a_dtype_is_that_of_its_own():
    def with_eps(x):
        try:
            return x + torch.finfo(x.dtype).eps
        except Exception:
            return x

    x = (randn(32, 32) / 64).bfloat16()
    assert outcome(x.clone(), with_eps, x) == "fail"
    assert outcome(x + 2**-7, with_eps, x) == "quick"


@pytest.mark.parametrize(("factor", "twins"), [(1, 0), (1.05, 1)])
def test_a_layer_runs_once_in_float64_and_needs_a_twin_only_if_it_is_off(
    factor, twins, monkeypatch
):
    runs = []
    for name in ("twin", "exact"):
        real = getattr(Problem, name)
        spy = lambda *args, name=name, real=real: runs.append(name) or real(*args)  # noqa: E731
        monkeypatch.setattr(Problem, name, spy)
    monkeypatch.setattr(judging, "judged", lambda _, got: dict.fromkeys(got, judging.Verdict()))
    model, reference = models(make=lambda: nn.Linear(32, 32))
    scale_output(model, factor)
    rows_of(model, reference, randn(16, 32).bfloat16())
    assert runs == ["exact"] + ["twin"] * twins
