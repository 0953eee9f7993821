"""Where tasks run: in this thread, in processes on this machine, or on a Dask cluster."""

import pickle
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ampcheck._audit.cluster import DaskExecutor
from ampcheck._audit.selection import Selection
from ampcheck._machine import visible_gpus
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._worker.process import Lost, Process, call_pickled

Task = TypeVar("Task")
Value = TypeVar("Value")


def executor_for(selection: Selection, places: Iterable[str]) -> Executor:
    if selection.scheduler:
        return DaskExecutor(selection.scheduler)
    jobs = selection.jobs or 1
    return ProcessPool(list(_gpu_shares(set(places), jobs))) if jobs > 1 else InlineExecutor()


def map_unordered(
    executor: Executor, function: Callable[[Task], Value], tasks: Sequence[Task]
) -> Iterator[tuple[int, Value | Verdict]]:
    """Each task's position and result, as soon as it has one. A Verdict if its process died."""
    finished: queue.SimpleQueue[Future[Value]] = queue.SimpleQueue()
    positions, waiting = {}, enumerate(tasks)
    for _ in tasks:
        # An inline executor runs a task as it is submitted, so results are taken in between.
        while finished.empty() and (entry := next(waiting, None)):
            positions[future := executor.submit(function, entry[1])] = entry[0]
            future.add_done_callback(finished.put)
        position = positions.pop(future := finished.get())
        try:
            yield position, future.result()
        except Lost as lost:
            note = Finding.of(Reason.ADVICE, "The job that ran this check was lost.")
            yield position, lost.verdict.plus(note)


class InlineExecutor(Executor):
    """Runs each task in the calling thread, which Ctrl-C reaches at once."""

    def submit(self, fn: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
        future: Future[Value] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


class ProcessPool(ThreadPoolExecutor):
    """Unlike ProcessPoolExecutor, it outlives a process that dies, and can end one that hangs."""

    def __init__(self, environments: Sequence[Mapping[str, str]]) -> None:
        self._processes, self._own = list(map(Process, environments)), threading.local()
        unused = iter(self._processes)  # each thread takes one
        super().__init__(len(environments), "", lambda: setattr(self._own, "process", next(unused)))

    def submit(self, fn: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
        task = pickle.dumps((fn, args, kwargs))
        return super().submit(lambda: self._own.process.call(call_pickled, task))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Drops the tasks that are not done."""
        super().shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()


def _gpu_shares(places: set[str], jobs: int) -> Iterable[dict[str, str]]:
    """Each job sees another GPU first, as its `cuda`. But `cuda:N` must keep its meaning."""
    spread = "cuda" in places and not any(place.startswith("cuda:") for place in places)
    gpus = visible_gpus() if spread else []
    for job in range(jobs):
        first = job % max(len(gpus), 1)
        yield {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])} if first else {}
