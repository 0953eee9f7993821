"""The screen is a shortcut, and the floor follows the example."""

from dataclasses import replace

import pytest
import torch
from reported import Call, bugs_in, randn
from score import failing, judged

from ampcheck._audit import check
from ampcheck._compare.searching import Searcher


def statuses(rows):
    return {(row["case"], row["tensor"]): (row["status"], row["reason"]) for row in rows}


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


def off_at_one_length(error):
    """Wrong where no fixed case looks: all elements by a factor, or one row, or one element."""

    def kernel(x):
        found = x.float().softmax(-1)
        return (found * (1 + error(found)) if x.shape[1] == 17 else found).to(x.dtype)

    return kernel


def in_one(index):
    return lambda size: lambda y: size * torch.zeros_like(y).index_put(index, torch.ones(()))


ERRORS = {
    "all": lambda size: lambda y: size,
    "noise": lambda size: lambda y: size * torch.arange(y.numel()).view_as(y).sin(),
    "row": in_one((torch.tensor(0),)),
    "element": in_one((torch.tensor(0), torch.tensor(0))),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ERRORS)
def test_the_screen_passes_nothing_that_twins_would_flag(monkeypatch, dtype, kind):
    def with_its_run(self, name, made, *rest):  # as a search does, and a replay does not
        found = plain(self, name, made, *rest)
        return replace(found, case=replace(found.case, forward=made.trace.run, checks_logic=False))

    screened, plain, passed, flagged = check.screened, Searcher.check, [], []
    monkeypatch.setattr(Searcher, "check", with_its_run)
    monkeypatch.setattr(check, "screened", lambda *given: passed.append(bool(screened(*given))))
    torch.manual_seed(0)
    example = Call(randn(16, 16, dtype=dtype))
    for size in (torch.finfo(dtype).eps * 2 ** (n / 2) for n in range(-5, 13)):
        kernel = off_at_one_length(ERRORS[kind](size))
        (row,) = judged(kernel, softmax, example, vary="x.shape[1]=17")[0]
        flagged.append(row["status"] != "pass")
    assert len(passed) == len(flagged)
    assert (passed[0], flagged[-1]) == (True, True)
    assert not any(map(min, passed, flagged))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["prenorm_gradient_goes_through_the_norm", "argmin_reads_past_the_row"]
)
def test_a_search_gives_the_same_rows_without_the_screen(monkeypatch, name):
    reference, faulty, _, example, _ = bugs_in("seventh_reports")[name].parts()
    found = statuses(judged(faulty, reference, example)[0])
    monkeypatch.setattr(check, "screened", lambda *_: None)
    plain = statuses(judged(faulty, reference, example)[0])
    # A kernel may be close to the exact result where the reference in its own types is not.
    assert found.keys() == plain.keys()
    differing = {(found[key], x) for key, x in plain.items() if found[key] != x}
    assert differing <= {(("pass", None), ("skipped", "reference_unsound"))}


@pytest.mark.slow
def test_a_kernel_that_rounds_once_gets_no_room_from_its_example():
    def kernel(x):
        factor = 1 + 0.02 * (x.shape[1] == 9)
        return (x.float().sum() * factor).to(x.dtype)

    torch.manual_seed(0)
    example = Call(randn(512, 8).abs())  # its sum is off by far more than a short input's is
    rows, _ = judged(kernel, lambda x: x.float().sum().to(x.dtype), example)
    assert failing(rows) == ["x.shape[0]=1,x.shape[1]=9"]


@pytest.mark.slow
def test_a_gradient_that_cancels_in_a_few_elements_is_no_fault():
    class Unit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.scale = (x.float().square().sum(-1, True) + 1e-6).rsqrt()
            ctx.y = (x * ctx.scale).to(x.dtype)
            return ctx.y.clone()

        @staticmethod
        def backward(ctx, dy):
            y, wide = ctx.y.float(), dy.float()
            return (ctx.scale * (wide - y * (wide * y).sum(-1, True))).to(dy.dtype)

    def reference(x):
        wide = x.float()
        return (wide * (wide.square().sum(-1, True) + 1e-6).rsqrt()).to(x.dtype)

    torch.manual_seed(0)
    example = Call((randn(4, 32).sign() * (1 + torch.rand(4, 32))).bfloat16().requires_grad_())
    rows, _ = judged(Unit.apply, reference, example)
    assert not failing(rows)
    assert ("x.shape[1]=1", "grad:x") in statuses(rows)
    # On small values the gradient is large, and the rounding of y is still most of it.
    rows, _ = judged(Unit.apply, reference, Call((example.args[0].detach() / 64).requires_grad_()))
    assert not [case for case in failing(rows) if "=" in case]
    assert statuses(rows)["x.shape[1]=1", "grad:x"] == ("warn", "cancellation")
