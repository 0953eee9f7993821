"""Runs checks: inputs go to the oracle and to each backend, and the judge compares."""

import dataclasses
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from importlib.metadata import version
from typing import Any, Self

from ampcheck import __version__
from ampcheck._audit.plan import Check, Selection
from ampcheck._audit.references import reference_for
from ampcheck._errors import InputError, described
from ampcheck._formats import FORMATS
from ampcheck._judge.verdict import judge
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.ties import settled
from ampcheck._oracle.untraced import DIFFERENCED_ELEMENTS
from ampcheck._results import Result, Status, Verdict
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
_OUT_OF_MEMORY = Verdict(
    Status.ERROR, "out_of_memory", "The reference does not fit in memory. Use a smaller case."
)


class Auditor:
    """Owns one worker per backend. Use it in a `with` block, which ends them."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        names = selection.backends or ["builtin"]
        self.workers = {name: Worker(name, selection.timeout) for name in names}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def environment(self) -> dict[str, Any]:
        return {
            "ampcheck": __version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "cpus": os.cpu_count(),
            "numpy": version("numpy"),
            "ml_dtypes": version("ml_dtypes"),
            "seed": self.selection.seed,
            "backends": {name: worker.descriptions for name, worker in self.workers.items()},
        }

    def results(self, check: Check) -> Iterator[Result]:
        reference = None
        for backend, place in check.targets:
            worker = self.workers[backend]
            if refusal := worker.refusal(place, check.kernel, check.kernel_grad):
                names = _tensors_of(check, reference)
                verdicts = dict.fromkeys(names, refusal)
            else:
                try:
                    reference = reference or reference_for(check)
                    verdicts = _verdicts(check, reference, worker, place)
                except MemoryError:
                    verdicts = dict.fromkeys(_tensors_of(check, None), _OUT_OF_MEMORY)
                except (InputError, CancelledError):
                    raise
                except Exception as error:  # our own bug, which must not cost the other results
                    detail = f"ampcheck itself failed here; please report it. {described(error)}"
                    bug = Verdict(Status.ERROR, "internal_error", detail)
                    verdicts = dict.fromkeys(_tensors_of(check, None), bug)
            code = check.kernel or check.kernel_grad
            for tensor, verdict in verdicts.items():
                yield Result(
                    *(check.spec.op, check.case.name, backend, place, check.format.name),
                    tensor=tensor,
                    verdict=verdict,
                    kernel=str(code) if code else None,
                    coverage="exhaustive" if check.exhaustive else "sampled",
                    source=check.source,
                    command=check.command(backend, place),
                )


def _tensors_of(check: Check, reference: Reference | None) -> list[str]:
    """The outputs, then the gradients. Without a reference, as far as the op declares them."""
    outputs, differentiable = list(check.case.op.outputs), check.case.op.differentiable
    if reference:
        outputs = [name for name in reference.tight if not is_gradient(name)]
        differentiable = differentiable and reference.tight["out"].value.dtype.kind == "f"
    floats = [name for name, x in check.case.inputs.items() if x.dtype in (None, *FORMATS)]
    return outputs + [gradient_name(name) for name in floats if differentiable]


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
    )


def _verdicts(check: Check, reference: Reference, worker: Worker, place: str) -> dict[str, Verdict]:
    call, tensors = call_for(check, reference, place), _tensors_of(check, reference)
    outputs = [name for name in tensors if not is_gradient(name)]
    gradients = [name for name in tensors if is_gradient(name)]
    forward = worker.run(call)
    verdicts = _judged(_by_position(forward, outputs), outputs, check, reference)
    if not any(name in reference.tight for name in gradients):
        return verdicts | dict.fromkeys(gradients, _NO_REFERENCE_GRADIENT)
    if isinstance(forward, Verdict) and not check.kernel_grad:
        backward: Answer | Verdict = forward  # autodiff would run the same forward again
    else:
        backward = worker.run(dataclasses.replace(call, cotangent=reference.cotangent))
    if isinstance(backward, Answer):
        reference = settled(reference, backward.tensors)
    return verdicts | _judged(backward, gradients, check, reference)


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
            verdict = judge(answer.tensors[name], reference, name, tolerance)
            verdicts[name] = _qualified(verdict, answer)
    return verdicts


def _qualified(verdict: Verdict, answer: Answer) -> Verdict:
    """Adds what the worker saw to what the numbers say."""
    if fault := answer.fault:
        verdict = dataclasses.replace(
            verdict, status=fault.status, reason=fault.reason, detail=fault.detail, worst=None
        )
    if not answer.caveats:
        return verdict
    detail = " ".join(filter(None, [verdict.detail, *answer.caveats.values()]))
    # The latest caveat is the library's own, which matters more than a layout.
    reason = verdict.reason or list(answer.caveats)[-1]
    return dataclasses.replace(verdict, reason=reason, detail=detail, caveats=tuple(answer.caveats))
