"""Answers a worker's requests."""

import warnings
from typing import Any

import numpy as np

from ampcheck._backends.registry import backend_class
from ampcheck._errors import InputError, described
from ampcheck._formats import FORMATS, keep_bf16_opaque
from ampcheck._results import Status, Verdict
from ampcheck._sweep.screen import screened
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Call, Load, Open, Ping, Rows, Warm
from ampcheck.backend import Backend, Unavailable


class Server:
    def __init__(self, name: str) -> None:
        self.name = name
        self.backends: dict[str, Backend] = {}

    def reply_to(self, request: Warm | Open | Load | Ping | Call) -> Any:
        if isinstance(request, Rows):
            return screened(self.backends[request.place], request)
        if isinstance(request, Call):
            return execute(self.backends[request.place], request)
        try:
            if isinstance(request, Open):
                return self._open(request.place)
            if isinstance(request, Ping):
                backend = self.backends[request.place]
                return bool(backend.download(backend.upload(np.ones(1, np.float32))) == 1)
            if isinstance(request, Warm):
                with warnings.catch_warnings(action="ignore"):
                    return bool(backend_class(self.name) and FORMATS[request.dtype].dtype.itemsize)
            request.code.load()
        except Unavailable as why:
            return Verdict(Status.SKIPPED, why.reason, why.detail)
        except InputError as error:
            return error
        except Exception as error:
            return Verdict(Status.ERROR, "exception", described(error))
        return None

    def close(self) -> None:
        """It has no children of its own."""

    def _open(self, place: str) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):  # libraries chatter as they start
            kind = backend_class(self.name)
            if place.partition(":")[0] not in kind.places:
                runs_on = " and ".join(kind.places)
                raise Unavailable("other_place", f"{self.name} runs on {runs_on} only.")
            self.backends[place] = kind(place)
            return self.backends[place].describe()


def serving(name: str) -> Server:
    """The server of a process that does nothing else."""
    if name == "torch":
        keep_bf16_opaque()  # importing ml_dtypes takes half as long again as importing PyTorch
    return Server(name)


class InProcess(Server):
    """Stands in for a worker process, for a function that cannot be sent to one."""

    def tell(self, request: Any) -> None:
        """Nothing here could run ahead."""

    def ask(self, request: Any, timeout: float | None) -> Any:
        return self.reply_to(request)

    def stop(self) -> None:
        self.backends.clear()
