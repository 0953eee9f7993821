"""`ampcheck.compare`: the kernel runs in the caller's process, on the example's device."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.run import Checked, gather, run
from ampcheck._audit.selection import Selection, dtype_under_test, format_named
from ampcheck._backends.registry import TORCH_BACKEND, TRITON_BACKEND
from ampcheck._compare.borrowing import backend_for, borrowed
from ampcheck._compare.cases import CASES, EXAMPLE, Example
from ampcheck._compare.contract import text_of
from ampcheck._compare.notes import about
from ampcheck._compare.pairing import Role
from ampcheck._compare.plan import Caller, Plan, inputs_named, plan, with_contract
from ampcheck._compare.reach import Reach, positional_names
from ampcheck._compare.sides import LiveKernel, Side
from ampcheck._compare.variations import VARIATIONS
from ampcheck._emulate import virtual_device
from ampcheck._emulation import is_emulating, lacks_cuda
from ampcheck._errors import InputError
from ampcheck._memo import Memo
from ampcheck._places import device_at
from ampcheck._results import Reason, Run, Verdict
from ampcheck._results.calls import Call, arguments_text
from ampcheck._results.calls import Options as CallOptions
from ampcheck._search.search import INPUTS
from ampcheck._search.wording import Exclusion
from ampcheck._spec.digest import values_digest
from ampcheck._spec.limits import EXAMPLE_ELEMENTS
from ampcheck._tensors import gradient_name
from ampcheck._torch.compiler import recompile_limit
from ampcheck._torch.virtual.marks import lent
from ampcheck._worker import own_workers


@dataclass(frozen=True)
class Options:
    """Those of `ampcheck.compare`."""

    vary: bool | str
    seed: int
    require: Sequence[str]
    dtype: Any
    may_overwrite: Sequence[str]
    max_elements: int
    keep: Sequence[str]
    assume: Any
    effort: float
    then: Callable[[Run, Plan], None] | None = None  # it may still call the kernel
    memo: Memo = Memo()  # noqa: RUF009  (it is frozen)


def compare_in_process(
    kernel: Any, reference: Any, args: Any, kwargs: Mapping[str, Any], options: Options
) -> Run:
    """If either side asks for CUDA and there is none, their tensors go to the virtual device."""
    args = args if isinstance(args, tuple | list) else [args]
    try:
        if not (found := _compared(kernel, reference, args, kwargs, options)).needs_cuda:
            return found
    except InputError as error:
        if not lacks_cuda(error):
            raise
    sides = (Reach(each, args, kwargs, {}) for each in (kernel, reference))
    tensors = [each.tensor for side in sides for each in side.tensors.values()]
    with virtual_device(), lent(tensors):
        return _compared(kernel, reference, args, kwargs, options)


def _compared(
    kernel: Any, reference: Any, args: Any, kwargs: Mapping[str, Any], options: Options
) -> Run:
    memo = options.memo.within(is_emulating())
    with borrowed(kernel, reference, args, kwargs, options.max_elements, memo) as (example, own):
        names = example.reference.reach, positional_names(kernel)
        writable = inputs_named("may_overwrite", options.may_overwrite, *names, "cotangents")
        example = replace(example, seed=options.seed, may_overwrite=writable)
        return _audited(
            with_contract(example, options.keep, options.assume, names[1]), own, options
        )


def _audited(example: Example, kernel: Side, options: Options) -> Run:
    kind, formats = device_at(example.place).partition(":")[0], example.formats
    if torch.is_autocast_enabled(kind):
        formats = [format_named(torch.get_autocast_dtype(kind))]
    fmt, vary, seed = dtype_under_test(formats, options.dtype), options.vary, options.seed

    has_kwargs = bool(kernel.reach.call["kwargs"])  # the search sets more of them during a call

    def command(case: str) -> str:
        given = ", kwargs" * has_kwargs
        for name in ("require", "may_overwrite", "keep"):
            given += f", {name}={list(getattr(options, name))}" * bool(getattr(options, name))
        given += f', dtype="{fmt.name}"' * (options.dtype is not None)
        most = options.max_elements
        given += f", max_elements={most}" * (most > EXAMPLE_ELEMENTS)
        call = f'ampcheck.compare(kernel, reference, args{given}, vary="{case}", seed={seed})'
        return f"{call}  # {about(example, case)}" if case in VARIATIONS else call

    names = [vary] if isinstance(vary, str) else [] if vary else [EXAMPLE]
    selection = Selection(cases=names, seed=seed, require=options.require)

    kernel_for = functools.partial(LiveKernel.of, kernel)
    gaps = example.match.gaps | dict(() if names else _unvaried_weights(example))
    caller = Caller(
        command, functools.partial(_spelled, example.reference.reach, options), options.effort
    )
    planned = plan(example, kernel_for, selection, fmt, gaps, caller)

    def audit(backend: str) -> list[Checked]:
        return list(run(planned.with_settings(backends=[backend]).checks, InlineExecutor()))

    # Each layout is compiled with and without gradients, and some sizes and options are too.
    with own_workers(), recompile_limit(lambda limit: limit + 4 * len(CASES) + 2 * INPUTS):
        done = audit(backend := backend_for(kind))
        # The kernel may import Triton only when it is called.
        reasons = {x for each in done for row in each.results for x in row.verdict.reasons}
        hints = {Reason.NEEDS_TRITON, Reason.TRITON_INTERPRET, Reason.EXCEPTION}
        if reasons & hints and backend_for(kind) != backend:
            done = audit(backend := TRITON_BACKEND)
        rows = [row for each in done for row in each.results]
        done.append(
            Checked(len(done), planned.with_settings(backends=[backend]).searched(rows), {}, {})
        )
    found = gather(replace(selection, backends=[backend]), _named_by_launches(done))
    if all(result.verdict.is_left_out for result in found.results):
        raise InputError(f"the reference raises, overflows or is over 5% off in the case {vary!r}")
    found = replace(planned.completed(found), calls={"": _call(example, options, names)})
    if options.then and (is_emulating() or not found.needs_cuda):  # else it starts again
        options.then(found, planned.with_settings(backends=[backend]))
    return found


def _call(example: Example, options: Options, cases: Sequence[str]) -> Call:
    """What a baseline holds the comparison to."""
    reach = example.reference.reach
    scalars = {reach.label(place): x for place, x in reach.scalars if place.is_argument}
    own = CallOptions(
        cases=tuple(cases),
        effort=options.effort,
        keep=tuple(sorted(options.keep)),
        assume=options.assume and text_of(options.assume),
        may_overwrite=tuple(sorted(options.may_overwrite)),
        arguments=arguments_text(scalars),
    )
    return Call(own, varies=not cases, values=values_digest(example.arrays, options.seed))


def _spelled(reach: Reach, options: Options, exclusion: Exclusion) -> str:
    """The option of `compare` that states it, beside those that were given."""
    count, keywords = len(reach.call["args"]), reach.call["kwargs"]
    names = [reach.positional.get(at, f"arg{at}") for at in range(count)]
    names += [name for name in keywords if name in exclusion.arguments]
    if exclusion.condition and {*exclusion.arguments} <= {*names}:
        given = "(YOUR CONDITION) and " * bool(options.assume)
        return f"assume=lambda {', '.join(names)}: {given}{exclusion.condition}"
    kept = list(dict.fromkeys([*options.keep, *exclusion.arguments]))
    return f"keep={json.dumps(kept if kept[1:] else kept[0])}"


def _unvaried_weights(example: Example) -> Iterator[tuple[str, Verdict]]:
    for each in example.match.unpaired:
        if each.role is Role.LEARNED and gradient_name(each.name) not in example.match.gaps:
            why = "the kernel cannot be given other values for it"
            yield f"weight:{each.name}", Verdict.of(Reason.NOT_VARIED, argument=each.name, why=why)


def _named_by_launches(done: list[Checked]) -> list[Checked]:
    """A result's id must not depend on whether something else has imported Triton."""
    if any(result.verdict.interpreted is not None for each in done for result in each.results):
        return done
    rename = functools.partial(replace, backend=TORCH_BACKEND)
    return [replace(each, results=list(map(rename, each.results))) for each in done]
