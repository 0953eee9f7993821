"""The part of a reproducer that compares, prints and exits."""

import math
import textwrap

import numpy as np

from ampcheck._explain.script.calls import Reproducer
from ampcheck._explain.script.tensors import variable
from ampcheck._explain.trial import RUNS_IF_VARYING, Trial
from ampcheck._formats import widen
from ampcheck._oracle.budgets import loose_bound
from ampcheck._places import device_at
from ampcheck._results import Reason, Status
from ampcheck._spec.schema import Limit


def comparison(reproducer: Reproducer, varies: bool) -> str:
    """The call, and its comparison."""
    trial, templates, call = reproducer.trial, reproducer.templates, reproducer.call()
    verdict, before, right = trial.verdict, "", "got == expected"
    if not verdict.measured:
        return f'{call}\nprint("The call returned.")'
    if verdict.reason == Reason.INPUT_MODIFIED:
        names = ", ".join(variable(n) for n in reproducer.arrays if not trial.call.may_change(n))
        state = f"str([{templates.readable.format('each')}.tolist() for each in [{names}]])"
        before, got, expected = f"before = {state}\n", state, "before"
    elif verdict.reason in (Reason.READ_OUTSIDE, Reason.FALSE_HINT, Reason.NEVER_ENDS):
        got, expected = "launches.fault and launches.fault.detail", "None"
    elif verdict.reason == Reason.WROTE_OUTSIDE:
        seen = "launches.fault and launches.fault.detail or " * bool(templates.launches)
        got, expected = seen + reproducer.written_outside, "0"
    elif verdict.reason == Reason.WRONG_DEVICE:
        where = "result.place" if templates.library == "paddle" else "result.device"
        got, expected = (
            f'"cpu" if "cpu" in str({where}).lower() else "cuda"',
            repr(device_at(trial.place)[:4]),
        )
    elif verdict.reason == Reason.WRONG_DTYPE:
        wanted = trial.result_format.dtype if trial.evidence.is_float else trial.expected.dtype
        got, expected = 'str(result.dtype).split(".")[-1].lower()', repr(wanted.name)
    elif verdict.worst is None:
        got, expected = "list(result.shape)", repr(list(trial.expected.shape))
    else:
        index = verdict.worst.index
        got = f"float(result{list(index) if index else ''})"
        expected, right = _expectation(trial, index)
    run = f"{before}{call}\n\ngot, expected = {got}, {expected}"
    if varies:
        steps = textwrap.indent(f"{run}\nif not {right}:\n    break", "    ")
        run = f"for _ in range({RUNS_IF_VARYING}):  # the result varies from run to run\n{steps}"
    return f'{run}\nprint("got", got, "expected", expected)\nsys.exit(0 if {right} else 1)'


def _expectation(trial: Trial, index: tuple[int, ...]) -> tuple[str, str]:
    """An element's right value, and the condition under which `got` is right."""
    value, fmt = float(trial.expected[index]), trial.result_format
    if not trial.evidence.is_float:
        return repr(value), "got == expected"
    fits = math.isfinite(nearest := float(fmt.nearest(value)))
    stored = nearest if fits else float(widen(fmt.round(value)))
    if math.isnan(value) or math.isnan(stored):
        return "nan", "got != got"
    if math.isinf(nearest) or (allowed := _allowed(trial, index)) is None:
        return repr(stored), "got == expected"
    return repr(value), f"abs(got - expected) <= {allowed!r}"


def _allowed(trial: Trial, index: tuple[int, ...]) -> float | None:
    """The error that a mended kernel may have: for a `fail`, as much as would be a `warn`."""
    assert trial.got is not None
    expected, fmt = trial.expected[index], trial.result_format
    tolerance = trial.check.case.tolerance(trial.format.name, trial.tensor)
    if isinstance(tolerance, Limit) and tolerance.noise is None:
        relative = (tolerance.ulp or 0) * fmt.ulp(expected) + (tolerance.rtol or 0) * abs(expected)
        return float(relative + (tolerance.atol or 0))
    is_formula = not trial.op.in_pytorch
    is_exact = is_formula and not trial.reference.tight[trial.tensor].error[index]
    if tolerance == "exact" or is_exact:
        return None
    gap, tight = abs(trial.got[index] - expected), float(trial.tight_budget[index])
    if gap <= tight:  # only the pool objects, so go half way to what one rounding would leave
        tight = float(gap + fmt.ulp(expected) / 2) / 2
    elif trial.verdict.status is Status.FAIL and is_formula and not trial.reference.approximate:
        loose = float(loose_bound(trial.reference, trial.tensor).error[index])
        if tight < loose < min(np.nan_to_num(gap, nan=np.inf), abs(expected) / 2):
            tight = loose
    rounded_up = (float(f"{tight * (1 + 5 / 10**digits):.{digits}g}") for digits in (3, 6))
    return next((each for each in rounded_up if not each >= gap), tight)
