"""The tensor-core twin against results recorded on GPUs, and the verdicts that rest on it."""

import numpy as np
import pytest
from helpers import ROOT, normal, outcome, reference, uniform, verdict

from ampcheck._formats import BF16, FP16, widen
from ampcheck._oracle.tensor_cores import CARDS

# By Faizan A. Khattak and Mantas Mikaitis. They are not part of this project.
RECORDINGS = ROOT.parent / "shared" / "tensor-cores" / "recordings.npz"
LEAST_EXPONENTS = {"fp16": -14, "bf16": -126, "tf32": -126, "e4m3": -6, "e5m2": -14}


@pytest.mark.skipif(not RECORDINGS.exists(), reason="the recordings are not beside the checkout")
@pytest.mark.parametrize(
    ("card", "kind", "fmt"),
    [
        (card, kind, fmt)
        for card in CARDS
        for kind in CARDS[card]
        for fmt in (("e4m3", "e5m2") if kind == "fp8" else [kind])
    ],
)
def test_recorded_results_bit_for_bit(card, kind, fmt):
    a, b, c, d = (np.load(RECORDINGS)[f"{card}/{fmt}/{key}"] for key in "abcd")
    assert len(d) == 5000
    np.testing.assert_array_equal(CARDS[card][kind].dot(a, b, c, LEAST_EXPONENTS[fmt]), d)


@pytest.mark.parametrize(("card", "kept"), [("V100", 0), ("A100", 0), ("H100", 2.0**-23)])
def test_small_products_are_cut_off_beside_a_large_sum(card, kept):
    """Four products of 2⁻²⁵ are one ULP of 1, for a card that keeps 25 bits of each."""
    a, b = np.full((1, 4), 2.0**-12), np.full((1, 4), 2.0**-13)
    assert CARDS[card]["fp16"].dot(a, b, np.ones(1), -14) == 1 + kept


def on_card(card, ref):
    x, y = (widen(each) for each in ref.inputs.values())
    rows, columns = np.broadcast_arrays(x[:, None], y.T[None])
    fmt = ref.precision.working.name
    return CARDS[card][fmt].dot(rows, columns, np.zeros(rows.shape[:2]), LEAST_EXPONENTS[fmt])


@pytest.mark.parametrize(
    ("card", "fmt", "length"),
    [("A100", FP16, 16384), ("H100", FP16, 32768), ("V100", FP16, 16384), ("A100", BF16, 32768)],
)
def test_a_long_positive_product_from_tensor_cores_passes(card, fmt, length):
    ref = reference("matmul", uniform(12, length), uniform(length, 12, seed=1), fmt=fmt).but(wrt=())
    got = on_card(card, ref)
    assert np.mean(got / ref.tight["out"].value) < 1 - 1e-4
    assert outcome(got, ref) == ("pass", None)
    assert verdict(got * (1 - 4 * fmt.unit_roundoff), ref).status == "fail"


def test_their_bias_is_no_excuse_for_one_upward():
    ref = reference("matmul", uniform(12, 32768), uniform(32768, 12, seed=1)).but(wrt=())
    assert outcome(ref.tight["out"].value * 1.0004, ref) == ("warn", "biased")


@pytest.mark.slow
def test_a_gram_matrix_is_biased_on_its_diagonal_alone():
    x = normal(12, 32768)
    ref = reference("matmul", x, x.T).but(wrt=())
    assert outcome(on_card("A100", ref), ref) == ("pass", None)
