"""Experiments on how a kernel accumulates."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ampcheck._explain.shared_runs import SharedRuns, draws, error_norm, excess, tight_budget
from ampcheck._explain.trial import Trial
from ampcheck._formats import FP16, FP32
from ampcheck._results.reasons import Reason

_NO_OVERFLOW = 8192  # terms of order 1, and their count, fit fp16


def sums_in_turn(runs: SharedRuns) -> str | None:
    if runs.finding.verdict.reason != Reason.SEQUENTIAL or not runs.shared_by_fp32:
        return None
    return "The error is there in fp32 too, and is no more than one fp32 accumulator drifts here."


def accumulates(runs: SharedRuns) -> str | None:
    # A kernel may well have a narrow accumulator that is not to blame for a NaN, made or lost.
    worst = runs.worst_elements[0]
    if runs.shared_by_fp32 or np.isnan([worst.got, worst.expected]).any():
        return None
    return next(_growing_errors(runs), None) or next(_order_effects(runs), None)


def _growing_errors(runs: SharedRuns) -> Iterator[str]:
    """Evidence that the error grows with an axis, as only sums that stall in 16 bits do."""
    whole = runs.cut_to(_NO_OVERFLOW) if runs.finding.format is FP16 else runs.finding
    long = draws(whole, positive=True)
    error, ratio = _typical(error_norm, long), _typical(excess, long)
    if not ratio >= 3 or _typical(error_norm, [t.in_format(FP32) for t in long]) > error / 16:
        return
    for axis in (axis for axis in runs.axes if axis.length(whole) > 8):
        # Odd and even lengths and several places, since a tail's bug or luck may spare one.
        cuts = (axis.cut(t, *span) for t in long for span in ((0, 2), (2, 5), (5, 7)))
        short = [each for each in cuts if each]
        if short and _typical(excess, short) <= max(ratio / 8, min(ratio / 3, 1.5)):
            yield (
                f"On values near 1, the relative error grows along {axis}: "
                f"{_typical(error_norm, short):.2g} at lengths 2 and 3, and {error:.2g} at "
                f"{axis.length(whole):,}. That is {ratio:,.0f} times the error of rounding each "
                "step but summing in fp32."
            )


def _typical(measure: Callable[[Trial], float], trials: Sequence[Trial]) -> float:
    return float(np.mean(list(map(measure, trials))))


def _order_effects(runs: SharedRuns) -> Iterator[str]:
    """Evidence that the terms' order matters, as it does only if partial sums are rounded."""
    # A dropped or doubled term depends on the order too, but is a gross error in a short sum.
    if not runs.cured_by_fp32 or runs.varies or _typical(excess, draws(runs.cut_to(3))) > 8:
        return
    for trial, values in ((runs.finding, "the case's"), (runs.ordinary, "ordinary")):
        if trial.got is None:
            continue
        for axis, seed in itertools.product(runs.axes, range(3)):
            moved = axis.shuffled(trial, seed)
            unchanged = np.isclose(moved.expected, trial.expected, 1e-9, 0)
            if moved.got is None or not unchanged.all():
                continue
            finite = np.isfinite(trial.result_format.nearest(trial.expected))
            finite &= np.isfinite(trial.got) & np.isfinite(moved.got)
            if (apart := finite & (np.abs(moved.got - trial.got) > 3 * tight_budget(trial))).any():
                yield (
                    f"On {values} values, the result depends on the order along {axis} more than "
                    f"fp32 sums can: {trial.got[apart][0]:.6g} becomes {moved.got[apart][0]:.6g}."
                )
