"""Guards, uninitialised memory, layouts and huge strides, with NumPy kernels."""

import mmap
import os
import subprocess
import sys
from pathlib import Path

import memory_kernels as kernels
import numpy as np
import pytest
from memory_kernels import product, product_grad, raw
from numpy import empty

import ampcheck
from ampcheck._backends.registry import backend_class
from ampcheck._formats import BF16, FP16, FP32, widen
from ampcheck._layouts import strides_of
from ampcheck._machine import limited_to
from ampcheck._worker.uploads import Uploads

PASS = ("pass", None)
ONE = ("--place", "cpu", "--dtype", "fp16")
PLAIN = "[{name: c, inputs: {x: {shape: [3, 5]}, y: {shape: [3, 5]}}}]"
LAYOUTS = "[{sets: layouts, inputs: {x: &x {shape: [2, 3, 4, 5]}, y: *x}}]"
FAR = "[{name: c, inputs: {x: {shape: [3, 4], strides: [1073741824, 1]}, y: {shape: [3, 4]}}}]"


@pytest.fixture
def audit(cli):
    def rows(kernel, cases=PLAIN, grad=product_grad, head="op: multiply"):
        spec = cli.write("s.yaml", f"{head}\ncases: {cases}")
        try:
            found = ampcheck.check(kernel, spec, grad=grad, dtypes="fp16", places="cpu")
        except ampcheck.AuditError as error:
            found = error.results
        return {f"{row['case']}/{row['tensor']}": row for row in found}

    return rows


def failing(rows):
    return {name: row["reason"] for name, row in rows.items() if row["status"] != "pass"}


def test_a_sound_kernel_passes_in_every_layout_and_is_aligned(audit):
    misaligned = []

    def kernel(x, y):
        misaligned.extend(each.ctypes.data % 256 for each in (x, y) if each.ctypes.data % 256)
        return kernels.by_rows(x, y)

    rows = audit(kernel, LAYOUTS.replace("layouts", "[layouts, huge_strides]"))
    assert "huge_strides/grad:y" in rows
    assert failing(rows) == {}
    assert set(misaligned) == {2}  # the cases `unaligned` and `others_unaligned`


@pytest.mark.parametrize("start", [15, -1, 15 + 127 * 5])
def test_a_read_outside_shows(audit, start):
    def kernel(x, y):
        return product(x, y) + 0 * raw(y, [1], [1], start)

    assert failing(audit(kernel)) == {"c/out": "not_finite"}


@pytest.mark.parametrize(
    ("layout", "start", "where"),
    [("contiguous", 15, "after y"), ("contiguous", -1, "before y"), ("sliced", 5, "gaps of y")],
)
def test_a_write_outside_fails(audit, layout, start, where):
    def kernel(x, y):
        raw(y, [1], [1], start)[0] = 0
        return product(x, y)

    rows = audit(kernel, PLAIN.replace("]}}}", f"], layout: {layout}}}}}}}"))
    assert failing(rows) == {"c/out": "wrote_outside"}
    assert where in rows["c/out"]["detail"]


def test_a_cotangent_has_guards(audit):
    def backward(incoming, x, y):
        raw(incoming, [1], [1], 15)[0] = 0
        return product_grad(incoming, x, y)

    assert set(failing(audit(product, grad=backward)).items()) == {
        ("c/grad:x", "wrote_outside"),
        ("c/grad:y", "wrote_outside"),
    }


@pytest.mark.parametrize("count", [15, 16])
@pytest.mark.parametrize("step", ["x *= 2", "x[...] = y"])
def test_an_overrun_in_place_fails_though_it_writes_nan(audit, cli, step, count):
    def kernel(x, y):
        exec(step, {"x": raw(x, [count], [1]), "y": raw(y, [count], [1])})

    name = f"r{len(step)}.py"
    cli.write(name, f"def step(x, y):\n    {step}")
    rows = audit(kernel, grad=None, head=f"op: step\nreference: {name}:step\nmutates: [x]")
    assert failing(rows) == ({} if count == 15 else {"c/out:x": "wrote_outside"})


@pytest.mark.parametrize("dtype", [FP16.dtype, BF16.dtype, FP32.dtype, "i4", "u1", "?"])
def test_what_the_guards_hold(dtype):
    x = Uploads(backend_class("numpy")("cpu")).put({"x": np.zeros(3, dtype)}, {})["x"]
    around = raw(x.view(f"u{x.itemsize}"), [2, 4096], [4099, 1], -4096).view(dtype)
    assert around.all() if x.dtype.kind in "iub" else np.isnan(widen(around)).all()


@pytest.mark.parametrize("allocate", [np.empty, empty, np.ndarray, np.zeros])
def test_uninitialised_memory_holds_nan_in_both_directions(audit, allocate):
    def kernel(x, y):
        return allocate(x.shape, x.dtype) * 0 + product(x, y)

    def backward(incoming, x, y):
        return kernel(incoming, y), product(incoming, x)

    wrong = dict.fromkeys(["c/out", "c/grad:x"], "not_finite")
    assert failing(audit(kernel, grad=backward)) == ({} if allocate is np.zeros else wrong)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.parametrize(
    ("kernel", "cases"),
    [
        (kernels.takes_y_as_dense, "all_permuted all_sliced only_y_strided others_transposed"),
        (kernels.takes_y_as_aligned, "others_unaligned"),
        (kernels.borrows_strides, "all_sliced"),
        (kernels.merges_leading_axes, "all_permuted all_sliced"),
    ],
)
def test_a_kernel_that_assumes_a_layout_fails(audit, kernel, cases):
    assert sorted(failing(audit(kernel, LAYOUTS))) == [f"{each}/out" for each in cases.split()]


def test_a_backward_that_assumes_a_dense_cotangent_fails(audit):
    found = failing(audit(product, LAYOUTS, kernels.takes_cotangent_as_dense))
    cases = ("all_permuted", "all_sliced", "cotangent_expanded", "others_transposed")
    assert sorted(found) == [f"{case}/grad:{name}" for case in cases for name in "xy"]


@pytest.mark.parametrize("cases", [FAR, "[{sets: huge_strides}]"])
def test_an_offset_that_wraps_in_int32_fails(audit, cases):
    assert failing(audit(kernels.by_rows, cases)) == {}
    ((name, reason),) = failing(audit(kernels.by_rows_in_int32, cases)).items()
    assert (name.endswith("/out"), reason) == (True, "over_budget")


@pytest.mark.parametrize("shape", [(2, 3, 3, 5), (1, 7, 1), (70000, 2), (3, 2, 2, 2, 4)])
def test_huge_strides_give_each_element_a_place_of_its_own(shape):
    strides = strides_of(shape, "huge_stride")
    offsets = np.tensordot(strides, np.indices(shape), 1)
    assert len(np.unique(offsets)) == offsets.size
    assert 2**31 < offsets.max() < 2**33
    if shape[:2] == (2, 3):
        assert all(offsets[at] > 2**31 for at in [(1, 0, 0, 0), (0, 2, 0, 0), (0, 0, 2, 0)])


@pytest.mark.slow
def test_huge_strides_are_skipped_where_the_system_refuses(cli):
    limited = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)); "
        "from ampcheck._cli import main; main()"
    )
    spec = cli.write("s.yaml", "op: negative\ncases: [{sets: [ordinary, huge_strides]}]")
    command = [sys.executable, "-c", limited, "run", spec, "--backend", "builtin", *ONE]
    one_thread = os.environ | limited_to(1)  # each thread needs addresses too
    ran = subprocess.run(command, capture_output=True, text=True, env=one_thread)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "no_huge_strides" in ran.stdout
    assert "ulimit -v" in " ".join(ran.stdout.split())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_huge_strides_touch_little_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before, uploads = resident(), Uploads(backend_class("numpy")("cpu"))
    x = uploads.put({"x": np.ones((16, 67), "f2")}, {"x": "huge_stride"})["x"]
    assert 15 * x.strides[0] > 2 * 2**31 > x.strides[0]
    assert (uploads.changed(), uploads.overruns()) == ([], [])
    assert resident() - before < 2**23


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("inputs: {x: {shape: [2], layout: expanded}}", "only a cotangent can be expanded"),
        ("inputs: {x: {shape: [2]}}, cotangent: {values: [1, 2], layout: expanded}", "one value"),
        ("inputs: {x: {shape: [1000000], strides: [60000]}}", "over the limit"),
    ],
)
def test_mistakes(cli, entry, words):
    spec = cli.write("s.yaml", f"op: exp\ncases: [{{name: c, {entry}}}]")
    assert words in cli("validate", spec).said


@pytest.mark.parametrize(
    ("option", "cases", "case", "words"),
    [
        ("--kernel reads_a_row_too_many", PLAIN, "c", "a read outside a tensor"),
        ("--kernel writes_after", PLAIN, "c", "a write outside a tensor"),
        ("--kernel leaves_a_row", PLAIN, "c", "uninitialised memory"),
        ("--kernel takes_y_as_dense", LAYOUTS, "all_sliced", "ignores the layout of y:"),
        ("--kernel by_rows_in_int32", FAR, "c", "a 32-bit offset"),
        (
            "--kernel-grad takes_cotangent_as_dense",
            LAYOUTS,
            "cotangent_expanded",
            "ignores the layout of the cotangent:",
        ),
    ],
)
@pytest.mark.slow
def test_explain_names_the_cause_and_its_script_shows_it(cli, option, cases, case, words):
    flag, name = option.split()
    cli.write("k.py", source := Path(kernels.__file__).read_text())
    spec = cli.write("s.yaml", f"op: multiply\ncases: {cases}")
    ran = cli("explain", spec, flag, f"k.py:{name}", "--case", case, *ONE, "--script", "r.py")
    assert (ran.code, words in ran.said) == (0, True), ran.said
    # `explain` has seen the script fail. With the kernel mended, it passes.
    cli.write("k.py", f"{source}\n{name} = product{'_grad' * ('grad' in flag)}")
    assert subprocess.run([sys.executable, "r.py"], capture_output=True).returncode == 0
