"""The cause of a comparison's finding: what its exact run has shown, and then experiments."""

from ampcheck._explain import causes
from ampcheck._explain.experiments import state
from ampcheck._explain.trial import Cause, Trial
from ampcheck._results import Logic, Reason, Verdict
from ampcheck._results.wording import worded

_SERIES = Cause(
    "state between calls",
    "One plain call on this input is right. It goes wrong only in a series of calls, with "
    "gradients, or now and then.",
)
_UNKNOWN = Cause(
    "unknown", "No experiment on dtype, scale, length, order or layout gave evidence of one."
)
_OF_ROUNDING = (causes.ACCUMULATOR, causes.CANCELLATION, causes.ROUNDING, causes.FLUSH)


def likely_causes(audited: Verdict, trial: Trial | None) -> list[Cause]:
    """The likeliest first. `trial` is a plain call that shows the finding, if one does."""
    if audited.reason in state.BY_REASON:
        return [state.BY_REASON[audited.reason]]
    found = causes.causes_of(trial) if trial and audited.measured else []
    # The exact run knows better than any experiment whether the logic is to blame.
    narrower = [each for each in found if each.title != causes.LOGIC]
    if audited.logic is Logic.WRONG:
        said = _said(audited, Reason.MISSING_TERMS, Reason.WRITTEN_BY)
        logic = Cause("wrong logic", f"It differs with all rounding switched off. {said}".strip())
        return [*(each for each in narrower if each.title not in _OF_ROUNDING), logic]
    if said := _said(audited, Reason.RIGHT_LOGIC, Reason.ROUNDING_LINE):
        lines = [x.facts["at"] for x in audited.findings if x.reason is Reason.ROUNDING_LINE]
        rounding = Cause(" at ".join(["rounding", *lines]), said)
        return [rounding, *narrower] if lines else narrower or [rounding]
    if not trial:
        return [_SERIES]
    # What the kernel raises, or returns in the wrong form, needs no experiment.
    return found or [_UNKNOWN] * any(each.is_about_values for each in audited.reasons)


def _said(verdict: Verdict, *reasons: Reason) -> str:
    return " ".join(worded(each) for each in verdict.findings if each.reason in reasons)
