"""TF32, split-K and their like. A CPU build has the flags too, though its kernels ignore them."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from helpers import GPU, audit, results_of

import ampcheck
from ampcheck._audit.calls import call_for
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._audit.survey import probes
from ampcheck._backends.registry import backend_class
from ampcheck._usercode import LiveCode
from ampcheck._worker import server
from ampcheck._worker.execute import execute

needs_torch = pytest.mark.needs("torch")
LONG_SUM = """
    op: matmul
    cases: [{name: long, inputs: {x: {shape: [16, 2048]}, y: {shape: [2048, 16]}}, gradients: []}]
"""
SPLIT_K = "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False"


@pytest.fixture
def torch():
    import torch

    yield torch
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.fixture
def as_on_cuda(torch, monkeypatch):
    from ampcheck._backends import pytorch

    monkeypatch.setattr(pytorch.Torch, "shortcuts", lambda _: pytorch.shortcuts_on("cuda"))


def small_call(op, dtype, place="cpu", backward=False):
    (check,) = probes(Selection([op], dtypes=[dtype], backends=["builtin"]))
    call = call_for(check, reference := reference_for(check), place)
    return dataclasses.replace(call, cotangents=reference.cotangents) if backward else call


@needs_torch
def test_flags_can_be_read_whichever_way_they_were_set(torch):
    from ampcheck._backends.pytorch import precision_flags as flags

    assert (flags("cuda")["matmul_tf32"], flags("cuda")["cudnn_tf32"]) == (False, True)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    with pytest.raises(RuntimeError, match="legacy and new APIs"):
        torch.backends.cuda.matmul.allow_tf32  # noqa: B018
    assert (flags("cuda")["matmul_tf32"], flags("cuda")["fp16_accumulation"]) == (True, True)


@needs_torch
def test_a_flag_still_inherits_after_ampcheck_has_run(torch):
    torch.backends.fp32_precision = "tf32"
    ampcheck.compare(torch.neg, torch.neg, [torch.ones(3)], vary=False)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"


@needs_torch
@pytest.mark.slow
def test_the_results_hold_the_flags_that_the_kernels_file_sets(cli):
    text = "import torch\ntorch.set_float32_matmul_precision('medium')\nf = torch.neg"
    kernel = f"{cli.write('k.py', text)}:f"
    options = "--backend", "torch", "--place", "cpu", "--dtype", "fp16", "--case", "strided"
    found = cli("run", "negative", "--kernel", kernel, *options).document["environment"]
    assert found["backends"]["torch"]["cpu"]["mkldnn_matmul_fp32_precision"] == "bf16"


@needs_torch
@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.parametrize("backward", [False, True])
def test_tf32_is_off_for_pytorchs_own_op_and_on_for_a_users(torch, backward):
    def conv2d(*inputs, **attrs):
        out = torch.nn.functional.conv2d(*inputs, **attrs)
        if backward:
            out.register_hook(lambda _: seen.append(torch.backends.cudnn.conv.fp32_precision))
        else:
            seen.append(torch.backends.cudnn.conv.fp32_precision)
        return out

    seen, backend = [], backend_class("torch")("cpu")
    backend.ops, call = {"conv2d": conv2d}, small_call("conv2d", "fp32", backward=backward)
    execute(backend, call)
    execute(backend, dataclasses.replace(call, kernel=LiveCode(conv2d)))
    assert seen == ["ieee", "tf32"]


@pytest.mark.needs("jax")
@pytest.mark.slow
def test_tf32_is_off_for_jaxs_own_fp32_op():
    import jax

    def matmul(x, y):
        seen.append("HIGHEST" in str(jax.make_jaxpr(lambda: x @ y)()))
        return x

    seen, backend = [], backend_class("jax")("cpu")
    backend.ops, backend.kind = {"matmul": matmul}, "cuda"
    for dtype in ("fp32", "bf16"):
        execute(backend, small_call("matmul", dtype))
    assert seen == [True, False]


@pytest.mark.needs("paddle")
def test_tf32_is_off_for_paddles_own_fp32_op():
    from paddle.base import core

    def matmul(x, y):
        seen.append((core.get_cudnn_switch(), core.get_cublas_switch()))
        return x

    seen, backend = [], backend_class("paddle")("cpu")
    backend.ops, backend.kind = {"matmul": matmul}, "cuda"
    before = core.get_cudnn_switch(), core.get_cublas_switch()
    for dtype in ("fp32", "fp16"):
        execute(backend, small_call("matmul", dtype))
    assert (seen, any(before)) == ([(False, False), before], True)


def detail_of(kernel, spec, dtype):
    with pytest.raises(ampcheck.AuditError) as caught:
        ampcheck.check(kernel, spec, backend="torch", dtypes=dtype, places="cpu")
    return " ".join(str(caught.value).split())


def split_k(x, y):
    import torch

    parts = [a.float() @ b.float() for a, b in zip(x.chunk(64, 1), y.chunk(64), strict=True)]
    if torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction:
        parts = [each.half() for each in parts]
    return sum(parts).half()


@needs_torch
@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.slow
def test_split_k_is_named_only_where_it_is_the_cause(cli, torch):
    spec = cli.write("s.yaml", LONG_SUM)
    said = detail_of(split_k, spec, "fp16")
    assert f"cuBLAS's split-K reduction in fp16. With {SPLIT_K}, the verdict is `pass`." in said
    assert said.count("The cause is") == 1
    assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
    assert "The cause is" not in detail_of(lambda x, y: split_k(x, y) * 1.02, spec, "fp16")


@needs_torch
@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.slow
def test_a_users_tf32_is_named_with_its_flag(cli, torch):
    def matmul(x, y):
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            x, y = x.half(), y.half()  # as many digits as TF32 has
        return (x.double() @ y.double()).float()

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    said = detail_of(matmul, cli.write("s.yaml", LONG_SUM), "fp32")
    assert 'With torch.backends.cuda.matmul.fp32_precision = "ieee"' in said


@pytest.fixture
def ort_on_cuda(monkeypatch):
    """The CPU provider stands in. It returns the backend, and a log of what was asked for."""
    import onnxruntime

    log, real = mock.Mock(), onnxruntime.InferenceSession

    def session(model, options, providers, **rest):
        log.session(providers)
        plain = onnxruntime.SessionOptions()
        plain.optimized_model_filepath = options.optimized_model_filepath
        made = real(model, plain, ["CPUExecutionProvider"], **rest)
        made.get_providers = lambda: ["CUDAExecutionProvider"]
        return made

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", log.preload_dlls)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    return backend_class("onnxruntime")("cuda:1"), log


@pytest.mark.needs("onnxruntime")
def test_onnx_runtime_loads_cuda_first_and_has_no_tf32(ort_on_cuda):
    providers = [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]
    assert ort_on_cuda[1].mock_calls == [mock.call.preload_dlls(), mock.call.session(providers)]


@pytest.mark.needs("onnxruntime")
def test_onnx_runtimes_health_is_that_of_the_gpu(ort_on_cuda, monkeypatch):
    backend, log = ort_on_cuda
    monkeypatch.setattr(server, "_backends", {("onnxruntime", "cuda:1"): backend})
    assert server.is_healthy("onnxruntime", "cuda:1")
    log.session.side_effect = RuntimeError("CUDA failure 700: an illegal memory access")
    assert not server.is_healthy("onnxruntime", "cuda:1")


@pytest.mark.needs("paddle")
@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_eval", "instance_norm"])
def test_paddles_norms_get_fp32_parameters(monkeypatch, op):
    import paddle

    def as_on_a_gpu(x, *parameters, **attrs):
        assert x.dtype == paddle.float16
        assert {each.dtype for each in parameters if each is not None} == {paddle.float32}
        return real(x.astype("float32"), *parameters, **attrs).astype(x.dtype)

    real = getattr(paddle.nn.functional, name := op.removesuffix("_eval"))
    monkeypatch.setattr(paddle.nn.functional, name, as_on_a_gpu)
    backend = backend_class("paddle")("cpu")
    for backward in (False, True):
        call = small_call(op, "fp16", backward=backward)
        got, right = (
            execute(each, call).tensors for each in (backend, backend_class("builtin")("cpu"))
        )
        for tensor in {"grad:x", "grad:weight", "grad:bias"} if backward else {"out"}:
            assert got[tensor].dtype == np.float16
            np.testing.assert_allclose(got[tensor], right[tensor], rtol=2**-10, atol=1e-5)


@pytest.mark.needs("paddle")
def test_paddles_settings_are_the_callers_again_after_a_check():
    import paddle

    def kernel(x):
        seen.update(paddle.get_flags(flag).values())
        return x.astype("float32").neg().astype(x.dtype)

    seen, flag = set(), "FLAGS_enable_api_kernel_fallback"
    ampcheck.check(kernel, "negative", backend="paddle", dtypes="fp16", cases="strided")
    assert (seen, paddle.get_flags(flag)) == ({False}, {flag: True})


def skip_a_cpu_build(verdicts):
    if {each.reason for each in verdicts} & {"cpu_only_build", "not_installed"}:
        pytest.skip("the library is missing, or was built without CUDA")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "torch", "jax", "paddle", "onnxruntime"])
def test_fp32_products_on_a_gpu_are_not_tf32(name):
    found = audit(names=["matmul", "conv2d"], backends=[name], places=[GPU], dtypes=["fp32"])
    skip_a_cpu_build(found.values())
    assert any(each.measured for each in found.values())
    assert [key for key, each in found.items() if each.reason == "tf32"] == []


@pytest.mark.gpu
def test_what_cublas_gets_wrong_in_a_long_sum_is_put_down_to_split_k(cli):
    spec = cli.write("s.yaml", LONG_SUM)
    (found,) = audit(names=[spec], backends=["torch"], places=[GPU], dtypes=["fp16"]).values()
    skip_a_cpu_build([found])
    assert found.status == "pass" or SPLIT_K in found.detail


@pytest.mark.gpu("paddle")
def test_paddles_norms_run_on_a_gpu():
    ops = ["batch_norm", "batch_norm_eval", "instance_norm"]
    chosen = Selection(ops, dtypes=["fp16"], places=["cuda"], backends=["paddle"])
    found = [each.verdict for each in results_of(probes(chosen)) if each.tensor == "out"]
    skip_a_cpu_build(found)
    assert [each.measured for each in found] == [True] * 3
