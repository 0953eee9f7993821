"""`ampcheck compare`."""

import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options
from ampcheck._cli.stale import superseding
from ampcheck._cli.startup import start_workers_early
from ampcheck._emulation import NeedsCuda, is_emulating, lacks_cuda
from ampcheck._errors import InputError
from ampcheck._places import EMULATED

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
    from ampcheck._backends.registry import TORCH_BACKEND
    from ampcheck._compare.kernelbench.source import Source, parse_settings

    values = parse_settings(settings)
    if importlib.util.find_spec("torch") is None:
        raise InputError('compare needs PyTorch. Install the extra: pip install ".[torch]"')
    if is_emulating():
        chosen |= _when_emulating(solution, chosen)
    elif list(chosen["places"]) == [EMULATED]:
        raise NeedsCuda
    backends = chosen["backends"] or [TORCH_BACKEND]
    start_workers_early(chosen | {"names": [problem], "kernel": solution, "backends": backends})
    from ampcheck._audit.selection import Selection
    from ampcheck._cli.collect import collect_comparison
    from ampcheck._cli.output import finish, require_outputs, save_results
    from ampcheck._compare.kernelbench.plan import Request, plan_files
    from ampcheck._gate.outcome import outcome_of
    from ampcheck._gate.review import review
    from ampcheck._results import Reason
    from ampcheck._results.properties import with_lost_gradients

    require_outputs([json_path], [problem, solution])
    selection = dataclasses.replace(Selection(**chosen), backends=backends, jobs=1)
    sources = Source(problem, values), Source(solution, values)
    with contextlib.redirect_stdout(sys.stderr):  # the problem may print, and `--json -` must parse
        repeated = _repeated(
            {"set": settings, "may-overwrite": may_overwrite, "keep": keep}, chosen
        )
        repeated += ["--grad"] * grad
        request = Request(*sources, selection, grad, may_overwrite, keep, assume, effort, repeated)
        try:
            plans, notes = plan_files(request)
        except InputError as error:
            if lacks_cuda(error) and not selection.places:
                raise NeedsCuda from None
            raise
        results, trouble = collect_comparison(selection, plans)
    is_unlaunched = any(Reason.NEEDS_TRITON in each.verdict.reasons for each in results.results)
    if not selection.places and (results.needs_cuda or (is_unlaunched and not chosen["backends"])):
        raise NeedsCuda
    results = dataclasses.replace(
        results,
        environment=results.environment | {"notes": notes},
        scopes=(),  # it has no specs
        results=with_lost_gradients(results.results),
    )
    results = plans[0].completed(results)
    if then and not trouble:
        then(results, plans)
    trouble = save_results(json_path, results) or trouble
    found = review(results, None, strict)
    outcome = trouble or outcome_of(found, chosen["backends"], selection.places)
    notes = notes if any(each.verdict.measured for each in results.results) else []
    message = "\n".join(filter(None, [*notes, outcome.message]))
    finish(found, dataclasses.replace(outcome, message=message), json_path, brief=False)


def _when_emulating(solution: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults with the virtual device. Only Triton's backend audits each configuration."""
    from ampcheck._backends.registry import TRITON_BACKEND

    backends = [TRITON_BACKEND] if b"triton" in solution.read_bytes() else []
    return {"places": chosen["places"] or [EMULATED], "backends": chosen["backends"] or backends}


def _repeated(lists: Mapping[str, Sequence[str]], chosen: Mapping[str, Any]) -> list[str]:
    """The options that a finding's command needs besides its case and dtype."""
    pairs = [(name, each) for name, values in lists.items() for each in values]
    pairs += [(kind, each) for kind in ("backend", "place") for each in chosen[f"{kind}s"]]
    pairs += [("require", each) for each in chosen["require"]]
    source = click.get_current_context().get_parameter_source
    for name in ("seed", "threads", "timeout", "max_elements"):
        if source(name) is click.core.ParameterSource.COMMANDLINE:
            pairs.append((name.replace("_", "-"), str(chosen[name])))
    return [word for name, value in pairs for word in (f"--{name}", value)]
