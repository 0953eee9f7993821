"""Takes the user's kernel, reference and example, and gives them back unchanged."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ampcheck._audit.series import seconds_for_an_example
from ampcheck._backends.registry import TORCH_BACKEND, TRITON_BACKEND, backend_class
from ampcheck._compare.cases import Example
from ampcheck._compare.copies import match_by_use
from ampcheck._compare.inventory import Inventory
from ampcheck._compare.reach import Reach, positional_names
from ampcheck._compare.sides import Side, kernel_side, reference_side
from ampcheck._compare.snapshot import Snapshot, initialise_lazy_modules, stand_ins
from ampcheck._compare.watch import reads_of, watch
from ampcheck._emulation import is_emulating
from ampcheck._errors import InputError
from ampcheck._memo import Memo
from ampcheck._places import place_of_device
from ampcheck._results import Reason, Verdict
from ampcheck._spec.limits import EXAMPLE_ELEMENTS
from ampcheck._tensors import gradient_name
from ampcheck._triton import Launcher, Launches, untested_triton
from ampcheck._usercode import LiveCode
from ampcheck._worker import AROUND_KERNELS

_ONLY_WITHOUT_GRADIENTS = Verdict.of(
    Reason.NO_REFERENCE_GRADIENT,
    "The reference runs only with autograd off, so this gradient was not checked.",
)


@contextlib.contextmanager
def borrowed(
    kernel: Any,
    reference: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    max_elements: int = EXAMPLE_ELEMENTS,
    memo: Memo = Memo(),  # noqa: B008  (it is frozen)
) -> Iterator[tuple[Example, Side]]:
    """A context with the example and the kernel. Autograd is on in it, if the reference allows."""
    _require_callable("kernel", kernel)
    _require_callable("reference", reference)
    call, was_off = (args, kwargs, positional_names(reference)), not torch.is_grad_enabled()
    # Inference tensors do not count their writes, and that count shows what a reference changes.
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        ours, theirs = Reach(reference, *call), Reach(kernel, *call)
        _require_open(ours)
        _require_small(ours, theirs, max_elements)
        if stack.enter_context(stand_ins([ours, theirs])):
            for each in (ours, theirs):
                with torch.random.fork_rng([]):  # so both start from one seed
                    initialise_lazy_modules(each.again())
            ours, theirs = ours.again(), theirs.again()
            _require_small(ours, theirs, max_elements)
        snapshot = stack.enter_context(Snapshot(ours, theirs))
        if (effects := watch(ours, snapshot, memo)).raised and was_off:
            stack.enter_context(torch.no_grad())  # as for a step that changes a parameter in place
            effects = watch(ours, snapshot, memo)
        if effects.results > max_elements:
            raise _too_large(f"the reference returns {effects.results:,} elements", max_elements)
        for holder in theirs.holders if effects.has_counters else ():
            holder.is_state |= any(type(each) in (int, float) for each in holder.saved.values())
        found = match_by_use(
            ours, effects, Inventory.of(theirs, ours), lambda: _reads(theirs, snapshot)
        )
        if effects.results and not torch.is_grad_enabled():
            trained = (name for name in found.inputs if ours.tensors[name].tensor.requires_grad)
            lost = dict.fromkeys(map(gradient_name, trained), _ONLY_WITHOUT_GRADIENTS)
            found = replace(found, gaps=found.gaps | lost)
        side = reference_side(ours, found.ours, snapshot, effects)
        stack.callback(side.reset, found.ours)  # it also knows the tensors that have no holder
        name = re.sub(r"\W", "", LiveCode(reference).function) or "op"
        example = Example(name, side, found, torch.is_grad_enabled(), memo=memo)
        yield example, kernel_side(theirs, found.theirs, snapshot, side)


def backend_for(kind: str) -> str:
    """Triton's backend is PyTorch's with an eye on launches, so it suits any kernel."""
    version = getattr(sys.modules.get("triton"), "__version__", None)
    can_launch = version and not ((kind == "cpu" or is_emulating()) and untested_triton(version))
    return TRITON_BACKEND if can_launch else TORCH_BACKEND


def _reads(kernel: Reach, snapshot: Snapshot) -> set[str]:
    """What the kernel uses of its tensors, when it is run as in an audit."""
    devices = (each.tensor.device for each in kernel.tensors.values())
    device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
    with AROUND_KERNELS.get()(), contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        backend = backend_class(backend_for(device.type))(place_of_device(device))
        if isinstance(backend, Launcher):
            stack.enter_context(backend.launching(Launches(seconds=seconds_for_an_example())))
        return reads_of(kernel, snapshot)


def require_reference(reference: Reach, max_elements: int) -> None:
    """Refuses one that no kernel could be compared with."""
    _require_callable("reference", reference.function)
    _require_open(reference)
    _require_small(reference, reference, max_elements)


def _require_callable(role: str, given: Any) -> None:
    if not callable(given):
        raise InputError(
            f"the {role} must be a function or a module, and is a {type(given).__name__}. "
            "compare(kernel, reference, args) runs both itself."
        )


def _require_open(reference: Reach) -> None:
    scripts = torch.jit.ScriptFunction | torch.jit.ScriptModule
    if any(isinstance(holder.owner, scripts) for holder in reference.holders):
        raise InputError("the reference cannot run in float64: TorchScript hides its casts")


def _require_small(reference: Reach, kernel: Reach, most: int) -> None:
    named = [*kernel.tensors.items(), *reference.tensors.items()]
    sizes = {id(x): (x.numel(), name) for name, each in named if not is_lazy(x := each.tensor)}
    if (total := sum(size for size, _ in sizes.values())) > most:
        size, name = max(sizes.values())
        raise _too_large(f"the call has {total:,} elements, of which {name} has {size:,}", most)


def _too_large(what: str, most: int) -> InputError:
    return InputError(
        f"{what}. That is over the limit of {most:,}. Use a smaller example, or raise "
        "`max_elements` if this machine can run it in float64."
    )
