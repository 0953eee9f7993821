"""Ends a child process, and all that it started, when the parent is gone.

The child cannot see to that itself, since a kernel may hang while it holds the GIL. So this file
runs as a small process beside it, and waits for the end of a pipe that only the parent holds.
"""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any


def watched(pid: int) -> contextlib.ExitStack:
    """A block with which the process ends, unless this process ends first. `pid` leads a group."""
    stack, command = contextlib.ExitStack(), [sys.executable, "-P", __file__, str(pid)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    # A signal to the parent's group must not end the watchdog first.
    watchdog = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
    stack.callback(watchdog.kill)
    stack.callback(kill_family, pid)
    return stack


def run_watched(
    command: list[str], timeout: float, env: dict[str, str]
) -> "subprocess.CompletedProcess[str]":
    """As `subprocess.run`, with the output as text."""
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    child = subprocess.Popen(command, errors="replace", env=env, start_new_session=True, **pipes)
    with child, watched(child.pid):
        output = child.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, child.returncode, *output)


def kill_family(pid: int) -> None:
    """Kills the process, its descendants, and the groups that they lead."""
    import psutil  # a watchdog that never has to act starts faster without it

    family = [pid]
    with contextlib.suppress(psutil.Error):
        family[:0] = (each.pid for each in psutil.Process(pid).children(recursive=True))
    for each in family:
        with contextlib.suppress(AttributeError, OSError):  # Windows has no groups
            os.killpg(each, signal.SIGKILL)
        with contextlib.suppress(psutil.Error):
            psutil.Process(each).kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()
    kill_family(int(sys.argv[1]))
