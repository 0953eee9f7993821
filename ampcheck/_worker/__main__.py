"""A child's loop: pickled requests on standard input, pickled replies on standard output.

Its arguments are MODULE:FUNCTION, which makes the server, and that function's own.
"""

import contextlib
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import IO, Any

from ampcheck._worker.wire import send


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[Any]", server: Any) -> None:
    """Ends the process when the auditor is gone, even in the middle of a kernel."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError, MemoryError):
        while True:
            inbox.put(pickle.load(requests))
    server.close()
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # and whatever the kernel started
    os._exit(0)


def main() -> None:
    # Kernels may print or read, so the conversation moves off the standard descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with contextlib.suppress(OSError):
        # Out of memory, Linux should end this process and not the one with the results.
        Path("/proc/self/oom_score_adj").write_text("800")
    server = pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox, server), daemon=True).start()
    while True:
        send(server.reply_to(inbox.get()), replies)


if __name__ == "__main__":
    main()
