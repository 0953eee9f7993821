"""`explain` for a comparison. Each script is run on the faulty kernel, and on the mended one."""

import contextlib
import importlib
import io
import runpy
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import pytest

import ampcheck

pytestmark = pytest.mark.needs("torch")

SHOWN = "and it shows the fault."
HEAD = """
import dataclasses
import torch
from torch.nn import functional
BF16, FAULTY = torch.bfloat16, True

def randn(*shape, grad=False):
    return torch.randn(shape).to(BF16).requires_grad_(grad)
"""


def in_this_process(command, **_):
    """Runs a script as Python would, without the seconds that importing PyTorch takes."""
    import torch

    out, failure = io.StringIO(), ""
    sys.modules.pop("ops", None)
    with contextlib.redirect_stdout(out), torch.enable_grad():
        try:
            runpy.run_path(str(command[-1]))
        except Exception:
            failure = traceback.format_exc()
    torch.use_deterministic_algorithms(False)
    return subprocess.CompletedProcess(command, int(bool(failure)), out.getvalue(), failure)


def without_ampcheck(script):
    """Runs it in a new Python, from another folder, in which ampcheck cannot be imported."""
    start = f"import runpy, sys; sys.modules['ampcheck'] = None; runpy.run_path({str(script)!r})"
    return subprocess.run([sys.executable, "-c", start], capture_output=True, text=True, cwd="/")


def mend(*files):
    for file in map(Path, files):
        file.write_text(file.read_text().replace("torch.bfloat16, True", "torch.bfloat16, False"))


@pytest.fixture
def explain(tmp_path, monkeypatch):
    """Explains the `kernel`, `reference` and `args` that this source defines, in `ops.py`."""
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("ampcheck._explain.comparison.script.run_watched", in_this_process)

    def explained(source, script="bug.py", **options):
        Path("ops.py").write_text(HEAD + textwrap.dedent(source))
        torch.manual_seed(0)
        ops = importlib.import_module("ops")
        options = {"vary": False} | options
        return ampcheck.explain(ops.kernel, ops.reference, ops.args, script=script, **options)

    yield explained
    sys.modules.pop("ops", None)


RAGGED = """
    def reference(x):
        return x.float().sum(1).to(BF16)
    def kernel(x):
        return reference(x[:, : max(x.shape[1] // 32, 1) * 32] if FAULTY else x)
    args = (randn(16, 64),)
"""
FAULTS = {
    "a searched size": (RAGGED, {"vary": True}),
    "a layout": (
        """
        def reference(x, labels):
            return x.gather(1, labels[:, None])
        def kernel(x, labels):
            dense = labels.as_strided(labels.shape, (1,)).clamp(0, x.shape[1] - 1)
            return reference(x, dense if FAULTY else labels)
        args = randn(16, 64), torch.randint(64, (16,))
        """,
        {"vary": "strided_2"},
    ),
    "a module's transposed weight": (
        """
        class Fused(torch.nn.Module):
            def __init__(self, weight):
                super().__init__()
                self.packed = torch.nn.Parameter(weight.detach().T.contiguous())
            def forward(self, x):
                return x @ (self.packed * 2 - self.packed.detach() if FAULTY else self.packed)
        reference = torch.nn.Linear(24, 8, bias=False)
        kernel, args = Fused(reference.weight), (torch.randn(5, 24),)
        """,
        {},
    ),
    "a global weight": (
        """
        WEIGHT = randn(64, grad=True)
        def reference(x):
            return x * WEIGHT
        def kernel(x):
            return x * (WEIGHT.abs() if FAULTY else WEIGHT)
        args = (randn(8, 64),)
        """,
        {},
    ),
    "one of several outputs' cotangents": (
        """
        @dataclasses.dataclass
        class Both:
            sum: torch.Tensor
            product: torch.Tensor
        def reference(a, b):
            return Both(a + b, a * b)
        def kernel(a, b):
            return Both(a + b, a * (b.detach() if FAULTY else b))
        args = randn(8, 16, grad=True), randn(8, 16, grad=True)
        """,
        {},
    ),
    "an output in a dict": (
        """
        def reference(x, scale=2.0):
            return {"y": x.exp(), "stats": (x.amax(1), x.amin(1) * scale)}
        def kernel(x, scale=2.0):
            return {"stats": (x.amax(1), x.amin(1) * (scale + FAULTY)), "y": x.exp()}
        args = (randn(8, 16),)
        """,
        {},
    ),
    "an update in place": (
        """
        def reference(state, g):
            state["m"].lerp_(g, 0.25)
        def kernel(state, g):
            state["m"].lerp_(g, 0.5 if FAULTY else 0.25)
        args = {"m": torch.randn(64)}, torch.randn(64)
        """,
        {},
    ),
    "what is stored": (
        """
        def reference(x, cache):
            cache["k"] = x * 2
            return x + 1
        def kernel(x, cache):
            cache["k"] = x * (2 + FAULTY)
            return x + 1
        args = randn(8, 16), {}
        """,
        {},
    ),
    "overlapping arguments": (
        """
        def reference(a, b):
            return a + b
        def kernel(a, b):
            return a + (a if FAULTY and a.data_ptr() + 2 == b.data_ptr() else b)
        x = randn(33)
        args = x[:-1], x[1:]
        """,
        {},
    ),
    "an index": (
        """
        def reference(x):
            return x.argmax(1)
        def kernel(x):
            return (x.abs() if FAULTY else x).argmax(1)
        args = (torch.randn(8, 16),)
        """,
        {},
    ),
    "a lost NaN": (
        """
        reference = torch.relu
        def kernel(x):
            return x.where(x > 0, 0) if FAULTY else x.relu()
        args = (randn(8, 16),)
        """,
        {"vary": "nan"},
    ),
    "unwritten memory": (
        """
        reference = torch.exp
        def kernel(x):
            out = torch.empty_like(x)
            out[FAULTY:] = x[FAULTY:].exp()
            return out
        args = (randn(8, 16),)
        """,
        {},
    ),
    "a write past the end": (
        """
        reference = torch.exp
        def kernel(x):
            x.as_strided((x.numel() + FAULTY,), (1,))[x.numel() :] = 1
            return x.exp()
        args = (randn(8, 16),)
        """,
        {},
    ),
    "an overwritten cotangent": (
        """
        class Triple(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x * 3)
            backward = staticmethod(lambda _, g: g.mul_(3) if FAULTY else g * 3)
        kernel, reference, args = Triple.apply, lambda x: x * 3, (randn(8, 16, grad=True),)
        """,
        {},
    ),
    "a dtype": (
        """
        kernel, reference = lambda x: x.float().exp() if FAULTY else x.exp(), torch.exp
        args = (randn(8, 16),)
        """,
        {},
    ),
    "an exception in backward": (
        """
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x * 2)
            backward = staticmethod(lambda _, g: g.view(7, -3) if FAULTY else g * 2)
        kernel, reference, args = Double.apply, lambda x: x * 2, (randn(8, 16, grad=True),)
        """,
        {},
    ),
    "a closure with defaults": (
        """
        import functools
        def faulty():
            return FAULTY
        def make(x):
            def scaled(y, *, by, error=x):
                return y * by + error * faulty()
            return [lambda y: y, lambda y: functools.partial(scaled, by=2)(y)][1]
        kernel, reference, args = make(1.0), lambda x: x * 2, (randn(8, 16),)
        """,
        {},
    ),
    "logic that 16 bits hide": (
        """
        def reference(x):
            return (x.float() * (x.float().square().mean(1, True) + 1e-6).rsqrt()).to(x.dtype)
        def kernel(x):
            eps = 4e-4 if FAULTY else 1e-6
            return (x.float() * (x.float().square().mean(1, True) + eps).rsqrt()).to(x.dtype)
        args = (randn(4, 64),)
        """,
        {"keep": "x"},
    ),
    "a custom op": (
        """
        @torch.library.custom_op("explained::triple", mutates_args=())
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return x * (3 + FAULTY)
        reference, args = lambda x: x * 3, (randn(8, 16),)
        """,
        {},
    ),
    "a narrow accumulator": (
        """
        def reference(x):
            return x.float().sum(1).to(BF16)
        def kernel(x):
            return sum(part.sum(1) for part in x.split(16, 1)) if FAULTY else reference(x)
        args = (torch.rand(4, 1024).to(BF16),)
        """,
        {},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_script_fails_until_the_kernel_is_mended(explain, fault):
    source, options = FAULTS[fault]
    assert SHOWN in explain(source, **options)
    assert in_this_process(["bug.py"]).returncode == 1
    mend("ops.py")
    assert in_this_process(["bug.py"]).stderr == ""


@pytest.mark.slow
def test_it_gives_the_cause_and_the_smallest_input(explain):
    text = explain(RAGGED, script=None, vary=True)
    assert text.startswith("fail: out is off by")
    assert "It is the right result without the last index along dim 1 of x." in text
    assert "\nLikely cause: wrong logic\n" in text
    assert "\nSmallest failing input\n  x [1, 33] bf16" in text
    assert list(Path().iterdir()) == [Path("ops.py")]


@pytest.mark.slow
def test_rounding_is_not_called_logic(explain):
    text = explain(FAULTS["a narrow accumulator"][0], script=None)
    line = next(n for n, x in enumerate(Path("ops.py").read_text().splitlines(), 1) if "split" in x)
    assert f"Likely cause: rounding at ops.py:{line}" in text
    assert "Also: a 16-bit accumulator" in text


def test_an_underflow_is_not_called_mere_rounding(explain):
    source = """
        def kernel(x):
            return (x.float().exp() / x.float().exp().sum(1, True)).to(x.dtype)
        reference, args = lambda x: x.softmax(1), (randn(2, 4) - 128,)
    """
    assert "underflow" in explain(source, script=None).partition("Likely cause: ")[2]


def test_the_smallest_input_keeps_to_the_contract(explain):
    source = """
        kernel, reference, args = lambda x: 2 * x.exp(), torch.exp, (randn(8, 64),)
    """
    assert " [1, 16] bf16" in explain(source, assume=lambda x: x.shape[1] % 16 == 0)


def test_another_fault_at_a_smaller_size_is_not_taken_for_this_one(explain):
    source = """
        def kernel(x):
            return x.exp() * 1.05 if x.shape[1] >= 16 else x.flip(0) * 0
        reference, args = torch.exp, (randn(8, 64),)
    """
    assert " [1, 16] bf16" in explain(source, script=None)


def test_state_between_calls_has_a_cause_and_no_script(explain):
    text = explain("""
        OUT = {}
        def kernel(x):
            return torch.exp(x, out=OUT.setdefault(x.shape, torch.empty_like(x)))
        reference, args = torch.exp, (randn(8, 16),)
    """)
    assert "Likely cause: an output buffer that is used again" in text
    assert ("There is no script" in text, Path("bug.py").exists()) == (True, False)


def test_a_script_that_fails_for_another_reason_does_not_count(explain):
    text = explain("""
        import os
        def kernel(x):
            assert not os.path.exists("bug.py")
            return x.sin()
        reference, args = torch.exp, (randn(8, 16),)
    """)
    assert "but it does not show the fault: it stops with 'AssertionError'" in text


def test_a_sound_kernel_has_nothing_to_explain(explain):
    text = explain("kernel, reference, args = torch.exp, torch.exp, (randn(8, 16),)")
    assert (text, Path("bug.py").exists()) == ("There is no finding to explain.", False)


def test_what_no_script_can_hold_is_said(explain):
    text = explain("""
        import threading
        class Kernel(torch.nn.Module):
            def forward(self, x):
                return x.sin()
        kernel, reference, args = Kernel(), torch.exp, (randn(8, 16),)
        kernel.lock = threading.Lock()
    """)
    assert "There is no script, since kernel cannot be pickled" in text


@pytest.mark.parametrize(
    ("script", "words"),
    [("ops.py", "is code"), (".", "is a folder"), (3, "must be a path"), ("a.py", "no script")],
)
def test_a_bad_path_is_refused_and_nothing_is_lost(explain, script, words):
    Path("a.tensors.pt").write_text("mine")
    with pytest.raises(ValueError, match=words):
        explain(RAGGED, script=script)
    assert ("def kernel" in Path("ops.py").read_text(), Path("a.tensors.pt").read_text()) == (
        True,
        "mine",
    )


@pytest.mark.slow
def test_a_kernel_in_the_file_that_calls_explain(tmp_path):
    source = """
        import ampcheck, math
        EPS = 1e-2 if FAULTY else math.pow(10, -6)
        def reference(x):
            return functional.rms_norm(x, x.shape[-1:], eps=1e-6)
        def kernel(x):
            return functional.rms_norm(x, x.shape[-1:], eps=EPS)
        x = randn(8, 512, grad=True) / 8
        print(ampcheck.explain(kernel, reference, (x,), keep="x", script="out/bug.py", vary=False))
    """
    (tmp_path / "main.py").write_text(HEAD + textwrap.dedent(source))
    ran = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True, cwd=tmp_path)
    assert f"Wrote out/bug.py and bug.tensors.pt and ran it, {SHOWN}" in ran.stdout, ran.stderr
    assert "AssertionError" in without_ampcheck(tmp_path / "out/bug.py").stderr
    mend(tmp_path / "main.py")
    assert without_ampcheck(tmp_path / "out/bug.py").returncode == 0


@pytest.mark.slow
@pytest.mark.needs("triton")
def test_a_triton_kernels_script_is_for_a_gpu_and_runs_emulated(explain, monkeypatch):
    from ampcheck._worker.watchdog import run_watched

    monkeypatch.setattr("ampcheck._explain.comparison.script.run_watched", run_watched)
    text = explain("""
        import triton, triton.language as tl
        @triton.jit
        def total(x, out, n, BLOCK: tl.constexpr):
            at = tl.arange(0, BLOCK)
            row = tl.load(x + tl.program_id(0) * n + at, at < n, other=PADDING)
            tl.store(out + tl.program_id(0), tl.sum(row.to(tl.float32)))
        PADDING = tl.constexpr(float(FAULTY))
        def kernel(x):
            out = x.new_empty(len(x))
            total[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
            return out
        reference, args = lambda x: x.float().sum(1).to(BF16), (randn(4, 13),)
    """)
    assert SHOWN in text
    assert "ampcheck emulate bug.py" in text
    assert "by every program of total" in text.partition("Likely cause: wrong logic")[2]
    assert "device = 'cuda'" in Path("bug.py").read_text()
    mend("ops.py")
    command = [sys.executable, "-B", "-m", "ampcheck", "emulate", "bug.py"]
    assert subprocess.run(command, capture_output=True, text=True).returncode == 0


PROBLEM = """
    import torch
    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear = torch.nn.Linear(width, 8)
        def forward(self, x):
            return self.linear(x) / batch_size
    batch_size, width = 4096, 24
    def get_inputs():
        return [torch.randn(batch_size, width)]
    def get_init_inputs():
        return [width]
"""
SOLUTION = """
    class ModelNew(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.dense = torch.nn.Linear(width, 8)
        def forward(self, x):
            return (x @ self.dense.weight.T + self.dense.bias * (not FAULTY)) / batch_size
"""


@pytest.mark.slow
def test_a_problems_files_from_the_command_line(cli):
    cli.write("problem.py", PROBLEM)
    cli.write("solution.py", HEAD + textwrap.dedent(SOLUTION))
    given = "problem.py", "solution.py", "--set", "batch_size=4", "--case", "example"
    assert "ampcheck explain " in cli("compare", *given).out
    ran = cli("explain", *given, "--script", "bug.py")
    assert (ran.code, SHOWN in ran.said) == (0, True), ran.said
    mend("solution.py")
    assert without_ampcheck(Path("bug.py").resolve()).returncode == 0
    assert cli("explain", *given).said.strip() == "There is no finding to explain."
    assert cli("explain", *given, "--script", "solution.py").code == 2
    assert cli("explain", "problem.py").code == 2
    cli.write("solution.py", "class ModelNew(Model):\n    def __init__(self): pass")
    ran = cli("explain", *given, "--script", "bug.py")
    assert (ran.code, "since ModelNew cannot be built" in ran.said) == (1, True)
