"""`cast` and `quantize` against gfloat, torchao and arithmetic by hand."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats
from helpers import normal, outcomes_of

from ampcheck import AuditError, assert_accurate, check
from ampcheck._ops import OPS

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
PASS, FAIL = ("pass", None), "fail"
X = (normal(8, 128) * 3.0 ** np.arange(8)[:, None]).astype(BF16)


@pytest.mark.parametrize(
    ("to", "witness"),
    [
        ("e4m3", formats.format_info_mxfp8_e4m3),
        ("e5m2", formats.format_info_mxfp8_e5m2),
        ("e2m1", formats.format_info_mxfp4_e2m1),
    ],
)
def test_mx_blocks_stand_for_what_gfloats_do(to, witness):
    found = OPS["quantize"].formula(x := X.astype(float), to=to, block=32, scale="floor")
    values = gfloat.round_ndarray(witness.etype, found["out"])
    expected = [
        gfloat.quantize_block(witness, block, gfloat.compute_scale_amax)
        for block in x.reshape(-1, 32)
    ]
    np.testing.assert_array_equal(values.reshape(-1, 32) * found["scales"].reshape(-1, 1), expected)


@pytest.mark.parametrize(
    ("amax", "scales"),
    [
        # e4m3's largest value is 1.75 · 256, and 1.9375 rounds to 2 in it.
        (1.0, {"floor": 1, "ceil": 1, "rceil": 1, "even": 1}),
        (1.75, {"floor": 1, "ceil": 2, "rceil": 1, "even": 1}),
        (1.875, {"floor": 1, "ceil": 2, "rceil": 2, "even": 1}),
        (1.9375, {"floor": 1, "ceil": 2, "rceil": 2, "even": 2}),
    ],
)
def test_each_way_to_round_an_mx_scale(amax, scales):
    for rule, scale in scales.items():
        found = OPS["quantize"].formula(np.array([0.1, -amax]), to="e4m3", block=2, scale=rule)
        assert found["scales"].tolist() == [scale / 256]


def by_rows(x, scale=lambda amax: amax / 448, least=1e-12):
    wide = x.astype(np.float32)
    scales = scale(np.maximum(np.abs(wide).max(-1, keepdims=True), least))
    with np.errstate(invalid="ignore"):
        return (wide / scales).clip(-448, 448).astype(E4M3), scales


def statuses(got, x, **attrs):
    found = outcomes_of(got, "quantize", x, **{"to": "e4m3", "block": "row"} | attrs)
    return [status for status, _ in found.values()]


def test_values_are_judged_by_the_scales_that_came_with_them():
    rounded = by_rows(X, lambda amax: (amax / 448).astype(BF16).astype(np.float32))
    assert (rounded[0] != by_rows(X)[0]).sum() > 5
    assert statuses(rounded, X) == statuses(by_rows(X), X) == ["pass", "pass"]
    assert statuses((rounded[0], by_rows(X)[1]), X) == ["warn", "pass"]
    assert statuses(by_rows(X, lambda amax: amax / 240), X) == ["pass", FAIL]


def test_dividing_in_16_bits_is_a_warning():
    scales = np.abs(X).max(-1, keepdims=True) / BF16(448)
    values = (X / scales).astype(float).clip(-448, 448).astype(E4M3)
    assert statuses((values, scales), X) == ["warn", "pass"]


@pytest.mark.parametrize("held", [np.float32, ml_dtypes.float8_e8m0fnu])
@pytest.mark.parametrize(
    ("amax", "scale", "status"),
    [(448, 1, "pass"), (448, 2, FAIL), (448.001, 1, "pass"), (448.001, 2, "pass"), (449, 1, FAIL)],
)
def test_an_mx_scale_at_a_step_of_its_rule(amax, scale, status, held):
    x = np.float32([[amax, 1]])
    got = np.array([[448 / scale, 1 / scale]], E4M3), np.array([[scale]], held)
    assert statuses(got, x, scale="rceil") == ["pass", status]


def test_an_fp32_scale_is_no_mx_scale():
    assert statuses(by_rows(X), X, scale="rceil")[1] == FAIL


def test_mistakes_in_the_call_are_named():
    with pytest.raises(AuditError, match=r"uint8, not float4_e2m1fn. If these are its bits"):
        assert_accurate(np.zeros((8, 64), np.uint8), "quantize", X, to="e2m1")
    with pytest.raises(ValueError, match=r"^unknown scale 'ue8m0'. Choose from: amax, floor"):
        assert_accurate(by_rows(X), "quantize", X, to="e4m3", scale="ue8m0")


def test_a_floor_that_spoils_small_rows_fails_on_the_bundled_cases():
    def with_floor(least):
        return lambda x, to, block: by_rows(x, least=least)

    where = {"backend": "numpy", "places": "cpu", "cases": "rows.small"}
    assert {row["status"] for row in check(with_floor(1e-4), "quantize", **where)} == {"pass"}
    with pytest.raises(AuditError, match="out:scales"):
        check(with_floor(0.1), "quantize", **where)


def test_a_row_of_zeros_takes_any_scale_but_must_come_back():
    x = np.zeros((1, 2), BF16)
    for least in (1e-12, 448):
        assert set(statuses(by_rows(x, least=least), x)) == {"pass"}
    assert statuses(by_rows(x, least=0), x)[0] == FAIL


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_inf_must_not_come_back_as_a_number(special):
    x = np.array([[special, 1], [2, 1]], BF16)
    assert FAIL not in statuses(by_rows(x), x)
    assert FAIL in statuses(by_rows(np.nan_to_num(x.astype(float), posinf=1)), x)


def test_a_ragged_last_block_has_its_own_scale():
    x = np.array([[448, 1, 7]], BF16)
    right = np.array([[448, 1, 448]], E4M3), np.float32([[1, 7 / 448]])
    assert statuses(right, x, block=2) == ["pass", "pass"]
    assert statuses((x.astype(E4M3), np.float32([[1, 1]])), x, block=2) == ["pass", FAIL]


def test_nvfp4_has_two_levels():
    x = np.array([[2688, 448, 12, -1]], np.float16)
    values, scales = np.array([[6, 1, 6, -0.5]], E2M1), np.array([[448, 2]], E4M3)
    attrs = {"to": "e2m1", "block": 2, "scale": "nvfp4"}
    assert set(statuses((values, scales, np.float32(1)), x, **attrs)) == {"pass"}
    assert FAIL in statuses((values, scales, np.float32(2)), x, **attrs)


@pytest.mark.parametrize(
    ("saturate", "got", "outcome"),
    [
        (True, 448, PASS),
        (True, np.nan, (FAIL, "not_finite")),
        (False, np.nan, PASS),
        (False, 448, (FAIL, "overflow_lost")),
    ],
)
def test_a_cast_overflows_as_it_is_told(saturate, got, outcome):
    x, attrs = np.float16([1, 500]), {"to": "e4m3", "saturate": saturate}
    assert outcomes_of(np.array([1, got], E4M3), "cast", x, **attrs) == {"out": outcome}


def test_a_cast_by_way_of_16_bits_rounds_twice():
    x = np.float32([1.06251, 2])
    assert outcomes_of(np.array([1.125, 2], E4M3), "cast", x, to="e4m3")["out"] == PASS
    assert outcomes_of(x.astype(np.float16).astype(E4M3), "cast", x, to="e4m3")["out"][0] == FAIL


@pytest.mark.parametrize(
    ("count", "total", "status"),
    [
        (256, 256, "pass"),
        (256, 16, FAIL),
        (512, 448, "pass"),
        (512, np.nan, "pass"),
        (512, 16, FAIL),
    ],
)
def test_a_sum_of_ones_in_fp8(count, total, status):
    """Another op than a cast may saturate or not."""
    assert outcomes_of(np.array(total, E4M3), "sum", np.ones(count, E4M3))["out"][0] == status
