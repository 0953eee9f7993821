"""Plants faults in two pretrained models, and counts those that `compare_layers` puts in place.

    python benchmarks/layer_faults.py [faults | subtle | sound]...
    ampcheck emulate benchmarks/layer_faults.py liger

It needs `transformers`, and downloads SmolLM2-135M and DistilGPT2.
"""

import copy
import functools
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import ampcheck

LLAMA, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXT = (
    "Tides rise twice a day because the Moon pulls harder on the near side of the Earth than on "
    "the far side, and the oceans are free to follow."
)


@functools.cache
def _loaded(name, attention, **options):
    options |= {"dtype": torch.bfloat16, "attn_implementation": attention}
    model = AutoModelForCausalLM.from_pretrained(name, **options).eval()
    for x in model.parameters():
        x.requires_grad_(x.ndim == 1)  # the gradients of all matrices would take minutes
    return model


def load(name, attention="sdpa", **options):
    model = _loaded(name, attention, **options)
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def ids_for(name):
    return AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


def audit(model, reference, ids, grad=False):
    """The calls that fail, and those that only warn."""
    with torch.set_grad_enabled(grad), warnings.catch_warnings(action="ignore"):
        try:
            rows = ampcheck.compare_layers(model, reference, ids)
        except ampcheck.AuditError as error:
            rows = error.results
    failed = {row["case"] for row in rows if row["status"] in ("fail", "error")}
    warned = {row["case"]: row["reason"] for row in rows if row["status"] == "warn"}
    return failed, {case: reason for case, reason in warned.items() if case not in failed}


def setting(**values):
    return lambda module: vars(module).update(values)


def forward(function):
    return lambda module: setattr(module, "forward", functools.partial(function, module))


def in_turn(parts):
    """Their sum in a 16-bit accumulator."""
    return functools.reduce(lambda total, x: (total + x).bfloat16(), parts, 0)


def rms_norm(norm, x, mean_square=lambda x: x.square().mean(-1, True)):
    scale = (mean_square(x.float()).float() + norm.variance_epsilon).rsqrt()
    return norm.weight * (x.float() * scale).to(x.dtype)


def narrow_mean_square(x):
    return in_turn(part.square().sum(-1, True) for part in x.split(8, -1)) / x.shape[-1]


def layer_norm(norm, x, mean=lambda x: x.mean(-1, True), variance=None):
    centred = x.float() - mean(x.float())
    spread = variance(centred).float() if variance else centred.square().mean(-1, True)
    return (centred * (spread + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype)


def narrow_product(x, weight):
    pairs = zip(x.float().split(32, -1), weight.float().split(32), strict=True)
    return in_turn(a @ b for a, b in pairs)


def rotary(module, x, position_ids, base=100_000, dtype=torch.float32):
    frequencies = base ** -torch.arange(0, 1, 1 / len(module.inv_freq))
    angles = (position_ids[..., None].to(dtype) * frequencies.to(dtype)).float().repeat(1, 1, 2)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def masking(visible):
    """Has one attention module see the keys at these distances behind each query."""

    def attention(module, q, k, v, mask, scaling=None, **_):
        at = torch.arange(q.shape[2])
        given = {"attn_mask": visible(at[:, None] - at), "scale": scaling, "enable_gqa": True}
        return F.scaled_dot_product_attention(q, k, v, **given).transpose(1, 2).contiguous(), None

    def plant(module):
        AttentionInterface.register("planted", attention)
        module.config = copy.deepcopy(module.config)
        module.config._attn_implementation = "planted"

    return plant


def scaling(factor):
    return lambda module: setattr(module, "scaling", module.scaling * factor)


def silu_with_half_a_derivative(_, x):
    return (x.float() * x.float().sigmoid().detach()).to(x.dtype)


P = functools.partial
# By model and module: what is wrong, and how to plant it. A name with "backward" needs gradients.
FAULTS = [
    (LLAMA, "model.layers.0.input_layernorm", "eps 1e-3", setting(variance_epsilon=1e-3)),
    (
        LLAMA,
        "model.layers.7.post_attention_layernorm",
        "squares summed in bf16",
        forward(P(rms_norm, mean_square=narrow_mean_square)),
    ),
    (LLAMA, "model.rotary_emb", "base 10,000", forward(P(rotary, base=10_000))),
    (LLAMA, "model.rotary_emb", "angles in bf16", forward(P(rotary, dtype=torch.bfloat16))),
    (LLAMA, "model.layers.11.self_attn", "scale 10% too large", scaling(1.1)),
    (LLAMA, "model.layers.3.self_attn", "sees the next token", masking(lambda d: d >= -1)),
    (LLAMA, "model.layers.20.self_attn", "window of 24", masking(lambda d: (d >= 0) & (d < 24))),
    (LLAMA, "model.layers.15.mlp.act_fn", "GELU", forward(lambda _, x: F.gelu(x))),
    (
        LLAMA,
        "model.layers.25.mlp.down_proj",
        "bf16 accumulator",
        forward(lambda m, x: narrow_product(x, m.weight.t())),
    ),
    (
        LLAMA,
        "model.layers.5.input_layernorm",
        "backward without the variance's term",
        forward(P(rms_norm, mean_square=lambda x: x.detach().square().mean(-1, True))),
    ),
    (
        LLAMA,
        "model.layers.28.mlp.act_fn",
        "backward without the sigmoid's term",
        forward(silu_with_half_a_derivative),
    ),
    (GPT2, "transformer.h.0.ln_1", "eps 1e-3", setting(eps=1e-3)),
    (
        GPT2,
        "transformer.h.2.ln_2",
        "variance summed in bf16",
        forward(P(layer_norm, variance=narrow_mean_square)),
    ),
    (GPT2, "transformer.h.1.attn", "scale divided by the layer's number", scaling(1 / 2)),
    (GPT2, "transformer.h.4.attn", "scale 5% too small", scaling(0.95)),
    (GPT2, "transformer.h.3.attn", "not causal", masking(lambda d: d > -1000)),
    (
        GPT2,
        "transformer.h.5.mlp.act",
        "quick GELU",
        forward(lambda _, x: x * (1.702 * x).sigmoid()),
    ),
    (
        GPT2,
        "transformer.h.2.mlp.c_proj",
        "bf16 accumulator",
        forward(lambda m, x: narrow_product(x, m.weight) + m.bias),
    ),
    (
        GPT2,
        "transformer.h.0.attn.c_attn",
        "bf16 accumulator",
        forward(lambda m, x: narrow_product(x, m.weight) + m.bias),
    ),
    (
        GPT2,
        "transformer.h.4.ln_1",
        "backward without the mean's term",
        forward(P(layer_norm, mean=lambda x: x.detach().mean(-1, True))),
    ),
]
# Changes that are about as small as one rounding in bf16.
SUBTLE = [
    (LLAMA, "model.layers.0.input_layernorm", "eps 1e-6", setting(variance_epsilon=1e-6)),
    (
        LLAMA,
        "model.layers.12.input_layernorm",
        "each step rounded to bf16",
        forward(lambda m, x: m.weight * x * (x.pow(2).mean(-1, True) + m.variance_epsilon).rsqrt()),
    ),
    (GPT2, "transformer.h.1.mlp.act", "erf for tanh", forward(lambda _, x: F.gelu(x))),
]


def plant(faults):
    placed = 0
    for name, module, what, change in faults:
        model = load(name)
        change(model.get_submodule(module))
        failed, warned = audit(model, load(name), ids_for(name), grad="backward" in what)
        placed += failed == {module}
        verdict = "fail" if module in failed else "warn" if module in warned else "pass"
        print(f"{verdict}  {module}: {what}. Others that fail: {sorted(failed - {module})}")
    print(f"{placed} of {len(faults)} fail in the right module and nowhere else")


def with_norms(name, function):
    model = load(name)
    for module in model.modules():
        if type(module).__name__.endswith("Norm"):
            forward(function)(module)
    return model


def report(what, failed, warned):
    print(f"{what}: {len(failed)} fail {sorted(failed)}, warn {dict(Counter(warned.values()))}")


def sound():
    def fused(norm, x):
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    for name, what, variant in (
        (LLAMA, "eager attention", load(LLAMA, "eager")),
        (LLAMA, "fused norms", with_norms(LLAMA, fused)),
        (GPT2, "eager attention", load(GPT2, "eager")),
        (GPT2, "unfused norms", with_norms(GPT2, layer_norm)),
    ):
        pair, ids = (variant.base_model, load(name).base_model), ids_for(name)
        report(f"{name}, {what} in the model", *audit(*pair, ids, grad=True))
        report(f"{name}, {what} in the reference", *audit(*pair[::-1], ids, grad=True))


def liger():
    """Its rotary kernel replaces a global, so that patch is on only while the model runs."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    reference = load(LLAMA, num_hidden_layers=4).cuda()
    model = copy.deepcopy(reference)
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False, model=model)
    rope = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)
    for layer in model.model.layers:
        layer.self_attn.forward = rope(layer.self_attn.forward)
    report(
        "Liger's RMSNorm, SwiGLU and RoPE", *audit(model, reference, ids_for(LLAMA).cuda(), True)
    )


if __name__ == "__main__":
    parts = {"faults": P(plant, FAULTS), "subtle": P(plant, SUBTLE), "sound": sound, "liger": liger}
    for part in sys.argv[1:] or ["faults", "subtle", "sound"]:
        parts[part]()
