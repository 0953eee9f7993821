"""Experiments that give a kernel the same values again, where they must make no difference."""

import numpy as np

from ampcheck._explain.shared_runs import SharedRuns, outside
from ampcheck._formats import Array
from ampcheck._results import Status

_GROSS = 8  # times the budget: a smaller error may pass elsewhere by luck


def varies(runs: SharedRuns) -> str | None:
    if not runs.varies:
        return None
    seen = dict.fromkeys(f"{run[runs.worst_elements[0].index]:.6g}" for run in runs.reruns)
    again = f"{len(runs.reruns)} runs on the same bits"
    return f"{again} gave these values for the worst element: {', '.join(seen)}."


def depends_on_position(runs: SharedRuns) -> str | None:
    finding = runs.finding
    if finding.original.op.pointwise:
        return _elementwise(runs)
    if (finding.verdict.budget_used or 0) < _GROSS:
        return None
    for axis in runs.axes:
        for shift in {1, -1, axis.length(finding) // 2}:
            moved = axis.rolled(finding, shift)
            # It must be the same problem: the same results, but for their order.
            if _alike(moved.expected, finding.expected) and moved.verdict.status is Status.PASS:
                return f"The same values pass when they are rolled by {shift} along {axis}."
    return None


def _elementwise(runs: SharedRuns) -> str | None:
    """Evidence that the same operands give the right result at another position, or alone."""
    finding, worst = runs.finding, runs.worst_elements[0]
    shape = finding.expected.shape
    if any(x.shape != shape for x in finding.arrays.values()):
        return None
    for size, where in ((shape, "at other positions"), ((1,) * len(shape), "alone")):
        arrays = {name: np.full(size, x[worst.index]) for name, x in finding.arrays.items()}
        moved = finding.but(arrays=arrays)
        if moved.got is not None and not (wrong := outside(moved)).all():
            right = moved.got[~wrong][0]
            return f"The operands that give {worst.got:.6g} here give {right:.6g} {where}, rightly."
    return None


def _alike(one: Array, other: Array) -> bool:
    return np.allclose(np.sort(one, None), np.sort(other, None), 1e-9, 0, equal_nan=True)
