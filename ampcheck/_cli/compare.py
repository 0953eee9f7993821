"""`ampcheck compare`."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options
from ampcheck._cli.comparison import Options, compare_files
from ampcheck._cli.stale import superseding
from ampcheck._errors import InputError

# Less than a spec may have: here every intermediate tensor is also kept in float64.
_ELEMENTS = 2**24
OF_A_BATCH = ("batch", "out", "jobs", "scheduler", "max_memory")  # its options, by name


@click.command()
@click.argument("problem", type=options.EXISTING_FILE, metavar="PROBLEM.py", required=False)
@click.argument("solution", type=options.EXISTING_FILE, metavar="SOLUTION.py", required=False)
@options.settings
@click.option("--grad", is_flag=True, help="Check the gradients too.")
@click.option(
    "--may-overwrite",
    multiple=True,
    metavar="NAME",
    help="An input that the solution may destroy, or `cotangents`; repeatable.",
)
@click.option(
    "--keep", multiple=True, metavar="NAME", help="An input that stays as it is; repeatable."
)
@click.option(
    "--assume", metavar="CONDITION", help="On the inputs, such as 'x.shape[1] % 64 == 0'."
)
@click.option(
    "--effort",
    type=click.FloatRange(0, 1e6),
    default=1,
    metavar="N",
    help="Search N times as long for other inputs.",
)
@options.repeatable("dtype", "DTYPE", "fp32 (default), tf32, fp16 or bf16; repeatable.")
@options.repeatable("place", "PLACE", "cpu (default), cuda, cuda:N or emulated; repeatable.")
@options.repeatable("backend", "NAME", "One with PyTorch tensors; repeatable. Default: torch.")
@options.require
@options.cases
@options.seed
@options.threads
@options.timeout
@options.number(
    "--max-elements", (1, 2**48), "A problem with a larger tensor is shrunk.", _ELEMENTS
)
@options.strict
@options.json_path
@click.option(
    "--batch",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="PAIRS.jsonl",
    help="Judge many solutions, in place of the two files.",
)
@click.option(
    "--out",
    type=options.FILE,
    metavar="VERDICTS.jsonl",
    help="For --batch: gets a line for each. The same command resumes.",
)
@options.number("--jobs", (1, 256), "For --batch: candidates to judge at a time.", 1)
@click.option("--scheduler", metavar="ADDRESS", help="For --batch: run on this Dask cluster.")
@click.option(
    "--max-memory",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="GIB",
    help="For --batch: what one candidate may take. Default: half of the machine's.",
)
def compare(
    problem: Path | None,
    solution: Path | None,
    settings: Sequence[str],
    grad: bool,
    may_overwrite: Sequence[str],
    keep: Sequence[str],
    assume: str | None,
    effort: float,
    strict: bool,
    json_path: Path | None = None,
    batch: Path | None = None,
    out: Path | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    max_memory: float | None = None,
    then: Callable[[Any, Any], None] | None = None,  # ends the command in place of the report
    **chosen: Any,
) -> None:
    """Judge a solution to a KernelBench problem.

    PROBLEM.py defines Model, get_init_inputs() and get_inputs(), and SOLUTION.py defines ModelNew.
    Both models get the same weights. The exit codes are those of `run`.

    With --batch, each line of PAIRS.jsonl names the two files:

    \b
        {"id": "7", "problem": "p.py", "solution": "s7.py"}
    """
    _require_one_form()
    click.get_current_context().with_resource(superseding([json_path]))
    from ampcheck._compare.kernelbench.source import parse_settings

    given = parse_settings(settings), grad, may_overwrite, keep, assume, effort, strict
    asked = Options(*given, chosen, {"set": settings, **_typed(chosen)})
    if importlib.util.find_spec("torch") is None:
        raise InputError('compare needs PyTorch. Install the extra: pip install ".[torch]"')
    if batch and out:
        from ampcheck._audit.selection import Selection
        from ampcheck._cli.batch.command import run_batch

        where = Selection(jobs=jobs, scheduler=scheduler)
        sys.exit(run_batch(batch, out, asked, _recorded(), where, max_memory))
    assert problem
    assert solution
    from ampcheck._cli.output import finish, require_outputs, save_results

    require_outputs([json_path], [problem, solution])
    found = compare_files(problem, solution, asked)
    if then and not found.trouble:
        then(found.run, found.plans)
    trouble = save_results(json_path, found.run) or found.trouble
    review, outcome = dataclasses.replace(found, trouble=trouble).reviewed()
    finish(review, outcome, json_path, brief=False, notes=found.notes)


def _given() -> dict[str, click.Parameter]:
    """By name, the arguments and options that the command line has."""
    context = click.get_current_context()
    source, typed = context.get_parameter_source, click.core.ParameterSource.COMMANDLINE
    return {x.name: x for x in context.command.params if x.name and source(x.name) is typed}


def _require_one_form() -> None:
    given = _given()
    if "batch" not in given:
        if stray := [each.opts[0] for name, each in given.items() if name in OF_A_BATCH]:
            raise click.UsageError(f"{stray[0]} is for --batch.")
        if "solution" not in given:
            raise click.UsageError("Name two files: PROBLEM.py SOLUTION.py")
    elif "problem" in given:
        raise click.UsageError("With --batch, PAIRS.jsonl names the files. Leave out the others.")
    elif "out" not in given or "json_path" in given:
        raise click.UsageError("--batch writes to --out VERDICTS.jsonl, and takes no --json.")
    elif {"jobs", "scheduler"} <= given.keys():
        raise click.UsageError("Give --jobs or --scheduler. A cluster has a job for each thread.")
    elif click.get_current_context().params["out"] == Path("-"):
        raise click.UsageError("--out needs a file to resume from. Or write /dev/stdout.")


def _recorded() -> dict[str, Any]:
    """The options that a batch's verdicts hold for, as JSON has them. Defaults are left out."""
    values = click.get_current_context().params
    return {
        each.opts[0].removeprefix("--"): sorted(values[name]) if each.multiple else values[name]
        for name, each in _given().items()
        if name not in OF_A_BATCH and values[name] != each.default
    }


def _typed(chosen: Mapping[str, Any]) -> dict[str, list[str]]:
    """The numbers that the command line gives, by option."""
    names = (x for x in ("seed", "threads", "timeout", "max_elements") if x in _given())
    return {name.replace("_", "-"): [str(chosen[name])] for name in names}
