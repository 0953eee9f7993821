"""Runs checks side by side. Each thread has an auditor, and so workers, of its own."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from ampcheck._audit.plan import Check, Selection
from ampcheck._audit.runner import Auditor
from ampcheck._results import Result

# Below this many checks, another worker's start costs more than it saves.
_CHECKS_PER_JOB = 300


def default_jobs(checks: int) -> int:
    """At most two: threads share one interpreter, and each job loads the frameworks again."""
    return max(1, min(2, os.cpu_count() or 1, checks // _CHECKS_PER_JOB))


class Crew:
    def __init__(self, selection: Selection, jobs: int) -> None:
        self._auditors = [Auditor(selection) for _ in range(jobs)]
        self._idle: queue.SimpleQueue[Auditor] = queue.SimpleQueue()
        for auditor in self._auditors:
            self._idle.put(auditor)
        self._threads = ThreadPoolExecutor(jobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for auditor in self._auditors:
            auditor.close()

    def environment(self) -> dict[str, Any]:
        return self._auditors[0].environment()

    def results(self, checks: Sequence[Check]) -> Iterator[list[Result]]:
        """Each check's results, in the order of the checks."""
        if len(self._auditors) == 1:
            return map(self._run, checks)  # in this thread, which Ctrl-C reaches at once
        return self._threads.map(self._run, checks)

    def _run(self, check: Check) -> list[Result]:
        auditor = self._idle.get()
        try:
            return list(auditor.results(check))
        finally:
            self._idle.put(auditor)
