"""A telling example is made from a dull one, and an argument's contract is kept."""

import warnings

import pytest
import torch
from comparing import opaque
from torch import nn
from torch.nn import functional

from ampcheck import AuditError, compare
from ampcheck._compare.borrowing import borrowed
from ampcheck._compare.cases import CASES

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape).to(BF16)


def ones(*shape):
    return torch.ones(shape, dtype=BF16)


def in_fp32(function):
    return lambda *xs: function(*(x.float() for x in xs)).to(BF16)


def rows_of(*args, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return compare(*args, **options)
    except AuditError as error:
        return error.results


def fails(kernel, reference, args, case):
    """Whether the case fails, although the example does not."""
    example, varied = (
        {row["status"] for row in rows_of(kernel, reference, args, vary=vary)}
        for vary in (False, case)
    )
    return "fail" in varied - example


def rms_norm(x, eps):
    return functional.rms_norm(x, x.shape[-1:], eps=eps)


DATA = {
    "relu": lambda: randn(32, 64).relu(),
    "positive": lambda: randn(32, 64).exp(),
    "negative": lambda: -randn(32, 64).exp(),
    "sparse": lambda: randn(32, 64) * (torch.rand(32, 64) < 0.3),
    "triangular": lambda: randn(32, 32).triu() + 2 * torch.eye(32, dtype=BF16),
    "smooth": lambda: torch.linspace(-3, 3, 512).view(2, 256).to(BF16),
    "ones": lambda: ones(32, 64),
    "zeros": lambda: 0 * ones(32, 64),
    "whole": lambda: torch.randint(-4, 5, (32, 64)).to(BF16),
    "arange": lambda: torch.arange(256.0).view(4, 64).to(BF16),
    "few": lambda: torch.tensor([[0.5, 1.5, 2.25]], dtype=BF16),
}


@pytest.mark.parametrize("name", DATA)
def test_a_wrong_eps_shows_on_any_data(name):
    kernel, reference = (in_fp32(lambda x, eps=eps: rms_norm(x, eps)) for eps in (1e-5, 1e-6))
    assert fails(opaque(kernel), reference, DATA[name](), "small")


def test_the_data_need_not_come_first():
    kernel, reference = (in_fp32(lambda w, x, e=eps: w * rms_norm(x, e)) for eps in (1e-5, 1e-6))
    assert fails(opaque(kernel), reference, (randn(64), DATA["relu"]()), "small_2")


EQUAL = DATA | {
    "binary": lambda: torch.randint(2, (8, 8)).to(BF16),
    "scalar": lambda: ones(),
    "probabilities": lambda: randn(8, 32).softmax(-1),
}


@pytest.mark.parametrize("name", EQUAL)
def test_equal_arguments_are_told_apart(name):
    x, case = EQUAL[name](), "small" if name in ("relu", "sparse", "triangular") else "normal"
    assert fails(lambda x, y: x * x, lambda x, y: x * y, (x, x.clone()), case)


@pytest.mark.parametrize("shape", [(), (1,), (8,), (1, 8), (4, 1, 1), (2, 4, 1, 1), (2, 4, 8, 8)])
def test_an_ignored_weight_or_bias_shows_in_any_shape(shape):
    x, weight = randn(2, 4, 8, 8), ones(*shape)
    assert fails(lambda x, w: x.clone(), lambda x, w: x * w, (x, weight), "normal")
    assert fails(lambda x, w: x.clone(), lambda x, w: x / w, (x, weight), "normal")
    assert fails(lambda x, b: x.clone(), lambda x, b: x + b, (x, 0 * weight), "normal")


@pytest.mark.parametrize("count", [1, 4])
def test_a_parameter_that_the_kernel_takes_for_its_initial_value(count):
    class Leaky(nn.PReLU):
        def forward(self, x):
            return functional.leaky_relu(x, 0.25)

    with torch.no_grad():
        assert fails(Leaky(count, dtype=BF16), nn.PReLU(count, dtype=BF16), randn(32, 4), "normal")


def test_a_kernel_that_is_right_only_on_whole_or_positive_numbers():
    x, y = DATA["arange"](), DATA["arange"]() % 7
    assert fails(lambda x, y: x.abs() * y, torch.mul, (x, y), "normal")
    assert fails(lambda x, y: x * y.floor(), torch.mul, (x, y), "normal")


def is_whole(x):
    return (x == x.round()).all()


def is_power_of_two(x):
    return is_whole(x.float().log2())


def is_one(x):
    return ((x - 1).abs() < 0.02).all()


def is_binary(x):
    return ((x == 0) | (x == 1)).all()


def is_additive(x):
    return ((x == 0) | (x < -9000)).all()


def rotary():
    return (torch.arange(16.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 8)).repeat(1, 2).cos()


# An example, and what its kernel may rely on.
CONTRACTS = {
    "additive mask": (lambda: torch.full((16, 16), -torch.inf).triu(1), is_additive),
    "finite additive mask": (lambda: (torch.rand(16, 16) < 0.3) * -1e4, is_additive),
    "binary mask": (lambda: (torch.rand(16, 16) < 0.7).float(), is_binary),
    "probabilities": (lambda: torch.randn(16, 16).softmax(-1), lambda x: is_one(x.sum(-1))),
    "columns of them": (lambda: torch.randn(16, 16).softmax(0), lambda x: is_one(x.sum(0))),
    "uniform ones": (lambda: torch.full((16, 16), 1 / 16), lambda x: is_one(x.sum(-1))),
    "two of them": (lambda: torch.tensor([0.25, 0.75]), lambda x: is_one(x.sum())),
    "their logs": (lambda: torch.randn(16, 16).log_softmax(-1), lambda x: is_one(x.exp().sum(-1))),
    "unit keys": (lambda: functional.normalize(randn(16, 16)), lambda x: is_one(x.norm(dim=-1))),
    "rotary table": (rotary, lambda x: torch.equal(x[:, :8], x[:, 8:]) and x.abs().max() <= 1),
    "log decay": (lambda: -torch.randn(16, 16).exp(), lambda x: -99 < x.min() <= x.max() <= 0),
    "beta": (lambda: torch.randn(16, 16).sigmoid(), lambda x: 0 < x.min() <= x.max() < 1),
    "variance": (lambda: torch.randn(16, 16).square(), lambda x: x.min() >= 0),
    "first step": (lambda: torch.tensor(1.0), lambda x: is_whole(x) and x > 0),
    "later step": (lambda: torch.tensor(7.0), lambda x: is_whole(x) and x > 0),
    "positions": (
        lambda: torch.arange(16.0),
        lambda x: is_whole(x) and 0 <= x.min() < x.max() < 16,
    ),
    "indices": (lambda: torch.randint(9, (16, 32)).float(), lambda x: is_whole(x) and x.min() >= 0),
    "scales": (lambda: 2.0 ** torch.randint(-9, 0, (16, 2)), is_power_of_two),
    "scales of one": (lambda: torch.ones(16, 1), is_power_of_two),
    "triangular": (lambda: torch.randn(16, 16).tril(), lambda x: not x.triu(1).any()),
    "small triangular": (lambda: torch.randn(3, 3).tril(), lambda x: not x.triu(1).any()),
    "unit diagonal": (lambda: randn(16, 16).tril(-1) + torch.eye(16), lambda x: is_one(x.diag())),
    "symmetric": (lambda: (x := torch.randn(16, 16)) + x.T, lambda x: torch.equal(x, x.T)),
}


def inputs_tried(**tensors):
    """The tensors of each case with other values."""
    with borrowed(dict, dict, (), tensors) as (example, _):
        cases = list(filter(None, map(example.case, CASES)))
    return [
        {name: torch.tensor(x.make().astype("float32")) for name, x in case.inputs.items()}
        for case in cases
        if case.made_up
    ]


@pytest.mark.parametrize("name", CONTRACTS)
def test_a_contract_is_kept(name):
    make, holds = CONTRACTS[name]
    for x in (randn(16, 16), ones(16, 64), randn(16, 16).relu()):
        tried = inputs_tried(x=x, y=make()) + inputs_tried(y=make(), x=randn(16, 16))
        assert tried
        assert all(holds(each["y"]) for each in tried)


def test_a_mask_that_masks_nothing_stays_a_mask():
    x = randn(4, 16, 16)
    assert all(is_binary(each["keep"]) for each in inputs_tried(x=x, keep=ones(4, 16, 1)))
    assert all(is_binary(each["mask"]) for each in inputs_tried(x=x, mask=ones(1, 16)))
    assert all(is_additive(each["mask"]) for each in inputs_tried(x=x, mask=0 * ones(16, 16)))


def test_names_tell_a_constant_table_or_scale_from_a_weight():
    x = randn(4, 16)
    for each in inputs_tried(x=x, cos=ones(1, 16), sin=0 * ones(1, 16), scale=ones(4, 2)):
        assert is_one(each["cos"])
        assert not each["sin"].any()
        assert is_power_of_two(each["scale"])


def test_zeros_move_to_the_side_that_suits_them():
    def step(p, variance, log_decay):
        p.mul_(log_decay.exp()).div_(variance.sqrt() + 1)

    calls = []

    def kernel(*args):
        calls.append([x.clone() for x in args])
        step(*args)

    compare(kernel, step, (randn(8, 8), 0 * ones(8, 8), 0 * ones(8, 8)), vary="normal")
    assert all(variance.min() > 0 > log_decay.max() for _, variance, log_decay in calls)


def test_rescaling_keeps_signs_and_zeros():
    kinds = [DATA[name]() for name in ("relu", "positive", "negative", "sparse", "triangular")]
    for x in (*kinds, randn(8, 8) + torch.full((8, 8), -torch.inf, dtype=BF16).triu(1)):
        tried = inputs_tried(x=x)
        assert tried
        assert all(torch.equal(each["x"].sign(), x.float().sign()) for each in tried)


def left_out(*args, **options):
    rows = compare(*args, strict=True, **options)
    return {(r["case"], r["tensor"]): r["detail"] for r in rows if r["reason"] == "not_varied"}


@pytest.mark.filterwarnings("error::ampcheck.AuditWarning")
def test_each_argument_that_was_not_varied_has_a_row():
    def function(x, index, keep, gate, again, wide, weight):
        return x[index]

    x, others = randn(4, 8), (torch.tensor([1]), torch.eye(2), torch.rand(32))
    args = x, *others, x, torch.tensor(2.0).double(), torch.ones(8)
    found = left_out(function, function, args, effort=0)
    why = {"index": "integers", "keep": "mask", "gate": "gate", "again": "as x", "wide": "float64"}
    assert set(found) == {("example", f"input:{name}") for name in why}
    assert all(words in found["example", f"input:{name}"] for name, words in why.items())
    assert not left_out(function, function, args, vary=False)


def test_so_has_a_weight_that_the_kernel_lacks():
    norm = nn.RMSNorm(8, eps=1e-6, dtype=BF16).requires_grad_(False)
    found = left_out(in_fp32(lambda x: rms_norm(x, 1e-6)), norm, randn(4, 8))
    assert set(found) == {("example", "weight:weight")}


def test_each_case_that_would_cost_too_much_has_a_row():
    def omitted(*tensors):
        with borrowed(zip, lambda *_: None, tensors, {}) as (example, _):
            return set(example.omitted_cases())

    assert not omitted(*(randn(16) for _ in range(4)))
    many = {"strided_9", *(f"large_{n}" for n in range(5, 10))}
    assert omitted(*(randn(64) for _ in range(9))) == many
    large = randn(1024, 1025).requires_grad_(), randn(1025)
    assert omitted(*large) == {"strided_1", "strided_2", "cotangent_strided"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ampcheck.AuditWarning")
def test_such_a_row_is_no_warning():
    def first(*xs):
        return xs[0].clone()

    assert set(left_out(first, first, [randn(64) for _ in range(5)])) == {("large_5", "out")}


@pytest.mark.parametrize("seed", [6, 15, 53])
def test_the_reference_itself_passes_where_one_massive_element_is_most_of_its_error(seed):
    def add(a, b, c):
        return a + b + c

    torch.manual_seed(seed)
    args = [torch.randn(16, 64) for _ in range(3)]
    for x in args:
        x[0, 0] *= 3000
    (row,) = compare(add, add, [x.bfloat16() for x in args], vary=False)
    assert row["status"] == "pass"
