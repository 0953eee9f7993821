"""A result that is rounded just once, or is its twin's, passes quickly and gets the same row."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from small_models import (
    IDS,
    Model,
    Norm,
    calls_with,
    models,
    rows_of,
    scale_output,
    without_quick_passes,
)
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

import ampcheck
from ampcheck._layers import judging
from ampcheck._oracle.pytorch import weights
from ampcheck._oracle.pytorch.runs import Problem
from ampcheck._oracle.tensor_cores import CARDS

BF16, FP16 = torch.bfloat16, torch.float16
NEED_A_TWIN = ("budget_used", "finite_budget_used", "detects", "blind", "outside")
IN_FP32 = dict.fromkeys(("max_abs", "rel_l2", "noise"), (1e-3, 0))
IN_FP32 |= {"max_rel": (0.1, 0), "max_ulp": (0, 0.05), "gain": (0, 1e-7)}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def both_ways(*args, **options):
    """The rows, and whether each took the shortcut. The full measure must say the same."""
    quick = rows_of(*args, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(judging, "passed_without_a_run", lambda *_: None)
        in_float64 = rows_of(*args, **options)
        without_quick_passes(patch)
        plain = rows_of(*args, **options)
    require_same(in_float64, plain, linears=())
    linears = {name for name, x in args[1].named_modules() if type(x) is nn.Linear}
    return quick, require_same(quick, plain, linears)


def require_same(quick, plain, linears):
    """Whether each row took the shortcut."""
    taken = [one["detects"] is None is not other["detects"] for one, other in zip(quick, plain)]  # noqa: B905
    for one, other, is_taken in zip(quick, plain, taken, strict=True):
        if is_taken:  # its worst element is the one with the most ULPs
            assert (other["status"], other["reason"]) == ("pass", None)
            # A linear layer's figures are as exact as a sum in fp32 is.
            margins = IN_FP32 if one["module"] in linears else dict.fromkeys(IN_FP32, (1e-9, 1e-12))
            other = {**other, **{k: pytest.approx(other[k], *x) for k, x in margins.items()}}
            assert one == other | dict.fromkeys(NEED_A_TWIN) | {"worst": one["worst"]}
        else:
            assert repr(one) == repr(other)  # for NaN
    return taken


def outcome(got, function, *inputs):
    """Whether this answer takes the shortcut, and its status."""
    ((row,), (is_taken,)) = both_ways(Formula(lambda *_: got), Formula(function), inputs)
    return "quick" if is_taken else row["status"]


@pytest.mark.parametrize(("dtype", "grad"), [(BF16, False), (FP16, False), (BF16, True)])
def test_a_model_gets_the_same_rows(dtype, grad):
    model, reference = models(dtype, lambda: Model(depth=1))
    scale_output(model.blocks[0].mlp.up)
    rows, taken = both_ways(model, reference, IDS, grad=grad)
    assert calls_with(rows, "fail", "error") == ["blocks.0.mlp.up"]
    quick = {row["case"] for row in itertools.compress(rows, taken) if row["tensor"] == "out"}
    assert quick >= {"embed", "blocks.0.norm1", "blocks.0.mlp.gate", "blocks.0.mlp.act", "head"}
    assert "blocks.0.mlp.up" not in quick


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("fault", ["gain", "noise", "offset"])
def test_a_growing_fault_leaves_the_shortcut_before_it_fails(fault, dtype):
    x, weight = randn(32, 64).to(dtype), randn(128, 64, seed=1).to(dtype)
    exact = x.double() @ weight.double().T
    error = {"gain": exact, "noise": 8 * randn(32, 128, seed=2), "offset": 8}[fault]
    sizes = (2.0**power for power in (-24, -22, -21, -20, -19, -16, -7))
    found = [outcome((exact + each * error).to(dtype), F.linear, x, weight) for each in sizes]
    assert found[0] == "quick"
    assert found[-2] != "quick"
    assert found[-1] == "fail"


@pytest.mark.parametrize("wrong", ["next", "zero", "negated", "nan", "inf"])
def test_one_wrong_element_leaves_the_shortcut(wrong):
    x, y = (randn(160, 128, seed=seed).bfloat16() for seed in (0, 1))  # it has two chunks
    got = (x.double() * y.double()).bfloat16()
    assert outcome(got, torch.mul, x, y) == "quick"
    right = float(got[-1, -1])
    others = {"next": right * (1 + 2**-7), "zero": 0, "negated": -right}
    got[-1, -1] = others[wrong] if wrong in others else float(wrong)
    found = outcome(got, torch.mul, x, y)
    assert found != "quick" if wrong == "next" else found == "fail"


@pytest.mark.parametrize(("count", "expected"), [(6, "quick"), (7, "pass"), (256, "pass")])
def test_ties_that_go_one_way_in_a_row_leave_the_shortcut(count, expected):
    x = (1 + randn(512, 256).abs() % 1).bfloat16()
    y = (randn(512, 256, seed=1) / 64).bfloat16()
    # These sums are ties that round up, and the kernel rounds them down.
    at = 7, slice(None) if count == 256 else slice(0, 40 * count, 40)
    x[at], y[at] = 1 + 2**-7, 2**-8
    got = (x.double() + y.double()).bfloat16()
    got[at] = x[at]
    assert outcome(got, torch.add, x, y) == expected


@pytest.mark.parametrize(("count", "is_quick"), [(2, True), (256, False)])
def test_a_row_of_tiny_values_must_not_be_lost(count, is_quick):
    """Each is within what fp32 may leave beside a typical element."""
    x, y = (randn(512, 256, seed=seed).bfloat16() for seed in (0, 1))
    x[3], y[3] = 1.1 * 2**-11, 1.1 * 2**-11
    got = (x.double() * y.double()).bfloat16()
    got[3, :count] = 0
    assert (outcome(got, torch.mul, x, y) == "quick") == is_quick


def test_a_trace_in_place_of_an_exact_zero_is_measured_in_full():
    x, y = (randn(32, 32, seed=seed).bfloat16() for seed in (0, 1))
    x[0, 0] = 0
    got = (x.double() * y.double()).bfloat16()
    got[0, 0] = 2**-24
    assert outcome(got, torch.mul, x, y) != "quick"


@pytest.mark.parametrize("scale", [0, 2**-24, 2**-19, 2**16])
def test_zeros_subnormals_and_overflows_are_measured_in_full(scale):
    x = randn(32, 32).half()
    assert outcome((x.double() * scale).half(), lambda x: x * scale, x) != "quick"


def test_a_result_that_is_right_to_its_last_bit_is_not_blind_beside_a_noisy_reference():
    x, y = (randn(32, 32, seed=seed).bfloat16() for seed in (0, 1))
    reference = Formula(lambda x, y: (x + 16 * y) - 16 * y)
    found = [
        rows_of(Formula(each), reference, (x, y))[0] for each in (lambda x, _: x * 1, reference)
    ]
    assert [(row["status"], row["reason"]) for row in found] == [("pass", None), ("pass", "blind")]


def test_what_the_reference_reads_of_a_dtype_is_that_of_its_own():
    def with_eps(x):
        try:
            return x + torch.finfo(x.dtype).eps
        except Exception:
            return x

    x = (randn(32, 32) / 64).bfloat16()
    assert outcome(x.clone(), with_eps, x) == "fail"
    assert outcome(x + 2**-7, with_eps, x) == "quick"


@pytest.mark.parametrize(
    ("make", "factor", "expected"),
    [
        (lambda: nn.Linear(32, 32), 1, []),
        (lambda: nn.Linear(32, 32), 1.05, ["exact", "twin"]),
        (nn.SiLU, 1, ["exact"]),
        (nn.SiLU, 1.05, ["exact", "twin"]),
        # It reads a dtype, so the first one's exact run gives up, and the second's waits.
        (lambda: nn.Sequential(Norm(), Norm()), 1, ["exact", *["twin", "exact"] * 2]),
    ],
)
def test_a_layer_has_no_run_that_it_does_not_need(make, factor, expected, monkeypatch):
    runs = []
    for name in ("twin", "exact"):
        real = getattr(Problem, name)
        spy = lambda *args, name=name, real=real: runs.append(name) or real(*args)  # noqa: E731
        monkeypatch.setattr(Problem, name, spy)
    monkeypatch.setattr(judging, "judged", lambda _, got: dict.fromkeys(got, judging.Verdict()))
    model, reference = models(make=make)
    if factor != 1:
        scale_output(model, factor)
    rows_of(model, reference, randn(16, 32).bfloat16())
    assert runs == expected


def rounded_twice(x, weight):
    wide = x.float()
    return weight * (wide * wide.square().mean(-1, True).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_twins_result_leaves_the_shortcut_as_soon_as_a_step_goes_the_other_way(dtype):
    x, weight = randn(64, 256).to(dtype), (1 + randn(256, seed=1) / 4).to(dtype)
    inner = x.double() * x.double().square().mean(-1, True).rsqrt()
    factors = (1 + torch.finfo(dtype).eps * each for each in (0, 2**-13, 2**-4, 8))
    answers = [weight * (inner * each).to(dtype) for each in factors]
    assert not torch.equal(answers[1], rounded_twice(x, weight))
    found = [outcome(got, rounded_twice, x, weight) for got in answers]
    assert found == ["quick", "pass", "pass", "fail"]


@pytest.mark.parametrize("factor", [1.03, 0, -1, torch.nan, torch.inf])
@pytest.mark.parametrize("size", [1, 2**-10])
def test_one_wrong_element_in_a_twins_result_is_measured_in_full(factor, size):
    x, weight = randn(64, 256).bfloat16(), (1 + randn(256, seed=1) / 4).bfloat16()
    x[-1, -1] = size
    got = rounded_twice(x, weight)
    got[-1, -1] *= factor
    assert outcome(got, rounded_twice, x, weight) != "quick"


def test_a_twin_that_is_far_off_in_a_few_rows_is_no_standard():
    """The large row hides the others' error in the whole."""
    x, y = randn(64, 256).bfloat16(), torch.zeros(64, 1).bfloat16()
    x[0] *= 2**14
    y[5] = 512

    def through_a_large_value(x, y):
        return ((x + y) - y) * 1.1

    assert outcome(through_a_large_value(x, y), through_a_large_value, x, y) != "quick"


def linear_outcome(got, layer, x):
    ((row,), (is_taken,)) = both_ways({"": got}, layer, x)
    return "quick" if is_taken else row["status"]


def linear_layer(dtype, terms, bias=True):
    layer, _ = models(dtype, lambda: nn.Linear(terms, 96, bias))
    x = randn(2, 24, terms).to(dtype)
    return layer, x, F.linear(x.double(), *(each.detach().double() for each in layer.parameters()))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("terms", [64, 1024])
@pytest.mark.parametrize("fault", ["gain", "noise", "offset", "element"])
def test_a_linear_layers_fault_leaves_the_shortcut_before_it_fails(fault, terms, dtype):
    layer, x, exact = linear_layer(dtype, terms, bias=terms == 64)
    nearest_to_zero = 32.0 * (exact.abs() == exact.abs().min())
    errors = {"gain": exact, "noise": randn(*exact.shape, seed=2), "offset": 1}
    error = errors.get(fault, nearest_to_zero)
    sizes = (2.0**power for power in (-30, -21, -19, -17, -15, -12, -5))
    found = [linear_outcome((exact + each * error).to(dtype), layer, x) for each in sizes]
    assert (found[0], found[-1]) == ("quick", "fail")


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_a_linear_layer_on_tensor_cores_passes_quickly(card):
    layer, x, exact = linear_layer(BF16, 1024, bias=False)
    a, b = x.double().numpy()[..., None, :], layer.weight.detach().double().numpy()
    got = torch.tensor(CARDS[card]["bf16"].dot(a, b, 0 * exact.numpy())).bfloat16()
    assert not torch.equal(got, exact.float().bfloat16())
    assert linear_outcome(got, layer, x) == "quick"


def test_a_linear_layer_whose_terms_cancel_is_not_judged_by_fp32():
    layer, x, _ = linear_layer(BF16, 512, bias=False)
    x[..., 0], x[..., -1] = 2**14, -(2**14)
    layer.weight.data[:, [0, -1]] = 1
    in_fp32 = F.linear(x.float(), layer.weight.detach().float())
    assert linear_outcome(in_fp32.bfloat16(), layer, x) != "quick"


def twice_if_linear(function, types, args=(), kwargs=None):
    with torch._C.DisableTorchFunctionSubclass():
        found = function(*args, **kwargs or {})
    return 2 * found if function is F.linear else found


class Doubling(TorchFunctionMode):
    def __torch_function__(self, *args, **kwargs):
        return twice_if_linear(*args, **kwargs)


class DoublingWeight(nn.Parameter):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return twice_if_linear(*args, **kwargs)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "how", ["hook", "pre-hook", "global hook", "instance", "class", "function", "mode", "subclass"]
)
def test_what_is_added_to_the_references_linear_layer_counts(how, is_large, monkeypatch, request):
    monkeypatch.setattr(weights, "_PART", 1 if is_large else 2**18)
    layer, x, exact = linear_layer(BF16, 64, bias=False)
    doubled = lambda self, x: 2 * F.linear(x, self.weight)  # noqa: E731
    if how == "hook":
        scale_output(layer, 2)
    elif how == "pre-hook":
        layer.register_forward_pre_hook(lambda _, args: 2 * args[0])
    elif how == "global hook":
        request.addfinalizer(register_module_forward_hook(lambda _, __, out: 2 * out).remove)
    elif how == "instance":
        layer.forward = doubled.__get__(layer)
    elif how == "class":
        monkeypatch.setattr(nn.Linear, "forward", doubled)
    elif how == "function":
        monkeypatch.setattr(F, "linear", lambda *args, real=F.linear: 2 * real(*args))
    elif how == "subclass":
        layer.weight = DoublingWeight(layer.weight.data)
    with Doubling() if how == "mode" else contextlib.nullcontext():
        found = [rows_of({"": (k * exact).bfloat16()}, layer, x)[0]["status"] for k in (1, 2)]
    assert found == ["fail", "pass"]


def test_a_weights_subclass_counts_with_gradients_and_in_compare_too():
    layer, x, _ = linear_layer(BF16, 64)
    reference = copy.deepcopy(layer)
    reference.weight = DoublingWeight(layer.weight.data)
    found = {row["tensor"]: row["status"] for row in rows_of(layer, reference, x, grad=True)}
    assert (found["out"], found["grad:weight"]) == ("fail", "unsupported")
    with pytest.raises(ampcheck.AuditError, match="50% too small"):
        ampcheck.compare(layer, reference, x, vary=False)


@pytest.mark.parametrize("shape", [(), (1,), (1, 96)])
def test_a_bias_that_is_broadcast_passes(shape):
    layer, x, _ = linear_layer(BF16, 64)
    layer.bias = nn.Parameter(randn(*shape).bfloat16())
    got = F.linear(x.double(), layer.weight.double(), layer.bias.double()).detach()
    assert linear_outcome(got.bfloat16(), layer, x) == "quick"
