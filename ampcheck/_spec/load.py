"""From a spec file to checked cases. Every mistake is an InputError with `file:line`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ampcheck._errors import (
    BrokenSpec,
    InputError,
    KeyProblem,
    require,
    require_known,
    shown_path,
    unknown,
    within,
)
from ampcheck._ops import OPS, Op
from ampcheck._spec import limits
from ampcheck._spec.captures import is_outdated, settle
from ampcheck._spec.cases import Case, Spec
from ampcheck._spec.document import Document
from ampcheck._spec.expand import cases_of
from ampcheck._spec.schema import CaseEntry, SpecFile
from ampcheck._spec.sets import case_sets, members
from ampcheck._spec.tensors import TensorChecks
from ampcheck._spec.users_op import named_parameters, users_op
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
    settle(path.parent)
    document = Document(path)
    written = document.validated(SpecFile)
    with document.with_lines():
        _check_case_count(written)
        keys = _reference_key(written), "kernel", "kernel_grad"
        reference, kernel, kernel_grad = (_code(written, key, path.parent) for key in keys)
        cases = _cases(written, reference, TensorChecks(path.parent, max_elements), document)
    cases = list(map(_as_partial, cases)) if is_outdated(path) else cases
    dtypes, places = (list(dict.fromkeys(each)) for each in (written.dtypes, written.places))
    code = reference, kernel, kernel_grad
    return Spec(path, written.op, dtypes, places, cases, *code, require=tuple(written.require))


def _cases(
    written: SpecFile, reference: CodeRef | None, checks: TensorChecks, document: Document
) -> list[Case]:
    cases: dict[str, Case] = {}
    for index, entry in enumerate(written.cases):
        op, line = _op(written, entry, reference), document.line(("cases", index))
        with within("cases", index):
            if entry.captured and entry.dtypes:
                message = "this case would never run: its dtypes are not among the spec's"
                require(set(entry.dtypes) & set(written.dtypes), "dtypes", message)
            for case in cases_of(entry, op, written.tolerance, checks, line):
                first = cases.setdefault(case.name, case)
                message = f"duplicate case {case.name!r}, first used on line {first.line}"
                require(first is case, "name", message)
    return list(cases.values())


def _as_partial(case: Case) -> Case:
    origin = case.origin and dataclasses.replace(case.origin, partial=True)
    return dataclasses.replace(case, origin=origin)


def _check_case_count(written: SpecFile) -> None:
    count = 0
    for index, entry in enumerate(written.cases):
        for number, name in enumerate(entry.sets):
            require_known("case set", name, case_sets(), "cases", index, "sets", number)
        count += max(len(members(entry.sets)), 1) * math.prod(map(len, entry.sweep.values()))
        if count > limits.CASES:
            message = f"over the limit of {limits.CASES:,} cases, with sets and sweeps expanded"
            raise KeyProblem(message, "cases", index, "sweep")


def _code(written: SpecFile, key: str, folder: Path) -> CodeRef | None:
    with within(key):
        return None if (text := getattr(written, key)) is None else CodeRef.parse(text, folder)


def _reference_key(written: SpecFile) -> str:
    return "torch_reference" if written.torch_reference else "reference"


def _op(written: SpecFile, entry: CaseEntry, reference: CodeRef | None) -> Op:
    if reference:
        with within(_reference_key(written)):
            function = load_with_seed(reference) if written.torch_reference else reference.load()
            inputs = _inputs_of(function, entry)
            op = users_op(written.op, function, inputs, bool(written.torch_reference))
        for index, name in enumerate(written.mutates):
            require_known("input", name, op.inputs, "mutates", index)
        return dataclasses.replace(op, mutates=tuple(dict.fromkeys(written.mutates)))
    message = "a bundled op changes no input. Add a reference that does, or remove mutates"
    require(not written.mutates, "mutates", message)
    if written.op not in OPS:
        hint = "`ampcheck list` shows the ops; for one of your own, add reference: FILE.py:FUNC."
        raise KeyProblem(f"{unknown('op', written.op, OPS)} {hint}", "op")
    return OPS[written.op]


def _inputs_of(reference: Callable[..., Any], entry: CaseEntry) -> tuple[str, ...]:
    """The names of the inputs. With `sets`, each required parameter that is no attribute is one."""
    if not entry.sets:
        return tuple(entry.inputs)
    given = {*entry.attrs, *entry.sweep}
    required = (p.name for p in named_parameters(reference) if p.default is p.empty)
    needed = [name for name in required if name not in given]
    return tuple(dict.fromkeys([*entry.inputs, *needed]))
