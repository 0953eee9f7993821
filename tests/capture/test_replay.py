"""A stored case must give the bits of the call that it stands for, forward and backward."""

import dataclasses
import importlib.util
import math

import pytest

from ampcheck._audit.calls import call_for
from ampcheck._audit.references import reference_for
from ampcheck._backends.registry import backend_class
from ampcheck._worker.execute import execute

pytestmark = pytest.mark.needs("torch")
if importlib.util.find_spec("torch"):
    import torch
    from torch.nn import functional as F

M, V, IMAGES, HEADS = (5, 12), (12,), (2, 12, 6, 6), (2, 3, 5, 8)


def ids(*values):
    return torch.tensor(values)


def tril():
    return torch.ones(5, 5, dtype=torch.bool).tril()


def sdpa(*inputs, **options):
    return F.scaled_dot_product_attention(*inputs, **options)


def bits(x):
    return x.detach().flatten().clone().view(torch.uint8).numpy().tobytes()


def replay(check):
    """What the torch backend returns for the stored case."""
    reference, backend = reference_for(check), backend_class("torch")("cpu")
    call = call_for(check, reference, "cpu")
    tensors = execute(backend, call).tensors
    if check.case.gradients:
        call = dataclasses.replace(call, cotangents=reference.cotangents)
        tensors |= execute(backend, call).tensors
    return {name: backend.upload(x) for name, x in tensors.items()}


# The op, the call, and the shapes of the inputs that get a gradient, in the op's order.
CALLS = [
    ("linear", lambda x, w: F.linear(x, w), (2, *M), (7, 12)),
    ("linear", lambda x, w, b: F.linear(input=x, weight=w, bias=b), (2, *M), (7, 12), (7,)),
    ("linear", lambda x, w, b: F.linear(x.transpose(0, 1), w, b), (2, *M), (7, 12), (7,)),
    ("matmul", lambda x, y: x @ y.mT, HEADS, HEADS),
    ("matmul", lambda x, y: torch.bmm(x, mat2=y), (2, *M), (2, 12, 3)),
    ("addmm", lambda b, x, y: torch.addmm(b, mat1=x, mat2=y, alpha=0.3), (3,), M, (12, 3)),
    ("baddbmm", lambda b, x, y: b.baddbmm(x, y, beta=2), (1, 5, 3), (2, *M), (2, 12, 3)),
    ("conv2d", lambda x, w: F.conv2d(x, w, stride=2, groups=2), IMAGES, (4, 6, 3, 3)),
    ("conv2d", lambda x, w: F.conv2d(x, w, padding="same", dilation=2), IMAGES, (4, 12, 3, 3)),
    ("conv2d", lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w), IMAGES, (4, 6, 1, 1)),
    ("conv1d", lambda x, w, b: F.conv1d(x, w, b, padding=1), (2, *M), (4, 5, 3), (4,)),
    ("layer_norm", lambda x: F.layer_norm(x, [6, 6]), IMAGES),
    ("layer_norm", lambda x, w: F.layer_norm(x, [12], w, eps=0.1), M, V),
    ("rms_norm", lambda x, w: F.rms_norm(x, [12], w), M, V),
    ("group_norm", lambda x: F.group_norm(x, 3), IMAGES),
    ("instance_norm", lambda x: F.instance_norm(x), IMAGES),
    ("batch_norm", lambda x, w, b: F.batch_norm(x, *running(w), w, b, True), IMAGES, V, V),
    ("batch_norm_eval", lambda x, w, b: F.batch_norm(x, *running(w), w, b), IMAGES, V, V),
    ("attention", lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.2), HEADS, HEADS, HEADS),
    ("attention", lambda *qkv: sdpa(*(x[..., :4].transpose(1, 2) for x in qkv)), *[HEADS] * 3),
    ("masked_attention", lambda *qkv: sdpa(*qkv, tril().expand(2, 1, 5, 5)), *[HEADS] * 3),
    ("attention", lambda *qkv: sdpa(*qkv, enable_gqa=True), (2, 6, 5, 8), HEADS, HEADS),
    ("masked_attention", lambda *qkv: sdpa(*qkv, tril().tril(-1)), *[HEADS] * 3),
    ("masked_attention", sdpa, HEADS, HEADS, HEADS, (3, 5, 5)),
    ("cross_entropy", lambda x: F.cross_entropy(x, ids(1, -100, 3, 0, 11)), M),
    ("cross_entropy", lambda x: F.cross_entropy(x, ids(1, 2, 3, 0, 0), ignore_index=0), M),
    ("nll_loss", lambda x: F.nll_loss(x, ids(1, 2, 3, 0, -100), reduction="sum"), M),
    ("mse_loss", lambda x, y: F.mse_loss(x, y), M, M),
    ("huber_loss", lambda x, y: F.huber_loss(x, y, delta=0.5), M, M),
    ("bce_with_logits", lambda x, y: F.binary_cross_entropy_with_logits(x, y), M, M),
    ("embedding", lambda w: F.embedding(ids(1, 4, 1), w, padding_idx=0), M),
    ("index_select", lambda x: x.index_select(1, ids(1, 4, 1)), M),
    ("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    ("avg_pool2d", lambda x: F.avg_pool2d(x, 2), IMAGES),
    ("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (1, None)), IMAGES),
    ("concat", lambda x, y: torch.cat((x, y), dim=-1), M, M),
    ("relu", lambda x: F.relu(x.clone(), inplace=True), M),
    ("hardtanh", lambda x: F.relu6(x), M),
    ("gelu", lambda x: F.gelu(x, approximate="tanh"), M),
    ("leaky_relu", lambda x: F.leaky_relu(x, 0.2), M),
    ("add", lambda x, y: x.clone().__iadd__(y.to(x)), M, V),
    ("subtract", lambda x: 1 - x, M),
    ("multiply", lambda x: 0.3 * x, M),
    ("multiply", lambda x: x * tril(), (5, 5)),
    ("multiply", lambda x: F.dropout(x, 0.3), M),
    ("divide", lambda x: x / 3, M),
    ("pow", lambda x: x**3, M),
    ("clip", lambda x: x.clamp(min=0), M),
    ("where", lambda x: x.masked_fill(tril(), -math.inf), (5, 5)),
    ("softmax", lambda x: F.softmax(x, -1, dtype=torch.float32), M),
    ("mean", lambda x: x.mean([0, 2], keepdim=True), IMAGES),
    ("var", lambda x: x.var(-1, unbiased=False), M),
    ("vector_norm", lambda x: x.norm(dim=1), M),
    ("pad", lambda x: F.pad(x, (1, 2)), M),
]


def running(like):
    return torch.full_like(like, 0.25), torch.full_like(like, 1.5)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("row", CALLS, ids=[row[0] for row in CALLS])
def test_a_case_gives_the_bits_of_its_call(capturing, row, autocast):
    op, function, *shapes = row
    torch.manual_seed(0)
    # Under autocast the activation is bf16 and the parameters are fp32.
    dtypes = [torch.bfloat16] + [torch.float32 if autocast else torch.bfloat16] * 3
    leaves = [torch.randn(s).to(d).requires_grad_() for s, d in zip(shapes, dtypes, strict=False)]
    with capturing() as found:
        with torch.autocast("cpu", enabled=autocast):
            out = function(*leaves)
        gradients = torch.autograd.grad(out, leaves, torch.randn_like(out))
    assert (dict(found.record.missed), found.record.notes) == ({}, set())
    (check,) = found.checks
    assert (check.spec.op, check.case.origin.statistics) == (op, ())
    again = replay(check)
    assert (again["out"].dtype, bits(again["out"])) == (out.dtype, bits(out))
    assert len(check.case.gradients) == len(leaves)
    for name, theirs in zip(check.case.gradients, gradients, strict=True):
        # A leaf's gradient has been through the backward of a view or a cast too.
        ours, theirs = (x[x != 0].sort().values for x in (again[f"grad:{name}"].to(theirs), theirs))
        assert bits(ours) == bits(theirs), name


# Calls with no bundled formula, and the shapes of their inputs.
OWN_REFERENCES = {
    "ceil_mode": (lambda x: F.max_pool2d(x, 4, ceil_mode=True), IMAGES),
    "alpha": (lambda x: torch.add(x, x, alpha=2), M),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGES),
    "index": (lambda x: x[..., 1::2, None, ids(1, 1)], IMAGES),
    "two_outputs": (lambda x: torch.var_mean(x, 1), M),
    "an_unused_output": (lambda x: torch.aminmax(x, dim=1).max, M),
    "with_indices": (lambda x: x.max(1).values, M),
    "saved_statistics": (lambda x: torch.native_layer_norm(x, [12], None, None, 1e-5)[0], M),
    "unbatched": (lambda x, w: F.conv2d(x, w), (12, 6, 6), IMAGES),
    "padding_idx": (lambda w: F.embedding(ids(0, 1), w, padding_idx=0), M),
    "smoothing": (lambda x: F.cross_entropy(x, ids(0, 1, 2, 3, 4), label_smoothing=0.1), M),
    "einsum": (lambda x, y: torch.einsum("ij,kj->ik", x, y), M, M),
    "list": (lambda *xs: torch.stack(xs, dim=-1), M, M, M),
    "in_place": (lambda x, y: x.clone().addcmul_(y, y, value=-0.5), M, M),
    "infinity": (lambda x: F.threshold(x, 0.5, -math.inf), M),
    "aten": (lambda x: torch.ops.aten.sinc.default(x), M),
}


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("row", OWN_REFERENCES.values(), ids=list(OWN_REFERENCES))
def test_a_call_with_no_formula_is_its_own_reference(capturing, row, autocast):
    function, *shapes = row
    torch.manual_seed(0)
    dtype = torch.float32 if autocast else torch.bfloat16
    leaves = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    with capturing() as found:
        with torch.autocast("cpu", enabled=autocast):
            outs = function(*leaves)
        outs = outs if isinstance(outs, tuple) else (outs,)
        gradients = torch.autograd.grad(outs, leaves, list(map(torch.randn_like, outs)))
    assert (dict(found.record.missed), found.record.notes) == ({}, set())
    (check,) = found.checks
    assert (check.case.origin.witness, check.case.origin.statistics) == (False, ())
    again = replay(check)
    assert set(map(bits, outs)) <= set(map(bits, again.values()))
    for name, theirs in zip(check.case.gradients, gradients, strict=True):
        assert bits(again[f"grad:{name}"].to(theirs)) == bits(theirs), name
    reference = reference_for(check)
    for name in reference.outputs:
        if again[name].is_floating_point():
            assert again[name].dtype == getattr(torch, reference.format_of(name).numpy_name), name


def test_what_a_call_writes_to_is_replayed(capturing):
    x, y, mean, var = torch.randn(M), torch.randn(M), torch.zeros(V), torch.ones(V)
    with capturing() as found, torch.inference_mode():
        x.addcmul_(y, y)
        torch.native_batch_norm(y, None, None, mean, var, True, 0.1, 1e-5)
    addcmul, norm = map(replay, found.checks)
    assert [case.op.mutates for case in found.cases] == [("x0",), ("x1", "x2")]
    assert bits(addcmul["out:x0"]) == bits(x)
    assert (bits(norm["out:x1"]), bits(norm["out:x2"])) == (bits(mean), bits(var))


def test_a_scripts_text_is_only_ever_a_literal(capturing):
    class Equation(str):
        def __repr__(self):
            return "1 / 0"

        __str__ = __repr__

    layer = torch.nn.Identity()
    layer.forward = lambda x: torch.einsum(Equation("ij->j"), x)
    net = torch.nn.ModuleDict({'"""\n1 / 0 #': layer})
    net.forward = lambda x: layer(x)
    with capturing() as found:
        net(torch.ones(M))
    assert "1 / 0" not in (found.folder / "captured_calls.py").read_text()
    assert replay(*found.checks)["out"].tolist() == [5] * 12


def dtypes_of(check):
    inputs = {name: x.dtype or check.format.name for name, x in check.case.inputs.items()}
    return " ".join([*inputs.values(), "->", check.case.out_dtypes.get("out", check.format.name)])


def test_dtypes_are_those_after_autocasts_casts(capturing):
    x, weight = torch.randn(M), torch.randn(12, 12)
    with capturing() as found, torch.autocast("cpu", torch.float16):
        half = F.linear(x, weight)
        F.layer_norm(half, [12], weight[0])
        F.mse_loss(half, x)
        half + x
    assert {check.spec.op: dtypes_of(check) for check in found.checks} == {
        "linear": "fp16 fp16 -> fp16",
        "layer_norm": "fp16 fp32 -> fp16",
        "mse_loss": "fp32 fp32 -> fp32",
        "add": "fp16 fp32 -> fp32",
    }


def test_a_view_that_is_then_changed_in_place_still_gets_its_cotangent(capturing):
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in ((2, *M), (7, 12), (7,)))
    with capturing() as found:
        out = F.linear(x, weight, bias)
        assert out._is_view()
        out[:, 1:3] *= 3
        out.relu_().backward(torch.randn_like(out))
    linear, multiply, relu = found.checks
    assert bits(replay(linear)["grad:weight"]) == bits(weight.grad)
    assert multiply.case.gradients == relu.case.gradients == ("x",)


def test_a_0d_operand_is_rounded_where_the_kernel_gets_it_rounded(capturing):
    x, third = torch.randn(100).bfloat16(), torch.tensor(1 / 3)
    assert torch.equal(x + third, x + third.bfloat16())
    assert not torch.equal(x * third, x * third.bfloat16())
    with capturing() as found:
        x + third, x * third
    assert list(map(dtypes_of, found.checks)) == ["bf16 bf16 -> bf16", "bf16 fp32 -> bf16"]


def custom_op():
    library = torch.library.Library("capture_test", "DEF")
    library.define("copy(Tensor x) -> Tensor")
    library.impl("copy", torch.clone, "CPU")
    return lambda x, _alive=library: torch.ops.capture_test.copy(x)


REFUSED = [
    (lambda x: sdpa(x, x, x, dropout_p=0.5), "draws random numbers"),
    (lambda x: F.rrelu(x, training=True), "draws random numbers"),
    (lambda x: torch.poisson(torch.ones(3), generator=torch.Generator()), "draws random numbers"),
    (lambda x: x.double().exp(), "takes torch.float64"),
    (lambda x: x.softmax(0, dtype=torch.float64), "returns torch.float64"),
    (lambda x: torch.fft.rfft(x), "returns torch.complex64"),
    (lambda x: x.nextafter(x), "defined by the dtype"),
    (lambda x: torch.full_like(x, -math.inf).nan_to_num(posinf=1), "defined by the dtype"),
    (lambda x: x.bfloat16().add_(x), "its replay gives other bits"),
    (lambda x: torch.vmap(torch.exp)(x), "torch.func"),
    (lambda x: torch.vmap(torch.sinc)(x), "torch.func"),
    (lambda x: custom_op()(x.detach()), "a custom op"),
    (lambda x: x.flatten()[[0] * 5000], "characters"),
    (
        lambda x: torch.choose_qparams_optimized(torch.ones(8), 8, 4, 0.5, 4),
        "as a reference, it cannot run in float64",
    ),
]


@pytest.mark.parametrize(("function", "reason"), REFUSED)
def test_what_cannot_be_replayed_is_listed(capturing, function, reason):
    x = torch.randn(IMAGES, requires_grad=True)
    with capturing() as found:
        function(x)
    (((_, said), calls),) = found.record.missed.items()
    assert reason in said
    assert (calls, found.record.entries, found.record.files) == (1, [], {})


@pytest.mark.parametrize(("diagonal", "promise"), [(0, None), (-1, "zero")])
def test_a_query_that_sees_no_key_is_held_to_zero(capturing, diagonal, promise):
    x = torch.randn(HEADS, dtype=torch.bfloat16)
    with capturing() as found:
        sdpa(x, x, x, tril().tril(diagonal))
    assert [check.case.attrs.get("empty_rows") for check in found.checks] == [promise]
