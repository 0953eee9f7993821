"""How the time and memory of `ampcheck.compare` grow with elements, arguments and parameters.

python benchmarks/compare_growth.py

Each job runs at its usual size and at ten times that, in a process of its own, with `vary=False`.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

import ampcheck


def elements(scale: int) -> tuple[Any, ...]:
    def norm(x: Any) -> Any:
        return nn.functional.rms_norm(x.float(), x.shape[-1:]).to(x.dtype)

    return norm, norm, torch.randn(512 * scale, 4096, dtype=torch.bfloat16, requires_grad=True)


def arguments(scale: int) -> tuple[Any, ...]:
    def step(parameters: Any, gradients: Any) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(gradient, alpha=0.1)

    return step, step, [[torch.randn(256) for _ in range(100 * scale)] for _ in range(2)]


class Heads(nn.Module):
    """Its names differ from those of another, so weights are paired by their values."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.add_module(name, nn.ModuleList(nn.Linear(16, 16) for _ in range(count)))

    def forward(self, x: Any) -> Any:
        return torch.stack([head(x) for head in next(self.children())])


def parameters(scale: int) -> tuple[Any, ...]:
    return Heads(100 * scale, "fused"), Heads(100 * scale, "plain"), torch.randn(8, 16)


JOBS = {"2²¹ elements": elements, "200 arguments": arguments, "200 parameters": parameters}


def measured(job: str, scale: int) -> tuple[float, float]:
    """Seconds of CPU, and MiB beyond what the process had before."""
    ampcheck.compare(torch.sin, torch.sin, torch.randn(8, requires_grad=True), vary=False)
    call = JOBS[job](scale)
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ampcheck.compare(*call, vary=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, (peak - before) / 1024


def main() -> None:
    print("| Usual size | Time | Ten times that | Memory | Ten times that |\n|---|---|---|---|---|")
    for job in JOBS:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            (time_1, memory_1), (time_10, memory_10) = pool.map(measured, [job] * 2, (1, 10))
        times = f"{time_1:.1f} s | {time_10 / time_1:.1f} times"
        print(
            f"| {job} | {times} | {memory_1:.0f} MiB | {memory_10 / memory_1:.1f} times |",
            flush=True,
        )


if __name__ == "__main__":
    main()
