"""Batch invariance: whether a row gives the same bits alone as in its batch."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck._audit.calls import Replies, call_for
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.series import series_for
from ampcheck._formats import Array, format_of
from ampcheck._oracle.probing import nearly_equal
from ampcheck._oracle.reference import Reference
from ampcheck._results import BATCH_INVARIANT, Reason, Verdict
from ampcheck._tensors import input_name, is_gradient
from ampcheck._worker.execute import execute
from ampcheck._worker.history import differing
from ampcheck._worker.messages import Answer, Call

_MOST_TRIALS = 4  # of a user's formula, to find the inputs that have rows


@dataclass(frozen=True)
class Batch:
    size: int
    axes: Mapping[str, int]  # for each input and output that has rows, their axis

    def row_of(self, tensors: Mapping[str, Array], row: int) -> dict[str, Array]:
        """A tensor without rows stays whole. A gradient has those of its input."""
        axes = {name: self.axes.get(input_name(name)) for name in tensors}
        return {
            name: x if (axis := axes[name]) is None else x.take([row], axis)
            for name, x in tensors.items()
        }


def rows_alone(
    check: Check, reference: Reference, target: Target, replies: Replies, found: dict[str, Verdict]
) -> dict[str, bool | Verdict]:
    """For each tensor with rows, whether they have the same bits alone, or why they did not run."""
    series = series_for(check, reference, target[0])
    whole = {
        name: reply.tensors[name]
        for name, reply in replies.items()
        if isinstance(reply, Answer) and found[name].judged is not None
        if Reason.WRONG_SHAPE not in found[name].reasons
    }
    if not (whole and series.rows and (batch := _batch_of(check, reference))):
        return {}
    whole = {name: x for name, x in whole.items() if input_name(name) in batch.axes}
    gradients = {name: x for name, x in whole.items() if is_gradient(name)}
    outputs = {name: x for name, x in whole.items() if name not in gradients}
    is_required = BATCH_INVARIANT in check.required
    call = dataclasses.replace(call_for(check, reference, target[1]), may_compile=is_required)

    def compared(call: Call, whole: Mapping[str, Array], count: int) -> dict[str, bool | Verdict]:
        same: dict[str, bool | Verdict] = dict.fromkeys(whole, True)
        for row in dict.fromkeys(np.linspace(batch.size - 1, 0, count).astype(int).tolist()):
            if not any(same.values()):
                break
            parts = batch.row_of(call.inputs, row), batch.row_of(call.cotangents, row)
            if not check.case.allows(parts[0]):
                return {}
            alone = dataclasses.replace(call, inputs=parts[0], cotangents=parts[1])
            if isinstance(reply := check.worker(target[0]).run(execute, alone), Verdict):
                return {name: so_far and reply for name, so_far in same.items()}
            both = batch.row_of(whole, row), reply.tensors
            changed = differing(*(map(_with_one_nan, both) if reply.interpreted else both))
            if changed and not _is_independent(reference, batch, row):
                return {}
            same |= dict.fromkeys(changed, False)
        return same

    seen = compared(call, outputs, series.rows)
    if gradients and series.gradient_rows and set(reference.cotangents) <= set(batch.axes):
        call = dataclasses.replace(call, cotangents=dict(reference.cotangents))
        seen |= compared(call, gradients, series.gradient_rows)
    return seen


def _with_one_nan(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """A GPU's sum of two NaNs has fixed bits. NumPy's depend on their place in the array."""
    return {
        name: np.where(np.isnan(x), np.array(np.nan).astype(x.dtype), x) if format_of(x) else x
        for name, x in tensors.items()
    }


def _batch_of(check: Check, reference: Reference) -> Batch | None:
    """The rows lie along the first axis of the result that is longer than 1."""
    shape = reference.out_shape
    axis = next((axis for axis, size in enumerate(shape) if size > 1), None)
    if axis is None or 0 in shape or 0 < axis == len(shape) - 1:  # one row, and no batch
        return None
    if reference.op.shape is None:
        return _by_trial(reference, axis, shape[axis], check.case.constants)
    if not (cuts := reference.cuts):
        return None
    tensors = [*reference.inputs, *cuts.outputs]
    axes = {name: cuts.follows[name].index(axis) for name in tensors if axis in cuts.follows[name]}
    # With `cut_as`, a row needs its position, unless all inputs are cut with it.
    is_enough = all if cuts.op is not reference.op else any
    return Batch(shape[axis], axes) if is_enough(x in axes for x in reference.inputs) else None


def _by_trial(reference: Reference, axis: int, size: int, whole: Collection[str]) -> Batch | None:
    """For a user's formula. An input may be as long as the batch by chance, as a weight may."""

    def with_rows(tensors: Mapping[str, Array]) -> list[str]:
        return [name for name, x in tensors.items() if x.shape[axis:][:1] == (size,)]

    names = [name for name in with_rows(reference.inputs) if name not in whole]
    subsets = (each for n in range(len(names), 0, -1) for each in itertools.combinations(names, n))
    # Data mostly comes before weights, so the first few inputs are the likeliest.
    likely = [tuple(names[:n]) for n in range(len(names), 0, -1)]
    for chosen in list(dict.fromkeys([*likely, *itertools.islice(subsets, 8)]))[:_MOST_TRIALS]:
        batch = Batch(size, dict.fromkeys([*chosen, *with_rows(reference.outputs)], axis))
        if _is_independent(reference, batch, size - 1):
            return batch
    return None


def _is_independent(reference: Reference, batch: Batch, row: int) -> bool:
    """Whether the formula gives this row alone what it gives it in the batch."""
    if reference.op.shape:
        return True
    try:
        alone = reference.outputs_for(batch.row_of(reference.inputs, row))
    except Exception:  # any error means that it cannot be cut this way
        return False
    expected = batch.row_of(reference.output_values, row)
    names = [name for name in expected if name in batch.axes]
    return all(name in alone and _alike(alone[name], expected[name]) for name in names)


def _alike(one: Array, other: Array) -> bool:
    return np.array_equal(one, other, equal_nan=True) or nearly_equal(one, other)
