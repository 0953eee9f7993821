"""Experiments on the ends of a format's range."""

import numpy as np

from ampcheck._explain.trial import Observations, Trial
from ampcheck._formats import BF16, FP16
from ampcheck._results import Element, Reason


def flushes(finding: Trial) -> Observations:
    if finding.verdict.reason != Reason.FLUSHED:
        return
    # An overflowing divisor gives zeros too. Half as long, such a kernel returns subnormals.
    halves = (axis.cut(finding, 0, axis.length(finding) // 2) for axis in finding.axes)
    if _has_subnormals(finding) or not any(map(_has_subnormals, filter(None, halves))):
        yield "Every wrong element is right if subnormal inputs and results count as zero."


def _has_subnormals(trial: Trial) -> bool:
    return trial.got is not None and bool(trial.result_format.is_subnormal(trial.got).any())


def leaves_range(finding: Trial) -> Observations:
    worst, fmt = finding.worst, finding.result_format
    if finding.verdict.reason == Reason.OUT_OF_RANGE:
        yield "A step of the usual formula leaves the range even of fp32 on these values."
    if not np.isfinite(fmt.nearest(worst.expected)) and np.isfinite(worst.got):
        if abs(worst.got) == fmt.largest and not np.isnan(worst.expected):
            yield f"The result sticks at ±{fmt.largest:g} where it must overflow."
        return
    if FP16 in (finding.format, fmt) and not finding.shared_by_fp32:
        other = finding.in_format(BF16)
        if other.got is not None:
            better = [_recovers(finding, other, each) for each in finding.worst_elements]
            # A bug in the path for fp16 is gone in bf16 too, but shows on ordinary values.
            sound = not finding.arrays or finding.cut_to(16).ordinary.excess <= 8
            if better[0] and 2 * sum(better) > len(better) and sound:
                yield (
                    f"bf16 has fewer digits but more range, and does better: "
                    f"{other.got[worst.index]:.6g} where fp16 gives {worst.got:.6g}."
                )
        elif worst.got == 0:
            yield from _cured_by_scaling(finding)
    if not np.isfinite(worst.got):
        yield from _cured_by_scaling(finding)


def _recovers(finding: Trial, other: Trial, element: Element) -> bool:
    before, after = finding.relative_error(element), other.relative_error(element)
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


def vanishes_in_fp32(finding: Trial) -> Observations:
    if finding.shared_by_fp32 and finding.worst.got == 0:
        yield from _cured_by_scaling(finding)


def _cured_by_scaling(finding: Trial) -> Observations:
    """Evidence that a power of two cures it, which changes ranges and hardly any digits."""
    worst, fmt = finding.worst, finding.result_format
    if not np.isfinite(worst.expected):
        return
    for power in (sign * size for size in (1, 2, 4, 8, 16, 32, 64, 100) for sign in (-1, 1)):
        trial = finding.scaled(2.0**power)
        representable = fmt.smallest_normal <= abs(trial.expected[worst.index]) < np.inf
        if representable and trial.relative_error(worst) <= 8 * fmt.unit_roundoff:
            yield (
                f"The worst element is {worst.got:g}, and comes right when the inputs are "
                f"multiplied by 2^{power}."
            )
