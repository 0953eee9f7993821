"""A kernel that can reach the reference's weights is judged by those that it uses."""

import copy

import pytest
import torch
from comparing import outcomes
from torch import nn
from torch.nn import functional

import ampcheck

PASSES = dict.fromkeys(("out", "grad:weight", "grad:bias"), "pass")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def norms():
    reference = nn.LayerNorm(32)
    nn.init.normal_(reference.weight)
    return reference, copy.deepcopy(reference)


def on_other_weights(kernel, reference):
    return outcomes(kernel, reference, (torch.randn(8, 32),), vary="normal")


def norm(x, weight, bias, eps=1e-5):
    return functional.layer_norm(x, (32,), weight, bias, eps)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, own, ref: norm(x, own.weight, own.bias, ref.eps),
        lambda x, own, ref: own(x.to(ref.weight.dtype).view(-1, ref.weight.shape[0])),
        lambda x, own, ref: norm(x, ref.weight, ref.bias, own.eps),
        lambda x, own, ref: norm(x, own.weight, ref.bias),
    ],
)
def test_either_copy_may_be_used(norms, forward):
    reference, own = norms
    assert on_other_weights(lambda x: forward(x, own, reference), reference) == PASSES


def test_a_forward_that_never_runs(norms):
    reference, _ = norms

    class Parent(nn.LayerNorm):
        def forward(self, x):
            return reference(x)

    class Kernel(Parent):
        def forward(self, x):
            return norm(x, self.weight, self.bias)

    (kernel := Kernel(32)).load_state_dict(reference.state_dict())
    assert on_other_weights(kernel, reference) == PASSES


@pytest.mark.parametrize(
    ("forward", "wrong"),
    [
        (lambda x, own, ref: (own(x) + ref(x)) / 2, "grad:weight"),
        (lambda x, own, ref: norm(x, own.weight, None, ref.eps), "out"),
        (lambda x, own, ref: norm(x, own.weight.detach(), own.bias, ref.eps), "grad:weight"),
        (lambda x, own, ref: norm(x, own.weight, own.bias, 1000 * ref.eps), "out"),
    ],
)
def test_a_wrong_use_of_them_fails(norms, forward, wrong):
    reference, own = norms
    args = lambda x: forward(x, own, reference), reference, (torch.randn(8, 32),)
    with pytest.raises(ampcheck.AuditError) as raised:
        ampcheck.compare(*args, vary="normal")
    assert {row["tensor"]: row["status"] for row in raised.value.results}[wrong] == "fail"


def test_a_weight_that_is_neither_copied_nor_used_still_fails(norms):
    reference, own = norms
    weight = own.weight
    found = on_other_weights(lambda x: norm(x, weight, None, reference.eps), reference)
    assert found["grad:bias"] not in ("pass", "no_counterpart")


def test_packed_weights_get_the_rows_that_they_get_without_the_reference(norms):
    reference, own = norms
    packed = nn.Parameter(torch.stack([own.weight, own.bias]).detach())
    expected = {"out": "pass", "grad:weight": "no_counterpart", "grad:bias": "no_counterpart"}
    x = torch.randn(8, 32)
    assert outcomes(lambda x: norm(x, *packed, reference.eps), reference, (x,)) == expected


def test_own_statistics_are_judged_and_left_as_they_were():
    own = copy.deepcopy(reference := nn.BatchNorm1d(32))
    found = on_other_weights(lambda x: own(x.view(-1, reference.num_features)), reference)
    assert (set(found.values()), "out:running_var" in found) == ({"pass"}, True)
    assert (own.num_batches_tracked, own.running_mean.any()) == (0, False)


@pytest.mark.needs("triton")
@pytest.mark.parametrize("uses_own", [True, False])
def test_a_triton_launch_counts_as_a_use(norms, uses_own):
    import triton
    import triton.language as tl

    @triton.jit
    def scale(x, weight, out, n):
        at = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + at, tl.load(x + at) * tl.load(weight + at % n))

    reference, own = (each.requires_grad_(False) for each in norms)

    def kernel(x):
        weight = (own if uses_own else reference).weight
        scale[(1,)](x, weight, out := torch.empty_like(x), 32)
        return out + own.bias

    found = on_other_weights(kernel, lambda x: x * reference.weight + reference.bias)
    assert found == {"out": "pass"}
