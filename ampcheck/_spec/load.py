"""From a spec file to checked cases. Every mistake is an InputError with `file:line`."""

import inspect
import math
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from ampcheck._backends.registry import place_name
from ampcheck._errors import InputError, shown_path, unknown
from ampcheck._ops import OPS, Op
from ampcheck._ops.shapes import Misfit
from ampcheck._spec import limits
from ampcheck._spec.attributes import variants
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.document import Document, KeyPath
from ampcheck._spec.schema import CaseEntry, SpecFile
from ampcheck._spec.tensors import TensorChecks
from ampcheck._spec.users_op import users_op
from ampcheck._spec.wording import as_input_error
from ampcheck._usercode import CodeRef


def load_specs(paths: Sequence[Path], max_elements: int) -> list[Spec]:
    """Loads every spec, and reports the mistakes of all of them together."""
    specs, mistakes = [], []
    for path in paths:
        try:
            specs.append(load_spec(path, max_elements))
        except InputError as error:
            mistakes.append(str(error))
    owners: dict[tuple[str, str], Spec] = {}
    for spec in specs:
        for case in spec.cases:
            if (first := owners.setdefault((spec.op, case.name), spec)) is not spec:
                mistakes.append(
                    f"{shown_path(spec.path)}:{case.line}: {spec.op} has a case {case.name!r} in "
                    f"{shown_path(first.path)} too. Their results would share an id: rename one."
                )
                break
    if mistakes:
        raise InputError("\n".join(mistakes))
    return specs


def load_spec(path: Path, max_elements: int = limits.ELEMENTS) -> Spec:
    document = Document(path)
    try:
        written = SpecFile.model_validate(document.data)
    except ValidationError as error:
        raise as_input_error(error, document) from None
    _check_case_count(written, document)
    code = {key: _code(written, key, document) for key in ("reference", "kernel", "kernel_grad")}
    checks = TensorChecks(document, max_elements)
    cases: dict[str, Case] = {}
    for index, entry in enumerate(written.cases):
        op = _op(written, entry, code["reference"], document)
        for case in _cases(written, entry, op, checks, ("cases", index)):
            if (first := cases.setdefault(case.name, case)) is not case:
                message = f"duplicate case {case.name!r}, first used on line {first.line}"
                raise document.error(("cases", index, "name"), message)
    return Spec(
        path,
        written.op,
        list(dict.fromkeys(written.dtypes)),
        _places(written, document),
        list(cases.values()),
        **code,
    )


def _check_case_count(written: SpecFile, document: Document) -> None:
    count = 0
    for index, entry in enumerate(written.cases):
        count += math.prod(map(len, entry.sweep.values()))
        if count > limits.CASES:
            message = f"over the limit of {limits.CASES:,} cases in one spec, with sweeps expanded"
            raise document.error(("cases", index, "sweep"), message)


def _places(written: SpecFile, document: Document) -> list[str]:
    places = []
    for index, text in enumerate(written.places):
        try:
            places.append(place_name(text))
        except ValueError as error:
            raise document.error(("places", index), str(error)) from None
    return list(dict.fromkeys(places))


def _code(written: SpecFile, key: str, document: Document) -> CodeRef | None:
    text = getattr(written, key)
    try:
        return None if text is None else CodeRef.parse(text, document.path.parent)
    except InputError as error:
        raise document.error((key,), str(error)) from None


def _op(written: SpecFile, entry: CaseEntry, reference: CodeRef | None, document: Document) -> Op:
    if reference:
        try:
            return users_op(written.op, reference.load(), tuple(entry.inputs))
        except InputError as error:
            raise document.error(("reference",), str(error)) from None
    if written.op not in OPS:
        hint = "`ampcheck list` shows the ops; for one of your own, add reference: FILE.py:FUNC."
        raise document.error(("op",), f"{unknown('op', written.op, OPS)} {hint}")
    return OPS[written.op]


def _role(parameter: inspect.Parameter) -> str:
    if parameter.annotation is parameter.empty:
        return "any"
    is_annotated = typing.get_origin(parameter.annotation) is typing.Annotated
    return str(typing.get_args(parameter.annotation)[1]) if is_annotated else "float"


def _cases(
    written: SpecFile, entry: CaseEntry, op: Op, checks: TensorChecks, at: KeyPath
) -> Iterator[Case]:
    document = checks.document
    for name in entry.inputs:
        if name not in op.inputs:
            message = unknown(f"{op.name} input", name, op.inputs)
            raise document.error((*at, "inputs", name), message)
    for name in op.inputs:
        if name not in entry.inputs:
            raise document.error((*at, "inputs"), f"{op.name} needs the input {name!r}")
    checked = {
        name: checks.input(name, entry.inputs[name], _role(parameter), (*at, "inputs", name))
        for name, parameter in op.inputs.items()
    }
    cotangent = checks.values(entry.cotangent, (*at, "cotangent"))
    for name, attrs, written_at in variants(entry, op, document, at):
        if op.shape:
            try:
                shape = op.shape(*(operand for _, operand in checked.values()), **attrs)
            except Misfit as misfit:
                where = written_at.get(misfit.culprit, (*at, "inputs", misfit.culprit))
                raise document.error(where, str(misfit)) from None
            checks.size(shape, "the result", at)
            checks.fills(cotangent, shape, (*at, "cotangent"))
        yield Case(
            name=name,
            group=entry.name,
            line=document.line(at),
            op=op,
            inputs={name: tensor for name, (tensor, _) in checked.items()},
            attrs=attrs,
            cotangent=cotangent,
            tolerances=(entry.tolerance, written.tolerance),
            dtypes=entry.dtypes,
            out_dtype=entry.out_dtype,
        )
