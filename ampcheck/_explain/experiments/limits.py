"""Experiments on the ends of a format's range."""

import numpy as np

from ampcheck._explain.shared_runs import (
    SharedRuns,
    excess,
    relative_error,
    scaled,
    with_ordinary_values,
)
from ampcheck._explain.trial import Trial
from ampcheck._formats import BF16, FP16
from ampcheck._results import Element
from ampcheck._results.reasons import Reason


def flushes(runs: SharedRuns) -> str | None:
    finding = runs.finding
    if finding.verdict.reason != Reason.FLUSHED:
        return None
    # An overflowing divisor gives zeros too. Half as long, such a kernel returns subnormals.
    for axis in runs.axes:
        half = axis.cut(finding, 0, axis.length(finding) // 2)
        if half and half.got is not None and finding.got is not None:
            subnormal = finding.result_format.is_subnormal
            if subnormal(half.got).any() and not subnormal(finding.got).any():
                return None
    return "Every wrong element is right if subnormal inputs and results count as zero."


def leaves_range(runs: SharedRuns) -> str | None:
    finding, worst = runs.finding, runs.worst_elements[0]
    if finding.verdict.reason == Reason.OUT_OF_RANGE:
        return "A step of the usual formula leaves the range even of fp32 on these values."
    if not np.isfinite(finding.result_format.nearest(worst.expected)) and np.isfinite(worst.got):
        largest = finding.result_format.largest
        saturates = abs(worst.got) == largest and not np.isnan(worst.expected)
        return f"The result sticks at ±{largest:g} where it must overflow." if saturates else None
    if FP16 in (finding.format, finding.result_format) and not runs.shared_by_fp32:
        other = finding.in_format(BF16)
        if other.got is not None:
            better = [_recovers(finding, other, each) for each in runs.worst_elements]
            # A bug in the path for fp16 is gone in bf16 too, but shows on ordinary values.
            sound = not finding.arrays or excess(with_ordinary_values(runs.cut_to(16))) <= 8
            if better[0] and 2 * sum(better) > len(better) and sound:
                return (
                    f"bf16 has fewer digits but more range, and does better: "
                    f"{other.got[worst.index]:.6g} where fp16 gives {worst.got:.6g}."
                )
        elif worst.got == 0:
            return _cured_by_scaling(finding, worst)
    return None if np.isfinite(worst.got) else _cured_by_scaling(finding, worst)


def _recovers(finding: Trial, other: Trial, element: Element) -> bool:
    before, after = relative_error(finding, element), relative_error(other, element)
    assert other.got is not None
    if not np.isfinite(element.got):
        return bool(np.isfinite(other.got[element.index]) or after == 0)
    gap = abs(element.got - element.expected)
    # Rounding the inputs to bf16 may make another, easier problem of them.
    alike = abs(other.expected[element.index] - element.expected) <= gap / 4
    # Where the right result is 0 in fp16, no loss of range can make more of it.
    alike &= bool(FP16.nearest(element.expected))
    gross = before > 4 * BF16.unit_roundoff and gap > 2 * FP16.ulp(element.expected)
    return bool(alike and gross and after < before / 4)


def vanishes_in_fp32(runs: SharedRuns) -> str | None:
    worst = runs.worst_elements[0]
    return (
        _cured_by_scaling(runs.finding, worst) if runs.shared_by_fp32 and worst.got == 0 else None
    )


def _cured_by_scaling(finding: Trial, worst: Element) -> str | None:
    """Evidence that a power of two cures it, which changes ranges and hardly any digits."""
    if not np.isfinite(worst.expected):
        return None
    for power in (sign * size for size in (1, 2, 4, 8, 16, 32, 64, 100) for sign in (-1, 1)):
        trial = scaled(finding, 2.0**power)
        expected = trial.expected[worst.index]
        representable = trial.result_format.smallest_normal <= abs(expected) < np.inf
        if representable and relative_error(trial, worst) <= 8 * trial.result_format.unit_roundoff:
            return (
                f"The worst element is {worst.got:g}, and comes right when the inputs are "
                f"multiplied by 2^{power}."
            )
    return None
