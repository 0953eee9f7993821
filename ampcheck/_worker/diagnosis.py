"""The finding on a kernel that raised: a refusal that it is allowed, or an error with advice."""

import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ampcheck._backends.builtin import Builtin
from ampcheck._emulation import CannotEmulate, causes_of, lacks_cuda
from ampcheck._errors import (
    caller_in,
    described,
    facts_of,
    is_device_fault,
    is_out_of_memory,
    line_in,
    source_in,
)
from ampcheck._formats import format_of
from ampcheck._ops import OPS
from ampcheck._oracle.traced import Untraceable
from ampcheck._places import EMULATED
from ampcheck._results import Finding, Reason, Status
from ampcheck._results.wording import worded
from ampcheck._triton import Launcher, compiled_line, raised_in_launch, untested_triton
from ampcheck._worker.allocations import has_huge_strides
from ampcheck._worker.messages import OTHER_DTYPES, Call
from ampcheck.backend import Backend


def diagnosis(backend: Backend, call: Call, error: BaseException) -> Finding:
    """An error keeps the exception, though not the tensors in its frames."""
    if (found := _finding(backend, call, error)).reason.status is not Status.ERROR:
        return found
    traceback.clear_frames(error.__traceback__)
    return replace(found, raised=error)


def _finding(backend: Backend, call: Call, error: BaseException) -> Finding:
    if isinstance(backend, Builtin) and call.reference and isinstance(error, Untraceable):
        detail = f"builtin cannot run this reference: {error}. Name a kernel with --kernel."
        return Finding.of(Reason.NO_BINDING, detail)
    if raised_in_launch(error) and not isinstance(backend, Launcher) and backend.kind == "cpu":
        return Finding.of(Reason.NEEDS_TRITON, advice=_needs_triton(), **_facts(call, error))
    inner = backend.missing_kernel(error) if isinstance(error, Exception) else None
    # An op that the CPU lacks may have a kernel for CUDA.
    if (inner is None or "::" in inner) and (found := about_cuda(backend, error)):
        return found
    if inner is not None:
        kernel = f"{call.dtype} kernel" + (f" for `{inner}`" if inner else "")
        if not call.cotangents:
            detail = f"The library has no {kernel} here. Run this op in fp32 or on another place."
            return Finding.of(Reason.NO_KERNEL, detail)
        detail = f"Forward runs, but backward has no {kernel} here. Train this op in fp32."
        return Finding.of(Reason.NO_BACKWARD, detail)
    if is_out_of_memory(error):
        if has_huge_strides(call):
            detail = f"The kernel asks for the memory between the rows too. {described(error)}"
            return Finding.of(Reason.NO_HUGE_STRIDES, detail)
        hint = "Fewer --jobs may help too."
        return Finding.of(Reason.OUT_OF_MEMORY, who="kernel", hint=hint, **facts_of(error))
    facts = _facts(call, error)
    if is_device_fault(error):
        hint = "(After a fault on the device, later calls in the same process may fail too.)"
        return Finding.of(Reason.DEVICE_FAULT, hint=hint, **facts)
    facts["hint"] = _hint(backend, call, error)
    is_mixed = len({format_of(x) for x in call.inputs.values()} - {None}) > 1
    match call.may_refuse:
        case "inputs":
            return Finding(Reason.REFUSED_INPUT, facts)
        case "options":
            return _on_options(call, facts)
        case "dtypes" if is_mixed and not call.cotangents:
            raised = worded(Finding(Reason.EXCEPTION, facts))
            return Finding.of(Reason.NO_KERNEL, f"{OTHER_DTYPES} {raised}")
    return Finding(Reason.EXCEPTION, facts)


def about_cuda(backend: Backend, error: BaseException) -> Finding | None:
    """The finding on code that the virtual device could run, or that needs more than that."""
    for each in causes_of(error):
        if isinstance(each, CannotEmulate):
            return Finding.of(Reason.NOT_INTERPRETABLE, f"{each} It needs --place cuda.")
    if backend.kind == "cpu" and EMULATED in backend.places and lacks_cuda(error):
        return Finding.of(Reason.NEEDS_CUDA, **facts_of(error))
    return None


def _facts(call: Call, error: BaseException) -> dict[str, Any]:
    """What was raised, where, and from what."""
    facts: dict[str, Any] = {**facts_of(error), "source": None}
    if not call.code:
        return facts
    file, root = call.code.module, [error, *_direct_causes(error)][-1]
    facts["source"] = compiled_line(error) or line_in(file, error)
    # A wrapper of the user's own says where the call went in, but not where it went wrong.
    if caller := caller_in(file, error):
        facts["caller"] = caller
    if not facts["message"]:  # as of a bare `assert`
        facts["line"] = source_in(file, error).strip()
    if root is not error and facts_of(root)["message"] not in facts["message"]:
        facts["root"] = ": ".join(filter(None, [line_in(file, root), described(root)]))
    return facts


def _direct_causes(error: BaseException) -> list[BaseException]:
    found: list[BaseException] = []
    while (cause := (found[-1] if found else error).__cause__) and cause not in found:
        found.append(cause)
    return found


def _on_options(call: Call, facts: Mapping[str, Any]) -> Finding:
    """A kernel need not have what an op gained later, as long as it does not guess."""
    op, kind, message = OPS[call.op], facts["exception"], facts["message"]
    later = op.later_attrs(call.attrs | call.scalars)
    for name, value in later.items():
        is_named = isinstance(value, str) and ("bool" in message or f"'{value}'" in message)
        if kind == "TypeError" and f"keyword argument '{name}'" in message:
            said = f"The kernel has no parameter `{name}`, so the cases that set it did not run."
            return Finding.of(Reason.REFUSED_ATTRIBUTE, said)
        if kind.endswith(("TypeError", "ValueError")) and is_named:
            said = f'The kernel does not take {name}="{value}", so those cases did not run.'
            return Finding.of(Reason.REFUSED_ATTRIBUTE, said)
    if not (later or op.has_recipes):
        return Finding(Reason.EXCEPTION, facts)
    if "NotImplementedError" in f"{kind} {message}":
        return Finding(Reason.REFUSED_ATTRIBUTE if later else Reason.REFUSED_INPUT, facts)
    given = ", ".join(f"{name}={value!r}" for name, value in later.items())
    how = f"This case sets {given}. To decline it" if later else "To decline such a case"
    hint = f"{facts['hint']} ({how}, raise NotImplementedError.)".strip()
    return Finding(Reason.EXCEPTION, {**facts, "hint": hint})


def _hint(backend: Backend, call: Call, error: BaseException) -> str:
    code, is_bad_call = call.code, re.search(r"(keyword|positional) arguments?\b", str(error))
    if code and isinstance(error, TypeError) and is_bad_call:
        names = [*call.input_names, *call.attrs, *["dtype", "device"] * call.told_dtype]
        first = "cotangent, " if code is call.kernel_grad else ""
        return f"(It is called as {code.function}({first}{', '.join(names)}).)"
    if code and isinstance(backend, Builtin) and isinstance(error, AttributeError | TypeError):
        hint = "(Without --backend, a kernel gets NumPy or CuPy arrays.)"
        return hint + " For a Triton kernel, pass --backend triton." * ("triton" in sys.modules)
    if call.in_pytorch and re.search("same (dtype|device)|should be the same", str(error)):
        return "(A module runs with its weights as they are. Cast and move it to match.)"
    return ""


def _needs_triton() -> str:
    untested = untested_triton(sys.modules["triton"].__version__)
    return untested or "On the CPU, a Triton kernel needs --backend triton."
