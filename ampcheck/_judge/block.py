"""Where in a block of a tensor its worst elements are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

from ampcheck._formats import Array, Shape, bits_of
from ampcheck._judge.figures import SHOWN_ELEMENTS, Misses, WorstElement
from ampcheck._oracle.evidence import Evidence
from ampcheck._results import Element
from ampcheck._results.reasons import Reason


@dataclass(frozen=True)
class Block:
    evidence: Evidence
    corner: Shape  # where the block starts in the whole tensor

    def misses(
        self, reason: Reason | None, marked: Array, badness: Array, got: Array, expected: Array
    ) -> Misses:
        """Of the marked elements. With no reason, it has the one worst of all."""
        judged = self.evidence.judged
        if reason is None:
            places = [int(np.argmax(badness))]
        else:
            among = np.flatnonzero(marked)
            ranking, places = badness[among], []
            for _ in range(min(SHOWN_ELEMENTS, len(among))):
                places.append(int(among[at := np.argmax(ranking)]))
                ranking[at] = -1
        flat = places if self.evidence.is_whole else np.flatnonzero(judged)[places]
        indices = (self._in_whole(np.unravel_index(at, judged.shape)) for at in flat)
        worst = tuple(
            WorstElement(
                float(badness[at]), Element(index, float(got[at]), float(expected[at])), reason
            )
            for at, index in zip(places, indices, strict=True)
        )
        if reason is None:
            return Misses(worst=worst)
        mask, axes = self.evidence.spread(marked), range(judged.ndim)
        hit = [np.flatnonzero(mask.any(tuple(at for at in axes if at != axis))) for axis in axes]
        first, last = (self._in_whole([each[end] for each in hit]) for end in (0, -1))
        return Misses(reason, worst, len(among), first, last)

    def _in_whole(self, index: Sequence[SupportsInt]) -> Shape:
        return tuple(int(at) + start for at, start in zip(index, self.corner, strict=True))

    def profile(self, ulps: Array) -> tuple[tuple[float, float], ...]:
        """The most ULPs in each of 64 ranges of the one input, with the input that has them."""
        (x,) = self.evidence.reference.inputs.values()
        values = self.evidence.pick(x)
        ranges = bits_of(x)[self.evidence.judged] >> (8 * x.itemsize - 6)
        most = np.zeros(64)
        np.maximum.at(most, ranges, ulps)
        peaks = np.flatnonzero((ulps == most[ranges]) & np.isfinite(values))
        peaks = peaks[np.unique(ranges[peaks], return_index=True)[1]]
        return tuple(sorted((float(values[at]), float(f"{ulps[at]:.3g}")) for at in peaks))
