"""The real CPU builds of the frameworks."""

import ctypes

import numpy as np
import pytest
from helpers import GPU, HALVES, audit, results_of, uniform

from ampcheck._audit.selection import Selection
from ampcheck._audit.survey import probes
from ampcheck._backends.registry import backend_class
from ampcheck._layouts import laid_out, placement
from ampcheck._worker.uploads import Uploads

LIBRARIES = {"numpy": "numpy", "torch": "torch", "jax": "jax", "jax-jit": "jax"}
LIBRARIES |= {"paddle": "paddle", "onnxruntime": "onnxruntime"}
ONE = ("--place", "cpu", "--dtype", "fp16")
PASS = ("pass", None)


def on(*names):
    cases = [pytest.param(name, marks=pytest.mark.needs(LIBRARIES[name])) for name in names]
    return pytest.mark.parametrize("name", cases)


@on(*LIBRARIES)
@pytest.mark.slow
def test_every_bit_pattern_survives_the_transport(name):
    backend = backend_class(name)("cpu")
    for fmt in HALVES:
        back = backend.download(backend.upload(fmt.patterns().reshape(256, 256)))
        assert (back.dtype, back.shape) == (fmt.dtype, (256, 256))
        assert back.view(np.uint16).ravel().tolist() == list(range(65536))


@on("numpy", "torch", "paddle")
@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("transposed", (1, 2, 6, 24)),
        ("strided", (120, 40, 10, 2)),
        ("channels_last", (60, 1, 15, 3)),
        ("offset", (60, 20, 5, 1)),
    ],
)
def test_layouts_keep_the_values(name, layout, strides):
    backend = backend_class(name)("cpu")
    for fmt in HALVES:
        array = fmt.round(uniform(2, 3, 4, 5))
        placed = placement(array, layout)
        assert (placed.strides, placed.offset) == (strides, layout == "offset")
        flat = backend.upload(laid_out([placed]))
        view = backend.strided(flat, array.shape, strides, placed.offset)
        assert backend.download(view).tobytes() == array.tobytes()


@on("torch", "jax", "paddle", "onnxruntime")
def test_a_tensor_lies_between_guards(name):
    uploads = Uploads(backend_class(name)("cpu"))
    x = uploads.put({"x": np.ones((3, 5), np.float16)}, {})["x"]
    address = x.unsafe_buffer_pointer() if name == "jax" else x.data_ptr()
    memory = np.frombuffer((ctypes.c_char * 34).from_address(address - 2), np.float16)
    assert np.isnan(memory).tolist() == [True, *[False] * 15, True]
    assert not uploads.overruns()
    memory[-1] = 0
    assert [each.facts for each in uploads.overruns()] == [{"where": "after x"}]


@on("torch", "jax", "paddle", "onnxruntime")
@pytest.mark.slow
def test_a_missing_gpu_is_skipped_and_never_run_elsewhere(cli, name):
    ran = cli("run", "isnan", "--backend", name, "--place", "cuda:99")
    assert ran.code == 3
    assert {row["status"] for row in ran.rows.values()} == {"skipped"}


def test_a_missing_library_is_skipped(cli, monkeypatch):
    cli.write("hide/torch.py", "raise ModuleNotFoundError(name='torch')")
    monkeypatch.syspath_prepend(cli.folder / "hide")
    ran = cli("run", "isnan", "--backend", "torch", "--backend", "builtin", *ONE)
    assert ran.code == 3
    assert 'torch is not installed. Install the extra: pip install ".[torch]"' in ran.said


TORCH_KERNELS = """
    import torch

    def mean(x, axis, keepdims):
        assert x.stride() == (1, 33)
        return x.float().mean(axis, keepdims).to(x.dtype)

    def detached(x, axis, keepdims):
        return mean(x.detach(), axis, keepdims)

    def elsewhere(x, axis, keepdims):
        return mean(x, axis, keepdims).numpy(force=True)

    def no_kernel(x, axis, keepdims):
        return torch.cdist(x[:2], x[:2])
"""
# Importing the compiler takes seconds, so only the test of this kernel does.
COMPILED = """
    compiled = torch.compile(mean, backend="aot_eager")
"""


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("kernel", "forward", "backward"),
    [
        ("mean", PASS, PASS),
        ("compiled", PASS, PASS),
        ("detached", PASS, ("unsupported", "no_backward")),
        ("elsewhere", ("error", "exception"), ("error", "exception")),
        ("no_kernel", ("unsupported", "no_kernel"), ("unsupported", "no_kernel")),
    ],
)
@pytest.mark.slow
def test_torch_kernels(cli, kernel, forward, backward):
    source = TORCH_KERNELS + COMPILED * (kernel == "compiled")
    named = f"{cli.write('k.py', source)}:{kernel}"
    ran = cli("run", "mean", "--case", "transposed", "--backend", "torch", *ONE, "--kernel", named)
    assert ran.outcomes == {"transposed/out": forward, "transposed/grad:x": backward}


@pytest.mark.needs("jax")
@pytest.mark.slow
def test_jax_runs_eagerly_and_jax_jit_compiled(cli):
    kernel = """
        import jax

        def traced(x):
            return jax.numpy.isnan(x) ^ isinstance(x, jax.core.Tracer)
    """
    named = cli.write("k.py", kernel) + ":traced"
    ran = cli("run", "isnan", "--case", "tail", "--backend", "jax,jax-jit", *ONE, "--kernel", named)
    assert [row["status"] for row in ran.rows.values()] == ["pass", "fail"]
    assert "case jax jax-jit" in ran.said


@pytest.mark.needs("paddle")
@pytest.mark.slow
def test_a_forward_kernel_without_its_backward(cli):
    cli.write("my.py", "import numpy as np\ndef f(x): return np.exp(x)")
    cli.write("k.py", "from paddle import exp")
    spec = (
        "op: e\nreference: my.py:f\nkernel: k.py:exp\ncases: [{name: a, inputs: {x: {shape: [9]}}}]"
    )
    ran = cli("run", cli.write("s.yaml", spec), "--backend", "paddle", *ONE)
    assert ran.outcomes == {"a/out": PASS, "a/grad:x": ("unsupported", "no_backward")}
    assert "`exp_grad`" in ran.said
    assert " e F only" in cli("doctor", "s.yaml", "--backend", "paddle").said


@pytest.mark.needs("onnxruntime")
@pytest.mark.slow
def test_onnx_runtimes_hidden_cast_is_reported(cli):
    ran = cli("run", "sum", "isnan", "--case", "strided", "--backend", "onnxruntime", *ONE)
    row = ran.rows["sum/strided/onnxruntime/cpu/fp16/out"]
    assert (row["reason"], row["caveats"]) == ("fp32_fallback", ["layout_ignored", "fp32_fallback"])
    assert ran.rows["isnan/strided/onnxruntime/cpu/fp16/out"]["reason"] == "layout_ignored"
    assert "via fp32" in ran.said


@pytest.mark.needs("paddle", "onnxruntime")
@pytest.mark.slow
def test_doctors_matrix(cli):
    ops = ("mean", "sum", "index_select", "linspace")
    said = cli("doctor", *ops, "--backend", "paddle", "--backend", "onnxruntime").said
    for line in ["mean no kernel no kernel", "sum FB FB", "index_select no kernel FB"]:
        assert line in said.partition("onnxruntime cpu fp16")[0]
    for line in ["mean F via fp32 no kernel", "index_select F F", "linspace no binding"]:
        assert line in said.partition("onnxruntime cpu fp16")[2]


@pytest.mark.slow
def test_doctor(cli):
    ran = cli("doctor")
    assert ran.code == 0
    assert f"builtin cpu ready numpy {np.__version__}" in ran.said
    assert cli("doctor", "--backend", "builtin", "--place", "cuda:99").code == 3


@pytest.mark.gpu
@on("torch", "jax", "paddle", "onnxruntime")
def test_frameworks_on_a_gpu(name):
    found = audit(names=["sum", "isnan", "index_select"], backends=[name], places=[GPU])
    if {verdict.reason for verdict in found.values()} == {"cpu_only_build"}:
        pytest.skip(f"{name} was built without CUDA")
    # Huge strides need addresses without memory, which only the host can reserve.
    unrun = {v.reason for v in found.values() if v.status in ("error", "skipped")}
    assert unrun <= {"no_huge_strides"}
    assert found[f"isnan/every_pattern/{name}/{GPU}/fp16/out"].status == "pass"


@on("numpy", "torch", "jax", "paddle", "onnxruntime")
@pytest.mark.slow
def test_every_binding_means_what_the_formula_means(quick_xla, name):
    """In fp32, where nearly every kernel exists, a wrong binding cannot hide as `unsupported`."""
    chosen = Selection(backends=[name], places=["cpu"], dtypes=["fp32"])
    results = results_of(probes(chosen))
    # This looks for another meaning. A library's fp32 may well be some ULPs off.
    odd = {
        result.op
        for result, found in ((each, each.verdict) for each in results)
        if found.status == "error"
        or found.reason == "no_kernel"
        or (found.status == "fail" and (found.budget_used or np.inf) > 100)
    }
    # Paddle's erfinv is inf outside its domain, and its rms_norm has no CPU kernel at all.
    assert odd == ({"erfinv", "rms_norm"} if name == "paddle" else set())
    assert sum(result.verdict.measured for result in results) > 70
