"""Audits one check: its inputs go to the oracle and to each backend, and the judge compares."""

import functools
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from ampcheck._audit.batches import rows_alone
from ampcheck._audit.calls import Replies, repeatability, run_kernel, tensors_of
from ampcheck._audit.causes import convention_notes, flag_notes
from ampcheck._audit.logic import with_logic
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.references import reference_for
from ampcheck._audit.screen import screened
from ampcheck._audit.state import verdicts_on_calls
from ampcheck._audit.terms import missing_terms
from ampcheck._audit.verdicts import judge_for
from ampcheck._backends.cuda import open_cupy
from ampcheck._errors import (
    InputError,
    RemoteTraceback,
    facts_of,
    is_device_fault,
    is_out_of_memory,
)
from ampcheck._imports import IMPORTS
from ampcheck._judge.judge import Judge
from ampcheck._machine import cores
from ampcheck._oracle.device import Device
from ampcheck._oracle.reference import Reference
from ampcheck._results import BATCH_INVARIANT, Finding, Reason, Status, Verdict
from ampcheck._tensors import OUT, is_gradient
from ampcheck.backend import Unavailable

Verdicts = dict[Target, dict[str, Verdict]]  # then by tensor
Descriptions = dict[str, dict[str, Any]]  # of the libraries: by backend, then by place
Modules = dict[str, str]  # that users' code imported, with their digests


def audit_check(check: Check) -> tuple[Verdicts, Descriptions, Modules]:
    try:
        verdicts = _verdicts(check)
    except (InputError, CancelledError):
        raise
    except Exception as error:  # it must not cost the other checks' results
        (finding,) = _on_raising(error, Reason.INTERNAL_ERROR).findings
        trouble = Verdict((replace(finding, raised=RemoteTraceback.of(error)),))
        names = tensors_of(check)
        verdicts = {t: dict.fromkeys(names, no or trouble) for t, no in _refusals(check).items()}
    workers = {backend: check.worker(backend) for backend, _ in check.targets}
    modules = IMPORTS.digests() if check.spec.reference else {}
    if check.kernel or check.kernel_grad or check.case.op.in_pytorch:
        for worker in workers.values():
            worker.describe_again()
            modules |= worker.modules
    return verdicts, {name: worker.descriptions for name, worker in workers.items()}, modules


def _on_raising(error: BaseException, otherwise: Reason) -> Verdict:
    """The verdict on a check whose reference raised this."""
    if is_out_of_memory(error):
        return Verdict.of(Reason.OUT_OF_MEMORY, who="reference", **facts_of(error))
    if is_device_fault(error):
        hint = "(The reference raised this. An earlier call of the kernel may be at fault.)"
        return Verdict.of(Reason.DEVICE_FAULT, hint=hint, **facts_of(error))
    return Verdict.of(otherwise, **facts_of(error))


def _refusals(check: Check) -> dict[Target, Verdict | None]:
    return {
        (backend, place): check.worker(backend).refusal(place, check.kernel, check.kernel_grad)
        for backend, place in check.targets
    }


def _verdicts(check: Check) -> Verdicts:
    reference = _reference_while_starting(check)
    refusals, found = _refusals(check), {}
    if able := [target for target, refusal in refusals.items() if not refusal]:
        if check.case.is_variation:
            return _on_variation(check, able)
        reference = reference or reference_for(check)
        found = _judge_targets(check, reference, able)
    names = tensors_of(check, reference)
    return {t: dict.fromkeys(names, no) if no else found[t] for t, no in refusals.items()}


def _on_variation(check: Check, targets: list[Target]) -> Verdicts:
    """Values count only where the reference, run in its own types, is sound itself."""
    if check.case.forward and len(targets) == 1 and (close := screened(check, targets[0])):
        return {targets[0]: close}
    try:
        reference = reference_for(check)
    except InputError as error:
        why = _on_raising(error.__cause__ or error, Reason.REFERENCE_RAISED)
        return dict.fromkeys(targets, dict.fromkeys(tensors_of(check), why))

    def unsound() -> tuple[str, ...]:
        return tuple(sorted(reference.unsound_tensors())) if check.case.made_up else ()

    if not all(map(is_gradient, names := unsound())):
        why = Verdict.of(Reason.REFERENCE_UNSOUND, tensors=names)
        return dict.fromkeys(targets, dict.fromkeys(tensors_of(check, reference), why))
    verdicts = _judge_targets(check, reference, targets)
    names = unsound()  # the judge may have run more twins
    return {
        target: found
        | {name: _without_values(found[name], name) for name in names if name in found}
        for target, found in verdicts.items()
    }


def _without_values(verdict: Verdict, tensor: str) -> Verdict:
    """The row of a tensor whose reference is unsound: only the faults that need no reference."""
    reasons = {x for x in verdict.reasons if x.is_problem and not x.is_about_values}
    faults = (each for each in verdict.findings if each.reason in reasons - {Reason.UNREPEATABLE})
    return Verdict.of(Reason.REFERENCE_UNSOUND, tensors=(tensor,)).plus(*faults)


def _reference_while_starting(check: Check) -> Reference | None:
    """A library takes seconds to start. Meanwhile the inputs are made, in case it can run them."""
    workers = map(check.worker, dict(check.targets))
    starting = [worker for worker in workers if worker.is_starting]
    for worker in starting:
        worker.start(check.format.name)
    if not starting or check.spec.reference:
        return None
    reference = reference_for(check)
    if any(map(is_gradient, tensors_of(check, reference))):
        reference.cotangent_for(OUT, reference.out_shape)
    return reference


def _judge_targets(check: Check, reference: Reference, targets: list[Target]) -> Verdicts:
    gpus = [place for _, place in targets if place.startswith("cuda")]
    device = _device(gpus[0]) if gpus and reference.is_large else None
    # The jobs of one machine share its cores. On Dask, each task has one.
    threads = 1 if check.selection.scheduler else max(cores() // (check.selection.jobs or 1), 1)
    replies = [run_kernel(check, reference, target) for target in targets]
    judge = judge_for(check, reference, threads, device)
    judged = verdicts_on_calls(judge, check.case, replies)
    return {
        target: _concluded(check, judge, target, own, verdicts)
        for target, own, verdicts in zip(targets, replies, judged, strict=True)
    }


def _concluded(
    check: Check, judge: Judge, target: Target, replies: Replies, verdicts: dict[str, Verdict]
) -> dict[str, Verdict]:
    """The verdicts on a target's calls, with what further calls add to them."""
    figures = repeatability(check, judge.reference, target, replies, verdicts)
    # A kernel that varies could get a better verdict by luck.
    steady = {name: x for name, x in verdicts.items() if figures[name].get("varies") is False}
    found = convention_notes(check, judge, replies, verdicts)
    found += missing_terms(check, judge.reference, replies, verdicts)
    found += flag_notes(check, judge, target, replies, steady)
    for name, same in rows_alone(check, judge.reference, target, replies, verdicts).items():
        if not isinstance(same, Verdict):
            figures[name]["batch_invariant"] = same
        # Unless that is required, a kernel may insist on its shapes.
        elif BATCH_INVARIANT in check.required and verdicts[name].status is not Status.FAIL:
            found.append((name, Finding.of(Reason.ROW_REFUSED, hint=same.detail)))
    concluded = {
        name: replace(
            verdict.plus(*(finding for tensor, finding in found if tensor == name)),
            interpreted=replies[name].interpreted,
            work=replies[name].work,
            **figures[name],
        )
        for name, verdict in verdicts.items()
    }
    return with_logic(check, judge, target, replies, concluded)


def _device(place: str) -> Device | None:
    index = int(place.partition(":")[2] or 0)
    return Device(cupy, index) if (cupy := _cupy(index)) else None


@functools.cache
def _cupy(index: int) -> Any:
    """None without CuPy, which PyTorch and the others do not need."""
    try:
        return open_cupy(index)
    except Unavailable:
        return None
