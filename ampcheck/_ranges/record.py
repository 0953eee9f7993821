"""What the watch finds, as plain data."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ampcheck._formats import Array, Format
from ampcheck._ranges.histogram import Histogram


class Pass(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    WEIGHTS = "weights"  # a parameter as it was when its model first ran


class Site(NamedTuple):
    """Where an op ran. In backward, the module and the lines are those of its forward op."""

    module: str  # empty outside of any module
    op: str
    pass_: Pass
    file: str | None = None
    line: int | None = None
    library: str | None = None  # the `file:line` of an installed package that made the call
    forward_op: str | None = None
    is_scaled: bool = False  # its values grow with the loss scale


NOWHERE = Site("", "", Pass.FORWARD)


class Cause(StrEnum):
    OVERFLOW = "overflow"  # the true result is finite
    UNDEFINED = "undefined"  # it is not, as of 0/0 or log(0)
    UNDERFLOW = "underflow"  # predicted: a divisor, or the argument of a log, would be zero
    UNSEEN = "unseen"  # the op got it from something that is not watched
    WRITTEN = "written"  # the script asked for it


@dataclass(frozen=True)
class Fault:
    """The start of an inf or a NaN."""

    order: int  # how many ops had run
    site: Site
    cause: Cause
    dtype: str
    is_nan: bool = False
    magnitude: float | None = None  # of the value that does not fit
    is_predicted: bool = False

    @property
    def is_curable(self) -> bool:
        """Whether a smaller loss scale would prevent it."""
        return self.site.is_scaled and self.cause is Cause.OVERFLOW


@dataclass
class Scaler:
    """What a GradScaler did. Gradients are counted as if its scale had never changed."""

    first_scale: float
    scale: float
    steps: int = 0
    skipped: int = 0
    skipped_last: int = 0  # in a row, at the end


@dataclass
class Updates:
    """Estimated numbers of nonzero changes to a module's weights, and of those lost to rounding."""

    wanted: float = 0
    lost: float = 0

    def add(self, before: Array, after: Array, fmt: Format, weight: float) -> None:
        """Counts one step of a sample of the weights, `weight` times."""
        with np.errstate(invalid="ignore"):
            change, stored = after - before, fmt.nearest(before)
            wanted = np.isfinite(change) & (change != 0)
            lost = wanted & (fmt.nearest(stored + change) == stored)
        self.wanted += weight * int(wanted.sum())
        self.lost += weight * int(lost.sum())


class Key(NamedTuple):
    module: str
    pass_: Pass
    dtype: str  # as PyTorch spells it
    is_scaled: bool = False


@dataclass
class Record:
    ops: int = 0  # that gave a float tensor
    backward_passes: int = 0
    histograms: dict[Key, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    leaves: Histogram = field(default_factory=Histogram)  # the gradients stored in a `grad`
    updates: dict[Key, Updates] = field(default_factory=lambda: defaultdict(Updates))
    products: Counter[str] = field(default_factory=Counter)  # matrix products, by dtype
    faults: list[Fault] = field(default_factory=list)  # those that are findings
    discarded: list[Fault] = field(default_factory=list)  # the script dropped their values
    predicted: dict[tuple[Site, str], Fault] = field(default_factory=dict)  # by site and dtype
    saturated: set[Site] = field(default_factory=set)  # their overflows changed nothing
    scaler: Scaler | None = None
    notes: set[str] = field(default_factory=set)
    gaps: set[str] = field(default_factory=set)  # what ran and was not seen, in sentences
    has_failed: bool = False  # ampcheck could not measure some op

    @property
    def growth(self) -> float:
        """A GradScaler's scale now, over its first one."""
        return self.scaler.scale / self.scaler.first_scale if self.scaler else 1.0
