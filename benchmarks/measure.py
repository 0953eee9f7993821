"""Times and weighs whole processes."""

import contextlib
import os
import statistics
import subprocess
import sys
import time

import psutil

AMPCHECK = [sys.executable, "-m", "ampcheck"]


def cpu_clock():
    """The CPU time of the processes that have ended, with that of their children."""
    return sum(os.times()[2:4])


def seconds(command, clock):
    start = clock()
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode in (0, 1) and "Traceback" not in ran.stderr, ran.stderr  # noqa: PT018
    return clock() - start


def side_by_side(commands, rounds, clock=time.perf_counter):
    """The median time of each. They take turns, so that a busy spell slows them all."""
    times = [[seconds(command, clock) for command in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def megabytes(command):
    """The peak of the summed resident memory of the process and its children.

    It has a run of its own, since sampling takes time from the process.
    """
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.01)
    return peak / 2**20
