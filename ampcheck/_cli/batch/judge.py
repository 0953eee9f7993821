"""What runs in a judge: the problem and the comparisons, and never a candidate's code."""

import contextlib
import functools
import importlib
import os
import shutil
import tempfile
import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ampcheck import _emulate
from ampcheck._backends.registry import TORCH_BACKEND, TRITON_BACKEND
from ampcheck._batch.verdicts import ERROR, PASS, UNCHECKED, WARN, Ruling
from ampcheck._cli.comparison import Comparison, Options, compare_files
from ampcheck._emulation import NeedsCuda
from ampcheck._errors import BrokenProblem, BrokenSpec, InputError, printable
from ampcheck._machine import limited_to, usual_threads
from ampcheck._memo import Memo
from ampcheck._reports.faults import faults_of
from ampcheck._reports.findings import as_text
from ampcheck._results import Reason, Status
from ampcheck._results.review import Exit
from ampcheck._results.wording import worded
from ampcheck._torch import COMPILER, LATE_IMPORTS
from ampcheck._worker import around_kernels, own_workers, server
from ampcheck._worker.forks import starter_for
from ampcheck._worker.process import STARTER, Limits

BROKEN_PROBLEM, BROKEN_SOLUTION = "broken_problem", "broken_solution"
REFUSED, NOT_MEASURED = "refused", "not_measured"

# A file may hang as it loads. At the default timeout, it gets as long as in a single command.
_TIMEOUTS_TO_LOAD, _LEAST_TO_LOAD = 5, 30

# What each kind of process would otherwise import for every problem, or for every candidate.
_OF_A_JUDGE = "_cli.collect _cli.sized _gate.outcome _oracle.pytorch.evidence"
_OF_A_WORKER = "_worker.execute _worker.exact _torch.exact _compare.kernelbench.paths"


@dataclass(frozen=True)
class Settings:
    options: Options
    gigabytes: float | None  # that a candidate may take. None is half of the machine's
    shares_cores: bool  # with other jobs
    emulates: bool


def warm_up(settings: Settings) -> None:
    """Does a judge's imports, while a template does those of its workers. It works only once."""
    if STARTER.get(None):
        return
    chosen = settings.options.chosen
    threads = usual_threads(True) if chosen["threads"] is None else chosen["threads"]
    backends = chosen["backends"] or [TORCH_BACKEND, *[TRITON_BACKEND] * settings.emulates]
    memory = settings.gigabytes * 2**30 if settings.gigabytes else psutil.virtual_memory().total / 2
    limits = Limits(memory, max(_TIMEOUTS_TO_LOAD * chosen["timeout"], _LEAST_TO_LOAD))
    imports = functools.partial(_warm_up_worker, backends)
    STARTER.set(starter_for(limited_to(threads), imports, limits))
    if settings.emulates:
        _emulate.start()
    _import(_OF_A_JUDGE, COMPILER)


def _warm_up_worker(backends: Sequence[str]) -> None:
    for each in backends:
        server.import_library(each, "fp32")
    _import(_OF_A_WORKER)


def _import(ours: str, *others: str) -> None:
    for name in (
        *(f"ampcheck.{each}" for each in ours.split()),
        "numpy.ma",
        *LATE_IMPORTS,
        *others,
    ):
        importlib.import_module(name)


class _Loaded(BaseException):
    """The comparison has come to its first use of the solution."""


def load(settings: Settings, problem: Path) -> Ruling | None:
    """Does a comparison's part that needs no solution. Returns the ruling on a broken problem."""

    def stop() -> contextlib.AbstractContextManager[None]:
        raise _Loaded

    warm_up(settings)  # where there is no template
    with Path(os.devnull).open("wb") as nothing:  # thousands of candidates may print
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
    if settings.shares_cores:
        importlib.import_module("torch").set_num_threads(usual_threads(False))
    try:
        with own_workers(), around_kernels(stop):
            compare_files(problem, problem, settings.options, _memo())
    except BrokenSpec as error:
        return Ruling(UNCHECKED, BROKEN_PROBLEM, printable(str(error)))
    except (_Loaded, Exception):  # each candidate will meet anything else again
        pass
    return None


def ruling(settings: Settings, problem: Path, solution: Path) -> Ruling | None:
    """None if the code asks for CUDA."""
    try:
        with _own_builds(), own_workers():
            return _ruling_on(compare_files(problem, solution, settings.options, _memo()))
    except NeedsCuda:
        return None
    except InputError as error:
        return _refusal(error)
    except Exception:
        said = f"{Reason.INTERNAL_ERROR.sentence}\n{traceback.format_exc()}"
        return Ruling(ERROR, Reason.INTERNAL_ERROR.value, printable(said))


@functools.cache
def _memo() -> Memo:
    return Memo.keeping()


@contextlib.contextmanager
def _own_builds() -> Iterator[None]:
    """Candidates give their extensions the same names, and a killed build leaves its lock."""
    folder = Path(tempfile.gettempdir(), f"ampcheck-{uuid.uuid4().hex}")  # PyTorch makes it
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _refusal(error: InputError) -> Ruling:
    """The problem has been parsed, so a file that cannot be is the solution."""
    said = printable(str(error))
    if isinstance(error, BrokenProblem):
        return Ruling(UNCHECKED, BROKEN_PROBLEM, said)
    if isinstance(error, BrokenSpec):
        return Ruling(ERROR, BROKEN_SOLUTION, said)
    return Ruling(UNCHECKED, REFUSED, said)


def _ruling_on(comparison: Comparison) -> Ruling:
    """By the exit code of a single command, and its worst finding."""
    review, outcome = comparison.reviewed()
    rows = [each.verdict for each in review.run.results]
    caveats = (x for row in rows if row.measured for x in row.findings if x.reason.is_caveat)
    faults = [each.worst.verdict for each in faults_of(review)]
    lines = [as_text(review, with_expected=outcome.code is Exit.NOT_MEASURED)]
    lines += [] if faults else dict.fromkeys(map(worded, caveats))
    message = printable("\n".join(filter(None, [*lines, *comparison.notes, outcome.message])))
    if faults and faults[0].status is not Status.WARN:
        return Ruling(faults[0].status.value, str(faults[0].reason), message)
    if outcome.code not in (Exit.OK, Exit.FINDINGS):
        gaps = (row for row in rows if row.reason and not row.is_left_out)
        worst = max(gaps, key=lambda row: row.status.severity, default=None)
        reason = REFUSED if outcome.is_error else str(worst.reason) if worst else NOT_MEASURED
        return Ruling(UNCHECKED, reason, message)
    # Under --strict, what the solution does not support counts as a warning does.
    red = [each.verdict for each in review.run.results if each.id in review.red]
    doubt = next(iter(faults + red), None)
    return Ruling(WARN, str(doubt.reason), message) if doubt else Ruling(PASS, None, message)
