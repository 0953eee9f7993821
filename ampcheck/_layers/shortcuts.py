"""Passes for ends that are their true values, rounded once. Most are, and they need no twin."""

from typing import Any

from ampcheck._judge.quick import passed_quickly
from ampcheck._layers.formula import Formula
from ampcheck._layers.linear import passed_as_linear
from ampcheck._layers.pairing import Pair
from ampcheck._layers.scenes import unseen
from ampcheck._layers.segments import Segment
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.twin import HALVES
from ampcheck._oracle.pytorch.weights import is_usual_call
from ampcheck._results import Verdict
from ampcheck._tensors import named_outputs
from ampcheck._torch.modules import is_bare_linear
from ampcheck._torch.tensors import to_array


def passed_without_a_run(segment: Segment) -> Verdict | None:
    """For the result of an `nn.Linear`, whose code is known."""
    link, module = segment.anchor, segment.anchor.call.module
    pairs = [*link.inputs, *link.outputs]
    if not (is_bare_linear(module) and len(link.inputs) == len(segment.ends) == 1):
        return None
    x, got = map(_in_the_references_shape, pairs)
    args = x, module.weight, module.bias
    if not (all(map(_is_in_16_bits, pairs)) and is_usual_call(args)):
        return None
    if not all(t is None or (t.is_cpu and t.dtype == got.dtype and t.numel()) for t in args):
        return None
    with unseen():
        return passed_as_linear(got, *args)


def passed_without_a_twin(
    formula: Formula, reference: TorchReference, in_need: set[type]
) -> dict[str, Verdict]:
    """By name as an output. `in_need` gathers the types of module that cannot run without one."""
    ends, kind = named_outputs(formula.segment.ends), type(formula.segment.anchor.call.module)
    if kind in in_need or not all(_is_in_16_bits(end.pair) for end in ends.values()):
        return {}
    if not (exact := reference.unaided) or formula.ends != ends:
        in_need.add(kind)
        return {}
    answers = ((name, to_array(_in_the_references_shape(end.pair))) for name, end in ends.items())
    found = {name: passed_quickly(got, exact.tensors[name]) for name, got in answers}
    return {name: verdict for name, verdict in found.items() if verdict}


def _is_in_16_bits(pair: Pair) -> bool:
    own, theirs = (each.data.dtype for each in pair.values)
    return own == theirs and own in HALVES and not pair.is_mask


def _in_the_references_shape(pair: Pair) -> Any:
    own, theirs = (each.data for each in pair.values)
    return theirs.reshape(own.shape)
