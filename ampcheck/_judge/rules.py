"""From a tensor's figures to its findings. Nothing here looks at the tensor itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Format, Shape
from ampcheck._judge.figures import Figures
from ampcheck._judge.findings import finding_of
from ampcheck._judge.limits import Limits
from ampcheck._judge.picture import picture_of
from ampcheck._judge.squares import Squares, ratio
from ampcheck._results import Finding, Verdict
from ampcheck._results.reasons import Reason, status_of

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


def decide(figures: Figures, info: TensorInfo) -> Verdict:
    if not figures.judged:
        nothing = Finding.of(Reason.NOTHING_JUDGED, empty=not figures.unjudged)
        return Verdict((nothing,), judged=0, unjudged=figures.unjudged, blind=0)
    pool, squares = figures.pool, figures.squares
    sound = Limits(pool, info.format) if pool else None
    elements = tuple(each.element for each in figures.misses.worst)
    own = {name: getattr(figures, name) for name in _COUNTS + _LARGEST}
    if squares:
        own |= {"rel_l2": squares.rel_l2, "noise": squares.noise, "gain": squares.gain}
        own["detects"] = _detects(figures, squares, sound, info)
    reasons = [_by_elements(figures), _by_tolerance(squares, info), _by_pools(figures, sound, info)]
    if figures.rests_on_twins and reasons[0] is Reason.CANCELLATION:
        reasons.reverse()  # such budgets only rank the elements, so the pools name the warning
    reason = _in_tf32(max(reasons, key=lambda each: status_of(each).severity), squares)
    if reason is None:
        blindness = _blindness(figures, own.get("detects", 0), info.format)
        return Verdict((blindness,) if blindness else (), elements=elements[:1], **own)
    where = info.shape, info.leading_axes
    finding = finding_of(reason, figures, info.format, *where, info.most_noise)
    picture = None if figures.error_map is None else picture_of(figures.error_map, info.shape)
    return Verdict((finding,), elements=elements, picture=picture, **own)


def _by_elements(figures: Figures) -> Reason | None:
    # One block may be exact where another rounds.
    is_rounded = figures.misses.reason is Reason.NOT_EXACT and figures.rounds
    return Reason.OVER_BUDGET if is_rounded else figures.misses.reason


def _by_tolerance(squares: Squares | None, info: TensorInfo) -> Reason | None:
    is_over = squares and info.most_noise is not None and squares.noise > info.most_noise
    return Reason.OVER_TOLERANCE if is_over else None


def _by_pools(figures: Figures, sound: Limits | None, info: TensorInfo) -> Reason | None:
    pool, squares = figures.pool, figures.squares
    if not (sound and pool and squares) or sound.admit:
        return None
    # A gross error fails even if rounding after each step would cause one too.
    is_gross = pool.kernel.energy[0, 0] > thresholds.GROSS_ERROR**2 * squares.exact
    is_gross &= squares.count > thresholds.TINY_GRADIENT or not info.is_gradient
    if is_gross and not squares.cancels and sound.noisy[0]:
        return Reason.OVER_BUDGET
    for each in figures.pools:
        if each.eager and Limits(each, info.working, for_warn=True).admit:
            return Reason.BIASED if squares.is_uniform and sound.biased[1] else each.reason
    return Reason.OVER_BUDGET


def _in_tf32(reason: Reason | None, squares: Squares | None) -> Reason | None:
    """Errors that are mostly those of TF32's operands get that name."""
    is_tf32 = reason and squares and squares.from_tf32 < squares.error / 4 < math.inf
    return Reason.TF32 if is_tf32 and reason is not Reason.OVER_TOLERANCE else reason


def _detects(figures: Figures, squares: Squares, sound: Limits | None, info: TensorInfo) -> float:
    """The least uniform relative error that is flagged in both directions."""
    if info.most_noise is not None:
        room = ratio((info.most_noise**2 - 1) * squares.rounding, squares.exact)
        return room or (info.format.unit_roundoff if squares.exact else math.inf)
    high, low = _PAST_THE_EDGE * figures.too_high, _PAST_THE_EDGE * figures.too_low
    # With few elements, how much the twins vary by chance has mostly not been measured.
    are_enough = squares.count >= thresholds.MIN_ELEMENTS
    if sound and figures.pool and figures.pool.signal[1] and are_enough:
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
    gross, is_on_grid = thresholds.GROSS_ERROR, figures.squares and not figures.squares.rounding
    most = gross if figures.pool and not is_on_grid else max(gross, 2 * fmt.unit_roundoff)
    # NaN and inf cannot be too high or too low.
    return Finding.of(Reason.BLIND, error=gross) if most < detects < math.inf else None
