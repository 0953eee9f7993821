"""One check on one backend and place: forward, backward, and a verdict for each tensor."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from ampcheck._audit.plan import Check
from ampcheck._formats import FORMATS, format_of
from ampcheck._judge.verdict import judge
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.ties import settled
from ampcheck._oracle.untraced import DIFFERENCED_ELEMENTS
from ampcheck._results import Status, Verdict
from ampcheck._tensors import gradient_name, is_gradient
from ampcheck._worker.client import Worker
from ampcheck._worker.messages import Answer, Call

_NO_REFERENCE_GRADIENT = Verdict(
    Status.UNSUPPORTED,
    "no_reference_gradient",
    "The reference cannot be traced. With an explicit grad tolerance, inputs of up to "
    f"{DIFFERENCED_ELEMENTS:,} elements are checked against central differences.",
)
_NO_GRADIENT = Verdict(
    Status.UNSUPPORTED, "no_backward", "The library computes no gradient for this input."
)
_MISSING_OUTPUT = Verdict(Status.FAIL, "missing_output", "The kernel did not return it.")


def tensors_of(check: Check, reference: Reference | None) -> list[str]:
    """The outputs, then the gradients. Without a reference, as far as the op declares them."""
    outputs, differentiable = list(check.case.op.outputs), check.case.op.differentiable
    if reference:
        outputs = [name for name in reference.tight if not is_gradient(name)]
        differentiable = differentiable and reference.tight["out"].value.dtype.kind == "f"
    floats = [name for name, x in check.case.inputs.items() if x.dtype in (None, *FORMATS)]
    trained = floats if check.case.gradients is None else check.case.gradients
    return outputs + [gradient_name(name) for name in trained if differentiable]


def call_for(check: Check, reference: Reference, place: str) -> Call:
    op, attrs = check.case.op, check.case.attrs
    return Call(
        place=place,
        op=check.spec.op,
        inputs=dict(reference.inputs),
        layouts={name: tensor.layout for name, tensor in check.case.inputs.items()},
        attrs={name: value for name, value in attrs.items() if name not in op.inputs},
        scalars={name: value for name, value in attrs.items() if name in op.inputs},
        told_dtype=op.told_dtype or not op.inputs,
        dtype=check.format.name,
        out_dtypes=check.case.out_dtypes,
        input_names=tuple(op.inputs),
        reference=check.spec.reference,
        kernel=check.kernel,
        kernel_grad=check.kernel_grad,
        gradients=check.case.gradients,
    )


def verdicts_of(
    check: Check, reference: Reference, worker: Worker, place: str
) -> dict[str, Verdict]:
    call, tensors = call_for(check, reference, place), tensors_of(check, reference)
    outputs = [name for name in tensors if not is_gradient(name)]
    gradients = [name for name in tensors if is_gradient(name)]
    forward = worker.run(call)
    verdicts = _judged(_by_position(forward, outputs), outputs, check, reference)
    foreign = check.case.origin and not check.kernel and worker.backend not in ("torch", "builtin")
    if foreign and (refusal := _other_dtype_rules(reference, verdicts["out"])):
        return dict.fromkeys(tensors, refusal)
    verdicts = _repeated(verdicts, forward, lambda: worker.run(call))
    if not any(name in reference.tight for name in gradients):
        return verdicts | dict.fromkeys(gradients, _NO_REFERENCE_GRADIENT)
    if isinstance(forward, Verdict) and not check.kernel_grad:
        return verdicts | dict.fromkeys(gradients, forward)  # autodiff would run it again
    backward_call = dataclasses.replace(call, cotangent=reference.cotangent)
    backward = worker.run(backward_call)
    if isinstance(backward, Answer):
        reference = settled(reference, backward.tensors)
    found = _judged(backward, gradients, check, reference)
    return verdicts | _repeated(found, backward, lambda: worker.run(backward_call))


def _other_dtype_rules(reference: Reference, out: Verdict) -> Verdict | None:
    """A captured case has PyTorch's mix of dtypes, which another library's op need not take."""
    mixed = len({format_of(x) for x in reference.inputs.values()} - {None}) > 1
    if out.reason != "wrong_dtype" and not (mixed and out.reason == "exception"):
        return None
    detail = f"The library does not combine dtypes as the captured call did. {out.detail}"
    return Verdict(Status.UNSUPPORTED, "no_kernel", detail)


def _repeated(
    verdicts: dict[str, Verdict], first: Answer | Verdict, again: Callable[[], Answer | Verdict]
) -> dict[str, Verdict]:
    """Runs a finding once more, so that a baseline knows a kernel that varies, as atomics do."""
    if isinstance(first, Verdict) or not any(each.is_finding for each in verdicts.values()):
        return verdicts
    second = again()
    varies = isinstance(second, Verdict) or _bits(first) != _bits(second)
    return {
        name: dataclasses.replace(each, varies=varies) if each.is_finding else each
        for name, each in verdicts.items()
    }


def _bits(answer: Answer) -> list[bytes]:
    return [tensor.tobytes() for tensor in answer.tensors.values()]


def _by_position(answer: Answer | Verdict, names: Iterable[str]) -> Answer | Verdict:
    """A kernel's further outputs match the formula's by name if they can, else by position."""
    if isinstance(answer, Verdict) or set(names) <= set(answer.tensors):
        return answer
    return dataclasses.replace(
        answer, tensors=dict(zip(names, answer.tensors.values(), strict=False))
    )


def _judged(
    answer: Answer | Verdict, names: Sequence[str], check: Check, reference: Reference
) -> dict[str, Verdict]:
    if isinstance(answer, Verdict):
        return dict.fromkeys(names, answer)
    verdicts = {}
    for name in names:
        if name not in reference.tight:
            verdicts[name] = _NO_REFERENCE_GRADIENT
        elif name not in answer.tensors:
            verdicts[name] = _NO_GRADIENT if is_gradient(name) else _MISSING_OUTPUT
        else:
            tolerance = check.case.tolerance(check.format.name, name)
            verdict = judge(answer.tensors[name], reference, name, tolerance, check.exhaustive)
            verdicts[name] = _qualified(verdict, answer)
    return verdicts


def _qualified(verdict: Verdict, answer: Answer) -> Verdict:
    """Adds what the worker saw to what the numbers say."""
    if fault := answer.fault:
        verdict = dataclasses.replace(
            verdict,
            status=fault.status,
            reason=fault.reason,
            detail=fault.detail,
            worst=None,
            next_worst=(),
        )
    if not answer.caveats:
        return verdict
    detail = " ".join(filter(None, [verdict.detail, *answer.caveats.values()]))
    # The latest caveat is the library's own, which matters more than a layout.
    reason = verdict.reason or list(answer.caveats)[-1]
    return dataclasses.replace(verdict, reason=reason, detail=detail, caveats=tuple(answer.caveats))
