"""Runs a call, with the steps of its series, on an open backend."""

import contextlib
import dataclasses
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ampcheck._backends.builtin import Builtin
from ampcheck._backends.registry import TORCH_BACKEND, backend_class
from ampcheck._backends.shortcuts import TF32, WithShortcuts, shortcuts_of
from ampcheck._errors import described, facts_of, is_device_fault, is_out_of_memory, line_in
from ampcheck._formats import FORMATS, FP32, format_of
from ampcheck._ops import OPS
from ampcheck._oracle.traced import Untraceable
from ampcheck._places import same_place
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._spec.users_op import users_op
from ampcheck._tensors import (
    OUT,
    by_position,
    cotangent_name,
    gradient_name,
    mutated_name,
    named_outputs,
)
from ampcheck._triton.launches import Launches, TooLarge
from ampcheck._usercode import load_with_seed
from ampcheck._worker.allocations import filled_allocations, has_huge_strides
from ampcheck._worker.guards import CannotReserve
from ampcheck._worker.history import Watch
from ampcheck._worker.launching import (
    launching,
    wants_a_gpu,
    with_launches,
    wrong_backend,
)
from ampcheck._worker.messages import Answer, Call, Step, Tensors
from ampcheck._worker.perturbations import perturbations_of
from ampcheck._worker.uploads import Uploads
from ampcheck.backend import Backend, Fallback, Unsupported

Kernel = Callable[..., Any]
Kernels = tuple[Kernel, Kernel | None]  # forward, and a backward in place of autodiff

_FORWARD_ONLY = Verdict.of(
    Reason.NO_BACKWARD,
    "The kernel is forward only: its result is cut off from autograd, so no gradient was checked. "
    "A backward of its own can be given with --kernel-grad.",
).plus(Finding(Reason.FORWARD_ONLY))


def execute(backend: Backend, call: Call) -> Answer | Verdict:
    launches = Launches(call.tuning, call.seconds / len(call.steps))
    return with_launches(_reply(backend, call, launches), launches, backend)


def _reply(backend: Backend, call: Call, launches: Launches) -> Answer | Verdict:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Fallback)
            answer = _answer(backend, call, launches)
    except Unsupported as refusal:
        return Verdict.of(Reason.of(refusal.reason, Status.UNSUPPORTED), refusal.detail)
    except _CutOff:
        return _FORWARD_ONLY
    except TooLarge:
        return Verdict.of(Reason.TOO_LARGE)
    except CannotReserve as why:
        return Verdict.of(Reason.NO_HUGE_STRIDES, str(why))
    except (Exception, SystemExit) as error:
        return _diagnosis(backend, call, error)
    said = {x.reason: x.detail for each in caught if isinstance(x := each.message, Fallback)}
    return answer.plus(*(Finding.of(Reason.of(code, Status.PASS), said[code]) for code in said))


class _PerturbationRefused(Exception):
    """The kernel raised on them before it had seen the case's own values."""


class _CutOff(Exception):
    """The forward pass of a user's kernel ran, and left autodiff nothing to follow."""


def _answer(backend: Backend, call: Call, launches: Launches) -> Answer:
    _require_formats(backend, call)
    kernels = _kernels(backend, call)  # a user's module may set flags as it loads
    with _precision_flags(backend, call):
        answer = _with_perturbations(backend, call, kernels, launches)
        left_on = shortcuts_of(backend).items()
    notes = {name: (each.what, each.remedy) for name, each in left_on}
    return dataclasses.replace(answer, flags=notes)


def _require_formats(backend: Backend, call: Call) -> None:
    made = map(call.format_of, call.out_dtypes if call.inputs else [OUT])
    for fmt in filter(None, [*map(format_of, _values(call).values()), *made]):
        if fmt.numpy_name not in backend.dtypes:
            detail = f"This library has no {fmt.name} tensors on {backend.kind}."
            raise Unsupported(Reason.NO_DTYPE, detail)


@contextlib.contextmanager
def _precision_flags(backend: Backend, call: Call) -> Iterator[None]:
    """A library's own op is as the dtype says. A user's kernel gets the flags as they are."""
    is_own = not (call.kernel or (call.cotangents and call.kernel_grad))
    has_fp32 = isinstance(backend, Builtin) or FP32 in map(format_of, call.inputs.values())
    wants_tf32 = FORMATS[call.dtype].rounds_operands
    with contextlib.ExitStack() as stack:
        if is_own and wants_tf32 and isinstance(backend, WithShortcuts):
            stack.enter_context(backend.with_tf32())
        for name, shortcut in shortcuts_of(backend).items():
            if name in call.without or (name == TF32 and is_own and has_fp32 and not wants_tf32):
                stack.enter_context(shortcut.turned_off())
        yield


def _with_perturbations(
    backend: Backend, call: Call, kernels: Kernels, launches: Launches
) -> Answer:
    if {Step.PERTURBED, Step.PERTURBED_ELSEWHERE, Step.INTERLEAVED}.isdisjoint(call.steps):
        return _series(backend, call, kernels, {}, launches)
    free = {name: x for name, x in _values(call).items() if name not in call.constants}
    for perturbed in perturbations_of(free):
        with contextlib.suppress(_PerturbationRefused):
            return _series(backend, call, kernels, perturbed, launches)
    raise AssertionError("the last choice has no perturbed inputs to refuse")


def _values(call: Call) -> Tensors:
    return call.inputs | {cotangent_name(name): x for name, x in call.cotangents.items()}


def _series(
    backend: Backend, call: Call, kernels: Kernels, perturbed: Tensors, launches: Launches
) -> Answer:
    uploads, watch = Uploads(backend, call.zeroed), Watch(backend, perturbed)
    faults: dict[Reason, Finding] = {}
    for number, step in enumerate(call.steps):
        is_perturbed = step in (Step.PERTURBED, Step.PERTURBED_ELSEWHERE)
        step = Step.OWN if is_perturbed and not perturbed else step
        # After a fault, the tensors may no longer be what they were.
        used = (
            Uploads(backend, call.zeroed) if faults or step is Step.PERTURBED_ELSEWHERE else uploads
        )
        given = _uploaded(used, call, perturbed if is_perturbed else {})
        watch.forget_views()
        try:
            with launching(backend, launches):
                found = _called(backend, call, kernels, step, given, perturbed)
        except (Unsupported, _CutOff, TooLarge):
            raise
        except Exception as error:
            if is_device_fault(error):
                raise
            if is_perturbed and perturbed and number == 0:
                raise _PerturbationRefused from None
            if step is Step.FOR_GRADIENTS and number:
                continue  # the backward call will say why
            raise
        if watch.own is None:
            for fault in _faults(backend, call, launches, used, found):
                faults.setdefault(fault.reason, fault)
        arrays = _downloaded(backend, found.tensors, copy=number + 1 < len(call.steps))
        returned = {name: x for name, x in found.tensors.items() if name not in _written(call)}
        caveats = [Finding(Reason.LAYOUT_IGNORED)] * used.ignored_layout
        found = dataclasses.replace(found, tensors=arrays, findings=(*faults.values(), *caveats))
        watch.add(step, found, returned)
        if watch.own and faults.keys() & {Reason.WROTE_OUTSIDE, Reason.READ_OUTSIDE}:
            break  # what it computes depends on memory that is not its own
    return watch.answer()


def _uploaded(uploads: Uploads, call: Call, perturbed: Tensors) -> dict[str, Any]:
    return {
        name: uploads.put(name, perturbed.get(name, x), call.layouts.get(name))
        for name, x in _values(call).items()
    }


def _downloaded(backend: Backend, tensors: dict[str, Any], copy: bool) -> Tensors:
    """Without `copy`, an array may share its tensor's memory."""
    arrays = {name: backend.download(tensor) for name, tensor in tensors.items()}
    if any(array.dtype.hasobject for array in arrays.values()):
        raise TypeError("the kernel returned something that is not an array of numbers")
    return {name: x.copy() for name, x in arrays.items()} if copy else arrays


def _written(call: Call) -> dict[str, str]:
    return {mutated_name(name): name for name in call.mutates}


def _called(
    backend: Backend,
    call: Call,
    kernels: Kernels,
    step: Step,
    given: dict[str, Any],
    perturbed: Tensors,
) -> Answer:
    """One step. The answer holds the library's own tensors."""
    (forward, backward), operands = kernels, [given[name] for name in call.inputs]
    cotangents = {name: given[cotangent_name(name)] for name in call.cotangents}
    kernel = _bound(forward, backend, call)
    with contextlib.ExitStack() as stack:
        stack.enter_context(filled_allocations(backend, call))
        if not call.may_compile:
            stack.enter_context(backend.without_compiling())
        if step is Step.FOR_GRADIENTS:
            found = Answer(_named(backend.run_for_gradients(kernel, operands, _wrt(call)), call))
        elif not cotangents:
            with backend.without_gradients() if call.inference else contextlib.nullcontext():
                found = Answer(_named(backend.run(kernel, operands), call))
        elif backward:
            found = _by_backward(backend, call, backward, operands, cotangents)
        else:
            if step is Step.INTERLEAVED:
                kernel = _interleaved(backend, call, kernel, perturbed)
            found = _by_autodiff(backend, call, kernel, operands, cotangents)
    tensors = dict(found.tensors)
    if call.with_outputs or not cotangents:
        tensors |= {output: given[name] for output, name in _written(call).items()}
    if missing := [name for name, tensor in tensors.items() if tensor is None]:
        raise TypeError(f"the kernel returned None for {missing[0]}")
    return dataclasses.replace(found, tensors=tensors)


def _interleaved(backend: Backend, call: Call, kernel: Kernel, perturbed: Tensors) -> Kernel:
    """The kernel, followed by a forward pass on other tensors, as the next layer's would be."""
    others = _uploaded(Uploads(backend), dataclasses.replace(call, cotangents={}), perturbed)

    def twice(*tensors: Any) -> Any:
        returned = kernel(*tensors)
        try:
            backend.run_for_gradients(kernel, list(others.values()), _wrt(call))
        except Exception as error:
            if is_device_fault(error):  # anything else is a refusal of the perturbed inputs
                raise
        return returned

    return twice


def _differentiated(call: Call) -> Sequence[str]:
    return call.gradients or [name for name, x in call.inputs.items() if format_of(x)]


def _wrt(call: Call) -> list[int]:
    return [list(call.inputs).index(name) for name in _differentiated(call)]


def _named(returned: Any, call: Call) -> dict[str, Any]:
    if returned is None and (call.outputs or not call.mutates):
        raise TypeError(f"the kernel returned None for {OUT}")
    return by_position(named_outputs(returned, call.first_label), call.outputs)


def _bound(kernel: Kernel, backend: Backend, call: Call) -> Kernel:
    """The kernel as a function of tensors alone, so that Python scalars stay what they are."""
    keywords = dict(call.attrs)
    if call.told_dtype:
        keywords |= _asked_for(kernel, backend.creation_keywords(call.format_of(OUT).dtype))

    def of_tensors(*tensors: Any) -> Any:
        split = len(tensors) - len(call.inputs)  # a backward has the cotangents first
        given = dict(zip(call.inputs, tensors[split:], strict=True)) | call.scalars
        if call.may_overwrite and _has_pytorch_tensors(backend):
            from ampcheck._torch.autograd import as_intermediate

            given |= {n: as_intermediate(given[n]) for n in call.inputs if n in call.may_overwrite}
        return kernel(*tensors[:split], *(given[name] for name in call.input_names), **keywords)

    return of_tensors


def _asked_for(kernel: Kernel, told: dict[str, Any]) -> dict[str, Any]:
    """A kernel that knows its result's dtype need not take it, and may call it `out_dtype`."""
    try:
        parameters = inspect.signature(kernel).parameters
    except ValueError:  # a compiled function may have no signature
        return told
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    found = {name: x for name, x in told.items() if takes_any or name in parameters}
    return found | ({"out_dtype": told["dtype"]} if "out_dtype" in parameters else {})


def told_keywords(backend: Backend, call: Call) -> list[str]:
    """For a worker to run, so that the user's code is not loaded elsewhere."""
    forward, backward = _kernels(backend, call)
    kernel = backward if call.cotangents and backward else forward
    return list(_asked_for(kernel, {"dtype": None, "device": None}))


def _by_backward(
    backend: Backend, call: Call, backward: Kernel, inputs: list[Any], cotangents: dict[str, Any]
) -> Answer:
    """A backward whose first parameter is called `cotangents` gets one for each output."""
    first, *further = cotangents
    if takes_all_cotangents(backward):
        incoming, further = tuple(map(cotangents.get, call.outputs or cotangents)), []
    else:
        incoming = cotangents[first]
    found = backend.run(_bound(backward, backend, call), [incoming, *inputs])
    floats = [name for name, x in call.inputs.items() if format_of(x)]
    found = list(found) if isinstance(found, tuple | list) else [found]
    if len(found) != len(floats):
        raise TypeError(
            f"expected a gradient for each of {', '.join(floats)}, but got {len(found)}"
        )
    # An input that is not audited, such as one that changes in place, may have None.
    pairs = zip(floats, found, strict=True)
    audited = call.gradients or floats
    gradients = {gradient_name(n): g for n, g in pairs if g is not None or n in audited}
    return Answer(gradients, unchecked=tuple(further))


def backward_takes_all(_: Backend, call: Call) -> bool:
    """For a worker to run, so that the user's code is not loaded elsewhere."""
    return bool(call.kernel_grad and takes_all_cotangents(call.kernel_grad.load()))


def takes_all_cotangents(backward: Kernel) -> bool:
    with contextlib.suppress(ValueError):  # a compiled function may have no signature
        return list(inspect.signature(backward).parameters)[:1] == ["cotangents"]
    return False


def _by_autodiff(
    backend: Backend, call: Call, kernel: Kernel, inputs: list[Any], cotangents: dict[str, Any]
) -> Answer:
    names, wrt, (first, *further) = _differentiated(call), _wrt(call), cotangents
    returned: dict[str, Any] = {}

    def outputs(*tensors: Any) -> list[Any]:
        returned.update(_named(kernel(*tensors), call))
        if missing := [name for name in cotangents if name not in returned]:
            raise TypeError(f"the kernel returned no {missing[0]}")
        return [returned[name] for name in cotangents]

    try:
        joint = further and backend.joint_gradients(outputs, inputs, wrt, [*cotangents.values()])
        if joint:
            found, reached = joint
            detached = tuple(name for name, ok in zip(further, reached[1:], strict=True) if not ok)
            answer = Answer({}, detached=detached)
        else:
            found = backend.gradients(lambda *x: outputs(*x)[0], inputs, wrt, cotangents[first])
            answer = Answer({}, unchecked=tuple(further))
    except Unsupported as refusal:
        # A kernel may return early when there is nothing to compute.
        has_values = any(x.size for x in call.cotangents.values())
        if call.kernel and returned and has_values and refusal.reason == Reason.NO_BACKWARD:
            raise _CutOff from None
        raise
    # A library's op may lack the gradient of one input. A user's kernel that does not reach one
    # trains it with zeros, and is judged on those.
    if call.kernel or call.in_pytorch:
        pairs = zip(found, (call.inputs[name] for name in names), strict=True)
        found = [backend.upload(np.zeros_like(x)) if g is None else g for g, x in pairs]
    gradients = {gradient_name(n): g for n, g in zip(names, found, strict=True) if g is not None}
    return dataclasses.replace(
        answer, tensors=returned | gradients if call.with_outputs else gradients
    )


def _faults(
    backend: Backend, call: Call, launches: Launches, uploads: Uploads, answer: Answer
) -> Iterator[Finding]:
    """What one call did wrong, whatever its values."""
    yield from launches.fault.findings if launches.fault else ()
    yield from uploads.overruns()
    places = {backend.place_of(tensor) for tensor in answer.tensors.values()}
    if strays := [place for place in places if not same_place(place, call.place)]:
        yield Finding.of(Reason.WRONG_DEVICE, got=strays[0], expected=call.place)
    if changed := tuple(name for name in uploads.changed() if not call.may_change(name)):
        yield Finding.of(Reason.INPUT_MODIFIED, tensors=changed)


def _kernels(backend: Backend, call: Call) -> Kernels:
    forward, backward = backend.ops.get(call.op), None
    takes_reference = call.in_pytorch and _has_pytorch_tensors(backend)
    if call.kernel:
        forward = load_with_seed(call.kernel) if takes_reference else call.kernel.load()
    elif call.reference and call.in_pytorch:
        # With no kernel, it is PyTorch's own kernels for that code that are audited.
        forward = load_with_seed(call.reference) if takes_reference else None
    elif isinstance(backend, Builtin):
        forward, backward = backend.kernels(_op(call), call.format_of)
    if forward is None:
        detail = "ampcheck has no binding for this op in this library. Name one with --kernel."
        raise Unsupported(Reason.NO_BINDING, detail)
    return forward, call.kernel_grad.load() if call.kernel_grad else backward


def _has_pytorch_tensors(backend: Backend) -> bool:
    """Asked so that another library's worker does not import PyTorch."""
    return "torch" in sys.modules and isinstance(backend, backend_class(TORCH_BACKEND))


def _op(call: Call) -> Any:
    if call.reference is None:
        return OPS[call.op]
    op = users_op(call.op, call.reference.load(), call.input_names)
    return dataclasses.replace(op, mutates=call.mutates)


def _diagnosis(backend: Backend, call: Call, error: BaseException) -> Verdict:
    if isinstance(backend, Builtin) and call.reference and isinstance(error, Untraceable):
        detail = f"builtin cannot run this reference: {error}. Name a kernel with --kernel."
        return Verdict.of(Reason.NO_BINDING, detail)
    inner = backend.missing_kernel(error) if isinstance(error, Exception) else None
    if inner is not None:
        kernel = f"{call.dtype} kernel" + (f" for `{inner}`" if inner else "")
        if not call.cotangents:
            detail = f"The library has no {kernel} here. Run this op in fp32 or on another place."
            return Verdict.of(Reason.NO_KERNEL, detail)
        detail = f"Forward runs, but backward has no {kernel} here. Train this op in fp32."
        return Verdict.of(Reason.NO_BACKWARD, detail)
    if is_out_of_memory(error):
        if has_huge_strides(call):
            detail = f"The kernel asks for the memory between the rows too. {described(error)}"
            return Verdict.of(Reason.NO_HUGE_STRIDES, detail)
        hint = "Fewer --jobs may help too."
        return Verdict.of(Reason.OUT_OF_MEMORY, who="kernel", hint=hint, **facts_of(error))
    code = (call.kernel_grad if call.cotangents else None) or call.kernel
    facts: dict[str, Any] = {**facts_of(error), "source": code and line_in(code.module, error)}
    if is_device_fault(error):
        hint = "(After a fault on the device, later calls in the same process may fail too.)"
        return Verdict.of(Reason.DEVICE_FAULT, hint=hint, **facts)
    if advice := wrong_backend(backend, error):
        return Verdict.of(Reason.NEEDS_TRITON, advice=advice, **facts)
    hint = ""
    is_bad_call = re.search(r"(keyword|positional) arguments?\b", str(error))
    if code and isinstance(error, TypeError) and is_bad_call:
        names = [*call.input_names, *call.attrs, *["dtype", "device"] * call.told_dtype]
        first = "cotangent, " if code is call.kernel_grad else ""
        hint = f"(It is called as {code.function}({first}{', '.join(names)}).)"
    elif code and isinstance(backend, Builtin) and isinstance(error, AttributeError | TypeError):
        hint = "(Without --backend, a kernel gets NumPy or CuPy arrays.)"
        hint += " For a Triton kernel, pass --backend triton." * ("triton" in sys.modules)
    elif code and (advice := wants_a_gpu(backend, error)):
        hint = f"({advice})"
    elif call.in_pytorch and re.search("same (dtype|device)|should be the same", str(error)):
        hint = "(A module runs with its weights as they are. Cast and move it to match.)"
    return Verdict.of(Reason.EXCEPTION, hint=hint, **facts)
