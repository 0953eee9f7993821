"""`ampcheck compare`."""

import dataclasses
import importlib.util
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
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("problem", type=_FILE, metavar="PROBLEM.py")
@click.argument("solution", type=_FILE, metavar="SOLUTION.py")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Replace a module-level number or shape, such as batch_size; repeatable.",
)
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
    "--max-elements", (1, 2**48), "The largest tensor that the problem may make.", _ELEMENTS
)
@options.strict
@options.json_path
def compare(
    problem: Path,
    solution: Path,
    settings: Sequence[str],
    grad: bool,
    may_overwrite: Sequence[str],
    keep: Sequence[str],
    assume: str | None,
    effort: float,
    strict: bool,
    json_path: Path | None = None,
    then: Callable[[Any, Any], None] | None = None,  # ends the command in place of the report
    **chosen: Any,
) -> None:
    """Judge a solution to a KernelBench problem.

    PROBLEM.py defines Model, get_init_inputs() and get_inputs(), and SOLUTION.py defines ModelNew.
    Both models get the same weights. The exit codes are those of `run`.
    """
    click.get_current_context().with_resource(superseding([json_path]))
    from ampcheck._compare.kernelbench.source import parse_settings

    given = parse_settings(settings), grad, may_overwrite, keep, assume, effort, strict
    asked = Options(*given, chosen, {"set": settings, **_typed(chosen)})
    if importlib.util.find_spec("torch") is None:
        raise InputError('compare needs PyTorch. Install the extra: pip install ".[torch]"')
    from ampcheck._cli.output import finish, require_outputs, save_results

    require_outputs([json_path], [problem, solution])
    found = compare_files(problem, solution, asked)
    if then and not found.trouble:
        then(found.run, found.plans)
    trouble = save_results(json_path, found.run) or found.trouble
    finish(*dataclasses.replace(found, trouble=trouble).reviewed(), json_path, brief=False)


def _typed(chosen: Mapping[str, Any]) -> dict[str, list[str]]:
    """The numbers that the command line gives, by option."""
    source = click.get_current_context().get_parameter_source
    return {
        name.replace("_", "-"): [str(chosen[name])]
        for name in ("seed", "threads", "timeout", "max_elements")
        if source(name) is click.core.ParameterSource.COMMANDLINE
    }
