"""What is counted, merged and stored, and that the model does not notice."""

import gc
import importlib.util
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ampcheck._formats import widen
from ampcheck._script.watched import EndScript
from ampcheck._spec.generate import make_inputs

pytestmark = pytest.mark.needs("torch")
if importlib.util.find_spec("torch"):
    import torch
    from torch import nn
    from torch.nn import functional as F
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.checkpoint import checkpoint


def model():
    """A convolutional stem and a transformer layer."""
    torch.manual_seed(0)
    stem = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)]
    encoder = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    return nn.Sequential(*stem, nn.Flatten(2), nn.Dropout(0.2), encoder)


def by_op(found):
    return {check.spec.op: check.case for check in found.checks}


@pytest.mark.slow
def test_results_and_random_streams_are_those_without_capture(capturing):
    def train():
        net, seen = model(), []
        optimizer = torch.optim.AdamW(net.parameters())
        for reentrant in (False, True):
            images = torch.randn(2, 3, 10, 10, requires_grad=True)
            with torch.autocast("cpu"):
                out = checkpoint(net, images, use_reentrant=reentrant)
            out.square().mean().backward()
            optimizer.step()
        seen.append(F.alpha_dropout(images, training=True))  # its replay draws too
        with torch.no_grad():
            seen.append(net.eval()(images))
        with torch.inference_mode():
            seen.append(net.bfloat16()(images.bfloat16()))
        return [*seen, images.grad, *net.state_dict().values(), torch.get_rng_state()]

    expected = train()
    with capturing() as found:
        got = train()
    assert all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))
    assert found.record.notes == found.record.gaps == set()
    assert found.record.optimizer_calls > 0
    # In evaluation the layer keeps its fused kernel, as it does without capture.
    fused = [each for each in found.record.entries if each.expression]
    assert [(each.op, each.calls) for each in fused] == [
        ("torch._transformer_encoder_layer_fwd", 1)
    ] * 2
    assert dict(found.record.missed) == {("alpha_dropout", "it draws random numbers"): 1}


def test_the_count_agrees_with_the_dispatchers(capturing):
    kernels = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            first = out[0] if isinstance(out, tuple) else out
            moves = function.overloadpacket.__name__ in ("clone", "_unsafe_view", "empty")
            if first.is_floating_point() and not (function.is_view or moves):
                kernels.append(function)
            return out

    net, images = model().bfloat16(), torch.randn(1, 3, 10, 10).bfloat16()
    net[5] = nn.Dropout(inplace=True).eval()  # in training, dropout is one call, and three kernels
    with Counting():
        net(images)
    with capturing() as found:
        net(images)
    assert found.record.calls == len(kernels) > 10
    assert not found.record.missed


def test_repeated_calls_are_merged_with_their_modules(capturing):
    net = nn.ModuleDict({"None": nn.Linear(4, 4), "<<: [b]\n\x1b": nn.Linear(4, 4)})
    net.forward = lambda x: [layer(x) for layer in net.values()]
    with capturing() as merged:
        for _ in range(3):
            net(torch.randn(2, 4))
    (case,) = merged.cases
    assert (case.name, case.origin.calls) == ("None", 6)
    assert case.origin.modules == ("None", "<<: [b]\\n\\x1b")
    with capturing(per_module=True) as apart:
        net(torch.randn(2, 4))
    assert [case.name for case in apart.cases] == list(case.origin.modules)


@pytest.mark.parametrize(
    ("second", "cases", "covered"),
    [
        (lambda x: x.clone(), 1, 2),
        (lambda x: x.flip(0), 1, 1),  # the same extremes
        (lambda x: x * 2, 1, 1),
        (lambda x: x / 800, 2, 2),
        (lambda x: x * 800, 2, 2),
        (lambda x: x * 0, 2, 2),
    ],
)
@pytest.mark.parametrize("call", [lambda x: x.sin(), lambda x: x.sin_(), lambda x: x.roll(1)])
def test_a_call_is_covered_only_by_its_own_values(capturing, call, second, cases, covered):
    x = torch.linspace(-1, 3, 20).half()
    other = second(x)
    with capturing() as found:
        call(x), call(other)
    record = found.record
    assert (len(found.cases), record.calls, record.covered) == (cases, 2, covered)
    assert record.not_kept.total() == 2 - covered


def test_nor_by_other_indices_another_cotangent_or_statistics(capturing):
    table, x = torch.randn(9, 4), torch.randn(20, requires_grad=True)
    with capturing() as indexed:
        F.embedding(torch.tensor([1, 2]), table), F.embedding(torch.tensor([2, 1]), table)
    with capturing() as trained:
        x.sin().backward(torch.ones(20)), x.sin().backward(torch.zeros(20))
    with capturing(tensor_bytes=0) as drawn:
        table.exp(), table.exp()
    counts = [(each.record.covered, each.record.calls) for each in (indexed, trained, drawn)]
    assert counts == [(1, 2), (1, 2), (0, 2)]


def test_the_scripts_threads_are_recorded(capturing):
    x = torch.randn(20)
    with capturing() as found, ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda _: x.sin(), range(8)))
    assert [(each.op, each.calls) for each in found.record.entries] == [("sin", 8)]
    assert all(torch.equal(each, x.sin()) for each in got)


def test_only_the_gradients_that_the_model_computes_are_audited(capturing):
    x, weight, bias = torch.randn(3, 4), *nn.Linear(4, 4).parameters()
    with capturing() as found:
        hidden = F.linear(x, weight, bias)
        hidden.cos()  # no backward reaches it
        with torch.no_grad():
            hidden.exp()
        torch.autograd.grad(hidden.sin().sum(), [bias])
    gradients = {op: case.gradients for op, case in by_op(found).items()}
    assert gradients == {"linear": ("bias",), "cos": (), "exp": (), "sin": ("x",), "sum": ("x",)}


def test_after_a_warm_up_the_cotangent_is_marked_as_not_the_calls_own(capturing):
    x = torch.randn(20, requires_grad=True)
    with capturing() as found:
        x.sin()
        x.sin().backward(torch.randn(20))
    (case,) = found.cases
    assert (case.gradients, case.origin.statistics) == (("x",), ("cotangent",))


def test_an_op_with_several_references_keeps_its_cases_apart(capturing):
    x = torch.randn(20, requires_grad=True)
    with capturing(tensor_bytes=0) as found:
        for shift in (1, 2, 1):
            x.roll(shift).backward(torch.full((20,), 3.0))
    assert [(c.spec.op, c.case.origin.calls) for c in found.checks] == [
        ("torch.roll", 2),
        ("torch.roll", 1),
    ]
    assert len({case.name for case in found.cases}) == 2
    assert {case.origin.statistics for case in found.cases} == {("x0", "cotangent")}
    assert {case.cotangent.normal for case in found.cases} == {(0, 3)}


def drawn(check):
    return {name: widen(x) for name, x in make_inputs(check.case, check.format, 0).items()}


def test_statistics_keep_range_zeros_and_masks(capturing):
    torch.manual_seed(0)
    x = torch.randn(300, 300).relu()
    x[0, 0], x[0, 1] = 900, math.nan
    mask = torch.zeros(300, 300).masked_fill(torch.ones(300, 300).tril() == 0, -math.inf)
    with capturing(tensor_bytes=0) as found:
        x + mask
    (check,) = found.checks
    assert (check.case.origin.statistics, found.record.files) == (("x", "y"), {})
    ours, our_mask = drawn(check).values()
    assert (np.nanmin(ours), np.nanmax(ours), np.isnan(ours).sum()) == (0, 900, 1)
    assert (ours == 0).mean() == pytest.approx(0.5, abs=0.03)
    assert np.nanmean(ours) == pytest.approx(x.nanmean().item(), rel=0.03)
    assert len(np.unique(ours)) > 5000
    assert set(np.unique(our_mask)) == {0, -math.inf}
    assert (our_mask == 0).mean() == pytest.approx(0.5, abs=0.03)


def test_the_disk_cap_holds_and_indices_stay_valid(capturing):
    x, target = torch.randn(400, 9), torch.tensor([3, 8, -100, 5] * 100)
    with capturing(disk_bytes=1000) as found:
        x[:20].exp()
        F.cross_entropy(x, target)
        F.embedding(target.abs(), x)
    assert 0 < sum(path.stat().st_size for path in found.folder.rglob("*.npy")) <= 1000
    loss, embedding, exp = found.checks
    assert (exp.case.origin.statistics, loss.case.origin.statistics) == ((), ("x", "target"))
    assert set(drawn(loss)["target"]) == {3, 8, -100, 5}
    assert set(drawn(embedding)["index"]) <= set(range(3, 101))


def test_a_call_too_large_to_audit_is_listed_and_spoils_no_spec(capturing):
    with capturing(max_elements=100) as found:
        torch.ones(20, 1) * torch.ones(20), torch.ones(20) * 2
    assert len(found.cases) == 1
    assert "--max-elements" in next(iter(found.record.missed))[1]


def test_a_long_loop_keeps_no_tensors_and_few_cases(capturing, monkeypatch):
    monkeypatch.setattr("ampcheck._capture.recorder.CASES_PER_OP", 5)
    weight, inputs = torch.ones(20, requires_grad=True), []
    gc.disable()  # nothing may wait for the collector either
    try:
        with capturing() as found:
            for step in range(30):
                x = torch.randn(20)
                inputs.append(weakref.ref(x))
                (x * weight + step).sin_()
        assert sum(each() is not None for each in inputs) == 1
    finally:
        gc.enable()
    assert dict(found.record.missed) == {("add", "over 5 different calls of this op"): 25}


def test_max_calls_waits_for_the_backward_and_then_ends_the_script(capturing):
    x, steps = torch.randn(20, requires_grad=True), []

    def train():
        for step in range(5):
            x.sin().cos().exp().sum().backward()
            steps.append(step)

    with capturing(max_calls=2) as found, pytest.raises(EndScript):
        train()
    assert steps == [0]
    assert {op: case.gradients for op, case in by_op(found).items()} == {
        "sin": ("x",),
        "cos": ("x",),
    }
    with capturing(max_calls=2, keep_running=True) as found:
        train()
    assert (len(steps), found.record.calls) == (6, 2)


@pytest.mark.parametrize("part", ["translate", "replayed", "Call.computed", "will_run"])
def test_a_fault_of_ours_is_reported_and_does_not_reach_the_script(capturing, monkeypatch, part):
    monkeypatch.setattr(f"ampcheck._capture.recorder.{part}", lambda *_: 1 / 0)
    x = torch.zeros(3, requires_grad=True)
    with capturing() as found:
        x.sin().backward(torch.ones(3))
    assert x.grad.tolist() == [1, 1, 1]
    assert "ZeroDivisionError" in str([found.record.missed, found.record.gaps])


def test_the_scripts_own_errors_pass_through(capturing):
    with capturing() as found, pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(2) + torch.ones(3)
    assert found.record.calls == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.slow
def test_compiled_and_scripted_layers_still_work(capturing):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(1, 3, 8)
    expected = layer(x, x, x)
    with capturing() as found:
        for each in torch.compile(layer, backend="eager", fullgraph=True), torch.jit.script(layer):
            torch.testing.assert_close(each(x, x, x), expected)
    assert "TORCH_COMPILE_DISABLE=1" in str(found.record.gaps)
    assert "PYTORCH_JIT=0" in str(found.record.gaps)
