"""What a reproducer holds a tensor to: the exact values, and a limit for a mended kernel."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.linalg import norm

from ampcheck._explain.trial import Trial
from ampcheck._formats import Array, Shape, widen

_GROSS = 4  # roundings: beyond this, and beyond the budgets, no kernel counts as mended


@dataclass(frozen=True)
class Expectation:
    values: Array
    indices: tuple[Shape, ...] | None  # of those values. None: they are the whole tensor
    allowed: float  # the L2 norm of the error
    error: float  # that the faulty kernel has

    def with_room(self, share: float) -> "Expectation":
        """With a limit of at least this share of the error."""
        return replace(self, allowed=max(self.allowed, share * self.error)) if share else self


@np.errstate(all="ignore")
def expectation_of(trial: Trial) -> Expectation:
    """Of the whole tensor if that shows the fault clearly, and else of its worst elements."""
    assert trial.got is not None
    worst, evidence, fmt = trial.worst_elements, trial.evidence, trial.result_format
    if not evidence.is_float:
        # Of tied indices, the judge has compared the values that they select.
        value, got = (x[worst[0].index] for x in (trial.expected, trial.got))
        return Expectation(np.array([value]), (worst[0].index,), 0, abs(float(got) - float(value)))
    if not math.isfinite(fmt.nearest(worst[0].expected)):
        stored = widen(fmt.round(np.array([worst[0].expected])))
        return Expectation(stored, (worst[0].index,), 0, math.nan)
    indices = tuple(x.index for x in worst if math.isfinite(fmt.nearest(x.expected)))
    some = _of(trial, indices)
    is_plain = evidence.is_whole and np.isfinite(fmt.nearest(trial.expected)).all()
    if not is_plain or (evidence.undecided is not None and evidence.undecided.any()):
        return some
    whole = _of(trial, None)
    # The worst of many sound elements are far off too, so they count only if they are far worse.
    is_local = whole.error < 2 * whole.allowed and not some.error <= 2 * norm(
        _at(trial.tight_budget, indices)
    )
    return some if is_local else whole


def _of(trial: Trial, indices: tuple[Shape, ...] | None) -> Expectation:
    """The limit lies between the kernel's error and a sound one's, and is never gross."""
    assert trial.got is not None
    got, exact, bound = (_at(x, indices) for x in (trial.got, trial.expected, trial.bound.error))
    fmt, facts = trial.result_format, trial.verdict.ranked[0].facts
    error, size, ulp = float(norm(got - exact)), float(norm(exact)), float(norm(fmt.ulp(exact)))
    budget = float(norm(bound)) + ulp / 2
    most = max(budget, _GROSS * trial.reference.precision.working.unit_roundoff * size)
    sound = budget if indices else max(facts.get("twin_rel_l2", 0) * size, ulp / 3)
    if sound >= error:
        sound = float(norm(fmt.nearest(exact) - exact))
    between = max(math.sqrt(sound * error), error / 16) if math.isfinite(error) else math.inf
    return Expectation(exact, indices, min(between, most), error)


def _at(x: Array, indices: tuple[Shape, ...] | None) -> Array:
    return x if indices is None else np.array([x[each] for each in indices])
