"""`compare_layers` on two models that are both here."""

import copy
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from small_models import (
    IDS,
    WIDTH,
    Cache,
    FusedMLP,
    Rotary,
    calls_with,
    faulty,
    models,
    outputs_of,
    rows_of,
    scale_output,
    spoil_backward,
    without_quick_passes,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampcheck
from ampcheck._judge import judge

X = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(1)).bfloat16()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def with_forward(forward, **children):
    """A function that makes a module with these children, each given by what makes it."""

    def make():
        module = type("Net", (nn.Module,), {"forward": forward})()
        for name, child in children.items():
            setattr(module, name, child())
        return module

    return make


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_model_passes_against_itself_with_a_row_for_each_call_in_order(dtype):
    model, reference = models(dtype)
    rows = rows_of(model, reference, IDS, grad=True)
    assert [row["module"] for row in rows if row["tensor"] == "out"] == [*outputs_of(model, IDS)]
    assert not calls_with(rows, "fail", "error", "skipped", "unsupported")
    assert len({row["id"] for row in rows}) == len(rows)
    judged = {f"{r['module']}.{r['tensor'].removeprefix('grad:')}" for r in rows}
    assert judged >= dict(model.named_parameters(remove_duplicate=False)).keys()


def wrong_cache(model):
    class Scaled:
        def __init__(self, cache):
            self.cache = cache

        def update(self, layer, k, v):
            found = self.cache.update(layer, k, v)
            self.cache.values[layer] = found[1] * 1.1
            return found

    model.blocks[1].attention.register_forward_pre_hook(lambda _, x: (*x[:3], Scaled(x[3])))


def wrong_residual(model):
    block = model.blocks[0]

    def forward(x, *rest):
        x = x + 0.9 * block.attention(block.norm1(x), *rest)[0]
        return x + block.mlp(block.norm2(x))

    block.forward = forward


FAULTS = {
    "eps": ("blocks.0.norm2", lambda m: setattr(m.blocks[0].norm2, "eps", 0.1)),
    "rotary base": ("rotary", lambda m: setattr(m, "rotary", Rotary(5000))),
    "scale": ("blocks.0.attention", lambda m: setattr(m.blocks[0].attention, "scale", 0.3)),
    "mask": ("(model)", lambda m: setattr(m, "hidden", 0.0)),
    "activation": ("blocks.1.mlp.act", lambda m: setattr(m.blocks[1].mlp, "act", nn.GELU())),
    "hook": ("embed", lambda m: scale_output(m.embed)),
    "nan": ("blocks.0.mlp.up", lambda m: scale_output(m.blocks[0].mlp.up, torch.nan)),
    "cache": ("blocks.1.attention", wrong_cache),
    "residual": ("blocks.0", wrong_residual),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_in_its_own_module_and_nowhere_else(name):
    (model, reference), (module, plant) = models(), FAULTS[name]
    plant(model)
    assert faulty(model, reference, IDS, grad=name in ("scale", "nan", "residual")) == [module]


@pytest.mark.parametrize("name", ["blocks.0.norm2", "blocks.1.mlp", "blocks.0"])
@pytest.mark.slow
def test_a_wrong_backward_fails_only_that_modules_gradients(name):
    model, reference = models()
    spoil_backward(model.get_submodule(name))
    failed = [row for row in rows_of(model, reference, IDS, grad=True) if row["status"] == "fail"]
    assert {(row["module"], row["tensor"][:5]) for row in failed} == {(name, "grad:")}
    assert all(row["status"] == "pass" for row in rows_of(model, reference, IDS))


def test_a_gradient_that_is_cut_off_fails():
    model, reference = models(make=lambda: nn.Sequential(linear(), nn.Tanh(), linear()))
    model[1].register_forward_hook(lambda _, __, out: out.detach())
    assert faulty(model, reference, X, grad=True) == ["1"]


def test_the_figures_tell_own_error_from_inherited():
    model, reference = models()
    scale_output(model.embed, 1.25)
    rows = {row["module"]: row for row in rows_of(model, reference, IDS) if row["tensor"] == "out"}
    assert rows["embed"]["rel_l2"] == pytest.approx(0.25, rel=0.01)
    assert rows["embed"]["inherited_error"] == 0
    assert rows["blocks.0.norm1"]["inherited_error"] == pytest.approx(0.25, rel=0.01)
    assert rows["blocks.0.norm1"]["rel_l2"] < 2**-8


@pytest.mark.slow
@pytest.mark.parametrize("fused", [0, 1])
def test_eager_and_fused_attention_do_not_fail_against_each_other(fused):
    pair = models()
    for each in pair:
        each.blocks[0].attention.qkv.weight.data *= 16  # scores so large that their rounding shows
    for block in pair[fused].blocks:
        block.attention.is_fused = True
    pair[0].hidden = -1e4
    rows = rows_of(*pair, IDS, grad=True)
    assert not calls_with(rows, "fail", "error")
    assert ("eager_attention" in {row["reason"] for row in rows}) == bool(fused)
    pair[0].blocks[1].attention.scale = 0.3
    assert faulty(*pair, IDS, grad=True) == ["blocks.1.attention"]


@pytest.mark.parametrize("fused", [0, 1])
def test_left_padding_is_a_warning_and_hides_no_fault(fused):
    def forward(self, x):
        seen = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        seen[:, :3] = False
        if self.is_fused:
            return F.scaled_dot_product_attention(*[x[None]] * 3, seen, scale=self.scale)[0]
        scores = x @ x.t() * self.scale + ~seen * torch.tensor(-1e30, dtype=x.dtype)
        return scores.softmax(-1) @ x

    pair, x = models(make=with_forward(forward)), X.clone().requires_grad_()
    for number, each in enumerate(pair):
        each.is_fused, each.scale = number == fused, 1 / 8
    assert {row["reason"] for row in rows_of(*pair, x, grad=True)} == {"masked_row"}
    pair[0].scale = 1 / 7
    assert faulty(*pair, x) == ["(model)"]


def test_what_pytorch_itself_gets_wrong_is_a_warning_and_hides_no_fault():
    """Its embedding adds up the gradients of a repeated word in 16 bits."""
    model, reference = models(make=lambda: nn.Sequential(nn.Embedding(2, WIDTH)))
    ids = torch.arange(400) % 2
    rows = rows_of(model, reference, ids, grad=True)
    assert [row["reason"] for row in rows if row["status"] != "pass"] == ["as_in_pytorch"]
    spoil_backward(model[0])
    assert faulty(model, reference, ids, grad=True) == ["0"]


def test_a_noisier_gradient_of_pytorchs_own_is_named_so_and_a_models_own_is_not():
    """On a CPU, the backward of a LayerNorm in bf16 rounds its statistics."""
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    model, reference = models(make=lambda: nn.LayerNorm(64, elementwise_affine=False))
    assert [row["reason"] for row in rows_of(model, reference, x, grad=True)] == [
        None,
        "as_in_pytorch",
    ]
    model, reference = models(make=nn.SiLU)
    model.forward = lambda x: x * x.sigmoid()
    assert [row["reason"] for row in rows_of(model, reference, x)] == ["noisier"]


def test_pytorchs_own_backward_in_place_of_an_exact_one_is_a_warning():
    model, reference = models(make=lambda: nn.Embedding(2, WIDTH))
    reference.forward = lambda ids: F.embedding(ids, reference.weight.float()).bfloat16()
    rows = rows_of(model, reference, torch.arange(400) % 2, grad=True)
    assert [row["reason"] for row in rows] == [None, "as_in_pytorch"]


@pytest.mark.slow
def test_a_fused_module_is_judged_whole_with_the_gradients_of_its_packed_weights():
    model, reference = models()
    fused = model.blocks[0].mlp = FusedMLP(model.blocks[0].mlp)
    rows = rows_of(model, reference, IDS, grad=True)
    own = {row["tensor"]: row["status"] for row in rows if row["module"] == "blocks.0.mlp"}
    tensors = ["out", "grad:x", "grad:gate.weight", "grad:up.weight", "grad:down.weight"]
    assert own == dict.fromkeys(tensors, "pass")
    children = [f"blocks.0.mlp.{name}" for name in ("gate", "act", "up", "down")]
    assert calls_with(rows, "skipped") == children
    fused.activation = F.gelu
    with pytest.raises(ampcheck.AuditError, match=f"(?s)blocks.0.mlp is.*{', '.join(children)}"):
        ampcheck.compare_layers(model, reference, IDS)


def test_a_weight_that_the_model_holds_in_an_unknown_form_is_reported():
    make = with_forward(
        lambda self, x: x * (self.offset + 1), offset=lambda: nn.Parameter(X[0] * 0)
    )
    reference = with_forward(lambda self, x: x * self.w, w=lambda: nn.Parameter(X[0] * 0 + 1))()
    with pytest.warns(ampcheck.AuditWarning, match="grad:w of .model.. The model has no weight"):
        ampcheck.compare_layers(make(), reference, X)


def test_a_norm_that_also_adds_the_residual_is_no_fault_of_its_parent():
    def plain(self, x):
        return self.norm(x + self.inner(x))

    def fused(self, x):
        return self.norm(self.inner(x), x)

    class AddNorm(nn.RMSNorm):
        def forward(self, x, residual):
            return super().forward(x + residual)

    reference, _ = models(make=with_forward(plain, inner=linear, norm=lambda: nn.RMSNorm(WIDTH)))
    model, _ = models(make=with_forward(fused, inner=linear, norm=lambda: AddNorm(WIDTH)))
    assert not faulty(model, reference, X, grad=True)
    scale_output(model.norm)
    assert faulty(model, reference, X, grad=True) == ["norm"]


def test_each_call_of_a_module_has_its_own_rows():
    twice = with_forward(lambda self, x: self.shared(self.shared(x).tanh()), shared=linear)
    model, reference = models(make=twice)
    first = reference.shared(X)
    model.shared.register_forward_hook(lambda _, __, y: y if torch.equal(y, first) else y * 1.1)
    rows = rows_of(model, reference, X, grad=True)
    outputs = [(r["module"], r["case"], r["status"]) for r in rows if r["tensor"] == "out"]
    assert outputs[:2] == [("shared", "shared", "pass"), ("shared", "shared#2", "fail")]
    assert calls_with(rows, "fail") == ["shared#2"]


def test_a_module_that_the_model_calls_in_chunks_is_judged_with_its_parent():
    def chunked(self, x):
        return torch.cat([self.inner(part) for part in x.chunk(2)])

    model, _ = models(make=with_forward(chunked, inner=linear))
    reference, _ = models(make=with_forward(lambda self, x: self.inner(x), inner=linear))
    inner, whole = rows_of(model, reference, X)
    assert "the model calls it twice, and the reference once" in inner["detail"]
    assert (inner["status"], whole["status"]) == ("skipped", "pass")


def test_updates_in_place_are_judged_where_they_happen():
    def forward(self, x):
        y = self.first(x)
        self.act(y)
        y += x
        return self.second(y)

    make = with_forward(forward, first=linear, act=lambda: nn.ReLU(inplace=True), second=linear)
    model, reference = models(make=make)
    model.forward = lambda x: model.second(model.act(model.first(x)).clone().add_(x))
    assert not faulty(model, reference, X, grad=True)
    model.act = nn.LeakyReLU(0.1, inplace=True)
    assert faulty(model, reference, X, grad=True) == ["act"]


def test_a_write_that_pytorch_does_not_count_is_seen():
    def forward(self, x):
        y = self.first(x)
        y.data *= self.factor
        return self.second(y)

    model, reference = models(make=with_forward(forward, first=linear, second=linear))
    model.factor, reference.factor = 1.1, 1.0
    assert faulty(model, reference, X) == ["(model)"]


@pytest.mark.slow
def test_a_step_of_decoding_leaves_the_given_cache_alone():
    model, reference = models()
    with torch.no_grad():
        cache = reference(IDS).cache
    before = copy.deepcopy(cache)
    assert not faulty(model, reference, IDS[:, :1], {"cache": cache}, grad=True)
    model.blocks[1].attention.scale = 0.5
    assert faulty(model, reference, IDS[:, :1], {"cache": cache}) == ["blocks.1.attention"]
    torch.testing.assert_close(vars(cache), vars(before), rtol=0, atol=0)
    assert not faulty(*models(), IDS, {"cache": (empty := Cache())})
    assert not empty.keys


class Remembering(nn.Module):
    """Its cache is a buffer of a child that is never called."""

    def __init__(self):
        super().__init__()
        self.cache, self.seen = nn.Module(), []
        self.cache.register_buffer("rows", torch.zeros(2, *X.shape).bfloat16())

    def forward(self, x):
        self.cache.rows[len(self.seen)] = x
        self.seen.append(len(x))
        return self.cache.rows.sum(0)


def test_a_cache_in_buffers_hands_on_no_blame_and_neither_model_changes():
    def forward(self, x):
        return self.norm(self.memory(self.second(self.memory(self.first(x)))))

    parts = {"first": linear, "second": linear, "norm": lambda: nn.BatchNorm1d(WIDTH).bfloat16()}
    model, reference = pair = models(make=with_forward(forward, memory=Remembering, **parts))
    scale_output(model.first)
    before = copy.deepcopy([each.state_dict() for each in pair])
    attributes = [set(vars(module)) for each in pair for module in each.modules()]
    assert faulty(model, reference, X, grad=True) == ["first"]
    torch.testing.assert_close([each.state_dict() for each in pair], before, rtol=0, atol=0)
    assert [set(vars(module)) for each in pair for module in each.modules()] == attributes
    assert model.memory.seen == reference.memory.seen == []
    assert all(x.grad is None for each in pair for x in each.parameters())
    assert not any(x.requires_grad for each in pair for x in each.buffers())


def test_a_router_that_chooses_otherwise_after_a_fault_blames_no_expert():
    def forward(self, x):
        x = self.first(x)
        chosen, out = self.router(x)[:, :2].softmax(-1).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(x[chosen == number])
        return out

    experts = {"router": linear, "experts": lambda: nn.ModuleList([linear(), linear()])}
    model, reference = models(make=with_forward(forward, first=linear, **experts))
    assert not calls_with(rows_of(model, reference, X, grad=True), "fail", "error", "skipped")
    scale_output(model.first, -1)
    assert faulty(model, reference, X, grad=True) == ["first"]


def test_pytorchs_own_layers():
    def make():
        block = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True, activation=nn.GELU())
        return nn.Sequential(block, nn.LSTM(WIDTH, 8)).eval()

    model, reference = models(torch.float32, make)
    assert not faulty(model, reference, X[None].float())  # PyTorch fuses the whole layer
    assert not faulty(model, reference, X[None].float(), grad=True)
    scale_output(model[0].linear1)
    assert faulty(model, reference, X[None].float()) == ["0.linear1"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def forward(self, x):
        return checkpoint(lambda y: self.inner(y.sin()).sin(), x, use_reentrant=reentrant)

    model, reference = models(make=with_forward(forward, inner=linear))
    spoil_backward(model.inner)
    assert faulty(model, reference, X.clone().requires_grad_(), grad=True) == ["inner"]


@pytest.mark.slow
def test_a_compiled_module_is_judged_whole():
    model, reference = models()
    model.blocks[0].mlp.act = nn.GELU()
    model.blocks[0].mlp = torch.compile(model.blocks[0].mlp, backend="eager")
    assert faulty(model, reference, IDS, grad=True) == ["blocks.0.mlp"]


def test_a_reference_in_fp32_is_judged_in_the_models_dtype_and_stays_fp32():
    (model, _), (reference, _) = models(), models(torch.float32)
    scale_output(model.blocks[1].norm1)
    assert faulty(model, reference, IDS, grad=True) == ["blocks.1.norm1"]
    assert {x.dtype for x in reference.parameters()} == {torch.float32}
    assert reference.head.weight is reference.embed.weight


def test_autocast_and_inference_mode():
    model, reference = models(torch.float32)
    scale_output(model.blocks[1].mlp.up)
    with torch.autocast("cpu", torch.bfloat16):
        assert faulty(model, reference, IDS, grad=True) == ["blocks.1.mlp.up"]
    with torch.inference_mode():
        assert faulty(*models(), IDS.clone()) == []


def test_a_wrapper_and_other_names():
    model, reference = models()
    scale_output(model.blocks[1].norm1)
    wrapper = nn.Sequential(model)
    assert faulty(wrapper, reference, IDS, names={"0": ""}, grad=True) == ["blocks.1.norm1"]
    with pytest.raises(ValueError, match=r"no such module: unknown name '0\..*Use `names`"):
        rows_of(wrapper, reference, IDS)
    with pytest.raises(ValueError, match="`names` matches nothing in the model: unknown name 'x'"):
        rows_of(wrapper, reference, IDS, names={"x": ""})


@pytest.mark.slow
def test_the_message_leads_with_the_first_fault_and_its_line_finds_it_as_a_kernel():
    model, reference = models()
    scale_output(model.blocks[1].norm1, 2)
    model.blocks[0].attention.scale, model.blocks[1].attention.scale = 0.3, 0.4
    with pytest.raises(ampcheck.AuditError) as raised, torch.no_grad():
        ampcheck.compare_layers(model, reference, IDS)
    first, *rest = (line.strip() for line in str(raised.value).splitlines())
    assert re.match(r"fail: \S+ of blocks.0.attention is off", first)
    assert "Also in the module blocks.1.attention." in rest
    line = next(each for each in rest if each.startswith("ampcheck.compare("))
    assert line.replace(".compare(", ".explain(") in rest
    given = {"ampcheck": ampcheck, "model": model, "reference": reference, "args": IDS}
    with pytest.raises(ampcheck.AuditError, match="is off by"):
        eval(f"{line[:-1]}, vary=False)", given)


def test_isolate_gives_the_real_inputs():
    model, reference = models()
    scale_output(model.embed)
    kernel, own, (x,), kwargs = ampcheck.isolate(model, reference, "blocks.1.mlp", IDS)
    outputs = outputs_of(model, IDS)
    assert torch.equal(x, outputs["blocks.1.norm2"])
    assert torch.equal(kernel(x, **kwargs), outputs["blocks.1.mlp"])
    assert own.up.weight is reference.blocks[1].mlp.up.weight
    with pytest.raises(ValueError, match=r"Did you mean 'blocks\.1\.mlp'"):
        ampcheck.isolate(model, reference, "block.1.mlp", IDS)


def test_a_buffer_that_differs_is_named():
    model, reference = models()
    model.rotary.bfloat16()
    rows = rows_of(model, reference, IDS.repeat(1, 10))
    assert calls_with(rows, "fail") == ["rotary"]
    assert "Its buffer frequencies has other values" in rows[1]["detail"]


def test_bad_input():
    model, reference = models()
    with pytest.raises(ValueError, match="the reference must be an nn"):
        rows_of(model, torch.sin, IDS)
    with pytest.raises(ValueError, match="It is a builtin_function"):
        rows_of(torch.sin, reference, IDS)
    with pytest.raises(ValueError, match=r"draws random numbers.*\.eval\(\)"):
        rows_of(*models(make=lambda: nn.Sequential(linear(), nn.Dropout())), X)
    model.head.register_forward_hook(lambda _, __, out: out[..., :-1])
    with pytest.raises(ValueError, match=r"head returns \[2, 12, 49\].*\[2, 12, 50\]"):
        rows_of(model, reference, IDS)
    model.blocks[1].mlp.up.weight.data[3, 3] += 1
    with pytest.raises(ValueError, match=r"the weights differ .*: blocks\.1\.mlp\.up\.weight\."):
        rows_of(model, reference, IDS)


def test_a_result_that_the_model_lacks_is_never_silent():
    def forward(self, x):
        return {"y": self.inner(x), "loss/aux": x.sum(0)}

    model, reference = models(make=with_forward(forward, inner=linear))
    model.forward = lambda x: {"y": model.inner(x)}
    with pytest.warns(
        ampcheck.AuditWarning, match=r"out:loss\|aux of .model.. The reference gives"
    ):
        ampcheck.compare_layers(model, reference, X)
    model.forward = lambda x: {"y": model.inner(x), "loss/aux": x.sum(1)}
    with pytest.raises(ValueError, match=r"the model returns \[16\], and the reference's \[32\]"):
        rows_of(model, reference, X)
    model.forward = lambda x: [model.inner(x), None][1]
    assert faulty(model, reference, X) == ["(model)"]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_traced_module_is_judged_whole():
    model, reference = models(make=lambda: nn.Sequential(linear(), nn.Sequential(nn.SiLU())))
    model[1] = torch.jit.trace(nn.Sequential(nn.GELU()), X)
    assert faulty(model, reference, X, grad=True) == ["1"]


def test_a_module_of_the_reference_that_cannot_run_in_float64_is_red():
    hidden = with_forward(lambda _, x: torch.from_numpy(x.detach().numpy() * 2))
    model, reference = models(torch.float32, lambda: nn.Sequential(linear(), hidden()))
    first, second, _ = rows_of(model, reference, X.float())
    assert (first["status"], second["status"]) == ("pass", "error")
    assert "numpy() leaves PyTorch" in second["detail"]


@pytest.mark.needs("triton", "liger_kernel")
@pytest.mark.slow
def test_a_triton_kernel_runs_without_a_gpu():
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    model, reference = models()
    for name, eps in (("norm1", 1e-6), ("norm2", 0.1)):
        setattr(model.blocks[0], name, norm := LigerRMSNorm(WIDTH, eps))
        norm.weight.data = getattr(reference.blocks[0], name).weight.data.clone()
    rows = rows_of(model, reference, IDS[:1, :4], grad=True)
    assert calls_with(rows, "fail", "error") == ["blocks.0.norm2"]
    assert {row["place"] for row in rows} == {"emulated"}


@pytest.mark.parametrize("fault", [None, "element", "column", "nan"])
def test_a_large_tensor_is_judged_in_blocks_as_it_would_be_whole(fault, monkeypatch):
    def spoil(_, __, out):
        wrong = {"element": (1, 40, 7), "column": (..., 7)}.get(fault, (0, 0, 0))
        out[wrong] *= {None: 1, "element": 1.5, "column": 1.02, "nan": torch.nan}[fault]

    model, reference = models(make=linear)
    model.register_forward_hook(spoil)
    x, found = X.repeat(6, 1).mul(torch.linspace(1, 2, 96)[:, None]).bfloat16().view(2, 48, -1), []
    without_quick_passes(monkeypatch)
    measuring = mock.Mock(wraps=judge.measure)
    monkeypatch.setattr(judge, "measure", measuring)
    for size in (2**9, 2**20):
        monkeypatch.setattr("ampcheck._layers.formula._BLOCK", size)
        found += rows_of(model, reference, x)
    cut, whole = found
    assert {call.args[0].size for call in measuring.call_args_list} == {2**9, x.numel()}
    assert cut["status"] == whole["status"] == ("fail" if fault else "pass")
    for key in ("reason", "judged", "max_abs", "rel_l2"):
        assert cut[key] == pytest.approx(whole[key])
    assert fault != "element" or cut["worst"]["index"] == [1, 40, 7]


def test_a_reference_that_is_far_off_in_one_block_of_a_tensor_still_gives_a_verdict(monkeypatch):
    def attending(factor):
        return with_forward(lambda _, x: (x * 1.3).softmax(-1) * factor)()

    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    x[-8:] = 300 + 3 * x[-8:]  # whose scores bf16 rounds by up to 1
    monkeypatch.setattr("ampcheck._layers.formula._BLOCK", 2**12)
    (row,) = rows_of(attending(1.2), attending(1), x.bfloat16())
    assert (row["status"], row["reason"]) == ("fail", "over_budget")


@pytest.mark.parametrize("grad", [False, True])
def test_a_child_runs_again_under_the_autocast_that_its_parent_switched_on(grad):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.second(self.first(x))

    model, reference = models(torch.float32, with_forward(forward, first=linear, second=linear))
    assert {row["status"] for row in rows_of(model, reference, X.float(), grad=grad)} == {"pass"}
    scale_output(model.second)
    assert calls_with(rows_of(model, reference, X.float(), grad=grad), "fail") == ["second"]


@pytest.mark.parametrize("size", [300, 3000])
@pytest.mark.parametrize(("rows", "factor"), [(5, 1.2), (slice(1, None), 1.05)])
def test_one_huge_token_excuses_no_gross_error_in_the_others(size, rows, factor):
    layer, _ = models(make=lambda: nn.Linear(512, 512))
    x = torch.randn(32, 512, generator=torch.Generator().manual_seed(0))
    x[0] *= size
    got = F.linear(x.bfloat16().float(), layer.weight.float(), layer.bias.float()).detach()
    got[rows] *= factor
    (row,) = rows_of({"": got.bfloat16()}, layer, x.bfloat16())
    assert row["status"] == "fail"
    assert "throughout" not in row["detail"]


def test_eager_attention_under_a_mask_that_leaves_some_of_the_scores_only_warns():
    def eager(_, q, k, v, mask):
        return (q @ k.mT * 32**-0.5 + mask).float().softmax(-1).half() @ v

    def fused(_, *args):
        return F.scaled_dot_product_attention(*args)

    random = torch.Generator().manual_seed(0)
    qkv = (2 * torch.randn(3, 2, 2, 24, 32, generator=random)).half()
    mask = torch.full((24, 24), -1e4).triu(1).half()
    mask[:, :3] = -1e4  # left padding
    (row,) = rows_of(with_forward(eager)(), with_forward(fused)(), (*qkv, mask))
    assert (row["status"], row["reason"]) == ("warn", "masked_row")
