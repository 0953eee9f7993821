"""Products of quantised operands, and TF32."""

import ml_dtypes
import numpy as np
import pytest
import quantized_kernels as kernels
from helpers import normal, outcomes_of, reference, uniform

import ampcheck
from ampcheck._formats import FORMATS, FP32

E4M3, ONE = ml_dtypes.float8_e4m3fn, np.float32(1)
PASS = {"out": ("pass", None)}


def test_scales_multiply_their_own_blocks():
    x, y = np.ones((1, 4)), np.ones((4, 2))
    found = reference("scaled_matmul", x, y, [[1.0, 10]], [[2.0, 3], [5, 7]], fmt=FP32)
    assert found.tight["out"].value.tolist() == [[2 * 2 + 20 * 5, 2 * 3 + 20 * 7]]


def test_the_low_half_of_a_byte_is_the_even_row():
    given = [[1.0, 100]], np.uint8([[0x3A]]), [[2.0]], np.uint8([[1]]), [[0.5]]
    found = reference("weight_only_matmul", *given, bits=4)
    assert found.tight["out"].value.tolist() == [[(9 * 2 + 0.5) + 100 * (2 * 2 + 0.5)]]


def test_int8_operands_do_not_wrap_around():
    x = np.full((4, 64), 3, np.int8)
    for total, status in ((64 * 9 / 2, "pass"), (64 / 2, "fail")):
        got = np.full((4, 4), total, np.float16)
        assert outcomes_of(got, "scaled_matmul", x, x.T, 0.5, 1)["out"][0] == status


def test_other_ways_to_hold_weights():
    x, scales = np.float16([[1, 100]]), np.float16([[2]])
    fp8, packed = np.array([[1.5], [0.25]], E4M3), np.uint8([[0x9A]]).view(np.int8)
    assert outcomes_of(np.float16([[53]]), "weight_only_matmul", x, fp8, scales) == PASS
    assert outcomes_of(np.float16([[204]]), "weight_only_matmul", x, packed, scales, bits=4) == PASS
    given = {"scales": scales, "zeros": np.uint8([[9]]), "bits": 4}
    assert outcomes_of(np.float16([[2]]), "weight_only_matmul", x, packed, **given) == PASS
    with pytest.raises(ValueError, match="with bits=4, weight must be int8 or uint8"):
        ampcheck.assert_accurate(scales, "weight_only_matmul", x, fp8[:1], scales, bits=4)


def test_an_h100_must_add_into_fp32():
    inputs = uniform(8, 4096).astype(E4M3), uniform(4096, 8, seed=1).astype(E4M3), ONE, ONE
    assert outcomes_of(kernels.promoting(*inputs), "scaled_matmul", *inputs) == PASS
    with pytest.raises(ampcheck.AuditError, match=r"^fail: out is 6\.\d% too small throughout"):
        ampcheck.assert_accurate(kernels.never_promoting(*inputs), "scaled_matmul", *inputs)


def test_the_quantisation_error_is_what_quantising_costs():
    x, y, scale = normal(64, 512), normal(512, 64, seed=1), np.float32(0.01)
    inputs = (x / scale).clip(-448, 448).astype(E4M3), (y / scale).clip(-448, 448).astype(E4M3)
    got = kernels.dequantizing(*inputs, scale, scale)
    (row,) = ampcheck.assert_accurate(got, "scaled_matmul", *inputs, scale, scale)
    cost = np.linalg.norm(got.astype(float) - x @ y) / np.linalg.norm(x @ y)
    assert row["quantization_error"] == pytest.approx(cost, rel=0.15)
    assert row["rel_l2"] < cost / 15


@pytest.mark.parametrize("scale", [2.0**-80, 1, 2.0**70])
@pytest.mark.slow
def test_a_large_product_is_judged_in_blocks_at_any_scale(scale):
    x, y = normal(300, 1024).astype(E4M3), normal(1024, 3200, seed=1).astype(E4M3)
    x_scale = np.float32(uniform(3, 8, low=0.5) * scale)
    inputs = x, y, x_scale, np.float32(uniform(8, 25, low=0.5))
    got = kernels.dequantizing(*inputs)
    assert outcomes_of(got, "scaled_matmul", *inputs) == PASS
    got[256:, -128:] *= got.dtype.type(1.25)
    assert outcomes_of(got, "scaled_matmul", *inputs)["out"][0] == "fail"


def test_scales_that_cut_no_blocks_are_refused():
    x = np.ones((4, 6), E4M3)
    with pytest.raises(ValueError, match=r"x_scale \[4\] does not cut x \[4, 6\] into blocks"):
        ampcheck.assert_accurate(x, "scaled_matmul", x, x.T, np.ones(4, np.float32), ONE)
    with pytest.raises(ValueError, match=r"y_scale is \[4, 1\]. For a scale per column, transpose"):
        ampcheck.assert_accurate(x, "scaled_matmul", x[:, :4], x[:, :4], 1, np.ones((4, 1), "f4"))


@pytest.mark.parametrize(
    ("op", "case", "kernel", "cause"),
    [
        ("scaled_matmul", "tensor.long_positive", "never_promoting", "never added into fp32"),
        ("scaled_matmul", "tiles.square", "transposed_scale", "y_scale were read transposed"),
        ("scaled_matmul", "blocks", "scale_of_the_block_before", "the value of the one before"),
        ("scaled_matmul", "blocks", "stale_last_scale", "gone when all of x_scale are equal"),
        ("weight_only_matmul", "int4", "swapped_nibbles", "weight had its halves swapped"),
    ],
)
@pytest.mark.usefixtures("in_this_process")
@pytest.mark.slow
def test_explain_says_why(cli, op, case, kernel, cause):
    where = ("--case", case, "--backend", "numpy", "--place", "cpu")
    dtype = "e4m3" if op == "scaled_matmul" else "bf16"
    ran = cli("explain", op, *where, "--dtype", dtype, "--kernel", f"{kernels.__file__}:{kernel}")
    assert ran.out.startswith(f"fail {op}/{case}/")
    assert cause in ran.said


def cut_to(bits, x):
    return (x.view(np.int32) & -(1 << (24 - bits))).view(np.float32)


def test_only_under_tf32_may_a_product_round_its_operands():
    x, y = np.float32(normal(32, 2048)), np.float32(normal(2048, 32, seed=1))
    rounded = [FORMATS["tf32"].round(each) for each in (x, y)]
    for got in (cut_to(11, x) @ cut_to(11, y), rounded[0] @ rounded[1]):
        assert outcomes_of(got, "matmul", x, y, dtype="tf32") == PASS
        assert outcomes_of(got, "matmul", x, y)["out"][1] == "tf32"
    assert outcomes_of(x @ y, "matmul", x, y, dtype="tf32") == PASS
    assert (
        outcomes_of(cut_to(8, x) @ cut_to(8, y), "matmul", x, y, dtype="tf32")["out"][0] == "fail"
    )
    assert outcomes_of(np.exp(cut_to(11, x)), "exp", x, dtype="tf32")["out"][0] == "fail"
    with pytest.raises(ValueError, match="dtype is tf32, but the tensors are fp16"):
        ampcheck.assert_accurate(half := np.float16([1]), "abs", half, dtype="tf32")
