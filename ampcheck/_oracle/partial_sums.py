"""Methods for tensors that depend on all of a large case: they run it a part at a time."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._ops import Variant
from ampcheck._ops.splits import Cuts, placeholder
from ampcheck._oracle.arithmetic import Arithmetic, Part
from ampcheck._oracle.evaluate import Evaluation
from ampcheck._oracle.reference import Reference, Tensors, directly
from ampcheck._oracle.regions import (
    Region,
    axes_of,
    part_of,
    region_of,
    regions,
    shape_within,
    share_of,
)
from ampcheck._oracle.values import Estimate, Value, past_of
from ampcheck._tensors import gradient_name

_TERMS = "terms"  # among a fold's tensors: the cotangents of its parts' results


def part(whole: Reference, cuts: Cuts, region: Region, **changes: Any) -> Reference:
    """The case that is a region of the whole."""
    return whole.but(
        op=dataclasses.replace(cuts.op, differentiable=whole.op.differentiable),
        inputs=_inputs(cuts, region),
        attrs=cuts.attrs,
        draw_cotangent=lambda _: part_of(whole.cotangent, region_of(cuts, "out", region)),
        **changes,
    )


def summed(
    of_whole: Cuts,
    axes: Collection[int],
    size: int,
    block: Reference,
    arithmetic: Arithmetic,
    variant: Variant,
) -> Tensors:
    """The gradients of inputs that the parts along `axes` share."""
    cuts = _of_block(of_whole, block)
    names = [gradient_name(name) for name in block.wrt or ()]
    sizes, accumulators = {block.inputs[name].size for name in block.wrt or ()}, {}  # type: ignore[var-annotated]
    return _added(
        {name: found[name] for name in names}
        for region in regions(cuts, axes, size)
        for within in [_within(arithmetic, Part(sizes, share_of(cuts, region), accumulators))]
        for found in [directly(part(block, cuts, region), within, variant)]
    )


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
    parts = list(regions(cuts, axes_of(cuts, cuts.inputs), size))
    shares, accumulators = np.array([share_of(cuts, region) for region in parts]), {}  # type: ignore[var-annotated]

    def evaluation(number: int, sizes: Collection[int]) -> Evaluation:
        within = _within(arithmetic, Part(sizes, shares[number], accumulators))
        return _term(whole, cuts, parts[number]).evaluation(within, _fitting(cuts, variant))

    terms = [arithmetic.estimate(evaluation(n, [1]).outputs["out"]) for n in range(len(parts))]
    stacked = Value(
        np.stack([each.value for each in terms]),
        np.stack([each.error for each in terms]),
        past_of(terms),
        max(each.truncation for each in terms),
    )
    combine = functools.partial(cuts.fold.combine, shares=shares)
    top = Evaluation(
        lambda parts: np.reshape(combine(parts), whole.out_shape),
        arithmetic,
        {"parts": stacked},
        {},
    )
    found = {"out": arithmetic.estimate(top.outputs["out"])}
    if not whole.wants_gradients:
        return found
    (incoming,) = top.gradients(whole.incoming(arithmetic, top.outputs["out"])).values()
    found[_TERMS] = cotangents = arithmetic.estimate(incoming)
    sizes = {whole.inputs[name].size for name in shared}
    gradients = (
        evaluation(number, sizes).gradients(_one_of(cotangents, number), shared)
        for number in range(len(parts) if shared else 0)
    )
    return found | _added({n: arithmetic.estimate(x) for n, x in g.items()} for g in gradients)


def term(
    top: Reference, cuts: Cuts, region: Region, number: int, wrt: tuple[str, ...]
) -> Reference:
    """One part of a full reduction, for the gradients of its own inputs."""

    def method(block: Reference, arithmetic: Arithmetic, variant: Variant) -> Tensors:
        run = block.evaluation(arithmetic, _fitting(cuts, variant))
        cotangent = _one_of(top.run(arithmetic, variant)[_TERMS], number)
        return {n: arithmetic.estimate(x) for n, x in run.gradients(cotangent, wrt).items()}

    # It keeps the whole op's variants, so that the judge asks for the same twins in every block.
    own = _term(top, cuts, region)
    return own.but(op=dataclasses.replace(own.op, variants=top.op.variants), method=method)


def _term(whole: Reference, cuts: Cuts, region: Region) -> Reference:
    assert cuts.fold
    return whole.but(op=cuts.fold.op, inputs=_inputs(cuts, region), attrs=cuts.fold.attrs)


def _fitting(cuts: Cuts, variant: Variant) -> Variant:
    """The whole op's other algorithms suit a part only if that is the same op."""
    assert cuts.fold
    return variant if cuts.fold.op.formula is cuts.op.formula else Variant()


def _one_of(cotangents: Estimate, number: int) -> Value:
    error = np.asarray(cotangents.error[number])
    value = np.asarray(cotangents.value[number])
    return Value(value, error if error.any() else None, cotangents.past, cotangents.truncation)


def _inputs(cuts: Cuts, region: Region) -> dict[str, Array]:
    return {name: part_of(x, region_of(cuts, name, region)) for name, x in cuts.inputs.items()}


def _of_block(cuts: Cuts, block: Reference) -> Cuts:
    """The whole's cuts, for a block that is to be cut further."""
    lengths = {
        at: n
        for name, x in block.inputs.items()
        for n, at in zip(x.shape, cuts.follows[name], strict=True)
    }
    extent = tuple(lengths.get(at, n) for at, n in enumerate(cuts.extent))
    out = shape_within(extent, cuts.outputs["out"].shape, cuts.follows["out"])
    scratch = cuts.scratch * math.prod(extent) // math.prod(cuts.extent)
    changes: dict[str, Any] = {"inputs": block.inputs, "attrs": block.attrs, "scratch": scratch}
    return dataclasses.replace(cuts, extent=extent, outputs={"out": placeholder(out)}, **changes)


def _within(arithmetic: Any, part: Part) -> Arithmetic:
    return dataclasses.replace(arithmetic, part=part)  # type: ignore[no-any-return]


def _added(parts: Iterable[Tensors]) -> Tensors:
    totals: Tensors = {}
    with np.errstate(all="ignore"):
        for tensors in parts:
            for name, each in tensors.items():
                before = totals.get(name, Estimate(np.zeros(()), np.zeros(())))
                value = np.asarray(before.value + each.value)
                error = np.where(np.isfinite(value), before.error + each.error, 0)
                truncation = max(before.truncation, each.truncation)
                totals[name] = Estimate(value, error, before.past | each.past, truncation)
    return totals
