"""Has the judge compare a segment's ends, and its gradients, with the reference's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ampcheck._formats import Array
from ampcheck._layers.customs import customary, in_pytorchs_backward
from ampcheck._layers.formula import Formula, judged
from ampcheck._layers.gradients import Backward, whole_name
from ampcheck._layers.pairing import MODEL, Link, Pair
from ampcheck._layers.recording import Weight
from ampcheck._layers.scenes import STATE, masked
from ampcheck._layers.segments import Segment
from ampcheck._layers.shortcuts import passed_without_a_run, passed_without_a_twin
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.runs import as_written
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._tensors import OUT, gradient_name, is_gradient
from ampcheck._torch.tensors import dtype_of, to_array

Verdicts = dict[tuple[Link, str], Verdict]  # by call and tensor

_NOT_REACHED = Verdict.of(
    Reason.NOT_COMPARED, why="on the model's values, the reference does not get that far"
)
_DETACHED = Finding.of(
    Reason.DETACHED_OUTPUT,
    "No gradient flows through it in the model. If that is meant, detach the reference's too.",
)


def verdicts_on(
    segment: Segment, weights: Mapping[str, Weight] | None, seed: int, in_need: set[type]
) -> Verdicts:
    """`weights` are the model's, if its gradients are to be judged. `in_need` is of a twin."""
    found = {(end.owner, OUT): _handed_on(end.pair) for end in segment.handed_on}
    if not segment.ends:
        return found
    formula, call = Formula(segment, seed), segment.anchor.calls[MODEL]
    backward = Backward(formula, call.module, weights) if call and weights is not None else None
    gradients = backward.gradients() if backward else {}
    if not gradients and (passed := passed_without_a_run(segment)):
        return found | {(segment.anchor, OUT): passed}
    reference = formula.reference([k for k, x in gradients.items() if not isinstance(x, Verdict)])
    verdicts = {} if gradients else passed_without_a_twin(formula, reference, in_need)
    if len(verdicts) == len(segment.ends):
        return found | {(end.owner, end.name): verdicts[name] for name, end in formula.ends.items()}
    reference.tight  # noqa: B018  (the first run shows which ends there are)
    ends = {name: end for name, end in formula.ends.items() if name not in verdicts}
    got = {name: _in_due_form(end.pair, reference, name) for name, end in ends.items()}
    verdicts |= judged(reference, got := got | _as_answers(gradients, reference))
    if failed := _inexact(verdicts):
        verdicts |= _excused(verdicts, customary(formula, reference, got, failed))
    if backward and (failed := {k: x for k, x in _inexact(verdicts).items() if is_gradient(k)}):
        with as_written():
            again = backward.gradients()
        excuses = in_pytorchs_backward(reference, _as_answers(again, reference), failed)
        verdicts |= _excused(verdicts, excuses)
    found |= {(end.owner, end.name): _NOT_REACHED for end in segment.ends}
    for name, end in formula.ends.items():
        found[end.owner, end.name] = verdicts[name].plus(*[_DETACHED] * (end in formula.detached))
    for name, x in gradients.items():
        if verdict := x if isinstance(x, Verdict) else verdicts.get(gradient_name(name)):
            owner, label = _owner_of(name, formula)
            is_measured = not isinstance(x, Verdict)
            blamed = segment.blamed if segment.blamed and is_measured else owner
            found[blamed, gradient_name(label)] = verdict
    return found


def _as_answers(gradients: Mapping[str, Any], reference: TorchReference) -> dict[str, Array]:
    """Without those of what the module only hands on, which are zeros in both models."""
    named = {gradient_name(k): x for k, x in gradients.items() if not isinstance(x, Verdict)}
    exact = {name: reference.tight[name].value for name in named if name in reference.tight}
    return {
        name: _rounded(named[name].reshape(x.shape), reference, name)
        for name, x in exact.items()
        if named[name].any() or x.any()
    }


def _inexact(verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
    """Those that a custom may explain."""
    return {k: x for k, x in verdicts.items() if x.reason in (Reason.OVER_BUDGET, Reason.NOISIER)}


def _excused(
    verdicts: Mapping[str, Verdict], excuses: Iterable[tuple[str, Finding]]
) -> dict[str, Verdict]:
    return {name: replace(verdicts[name], findings=(finding,)) for name, finding in excuses}


def _owner_of(name: str, formula: Formula) -> tuple[Link, str]:
    """The call that an input's gradient belongs to, and the input's name there."""
    if point := formula.sources.get(name):
        return point.owner, point.name
    anchor = formula.segment.anchor
    whole = whole_name(anchor, name)
    running = (link for link in formula.segment.members if not link.stands_alone)
    owners = [link for link in running if whole.startswith(f"{link.call.name}.")]
    owner = max(owners, key=lambda link: len(link.call.name), default=anchor)
    label = whole.removeprefix(f"{owner.call.name}.")
    return owner, STATE * (label in (owner.call.inputs or ())) + label


def _handed_on(pair: Pair) -> Verdict:
    """For a result that is, bit for bit, what the module was given or what a child returned."""
    count = pair.values[MODEL].data.numel()
    if not count:
        return Verdict.of(Reason.NOTHING_JUDGED, empty=True)
    return Verdict((), 0.0, 0.0, 0.0, 0.0, 0.0, gain=0.0, judged=count, unjudged=0, blind=0)


def _in_due_form(pair: Pair, reference: TorchReference, name: str) -> Array:
    own, theirs = (each.data for each in pair.values)
    x = theirs.reshape(own.shape)
    if pair.is_mask or not x.is_floating_point():
        return to_array(masked(x) if pair.is_mask else x.to(own.dtype))
    return _rounded(x, reference, name)


def _rounded(x: Any, reference: TorchReference, name: str) -> Array:
    """In the reference's dtype. Between modules a dtype is no fault, but the error it costs is."""
    return to_array(x.to(dtype_of(reference.format_of(name))).contiguous())
