"""A reference's runs do only the work that is needed. That changes no bit of them."""

import dataclasses
import gc
import weakref

import pytest
import torch

from ampcheck import AuditError, compare
from ampcheck._oracle.pytorch import calls, runs, twin
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._torch.exact import ExactMode

pytestmark = pytest.mark.filterwarnings("ignore::ampcheck.AuditWarning")


def scan(q, k, v):
    """It slices and widens 16-bit tensors, writes in place, and adds up outer products."""
    state, out = torch.zeros(8, 8), torch.zeros(v.shape)
    for at in range(len(q)):
        state = 0.9 * state + k[at].float()[:, None] * v[at].float()[None]
        out[at] = (q[at].sigmoid()[:, None] * state).sum(0)
    return out.to(q.dtype), state


def rows(kernel, dtype):
    torch.manual_seed(0)
    args = [torch.randn(6, 8).to(dtype).requires_grad_() for _ in range(3)]
    try:
        return list(compare(kernel, scan, args, vary=False))
    except AuditError as error:
        return list(error.results)


def recorded(monkeypatch, method):
    """A list that gets the bits of each such run's tensors."""
    found, real = [], getattr(runs.Problem, method)

    def run(*args):
        values = real(*args)
        found.append({name: x.tobytes() for name, x in values.tensors.items()})
        return values

    monkeypatch.setattr(runs.Problem, method, run)
    return found


def with_narrow_state(q, k, v):
    out, state = scan(q, k, v)
    return out, state + (state.half().float() - state).detach()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_twins_that_pass_over_plain_ops_have_the_same_bits(dtype, monkeypatch):
    twins, traits = recorded(monkeypatch, "twin"), twin._traits
    quick = rows(with_narrow_state, dtype)
    assert len({each["out"] for each in twins}) == 8
    monkeypatch.setattr(calls, "_signature", lambda *_: None)
    monkeypatch.setattr(twin, "_traits", lambda op: dataclasses.replace(traits(op), is_plain=False))
    monkeypatch.setattr(twin, "cast", None)
    assert rows(with_narrow_state, dtype) == quick
    assert twins[:8] == twins[8:]


@pytest.mark.parametrize("gain", [1, 1.1], ids=["right gradients", "wrong gradients"])
def test_operands_are_rounded_in_backward_only_for_a_gradient_that_needs_it(gain, monkeypatch):
    def kernel(q, k, v):
        return with_narrow_state(q, k, v + (gain - 1) * (v - v.detach()))

    made, real = recorded(monkeypatch, "exact"), TorchReference._operand_run
    quick = rows(kernel, torch.float16)
    quick_runs, made[:] = made[:], []
    monkeypatch.setattr(TorchReference, "_operand_run", lambda x, _, n: real(x, "grad:q", n))
    assert rows(kernel, torch.float16) == quick
    assert len(quick_runs) == len(made)
    spared = sum(len(own) < len(whole) for own, whole in zip(quick_runs, made, strict=True))
    assert (spared == 4) == (gain == 1)


def test_an_exact_run_is_freed_without_the_garbage_collector(monkeypatch):
    modes, real = [], ExactMode.entered
    monkeypatch.setattr(ExactMode, "entered", lambda x: modes.append(weakref.ref(x)) or real(x))
    gc.disable()
    try:
        rows(scan, torch.float16)
        assert [each() for each in modes] == [None, None]
    finally:
        gc.enable()
