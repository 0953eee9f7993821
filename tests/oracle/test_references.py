"""The first ops' references against exact fractions."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
from helpers import HALVES, normal, reference

from ampcheck._formats import BF16, FP16, widen
from ampcheck._oracle.budgets import loose_bound


def exact_rows(ref):
    return [[Fraction(value) for value in row] for row in widen(ref.inputs["x"])]


def exact_variance(row, correction):
    mean = sum(row) / len(row)
    return sum((value - mean) ** 2 for value in row) / (len(row) - correction)


@pytest.mark.parametrize("fmt", HALVES)
@pytest.mark.parametrize(
    ("op", "attrs", "exact"),
    [
        ("sum", {}, sum),
        ("mean", {}, lambda row: sum(row) / len(row)),
        ("var", {"correction": 0}, lambda row: exact_variance(row, 0)),
        ("var", {"correction": 1.5}, lambda row: exact_variance(row, Fraction(3, 2))),
        ("std", {}, lambda row: mpmath.sqrt(mpmath.mpmathify(exact_variance(row, 1)))),
    ],
)
def test_reductions(fmt, op, attrs, exact):
    ref = reference(op, normal(5, 301, mean=100), fmt=fmt, axis=-1, **attrs)
    expected = [float(exact(row)) for row in exact_rows(ref)]
    np.testing.assert_allclose(ref.tight["out"].value, expected, rtol=1e-13)


def test_variance_gradient():
    ref = reference("var", normal(1, 50, mean=100), cotangent=1)
    (row,) = exact_rows(ref)
    expected = [float(2 * (value - sum(row) / 50) / 49) for value in row]
    np.testing.assert_allclose(ref.tight["grad:x"].value[0], expected, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    ("start", "stop", "num"), [(0.1, 0.7, 33), (10.0, 0.0, 11), (-1.0, 1.0, 2)]
)
def test_linspace(start, stop, num):
    step = (Fraction(stop) - Fraction(start)) / (num - 1)
    expected = [float(Fraction(start) + i * step) for i in range(num)]
    ref = reference("linspace", start=start, stop=stop, num=num)
    np.testing.assert_allclose(ref.tight["out"].value, expected, rtol=1e-15)


@pytest.mark.parametrize(("fmt", "exponent"), [(FP16, 0x7C00), (BF16, 0x7F80)])
def test_predicates_on_every_pattern(fmt, exponent):
    magnitude = np.arange(65536) & 0x7FFF
    expected = {"isnan": np.greater, "isinf": np.equal, "isfinite": np.less}
    for op, compare in expected.items():
        got = reference(op, fmt.patterns(), fmt=fmt).tight["out"].value
        assert np.array_equal(got, compare(magnitude, exponent))


@pytest.mark.parametrize(
    ("values", "answers"),
    [
        ([1, 2.0], [False, False, True]),
        ([1, np.nan], [True, False, False]),
        ([np.inf, -np.inf], [False, True, False]),
        (np.zeros(0), [False, False, True]),
    ],
)
def test_whole_tensor_predicates(values, answers):
    ops = ["has_nan", "has_inf", "all_finite"]
    assert [bool(reference(op, values).tight["out"].value) for op in ops] == answers


def test_index_select():
    ref = reference("index_select", [[1.0, 2], [3, 4]], [1, -1, 0, 1], axis=1, cotangent=1)
    assert ref.tight["out"].value.tolist() == [[2, 2, 1, 2], [4, 4, 3, 4]]
    assert ref.tight["grad:x"].value.tolist() == [[1, 3], [1, 3]]


def test_an_input_changes_no_reference_through_assignment():
    def formula(x):
        x *= 2
        return x

    ref = reference(formula, [1.0, 2.0], cotangent=1)
    assert ref.tight["out"].value.tolist() == loose_bound(ref, "out").value.tolist() == [2, 4]
    assert ref.tight["grad:x"].value.tolist() == [2, 2]
