import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import HALVES
from hypothesis import given
from hypothesis import strategies as st

from ampcheck._formats import BF16, FP16, FP32, widen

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
