"""From a problem and a solution to checks."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ampcheck._audit.plan import Check, matches
from ampcheck._audit.selection import Selection
from ampcheck._backends.registry import TORCH_BACKEND, backend_class
from ampcheck._compare.cases import CASES, Example, no_such_case
from ampcheck._compare.kernelbench.pairing import Pair, Weight, pair_up, weights_of
from ampcheck._compare.kernelbench.problem import Problem
from ampcheck._compare.kernelbench.solution import Recipe, Solution, initial_weights
from ampcheck._compare.kernelbench.source import Source, require_defined
from ampcheck._errors import InputError, unknown
from ampcheck._formats import FORMATS, FP32
from ampcheck._machine import usual_threads
from ampcheck._results import Reason, Result, Verdict
from ampcheck._spec.cases import Spec
from ampcheck._usercode import LiveCode
from ampcheck._worker.client import worker_for
from ampcheck._worker.messages import Call
from ampcheck.backend import Unavailable

_DTYPES = ("fp16", "bf16")
_PLACES = ("cpu",)


@dataclass(frozen=True)
class Request:
    problem: Source
    solution: Source
    selection: Selection
    gradients: bool
    options: Sequence[str]  # of the command line, without --case and --dtype


@dataclass(frozen=True)
class Plan:
    checks: list[Check]
    unpaired: list[str]  # the reference's weights that the solution has no place for
    notes: list[str]  # on how the models were run

    def gaps(self, results: Sequence[Result]) -> list[Result]:
        """A row for each unpaired weight, beside the first that was measured."""
        detail = (
            "ModelNew has no parameter or buffer with the name, the values or the position of "
            f"{', '.join(self.unpaired)}, so it was not given the reference's. Use the same names."
        )
        verdict = Verdict.of(Reason.NO_COUNTERPART, detail)
        measured = [result for result in results if result.verdict.measured]
        return [
            dataclasses.replace(first, tensor=f"weight:{name}", verdict=verdict)
            for first in measured[:1]
            for name in self.unpaired
        ]


def plan(request: Request) -> Plan:
    selection = request.selection
    require_defined(request.problem.settings, [request.problem, request.solution])
    _require_pytorch(selection.backends)
    names = _case_names(selection.cases)
    problem = Problem.load(request.problem, selection.seed, selection.max_elements)
    solution = Solution(
        request.solution, selection.seed, Recipe(problem.outline, problem.drops_out)
    )
    counters = problem.counters()
    ours = [x for x in weights_of(problem.flat(FP32).state) if x.name not in counters]
    theirs = _initial_weights(solution, selection)
    pairs = {pair.ours: pair for pair in pair_up(ours, theirs)}
    unpaired = [x for x in ours if x.name not in pairs]
    given: dict[str, Pair | None] = {x.name: pairs[x.name] for x in ours if x.name in pairs}
    taken = {pair.theirs for pair in pairs.values()}
    if not any(x.name not in taken and x.values.dtype.kind == "f" for x in theirs):
        # The solution has nothing that could stand for them, so they are varied like the rest.
        given |= {x.name: None for x in unpaired if x.is_parameter}
    checks = [
        check
        for dtype in selection.dtypes or _DTYPES
        for check in _checks(request, problem, solution, dtype, given, names)
    ]
    if not checks:
        raise InputError(no_such_case(names[0]))
    return Plan(checks, [x.name for x in unpaired], _notes(request, problem, pairs, checks))


def _checks(
    request: Request,
    problem: Problem,
    solution: Solution,
    dtype: str,
    given: dict[str, Pair | None],
    names: Sequence[str],
) -> list[Check]:
    fmt, seed = FORMATS[dtype], request.selection.seed
    if fmt.is_quantized:
        raise InputError(
            f"--dtype casts the whole model, and PyTorch cannot run one in {dtype}. "
            "Have get_inputs() return such tensors: they keep their dtype."
        )
    flat = problem.flat(fmt)
    inputs, state = flat.arguments.tensors, {name: flat.state[name] for name in given}
    if not inputs and not state:
        raise InputError(f"{request.problem}: get_inputs() returns no tensor")
    floats = [name for name, x in inputs.items() if x.is_floating_point() and x.itemsize > 1]
    trained = floats + [name for name, x in state.items() if x.requires_grad and given[name]]
    reference = LiveCode(
        flat.taking({name: name for name in inputs | state}), problem.model.forward
    )
    example = Example(reference.given, inputs, state, trained * request.gradients, seed, state)
    op = example.op(re.sub(r"\W", "_", request.problem.path.stem), "cpu")
    recipe = dataclasses.replace(solution.recipe, dtype=fmt.numpy_name, weights=(*given.values(),))
    kernel = dataclasses.replace(solution, recipe=recipe)

    def command(case: str) -> str:
        files = str(request.problem), str(request.solution)
        chosen = "--case", case, "--dtype", dtype
        return shlex.join(["ampcheck", "compare", *files, *chosen, *request.options])

    cases, path = example.cases(op, names), request.problem.path
    spec = Spec(path, op.name, [dtype], list(_PLACES), cases, reference, kernel, None, command)
    return [Check(request.selection, spec, case, fmt, kernel, None) for case in cases]


def _case_names(patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(matches(name, name, [pattern]) for name in CASES):
            raise InputError(unknown("case", pattern, CASES))
    return [name for name in CASES if matches(name, name, patterns)]


def _require_pytorch(backends: Sequence[str]) -> None:
    for name in backends:
        try:
            fits = issubclass(backend_class(name), backend_class(TORCH_BACKEND))
        except Unavailable:
            continue  # its rows will say so
        if not fits:
            raise InputError(f"--backend {name} has no PyTorch tensors, which ModelNew takes")


def _initial_weights(solution: Solution, selection: Selection) -> list[Weight]:
    """Empty if the solution cannot be built. Its checks then meet the same trouble, and say so."""
    threads = usual_threads(True) if selection.threads is None else selection.threads
    for backend in selection.backends or [TORCH_BACKEND]:
        worker = worker_for(backend, threads, selection.timeout)
        for place in selection.places or _PLACES:
            call = Call(place, solution.function, FP32.name, (), {}, kernel=solution)
            if not isinstance(found := worker.run(initial_weights, call), Verdict):
                return found
    return []


def _notes(
    request: Request, problem: Problem, pairs: dict[str, Pair], checks: Sequence[Check]
) -> list[str]:
    notes = []
    if problem.drops_out:
        notes.append("Model draws random numbers in training mode, so both ran in eval mode.")
    if differed := [f"{x.theirs} = {x.ours}" for x in pairs.values() if x.differed]:
        notes.append(
            f"ModelNew started from other weights, and got Model's: {', '.join(differed)}."
        )
    if not request.selection.cases and not any(check.case.made_up for check in checks):
        notes.append(
            "No input looks like arbitrary data, so only the problem's own values were tried."
        )
    if not request.gradients:
        notes.append("Only the forward pass was checked. --grad checks the gradients too.")
    return notes
