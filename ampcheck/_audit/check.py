"""Audits one check: its inputs go to the oracle and to each backend, and the judge compares."""

import functools
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from ampcheck._audit.batches import with_batch_invariance
from ampcheck._audit.calls import Replies, mark_varying, run_kernel, tensors_of
from ampcheck._audit.conventions import with_conventions
from ampcheck._audit.plan import Check, Target
from ampcheck._audit.references import reference_for
from ampcheck._audit.shortcuts import with_shortcuts_named
from ampcheck._audit.state import verdicts_on_series
from ampcheck._audit.tunings import with_each_tuning
from ampcheck._audit.verdicts import judge_for, other_dtype_rules
from ampcheck._backends.cuda import open_cupy
from ampcheck._errors import InputError, facts_of
from ampcheck._machine import cores
from ampcheck._oracle.device import Device
from ampcheck._oracle.empirical import unsound_tensors
from ampcheck._oracle.reference import Reference
from ampcheck._results import Reason, Verdict
from ampcheck._tensors import OUT, is_gradient
from ampcheck.backend import Unavailable

Verdicts = dict[Target, dict[str, Verdict]]  # then by tensor
Descriptions = dict[str, dict[str, Any]]  # of the libraries: by backend, then by place

_OUT_OF_MEMORY = Verdict.of(Reason.OUT_OF_MEMORY, who="reference")


def audit_check(check: Check) -> tuple[Verdicts, Descriptions]:
    try:
        verdicts = _verdicts(check)
    except (InputError, CancelledError):
        raise
    except Exception as error:  # it must not cost the other checks' results
        bug = Verdict.of(Reason.INTERNAL_ERROR, **facts_of(error))
        trouble = _OUT_OF_MEMORY if isinstance(error, MemoryError) else bug
        names = tensors_of(check)
        verdicts = {t: dict.fromkeys(names, no or trouble) for t, no in _refusals(check).items()}
    workers = {backend: check.worker(backend) for backend, _ in check.targets}
    if check.kernel or check.kernel_grad or check.case.op.in_pytorch:
        for worker in workers.values():
            worker.describe_again()
    return verdicts, {backend: worker.descriptions for backend, worker in workers.items()}


def _refusals(check: Check) -> dict[Target, Verdict | None]:
    return {
        (backend, place): check.worker(backend).refusal(place, check.kernel, check.kernel_grad)
        for backend, place in check.targets
    }


def _verdicts(check: Check) -> Verdicts:
    reference = _reference_while_starting(check)
    refusals, found = _refusals(check), {}
    if able := [target for target, refusal in refusals.items() if not refusal]:
        if check.case.tentative:
            return _tentative_verdicts(check, able)
        reference = reference or reference_for(check)
        found = _judge_targets(check, reference, able)
    names = tensors_of(check, reference)
    return {t: dict.fromkeys(names, no) if no else found[t] for t, no in refusals.items()}


def _tentative_verdicts(check: Check, targets: list[Target]) -> Verdicts:
    """Only for the tensors on which the reference, run in its own types, is sound itself."""
    try:
        reference = reference_for(check)
    except InputError:
        return {}
    if check.case.made_up and not all(map(is_gradient, unsound_tensors(reference))):
        return {}
    verdicts = _judge_targets(check, reference, targets)
    # The judge may have run more twins.
    unsound = unsound_tensors(reference) if check.case.made_up else ()
    return {
        target: {name: _refusal_if_loud(x) for name, x in found.items() if name not in unsound}
        for target, found in verdicts.items()
    }


def _refusal_if_loud(verdict: Verdict) -> Verdict:
    """A kernel may refuse inputs that its author never gave it, as long as it says so."""
    if verdict.reason is not Reason.EXCEPTION:
        return verdict
    raised, *others = verdict.ranked
    return replace(verdict, findings=(replace(raised, reason=Reason.REFUSED_INPUT), *others))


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
    pairs = zip(replies, verdicts_on_series(judge, check.case, replies), strict=True)
    judged = [
        with_conventions(check, judge, own, with_each_tuning(judge, check.case, own, verdicts))
        for own, verdicts in pairs
    ]

    def with_properties(target: Target, own: Replies, found: dict[str, Verdict]) -> Any:
        found = mark_varying(check, reference, target, own, found)
        found = with_shortcuts_named(check, judge, target, own, found)
        found = with_batch_invariance(check, reference, target, own, found)
        return {name: replace(x, interpreted=own[name].interpreted) for name, x in found.items()}

    return {
        target: other_dtype_rules(check, reference, target[0], verdicts)
        or with_properties(target, own, verdicts)
        for target, own, verdicts in zip(targets, replies, judged, strict=True)
    }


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
