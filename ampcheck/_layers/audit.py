"""From two models to results: a row for each tensor of each call, in the order of execution."""

import contextlib
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ampcheck._audit.run import environment_of
from ampcheck._audit.selection import Selection, dtype_under_test
from ampcheck._backends.registry import TORCH_BACKEND
from ampcheck._emulate import virtual_device
from ampcheck._emulation import lacks_cuda
from ampcheck._errors import InputError, described, is_device_fault, is_out_of_memory
from ampcheck._layers.judging import Verdicts, verdicts_on
from ampcheck._layers.pairing import MODEL, REFERENCE, Link, Pair
from ampcheck._layers.running import Request, Runs, both_run
from ampcheck._layers.scenes import NEW, STATE, leaves
from ampcheck._layers.segments import Segment, case_of
from ampcheck._results import Finding, Reason, Result, Run, Setup, Status, Verdict, grouped
from ampcheck._results.calls import Call, Options, arguments_text
from ampcheck._results.wording import listed
from ampcheck._spec.digest import values_digest
from ampcheck._tensors import OUT, is_gradient
from ampcheck._torch.modules import unwrapped
from ampcheck._torch.tensors import format_of_dtype, to_array
from ampcheck._torch.virtual.marks import lent

# (the number of steps) -> a context with a function to call after each, with its name
Progress = Callable[[int], AbstractContextManager[Callable[[str], object]]]

_NOT_CALLED = Verdict.of(Reason.NOT_COMPARED, why="the reference does not call it")
_NO_INPUTS = Finding.of(
    Reason.ADVICE,
    "The model's inputs to it are not known, so the error may come from the code that leads to it.",
)


@dataclass
class Audit:
    request: Request
    command: Callable[[str], str]  # that hands the call of this name to `compare`
    progress: Progress = lambda _: contextlib.nullcontext(str)
    _runs: Runs | None = field(default=None, init=False)
    _verdicts: Verdicts = field(default_factory=dict, init=False)
    _is_complete: bool = field(default=False, init=False)

    def run(self) -> Run:
        """If the model asks for CUDA and there is none, both go to the virtual device."""
        try:
            self._judge()
        except Exception as error:
            if not lacks_cuda(error):
                raise
            with virtual_device(), lent(self._tensors()):
                self._judge()
        return self.so_far()

    def _tensors(self) -> Iterator[Any]:
        request = self.request
        for model in (request.model, request.reference)[not request.is_live :]:
            yield from (*model.parameters(), *model.buffers())
        yield from (x for _, x, _ in leaves([request.args, request.kwargs], ""))

    def _judge(self) -> None:
        with both_run(self.request) as self._runs:
            anchors = [link for link in self._runs.pairing.root.links() if link.stands_alone]
            with self.progress(len(anchors)) as advance:
                for link in anchors:
                    self._verdicts |= self._of_segment(link, self._runs)
                    advance(link.call.name)
        self._is_complete = True

    def _of_segment(self, anchor: Link, runs: Runs, whole: bool = False) -> Verdicts:
        weights = runs.recording.weights if runs.has_gradients else None
        segment = Segment(anchor, whole)
        try:
            parts = segment.by_blame() if runs.has_gradients else [segment]
            found = (verdicts_on(each, weights, self.request.seed) for each in parts)
            return {key: verdict for each in found for key, verdict in each.items()}
        except Exception as error:
            if is_device_fault(error) or is_out_of_memory(error) or lacks_cuda(error):
                raise
            # A router may choose otherwise in float64, and then its experts' results do not fit.
            under = set(anchor.links())
            verdicts = (x for (link, _), x in self._verdicts.items() if link in under)
            if (
                segment.members
                and anchor.outputs
                and Status.FAIL not in {x.status for x in verdicts}
            ):
                return self._of_segment(anchor, runs, whole=True)
            why = error if isinstance(error, InputError) else described(error)
            trouble = Verdict.of(Reason.NO_REFERENCE, why=str(why))
            return {(end.owner, end.name): trouble for end in segment.ends}

    def so_far(self) -> Run:
        results = list(self._results(self._runs)) if self._runs else []
        environment = environment_of(Selection(seed=self.request.seed), {})
        environment |= {"backends": {}, "torch": torch.__version__}
        calls = {"": self._described(self._runs)} if self._runs else {}
        return Run(environment, results, complete=self._is_complete, calls=calls)

    def _described(self, runs: Runs) -> Call:
        """What a baseline holds the comparison to."""
        request, root = self.request, runs.pairing.root
        arguments = {f"arg{at}": x for at, x in enumerate(request.args)} | dict(request.kwargs)
        # The results stand for the weights, which are too many.
        values = {x.label: to_array(x.values[REFERENCE].data) for x in root.inputs}
        last = [x.values[REFERENCE] for link in root.links() for x in link.outputs[:1]][-1:]
        values |= {"": to_array(last[0].data)} if last else {}
        options = Options(arguments=arguments_text(arguments))
        return Call(options, values=values_digest(values, request.seed))

    def _results(self, runs: Runs) -> Iterator[Result]:
        pairing, reference = runs.pairing, unwrapped(self.request.reference)
        root, links = pairing.root, {link.call: link for link in pairing.root.links()}
        by_link = grouped(self._verdicts.items(), lambda item: item[0][0])
        values = [x for call in root.call.calls() for x in call.outputs.values() if x.is_data]
        formats = (format_of_dtype(x.data.dtype) for x in values)
        dtype = dtype_under_test([fmt for fmt in formats if fmt and not fmt.is_quantized]).name
        shapes = [(key, list(x.data.shape)) for key, x in (root.call.inputs or {}).items()]
        setup = Setup(hashlib.sha256(repr(shapes).encode()).hexdigest()[:12])
        op = re.sub(r"\W", "", type(reference).__name__)
        template = Result(op, "", TORCH_BACKEND, runs.recording.place, dtype, OUT, Verdict())
        template, inherited = replace(template, setup=setup), dict(_inherited(root, 0.0))
        for call in root.call.calls():
            row = replace(template, case=case_of(call.name, call.number), module=call.name)
            link = links.get(call)
            found = {tensor: x for (_, tensor), x in by_link.get(link, [])} if link else {}
            if link and (found or self._is_complete):
                found = _in_order(found | _unpaired(link))
                row = replace(row, inherited_error=inherited[link], command=self.command(row.case))
            if OUT not in found and self._is_complete:
                why = pairing.left_out.get(call, "it returns no tensor that can be judged")
                found = {OUT: Verdict.of(Reason.NOT_COMPARED, why=why)} | found
            for tensor, verdict in found.items():
                notes = _notes(link) if link and verdict.status is Status.FAIL else ()
                yield replace(row, tensor=tensor, verdict=verdict.plus(*notes))
        called = {call.name for call in root.call.calls()}
        for name, module in reference.named_modules() if self._is_complete else ():
            if name not in called and not any(module.children()):
                yield replace(template, case=name, module=name, verdict=_NOT_CALLED)


def _in_order(verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    def rank(tensor: str) -> tuple[bool, bool]:
        return is_gradient(tensor), tensor != OUT

    return {tensor: verdicts[tensor] for tensor in sorted(verdicts, key=rank)}


def _unpaired(link: Link) -> dict[str, Verdict]:
    """The reference's results that the model lacks. A parent that hands one on says nothing."""
    theirs, found = link.calls[MODEL], {}
    handed_on = {x for child in link.call.children for x in child.outputs.values()}
    for label in link.unpaired if theirs and theirs.inputs is not None else ():
        if link.call.outputs[label] not in handed_on:
            is_stored = label.startswith(NEW) and not label.startswith(NEW + STATE)
            said = (
                f"The reference stores {label.removeprefix(NEW)}, and the model has no such tensor."
            )
            lack = Verdict.of(Reason.NOT_COMPARED, why="the model has no such result")
            found[f"{OUT}:{label}"] = Verdict.of(Reason.NO_COUNTERPART, said) if is_stored else lack
    return found


def _notes(link: Link) -> Iterator[Finding]:
    """What may explain a failure."""
    if not link.has_inputs:
        yield _NO_INPUTS
    modules = (unwrapped(each.module) if each else None for each in link.calls)
    ours, theirs = ({} if x is None else dict(x.named_buffers()) for x in modules)
    children = tuple(
        f"{x.call.name.removeprefix(link.call.name)}.".lstrip(".") for x in link.children
    )
    differing = [
        name
        for name, x in ours.items()
        if name in theirs and not name.startswith(children)
        if x.shape != theirs[name].shape or not torch.equal(x.cpu(), theirs[name].cpu())
    ]
    if differing:
        said = f"Its buffer {listed(differing)} has other values than the reference's."
        yield Finding.of(Reason.ADVICE, said)


def _inherited(link: Link, before: float) -> Iterator[tuple[Link, float]]:
    """How far each call's inputs are from those in the reference's own run.

    Where they are not known, it is how far the last known tensor was, which `before` says.
    """
    before = _drift(link.inputs, before) if link.has_inputs else before
    yield link, before
    for child in link.children:
        yield from _inherited(child, before)
        before = _drift(child.outputs[:1], before)


def _drift(pairs: list[Pair], otherwise: float) -> float:
    """The relative L2 distance of the first that is data."""
    for pair in (each for each in pairs if each.values[REFERENCE].is_data and not each.is_inside):
        ours, theirs = (each.data.reshape(-1).float() for each in pair.values)
        gap, size = (float(x.norm()) for x in (theirs - ours, ours))
        found = gap / size if size else math.inf if gap else 0.0
        return math.inf if math.isnan(found) else found
    return otherwise
