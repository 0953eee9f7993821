"""The cost of `ampcheck ranges` on distilgpt2: its step time, and its memory over many steps.

python benchmarks/ranges.py [time | memory]
"""

import re
import statistics
import subprocess
import sys
from pathlib import Path

from measure import AMPCHECK, megabytes

SCRIPT = str(Path(__file__).parents[1] / "docs/examples/ranges/distilgpt2.py")
# The script's arguments, and its steps. The first four cost most, and then one in seven.
SETUPS = {
    "--dtype float32": 11,
    "--dtype float32 --adam --embedding": 11,
    "--dtype bfloat16": 11,
    "--dtype bfloat16 --autocast --adam --embedding": 11,
    "--dtype float16": 1,
}
ROUNDS = 2


def commands(arguments, steps):
    """Unwatched, and watched."""
    words = [*arguments.split(), "--steps", str(steps)]
    watched = [*AMPCHECK, "ranges", SCRIPT, "--dtype", "fp16", "--", *words]
    return [sys.executable, SCRIPT, *words], watched


def steps_of(command):
    """The loss and the seconds of each step."""
    out = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    losses, seconds = zip(*re.findall(r"loss (\S+) in (\S+) s", out), strict=True)
    return losses, list(map(float, seconds))


def time():
    print("| Script's arguments | Step, unwatched | Ratio, all steps | Ratio, first four |")
    for arguments, steps in SETUPS.items():
        # They take turns, so that a busy spell slows both.
        rounds = [list(map(steps_of, commands(arguments, steps))) for _ in range(ROUNDS)]
        assert all(plain[0] == watched[0] for plain, watched in rounds), "the losses differ"
        plain, watched = (
            list(map(min, zip(*(seconds for _, seconds in runs), strict=True)))
            for runs in zip(*rounds, strict=True)
        )
        ratios = " | ".join(f"{sum(watched[:n]) / sum(plain[:n]):.1f}" for n in (steps, 4))
        print(f"| `{arguments}` | {statistics.median(plain):.2f} s | {ratios} |", flush=True)


def memory():
    print("| Steps | Peak, unwatched | Peak, watched |")
    for steps in (12, 120):
        peaks = map(megabytes, commands("--dtype bfloat16", steps))
        print(f"| {steps} |", *(f"{each:.0f} MiB |" for each in peaks), flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["time", "memory"]:
        {"time": time, "memory": memory}[name]()
