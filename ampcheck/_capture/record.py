"""What a capture asks for and what it finds, as plain data."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_DRAWN = "its case has statistics in place of its values"
_MERGED = "its case has the values of a like call"


@dataclass(frozen=True)
class Options:
    tensor_bytes: int
    disk_bytes: int
    max_elements: int
    max_calls: int | None = None
    keep_running: bool = False
    per_module: bool = False


class NotCovered(Exception):
    """No case can replay this call. The message says why."""


class NoFormula(Exception):
    """No bundled op stands for this call, so the call itself must be its reference."""


@dataclass
class Entry:
    """A case that is being recorded. Its tensors are described in the spec format."""

    op: str
    dtype: str
    out_dtypes: dict[str, str]  # by output, where the spec must say it
    place: str
    inputs: dict[str, dict[str, Any]]
    attrs: dict[str, Any]
    statistics: list[str]
    expression: str | None = None  # the call in Python, if it is its own reference
    mutates: tuple[str, ...] = ()
    out_shape: Any = None  # a bundled op's, which may have fewer axes than the call's
    # Of the first call's inputs, before autocast. Statistics need no digest.
    scales: tuple[float, ...] = ()
    digest: bytes | None = None
    calls: int = 0
    repeats: int = 0  # later calls with the first one's very values
    modules: list[str] = field(default_factory=list)
    # By differentiable output. None until a gradient has come.
    cotangents: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    gradients: set[str] = field(default_factory=set)

    @property
    def covered(self) -> int:
        """How many of its calls had the values that it has."""
        return 0 if self.statistics else 1 + self.repeats


@dataclass
class Record:
    entries: list[Entry] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # .npy contents by relative path
    missed: Counter[tuple[str, str]] = field(default_factory=Counter)  # by function and reason
    optimizer_calls: int = 0
    notes: set[str] = field(default_factory=set)
    gaps: set[str] = field(default_factory=set)  # what ran and was not seen, in sentences
    script_status: int = 0

    @property
    def is_partial(self) -> bool:
        return bool(self.script_status or self.gaps)

    @property
    def covered(self) -> int:
        return sum(entry.covered for entry in self.entries)

    @property
    def not_kept(self) -> Counter[tuple[str, str]]:
        """By op and reason, the calls that have a case, but not one with their values."""
        counts: Counter[tuple[str, str]] = Counter()
        for entry in self.entries:
            reason = _DRAWN if entry.statistics else _MERGED
            counts[entry.op.removeprefix("torch."), reason] += entry.calls - entry.covered
        return +counts

    @property
    def self_referenced(self) -> int:
        """How many calls have no bundled formula, and are their own reference in float64."""
        return sum(entry.calls for entry in self.entries if entry.expression)

    @property
    def calls(self) -> int:
        return sum(entry.calls for entry in self.entries) + self.missed.total()
