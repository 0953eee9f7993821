"""Judges a solution at the sizes that its problem is given, and has the results say which."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ampcheck._audit.run import gather
from ampcheck._compare.cases import EXAMPLE
from ampcheck._compare.kernelbench.plan import Request
from ampcheck._compare.kernelbench.settling import Settled, Settler, Trial
from ampcheck._compare.kernelbench.sizing import Sizer, Sizes
from ampcheck._compare.plan import Plan
from ampcheck._errors import BrokenProblem, BrokenSpec, InputError, UnrelatedWeights
from ampcheck._formats import FP32
from ampcheck._results import Reason, Result, Run, Verdict
from ampcheck._results.review import Exit, Outcome
from ampcheck._tensors import OUT
from ampcheck._worker import own_workers


class Judged(NamedTuple):
    run: Run
    plans: Sequence[Plan]
    notes: Sequence[str]
    trouble: Outcome | None  # what cut it short


Attempt = Trial[Judged | InputError]


class _Interrupted(Exception):
    """The trial that Ctrl-C cut short."""


def at_its_sizes(request: Request, sizer: Sizer, judge: Callable[[Request], Judged]) -> Judged:
    loaded: list[Sizes] = []

    def tried(sizes: Sizes, cases: Sequence[str] | None) -> Attempt:
        sized = replace(
            request,
            problem=sizes.of_problem(request.problem),
            solution=sizes.of_solution(request.solution),
            selection=replace(request.selection, cases=cases or request.selection.cases),
        )
        found = _attempt(sizes, lambda: judge(sized))
        if found.refusal and loaded:  # a file that defines an op may not run twice in a process
            with own_workers():
                return _attempt(sizes, lambda: judge(sized))
        loaded.extend([sizes] * (not found.refusal))
        return found

    try:
        settled = Settler(sizer, request.solution, request.selection, tried).settled()
    except _Interrupted as cut:
        settled = Settled(cut.args[0])
    return _with_sizes(_unchecked(request, settled) if settled.doubt else _as_is(settled), settled)


def _attempt(sizes: Sizes, judge: Callable[[], Judged]) -> Attempt:
    try:
        found = judge()
    except InputError as error:
        is_broken = isinstance(error, BrokenSpec) and not isinstance(error, BrokenProblem)
        if is_broken or isinstance(error, UnrelatedWeights):
            return Trial(sizes, error, refusal=str(error))
        return Trial(sizes, error, has_reference=False)
    if found.trouble and found.trouble.code is Exit.INTERRUPTED:
        raise _Interrupted(Trial(sizes, found))
    return Trial(sizes, found, found.run.results, found.trouble.message if found.trouble else None)


def _as_is(settled: Settled[Judged | InputError]) -> Judged:
    found, sizes = settled.trial.whole, settled.trial.sizes
    if isinstance(found, InputError):
        raise type(found)(f"{found}\nThat was at {sizes}.") if sizes.changed else found
    is_measured = any(row.verdict.measured for row in found.run.results)
    return found._replace(notes=found.notes if is_measured else [])


def _unchecked(request: Request, settled: Settled[Judged | InputError]) -> Judged:
    """The rows at other sizes are left out, since they neither convict nor acquit."""
    found, chosen = settled.trial.whole, request.selection
    run = gather(chosen, []) if isinstance(found, InputError) else found.run
    verdict = Verdict.of(Reason.STATED_SIZE_ONLY, why=settled.doubt)
    targets = chosen.backends, chosen.places or ["cpu"], chosen.dtypes or [FP32.name]
    rows = [Result(request.name, EXAMPLE, *x, OUT, verdict) for x in itertools.product(*targets)]
    return Judged(Run(run.environment | {"notes": list[str]()}, rows), [], [], None)


def _with_sizes(found: Judged, settled: Settled[Any]) -> Judged:
    sizes, said = settled.trial.sizes, [settled.note] if settled.note else []
    if sizes.changed and not settled.doubt:
        shapes = (f"{name} is {list(shape)}" for name, shape in sizes.survey.inputs.items())
        head = f"The problem is too large as stated, so this was judged at {sizes}"
        said.insert(0, f"{head}: {', '.join(shapes)}.")
    about = {
        "judged": sizes.by_name,
        "stated": {str(size): size.stated for size, _ in sizes.changed},
        "inputs": {name: list(shape) for name, shape in sizes.survey.inputs.items()},
    }
    environment = found.run.environment
    environment = environment | {"sizes": about, "notes": [*said, *environment["notes"]]}
    rows = [replace(row, sizes=sizes.by_name or None) for row in found.run.results]
    run = replace(found.run, environment=environment, results=rows)
    return found._replace(run=run, notes=[*said, *found.notes])
