"""Runs tasks on a Dask cluster. Each thread of a Dask worker hands them to a child process."""

import contextlib
import pickle
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from pathlib import Path
from typing import Any

from ampcheck._errors import InputError, described
from ampcheck._results import Finding, Reason
from ampcheck._worker.process import Lost, Process, call_pickled

_CONNECT_SECONDS = 10
_WORKER_SECONDS = 120  # how long the cluster may have no worker at all

# On a Dask worker. It outlives a run, so users' code is loaded only in children, which do not.
_children: dict[tuple[str, int], Process] = {}  # by run and thread
_ended: set[str] = set()
_lock = threading.Lock()


class DaskExecutor(Executor):
    """Dask itself gives the tasks of a lost worker to another."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ModuleNotFoundError:
            raise InputError(
                '--scheduler needs Dask: pip install ".[dask]" in ampcheck\'s folder'
            ) from None
        self._dask, self._address, self._run = distributed, address, uuid.uuid4().hex
        _require_address(address)
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {address}. {described(error)}"
            ) from None
        self._pending: dict[Any, Future[Any]] = {}  # by Dask's own future
        self._closing = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        task = pickle.dumps((fn, args, kwargs))
        try:
            remote = self._client.submit(_call, task, self._run, Path.cwd(), pure=False)
        except Exception as error:
            raise self._failure(error) from None
        future = self._pending[remote] = Future[Any]()
        self._client.loop.add_callback(self._finish, remote)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Drops the tasks that are not done."""
        self._closing.set()
        with contextlib.suppress(Exception):  # the scheduler may be gone
            if self._client.status == "running":
                self._client.cancel(list(self._pending))  # or each would still start, and fail
                self._client.run(_end, self._run, on_error="ignore")
        self._client.close()

    async def _finish(self, remote: Any) -> None:
        """This ends with the client's loop. A thread would outlive it, and block Python's exit."""
        with contextlib.suppress(InvalidStateError):  # `_watch` may have failed it already
            future = self._pending[remote]
            try:
                future.set_result(await remote)
            except self._dask.KilledWorker:
                future.set_exception(Lost(Finding.of(Reason.CRASH, how="on each Dask worker")))
            except (InputError, Lost) as error:
                future.set_exception(error)
            except (Exception, CancelledError) as error:
                future.set_exception(self._failure(error))
        del self._pending[remote]

    def _watch(self) -> None:
        """Dask would wait for ever on a cluster that has no workers."""
        while not self._closing.wait(5):
            try:
                self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            except (Exception, CancelledError) as error:
                for future in list(self._pending.values()):
                    with contextlib.suppress(InvalidStateError):
                        future.set_exception(self._failure(error))

    def _failure(self, error: BaseException) -> InputError:
        return InputError(
            f"the cluster at {self._address} failed, and the run is cut short. {described(error)}"
        )


def _require_address(address: str) -> None:
    """A client that meets a malformed one is left half started, and holds up Python's exit."""
    from distributed.comm import addressing, registry

    try:
        scheme, location = addressing.parse_address(address)
        registry.get_backend(scheme)
        if scheme in ("tcp", "tls") and not 0 < addressing.parse_host_port(location)[1] < 2**16:
            raise ValueError("a port is from 1 to 65535")
    except ValueError as error:
        raise InputError(
            f"--scheduler takes an address such as tcp://HOST:8786, and got {address!r}: {error}"
        ) from None


def _call(task: bytes, run: str, folder: Path) -> Any:
    thread, new = threading.get_ident(), Process({}, folder if folder.is_dir() else None)
    with _lock:
        if run in _ended:  # it was on its way when the run was interrupted
            raise InterruptedError
        # A client that was killed could not end its children.
        for key in [key for key in _children if key[1] == thread and key[0] != run]:
            _children.pop(key).close()
        child = _children.setdefault((run, thread), new)
    return child.call(call_pickled, task)


def _end(run: str) -> None:
    with _lock:
        _ended.add(run)
        for key in [key for key in _children if key[0] == run]:
            _children.pop(key).close()
