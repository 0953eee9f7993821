"""A kernel's exact run, as data: which roundings it keeps, and what it saw.

The kernel runs as written, with its own dtypes, branches and launches. But beside each float in
memory lies a float64, its *wide value*, and all arithmetic is done on those.
"""

import enum
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ampcheck._errors import shown_path
from ampcheck._formats import FP32, Array, Format


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{shown_path(Path(self.file))}:{self.number}"


class Way(enum.IntEnum):
    """How a line comes to round. Of two ways in one format, the later tells more."""

    CASTS = enum.auto()
    COMPUTES = enum.auto()
    MULTIPLIES = enum.auto()  # a matrix product, which rounds its operands
    ACCUMULATES = enum.auto()


class Rounding(NamedTuple):
    format: Format
    way: Way


class Writer(NamedTuple):
    """A store of a Triton kernel's program, or an op of PyTorch."""

    line: Line | None
    kernel: str | None = None
    program: tuple[int, ...] = ()


@dataclass(frozen=True)
class Shadow:
    """What lies beside a storage's elements."""

    address: int
    dtype: str  # NumPy's name
    values: Array  # the wide ones
    writers: Array  # positions in `ExactRun.writers`


@dataclass
class ExactRun:
    kept: frozenset[Line] = frozenset()  # the lines that still round as they are written
    # With a seed other than 0, every result is rounded to fp32, and what was rounded before the run
    # is moved by as much as that may have moved it. That shows how large an innocent difference is.
    seed: int = 0
    roundings: dict[Line, Rounding] = field(default_factory=dict)  # the coarsest of each line
    writers: list[Writer] = field(default_factory=lambda: [Writer(None)])
    # Each completes "the kernel ...". It says why the wide values prove nothing,
    hidden: str | None = None
    # why they may differ from the reference's though the logic is right,
    inexact: str | None = None
    # or why they may agree though it is wrong.
    stand_in: str | None = None
    quantizes: str | None = None  # a cast to fp8, which stays
    has_own_tensors: bool = False  # it reads floats that are no input, and that it did not compute
    has_tables: bool = False  # some of those are more than a mask or a single number
    has_widened_tables: bool = False  # one in fp32 holds only numbers of 16 bits

    def note(self, line: Line | None, rounding: Rounding) -> None:
        if line:
            known = self.roundings.get(line, rounding)
            self.roundings[line] = max(known, rounding, key=lambda x: (-x.format.precision, x.way))

    def rounds_to(self, line: Line | None, fmt: Format) -> Format | None:
        """The format to which this run rounds a result that the line has in `fmt`."""
        return fmt if line in self.kept else FP32 if self.seed else None

    def moved(self, values: Array, fmt: Format) -> Array:
        """Values that were rounded to `fmt` before the run. Equal arrays move alike.

        Two seeds in a row move each value to either side, so that one crosses a threshold at it.
        """
        if not self.seed:
            return values
        key = zlib.crc32(values.tobytes())
        sides = np.random.default_rng(key).choice([-1, 1], values.shape) * (-1) ** self.seed
        steps = np.random.default_rng([self.seed, key]).uniform(0.25, 0.5, values.shape) * sides
        is_moved = np.isfinite(values) & (values != 0)
        return np.where(is_moved, values + steps * fmt.ulp(np.where(is_moved, values, 1)), values)
