"""From one entry of a spec to its checked cases."""

import inspect
import math
import typing
from collections.abc import Iterator
from typing import Any

from ampcheck._errors import unknown
from ampcheck._ops import Op
from ampcheck._ops.shapes import Misfit, Operand, axes_of
from ampcheck._spec.attributes import variants
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.document import KeyPath
from ampcheck._spec.schema import CaseEntry, Tolerances
from ampcheck._spec.sets import expanded, open_floats
from ampcheck._spec.tensors import TensorChecks


def cases_of(
    written: CaseEntry, op: Op, tolerance: Tolerances, checks: TensorChecks, at: KeyPath
) -> Iterator[Case]:
    document = checks.document
    for name in written.inputs:
        if name not in op.inputs:
            message = unknown(f"{op.name} input", name, op.inputs)
            raise document.error((*at, "inputs", name), message)
    roles = {name: _role(parameter) for name, parameter in op.inputs.items()}
    if written.sets:
        # A set's whole numbers are floats, where a user's own `integers` would be indices.
        roles |= {name: "float" for name in open_floats(written, roles) if roles[name] == "any"}
    for entry, set_length in expanded(written, roles):
        tensors, scalars, operands = _inputs(entry, op, roles, checks, at)
        cotangent = checks.values(entry.cotangent, (*at, "cotangent"))
        for name, attrs, written_at in variants(entry, op, document, at):
            if op.shape:
                try:
                    shape = op.shape(*operands, **attrs)
                except Misfit as misfit:
                    where = written_at.get(misfit.culprit, (*at, "inputs", misfit.culprit))
                    among = f" (in {name})" if entry.sets else ""
                    raise document.error(where, f"{misfit}{among}") from None
                checks.size(shape, "the result", at)
                checks.fills(cotangent, shape, (*at, "cotangent"))
            if op.scratch:
                checks.size(op.scratch(*operands, **attrs), "an intermediate tensor", at)
            yield Case(
                name=name,
                group=str(written.name or entry.name),
                line=document.line(at),
                op=op,
                inputs=tensors,
                attrs=attrs | scalars,
                cotangent=cotangent,
                tolerances=(entry.tolerance, tolerance),
                dtypes=entry.dtypes,
                length=_length(op, operands, attrs, set_length),
                out_dtypes={
                    key if key.partition(":")[0] == "out" else f"out:{key}": dtype
                    for key, dtype in entry.out_dtype.items()
                },
            )


def _length(
    op: Op, operands: list[Operand], attrs: dict[str, Any], of_set: int | None
) -> int | None:
    if op.pointwise or of_set or not (op.shape and "axis" in attrs):
        return None if op.pointwise else of_set
    return math.prod(operands[0].shape[axis] for axis in axes_of(operands[0], attrs["axis"]))


def _role(parameter: inspect.Parameter) -> str:
    """`float`, `scalar` (a float or a Python scalar), an index or mask dtype, or `any`."""
    if parameter.annotation is parameter.empty:
        return "any"
    is_annotated = typing.get_origin(parameter.annotation) is typing.Annotated
    return str(typing.get_args(parameter.annotation)[1]) if is_annotated else "float"


def _inputs(
    entry: CaseEntry, op: Op, roles: dict[str, str], checks: TensorChecks, at: KeyPath
) -> tuple[dict[str, Tensor], dict[str, float], list[Operand]]:
    tensors, scalars, operands = {}, {}, []
    for name, role in roles.items():
        where = (*at, "inputs", name)
        if name not in entry.inputs:
            raise checks.document.error(where, f"{op.name} needs the input {name!r}")
        if (scalar := entry.inputs[name].scalar) is None:
            tensors[name], operand = checks.input(name, entry.inputs[name], role, where)
        elif role in ("scalar", "any"):
            scalars[name], operand = scalar, Operand(name, ())
        else:
            raise checks.document.error(where, f"{name} of {op.name} must be a tensor")
        operands.append(operand)
    if scalars and not any(roles[name] in ("float", "scalar", "any") for name in tensors):
        raise checks.document.error((*at, "inputs"), "at least one float input must be a tensor")
    return tensors, scalars, operands
