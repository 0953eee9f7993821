"""Where there are several right answers, each of them passes and nothing else does."""

from functools import partial

import numpy as np
import pytest
import torch
from judging import (
    BF16,
    FP16,
    FP32,
    both,
    by_formula,
    compared,
    in_fp32,
    outcome,
    randn,
    status,
    with_gradient,
    with_value,
)
from scipy import special
from torch import finfo, inf, nan, tensor
from torch.nn import functional

from ampcheck import AuditError, AuditWarning, compare

PASS, FAIL = {"pass"}, {"fail"}


@pytest.mark.parametrize("wrong", [0, nan, -60000, inf])
def test_minus_inf_under_a_mask_must_stay(wrong):
    x, mask = randn(8, 8), torch.full((8, 8), -inf, dtype=BF16).triu(1)
    reference = in_fp32(lambda x, mask: (x + mask).log_softmax(-1))
    given = reference, lambda x, mask: special.log_softmax(x + mask, axis=-1), x, mask
    right = reference(x, mask)
    assert both(right, *given) == PASS
    assert both(with_value(right, (2, 5), wrong), *given) == FAIL


@pytest.mark.parametrize("additive", [True, False])
@pytest.mark.parametrize(
    ("answer", "right"),
    [(nan, PASS), (0, PASS), (777, FAIL), (0.5, FAIL), (inf, FAIL), (-inf, FAIL)],
)
def test_a_fully_masked_row_is_nan_or_zero(answer, right, additive):
    x, hidden = randn(8, 16), with_value(torch.zeros(8, 16, dtype=torch.bool), 3, True)
    if additive:
        mask = torch.zeros_like(x).masked_fill(hidden, -inf)
        reference, masked = in_fp32(lambda x, mask: (x + mask).softmax(-1)), np.add
    else:
        mask, masked = hidden, lambda x, mask: np.where(mask, -np.inf, x)
        reference = in_fp32(lambda x, mask: x.masked_fill(mask, -inf).softmax(-1))
    got = with_value(reference(x, mask), 3, answer)
    assert (
        both(got, reference, lambda x, mask: special.softmax(masked(x, mask), -1), x, mask) == right
    )


@pytest.mark.parametrize(("answer", "right"), [(nan, PASS), (3, PASS), (4, FAIL)])
def test_a_nan_with_weight_zero_may_be_left_out(answer, right):
    x, weight = tensor([[3, nan]], dtype=BF16), tensor([[1, 0]], dtype=BF16)
    functions = [lambda x, weight: (x * weight).sum(-1)] * 2
    assert both(tensor([answer], dtype=BF16), *functions, x, weight) == right
    assert both(tensor([3], dtype=BF16), *functions, x, weight + 1) == FAIL


@pytest.mark.parametrize(("answer", "right"), [(nan, PASS), (1, PASS), (-1, FAIL)])
def test_an_infinite_input_may_give_the_limit(answer, right):
    functions = [lambda x: x / (1 + abs(x))] * 2
    got = tensor([answer, 0.5], dtype=FP16)
    assert both(got, *functions, tensor([inf, 1], dtype=FP16)) == right


def test_what_overflows_float64_too_is_counted_as_unjudged():
    x = tensor([1000, 0], dtype=BF16)
    (row,) = by_formula(tensor([1, 0.5], dtype=BF16), lambda x: np.exp(x) / (1 + np.exp(x)), x)
    assert (row["status"], row["judged"], row["unjudged"]) == ("pass", 1, 1)


@pytest.mark.parametrize("index", [0, 1, 2, 3, 4, 9999, -1])
def test_a_tied_argmax_is_one_of_the_tied_indices(index):
    x = tensor([[1, 1, 0, 1, 0], [0, 2, 1, 0, 0]], dtype=BF16)
    found = both(tensor([index, 1]), lambda x: x.argmax(-1), lambda x: np.argmax(x, -1), x)
    assert found == (PASS if index in (0, 1, 3) else FAIL)


@pytest.mark.parametrize(
    ("index", "right"), [(0, PASS), (137, PASS), (299, PASS), (300, FAIL), (-1, FAIL)]
)
def test_so_it_is_in_a_long_row_of_equal_scores(index, right):
    x = torch.ones(1, 300, dtype=BF16)
    assert both(tensor([index]), lambda x: x.argmax(-1), lambda x: np.argmax(x, -1), x) == right


def test_an_untied_index_among_many_tied_ones_fails():
    x = with_value(torch.ones(1, 64, dtype=BF16), (0, 30), 0)
    functions = lambda x: x.argmax(-1), lambda x: np.argmax(x, -1)
    assert [both(tensor([index]), *functions, x) for index in (29, 30, 31)] == [PASS, FAIL, PASS]


@pytest.mark.parametrize("length", [40, 300])
def test_a_sort_may_order_its_ties_freely_but_lists_each_once(length):
    x = with_value(torch.zeros(1, length, dtype=FP16), (0, 0), 1)
    functions = lambda x: x.argsort(-1), lambda x: np.argsort(x, -1)
    backwards = torch.arange(length).flip(0)[None]
    assert both(backwards, *functions, x) == PASS
    assert both(with_value(backwards, (0, 5), backwards[0, 6]), *functions, x) == FAIL


def test_a_flush_excuses_no_garbage_in_a_gradient():
    x = with_value(randn(64, dtype=FP16).abs() + 1, 0, 1e-5).requires_grad_()
    kernel = with_gradient(
        torch.sqrt, lambda g, x: with_value((g.float() / 2 / x.float().sqrt()).half(), 0, 30000)
    )
    assert status(compared(kernel, torch.sqrt, x)) == "fail"


def test_a_row_with_a_nan_may_give_any_index_and_spoils_no_other_row():
    x = tensor([[nan, 1, 0], [0, 2, 1]], dtype=BF16)
    functions = lambda x: x.argmax(-1), lambda x: np.argmax(x, -1)
    found = [both(tensor(each), *functions, x) for each in ([0, 1], [2, 1], [3, 1], [0, 2])]
    assert found == [PASS, PASS, FAIL, FAIL]


@pytest.mark.parametrize("stable", [True, False])
@pytest.mark.parametrize(
    "row", [[1, -inf], [-inf, 1], [1, 1], [nan, nan], [1, nan], [-inf, -inf]], ids=str
)
def test_a_top_1_mask_keeps_one_tied_logit(row, stable):
    def reference(x):
        first = (-x).argsort(dim=-1, stable=stable)[:, :1]
        return x.masked_fill(torch.arange(2) != first, -inf)

    def formula(x):
        return np.where(np.arange(2) != np.argsort(-x, stable=stable)[:, :1], -np.inf, x)

    is_right = row == [1, -inf] or (row == [-inf, 1] and not stable)
    found = both(tensor([row], dtype=BF16), reference, formula, torch.ones(1, 2, dtype=BF16))
    assert found == (PASS if is_right else FAIL)


@pytest.mark.parametrize(
    ("indices", "right"), [([0, 1], PASS), ([1, 0], PASS), ([0, 0], FAIL), ([0, 2], FAIL)]
)
def test_a_top_k_takes_no_tied_index_twice(indices, right):
    functions = lambda x: x.topk(2).indices, lambda x: np.argsort(-x)[:, :2]
    assert both(tensor([indices]), *functions, tensor([[1, 1, 0]], dtype=BF16)) == right


@pytest.mark.parametrize(
    ("shares", "right"),
    [
        ([1, 0, 0], PASS),
        ([0, 1, 0], PASS),
        ([0.5, 0.5, 0], PASS),
        ([1, 1, 0], FAIL),
        ([0, 0, 0], FAIL),
        ([2, -1, 0], FAIL),
        ([0, 0, 1], FAIL),
        ([1, nan, 0], FAIL),
    ],
    ids=str,
)
def test_tied_maxima_share_one_gradient(shares, right):
    x, shares = tensor([[1, 1, 0]], dtype=BF16, requires_grad=True), tensor([shares], dtype=BF16)
    for reference in (
        lambda x: x.amax(-1),
        lambda x: x.max(-1).values,
        lambda x: functional.max_pool1d(x, 3)[0],
    ):
        kernel = with_gradient(reference, lambda incoming, x: incoming * shares)
        assert {status(compared(kernel, reference, x))} == right
    one = torch.ones(1, dtype=BF16)
    rows = by_formula(
        one, lambda x: np.max(x, -1), x.detach(), cotangent=one, gradients={"x": shares}
    )
    assert {status(rows)} == right


def mixture(x, router, experts):
    scores, chosen = (x @ router).topk(4)
    return (scores.softmax(-1)[..., None] * experts[chosen]).sum(1)


def test_a_router_is_judged_at_its_near_ties_too():
    args = randn(128, 64), randn(64, 32) / 8, randn(32, 16)
    right, eager = in_fp32(mixture)(*args), mixture(*args)
    tied = int((right - eager).abs().amax(-1).argmax())
    assert (right - eager)[tied].abs().max() > 0.1
    for got in (right, eager):
        (row,) = compared(lambda *_, got=got: got, mixture, *args)
        assert (row["status"], row["unjudged"]) == ("pass", 0)
    for wrong in (0 * right[tied], 1.5 * right[tied], right[tied - 1], nan):
        got = with_value(right, tied, wrong)
        assert status(compared(lambda *_, got=got: got, mixture, *args)) == "fail"


def test_an_ill_conditioned_router_does_not_fail_against_itself():
    def routed(x, router, experts):
        weights, chosen = (x @ router).softmax(-1).topk(2)
        return (weights[..., None] * experts[chosen]).sum(1)

    args = (32 * randn(128, 32)).requires_grad_(), randn(32, 8, grad=True), randn(8, 8, grad=True)
    assert status(compared(routed, routed, *args)) != "fail"


def test_a_count_over_rows_may_mix_the_choices_of_its_ties():
    def load(x, router):
        return functional.one_hot((x @ router).argmax(-1), 8).sum(0)

    args = randn(2048, 32), randn(32, 8)
    assert not torch.equal(load(*args), load(*(x.float() for x in args)))
    assert status(compared(load, load, *args)) == "pass"
    assert status(compared(lambda *xs: load(*xs) * 2, load, *args)) == "fail"


def test_only_a_value_near_a_threshold_may_fall_on_its_other_side():
    def above(x, w):
        return x @ w > 1

    args = randn(128, 64), randn(64, 64)
    far = divmod(int((args[0] @ args[1]).argmax()), 64)
    assert status(compared(above, above, *args)) == "pass"
    assert status(compared(lambda *xs: with_value(above(*xs), far, False), above, *args)) == "fail"


KINKS = {
    "clamp": (lambda x: x.clamp(min=0), 0, (0, 1)),
    "relu": (torch.relu, 0, (0, 1)),
    "where": (lambda x: torch.where(x > 0, x, 0.25 * x), 0, (0.25, 1)),
    "abs": (torch.abs, 0, (-1, 1)),
    "hardtanh": (functional.hardtanh, 1, (0, 1)),
    "maximum": (lambda x: torch.maximum(x, torch.ones_like(x)), 1, (0, 1)),
}


@pytest.mark.parametrize(("function", "kink", "slopes"), KINKS.values(), ids=KINKS)
def test_any_slope_between_a_kinks_sides_is_right(function, kink, slopes):
    x = with_value(randn(8, 32) + 0.001, 0, kink).requires_grad_()
    (usual,) = torch.autograd.grad(function(x).sum(), x)

    def with_slope(slope):
        slopes = torch.where(x == kink, slope, usual)
        return status(compared(with_gradient(function, lambda g, x: g * slopes), function, x))

    assert {with_slope(each) for each in (*slopes, sum(slopes) / 2)} == PASS
    assert {with_slope(slopes[0] - 0.25), with_slope(slopes[1] + 0.25)} == FAIL


@pytest.mark.slow
def test_relu_is_a_clamp_on_every_variation():
    assert (
        status(compared(torch.relu, lambda x: x.clamp(min=0), randn(8, 32, grad=True), vary=True))
        == "pass"
    )


def test_two_tied_operands_of_a_maximum_do_not_both_get_the_gradient():
    x, y = (
        randn(64, grad=True),
        with_value(randn(64, seed=1), slice(8), randn(64)[:8]).requires_grad_(),
    )
    one = with_gradient(torch.maximum, lambda g, x, y: (g * (x >= y), g * (x < y)))
    two = with_gradient(torch.maximum, lambda g, x, y: (g * (x >= y), g * (x <= y)))
    assert [status(compared(each, torch.maximum, x, y)) for each in (one, two)] == ["pass", "fail"]


def test_a_mask_of_zeros_is_no_kink():
    def masked(x, mask):
        return torch.where(mask > 0, x, 0)

    leaky = with_gradient(masked, lambda g, x, mask: (g, None))
    assert (
        status(compared(leaky, masked, randn(64, grad=True), (randn(64, seed=1) > 0).to(BF16)))
        == "fail"
    )


@pytest.mark.parametrize(
    ("reference", "formula"),
    [
        (lambda x: (x * x).sum(-1).sqrt(), lambda x: np.sqrt(np.sum(x * x, -1))),
        (
            lambda x: x * (x * x).sum(-1, keepdim=True).rsqrt(),
            lambda x: x / np.sqrt(np.sum(x * x, -1, keepdims=True)),
        ),
    ],
    ids=["to inf", "to zero"],
)
def test_where_the_reference_overflows_the_true_value_counts(reference, formula):
    x = randn(32, 256, dtype=FP16)
    x[:4] *= 30
    right = in_fp32(reference)(x)
    assert both(right, reference, formula, x) == PASS
    for wrong in (reference(x), with_value(right, 1, 0.5 * right[1])):
        assert both(wrong, reference, formula, x) == FAIL


def test_an_overflow_of_fp32_is_a_warning_from_both_oracles():
    x = tensor([[1e30, 1e30], [3, 4]], dtype=BF16)
    given = in_fp32(lambda x: (x * x).sum(-1).sqrt()), lambda x: np.sqrt(np.sum(x * x, -1)), x
    assert both(tensor([inf, 5], dtype=BF16), *given) == {"warn"}
    assert both(tensor([-1e38, 5], dtype=BF16), *given) == FAIL


@pytest.mark.parametrize("first", [0, 100_000])
def test_a_reference_that_its_casts_ruin_excuses_only_its_own_errors(first):
    def rotated(x, dtype=BF16):
        return (x * torch.arange(first, first + 1024).to(dtype).cos()).to(x.dtype)

    x = randn(4, 1024)
    right = rotated(x, FP32)
    answers = (
        right,
        rotated(x),
        0 * x,
        0.9 * right,
        rotated(x).roll(1),
        with_value(rotated(x), (2, 700), 9),
    )
    found = [outcome(compared(lambda x, got=got: got, rotated, x)) for got in answers]
    assert found == ["pass", "inexact_reference", "wrong_logic", *["over_budget"] * 3]


def test_one_ruined_row_excuses_no_garbage():
    def shifted(x, shift):
        return (x + shift) - shift

    x, shift = randn(1024, 32), with_value(torch.zeros(1024, 1, dtype=BF16), 5, 1e4)
    assert status(compared(lambda x, _: x.clone(), shifted, x, shift)) == "pass"
    assert outcome(compared(shifted, shifted, x, shift)) == "inexact_reference"
    assert status(compared(lambda x, _: with_value(x, 5, x[6]), shifted, x, shift)) == "fail"


EPSILONS = {
    "imported": lambda x: finfo(x.dtype).eps,
    "by a table": lambda x: {BF16: 2**-7}.get(x.dtype, 0),
    "by the size": lambda x: 2.0 ** (1 - 4 * x.element_size()),
    "of a result": lambda x: finfo(torch.result_type(x, 1.0)).eps,
}


@pytest.mark.parametrize("eps", EPSILONS.values(), ids=EPSILONS)
def test_what_the_reference_reads_of_a_dtype_holds_in_float64(eps):
    x = randn(256) / 256
    assert status(compared(lambda x: x + 2**-7, lambda x: x + eps(x), x)) == "pass"
    assert status(compared(lambda x: x + 2**-52, lambda x: x + eps(x), x)) == "fail"


def test_the_default_eps_of_rms_norm_is_that_of_fp32():
    def norm(x, eps=None):
        return functional.rms_norm(x, (64,), eps=eps)

    x = randn(8, 64) / 4096
    assert status(compared(norm, norm, x)) == "pass"
    assert status(compared(lambda x: norm(x, 1e-16), norm, x)) == "fail"


def test_zero_log_zero_inside_a_sum_is_its_limit():
    p = tensor([[0.5, 0.5, 0], [0.25, 0.25, 0.5]], dtype=BF16)
    functions = in_fp32(lambda p: (p * p.log()).sum(-1)), lambda p: (p * np.log(p)).sum(-1)
    right = tensor([-np.log(2), -1.5 * np.log(2)], dtype=BF16)
    assert both(right, *functions, p) == PASS
    assert both(with_value(right, 0, nan), *functions, p) == PASS
    assert both(with_value(right, 0, 0), *functions, p) == FAIL


@pytest.mark.parametrize(("index", "right"), [(777, PASS), (1500, FAIL), (3000, FAIL)])
@pytest.mark.slow
def test_among_thousands_of_tied_scores_an_untied_one_is_wrong(index, right):
    x = with_value(torch.zeros(2, 3000, dtype=FP16), (0, 1500), -5)
    assert both(tensor([index, 0]), lambda x: x.argmax(-1), lambda x: x.argmax(-1), x) == right


def attention(scores, v, hidden, masked_row=nan, slope=1):
    weights = scores.float().masked_fill(hidden, -inf).softmax(-1)
    wide = v.float().detach() + slope * (v.float() - v.float().detach())
    return (weights.masked_fill(hidden.all(-1, True), masked_row) @ wide).to(v.dtype)


def masked_attention_inputs():
    hidden = with_value(torch.ones(16, 16, dtype=torch.bool).triu(1), 3, True)
    return randn(16, 16).requires_grad_(), randn(16, 16).flip(0).requires_grad_(), hidden


def test_a_masked_row_does_not_hide_a_wrong_gradient():
    right, wrong = (partial(attention, masked_row=0, slope=slope) for slope in (1, 1.5))
    rows = compare(right, attention, masked_attention_inputs(), vary=False, strict=True)
    assert [(row["judged"], row["unjudged"]) for row in rows] == [(256, 0)] * 3
    with pytest.raises(AuditError, match="grad:v"):
        compare(wrong, attention, masked_attention_inputs(), vary=False)


def test_a_gradient_that_is_nan_like_the_references_is_not_called_checked():
    with pytest.warns(AuditWarning, match="grad:v .* 100% of its elements were not judged"):
        compare(attention, attention, masked_attention_inputs(), vary=False)


def test_a_right_kernel_passes_against_a_reference_that_its_own_cast_ruins():
    def kernel(x, position):
        return (x.float() * position.float().cos()).to(x.dtype)

    def reference(x, position):
        return x * position.to(x.dtype).cos()

    rows = compare(kernel, reference, (randn(8, 64), torch.arange(100000, 100064)), vary=False)
    assert [(row["status"], row["reason"]) for row in rows] == [("pass", None)]


@pytest.mark.parametrize("case", ["nan", "minus_inf"])
def test_a_row_of_nan_does_not_spoil_the_ties_of_a_quantiser(case):
    def quantize(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return (x.float() / scale).round().to(torch.int8)

    assert status(compared(quantize, quantize, randn(128, 64), vary=case)) == "pass"
