"""Experiments on scales, on packed halves of bytes, and on fp8 tensor cores."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ampcheck._explain.trial import Observations, Trial
from ampcheck._formats import Array, format_of, widen
from ampcheck._oracle.tensor_cores import CARDS, PROMOTION
from ampcheck._oracle.twins import result_of, tensor_core_twins
from ampcheck._oracle.values import Provenance
from ampcheck._results import Status
from ampcheck._worker.messages import Answer

_MENDED = (Status.PASS, Status.WARN)


def never_promotes(finding: Trial) -> Observations:
    """Evidence that it errs like unpromoted fp8 sums, on signed and on positive values alike."""
    if finding.op.in_pytorch or Provenance.QUANTIZED not in finding.bound.provenance:
        return
    trials = [finding, finding.ordinary, finding.drawn(positive=True)]
    errors = [trial.error_norm() for trial in trials]
    for card in ("H100", "Ada"):
        simulated = [_error_on(card, trial) for trial in trials]
        if all(0.6 * s < error < 1.5 * s for s, error in zip(simulated, errors, strict=True)):
            yield (
                f"The relative error is {errors[0]:.2g} here, {errors[1]:.2g} on values of both "
                f"signs and {errors[2]:.2g} on positive ones. A simulated {card} that keeps the "
                f"whole sum in its 14-bit accumulator has {simulated[0]:.2g}, {simulated[1]:.2g} "
                f"and {simulated[2]:.2g}. Add the sum into fp32 every {PROMOTION} terms: "
                "use_fast_accum=False in PyTorch, max_num_imprecise_acc in Triton."
            )


def _error_on(card: str, trial: Trial) -> float:
    reference, tensor = trial.reference, trial.tensor
    for twin, variant in tensor_core_twins(reference, tensor):
        own = dataclasses.replace(twin, fp8_core=CARDS[card]["fp8"], margin=1.0)
        return trial.error_norm(result_of((own, variant), reference, tensor))
    return np.nan


def misplaces_scales(finding: Trial) -> Observations:
    names = [name for name in finding.inputs if "scale" in name or "zero" in name]
    for name in names:
        for words, scales in _misread(finding.arrays[name], name, finding, names):
            if _is_right_for(finding, scales):
                yield f"The kernel computes as if {words}."
    # However a kernel finds a scale, it finds the right one if all are equal.
    varied = [name for name in names if finding.arrays[name].size > 1]
    for chosen in [*([name] for name in varied), *[varied] * (len(varied) > 1)]:
        equal = {n: np.full_like(x := finding.arrays[n], x.flat[0]) for n in chosen}
        trial = finding.with_arrays(equal)
        is_mended = finding.verdict.status is Status.FAIL and trial.verdict.status in _MENDED
        if is_mended and trial.error_norm() < finding.error_norm() / 2:
            yield (
                f"The error is gone when all of {' and '.join(chosen)} are equal, so some "
                "elements are given those of another block."
            )


def _misread(
    x: Array, name: str, trial: Trial, others: list[str]
) -> Iterator[tuple[str, dict[str, Array]]]:
    """What a kernel may be using in place of a tensor of scales."""
    if fmt := format_of(x):
        yield f"{name} were a divisor, and not a factor", {name: fmt.round(1 / widen(x))}
    if x.ndim != 2:
        return
    if min(x.shape) > 1:
        words = f"{name} were read transposed, with its strides swapped"
        yield words, {name: x.reshape(x.shape[::-1]).T}
        yield words, {name: x.T.reshape(x.shape)}
    for other in others:
        if other != name and x.size > 1 and trial.arrays[other].shape == x.shape[::-1]:
            swapped = {name: trial.arrays[other].T, other: x.T}
            yield f"{name} and {other} were taken for each other", swapped
    for axis in (axis for axis in (0, 1) if x.shape[axis] > 1):
        at, along = np.arange(x.shape[axis]), f"along axis {axis} of {name}"
        choices = {
            f"every block {along} had the first one's value": [0 * at],
            f"every block {along} had the last one's value": [0 * at - 1],
            f"each block {along} had the value of the one before": [at - 1, (at - 1).clip(0)],
            f"each block {along} had the value of the next": [
                (at + 1) % len(at),
                (at + 1).clip(0, at[-1]),
            ],
        }
        for words, orders in choices.items():
            yield from ((words, {name: x.take(order, axis)}) for order in orders)


def swaps_nibbles(finding: Trial) -> Observations:
    for name, x in finding.inputs.items():
        for swapped in _with_halves_swapped(x):
            if _is_right_for(finding, {name: swapped}):
                yield f"The kernel computes as if each byte of {name} had its halves swapped."
    tensors = finding.returned.tensors
    for swapped in _with_halves_swapped(tensors[finding.tensor]):
        if finding.verdict_on(Answer(tensors | {finding.tensor: swapped})).status in _MENDED:
            yield "The result is right once the two halves of each of its bytes are swapped."


def _with_halves_swapped(x: Array) -> Iterator[Array]:
    if x.dtype.kind in "iu" and x.itemsize == 1:
        yield (x.view(np.uint8) << 4 | x.view(np.uint8) >> 4).view(x.dtype)
    elif (fmt := format_of(x)) and fmt.bits == 4:
        yield from (x.take(np.arange(n) ^ 1, axis) for axis, n in enumerate(x.shape) if n % 2 == 0)


def _is_right_for(finding: Trial, arrays: dict[str, Array]) -> bool:
    other = finding.with_arrays(arrays)
    is_gross = finding.verdict.status is Status.FAIL and other.has_reference
    return is_gross and other.verdict_on(finding.answer).status in _MENDED
