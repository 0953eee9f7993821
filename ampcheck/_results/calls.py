"""A test's call of `compare`, `check` or another public function, as a results file keeps it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum

from ampcheck._errors import printable


class Ending(StrEnum):
    """Of a test."""

    FINISHED = "finished"  # it has made all the calls that it has
    STOPPED = "stopped"  # it failed or was skipped on the way
    GONE = "gone"  # the baseline has it, and the suite no longer does


@dataclass(frozen=True)
class Options:
    """The arguments by which a call may check more, or less."""

    cases: tuple[str, ...] = ()  # the only ones that a comparison runs
    effort: float = 1
    keep: tuple[str, ...] = ()
    assume: str | None = None  # its code
    may_overwrite: tuple[str, ...] = ()
    strict: bool = False
    arguments: str | None = None  # those of the example that are no tensors


@dataclass(frozen=True)
class Call:
    options: Options = Options()
    varies: bool = False  # whether it makes up further cases from the example
    values: str | None = None  # a digest of the example's values, and of the seed
    test: str = ""
    source: str = ""  # its `file:line`
    expected: tuple[str, ...] = ()  # the ids of rows whose findings the test itself accepts
    lack: str | None = None  # why it proves too little, which no baseline excuses


def arguments_text(values: Mapping[str, object]) -> str | None:
    """As in `causal=True, eps=1e-05`. Other objects are left out, since they have addresses."""
    texts = {
        name: f"{x:.6g}" if isinstance(x, float) else printable(repr(x))
        for name, x in values.items()
        if _is_plain(x)
    }
    return ", ".join(f"{name}={texts[name]}" for name in sorted(texts)) or None


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | Enum | None)


def call_name(test: str, number: int) -> str:
    """Of a test's call, counted from 1. It begins the ids of the call's rows."""
    return test + f"#{number}" * (number > 1)


def test_of(call: str) -> str:
    return re.sub(r"#\d+$", "", call)


def within(call: str, key: str) -> str:
    return f"{call}::{key}"
