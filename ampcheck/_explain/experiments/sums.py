"""Experiments on how a kernel accumulates."""

import itertools

import numpy as np

from ampcheck._explain.trial import Observations, Trial
from ampcheck._formats import FP16, FP32
from ampcheck._results.reasons import Reason

_NO_OVERFLOW = 8192  # terms of order 1, and their count, fit fp16


def sums_in_turn(finding: Trial) -> Observations:
    if finding.verdict.reason == Reason.SEQUENTIAL and finding.shared_by_fp32:
        yield (
            "The error is there in fp32 too, and is no more than one fp32 accumulator drifts here."
        )


def accumulates(finding: Trial) -> Observations:
    # A kernel may well have a narrow accumulator that is not to blame for a NaN, made or lost.
    if not (finding.shared_by_fp32 or np.isnan([finding.worst.got, finding.worst.expected]).any()):
        yield from _growing_errors(finding)
        yield from _order_effects(finding)


def _growing_errors(finding: Trial) -> Observations:
    """Evidence that the error grows with an axis, as only sums that stall in 16 bits do."""
    whole = finding.cut_to(_NO_OVERFLOW) if finding.format is FP16 else finding
    long = whole.draws(positive=True)
    error, ratio = _mean_error(long), _mean_excess(long)
    if not ratio >= 3 or _mean_error([t.in_format(FP32) for t in long]) > error / 16:
        return
    for axis in (axis for axis in finding.axes if axis.length(whole) > 8):
        # Odd and even lengths and several places, since a tail's bug or luck may spare one.
        cuts = (axis.cut(t, *span) for t in long for span in ((0, 2), (2, 5), (5, 7)))
        short = [each for each in cuts if each]
        if short and _mean_excess(short) <= max(ratio / 8, min(ratio / 3, 1.5)):
            yield (
                f"On values near 1, the relative error grows along {axis}: "
                f"{_mean_error(short):.2g} at lengths 2 and 3, and {error:.2g} at "
                f"{axis.length(whole):,}. That is {ratio:,.0f} times the error of rounding each "
                "step but summing in fp32."
            )


def _mean_error(trials: list[Trial]) -> float:
    return float(np.mean([trial.error_norm() for trial in trials]))


def _mean_excess(trials: list[Trial]) -> float:
    return float(np.mean([trial.excess for trial in trials]))


def _order_effects(finding: Trial) -> Observations:
    """Evidence that the terms' order matters, as it does only if partial sums are rounded."""
    # A dropped or doubled term depends on the order too, but is a gross error in a short sum.
    if not finding.cured_by_fp32 or finding.varies or _mean_excess(finding.cut_to(3).draws()) > 8:
        return
    trials = {"the case's": finding, "ordinary": finding.ordinary}
    for (values, trial), axis, seed in itertools.product(trials.items(), finding.axes, range(3)):
        moved = axis.take(trial, np.random.default_rng(seed).permutation(axis.length(trial)))
        if trial.got is None or moved.got is None:
            continue
        if not np.allclose(moved.expected, trial.expected, 1e-9, 0):  # the axis is not summed
            continue
        finite = np.isfinite([trial.result_format.nearest(trial.expected), trial.got, moved.got])
        apart = finite.all(axis=0) & (np.abs(moved.got - trial.got) > 3 * trial.tight_budget)
        if apart.any():
            yield (
                f"On {values} values, the result depends on the order along {axis} more than "
                f"fp32 sums can: {trial.got[apart][0]:.6g} becomes {moved.got[apart][0]:.6g}."
            )
