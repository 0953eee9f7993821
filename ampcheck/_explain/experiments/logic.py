"""Experiments on faults that no format is to blame for."""

from ampcheck._explain.shared_runs import SharedRuns, error_norm, tight_budget, twin_errors
from ampcheck._oracle.twins import sound_twins
from ampcheck._results import Status, Verdict


def errs_on_ordinary_values(runs: SharedRuns) -> str | None:
    ordinary = runs.ordinary_fp32
    if not runs.shared_by_fp32 or ordinary.got is None:
        return None
    error, allowed = (
        error_norm(ordinary),
        error_norm(ordinary, ordinary.expected + tight_budget(ordinary)),
    )
    if ordinary.verdict.status is Status.FAIL:  # over a long sum, the budgets are far too wide
        allowed = min(allowed, max(twin_errors(ordinary, sound_twins), default=allowed))
    if not error > 2 * allowed:
        return None
    return (
        f"In fp32, on ordinary values of these shapes, the relative error is {error:.2g}. "
        f"Rounding explains {allowed:.2g}."
    ) + _one_factor(ordinary.verdict)


def _one_factor(verdict: Verdict) -> str:
    gain = verdict.gain or 0
    is_uniform = (verdict.judged or 0) > 1 and 0.99 * (verdict.rel_l2 or 0) < abs(gain) < 0.995
    return f" The result is the right one times {1 + gain:.6g}." * is_uniform


def errs_in_fp32(runs: SharedRuns) -> str | None:
    found, wide = runs.finding.verdict, runs.in_fp32
    if wide is None or not runs.shared_by_fp32 or wide.reason != found.reason:
        return None
    if found.status is Status.WARN:  # an error that some rounding could have made
        return None
    if not (found.worst and wide.worst):
        return f"In fp32 the verdict is the same: {found.status}, {found.reason}."
    return (
        f"The fault is the same in fp32, which gives {wide.worst.got:.6g} for "
        f"{wide.worst.expected:.6g}, and no experiment ties it to range or rounding."
    )
