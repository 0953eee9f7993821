"""The figures, against arithmetic and plain hooks; and the advice, by following it."""

import gc
import math

import pytest

pytestmark = pytest.mark.needs("torch")

HOOKED = """
    model, peaks = Net().half(), {}
    for name, module in model.named_children():
        module.register_forward_hook(
            lambda _, __, out, name=name: peaks.setdefault(name, []).append(out.abs().max().item())
        )
    for step in range(20):
        model(x.half() * (9 if step == 13 else 1))
"""
STEP = """
    model = nn.Sequential(*(Net(Norm()) if at == 2 else nn.Linear(8, 8) for at in range(3)))
    model = model.to(torch.{dtype})
    out = model(x.to(torch.{dtype}) * {gain})
    (F.cross_entropy(out.float(), y) * {scale}).backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters()])
"""


def step(dtype="float16", scale=1.0, gain=1):
    return STEP.format(dtype=dtype, scale=scale, gain=gain)


def test_the_largest_magnitude_is_that_of_any_step(ranges, plainly):
    ran, peaks = ranges(HOOKED), plainly(HOOKED)["peaks"]
    for name in ("up", "down"):
        row = ran.row(name, "forward")
        assert row["max_abs"] == pytest.approx(max(peaks[name]), rel=2**-10)
        assert row["headroom"] == pytest.approx(math.log2(65504 / max(peaks[name])), abs=0.01)
    order = [row["module"] for row in ran.document["modules"] if row["pass"] == "forward"]
    assert order[-4:] == ["up", "norm", "Net", "down"]
    assert (ran.document["dtype"], ran.document["scale_by"]) == ("fp16", None)


@pytest.mark.parametrize(
    ("dtype", "target", "lost", "subnormal"),
    [
        ("float16", [], 2 / 8, 4 / 8),
        ("float32", ["--dtype", "fp16"], 2 / 8, 4 / 8),
        ("bfloat16", ["--dtype", "half"], 2 / 8, 4 / 8),
        ("float32", ["--dtype", "e5m2"], 4 / 8, 2 / 8),
        ("float32", ["--dtype", "float8_e4m3fn"], 7 / 8, 0),
        ("float32", [], 0, 0),
    ],
)
def test_the_shares_that_are_lost_and_subnormal(ranges, dtype, target, lost, subnormal):
    ran = ranges(
        f"""
        class Shrink(nn.Module):
            def forward(self, x):
                return x * 2.0**-20

        values = [0, 0] + [2.0**e for e in (-8, -7, -1, 1, 4, 5, 8)] + [2.0**15]
        Shrink()(torch.tensor(values, dtype=torch.{dtype}).repeat(9000))
        """,
        options=target,
    )
    row = ran.row("Shrink", "forward")
    assert (row["underflow"], row["subnormal"]) == pytest.approx((lost, subnormal), abs=0.002)
    assert row["max_abs"] == 2**-5


def test_the_window_of_known_gradients(ranges):
    ran = ranges(
        """
        w = torch.ones(1000, dtype=torch.float16, requires_grad=True)
        slopes = torch.tensor([2.0**-60] * 9 + [2.0**-30] * 990 + [2.0**-3])
        (w.float() * slopes).sum().backward()
        """
    )
    # 2^-25 is the least that fp16 rounds up from, and 2^15 its largest power of two.
    assert (ran.code, ran.document["scale_by"]) == (0, {"min": 2.0**5, "max": 2.0**18})
    assert ran.document["advice"] == "Gradients are lost to zero: multiply the loss scale by 2^14."


@pytest.mark.parametrize(
    ("largest", "most"), [(20_000, 2), (30_000, 1), (60_000, 1), (120_000, 0.25)]
)
def test_an_untried_scale_gets_a_margin(ranges, largest, most):
    ran = ranges(f"(x.half().requires_grad_().float() * {largest}).sum().backward()")
    assert ran.document["scale_by"]["max"] == most


def test_gradients_that_span_too_much(ranges):
    ran = ranges(
        """
        model = nn.ModuleDict(dict(quiet=nn.Linear(8, 8), loud=nn.Linear(8, 8))).half()
        model.forward = lambda x: model.quiet(x).float().sum() * 1e-14 + model.loud(x).sum()
        model(x.half()).backward()
        """
    )
    assert (ran.code, ran.document["scale_by"]) == (0, None)
    assert "Loss scale: none works" in ran.said
    largest, smallest = ran.document["advice"].split(" or the smallest ")
    assert ("loud" in largest, "quiet" in largest) == (True, False)
    assert ("loud" in smallest, "quiet" in smallest) == (False, True)


@pytest.mark.parametrize("scale", [2.0**-30, 1.0, 2.0**30])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_scales_inside_the_window_work_and_those_outside_do_not(ranges, plainly, dtype, scale):
    ran = ranges(step(dtype, scale), options=["--dtype", "fp16"])
    assert ran.code == (scale > 1)
    least, most = (scale * ran.document["scale_by"][end] for end in ("min", "max"))
    true = plainly(step("float64"))["gradients"]

    def spoiled(scale):
        got = plainly(step(scale=scale))["gradients"]
        return (~got.isfinite()).sum(), ((got == 0) & (true != 0)).float().mean()

    for inside in (least, most):
        not_finite, lost = spoiled(inside)
        assert (not_finite, lost <= 0.01) == (0, True)
    assert spoiled(most * 4)[0] > 0
    assert spoiled(least / 64)[1] > 0.01


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_predicted_overflow_happens_and_the_advice_cures_it(ranges, plainly, dtype):
    real = ranges(step(gain=1000))
    predicted = ranges(step(dtype, gain=1000), options=["--dtype", "fp16"])
    assert (predicted.code, predicted.first) == (real.code, real.first)
    assert real.first == ("Sequential.2.norm", "pow", "forward", real.line("# squares"))
    assert predicted.document["advice"].endswith("run Sequential.2.norm in fp32 or bf16.")
    assert ranges(step(dtype, gain=1000)).code == 0

    cure = "narrow = Norm.forward; Norm.forward = lambda self, x: narrow(self, x.float()).half()"
    true = plainly(step("float64", gain=1000))["gradients"]
    for parts, is_right in (([], False), ([cure], True)):
        got = plainly(*parts, step(gain=1000, scale=1024))["gradients"].double() / 1024
        assert ((got - true).norm() < 0.01 * true.norm()) == is_right
    assert ranges(cure, step(gain=1000, scale=1024)).code == 0


@pytest.mark.parametrize(
    ("code", "op"),
    [
        ("F.normalize(h * 0)", "div"),
        ("(h * 0 + 1e-10).log()", "log"),
        ("(h.pow(3) * 0.04).tanh()", None),
        ("(h.pow(3) * 1e-5).tanh()", "pow"),
    ],
)
def test_a_prediction_agrees_with_fp16(ranges, code, op):
    for dtype in ("float32", "float16"):
        script = f"h = torch.tensor([[1, 50]], dtype=torch.{dtype}); {code}"
        ran = ranges(script, options=["--dtype", "fp16"])
        assert (ran.code, ran.first and ran.first[1]) == (bool(op), op)


def test_an_overflow_of_fp8_is_predicted(ranges):
    script = "nn.ReLU()(torch.tensor([100.0])) * 5"
    assert ranges(script, options=["--dtype", "e5m2"]).code == 0
    ran = ranges(script, options=["--dtype", "e4m3"])
    assert (ran.code, ran.first[1]) == (1, "mul")
    assert "The result reaches 500, and e4m3 ends at 448." in ran.said


@pytest.mark.parametrize(
    "update",
    [
        "torch.optim.SGD(model.parameters(), 0.01).step()",
        "torch.optim.SGD(model.parameters(), 0.01, foreach=True).step()",
        "torch.optim.AdamW(model.parameters(), 5e-4, weight_decay=0, fused=True).step()",
        "model.weight.data -= 0.01 * model.weight.grad",
    ],
)
def test_updates_that_are_too_small(ranges, plainly, update):
    script = f"""
        model = nn.Linear(8, 256, bias=False).to(torch.{{}})
        model(x.to(model.weight.dtype)).square().mean().mul(64).backward()
        before = model.weight.detach().clone()
        {update}
        unchanged = (model.weight == before).float().mean().item()
    """
    unchanged = plainly(script.format("bfloat16"))["unchanged"]
    assert 0.1 < unchanged < 0.9
    real = ranges(script.format("bfloat16"))
    predicted = ranges(script.format("float32"), options=["--dtype", "bf16"])
    for ran in (real, predicted):
        assert ran.document["lost_updates"] == pytest.approx(unchanged, abs=0.02)
        assert "keep the weights in fp32" in ran.document["advice"]
    assert not ranges(script.format("float32")).document["lost_updates"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps(ranges):
    gc.collect()
    gc.freeze()  # so that the script counts only what is new
    try:
        ran = ranges(
            """
            import gc
            model, counts = Net(Norm()).half(), []
            for step in range(60):
                hidden = model(x.half() * 300).masked_fill(x[:, :4] > 1, -math.inf).exp()
                nn.CrossEntropyLoss()(hidden, y).backward()
                if step in (17, 59):
                    gc.collect()
                    counts.append(sum(1 + len(gc.get_referents(x)) for x in gc.get_objects()))
            """
        )
    finally:
        gc.unfreeze()
    early, late = ran.variables["counts"]
    # Objects and references, and under one for each step. Bytes would jump as hash tables resize.
    assert late - early < 59 - 17
    assert ran.document["ops"] > 2000


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_flash_attention_is_repeated_with_its_logsumexp_in_fp32(ranges):
    ran = ranges("""
        given = []

        def backward(gradient, q, k, v, out, logsumexp, *_, **__):
            '''As CUDA's kernel: 16 bits only, and it takes the logsumexp's dtype on trust.'''
            if q.element_size() != 2:
                raise RuntimeError("FlashAttention only supports fp16 and bf16")
            given.append((q.dtype, logsumexp.dtype))
            return gradient / 1024, gradient / 1024, gradient / 1024

        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", backward, "CPU")
            q = torch.randn(1, 2, 4, 8).half().requires_grad_()
            (F.scaled_dot_product_attention(q, q, q).float().sum() * 1e-9).backward()
    """)
    dtypes = [tuple(map(str, each)) for each in ran.variables["given"]]
    assert dtypes == [("torch.float16", "torch.float32"), ("torch.bfloat16", "torch.float32")]
    assert "could not be repeated" not in ran.said
