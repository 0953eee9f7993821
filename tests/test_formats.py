import math
from fractions import Fraction

import gfloat
import numpy as np
import pytest
from gfloat import formats
from helpers import HALVES
from hypothesis import given
from hypothesis import strategies as st

from ampcheck._formats import BF16, FORMATS, FP16, FP32, widen

halves = pytest.mark.parametrize("fmt", HALVES, ids=lambda fmt: fmt.name)


def positive_values(fmt):
    values = widen(fmt.patterns()[: 2**15])
    return values[np.isfinite(values)]


def nearest_by_search(fmt, x):
    """Slow and obvious: the closer of the two neighbours, and of two as close the even pattern."""
    ladder = [*positive_values(fmt), 2.0 ** (fmt.max_exponent + 1)]
    above = min(int(np.searchsorted(ladder, abs(x))), len(ladder) - 1)
    candidates = {max(above - 1, 0), above}
    best = min(candidates, key=lambda i: (abs(Fraction(ladder[i]) - abs(Fraction(x))), i % 2))
    return math.copysign(math.inf if best == len(ladder) - 1 else ladder[best], x)


@halves
@given(st.floats(allow_nan=False, allow_infinity=False) | st.floats(-7e4, 7e4) | st.floats(0, 1e-4))
def test_rounding_finds_the_nearest_value(fmt, x):
    assert widen(fmt.round(x)).tobytes() == np.float64(nearest_by_search(fmt, x)).tobytes()


@halves
def test_rounding_is_single_beside_every_midpoint(fmt):
    values = positive_values(fmt)
    low, high = values[:-1], values[1:]
    middle = (low + high) / 2
    assert np.array_equal(widen(fmt.round(np.nextafter(middle, 0))), low)
    assert np.array_equal(widen(fmt.round(np.nextafter(middle, np.inf))), high)
    assert np.array_equal(widen(fmt.round(middle)), np.where(np.arange(low.size) % 2, high, low))


@given(st.floats(-1e38, 1e38))
def test_fp32_rounding_is_the_hardware_cast(x):
    assert FP32.round(x) == np.float32(x)


@halves
def test_ulp_is_the_gap_to_the_next_value(fmt):
    values = positive_values(fmt)
    assert np.array_equal(fmt.ulp(values[:-1]), np.diff(values))
    assert np.array_equal(fmt.ulp(-values[:-1]), np.diff(values))
    assert fmt.ulp(np.inf) == fmt.ulp(fmt.largest) == values[-1] - values[-2]


def test_known_limits():
    assert (FP16.largest, FP16.smallest_normal) == (65504, 2**-14)
    assert (BF16.largest, BF16.smallest_normal) == (float.fromhex("0x1.fep127"), 2**-126)
    assert widen(FP16.round([65519.99, 65520, -1e300])).tolist() == [65504, np.inf, -np.inf]
    assert np.isnan(widen(BF16.round(np.nan)))


def test_patterns():
    for fmt in HALVES:
        assert fmt.patterns().view(np.uint16).tolist() == list(range(65536))
    sample = FP32.patterns()
    assert (sample.view(np.uint32) >> 16).tolist() == list(range(65536))
    assert np.isinf(sample).sum() == (sample == 0).sum() == 2


TF32_WITNESS = gfloat.FormatInfo(
    "tf32", 19, 11, bias=127, is_signed=True, domain=gfloat.Domain.Extended, has_nz=True,
    num_high_nans=2**10 - 1, has_subnormals=True, is_twos_complement=False,
)  # fmt: skip


def fnuz(precision):
    """As AMD has them: one more binade, and NaN in place of -0."""
    return gfloat.FormatInfo(
        "fnuz", 8, precision, bias=2 ** (7 - precision), is_signed=True, has_nz=False,
        domain=gfloat.Domain.Finite, num_high_nans=0, has_subnormals=True, is_twos_complement=False,
    )  # fmt: skip


WITNESSES = {
    "e4m3": formats.format_info_ocp_e4m3,
    "e5m2": formats.format_info_ocp_e5m2,
    "e4m3fnuz": fnuz(4),
    "e5m2fnuz": fnuz(3),
    "e2m1": formats.format_info_ocp_e2m1,
    "e8m0": formats.format_info_ocp_e8m0,
    "tf32": TF32_WITNESS,
}


def decoded(name):
    witness = WITNESSES[name]
    return gfloat.decode_ndarray(witness, np.arange(2**witness.k))


@pytest.mark.parametrize("name", WITNESSES)
def test_narrow_formats_have_gfloats_values(name):
    fmt, values = FORMATS[name], decoded(name)
    finite = values[np.isfinite(values)]
    assert (fmt.largest, fmt.smallest) == (finite.max(), finite[finite > 0].min())
    assert (fmt.has_inf, fmt.has_nan) == (np.isinf(values).any(), np.isnan(values).any())
    if fmt.is_quantized:
        np.testing.assert_array_equal(widen(fmt.patterns()), values)
    else:
        assert np.isin(fmt.patterns()[np.isfinite(fmt.patterns())], finite).all()


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("name", WITNESSES)
def test_every_value_and_midpoint_rounds_as_in_gfloat(name, saturate):
    fmt, witness, values = FORMATS[name], WITNESSES[name], decoded(name)
    ladder = np.unique(np.abs(values[np.isfinite(values)]))
    # One more step, for the boundary of overflow.
    ladder = np.append(ladder, ladder[-1] + (ladder[-1] - ladder[-2]) * (2 - fmt.signed))
    middle = (ladder[:-1] + ladder[1:]) / 2
    x = np.concatenate(
        [ladder, middle, np.nextafter(middle, 0), np.nextafter(middle, np.inf), [1e60, np.inf]]
    )
    x = np.concatenate([x, -x]) if fmt.signed else x
    # A power of two has no digit to be even. PyTorch, JAX and ml_dtypes round its ties up.
    ties = gfloat.RoundMode.TiesToEven if fmt.signed else gfloat.RoundMode.TiesToAway
    expected = gfloat.round_ndarray(witness, x, ties, sat=saturate or not fmt.has_nan)
    got = widen(fmt.round(x, saturate))
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


def test_test_data_gets_no_nan_from_a_narrow_range():
    assert widen(FORMATS["e4m3"].as_input([1e4, -np.inf, 1])).tolist() == [448, -448, 1]
    assert widen(FORMATS["e8m0"].as_input([-4, 0])).tolist() == [4, 2.0**-127]
    assert widen(FORMATS["e5m2"].as_input([1e6])).tolist() == [np.inf]
