"""What only a run tells about a user's formula: its choices, and which outputs have a gradient."""

import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from ampcheck._formats import Array, Format, Shape
from ampcheck._oracle.blocks import blocks_of
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.regions import part_of
from ampcheck._oracle.tie_breaking import TieBreaking


def as_it_runs(whole: Reference, sample: Reference, wrt: Collection[str] | None) -> Reference:
    """`sample` is the case, or a block of it. `wrt` has the inputs whose gradients are audited."""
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
