"""The loss scales that work."""

import math
from typing import NamedTuple

from ampcheck._formats import Format
from ampcheck._ranges.histogram import Histogram

MOST_LOST = 0.01
# Of a module's summed magnitudes. For a bell curve, that is the smallest 1% of them.
_NEGLIGIBLE = 1e-4
_MARGIN = 1.25  # a kernel's partial sums can be larger than its result
_ROOM = 16


class Window(NamedTuple):
    """Powers of two by which the loss could be multiplied. It is empty if `min` is the larger."""

    min: float
    max: float

    @property
    def is_open(self) -> bool:
        return self.min <= self.max

    @property
    def advised(self) -> float:
        """The scale to choose: high, since subnormals lose digits, but with room for a spike."""
        middle = 2.0 ** math.ceil(math.log2(self.min * self.max) / 2)
        return max(middle, self.max / _ROOM)


def window_of(modules: list[Histogram], leaves: Histogram, fmt: Format) -> Window | None:
    """The scales that fit the modules' gradients and each `grad`. None if all are zero."""
    # Most of a softmax's gradient is far too small to matter, and would close every window.
    flowing = sum((each.with_tail_raised(_NEGLIGIBLE) for each in modules), Histogram())
    if not (flowing.largest and flowing.counts.any()):
        return None
    most = 2.0 ** math.floor(math.log2(fmt.largest / _MARGIN) - math.log2(flowing.largest))
    if flowing.largest <= fmt.largest:  # the present scale needs no margin, since it was tried
        most = max(most, 1.0)
    smallest = min(each.percentile(MOST_LOST) for each in (flowing, leaves) if each.counts.any())
    return Window(fmt.smallest / 2 / smallest, most)
