"""The judged elements of one tensor."""

from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format, widen
from ampcheck._judge.measure import Derived
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._results import Element

SHOWN_ELEMENTS = 5  # of a finding
Ranked = tuple[float, Element]  # an element, after its badness


@dataclass(frozen=True)
class Row:
    reference: Reference
    tensor: str
    judged: Array  # a mask in the tensor's shape
    got: Array  # flat float64, as is all that `pick` returns

    @property
    def format(self) -> Format:
        return self.reference.format_of(self.tensor)

    def pick(self, values: Array) -> Array:
        return picked(values, self.judged)

    def budget_of(self, estimates: dict[str, Estimate]) -> Derived:
        estimate = estimates[self.tensor]
        return Derived(self.pick(estimate.value), self.pick(estimate.error), self.format)

    def worst(self, expected: Array, among: Array | None, badness: Array) -> list[Ranked]:
        """The worst of the marked elements, worst first. With no marks, the one worst of all."""
        if among is None:
            places = [int(np.argmax(badness))]
        else:
            marked = np.flatnonzero(among)
            ranking, places = badness[marked], []
            for _ in range(min(SHOWN_ELEMENTS, len(marked))):
                places.append(int(marked[at := np.argmax(ranking)]))
                ranking[at] = -1
        flat = places if self.judged.all() else np.flatnonzero(self.judged)[places]
        indices = (tuple(map(int, np.unravel_index(at, self.judged.shape))) for at in flat)
        return [
            (float(badness[at]), Element(index, float(self.got[at]), float(expected[at])))
            for at, index in zip(places, indices, strict=True)
        ]

    def profile(self, ulps: Array) -> tuple[tuple[float, float], ...]:
        """The most ULPs in each of 64 ranges of the one input, with the input that has them."""
        (x,) = self.reference.inputs.values()
        values, ranges = self.pick(x), x[self.judged].view(np.uint16) >> 10
        most = np.zeros(64)
        np.maximum.at(most, ranges, ulps)
        peaks = np.flatnonzero((ulps == most[ranges]) & np.isfinite(values))
        peaks = peaks[np.unique(ranges[peaks], return_index=True)[1]]
        return tuple(sorted((float(values[at]), float(f"{ulps[at]:.3g}")) for at in peaks))


def picked(values: Array, judged: Array) -> Array:
    return widen(np.ravel(values) if judged.all() else values[judged])
