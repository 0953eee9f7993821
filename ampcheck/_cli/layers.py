"""`ampcheck layers`."""

import contextlib
import dataclasses
import importlib.util
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ampcheck._cli import options
from ampcheck._cli.stale import superseding
from ampcheck._emulation import NeedsCuda, is_emulating, lacks_cuda
from ampcheck._errors import InputError, described, line_in, printable, shown_path
from ampcheck._places import EMULATED, device_at, place_name

if TYPE_CHECKING:  # it imports PyTorch
    from ampcheck._layers.running import Request

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@options.parsed_by
def _names(texts: Sequence[str]) -> dict[str, str | None]:
    pairs = [text.partition("=") for text in texts]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("write THEIRS=OURS, as in blocks=model.layers")
    return {theirs: None if ours == "-" else ours for theirs, _, ours in pairs}


@click.command()
@click.argument("problem", type=options.EXISTING_FILE, metavar="PROBLEM.py")
@click.argument("candidate", type=options.EXISTING_FILE)
@options.settings
@click.option(
    "--name",
    "names",
    multiple=True,
    metavar="THEIRS=OURS",
    callback=_names,
    help="The reference's name for a module of the candidate, or - to leave it out; repeatable.",
)
@click.option("--dtype", type=click.Choice(list(_DTYPES)), help="Cast both. Default: as built.")
@click.option(
    "--place",
    metavar="PLACE",
    callback=options.parsed_by(place_name),
    help="cpu, cuda, cuda:N or emulated. Default: as built.",
)
@click.option("--no-grad", is_flag=True, help="Judge only the forward pass, which is quicker.")
@click.option("--isolate", metavar="MODULE", help="Compare and explain this one as a kernel.")
@options.seed
@options.strict
@options.json_path
@click.option(
    "--html",
    "html_path",
    type=options.FILE,
    help="Plot own and inherited error along the depth, in one page that works offline.",
)
def layers(
    problem: Path,
    candidate: Path,
    settings: Sequence[str],
    names: dict[str, str | None],
    dtype: str | None,
    place: str | None,
    no_grad: bool,
    isolate: str | None,
    seed: int,
    strict: bool,
    json_path: Path | None,
    html_path: Path | None,
) -> None:
    """Find the module in which a model goes wrong.

    PROBLEM.py defines Model, get_init_inputs() and get_inputs(), as in KernelBench. CANDIDATE is a
    solution that defines ModelNew, or a .safetensors, .npz or .pt file of outputs by module name.
    Each module is judged for its own error alone. The exit codes are those of `run`.
    """
    if isolate is not None and (json_path or html_path or candidate.suffix != ".py"):
        raise InputError("--isolate needs a solution in Python, and writes no --json or --html")
    click.get_current_context().with_resource(superseding([json_path, html_path]))
    from ampcheck._cli.output import require_outputs

    require_outputs([json_path, html_path], [problem, candidate])
    if importlib.util.find_spec("torch") is None:
        raise InputError('layers needs PyTorch. Install the extra: pip install ".[torch]"')
    if place == EMULATED and not is_emulating():
        raise NeedsCuda
    import torch

    from ampcheck._compare.kernelbench.source import parse_settings
    from ampcheck._layers.kernelbench import request_for

    where = place and device_at(place), dtype and getattr(torch, _DTYPES[dtype])
    if place and place.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"there is no {place} here. Use --place emulated.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the files may print
            request = request_for(problem, candidate, parse_settings(settings), names, seed, where)
    except InputError as error:
        raise NeedsCuda if lacks_cuda(error) and not place else error from None
    words = ["ampcheck", "layers", shown_path(problem), shown_path(candidate)]
    words += [f"--set={each}" for each in settings]
    words += [f"--name={key}={'-' if x is None else x}" for key, x in names.items()]
    words += [f"--{k}={x}" for k, x in {"dtype": dtype, "place": place, "seed": seed}.items() if x]
    with torch.set_grad_enabled(not no_grad):
        if isolate is not None:
            _explain(request, isolate, strict)
        _audit(request, words, candidate, strict, json_path, html_path)


def _audit(
    request: "Request",
    words: list[str],
    candidate: Path,
    strict: bool,
    json_path: Path | None,
    html_path: Path | None,
) -> None:
    from ampcheck._api.layers import isolating
    from ampcheck._cli.collect import interruptibly
    from ampcheck._cli.output import STDOUT, save, save_results
    from ampcheck._cli.progress import progress_of
    from ampcheck._gate.outcome import outcome_of
    from ampcheck._gate.review import review
    from ampcheck._layers.audit import Audit
    from ampcheck._reports.github import annotating
    from ampcheck._reports.layers import print_layers, to_html
    from ampcheck._reports.text import make_console
    from ampcheck._results.review import Exit, Outcome

    def command(case: str) -> str:
        if request.is_live:
            return shlex.join([*words, "--isolate", case])
        return isolating(repr(shown_path(candidate)), case, request)

    def work() -> None:
        with contextlib.redirect_stdout(sys.stderr):
            audit.run()

    audit = Audit(request, command, lambda total: progress_of(total, "modules"))
    trouble: Outcome | None
    try:
        trouble = interruptibly(work)
    except Exception as error:  # the model's own forward pass
        where = line_in(str(candidate), error) or shown_path(candidate)
        trouble = Outcome(Exit.FINDINGS, f"{where}: the audit ended in {described(error)}", True)
    if trouble and trouble.code is Exit.BAD_USAGE:
        raise InputError(trouble.message)
    found = review(dataclasses.replace(audit.so_far(), calls={}), None, strict)
    trouble = save_results(json_path, found.run) or trouble
    outcome = trouble or outcome_of(found)
    if html_path and found.run.results:
        outcome = save(html_path, to_html(found, outcome)) or outcome
    with annotating(console := make_console(stderr=json_path == STDOUT), found):
        print_layers(console, found)
        if outcome.message:
            said = make_console(stderr=True) if outcome.is_error else console
            said.print(printable(outcome.message), soft_wrap=True)
    sys.exit(outcome.code)


def _explain(request: "Request", module: str, strict: bool) -> None:
    from ampcheck._api import compare, explain
    from ampcheck._api.types import AuditError
    from ampcheck._layers.handover import isolated
    from ampcheck._results.review import Exit

    call: Any = isolated(request, module)
    try:
        compare(*call, strict=strict, seed=request.seed)
    except AuditError as error:
        click.echo(f"{error}\n\n{explain(*call, strict=strict, seed=request.seed)}")
        sys.exit(Exit.FINDINGS)
    click.echo(printable(f"{module} does not fail as a kernel by itself."))
    sys.exit(Exit.OK)
