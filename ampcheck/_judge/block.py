"""The judged elements of one block of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

from ampcheck._formats import Array, Format, Shape, bits_of, widen
from ampcheck._judge.distances import DerivedBudget
from ampcheck._judge.figures import SHOWN_ELEMENTS, Finding, WorstElement
from ampcheck._judge.scope import as_judged
from ampcheck._oracle.budgets import sound_bound
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.twins import TwinKind, result_of
from ampcheck._oracle.values import Estimate
from ampcheck._results import Element
from ampcheck._results.reasons import Reason


@dataclass(frozen=True)
class JudgedBlock:
    reference: Reference
    tensor: str
    corner: Shape  # where the block starts in the whole tensor
    judged: Array  # a mask in the block's shape
    values: Array  # the block, as the kernel returned it

    @lazy
    def got(self) -> Array:
        return self.pick(as_judged(self.values, self.reference, self.tensor))

    @property
    def format(self) -> Format:
        return self.reference.format_of(self.tensor)

    @property
    def estimate(self) -> Estimate:
        return self.reference.tight[self.tensor]

    @lazy
    def tight(self) -> DerivedBudget:
        return self.budget_of(self.estimate)

    @lazy
    def sound(self) -> DerivedBudget:
        bound = sound_bound(self.reference, self.tensor)
        return self.tight if bound is self.estimate else self.budget_of(bound)

    @lazy
    def _is_whole(self) -> bool:
        return bool(self.judged.all())

    def pick(self, values: Array) -> Array:
        """The judged elements, flat and in float64."""
        return widen(np.ravel(values) if self._is_whole else values[self.judged])

    def spread(self, picked: Array) -> Array:
        """The inverse of `pick`, with zeros for the rest."""
        if self._is_whole:
            return picked.reshape(self.judged.shape)
        values = np.zeros(self.judged.shape, picked.dtype)
        values[self.judged] = picked
        return values

    def budget_of(self, estimate: Estimate) -> DerivedBudget:
        return DerivedBudget(self.pick(estimate.value), self.pick(estimate.error), self.format)

    def twin(self, kind: TwinKind) -> Array:
        """That twin's result."""
        if kind not in self._twins:
            self._twins[kind] = self.pick(result_of(kind, self.reference, self.tensor))
        return self._twins[kind]

    @lazy
    def _twins(self) -> dict[TwinKind, Array]:
        return {}

    def finding(
        self, reason: Reason | None, marked: Array, badness: Array, got: Array, expected: Array
    ) -> Finding:
        """Of the marked elements. With no reason, it has the one worst of all."""
        if reason is None:
            places = [int(np.argmax(badness))]
        else:
            among = np.flatnonzero(marked)
            ranking, places = badness[among], []
            for _ in range(min(SHOWN_ELEMENTS, len(among))):
                places.append(int(among[at := np.argmax(ranking)]))
                ranking[at] = -1
        flat = places if self._is_whole else np.flatnonzero(self.judged)[places]
        indices = (self._in_whole(np.unravel_index(at, self.judged.shape)) for at in flat)
        worst = tuple(
            WorstElement(
                float(badness[at]), Element(index, float(got[at]), float(expected[at])), reason
            )
            for at, index in zip(places, indices, strict=True)
        )
        if reason is None:
            return Finding(worst=worst)
        mask, axes = self.spread(marked), range(self.judged.ndim)
        hit = [np.flatnonzero(mask.any(tuple(at for at in axes if at != axis))) for axis in axes]
        first, last = (self._in_whole([each[end] for each in hit]) for end in (0, -1))
        return Finding(reason, worst, len(among), first, last)

    def _in_whole(self, index: Sequence[SupportsInt]) -> Shape:
        return tuple(int(at) + start for at, start in zip(index, self.corner, strict=True))

    def profile(self, ulps: Array) -> tuple[tuple[float, float], ...]:
        """The most ULPs in each of 64 ranges of the one input, with the input that has them."""
        (x,) = self.reference.inputs.values()
        values, ranges = self.pick(x), bits_of(x)[self.judged] >> (8 * x.itemsize - 6)
        most = np.zeros(64)
        np.maximum.at(most, ranges, ulps)
        peaks = np.flatnonzero((ulps == most[ranges]) & np.isfinite(values))
        peaks = peaks[np.unique(ranges[peaks], return_index=True)[1]]
        return tuple(sorted((float(values[at]), float(f"{ulps[at]:.3g}")) for at in peaks))
