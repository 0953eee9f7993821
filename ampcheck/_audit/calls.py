"""Calls a check's kernel on one backend and place, forward and backward."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ampcheck._audit.plan import Check, Target
from ampcheck._audit.series import interpreted_seconds, is_users_code, series_for
from ampcheck._backends.registry import traits_of
from ampcheck._formats import FORMATS
from ampcheck._judge.scope import wrong_dtype
from ampcheck._oracle.blocks import sample_of
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.users_formula import DIFFERENCED_ELEMENTS
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._spec.find import is_bundled
from ampcheck._tensors import OUT, gradient_name, input_name, is_gradient, mutated_name
from ampcheck._worker.client import Worker
from ampcheck._worker.execute import execute
from ampcheck._worker.history import differing
from ampcheck._worker.messages import OTHER_DTYPES, Answer, Call, Step

Replies = Mapping[str, Answer | Verdict]  # for each tensor, the reply that should hold it

NO_REFERENCE_GRADIENT = Verdict.of(Reason.NO_REFERENCE_GRADIENT, elements=DIFFERENCED_ELEMENTS)
_IMMUTABLE = Verdict.of(
    Reason.NO_KERNEL,
    "This library's arrays cannot change in place. Use a reference that returns the new values.",
)
_EXTRA = Verdict.of(
    Reason.NO_COUNTERPART,
    "The kernel gives this, and the reference does not, so it was not checked. Add it to the "
    "reference, or leave it out of the kernel's result.",
)
_LOST = (Reason.CRASH, Reason.TIMEOUT, Reason.OUT_OF_MEMORY, Reason.TOO_LARGE)


def tensors_of(check: Check, reference: Reference | None = None) -> list[str]:
    """The outputs, then the gradients. Only its reference tells those of a user's op."""
    op = check.case.op
    outputs, differentiable = op.output_names(check.case.attrs), op.differentiable
    if reference and check.spec.reference:
        outputs = list(reference.outputs)
        differentiable = differentiable and reference.is_differentiable
    floats = [name for name, x in check.case.inputs.items() if x.dtype in (None, *FORMATS)]
    trained = floats if check.case.gradients is None else check.case.gradients
    return outputs + [gradient_name(name) for name in trained if differentiable]


def call_for(check: Check, reference: Reference, place: str) -> Call:
    op, attrs = check.case.op, check.case.attrs
    written = set(map(mutated_name, reference.mutated))
    outputs, gradients = _by_direction(tensors_of(check, reference))
    is_users = (check.kernel or check.kernel_grad) and not check.case.is_variation
    on_bundled = is_users and is_bundled(check.spec.path.resolve())
    return Call(
        place=place,
        op=check.spec.op,
        inputs=dict(reference.inputs),
        layouts=check.case.layouts(outputs),
        attrs={name: value for name, value in attrs.items() if name not in op.inputs},
        scalars={name: value for name, value in attrs.items() if name in op.inputs},
        told_dtype=op.told_dtype or not op.inputs,
        dtype=check.format.name,
        out_dtypes={name: fmt.name for name, fmt in reference.precision.outputs.items()},
        input_names=tuple(op.inputs),
        reference=None if check.kernel else check.spec.reference,
        in_pytorch=op.in_pytorch,
        outputs=tuple(name for name in outputs if name not in written),
        first_label=reference.first_label,
        mutates=tuple(reference.mutated),
        may_overwrite=check.case.may_overwrite,
        kernel=check.kernel,
        kernel_grad=check.kernel_grad,
        gradients=check.case.gradients,
        constants=check.case.constants,
        inference=bool(gradients) and not check.kernel_grad,
        seconds=interpreted_seconds(check),
        # Its author never gave a kernel a variation. In their own spec, users ask for each case.
        may_refuse="inputs" if check.case.is_variation else "options" if on_bundled else None,
    )


def run_kernel(
    check: Check, reference: Reference, target: Target, without: str | None = None
) -> Replies:
    """`without` names one of the library's precision flags to turn off."""
    backend, place = target
    outputs, gradients = _by_direction(tensors_of(check, reference))
    if reference.mutated and traits_of(backend).immutable:
        return dict.fromkeys([*outputs, *gradients], _IMMUTABLE)
    worker, call = check.worker(backend), call_for(check, reference, place)
    # A captured case has its model's mix of dtypes, which another library's op need not take.
    if check.case.origin and not (check.kernel or traits_of(backend).mixes_dtypes):
        call = replace(call, may_refuse="dtypes")
    # torch.compile would start again for other flags.
    call = replace(call, without=(without,), may_compile=False) if without else call
    series, is_users = series_for(check, reference, backend), is_users_code(check, backend)
    by_autodiff = bool(gradients) and not check.kernel_grad
    # Autodiff runs forward anyway, and may take another path there than inference does.
    with_outputs = by_autodiff and traits_of(backend).eager_autodiff
    steps = series.forward + (Step.FOR_GRADIENTS,) * (by_autodiff and is_users and not with_outputs)

    def differentiated() -> Answer | Verdict:
        changes: dict[str, Any] = {"steps": series.backward, "with_outputs": with_outputs}
        return _ask(worker, replace(call, cotangents=dict(reference.cotangents), **changes))

    if with_outputs and reference.is_large and not (is_users or check.required or call.may_refuse):
        # One call serves for both. But only separate calls tell which direction is at fault.
        both = differentiated()
        if isinstance(both, Answer) and not both.fault and set(outputs) <= set(both.tensors):
            return dict.fromkeys([*outputs, *gradients], both)
    forward = backward = _ask(worker, replace(call, steps=steps))
    if call.may_refuse == "dtypes" and (refusal := _in_another_dtype(forward, reference)):
        return dict.fromkeys([*outputs, *gradients], refusal)
    if reference.approximate and not any(name in reference.tight for name in gradients):
        backward = NO_REFERENCE_GRADIENT
    elif gradients and (isinstance(forward, Answer) or check.kernel_grad):
        # Where forward failed, autodiff would fail in the same way.
        backward = differentiated()
        if with_outputs and isinstance(forward, Answer) and isinstance(backward, Answer):
            forward = _with_outputs_of(backward, forward)
            if series.freezes and len(gradients) > 1:
                of_backward = replace(call, cotangents=dict(reference.cotangents))
                backward = _with_frozen_inputs(worker, of_backward, gradients, backward)
    # A spec lists what is to be judged. A comparison is of the whole call.
    extra = forward.extra if isinstance(forward, Answer) and check.spec.command else ()
    unjudged = dict.fromkeys(() if check.case.is_variation else extra, _EXTRA)
    return dict.fromkeys(outputs, forward) | unjudged | dict.fromkeys(gradients, backward)


def _in_another_dtype(reply: Answer | Verdict, reference: Reference) -> Verdict | None:
    """The refusal that a result amounts to, if its library promotes the inputs in another way."""
    got = None if isinstance(reply, Verdict) or reply.fault else reply.tensors.get(OUT)
    if got is None or got.shape != reference.out_shape:
        return None
    wrong = wrong_dtype(got, sample_of(reference).outputs[OUT], reference.format_of(OUT))
    return wrong and Verdict.of(Reason.NO_KERNEL, f"{OTHER_DTYPES} {wrong.detail}")


def _ask(worker: Worker, call: Call) -> Answer | Verdict:
    """The series, and one more call for each further choice that an autotuner has."""
    if isinstance(reply := _series(worker, call), Verdict):
        return reply
    tuned, work = {}, reply.work
    for number in range(1, len(reply.tunings)):
        other = worker.run(execute, replace(call, steps=(Step.OWN,), tuning=number))
        work += other.work
        is_new = any(each not in reply.findings for each in other.findings)
        if isinstance(other, Verdict) or is_new or differing(reply.tensors, other.tensors):
            tuned[number] = other
    return replace(reply, tuned=tuned, work=work)


def _series(worker: Worker, call: Call) -> Answer | Verdict:
    """Limits are for one call on the case's own inputs, so a series that is lost gets shorter."""
    reply = worker.run(execute, call)
    if not isinstance(reply, Verdict) or reply.reason not in _LOST or call.steps == (Step.OWN,):
        return reply
    worker.refusal(call.place, call.kernel, call.kernel_grad)  # its start is no part of the time
    start = time.monotonic()
    single = worker.run(execute, replace(call, steps=(Step.OWN,)))
    if isinstance(single, Verdict):
        return single
    is_quick = time.monotonic() - start < worker.timeout / 4
    if reply.reason is Reason.CRASH or (reply.reason is Reason.TIMEOUT and is_quick):
        again = worker.run(execute, replace(call, steps=(Step.OWN, Step.OWN)))
        if isinstance(again, Verdict):
            note = "Its first call returns, and a repeated one does not."
            return again.plus(Finding.of(Reason.ADVICE, note))
    return single.plus(Finding.of(Reason.CALLED_ONCE, ending=reply.reason))


def _with_outputs_of(backward: Answer, forward: Answer) -> Answer:
    """Adds what the forward passes of autodiff gave."""
    outputs = {name: x for name, x in backward.tensors.items() if not is_gradient(name)}
    own, theirs = forward.history, backward.history
    others = dict(own.others)
    if differing(forward.tensors, outputs):
        others[Step.FOR_GRADIENTS] = outputs
    repeats = {name: same and theirs.repeats.get(name, True) for name, same in own.repeats.items()}
    overwritten = {*own.overwritten, *theirs.overwritten}
    history = replace(own, repeats=repeats, others=others, overwritten=overwritten)
    return replace(forward, history=history)


def _with_frozen_inputs(worker: Worker, call: Call, gradients: list[str], own: Answer) -> Answer:
    """Adds the gradients with only the first input trained, and with only the others."""
    found = dict(own.tensors)
    for names in (gradients[:1], gradients[1:]):
        trained = tuple(map(input_name, names))
        reply = worker.run(execute, replace(call, gradients=trained, may_compile=False))
        if isinstance(reply, Answer):
            found |= reply.tensors
        elif reply.reason is Reason.DEVICE_FAULT:
            return own.plus(*reply.findings)
        elif reply.is_forward_only:  # training would go on with zeros. To raise is allowed
            found |= {name: np.zeros_like(found[name]) for name in names if name in found}
    others = {Step.FROZEN: found} if differing(own.tensors, found) else {}
    return replace(own, history=replace(own.history, others={**own.history.others, **others}))


def repeatability(
    check: Check, reference: Reference, target: Target, replies: Replies, found: dict[str, Verdict]
) -> dict[str, dict[str, Any]]:
    """By tensor, the figures `deterministic` and `varies`.

    A finding runs again, so that a baseline knows a kernel that varies, as atomics do.
    """
    figures: dict[str, dict[str, Any]] = {name: {} for name in found}
    for names in filter(None, _by_direction(found)):
        if not isinstance(first := replies[names[0]], Answer):
            continue
        repeats = {name: first.history.repeats.get(name) for name in names if name in first.tensors}
        figures |= {name: {"deterministic": same} for name, same in repeats.items()}
        changed = {name for name, same in repeats.items() if same is False}
        if (findings := [name for name in repeats if found[name].is_finding]) and not changed:
            call = call_for(check, reference, target[1])
            if any(map(is_gradient, first.tensors)):  # one call may have served for both
                call = replace(call, cotangents=dict(reference.cotangents))
                call = replace(call, with_outputs=not is_gradient(names[0]))
            again = check.worker(target[0]).run(execute, call)
            tensors = again.tensors if isinstance(again, Answer) else {}
            changed = set(names) & set(differing(first.tensors, tensors))
        for name in findings:
            figures[name] = {"varies": bool(changed), "deterministic": name not in changed}
    return figures


def _by_direction(names: Iterable[str]) -> tuple[list[str], list[str]]:
    return [n for n in names if not is_gradient(n)], [n for n in names if is_gradient(n)]
