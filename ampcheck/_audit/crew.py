"""Who does the work: this process, several jobs on this machine, or a Dask cluster."""

import contextlib
import dataclasses
import queue
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Protocol

from ampcheck._audit.jobs import Job, Task
from ampcheck._audit.plan import Check, Selection
from ampcheck._audit.runner import Auditor, Descriptions
from ampcheck._machine import LIBRARYS_OWN, cores, visible_gpus

# Below this many checks, another job's start costs more than it saves.
_CHECKS_PER_JOB = 300
_MOST_DEFAULT_JOBS = 8  # each loads the frameworks again


class Crew(Protocol):
    @property
    def descriptions(self) -> Descriptions: ...

    def done(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Each task's number and result, as soon as it has one."""

    def close(self) -> None: ...


def staffed(selection: Selection, checks: Sequence[Check]) -> Selection:
    """With the number of jobs decided, and no more threads for each than it has cores."""
    threads = {check.threads for check in checks}
    room = 1 if LIBRARYS_OWN in threads else cores() // max(threads, default=1)
    jobs = selection.jobs or max(1, min(room, _MOST_DEFAULT_JOBS, len(checks) // _CHECKS_PER_JOB))
    if (jobs > 1 or selection.scheduler) and selection.threads is None and LIBRARYS_OWN in threads:
        selection = dataclasses.replace(selection, threads=1)
    return dataclasses.replace(selection, jobs=jobs)


def crew_for(selection: Selection, places: Iterable[str]) -> contextlib.closing[Crew]:
    crew: Crew
    if selection.scheduler:
        from ampcheck._audit.cluster import Cluster

        crew = Cluster(selection.scheduler)
    else:
        jobs = selection.jobs or 1
        crew = Jobs(jobs, set(places)) if jobs > 1 else Alone(selection)
    return contextlib.closing(crew)


class Alone(Auditor):
    """In this thread, which Ctrl-C reaches at once."""

    def done(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        return enumerate(task.run(self) for task in tasks)


class Jobs:
    def __init__(self, count: int, places: set[str]) -> None:
        self.descriptions: Descriptions = {}
        self._jobs = [Job(max(cores() // count, 1), gpu) for gpu in _gpu_shares(places, count)]
        self._idle: queue.SimpleQueue[Job] = queue.SimpleQueue()
        for job in self._jobs:
            self._idle.put(job)
        self._threads = ThreadPoolExecutor(count)

    def done(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        numbers = {self._threads.submit(self._run, task): n for n, task in enumerate(tasks)}
        for future in as_completed(numbers):
            result, descriptions = future.result()
            learn(self.descriptions, descriptions)
            yield numbers.pop(future), result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for job in self._jobs:
            job.close()

    def _run(self, task: Task) -> tuple[Any, Descriptions]:
        job = self._idle.get()
        try:
            return job.run(task)
        finally:
            self._idle.put(job)


def learn(known: Descriptions, news: Descriptions) -> None:
    for backend, places in news.items():
        known[backend] = places | known.get(backend, {})


def _gpu_shares(places: set[str], jobs: int) -> Iterable[dict[str, str]]:
    """Each job sees another GPU first, as its `cuda`. But `cuda:N` must keep its meaning."""
    spread = "cuda" in places and not any(place.startswith("cuda:") for place in places)
    gpus = visible_gpus() if spread else []
    for job in range(jobs):
        first = job % max(len(gpus), 1)
        yield {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])} if first else {}
