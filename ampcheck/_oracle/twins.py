"""Which twins stand for a sound kernel, and which for an eager framework."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Rounds
from ampcheck._oracle.budgets import stepwise, variants_of
from ampcheck._oracle.reference import THE_FORMULA, Reference
from ampcheck._oracle.tensor_cores import TO_TF32
from ampcheck._oracle.twin import Sums, Twin
from ampcheck._oracle.values import Provenance, joint_provenance
from ampcheck._rounded import rounded
from ampcheck._tensors import is_gradient

TwinKind = tuple[Twin, Variant]  # a kind of kernel: how it rounds, and its algorithm


def _twin(reference: Reference, **traits: Any) -> Twin:
    only_shifts = Provenance.MAXIMUM not in joint_provenance(list(reference.tight.values()))
    return Twin(reference.precision, skips_maxima=only_shifts, **traits)


def sound_twins(reference: Reference, tensor: str) -> list[TwinKind]:
    """fp32 inside, with the worst order of sums and with the roundings that are declared."""
    twin = _twin(reference, sums=Sums.SEQUENTIAL, spare_bits=thresholds.SPARE_BITS)
    kinds = [(twin, each) for each in (THE_FORMULA, *variants_of(reference, tensor, sound=True))]
    precision = reference.precision
    if twin.skips_maxima and is_gradient(tensor) and not precision.is_wide(precision.accumulator):
        # Autodiff does send a gradient through a shift. It is 0 but for errors, which fp32 shows.
        kinds.append((dataclasses.replace(twin, skips_maxima=False), THE_FORMULA))
    return kinds


def tensor_core_twins(reference: Reference, tensor: str) -> list[TwinKind]:
    if not reference.tight[tensor].truncation:
        return []
    return [
        (dataclasses.replace(twin, sums=Sums.TENSOR_CORES, operands=operands), variant)
        for twin, variant in sound_twins(reference, tensor)
        for operands in (TO_TF32 if reference.precision.tested.rounds_operands else [None])
    ]


def eager_twins(reference: Reference, tensor: str) -> list[TwinKind]:
    """Each customary algorithm, rounded after every step."""
    twin = _twin(reference, rounds=stepwise(reference, tensor))
    return [(twin, each) for each in (THE_FORMULA, *variants_of(reference, tensor))]


def saved_output_twins(reference: Reference, tensor: str) -> list[TwinKind]:
    """fp32 inside, with a backward that reads the output as it was stored."""
    twin = Twin(reference.precision)
    variants = variants_of(reference, tensor) if is_gradient(tensor) else []
    return [(twin, _reading_rounded_output(each)) for each in variants if each.backward]


@functools.cache
def _reading_rounded_output(variant: Variant) -> Variant:
    def backward(cotangent: Any, out: Any, **arguments: Any) -> Any:
        assert variant.backward
        return variant.backward(cotangent, rounded(out), **arguments)

    return dataclasses.replace(variant, backward=backward)


def tf32_twins(reference: Reference, tensor: str) -> list[TwinKind]:
    """Kernels that use TF32 where fp32 is under test."""
    precision = reference.precision
    if Provenance.PRODUCT not in reference.tight[tensor].provenance or precision.is_low:
        return []
    return [(Twin(precision, operands=each), THE_FORMULA) for each in TO_TF32]


def with_other_seeds(kind: TwinKind, count: int) -> list[TwinKind]:
    twin, variant = kind
    return [(dataclasses.replace(twin, seed=seed), variant) for seed in range(1, count + 1)]


def result_of(kind: TwinKind, reference: Reference, tensor: str) -> Array:
    """What that kernel would return, in float64."""
    twin, variant = kind
    return twin.output(reference.run(twin, variant)[tensor].value, reference.format_of(tensor))


def out_of_fp32_range(reference: Reference, tensor: str) -> Iterator[Array]:
    """For each customary algorithm that leaves fp32's range, the elements that this affects."""
    watch = Twin(reference.precision, Rounds.NOWHERE, watches_range=True)
    for variant in (THE_FORMULA, *variants_of(reference, tensor)):
        found = reference.run(watch, variant)[tensor]
        if Provenance.OUT_OF_RANGE in found.provenance:
            yield np.isnan(found.value)
