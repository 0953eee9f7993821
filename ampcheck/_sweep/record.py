"""What a sweep has found so far. Parts add up to the same record in any order."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ampcheck._formats import FORMATS
from ampcheck._judge.squares import Squares
from ampcheck._results import Status, Verdict

VALUES = 2**16  # a pair's number is x's bits times this, plus y's bits
_ROWS = 256  # values of x in a slab, which is one part of a sweep

# The histogram's classes. Between the last two come the powers of two, as "1", "2", "4" ULPs.
EQUAL, ROUNDED, NOT_FINITE = "equal", "correctly_rounded", "not_finite"


@dataclass(frozen=True)
class Pair:
    number: int  # x's bits times 65,536, plus y's bits
    x: float
    y: float
    got: float
    expected: float
    ulps: float


@dataclass(frozen=True)
class Finding:
    status: Status
    reason: str | None
    detail: str | None
    budget_used: float = 0
    pair: Pair | None = None

    @classmethod
    def of(cls, verdict: Verdict, pair: Pair | None = None) -> "Finding":
        return cls(verdict.status, verdict.reason, verdict.detail, verdict.budget_used or 0, pair)


@dataclass(frozen=True)
class Found:
    slabs: tuple[int, ...] = ()  # those that are done
    histogram: dict[str, int] = field(default_factory=dict)
    outside: int = 0  # pairs beyond the tight budget
    unjudged: int = 0
    worst: Pair | None = None  # in ULPs
    finding: Finding | None = None  # the gravest
    caveats: dict[str, str] = field(default_factory=dict)
    # By slab, since sums of floats would depend on the order in which the slabs were done.
    squares: dict[int, Squares] = field(default_factory=dict)

    @property
    def total(self) -> Squares | None:
        """None for a comparison, and for a sweep with parts that were stored without them."""
        has_all = self.squares and len(self.squares) == len(self.slabs)
        return sum(self.squares.values(), Squares()) if has_all else None

    def __add__(self, other: "Found") -> "Found":
        pairs = filter(None, (self.worst, other.worst))
        findings = filter(None, (self.finding, other.finding))
        return Found(
            tuple(sorted({*self.slabs, *other.slabs})),
            dict(sorted((Counter(self.histogram) + Counter(other.histogram)).items(), key=_order)),
            self.outside + other.outside,
            self.unjudged + other.unjudged,
            max(pairs, key=lambda pair: (pair.ulps, -pair.number), default=None),
            max(findings, key=_severity, default=None),
            self.caveats | other.caveats,
            {
                slab: self.squares.get(slab, Squares()) + other.squares.get(slab, Squares())
                for slab in sorted({*self.squares, *other.squares})
            },
        )


@dataclass(frozen=True)
class Sweep:
    op: str
    dtype: str
    backend: str
    place: str
    kernel: str | None
    digest: str  # of ampcheck's version and the kernel's file
    library: dict[str, Any] = field(default_factory=dict)  # its versions and the device
    found: Found = field(default_factory=Found)
    stopped_by: Finding | None = None  # why the kernel gave no result to judge
    in_progress: bool = True  # it has parts to go, or its command was cut short after it
    modules: dict[str, str] = field(default_factory=dict)  # that the kernel imported, by digest

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.op, self.dtype, self.backend, self.place, self.kernel

    @property
    def values(self) -> int:
        return 1 << FORMATS[self.dtype].bits

    @property
    def slabs(self) -> int:
        return max(self.values // _ROWS, 1)

    @property
    def is_complete(self) -> bool:
        return len(self.found.slabs) == self.slabs

    def plus(self, found: Found) -> "Sweep":
        return dataclasses.replace(self, found=self.found + found)


def _severity(finding: Finding) -> tuple[int, float, int]:
    return finding.status.severity, finding.budget_used, -finding.pair.number if finding.pair else 0


def _order(entry: tuple[str, int]) -> float:
    name, _ = entry
    return float({EQUAL: "0", ROUNDED: "0.5", NOT_FINITE: "inf"}.get(name, name))
