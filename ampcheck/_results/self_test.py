"""What the self-test found."""

from collections.abc import Sequence
from dataclasses import dataclass

from ampcheck._results import Reason, Result, Status


@dataclass(frozen=True)
class Trial:
    """A verdict that is known beforehand, and the one that the audit gave."""

    about: str
    status: Status
    reason: str | None
    result: Result | None

    @property
    def is_right(self) -> bool:
        if self.result is None:
            return False
        verdict = self.result.verdict
        if self.status is Status.FAIL:
            return (verdict.status, verdict.reason) == (self.status, self.reason)
        # A pass counts only if it was sharp and took in every element.
        is_whole = bool(verdict.judged) and not verdict.unjudged
        return verdict.status is self.status and is_whole and verdict.reason in _HARMLESS


_HARMLESS = (None, Reason.LAYOUT_IGNORED)


def is_trusted(trials: Sequence[Trial]) -> bool:
    return bool(trials) and all(trial.is_right for trial in trials)
