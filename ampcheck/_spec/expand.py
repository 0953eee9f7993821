"""From one entry of a spec to its checked cases."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ampcheck._errors import KeyProblem, require, require_known, within
from ampcheck._formats import FORMATS, Shape
from ampcheck._ops import Op
from ampcheck._ops.registry import role_of
from ampcheck._ops.shapes import Operand, axes_of
from ampcheck._results import Origin
from ampcheck._spec.attributes import expand_sweep
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.generate import expand_quantiles
from ampcheck._spec.schema import CaseEntry, Cotangent, Tolerances
from ampcheck._spec.sets import fill_sets, unset_floats
from ampcheck._spec.tensors import TensorChecks, require_fills
from ampcheck._tensors import OUT, output_name

_QUANTILES = "a cotangent's quantiles need a bundled op"


def cases_of(
    written: CaseEntry, op: Op, tolerance: Tolerances, checks: TensorChecks, line: int
) -> Iterator[Case]:
    for name in written.inputs:
        require_known(f"{op.name} input", name, op.inputs, "inputs", name)
    roles = {
        name: role_of(parameter)
        for name, parameter in op.inputs.items()
        if name in written.inputs or parameter.default is not None
    }
    origin = None
    if found := written.captured:
        names = tuple(found.modules), tuple(found.statistics)
        origin = Origin(found.calls, *names, found.witness, found.partial)
    if written.sets:
        # In a user's op, `integers` makes an index input. Those from a case set must stay floats.
        roles |= {name: "float" for name in unset_floats(written, roles) if roles[name] == "any"}
    has_gradients = op.differentiable and bool(written.gradients or not op.mutates)
    for entry, set_length in fill_sets(written, roles, has_gradients and written.gradients != []):
        with within("inputs"):
            tensors, scalars, operands = _inputs(entry, op, roles, checks)
        with within("cotangent"):
            cotangent = checks.values(entry.cotangent)
        with within("cotangents"):
            cotangents = _cotangents(entry, op, checks)
        gradients = _gradients(entry, op, tensors)
        require(op.shape or not cotangent.quantiles, "cotangent", _QUANTILES)
        for name, attrs, written_at in expand_sweep(entry, op):
            shape: Shape = ()
            if op.shape:
                try:
                    shape = op.shape(*operands, **attrs)
                except KeyProblem as error:
                    where = written_at.get(str(error.where[0]), ("inputs", *error.where))
                    among = f" (in {name})" if entry.sets else ""
                    raise KeyProblem(f"{error}{among}", *where) from None
                checks.size(shape, "the result")
                with within("cotangent"):
                    require_fills(cotangent, shape)
                is_twice = attrs.get("to") and OUT in map(output_name, entry.out_dtype)
                require(not is_twice, "out_dtype", "give `to` or out_dtype, not both")
            if op.scratch:
                checks.size(op.scratch(*operands, **attrs), "an intermediate tensor")
            yield Case(
                name=name,
                group=str(written.name or entry.name),
                line=line,
                op=dataclasses.replace(op, differentiable=False) if gradients == () else op,
                inputs=tensors,
                attrs=attrs | scalars,
                cotangent=expand_quantiles(cotangent, math.prod(shape)),
                gradients=gradients,
                origin=origin,
                searches=entry.search,
                cotangents=cotangents,
                tolerances=(entry.tolerance, tolerance),
                dtypes=entry.dtypes,
                length=_length(op, operands, attrs, set_length),
                out_dtypes={output_name(key): dtype for key, dtype in entry.out_dtype.items()},
            )


def _cotangents(entry: CaseEntry, op: Op, checks: TensorChecks) -> dict[str, Cotangent | None]:
    found: dict[str, Cotangent | None] = {}
    for key, values in entry.cotangents.items():
        name = output_name(key)
        require(name not in found, key, f"duplicate key: {key} is {name}, given already")
        is_plain = name == OUT and values and not values.quantiles
        require(is_plain or not op.shape, key, f"{op.name} has one float output: use `cotangent`")
        require(not (values and values.quantiles), key, _QUANTILES)
        with within(key):
            found[name] = values and checks.values(values)
    return found


def _gradients(entry: CaseEntry, op: Op, tensors: dict[str, Tensor]) -> tuple[str, ...] | None:
    floats = [name for name, x in tensors.items() if x.dtype in (None, *FORMATS)]
    untrained = (*op.buffers, *(op.mutates or ()))
    trained = [name for name in floats if op.differentiable and name not in untrained]
    if entry.gradients is None:
        # An op that works in place is most often an optimizer step, or is for inference.
        return () if op.mutates else tuple(trained) if op.buffers else None
    for name in entry.gradients:
        require_known("gradient", name, trained, "gradients")
    return tuple(name for name in trained if name in entry.gradients)


def _length(op: Op, operands: list[Any], attrs: dict[str, Any], of_set: int | None) -> int | None:
    if op.pointwise or of_set or not (op.shape and "axis" in attrs):
        return None if op.pointwise else of_set
    return math.prod(operands[0].shape[axis] for axis in axes_of(operands[0], attrs["axis"]))


def _inputs(
    entry: CaseEntry, op: Op, roles: dict[str, str], checks: TensorChecks
) -> tuple[dict[str, Tensor], dict[str, float | None], list[Operand | None]]:
    tensors = {}
    scalars: dict[str, float | None] = {name: None for name in op.inputs if name not in roles}
    operands: dict[str, Operand | None] = dict.fromkeys(op.inputs)
    for name, role in roles.items():
        require(name in entry.inputs, name, f"{op.name} needs the input {name!r}")
        if (scalar := entry.inputs[name].scalar) is None:
            with within(name):
                tensors[name], operands[name] = checks.input(name, entry.inputs[name], role)
        else:
            takes_scalar = role == "scalar" or (role == "any" and not op.shape)
            require(takes_scalar, name, f"{name} of {op.name} must be a tensor")
            scalars[name], operands[name] = scalar, Operand(name, ())
    if scalars and not any(roles[name] in ("float", "scalar", "any") for name in tensors):
        raise KeyProblem("at least one float input must be a tensor")
    return tensors, scalars, list(operands.values())
