"""Tied gradients: equal elements may split a cotangent in any way that keeps sign and sum."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Arithmetic, Float32
from ampcheck._oracle.bounds import FP32_ROUNDING, Bounds
from ampcheck._oracle.reference import Reference, Tensors
from ampcheck._oracle.values import Estimate, Provenance
from ampcheck._tensors import OUT, gradient_name, is_gradient


@dataclass(frozen=True)
class _Shares:
    tied: Array
    value: Array
    mass: Array  # the group's sum of |cotangent| times its size, for the error of summing it

    def put_into(self, gradient: Estimate, unit: float) -> Estimate:
        own = unit * np.abs(self.value) + FP32_ROUNDING * self.mass
        value = np.where(self.tied, self.value, gradient.value)
        error, provenance = np.where(self.tied, own, gradient.error), gradient.provenance
        return gradient.but(value=value, error=error, provenance=provenance & ~Provenance.TIE)


def with_ties_like(reference: Reference, got: Mapping[str, Array]) -> Reference:
    """The reference, with each tie split in the valid way that is closest to the kernel's."""
    if reference.op.tie_groups is None or not any(map(is_gradient, got)):
        return reference
    shares: dict[Reference, dict[str, _Shares]] = {}

    def method(asking: Reference, arithmetic: Arithmetic, variant: Variant) -> Tensors:
        # With flushed inputs, there are other ties.
        is_same = asking.inputs is reference.inputs and asking.attrs is reference.attrs
        base = reference if is_same else asking.but(method=reference.method)
        found = base.run(arithmetic, variant)
        if not base.wants_gradients:
            return found
        if asking not in shares:
            shares[asking] = _shares(base, got)
        unit = 0.0
        if isinstance(arithmetic, Bounds) and arithmetic.rounds.rounds_after(Provenance.NARROW):
            unit = 3 * base.precision.working.unit_roundoff  # a count, its reciprocal, a product
        return found | {name: x.put_into(found[name], unit) for name, x in shares[asking].items()}

    return reference.but(method=method)


def _shares(reference: Reference, got: Mapping[str, Array]) -> dict[str, _Shares]:
    assert reference.op.tie_groups
    inputs = {gradient_name(name): x for name, x in reference.wide_inputs.items()}
    scopes = reference.op.tie_groups(**reference.wide_inputs, **reference.attrs)
    usable = all(name in got and got[name].shape == x.shape for name, x in inputs.items())
    if scopes is None or not usable:
        return {}

    def joined(tensors: Mapping[str, Array]) -> Array:
        return np.concatenate([widen(tensors[name]).ravel() for name in inputs])

    # As a complex number, a group id and a value sort as one key. NaN ties with nothing.
    keys = joined(dict(zip(inputs, scopes, strict=True))).astype(complex)
    keys.imag = joined(inputs)
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True, equal_nan=False)

    def per_group(values: Array) -> Array:
        return np.bincount(group, values, len(counts))[group]

    run, cotangent = reference.evaluation(Float32()), reference.cotangent.astype(np.float32)
    low, high = (
        per_group(joined(run.gradients({OUT: part(cotangent, 0)})))
        for part in (np.minimum, np.maximum)
    )
    defined = np.isfinite(per_group(joined({n: reference.tight[n].value for n in inputs})))
    tied = (counts[group] > 1) & (high > low) & defined
    with np.errstate(all="ignore"):
        kept = np.clip(np.nan_to_num(joined(got)), low, high)
        # What is missing from the sum is spread as rounding would have spread it.
        room = reference.precision.working.ulp(kept)
        value = kept + (low + high - per_group(kept)) * room / per_group(room)
        mass = (high - low) * np.minimum(counts[group], 4) * room / per_group(room)
    edges = np.cumsum([x.size for x in inputs.values()])[:-1]
    parts = zip(*(np.split(each, edges) for each in (tied, value, mass)), strict=True)
    return {
        name: _Shares(*(each.reshape(x.shape) for each in part))
        for (name, x), part in zip(inputs.items(), parts, strict=True)
    }
