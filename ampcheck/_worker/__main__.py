"""The worker's loop: pickled requests on standard input, pickled replies on standard output."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
from typing import IO, Any

from ampcheck._worker.server import Server


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[Any]") -> None:
    """Ends the process when the auditor is gone, even in the middle of a kernel."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(requests))
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # and whatever the kernel started
    os._exit(0)


def main() -> None:
    # Kernels may print or read, so the conversation moves off the standard descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    server = Server(sys.argv[1])
    while True:
        pickle.dump(server.reply_to(inbox.get()), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
