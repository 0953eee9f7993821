"""From a spec file to checked cases. Every mistake is an InputError with `file:line`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ampcheck._errors import BrokenSpec, InputError, shown_path, unknown
from ampcheck._ops import OPS, Op
from ampcheck._places import place_name
from ampcheck._spec import limits
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.document import Document
from ampcheck._spec.expand import cases_of
from ampcheck._spec.schema import CaseEntry, SpecFile
from ampcheck._spec.sets import members, require_known
from ampcheck._spec.tensors import TensorChecks
from ampcheck._spec.users_op import required_parameters, users_op
from ampcheck._spec.wording import as_input_error
from ampcheck._usercode import CodeRef, load_with_seed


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
        raise BrokenSpec("\n".join(mistakes))
    return specs


def load_spec(path: Path, max_elements: int = limits.ELEMENTS) -> Spec:
    document = Document(path)
    try:
        written = SpecFile.model_validate(document.data)
    except ValidationError as error:
        raise as_input_error(error, document) from None
    _check_case_count(written, document)
    code = {key: _code(written, key, document) for key in ("kernel", "kernel_grad")}
    code["reference"] = _code(written, _reference_key(written), document)
    checks = TensorChecks(document, max_elements)
    cases: dict[str, Case] = {}
    for index, entry in enumerate(written.cases):
        if entry.captured and entry.dtypes and not set(entry.dtypes) & set(written.dtypes):
            message = "this case would never run: its dtypes are not among the spec's"
            raise document.error(("cases", index, "dtypes"), message)
        op = _op(written, entry, code["reference"], document)
        for case in cases_of(entry, op, written.tolerance, checks, ("cases", index)):
            if (first := cases.setdefault(case.name, case)) is not case:
                message = f"duplicate case {case.name!r}, first used on line {first.line}"
                raise document.error(("cases", index, "name"), message)
    dtypes, places = list(dict.fromkeys(written.dtypes)), _places(written, document)
    return Spec(
        path,
        written.op,
        dtypes,
        places,
        list(cases.values()),
        code["reference"],
        code["kernel"],
        code["kernel_grad"],
        require=tuple(written.require),
    )


def _check_case_count(written: SpecFile, document: Document) -> None:
    count = 0
    for index, entry in enumerate(written.cases):
        require_known(entry, document, ("cases", index))
        count += max(len(members(entry.sets)), 1) * math.prod(map(len, entry.sweep.values()))
        if count > limits.CASES:
            message = f"over the limit of {limits.CASES:,} cases, with sets and sweeps expanded"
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


def _reference_key(written: SpecFile) -> str:
    return "torch_reference" if written.torch_reference else "reference"


def _op(written: SpecFile, entry: CaseEntry, reference: CodeRef | None, document: Document) -> Op:
    if reference:
        try:
            function = load_with_seed(reference) if written.torch_reference else reference.load()
            inputs = _inputs_of(function, entry)
            op = users_op(written.op, function, inputs, bool(written.torch_reference))
        except InputError as error:
            raise document.error((_reference_key(written),), str(error)) from None
        for index, name in enumerate(written.mutates):
            if name not in op.inputs:
                raise document.error(("mutates", index), unknown("input", name, op.inputs))
        return dataclasses.replace(op, mutates=tuple(dict.fromkeys(written.mutates)))
    if written.mutates:
        message = "a bundled op changes no input. Add a reference that does, or remove mutates"
        raise document.error(("mutates",), message)
    if written.op not in OPS:
        hint = "`ampcheck list` shows the ops; for one of your own, add reference: FILE.py:FUNC."
        raise document.error(("op",), f"{unknown('op', written.op, OPS)} {hint}")
    return OPS[written.op]


def _inputs_of(reference: Callable[..., Any], entry: CaseEntry) -> tuple[str, ...]:
    """The names of the inputs. With `sets`, each required parameter that is no attribute is one."""
    if not entry.sets:
        return tuple(entry.inputs)
    given = {*entry.attrs, *entry.sweep}
    needed = [name for name in required_parameters(reference) if name not in given]
    return tuple(dict.fromkeys([*entry.inputs, *needed]))
