"""What sets the scale of a sound kernel's error: its operands, its terms, or nothing at all."""

import numpy as np
import pytest
import torch
from judging import (
    BF16,
    FP32,
    both,
    compared,
    in_fp32,
    randn,
    status,
    with_gradient,
)
from torch.nn import functional

MOVES = {
    "flip": lambda x: x.flip(-1),
    "relu": torch.relu,
    "gather": lambda x: x[torch.arange(16) % 5],
    "maximum": lambda x: x.amax(-1),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("bits", [1, 4])
def test_what_only_moves_data_is_exact(move, bits):
    x = randn(16, 64, dtype=FP32)
    assert status(compared(move, move, x)) == "pass"
    cleared = (move(x).view(torch.int32) >> bits << bits).view(FP32)
    assert status(compared(lambda x: cleared, move, x)) == "fail"


FAST = {
    torch.exp: lambda x: (x * 1.4426950408889634).exp2(),
    torch.sigmoid: lambda x: 1 / (1 + (x * -1.4426950408889634).exp2()),
    torch.tanh: lambda x: 2 * torch.sigmoid(2 * x) - 1,
    functional.silu: lambda x: x / (1 + (-x).exp()),
    functional.gelu: lambda x: 0.5 * x * (1 + (x * 0.7071067811865476).erf()),
}


@pytest.mark.parametrize("function", FAST, ids=lambda each: each.__name__)
def test_an_elementwise_function_in_fp32_is_held_to_a_few_ulps(function):
    x = randn(32, 64, dtype=FP32, grad=True)
    assert status(compared(FAST[function], function, x)) == "pass"
    for error in (2e-6, -2e-6, 2e-6 * randn(32, 64, seed=1).sign().double()):
        got = (function(x.double()) * (1 + error)).float().detach()
        assert status(compared(lambda x, got=got: got, function, x.detach())) != "pass"


def _loop(a, b):
    return sum(a[:, at, None] * b[at] for at in range(len(b)))


def _loop_of_rows(a, b):
    left, right = a.T[:, :, None] + 0 * b[:, None], b[:, None] + 0 * a.T[:, :, None]
    return sum(left[at] * right[at] for at in range(len(b)))


SPELLINGS = {
    "matmul": (torch.matmul, np.matmul),
    "einsum": (
        lambda a, b: torch.einsum("ik,kj->ij", a, b),
        lambda a, b: np.einsum("ik,kj->ij", a, b),
    ),
    "broadcast": (lambda a, b: (a[:, :, None] * b).sum(1),) * 2,
    "outer products": (_loop, _loop),
    "loop": (_loop_of_rows, _loop_of_rows),
}


@pytest.mark.parametrize(("product", "formula"), SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("returned", [FP32, BF16])
def test_a_sum_of_products_is_judged_by_its_operands_type(product, formula, returned):
    k, g, v = randn(16, 16), -randn(16, 16, dtype=FP32, seed=1).abs(), randn(16, 16, seed=2)
    reference = in_fp32(lambda k, g, v: product(k * g.exp(), v), returned)
    given = reference, lambda k, g, v: formula(k * np.exp(g), v), k, g, v

    def on_tensor_cores(dtype):
        return (k * g.exp()).to(dtype).float() @ v.float()

    assert both(on_tensor_cores(FP32).to(returned), *given) == {"pass"}
    assert both(on_tensor_cores(BF16).to(returned), *given) == {"warn"}
    assert both(on_tensor_cores(torch.float8_e4m3fn).to(returned), *given) == {"fail"}
    assert both((1.02 * on_tensor_cores(BF16)).to(returned), *given) == {"fail"}


def test_operands_that_are_fp32_throughout_must_stay_so():
    a, b = randn(16, 64, dtype=FP32), randn(64, 16, dtype=FP32)
    assert both(a.bfloat16().float() @ b.bfloat16().float(), torch.matmul, "matmul", a, b) == {
        "fail"
    }


def test_an_optimizer_keeps_its_fp32_state():
    def moment(grad, state):
        return 0.999 * state + 0.001 * grad * grad

    args = randn(32, 64), randn(32, 64, dtype=FP32, seed=1).square()
    reference = in_fp32(moment, FP32)
    assert both(reference(*args), reference, moment, *args) == {"pass"}
    assert both(reference(*args).bfloat16().float(), reference, moment, *args) == {"fail"}


def _layer_norm_backward(incoming, x, left=0.0):
    g, centred = incoming.float(), x.float() - x.float().mean(-1, keepdim=True)
    rstd = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    normed = centred * rstd
    slope = g - g.mean(-1, keepdim=True) - normed * (g * normed).mean(-1, keepdim=True)
    return (slope * rstd + left).to(x.dtype)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_result_that_cancels_is_judged_against_its_terms(dtype):
    x, norm = randn(14, 200, dtype=dtype, grad=True), lambda x: functional.layer_norm(x, (200,))
    found = []
    for left in (0.0, 1e-4, 0.1):
        kernel = with_gradient(norm, lambda g, x, left=left: _layer_norm_backward(g, x, left))
        found.append(status(compared(kernel, norm, x, vary="cotangent_expanded")))
    assert found == ["pass", "warn" if dtype is BF16 else "fail", "fail"]


def test_so_is_a_sum_whose_terms_cancel_in_pairs():
    x = randn(8, 64, dtype=FP32)
    x = torch.stack([x, -x], -1).flatten(1)
    in_turn = x.sort(-1).values.numpy().cumsum(-1)[:, -1]
    assert in_turn.any()
    functions = lambda x: x.view(8, 64, 2).sum(-1).sum(-1), lambda x: x.sum(-1)
    assert both(torch.tensor(in_turn), *functions, x) == {"pass"}
    assert both(torch.full((8,), 0.01), *functions, x) == {"fail"}


def test_writing_over_a_nan_is_no_error():
    assert status(compared(*[lambda x: x.fill_(1)] * 2, randn(8, 32), vary=True)) == "pass"


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.slow
def test_a_batch_norm_with_running_statistics(dtype):
    def norm(x, weight, bias, mean, variance):
        return torch.native_batch_norm(x, weight, bias, mean, variance, True, 0.1, 1e-5)

    x, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((5, 5, 5), (5,), (5,)))
    statistics = torch.zeros(5, dtype=dtype), torch.ones(5, dtype=dtype)
    assert status(compared(norm, norm, x, weight, bias, *statistics, vary=True)) in ("pass", "warn")
