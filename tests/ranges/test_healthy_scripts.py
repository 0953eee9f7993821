"""Scripts as people write them get no finding, and compute the same bits as unwatched."""

import pytest

pytestmark = pytest.mark.needs("torch")

TRAIN = """
    optimizer = {optimizer}
    scaler = torch.amp.GradScaler("cpu", {scaler})
    for step in range({steps}):
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy({forward}, y) / 2
            scaler.scale(loss).backward()
        {clip}
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad({zero})
        loss.item()
    result = [*model.parameters(), torch.rand(1)]
"""


def training(model="model = Net()", **changes):
    usual = {
        "optimizer": "torch.optim.AdamW(model.parameters())",
        "scaler": "init_scale=2.0**21",
        "steps": 5,
        "forward": "model(x)",
        "clip": "",
        "zero": "",
    }
    return model, TRAIN.format(**usual | changes)


def attention(masking, after="", dtype="float16"):
    return (
        f"""
        dtype = torch.{dtype}
        low, q = torch.finfo(dtype).min, (torch.randn(2, 6, 8) * 2).to(dtype).requires_grad_()
        causal = torch.ones(6, 6, dtype=torch.bool).triu(1)
        padding = torch.tensor([[False] * 6, [False] * 4 + [True] * 2])[:, None]
        scores = q @ q.mT
        weights = ({masking}).softmax(-1){after}
        out = weights @ q
        out.float().sum().backward()
        result = [out, q.grad]
        """,
    )


CLIP = "scaler.unscale_(optimizer); nn.utils.clip_grad_norm_(model.parameters(), 1, {}).item()"
CHECKPOINT = "torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant={})"
FUNCTION = """
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2))
        backward = staticmethod(lambda ctx, g: torch.from_numpy(g.numpy() + g.numpy()))
    model = Net()
"""
ADDED = "torch.zeros(6, 6, dtype=dtype).masked_fill(causal, {})"

SCRIPTS = {
    "a GradScaler that probes": training(),
    "and clipping": training(clip=CLIP.format("foreach=False")),
    "and foreach": training(
        optimizer="torch.optim.Adam(model.parameters(), foreach=True)",
        clip=CLIP.format("foreach=True"),
        zero="set_to_none=False",
    ),
    "and a fused optimizer": training(
        optimizer="torch.optim.AdamW(model.parameters(), fused=True)"
    ),
    "and checkpoints": training(forward=CHECKPOINT.format(False)),
    "and reentrant checkpoints": training(forward=CHECKPOINT.format(True)),
    "and a Function in NumPy": training(FUNCTION, forward="Double.apply(model(x))"),
    "and torch.compile": training("model = torch.compile(Net(), backend='aot_eager')"),
    "and layers with state": training(
        "model = Net(nn.Sequential(nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.1)))"
    ),
    "and a transformer layer": training(
        "model = Net(nn.TransformerEncoderLayer(32, 2, 32))",
        forward="model(x[:, None])[:, 0]",
    ),
    "a mask of -inf": attention("scores.masked_fill(causal, -math.inf)"),
    "a mask in place": attention("scores.masked_fill_(causal, low).div_(0.5)"),
    "a mask by where": attention("torch.where(causal, torch.tensor(low, dtype=dtype), scores)"),
    "a mask by triu": attention("scores + torch.full((6, 6), -math.inf, dtype=dtype).triu(1)"),
    "a mask by log": attention("scores + (~causal).to(dtype).log()"),
    "a mask by a product": attention("scores + (1 - (~padding).to(dtype)) * low"),
    "a mask that is subtracted": attention("scores - (padding * 1e9).to(dtype)"),
    "two masks": attention(f"scores + ({ADDED.format('low')} + padding.to(dtype) * low)"),
    "two masks in bf16": attention(
        f"scores + {ADDED.format('low')} + padding.to(dtype) * low", dtype="bfloat16"
    ),
    "fully masked rows": attention(
        "scores.masked_fill(padding.mT, -math.inf)", ".masked_fill(padding.mT, 0)"
    ),
    "fully masked rows in one kernel": (
        """
        q = torch.randn(1, 2, 4, 8).half().requires_grad_()
        out = F.scaled_dot_product_attention(q, q, q, torch.ones(4, 4, dtype=torch.bool).tril(-1))
        out.sum().backward()
        result = [out, q.grad]
        """,
    ),
    "sampling from the top k": (
        """
        logits = Net().half()(x.half()).detach()
        logits[logits < logits.topk(2).values[:, -1:]] = -math.inf
        result = [torch.multinomial((logits / 0.7).softmax(-1), 1), logits.log_softmax(-1).exp()]
        """,
    ),
    "a running best": (
        """
        best = torch.tensor([math.inf] * 8)
        worst = torch.full((8,), -math.inf).half()
        result = [best.minimum(x[0]), worst.maximum(x[0].half())]
        """,
    ),
    "a log that is guarded": ("result = [torch.where(x > 0, x.log(), 0)]",),
    "T5's buckets": (
        """
        distance = torch.arange(9)
        result = [torch.where(distance < 4, distance, 4 + (distance / 4).log().long())]
        """,
    ),
    "a cast to fp8 after a clamp": (
        "result = [(x * 1000).clamp(-448, 448).to(torch.float8_e4m3fn).float()]",
    ),
    "missing values": (
        "data = torch.tensor([1, math.nan]); result = [data.half().nan_to_num(), data.nansum()]",
    ),
    "memory that held NaN": (
        """
        for _ in range(20):
            torch.from_numpy(torch.zeros(64).numpy() + math.nan).clone().nan_to_num()
            cache = torch.empty(8, 8).index_copy_(0, torch.tensor([0]), x[:1]).half()
        result = [cache[0]]
        """,
    ),
    "GPT-2's GELU": (
        """
        h = torch.tensor([-45.0, 1, 50], dtype=torch.float16, requires_grad=True)
        out = 0.5 * h * (1 + torch.tanh(0.7979 * (h + 0.044715 * h.pow(3))))
        out.sum().backward()
        result = [out, h.grad]
        """,
    ),
    "inference": (
        """
        model = nn.Sequential(nn.Conv1d(16, 4, 3), nn.LSTM(6, 4)).eval()
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            result = [model(x)[0].reshape(-1).to(torch.float16), torch.einsum("ij,kj", x, x)]
            result += [torch.cdist(x.repeat(2, 1), x), F.rms_norm(x, [8]), x.contiguous().float()]
        """,
    ),
    "a gradient penalty": (
        """
        model = Net()
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.norm().backward()
        result = [model.up.weight.grad]
        """,
    ),
    "torch.func": ("result = [torch.func.vmap(torch.func.grad(lambda v: v.sin().sum()))(x)]",),
    "a sparse gradient": (
        """
        table = nn.Embedding(4, 8, sparse=True)
        table(y).sum().backward()
        torch.optim.SparseAdam(table.parameters()).step()
        result = [table.weight, torch.fft.rfft(x).abs()]
        """,
    ),
    "a lazy module": (
        "result = [nn.LazyLinear(3)(x), nn.Linear(8, 2, device='meta').bias.numel() * x]",
    ),
    "a DataLoader's worker": (
        """
        loader = torch.utils.data.DataLoader(x, 8, shuffle=True, num_workers=1)
        result = [Net().half()(batch.half()) for batch in loader]
        """,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCRIPTS)
def test_no_finding_and_the_same_bits(ranges, plainly, name):
    ran = ranges(*SCRIPTS[name])
    assert (ran.code, ran.first) == (0, None), ran.said
    got, expected = ran.variables["result"], plainly(*SCRIPTS[name])["result"]
    assert [each.tolist() for each in got] == [each.tolist() for each in expected]
    if scaler := ran.variables.get("scaler"):
        halvings = 21 - int(scaler.get_scale()).bit_length() + 1
        assert ran.document["grad_scaler"]["skipped"] == halvings > 0


def test_a_grad_scaler_that_probes_late(ranges):
    ran = ranges(*training(scaler="init_scale=2.0**14, growth_interval=1", steps=12))
    assert (ran.code, ran.document["grad_scaler"]["steps"]) == (0, 12)
    # Each step that is taken doubles the scale, and each that is skipped halves it.
    skipped = ran.document["grad_scaler"]["skipped"]
    assert ran.variables["scaler"].get_scale() == 2.0 ** (14 + 12 - 2 * skipped)
    assert skipped > 0


@pytest.mark.parametrize("mask", ["-1e9", "low", "-1e4", "-math.inf"])
def test_a_mask_is_not_predicted_to_overflow(ranges, mask):
    script = attention(f"scores + {ADDED.format(mask)}", dtype="float32")
    ran = ranges(*script, options=["--dtype", "fp16"])
    assert ran.code == 0
    assert ran.row("", "forward")["max_abs"] < 1000


@pytest.mark.slow
def test_a_script_may_make_a_subclass_of_tensor(ranges, plainly):
    script = """
        from torch.nn.attention.bias import causal_lower_right
        q = torch.randn(1, 2, 8, 16).half()
        out = F.scaled_dot_product_attention(q[:, :, :4], q, q, causal_lower_right(4, 8))
    """
    found = ranges(script)
    assert found.code == 0
    assert found.variables["out"].equal(plainly(script)["out"])
