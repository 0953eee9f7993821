"""Gradients of the parameters that all rows share, added up a block of rows at a time."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ampcheck._formats import Array, widen
from ampcheck._ops import Variant
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.blocks import BLOCK
from ampcheck._oracle.bounds import Bounded, Bounds, flushable
from ampcheck._oracle.primitive import Primitive
from ampcheck._oracle.reference import THE_FORMULA, Estimate, Reference
from ampcheck._oracle.traced import Node, Traced
from ampcheck._tensors import gradient_name, input_name, is_gradient


@dataclass(frozen=True)
class Summed(Reference):
    """Gives each row parameters of its own. Their gradients are the terms of the sum."""

    block_size: int = field(default=BLOCK, kw_only=True)

    def defined(self, tensor: str) -> Array:
        parameter = widen(self.inputs[input_name(tensor)])
        return np.asarray(np.isfinite(self.tight[tensor].value) & np.isfinite(parameter))

    def run(self, arithmetic: Float32, variant: Variant = THE_FORMULA) -> dict[str, Array]:
        partial_sums: dict[str, Any] = defaultdict(float)
        for rows in self._rows():
            run = rows.evaluation(arithmetic, variant)
            for name, terms in run.gradients(rows.cotangent.astype(np.float32), self.wrt).items():
                partial_sums[name] += _as_rows(terms).sum(0, np.float64)
        stored = {  # one last step, in which the arithmetic rounds the sum or sees it overflow
            name: (Traced(arithmetic, Node(total)) * 1.0).node.data
            for name, total in partial_sums.items()
        }
        return {name: self.format_of(name).nearest(total) for name, total in stored.items()}

    def estimates_by(self, variant: Variant, bounds: Bounds) -> dict[str, Estimate]:
        sums = {gradient_name(name): _Sum(self.inputs[name].size) for name in self.wrt or ()}
        with np.errstate(all="ignore"):
            for rows in self._rows():
                for name, terms in rows.estimates_by(variant, bounds).items():
                    if is_gradient(name):
                        sums[name].add(terms, bounds.sequential)
            return {name: total.estimate(bounds) for name, total in sums.items()}

    def _rows(self) -> Iterator[Reference]:
        """In order, since one accumulator's drift depends on it."""
        width = self.out_shape[-1]
        x, cotangent = (each.reshape(-1, width) for each in (self.inputs["x"], self.cotangent))
        # The op's own shape rule would object to parameters in the shape of x.
        op = dataclasses.replace(self.op, shape=lambda x, *_, **__: x.shape)
        whole = dataclasses.replace(Reference(**self.fields()), op=op)
        step = max(self.block_size // (2 * width), 1)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            inputs = {
                name: np.broadcast_to(each, x[rows].shape)
                for name, each in self.inputs.items()
                if name != "x"
            }
            yield dataclasses.replace(
                whole, inputs={"x": x[rows], **inputs}, draw_cotangent=cotangent[rows].reshape
            )


class _Sum:
    """All that the bound of a sum needs to know of the terms so far."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self.value, self.error, self.mass, self.worst_drift = np.zeros((4, size))
        self.in_fp32, self.in_float64 = np.zeros(size, np.float32), np.zeros(size)

    def add(self, terms: Estimate, drifts: bool) -> None:
        rows = _as_rows(terms.value)
        if drifts:
            narrow = rows.astype(np.float32)
            fp32, exact, mass = (
                np.cumsum(np.vstack([before, more]), axis=0)[1:]
                for before, more in (
                    (self.in_fp32, narrow),
                    (self.in_float64, narrow),
                    (self.mass, np.abs(rows)),
                )
            )
            strayed = np.fmax.reduce(np.abs(fp32 - exact) / mass)
            self.worst_drift = np.fmax(self.worst_drift, strayed)
            self.in_fp32, self.in_float64 = fp32[-1], exact[-1]
        self.count += len(rows)
        self.value = self.value + rows.sum(0)
        self.mass = self.mass + np.abs(rows).sum(0)
        self.error = self.error + _as_rows(flushable(Bounded(terms.value, terms.error))).sum(0)

    def estimate(self, bounds: Bounds) -> Estimate:
        step = Primitive(
            lambda xp: self.mass, terms=self.count, drift=lambda: self.worst_drift * self.mass
        )
        own = bounds.own_error(step, Bounded(self.value), []) if self.count > 1 else 0
        return Estimate(self.value, np.where(np.isfinite(self.value), self.error + own, 0))


def _as_rows(terms: Array | None) -> Array:
    assert terms is not None
    return terms.reshape(-1, terms.shape[-1])
