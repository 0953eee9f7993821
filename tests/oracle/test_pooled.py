"""The figures of a whole tensor, and the verdicts that only they can give."""

import numpy as np
import pytest
from helpers import HALVES, normal, outcome, reference, uniform, verdict
from scipy import special

import ampcheck
from ampcheck._formats import BF16, FP16, FP32, widen
from ampcheck._spec.schema import Limit
from ampcheck._spec.users_op import users_op

formats = pytest.mark.parametrize("fmt", [*HALVES, FP32], ids=lambda fmt: fmt.name)


def product(fmt, rows=48, length=8192):
    ref = reference("matmul", normal(rows, length), normal(length, rows, seed=1), fmt=fmt)
    x, y = map(widen, ref.inputs.values())
    return ref.but(wrt=()), x, y


@formats
def test_the_figures_are_as_defined(fmt):
    ref, x, y = product(fmt)
    exact = x @ y
    got = fmt.nearest(exact * 1.003 + normal(48, 48, std=0.1))
    found, error = verdict(got, ref), got - exact
    once = exact.astype(np.float32).astype(fmt.dtype).astype(float) - exact
    assert found.rel_l2 == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact))
    assert found.noise == pytest.approx(np.linalg.norm(error) / np.linalg.norm(once), rel=1e-3)
    assert found.gain == pytest.approx(np.sum(error * exact) / np.sum(exact**2))


@formats
@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("matmul", [(48, 8192), (8192, 48)], {}),
        ("matmul", [(1, 64), (64, 1)], {}),
        ("sum", [(64, 65536)], {"axis": -1}),
        ("softmax", [(4, 999)], {}),
        ("attention", [(2, 32, 16), (2, 512, 16), (2, 512, 16)], {}),
        ("exp", [(3,)], {}),
        ("mean", [(4096,)], {}),
    ],
)
@pytest.mark.slow
def test_a_row_flags_the_error_that_it_says_it_detects(fmt, op, shapes, attrs):
    inputs = (normal(*shape, seed=n) for n, shape in enumerate(shapes))
    ref = reference(op, *inputs, fmt=fmt, **attrs).but(wrt=())
    exact = ref.tight["out"].value
    found = verdict(exact, ref)
    assert (found.status, found.reason, found.noise) == ("pass", None, 1)
    for sign in (1, -1):
        assert verdict(exact * (1 + sign * found.detects), ref).status != "pass"


@formats
def test_a_gain_of_three_roundings_fails_and_is_named(fmt):
    ref, x, y = product(fmt)
    gain = max(3 * fmt.unit_roundoff, 2e-5)
    found = verdict(x @ y * (1 - gain), ref)
    assert (found.status, found.budget_used < 1) == ("fail", fmt is not BF16)
    assert "% too small throughout" in found.detail
    assert found.gain == pytest.approx(-gain, rel=0.05)


def test_a_smaller_bias_warns():
    ref, x, y = product(BF16)
    found = verdict(x @ y * 1.002, ref)
    assert (found.status, found.reason) == ("warn", "biased")
    assert "0.2% too large throughout" in found.detail


def test_a_finding_says_where():
    ref = reference("attention", *(normal(1, 4, 128, 32, seed=n) for n in range(3))).but(wrt=())
    got = ref.tight["out"].value.copy()
    got[0, 1, 32:48] *= 1.01
    found = verdict(got, ref)
    assert (found.status, "off by 1% in rows 32 to 47 of head 1," in found.detail) == ("fail", True)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[7], "row 7."),
        (np.s_[:, 120:], "columns 120 to 127."),
        (np.s_[9, 11], "column 11 of row 9."),
    ],
)
@pytest.mark.slow
def test_a_fault_within_the_budgets_and_in_few_elements_fails(where, words):
    ref, x, y = product(FP16, rows=128, length=28672)
    got = x @ y
    got[where] += 1.5 if words.startswith("column 11") else 0.25
    found = verdict(got, ref)
    assert (found.status, found.budget_used < 1, words in found.detail) == ("fail", True, True)


def test_small_elements_count_beside_large_ones():
    scales = 2.0 ** np.arange(-12, 12)[:, None]
    ref = reference("matmul", normal(24, 8192) * scales, normal(8192, 64), fmt=FP32).but(wrt=())
    got = ref.tight["out"].value.copy()
    got[:4] *= 1 + normal(4, 64, std=1e-4)
    found = verdict(got, ref)
    assert (found.status, found.rel_l2 < 1e-7) == ("fail", True)


@pytest.mark.parametrize("keep", [np.rint, np.trunc])
def test_tf32_is_named(keep):
    ref, x, y = product(FP32, length=2048)

    def short(values, bits, keep=np.rint):
        fraction, power = np.frexp(values)
        return np.ldexp(keep(fraction * 2**bits), power - bits)

    assert outcome(short(x, 11, keep) @ short(y, 11, keep), ref) == ("fail", "tf32")
    assert outcome(short(x, 8) @ short(y, 8), ref) == ("fail", "over_budget")
    assert outcome(x.astype(np.float32) @ y.astype(np.float32), ref) == ("pass", None)


@formats
def test_results_that_round_exactly_divide_by_no_zero(fmt):
    ref = reference("sum", np.ones((32, 8)), fmt=fmt, axis=1)
    found = verdict(np.full(32, 8), ref)
    assert (found.status, found.rel_l2, found.noise, found.gain) == ("pass", 0, 1, 0)
    assert 1 < verdict(np.full(32, 9), ref).noise < np.inf


def test_a_result_that_cancels_is_measured_by_its_terms():
    ref = reference("softmax", normal(8, 67), fmt=BF16, cotangent=1)
    y = special.softmax(widen(ref.inputs["x"]).astype(np.float32), -1)
    found = verdict(y * (1 - y.sum(-1, keepdims=True)), ref, "grad:x")
    assert (found.status, found.max_ulp > 1e4) == ("pass", True)
    assert (found.rel_l2 < 1e-7, found.noise < 2) == (True, True)


@pytest.mark.parametrize("value", [0.1, 0.3, 0.7, 1.1, 3.0])
@pytest.mark.parametrize("fmt", HALVES, ids=lambda fmt: fmt.name)
def test_errors_that_all_move_together_are_one_error(fmt, value):
    """A sum that is stored and then scaled is eager rounding, however many rows share it."""
    ref = reference("mean", np.full((2048, 67), value), fmt=fmt, axis=1).but(wrt=())
    total = fmt.nearest(widen(ref.inputs["x"]).sum(1))
    assert verdict(total / 67, ref).status != "fail"


def test_few_results_of_long_sums_keep_a_sharp_limit():
    ref = reference("sum", normal(32, 47000), fmt=BF16, axis=1).but(wrt=())
    halves = widen(ref.inputs["x"]).reshape(32, 2, -1).sum(-1)
    found = verdict(BF16.nearest(halves).sum(-1), ref)
    assert (found.status, found.noise < 2) == ("warn", True)
    assert outcome(np.cumsum(ref.inputs["x"].astype(np.float32), 1)[:, -1], ref) == ("pass", None)


@pytest.mark.parametrize("factor", [0, 2])
def test_a_lone_loss_that_is_far_off_fails(factor):
    """Stepwise rounding can lose all of a confident model's loss, which excuses nothing."""
    logits = normal(32, 100) + 12 * np.eye(32, 100)
    ref = reference("cross_entropy", logits, np.arange(32), fmt=BF16)
    assert verdict(factor * ref.tight["out"].value, ref).status == "fail"


def test_a_lone_gradient_from_a_saturated_output_warns():
    ref = reference("sigmoid", [6.25], fmt=BF16, cotangent=1)
    assert outcome([0], ref, "grad:x") == ("warn", "stepwise_rounding")


def test_a_tolerance_on_the_noise():
    ref, x, y = product(FP16)
    twice = FP16.nearest(x[:, :4096] @ y[:4096]) + FP16.nearest(x[:, 4096:] @ y[4096:])
    assert outcome(twice, ref) == ("warn", "stepwise_rounding")
    assert outcome(twice, ref, tolerance=Limit(noise=2)) == ("pass", None)
    assert outcome(twice, ref, tolerance=Limit(noise=1.2)) == ("fail", "over_tolerance")
    assert outcome(x @ y, ref, tolerance=Limit(noise=1)) == ("pass", None)
    assert outcome(twice, ref, tolerance=Limit(noise=1000)) == ("pass", "blind")
    twice[0, 0] = np.nan
    assert outcome(twice, ref, tolerance=Limit(noise=1000)) == ("fail", "over_tolerance")


def declared(x, y):
    return ampcheck.rounded(np.tanh(x)) @ y


@pytest.mark.parametrize("fmt", HALVES, ids=lambda fmt: fmt.name)
def test_a_declared_rounding_passes_forward_and_backward(fmt):
    inputs = normal(32, 64), uniform(64, 32)
    said, unsaid = (
        reference(users_op("f", formula, ("x", "y")), *inputs, fmt=fmt)
        for formula in (declared, lambda x, y: np.tanh(x) @ y)
    )
    x, y, g = map(widen, (*said.inputs.values(), said.cotangent))
    hidden = fmt.nearest(np.tanh(x))
    got = {"out": hidden @ y, "grad:y": hidden.T @ g}
    got["grad:x"] = fmt.nearest(g @ y.T) / np.cosh(x) ** 2
    for name, values in got.items():
        np.testing.assert_array_equal(said.tight[name].value, unsaid.tight[name].value)
        assert [verdict(values, each, name).status for each in (said, unsaid)] == ["pass", "warn"]
    assert ampcheck.rounded(x) is x
