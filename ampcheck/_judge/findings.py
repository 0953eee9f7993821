"""The finding for a reason: where in the tensor the error is, and how large."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format, Shape
from ampcheck._judge.figures import SHOWN_ELEMENTS, Figures
from ampcheck._judge.pool import Pool
from ampcheck._judge.squares import Squares
from ampcheck._results.findings import Finding, region_of
from ampcheck._results.reasons import Reason, status_of

Spans = Mapping[int, Sequence[range]]  # by axis, for those along which the fault is confined

_MOST_SPANS = 3
_BY_DEGREE = (
    Reason.OVER_BUDGET,
    Reason.STEPWISE,
    Reason.NOISIER,
    Reason.ROUNDED_OPERANDS,
    Reason.BIASED,
)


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
    spans = _standing_out(figures.pool) if by_degree and figures.pool else {}
    if not spans and by_elements and misses.count > SHOWN_ELEMENTS:
        spans = _around(misses.first, misses.last, shape)
    facts: dict[str, object] = {"format": fmt.name}
    if squares and most_noise is not None:
        facts |= {"noise": squares.noise, "most_noise": most_noise}
    elif squares and by_degree and squares.error < math.inf:
        facts |= _throughout(squares)
    if by_elements and figures.judged > 1:
        facts |= {"count": misses.count, "judged": figures.judged}
    return Finding(reason, facts, region_of(spans, len(shape), leading_axes))


def _throughout(squares: Squares) -> dict[str, float]:
    if squares.is_uniform and abs(1 + squares.gain) > 0.005:
        return {"gain": squares.gain}
    usual = dataclasses.replace(squares, error=squares.twin).noise
    is_telling = thresholds.PASS_NOISE[0] * usual < squares.noise < 1e4
    return {"noise": squares.noise, "twin_noise": usual} if is_telling else {}


def _standing_out(pool: Pool) -> Spans:
    """The slices that hold nearly all the error that a sound twin does not have."""
    usual = np.max([each.energy.mean(axis=0) for each in pool.sound], axis=0)
    excess, found = pool.kernel.energy[0] - usual, {}
    chance = usual * np.sqrt(4 / np.maximum(pool.count, 1))
    for axis, partition in pool.groups.slices.items():
        own, length = excess[partition.span], pool.groups.shape[axis]
        hot = (own > own.max() / 32) & (own > 5 * chance[partition.span])
        if hot.any() and own[hot].sum() >= 0.9 * own.sum():
            spans = _runs(hot, partition.widths[axis], length)
            if 2 * len(spans) * sum(map(len, spans)) <= length:  # scattered ones must be few
                found[axis] = spans
    return found


def _around(first: Shape, last: Shape, shape: Shape) -> Spans:
    """The box around the wrong elements."""
    spans = map(range, first, (at + 1 for at in last))
    return {axis: [span] for axis, span in enumerate(spans) if 2 * len(span) <= shape[axis]}


def _runs(hot: Array, width: int, length: int) -> list[range]:
    edges = (np.flatnonzero(np.diff(hot, prepend=False, append=False)) * width).tolist()
    if len(edges) > 2 * _MOST_SPANS:
        edges = [edges[0], edges[-1]]
    return [range(a, min(b, length)) for a, b in zip(edges[::2], edges[1::2], strict=True)]
