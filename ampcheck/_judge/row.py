"""The judged elements of one tensor."""

from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array, Format, widen
from ampcheck._judge.measure import Derived
from ampcheck._oracle.reference import Estimate, Reference
from ampcheck._results import Element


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
        return widen(values[self.judged])

    def budget_of(self, estimates: dict[str, Estimate]) -> Derived:
        estimate = estimates[self.tensor]
        return Derived(self.pick(estimate.value), self.pick(estimate.error), self.format)

    def element(self, expected: Array, among: Array, badness: Array) -> Element:
        """The worst of the marked elements."""
        at = int(np.argmax(np.where(among, badness, -1)))
        index = np.unravel_index(np.flatnonzero(self.judged)[at], self.judged.shape)
        return Element(tuple(map(int, index)), float(self.got[at]), float(expected[at]))


def tally(marked: Array) -> str:
    return f" ({int(marked.sum()):,} of {marked.size:,} elements)" if marked.size > 1 else ""
