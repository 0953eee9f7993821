"""`ampcheck run` and `ampcheck report`."""

import dataclasses
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import click

from ampcheck._cli.options import audit_options

_FILE = click.Path(dir_okay=False, path_type=Path)
_DEFAULT_BASELINE = Path("ampcheck-baseline.yaml")


def _perform(**options: Any) -> None:
    with _head_start(options):
        from ampcheck._audit.plan import Selection
        from ampcheck._cli.perform import Job, perform

        chosen = {each.name: options.pop(each.name) for each in dataclasses.fields(Selection)}
        perform(Job(**options), Selection(**chosen))


def _head_start(options: dict[str, Any]) -> AbstractContextManager[None]:
    """For a short run, in which starting is most of the time."""
    from ampcheck._machine import usual_threads
    from ampcheck._worker.client import head_start

    otherwise = ("saved", "baseline", "scheduler", "jobs", "threads")
    is_plain = options["names"] and not any(map(options.get, otherwise))
    backends = (options["backends"] or ["builtin"]) if is_plain else []
    threads = usual_threads(bool(options["kernel"] or options["kernel_grad"]))
    return head_start(backends, threads, (options["dtypes"] or ["bf16"])[0])


@click.command()
@audit_options
def run(**options: Any) -> None:
    """Audit ops and print each case's errors.

    With no argument, every spec runs. Exit 0: something was measured and nothing failed. 1: a fail
    or an error. 2: bad usage or a bad spec. 3: nothing was measured, or a place or backend that you
    named is not available.
    """
    _perform(summarise=False, **options)


@click.command()
@audit_options
@click.option(
    "--from",
    "saved",
    type=_FILE,
    multiple=True,
    help="Merge saved results and run nothing; repeatable.",
)
@click.option("--baseline", type=_FILE, help="Known findings, which are green.")
@click.option(
    "--update-baseline",
    is_flag=True,
    help=f"Record the findings in --baseline, or in {_DEFAULT_BASELINE}.",
)
@click.option("--junit", type=_FILE, help="Write JUnit XML.")
@click.option("--markdown", type=_FILE, help="Write Markdown for a job summary.")
@click.option("--html", type=_FILE, help="Write one self-contained HTML page.")
def report(**options: Any) -> None:
    """Audit everything, summarise it, and gate CI.

    The selection and the exit codes are those of `run`. With --baseline, it exits 1 only for what
    is new or worse.
    """
    if options["update_baseline"]:
        options["baseline"] = options["baseline"] or _DEFAULT_BASELINE
    _perform(summarise=True, **options)
