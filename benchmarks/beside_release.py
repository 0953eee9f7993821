"""The CPU time of a default `compare` here, beside that of another checkout.

    python benchmarks/beside_release.py CHECKOUT published [NAME]...
    python benchmarks/beside_release.py CHECKOUT ordinary [NAME]...
    python benchmarks/beside_release.py CHECKOUT seventh_reports [NAME]...

The second form takes six usual ops in PyTorch, and the third the fixed kernels of a set in
tests/search. Each side has one process and an empty cache of Triton's. A third process runs this
checkout again, on the cache that the second has filled. They take each kernel by turns, so that all
meet the same load.
"""

import contextlib
import functools
import inspect
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

HERE = Path(__file__).parents[1]
sys.path.append(str(HERE / "tests" / "search"))


def ordinary_calls():
    """Each op is computed in fp32 and rounded once, and is its own reference."""
    import torch
    import torch.nn.functional as F

    def call(op, *shapes):
        def kernel(*xs):
            return op(*(x.float() for x in xs)).bfloat16()

        torch.manual_seed(0)
        return kernel, kernel, [torch.randn(x).bfloat16().requires_grad_() for x in shapes], {}

    def norm(x, weight):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight

    attention = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    ops = {
        "small_norm": (norm, (64, 512), (512,)),
        "norm": (norm, (256, 2048), (2048,)),
        "softmax": (lambda x: x.softmax(-1), (128, 1024)),
        "swiglu": (lambda gate, up: F.silu(gate) * up, (128, 1024), (128, 1024)),
        "matmul": (torch.matmul, (128, 256), (256, 128)),
        "attention": (attention, *[(2, 4, 128, 64)] * 3),
    }
    return {name: functools.partial(call, *each) for name, each in ops.items()}


def calls_in(group):
    """By name, a function that gives the arguments and the options of `compare`."""
    if group == "ordinary":
        return ordinary_calls()
    if group == "published":
        from published import DTYPES, IN_FP16, KERNELS, example

        dtypes = {name: DTYPES["fp16" if name in IN_FP16 else "bf16"] for name in KERNELS}
        return {name: lambda n=name: example(n, dtypes[n]) for name in KERNELS}
    from reported import bugs_in

    def call(bug):
        reference, _, fixed, given, _ = bug.parts()
        return fixed, reference, given.args, {"kwargs": given.kwargs}

    return {name: lambda bug=bug: call(bug) for name, bug in bugs_in(group).items()}


def serve(group):
    """Prints the names, and then the seconds for each name that it reads."""
    import torch

    import ampcheck

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    calls, known = calls_in(group), inspect.signature(ampcheck.compare).parameters
    example = torch.randn(8).bfloat16().requires_grad_()
    ampcheck.compare(torch.tanh, torch.tanh, [example])  # the imports
    print(*calls, flush=True)
    for line in sys.stdin:
        *given, options = calls[line.strip()]()
        start = time.process_time()
        with contextlib.suppress(ampcheck.AuditError), contextlib.redirect_stdout(sys.stderr):
            ampcheck.compare(*given, **{key: x for key, x in options.items() if key in known})
        print(time.process_time() - start, flush=True)


def side(checkout, cache, group):
    settings = os.environ | {"PYTHONPATH": str(checkout), "TRITON_CACHE_DIR": str(cache)}
    command, pipe = [sys.executable, __file__, "--serve", group], subprocess.PIPE
    return subprocess.Popen(command, env=settings, stdin=pipe, stdout=pipe, text=True)


def seconds(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def show(name, before, *now):
    cells = (f"{each:7.2f} s {each / before:5.2f}" for each in now)
    print(f"{name:40} {before:7.2f} s", *cells, flush=True)


def main(checkout, group, *names):
    with (
        tempfile.TemporaryDirectory() as caches,
        side(checkout, Path(caches, "theirs"), group) as theirs,
        side(HERE, Path(caches, "ours"), group) as ours,
        side(HERE, Path(caches, "ours"), group) as again,
    ):
        sides, rows = (theirs, ours, again), []
        known, *_ = [each.stdout.readline().split() for each in sides]
        for name in names or known:
            rows.append([seconds(each, name) for each in sides])
            show(name, *rows[-1])
    show("in all", *map(sum, zip(*rows, strict=True)))


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "--serve" else main(*sys.argv[1:])
