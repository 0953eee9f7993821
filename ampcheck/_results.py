"""The result record and its JSON form."""

import dataclasses
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

FORMAT = 1


class Status(StrEnum):
    """From best to worst."""

    SKIPPED = "skipped"
    PASS = "pass"
    UNSUPPORTED = "unsupported"
    WARN = "warn"
    FAIL = "fail"
    ERROR = "error"

    @property
    def severity(self) -> int:
        return list(Status).index(self)


BLIND, NOTHING_JUDGED = "blind", "nothing_judged"


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str | None = None  # a short, stable code
    detail: str | None = None  # a sentence for people
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: float | None = None
    budget_used: float | None = None
    judged: int | None = None
    unjudged: int | None = None
    blind: int | None = None
    worst: Element | None = None
    caveats: tuple[str, ...] = ()  # ways in which the run was not what the case asked for

    @property
    def measured(self) -> bool:
        judged = self.status in (Status.PASS, Status.WARN, Status.FAIL)
        return judged and self.reason != NOTHING_JUDGED


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    backend: str
    place: str
    dtype: str
    tensor: str
    verdict: Verdict
    kernel: str | None  # the user's function, if it ran in place of the backend's op
    coverage: str  # `exhaustive` if the figures hold for every input value, else `sampled`
    source: str  # the case's `file:line`
    command: str  # repeats this check

    @property
    def id(self) -> str:
        return "/".join((self.op, self.case, self.backend, self.place, self.dtype, self.tensor))


@dataclass(frozen=True)
class Run:
    environment: dict[str, Any]
    results: list[Result]
    complete: bool = True  # False if the run was cut short


def worst_of(results: Iterable[Result]) -> Result:
    return max(results, key=lambda r: (r.verdict.status.severity, r.verdict.budget_used or 0))


def to_json(run: Run) -> str:
    document = {
        "format": FORMAT,
        "complete": run.complete,
        "environment": run.environment,
        "results": [_row(result) for result in run.results],
    }
    return json.dumps(_strict(document), indent=1, allow_nan=False) + "\n"


def _row(result: Result) -> dict[str, Any]:
    fields = dataclasses.asdict(result)
    trailer = {name: fields.pop(name) for name in ("coverage", "kernel", "source", "command")}
    verdict = fields.pop("verdict")
    return {"id": result.id, **fields, **verdict, **trailer}


def _strict(value: Any) -> Any:
    """JSON has no NaN or inf, so they are written as strings."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
