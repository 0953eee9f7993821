"""`ampcheck.compare`: the kernel runs in the caller's process, on the example's device."""

import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.plan import Check
from ampcheck._audit.run import Checked, gather, run
from ampcheck._audit.selection import Selection
from ampcheck._backends.registry import TORCH_BACKEND, TRITON_BACKEND
from ampcheck._compare.cases import CASES, EXAMPLE, Example, no_such_case
from ampcheck._compare.flatten import Arguments, Flat, counterparts, held_by
from ampcheck._compare.variations import VARIATIONS
from ampcheck._errors import InputError, unknown
from ampcheck._results import Reason, Run, Verdict
from ampcheck._spec.cases import Spec
from ampcheck._tensors import gradient_name
from ampcheck._torch.compiler import recompile_limit
from ampcheck._triton import untested_triton
from ampcheck._usercode import LiveCode
from ampcheck._worker import own_workers

_UNPAIRED = Verdict.of(
    Reason.NO_COUNTERPART,
    "The kernel has no parameter of this name or with these values, so its gradient was not "
    "checked. Give both the same parameters, or pass them as arguments.",
)
_LOOSE = Verdict.of(
    Reason.NO_COUNTERPART,
    "The reference holds this tensor itself, so its gradient was not checked. Pass it in `args`.",
)


def compare_in_process(
    kernel: Any,
    reference: Any,
    args: Any,
    kwargs: Mapping[str, Any],
    vary: bool | str,
    seed: int,
    require: Sequence[str],
    dtype: Any = None,
) -> Run:
    _require_callables(kernel, reference)
    if isinstance(vary, str) and vary not in CASES:
        raise InputError(unknown("case", vary, CASES))
    arguments = Arguments.of(reference, args if isinstance(args, tuple | list) else [args], kwargs)
    ours, theirs = Flat(reference, arguments), Flat(kernel, arguments)
    paired = counterparts(ours.state, theirs.state)
    state = {
        name: x for name, x in ours.state.items() if name in paired and x.dtype is not torch.float64
    }
    tensors = arguments.tensors | state
    trained = [name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    code = LiveCode(ours.taking({name: name for name in tensors}), reference)
    # An optimizer changes what is trained in place. Buffers and frozen weights may be cached.
    example = Example(code.given, arguments.tensors, state, trained, seed, state.keys() - trained)
    place = _place_of(tensors)
    kind = place.partition(":")[0]
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)

    own = LiveCode(theirs.taking({name: paired.get(name, name) for name in tensors}), kernel)
    op = example.op(re.sub(r"\W", "", code.function) or "op", place)
    names = [vary] if isinstance(vary, str) else CASES if vary else [EXAMPLE]
    if not (cases := example.cases(op, names)):
        raise InputError(no_such_case(vary))

    def command(case: str) -> str:
        given = ", kwargs" * bool(kwargs) + f", require={list(require)}" * bool(require)
        given += f', dtype="{fmt.name}"' * (dtype is not None)
        call = f'ampcheck.compare(kernel, reference, args{given}, vary="{case}", seed={seed})'
        return f"{call}  # {VARIATIONS[case].about}" if case in VARIATIONS else call

    fmt = example.tested_format(autocast, dtype)
    spec = Spec(Path(code.module), op.name, [fmt.name], [place], cases, code, own, None, command)

    def audit(backend: str) -> Run:
        selection = Selection(backends=[backend], seed=seed, require=require)
        checks = [Check(selection, spec, case, fmt, own, None) for case in cases]
        return gather(selection, _named_by_launches(list(run(checks, InlineExecutor()))))

    # Inference tensors do not count their writes, and that count shows what a reference changes.
    with_gradients = torch.is_grad_enabled()
    with (
        own_workers(),
        torch.inference_mode(False),
        torch.set_grad_enabled(with_gradients),
        # Each layout is compiled with and without gradients.
        recompile_limit(lambda limit: limit + 4 * len(CASES)),
    ):
        found = audit(first := _backend_for(kind))
        # The kernel may import Triton only when it is called.
        reasons = {x for r in found.results for x in r.verdict.reasons}
        if (
            reasons & {Reason.NEEDS_TRITON, Reason.TRITON_INTERPRET, Reason.EXCEPTION}
            and _backend_for(kind) != first
        ):
            found = audit(TRITON_BACKEND)
    if all(result.verdict.is_left_out for result in found.results):
        raise InputError(f"the reference raises, overflows or is over 5% off in the case {vary!r}")
    unchecked = {
        name: _UNPAIRED for name, x in ours.state.items() if name not in state and x.requires_grad
    }
    unchecked |= dict.fromkeys(ours.loose, _LOOSE)
    gaps = [
        dataclasses.replace(first, tensor=gradient_name(name), verdict=why)
        for first in found.results[:1]
        for name, why in unchecked.items()
        if with_gradients
    ]
    return dataclasses.replace(found, results=found.results + gaps)


def _backend_for(kind: str) -> str:
    """Triton's backend is PyTorch's with an eye on launches, so it suits any kernel."""
    version = getattr(sys.modules.get("triton"), "__version__", None)
    can_launch = version and not (kind == "cpu" and untested_triton(version))
    return TRITON_BACKEND if can_launch else TORCH_BACKEND


def _named_by_launches(done: list[Checked]) -> list[Checked]:
    """A result's id must not depend on whether something else has imported Triton."""
    if any(result.verdict.interpreted is not None for each in done for result in each.results):
        return done
    return [
        dataclasses.replace(
            each, results=[dataclasses.replace(r, backend=TORCH_BACKEND) for r in each.results]
        )
        for each in done
    ]


def _require_callables(kernel: Any, reference: Any) -> None:
    for role, given in (("kernel", kernel), ("reference", reference)):
        if not callable(given):
            raise InputError(
                f"the {role} must be a function or a module, and is a {type(given).__name__}. "
                "compare(kernel, reference, args) runs both itself."
            )
    parts = [reference, *(x for _, x in held_by(reference))]
    parts += [inner for x in parts if isinstance(x, torch.nn.Module) for inner in x.modules()]
    if any(isinstance(x, torch.jit.ScriptFunction | torch.jit.ScriptModule) for x in parts):
        raise InputError("the reference cannot run in float64: TorchScript hides its casts")


def _place_of(tensors: Mapping[str, Any]) -> str:
    if not tensors:
        raise InputError("there is no fp16, bf16, fp32 or integer tensor to run the kernel on")
    # PyTorch lets a 0-d tensor on the CPU meet any other, as an optimizer's step count does.
    places = {str(x.device) for x in tensors.values() if x.ndim or not x.is_cpu} or {"cpu"}
    if len(places) > 1:
        raise InputError(
            f"the tensors are on {' and '.join(sorted(places))}. Put them on one device."
        )
    return places.pop()
