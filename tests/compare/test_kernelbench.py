"""`ampcheck compare`. A worker takes seconds to start, so one model holds several faults."""

import shlex
import textwrap

import numpy as np
import pytest
from helpers import EXAMPLES, ROOT

from ampcheck._compare.kernelbench.source import Source, parse_settings

torch_only = pytest.mark.needs("torch")
SOFTMAX = EXAMPLES / "kernelbench"
SMALL = ("--set", "batch_size=4", "--set", "dim=4096")


def model(name, forward, init="pass", top=""):
    def block(text):
        return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

    return (
        f"import os, time, torch\nfrom torch import nn\nF = nn.functional\n{top}\n"
        f"class {name}(nn.Module):\n"
        f"    def __init__(self, dim):\n        super().__init__()\n{block(init)}\n"
        f"    def forward(self, x, index):\n{block(forward)}\n"
    )


def problem(forward="return x.relu()", init="pass"):
    return model("Model", forward, init) + (
        "rows, dim = 16, 64\nshape = (rows, dim)\nname, HUGE = 'relu', int('1048576')\n"
        "def get_inputs(): return [torch.rand(shape), torch.randint(0, rows, (8,))]\n"
        "def get_init_inputs(): return [dim]\n"
    )


def compare(cli, reference, solution, *options):
    files = cli.write("problem.py", reference), cli.write("solution.py", solution)
    saved = () if "--json" in options else ("--json", "results.json")
    return cli("compare", *files, *saved, *options)


def statuses(ran):
    return {row["status"] for row in ran.rows.values()} - {"skipped"}


@torch_only
@pytest.mark.slow
def test_the_documented_example(cli):
    files = SOFTMAX / "problem.py", SOFTMAX / "zeros.py"
    zeros = cli("compare", *files, *SMALL, "--json", "results.json")
    assert (zeros.code, statuses(zeros)) == (1, {"fail"})
    row = zeros.rows["problem/example/torch/cpu/fp32/out"]
    assert row["max_abs"] < 1e-2  # so the benchmark's check for 16 bits accepts it, even this small
    assert row["judged"] == 4 * 4096
    saved = cli.write("saved.json", (cli.folder / "results.json").read_text())
    assert cli("report", "--from", saved).code == 1

    again = cli(*shlex.split(row["command"])[1:], "--json", "results.json")
    assert again.rows == {row["id"]: row}

    sound = cli("compare", files[0], SOFTMAX / "sound.py", *SMALL, "--strict")
    page = (ROOT / "docs/kernelbench.md").read_text(encoding="utf-8")
    assert sound.code == 0
    assert sound.out.splitlines()[-1] in page


@torch_only
@pytest.mark.slow
def test_fp32_is_the_default(cli):
    forward = """
        assert x.dtype is torch.float32
        return dict(sound=x.sin(), rounded=x.half().float().sin())
    """
    reference = problem("return dict(sound=x.sin(), rounded=x.sin())")
    ran = compare(cli, reference, model("ModelNew", forward), "--case", "example")
    found = {(row["dtype"], row["tensor"]): row["status"] for row in ran.rows.values()}
    assert (found["fp32", "out"], found["fp32", "out:rounded"]) == ("pass", "fail")
    assert (ran.code, {dtype for dtype, _ in found}) == (1, {"fp32"})


@torch_only
@pytest.mark.slow
def test_the_solution_starts_from_the_problems_globals(cli):
    reference = """
        import dataclasses, torch
        from steps_of_model import step
        width, gain = 64, 2
        half = width // 2
        table = torch.randn(width)

        @dataclasses.dataclass
        class Config:
            shift: int

        class Model(torch.nn.Module):
            def __init__(self, config):
                super().__init__()
                self.config = config
            def forward(self, x):
                return dict(cut=x[:, :half] + self.config.shift, table=x * table,
                            gain=x * gain, step=step(x))

        def get_inputs(): return [torch.rand(8, width)]
        def get_init_inputs(): return [Config(3)]
    """
    solution = """
        from steps_of_model import step
        gain = 4

        class ModelNew(Model):
            def forward(self, x):
                assert (width, half) == (32, 16)
                return dict(cut=x[:, :half] + self.config.shift, table=x * table,
                            gain=x * gain, step=step(x))
    """
    cli.write("old/steps_of_model.py", "def step(x): return -x")
    cli.write("new/steps_of_model.py", "def step(x): return +x")
    files = cli.write("old/problem.py", reference), cli.write("new/solution.py", solution)
    ran = cli("compare", *files, "--set", "width=32", "--case", "example", "--json", "results.json")
    # What the solution defines or imports is its own, and does not reach the reference.
    assert {row["tensor"]: row["status"] for row in ran.rows.values()} == {
        "out": "pass",
        "out:table": "pass",
        "out:gain": "fail",
        "out:step": "fail",
    }


@torch_only
@pytest.mark.slow
def test_what_the_benchmarks_own_check_lets_through(cli):
    import torch

    reference = """
        y = self.norm(x)
        return dict(right=-x, relu=x.relu(), abs=x.abs(), stale=x.exp(), norm=y,
                    lacking=self.other(x), patched=torch.sin(x), remembered=x * 2,
                    batch=self.batch(x))
    """
    solution = """
        self.memory = getattr(self, "memory", x * 2)
        y = F.layer_norm(x, x.shape[1:], None, self.norm.bias)
        batch = F.batch_norm(x.float(), None, None, training=True) * self.batch.weight
        batch = (batch + self.batch.bias).to(x.dtype)
        return dict(right=-x, relu=x + 0, abs=x + 0, stale=torch.empty_like(x), norm=y,
                    lacking=F.rms_norm(x, x.shape[1:]), patched=torch.sin(x),
                    remembered=self.memory, batch=batch)
    """
    init = "self.norm, self.batch = nn.LayerNorm(dim), nn.BatchNorm1d(dim)"
    sin = torch.sin
    ran = compare(
        cli,
        problem(reference, f"{init}; self.other = nn.RMSNorm(dim)"),
        model("ModelNew", solution, init, "torch.sin = torch.cos"),
        *("--dtype", "bf16", "--case", "example", "--case", "normal"),
    )
    assert (ran.code, torch.sin) == (1, sin)

    def failed(case):
        rows = (row for row in ran.rows.values() if (row["case"], row["status"]) == (case, "fail"))
        return {row["tensor"].removeprefix("out:") for row in rows}

    always = {"stale", "patched", "batch.running_mean", "batch.running_var"}
    assert failed("example") == always | {"remembered"}
    assert failed("normal") == always | {"relu", "abs", "norm", "lacking"}
    assert ran.outcomes["example/weight:other.weight"] == ("unsupported", "no_counterpart")


@torch_only
@pytest.mark.slow
def test_a_sound_solution_with_weights_of_its_own_making(cli):
    reference = problem(
        "return self.norm(self.linear(x)).tanh()[index]",
        "self.linear, self.norm = nn.Linear(dim, dim), nn.BatchNorm1d(dim)",
    )
    init = """
        assert dim == DIM == 32
        linear = nn.Linear(dim, dim)
        self.w = nn.Parameter(linear.weight.t().contiguous())
        self.b = nn.Parameter(linear.bias[None].clone())
        self.beta, self.gamma = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.ones(dim))
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("var", torch.ones(dim))
    """
    forward = """
        self.cached = getattr(self, "cached", self.gamma.float())
        mean, var, y = self.mean.float(), self.var.float(), x.float() @ self.w.float() + self.b
        y = F.batch_norm(y, mean, var, self.cached, self.beta.float(), True)
        self.mean.copy_(mean), self.var.copy_(var)
        return torch.from_numpy(y.tanh().numpy()).to(x.dtype)[index]
    """
    solution = model("ModelNew", forward, init, "dim = 64\nDIM = dim")
    cases = (word for case in ("example", "normal", "strided") for word in ("--case", case))
    options = "--dtype", "fp16,bf16,fp32", "--set", "dim=32", "--strict", *cases
    ran = compare(cli, reference, solution, *options)
    assert (ran.code, statuses(ran)) == (0, {"pass"})
    tensors = {"out", "out:norm.running_mean", "out:norm.running_var"}
    assert {row["tensor"] for row in ran.rows.values()} == tensors
    assert len(ran.rows) == 3 * 3 * 3


@torch_only
@pytest.mark.slow
def test_dropout_gradients_and_a_write_to_the_input(cli):
    forward = """
        assert not self.training
        if x.dtype is torch.float16:
            return x.detach().relu_() * self.scale.detach()
        if x.dtype is torch.bfloat16:
            return (x.relu() * self.scale).detach()
        return x.relu() * self.scale.detach()
    """
    init = "self.scale = nn.Parameter(torch.randn(dim))"
    ran = compare(
        cli,
        problem("return F.dropout(x.relu() * self.scale, 0.5, self.training)", init),
        model("ModelNew", forward, f"torch.rand(1); {init}"),
        *("--dtype", "fp16,bf16,fp32", "--case", "normal", "--grad"),
    )
    found = {(r["dtype"], r["tensor"]): (r["status"], r["reason"]) for r in ran.rows.values()}
    assert found["fp16", "out"] == ("fail", "input_modified")
    assert found["bf16", "out"] == found["fp32", "grad:x"] == ("pass", None)
    assert found["bf16", "grad:x"] == ("fail", "gradient_lost")  # fp32 has one
    assert found["fp32", "grad:scale"][0] == "fail"
    assert "both ran in eval mode" in ran.said
    assert "got Model's: scale = scale" in ran.said


@torch_only
@pytest.mark.slow
def test_a_solution_that_raises_hangs_or_crashes(cli):
    forward = """
        assert x.dtype is not torch.float16, "no half"
        time.sleep(600) if x.dtype is torch.bfloat16 else os._exit(7)
    """
    options = "--dtype", "fp16,bf16,fp32", "--timeout", 2
    ran = compare(cli, problem(), model("ModelNew", forward), *options)
    assert (ran.code, statuses(ran)) == (1, {"error"})
    # The other cases are not tried.
    assert [row["reason"] for row in ran.rows.values()] == ["exception", "timeout", "crash"]
    assert "solution.py:10: AssertionError: no half" in ran.said


@torch_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("solution", "words"),
    [
        ("import os\nimport no_such_module\n", "solution.py:2: cannot be imported: ModuleNotFound"),
        (model("Model", "pass"), "solution.py has no ModelNew"),
    ],
    ids=["import", "class"],
)
def test_a_solution_that_does_not_load(cli, solution, words):
    ran = compare(cli, problem() + "ModelNew = Model\n", solution)
    assert ran.code == 2
    assert words in ran.said


@torch_only
@pytest.mark.parametrize(
    ("reference", "options", "words"),
    [
        (problem(), ["--set", "row=4"], "unknown module-level name 'row'. Did you mean 'rows'?"),
        (problem(), ["--set", "rows"], "write NAME=VALUE"),
        (problem(), ["--set", "rows=many"], "must be a number"),
        (problem(), ["--set", "rows=4,4"], "it is 16 here, so it takes one number"),
        (problem(), ["--set", "name=4"], "it is a str, not a number"),
        (problem(), ["--set", "rows=-1"], "problem.py:14: get_inputs() fails"),
        (problem(), ["--set", "rows=10_000_000_000"], "Make it smaller with --set"),
        (problem(init="nn.Linear(HUGE, HUGE)"), [], "problem.py:8: a tensor of shape [1048576,"),
        (problem("return x.repeat(HUGE, HUGE)"), [], "over the limit of 16,777,216"),
        (problem(), ["--case", "norma"], "Did you mean 'normal'?"),
        (problem(), ["--backend", "numpy"], "has no PyTorch tensors"),
        (problem(), ["--json", "solution.py"], "would be overwritten"),
        (model("ModelNew", "pass"), [], "problem.py has no Model. The problem comes first"),
    ],
    ids=lambda value: "" if "\n" in value or isinstance(value, list) else value,
)
def test_mistakes(cli, reference, options, words):
    ran = compare(cli, reference, "", "--threads", 1, *options)
    assert ran.code == 2
    assert words in ran.said


def test_derived_values_follow_a_setting(tmp_path):
    path = tmp_path / "sizes.py"
    path.write_text(
        "h, w = 3, 4\na = b = 5\nscale: float = 1.0\nshape = (8,)\n"
        "if h:\n    depth = 2\n    volume = depth * h * w\n"
        "def local():\n    h = 9\n    return h\n"
    )
    settings = parse_settings(["h=10", "b=6", "scale=2", "shape=16", "depth=3"])
    found = Source(path, settings).run()
    assert [found[name] for name in ("volume", "a", "b", "shape")] == [120, 5, 6, (16,)]
    assert (repr(found["scale"]), found["local"]()) == ("2.0", 9)


@torch_only
def test_weights_go_by_values_then_by_name_then_by_order():
    from ampcheck._compare.pairing import Pair, Role, Weight, pair_up

    def pairs(ours, theirs):
        sides = (
            [Weight(k, np.array(x), Role.LEARNED) for k, x in s.items()] for s in (ours, theirs)
        )
        return set(pair_up(*sides))

    swapped = pairs({"a": [1, 2], "b": [3, 4]}, {"a": [3, 4], "b": [1, 2]})
    assert swapped == {Pair("a", "b"), Pair("b", "a")}
    ones = pairs({"n1.weight": [1, 1], "n2.weight": [1, 1]}, {"w2": [1, 1], "w1": [1, 1]})
    assert ones == {Pair("n1.weight", "w1"), Pair("n2.weight", "w2")}
    assert pairs({"a": [1, 2]}, {"z": [7, 8], "a": [5, 6]}) == {Pair("a", "a", differed=True)}
    assert pairs({"a": [1, 2]}, {"z": [5, 6]}) == {Pair("a", "z", differed=True)}
    assert not pairs({"q": [1, 2], "k": [3, 4]}, {"qk": [1, 2, 3, 4]})


@torch_only
@pytest.mark.slow
def test_a_solution_with_unrelated_weights_is_refused(cli):
    reference = problem("return self.linear(x)", "self.linear = nn.Linear(dim, 8, bias=False)")
    solution = model("ModelNew", "return x @ self.w", "self.w = nn.Parameter(torch.randn(dim, 8))")
    ran = compare(cli, reference, solution, "--dtype", "bf16", "--case", "example")
    assert ran.code == 2
    assert "the reference's linear.weight. Copy" in ran.said


@torch_only
@pytest.mark.slow
def test_a_solution_that_may_overwrite_its_input(cli):
    options = "--dtype", "bf16", "--strict", "--may-overwrite", "x"
    ran = compare(cli, problem(), model("ModelNew", "return x.relu_().clone()"), *options)
    assert ran.code == 0
    assert ran.outcomes["example/input:index"] == ("skipped", "not_varied")


@torch_only
@pytest.mark.slow
def test_a_solutions_mask_is_its_own_and_its_lazy_weights_are_the_problems(cli):
    init = "self.linear = nn.LazyLinear(dim); self.register_buffer('mask', torch.ones(16, 16){})"
    forward = "return self.linear(x), self.mask @ x"
    reference, solution = problem(forward, init.format(".tril()")), init.format("")
    ran = compare(cli, reference, model("ModelNew", forward, solution), "--case", "example")
    assert {row["tensor"]: row["status"] for row in ran.rows.values()} == {
        "out": "pass",
        "out:1": "fail",
    }
    assert "its own mask" in ran.said
