"""The wider error bounds of an element, and which elements have a defined value to judge."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Rounds
from ampcheck._oracle.bounds import Bounds, rounding
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.values import Estimate, Provenance
from ampcheck._tensors import input_name, is_gradient


def may_exceed_tight(tight: Estimate) -> bool:
    """Whether a sound kernel may be beyond the tight bound."""
    return Provenance.ROUNDED in tight.provenance or bool(tight.truncation)


def sound_bound(reference: Reference, tensor: str, sequential: bool = False) -> Estimate:
    """The tight bound, with the roundings that the formula declares and with tensor cores."""
    tight = reference.tight[tensor]
    if not sequential and not may_exceed_tight(tight):
        return tight
    bounds = Bounds(reference.precision, Rounds.AS_DECLARED, sequential)
    return _widest(reference, tensor, bounds, variants_of(reference, tensor, sound=True))


def loose_bound(reference: Reference, tensor: str) -> Estimate:
    """The widest bound among the op's customary algorithms, each rounded after every step."""
    widest = _widest(reference, tensor, _loose(reference, tensor), variants_of(reference, tensor))
    if not is_gradient(tensor):
        return widest
    # Backward kernels differ more than forward ones in how they order their factors.
    spare = rounding(np.abs(widest.value), reference.precision.working) * (widest.error > 0)
    return widest.but(error=widest.error + spare)


def _loose(reference: Reference, tensor: str) -> Bounds:
    return Bounds(reference.precision, stepwise(reference, tensor), sequential=True)


def stepwise(reference: Reference, tensor: str) -> Rounds:
    """For an fp32 tensor, 16-bit roundings are allowed only before type promotion.

    A sum of products is the exception: tensor cores take 16-bit operands, whatever they return.
    """
    is_wide = reference.precision.is_wide(reference.format_of(tensor))
    is_promoted = is_wide and Provenance.OPERAND not in reference.tight[tensor].provenance
    return Rounds.UNTIL_PROMOTED if is_promoted else Rounds.EACH_STEP


def _widest(
    reference: Reference, tensor: str, bounds: Bounds, variants: Iterable[Variant]
) -> Estimate:
    widest = reference.bounded(bounds)[tensor]
    for variant in variants:
        error = reference.run(bounds, variant)[tensor].error
        widest = widest.but(error=np.fmax(widest.error, error))
    return widest


def variants_of(reference: Reference, tensor: str, sound: bool = False) -> list[Variant]:
    """The variants that affect the tensor. One with only a backward does not affect an output."""
    variants = (each for each in reference.op.variants if each.sound == sound)
    return [each for each in variants if each.formula or is_gradient(tensor)]


def defined(reference: Reference, tensor: str) -> Array:
    """Where the tensor has a true value. A gradient has none at NaN and inf."""
    value = reference.tight[tensor].value
    if not is_gradient(tensor):
        return np.ones(value.shape, bool)
    return np.asarray(np.isfinite(value) & np.isfinite(widen(reference.inputs[input_name(tensor)])))


def near_a_jump(reference: Reference, tensor: str, stepwise_too: bool = False) -> Array | None:
    """Where sound kernels may well differ by more than rounding: at a kink, or by a choice."""
    bounds = _loose(reference, tensor) if stepwise_too else Bounds(reference.precision)
    found = reference.run(bounds)[tensor]
    if Provenance.JUMP not in found.provenance:
        return None
    bounds = dataclasses.replace(bounds, likely=Provenance.SUM in found.provenance)
    either = reference.run(bounds)[tensor].error
    smooth = reference.run(dataclasses.replace(bounds, smooth=True))[tensor].error
    return np.asarray(~(either <= 2 * smooth))


def tied(reference: Reference, tensor: str) -> Array:
    """Where a gradient depends on how a tie is split."""
    estimate = reference.tight[tensor]
    if Provenance.TIE not in estimate.provenance:
        return np.zeros((), bool)
    untied = reference.bounded(Bounds(reference.precision, breaks_ties=True))[tensor].error
    return np.asarray(estimate.error > 2 * untied + reference.precision.working.ulp(estimate.value))
