"""The exact run of kernels that are written in PyTorch."""

import ctypes
import inspect
import math

import pytest
import torch
from comparing import BF16, in_fp32, opaque, randn, rows_of
from torch import nn
from torch.nn import functional

FP16, E4M3 = torch.float16, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def notes(row):
    return {each["reason"]: each.get("facts", {}) for each in row["findings"]}


def line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def rms_norm(count=4096, eps=1e-6):
    return in_fp32(lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) / count + eps))


@pytest.mark.parametrize(
    ("kernel", "gain"), [(rms_norm(count=4095), -1 / 8192), (rms_norm(eps=2.01e-4), -1e-4)]
)
def test_a_fault_far_below_a_rounding_is_seen_with_its_size(kernel, gain):
    x = randn(4, 4096, grad=True)
    assert {row["status"] for row in rows_of(opaque(kernel), rms_norm(), x.detach())} == {"pass"}
    out, gradient = rows_of(kernel, rms_norm(), x)
    assert (out["reason"], gradient["reason"], out["logic"]) == (*["wrong_logic"] * 2, "wrong")
    assert notes(out)["wrong_logic"]["gain"] == pytest.approx(gain, rel=0.05)


def test_one_term_of_a_long_sum_is_missed():
    x = torch.rand(4, 32768).to(BF16)
    (row,) = rows_of(in_fp32(lambda x: x[:, :-1].sum(-1)), in_fp32(lambda x: x.sum(-1)), x)
    assert row["reason"] == "wrong_logic"
    assert "without the last index along dim 1" in row["detail"]


def test_a_kernel_may_detach_a_parameter():
    def kernel(x):
        return x * nn.Parameter(torch.full([8], 3.0001)).detach()

    assert rows_of(kernel, lambda x: 3 * x.float(), randn(8, 8))[0]["logic"] == "wrong"


def test_a_fault_in_backward_alone():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 3 * x)
        backward = staticmethod(lambda _, dy: (dy.float() * 3.0003).to(dy.dtype))

    rows = rows_of(Scaled.apply, lambda x: 3 * x, randn(64, grad=True))
    assert [row["logic"] for row in rows] == ["right", "wrong"]


def test_the_normal_case_shows_what_ones_hide():
    kernel, reference = in_fp32(lambda x: x**2.0002), in_fp32(torch.square)
    rows = rows_of(kernel, reference, torch.ones(64, dtype=BF16), vary=True, effort=0)
    logic = {row["case"]: row.get("logic") for row in rows if row["tensor"] == "out"}
    assert logic["example"] == "right" != logic["normal"]


def test_an_approximation_is_logic():
    (row,) = rows_of(lambda x: functional.gelu(x, approximate="tanh"), functional.gelu, randn(999))
    assert 1e-4 < notes(row)["wrong_logic"]["rel_l2"] < 1e-3


def test_inference_mode_hides_nothing():
    for count, logic in ((4096, "right"), (4095, "wrong")):
        kernel = torch.inference_mode()(rms_norm(count))
        assert rows_of(kernel, rms_norm(), randn(4, 4096))[0]["logic"] == logic


def test_a_custom_op_is_opened():
    @torch.library.custom_op("logic::scaled", mutates_args=())
    def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
        return (x.float() * factor).to(x.dtype)

    for factor, logic in ((3, "right"), (3.0003, "wrong")):
        (row,) = rows_of(lambda x, factor=factor: scaled(x, factor), lambda x: 3 * x, randn(64))
        assert row["logic"] == logic


def test_the_line_that_wrote_a_part_is_named():
    def kernel(x):
        out = torch.empty_like(x)
        out[:5] = x[:5].float().exp()
        out[5:] = x[5:].float().exp() * 1.0001
        return out

    (row,) = rows_of(kernel, in_fp32(torch.exp), randn(8, 32))
    assert notes(row)["written_by"]["at"].endswith(f"logic.py:{line_with(kernel, '1.0001')}")
    assert "rows 5 to 7" in row["detail"]


def test_the_line_that_rounds_is_named_with_what_is_left():
    def kernel(x):
        total = torch.zeros(len(x), dtype=x.dtype)
        for column in x.float().square().T:
            total += column
        return (total.float() / 2).to(x.dtype)

    x = randn(64, 128)
    (row,) = rows_of(kernel, reference := in_fp32(lambda x: x.square().sum(-1) / 2), x)
    assert (row["reason"], row["logic"]) == ("over_budget", "right")
    assert f"logic.py:{line_with(kernel, '+=')} accumulates in bf16: 100%" in row["detail"]
    exact = x.double().square().sum(-1) / 2
    left = float((reference(x) - exact).norm() / exact.norm())
    assert notes(row)["rounding_line"]["left"] == pytest.approx(left, rel=0.02)


def test_a_warning_on_a_gradient_names_the_line_of_the_forward_op():
    def kernel(x):
        waves = x.float().sin()
        return (waves.to(BF16).float() * 1.3).to(BF16)

    rows = rows_of(kernel, in_fp32(lambda x: x.sin() * 1.3), randn(64, 64, grad=True))
    assert [row["status"] for row in rows] == ["warn"] * 2
    for row in rows:
        assert f"logic.py:{line_with(kernel, 'return')} rounds to bf16" in row["detail"]


def test_an_overflow_is_no_fault_of_the_logic():
    def kernel(x):
        squares = x * x
        return squares.float().mean(-1).sqrt().to(x.dtype)

    x = 200 * randn(32, 64, dtype=FP16)
    (row,) = rows_of(kernel, in_fp32(lambda x: x.square().mean(-1).sqrt()), x)
    assert (row["reason"], row["logic"]) == ("not_finite", "right")
    assert f"logic.py:{line_with(kernel, 'x * x')} leaves the range of fp16" in row["detail"]


def quantized(x, reciprocal=False):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    scaled = x.float() * (1 / scale) if reciprocal else x.float() / scale
    return (scaled.to(E4M3).float() * scale).to(x.dtype)


def to_int8(x, reciprocal=False):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    scaled = x.float() * (1 / scale) if reciprocal else x.float() / scale
    return (scaled.round().to(torch.int8).float() * scale).to(x.dtype)


def rotated(x):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turn = torch.polar(torch.ones(()), torch.full((), 0.3))
    return torch.view_as_real(pairs * turn).flatten(-2).to(x.dtype)


def rotated_by_hand(x):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), math.cos(0.3), math.sin(0.3)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def last_of_the_largest(x):
    return x.gather(-1, x.shape[-1] - 1 - x.flip(-1).argmax(-1, keepdim=True))[:, 0]


def variance_in_one_pass(x):
    return (x + 64).square().sum(-1) * 0.005 - ((x + 64).sum(-1) * 0.005).square()


SOUND = {
    "a constant of fp32's digits": (
        in_fp32(lambda x: (8 * x * 1.44269504).exp2()),
        in_fp32(lambda x: (8 * x).exp()),
    ),
    "a constant in a tensor": (
        in_fp32(lambda x: (torch.tensor(9.1) * x).exp()),
        in_fp32(lambda x: (9.1 * x).exp()),
    ),
    "a reference that rounds inside": (in_fp32(lambda x: x.sin().exp()), lambda x: x.sin().exp()),
    "a branch on the dtype": (
        lambda x: x.float().exp().to(BF16) if x.dtype is BF16 and x.element_size() == 2 else x,
        torch.exp,
    ),
    "an eps of the dtype": (lambda x: x + torch.finfo(x.dtype).eps, lambda x: x + 2**-7),
    "a cast to fp8": (lambda x: quantized(x, True), quantized),
    "a cast to int8": (lambda x: to_int8(x, True), to_int8),
    "complex numbers": (rotated, rotated_by_hand),
    "ties": (
        lambda x: last_of_the_largest(x.round() + (x - x.detach())),
        lambda x: (x.round() + (x - x.detach())).max(-1).values,
    ),
    "a kink": (
        lambda x: (x - x[:, :1].detach()).relu(),
        lambda x: (x - x[:, :1].detach()).clamp(min=0),
    ),
    "cancellation": (in_fp32(variance_in_one_pass), in_fp32(lambda x: x.var(-1, correction=0))),
    "a number from a tensor": (
        lambda x: x * x.detach().std().item(),
        lambda x: x * x.detach().std(),
    ),
    "an out argument": (
        lambda x: torch.exp(x.detach(), out=x.new_empty(0)),
        lambda x: x.detach().exp(),
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_logic_is_right(name):
    kernel, reference = SOUND[name]
    rows = rows_of(kernel, reference, randn(32, 200, grad="cast" not in name))
    assert {row["logic"] for row in rows} == {"right"}, [row["detail"] for row in rows]


def test_a_kernel_may_compute_what_the_reference_looks_up():
    kernel, reference = in_fp32(lambda x: x * angles().cos()), in_fp32(lambda x: x * TABLE)
    assert rows_of(kernel, reference, randn(32, 64))[0]["logic"] != "wrong"


@pytest.mark.parametrize("limit", [0.1, 0.3, 0.7, 1.3])
def test_a_threshold_that_is_rounded_in_a_tensor_is_not_wrong(limit):
    def kernel(x):
        return x * (x > torch.tensor(limit, dtype=BF16)) + x * (
            x >= torch.tensor(limit, dtype=BF16)
        )

    x = randn(32, 64).index_fill(1, torch.tensor([3]), limit)
    assert rows_of(kernel, lambda x: 2 * x * (x > limit), x)[0]["logic"] != "wrong"


def test_a_gradient_that_is_always_zero_is_not_wrong():
    kernel = in_fp32(lambda x: x.softmax(-1).sum(-1))
    reference = in_fp32(lambda x: (x.exp() / x.exp().sum(-1, keepdim=True)).sum(-1))
    assert "wrong" not in [
        x["logic"] for x in rows_of(kernel, reference, randn(32, 200, grad=True))
    ]


def test_modules_with_state_and_autocast():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    with torch.autocast("cpu", BF16):
        rows = rows_of(model, model, torch.randn(2, 3, 8, 8, requires_grad=True))
    assert {row.get("logic") for row in rows if "batches" not in row["tensor"]} == {"right"}


def test_a_fault_beside_a_cast_that_is_the_op():
    def scales(x, most):
        scale = x.float().abs().amax(-1, keepdim=True) / most
        return (x / scale).to(E4M3), scale.to(x.dtype)

    rows = rows_of(lambda x: scales(x, 448.01), lambda x: scales(x, 448), randn(32, 64))
    assert rows[1]["reason"] == "wrong_logic"


def through_a_pointer(x):
    out, found = torch.empty_like(x), (3 * x).contiguous()
    ctypes.memmove(out.data_ptr(), found.data_ptr(), found.nbytes)
    return out


def rounded_by_its_bits(x):
    bits = (3 * x.float()).view(torch.int32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).view(torch.float32).to(x.dtype)


def rounded_at_random(x):
    return (3 * x.float() * (1 + (torch.rand(x.shape) - 0.5) / 512)).to(x.dtype)


def angles():
    return (torch.arange(32.0)[:, None] + 4096) * 1e4 ** -torch.linspace(0, 1, 64)


TABLE = angles().cos()
THIRD = torch.tensor(1 / 3, dtype=BF16)
UNCHECKED = {
    "compiled code": (through_a_pointer, lambda x: 3 * x),
    "numpy()": (opaque(lambda x: 3 * x), lambda x: 3 * x),
    "the bits of floats": (rounded_by_its_bits, lambda x: 3 * x),
    "random numbers": (rounded_at_random, lambda x: 3 * x),
    "roundings are a part": (in_fp32(lambda x: (x + 12582912.0) - 12582912.0), torch.round),
    "rounds to e4m3": (lambda x: x.to(E4M3).to(x.dtype), torch.clone),
    "a table": (in_fp32(lambda x: x * TABLE), in_fp32(lambda x: x * angles().cos())),
    "rounded beforehand": (lambda x: x * THIRD, lambda x: x / 3),
    "too sensitive": (lambda x: x / 3, lambda x: x * THIRD),
}


@pytest.mark.parametrize("why", UNCHECKED)
def test_a_check_that_cannot_be_made_says_why(why):
    row, *_ = rows_of(*UNCHECKED[why], randn(32, 64))
    assert row["logic"] == "unchecked"
    assert why in notes(row)["logic_unchecked"]["why"]
    assert not {"wrong_logic", "right_logic"} & notes(row).keys()


def test_a_cached_table_hides_no_wrong_factor():
    table, x = torch.linspace(0, 3, 64).cos(), randn(32, 64)
    reference = in_fp32(lambda x: x * torch.linspace(0, 3, 64).cos())
    assert rows_of(in_fp32(lambda x: x * table), reference, x)[0]["logic"] == "right"
    row, *_ = rows_of(in_fp32(lambda x: x * table * 4096 / 4095), reference, x)
    assert row["reason"] == "wrong_logic"


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_table_of_one_rounded_number_is_no_wrong_factor(dtype):
    table = torch.full([64], 1 / 3, dtype=dtype).float()
    row, *_ = rows_of(in_fp32(lambda x: x * table), lambda x: x / 3, randn(32, 64))
    assert row["logic"] == "unchecked"


def test_a_fault_in_tiny_elements_is_not_called_rounding():
    def kernel(x):
        return (8 * x.float()).softmax(-1).clamp(min=1e-9).to(x.dtype)

    (row,) = rows_of(kernel, in_fp32(lambda x: (8 * x).softmax(-1)), randn(32, 64))
    assert (row["status"], "right_logic" in notes(row)) == ("fail", False)


@pytest.mark.slow
def test_of_compiled_code_only_the_source_is_checked():
    for count, logic in ((4096, "unchecked"), (4095, "wrong")):
        kernel = torch.compile(rms_norm(count), backend="eager")
        assert rows_of(kernel, rms_norm(), randn(4, 4096))[0]["logic"] == logic
