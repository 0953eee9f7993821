"""The time and memory of `ampcheck.compare(..., vary=False)`, beside its reference in float64.

python benchmarks/compare.py [ROUNDS]

Both run forward and backward, by turns in one process and on one thread. Times are of the CPU, and
the kernel's own counts for `compare`. Memory is the most that a call adds to a process of its own.
"""

import contextlib
import copy
import functools
import multiprocessing
import resource
import runpy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn import functional

import ampcheck

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # by hand, and by `compare`


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Any) -> Any:
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


def in_float64(function: Callable[..., Any], args: Any) -> None:
    out = function(*(x.detach().double().requires_grad_() for x in args))
    out.backward(torch.randn_like(out))


def block(width: int, tokens: int, gain: float = 1) -> Pair:
    model = Block(width, width // 64).bfloat16()
    x = torch.randn(2, tokens, width).bfloat16().requires_grad_()

    def kernel(x: Any) -> Any:
        weights = {name: each.float() for name, each in model.named_parameters()}
        return (gain * torch.func.functional_call(model, weights, x.float())).to(x.dtype)

    return (
        lambda: in_float64(copy.deepcopy(model).double(), [x]),
        lambda: ampcheck.compare(kernel, model, x, vary=False),
    )


def scan() -> Pair:
    example = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/compare/scan.py"))
    args = example["arguments"](heads=8, steps=1024, width=64)
    return (
        lambda: in_float64(example["recurrence"], args),
        lambda: ampcheck.compare(example["kernel"], example["reference"], args, vary=False),
    )


PAIRS = {
    "Scan: 8 heads of 64, 1,024 steps": scan,
    "Transformer block: 2 sequences of 256 tokens, width 512": functools.partial(block, 512, 256),
    "The same, with a kernel that is 2% off and fails": functools.partial(block, 512, 256, 1.02),
    "Transformer block: 2 of 1,024 tokens, width 1,024": functools.partial(block, 1024, 1024),
}


def seconds(function: Callable[[], Any]) -> float:
    start = time.process_time()
    with contextlib.suppress(ampcheck.AuditError):
        function()
    return time.process_time() - start


def warm_up() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ampcheck.AuditWarning)
    for each in block(64, 8):
        seconds(each)


def megabytes(name: str, side: int) -> float:
    function = PAIRS[name]()[side]
    before = psutil.Process().memory_info().rss
    seconds(function)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20


def main(rounds: int) -> None:
    # A child starts with its parent's peak, so these come before the parent has done anything.
    with multiprocessing.get_context("spawn").Pool(1, warm_up, maxtasksperchild=1) as pool:
        memory = {name: [pool.apply(megabytes, (name, n)) for n in (0, 1)] for name in PAIRS}
    warm_up()
    print("| Reference" + " | By hand | `compare` | Ratio" * 2 + " |\n" + "|---" * 7 + "|")
    for name, make in PAIRS.items():
        pair, (own, added) = make(), memory[name]
        times = [[seconds(each) for each in pair] for _ in range(rounds)]
        by_hand, ours = map(statistics.median, zip(*times, strict=True))
        cells = f"{by_hand:.2f} s", f"{ours:.2f} s", f"{ours / by_hand:.1f}"
        cells += f"{own:.0f} MB", f"{added:.0f} MB", f"{added / own:.1f}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
