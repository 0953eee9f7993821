"""From a problem and a solution to checks."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ampcheck._audit.selection import Selection
from ampcheck._backends.registry import TORCH_BACKEND, backend_class
from ampcheck._compare.cases import Example
from ampcheck._compare.flatten import Binding
from ampcheck._compare.inventory import Inventory
from ampcheck._compare.kernelbench.problem import Problem
from ampcheck._compare.kernelbench.solution import Recipe, Solution, inventory
from ampcheck._compare.kernelbench.source import Source
from ampcheck._compare.matching import match
from ampcheck._compare.pairing import Pair, Role
from ampcheck._compare.plan import Caller, Plan, inputs_named, plan, require_cases, with_contract
from ampcheck._compare.reach import Reach, positional_names
from ampcheck._compare.sides import reference_side
from ampcheck._compare.snapshot import Snapshot
from ampcheck._compare.watch import watch
from ampcheck._errors import BrokenProblem, BrokenSpec, InputError
from ampcheck._formats import FORMATS, FP32, Format
from ampcheck._machine import usual_threads
from ampcheck._memo import Memo
from ampcheck._places import EMULATED, device_at
from ampcheck._results import Reason, Verdict
from ampcheck._search.wording import Exclusion
from ampcheck._tensors import is_gradient
from ampcheck._worker.client import Worker, worker_for
from ampcheck._worker.messages import Call
from ampcheck.backend import Unavailable

_UNPAIRED = Verdict.of(
    Reason.NO_COUNTERPART,
    "ModelNew has no parameter with this one's name, values or position, so it was not "
    "given the reference's. Use the same names.",
)


@dataclass(frozen=True)
class Request:
    problem: Source
    solution: Source
    selection: Selection
    gradients: bool
    may_overwrite: Sequence[str]
    keep: Sequence[str]
    assume: str | None  # an expression in the names of the inputs
    effort: float
    options: Sequence[str]  # of the command line, without --case and --dtype
    memo: Memo

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", self.problem.path.stem)


def plan_files(request: Request) -> tuple[list[Plan], list[str]]:
    """A plan for each dtype, and notes on how the models are run."""
    selection, seed = request.selection, request.selection.seed
    _require_pytorch(selection.backends)
    require_cases(selection.cases)
    # On the virtual device, the problem too may count on CUDA.
    device = device_at(EMULATED) if list(selection.places) == [EMULATED] else "cpu"
    given = request.problem, seed, selection.max_elements, device
    memo = request.memo.within(*given, request.gradients)
    try:
        problem = memo.get("problem", lambda: Problem.load(*given), lambda x: x.footprint)
    except BrokenSpec as error:
        raise BrokenProblem(str(error)) from None

    def copy_in(fmt: Format) -> tuple[Reach, Snapshot]:
        def made() -> tuple[Reach, Snapshot]:
            return (reach := problem.reach(fmt)), Snapshot(reach)

        return memo.get(fmt.name, made, lambda _: 2 * problem.footprint)

    positional = positional_names(problem.model)
    recipe = Recipe(problem.outline, problem.drops_out, tuple(positional.items()), device)
    solution = Solution(request.solution, request.problem, seed, recipe)
    with torch.set_grad_enabled(request.gradients):
        effects = watch(first := problem.reach(FP32), Snapshot(first), memo)
        theirs = _inventory(solution, selection) or Inventory.of(problem.reach(FP32))
        found = match(first, effects, theirs, guess=True)
    # Gradients are optional here, so a weight has a row of its own.
    gaps = {name: each for name, each in found.gaps.items() if not is_gradient(name)}
    gaps |= {f"weight:{x.name}": _UNPAIRED for x in found.unpaired if x.role is Role.LEARNED}

    names = [positional.get(at, f"arg{at}") for at in range(len(problem.inputs))]
    assume = assumption(request.assume, names)

    def spelled(exclusion: Exclusion) -> str:
        if exclusion.condition and {*exclusion.arguments} <= {*names}:
            given = f"({request.assume}) and " * bool(assume)
            return shlex.join(["--assume", given + exclusion.condition])
        return shlex.join(word for name in exclusion.arguments for word in ("--keep", name))

    def planned(dtype: str) -> Plan:
        if (fmt := FORMATS[dtype]).is_quantized:
            raise InputError(
                f"--dtype casts the whole model, and PyTorch cannot run one in {dtype}. "
                "Have get_inputs() return such tensors: they keep their dtype."
            )
        name, (reach, snapshot) = request.name, copy_in(fmt)
        writable = inputs_named("may_overwrite", request.may_overwrite, reach, {}, "cotangents")
        side = reference_side(reach, found.ours, snapshot, effects)
        example = Example(
            name, side, found, request.gradients, seed, writable, may_cache_weights=True
        )
        example = replace(example, memo=memo.within(fmt.name))
        example = with_contract(example, request.keep, assume, {})

        def kernel_for(binding: Binding) -> Solution:
            recipe = replace(solution.recipe, dtype=fmt.numpy_name, binding=binding)
            return replace(solution, recipe=recipe)

        def command(case: str) -> str:
            words = str(request.problem), str(request.solution), "--case", case, "--dtype", dtype
            return shlex.join(["ampcheck", "compare", *words, *request.options])

        caller = Caller(command, spelled, request.effort)
        return plan(example, kernel_for, selection, fmt, gaps, caller)

    plans = list(map(planned, selection.dtypes or [FP32.name]))
    return plans, _notes(request, problem, found.pairs)


def assumption(expression: str | None, names: Sequence[str]) -> Any:
    """As a function of the inputs."""
    try:
        return expression and eval(f"lambda {', '.join(names)}: ({expression})", {"torch": torch})
    except SyntaxError as error:
        raise InputError(
            f"--assume takes a Python expression in {', '.join(names)}: {error.msg}"
        ) from None


def _require_pytorch(backends: Sequence[str]) -> None:
    for name in backends:
        try:
            fits = issubclass(backend_class(name), backend_class(TORCH_BACKEND))
        except Unavailable:
            continue  # its rows will say so
        if not fits:
            raise InputError(f"--backend {name} has no PyTorch tensors, which ModelNew takes")


def workers_of(selection: Selection) -> Iterator[tuple[Worker, str]]:
    """Each worker that runs the solution, with each place."""
    threads = usual_threads(True) if selection.threads is None else selection.threads
    for backend in selection.backends or [TORCH_BACKEND]:
        worker = worker_for(backend, threads, selection.timeout)
        yield from ((worker, place) for place in selection.places or ["cpu"])


def _inventory(solution: Solution, selection: Selection) -> Inventory | None:
    """None if the solution cannot be built. Its checks then meet the same trouble, and say so."""
    for worker, place in workers_of(selection):
        call = Call(place, solution.function, FP32.name, (), {}, kernel=solution)
        if not isinstance(found := worker.run(inventory, call), Verdict):
            return found
    return None


def _notes(request: Request, problem: Problem, pairs: Sequence[Pair]) -> list[str]:
    notes = []
    if problem.drops_out:
        notes.append("Model draws random numbers in training mode, so both ran in eval mode.")
    if differed := [f"{x.theirs} = {x.ours}" for x in pairs if x.differed]:
        notes.append(
            f"ModelNew started from other weights, and got Model's: {', '.join(differed)}."
        )
    if not request.gradients:
        notes.append("Only the forward pass was checked. --grad checks the gradients too.")
    return notes
