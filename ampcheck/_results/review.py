"""What the gate makes of a run: which results are red, and the exit code."""

from dataclasses import dataclass, field
from enum import IntEnum

from ampcheck._results import Run
from ampcheck._tensors import is_gradient


class Exit(IntEnum):
    OK = 0
    FINDINGS = 1
    BAD_USAGE = 2
    NOT_MEASURED = 3
    INTERRUPTED = 130


@dataclass(frozen=True)
class Outcome:
    code: Exit
    message: str | None = None
    is_error: bool = False  # the command could not do its job, which it says on standard error


@dataclass(frozen=True)
class Review:
    run: Run
    has_baseline: bool = False
    red: dict[str, str] = field(default_factory=dict)  # id -> what changed; "" without a baseline
    known: dict[str, str] = field(default_factory=dict)  # id -> its note
    fixed: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)  # their case no longer exists
    # id -> its verdict. The kernel seems unchanged, and the baseline's judge was duller.
    sharper: dict[str, str] = field(default_factory=dict)
    # id -> its verdict. A release has added the bundled case since the baseline.
    added: dict[str, str] = field(default_factory=dict)
    # `op/case/backend/place/dtype` -> how it measures less than the baseline did. That is red,
    lost: dict[str, str] = field(default_factory=dict)
    given_up: dict[str, str] = field(default_factory=dict)  # unless an update has just accepted it
    redrawn: list[str] = field(default_factory=list)  # calls whose examples have other values
    lacks_checks: bool = False  # the baseline names the kernels that ran, but not their cases

    def excuses(self, result_id: str) -> bool:
        return any(result_id in each for each in (self.known, self.sharper, self.added))


def kernel_of(result_id: str) -> tuple[str, str]:
    """(`op/backend/place/dtype`, direction). A case's name may hold slashes, so parse the ends."""
    op, *_, backend, place, dtype, tensor = result_id.split("/")
    return f"{op}/{backend}/{place}/{dtype}", "grad" if is_gradient(tensor) else "forward"
