"""Runs a call, with the steps of its series, on an open backend."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ampcheck._backends import TF32, Bundled, shortcuts_of
from ampcheck._backends.builtin import Builtin
from ampcheck._backends.registry import TORCH_BACKEND, backend_class
from ampcheck._emulation import all_emulated
from ampcheck._errors import is_device_fault
from ampcheck._formats import FORMATS, FP32, format_of
from ampcheck._ops import OPS
from ampcheck._places import same_place
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._spec.users_op import users_op
from ampcheck._tensors import OUT, WithStored, cotangent_name, gradient_name, matched_outputs
from ampcheck._triton import Launcher, Launches, TooLarge, uses_tritons_interpreter
from ampcheck._usercode import load_with_seed
from ampcheck._worker.allocations import filled_allocations
from ampcheck._worker.diagnosis import diagnosis
from ampcheck._worker.guards import CannotReserve
from ampcheck._worker.history import Watch
from ampcheck._worker.messages import Answer, Call, Step, Tensors
from ampcheck._worker.perturbations import perturbations_of
from ampcheck._worker.uploads import Uploads
from ampcheck.backend import Backend, Fallback, Unsupported

Kernel = Callable[..., Any]
Kernels = tuple[Kernel, Kernel | None]  # forward, and a backward in place of autodiff

_FORWARD_ONLY = Verdict.of(
    Reason.NO_BACKWARD,
    "The kernel is forward only: its result is cut off from autograd, so no gradient was checked. "
    "Wrap it in an autograd.Function, or for a spec name its backward with --kernel-grad.",
).plus(Finding(Reason.FORWARD_ONLY))


class _CutOff(Exception):
    """The forward pass of a user's kernel ran, and left autodiff nothing to follow."""


def execute(backend: Backend, call: Call) -> Answer | Verdict:
    launches = Launches(call.tuning, call.seconds / len(call.steps))
    if isinstance(reply := _reply(backend, call, launches), Verdict):
        if launches.fault:  # a stray access may well be why there is no answer
            note = Finding.of(Reason.ADVICE, f"No result came: {reply.detail}")
            reply = launches.fault.plus(note)
        return replace(reply, interpreted=launches.interpreted, work=launches.spent)
    if not isinstance(backend, Launcher) and uses_tritons_interpreter():
        return reply.plus(Finding(Reason.TRITON_INTERPRET))
    reply = reply.plus(*launches.hazards.values())
    return replace(
        reply, interpreted=launches.interpreted, tunings=launches.tunings, work=launches.spent
    )


def _reply(backend: Backend, call: Call, launches: Launches) -> Answer | Verdict:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Fallback)
            _require_formats(backend, call)
            kernels = kernels_for(backend, call)  # a user's module may set flags as it loads
            with _precision_flags(backend, call), all_emulated():
                for perturbed in _perturbations(call):
                    if answer := _series(backend, call, kernels, perturbed, launches):
                        break
                assert answer, "the last choice has no perturbed inputs to refuse"
                flags = {name: (x.what, x.remedy) for name, x in shortcuts_of(backend).items()}
    except Unsupported as refusal:
        return Verdict.of(Reason.of(refusal.reason, Status.UNSUPPORTED), refusal.detail)
    except _CutOff:
        return _FORWARD_ONLY
    except TooLarge:
        return Verdict.of(Reason.TOO_LARGE)
    except CannotReserve as why:
        return Verdict.of(Reason.NO_HUGE_STRIDES, str(why))
    except (Exception, SystemExit) as error:
        return Verdict((diagnosis(backend, call, error),))
    said = {x.reason: x.detail for each in caught if isinstance(x := each.message, Fallback)}
    fallbacks = (Finding.of(Reason.of(code, Status.PASS), said[code]) for code in said)
    return replace(answer, flags=flags).plus(*fallbacks)


def _require_formats(backend: Backend, call: Call) -> None:
    made = map(call.format_of, call.out_dtypes if call.inputs else [OUT])
    for fmt in filter(None, [*map(format_of, call.values.values()), *made]):
        if fmt.numpy_name not in backend.dtypes:
            detail = f"This library has no {fmt.name} tensors on {backend.kind}."
            raise Unsupported(Reason.NO_DTYPE, detail)


@contextlib.contextmanager
def _precision_flags(backend: Backend, call: Call) -> Iterator[None]:
    """A library's own op is as the dtype says. A user's kernel gets the flags as they are."""
    has_fp32 = isinstance(backend, Builtin) or FP32 in map(format_of, call.inputs.values())
    wants_tf32 = FORMATS[call.dtype].rounds_operands
    needs_fp32 = has_fp32 and not (call.code or wants_tf32)
    with contextlib.ExitStack() as stack:
        if not call.code and wants_tf32 and isinstance(backend, Bundled):
            stack.enter_context(backend.with_tf32())
        for name, shortcut in shortcuts_of(backend).items():
            if name in call.without or (name == TF32 and needs_fp32):
                stack.enter_context(shortcut.turned_off())
        yield


def _perturbations(call: Call) -> Iterator[Tensors]:
    is_plain = {Step.PERTURBED, Step.PERTURBED_ELSEWHERE, Step.INTERLEAVED}.isdisjoint(call.steps)
    free = {name: x for name, x in call.values.items() if name not in call.constants}
    return perturbations_of({} if is_plain else free)


def _series(
    backend: Backend, call: Call, kernels: Kernels, perturbed: Tensors, launches: Launches
) -> Answer | None:
    """None if the kernel raised on the perturbed inputs before it had seen the case's own."""
    uploads, watch = Uploads(backend, call.zeroed), Watch(backend, perturbed)
    faults: dict[Reason, Finding] = {}
    written = call.written
    launching: Any = backend.launching if isinstance(backend, Launcher) else contextlib.nullcontext
    for number, step in enumerate(call.steps):
        is_perturbed = step in (Step.PERTURBED, Step.PERTURBED_ELSEWHERE)
        step = Step.OWN if is_perturbed and not perturbed else step
        # After a fault, the tensors may no longer be what they were.
        is_new = faults or step is Step.PERTURBED_ELSEWHERE
        used = Uploads(backend, call.zeroed) if is_new else uploads
        given = _uploaded(used, call, perturbed if is_perturbed else {})
        watch.drop_changed()  # a result that changed with the inputs is a view of one
        try:
            with launching(launches):
                found = called(backend, call, kernels, step, given, perturbed)
        except (Unsupported, _CutOff, TooLarge):
            raise
        except Exception as error:
            if is_device_fault(error):
                raise
            if is_perturbed and perturbed and number == 0:
                return None
            if step is Step.FOR_GRADIENTS and number:
                continue  # the backward call will say why
            raise
        if watch.own is None:
            for fault in _faults(backend, call, launches, used, found):
                faults.setdefault(fault.reason, fault)
        arrays = _downloaded(backend, found.tensors, copy=number + 1 < len(call.steps))
        returned = {name: x for name, x in found.tensors.items() if name not in written}
        caveats = [Finding(Reason.LAYOUT_IGNORED)] * used.ignored_layout
        found = replace(found, tensors=arrays, findings=(*faults.values(), *caveats))
        watch.add(step, found, returned)
        if watch.own and faults.keys() & {Reason.WROTE_OUTSIDE, Reason.READ_OUTSIDE}:
            break  # what it computes depends on memory that is not its own
    return watch.answer()


def _uploaded(uploads: Uploads, call: Call, perturbed: Tensors) -> dict[str, Any]:
    values = {name: perturbed.get(name, x) for name, x in call.values.items()}
    return uploads.put(values, call.layouts)


def _downloaded(backend: Backend, tensors: dict[str, Any], copy: bool) -> Tensors:
    """Without `copy`, an array may share its tensor's memory."""
    arrays = {name: backend.download(tensor) for name, tensor in tensors.items()}
    if any(array.dtype.hasobject for array in arrays.values()):
        raise TypeError("the kernel returned something that is not an array of numbers")
    return {name: x.copy() for name, x in arrays.items()} if copy else arrays


def called(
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
    # A kernel may work on a stream of its own, which waits for no upload and holds up no download.
    backend.synchronize()
    with contextlib.ExitStack() as stack:
        stack.callback(backend.synchronize)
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
    # A kernel that works in place may return the tensor too.
    known, written = set(call.outputs), {id(given[name]) for name in call.mutates}
    extra = [n for n, x in tensors.items() if not (n in known or id(x) in written or cotangents)]
    if call.with_outputs or not cotangents:
        tensors |= {output: given[name] for output, name in call.written.items()}
    if missing := [name for name, tensor in tensors.items() if tensor is None]:
        raise TypeError(f"the kernel returned None for {missing[0]}")
    return replace(found, tensors=tensors, extra=tuple(extra))


def _interleaved(backend: Backend, call: Call, kernel: Kernel, perturbed: Tensors) -> Kernel:
    """The kernel, followed by a forward pass on other tensors, as the next layer's would be."""
    others = _uploaded(Uploads(backend), replace(call, cotangents={}), perturbed)
    backend.synchronize()

    def twice(*tensors: Any) -> Any:
        returned = kernel(*tensors)
        try:
            backend.run_for_gradients(kernel, list(others.values()), _wrt(call))
        except Exception as error:
            if is_device_fault(error):  # anything else is a refusal of the perturbed inputs
                raise
        return returned

    return twice


def _wrt(call: Call) -> list[int]:
    """The positions of the inputs that are differentiated."""
    positions = {name: at for at, name in enumerate(call.inputs)}
    return [positions[name] for name in call.gradients or call.floats]


def _named(returned: Any, call: Call) -> dict[str, Any]:
    result = returned.returned if isinstance(returned, WithStored) else returned
    if result is None and (OUT in call.outputs or not (call.outputs or call.mutates)):
        raise TypeError(f"the kernel returned None for {OUT}")
    return matched_outputs(returned, call.outputs, call.first_label, call.mutates)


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
    forward, backward = kernels_for(backend, call)
    kernel = backward if call.cotangents and backward else forward
    return list(_asked_for(kernel, {"dtype": None, "device": None}))


def _by_backward(
    backend: Backend, call: Call, backward: Kernel, inputs: list[Any], cotangents: dict[str, Any]
) -> Answer:
    """A backward whose first parameter is called `cotangents` gets one for each output."""
    first, *further = cotangents
    if _takes_all_cotangents(backward):
        incoming, further = tuple(map(cotangents.get, call.outputs or cotangents)), []
    else:
        incoming = cotangents[first]
    found = backend.run(_bound(backward, backend, call), [incoming, *inputs])
    found, floats = list(found) if isinstance(found, tuple | list) else [found], call.floats
    if len(found) != len(floats):
        listed = ", ".join(floats)
        raise TypeError(f"expected a gradient for each of {listed}, but got {len(found)}")
    # An input that is not audited, such as one that changes in place, may have None.
    pairs, audited = zip(floats, found, strict=True), call.gradients or floats
    gradients = {gradient_name(n): g for n, g in pairs if g is not None or n in audited}
    return Answer(gradients, unchecked=tuple(further))


def backward_takes_all(_: Backend, call: Call) -> bool:
    """For a worker to run, so that the user's code is not loaded elsewhere."""
    return bool(call.kernel_grad and _takes_all_cotangents(call.kernel_grad.load()))


def _takes_all_cotangents(backward: Kernel) -> bool:
    with contextlib.suppress(ValueError):  # a compiled function may have no signature
        return list(inspect.signature(backward).parameters)[:1] == ["cotangents"]
    return False


def _by_autodiff(
    backend: Backend, call: Call, kernel: Kernel, inputs: list[Any], cotangents: dict[str, Any]
) -> Answer:
    names, wrt, (first, *further) = call.gradients or call.floats, _wrt(call), cotangents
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
        else:
            found = backend.gradients(lambda *x: outputs(*x)[0], inputs, wrt, cotangents[first])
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
    tensors = returned | gradients if call.with_outputs else gradients
    return Answer(tensors, detached=detached) if joint else Answer(tensors, unchecked=(*further,))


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


def kernels_for(backend: Backend, call: Call) -> Kernels:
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
    return replace(op, mutates=call.mutates)
