"""fp8 and TF32 with a reference in PyTorch, and the held-out kernels."""

import warnings

import pytest
from helpers import EXAMPLES, GPU, ROOT

import ampcheck

torch = pytest.importorskip("torch")
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def outcomes(kernel, reference, *args, vary=False, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = ampcheck.compare(kernel, reference, args, vary=vary, **options)
    except ampcheck.AuditError as error:
        rows = error.results
    return {(row["status"], row["reason"]) for row in rows}


PASS, FAIL = {("pass", None)}, {("fail", "over_budget")}


def widening(x, y, x_scale, y_scale):
    return (x.float() @ y.float() * x_scale * y_scale).to(BF16)


def scaled_mm(*inputs):
    return torch._scaled_mm(*inputs, out_dtype=BF16)


@pytest.mark.parametrize("reference", [widening, scaled_mm])
@pytest.mark.slow
def test_a_product_in_fp8(reference):
    from held_out_quantized import tensor_core

    def on_h100(every):
        return lambda x, y, a, b: (tensor_core(x.float(), y.float(), promote=every) * a * b).to(
            BF16
        )

    x, y = (randn(16, 4096, seed=seed).abs().to(E4M3) for seed in (0, 1))
    inputs = x, y.T, torch.tensor(0.3), torch.tensor(0.7)
    assert outcomes(scaled_mm, reference, *inputs) == PASS
    assert outcomes(on_h100(128), reference, *inputs) == PASS
    assert outcomes(on_h100(4096), reference, *inputs) == FAIL


def test_one_quantised_operand_is_no_excuse_for_fp8_tensor_cores():
    def reference(q, k, v):
        return (q.float() @ k.float().T).abs() @ v.float()

    q, k, v = randn(16, 64).abs(), randn(512, 64, seed=1).abs(), randn(512, 16, seed=2).abs()
    inputs = q.to(BF16), k.to(E4M3), v.to(E4M3)
    assert outcomes(reference, reference, *inputs) == PASS
    assert outcomes(lambda *x: reference(*x) * 0.999, reference, *inputs) != PASS


def test_flash_attention_that_casts_its_weights():
    def reference(q, k, v):
        weights = (q.float() @ k.float().mT / 8).softmax(-1)
        return (ampcheck.rounded(weights) @ v.float()).to(q.dtype)

    def kernel(q, k, v, factor=1):
        scores = q.float() @ k.float().mT / 8
        weights = (scores - scores.amax(-1, keepdim=True)).exp() * 256
        out = weights.to(E4M3).float() @ v.float() / weights.sum(-1, keepdim=True)
        return (out * factor).to(q.dtype)

    inputs = randn(32, 64).to(BF16), *(randn(256, 64, seed=seed).to(E4M3) for seed in (1, 2))
    assert {status for status, _ in outcomes(kernel, reference, *inputs, dtype="e4m3")} == {"pass"}
    assert outcomes(lambda *x: kernel(*x, 1.03), reference, *inputs, dtype="e4m3") == FAIL


def quantize(x, least=1e-12, factor=1.0):
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=least) / 448
    return (x.float() * (factor / scales)).to(E4M3), scales


@pytest.mark.parametrize(
    ("case", "options", "expected"),
    [
        ("zeros", {}, PASS),
        ("zeros", {"least": 0}, PASS | {("fail", "not_finite")}),
        ("small", {"factor": 1.02}, PASS | FAIL),
    ],
)
def test_a_quantiser(case, options, expected):
    x = randn(16, 512).to(BF16)
    assert outcomes(lambda x: quantize(x, **options), quantize, x, vary=case) == expected


def test_packed_fp4_arguments():
    def decoded(packed, swap=False):
        table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = packed.view(torch.uint8).long()
        halves = [codes >> 4, codes & 15] if swap else [codes & 15, codes >> 4]
        return torch.cat([table, -table])[torch.stack(halves, -1).flatten(-2)].to(BF16)

    packed = torch.arange(256).byte().view(16, 16).view(torch.float4_e2m1fn_x2)
    assert ampcheck.assert_accurate(decoded(packed), "cast", packed)[0]["max_abs"] == 0
    assert outcomes(lambda x: decoded(x, swap=True), decoded, packed) == {("fail", "wrong_logic")}
    assert ("skipped", "no_huge_strides") in outcomes(decoded, decoded, packed, vary=True)


def test_tf32_is_named_unless_it_is_allowed():
    def with_bits(bits):
        def cut(x):
            return (x.view(torch.int32) & -(1 << (24 - bits))).view(torch.float32)

        return lambda x, y: cut(x) @ cut(y)

    x, y = randn(32, 2048), randn(2048, 32, seed=1)
    assert outcomes(with_bits(11), torch.mm, x, y) == {("fail", "tf32")}
    assert outcomes(with_bits(11), torch.mm, x, y, dtype="tf32") == PASS
    assert outcomes(with_bits(8), torch.mm, x, y, dtype="tf32") == FAIL


def test_the_first_example_of_the_docs():
    page = (ROOT / "docs/fp8.md").read_text(encoding="utf-8")
    *silent, raising = page.split("```")[1].removeprefix("python").splitlines()
    exec("\n".join(silent), names := {})
    with pytest.raises(ampcheck.AuditError, match="% too large throughout"):
        exec(raising, names)


@pytest.mark.slow
def test_the_published_figures_hold():
    from narrow_formats import table, trials

    head, _, *rows = table(list(trials()))
    page = (ROOT / "docs/calibration.md").read_text(encoding="utf-8").partition(head)[2]
    for measured, published in zip(rows[:2], page.splitlines()[2:4], strict=True):
        ours, theirs = ([int(x) for x in row.split("|")[2:4]] for row in (measured, published))
        # A slight fault at the edge of a limit may fall either way on another processor.
        assert (ours[0] >= theirs[0] - 1, ours[1]) == (True, theirs[1])


@pytest.mark.needs("triton")
@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("place", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_triton_example(cli, place):
    def run(kernel, *more):
        named = f"{EXAMPLES}/fp8/matmul.py:{kernel}"
        where = "--backend", "triton", "--place", place
        return cli("run", "scaled_matmul", *where, "--kernel", named, *more)

    found = run("fixed").outcomes
    tiled = {key: found.pop(key) for key in list(found) if key.startswith("tiles")}
    assert (len(tiled), set(tiled.values())) == (5, PASS)
    assert set(found.values()) == {("unsupported", "refused_input")}
    assert run("faulty", "--case", "tiles").outcomes == {"tiles/out": ("fail", "wrong_logic")}
