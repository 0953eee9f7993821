"""Experiments on faults that no format is to blame for."""

from ampcheck._explain.trial import Observations, Trial
from ampcheck._oracle.twins import sound_twins
from ampcheck._results import Status


def errs_on_ordinary_values(finding: Trial) -> Observations:
    trial = finding.wide.ordinary
    if not finding.shared_by_fp32 or trial.got is None:
        return
    error, allowed = trial.error_norm(), trial.error_norm(trial.expected + trial.tight_budget)
    verdict, gain = trial.verdict, trial.verdict.gain or 0
    if verdict.status is Status.FAIL:  # over a long sum, the budgets are far too wide
        allowed = min(allowed, max(trial.twin_errors(sound_twins), default=allowed))
    is_uniform = (verdict.judged or 0) > 1 and 0.99 * (verdict.rel_l2 or 0) < abs(gain) < 0.995
    if error > 2 * allowed:
        yield (
            f"In fp32, on ordinary values of these shapes, the relative error is {error:.2g}. "
            f"Rounding explains {allowed:.2g}."
        ) + f" The result is the right one times {1 + gain:.6g}." * is_uniform


def errs_in_fp32(finding: Trial) -> Observations:
    found, wide = finding.verdict, finding.in_fp32
    if wide is None or not finding.shared_by_fp32 or wide.reason != found.reason:
        return
    if found.status is Status.WARN:  # an error that some rounding could have made
        return
    if found.worst and wide.worst:
        yield (
            f"The fault is the same in fp32, which gives {wide.worst.got:.6g} for "
            f"{wide.worst.expected:.6g}, and no experiment ties it to range or rounding."
        )
    yield f"In fp32 the verdict is the same: {found.status}, {found.reason}."
