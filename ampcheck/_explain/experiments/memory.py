"""Experiments that change where a kernel's tensors lie and what lies around them."""

from collections.abc import Collection

import numpy as np

from ampcheck._explain.shared_runs import SharedRuns
from ampcheck._explain.trial import Trial, layout_name
from ampcheck._formats import bits_of, format_of, same_bits, widen
from ampcheck._layouts import INT32_RANGE, extent, far_rows, placement, view_of
from ampcheck._results import Reason, Verdict
from ampcheck._worker.messages import ALLOCATIONS, Answer


def reads_uninitialised(runs: SharedRuns) -> str | None:
    if not depends_on(runs.finding, [ALLOCATIONS]):
        return None
    return (
        "The result changes when the memory that the kernel allocates holds zeros in place of NaN, "
        f"and is then a {_with_zeros(runs.finding, [ALLOCATIONS]).status}. Part of an `empty` "
        "tensor is never written, or is read before it is."
    )


def wraps_offsets(runs: SharedRuns) -> str | None:
    finding = runs.finding
    spans = {name: extent(x.shape, strides_in(finding, name)) for name, x in finding.arrays.items()}
    far = [name for name, x in finding.arrays.items() if spans[name] * x.itemsize > INT32_RANGE]
    if not far or not _is_milder(_laid_out(finding, far, "sliced").verdict, finding.verdict):
        return None
    culprits = [
        name
        for name in far
        if _laid_out(finding, set(far) - {name}, "sliced").verdict.status is finding.verdict.status
    ]
    name = (culprits or far)[0]
    return (
        f"The last element of {name} lies {spans[name] - 1:,} elements after its first. With the "
        "same values in rows that are strided but near each other, the kernel does better. "
        "Compute row * stride in 64 bits."
    )


def reads_outside(runs: SharedRuns) -> str | None:
    finding = runs.finding
    if not depends_on(finding, finding.arrays):
        return None
    # A kernel that ignores a layout reads the gaps too, but no value there would make it right.
    on_zeros = _with_zeros(finding, finding.arrays)
    if not _is_milder(on_zeros, finding.verdict) and depends_on_layout(runs):
        return None
    names = [name for name in finding.arrays if depends_on(finding, [name])] or finding.arrays
    return (
        f"The result changes when the memory around {' and '.join(names)} holds zeros in place of "
        f"NaN, and is then a {on_zeros.status}. Look for a load without a mask: a weight of 0 does "
        "not cancel a NaN."
    )


def depends_on_layout(runs: SharedRuns) -> str | None:
    finding, found = runs.finding, runs.finding.verdict
    odd = [name for name, layout in finding.layouts.items() if layout != "contiguous"]
    if not odd or not _is_milder(plain := _laid_out(finding, odd, "contiguous").verdict, found):
        return None
    error = found.budget_used
    if error and error > 1 and error < 1.5 * (plain.budget_used or 0):
        return None
    alone = {name: _laid_out(finding, set(odd) - {name}, "contiguous") for name in odd}
    culprits = [name for name in odd if _is_milder(plain, alone[name].verdict)]
    ignored = [name for name in culprits if _reads_as_dense(alone[name], name)]
    listed = (f"{name} {layout_name(finding.layouts[name])}" for name in culprits or odd)
    return (
        f"The kernel ignores the layout of {' and '.join(ignored)}: it reads the memory as if it "
        "were contiguous. " * bool(ignored) + f"For {' and '.join(listed)} the verdict is "
        f"{found.status}. On the same values laid out contiguously it is {plain.status}."
    )


def depends_on(trial: Trial, zeroed: Collection[str]) -> bool:
    """Whether zeros in that memory change a result that is otherwise the same from run to run."""
    if trial.verdict.reason in (Reason.CRASH, Reason.TIMEOUT):
        return False
    changes = not _same(trial, trial.ask_kernel(zeroed=tuple(zeroed)))
    return changes and all(_same(trial, trial.ask_kernel()) for _ in range(3))


def strides_in(trial: Trial, name: str) -> tuple[int, ...]:
    x, position = trial.arrays[name], list(trial.arrays).index(name)
    return placement(x, trial.layouts.get(name, "contiguous") if x.size else "", position)[0]


def _same(trial: Trial, other: Answer | Verdict) -> bool:
    if isinstance(trial.answer, Verdict) or isinstance(other, Verdict):
        return type(trial.answer) is type(other)
    own = trial.answer.tensors.get(trial.tensor)
    return own is None or same_bits(own, other.tensors.get(trial.tensor))


def _with_zeros(trial: Trial, zeroed: Collection[str]) -> Verdict:
    return trial.verdict_on(trial.ask_kernel(zeroed=tuple(zeroed)))


def _laid_out(trial: Trial, names: Collection[str], layout: str) -> Trial:
    return trial.but(layouts={**trial.layouts, **dict.fromkeys(names, layout)}) if names else trial


def _is_milder(one: Verdict, other: Verdict) -> bool:
    return one.measured and one.status.severity < other.status.severity


def _reads_as_dense(trial: Trial, name: str) -> bool:
    """Whether the results are those for a contiguous tensor of what lies first in that memory."""
    x, strides = trial.arrays[name], strides_in(trial, name)
    if far_rows(x.shape, strides):
        return False
    memory = np.zeros(max(extent(x.shape, strides), x.size), bits_of(x).dtype)
    view_of(memory, x.shape, strides, 0)[...] = bits_of(x)
    misread = memory[: x.size].view(x.dtype).reshape(x.shape)
    dense = _laid_out(trial, [name], "contiguous").but(arrays={**trial.arrays, name: misread})
    answers = trial.ask_kernel(zeroed=(name,)), dense.answer
    found = [each.tensors.get(trial.tensor) for each in answers if isinstance(each, Answer)]
    # The result may itself be laid out like that tensor, and so have its elements in other places.
    values = [np.sort(widen(y) if format_of(y) else y, None) for y in found if y is not None]
    return len(values) == 2 and np.array_equal(values[0], values[1], equal_nan=True)
