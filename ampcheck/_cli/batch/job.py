"""A job of a batch. It keeps the judges of one problem, and runs nobody's code itself."""

import functools
import re
from dataclasses import replace
from typing import cast

from ampcheck._batch.pairs import Pair, digests_of
from ampcheck._batch.verdicts import ERROR, FILE_CHANGED, LOST, UNCHECKED, Ruling
from ampcheck._cli.batch import judge
from ampcheck._cli.batch.judge import BROKEN_PROBLEM, Settings
from ampcheck._errors import shown_path
from ampcheck._results import Reason, Verdict
from ampcheck._worker import WORKERS
from ampcheck._worker.client import STARTUP_SECONDS
from ampcheck._worker.forks import starter_for
from ampcheck._worker.process import Lost, Process

# A reference may hang on an input of the search. A candidate's own calls each have their limit.
_TIMEOUTS_PER_CANDIDATE = 12
_FROM_OUTSIDE = re.compile(r"of signal (9|15) ")


def judged(settings: Settings, pair: Pair) -> Ruling:
    """The task that an executor gets for each candidate."""
    files = pair.problem, pair.solution
    for path, digest, verdict in zip(files, pair.digests, (UNCHECKED, ERROR), strict=True):
        if not digest:
            said = f"{pair.where}: there is no file {shown_path(path)} that can be read."
            return Ruling(verdict, "missing_file", said)
    if digests_of(*files) == pair.digests:
        ruling = _ruling(settings, pair)
        # The system kills when memory runs out, and a cluster when time does. It may hit anyone.
        if ruling.reason in (Reason.CRASH, LOST) and _FROM_OUTSIDE.search(ruling.message):
            ruling = _ruling(settings, pair)
        if digests_of(*files) == pair.digests:
            return ruling
    _close_judges()
    said = "Its files are not as they were when the batch began, or where it began."
    return Ruling(UNCHECKED, FILE_CHANGED, f"{pair.where}: {said}")


def lost(who: str, why: Verdict) -> Ruling:
    return Ruling(UNCHECKED, LOST, f"The {who} that had this candidate was lost. {why.detail}")


def _ruling(settings: Settings, pair: Pair) -> Ruling:
    """As a single command does, it starts again with the virtual device if the code needs that."""
    found = _judge_for(settings).ruling(pair)
    found = found or _judge_for(replace(settings, emulates=True)).ruling(pair)
    return found or Ruling(ERROR, Reason.NEEDS_CUDA.value, Reason.NEEDS_CUDA.sentence)


class _Judge:
    """A process for one problem after another, since a problem too may patch PyTorch."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._starter = starter_for({}, functools.partial(judge.warm_up, settings))
        self._process = Process({}, starter=self._starter)
        self._seconds = max(settings.options.chosen["timeout"], STARTUP_SECONDS)
        self._problem: object = None
        self._trouble: Ruling | None = None  # with that problem

    def ruling(self, pair: Pair) -> Ruling | None:
        """None if the code asks for CUDA."""
        if (problem := (pair.problem, pair.digests[0])) != self._problem:
            self.forget()
            try:
                self._trouble = self._loaded(pair)
            except Lost as error:
                ruling = lost("judge", error.verdict)
                if _FROM_OUTSIDE.search(ruling.message):
                    return ruling
                said = f"{shown_path(pair.problem)} does not load. {error.verdict.detail}"
                self._trouble = Ruling(UNCHECKED, BROKEN_PROBLEM, said)
            self._problem = problem
        if self._trouble:
            return self._trouble
        given, seconds = (pair.problem, pair.solution), _TIMEOUTS_PER_CANDIDATE * self._seconds
        try:
            found = self._process.call(judge.ruling, self._settings, *given, timeout=seconds)
        except Lost as error:
            found = lost("judge", error.verdict)
        if found and found.reason in (LOST, Reason.INTERNAL_ERROR):
            self.forget()
        return found

    def _loaded(self, pair: Pair) -> Ruling | None:
        return self._process.call(judge.load, self._settings, pair.problem, timeout=self._seconds)

    def forget(self) -> None:
        self._problem = None
        self._process.kill()

    def close(self) -> None:
        self._process.close()
        self._starter.close()


def _judge_for(settings: Settings) -> _Judge:
    """This thread's. It ends as the thread's workers do, and a thread serves only one batch."""
    WORKERS.set(own := WORKERS.get({}))
    if (name := f"judge, emulating: {settings.emulates}") not in own:
        own[name] = _Judge(settings)
    return cast(_Judge, own[name])


def _close_judges() -> None:
    """They may have read a file that has changed."""
    for each in WORKERS.get({}).values():
        if isinstance(each, _Judge):
            each.forget()
