"""`ampcheck run` and `ampcheck report`, which adds pages and a baseline to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ampcheck._cli.options import FILE, audit
from ampcheck._cli.stale import superseding
from ampcheck._cli.startup import start_workers_early
from ampcheck._errors import InputError
from ampcheck._files import locked, require_apart
from ampcheck._results.review import Exit, Outcome, Review

DEFAULT_BASELINE = Path("ampcheck-baseline.yaml")


@click.command()
@audit
def run(**given: Any) -> None:
    """Audit ops and print each case's errors.

    With no argument, every spec runs. Exit 0: something was measured and nothing failed. 1: a fail
    or an error. 2: bad usage or a bad spec. 3: nothing was measured, or a place or backend that you
    named is not available.
    """
    _audit(brief=False, **given)


@click.command()
@audit
@click.option(
    "--from",
    "saved",
    type=FILE,
    multiple=True,
    help="Merge saved results and run nothing; repeatable.",
)
@click.option("--baseline", type=FILE, help="Known findings, which are green.")
@click.option(
    "--update-baseline",
    is_flag=True,
    help=f"Record the findings in --baseline, or in {DEFAULT_BASELINE}.",
)
@click.option("--junit", type=FILE, help="Write JUnit XML.")
@click.option("--markdown", type=FILE, help="Write Markdown for a job summary.")
@click.option("--html", type=FILE, help="Write one self-contained HTML page.")
def report(**given: Any) -> None:
    """Audit everything, summarise it, and gate CI.

    The selection and the exit codes are those of `run`. With --baseline, it exits 1 only for what
    is new or worse.
    """
    _audit(brief=True, **given)


def _audit(
    brief: bool,
    strict: bool,
    json_path: Path | None,
    shard: tuple[int, int] | None,
    saved: tuple[Path, ...] = (),
    baseline: Path | None = None,
    update_baseline: bool = False,
    **chosen: Any,
) -> None:
    new_path = (baseline or DEFAULT_BASELINE) if update_baseline else None
    pages = {kind: chosen.pop(kind, None) for kind in ("junit", "markdown", "html")}
    outputs = [json_path, *pages.values()]
    require_apart([*outputs, new_path], [*saved, None if new_path else baseline])
    click.get_current_context().with_resource(superseding(outputs))
    start_workers_early(chosen | {"saved": saved, "baseline": new_path or baseline})
    from ampcheck._audit.plan import files_read, plan
    from ampcheck._audit.saved import saved_results
    from ampcheck._audit.selection import Selection
    from ampcheck._cli.collect import collect
    from ampcheck._cli.output import finish, require_outputs, save, save_results
    from ampcheck._gate.baseline import as_recorded, baseline_to_update, read_baseline
    from ampcheck._gate.outcome import NO_CASES, outcome_of
    from ampcheck._gate.review import require_seed
    from ampcheck._gate.suite import review_suite

    if saved and shard:
        raise InputError("--from runs nothing, so it takes no --shard")
    if new_path:
        known = baseline_to_update(new_path)
    else:
        known = read_baseline(baseline) if baseline else None
    selection = as_recorded(Selection(**chosen), known)
    if known and not saved:
        require_seed({selection.seed}, known)

    checks = [] if saved else plan(selection)
    require_outputs([*outputs, new_path], () if saved else files_read(selection, checks))
    if saved:
        results, trouble = saved_results(saved, selection), None
    else:
        results, trouble = collect(selection, checks, shard, json_path)
    trouble = save_results(json_path, results) or trouble
    found = review_suite(results, known, strict)
    asked = selection.backends, selection.places, bool(shard)
    if new_path and not trouble:
        found, trouble = update(new_path, found, lambda each: outcome_of(each, *asked))
    outcome = trouble or (outcome_of(found, *asked) if checks or saved else NO_CASES)
    for kind, path in pages.items():
        trouble = (path and save(path, _page(kind, found, outcome))) or trouble
    finish(found, trouble or outcome, json_path, brief, wrote=new_path)


def update(
    path: Path, found: Review, outcome_of: Callable[[Review], Outcome]
) -> tuple[Review, Outcome | None]:
    """Merges the run into the baseline as it is now: another job may have updated it meanwhile."""
    from ampcheck._cli.output import save
    from ampcheck._gate.baseline import baseline_to_update, to_yaml
    from ampcheck._gate.suite import accept

    try:
        with locked(path):
            new, accepted = accept(found, baseline_to_update(path))
            # A run that lacks something that was asked for must not become the baseline.
            if (lack := outcome_of(accepted)).code:
                return found, Outcome(lack.code, f"{lack.message} {path} was not updated.", True)
            trouble = save(path, to_yaml(new))
    except InputError as error:
        message = f"{str(error).removesuffix('.')}. {path} was not updated."
        trouble = Outcome(Exit.BAD_USAGE, message, True)
    return found if trouble else accepted, trouble


def _page(kind: str, found: Review, outcome: Outcome) -> str:
    from ampcheck._reports.html import to_html
    from ampcheck._reports.junit import to_junit
    from ampcheck._reports.markdown import to_markdown

    return {"junit": to_junit, "markdown": to_markdown, "html": to_html}[kind](found, outcome)
