"""Tied gradients: equal rivals may share their cotangent in any way that keeps its sign and sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.bounds import FP32_ROUNDING
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._tensors import gradient_name


def settled(reference: Reference, gradients: Mapping[str, Array]) -> Reference:
    """The reference, with its ties shared out as nearly like the kernel's as is right."""
    if reference.op.rivals is None or not gradients:
        return reference
    return _Settled(**reference.fields(), base=reference, got=gradients)


@dataclass(frozen=True)
class _Shares:
    tied: Array
    value: Array
    mass: Array  # the group's sum of |cotangent| times its size, for the error of summing it


@dataclass(frozen=True)
class _Settled(Reference):
    base: Reference = field(kw_only=True)
    got: Mapping[str, Array] = field(kw_only=True)

    @lazy
    def tight(self) -> dict[str, Estimate]:
        return self._with_shares(self.base.tight, 0)

    @lazy
    def sequential(self) -> dict[str, Estimate]:
        return self._with_shares(self.base.sequential, 0)

    @lazy
    def loose(self) -> dict[str, Estimate]:
        # A count, its reciprocal and a product.
        return self._with_shares(self.base.loose, 3 * self.format.unit_roundoff)

    @lazy
    def twins(self) -> list[dict[str, Array]]:
        return [
            twin | {name: np.where(s.tied, s.value, twin[name]) for name, s in self._shares.items()}
            for twin in self.base.twins
        ]

    @lazy
    def with_flushed_inputs(self) -> Reference | None:
        flushed = self.base.with_flushed_inputs
        return flushed and settled(flushed, self.got)

    @lazy
    def with_rounded_scalars(self) -> Reference | None:
        return self.base.with_rounded_scalars

    def tied(self, tensor: str) -> Array:
        shares = self._shares.get(tensor)
        return np.zeros_like(shares.tied) if shares else self.base.tied(tensor)

    def _with_shares(self, estimates: dict[str, Estimate], unit: float) -> dict[str, Estimate]:
        return estimates | {
            name: Estimate(
                np.where(share.tied, share.value, estimates[name].value),
                np.where(
                    share.tied,
                    unit * np.abs(share.value) + FP32_ROUNDING * share.mass,
                    estimates[name].error,
                ),
            )
            for name, share in self._shares.items()
        }

    @lazy
    def _shares(self) -> dict[str, _Shares]:
        assert self.op.rivals
        inputs = {gradient_name(name): x for name, x in self.wide_inputs.items()}
        scopes = self.op.rivals(**self.wide_inputs, **self.attrs)
        usable = all(n in self.got and self.got[n].shape == x.shape for n, x in inputs.items())
        if scopes is None or not usable:
            return {}

        def joined(tensors: Mapping[str, Array]) -> Array:
            return np.concatenate([widen(tensors[name]).ravel() for name in inputs])

        # As a complex number, a scope and a value sort as one key. NaN ties with nothing.
        keys = joined(dict(zip(inputs, scopes, strict=True))).astype(complex)
        keys.imag = joined(inputs)
        _, group, counts = np.unique(keys, return_inverse=True, return_counts=True, equal_nan=False)

        def per_group(values: Array) -> Array:
            return np.bincount(group, values, len(counts))[group]

        run, cotangent = self.evaluation(Float32()), self.base.cotangent.astype(np.float32)
        low, high = (
            per_group(joined(run.gradients(part(cotangent, 0))))
            for part in (np.minimum, np.maximum)
        )
        defined = np.isfinite(per_group(joined({n: self.base.tight[n].value for n in inputs})))
        tied = (counts[group] > 1) & (high > low) & defined
        with np.errstate(all="ignore"):
            kept = np.clip(np.nan_to_num(joined(self.got)), low, high)
            # What is missing from the sum is spread as rounding would have spread it.
            room = self.format.ulp(kept)
            value = kept + (low + high - per_group(kept)) * room / per_group(room)
            mass = (high - low) * np.minimum(counts[group], 4) * room / per_group(room)
        edges = np.cumsum([x.size for x in inputs.values()])[:-1]
        parts = zip(*(np.split(each, edges) for each in (tied, value, mass)), strict=True)
        return {
            name: _Shares(*(each.reshape(x.shape) for each in part))
            for (name, x), part in zip(inputs.items(), parts, strict=True)
        }
