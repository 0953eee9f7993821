"""Whether a finding is worse than its entry in the baseline. An entry excuses only itself."""

from dataclasses import replace

from ampcheck._gate.record import Entry
from ampcheck._results import Status, Verdict
from ampcheck._results.reasons import Reason
from ampcheck._thresholds import GROSS_ERROR

# How far an error may grow before it is news.
GROWTH = 2
# The same for results that vary from run to run. The noise of many elements is steady.
_MANY, _NOISE_IF_VARYING = 32, 4
# That of a few is not, and the recorded run may have been an unusually good one.
_GROWTH_IF_VARYING, _VARYING_FLOOR = 8, 128
# How far another machine may move the figures of a kernel that has not changed.
_UNCHANGED = 1.25
_STEADY = 256  # elements, from which the noise of a pass is as steady as that

# Reasons that differ only in the size of the error, and all that come with an error to compare.
_BY_DEGREE = {Reason.OVER_BUDGET, Reason.OVER_TOLERANCE, Reason.TF32, Reason.BIASED}
_BY_DEGREE |= {Reason.STEPWISE, Reason.NOISIER, Reason.SEQUENTIAL, Reason.CANCELLATION}
_BY_DEGREE |= {Reason.ROUNDED_OPERANDS}
_NUMERIC = _BY_DEGREE | {
    Reason.NOT_FINITE,
    Reason.FLUSHED,
    Reason.SCALE_FLOOR,
    Reason.SCALAR_ROUNDED,
    Reason.OUT_OF_RANGE,
}


def worsening(verdict: Verdict, entry: Entry | None, varies: bool) -> str | None:
    """How it is worse, if it is. `varies`: the kernel is known to."""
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
    if verdict.reason and not _is_known(verdict.reason, verdict, entry):
        return f"was {entry.reason}, now {verdict.reason}"
    is_alike = verdict.reason == entry.reason or verdict.status is Status.ERROR
    if is_alike and verdict.cause != entry.cause and "cause" not in entry.unknown:
        return f"was another {entry.reason}" + f" ({entry.cause})" * bool(entry.cause)
    if new := [reason for reason in verdict.behind if not _is_known(reason, verdict, entry)]:
        return f"behind the known {entry.reason}, now also {new[0]}"
    if entry.varies and set(verdict.behind) & _BY_DEGREE and not verdict.unbounded:
        return _beyond_variation(verdict, entry)
    return None if "figures" in entry.unknown else _growth(verdict, entry)


def _is_known(reason: Reason, verdict: Verdict, entry: Entry) -> bool:
    """Whether the entry has this reason, or one as grave that differs only in its figures."""
    known = {entry.reason, *entry.behind, *entry.unknown}
    akin = set(_NUMERIC) if reason in _NUMERIC else set()
    if reason.is_about_values:  # one error may show in several ways
        akin |= {each for each in verdict.reasons if each.is_about_values}
    return any(each in known and each.rank[0] >= reason.rank[0] for each in {reason, *akin})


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


def has_grown_noisier(verdict: Verdict, before: float) -> str | None:
    """How a pass is worse than one with this noise, if it is."""
    is_steady = (verdict.judged or 0) >= _STEADY and verdict.deterministic is not False
    if verdict.status is Status.PASS and is_steady and (verdict.noise or 0) > GROWTH * before:
        return f"still a pass, but noise grew from {before:.3g} to {verdict.noise:.3g}"
    return None


def may_be_chance(verdict: Verdict, entry: Entry | None, usual_noise: float) -> bool:
    """Whether other random inputs may explain how a known kernel's error differs from its entry."""
    known = {entry.reason, *entry.behind} if entry else set()
    problems = {each for each in verdict.reasons if each.is_problem}
    by_degree = {*_BY_DEGREE, Reason.WRONG_LOGIC}
    if verdict.reason not in by_degree or verdict.unbounded or problems - by_degree - known:
        return False
    if (verdict.judged or 0) < _STEADY:
        return not _beyond_variation(replace(verdict, noise=None), entry)
    noise, error = (entry and entry.noise) or usual_noise, max((entry and entry.error) or 0, 1)
    # An error that lies at a threshold falls on either side of it.
    most_noise, most_error = (GROWTH, _GROWTH_IF_VARYING) if entry else (_UNCHANGED, GROWTH)
    is_louder = (verdict.noise or 0) > most_noise * noise
    return not is_louder and (verdict.finite_budget_used or 0) <= most_error * error


def is_unchanged(verdict: Verdict, entry: Entry | None) -> bool:
    """By the figures against the tight budget alone, for a kernel with no noise on record."""
    if not (verdict.reason and verdict.reason.is_about_values) or verdict.outside is None:
        return False
    if entry is None:
        return not verdict.outside
    return (
        entry.reason in _NUMERIC
        and verdict.outside <= _UNCHANGED * (entry.outside or 0)
        and (verdict.unbounded or 0) <= (entry.unbounded or 0)
        and (verdict.finite_budget_used or 0) <= _UNCHANGED * (entry.error or 0)
    )
