"""What launchers expect of Triton on a CUDA device."""

import multiprocessing
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

# As libraries do, at import.
DEVICE = triton.runtime.driver.active.get_active_torch_device()
TARGET = triton.runtime.driver.active.get_current_target()
PROPERTIES = triton.runtime.driver.active.utils.get_device_properties(DEVICE.index)


@triton.jit
def add_to(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr + at, tl.load(x_ptr + at, at < n), at < n)


@triton.jit
def doubles(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)


def doubled(n=100):
    x = torch.arange(n, device=DEVICE, dtype=torch.bfloat16)
    out = torch.empty_like(x)
    doubles[(triton.cdiv(n, 64),)](x, out, n, 64)
    return out.is_cuda and torch.equal(out, 2 * x)


def test_a_launch():
    assert doubled()
    assert (TARGET.backend, DEVICE.type) == ("cuda", "cuda")
    assert (
        PROPERTIES["multiprocessor_count"]
        == torch.cuda.get_device_properties().multi_processor_count
    )


def test_a_host_tensor_is_refused_unless_it_is_pinned():
    x, out = torch.ones(4), torch.zeros(4, device="cuda")
    with pytest.raises(ValueError, match=r"x_ptr.*cannot be accessed from Triton \(cpu tensor"):
        doubles[(1,)](x, out, 4, 4)
    doubles[(1,)](x.pin_memory(), out, 4, 4)
    assert out.tolist() == [2] * 4


def test_a_fault_raises_at_the_kernels_line():
    x = torch.ones(100, device="cuda")
    with pytest.raises(RuntimeError, match="doubles writes outside out_ptr") as caught:
        doubles[(2,)](x, x[:90].clone(), 100, 64)
    assert traceback.extract_tb(caught.tb)[-1].line.startswith("tl.store(out_ptr + at")
    assert doubled()


def test_new_device_memory_is_not_zero():
    x = torch.ones(8, device="cuda")
    made = torch.empty(8, device="cuda"), torch.empty_like(x), x.new_empty(8).bfloat16()
    assert all(each.isnan().all() for each in made)


def test_a_handle_launches_again_and_so_does_a_warmup():
    x, out = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    handle = add_to[(1,)](x, out, 8, BLOCK=8, num_warps=2)
    assert (handle.name, handle.metadata.num_warps, handle.n_spills) == ("add_to", 2, 0)
    handle[1, 1, 1](x, out, 8, 8)
    warm = add_to.warmup(torch.float32, torch.float32, 8, BLOCK=4, grid=(1,))
    warm._init_handles()
    assert PROPERTIES["max_num_regs"] // warm.n_regs > 0
    assert PROPERTIES["max_shared_mem"] // warm.metadata.shared > 0
    assert out.tolist() == [2] * 8
    warm[2, 1, 1](x, out, 8, 4)
    assert out.tolist() == [3] * 8


@pytest.mark.parametrize("resets", [["out_ptr"], None])
def test_an_autotuner_makes_its_trial(resets):
    configs = [triton.Config({"BLOCK": size}) for size in (4, 8)]
    tuned = triton.autotune(configs, ["n"], reset_to_zero=resets)(add_to)
    x, out = torch.ones(16, device="cuda"), torch.zeros(16, device="cuda")
    tuned[lambda meta: (16 // meta["BLOCK"],)](x, out, 16)
    assert torch.equal(out, x) is bool(resets)
    assert [tuned.best_config] == [*tuned.cache.values()] == configs[:1]


@triton.jit
def sum_of(table_ptr, out_ptr, BLOCK: tl.constexpr):
    x_ptr = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + tl.arange(0, BLOCK))))


def test_a_table_of_pointers_reaches_tensors_and_keeps_their_bounds():
    xs, out = [torch.full([4], n, device="cuda") for n in (1.0, 2.0)], torch.zeros(2, device="cuda")
    table = torch.tensor([x.data_ptr() for x in xs], device="cuda")
    sum_of[(2,)](table, out, 4)
    assert out.tolist() == [4, 8]
    with pytest.raises(RuntimeError, match="reads outside a tensor"):
        sum_of[(2,)](table, out, 8)


def test_a_benchmark_ends():
    assert triton.testing.do_bench(doubled, warmup=1, rep=2) > 0


def test_child_processes_have_the_device():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        spawned = pool.submit(doubled)
        code = "import torch; assert torch.ones(1).cuda().is_cuda"
        subprocess.run([sys.executable, "-c", code], check=True)
        assert spawned.result()
