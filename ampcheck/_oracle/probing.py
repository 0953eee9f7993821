"""Finds by trial along which axes a user's formula splits into independent parts."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ampcheck._formats import Array, format_of, widen
from ampcheck._ops import Fold, Op
from ampcheck._ops.cuts import Follows
from ampcheck._oracle.evaluate import plain_outputs
from ampcheck._oracle.regions import Cuts
from ampcheck._tensors import OUT

_LENGTH, _FIRST_PART = 7, 3  # uneven, so that a formula that pairs rows up fails the trial
_MOST_TRIALS = 16  # for one axis

Axes = Mapping[str, int | None]  # by tensor: its axis that is cut, if any


def probe_cuts(op: Op, inputs: Mapping[str, Array], attrs: Mapping[str, Any]) -> Cuts | None:
    """The cuts that hold on a few rows, along axes of the largest input, the longest first."""
    if not inputs:
        return None
    largest = max(inputs, key=lambda name: inputs[name].size)
    extent, sample = inputs[largest].shape, dict(inputs)
    found: dict[int, Axes] = {}
    outputs: dict[str, Array] = {}
    for axis in sorted((at for at, n in enumerate(extent) if n > 1), key=lambda at: -extent[at]):
        for axes in itertools.islice(_candidates(sample, largest, axis), _MOST_TRIALS):
            short = _part(sample, axes, slice(_LENGTH))
            runs = _trial_runs(op, short, attrs, axes, min(_FIRST_PART, extent[axis] - 1))
            if runs and (of_outputs := _concat_axes(*runs)):
                found[axis], sample, outputs = {**axes, **of_outputs}, short, runs[0]
                break
            may_fold = runs and not found and extent[axis] > _LENGTH
            if may_fold and (fold := _as_fold(op, attrs, *runs)):
                follows = _follows({axis: axes}, inputs) | {OUT: ()}
                return Cuts(op, inputs, attrs, extent, follows, runs[0], fold)
    if not found:
        return None
    follows = _follows(found, {**inputs, **outputs})
    return Cuts(op, inputs, attrs, extent, follows, outputs).with_extent(extent)


def _candidates(inputs: Mapping[str, Array], largest: str, axis: int) -> Iterator[Axes]:
    """Each other input stays whole, or is cut along an axis as long. Broadcasting comes first."""
    rank, length = inputs[largest].ndim, inputs[largest].shape[axis]

    def choices(name: str) -> list[int | None]:
        x = inputs[name]
        as_long = [at for at, n in enumerate(x.shape) if n == length]
        aligned = [at for at in as_long if at - x.ndim == axis - rank]
        return [axis] if name == largest else list(dict.fromkeys([*aligned, None, *as_long]))

    for chosen in itertools.product(*map(choices, inputs)):
        yield dict(zip(inputs, chosen, strict=True))


def _part(inputs: Mapping[str, Array], axes: Axes, span: slice) -> dict[str, Array]:
    return {
        name: x if (at := axes[name]) is None else x[(*[slice(None)] * at, span)]
        for name, x in inputs.items()
    }


def _trial_runs(
    op: Op, inputs: Mapping[str, Array], attrs: Mapping[str, Any], axes: Axes, split: int
) -> list[dict[str, Array]]:
    """The outputs for all rows, the first few and the rest. Empty if the formula raises."""
    random = np.random.default_rng(0)
    # On constant data, rows that depend on each other might not show it.
    varied = dict(inputs)
    for name in (name for name, x in inputs.items() if format_of(x) and axes[name] is not None):
        x = np.nan_to_num(widen(inputs[name]), nan=1, posinf=1, neginf=-1)
        varied[name] = x * random.uniform(0.5, 1, x.shape) + random.uniform(0, 2**-6, x.shape)
    spans = slice(None), slice(split), slice(split, None)
    try:
        return [plain_outputs(op, _part(varied, axes, span), attrs) for span in spans]
    except Exception:  # any error means that it cannot be cut this way
        return []


def _concat_axes(*runs: dict[str, Array]) -> Axes | None:
    """For each output, the axis along which the two parts' results concatenate to the whole's."""
    whole, first, rest = runs
    found = {}
    for name, x in whole.items():
        parts = first[name], rest[name]
        if any(part.ndim != x.ndim for part in parts):
            return None
        changed = [at for at, n in enumerate(x.shape) if any(p.shape[at] != n for p in parts)]
        if len(changed) != 1 or x.shape[changed[0]] > _LENGTH:
            return None
        if not nearly_equal(np.concatenate(parts, changed[0]), x):
            return None
        found[name] = changed[0]
    return found


def _as_fold(op: Op, attrs: Mapping[str, Any], *runs: dict[str, Array]) -> Fold | None:
    """A fold, if the result is one number that is the sum or the mean of the parts' results."""
    if any(list(run) != [OUT] or run[OUT].shape for run in runs):
        return None
    whole, first, rest = (run[OUT] for run in runs)
    if nearly_equal(first + rest, whole):
        return Fold(op, attrs)
    if nearly_equal((_FIRST_PART * first + (_LENGTH - _FIRST_PART) * rest) / _LENGTH, whole):
        return Fold(op, attrs, lambda parts, shares: np.sum(parts * shares))
    return None


def nearly_equal(one: Array, other: Array) -> bool:
    """Equal up to float64 rounding. All zeros or NaN would prove nothing, and give False."""
    size = np.abs(other[np.isfinite(other)] * 1.0).max(initial=0)
    fits = one.shape == other.shape and size > 0
    return bool(fits and np.allclose(one, other, 1e-10, 1e-13 * size, equal_nan=True))


def _follows(found: dict[int, Axes], tensors: Mapping[str, Array]) -> dict[str, Follows]:
    cut = {(name, at): axis for axis, axes in reversed(found.items()) for name, at in axes.items()}
    return {key: tuple(cut.get((key, at)) for at in range(x.ndim)) for key, x in tensors.items()}
