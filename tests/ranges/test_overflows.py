"""Each planted fault is found, at its module, op, pass and line."""

import math

import pytest

pytestmark = pytest.mark.needs("torch")

SCALED = """
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale={scale})
    for _ in range({steps}):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update({update})
"""


@pytest.mark.parametrize(
    "call",
    [
        "model(x)",
        "model.forward(x)",
        "torch.inference_mode()(model)(x)",
        "torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()",
    ],
)
def test_an_overflow_that_leaves_a_finite_answer(ranges, call):
    ran = ranges("model, x = Net(Norm()).half(), x.half() * 300", call)
    assert (ran.code, ran.first) == (1, ("norm", "pow", "forward", ran.line("# squares")))
    model, x, found = ran.variables["model"], ran.variables["x"], ran.document["first_overflow"]
    assert model(x).isfinite().all()
    assert found["magnitude"] == pytest.approx(model.up(x).abs().max().item() ** 2)
    assert (found["file"], ran.document["scale_by"]) == ("train.py", None)
    assert "run norm in fp32 or bf16" in ran.said


@pytest.mark.parametrize(
    ("code", "op", "magnitude"),
    [
        ("h.mul_(400)", "mul_", 120_000),
        ("torch.mul(h, h, out=torch.empty_like(h))", "mul", 90_000),
        ("torch._foreach_mul_([h[:1], h[1:]], 400)", "_foreach_mul_", 120_000),
        ("(h.float() * 1000).half()", "_to_copy", 300_000),
        ("h[0] = h.float().square().sum()", "copy_", 90_001),
        ("h[None] @ h[:, None]", "mm", 90_001),
        ("torch.inference_mode()(torch.kron)(h, h)", "mul", 90_000),
        ("(h / 20).exp()", "exp", math.exp(15)),
        ("(h * -400).softmax(0)", "mul", 120_000),
        ("(h * 400).clamp(max=1000)", "mul", 120_000),
        ("(h * 400).nan_to_num()", "mul", 120_000),
        ("(h * 400 / 60_000).tanh()", "mul", 120_000),
        ("big = h * 400; big.tanh(); big.argmax()", "mul", 120_000),
        ("torch.ones(2).half() * -60_000 + -60_000", "add", 120_000),
        ("h.masked_fill(h < 2, -math.inf) * 400", "mul", 120_000),
        ("(h.float() * 300).to(torch.float8_e5m2)", "_to_copy", 90_000),
        ("(h * 2).to(torch.float8_e4m3fn)", "_to_copy", 600),
        ("(h.bfloat16() * 2.0**100).square()", "pow", 90_000 * 2.0**200),
    ],
)
def test_an_overflow_outside_any_module(ranges, code, op, magnitude):
    ran = ranges("h = torch.tensor([1.0, 300]).half()", f"{code}  # here")
    assert (ran.code, ran.first) == (1, ("", op, "forward", ran.line("# here")))
    assert ran.document["first_overflow"]["magnitude"] == pytest.approx(magnitude, rel=1e-3)


@pytest.mark.parametrize(
    "call",
    [
        "model(x)",
        "torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)",
        "torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)",
    ],
)
@pytest.mark.parametrize("steep", ["x * 1000", "Steep.apply(x)", "x.clone().mul_(1000)"])
def test_a_backward_op_has_the_line_of_its_forward(ranges, call, steep):
    ran = ranges(
        f"""
        class Steep(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x)
            backward = staticmethod(lambda ctx, g: g * 1000)

        class Gain(nn.Module):
            def forward(self, x):
                x = x.sin()
                x = {steep}  # here
                return x + 1

        model = nn.ModuleDict(dict(gain=Gain()))
        model.forward = lambda x: model.gain(x)
        x = x.half().requires_grad_()
        {call}.backward(torch.full_like(x, 96))
        """
    )
    assert (ran.code, ran.first) == (1, ("gain", "mul", "backward", ran.line("# here")))
    assert ran.document["first_overflow"]["magnitude"] == 96_000
    assert ran.document["scale_by"]["max"] == 0.5


def test_a_backward_overflow_that_no_scale_cures(ranges):
    """The derivative of rsqrt cubes its result, before that meets the gradient."""
    model = "model = Net(Norm()); model.up.weight.data /= 100; model.up.bias.data /= 100"
    ran = ranges(model, SCALED.format(scale=1.0, steps=3, update=""))
    assert ran.variables["scaler"].get_scale() == 1 / 8
    assert (ran.code, ran.first) == (1, ("norm", "pow", "backward", ran.line("# normalises")))
    assert ran.document["scale_by"] is None
    assert ran.document["advice"] == "No loss scale helps: run norm in fp32 or bf16."


def test_a_grad_scaler_does_not_excuse_the_forward_pass(ranges):
    ran = ranges("model, x = Net(), x * 3e4", SCALED.format(scale=1.0, steps=2, update=""))
    assert (ran.code, ran.first[0], ran.first[2]) == (1, "up", "forward")


@pytest.mark.parametrize(
    "loop",
    [
        SCALED.format(scale=2.0**40, steps=3, update=""),
        SCALED.format(scale=1.0, steps=12, update="2.0**30"),
    ],
    ids=["from the start", "later"],
)
def test_a_grad_scaler_that_never_recovers(ranges, plainly, loop):
    ran = ranges("model = Net()", loop)
    assert (ran.code, ran.first[2]) == (1, "backward")
    scale = float(ran.document["advice"].rpartition("init_scale=")[2].rstrip("."))
    followed = plainly("model = Net()", SCALED.format(scale=scale, steps=3, update=""))
    assert followed["scaler"].get_scale() == scale


@pytest.mark.parametrize(
    ("code", "op", "pass_", "cause"),
    [
        ("x.masked_fill(x < 9, -math.inf).softmax(-1)", "_softmax", "forward", "undefined"),
        ("F.normalize(x.half() * 0)", "div", "forward", "undefined"),
        (
            "x.requires_grad_().relu().mul(0).sqrt().sum().backward()",
            "div",
            "backward",
            "undefined",
        ),
        ("torch.from_numpy(x.numpy() * math.nan).sum().item()", "lift_fresh", "forward", "unseen"),
        ("(x.requires_grad_() + math.inf).sum().backward()", "add", "forward", "written"),
    ],
)
def test_an_inf_or_nan_that_is_no_overflow(ranges, code, op, pass_, cause):
    ran = ranges(f"{code}  # here")
    assert (ran.code, ran.first) == (1, ("", op, pass_, ran.line("# here")))
    assert ran.document["first_overflow"]["cause"] == cause


@pytest.mark.parametrize("kind", ["", "foreach=True"])
def test_adam_on_fp16_weights(ranges, kind):
    ran = ranges(
        f"""
        model = Net().half()
        F.cross_entropy(model(x.half()), y).backward()
        torch.optim.Adam(model.parameters(), {kind}).step()  # here
        """
    )
    assert not ran.variables["model"].up.weight.isfinite().all()
    assert (ran.code, *ran.first[2:]) == (1, "optimizer", ran.line("# here"))
    assert "addcdiv_" in ran.first[1]
    assert "keep the weights" in ran.document["advice"]


def test_two_models_keep_their_modules_apart(ranges):
    ran = ranges("a, b = Net(Norm()).half(), Net(Norm()).half(); a(x.half()); b(x.half() * 300)")
    assert ran.first[0] == "norm#2"
    assert ran.row("norm", "forward")["headroom"] > 0 > ran.row("norm#2", "forward")["headroom"]


def test_an_overflow_in_compiled_code(ranges):
    ran = ranges(
        """
        def square(x):
            return x * x

        torch.compile(square, backend="aot_eager")(x.half() * 300)
        """
    )
    assert (ran.code, *ran.first[1:]) == (1, "mul", "forward", ran.line("def square"))
    assert "TORCH_COMPILE_DISABLE=1" in ran.said


def test_an_overflow_in_a_thread(ranges):
    ran = ranges(
        """
        from concurrent.futures import ThreadPoolExecutor
        model = Net(Norm()).half()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda gain: model(x.half() * gain).sum().backward(), [1, 300, 1]))
        """
    )
    assert (ran.code, ran.first) == (1, ("norm", "pow", "forward", ran.line("# squares")))
    assert ran.document["complete"]


def test_one_overflow_late_in_a_run(ranges):
    ran = ranges("for step in range(40): Norm()(x.half() * (300 if step == 37 else 1))")
    assert (ran.code, ran.first[:2]) == (1, ("Norm", "pow"))


@pytest.mark.parametrize("is_written", [False, True])
def test_a_weight_that_was_never_initialised_is_named(ranges, is_written):
    ran = ranges(f"""
        weight = nn.Parameter(torch.empty(8, 4))
        if {is_written}:
            nn.init.normal_(weight)
        x.half() @ weight.half()  # uses
    """)
    note = f"mm at train.py:{ran.line('# uses')} reads a tensor from torch.empty"
    assert (ran.code, note in ran.said) == (0, not is_written)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_running_variance_that_outgrows_fp16(ranges, dtype):
    code = f"""
        norm = nn.BatchNorm1d(2, momentum=1.0).to(torch.{dtype})
        norm(torch.tensor([[256.0, 1], [-256, 2]], dtype=torch.{dtype}))  # updates
    """
    ran = ranges(code, options=["--dtype", "fp16"])
    assert (ran.code, ran.first[1:]) == (1, ("native_batch_norm", "forward", ran.line("# updates")))
    assert ran.document["first_overflow"]["magnitude"] == 2 * 256**2
    assert ran.variables["norm"].running_var[1] == 0.5  # updated once


def test_running_statistics_only_pass_on_an_earlier_overflow(ranges):
    ran = ranges("""
        model = Net(nn.BatchNorm1d(32))
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y)
            (loss * 1e8).backward()
            torch.optim.SGD(model.parameters(), 1e-10).step()
    """)
    assert (ran.code, "Gradients overflow: multiply the loss scale by 2^-" in ran.said) == (1, True)


def test_a_gradscalers_own_scale_is_not_ported(ranges):
    code = """
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(torch.optim.SGD(model.parameters(), 0.01))
        scaler.update()
    """
    ran = ranges(code, options=["--dtype", "fp16"])
    assert (ran.code, ran.variables["scaler"].get_scale()) == (0, 65536)


def test_a_gradscaler_that_is_still_probing(ranges):
    steps = SCALED.format(scale=1024, steps=2, update="2.0**30")
    ran = ranges("model = Net()", steps)
    assert (ran.code, "it will lower that by itself" in ran.said) == (0, True)
