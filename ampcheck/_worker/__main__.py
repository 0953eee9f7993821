"""A child process: it reads pickled calls on standard input, and pickles their results back."""

import contextlib
import os
import pickle
import queue
import sys
import threading
from concurrent.futures import CancelledError
from pathlib import Path
from typing import IO, Any

from ampcheck._errors import InputError
from ampcheck._worker import own_workers
from ampcheck._worker.watchdog import kill_family
from ampcheck._worker.wire import send


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[Any]", workers: dict[str, Any]) -> None:
    """Ends the process when its parent is gone, even in the middle of a kernel."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError, MemoryError):
        while True:
            inbox.put(pickle.load(requests))
    for worker in list(workers.values()):
        worker.close()
    kill_family(os.getpid())  # with whatever the kernel started
    os._exit(0)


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
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # When the parent is gone, the call under way finds its workers or its pipe closed.
    with contextlib.suppress(CancelledError, BrokenPipeError), own_workers() as workers:
        threading.Thread(target=_listen, args=(requests, inbox, workers), daemon=True).start()
        while True:
            send(_result(*inbox.get()), replies)


if __name__ == "__main__":
    main()
