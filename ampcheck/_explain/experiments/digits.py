"""Experiments on roundings, and on the cancellation that magnifies them."""

import numpy as np

from ampcheck._explain.trial import Observations, Trial
from ampcheck._formats import FP16, Array, format_of, widen
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Float32
from ampcheck._results.reasons import Reason
from ampcheck._tensors import OUT, cotangent_name, is_gradient

_DIGITS_LOST = 16  # ULPs


def truncates(finding: Trial) -> Observations:
    fmt = finding.result_format
    assert finding.got is not None
    wrong = finding.wrong & (np.abs(finding.expected) <= fmt.largest)
    ulps = fmt.ulp(finding.expected[wrong])
    cut_off = finding.got[wrong] == np.trunc(finding.expected[wrong] / ulps) * ulps
    is_cut = wrong.any() and not finding.shared_by_fp32 and cut_off.mean() >= 0.9
    # A few elements may all have been rounded toward zero by chance.
    if is_cut and not (_rounds_away(finding) or _rounds_away(finding.ordinary)):
        yield (
            f"Of {wrong.sum():,} wrong elements, {cut_off.sum():,} are the right value cut off "
            "toward zero. No element is rounded away from zero."
        )


def _rounds_away(trial: Trial) -> bool:
    if trial.got is None:
        return False
    bound = trial.bound if trial.op.in_pytorch else trial.reference.tight[trial.tensor]
    size = np.abs(trial.expected) + bound.error
    return bool(((np.abs(trial.got) > size) & (size <= trial.result_format.largest)).any())


def reads_rounded_output(finding: Trial) -> Observations:
    """Replays each customary backward in fp32, on the output as the kernel stored it."""
    reference = finding.reference
    is_traced = is_gradient(finding.tensor) and not (reference.approximate or finding.op.in_pytorch)
    if not is_traced or finding.shared_by_fp32 or OUT not in reference.cotangents:
        return
    seeds = {name: x.astype(np.float32) for name, x in reference.cotangents.items()}
    assert finding.got is not None
    stored = finding.but(tensor=OUT).got
    if stored is None:
        stored = reference.format_of(OUT).nearest(reference.tight[OUT].value)
    wrong = finding.wrong & np.isfinite(finding.got)
    for variant in (Variant(), *reference.op.variants):
        run = reference.evaluation(Float32(), variant)
        if not run.outputs[OUT].flags.writeable:
            continue
        run.outputs[OUT][...] = stored
        replay = widen(run.gradients(seeds)[finding.tensor])
        gap, error = (np.abs(finding.got - each)[wrong] for each in (replay, finding.expected))
        matches = gap <= np.maximum(error / 4, finding.result_format.ulp(replay)[wrong] / 2)
        worst = np.abs(replay - finding.got) <= np.abs(finding.expected - finding.got) / 2
        if wrong.any() and matches.mean() >= 0.75 and worst[finding.worst.index]:
            yield (
                f"A backward in fp32 that reads the output as stored in {finding.format.name} "
                f"makes the same error in {matches.sum():,} of the {wrong.sum():,} wrong elements."
            )
    if finding.op.pointwise and [x.itemsize for x in finding.inputs.values()] == [2]:
        yield from _follows_output(finding)


def _follows_output(finding: Trial) -> Observations:
    """Evidence that inputs with one stored output get one gradient, whatever the formula."""
    (name,), values = finding.inputs, finding.format.patterns()
    arrays = {name: values, cotangent_name(OUT): finding.format.round(np.ones(values.shape))}
    trial = finding.but(arrays=arrays, layouts={name: "contiguous"})
    stored = trial.but(tensor=OUT).got
    if trial.got is None or stored is None:
        return
    order = np.argsort(widen(values))
    got, expected, stored = trial.got[order], trial.expected[order], stored[order]
    differ = np.abs(np.diff(expected)) > 4 * finding.format.ulp(expected[1:])
    telling = differ & (np.diff(stored) == 0) & (np.abs(expected[1:]) > FP16.smallest_normal)
    if telling.sum() >= 8 and not np.diff(got)[telling].any():
        yield (
            f"{telling.sum():,} pairs of neighbouring inputs have one output in "
            f"{finding.format.name} but different slopes. The kernel gives each pair one gradient."
        )


def cancels_in_fp32(finding: Trial) -> Observations:
    """Evidence that the error in fp32 is rounding noise. A wrong formula's would be smooth."""
    wide = finding.wide
    if not finding.shared_by_fp32 or wide.got is None or not np.isfinite(finding.worst.got):
        return
    errors = np.where(finding.wrong, wide.got - wide.expected, 0)
    at = np.unravel_index(np.argmax(np.nan_to_num(np.abs(errors), posinf=0)), errors.shape)
    nudged = (wide.scaled(1 + step / 97) for step in range(-6, 7))
    seen = np.array([(t.got - t.expected)[at] for t in nudged if t.got is not None])
    seen, size = seen[np.isfinite(seen)], abs(errors[at])
    if (seen > size / 8).any() and (seen < -size / 8).any():
        yield (
            f"In fp32 too, the result has lost its digits: as the inputs move by a few percent, "
            f"the error of an element near {wide.expected[at]:.3g} jumps about between "
            f"{seen.min():.2g} and {seen.max():.2g}."
        )


def needs_an_offset(finding: Trial) -> Observations:
    """Evidence that the error goes with the input's mean, as when a variance cancels to 0."""
    name, x = next(iter(finding.wide.inputs.items()), ("", np.zeros(0)))
    if not (finding.shared_by_fp32 and format_of(x) and 0 < 16 * x.std() < abs(offset := x.mean())):
        return
    centred = finding.wide.with_values(lambda key, values: values - offset * (key == name))
    before, after = finding.wide.error_norm(), centred.error_norm()
    if after < min(before / 256, finding.format.unit_roundoff):
        yield (
            f"{name} has a mean of {offset:.6g} and a spread of {x.std():.3g}. With the mean taken "
            f"off, the relative error in fp32 falls from {before:.2g} to {after:.2g}."
        )


def cancels(finding: Trial) -> Observations:
    assert finding.got is not None
    gap, worst, fmt = np.abs(finding.got - finding.expected), finding.worst, finding.result_format
    ulps = np.where(finding.wrong & np.isfinite(gap), gap / fmt.ulp(finding.expected), 0)
    if ulps[worst.index] < _DIGITS_LOST or not _rounds_only(finding):
        return
    # A steep function magnifies a rounding too, but then the error grows with the result.
    terms = _term_sizes(finding)
    underflows = worst.expected and not fmt.nearest(worst.expected) and worst.got
    is_small = not underflows and abs(worst.expected) <= terms[worst.index] / 8
    if is_small and not (gap > 4 * fmt.unit_roundoff * terms**2)[ulps > 4].any():
        yield (
            f"The error is gone in fp32, and small on ordinary values. Here it is "
            f"{gap[worst.index]:.3g} beside a result of {worst.expected:.3g}: a rounding of terms "
            f"formed from numbers as large as {terms[worst.index]:.3g}, which then cancel."
        )


def rounds_twice(finding: Trial) -> Observations:
    worst = finding.worst
    if not _rounds_only(finding) or not np.isfinite(worst.got):
        return
    if finding.verdict.reason == Reason.STEPWISE:
        yield "The error is gone in fp32, and within what rounding after each step makes."
    # Without that excuse, the error must at least be all over the place, as roundings are.
    if worst.got and (finding.ordinary.verdict.is_finding or finding.relative_error(worst) < 2**-4):
        yield (
            "The error is gone in fp32, and on ordinary values it has the size of a few roundings: "
            f"an intermediate is stored in {finding.format.name}."
        )


def _rounds_only(finding: Trial) -> bool:
    """Whether fp32 cures it, and ordinary values show no bug in a path for 16 bits."""
    is_finite = np.isfinite(finding.worst.expected)
    return finding.cured_by_fp32 and is_finite and finding.ordinary.excess <= 8


def _term_sizes(trial: Trial) -> Array:
    """For each element, the largest number that goes into it, and at least 1."""
    numbers = [widen(x) for x in trial.arrays.values() if format_of(x)]
    numbers += [np.array(value) for value in trial.attrs.values() if isinstance(value, float)]
    sizes = np.ones(trial.expected.shape)
    for x in (np.nan_to_num(np.abs(each), posinf=0) for each in numbers):
        in_place = trial.op.pointwise and x.shape == sizes.shape
        sizes = np.maximum(sizes, x if in_place else x.max(initial=0))
    return sizes
