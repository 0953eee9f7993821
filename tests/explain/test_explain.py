import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = "import os\nimport numpy as np\nF = np.float32\n"


def explain(cli, op, body, *args, dtype="fp16", signature="x, **attrs"):
    cli.write("k.py", f"{PRELUDE}def kernel({signature}):\n    {body}\n")
    return cli("explain", op, "--kernel", "k.py:kernel", "--dtype", dtype, "--place", "cpu", *args)


def run_script(path="r.py"):
    ran = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)
    return ran.returncode, ran.stdout


@pytest.mark.parametrize(
    ("op", "case", "body", "cause"),
    [
        (
            "exp",
            "normal",
            "return (np.exp(x.astype(F)) * np.random.uniform(1, 1.1, x.shape)).astype(x.dtype)",
            "non-determinism",
        ),
        (
            "exp",
            "transposed",
            "return np.exp(x.ravel('K').astype(F)).astype(x.dtype).reshape(x.shape)",
            "dependence on layout or position",
        ),
        (
            "exp",
            "len33",
            "y = np.exp(x.astype(F)); y[:, x.shape[1] // 8 * 8:] = 0; return y.astype(x.dtype)",
            "dependence on layout or position",
        ),
        (
            "sqrt",
            "patterns",
            "return np.sqrt(np.where(abs(x) < np.finfo(x.dtype).tiny, 0, x))",
            "flushed subnormals",
        ),
        ("exp", "normal", "return np.exp2(x)", "a logic error that fp32 shares"),
        # A bug in the path for fp16 is gone in fp32, and is still no matter of precision.
        ("exp", "normal", "return np.exp(x) * (2 if x.dtype == 'f2' else 1)", "unknown"),
        (
            "sum",
            "rows.len33",
            "x = x if x.dtype == F else x[:, : x.shape[1] // 2 * 2]; "
            "return x.astype(F).sum(-1).astype(x.dtype)",
            "unknown",
        ),
        ("exp", "normal", "return np.exp(x) + (1 if x.dtype != F else 0)", "unknown"),
    ],
)
@pytest.mark.slow
def test_causes_that_the_corpus_lacks(cli, op, case, body, cause):
    ran = explain(cli, op, body, "--case", case)
    assert (ran.code, f"Likely cause: {cause} " in ran.said) == (0, True), ran.out


@pytest.mark.slow
def test_the_script_fails_until_the_kernel_is_mended(cli):
    body = "return np.cumsum(x.ravel())[-1] / x.dtype.type(x.size)"
    ran = explain(cli, "mean", body, "--case", "ones", "--script", "out/r.py")
    assert "Likely cause: a 16-bit accumulator" in ran.said
    assert "In fp32, rounded once: pass" in ran.said
    assert "and it shows the fault" in ran.said
    code, printed = run_script("out/r.py")
    assert (code, printed.endswith("expected 1.0\n")) == (1, True)
    assert "ampcheck" not in (cli.folder / "out/r.py").read_text().partition("import")[2]
    cli.write(
        "k.py", f"{PRELUDE}def kernel(x, **_):\n    return x.astype(F).mean().astype(x.dtype)"
    )
    assert run_script("out/r.py")[0] == 0


@pytest.mark.slow
def test_a_flaky_kernel_gets_no_verdict_by_luck(cli):
    body = "calls[0] += 1; return np.exp(x.astype(F) + (calls[0] % 3 == 1)).astype(x.dtype)"
    ran = explain(
        cli, "exp", body, "--case", "normal", "--script", "r.py", signature="x, calls=[0]"
    )
    assert "Likely cause: non-determinism" in ran.said
    assert ("rounded once: fail" in ran.said, "Threshold" in ran.said) == (True, False)
    cli.write("k.py", Path("k.py").read_text().replace("% 3 == 1", "== 50"))
    assert run_script()[0] == 1


@pytest.mark.parametrize(
    "backend",
    ["numpy", *(pytest.param(n, marks=pytest.mark.needs(n)) for n in ("torch", "paddle"))],
)
@pytest.mark.slow
def test_a_script_keeps_strides_that_have_no_name(cli, backend):
    first = "x.strides[0] // x.itemsize" if backend == "numpy" else "x.stride()[0]"
    cli.write("k.py", f"def kernel(x):\n    return x if {first} == 9 else -x")
    spec = "op: negative\ncases: [{name: c, inputs: {x: {shape: [2, 3], strides: [9, 2]}}}]"
    flags = ["--backend", backend, "--kernel", "k.py:kernel", "--dtype", "fp32", "--script", "r.py"]
    ran = cli("explain", cli.write("s.yaml", spec), *flags)
    assert (ran.code, "layout or position" in ran.said) == (0, True), ran.out


@pytest.mark.needs("onnxruntime")
@pytest.mark.slow
def test_a_script_reads_what_a_backward_returns_on_onnx_runtime(cli):
    cli.write("k.py", "def grad(g, x):\n    return g")
    flags = ["--backend", "onnxruntime", "--kernel-grad", "k.py:grad", "--script", "r.py"]
    ran = cli(
        "explain", "negative", "--case", "normal", "--dtype", "fp16", "--place", "cpu", *flags
    )
    assert (ran.code, "and it shows the fault" in ran.said) == (0, True), ran.out


@pytest.mark.slow
def test_a_threshold_in_the_value(cli):
    body = "e = np.exp(x); return e / (1 + e)"
    ran = explain(cli, "sigmoid", body, "--case", "patterns")
    # exp passes 65,520 at 11.0901, between these two neighbours in fp16.
    assert "Threshold in x: it passes at 11.085938 and fails at 11.09375." in ran.said


@pytest.mark.slow
def test_fp32_is_not_vouched_for_unless_it_ran(cli):
    body = "assert x.dtype != F, 'half only'; return np.cumsum(x.ravel())[-1]"
    ran = explain(cli, "sum", body, "--case", "ones:axis=0")
    assert "In fp32, rounded once: not known" in ran.said
    assert "half only" in ran.said
    body = "return np.exp(x.astype('f2') * np.float16(np.log(2))).astype(x.dtype)"
    assert "rounded once: not known" in explain(cli, "exp2", body, "--case", "patterns").said


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return np.exp(x).astype('f8')", "got float64 expected float16"),
        ("return np.exp(x).ravel()", "expected [1, 1]"),
        ("y = np.exp(x); x[...] = 5; return y", "[[[5.0]]]"),
        ("raise ValueError('no')", "running"),
        ("os.abort() if x.size > 200 else None; return np.exp(x)", "running"),
    ],
)
@pytest.mark.slow
def test_faults_without_wrong_values_have_scripts_too(cli, body, words):
    ran = explain(cli, "exp", body, "--case", "normal", "--script", "r.py")
    assert (ran.code, "and it shows the fault" in ran.said) == (0, True), ran.out
    code, printed = run_script()
    assert (code != 0, words in printed) == (True, True), printed


@pytest.mark.slow
def test_an_op_and_a_backward_of_ones_own(cli):
    cli.write("ref.py", "def scale(result, w):\n    return result * w\n")
    cli.write(
        "k.py",
        """
        import numpy as np
        def grad(g, x, w):
            return g * w, np.cumsum((g * x), axis=0)[-1]
        """,
    )
    spec = """
        op: scale
        reference: ref.py:scale
        kernel_grad: k.py:grad
        cases:
          - name: "a/b [red]"
            inputs: {result: {shape: [3000, 5], uniform: [0, 1]}, w: {shape: [5]}}
            cotangent: {uniform: [0, 1]}
    """
    result_id = "scale/a/b [red]/builtin/cpu/bf16/grad:w"
    ran = cli(
        "explain",
        result_id,
        cli.write("own/s.yaml", spec.replace(": ref", ": ../ref").replace(": k.", ": ../k.")),
        "--script",
        "r.py",
    )
    assert f"fail {result_id}" in ran.said
    assert "Likely cause: a 16-bit accumulator" in ran.said
    assert "w [1] bf16" in ran.said
    assert (ran.code, run_script()[0]) == (0, 1)


@pytest.mark.slow
def test_a_tolerance_that_asks_too_much_is_named(cli):
    spec = (
        "op: exp\ntolerance: {forward: {ulp: 0.1}}\ncases: [{name: c, inputs: {x: {shape: [9]}}}]"
    )
    ran = cli("explain", cli.write("s.yaml", spec), "--dtype", "fp16")
    assert "Likely cause: unknown The kernel is within the derived budget" in ran.said


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["mean", "--case", "ones"], 0, "no finding to explain"),
        (["mean/ones/numpy/cpu/fp16/out"], 0, "no finding to explain"),
        (["mean/ones/torch/cuda:99/fp16/out"], 3, "not available"),
        (["mean/ones/numpy/cpu/bf16"], 2, "ends in its tensor"),
        (["mean/onez/numpy/cpu/bf16/out"], 2, "Did you mean 'mean/ones'"),
        (["mean/ones/numpy/cpu/bf16/grad:y"], 2, "Did you mean 'grad:x'"),
        (["mean/ones/numpy/cpu/bf17/out"], 2, "unknown dtype"),
        (["mean/ones/numpy/cpu/bf16/out", "--dtype", "fp16"], 2, "leave out --dtype"),
        (["mean", "--script", "r.py"], 2, "cannot spell a call to builtin"),
        (["mean", "--kernel", "k.py:f", "--script", "k.py"], 2, "would be overwritten"),
    ],
)
def test_what_cannot_be_explained(cli, args, code, words):
    cli.write("k.py", "f = None")
    ran = cli("explain", *args)
    assert (ran.code, words in ran.said) == (code, True), ran.said
    assert not (cli.folder / "r.py").exists()


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("bits", "product"), [(8, "int8pack_mm"), (4, "int4pack_mm_for_cpu")])
def test_a_script_calls_pytorchs_private_ops_by_their_own_names(bits, product):
    from ampcheck._explain.script.spelling import Code, Script

    script = Script(
        "import torch\nx, scales = torch.ones(2, 32).bfloat16(), torch.ones(1, 16).bfloat16()\n"
        f"weight = torch.ones({4 * bits}, 16, dtype=torch.{'int8' if bits == 8 else 'uint8'})"
    )
    given = (Code(name, script) for name in ("x", "weight", "scales"))
    call = script.bindings("pytorch", "torch")["weight_only_matmul"](*given, None, None, bits)
    assert repr(call).startswith(f"torch._weight_{product}(x.contiguous(), ")
