"""`flex_attention` and mask subclasses as references. The kernels write attention out."""

import subprocess
import sys

import pytest
import torch
from reference_tools import BF16, PASS, failing, on_a_gpu, randn, rows_of, statuses
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.nn.functional import scaled_dot_product_attention as attention

ALL = {"out", "grad:q", "grad:k", "grad:v"}
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, on_a_gpu])]


def written_out(q, k, v, modified=lambda scores: scores, statistics=False):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = modified(q.float() @ k.mT * q.shape[-1] ** -0.5)
    out = (scores.softmax(-1) @ v).to(BF16)
    return (out, scores.logsumexp(-1), scores.detach().amax(-1)) if statistics else out


def hiding(seen):
    return lambda scores: scores.masked_fill(~seen.to(scores.device), -torch.inf)


def qkv(queries=16, keys=16, heads=2, grad=True, device="cpu"):
    shapes = (2, heads, queries, 16), (2, 2, keys, 16), (2, 2, keys, 16)
    return [randn(*shape, grad=grad, device=device) for shape in shapes]


def distance(queries=16, keys=16):
    return torch.arange(queries)[:, None] - torch.arange(keys)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_flex_attention_with_grouped_queries(device):
    def reference(q, k, v):
        return flex_attention(q, k, v, enable_gqa=True)

    def in_the_wrong_order(q, k, v):
        return written_out(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))

    args = qkv(heads=4, device=device)
    assert statuses(written_out, reference, *args) == PASS
    assert failing(in_the_wrong_order, reference, *args) == ALL


def test_a_score_mod_with_tables_that_learn():
    def reference(q, k, v, slopes, table):
        def score_mod(score, batch, head, query, key):
            capped = 2 * (score / 2).tanh()
            return capped - slopes[head] * (query - key).abs() + table[batch][key, 0].relu()

        return flex_attention(q, k, v, score_mod)

    def kernel(q, k, v, slopes, table, cap=2):
        bias = table[:, None, None, :, 0].relu() - slopes[:, None, None] * distance().abs()
        return written_out(q, k, v, lambda scores: cap * (scores / cap).tanh() + bias)

    slopes = torch.tensor([0.25, 0.125], requires_grad=True)
    args = *qkv(), slopes, randn(2, 16, 1, dtype=torch.float32, grad=True)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, cap=3), reference, *args) >= ALL | {"grad:table"}


@pytest.mark.slow
@pytest.mark.parametrize("made", ["inside", "outside"])
def test_a_block_mask(made):
    def mask_mod(batch, head, query, key):
        return (key <= query) & (documents[query] == documents[key])

    def blocks():
        return create_block_mask(mask_mod, None, None, 40, 40, "cpu", BLOCK_SIZE=8)

    def reference(q, k, v):
        return flex_attention(q, k, v, block_mask=mask or blocks())

    def kernel(q, k, v, start=13):
        later = torch.arange(40) >= start
        return written_out(q, k, v, hiding((distance(40, 40) >= 0) & (later[:, None] == later)))

    documents = (torch.arange(40) >= 13).int()
    mask, args = blocks() if made == "outside" else None, qkv(40, 40)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, start=16), reference, *args) == ALL


def test_blocks_that_are_not_listed_are_hidden():
    counts, indices = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=8)
    seen = (torch.arange(16)[:, None] < 8) != (torch.arange(16) < 8)

    def reference(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    assert statuses(lambda *x: written_out(*x, hiding(seen)), reference, *qkv()) == PASS
    assert failing(written_out, reference, *qkv()) == ALL


@pytest.mark.slow
def test_the_logsumexp_and_its_gradient():
    def reference(q, k, v):
        out, aux = flex_attention(q, k, v, return_aux=AuxRequest(lse=True, max_scores=True))
        return out, aux.lse, aux.max_scores

    def kernel(q, k, v, base=1.0, slope=1.0):
        out, lse, largest = written_out(q, k, v, statistics=True)
        return out, lse.detach() * base + (lse - lse.detach()) * slope, largest

    args = qkv()
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, base=1.4427), reference, *args) == {"out:1"}
    assert failing(lambda *x: kernel(*x, slope=0.0), reference, *args) == {"grad:q", "grad:k"}


@pytest.mark.slow
def test_pytorchs_own_flex_attention_fails_on_no_case(monkeypatch):
    """Uncompiled, it rounds its weights after dividing them, which is worth a warning."""

    def score_mod(score, batch, head, query, key):
        return torch.where(key < query, score + head, -torch.inf)  # the first query sees nothing

    def reference(q, k, v):
        out, aux = flex_attention(q, k, v, score_mod, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    flag = "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
    monkeypatch.setattr(flag, True)  # it spares the test seconds of tracing
    found = statuses(reference, reference, *qkv(grad=False), vary=True)
    assert "pass" in found <= {"pass", "warn", "skipped"}


@pytest.mark.slow
def test_compiled_flex_attention_in_a_new_process():
    """In which nothing has loaded the compiler before the first reference does."""
    script = """if True:
        import ampcheck, pytest, torch
        from torch.nn.attention.flex_attention import flex_attention
        def reference(q, k, v):
            return torch.compile(flex_attention, fullgraph=True)(q, k, v)
        def kernel(q, k, v, scale=0.25):
            return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).bfloat16()
        args = [torch.randn(1, 2, 16, 16).bfloat16().requires_grad_() for _ in "qkv"]
        assert len(ampcheck.compare(kernel, reference, args, vary=False, strict=True)) == 4
        compiled = torch.compile(flex_attention)
        with pytest.raises(ampcheck.AuditError, match="wrong_logic"):
            ampcheck.compare(lambda *x: kernel(*x, 0.26), compiled, args, vary=False)
    """
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("made", ["inside", "outside", "argument"])
@pytest.mark.parametrize(("name", "offset"), [("causal_lower_right", 8), ("causal_upper_left", 0)])
def test_causal_biases(name, offset, made, device):
    from torch.nn.attention import bias

    def reference(q, k, v, given=None):
        if made == "inside":
            return attention(q, k, v, getattr(bias, name)(8, 16))
        return attention(q, k, v, attn_mask=mask if given is None else given)

    def kernel(q, k, v, given=None, offset=offset):
        return written_out(q, k, v, hiding(distance(8, 16) >= -offset))

    mask, construct = getattr(bias, name)(8, 16), vars(torch.Tensor).get("__new__")
    args = *qkv(8, device=device), *[mask] * (made == "argument")
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, offset=8 - offset), reference, *args) == ALL
    assert vars(torch.Tensor).get("__new__") is construct


class Window(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not attention:
            return super().__torch_function__(function, types, args, kwargs)
        return attention(*args[:3], distance().abs() < 3)


def test_a_users_own_mask_subclass():
    def reference(q, k, v):
        return attention(q, k, v, Window())

    def kernel(q, k, v, width=3):
        return written_out(q, k, v, hiding(distance().abs() < width))

    assert statuses(kernel, reference, *qkv()) == PASS
    assert failing(lambda *x: kernel(*x, 4), reference, *qkv()) == ALL


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_that_asks_for_a_kernel_without_float64(device):
    def reference(q, k, v):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return attention(q, k, v)

    args = qkv(device=device)
    assert statuses(written_out, reference, *args) == PASS
    assert failing(lambda q, k, v: written_out(q * 1.05, k, v), reference, *args) == ALL


def test_other_higher_order_ops_are_refused_in_plain_words():
    from torch._higher_order_ops.out_dtype import out_dtype

    def reference(x):
        return out_dtype(torch.ops.aten.mm.default, torch.float32, x, x)

    with pytest.raises(ValueError, match="out_dtype is a custom op"):
        rows_of(reference, reference, randn(4, 4))
