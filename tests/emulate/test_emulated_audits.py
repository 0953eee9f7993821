"""Audits and watches take the virtual device when code asks for CUDA, and call it emulated."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import ampcheck

pytestmark = [pytest.mark.needs("torch", "triton"), pytest.mark.slow]

SPEC = """
    op: doubled
    reference: formula.py:doubled
    dtypes: [fp16]
    cases: [{name: small, inputs: {x: {shape: [3, 50]}}, gradients: []}]
"""
PROBLEM = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(50))

        def forward(self, x):
            return 2 * x + self.bias * torch.ones(50, device={device})

    def get_inputs():
        return [torch.randn(3, 50, device={device})]

    def get_init_inputs():
        return []
"""
SCRIPT = """
    import torch

    assert torch.cuda.is_available()
    model = torch.nn.Linear(8, 8).cuda().half()
    (model(torch.ones(4, 8, device="cuda").half()) * {}).exp().sum().backward()
"""


@pytest.fixture
def torch():
    import torch

    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def code(torch):
    import cuda_code

    return cuda_code


def command(cli, *words):
    words = [sys.executable, "-m", "ampcheck", *words]
    return subprocess.run(words, cwd=cli.folder, capture_output=True, text=True, check=False)


def test_compare_moves_the_whole_call_and_leaves_no_device_behind(torch, code):
    x, scale, to = torch.randn(3, 50).half(), torch.tensor([2.0]), torch.Tensor.to
    rows = ampcheck.compare(lambda x: code.doubled(x, scale=scale), lambda x: x * scale.half(), [x])
    ran = [row for row in rows if row["status"] != "skipped"]
    assert {(r["status"], r["backend"], r["place"]) for r in ran} == {
        ("pass", "triton", "emulated")
    }
    assert len(ran) > 5
    assert (x.is_cpu, torch.cuda.is_available(), torch.Tensor.to is to) == (True, False, True)
    with pytest.raises((AssertionError, RuntimeError), match=r"(?i)cuda|NVIDIA"):
        x.cuda()


def test_compare_finds_a_fault_of_the_second_configuration(torch, code):
    with pytest.raises(ampcheck.AuditError, match=r"(?s)BLOCK=128.*triton/emulated"):
        ampcheck.compare(
            lambda x: code.doubled(x, 128), lambda x: 2 * x, torch.randn(99), vary=False
        )


def test_a_reference_may_ask_too_and_gradients_are_judged(torch):
    def reference(x):
        return (x * torch.arange(8, device="cuda")).softmax(-1)

    x = torch.randn(4, 8, dtype=torch.bfloat16, requires_grad=True)
    rows = ampcheck.compare(lambda x: reference(x.float()).bfloat16(), reference, x, vary=False)
    assert [(r["tensor"], r["status"], r["place"]) for r in rows] == [
        ("out", "pass", "emulated"),
        ("grad:x", "pass", "emulated"),
    ]


@pytest.mark.parametrize("cause", ["CUDA graphs", "torch.compile"])
def test_a_way_round_what_cannot_be_emulated_is_no_pass(torch, code, cause):
    def compiled(x):
        x = x.cuda()
        return torch.compile(lambda y: 2 * y)(x)

    kernel = code.with_a_fallback if cause == "CUDA graphs" else compiled
    with pytest.raises(ampcheck.AuditError, match=cause.split()[-1]) as caught:
        ampcheck.compare(kernel, lambda x: 2 * x, torch.randn(9), vary=False)
    assert [row["status"] for row in caught.value.results] == ["unsupported"]


@pytest.fixture
def spec(cli):
    cli.write("formula.py", "def doubled(x): return 2 * x")
    return cli.write("doubled.yaml", SPEC)


def test_check_emulates_unless_a_place_is_named(code, spec):
    rows = ampcheck.check(code.doubled, spec, backend="triton")
    assert [(r["place"], r["status"]) for r in rows] == [("emulated", "pass"), ("cuda", "skipped")]
    with pytest.raises(ampcheck.AuditError, match="needs_cuda"):
        ampcheck.check(code.doubled, spec, backend="triton", places="cpu")


def test_check_emulates_for_a_file_that_asks_as_it_is_imported(torch, cli, spec):
    cli.write("k.py", "import torch\nTWO = torch.tensor([2]).cuda()\ndef f(x): return x * TWO")
    first, _ = ampcheck.check("k.py:f", spec, backend="torch")
    assert (first["place"], first["status"]) == ("emulated", "pass")


def test_the_device_never_stands_in_for_cuda(torch, cli, spec):
    from ampcheck._emulate import virtual_device

    cli.write("k.py", "def f(x): return 2 * x")
    options = {"kernel": lambda x: 2 * x, "op": spec, "backend": "torch"}
    words = "--backend", "torch", "--kernel", "k.py:f", "--baseline", "known.yaml"
    assert cli("report", spec, *words, "--place", "emulated", "--update-baseline").code == 0
    known = cli.folder / "known.yaml"
    assert "emulated" in known.read_text()
    known.write_text(known.read_text().replace("emulated", "cuda"))
    assert cli("report", spec, *words, "--place", "emulated,cuda").code != 0
    with virtual_device(), pytest.raises(ampcheck.AuditError, match="not available: torch, cuda"):
        ampcheck.check(**options, places="cuda")


@pytest.mark.parametrize(("device", "fault", "status"), [("'cuda'", 0, 0), ("None", 128, 1)])
def test_a_problem_or_its_solution_may_ask(torch, cli, device, fault, status):
    problem = cli.write(
        "problem.py",
        PROBLEM.format(device=device).replace("50, device=None)\n", "50, device=x.device)\n"),
    )
    solution = Path(__file__).with_name("cuda_code.py").read_text() + (
        "class ModelNew(Model):\n"
        f"    def forward(self, x): return doubled(x, {fault}) + self.bias\n"
    )
    words = problem, cli.write("solution.py", solution), "--case", "example", "--json", "-"
    ran = command(cli, "compare", *words)
    rows = json.loads(ran.stdout)["results"]
    assert ran.returncode == status, ran.stderr
    expected = "triton", "emulated", ["pass", "fail"][status]
    assert [(row["backend"], row["place"], row["status"]) for row in rows] == [expected]
    assert "other weights" not in ran.stderr


def test_weights_on_the_device_are_paired_by_name_before_position(torch, cli, in_this_process):
    from ampcheck._emulate import virtual_device

    def model(name, order):
        made = "; ".join(f"self.{each} = nn.Parameter(torch.randn(50))" for each in order)
        return (
            f"import torch\nfrom torch import nn\nclass {name}(nn.Module):\n"
            f"    def __init__(self): super().__init__(); {made}\n"
            "    def forward(self, x): return x * self.a + self.b\n"
            "def get_inputs(): return [torch.randn(3, 50)]\ndef get_init_inputs(): return []\n"
        ).replace("a = nn.Parameter(torch.randn", "a = nn.Parameter(torch.ones")

    files = cli.write("p.py", model("Model", "ab")), cli.write("s.py", model("ModelNew", "ba"))
    with virtual_device():
        ran = cli("compare", *files, "--case", "example")
    assert (ran.code, "emulated" in ran.said, "other weights" in ran.said) == (0, True, False)


def test_a_kernel_on_the_device_may_read_a_number_of_the_reference(torch):
    reference, own = torch.nn.LayerNorm(32), torch.nn.LayerNorm(32)

    def kernel(x):
        return torch.layer_norm(x.cuda(), (32,), own.weight, own.bias, reference.eps)

    rows = ampcheck.compare(kernel, reference, [torch.randn(8, 32)], vary="normal")
    assert [(row["place"], row["status"]) for row in rows] == [("emulated", "pass")] * 3


def test_capture_names_the_place_and_its_specs_replay(torch, cli):
    ran = command(cli, "capture", cli.write("train.py", SCRIPT.format(1)), "--out", "out")
    assert ran.returncode == 0, ran.stderr
    assert "device was emulated" in ran.stderr
    assert not list(cli.folder.glob("out/*.unfinished"))
    replayed = cli("run", "out/", "--backend", "torch")
    assert replayed.code == 0, replayed.said
    rows = replayed.document["results"]
    assert {(row["place"], row["status"]) for row in rows} == {("emulated", "pass")}


def test_ranges_finds_an_overflow_on_the_device(torch, cli):
    ran = command(cli, "ranges", cli.write("train.py", SCRIPT.format(1000)))
    assert ran.returncode == 1, ran.stderr
    assert "device was emulated" in ran.stderr
    assert "train.py:5" in ran.stderr
