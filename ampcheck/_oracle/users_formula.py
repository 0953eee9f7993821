"""What a user's formula needs besides: a trial run, and a method for one that cannot be traced."""

import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from ampcheck._formats import Array, Format, Shape, widen
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.blocks import blocks_of
from ampcheck._oracle.evaluate import plain_outputs
from ampcheck._oracle.reference import Reference, Tensors
from ampcheck._oracle.regions import part_of
from ampcheck._oracle.tie_breaking import TieBreaking
from ampcheck._oracle.values import Estimate
from ampcheck._tensors import gradient_name

# Central differences run the formula twice for each element of an input.
DIFFERENCED_ELEMENTS = 4096


def as_it_runs(whole: Reference, sample: Reference, wrt: Collection[str] | None) -> Reference:
    """The reference, with what a run of `sample` shows: its choices, and its constant outputs."""
    # A maximum alone is most often a stabilising shift, and not worth the further runs.
    watch = TieBreaking(sample.precision, with_maxima=False)
    run = sample.evaluation(watch)
    found = whole.but(chooses=True) if watch.tied else whole
    floats = [name for name, x in run.returned.items() if x.dtype.kind == "f"]
    # A kernel is right to detach an output that no audited input flows into.
    constant = [name for name in floats if not run.depends(name, wrt)] if floats[1:] else []
    return found.without_cotangents(constant) if 0 < len(constant) < len(floats) else found


def without_cotangents_at_ties(whole: Reference) -> Reference:
    """No gradient flows into what follows from a near tie, so that a weight's can be judged."""
    if not whole.chooses:
        return whole
    undecided = functools.cache(lambda: _undecided_outputs(whole))

    @functools.cache
    def draw_cotangent(output: str, shape: Shape, fmt: Format) -> Array | None:
        drawn = whole.draw_cotangent(output, shape, fmt)
        if drawn is None or output not in undecided():
            return drawn
        return np.where(undecided()[output], np.zeros((), drawn.dtype), drawn)

    return whole.but(draw_cotangent=draw_cotangent)


def _undecided_outputs(whole: Reference) -> dict[str, Array]:
    forward = whole.but(op=dataclasses.replace(whole.op, differentiable=False))
    if not (forward.is_large and forward.cuts):
        return _changed(forward)
    found = {name: np.zeros(x.shape, bool) for name, x in forward.outputs.items()}
    for block in blocks_of(forward, list(found)):
        for name, mask in _changed(block.make()).items():
            part_of(found[name], block.regions[name])[...] = mask
    return found


def _changed(forward: Reference) -> dict[str, Array]:
    ties = forward.breaking_ties(nudges=True)
    return ties.changed if ties else {}


def untraced(reference: Reference, with_gradients: bool) -> Reference:
    """The reference with values only, which is enough for an explicit tolerance."""
    return reference.but(method=functools.partial(_evaluate, with_gradients), approximate=True)


def _evaluate(with_gradients: bool, reference: Reference, _: Arithmetic, __: Variant) -> Tensors:
    outputs = plain_outputs(reference.op, reference.inputs, reference.attrs)
    tensors = {name: Estimate(value, np.zeros(value.shape)) for name, value in outputs.items()}
    is_wanted = with_gradients and reference.wants_gradients
    cotangents = reference.cotangents_of(outputs) if is_wanted else {}
    for name, x in reference.wide_inputs.items():
        if cotangents and x.dtype.kind == "f" and x.size <= DIFFERENCED_ELEMENTS:
            tensors[gradient_name(name)] = _central_differences(reference, name, cotangents)
    return tensors


def _central_differences(reference: Reference, name: str, cotangents: dict[str, Array]) -> Estimate:
    def joined(tensors: dict[str, Array]) -> Array:
        return np.concatenate([widen(tensors[output]).ravel() for output in cotangents])

    inputs, cotangent = reference.wide_inputs, joined(cotangents)
    x, out = inputs[name], joined(plain_outputs(reference.op, inputs, reference.attrs))

    def slope(index: tuple[int, ...], step: float) -> float:
        moved = x.copy()
        moved[index] += step
        change = joined(plain_outputs(reference.op, {**inputs, name: moved}, reference.attrs)) - out
        return float(np.sum(cotangent * change) / step)

    with np.errstate(all="ignore"):
        steps = 2.0**-20 * np.maximum(np.abs(x), 2.0**-6)
        right, left = (
            np.reshape([slope(at, side * float(steps[at])) for at in np.ndindex(x.shape)], x.shape)
            for side in (1, -1)
        )
        # float64's own rounding of the outputs, which dividing by the step magnifies.
        noise = 2.0**-50 * np.linalg.norm(np.nan_to_num(cotangent * out).ravel()) / steps
        # The two sides disagree at a kink, which has no one slope to compare with.
        smooth = np.abs(right - left) <= 0.01 * (np.abs(right) + np.abs(left)) + 1e-6
        return Estimate(np.where(smooth, (right + left) / 2, np.nan), noise)
