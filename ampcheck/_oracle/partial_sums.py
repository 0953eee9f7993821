"""Methods for tensors that depend on all of a large case: they run it a part at a time."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ampcheck._formats import Array, Format, Shape
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Arithmetic, Part
from ampcheck._oracle.evaluate import Evaluation
from ampcheck._oracle.reference import Reference, Tensors, directly
from ampcheck._oracle.regions import Cuts, Region, part_of
from ampcheck._oracle.values import Estimate, Value, joint_provenance
from ampcheck._tensors import OUT, gradient_name, input_name

_TERMS = "terms"  # the key under which a fold keeps the cotangents of its parts' results


def part(whole: Reference, cuts: Cuts, region: Region, **changes: Any) -> Reference:
    """A region of the whole case, as a case of its own."""

    def draw_cotangent(name: str, _: Shape, fmt: Format) -> Array | None:
        drawn = whole.draw_cotangent(name, cuts.outputs[name].shape, fmt)
        return None if drawn is None else part_of(drawn, cuts.region_of(name, region))

    op = dataclasses.replace(cuts.op, differentiable=whole.op.differentiable)
    changes |= {"inputs": cuts.inputs_in(region), "attrs": cuts.attrs}
    return whole.but(op=op, draw_cotangent=draw_cotangent, **changes)


def summed(
    of_whole: Cuts,
    axes: Collection[int],
    size: int,
    tensors: Collection[str],
    block: Reference,
    arithmetic: Arithmetic,
    variant: Variant,
) -> Tensors:
    """Cuts a block further along `axes`. What its parts share is added up, and the rest joined."""
    cuts = _of_block(of_whole, block)
    shapes = {name: {**cuts.inputs, **cuts.outputs}[input_name(name)].shape for name in tensors}
    shared = (name for name in tensors if cuts.axes_of(input_name(name)).isdisjoint(axes))
    totals = {name: _zeros(shape) for name, shape in shapes.items()}
    whole = Part({math.prod(shapes[name]) for name in shared})
    for region in cuts.regions(axes, size):
        within = _for_part(arithmetic, whole, cuts.share_of(region))
        found = directly(part(block, cuts, region), within, variant)
        for name in found.keys() & tensors:
            totals[name] = _added(totals[name], cuts.region_of(name, region), found[name])
    return totals


def folded(
    of_whole: Cuts,
    size: int,
    shared: Collection[str],
    whole: Reference,
    arithmetic: Arithmetic,
    variant: Variant,
) -> Tensors:
    """A full reduction's result, and the gradients of the inputs that all its parts share."""
    cuts = dataclasses.replace(of_whole, inputs=whole.inputs)
    assert cuts.fold
    parts = list(cuts.regions(cuts.axes, size))
    shares = np.array([cuts.share_of(region) for region in parts])

    def evaluations(sums: Part) -> Iterator[Evaluation]:
        for region, share in zip(parts, shares, strict=True):
            within = _for_part(arithmetic, sums, share)
            yield _term(whole, cuts, region).evaluation(within, _variant_for_part(cuts, variant))

    terms = [arithmetic.estimate(run.outputs[OUT]) for run in evaluations(Part([1]))]
    values, errors = np.stack([x.value for x in terms]), np.stack([x.error for x in terms])
    stacked = Value(values, errors, joint_provenance(terms), max(x.truncation for x in terms))
    combine, shape = cuts.fold.combine, cuts.outputs[OUT].shape
    top = Evaluation(lambda x: combine(x, shares).reshape(shape), arithmetic, {"x": stacked}, {})
    found = {OUT: arithmetic.estimate(top.outputs[OUT])}
    if not (whole.wants_gradients and (seeds := whole.incoming(arithmetic, top.outputs))):
        return found
    (incoming,) = top.gradients(seeds).values()
    found[_TERMS] = cotangents = arithmetic.estimate(incoming)
    found |= {gradient_name(name): _zeros(whole.inputs[name].shape) for name in shared}
    sums = Part({whole.inputs[name].size for name in shared})
    for number, run in enumerate(evaluations(sums) if shared else ()):
        for name, gradient in run.gradients(_cotangent_at(cotangents, number), shared).items():
            found[name] = _added(found[name], (), arithmetic.estimate(gradient))
    return found


def term(
    top: Reference, cuts: Cuts, region: Region, number: int, wrt: tuple[str, ...]
) -> Reference:
    """One part of a full reduction, for the gradients of its own inputs."""

    def method(block: Reference, arithmetic: Arithmetic, variant: Variant) -> Tensors:
        run = block.evaluation(arithmetic, _variant_for_part(cuts, variant))
        cotangent = _cotangent_at(top.run(arithmetic, variant)[_TERMS], number)
        return {n: arithmetic.estimate(x) for n, x in run.gradients(cotangent, wrt).items()}

    # It keeps the whole op's variants, so that the judge asks for the same twins in every block.
    own = _term(top, cuts, region)
    return own.but(op=dataclasses.replace(own.op, variants=top.op.variants), method=method)


def _term(whole: Reference, cuts: Cuts, region: Region) -> Reference:
    assert cuts.fold
    return whole.but(op=cuts.fold.op, inputs=cuts.inputs_in(region), attrs=cuts.fold.attrs)


def _variant_for_part(cuts: Cuts, variant: Variant) -> Variant:
    """The whole op's variants apply to a part only if the part runs the same formula."""
    assert cuts.fold
    return variant if cuts.fold.op.formula is cuts.op.formula else Variant()


def _cotangent_at(cotangents: Estimate, number: int) -> dict[str, Value]:
    error = np.asarray(cotangents.error[number])
    value = np.asarray(cotangents.value[number])
    bound = error if error.any() else None
    return {OUT: Value(value, bound, cotangents.provenance, cotangents.truncation)}


def _of_block(cuts: Cuts, block: Reference) -> Cuts:
    """The whole's cuts, for a block that is to be cut further."""
    lengths: dict[int | None, int] = {}
    for name, x in block.inputs.items():
        lengths |= zip(cuts.follows[name], x.shape, strict=True)
    resized = cuts.with_extent(tuple(lengths.get(at, n) for at, n in enumerate(cuts.extent)))
    return dataclasses.replace(resized, inputs=block.inputs, attrs=block.attrs)


def _for_part(arithmetic: Any, whole: Part, share: float) -> Any:
    return dataclasses.replace(arithmetic, part=dataclasses.replace(whole, share=share))


def _zeros(shape: Shape) -> Estimate:
    return Estimate(np.zeros(shape), np.zeros(shape))


def _added(total: Estimate, region: Region, term: Estimate) -> Estimate:
    """Adds the term to a region of the total, in place."""
    value, error = part_of(total.value, region), part_of(total.error, region)
    with np.errstate(all="ignore"):
        value += term.value
        error += term.error
    error[~np.isfinite(value)] = 0  # inf and NaN are exact
    truncation = max(total.truncation, term.truncation)
    return total.but(provenance=total.provenance | term.provenance, truncation=truncation)
