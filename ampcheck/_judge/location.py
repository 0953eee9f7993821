"""Says where in a tensor a fault lies: "rows 32 to 47 of head 1"."""

from collections.abc import Mapping, Sequence

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._judge.figures import Finding
from ampcheck._judge.pool import Pool

Spans = Mapping[int, Sequence[range]]  # by axis, for those along which the fault is confined

_MOST_SPANS = 3


def standing_out(pool: Pool) -> Spans:
    """The slices that hold nearly all the error that a sound twin does not have."""
    usual = np.max([each.energy.mean(axis=0) for each in pool.sound], axis=0)
    excess, found = pool.kernel.energy[0] - usual, {}
    luck = usual * np.sqrt(4 / np.maximum(pool.count, 1))
    for axis, partition in pool.groups.slices.items():
        own, length = excess[partition.span], pool.groups.shape[axis]
        hot = (own > own.max() / 32) & (own > 5 * luck[partition.span])
        if hot.any() and own[hot].sum() >= 0.9 * own.sum():
            spans = _runs(hot, partition.widths[axis], length)
            if 2 * sum(map(len, spans)) <= length:
                found[axis] = spans
    return found


def around(finding: Finding, shape: Shape) -> Spans:
    """The box around the wrong elements."""
    spans = map(range, finding.first, (at + 1 for at in finding.last))
    return {axis: [span] for axis, span in enumerate(spans) if 2 * len(span) <= shape[axis]}


def _runs(hot: Array, width: int, length: int) -> list[range]:
    edges = (np.flatnonzero(np.diff(hot, prepend=False, append=False)) * width).tolist()
    if len(edges) > 2 * _MOST_SPANS:
        edges = [edges[0], edges[-1]]
    return [range(a, min(b, length)) for a, b in zip(edges[::2], edges[1::2], strict=True)]


def worded(spans: Spans, rank: int, leading_axes: Sequence[str]) -> str:
    names = ("element",) if rank == 1 else ("column", "row", *leading_axes)

    def along(axis: int) -> str:
        listed = ", ".join(f"{s[0]} to {s[-1]}" if len(s) > 1 else str(s[0]) for s in spans[axis])
        if rank - 1 - axis >= len(names):
            return f"index {listed} on axis {axis}"
        name = names[rank - 1 - axis]
        plural = ("es" if name.endswith("ch") else "s") * (sum(map(len, spans[axis])) > 1)
        return f"{name}{plural} {listed}"

    return " of ".join(map(along, sorted(spans, reverse=True)))
