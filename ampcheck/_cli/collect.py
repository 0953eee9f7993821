"""Runs a command's checks with a progress bar, and keeps their results whatever ends the run."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ampcheck._audit.executors import executor_for
from ampcheck._audit.plan import Check
from ampcheck._audit.run import Checked, choose_jobs, gather, run
from ampcheck._audit.selection import Selection
from ampcheck._audit.shards import take_shard
from ampcheck._cli.output import autosave
from ampcheck._cli.progress import progress_of
from ampcheck._errors import InputError
from ampcheck._files import write_whole
from ampcheck._results import Run, Status
from ampcheck._results.file import to_json
from ampcheck._results.review import Exit, Outcome

if TYPE_CHECKING:  # it imports PyTorch
    from ampcheck._compare.plan import Plan

_AUTOSAVE_SECONDS = 30


def interruptibly(work: Callable[[], None]) -> Outcome | None:
    """Does the work, and turns Ctrl-C, or a mistake that shows only in the run, into an outcome."""
    try:
        work()
    except KeyboardInterrupt:
        return Outcome(Exit.INTERRUPTED, "Interrupted: these are the results so far.", True)
    except InputError as error:
        return Outcome(Exit.BAD_USAGE, str(error), True)
    return None


def collect(
    selection: Selection,
    checks: Sequence[Check],
    shard: tuple[int, int] | None = None,
    json_path: Path | None = None,
) -> tuple[Run, Outcome | None]:
    """The results, and what cut the run short, if anything did."""
    checks, own = take_shard(checks, *shard) if shard else (checks, None)
    selection, checks = choose_jobs(selection, checks)
    done: list[Checked] = []

    def so_far(complete: bool = False) -> Run:
        modules = tuple(sorted({pair for each in done for pair in each.modules.items()}))
        shards = (dataclasses.replace(own, modules=modules),) if own else ()
        return dataclasses.replace(gather(selection, done), complete=complete, shards=shards)

    def work() -> None:
        with progress_of(len(checks), "checks") as advance:
            for checked in run(checks, executor):
                done.append(checked)
                check = checks[checked.position]
                advance(f"{check.spec.op} {check.format.name}")
                save()

    save = autosave(json_path, lambda path: write_whole(path, to_json(so_far())), _AUTOSAVE_SECONDS)
    with executor_for(selection, (p for check in checks for _, p in check.targets)) as executor:
        cut_short = interruptibly(work)
    return so_far(complete=not cut_short), cut_short


def collect_comparison(selection: Selection, plans: Sequence["Plan"]) -> tuple[Run, Outcome | None]:
    """The examples come first. Where one cannot run, a dozen more hangs add nothing."""
    checks = [check for each in plans for check in each.checks]
    found, trouble = collect(selection, [check for check in checks if not check.case.is_variation])
    rows = [row for row in found.results if row.direction == "forward"]
    ran = [row for row in rows if row.verdict.status in (Status.PASS, Status.WARN, Status.FAIL)]
    stuck = {row.dtype for row in rows} - {row.dtype for row in ran}
    rest = [check for check in checks if check.case.is_variation and check.format.name not in stuck]
    if rest and not trouble:
        later, trouble = collect(selection, rest)
        found = dataclasses.replace(later, results=found.results + later.results)
    rows = list(found.results)

    def search() -> None:
        with progress_of(len(plans), "searches") as advance:
            for each in plans:
                rows.extend(each.searched(found.results))
                advance(each.searcher.template.format.name)

    trouble = trouble or interruptibly(search)
    for each in plans:
        each.reset()
    all_cases = found.all_cases and not stuck
    return dataclasses.replace(
        found, results=rows, complete=not trouble, all_cases=all_cases
    ), trouble
