"""Runs both models, and has each segment judged."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._audit.run import environment_of
from ampcheck._audit.selection import Selection
from ampcheck._emulate import virtual_device
from ampcheck._emulation import lacks_cuda
from ampcheck._errors import InputError, described, is_device_fault, is_out_of_memory
from ampcheck._layers.judging import Verdicts, verdicts_on
from ampcheck._layers.pairing import REFERENCE, Link
from ampcheck._layers.rows import results_of
from ampcheck._layers.running import Request, Runs, both_run
from ampcheck._layers.scenes import leaves
from ampcheck._layers.segments import Segment
from ampcheck._results import Reason, Run, Status, Verdict
from ampcheck._results.calls import Call, Options, arguments_text
from ampcheck._spec.digest import values_digest
from ampcheck._torch.tensors import to_array
from ampcheck._torch.virtual.marks import lent

# (the number of steps) -> a context with a function to call after each, with its name
Progress = Callable[[int], AbstractContextManager[Callable[[str], object]]]


@dataclass
class Audit:
    request: Request
    command: Callable[[str], str]  # that hands the call of this name to `compare`
    progress: Progress = lambda _: contextlib.nullcontext(str)
    _runs: Runs | None = field(default=None, init=False)
    _verdicts: Verdicts = field(default_factory=dict, init=False)
    _in_need: set[type] = field(default_factory=set, init=False)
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
                    gc.collect(0)  # what this segment has left
        self._is_complete = True

    def _of_segment(self, anchor: Link, runs: Runs, whole: bool = False) -> Verdicts:
        weights = runs.recording.weights if runs.has_gradients else None
        segment = Segment(anchor, whole)
        try:
            parts = segment.by_blame() if runs.has_gradients else [segment]
            found = (verdicts_on(each, weights, self.request.seed, self._in_need) for each in parts)
            return {key: verdict for each in found for key, verdict in each.items()}
        except Exception as error:
            if is_device_fault(error) or is_out_of_memory(error) or lacks_cuda(error):
                raise
            # A router may choose otherwise in float64, and then its experts' results do not fit.
            under = set(anchor.links())
            statuses = {x.status for (link, _), x in self._verdicts.items() if link in under}
            if segment.members and anchor.outputs and Status.FAIL not in statuses:
                return self._of_segment(anchor, runs, whole=True)
            why = error if isinstance(error, InputError) else described(error)
            trouble = Verdict.of(Reason.NO_REFERENCE, why=str(why))
            return {(end.owner, end.name): trouble for end in segment.ends}

    def so_far(self) -> Run:
        runs = self._runs
        results = (
            list(results_of(runs, self._verdicts, self.command, self._is_complete)) if runs else []
        )
        environment = environment_of(Selection(seed=self.request.seed), {})
        environment |= {"backends": {}, "torch": torch.__version__}
        calls = {"": self._described(runs)} if runs else {}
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
