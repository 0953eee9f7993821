"""Prints the timings of `ampcheck run` in docs/speed.md, and further ones.

python benchmarks/speed.py [TABLE]... [--place cuda] [--op OP] [--rounds N] [--cpu]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from measure import AMPCHECK, cpu_clock, megabytes, side_by_side

HERE = Path(__file__).parent
CASES = {"mean": 4096, "softmax": 4096, "gelu": 4096, "matmul": 2048}
SHORTCUTS = [
    ("_cli.run", "start_workers_early"),
    ("_audit.check", "_reference_while_starting"),
    ("_judge.judge", "keep_freed_memory"),
]
JOB_OPS = ["sum", "var", "softmax", "layer_norm", "matmul", "gelu", "add"]


def audit(op, rows, columns, options):
    inputs = "xy" if op == "matmul" else "x"
    tensors = ", ".join(f"{name}: {{shape: [{rows}, {columns}]}}" for name in inputs)
    attrs = "{axis: -1}" if op in ("mean", "softmax") else "{}"
    spec = options.folder / f"{op}{rows}.yaml"
    spec.write_text(f"op: {op}\ncases: [{{name: large, inputs: {{{tensors}}}, attrs: {attrs}}}]\n")
    flags = ["--backend", "torch", "--dtype", "bf16", "--place", options.place]
    return [*AMPCHECK, "run", spec, *flags, "--max-elements", str(2**28), "--timeout", "1000"]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def sizes(options):
    row("Op", "By hand", "ampcheck", "Ratio", "By hand", "ampcheck", "Ratio")
    for op, size in CASES.items():
        if op in (options.op or CASES):
            by_hand = [sys.executable, HERE / "by_hand.py", op, str(size), str(size)]
            commands = [by_hand, audit(op, size, size, options)]
            clock = cpu_clock if options.cpu else time.perf_counter
            times = side_by_side(commands, 1 if op == "matmul" else options.rounds, clock)
            memory = list(map(megabytes, commands))
            row(
                op,
                *(f"{each:.1f} s" for each in times),
                f"{times[1] / times[0]:.2f}",
                *(f"{each:.0f} MB" for each in memory),
                f"{memory[1] / memory[0]:.2f}",
            )


def growth(options):
    row("Op", "4,096 rows", "40,960 rows", "Ratio")
    for op in options.op or ("mean", "softmax"):
        small, large = side_by_side([audit(op, n, 4096, options) for n in (4096, 40960)], 1)
        row(op, f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}")


def startup(options):
    modules = "click, ml_dtypes, numpy, pydantic.main, rich.console, threadpoolctl, yaml"
    commands = {f"import {modules}": [sys.executable, "-c", f"import {modules}"]}
    for words in ("--help", "validate mean", "list", "run mean --dtype bf16"):
        commands[f"ampcheck {words}"] = [*AMPCHECK, *words.split()]
    times = side_by_side(list(commands.values()), options.rounds)
    row("Command", "Time", "Ratio")
    for name, each in zip(commands, times, strict=True):
        row(f"`{name}`", f"{each:.2f} s", f"{each / times[0]:.2f}")


def shortcuts(options):
    """Each start-up shortcut, with its function replaced by one that does nothing."""
    runs = {
        "`run mean --dtype bf16`": [*AMPCHECK, "run", "mean", "--dtype", "bf16"],
        "gelu, [4096, 4096]": audit("gelu", 4096, 4096, options),
    }
    row("Time without", *runs)
    off = [
        f"import sys, ampcheck._cli, ampcheck.{module}; "
        f"sys.modules['ampcheck.{module}'].{name} = lambda *_: None; ampcheck._cli.main()"
        for module, name in SHORTCUTS
    ]
    columns = []
    for command in runs.values():
        variants = [[sys.executable, "-c", code, *command[len(AMPCHECK) :]] for code in off]
        # The imports that patching needs must not count against the shortcut.
        usual = [
            [*each[:2], each[2].replace(" = lambda *_: None", ""), *each[3:]] for each in variants
        ]
        times = side_by_side([*variants, *usual], options.rounds)
        columns.append([times[n] / times[n + len(off)] for n in range(len(off))])
    for (_, name), *ratios in zip(SHORTCUTS, *columns, strict=True):
        row(f"`{name}`", *(f"{each:.2f}" for each in ratios))


def jobs(options):
    row("Backend", "`--jobs 1`", "`--jobs 2`", "Speed-up")
    for backend in ("builtin", "torch"):
        report = [
            *AMPCHECK,
            "report",
            *JOB_OPS,
            "--backend",
            backend,
            "--place",
            options.place,
            "--jobs",
        ]
        one, two = side_by_side([[*report, "1"], [*report, "2"]], 1)
        row(backend, f"{one:.0f} s", f"{two:.0f} s", f"{one / two:.2f}")


def sweep(options):
    row("Op", "Bare loop", "`ampcheck sweep`", "Ratio")
    for op in options.op or ["add"]:
        bare = [sys.executable, HERE / "bare_sweep.py", op]
        flags = ["--backend", "torch", "--dtype", "bf16", "--place", options.place]
        ours = [*AMPCHECK, "sweep", op, *flags, "--json", options.folder / f"{op}.json"]
        times = side_by_side([bare, ours], 1)
        row(op, *(f"{each:.0f} s" for each in times), f"{times[1] / times[0]:.2f}")


if __name__ == "__main__":
    tables = {each.__name__: each for each in (sizes, growth, startup, shortcuts, jobs, sweep)}
    parser = argparse.ArgumentParser()
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("--op", action="append")
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="for `sizes`: CPU time, not wall time")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        chosen.folder = Path(folder)
        for name in chosen.tables or tables:
            tables[name](chosen)
            print()
