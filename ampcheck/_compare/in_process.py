"""`ampcheck.compare`: the kernel runs in the caller's process, on the example's device."""

import functools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.run import Checked, gather, run
from ampcheck._audit.selection import Selection, dtype_under_test, format_named
from ampcheck._backends.registry import TORCH_BACKEND, TRITON_BACKEND
from ampcheck._compare.cases import CASES, EXAMPLE, Example
from ampcheck._compare.flatten import Arguments, Flat, held_by
from ampcheck._compare.pairing import Pair, pair_up, unrelated, weights_of
from ampcheck._compare.plan import plan
from ampcheck._compare.variations import VARIATIONS
from ampcheck._errors import InputError
from ampcheck._formats import format_of
from ampcheck._results import Reason, Run, Verdict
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
    dtype: Any,
    may_overwrite: Sequence[str],
) -> Run:
    _require_callables(kernel, reference)
    call = args if isinstance(args, tuple | list) else [args], kwargs
    arguments = Arguments.of(reference, *call)
    ours, theirs = Flat(reference, arguments), Flat(kernel, arguments)
    pairs, mismatched = _pairs(ours, theirs)
    writable = ours.overwritable(may_overwrite, Arguments.of(kernel, *call).labels)
    name = re.sub(r"\W", "", LiveCode(reference).function) or "op"
    example = Example(name, ours, pairs, seed, torch.is_grad_enabled(), writable)
    kind = example.place.partition(":")[0]
    formats = list(filter(None, map(format_of, example.arrays.values())))
    if torch.is_autocast_enabled(kind):
        formats = [format_named(torch.get_autocast_dtype(kind))]
    fmt = dtype_under_test(formats, dtype)

    def command(case: str) -> str:
        given = ", kwargs" * bool(kwargs) + f", require={list(require)}" * bool(require)
        given += f", may_overwrite={list(may_overwrite)}" * bool(may_overwrite)
        given += f', dtype="{fmt.name}"' * (dtype is not None)
        call = f'ampcheck.compare(kernel, reference, args{given}, vary="{case}", seed={seed})'
        return f"{call}  # {VARIATIONS[case].about}" if case in VARIATIONS else call

    names = [vary] if isinstance(vary, str) else [] if vary else [EXAMPLE]
    selection = Selection(cases=names, seed=seed, require=require)
    unpaired = dict(_unpaired(example, is_varied=not names))
    own = LiveCode(theirs.taking([*pairs.values()]), kernel)
    planned = plan(example, own, selection, fmt, command, unpaired, mismatched)

    def audit(backend: str) -> Run:
        checks = [check.with_settings(backends=[backend]) for check in planned.checks]
        return gather(checks[0].selection, _named_by_launches(list(run(checks, InlineExecutor()))))

    # Inference tensors do not count their writes, and that count shows what a reference changes.
    with (
        own_workers(),
        torch.inference_mode(False),
        torch.set_grad_enabled(example.gradients),
        # Each layout is compiled with and without gradients.
        recompile_limit(lambda limit: limit + 4 * len(CASES)),
    ):
        found = audit(first := _backend_for(kind))
        # The kernel may import Triton only when it is called.
        reasons = {x for r in found.results for x in r.verdict.reasons}
        hints = {Reason.NEEDS_TRITON, Reason.TRITON_INTERPRET, Reason.EXCEPTION}
        if reasons & hints and _backend_for(kind) != first:
            found = audit(TRITON_BACKEND)
    if all(result.verdict.is_left_out for result in found.results):
        raise InputError(f"the reference raises, overflows or is over 5% off in the case {vary!r}")
    return planned.completed(found)


def _pairs(ours: Flat, theirs: Flat) -> tuple[dict[str, Pair], list[str]]:
    """The pairs by the reference's names, and its weights that are unrelated to the kernel's.

    They go by name where `load_state_dict` would succeed, and else by their values.
    """
    outlines = [
        {(n, x.shape, x.dtype, x.device) for n, x in s.state.items()} for s in (ours, theirs)
    ]
    pairs, mismatched = [Pair(name, name) for name in ours.state], []
    if pairs and outlines[0] != outlines[1]:
        own, others = weights_of(ours.state), weights_of(theirs.state)
        pairs = pair_up(own, others, guess=False)
        mismatched = unrelated(own, others + weights_of(theirs.loose), pairs)
    by_name = {pair.ours: pair for pair in pairs}
    narrow = (name for name, x in ours.state.items() if x.dtype is not torch.float64)
    return {name: by_name[name] for name in narrow if name in by_name}, mismatched


def _unpaired(example: Example, is_varied: bool) -> Iterator[tuple[str, Verdict]]:
    """A row for what is lost on each tensor of the reference that the kernel is not given."""
    state = {n: x for n, x in example.reference.state.items() if n not in example.weights}
    for name, x in (example.reference.loose | state).items():
        if x.requires_grad and example.gradients:
            yield gradient_name(name), _UNPAIRED if name in state else _LOOSE
        elif is_varied and isinstance(x, torch.nn.Parameter):
            why = "the kernel cannot be given other values for it"
            yield f"weight:{name}", Verdict.of(Reason.NOT_VARIED, argument=name, why=why)


def _backend_for(kind: str) -> str:
    """Triton's backend is PyTorch's with an eye on launches, so it suits any kernel."""
    version = getattr(sys.modules.get("triton"), "__version__", None)
    can_launch = version and not (kind == "cpu" and untested_triton(version))
    return TRITON_BACKEND if can_launch else TORCH_BACKEND


def _named_by_launches(done: list[Checked]) -> list[Checked]:
    """A result's id must not depend on whether something else has imported Triton."""
    if any(result.verdict.interpreted is not None for each in done for result in each.results):
        return done
    rename = functools.partial(replace, backend=TORCH_BACKEND)
    return [replace(each, results=list(map(rename, each.results))) for each in done]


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
