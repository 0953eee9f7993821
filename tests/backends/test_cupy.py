"""The CUDA path, as far as it can be tested against the installed CuPy without a GPU."""

import contextlib
import dataclasses
import sys
from unittest import mock

import numpy as np
import pytest
from helpers import audit, catalogue
from rehearsal import CUPYS_OWN, Device, Rehearsal

from ampcheck._audit import calls
from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._audit.self_test import checks_for
from ampcheck._audit.self_test.kernels import arrays as self_tests
from ampcheck._audit.survey import probes
from ampcheck._backends import arrays
from ampcheck._backends.builtin import Builtin
from ampcheck._backends.cuda import describe_cupy, open_cupy
from ampcheck._oracle.rules import special
from ampcheck._results import Verdict
from ampcheck._usercode import LiveCode
from ampcheck._worker import server
from ampcheck._worker.execute import execute
from ampcheck.backend import Unavailable

needs_cupy = pytest.mark.needs("cupy")
TWO_GPUS = ["cuda:0", "cuda:1"]


def diagnosis(index=0):
    with pytest.raises(Unavailable) as caught:
        open_cupy(index)
    return caught.value.reason, caught.value.detail


def raising(error):
    def function(*_, **__):
        raise error

    return function


@needs_cupy
def test_new_device_memory_is_filled_only_inside_the_call(monkeypatch):
    import cupy

    monkeypatch.setattr(arrays, "open_cupy", lambda _: cupy)
    memory, stream = mock.Mock(spec=cupy.cuda.MemoryPointer), mock.Mock(spec=cupy.cuda.Stream)
    stream.is_capturing.return_value = False
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: stream)
    with cupy.cuda.using_allocator(lambda size: memory):
        with arrays.CuPy("cuda").filled_allocations(0xFF, np.inf):
            assert cupy.cuda.get_allocator()(64) is memory
        cupy.cuda.get_allocator()(32)
    memory.memset_async.assert_called_once_with(0xFF, 64)
    stream.synchronize.assert_called_once_with()


def test_cupy_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    reason, detail = diagnosis()
    assert (reason, "pip install" in detail) == ("cupy_missing", True)


@needs_cupy
@pytest.mark.parametrize(
    ("status", "driver", "reason", "words"),
    [
        (35, 0, "no_driver", "Install one"),
        (34, 0, "no_driver", "Install one"),
        (35, 11080, "driver_too_old", "supports CUDA 11.8"),
        (100, 13000, "no_device", "CUDA_VISIBLE_DEVICES"),
        (803, 13000, "cuda_unusable", "cudaErrorSystemDriverMismatch"),
    ],
)
def test_driver_diagnoses(monkeypatch, status, driver, reason, words):
    from cupy.cuda import runtime

    monkeypatch.setattr(runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(status)))
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    found, detail = diagnosis()
    assert (found, words in detail) == (reason, True)


@needs_cupy
def test_this_machine_is_diagnosed_by_the_real_cupy():
    import cupy

    expected = "no_device" if cupy.cuda.runtime.driverGetVersion() else "no_driver"
    assert diagnosis(99)[0] == expected


@needs_cupy
def test_no_such_device_and_missing_toolkit(monkeypatch):
    import cupy
    from cuda.pathfinder import DynamicLibNotFoundError

    assert callable(cupy.cuda.Device.use)
    monkeypatch.setattr(cupy.cuda.driver, "ctxGetCurrent", lambda: 0)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 2)
    monkeypatch.setattr(cupy.cuda, "Device", Device)
    assert diagnosis(2)[0] == "no_device"
    assert "cuda:1" in diagnosis(2)[1]
    for error in (DynamicLibNotFoundError("libnvrtc"), RuntimeError("Failed to find CUDA headers")):
        monkeypatch.setattr(cupy, "arange", raising(error))
        assert diagnosis()[0] == "toolkit_missing"
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda index: {"name": b"card"})
    assert describe_cupy(cupy, 0)["device"] == "card"


def call_for(check, place, backward=False):
    reference = reference_for(check)
    call = calls.call_for(check, reference, place)
    return dataclasses.replace(call, cotangents=reference.cotangents) if backward else call


def test_no_kernel_and_no_backward(monkeypatch):
    """The messages are CuPy's own for bf16."""
    (check,) = plan(Selection(["mean"], dtypes=["bf16"], cases=["ones"]))
    backend = arrays.NumPy("cpu")
    backend.ops = {"mean": raising(TypeError("data type 'E' not understood"))}
    assert execute(backend, call_for(check, "cpu")).reason == "no_kernel"
    backend.gradients = raising(TypeError("cupy.add.at only supports int32, int64, float16"))
    found = execute(backend, call_for(check, "cpu", backward=True))
    assert (found.status, found.reason) == ("unsupported", "no_backward")
    assert "`cupy.add.at`" in found.detail


@needs_cupy
@pytest.mark.parametrize("kind", [Builtin, arrays.CuPy])
@pytest.mark.slow
def test_every_cupy_call_fits_the_installed_cupy(monkeypatch, kind):
    import cupy
    import cupyx.scipy.special
    import scipy.special

    monkeypatch.setattr(arrays, "open_cupy", lambda index: Rehearsal(cupy, np))
    functions = Rehearsal(cupyx.scipy.special, scipy.special)
    monkeypatch.setattr(special, "_library", lambda xp: scipy.special if xp is np else functions)
    host, device = (Builtin if kind is Builtin else arrays.NumPy)("cpu"), kind("cuda")
    checks = probes(Selection(backends=["builtin"])) + plan(Selection(["mean", "index_select"]))
    for check in checks:
        for backward in {False, kind is Builtin and check.case.op.differentiable}:
            expected = execute(host, call_for(check, "cpu", backward))
            got = execute(device, call_for(check, "cuda", backward))
            if isinstance(expected, Verdict):
                continue
            if "huge_stride" in check.case.name:  # a GPU cannot reserve memory and leave it unused
                assert (got.status, got.reason) == ("skipped", "no_huge_strides")
                continue
            if check.case.op.has_recipes and isinstance(got, Verdict):  # CuPy has no fp8
                assert (got.status, got.reason) == ("unsupported", "no_dtype")
                continue
            assert not isinstance(got, Verdict), (check.spec.op, got.detail)
            assert got.fault is None
            if kind is not Builtin and check.spec.op in CUPYS_OWN:
                continue
            for name, tensor in expected.tensors.items():
                assert got.tensors[name].tobytes() == tensor.tobytes(), (check.spec.op, name)


@pytest.fixture
def rehearsed(monkeypatch):
    import cupy

    monkeypatch.setattr(arrays, "open_cupy", lambda index: Rehearsal(cupy, np))
    monkeypatch.setattr(Device, "current", 0)


@needs_cupy
@pytest.mark.parametrize("op", ["remainder", "floor_divide"])
@pytest.mark.usefixtures("rehearsed")
def test_builtin_divides_as_numpy_does_and_not_as_cupy(op):
    differs = 0
    for check in plan(Selection([op], dtypes=["bf16", "fp32"])):
        call = call_for(check, "cuda")
        if "huge_stride" in check.case.name or len(call.inputs) < 2:
            continue
        x, y = (each.astype(np.float32) for each in call.inputs.values())
        with np.errstate(all="ignore"):
            right, cupys = (
                f(x, y).astype(check.format.dtype) for f in (getattr(np, op), CUPYS_OWN[op])
            )
        got = execute(Builtin("cuda"), call).tensors["out"]
        assert list(map(repr, got.ravel()[got.ravel() == 0])) == list(map(repr, right[right == 0]))
        np.testing.assert_array_equal(got.astype(float), right.astype(float))
        differs += not np.array_equal(cupys.astype(float), right.astype(float), equal_nan=True)
    assert differs


@needs_cupy
@pytest.mark.usefixtures("rehearsed")
@pytest.mark.parametrize("overwrites", [False, True])
def test_work_on_a_side_stream_is_waited_for(monkeypatch, overwrites):
    import cupy

    def negative(x):
        out = x * 0
        Device.pending.append(lambda: np.negative(x.array, out=out.array))
        Device.pending.extend([lambda: x.array.fill(7)] * overwrites)
        return out

    assert callable(cupy.cuda.Device.synchronize)
    monkeypatch.setattr(Device, "pending", [])
    backend = arrays.CuPy("cuda")
    backend.ops = {"negative": negative}
    (check,) = probes(Selection(["negative"], dtypes=["fp16"], backends=["builtin"]))
    found = execute(backend, call := call_for(check, "cuda"))
    np.testing.assert_array_equal(found.tensors["out"], -call.inputs["x"])
    assert [each.reason for each in found.findings] == ["input_modified"] * overwrites


@needs_cupy
@pytest.mark.usefixtures("rehearsed")
def test_each_of_two_gpus_gets_its_own_calls(monkeypatch):
    monkeypatch.setattr(server, "_backends", {("cupy", p): arrays.CuPy(p) for p in TWO_GPUS})
    (check,) = plan(Selection(["mean"], dtypes=["fp16"], cases=["ones"]))
    for place in TWO_GPUS:
        assert server.on_backend("cupy", place, execute, call_for(check, place)).fault is None
        assert Device.current == 0


@needs_cupy
@pytest.mark.parametrize(("context", "current"), [(0, 1), (0xC0DE, 0)])
def test_opening_a_gpu_leaves_the_callers_own_current(monkeypatch, context, current):
    import cupy

    ran_on = []
    monkeypatch.setattr(Device, "current", 0)
    monkeypatch.setattr(cupy.cuda, "Device", Device)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 2)
    monkeypatch.setattr(cupy.cuda.driver, "ctxGetCurrent", lambda: context)
    monkeypatch.setattr(cupy, "arange", np.arange)
    monkeypatch.setattr(cupy, "asnumpy", lambda x: ran_on.append(Device.current))
    open_cupy(1)
    assert (ran_on, Device.current) == ([1], current)


@needs_cupy
@pytest.mark.usefixtures("rehearsed")
def test_what_cupy_lacks_in_bf16_is_unsupported_unless_it_is_the_users_kernel():
    from cupy.cuda.compiler import CompileException

    def outcome(error, kernel=None):
        backend = arrays.CuPy("cuda")
        backend.xp.worker = mock.Mock(wraps=np, mean=raising(error), lib=np.lib)
        call = dataclasses.replace(call_for(check, "cuda"), kernel=kernel)
        found = execute(backend, call)
        return found.status, found.reason

    (check,) = plan(Selection(["mean"], dtypes=["bf16"], cases=["ones"]))
    sort = NotImplementedError("Sorting arrays with dtype 'bfloat16' is not supported")
    scan = CompileException("operand types are: bfloat16 += bfloat16", "", "", ())
    assert outcome(sort) == outcome(scan) == ("unsupported", "no_kernel")
    assert outcome(NotImplementedError("later")) == ("error", "exception")
    assert outcome(CompileException("no headers", "", "", ())) == ("error", "exception")
    assert outcome(None, LiveCode(raising(scan))) == ("error", "exception")


@needs_cupy
@pytest.mark.usefixtures("rehearsed")
def test_builtin_has_no_tf32_even_if_cupy_is_told_to(monkeypatch):
    from cupy._core import _routines_linalg as linalg

    def matmul(a, b):
        seen.append(linalg.get_compute_type(np.float32))
        return a @ b

    seen, backend = [], Builtin("cuda")
    backend.xp.worker = type(np)("numpy")
    vars(backend.xp.worker).update(vars(np) | {"matmul": matmul})
    (check,) = probes(Selection(["matmul"], dtypes=["fp16"], backends=["builtin"]))
    types = {np.float32: linalg.COMPUTE_TYPE_TF32}  # CuPy's own setter would ask the driver
    monkeypatch.setattr(linalg, "get_compute_type", types.get)
    monkeypatch.setattr(linalg, "set_compute_type", types.__setitem__)
    execute(backend, call_for(check, "cuda"))
    assert types == {np.float32: linalg.COMPUTE_TYPE_TF32}
    assert set(seen) == {linalg.COMPUTE_TYPE_DEFAULT}


@needs_cupy
@pytest.mark.usefixtures("rehearsed")
def test_the_self_tests_kernels_fit_the_installed_cupy(monkeypatch):
    backend = arrays.CuPy("cuda")
    monkeypatch.setattr(self_tests, "module_of", lambda _: backend.xp)
    (check,) = (x for x in checks_for([("cupy", "cuda")], 9)[:4] if x.case.name == "short")
    for name in ("sound", "drops_last", "writes_outside", "reads_unwritten", "caches_by_shape"):
        call = dataclasses.replace(
            call_for(check, "cuda"), kernel=LiveCode(getattr(self_tests, name))
        )
        with monkeypatch.context() as patch:
            patch.setattr(backend, "filled_allocations", lambda *_: contextlib.nullcontext())
            found = execute(backend, call)
        assert not isinstance(found, Verdict), found.detail
        assert bool(found.fault) == (name == "writes_outside")


@pytest.mark.gpu("cupy")
def test_two_gpus_in_one_run():
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    found = audit({"mean/ones"}, backends=["builtin"], places=TWO_GPUS)
    assert {each.status for each in found.values()} == {"pass"}


@pytest.mark.gpu("cupy")
def test_cupy_has_no_error_for_what_it_lacks():
    found = audit(names=["sort", "median", "cumsum"], backends=["cupy"], places=["cuda"])
    assert [key for key, v in found.items() if v.status == "error"] == []


@pytest.mark.gpu("cupy")
def test_builtin_on_a_gpu():
    on_gpu = audit(backends=["builtin"], places=["cuda"])
    assert len(on_gpu) == len(catalogue("builtin"))
    assert [key for key, v in on_gpu.items() if v.status not in ("pass", "warn")] == []


@pytest.mark.gpu("cupy")
def test_cupys_own_functions_on_a_gpu():
    found = audit(names=["mean", "isnan", "linspace"], backends=["cupy"], places=["cuda"])
    assert [key for key, v in found.items() if v.status in ("error", "skipped")] == []
    assert found["mean/ones/cupy/cuda/bf16/out"].status == "pass"
