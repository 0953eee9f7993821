"""Makes a check's inputs and its reference, and vets a user's own formula."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._audit.plan import Check
from ampcheck._errors import InputError, described, line_in, source_in, unknown
from ampcheck._formats import Array, Format, Shape
from ampcheck._ops import Op
from ampcheck._oracle.blocks import sample_of
from ampcheck._oracle.distances import same
from ampcheck._oracle.evaluate import plain_outputs
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.traced import Untraceable
from ampcheck._oracle.users_formula import as_it_runs, untraced, without_cotangents_at_ties
from ampcheck._precision import Precision
from ampcheck._spec.cases import Case
from ampcheck._spec.generate import make_cotangent, make_inputs
from ampcheck._spec.schema import Cotangent
from ampcheck._spec.tensors import require_fills
from ampcheck._tensors import OUT, gradient_name, mutated_name
from ampcheck._usercode import mentions_pytorch

_IN_PYTORCH = "If it is PyTorch code, write `torch_reference` in place of `reference`."
_MOST_SHARED = 2**20  # elements in all inputs

Fields = tuple[Op, dict[str, Array], dict[str, Any], Precision, Callable[..., Array | None]]


def reference_for(check: Check) -> Reference:
    case, kept = check.case, check.spec.references
    found = kept.get(case.name) or _remembered(check, _made)
    if _is_shared(case, check):
        kept[case.name] = found
    return found.afresh()


def _is_shared(case: Case, check: Check) -> bool:
    """Whether cases in other layouts may use its reference, and so all the runs that it has made.

    A large one is not kept, since another case's would then be in memory beside it.
    """
    is_small = sum(math.prod(x.shape) for x in case.inputs.values()) <= _MOST_SHARED
    return is_small and any(each.values_of is case for each in check.spec.cases)


def exact_only(check: Check) -> Reference | None:
    """The reference without twins, for a case that a search has run forward. None if it raises."""
    try:
        return _remembered(check, _exact_only)
    except InputError:
        return None


def _remembered(check: Check, make: Callable[[Check, dict[str, Array]], Reference]) -> Reference:
    case, seed = check.case, check.selection.seed
    inputs = make_inputs(case, check.format, seed)
    traits = case.name, case.gradients, case.extreme, case.made_up, case.layouts([OUT])
    key = make.__name__, inputs, traits, check.format.name, seed
    return case.memo.get(key, lambda: make(check, inputs), lambda x: x.elements)


def _exact_only(check: Check, inputs: dict[str, Array]) -> Reference:
    from ampcheck._oracle.pytorch.exact_only import ExactOnly

    case, given = check.case, _fields(check, inputs)
    found = ExactOnly(*given, wrt=case.gradients, layouts=case.layouts(), forward=case.forward)
    found.tight  # noqa: B018  (the run is made here)
    return found


def _fields(check: Check, inputs: dict[str, Array]) -> Fields:
    """Those that every kind of reference has."""
    case, seed, source = check.case, check.selection.seed, check.source  # it may outlive the kernel

    @functools.cache
    def draw_cotangent(output: str, shape: Shape, fmt: Format) -> Array | None:
        if (values := case.cotangents.get(output, case.cotangent)) is None:
            return None
        try:
            require_fills(values, shape)
        except InputError as error:
            if output in (OUT, *case.cotangents):
                key = f"cotangent of {output}" if output in case.cotangents else "cotangent"
                raise InputError(f"{source}: {key}: {error}") from None
            # `cotangent` was written for the first output, as a captured one is.
            plain = dataclasses.replace(case, cotangent=Cotangent())
            return make_cotangent(plain, shape, fmt, seed, output)
        return make_cotangent(case, shape, fmt, seed, output)

    precision = Precision.of(check.format, inputs, check.out_formats)
    return case.op, inputs, case.attrs, precision, draw_cotangent


def _made(check: Check, inputs: dict[str, Array]) -> Reference:
    case, reference = check.case, Reference(*_fields(check, inputs))
    if case.op.in_pytorch:
        reference = _in_pytorch(check, reference)
    elif check.spec.reference:
        reference = _validated(reference, check)
    if case.cotangents:
        _require_float_outputs(check, reference)
    return reference


def _require_float_outputs(check: Check, reference: Reference) -> None:
    """Values for an output that cannot take them would be ignored in silence."""
    where, written = f"{check.source}: cotangents", set(map(mutated_name, reference.mutated))
    for name, values in check.case.cotangents.items():
        if name not in reference.outputs:
            raise InputError(f"{where}: {unknown('output', name, reference.outputs)}")
        if values and (name in written or reference.outputs[name].dtype.kind != "f"):
            raise InputError(f"{where}: {name} has no gradient, as it is no float that is returned")


def _in_pytorch(check: Check, plain: Reference) -> Reference:
    assert check.spec.reference
    case, code = check.case, check.spec.reference
    if importlib.util.find_spec("torch") is None:
        raise InputError(f'{check.source} needs PyTorch. Install the extra: pip install ".[torch]"')
    from ampcheck._oracle.pytorch.reference import TorchReference
    from ampcheck._torch.compiler import CompilerNotLoaded, load_compiler

    layouts = case.layouts()
    given = plain.op, plain.inputs, plain.attrs, plain.precision, plain.draw_cotangent
    reference = TorchReference(
        *given,
        wrt=case.gradients,
        layouts=layouts,
        extreme=case.extreme,
        made_up=case.made_up,
        memo=case.memo,
    )
    first = case.values_of if case.values_of and _is_shared(case.values_of, check) else None
    shared = first and reference_for(dataclasses.replace(check, case=first))
    try:
        if isinstance(shared, TorchReference) and reference.runs_as(shared):
            return shared
        reference.tight  # noqa: B018  (the runs are made here, where a failure can be worded)
    except CompilerNotLoaded:
        load_compiler()
        return _in_pytorch(check, plain)
    except (Exception, SystemExit) as error:
        if not case.is_variation and set(layouts.values()) - {"contiguous"}:
            # A spec's layouts are for the kernel. Its reference may use `view`, which refuses some.
            dense = {n: dataclasses.replace(x, layout="contiguous") for n, x in case.inputs.items()}
            plainer = dataclasses.replace(case, inputs=dense)
            return _in_pytorch(dataclasses.replace(check, case=plainer), plain)
        cause = str(error) if isinstance(error, InputError) else f"it fails: {described(error)}"
        where = line_in(code.module, error) or code
        raise InputError(f"{where}: the reference, on case {case.name!r}: {cause}") from error
    return reference


def validate_references(checks: Sequence[Check]) -> None:
    """Traces users' references, and reports the first mistake of each spec."""
    mistakes: dict[Path, str] = {}
    for check in checks:
        try:
            if check.spec.path not in mistakes:
                reference_for(check)
        except InputError as error:
            mistakes[check.spec.path] = str(error)
    if mistakes:
        raise InputError("\n".join(mistakes.values()))


def _validated(traced: Reference, check: Check) -> Reference:
    """The traced reference if it agrees with plain NumPy, else an untraced one or an InputError."""
    assert check.spec.reference
    file = check.spec.reference.module
    tolerance = functools.partial(check.case.tolerance, check.format.name)
    try:
        sample = sample_of(traced)
        outputs = plain_outputs(sample.op, sample.inputs, sample.attrs)
        if not outputs or any(each.dtype.kind not in "fiub" for each in outputs.values()):
            raise TypeError(
                "it must return an array of real numbers, or a tuple of them"
                + ", or list the inputs that it changes under `mutates`" * (not outputs)
            )
    except (Exception, SystemExit) as error:
        where = line_in(file, error) or check.spec.reference
        message = f"{where}: the reference fails on case {check.case.name!r}: {described(error)}"
        message += f" {_IN_PYTORCH}" * mentions_pytorch(check.spec.reference.load())
        raise InputError(message) from error
    try:
        found = as_it_runs(traced, sample, check.case.gradients)
        found = without_cotangents_at_ties(found)
        require_agreement(found if sample is traced else sample, outputs)
    except InputError:
        raise
    except Exception as error:
        if tolerance(OUT) != "auto":
            return untraced(traced, with_gradients=tolerance(gradient_name("")) != "auto")
        cause = str(error)
        if not isinstance(error, Untraceable):
            # Plain arrays got through, so it is the traced arrays that it cannot take.
            cause = f"it fails when inputs and float attributes are traced ({described(error)})"
        where = line_in(file, error) or check.spec.reference
        raise InputError(
            f"{where}: {cause}{source_in(file, error)}, so no budget can be derived. "
            f"Rewrite it, or give {check.source} a tolerance such as "
            "{forward: {ulp: 1}, grad: {ulp: 2}}"
            + f". {_IN_PYTORCH}"
            * mentions_pytorch(check.spec.reference.load())
        ) from None
    return found


def require_agreement(traced: Reference, outputs: dict[str, Array]) -> None:
    """A traced array is no view of another, so a formula that writes through views differs."""
    for name, plain in outputs.items():
        estimate = traced.tight[name]
        with np.errstate(all="ignore"):
            value = estimate.value * 1.0
            agree = plain.shape == value.shape and np.all(
                same(plain, value) | (np.abs(plain - value) <= estimate.error)
            )
        if not agree:
            raise Untraceable(
                "traced and plain runs differ. It may draw random numbers, or write through a view "
                "(write out[i, j] for out[i][j])"
            )
