"""The worker's loop: pickled requests on standard input, pickled replies on standard output."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from typing import IO, Any

import numpy as np

from ampcheck._backends.registry import backend_class
from ampcheck._errors import InputError, described
from ampcheck._results import Status, Verdict
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Call, Load, Open, Ping
from ampcheck.backend import Backend, Unavailable


class _Server:
    def __init__(self, name: str) -> None:
        self.name = name
        self.backends: dict[str, Backend] = {}

    def reply_to(self, request: Open | Load | Ping | Call) -> Any:
        if isinstance(request, Call):
            return execute(self.backends[request.place], request)
        try:
            if isinstance(request, Open):
                return self._open(request.place)
            if isinstance(request, Ping):
                backend = self.backends[request.place]
                return bool(backend.download(backend.upload(np.ones(1, np.float32))) == 1)
            request.code.load()
        except Unavailable as why:
            return Verdict(Status.SKIPPED, why.reason, why.detail)
        except InputError as error:
            return error
        except Exception as error:
            return Verdict(Status.ERROR, "exception", described(error))
        return None

    def _open(self, place: str) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):  # libraries chatter as they start
            kind = backend_class(self.name)
            if place.partition(":")[0] not in kind.places:
                runs_on = " and ".join(kind.places)
                raise Unavailable("other_place", f"{self.name} runs on {runs_on} only.")
            self.backends[place] = kind(place)
            return self.backends[place].describe()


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
    server = _Server(sys.argv[1])
    while True:
        pickle.dump(server.reply_to(inbox.get()), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
