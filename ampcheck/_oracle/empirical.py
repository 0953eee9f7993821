"""A sound kernel's errors from twins' runs alone, since a PyTorch formula has no error bounds."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twin import Twin
from ampcheck._tensors import is_gradient, output_label

_GROSS = 0.05
# Another order of fp32 steps may be this many times as inexact, up to this share of the result.
_FP32_FACTOR, _FP32_SHARE = 32, 2.0**-16
# Even where the twin is exact: a few fp32 roundings of each element, and of a typical one.
_OF_ELEMENT, _OF_TYPICAL = 2.0**-22, 2.0**-20
_FP32_GAIN = 2.0**-19  # as from a constant or a library function
_FEW = 16  # elements, which are too few for an average
# On extreme inputs, sound algorithms differ more. There a twin's errors count several times, and
# each element may be off by a share of the whole: a rounding, but at least the shares given here.
_EXTREME_FACTOR, _EXTREME_OUTPUT, _EXTREME_GRADIENT = 3, 2.0**-14, 0.02


@dataclass(frozen=True, eq=False)
class EmpiricalReference(Reference):
    extreme: bool = False  # ampcheck chose the inputs, to provoke gross faults
    empirical: ClassVar[bool] = True

    @property
    def across_kinks(self) -> list[dict[str, Array]]:
        """Exact runs in which operands that are nearly at a kink, such as relu's, cross it."""
        return []

    def run_all(self, twins: int) -> None:
        """Ahead of other threads, which lack the caller's autocast and other settings."""
        for seed in range(max(twins, 1)):
            self.run(Twin(self.precision, seed=seed))
        _ = self.tight, twins > 1 and self.across_kinks


@dataclass(frozen=True)
class TwinErrors:
    """Of one float tensor, before its last rounding. All is 0 where an element is not counted."""

    runs: list[Array]
    deviation: Array  # what to expect of each element
    typical: float  # the median magnitude of the result, or of an update in place
    gain: float  # the systematic error that fp32 may leave
    kinks: Array | None  # the error if every near kink were crossed


def twin_errors(reference: Reference, tensor: str, counted: Array | None, count: int) -> TwinErrors:
    """The code as written, and `count` - 1 runs of it with other roundings."""
    assert isinstance(reference, EmpiricalReference)
    exact = _masked(reference.tight[tensor].value, counted)
    signal = exact
    if (name := output_label(tensor)) in reference.mutated:
        # An optimizer's step may be a millionth of the parameter, and is what must be right.
        signal = _masked(exact - widen(reference.inputs[name]), counted)
    sample = np.abs(signal.ravel()[:: signal.size // 4096 | 1])
    typical = float(np.median(sample[sample > 0])) if sample.any() else 0.0
    floor = _OF_ELEMENT * np.abs(exact) + _OF_TYPICAL * typical
    gain = _FP32_GAIN * min(_norm(signal) / (_norm(exact) or 1), 1)
    if reference.extreme:
        rounding = reference.format_of(tensor).unit_roundoff
        share = max(rounding, _EXTREME_GRADIENT if is_gradient(tensor) else _EXTREME_OUTPUT)
        floor, gain = floor + share * _norm(signal) / math.sqrt(exact.size), gain + share / 2
    floor = floor * np.resize(np.random.default_rng(0).choice([-1.0, 1.0], 8191), exact.shape)
    raw = []
    for seed in range(count):
        errors = reference.run(Twin(reference.precision, seed=seed))[tensor].value - exact
        errors = _masked(errors / math.sqrt(2) if seed else errors, counted)
        raw.append(
            errors
            if math.isfinite(errors.sum())
            else np.nan_to_num(errors, nan=0, posinf=0, neginf=0)
        )
    size, usual = _norm(signal), float(np.mean(list(map(_norm, raw))))
    # A sum in turn errs with the root of its length, and PyTorch's hardly does.
    inputs = reference.inputs.values()
    longest = max([1, *(max(x.size // exact.size, *x.shape, 1) for x in inputs)])
    most = max(_FP32_FACTOR, math.sqrt(longest) / 2)
    factor = min(max(_FP32_SHARE * most / _FP32_FACTOR * size / usual, 1), most) if usual else 1
    factor *= _EXTREME_FACTOR if reference.extreme else 1
    runs = [_masked(errors * factor + floor, counted) for errors in raw]
    variance = sum(np.square(each) for each in runs) / count
    deviation = np.sqrt(_smoothed(np.asarray(variance), exact, counted))
    crossed = (each.get(tensor) for each in (reference.across_kinks if count > 1 else ()))
    jumps = [x - exact for x in crossed if x is not None and x.shape == exact.shape]
    kinks = (
        np.nan_to_num(_masked(np.sum(jumps, axis=0), counted), posinf=0, neginf=0)
        if jumps
        else None
    )
    return TwinErrors(runs, deviation, typical, gain, kinks)


def _smoothed(variance: Array, exact: Array, counted: Array | None) -> Array:
    """A few runs say little of one element. So it is fitted by binade, by row and by column."""
    if variance.size < _FEW or (counted is not None and not counted.any()):
        return variance
    weights = np.ones(()) if counted is None else counted
    binades = (np.ascontiguousarray(exact).view(np.int64) >> 52) & 0x7FF
    if counted is not None:
        binades[~counted] = 0x7FF
    sums = np.bincount(binades.ravel(), variance.ravel(), 0x800)
    counts = np.bincount(binades.ravel(), minlength=0x800)
    # A sparse binade borrows from its nearest neighbours that have elements.
    filled = np.flatnonzero(counts[:-1])
    near = [np.convolve(x[filled], np.ones(5))[2:-2] for x in (sums, counts)]
    own = sums[filled] / counts[filled]
    by_binade = np.full(0x800, 1e-300)
    by_binade[filled] += np.where(
        counts[filled] < 2 * _FEW, np.maximum(own, near[0] / near[1]), own
    )
    fitted = by_binade[binades]
    for axes in (-1, tuple(range(exact.ndim - 1))) if exact.ndim > 1 else ():
        total = np.sum(variance / fitted, axis=axes, keepdims=True)
        count = np.broadcast_to(weights, exact.shape).sum(axis=axes, keepdims=True)
        fitted *= (total + _FEW / 4) / (count + _FEW / 4)  # a short row stays near the rest
    return np.asarray(fitted)


def unsound_tensors(reference: Reference) -> set[str]:
    """Those on which the code as written overflows or is over 5% off, in the runs made so far."""
    found, finite_inputs = set(), all(np.isfinite(x).all() for x in reference.wide_inputs.values())
    twins = dict.fromkeys([Twin(reference.precision), *reference.arithmetics_run])
    for twin in (each for each in twins if isinstance(each, Twin)):
        for name, estimate in reference.run(twin).items():
            exact, error = reference.tight[name].value, reference.tight[name].error
            if exact.dtype.kind != "f":
                continue
            with np.errstate(all="ignore"):
                rounded = reference.format_of(name).nearest(estimate.value)
                finite = np.isfinite(exact) & np.isfinite(rounded)
                usable = finite & np.isfinite(error)
                gross = max(_GROSS, reference.format_of(name).unit_roundoff)
                most = gross * math.sqrt(2 if twin.seed else 1) * _norm(exact[usable])
                is_off = _norm((rounded - exact)[usable]) > most
            if is_off or (finite_inputs and not (finite | (rounded == exact)).all()):
                found.add(name)
    return found


def _masked(x: Array, counted: Array | None) -> Array:
    return np.asarray(x if counted is None else np.where(counted, x, 0))


def _norm(x: Array) -> float:
    return math.sqrt(np.vdot(x, x))
