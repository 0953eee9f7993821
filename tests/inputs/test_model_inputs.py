"""The bundled specs fail kernels that break on models' inputs, and pass the sound ones."""

import functools

import model_kernels
import numpy as np
import pytest
from helpers import audit, reference

VLLM = "https://github.com/vllm-project/vllm"
FLASH = "https://github.com/Dao-AILab/flash-attention"
LLAMA = "https://github.com/ggml-org/llama.cpp"
OTHER = "https://github.com"

# op, the fault, a case that shows it, the tensor, and a report of such a fault if we know one
FAULTS = [
    ("attention", "heads in turn", "grouped:causal=false", "out", None),
    ("attention", "last head wins", "multi_query", "grad:k", None),
    ("attention", "always top left", "decode_causal", "out", f"{FLASH}/issues/402"),
    ("attention", "one query needs no mask", "one_query", "out", None),
    ("attention", "offset clamped", "empty_rows", "out", None),
    ("attention", "splits round down", "decode", "out", None),
    ("attention", "scale of the padded width", "width80", "out", None),
    ("attention", "output in range of fp16", "big_values", "out", f"{LLAMA}/pull/17746"),
    ("masked_attention", "hidden tile", "window", "out", f"{VLLM}/pull/4405"),
    ("masked_attention", "hidden tile", "documents", "out", None),
    ("masked_attention", "hidden tile", "left_padding_added", "out", None),
    ("masked_attention", "mask in the order of memory", "transposed_mask", "out", None),
    ("masked_attention", "mask as a length", "left_padding", "out", None),
    ("masked_attention", "mask adds -10000", "stale_cache", "out", None),
    (
        "masked_attention",
        "finite mask",
        "empty_rows",
        "out",
        f"{OTHER}/microsoft/onnxruntime/issues/28904",
    ),
    ("masked_attention", "0 / 0", "empty_rows_added", "out", None),
    ("masked_attention", "empty rows in backward", "empty_rows", "grad:v", None),
    ("cross_entropy", "hidden block", "masked", "out", f"{FLASH}/issues/1930"),
    ("cross_entropy", "maximum starts at 0", "negative", "out", None),
    ("cross_entropy", "mean over all rows", "padded", "out", f"{OTHER}/flagos-ai/FlagGems/pull/73"),
    ("cross_entropy", "ignores negatives only", "ignored_class", "out", None),
    ("cross_entropy", "ignored rows get a gradient", "ignored:reduction=sum", "grad:x", None),
    ("cross_entropy", "divides by 0", "all_ignored:reduction=mean", "grad:x", None),
    ("rms_norm", "one stride for all rows", "heads.all_sliced", "out", f"{VLLM}/pull/28103"),
    ("rms_norm", "weight first", "big_weight", "out", None),
    ("rms_norm", "input from the output", "padding", "grad:x", None),
    ("linear", "parts saturate", "comes_back", "out", None),
    ("linear", "bias after the store", "big_bias", "out", None),
    ("embedding", "16-bit index", "vocabulary", "out", None),
    ("embedding", "writes named rows only", "unused_rows", "grad:weight", None),
    (
        "argmax",
        "padding competes",
        "very_negative",
        "out",
        f"{OTHER}/mirage-project/mirage/issues/751",
    ),
]


def audited(op, kernel, grad=None, cases=()):
    """Verdicts by `case/tensor`."""
    chosen = {"names": [op], "backends": ["numpy"], "places": ["cpu"], "dtypes": ["fp16"]}
    with np.errstate(all="ignore"):
        found = audit(**chosen, cases=cases, kernel=kernel, kernel_grad=grad)
    return {key[len(op) + 1 :].replace("/numpy/cpu/fp16", ""): v for key, v in found.items()}


def kernels(op, fault=None):
    name = op.removeprefix("masked_")
    both = (getattr(model_kernels, each, None) for each in (name, f"{name}_grad"))
    return [each and functools.partial(each, fault=fault) for each in both]


@pytest.mark.parametrize(("op", "fault", "case", "tensor"), [row[:4] for row in FAULTS])
@pytest.mark.usefixtures("shared_references")
def test_the_faulty_kernel_fails_where_the_sound_one_passes(op, fault, case, tensor):
    faulty, sound = (audited(op, *kernels(op, each), cases=[case]) for each in (fault, None))
    assert faulty[f"{case}/{tensor}"].status == "fail"
    assert sound[f"{case}/{tensor}"].status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("op", sorted({row[0] for row in FAULTS}))
def test_the_sound_kernel_fails_nowhere(op):
    found = audited(op, *kernels(op))
    assert [key for key, v in found.items() if v.status in ("fail", "error")] == []
    assert {v.reason for v in found.values() if v.status == "unsupported"} <= {"no_autodiff"}


ONE_QUERY = [[1.0]], [[2.0], [2.0]], [[1.0], [3.0]]


@pytest.mark.parametrize(("causal", "right"), [(False, 2), (True, 1), ("bottom_right", 2)])
def test_one_query_and_two_equal_keys(causal, right):
    assert reference("attention", *ONE_QUERY, causal=causal).tight["out"].value == [[right]]


@pytest.mark.parametrize("mask", [[False, False], [-np.inf, -np.inf], False])
def test_a_query_that_sees_no_key(mask):
    promised = reference("masked_attention", *ONE_QUERY, mask, empty_rows="zero")
    assert {x for each in promised.tight.values() for x in each.value.flat} == {0}
    assert np.isnan(reference("masked_attention", *ONE_QUERY, mask).tight["out"].value).all()


def older(q, k, v, causal, scale):
    return model_kernels.attention(q, k, v, causal=bool(causal), scale=scale)


def test_a_kernel_without_a_later_parameter_is_unsupported_there():
    found = audited("attention", older, cases=["multi_query", "width80"])
    assert found["width80/out"].status == "pass"
    refused = found["multi_query/out"]
    assert (refused.status, refused.reason) == ("unsupported", "refused_attribute")
    assert "no parameter `grouped`" in refused.detail


@pytest.mark.slow
def test_in_your_own_spec_a_missing_parameter_stays_an_error(cli):
    cli.write("k.py", "def loss(x, target, reduction): return x")
    case = (
        "{name: a, inputs: {x: {shape: [1, 2]}, target: {values: [0]}}, attrs: {ignore_index: 1}}"
    )
    spec = cli.write("s.yaml", f"op: cross_entropy\ndtypes: fp16\ncases: [{case}]")
    ran = cli("run", spec, "--kernel", "k.py:loss", "--place", "cpu")
    assert (ran.code, ran.outcomes["a/out"]) == (1, ("error", "exception"))


@pytest.mark.parametrize(
    ("error", "case", "status"),
    [
        (TypeError("argument 'is_causal' must be bool, not str"), "bottom_right", "unsupported"),
        (NotImplementedError("no cache"), "bottom_right", "unsupported"),
        (NotImplementedError("no cache"), "width80", "error"),
        (IndexError("index 3 is out of bounds"), "multi_query", "error"),
        (TypeError("expected a bool tensor"), "multi_query", "error"),
    ],
)
def test_only_a_refusal_is_excused(error, case, status):
    def kernel(*inputs, **attrs):
        raise error

    assert audited("attention", kernel, cases=[case])[f"{case}/out"].status == status


@pytest.mark.parametrize(
    ("kernel", "case", "note"),
    [
        (older, "bottom_right", "a mask at the top left"),
        (kernels("attention", "always bottom right")[0], "few_queries", "at the bottom right"),
        (lambda q, *_, **__: np.zeros_like(q), "bottom_right", None),
    ],
)
def test_the_other_corner_fails_and_is_named(kernel, case, note):
    found = audited("attention", kernel, cases=[case])[f"{case}/out"]
    assert found.status == "fail"
    assert note in found.detail if note else "mask" not in found.detail


@pytest.mark.needs("torch")
def test_a_wrapper_of_pytorchs_attention_is_not_red_on_the_later_cases():
    from torch.nn.functional import scaled_dot_product_attention

    import ampcheck

    def kernel(q, k, v, causal, scale):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

    cases = ["width80", "bottom_right", "multi_query"]
    with pytest.warns(ampcheck.AuditWarning, match="does not take causal"):
        rows = ampcheck.check(
            kernel, "attention", backend="torch", dtypes="fp16", places="cpu", cases=cases
        )
    refused = {row["case"] for row in rows if row["reason"] == "refused_attribute"}
    assert refused == {"bottom_right", "multi_query"}


def test_an_fp32_gradient_may_flow_through_the_softmaxs_shift(cli):
    """builtin differentiates the formula as it is written, as autodiff does."""
    ran = cli("run", "attention", "--case", "big_values", "--dtype", "fp32", "--place", "cpu")
    assert (ran.code, "4 pass" in ran.out) == (0, True), ran.out
