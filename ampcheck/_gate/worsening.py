"""Whether a finding is worse than its entry in the baseline. An entry excuses only itself."""

from ampcheck._gate.baseline import Entry, cause_of
from ampcheck._judge.squares import GROSS_ERROR
from ampcheck._results import Status, Verdict
from ampcheck._results.reasons import Reason

# How far an error may grow before it is news.
GROWTH = 2
# The same for results that vary from run to run. The noise of many elements is steady.
_MANY, _NOISE_IF_VARYING = 32, 4
# That of a few is not, and the recorded run may have been an unusually good one.
_GROWTH_IF_VARYING, _VARYING_FLOOR = 8, 128
# How far another machine may move the figures of a kernel that has not changed.
_UNCHANGED = 1.25

# Reasons that differ only in the size of the error, and all that come with an error to compare.
_BY_DEGREE = {Reason.OVER_BUDGET, Reason.OVER_TOLERANCE, Reason.TF32, Reason.BIASED}
_BY_DEGREE |= {Reason.STEPWISE, Reason.NOISIER, Reason.SEQUENTIAL, Reason.CANCELLATION}
_NUMERIC = _BY_DEGREE | {
    Reason.NOT_FINITE,
    Reason.FLUSHED,
    Reason.SCALE_FLOOR,
    Reason.SCALAR_ROUNDED,
    Reason.OUT_OF_RANGE,
}
_WITH_COUNTS = _NUMERIC | {Reason.NOT_EXACT, Reason.NAN_LOST, Reason.INF_LOST, Reason.OVERFLOW_LOST}
_WARNINGS = {reason for reason in Reason if reason.status is Status.WARN}


def worsening(verdict: Verdict, entry: Entry | None, varies: bool, is_whole: bool) -> str | None:
    """`varies`: the kernel is known to. `is_whole`: the entry has its `cause` and `behind`."""
    is_by_degree = verdict.reason in _BY_DEGREE and (not entry or entry.reason in _NUMERIC)
    if varies and is_by_degree and not verdict.unbounded:
        if verdict.varies or (entry and entry.varies):
            return _beyond_variation(verdict, entry)
        # Two runs of a small case may agree by chance.
        is_slight = verdict.status is Status.WARN and (verdict.noise or 0) <= GROWTH
        if is_slight and not entry:
            return None
    if entry is None:
        return "new finding"
    if verdict.status.severity > entry.status.severity:
        return f"was {entry.status}, now {verdict.status}"
    if verdict.reason != entry.reason and not {verdict.reason, entry.reason} <= _NUMERIC:
        return f"was {entry.reason}, now {verdict.reason}"
    if (is_whole or entry.cause) and cause_of(verdict) != entry.cause:
        return f"was another {entry.reason}" + f" ({entry.cause})" * bool(entry.cause)
    if new := [reason for reason in verdict.behind if not _is_known(reason, entry, is_whole)]:
        return f"behind the known {entry.reason}, now also {new[0]}"
    if entry.varies and set(verdict.behind) & _BY_DEGREE and not verdict.unbounded:
        return _beyond_variation(verdict, entry)
    return _growth(verdict, entry)


def _is_known(reason: str, entry: Entry, is_whole: bool) -> bool:
    if not is_whole and not entry.behind:
        return reason in _WITH_COUNTS  # the figures will tell
    graver = [each for each in entry.behind if each not in _WARNINGS or reason in _WARNINGS]
    return reason in entry.behind or (reason in _NUMERIC and not _NUMERIC.isdisjoint(graver))


def _growth(verdict: Verdict, entry: Entry) -> str | None:
    # A figure that an entry lacks counts as the least, so that an edit cannot switch a check off.
    for what, before, now, spare in (
        ("NaN or infinite errors", entry.unbounded or 0, verdict.unbounded or 0, 0),
        ("wrong elements", entry.outside or 0, verdict.outside or 0, 8),
    ):
        if now > GROWTH * before + spare:
            return f"{what} grew from {before:,} to {now:,}"
    if (verdict.finite_budget_used or 0) > GROWTH * max(entry.error or 0, 1):
        return _error_growth(verdict, entry)
    return _noise_growth(verdict, entry, GROWTH)


def _beyond_variation(verdict: Verdict, entry: Entry | None) -> str | None:
    """Chance decides whether a varying result warns or fails, so only its size can be news."""
    if verdict.noise and (verdict.judged or 0) >= _MANY and (not entry or entry.noise):
        return _noise_growth(verdict, entry, _NOISE_IF_VARYING)
    # The share of the budget swings widely where terms cancel. The absolute error is steadier.
    if entry and entry.max_abs:
        grown = (verdict.max_abs or 0) > _GROWTH_IF_VARYING * entry.max_abs
    else:
        grown = (verdict.finite_budget_used or 0) > GROWTH * ((entry and entry.error) or 0)
    is_large = (verdict.finite_budget_used or 0) > _VARYING_FLOOR
    is_large |= (verdict.rel_l2 or 0) > GROSS_ERROR
    return _error_growth(verdict, entry) if grown and is_large else None


def _noise_growth(verdict: Verdict, entry: Entry | None, allowed: float) -> str | None:
    before, now = (entry and entry.noise) or 1, verdict.noise or 0
    return f"noise grew from {before:.3g} to {now:.3g}" if now > allowed * before else None


def _error_growth(verdict: Verdict, entry: Entry | None) -> str:
    before, now = (entry and entry.error) or 1, verdict.finite_budget_used or 0
    return f"error grew from {before:.3g} to {now:.3g} times the budget"


def is_unchanged(verdict: Verdict, entry: Entry | None) -> bool:
    """By the figures against the tight budget, which mean what they meant in format 1."""
    if verdict.reason not in _WITH_COUNTS or verdict.outside is None:
        return False
    if entry is None:
        return not verdict.outside
    return (
        entry.reason in _NUMERIC
        and verdict.outside <= _UNCHANGED * (entry.outside or 0)
        and (verdict.unbounded or 0) <= (entry.unbounded or 0)
        and (verdict.finite_budget_used or 0) <= _UNCHANGED * (entry.error or 0)
    )


def may_be_unchanged(verdict: Verdict, entry: Entry | None) -> bool:
    """Formats 1 and 2 have no figures behind a wrong dtype. Only a failure there is surely news."""
    is_unjudged = entry is not None and entry.reason == Reason.WRONG_DTYPE and not entry.cause
    return (
        is_unjudged
        and verdict.reason == Reason.WRONG_DTYPE
        and _WARNINGS.issuperset(verdict.behind)
    )
