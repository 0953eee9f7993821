"""What a capture asks for and what it finds, as plain data."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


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
    calls: int = 0
    modules: list[str] = field(default_factory=list)
    # By differentiable output. None until a gradient has come.
    cotangents: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    gradients: set[str] = field(default_factory=set)


@dataclass
class Record:
    entries: list[Entry] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # .npy contents by relative path
    missed: Counter[tuple[str, str]] = field(default_factory=Counter)  # by function and reason
    optimizer_calls: int = 0
    notes: set[str] = field(default_factory=set)

    @property
    def covered(self) -> int:
        return sum(entry.calls for entry in self.entries)

    @property
    def self_referenced(self) -> int:
        """How many calls have no bundled formula, and are their own reference in float64."""
        return sum(entry.calls for entry in self.entries if entry.expression)

    @property
    def calls(self) -> int:
        return self.covered + self.missed.total()
