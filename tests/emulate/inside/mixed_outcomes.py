"""A suite with planted faults, and with tests that only a GPU can run."""

import contextlib
import ctypes

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def copy(x_ptr, out_ptr, n, FAULT: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    x = tl.load(x_ptr + at, at < n)
    if FAULT == "assembly":
        x = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0;", "=r,r", [x], x.dtype, True, 1)
    tl.store(out_ptr + at, x + (FAULT == "value"), at < n + (FAULT == "stray"))
    if FAULT == "race":
        tl.store(out_ptr + n - 1, tl.max(x))


def check(fault=""):
    x, out = torch.arange(12.0, device="cuda"), torch.empty(12, device="cuda")
    copy[(2,)](x, out, 12, fault)
    torch.testing.assert_close(out, x)


def test_sound():
    check()


def test_stray_store():
    check("stray")


def test_a_caught_fault():
    with contextlib.suppress(RuntimeError):
        check("stray")


def test_race():
    check("race")


def test_unwritten():
    x = torch.empty(12, device="cuda")
    copy[(2,)](x, torch.empty_like(x), 12, "value")


def test_wrong_value():
    check("value")


def test_assembly():
    check("assembly")


def test_a_graph():
    torch.cuda.CUDAGraph()


def test_a_fallback():
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph()
    check()


def test_wrong_after_a_fallback():
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph()
    check("value")


@pytest.fixture
def graph():
    return torch.cuda.CUDAGraph()


@pytest.mark.xfail
def test_a_fixture(graph):
    graph.replay()


def test_two_gpus():
    torch.ones(1).to("cuda:1")


def test_cudnn():
    x = torch.ones(1, 1, 1, device="cuda")
    torch.ops.aten._cudnn_ctc_loss(x, x.int(), [1], [1], 0, True, False)


def test_the_driver():
    ctypes.CDLL("libcuda.so.0")
