import copy
import dataclasses
import random
import re

import pytest
import torch
from comparing import BF16, failing_cases, in_fp32, opaque, outcomes, randn, rows_of
from torch import nn
from torch.nn import functional

import ampcheck
from ampcheck import AuditError, AuditWarning, compare

pytestmark = pytest.mark.filterwarnings("error::ampcheck.AuditWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("noise", "status"), [(1, "pass"), (1.3, "warn"), (1.8, "warn"), (2.3, "fail")]
)
def test_warn_is_up_to_twice_the_references_own_error(noise, status):
    def kernel(x, y):
        exact = x.double() @ y.double()
        extra = (exact.to(BF16) - exact).square().mean().sqrt() * (noise**2 - 1) ** 0.5
        return (exact + extra * torch.randn_like(exact)).to(BF16)

    (row,) = rows_of(kernel, torch.matmul, (randn(64, 256), randn(256, 128)))
    assert (row["status"], row["noise"]) == (status, pytest.approx(noise, 0.05))


def test_the_limit_is_that_of_the_reference_as_written():
    def stepwise(x):
        return (x * x + x) * x.sigmoid()

    x = randn(64, 256)
    assert (
        outcomes(stepwise, stepwise, x)
        == outcomes(in_fp32(stepwise), stepwise, x)
        == {"out": "pass"}
    )
    assert outcomes(stepwise, in_fp32(stepwise), x) != {"out": "pass"}


def test_a_fault_of_pytorchs_own_excuses_nothing():
    """Its bf16 gradient for repeated indices stalls at 256."""

    def select(x, index):
        return x.index_select(0, index).float().sum().square()

    args = torch.ones(2, dtype=BF16, requires_grad=True), torch.zeros(4096, dtype=torch.long)
    assert outcomes(select, select, args)["grad:x"] == "over_budget"


def test_a_reference_that_is_ruined_in_its_own_types_is_named():
    def rotated(x, dtype=None):
        return (x * torch.arange(4096, dtype=dtype or x.dtype).cos()).to(x.dtype)

    x = randn(4, 4096)
    assert outcomes(rotated, rotated, x) == {"out": "inexact_reference"}
    assert outcomes(lambda x: 0.5 * rotated(x), rotated, x) != {"out": "pass"}
    assert outcomes(lambda x: rotated(x, torch.float32), rotated, x) == {"out": "pass"}


def test_a_dtypes_constants_stay_its_own_in_the_exact_run():
    def with_eps(x):
        return x + torch.finfo(x.dtype).eps

    x = randn(1024) / 256
    assert outcomes(with_eps, with_eps, x) == {"out": "pass"}
    assert outcomes(torch.clone, with_eps, x) == {"out": "wrong_logic"}
    x = torch.tensor([1, torch.inf, -torch.inf, torch.nan], dtype=torch.float16)
    expected = torch.tensor([1, 65504, -65504, 0], dtype=torch.float16)
    assert outcomes(lambda x: expected, torch.nan_to_num, x) == {"out": "pass"}
    assert isinstance(torch.finfo(BF16), torch.finfo)


def test_one_ulp_in_a_lone_result_is_no_failure():
    x = torch.ones(5, dtype=BF16)
    assert outcomes(opaque(lambda x: x.mean() * 0.996), torch.mean, x) == {"out": "noisier"}
    assert outcomes(opaque(lambda x: x.mean() * 0.96), torch.mean, x) == {"out": "over_budget"}


def test_one_wrong_element_and_a_small_gain():
    x, spike = randn(256, 1024), torch.ones(256, 1024)
    x[200, 77], spike[200, 77] = 0.5, 1.05
    (row,) = rows_of(lambda x: (x.float().exp() * spike).to(BF16), torch.exp, x)
    assert (row["status"], row["worst"]["index"]) == ("fail", [200, 77])
    (row,) = rows_of(opaque(in_fp32(lambda x: x.exp() * 1.001)), torch.exp, x)
    assert (row["status"], row["gain"]) == ("warn", pytest.approx(1e-3, 0.2))
    assert rows_of(torch.exp, torch.exp, x)[0]["detects"] < 1e-3


@pytest.mark.slow
def test_fp32_sums_may_have_any_order_but_not_tf32s_operands():
    def in_turn(x, y):
        return sum(x[:, at, None] * y[at] for at in range(len(y)))

    def as_tf32(x, y):
        return x.half().float() @ y.half().float()

    args = randn(16, 2048, dtype=torch.float32), randn(2048, 16, dtype=torch.float32)
    assert outcomes(in_turn, torch.matmul, args) == {"out": "pass"}
    assert outcomes(as_tf32, torch.matmul, args) == {"out": "tf32"}


def test_nested_outputs_are_matched_by_key():
    def reference(x):
        return {"y": x.tanh(), "aux": (x.argmax(-1), None, [x.float().mean()])}

    def kernel(x, scale=1):
        return {"aux": (x.argmax(-1), None, [x.float().mean() * scale]), "y": x.tanh()}

    x = randn(8, 64)
    assert outcomes(kernel, reference, x) == dict.fromkeys(
        ("out", "out:aux.0", "out:aux.2.0"), "pass"
    )
    assert outcomes(lambda x: kernel(x, 1.01), reference, x)["out:aux.2.0"] == "wrong_logic"
    assert outcomes(lambda x: x.tanh(), reference, x)["out:aux.0"] == "missing_output"


def test_nested_arguments_keywords_and_dataclasses():
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    def reference(pair, *, scale, bias):
        return Result((pair[0].float() * pair[1]["w"] * scale + bias).to(BF16))

    args = ([randn(4, 32, grad=True), {"w": randn(32, grad=True)}],)
    found = outcomes(reference, reference, args, {"scale": 0.3, "bias": randn(32, grad=True)})
    assert found == dict.fromkeys(("out", "grad:pair.0", "grad:pair.1.w", "grad:bias"), "pass")


def test_a_write_that_the_reference_does_not_make_fails():
    x = randn(64)
    before = x.clone()
    assert outcomes(torch.relu_, torch.relu, x) == {"out": "input_modified"}
    assert outcomes(torch.relu, torch.relu_, x) == {"out": "pass", "out:arg0": "wrong_logic"}
    assert torch.equal(x, before)


def test_in_place_on_a_tensor_that_is_no_leaf():
    x = randn(8, 32, grad=True) * 2
    assert set(outcomes(torch.relu_, torch.relu_, x).values()) == {"pass"}


def test_an_optimizer_that_reads_dot_grad():
    @torch.no_grad()
    def step(p, lr=0.01):
        p.data.sub_(p.grad * lr)

    p = nn.Parameter(torch.randn(256))
    p.grad, before = torch.randn(256), p.detach().clone()
    assert outcomes(step, step, p) == {"out:p": "pass"}
    assert outcomes(lambda p: step(p, 0.0101), step, p) == {"out:p": "wrong_logic"}
    assert torch.equal(p, before)


def test_parameters_and_buffers_are_judged_and_left_as_they_were():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32))
    other, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    other[1].momentum = 0.11
    found = outcomes(other, model, torch.randn(64, 16))
    assert {name for name, outcome in found.items() if outcome != "pass"} == {
        "out:1.running_mean",
        "out:1.running_var",
    }
    assert {"grad:0.weight", "grad:1.bias", "out:1.num_batches_tracked"} <= set(found)
    for module in (model, other):
        assert all(torch.equal(x, before[name]) for name, x in module.state_dict().items())
        assert all(p.grad is None for p in module.parameters())


def test_modules_are_found_in_closures_and_get_the_same_weights():
    model, x = nn.Linear(32, 32, dtype=BF16), randn(16, 32)
    passing = dict.fromkeys(("out", "grad:weight", "grad:bias"), "pass")
    assert (
        outcomes(lambda x: functional.linear(x, model.weight, model.bias), model.forward, x)
        == passing
    )
    assert outcomes(nn.Linear(32, 32, dtype=BF16), model, x) == passing


def test_a_gradient_that_cannot_be_checked_is_named():
    model, x = nn.Linear(32, 32, bias=False, dtype=BF16), randn(16, 32)
    packed = model.weight.detach().T.clone()
    with pytest.warns(AuditWarning, match="no parameter of this name"):
        compare(lambda x: x @ packed, model, x, vary=False)
    with pytest.warns(AuditWarning, match="cut off from autograd"):
        compare(lambda x: x.detach().exp(), torch.exp, randn(32, grad=True), vary=False)


def test_a_detached_further_output_warns_unless_the_reference_detaches_it():
    def norm(x, detach=False):
        rstd = x.float().square().mean(-1, keepdim=True).rsqrt()
        return (x.float() * rstd).to(BF16), rstd.detach() if detach else rstd

    def kernel(x):
        return norm(x, detach=True)

    x = randn(16, 64, grad=True)
    assert outcomes(kernel, norm, x)["grad:x"] == "detached_output"
    assert set(outcomes(kernel, kernel, x).values()) == {"pass"}


def test_autocast():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(32, 64)
    with torch.autocast("cpu", BF16):
        rows = compare(model, model, x, vary=False)
        assert "wrong_logic" in outcomes(lambda x: model(x) * 1.03, model, x).values()
    assert {(row["dtype"], row["status"]) for row in rows} == {("bf16", "pass")}


@pytest.mark.slow
def test_control_flow_on_the_data():
    def halve_until_small(x):
        while x.abs().max() > 1:
            x = x / 2
        return x[x > 0]

    assert not failing_cases(halve_until_small, halve_until_small, randn(256, grad=True))


def test_a_custom_backward_in_the_reference_runs_in_float64():
    seen = set()

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, incoming):
            found = 2 * incoming.float() * ctx.saved_tensors[0].float()
            seen.add(found.type())
            return found

    assert set(outcomes(torch.square, Square.apply, randn(64, grad=True)).values()) == {"pass"}
    assert seen == {"torch.FloatTensor", "torch.DoubleTensor"}


def test_quantisation_survives_the_exact_run():
    def through_fp8(x, inverse=False):
        scale = x.float().abs().amax() / 448
        scaled = x.float() * (1 / scale) if inverse else x.float() / scale
        return (scaled.to(torch.float8_e4m3fn).float() * scale).to(BF16)

    x = randn(64, 256)
    assert outcomes(lambda x: through_fp8(x, True), through_fp8, x) == {"out": "pass"}
    assert outcomes(torch.clone, through_fp8, x) == {"out": "wrong_logic"}


def test_near_ties_may_go_either_way():
    def choose(x, w):
        return (x @ w).argmax(-1)

    args = randn(1024, 16), randn(16, 64)
    assert (choose(*args) != choose(*(x.float() for x in args))).any()
    for kernel in (choose, lambda x, w: choose(x.float(), w.float())):
        (row,) = compare(kernel, choose, args, vary=False)
        assert (row["status"], row["judged"]) == ("pass", 1024)
    assert outcomes(lambda x, w: choose(x, w[:, :-1]), choose, args) == {"out": "not_exact"}


def test_a_pass_that_leaves_much_unjudged_says_so():
    def softmax(x):
        return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(BF16)

    x = randn(8, 2)
    x[:6, 0] += 1000  # even float64 overflows
    with pytest.warns(AuditWarning, match="38% of its elements were not judged"):
        (row,) = compare(softmax, softmax, x, vary=False)
    assert row["unjudged"] == 6


def test_rounded_declares_what_tensor_cores_force():
    def kernel(x, w):
        return (x.float().exp().to(BF16).float() @ w.float()).to(BF16)

    args = randn(64, 256), randn(256, 64)
    assert outcomes(kernel, in_fp32(lambda x, w: x.exp() @ w), args) == {"out": "noisier"}
    assert outcomes(kernel, in_fp32(lambda x, w: ampcheck.rounded(x.exp()) @ w), args) == {
        "out": "pass"
    }


@torch.library.custom_op("ampcheck_test::hidden", mutates_args=())
def hidden(x: torch.Tensor) -> torch.Tensor:
    return x.float().exp().to(x.dtype)


def test_a_reference_may_insist_on_its_dtype():
    def only_narrow(x):
        assert x.dtype is BF16
        return x.exp()

    assert outcomes(torch.exp, only_narrow, randn(8, 8)) == {"out": "pass"}


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (nn.Dropout(0.1), "draws random numbers"),
        (lambda x: x + torch.rand_like(x), "draws random numbers"),
        (lambda x: x * random.random(), "draws random numbers"),
        (hidden, "cannot run in float64: ampcheck_test.hidden"),
        (lambda x: (x.view(torch.int16) & 0x7FFF).view(BF16), "reinterprets"),
        (lambda x: torch.tensor(x.float().numpy()).to(x.dtype), r"numpy\(\) leaves PyTorch"),
        (lambda x: x.double(), "Cast it to the dtype that the kernel returns"),
        (lambda x: x.to(torch.complex64), "complex64, which ampcheck cannot judge"),
        (lambda x: None, "returns no tensor"),
        (lambda x: x[99], r"test_compare.py:\d+: .* IndexError"),
    ],
)
def test_a_reference_that_cannot_be_trusted_is_refused(reference, words):
    with pytest.raises(ValueError, match=words):
        compare(torch.exp, reference, randn(8, 8))
    assert torch.get_default_dtype() is torch.float32


def test_wrong_calls_say_what_to_call():
    x = randn(8, 8)
    for call in (
        lambda: ampcheck.assert_accurate(x.exp(), x.float().exp()),
        lambda: ampcheck.assert_accurate(x.exp(), torch.exp, x),
        lambda: ampcheck.assert_accurate(x.exp(), lambda x: torch.exp(x), x),
        lambda: ampcheck.assert_accurate(x.exp(), lambda x: x.float().exp(), x),
        lambda: ampcheck.assert_accurate(x.relu(), nn.ReLU(), x),
        lambda: ampcheck.check(torch.exp, torch.exp),
        lambda: compare(x.exp(), x.float().exp(), x),
    ):
        with pytest.raises(ValueError, match=r"compare\(kernel, reference, args\)"):
            call()


def softmax(x):
    return x.softmax(-1)


def rms_norm(x, eps=1e-6):
    return functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)).exp()


@pytest.mark.parametrize(
    ("kernel", "reference", "cases"),
    [
        (
            in_fp32(lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
            softmax,
            {"large", "huge"},
        ),
        (opaque(lambda x: rms_norm(x, 1e-5)), rms_norm, {"small"}),
        (lambda x: torch.fmax(x, x.new_zeros(())), torch.relu, {"nan"}),
        (as_if_contiguous, torch.exp, {"transposed", "strided", "sliced", "huge_strides"}),
    ],
)
def test_variations_find_what_the_example_does_not(kernel, reference, cases):
    assert failing_cases(kernel, reference, randn(64, 256), effort=0) == cases


def test_a_kernel_that_is_right_only_on_torch_rands_values():
    assert "normal" in failing_cases(torch.clone, torch.relu, torch.rand(32, 32).half())
    assert not failing_cases(in_fp32(torch.sqrt), torch.sqrt, torch.rand(32, 32).half())


def test_so_is_one_whose_example_is_a_multiple_of_torch_rand():
    assert "normal" in failing_cases(torch.clone, torch.relu, 10 * torch.rand(32, 32).half())


def test_a_kernel_that_ignores_a_weight_of_ones():
    found = failing_cases(
        lambda x, w: x + 0 * w,
        lambda x, w: x * w.detach() + 0 * w,
        (randn(8, 32), torch.ones(32, dtype=BF16, requires_grad=True)),
    )
    assert found == {"normal"}


def test_inputs_with_a_meaning_stay_as_they_are():
    angles = torch.arange(32.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 32)
    meaningful = [
        torch.randint(32, (32,)),
        torch.rand(32, 32) > 0.5,
        torch.full((32, 32), -torch.inf).triu(1),
        torch.randn(32, 32).softmax(-1),
        torch.rand(32, 32),  # a gate, beside signed data
        torch.randn(32, 32).tril(),
        angles.cos(),
        angles.sin(),
        torch.tensor(3.0),
    ]
    calls = []

    def kernel(x, *others):
        calls.append(x)
        assert all(map(torch.equal, others, meaningful))
        return x.clone()

    compare(kernel, lambda x, *_: x.clone(), (randn(32, 32), *meaningful))
    assert len({str(x.tolist()) for x in calls}) > 10


def test_a_kernel_may_refuse_a_layout():
    def kernel(x):
        assert x.is_contiguous()
        return x.exp()

    with pytest.warns(AuditWarning, match="refused_input"):
        compare(kernel, torch.exp, randn(16, 16))


def test_what_is_printed_repeats_a_failure_of_a_closure():
    eps = 1e-5
    kernel = opaque(lambda x: rms_norm(x, eps))
    given = {"kernel": kernel, "reference": rms_norm, "args": (randn(64, 256),)}
    with pytest.raises(AuditError) as first:
        compare(**given, seed=3)
    line = re.search(r"ampcheck\.compare\(.*", str(first.value))[0]
    with pytest.raises(AuditError) as again:
        eval(line, {"ampcheck": ampcheck, **given})
    assert again.value.results == [row for row in first.value.results if row["case"] == "small"]


@pytest.mark.slow
def test_weights_and_state_that_start_as_constants_get_other_values():
    def norm(x, weight):
        return rms_norm(x) * weight

    x = randn(16, 64)
    ones = torch.ones(64, dtype=BF16)
    assert failing_cases(lambda x, w: rms_norm(x), norm, (x, ones)) == {"normal"}

    def decayed(grad, state, beta=0.9):
        return (beta * state.float() + grad.float().square()).sqrt().to(BF16)

    args = x, torch.zeros_like(x)
    assert failing_cases(lambda *xs: decayed(*xs, 0.5), decayed, args) == {"normal"}


@pytest.mark.slow
def test_each_argument_gets_large_values():
    def kernel(up, gate):
        e = (2 * gate).exp()
        return up * (e - 1) / (e + 1)

    reference = in_fp32(lambda up, gate: up * gate.tanh())
    assert failing_cases(in_fp32(kernel), reference, (randn(64, 64), randn(64, 64))) == {"large_2"}


def test_layouts_are_tried_even_where_the_reference_is_partly_unsound():
    def absorbed(x, mask):
        return (x + mask) - mask

    x, mask = randn(32, 32), torch.zeros(32, 1, dtype=BF16)
    mask[:2] = -1e4
    rows = rows_of(
        lambda x, mask: absorbed(x.as_strided(x.shape, (32, 1)), mask),
        absorbed,
        (x, mask),
        vary=True,
    )
    assert {"transposed", "strided"} <= {row["case"] for row in rows if row["status"] == "fail"}
    with pytest.raises(ValueError, match="over 5% off in the case 'normal'"):
        compare(absorbed, absorbed, (x, mask), vary="normal")


def test_inference_mode():
    with torch.inference_mode():
        model, x = nn.Linear(32, 32, dtype=BF16), randn(16, 32)
        assert outcomes(model, model, x) == dict.fromkeys(
            ("out", "grad:weight", "grad:bias"), "pass"
        )
        assert outcomes(torch.relu_, torch.relu, x) == {"out": "input_modified"}


def test_a_recurrent_layer_may_round_its_state():
    model = nn.LSTM(32, 32, dtype=BF16).requires_grad_(False)
    assert set(outcomes(model, model, randn(24, 8, 32)).values()) == {"pass"}


def test_the_example_heads_a_fault_that_it_shows():
    with pytest.raises(AuditError, match=r"wrong_logic in \w+/example/"):
        compare(lambda x: x.exp() * 1.1, torch.exp, randn(32, 32))


class InOut(nn.Module):
    """A linear layer that stores its weight as [in, out], or packed with its bias."""

    def __init__(self, weight, bias, factor=1):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.detach().clone()), bias
        self.factor = factor

    def forward(self, x):
        weight, bias = self.weight[:3], self.weight[3] if self.bias is None else self.bias
        return (x @ weight + bias) * self.factor


def test_a_transposed_weight_is_paired():
    model, x = nn.Linear(3, 2), torch.randn(16, 3)
    passing = dict.fromkeys(("out", "grad:weight", "grad:bias"), "pass")
    assert outcomes(InOut(model.weight.T, model.bias), model, x) == passing
    assert outcomes(InOut(model.weight.T, model.bias, 1.1), model, x)["out"] == "wrong_logic"


def test_packed_or_derived_weights_are_judged_by_the_results():
    model, x = nn.Linear(3, 2), torch.randn(16, 3)
    packed = torch.cat([model.weight.T, model.bias[None]])
    unchecked = dict.fromkeys(("grad:weight", "grad:bias"), "no_counterpart")
    assert outcomes(InOut(packed, None), model, x) == {"out": "pass"} | unchecked
    assert outcomes(InOut(2 * packed, None, 0.5), model, x) == {"out": "pass"} | unchecked
    assert outcomes(InOut(packed, None, 1.1), model, x) == {"out": "wrong_logic"} | unchecked
    assert outcomes(lambda x: x[:, :2].clone(), model, x)["out"] == "wrong_logic"


def test_unrelated_weights_are_refused():
    model, x, bare = nn.Linear(3, 2), torch.randn(16, 3), torch.randn(3, 2)
    for kernel in (InOut(bare, model.bias), lambda x: x @ bare):
        with pytest.raises(ValueError, match=r"the reference's weight\b.* Copy"):
            compare(kernel, model, x, vary=False)
    # In bf16, a large tensor has nearly every value that another one has.
    model, bare = nn.Linear(256, 256, dtype=BF16), nn.Linear(256, 256, dtype=BF16).weight.T
    with pytest.raises(ValueError, match="so do the weights"):
        compare(lambda x: x @ bare, model, randn(2, 256), vary=False)


def test_a_transposed_buffer_may_change_in_place():
    class Decay(nn.Module):
        def __init__(self, state):
            super().__init__()
            self.register_buffer("state", state)

        def forward(self, x):
            return x * self.state.mul_(0.5).amax()

    state = torch.randn(3, 2)
    found = outcomes(Decay(state.T.contiguous()), Decay(state), torch.randn(8))
    assert found == {"out": "pass", "out:state": "pass"}


@pytest.mark.slow
def test_a_backward_may_work_in_place():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, incoming: incoming.contiguous().mul_(3))

    given = Triple.apply, lambda x: x * 3, randn(8, 16, grad=True)
    assert outcomes(*given)["grad:x"] == "input_modified"
    compare(*given, strict=True, may_overwrite="cotangents")


def test_may_overwrite():
    def kernel(x, others, factor=1):
        y = x + others[0] * factor
        x.zero_(), others[0].zero_()
        return y

    def reference(a, rest):
        return a + rest[0]

    args = randn(64), [randn(64)]
    for names in (("a", "rest.0"), ("a", "rest"), ("x", "others")):
        assert outcomes(kernel, reference, args, may_overwrite=names) == {"out": "pass"}
    assert outcomes(kernel, reference, args, may_overwrite="rest") == {"out": "input_modified"}
    with pytest.raises(AuditError, match=r"(?s)changed a\b.*may_overwrite"):
        compare(kernel, reference, args, vary=False)
    with pytest.raises(AuditError, match=r"may_overwrite=\['a', 'rest'\], vary"):
        compare(
            lambda *xs: kernel(*xs, 2), reference, args, vary=False, may_overwrite=["a", "rest"]
        )
    with pytest.raises(ValueError, match=r"may_overwrite: unknown .* Did you mean 'cotangents'"):
        compare(kernel, reference, args, may_overwrite="cotangent")
