"""Runs a batch: what is left of its pairs, on an executor, into the file of verdicts."""

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ampcheck._audit.executors import executor_for, map_unordered
from ampcheck._audit.selection import Selection
from ampcheck._batch.pairs import Pair, read_pairs
from ampcheck._batch.verdicts import (
    ERROR,
    FAIL,
    UNCHECKED,
    VERDICTS,
    WARN,
    Ruling,
    appending,
    read_earlier,
)
from ampcheck._cli.batch.job import judged, lost
from ampcheck._cli.batch.judge import Settings
from ampcheck._cli.comparison import Options
from ampcheck._cli.output import require_outputs
from ampcheck._cli.progress import progress_of
from ampcheck._emulation import is_emulating
from ampcheck._errors import printable
from ampcheck._files import locked
from ampcheck._machine import usual_threads
from ampcheck._places import EMULATED
from ampcheck._reports.text import counted
from ampcheck._results import Verdict
from ampcheck._results.review import Exit


def run_batch(
    listed: Path,
    out: Path,
    options: Options,
    recorded: Mapping[str, Any],
    where: Selection,
    gigabytes: float | None,
) -> Exit:
    """`recorded` are the options as the verdicts hold them, and `where` has the executor's."""
    pairs = read_pairs(listed)
    require_outputs([out], {listed, *(x for each in pairs for x in (each.problem, each.solution))})
    shares_cores = bool(where.scheduler or (where.jobs or 1) > 1)
    if shares_cores and options.chosen["threads"] is None:
        options = replace(options, chosen={**options.chosen, "threads": usual_threads(False)})
    emulates = is_emulating() or list(options.chosen["places"]) == [EMULATED]
    settings = Settings(options, gigabytes, shares_cores, emulates)
    with locked(out, waits=False):
        earlier = read_earlier(out, pairs, recorded)
        before = Counter(earlier.done.values())
        counts = before.copy()
        todo = _by_problem([each for each in pairs if str(each.id) not in earlier.done])
        _say(_beginning(len(todo), len(earlier.done), earlier.outdated))
        with contextlib.ExitStack() as stack:
            executor = stack.enter_context(executor_for(where, options.chosen["places"]))
            stack.callback(lambda: _say(_ending(counts, len(pairs), out)))
            add = stack.enter_context(appending(out, earlier, recorded))
            advance = stack.enter_context(progress_of(len(todo), "candidates"))
            for at, found in map_unordered(executor, functools.partial(judged, settings), todo):
                ruling: Ruling = lost("job", found) if isinstance(found, Verdict) else found
                add(todo[at], ruling)
                counts[ruling.verdict] += 1
                advance(_totals(counts - before))
    if counts[FAIL] or counts[ERROR] or (options.strict and counts[WARN]):
        return Exit.FINDINGS
    return Exit.NOT_MEASURED if counts[UNCHECKED] else Exit.OK


def _by_problem(pairs: Sequence[Pair]) -> list[Pair]:
    """A job keeps one problem at a time, so the candidates of each come together."""
    order = {path: at for at, path in enumerate(dict.fromkeys(each.problem for each in pairs))}
    return sorted(pairs, key=lambda each: order[each.problem])


def _beginning(left: int, done: int, outdated: int) -> str:
    said = f"{counted(left, 'candidate')} to judge"
    said += f", {outdated:,} of them again" * bool(outdated)
    return said + f"; {done:,} done before" * bool(done) + "."


def _ending(counts: Counter[str], total: int, out: Path) -> str:
    said = f"{counts.total():,} of {counted(total, 'verdict')} in {out}"
    said += f": {_totals(counts)}" * bool(counts) + "."
    return said + " The same command goes on from here." * (counts.total() < total)


def _totals(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[each]:,} {each}" for each in VERDICTS if counts[each])


def _say(text: str) -> None:
    click.echo(printable(text), err=True)
