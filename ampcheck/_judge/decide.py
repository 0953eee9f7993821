"""From a tensor's figures to its verdict. Nothing here looks at the tensor itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Format, Shape
from ampcheck._judge.figures import Figures
from ampcheck._judge.findings import finding_of
from ampcheck._judge.limits import EAGER, SOUND, Limits, limits_of
from ampcheck._judge.squares import GROSS_ERROR, MIN_ELEMENTS, Squares, ratio
from ampcheck._results import Finding, Status, Verdict
from ampcheck._results.reasons import Reason, status_of

# A gradient with this few elements may lie wholly where a rounded output saturates.
_TOO_FEW = 2
_RUINED_GRADIENT = 0.25
_PAST_THE_EDGE = 1.05  # `detects` must be an error that is flagged, not the last that passes
_COUNTS = ("judged", "unjudged", "blind", "outside", "unbounded")
_LARGEST = ("max_abs", "max_rel", "max_ulp", "budget_used", "finite_budget_used", "profile")


@dataclass(frozen=True)
class TensorInfo:
    """What `decide` knows of a tensor, besides its figures."""

    shape: Shape
    format: Format
    working: Format  # what an eager kernel's steps round to
    leading_axes: Sequence[str] = ()
    most_noise: float | None = None  # a tolerance, in place of all other limits
    is_gradient: bool = False
    empirical: bool = False  # its twin is the reference as written, and none rounds more often


def decide(figures: Figures, info: TensorInfo) -> Verdict:
    if not figures.judged:
        nothing = Finding.of(Reason.NOTHING_JUDGED, empty=not figures.unjudged)
        return Verdict((nothing,), judged=0, unjudged=figures.unjudged, blind=0)
    pool, squares = figures.pool, figures.squares
    sound = limits_of(pool, pool.sound, SOUND, info.format) if pool else None
    elements = tuple(each.element for each in figures.finding.worst)
    own = {name: getattr(figures, name) for name in _COUNTS + _LARGEST}
    if squares:
        own |= {"rel_l2": squares.rel_l2, "noise": squares.noise, "gain": squares.gain}
        own["detects"] = _detects(figures, squares, sound, info)
    reason = _reason(figures, sound, info)
    if reason is None:
        blindness = _blindness(figures, own.get("detects", 0), info.format)
        return Verdict((blindness,) if blindness else (), elements=elements[:1], **own)
    where = info.shape, info.leading_axes
    finding = finding_of(reason, figures, info.format, *where, info.most_noise)
    return Verdict((finding,), elements=elements, **own)


def _reason(figures: Figures, sound: Limits | None, info: TensorInfo) -> Reason | None:
    """The worse of what the elements and the pool say."""
    reason, squares = figures.finding.reason, figures.squares
    if reason is Reason.NOT_EXACT and figures.rounds:
        reason = Reason.OVER_BUDGET
    if squares is None:
        return reason
    if info.most_noise is not None:
        return reason or (Reason.OVER_TOLERANCE if squares.noise > info.most_noise else None)
    if sound and status_of(reason) is not Status.FAIL:
        pooled = _by_pool(figures, squares, sound, info)
        if status_of(pooled).severity > status_of(reason).severity:
            reason = pooled
    return Reason.TF32 if reason and squares.from_tf32 < squares.error / 4 < math.inf else reason


def _by_pool(figures: Figures, squares: Squares, sound: Limits, info: TensorInfo) -> Reason | None:
    pool = figures.pool
    assert pool
    if sound.admit(pool):
        # A ruined twin would let anything pass. Kinks alone can put a gradient several % off.
        most = _RUINED_GRADIENT if info.is_gradient else GROSS_ERROR
        most = max(most, info.format.unit_roundoff)  # rounding alone may be over 5%
        is_ruined = squares.rel_l2 > most and squares.count >= MIN_ELEMENTS and not squares.is_zero
        return Reason.INEXACT_REFERENCE if info.empirical and is_ruined else None
    # A gross error fails even if rounding after each step would cause one too.
    is_gross = pool.kernel.energy[0, 0] > GROSS_ERROR**2 * squares.exact and not squares.cancels
    is_gross &= squares.count > _TOO_FEW or not info.is_gradient
    if is_gross and sound.noisy(pool)[0]:
        return Reason.OVER_BUDGET
    wider = figures.warn_pool or pool
    if not limits_of(wider, wider.sound + wider.eager, EAGER, info.working).admit(wider):
        return Reason.OVER_BUDGET
    if squares.is_uniform and sound.biased(pool)[1]:
        return Reason.BIASED
    return Reason.NOISIER if info.empirical else Reason.STEPWISE


def _detects(figures: Figures, squares: Squares, sound: Limits | None, info: TensorInfo) -> float:
    """The least uniform relative error that is flagged in both directions."""
    if info.most_noise is not None:
        room = ratio((info.most_noise**2 - 1) * squares.rounding, squares.exact)
        return room or (info.format.unit_roundoff if squares.exact else math.inf)
    high, low = _PAST_THE_EDGE * figures.too_high, _PAST_THE_EDGE * figures.too_low
    # With few elements, how much the twins vary by chance has mostly not been measured.
    if sound and figures.pool and figures.pool.signal[1] and squares.count >= MIN_ELEMENTS:
        least, most = sound.least_gain[:2], sound.most_gain[:2]
        doubt = (most - least) / 2  # chance can mask a gain as well as mimic one
        doubt = np.maximum(doubt, 6 * ratio(squares.spacing / squares.count, squares.exact))
        if squares.rounding < squares.spacing / 2:  # results on the format's grid round back to it
            doubt = doubt + info.format.unit_roundoff
        if squares.twin > 4 * squares.rounding:  # intermediate errors may be correlated
            doubt = doubt + 4 * ratio(squares.twin, squares.exact)
        high = min(high, float(np.min(np.maximum(most, doubt) + doubt)))
        low = min(low, float(np.min(np.maximum(-least, doubt) + doubt)) + 2 * figures.truncation)
    return max(high, low)


def _blindness(figures: Figures, detects: float, fmt: Format) -> Finding | None:
    if figures.zeros_pass and detects >= 1:
        return Finding.of(Reason.BLIND, zeros_pass=True)
    # Where each element must be rounded rightly, a coarse format is no weakness of the check.
    is_on_grid = figures.squares and not figures.squares.rounding
    most = (
        GROSS_ERROR if figures.pool and not is_on_grid else max(GROSS_ERROR, 2 * fmt.unit_roundoff)
    )
    # NaN and inf cannot be too high or too low.
    return Finding.of(Reason.BLIND, error=GROSS_ERROR) if most < detects < math.inf else None
