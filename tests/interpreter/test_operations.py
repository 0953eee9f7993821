"""Each operation of the interpreter, in a real kernel, against ml_dtypes, NumPy or Python."""

import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import pytest
from helpers import normal

from ampcheck.backend import Unsupported

pytestmark = [
    pytest.mark.needs("triton", "torch"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
NAMES = {
    np.float16: "tl.float16",
    BF16: "tl.bfloat16",
    E4M3: "tl.float8e4nv",
    E5M2: "tl.float8e5",
}
HALVES = [np.float16, BF16]


@pytest.fixture
def check(evaluate):
    def run(code, *arrays, gives, helpers=""):
        got = evaluate(code, *arrays, like=gives, helpers=helpers)
        wide = np.float64 if gives.dtype.kind not in "iub" else gives.dtype
        np.testing.assert_array_equal(got.astype(wide), gives.astype(wide), code)

    return run


def patterns(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def around_midpoints(dtype):
    """In fp32: each value of the format, each midpoint, and what lies next to that."""
    values = np.sort(np.nan_to_num(patterns(dtype).astype(np.float32), posinf=0, neginf=0))
    middle = values / 2 + np.append(values[1:], values[-1]) / 2
    return np.concatenate([values, middle, *(np.nextafter(middle, to) for to in (-np.inf, np.inf))])


@pytest.mark.parametrize("dtype", NAMES)
def test_casts_round_to_nearest_even_and_widen_exactly(check, dtype):
    x = around_midpoints(dtype)
    check(f"x.to({NAMES[dtype]})", x, gives=x.astype(dtype))
    check("x.to(tl.float32)", patterns(dtype), gives=patterns(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, BF16, E5M2])
def test_casts_toward_zero(check, dtype):
    x = around_midpoints(dtype)
    ladder = np.unique(np.abs(x.astype(dtype).astype(np.float32)))
    below = np.copysign(ladder[np.searchsorted(ladder, np.abs(x), "right") - 1], x)
    check(f"x.to({NAMES[dtype]}, fp_downcast_rounding='rtz')", x, gives=below.astype(dtype))


def test_overflow_is_inf_in_16_bits_and_saturates_in_8(check):
    x = np.float32([3.4e38, -np.inf, np.nan, 1])
    for dtype in HALVES:
        check(f"x.to({NAMES[dtype]})", x, gives=x.astype(dtype))
    for dtype, most in ((E4M3, 448), (E5M2, 57344)):
        check(f"x.to({NAMES[dtype]})", x, gives=np.float32([most, -most, np.nan, 1]).astype(dtype))


def test_wide_values_are_rounded_once(check):
    just_over = np.float64([1 + 2**-8 + 2**-40, 1])
    check("x.to(tl.bfloat16)", just_over, gives=np.float32([1 + 2**-7, 1]).astype(BF16))
    whole = np.int32([2**30 + 2**22 + 1, -257])
    check("x.to(tl.bfloat16)", whole, gives=np.float32([2**30 + 2**23, -256]).astype(BF16))


def test_floats_become_integers_as_in_ptx(check):
    x = np.float32([2.9, -2.9, 1e20, -1e20, np.nan, np.inf, 0.5, 7])
    most = 2**31 - 1
    check("x.to(tl.int32)", x, gives=np.int32([2, -2, most, -most - 1, 0, most, 0, 7]))
    check("x.to(tl.uint32)", x, gives=np.uint32([2, 0, 2**32 - 1, 0, 0, 2**32 - 1, 0, 7]))


@pytest.mark.parametrize("dtype", HALVES)
def test_arithmetic_on_every_value(check, dtype):
    x = patterns(dtype)
    y = np.random.default_rng(0).permutation(x)
    a, b = x.astype(np.float32), y.astype(np.float32)  # wide enough that one rounding is right
    for code, gives in {
        "x + y": (a + b).astype(dtype),
        "x - y": (a - b).astype(dtype),
        "x * y": (a * b).astype(dtype),
        "x * 0.1": (a * np.float32(dtype(0.1))).astype(dtype),
        "x / y": a / b,  # Triton divides in fp32
        "-x": -a,
        "tl.abs(x)": np.abs(a),
        "tl.maximum(x, y)": np.fmax(a, b),
        "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)": np.minimum(a, b),
        "tl.clamp(x.to(tl.float32), -1.0, 2.0)": np.fmin(np.fmax(a, -1), 2),
        "tl.where(x < y, x, y)": np.where(a < b, a, b),
        "x >= y": a >= b,
        "x != y": a != b,
        "x == x": a == a,
        "x.to(tl.int16, bitcast=True)": x.view(np.int16),
    }.items():
        check(code, x, y, gives=gives)


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
def test_fma_rounds_once(check, dtype):
    step = float(ml_dtypes.finfo(dtype).eps) * 2
    x, y, z = (np.full(2, each).astype(dtype) for each in (1 + step, 1 - step, -1))
    check("tl.fma(x, y, z)", x, y, z, gives=np.full(2, -(step**2)).astype(dtype))


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
def test_a_float_remainder_rounds_its_quotient_and_fmod_does_not(check, dtype):
    x = np.random.default_rng(0).choice(patterns(np.float16)[:0x7C00], 256).astype(dtype) * dtype(
        -1
    )
    y = normal(256).astype(dtype)
    a, b = x.astype(np.float32), y.astype(np.float32)
    steps = zip(a.tolist(), np.trunc(a / b).tolist(), b.tolist(), strict=True)
    gives = np.float32([float(Fraction(x) - Fraction(n) * Fraction(y)) for x, n, y in steps])
    check("x % y", x, y, gives=gives)
    x, y = np.float32([1e9, -7, 5, np.inf]), np.float32([3, 4, np.inf, 2])
    check("x % y", x, y, gives=np.float32([-32, -3, 5, np.nan]))
    check("libdevice.fmod(x, y)", x, y, gives=np.float32([1, -3, 5, np.nan]))


def test_fast_intrinsics_have_a_smaller_domain(check):
    x, y = np.float32([-2, 0, 4, 0]), np.float32([2, 0, 0.5, 2])
    check("libdevice.fast_powf(x, y)", x, y, gives=np.float32([np.nan, np.nan, 2, 0]))
    check("libdevice.pow(x, y)", x, y, gives=np.float32([4, 1, 2, 0]))
    x, y = np.float32([2.0**127, np.inf]), np.float32([2.0**127] * 2)
    check("libdevice.fast_dividef(x, y)", x, y, gives=np.float32([0, np.nan]))
    check("x / y", x, y, gives=np.float32([1, np.inf]))


def test_some_functions_flush_subnormal_numbers(check):
    x = np.float32([2.0**-128, 4])
    for code, gives in {
        "tl.sqrt(x)": [0, 2],
        "tl.sqrt_rn(x)": [2.0**-64, 2],
        "tl.sqrt(x.to(tl.float64))": [2.0**-64, 2],
        "tl.rsqrt(x)": [np.inf, 0.5],
        "tl.ceil(x)": [0, 4],
        "tl.exp2(x - 130)": [0, 2.0**-126],
        "libdevice.fast_log2f(x)": [-np.inf, 2],
        "tl.log2(x.to(tl.float64))": [-128, 2],
    }.items():
        check(code, x, gives=np.float32(gives))


def test_a_launch_may_turn_that_off(jit, launches):
    import torch

    kernel, x = jit("tl.store(X, tl.sqrt(tl.load(X)))", ["X"]), torch.tensor([2.0**-128] * 2)
    kernel[(1,)](x)
    kernel[(1,)](x[1:], enable_reflect_ftz=False)
    assert x.tolist() == [0, 2.0**-64]


def test_integers(check):
    x, y = np.int32([7, -7, 7, -7, 2**31 - 1, -1, 5, 0]), np.int32([2, 2, -2, -2, 3, 31, 1, 9])
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    as_unsigned = [(a % 2**32, b % 2**32) for a, b in pairs]
    for code, gives in {
        "x // y": [math.trunc(a / b) for a, b in pairs],
        "x % y": [math.fmod(a, b) for a, b in pairs],
        "x * y": [(a * b + 2**31) % 2**32 - 2**31 for a, b in pairs],
        "x >> 1": [a >> 1 for a, _ in pairs],
        "x.to(tl.uint32) >> 1": [a >> 1 for a, _ in as_unsigned],
        "x.to(tl.uint32) // y.to(tl.uint32)": [a // b for a, b in as_unsigned],
        "x.to(tl.uint32) < y.to(tl.uint32)": [a < b for a, b in as_unsigned],
        "tl.umulhi(x.to(tl.uint32), y.to(tl.uint32))": [a * b >> 32 for a, b in as_unsigned],
        "tl.umulhi(x.to(tl.int64), y.to(tl.int64))": [
            (a % 2**64 * (b % 2**64) >> 64) - 2**64 * (a < 0 and b < 0) for a, b in pairs
        ],
        "x.to(tl.int8)": [(a + 128) % 256 - 128 for a, _ in pairs],
        "(x > 0) + (y > 0)": [(a > 0) != (b > 0) for a, b in pairs],  # one bit wraps too
        "(x > 0) & (y > 0)": [a > 0 and b > 0 for a, b in pairs],
        "tl.abs(x) + libdevice.popc(y) * (x < 9)": [
            abs(a) + (b % 2**32).bit_count() * (a < 9) for a, b in pairs
        ],
    }.items():
        check(code, x, y, gives=np.int64(gives))


def test_random_numbers_are_philox(check):
    """The known answer of Random123 for a counter and a key of zeros."""
    code = "a, b, c, d = tl.philox(0, x, x, x, x)\ntl.join(tl.join(a, c), tl.join(b, d))"
    check(code, np.uint32([0]), gives=np.uint32([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]))


@pytest.mark.slow
def test_mathematical_functions_are_correctly_rounded(check):
    x = np.float32([0.03, 0.3, 0.55, 0.9])
    shared = "exp log cos sin sqrt erf floor ceil"
    own = "tanh log1p expm1 erfc erfinv atan asinh log10 cbrt tan sinh"
    for code, function in {
        **{f"tl.{name}(x)": getattr(mpmath, name) for name in shared.split()},
        **{f"libdevice.{name}(x)": getattr(mpmath, name) for name in [*own.split(), "erf"]},
        "tl.exp2(x)": lambda x: 2**x,
        "tl.rsqrt(x)": lambda x: x**-0.5,
        "libdevice.rsqrt(x)": lambda x: x**-0.5,
        "libdevice.fast_expf(x)": mpmath.exp,
        "libdevice.pow(x, 2.5)": lambda x: x**2.5,
        "libdevice.pow(x, 3)": lambda x: x**3,
        "libdevice.div_rn(1.0, x)": lambda x: 1 / x,
        "libdevice.fast_dividef(1.0, x)": lambda x: 1 / x,
        "libdevice.lgamma(x)": mpmath.loggamma,
        "libdevice.normcdf(x)": mpmath.ncdf,
    }.items():
        check(code, x, gives=np.float32([function(mpmath.mpf(each)) for each in x.tolist()]))
    halves = np.float32([0.5, -2.5, np.inf, np.nan])
    check("libdevice.round(x)", halves, gives=np.float32([1, -3, np.inf, np.nan]))
    check("libdevice.rint(x)", halves, gives=np.float32([0, -2, np.inf, np.nan]))
    check("libdevice.isinf(x)", halves, gives=np.int32([0, 0, 1, 0]))
    check("libdevice.finitef(x)", halves, gives=np.int32([1, 1, 0, 0]))


@pytest.mark.parametrize("dtype", NAMES)
def test_dot_sums_exact_products_in_fp32(evaluate, dtype):
    x, y, z = normal(16, 64).astype(dtype), normal(64, 16, seed=1).astype(dtype), normal(16, 16)
    z = z.astype(np.float32)
    exact = x.astype(float) @ y.astype(float) + z
    np.testing.assert_allclose(evaluate("tl.dot(x, y, z)", x, y, z, like=z), exact, atol=1e-5)


def test_dot_of_fp32_is_tf32_unless_it_is_told_otherwise(evaluate, check):
    x, identity = np.full((16, 16), 1 + 2**-10 + 3 * 2**-12 + 2**-20, "f4"), np.eye(16, dtype="f4")
    check("tl.dot(x, y)", x, identity, gives=np.full_like(x, 1 + 2**-10))
    check("tl.dot(x, y, allow_tf32=False)", x, identity, gives=x)
    x, y = (normal(32, 32, seed=seed).astype(np.float32) for seed in (0, 1))
    for precision, least, most in (
        ("tf32", 2e-4, 2e-3),
        ("bf16x3", 1e-6, 2e-5),
        ("tf32x3", 0, 5e-7),
        ("bf16x6", 0, 5e-7),
    ):
        got = evaluate(f"tl.dot(x, y, input_precision='{precision}')", x, y, like=x)
        exact = x.astype(float) @ y
        assert least < np.linalg.norm(got - exact) / np.linalg.norm(exact) < most, precision


def test_dot_of_integers_and_into_fp16(check):
    x = np.random.default_rng(0).integers(-128, 128, (32, 32)).astype(np.int8)
    check("tl.dot(x, x)", x, gives=x.astype(np.int32) @ x.astype(np.int32))
    x = np.full((16, 16), 100, np.float16)
    check("tl.dot(x, x, out_dtype=tl.float16)", x, gives=np.full((16, 16), np.inf, np.float32))


@pytest.mark.parametrize(("dtype", "terms"), [(np.float16, 16), (E4M3, 32)])
def test_a_dot_into_fp16_rounds_after_each_instruction(check, dtype, terms):
    """Each instruction adds 1 to 2,048, which is a tie, and is lost."""
    x, y = np.zeros((16, 128), dtype), np.ones((128, 16), dtype)
    x[:, ::terms], z = 1, np.full((16, 16), 2048, np.float16)
    check("tl.dot(x, y, z, out_dtype=tl.float16)", x, y, z, gives=z)
    check("tl.dot(x, y, z.to(tl.float32))", x, y, z, gives=z + 128 // terms)
    x[:, terms - 1 :: terms] = 1
    check("tl.dot(x, y, z, out_dtype=tl.float16)", x, y, z, gives=z + 256 // terms)


def test_an_attribute_is_not_taken_for_an_operand(check):
    x, identity = np.full((16, 16), 1 + 2**-12, "f4"), np.eye(16, dtype="f4")
    check("tl.dot(x, y, max_num_imprecise_acc=16)", x, identity, gives=np.ones_like(x))
    code = "tl.dot(x, y, input_precision='ieee', max_num_imprecise_acc=16)"
    check(code, x, identity, gives=x)
    for dtype in (np.int8, np.float16, np.float64):
        x = np.arange(64).astype(dtype)
        check("tl.load(tl.multiple_of(X + tl.arange(0, 64), 16))", x, gives=x)
    check("tl.multiple_of(tl.full([2], 32, tl.int32), 16)", x, gives=np.int32([32, 32]))


MICROSCALED = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": E4M3, "e5m2": E5M2, "bf16": BF16}


@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.parametrize("formats", [("e2m1", "e2m1"), ("e4m3", "e2m1"), ("bf16", "e5m2")])
def test_dot_scaled_is_the_product_of_the_dequantised_operands(evaluate, formats, along_k):
    scales = np.random.default_rng(0).integers(120, 134, (2, 32, 2)).astype(np.uint8)
    scales[0, 3, 1] = 255
    stored, exact, keywords = [], [], ""
    for side, name in enumerate(formats):
        x = (normal(32, 64, seed=side) * 2).astype(MICROSCALED[name])
        powers = scales[side].view(ml_dtypes.float8_e8m0fnu).astype(float)
        exact.append(x.astype(float) * powers.repeat(32, 1))
        if name == "e2m1":
            codes = x.view(np.uint8)
            x = codes[:, ::2] | codes[:, 1::2] << 4 if along_k else codes[::2] | codes[1::2] << 4
            keywords += f", {'lr'[side]}hs_k_pack={along_k}"
        stored.append(x.T if side else x)
    code = f"""
        left, right = tl.split(z.permute(1, 2, 0))
        start = tl.full([32, 32], 3, tl.float32)
        tl.dot_scaled(x, left, '{formats[0]}', y, right, '{formats[1]}', start{keywords})
    """
    expected = exact[0] @ exact[1].T + 3
    got = evaluate(code, *stored, scales, like=expected)
    np.testing.assert_allclose(got, expected, atol=1e-6 * np.nanmax(np.abs(expected)))


def test_dot_scaled_with_one_scale_with_fp8_scales_and_in_fp16(check):
    x, y = np.full((16, 32), 1.5, E4M3), np.ones((32, 16), np.float16)
    full = lambda x: np.full((16, 16), x, np.float32)  # noqa: E731
    scale = np.full((16, 1), 127 + 16, np.uint8)
    check("tl.dot_scaled(x, z, 'e4m3', y, None, 'fp16')", x, y, scale - 1, gives=full(48 * 2**15))
    check("tl.dot_scaled(x, z, 'e4m3', y, None, 'fp16')", x, y, scale, gives=full(np.inf))
    code = "tl.dot_scaled(y.T.to(tl.bfloat16), None, 'bf16', x.T, z, 'e4m3')"
    check(code, x, y, scale, gives=full(48 * 2**16))
    ones, scale = (
        np.full((16, 32), 0x22, np.uint8),
        np.tile(np.array([1, 1.5, 2, 3], E4M3), (16, 1)),
    )
    code = "tl.dot_scaled(x, y, 'e2m1', x.T, y, 'e2m1')"
    check(code, ones, scale, gives=full(16 * (1 + 1.5**2 + 4 + 9)))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_sum_in_16_bits_rounds_each_addition(check, dtype):
    x = normal(4, 64).astype(dtype)
    left, right = x[:, :2], x[:, 2:4]
    pairs = np.stack([left, right], -1)
    check("tl.sum(x, 2)", pairs, gives=(left + right).astype(np.float32))
    large = np.array([[2048, 1, 1, 0]]).astype(dtype)  # 2,050 in fp32
    check("tl.sum(x, 1)", large, gives=np.float32([2048]))
    check("tl.sum(x, 1, dtype=tl.float32)", large, gives=np.float32([2050]))
    check("tl.max(x, 0)", x, gives=x.astype(np.float32).max(0))
    check("tl.argmin(x, 1)", x, gives=x.astype(np.float32).argmin(1))
    check("tl.sort(x)", x[:, :8], gives=np.sort(x[:, :8].astype(np.float32)))


def test_scans_and_reductions_with_functions_of_ones_own(check):
    helpers = """
        @triton.jit
        def recur(a, b, c, d):
            return a * c, b * c + d

        @triton.jit
        def larger(a, b):
            found = a
            if tl.abs(b) > tl.abs(a):
                found = b
            return found
    """
    x, y = np.float32([[2, -1, 3, 2]] * 2), np.float32([[1, 2, 3, 4], [5, -9, 7, 8]])
    states = np.float32([[1, 1, 6, 16], [5, -14, -35, -62]])
    check("tl.associative_scan((x, y), 1, recur)[1]", x, y, gives=states, helpers=helpers)
    backwards = np.float32([[-25, -13, 15, 4], [-75, -40, 31, 8]])
    code = "tl.associative_scan((x, y), 1, recur, reverse=True)[1]"
    check(code, x, y, gives=backwards, helpers=helpers)
    check("tl.reduce(x, 1, larger)", y, gives=np.float32([4, -9]), helpers=helpers)
    check("tl.cumsum(x, 0)", y, gives=y.cumsum(0))


def test_movement(check):
    x = np.arange(32, dtype=np.int32).reshape(2, 4, 4)
    check("tl.permute(x, 2, 0, 1)", x, gives=x.transpose(2, 0, 1))
    check("tl.flip(x, 1)", x, gives=x[:, ::-1])
    check("tl.split(x.reshape(16, 2))[1]", x, gives=x.reshape(16, 2)[:, 1])
    check("tl.gather(x, 3 - x % 4, 2)", x, gives=x[..., ::-1])
    row = np.float32([1, 2, 3, 4])
    check("tl.gather(x, tl.arange(0, 4) - 1, 0)", row, gives=np.float32([np.nan, 1, 2, 3]))
    check("tl.histogram(x.reshape(32) % 3, 4)", x, gives=np.int32([11, 11, 10, 0]))


def test_control_flow(check):
    helpers = """
        @triton.jit
        def halved(n):
            if n % 2 == 1:
                return n
            return n // 2
    """
    code = """
        n, steps, total, done = tl.sum(x), 0, 0.0, False
        while not done:
            n = 3 * n + 1 if n % 2 == 1 else n // 2
            steps += 1
            done = n == 1
        for i in range(10, 0, -3):
            total += halved(i).to(tl.float32)
        tl.join(steps.to(tl.float32), total)
    """
    check(code, np.int32([20, 7]), gives=np.float32([111, 5 + 7 + 2 + 1]), helpers=helpers)


def test_only_a_constant_step_counts_down(check):
    code = (
        "total = 0\nfor i in range(3, -1, {}):\n    total += i + 1\ntl.full([1], total, tl.int32)"
    )
    check(code.format("-1"), np.int32([-1]), gives=np.int32([10]))
    check(code.format("tl.sum(x)"), np.int32([-1]), gives=np.int32([0]))


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
def test_atomic_additions_round_one_by_one(evaluate, dtype):
    cells, terms = np.zeros(2, dtype), normal(64, mean=3).astype(dtype)
    before = evaluate("tl.atomic_add(X + tl.arange(0, 64) % 2, y)", cells, terms, like=terms)
    expected = np.zeros(2, dtype)
    for lane, term in enumerate(terms):
        assert before[lane] == expected[lane % 2]
        expected[lane % 2] += term
    assert cells.tolist() == expected.tolist()


def test_other_atomics(evaluate):
    for code, dtype, start, after in (
        ("tl.atomic_max(X + tl.zeros([4], tl.int32), y)", "f4", -9, 5),
        ("tl.atomic_min(X + tl.zeros([4], tl.int32), y)", "f4", 9, -3),
        ("tl.atomic_max(X + tl.zeros([4], tl.int32), y, mask=y < 0)", "f4", -9, -2),
        ("tl.atomic_xor(X + tl.zeros([4], tl.int32), y)", "i4", 0, -3 ^ 5 ^ -2 ^ 1),
        ("tl.atomic_xchg(X + tl.zeros([4], tl.int32), y)", "i4", 0, 1),
        ("tl.atomic_cas(X + tl.zeros([4], tl.int32), y, y * 2)", "i4", 5, 10),
    ):
        cell, y = np.array([start], dtype), np.array([-3, 5, -2, 1], dtype)
        evaluate(code, cell, y, like=y)
        assert cell[0] == after, code


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr")
def test_block_pointers(check):
    import triton

    if triton.__version__.startswith("3.9."):
        pytest.skip("Triton 3.9 has no block pointers")
    x = np.arange(1, 33, dtype=np.float32).reshape(4, 8)
    corner = np.pad(x[2:, 4:], (0, 2))[:, :4]
    pointer = "tl.make_block_ptr(X, (4, 8), (8, 1), (2, 4), (4, 4), (1, 0))"
    check(f"tl.load({pointer}, boundary_check=(0, 1), padding_option='zero')", x, gives=corner)


def test_masks_descriptors_and_addresses(check):
    x = np.arange(1, 33, dtype=np.float32).reshape(4, 8)
    corner = np.pad(x[2:, 4:], (0, 2))[:, :4]
    check("tl.make_tensor_descriptor(X, [4, 8], [8, 1], [4, 4]).load([2, 4])", x, gives=corner)
    lanes = "at = tl.arange(0, 4) * 20\n"
    check(f"{lanes}tl.load(X + at, mask=at < 32)", x, gives=np.float32([1, 21, 0, 0]))
    check(f"{lanes}tl.load(X + at, at < 0, -1.5)", x, gives=np.full(4, -1.5, np.float32))
    check(f"{lanes}tl.load(tl.where(at < 32, X, Y))", x, -x, gives=np.float32([1, 1, -1, -1]))
    moved = "(X.to(tl.int64) + 8).to(X.dtype)"
    check(f"tl.load({moved} + tl.arange(0, 2))", x, gives=np.float32([3, 4]))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("tl.inline_asm_elementwise('mov.b32 $0, $1;', '=r,r', [x], x.dtype, True, 1)", "assembly"),
        ("libdevice.add_rz(x, x)", "__nv_fadd_rz"),
        ("libdevice.sinpi(x)", "__nv_sinpif"),
        ("tl.load((x.to(tl.int64) * 64).to(X.dtype))", "made from an integer"),
        ("tl.load((Y + 1).to(X.dtype) + tl.arange(0, 2))", "not aligned to 4 bytes"),
    ],
)
def test_what_cannot_be_interpreted_is_named_with_its_line(evaluate, code, name):
    x = np.ones((32, 32), np.float32)
    with pytest.raises(Unsupported) as refusal:
        evaluate(code, x, x.astype(np.uint8), like=x)
    assert name in refusal.value.detail
    assert "kernel0.py:11, `result = " in refusal.value.detail
