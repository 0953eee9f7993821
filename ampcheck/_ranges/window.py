"""The loss scales that work."""

import math
from typing import NamedTuple

from ampcheck._formats import Format
from ampcheck._ranges.tally import Tally

MOST_LOST = 0.01


class Window(NamedTuple):
    """Powers of two by which the loss could be multiplied. It is empty if `min` is the larger."""

    min: float
    max: float

    @property
    def is_open(self) -> bool:
        return self.min <= self.max

    @property
    def middle(self) -> float:
        return float(2.0 ** math.ceil(math.log2(self.min * self.max) / 2))


def window_of(gradients: Tally, fmt: Format) -> Window | None:
    """None if no gradient was nonzero."""
    if not (gradients.largest and gradients.counts.any()):
        return None
    most = 2.0 ** math.floor(math.log2(fmt.largest) - math.log2(gradients.largest))
    least = fmt.smallest / 2 / gradients.percentile(MOST_LOST)
    return Window(least, most)
