"""A job: a process that audits what it is sent, with workers of its own."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any, Protocol

from ampcheck._audit.plan import Selection
from ampcheck._audit.runner import Auditor, Descriptions
from ampcheck._errors import InputError
from ampcheck._results import Verdict
from ampcheck._worker.process import Lost, Process


class Task(Protocol):
    """Plain data, which can be sent to another process or machine."""

    @property
    def selection(self) -> Selection: ...

    def run(self, auditor: Auditor) -> Any: ...

    def lost(self, why: Verdict) -> Any:
        """What stands for the result if the process that ran it is gone."""


class Job:
    """As its owner sees it. The process starts with the first task, and again after it is lost."""

    def __init__(self, threads: int, environment: Mapping[str, str]) -> None:
        self._argv, self._environment = (f"{__name__}:_Server", str(threads)), environment
        self._process: Process | None = None
        self._starting, self._closed = threading.Lock(), False

    def run(self, task: Task) -> tuple[Any, Descriptions]:
        with self._starting:
            if self._closed:
                raise InterruptedError
            process = self._process = self._process or Process(
                *self._argv, environment=self._environment
            )
        try:
            reply = process.ask(task, None)
        except Lost as lost:
            self._process = None
            detail = f"The job that ran this check was lost. {lost.verdict.detail}"
            return task.lost(dataclasses.replace(lost.verdict, detail=detail)), {}
        if isinstance(reply, InputError):
            raise reply
        return reply  # type: ignore[no-any-return]

    def close(self) -> None:
        with self._starting:
            self._closed = True
        if process := self._process:
            process.dismiss()


class _Server:
    def __init__(self, threads: str) -> None:
        self._threads = int(threads)
        self._auditor: Auditor | None = None

    def reply_to(self, task: Task) -> tuple[Any, Descriptions] | InputError:
        self._auditor = self._auditor or Auditor(task.selection, self._threads)
        try:
            return task.run(self._auditor), self._auditor.descriptions
        except InputError as error:
            return error

    def close(self) -> None:
        """A worker whose kernel hangs and holds the GIL cannot notice that we are gone."""
        if self._auditor:
            self._auditor.close()
