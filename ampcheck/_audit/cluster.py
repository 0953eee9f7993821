"""Runs tasks on a Dask cluster. Each thread of a Dask worker owns one job."""

import contextlib
import queue
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from ampcheck._audit.crew import learn
from ampcheck._audit.jobs import Job, Task
from ampcheck._audit.runner import Descriptions
from ampcheck._errors import InputError, described
from ampcheck._results import Status, Verdict

_CONNECT_SECONDS = 10
_WORKER_SECONDS = 120  # how long the cluster may have no worker at all
_KILLED = Verdict(Status.ERROR, "crash", "Each Dask worker that ran this check died.")

# On a Dask worker: by run and thread.
_jobs: dict[tuple[str, int], Job] = {}
_dismissed: set[str] = set()
_staffing = threading.Lock()


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ModuleNotFoundError:
            raise InputError(
                '--scheduler needs Dask: pip install ".[dask]" in ampcheck\'s folder'
            ) from None
        self._dask, self._address, self._run = distributed, address, uuid.uuid4().hex
        self.descriptions: Descriptions = {}
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {address}. {described(error)}"
            ) from None

    def done(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Dask itself gives the tasks of a lost worker to another."""
        try:
            futures = self._client.map(_work, tasks, run=self._run, pure=False)
            numbers = {future: number for number, future in enumerate(futures)}
            for future in self._finished(futures):
                number = numbers.pop(future)
                try:
                    result, descriptions = future.result()
                except self._dask.KilledWorker:
                    result, descriptions = tasks[number].lost(_KILLED), {}
                future.release()
                learn(self.descriptions, descriptions)
                yield number, result
        except InputError:
            raise
        except (Exception, CancelledError) as error:
            cause = described(error)
            raise InputError(
                f"the cluster at {self._address} failed, and the run is cut short. {cause}"
            ) from None

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the scheduler may be gone
            if self._client.status == "running":
                self._client.run(_dismiss, self._run, on_error="ignore")
        self._client.close()

    def _finished(self, futures: Sequence[Any]) -> Iterator[Any]:
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        for _ in futures:
            while True:
                try:
                    yield finished.get(timeout=5)
                    break
                except queue.Empty:
                    self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)


def _work(task: Task, run: str) -> tuple[Any, Descriptions]:
    thread = threading.get_ident()
    with _staffing:
        if run in _dismissed:  # it was on its way when the run was interrupted
            raise InterruptedError
        # A client that was killed could not dismiss its job.
        for key in [key for key in _jobs if key[1] == thread and key[0] != run]:
            _jobs.pop(key).close()
        job = _jobs.setdefault((run, thread), Job(1, {}))
    return job.run(task)


def _dismiss(run: str) -> None:
    with _staffing:
        _dismissed.add(run)
        for key in [key for key in _jobs if key[0] == run]:
            _jobs.pop(key).close()
