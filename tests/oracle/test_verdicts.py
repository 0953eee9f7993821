"""Kernels written here, right and wrong, against the judge."""

import numpy as np
import pytest
from helpers import HALVES, normal, outcome, reference, uniform, verdict
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from ampcheck._formats import BF16, FP16, widen
from ampcheck._judge.judge import judge_tensor
from ampcheck._ops import Op
from ampcheck._oracle.budgets import loose_bound
from ampcheck._spec.schema import Limit

halves = pytest.mark.parametrize("fmt", HALVES, ids=lambda fmt: fmt.name)
PASS = ("pass", None)


def x32(ref, name="x"):
    return ref.inputs[name].astype(np.float32)


def welford(rows):
    mean = squares = np.zeros(len(rows), np.float32)
    for count, column in enumerate(rows.T, 1):
        step = column - mean
        mean = mean + step / np.float32(count)
        squares = squares + step * (column - mean)
    return squares / np.float32(rows.shape[1] - 1)


@halves
@given(st.integers(2, 600), st.sampled_from([0, 1, 100]), st.floats(-2, 1), st.integers(0, 999))
@pytest.mark.slow
def test_fp32_kernels_pass_whatever_their_algorithm(fmt, length, offset, scale, seed):
    x = normal(4, length, mean=offset, std=10**scale, seed=seed)
    mean, var = reference("mean", x, fmt=fmt, axis=1), reference("var", x, fmt=fmt, axis=1)
    rows, count = x32(mean), np.float32(length)
    for got in (rows.mean(1), np.cumsum(rows, 1)[:, -1] / count, (rows / count).sum(1)):
        assert verdict(got, mean).status == "pass"
    for got in (rows.var(1, ddof=1), welford(rows)):
        assert verdict(got, var).status == "pass"


@halves
@given(st.integers(1, 64), st.integers(0, 999), st.sampled_from([-2, 2]))
@pytest.mark.slow
def test_two_ulps_off_in_one_element_never_passes(fmt, length, seed, ulps):
    ref = reference("sum", uniform(8, length, low=0.5, seed=seed), fmt=fmt, axis=1)
    got = fmt.nearest(widen(ref.inputs["x"]).sum(1))
    got[seed % 8] += ulps * fmt.ulp(got[seed % 8])
    found = verdict(got, ref)
    assert (found.status, found.worst.index) == ("fail", (seed % 8,))
    assert found.budget_used > 1


@halves
def test_a_16_bit_accumulator_fails(fmt):
    ref = reference("mean", uniform(4, 4096), fmt=fmt, axis=1)
    total = np.zeros(4)
    for column in widen(ref.inputs["x"]).T:
        total = fmt.nearest(total + column)
    assert outcome(total / 4096, ref) == ("fail", "over_budget")


@halves
@pytest.mark.parametrize("op", ["mean", "sum", "var", "std"])
def test_a_zero_gradient_fails(fmt, op):
    ref = reference(op, normal(16, 4096), fmt=fmt, axis=1)
    assert verdict(np.zeros((16, 4096)), ref, "grad:x").status == "fail"


@halves
def test_truncation_is_caught(fmt):
    for op, statuses in [("sum", ["fail"]), ("mean", ["warn", "fail"])]:
        ref = reference(op, uniform(256, 33), fmt=fmt, axis=1)
        true = getattr(np, op)(widen(ref.inputs["x"]), 1)
        assert verdict(np.floor(true / fmt.ulp(true)) * fmt.ulp(true), ref).status in statuses


def test_the_value_just_below_a_power_of_two_does_not_pass_for_it():
    ref = reference("mean", np.ones(256), fmt=BF16)
    assert outcome(1.0, ref) == PASS
    assert verdict(255 / 256, ref).status != "pass"


def test_figures():
    found = verdict([2, 3 + 2**-8], reference("sum", [[1.0, 1], [1, 2]], axis=1))
    assert (found.max_abs, found.max_rel, found.max_ulp) == (2**-8, 2**-8 / 3, 2)
    assert (found.judged, found.unjudged, found.blind) == (2, 0, 0)
    assert (found.worst.index, found.worst.got, found.worst.expected) == ((1,), 3 + 2**-8, 3)


def norm(x):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)


def test_the_twin_keeps_garbage_out_of_the_loose_budget():
    ref = reference(norm, normal(8, 256, mean=100), fmt=BF16)
    x = widen(ref.inputs["x"])
    assert np.mean(np.abs(norm(x)) <= loose_bound(ref, "out").error) > 0.5
    assert verdict(np.zeros(x.shape), ref).status == "fail"


@pytest.mark.parametrize(("offset", "status"), [(0, "warn"), (10, "warn"), (100, "fail")])
def test_stepwise_rounding_is_a_warning_until_it_does_harm(offset, status):
    ref = reference(norm, normal(8, 256, mean=offset), fmt=BF16)
    r, x = BF16.nearest, widen(ref.inputs["x"])
    centred = r(x - r(x.mean(-1, keepdims=True)))
    eager = r(centred / r(np.sqrt(r(r(r(centred**2).mean(-1, keepdims=True)) + 1e-5))))
    harmful = np.linalg.norm(eager - norm(x)) > 0.05 * np.linalg.norm(norm(x))
    assert (verdict(eager, ref).status, harmful) == (status, status == "fail")


def test_a_twin_that_overflows_excuses_nothing():
    ref = reference("std", [300.0, -300.0], correction=0)
    assert outcome(np.inf, ref) == ("fail", "not_finite")
    assert outcome(300, ref) == PASS


def test_std_of_constant_data_has_a_finite_budget():
    ref = reference("std", np.full(33, 3.0))
    assert verdict(0, ref).judged == 1
    assert verdict(0.01, ref).status != "pass"
    assert outcome(np.zeros(33), ref, "grad:x") == ("pass", "nothing_judged")


def test_a_budget_without_end_judges_nothing():
    ref = reference(lambda x: 1 / (np.exp(x) - np.exp(x) + 1e-12), [1.0])
    assert outcome([5.0], ref) == ("pass", "nothing_judged")
    assert not verdict([5.0], ref).measured


def test_blind_rows_say_so():
    ref = reference("mean", np.resize([1000.0, -1000.0, 0.001], 3000))
    found = verdict(ref.tight["out"].value, ref)
    assert (found.status, found.reason, found.blind) == ("pass", "blind", 1)
    small = reference("mean", normal(4096), cotangent=1)
    assert outcome(np.zeros(4096), small, "grad:x", Limit(atol=1e-2)) == ("pass", "blind")
    assert "5%" in verdict(1, reference("mean", [1.0]), tolerance=Limit(rtol=0.1)).detail


def textbook_gelu(x):
    return 0.5 * x * (1 + special.erf(x / np.sqrt(2)))


def exact_gelu(x):
    return np.where(x < -40, 0.0, 0.5 * x * special.erfc(-x / np.sqrt(2)))


def test_an_exact_form_gives_values_and_leaves_the_budget():
    ref = reference(Op("gelu", textbook_gelu, exact=exact_gelu), [-10, -5, -np.inf], fmt=BF16)
    np.testing.assert_allclose(ref.tight["out"].value, [-7.619853e-23, -1.433258e-6, 0], rtol=1e-6)
    customary = np.append(textbook_gelu(x32(ref)[:2]), 0)
    assert verdict(customary, ref).status == "pass"
    assert outcome([0, -1.43e-6, np.nan], ref) == ("fail", "not_finite")


def test_a_nan_born_in_a_users_formula_may_be_its_limit_but_a_lost_one_fails():
    ref = reference(Op("gelu", textbook_gelu, defines_nan=False), [-np.inf, np.nan, 1])
    found = verdict([0, np.nan, 0.8413447], ref)
    assert (found.status, found.judged, found.unjudged) == ("pass", 3, 0)
    assert outcome([7, np.nan, 0.8413447], ref) == ("fail", "nan_lost")
    assert outcome([0, 0, 0.8413447], ref) == ("fail", "nan_lost")


def test_an_untaken_branch_contributes_zero():
    ref = reference(lambda x: np.where(x > 0, np.sqrt(x), 2 * x), [-1.0, 4.0], cotangent=1)
    assert ref.tight["grad:x"].value.tolist() == [2, 0.25]
    assert verdict([2, 0.25], ref, "grad:x").judged == 2


def test_smooth_primitives_have_no_kink():
    ref = reference(lambda x: np.logaddexp(0.0, x), [0.0], cotangent=1)
    assert ref.tight["grad:x"].value == 0.5
    assert verdict([0], ref, "grad:x").status == "fail"


@pytest.mark.parametrize(
    ("formula", "right", "wrong"),
    [
        (lambda x: np.abs(x), [-1, 0, 1], [1.1]),
        (lambda x: np.maximum(x, 0), [0, 0.5, 1], [-0.1, 2]),
    ],
)
def test_any_subgradient_is_right_at_a_kink(formula, right, wrong):
    ref = reference(formula, [0.0], cotangent=1)
    assert {verdict([slope], ref, "grad:x").status for slope in right} == {"pass"}
    assert {verdict([slope], ref, "grad:x").status for slope in wrong} == {"fail"}


def test_a_stabilising_shift_is_no_kink():
    def logsumexp(x):
        shift = x.max()
        return np.log(np.sum(np.exp(x - shift))) + shift

    ref = reference(logsumexp, [1.0, 1], cotangent=1)
    assert outcome([0.5, 0.5], ref, "grad:x") == PASS
    assert verdict([1, 0], ref, "grad:x").status == "fail"


def test_one_fp32_accumulator_warns_and_never_fails():
    ref = reference("mean", np.full(2**20, 0.1))
    assert outcome(np.cumsum(x32(ref))[-1] / 2**20, ref) == ("warn", "sequential_sum")
    assert verdict(0.11, ref).status == "fail"


def test_overflow():
    beyond = reference("sum", [60000.0, 60000.0])
    assert outcome(np.inf, beyond) == PASS
    assert outcome(65504, beyond) == outcome(-np.inf, beyond) == ("fail", "inf_lost")
    boundary = reference("sum", [65504.0, 16.0])
    assert verdict(np.inf, boundary).status == verdict(65504, boundary).status == "pass"
    assert outcome(np.inf, reference("sum", [65000.0, 1.0])) == ("fail", "not_finite")


def test_overflow_that_fp32_shares_is_a_warning():
    ref = reference("std", [1e30, -1e30], fmt=BF16, correction=0)
    assert outcome(np.inf, ref) == ("warn", "fp32_overflow")
    assert outcome(1e30, ref) == PASS


def test_flushed_subnormals_are_a_convention():
    ref = reference(lambda x: np.log(x), [2.0**-130, 2], fmt=BF16)
    assert outcome([-np.inf, np.log(2)], ref) == ("warn", "flushed_subnormals")
    ref = reference(lambda x: x / 16, [2.0**-126, 1], fmt=BF16)
    assert outcome([0, 1 / 16], ref) == ("warn", "flushed_subnormals")
    assert verdict([0, 0], ref).status == "fail"


def test_a_flushed_intermediate_is_within_the_floor():
    ref = reference(lambda x: x * x * 2.0**100, [2.0**-65, 1], fmt=BF16)
    assert verdict([0, 2.0**100], ref).status == "pass"


def test_a_rounded_scalar_is_a_convention():
    ref = reference("linspace", fmt=BF16, start=1000.0, stop=1010.0, num=101)
    assert outcome(np.linspace(1000, 1010, 101), ref) == PASS
    assert outcome(np.linspace(1000, 1008, 101), ref) == ("warn", "scalar_rounded")


def test_both_customary_linspace_kernels_pass():
    ref = reference("linspace", fmt=BF16, start=-1.0, stop=1.0, num=1001)
    i = np.arange(1001, dtype=np.float32)
    for got in (-1 + i * np.float32(0.002), -(1 - i / 1000) + i / 1000):
        assert outcome(got, ref) == PASS


def test_exact_results():
    ref = reference("isnan", [1.0, np.nan])
    assert judge_tensor(np.array([False, True]), ref, "out").status == "pass"
    assert judge_tensor(np.array([False, False]), ref, "out").reason == "not_exact"
    assert judge_tensor(np.array([0, 1]), ref, "out").reason == "wrong_dtype"
    moved = reference("index_select", [1.0, 2.0], [0])
    assert outcome([1 - 2**-11], moved) == ("fail", "not_exact")
    assert outcome([[1]], moved) == ("fail", "wrong_shape")
    assert judge_tensor(np.ones(1, np.float32), moved, "out").reason == "wrong_dtype"


@pytest.mark.parametrize(
    ("tolerance", "inside", "outside"),
    [
        ("exact", 3, 3 + 2**-9),
        (Limit(ulp=2), 3 + 2**-8, 3 + 3 * 2**-9),
        (Limit(atol=0.01, rtol=0.01), 3.039, 3.042),
        (Limit(atol=1e9), 1000, np.inf),
    ],
)
def test_an_explicit_tolerance_replaces_the_budgets(tolerance, inside, outside):
    ref = reference("sum", [1.0, 2.0], fmt=FP16)
    assert verdict(inside, ref, tolerance=tolerance).status == "pass"
    assert outcome(outside, ref, tolerance=tolerance) == ("fail", "over_tolerance")
    assert verdict(np.nan, ref, tolerance=tolerance).status == "fail"
