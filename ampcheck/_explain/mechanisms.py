"""Experiments that vary length, dtype and scale, to see how the error comes about."""

import itertools
from collections.abc import Iterator

import numpy as np

from ampcheck._explain.lab import (
    Lab,
    error_norm,
    excess,
    relative_error,
    scaled,
    tamed,
    tight_budget,
)
from ampcheck._explain.trial import Trial
from ampcheck._formats import BF16, FP16, FP32, Array, format_of, widen
from ampcheck._judge import excuses
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Float32
from ampcheck._results import Element
from ampcheck._tensors import is_gradient

_NO_OVERFLOW = 8192  # terms of order 1, and their count, fit fp16
_DIGITS_LOST = 16  # ULPs


def flushes(lab: Lab) -> str | None:
    finding = lab.finding
    if finding.verdict.reason != excuses.FLUSHED.reason:
        return None
    # An overflowing divisor gives zeros too. Half as long, such a kernel returns subnormals.
    for axis in lab.axes:
        half = axis.cut(finding, 0, axis.length(finding) // 2)
        if half and half.got is not None and finding.got is not None:
            subnormal = finding.result_format.is_subnormal
            if subnormal(half.got).any() and not subnormal(finding.got).any():
                return None
    return "Every wrong element is right if subnormal inputs and results count as zero."


def rounds_scalars(lab: Lab) -> str | None:
    if lab.finding.verdict.reason != excuses.SCALAR_ROUNDED.reason:
        return None
    return f"Every element is right if the Python scalars are rounded to {lab.finding.format.name}."


def sums_in_turn(lab: Lab) -> str | None:
    if lab.finding.verdict.reason != excuses.SEQUENTIAL.reason or not lab.shared_by_fp32:
        return None
    return "The error is there in fp32 too, and is no more than one fp32 accumulator drifts here."


def accumulates(lab: Lab) -> str | None:
    if lab.shared_by_fp32 and not lab.finding.verdict.varies:
        return None
    return next(_growing_errors(lab), None) or next(_order_effects(lab), None)


def _growing_errors(lab: Lab) -> Iterator[str]:
    """Sums of positive terms stall in 16 bits, and nothing else gets worse with their length."""
    long = tamed(lab.cut_to(_NO_OVERFLOW) if lab.finding.format is FP16 else lab.finding, True)
    if not (ratio := excess(long)) >= 3 or error_norm(long.in_format(FP32)) > error_norm(long) / 16:
        return
    for axis in lab.axes:
        short = axis.cut(long, 0, 2)
        if short and axis.length(long) > 8 and excess(short) <= max(ratio / 8, 1):
            yield (
                f"On values near 1, the relative error grows along {axis}: "
                f"{error_norm(short):.2g} at length 2 and {error_norm(long):.2g} at "
                f"{axis.length(long):,}. That is {ratio:,.0f} times the error of rounding each "
                "step but summing in fp32."
            )


def _order_effects(lab: Lab) -> Iterator[str]:
    """Rounding each term is blind to their order. Rounding partial sums is not."""
    if not lab.cured_by_fp32:
        return
    for trial, values in ((lab.finding, "the case's"), (lab.tame, "ordinary")):
        if trial.got is None or not excess(lab.tame) < 64:
            continue
        for axis, seed in itertools.product(lab.axes, range(3)):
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


def truncates(lab: Lab) -> str | None:
    finding, fmt = lab.finding, lab.finding.result_format
    assert finding.got is not None
    wrong = lab.wrong & (np.abs(finding.expected) <= fmt.largest)
    ulps = fmt.ulp(finding.expected[wrong])
    cut_off = finding.got[wrong] == np.trunc(finding.expected[wrong] / ulps) * ulps
    if not wrong.any() or lab.shared_by_fp32 or cut_off.mean() < 0.9:
        return None
    # A few elements may all have been rounded toward zero by chance.
    if _rounds_away(finding) or _rounds_away(lab.tame):
        return None
    return (
        f"Of {wrong.sum():,} wrong elements, {cut_off.sum():,} are the right value cut off toward "
        "zero. No element is rounded away from zero."
    )


def _rounds_away(trial: Trial) -> bool:
    if trial.got is None:
        return False
    size = np.abs(trial.expected) + trial.reference.tight[trial.tensor].error
    return bool(((np.abs(trial.got) > size) & (size <= trial.result_format.largest)).any())


def leaves_range(lab: Lab) -> str | None:
    finding, worst = lab.finding, lab.culprits[0]
    if finding.verdict.reason == excuses.OVERFLOW.reason:
        return "A step of the usual formula overflows on these values even in fp32."
    if not np.isfinite(worst.expected) and np.isfinite(worst.got):
        largest = finding.result_format.largest
        saturates = abs(worst.got) == largest and not np.isnan(worst.expected)
        return f"The result sticks at ±{largest:g} where it must overflow." if saturates else None
    if finding.result_format is FP16 and not lab.shared_by_fp32:
        other = finding.in_format(BF16)
        if other.got is not None:
            better = [_recovers(finding, other, each) for each in lab.culprits]
            # A bug in the path for fp16 is gone in bf16 too, but shows on ordinary values.
            sound = not finding.arrays or excess(tamed(lab.cut_to(16))) <= 8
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
    gross = before > 4 * BF16.unit_roundoff and gap > 2 * FP16.ulp(element.expected)
    return bool(alike and gross and after < before / 4)


def vanishes_in_fp32(lab: Lab) -> str | None:
    worst = lab.culprits[0]
    return _cured_by_scaling(lab.finding, worst) if lab.shared_by_fp32 and worst.got == 0 else None


def _cured_by_scaling(finding: Trial, worst: Element) -> str | None:
    """Powers of two change the range of every intermediate, and the digits of few."""
    if not np.isfinite(worst.expected):
        return None
    for power in (sign * size for size in (1, 2, 4, 8, 16, 32, 64, 100) for sign in (-1, 1)):
        trial = scaled(finding, 2.0**power)
        expected = trial.expected[worst.index]
        sighted = trial.result_format.smallest_normal <= abs(expected) < np.inf
        if sighted and relative_error(trial, worst) <= 8 * trial.result_format.unit_roundoff:
            return (
                f"The worst element is {worst.got:g}, and comes right when the inputs are "
                f"multiplied by 2^{power}."
            )
    return None


def reads_rounded_output(lab: Lab) -> str | None:
    """Replays each customary backward in fp32, on the output as the kernel stored it."""
    finding = lab.finding
    if not is_gradient(finding.tensor) or finding.reference.approximate or lab.shared_by_fp32:
        return None
    assert finding.got is not None
    stored, reference = finding.but(tensor="out").got, finding.reference
    if stored is None:
        stored = reference.format_of("out").nearest(reference.tight["out"].value)
    wrong = lab.wrong & np.isfinite(finding.got)
    for variant in (Variant(), *reference.op.variants):
        run = reference.evaluation(Float32(), variant)
        if not run.outputs["out"].flags.writeable:
            continue
        run.outputs["out"][...] = stored
        replay = widen(run.gradients(reference.cotangent.astype(np.float32))[finding.tensor])
        gap, error = (np.abs(finding.got - each)[wrong] for each in (replay, finding.expected))
        matches = gap <= np.maximum(error / 4, finding.result_format.ulp(replay)[wrong] / 2)
        worst = np.abs(replay - finding.got) <= np.abs(finding.expected - finding.got) / 2
        if wrong.any() and matches.mean() >= 0.75 and worst[lab.culprits[0].index]:
            return (
                f"A backward in fp32 that reads the output as stored in {finding.format.name} "
                f"makes the same error in {matches.sum():,} of the {wrong.sum():,} wrong elements."
            )
    return None


def errs_on_ordinary_values(lab: Lab) -> str | None:
    tame = lab.tame_wide
    if not lab.shared_by_fp32 or tame.got is None:
        return None
    error, allowed = error_norm(tame), error_norm(tame, tame.expected + tight_budget(tame))
    if not error > 2 * allowed:
        return None
    return (
        f"In fp32, on ordinary values of these shapes, the relative error is {error:.2g}. "
        f"Rounding explains {allowed:.2g}."
    )


def cancels_in_fp32(lab: Lab) -> str | None:
    """A wrong formula has a smooth error. What is left of a cancellation is rounding noise."""
    wide = lab.wide
    if not lab.shared_by_fp32 or wide.got is None or not np.isfinite(lab.culprits[0].got):
        return None
    errors = np.where(lab.wrong, wide.got - wide.expected, 0)
    at = np.unravel_index(
        np.argmax(np.abs(np.nan_to_num(errors, posinf=0, neginf=0))), errors.shape
    )
    nudged = (scaled(wide, 1 + step / 97) for step in range(-6, 7))
    seen = np.array([(t.got - t.expected)[at] for t in nudged if t.got is not None])
    seen, size = seen[np.isfinite(seen)], abs(errors[at])
    if not ((seen > size / 8).any() and (seen < -size / 8).any()):
        return None
    return (
        f"In fp32 too, the result has lost its digits: as the inputs move by a few percent, the "
        f"error of an element near {wide.expected[at]:.3g} jumps about between {seen.min():.2g} "
        f"and {seen.max():.2g}."
    )


def _rounds_only(lab: Lab) -> bool:
    """A bug in a path for 16 bits is gone in fp32 as well, but shows on ordinary values."""
    return lab.cured_by_fp32 and np.isfinite(lab.culprits[0].expected) and excess(lab.tame) <= 8


def cancels(lab: Lab) -> str | None:
    finding, fmt = lab.finding, lab.finding.result_format
    assert finding.got is not None
    gap, worst = np.abs(finding.got - finding.expected), lab.culprits[0]
    ulps = np.where(lab.wrong & np.isfinite(gap), gap / fmt.ulp(finding.expected), 0)
    if ulps[worst.index] < _DIGITS_LOST or not _rounds_only(lab):
        return None
    # A steep function magnifies a rounding too, but then the error grows with the result.
    terms = _term_sizes(finding)
    if (gap > 4 * fmt.unit_roundoff * terms**2)[ulps > 4].any():
        return None
    return (
        f"The error is gone in fp32, and small on ordinary values. Here it is "
        f"{gap[worst.index]:.3g} beside a result of {worst.expected:.3g}: a rounding of terms "
        f"formed from numbers as large as {terms[worst.index]:.3g}, which then cancel."
    )


def _term_sizes(trial: Trial) -> Array:
    """For each element, the largest number that goes into it, and at least 1."""
    numbers = [widen(x) for x in trial.arrays.values() if format_of(x)]
    numbers += [np.array(value) for value in trial.attrs.values() if isinstance(value, float)]
    sizes = np.ones(trial.expected.shape)
    for x in (np.nan_to_num(np.abs(each), posinf=0) for each in numbers):
        in_place = trial.original.op.pointwise and x.shape == sizes.shape
        sizes = np.maximum(sizes, x if in_place else x.max(initial=0))
    return sizes


def rounds_twice(lab: Lab) -> str | None:
    finding = lab.finding
    if not _rounds_only(lab) or not np.isfinite(lab.culprits[0].got):
        return None
    if finding.verdict.reason == excuses.STEPWISE.reason:
        return "The error is gone in fp32, and within what rounding after each step makes."
    # Without that excuse, the error must at least be all over the place, as roundings are.
    if not (lab.tame.verdict.is_finding or relative_error(finding, lab.culprits[0]) < 2**-4):
        return None
    return (
        "The error is gone in fp32, and on ordinary values it has the size of a few roundings: "
        f"an intermediate is stored in {finding.format.name}."
    )


def errs_in_fp32(lab: Lab) -> str | None:
    found, wide = lab.finding.verdict, lab.in_fp32
    if wide is None or not lab.shared_by_fp32 or wide.reason != found.reason:
        return None
    if not (found.worst and wide.worst):
        return f"In fp32 the verdict is the same: {found.status}, {found.reason}."
    return (
        f"The fault is the same in fp32, which gives {wide.worst.got:.6g} for "
        f"{wide.worst.expected:.6g}, and no experiment ties it to range or rounding."
    )
