"""From a tensor's figures to its verdict. Nothing here looks at an array of the tensor."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Format, Shape
from ampcheck._judge import location
from ampcheck._judge.figures import SHOWN_ELEMENTS, Figures
from ampcheck._judge.limits import EAGER, SOUND, Limits, limits_of
from ampcheck._judge.pool import Pool
from ampcheck._judge.reasons import Reason, status_of
from ampcheck._judge.squares import HANDFUL, HARMFUL, Squares, ratio
from ampcheck._results import BLIND, NOTHING_JUDGED, Status, Verdict

_COUNTS = ("judged", "unjudged", "blind", "outside", "unbounded")
_LARGEST = ("max_abs", "max_rel", "max_ulp", "budget_used", "finite_budget_used", "profile")


@dataclass(frozen=True)
class Subject:
    """What `decide` knows of a tensor, besides its figures."""

    shape: Shape
    format: Format
    working: Format  # the dtype under test
    leading_axes: Sequence[str] = ()
    most_noise: float | None = None  # a tolerance, in place of all other limits


def decide(figures: Figures, subject: Subject) -> Verdict:
    if not figures.judged:
        why = "has no element with a defined value and budget" if figures.unjudged else "is empty"
        detail = f"Only shape and dtype were checked: the tensor {why}."
        return Verdict(
            Status.PASS, NOTHING_JUDGED, detail, judged=0, unjudged=figures.unjudged, blind=0
        )
    worst, *others = (each.element for each in figures.finding.worst)
    verdict = Verdict(
        Status.PASS,
        worst=worst,
        **{name: getattr(figures, name) for name in _COUNTS + _LARGEST},
        **_pooled_figures(figures, subject),
    )
    reason = _reason(figures, subject)
    if reason is None:
        blindness = _blindness(figures, verdict.detects)
        return dataclasses.replace(verdict, reason=BLIND if blindness else None, detail=blindness)
    by_elements = status_of(figures.finding.reason) is reason.status and figures.judged > 1
    words = (
        reason.sentence.format(format=subject.format.name),
        _what_and_where(figures, subject, reason),
        f"({figures.finding.count:,} of {figures.judged:,} elements)" * by_elements,
    )
    return dataclasses.replace(
        verdict,
        status=reason.status,
        reason=reason.code,
        detail=" ".join(filter(None, words)),
        next_worst=tuple(others),
    )


def rests_on_twins(figures: Figures, subject: Subject) -> bool:
    """Whether the pool makes the verdict worse, so that more twins might yet make it better."""
    by_elements = status_of(figures.finding.reason)
    if figures.pool is None or by_elements is Status.FAIL:
        return False
    return status_of(_by_pool(figures, subject)).severity > by_elements.severity


def _reason(figures: Figures, subject: Subject) -> Reason | None:
    """The worse of what the elements and the pool say."""
    reason, squares = figures.finding.reason, figures.squares
    if reason is Reason.NOT_EXACT and figures.rounds:
        reason = Reason.OVER_BUDGET
    if squares and subject.most_noise is not None:
        return reason or (Reason.OVER_TOLERANCE if squares.noise > subject.most_noise else None)
    if rests_on_twins(figures, subject):
        reason = _by_pool(figures, subject)
    if reason and squares and squares.from_tf32 < squares.error / 4 < math.inf:
        return Reason.TF32
    return reason


def _by_pool(figures: Figures, subject: Subject) -> Reason | None:
    pool, squares = figures.pool, figures.squares
    assert pool
    assert squares
    sound = _sound_limits(pool, subject)
    if sound.admit(pool):
        return None
    eager = limits_of(pool, pool.sound + pool.eager, EAGER, subject.working)
    # A twin that stepwise rounding ruins excuses nothing.
    harmful = pool.kernel.energy[0, 0] > HARMFUL**2 * squares.exact and not squares.cancels
    if not eager.admit(pool) or (harmful and pool.count[0] >= HANDFUL and sound.noisy(pool)[0]):
        return Reason.OVER_BUDGET
    return Reason.BIASED if squares.is_uniform and sound.biased(pool)[1] else Reason.STEPWISE


def _sound_limits(pool: Pool, subject: Subject) -> Limits:
    return limits_of(pool, pool.sound, SOUND, subject.format)


def _pooled_figures(figures: Figures, subject: Subject) -> dict[str, float]:
    if (squares := figures.squares) is None:
        return {}
    detects = _detects(figures, squares, subject)
    return {
        "rel_l2": squares.rel_l2,
        "noise": squares.noise,
        "gain": squares.gain,
        "detects": detects,
    }


def _detects(figures: Figures, squares: Squares, subject: Subject) -> float:
    """The least uniform relative error that is flagged in both directions."""
    if subject.most_noise is not None:
        return ratio(max(subject.most_noise**2 - 1, 0) * squares.rounding, squares.exact) or (
            subject.format.unit_roundoff if squares.exact else math.inf
        )
    high, low = figures.too_high, figures.too_low
    if (pool := figures.pool) and pool.signal[1]:
        limits = _sound_limits(pool, subject)
        # The last rounding may hide as much again as luck does.
        doubt = (limits.most_gain[:2] - limits.least_gain[:2]) / 2
        high = min(high, float(np.min(limits.most_gain[:2] + doubt)))
        low = min(low, float(np.min(doubt - limits.least_gain[:2])) + 2 * figures.truncation)
    return max(high, low)


def _blindness(figures: Figures, detects: float | None) -> str | None:
    if detects is None or detects <= HARMFUL:
        return None
    if figures.zeros_pass and detects >= 1:
        return "All zeros would pass too."
    has_scale = figures.squares and figures.squares.count and figures.squares.exact
    return (
        f"An error of {HARMFUL:.0%} would pass too." if has_scale and detects < math.inf else None
    )


def _what_and_where(figures: Figures, subject: Subject, reason: Reason) -> str:
    finding, squares, pool = figures.finding, figures.squares, figures.pool
    by_degree = reason in (Reason.OVER_BUDGET, Reason.STEPWISE, Reason.BIASED)
    spans: location.Spans = {}
    if by_degree and pool and squares and squares.count >= HANDFUL:
        spans = location.standing_out(pool)
    if not spans and finding.count > SHOWN_ELEMENTS and status_of(finding.reason) is reason.status:
        spans = location.around(finding, subject.shape)
    if spans:
        return f"It is in {location.worded(spans, len(subject.shape), subject.leading_axes)}."
    if squares is None or squares.count < HANDFUL or squares.error == math.inf:
        return ""
    if by_degree and squares.is_uniform and abs(gain := squares.gain) < 0.995:
        return f"{float(f'{100 * abs(gain):.2g}'):g}% too {'large' if gain > 0 else 'small'} throughout."
    noise = squares.noise
    if subject.most_noise is not None:
        return f"The noise is {noise:.3g}, and may be {subject.most_noise:g}."
    usual = dataclasses.replace(squares, error=squares.twin).noise
    if by_degree and noise > SOUND.whole * usual and noise < 1e4:
        return f"The noise is {noise:,.1f}, where a sound kernel has up to {usual:,.1f}."
    return ""
