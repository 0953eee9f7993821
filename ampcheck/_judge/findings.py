"""The finding for a reason: where in the tensor the error is, and how large."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Format, Shape
from ampcheck._judge.figures import SHOWN_ELEMENTS, Figures
from ampcheck._judge.patterns import Pattern, Spans, runs_of
from ampcheck._judge.pool import Pool
from ampcheck._judge.squares import Squares, ratio
from ampcheck._results.findings import Finding, region_of
from ampcheck._results.reasons import Reason, Status, status_of

_BY_DEGREE = (
    Reason.OVER_BUDGET,
    Reason.STEPWISE,
    Reason.NOISIER,
    Reason.ROUNDED_OPERANDS,
    Reason.BIASED,
)
# The others are about a few odd elements, of which the error of the whole says nothing.
_WITH_SIZE = {*_BY_DEGREE, Reason.TF32, Reason.OVER_TOLERANCE, Reason.NOT_EXACT}
_WITH_SIZE |= {Reason.SEQUENTIAL, Reason.INEXACT_REFERENCE}


def finding_of(
    reason: Reason,
    figures: Figures,
    fmt: Format,
    shape: Shape,
    leading_axes: Sequence[str],
    most_noise: float | None,
) -> Finding:
    misses, squares = figures.misses, figures.squares
    by_elements = status_of(misses.reason) is reason.status
    by_degree = reason in _BY_DEGREE and squares and squares.count >= thresholds.MIN_ELEMENTS
    facts: dict[str, Any] = {"format": fmt.name, **_size(reason, figures)}
    spans = _standing_out(figures.pool) if by_degree and figures.pool else {}
    if not spans and by_elements and misses.count > SHOWN_ELEMENTS:
        spans = _around(misses.first, misses.last, shape)
    pattern = Pattern(spans)
    if figures.compared and reason.status is Status.FAIL:
        usual = facts.get("twin_rel_l2", 0) if reason is not Reason.NOT_EXACT else 0
        usual = max(usual, fmt.unit_roundoff / 3) if squares else 0
        pattern = figures.compared.pattern(usual, spans)
    facts |= pattern.facts
    if (count := misses.count if by_elements else pattern.count) and figures.judged > 1:
        facts |= {"count": count, "judged": figures.judged}
    if squares and most_noise is not None:
        facts |= {"noise": squares.noise, "most_noise": most_noise}
    return Finding(reason, facts, region_of(pattern.spans, len(shape), leading_axes))


def _size(reason: Reason, figures: Figures) -> dict[str, Any]:
    """Relative errors: of the whole, of a sound twin, and the systematic or the worst one."""
    squares = figures.squares
    if not (reason in _WITH_SIZE and squares and squares.error < math.inf and squares.exact):
        return {}
    if squares.is_zero:  # no share of it means anything
        return {}
    facts = {"rel_l2": squares.rel_l2, "twin_rel_l2": ratio(squares.twin, squares.exact)}
    # A result that has nothing to do with the right one has a gain of -1 too.
    rest = squares.error / squares.exact - squares.gain**2
    if squares.is_uniform and rest < (1 + squares.gain) ** 2 / 4 and abs(1 + squares.gain) > 0.005:
        return facts | {"gain": squares.gain}
    worst = figures.misses.worst[0].element if figures.misses.worst else None
    if worst and worst.expected and _is_lost_in_the_whole(squares):
        return facts | {"worst_rel": abs(worst.got / worst.expected - 1)}
    return facts


def _is_lost_in_the_whole(squares: Squares) -> bool:
    return squares.count > 1 and squares.error < thresholds.PASS_NOISE[1] ** 2 * squares.twin


def _standing_out(pool: Pool) -> Spans:
    """The slices that hold nearly all the error that a sound twin does not have."""
    usual = np.max([each.energy.mean(axis=0) for each in pool.sound], axis=0)
    excess, found = pool.kernel.energy[0] - usual, {}
    chance = usual * np.sqrt(4 / np.maximum(pool.count, 1))
    for axis, partition in pool.groups.slices.items():
        own, length = excess[partition.span], pool.groups.shape[axis]
        hot = (own > own.max() / 32) & (own > 5 * chance[partition.span])
        if hot.any() and own[hot].sum() >= 0.9 * own.sum():
            spans = runs_of(hot, partition.widths[axis], length)
            if 2 * len(spans) * sum(map(len, spans)) <= length:  # scattered ones must be few
                found[axis] = spans
    return found


def _around(first: Shape, last: Shape, shape: Shape) -> Spans:
    """The box around the wrong elements."""
    spans = map(range, first, (at + 1 for at in last))
    return {axis: [span] for axis, span in enumerate(spans) if 2 * len(span) <= shape[axis]}
