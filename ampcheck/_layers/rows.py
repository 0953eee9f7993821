"""From verdicts to results: a row for each tensor of each call, in the order of execution."""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ampcheck._audit.selection import dtype_under_test
from ampcheck._backends.registry import TORCH_BACKEND
from ampcheck._layers.judging import Verdicts
from ampcheck._layers.pairing import REFERENCE, Link, Pair, is_judgeable
from ampcheck._layers.running import Runs
from ampcheck._layers.scenes import NEW, STATE, Value
from ampcheck._layers.segments import case_of
from ampcheck._results import Finding, Reason, Result, Setup, Status, Verdict, grouped
from ampcheck._results.wording import listed
from ampcheck._tensors import OUT, is_gradient
from ampcheck._torch.modules import unwrapped
from ampcheck._torch.tensors import format_of_dtype

_NOT_CALLED = Verdict.of(Reason.NOT_COMPARED, why="the reference does not call it")
_SPARED = Verdict.of(Reason.NOT_COMPARED, why="the model has no such result")
_OWED = Verdict.of(
    Reason.NO_COUNTERPART, "The reference gives this tensor, and the model does not."
)
_NO_INPUTS = Finding.of(
    Reason.ADVICE,
    "The model's inputs to it are not known, so the error may come from the code that leads to it.",
)


def results_of(
    runs: Runs, verdicts: Verdicts, command: Callable[[str], str], is_complete: bool
) -> Iterator[Result]:
    """Unless `is_complete`, a call without a verdict has not had its turn."""
    root, template = runs.pairing.root, _template(runs)
    links, inherited = {link.call: link for link in root.links()}, dict(_inherited(root, None))
    drift = functools.cache(_drift)  # many calls take the same tensor
    by_link = grouped(verdicts.items(), lambda item: item[0][0])
    for call in root.call.calls():
        row = replace(template, case=case_of(call.name, call.number), module=call.name)
        link, found = links.get(call), dict[str, Verdict]()
        if link and (link in by_link or is_complete):
            found = {tensor: x for (_, tensor), x in by_link.get(link, [])} | dict(_lacking(link))
            error = drift(*pair.values) if (pair := inherited[link]) else 0.0
            row = replace(row, inherited_error=error, command=command(row.case))
        if OUT not in found and is_complete:
            why = runs.pairing.left_out.get(call, "it has no result that can be judged")
            found[OUT] = Verdict.of(Reason.NOT_COMPARED, why=why)
        for tensor in sorted(found, key=lambda tensor: (is_gradient(tensor), tensor != OUT)):
            notes = _notes(link) if link and found[tensor].status is Status.FAIL else ()
            # A slash would end a part of the row's id.
            yield replace(row, tensor=tensor.replace("/", "|"), verdict=found[tensor].plus(*notes))
    called = {call.name for call in root.call.calls()}
    for name, module in root.call.module.named_modules() if is_complete else ():
        if name not in called and not any(True for _ in module.children()):
            yield replace(template, case=name, module=name, verdict=_NOT_CALLED)


def _template(runs: Runs) -> Result:
    """What all rows share."""
    root = runs.pairing.root.call
    values = [x for call in root.calls() for x in call.outputs.values() if x.is_data]
    formats = (format_of_dtype(x.data.dtype) for x in values)
    dtype = dtype_under_test([fmt for fmt in formats if fmt and not fmt.is_quantized]).name
    shapes = [(label, list(x.data.shape)) for label, x in (root.inputs or {}).items()]
    setup = Setup(hashlib.sha256(repr(shapes).encode()).hexdigest()[:8])
    op = re.sub(r"\W", "", type(root.module).__name__)
    return Result(op, "", TORCH_BACKEND, runs.recording.place, dtype, OUT, Verdict(), setup=setup)


def _lacking(link: Link) -> Iterator[tuple[str, Verdict]]:
    """The reference's results that the model lacks. A parent that hands one on says nothing."""
    call, theirs = link.calls
    labels = [x for x in link.unpaired if is_judgeable(call.outputs[x])] if theirs else []
    if not link.outputs and any(not label.startswith(NEW) for label in labels):
        said = "The model has no tensor like the reference's result."
        yield OUT, Verdict.of(Reason.NO_COUNTERPART if link.parent else Reason.MISSING_OUTPUT, said)
    elif theirs and theirs.inputs is not None:  # a dump of outputs may well leave some out
        handed_on = {x for child in call.children for x in child.outputs.values()}
        for label in (each for each in labels if call.outputs[each] not in handed_on):
            # The caller gets what is stored in an argument, and all that the whole model returns.
            is_owed = (label.startswith(NEW) or not link.parent) and NEW + STATE not in label
            yield f"{OUT}:{label}", _OWED if is_owed else _SPARED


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


def _inherited(link: Link, before: Pair | None) -> Iterator[tuple[Link, Pair | None]]:
    """The tensor that tells how far each call's inputs are from those in the reference's own run.

    Where they are not known, it is the last known tensor, which `before` is.
    """
    before = _first_data(link.inputs, before) if link.has_inputs else before
    yield link, before
    for child in link.children:
        yield from _inherited(child, before)
        before = _first_data(child.outputs[:1], before)


def _first_data(pairs: list[Pair], otherwise: Pair | None) -> Pair | None:
    return next((x for x in pairs if x.values[REFERENCE].is_data and not x.is_inside), otherwise)


def _drift(*values: Value) -> float:
    """The relative L2 distance of the model's from the reference's."""
    ours, theirs = (each.data.reshape(-1).float() for each in values)
    gap, size = (float(x.norm()) for x in (theirs - ours, ours))
    found = gap / size if size else math.inf if gap else 0.0
    return math.inf if math.isnan(found) else found
