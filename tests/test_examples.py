"""The worked examples under docs/examples."""

import shutil
import subprocess

import pytest
from helpers import EXAMPLES, ROOT

CUDA = EXAMPLES / "cuda"
needs_toolkit = pytest.mark.needs("cupy", "nvidia")


@pytest.mark.needs("torch")
@pytest.mark.slow
@pytest.mark.usefixtures("shared_references")
def test_rmsnorm(cli):
    def run(kernel):
        named = f"{EXAMPLES}/rmsnorm/kernels.py:{kernel}"
        return cli("run", EXAMPLES / "rmsnorm", "--backend", "torch", "--kernel", named)

    faulty, fixed = run("faulty"), run("fixed")
    assert faulty.rows["fused_rmsnorm/ordinary/torch/cpu/fp16/out"]["status"] == "pass"
    assert faulty.rows["fused_rmsnorm/outliers/torch/cpu/fp16/out"]["status"] == "fail"
    assert {row["status"] for row in fixed.rows.values() if row["place"] == "cpu"} == {"pass"}
    assert (faulty.code, fixed.code) == (1, 0)


def headers():
    from cuda.pathfinder import find_nvidia_header_directory

    return find_nvidia_header_directory("cudart")


def compiled(architecture):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram((CUDA / "kernels.cu").read_text(), "kernels.cu", [], [])
    nvrtc.compileProgram(program, [f"-arch={architecture}", f"-I{headers()}"])
    return nvrtc.getPTX(program), nvrtc.getCUBIN(program)


@needs_toolkit
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_cuda_kernels_compile(architecture):
    ptx, cubin = compiled(architecture)
    bodies = {body.partition("(")[0]: body for body in ptx.decode().split(".entry ")[1:]}
    assert (cubin[:4], len(bodies)) == (b"\x7fELF", 10)
    assert "add.f16" in bodies["narrow_mean_float16"]
    assert "add.f16" not in bodies["mean_float16"]


def check_cuda_example(cli, *where):
    def run(op, kernel):
        kernels = ("--kernel", f"{CUDA}/launch.py:{kernel}")
        return cli("run", op, *where, *kernels, "--kernel-grad", f"{CUDA}/launch.py:{op}_grad")

    for op in ("mean", "index_select"):
        assert {row["status"] for row in run(op, op).rows.values()} == {"pass"}
    narrow = run("mean", "narrow_mean").rows.values()
    ones = [row for row in narrow if (row["case"], row["tensor"]) == ("ones", "out")]
    assert [(row["status"], row["worst"]["got"]) for row in ones] == [
        ("fail", 0.5),
        ("fail", 0.0625),
    ]


@pytest.mark.gpu("cupy")
def test_the_cuda_kernels_on_a_gpu(cli):
    check_cuda_example(cli, "--backend", "cupy", "--place", "cuda")


HOST_THREADS = """
    #include <cuda_fp16.h>
    struct Index { unsigned x; };
    extern "C" { Index blockIdx = {0}, blockDim = {0}, threadIdx = {0}; }
    void atomicAdd(float* target, float term) { *target += term; }
    #include "kernels.cu"
    typedef void (*Kernel)(i64, i64, i64, i64, i64, i64, i64);
    extern "C" void launch(Kernel kernel, i64 threads, i64* a) {
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
            kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
    }
"""
HOST_CUPY = """
    import ctypes, functools, pathlib
    from numpy import ascontiguousarray, empty, int64, zeros

    library = ctypes.CDLL(str(pathlib.Path(__file__).with_name("kernels.so")))

    def launch(name, grid, block, arguments):
        words = [int(a) if isinstance(a, int64) else a.ctypes.data for a in arguments]
        threads = ctypes.c_int64(grid[0] * block[0])
        library.launch(getattr(library, name), threads, (ctypes.c_int64 * 7)(*words))

    class RawModule:
        def __init__(self, code): pass
        def get_function(self, name): return functools.partial(launch, name)
"""


@needs_toolkit
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.slow
@pytest.mark.usefixtures("shared_references")
def test_the_cuda_kernels_arithmetic_on_the_host(cli, monkeypatch):
    """Builds the same source for the CPU and runs its threads in turn, through launch.py."""
    cli.write("host/cupy.py", HOST_CUPY)
    source = cli.write("host/threads.cpp", HOST_THREADS)
    flags = ["-shared", "-fPIC", "-O1", "-w", f"-I{headers()}", f"-I{CUDA}"]
    subprocess.run(["g++", *flags, source, "-o", "host/kernels.so"], check=True)
    monkeypatch.syspath_prepend(cli.folder / "host")
    check_cuda_example(cli, "--backend", "numpy", "--place", "cpu")


@pytest.mark.needs("torch")
@pytest.mark.slow
@pytest.mark.usefixtures("shared_references")
def test_attention(cli):
    def run(kernel):
        named = f"{EXAMPLES}/attention/kernels.py:{kernel}"
        return cli("run", EXAMPLES / "attention", "--backend", "torch", "--kernel", named)

    sound, faulty = run("sound"), run("faulty")
    assert set(sound.outcomes.values()) == {("pass", None)}
    assert set(faulty.outcomes.values()) == {("fail", "wrong_logic")}
    # One bug is one finding, though it spoils four tensors.
    assert faulty.out.count("ampcheck explain ") == faulty.out.count("\nfail ") == 1
    page = " ".join((ROOT / "docs/verdicts.md").read_text(encoding="utf-8").split())
    for words in (
        "max error rel L2 noise grad error verdict",
        "off by 1% in rows 32 to 47 of head 1",
    ):
        assert words in faulty.said
        assert words in page
