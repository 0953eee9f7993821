"""A child process: it reads pickled calls on standard input, and pickles their results back."""

import contextlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from ampcheck._errors import InputError
from ampcheck._worker.watchdog import kill_family
from ampcheck._worker.wire import send


def _result(function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except InputError as error:
        return error


def main() -> None:
    # Kernels may print or read, so the conversation moves off the standard descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with contextlib.suppress(OSError):
        # Out of memory, Linux should end this process and not the one with the results.
        Path("/proc/self/oom_score_adj").write_text("800")
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError, MemoryError):
        while True:
            send(_result(*pickle.load(requests)), replies)
    kill_family(os.getpid())  # the parent is gone, or a message was too large to hold


if __name__ == "__main__":
    main()
