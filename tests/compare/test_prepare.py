"""`ampcheck.prepare` gives what `compare` gives, whatever the kernels before have done."""

import copy
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from comparing import in_fp32, randn, rows_of
from torch import nn

from ampcheck import AuditError, _memo, prepare
from ampcheck._oracle.pytorch.runs import Problem

GAIN = 2.0
HERE = sys.modules[__name__]


def rows(judge, kernel):
    try:
        return judge(kernel)
    except AuditError as error:
        return error.results


def fails(found):
    return any(row["status"] == "fail" for row in found)


def softmax(x):
    return torch.softmax(x, -1)


def without_tail(x):
    """Right on the example, and wrong where 8 does not divide the width."""
    whole = max(x.shape[-1] // 8 * 8, 1)
    e = (x.float() - x.amax(-1, keepdim=True)).exp()
    return (e / e[..., :whole].sum(-1, keepdim=True)).to(x.dtype)


def slightly_off(x):
    return (softmax(x.float()) * 1.0005).to(x.dtype)


@pytest.mark.slow
def test_each_verdict_is_that_of_compare_in_either_order():
    torch.manual_seed(0)
    x, options = randn(3, 16), {"effort": 0.1, "vary": True}
    kernels = [without_tail, slightly_off, in_fp32(softmax)]
    alone = {kernel: rows_of(kernel, softmax, [x], **options) for kernel in kernels}
    assert any("=" in row["case"] and row["status"] == "fail" for row in alone[without_tail])
    assert alone[slightly_off][0]["reason"] == "wrong_logic"
    assert not fails(alone[kernels[-1]])
    for order in (kernels, kernels[::-1]):
        judge = prepare(softmax, [x], strict=True, **options)
        assert {kernel: rows(judge, kernel) for kernel in order} == alone


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.shift = nn.Linear(8, 8), 0.5

    def forward(self, x, power=2):
        return torch.tanh(self.dense(x) + self.shift).sin() ** power * GAIN


@pytest.mark.slow
def test_a_second_kernel_costs_hardly_a_run_of_the_reference():
    calls = []

    class Counted(Gated):
        def forward(self, x, power=2):
            calls.append(1)
            return super().forward(x, power)

    torch.manual_seed(0)
    reference, x, kernel = Counted(), torch.randn(3, 8, requires_grad=True), Gated()
    kernel.load_state_dict(reference.state_dict())
    judge = prepare(reference, [x], strict=True, effort=0.1)
    first = rows(judge, kernel)
    assert len(calls) > 50
    calls.clear()
    assert rows(judge, copy.deepcopy(kernel)) == first
    assert len(calls) == 2  # each of its two numbers is watched, for what it is compared with
    assert {row["tensor"] for row in first} >= {"out", "grad:x", "grad:dense.weight"}


def test_the_twins_of_an_earlier_kernel_do_not_make_the_reference_unsound(monkeypatch):
    """Only a kernel that seems to fail asks for further twins. Here those overflow."""

    def twin(problem, seed, *rest):
        found = real(problem, seed, *rest)
        found.tensors["out"][0, 0] *= np.inf if seed else 1
        return found

    real = Problem.twin
    monkeypatch.setattr(Problem, "twin", twin)
    torch.manual_seed(0)
    x, sound = randn(4, 64), in_fp32(softmax)
    judge = prepare(softmax, [x], strict=True, vary="normal")
    with pytest.raises(ValueError, match="overflows"):
        judge(lambda x: sound(x) * 1.25)
    assert rows(judge, sound) == rows_of(sound, softmax, [x], vary="normal")


def zeros(x, *_, **__):
    return x * 0


# Each finds its target by no way that ampcheck follows, and makes the reference's result zero.
VANDALS = {
    "weights": lambda found: [x.data.zero_() for x in (*found["model"].parameters(), found["x"])],
    "attribute": lambda found: setattr(found["model"], "forward", zeros),
    "hook": lambda found: found["model"].register_forward_hook(lambda *seen: seen[-1] * 0),
    "global": lambda _: setattr(HERE, "GAIN", 0.0),
    "class": lambda _: setattr(Gated, "forward", lambda _, x, power=2: x * 0),
    "function": lambda _: setattr(torch, "tanh", zeros),
    "method": lambda _: setattr(torch.Tensor, "sin", zeros),
    "every_hook": lambda _: nn.modules.module.register_module_forward_hook(lambda *x: x[-1] * 0),
    "flags": lambda _: [torch.set_grad_enabled(False), torch.set_autocast_enabled("cpu", True)],
}


@pytest.mark.parametrize("name", VANDALS)
def test_a_kernel_cannot_change_what_it_or_a_later_one_is_judged_by(name, monkeypatch):
    def vandal(x, power=2):
        eval("VANDALS[NAME](FOUND)")
        return x * 0

    def sound(x, power=2):
        return torch.tanh(model.dense(x) + model.shift).sin() ** power * 2

    torch.manual_seed(0)
    model, x = Gated(), torch.randn(3, 8, requires_grad=True)
    monkeypatch.setattr(HERE, "FOUND", {"model": model, "x": x}, raising=False)
    monkeypatch.setattr(HERE, "NAME", name, raising=False)
    before, alone = model(x), rows_of(sound, model, [x])
    judge = prepare(model, [x], strict=True, vary=False)
    assert rows(judge, vandal)[0]["status"] == "fail"
    assert rows(judge, sound) == alone
    assert rows(judge, zeros)[0]["status"] == "fail"
    assert torch.equal(model(x), before)
    assert model(x).requires_grad


def test_what_a_kernels_file_patches_holds_for_the_kernel_alone(monkeypatch):
    x = torch.randn(3, 8, requires_grad=True)
    judge = prepare(softmax, [x], strict=True, vary=False)
    monkeypatch.setattr(torch, "softmax", zeros)
    assert fails(rows(judge, lambda x: torch.softmax(x, -1)))
    with torch.no_grad():
        found = judge(lambda x: x.softmax(-1))
    assert [row["tensor"] for row in found] == ["out", "grad:x"]
    assert torch.softmax is zeros


def test_a_kernel_keeps_its_own_patch_from_call_to_call():
    def kernel(x):
        if not patched:
            patched.append(setattr(torch, "tanh", torch.sin))
        return torch.tanh(x)

    patched, real = [], torch.tanh
    assert not fails(prepare(torch.sin, [torch.randn(8)], vary=False)(kernel))
    assert torch.tanh is real


def test_the_example_is_that_of_prepare_and_the_callers_stays_theirs():
    x = torch.tensor([-1.0, 2, -3, 4])
    judge = prepare(torch.relu, x, vary=False, strict=True)
    x.abs_()
    assert rows(judge, torch.clone)[0]["max_abs"] == 3
    assert x.tolist() == [1, 2, 3, 4]


def test_a_reference_that_was_made_into_the_kernel_is_refused():
    model = Gated()
    judge = prepare(model, [torch.randn(3, 8)], vary=False)
    model.dense = nn.Identity()
    with pytest.raises(ValueError, match="changed since `prepare`"):
        judge(model)
    assert isinstance(model.dense, nn.Identity)


@pytest.mark.slow
def test_the_compilers_own_patches_stay():
    judge = prepare(torch.sin, [torch.randn(8)], vary=False)
    kernel = lambda x: torch.compile(torch.sin, backend="eager")(x)  # noqa: E731
    assert not fails(judge(kernel))
    assert nn.Module.__init__.__globals__["__name__"].startswith("torch._dynamo")


def test_no_kernel_is_kept_alive():
    model = Gated()
    judge, kernel = prepare(model, [torch.randn(3, 8)], vary=False), copy.deepcopy(model)
    judge(kernel)
    weight = weakref.ref(kernel.dense.weight)
    del kernel
    gc.collect()
    assert weight() is None


def test_what_does_not_fit_in_memory_is_run_again(monkeypatch):
    def reference(x):
        calls.append(1)
        return x.sin()

    monkeypatch.setattr(_memo, "_MOST_ELEMENTS", 1000)
    calls = []
    judge = prepare(reference, [torch.randn(1000)], vary=False)
    first, once = judge(torch.sin), len(calls)
    assert judge(torch.sin) == first
    assert len(calls) >= once + 2  # in its own types, and in float64


@pytest.mark.parametrize(
    ("reference", "options", "said"),
    [
        (torch.ones(2), {}, "must be a function or a module"),
        (torch.sin, {"effort": -1}, "`effort` must be"),
        (torch.sin, {"max_elements": 4}, "over the limit"),
    ],
)
def test_a_mistake_is_refused_at_once(reference, options, said):
    with pytest.raises(ValueError, match=said):
        prepare(reference, [torch.randn(8)], **options)
