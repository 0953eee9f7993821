"""What the self-test found."""

from collections.abc import Sequence
from dataclasses import dataclass

from ampcheck._results import Reason, Result


@dataclass(frozen=True)
class Trial:
    """A verdict that is known beforehand, and the one that the audit gave."""

    about: str
    reason: str | None  # for which it must fail. None for a pass
    result: Result | None

    @property
    def is_right(self) -> bool:
        if self.result is None:
            return False
        verdict = self.result.verdict
        if self.reason:  # the exact run may see the fault too, but must not be alone in that
            is_named = verdict.reason in (self.reason, Reason.WRONG_LOGIC)
            return is_named and self.reason in verdict.reasons
        # A pass counts only if it was sharp and took in every element.
        is_whole = bool(verdict.judged) and not verdict.unjudged
        return is_whole and verdict.reason in (None, Reason.LAYOUT_IGNORED)


def is_trusted(trials: Sequence[Trial]) -> bool:
    return bool(trials) and all(trial.is_right for trial in trials)
