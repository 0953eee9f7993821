"""Experiments that change where a kernel's tensors lie and what lies around them."""

from collections.abc import Collection

import numpy as np

from ampcheck._explain.trial import Observations, Trial
from ampcheck._formats import Array, bits_of, same_bits, widen
from ampcheck._layouts import INT32_RANGE, extent, far_rows, view_of
from ampcheck._results import Reason, Status, Verdict
from ampcheck._worker.messages import ALLOCATIONS, Answer

_GROSS = 8  # times the budget: a smaller error may pass elsewhere by luck


def reads_uninitialised(finding: Trial) -> Observations:
    if depends_on(finding, [ALLOCATIONS]):
        yield (
            "The result changes when the memory that the kernel allocates holds zeros in place of "
            f"NaN, and is then a {_with_zeros(finding, [ALLOCATIONS]).status}. Part of an `empty` "
            "tensor is never written, or is read before it is."
        )


def wraps_offsets(finding: Trial) -> Observations:
    spans = {name: extent(x.shape, finding.strides(name)) for name, x in finding.arrays.items()}
    far = [name for name, x in finding.arrays.items() if spans[name] * x.itemsize > INT32_RANGE]
    if far and _is_milder(finding.laid_out(far, "sliced").verdict, finding.verdict):
        alone = ((name, finding.laid_out(set(far) - {name}, "sliced")) for name in far)
        name = next((n for n, t in alone if t.verdict.status is finding.verdict.status), far[0])
        yield (
            f"The last element of {name} lies {spans[name] - 1:,} elements after its first. With "
            "the same values in rows that are strided but near each other, the kernel does better. "
            "Compute row * stride in 64 bits."
        )


def reads_outside(finding: Trial) -> Observations:
    if not depends_on(finding, finding.arrays):
        return
    # A kernel that ignores a layout reads the gaps too, but no value there would make it right.
    on_zeros = _with_zeros(finding, finding.arrays)
    if _is_milder(on_zeros, finding.verdict) or not any(depends_on_layout(finding)):
        names = [name for name in finding.arrays if depends_on(finding, [name])] or finding.arrays
        yield (
            f"The result changes when the memory around {' and '.join(names)} holds zeros in place "
            f"of NaN, and is then a {on_zeros.status}. Look for a load without a mask: a weight of "
            "0 does not cancel a NaN."
        )


def depends_on_layout(finding: Trial) -> Observations:
    found, odd = finding.verdict, finding.odd_layouts
    plain, error = finding.laid_out(odd).verdict, found.budget_used or 0
    if not _is_milder(plain, found) or 1 < error < 1.5 * (plain.budget_used or 0):
        return
    alone = {name: finding.laid_out(set(odd) - {name}) for name in odd}
    culprits = [name for name in odd if _is_milder(plain, alone[name].verdict)]
    ignored = [name for name in culprits if _reads_as_dense(alone[name], name)]
    listed = (f"{name} {odd[name]}" for name in culprits or odd)
    yield (
        f"The kernel ignores the layout of {' and '.join(ignored)}: it reads the memory as if it "
        "were contiguous. " * bool(ignored) + f"For {' and '.join(listed)} the verdict is "
        f"{found.status}. On the same values laid out contiguously it is {plain.status}."
    )


def depends_on_position(finding: Trial) -> Observations:
    if finding.op.pointwise:
        yield from _elementwise(finding)
    elif (finding.verdict.budget_used or 0) >= _GROSS:
        for axis in finding.axes:
            for shift in {1, -1, axis.length(finding) // 2}:
                moved = axis.take(finding, np.roll(np.arange(axis.length(finding)), shift))
                # It must be the same problem: the same results, but for their order.
                if _alike(moved.expected, finding.expected) and moved.verdict.status is Status.PASS:
                    yield f"The same values pass when they are rolled by {shift} along {axis}."


def _elementwise(finding: Trial) -> Observations:
    """Evidence that the same operands give the right result at another position, or alone."""
    worst, shape = finding.worst, finding.expected.shape
    if any(x.shape != shape for x in finding.arrays.values()):
        return
    for size, where in ((shape, "at other positions"), ((1,) * len(shape), "alone")):
        arrays = {name: np.full(size, x[worst.index]) for name, x in finding.arrays.items()}
        moved = finding.but(arrays=arrays)
        if moved.got is not None and not moved.outside.all():
            right = moved.got[~moved.outside][0]
            yield f"The operands that give {worst.got:.6g} here give {right:.6g} {where}, rightly."


def depends_on(trial: Trial, zeroed: Collection[str]) -> bool:
    """Whether zeros in that memory change a result that is otherwise the same from run to run."""
    if trial.verdict.reason in (Reason.CRASH, Reason.TIMEOUT):
        return False
    changes = not _same(trial, trial.ask_kernel(zeroed=tuple(zeroed)))
    return changes and all(_same(trial, trial.ask_kernel()) for _ in range(3))


def _alike(one: Array, other: Array, tolerance: float = 1e-9) -> bool:
    """Whether they hold the same values, in any order."""
    one, other = (np.sort(widen(x), None) for x in (one, other))
    return one.shape == other.shape and np.allclose(one, other, tolerance, 0, equal_nan=True)


def _same(trial: Trial, other: Answer | Verdict) -> bool:
    if isinstance(trial.answer, Verdict) or isinstance(other, Verdict):
        return type(trial.answer) is type(other)
    own = trial.answer.tensors.get(trial.tensor)
    return own is None or same_bits(own, other.tensors.get(trial.tensor))


def _with_zeros(trial: Trial, zeroed: Collection[str]) -> Verdict:
    return trial.verdict_on(trial.ask_kernel(zeroed=tuple(zeroed)))


def _is_milder(one: Verdict, other: Verdict) -> bool:
    return one.measured and one.status.severity < other.status.severity


def _reads_as_dense(trial: Trial, name: str) -> bool:
    """Whether the results are those for a contiguous tensor of what lies first in that memory."""
    x, strides = trial.arrays[name], trial.strides(name)
    if far_rows(x.shape, strides):
        return False
    memory = np.zeros(max(extent(x.shape, strides), x.size), bits_of(x).dtype)
    view_of(memory, x.shape, strides, 0)[...] = bits_of(x)
    misread = memory[: x.size].view(x.dtype).reshape(x.shape)
    dense = trial.laid_out([name]).with_arrays({name: misread}).returned.tensors
    answer = trial.ask_kernel(zeroed=(name,))
    if not isinstance(answer, Answer) or trial.tensor not in dense.keys() & answer.tensors:
        return False
    # The result may itself be laid out like that tensor, and so have its elements in other places.
    return _alike(answer.tensors[trial.tensor], dense[trial.tensor], tolerance=0)
