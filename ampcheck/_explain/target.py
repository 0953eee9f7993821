"""Which result to explain."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ampcheck._audit.plan import Check, plan
from ampcheck._audit.selection import Selection, names_of
from ampcheck._errors import InputError, unknown
from ampcheck._formats import FORMATS
from ampcheck._results import Reason, Result, worst_of
from ampcheck._tensors import OUT, is_tensor_name

_MISSING_KERNELS = (Reason.NO_KERNEL, Reason.NO_BACKWARD)


def is_result_id(name: str) -> bool:
    *parts, tensor = name.split("/")
    return len(parts) >= 5 and is_tensor_name(tensor) and not Path(name).exists()


def checks_for(selection: Selection) -> tuple[Selection, list[Check], str | None]:
    """The selection narrowed to the result id among its names, its checks, and that id's tensor."""
    ids = [name for name in selection.names if is_result_id(name)]
    for name in (each for each in selection.names if not Path(each).exists()):
        if name.endswith(tuple(FORMATS)) and is_result_id(whole := f"{name}/{OUT}"):
            raise InputError(f"a result's id ends in its tensor, as in {whole}")
    if not ids:
        return selection, plan(selection), None
    if len(ids) > 1:
        raise InputError("explain takes one result id at a time")
    name, backend, place, dtype, tensor = ids[0].rsplit("/", 4)
    try:
        given = {"backend": backend, "place": place, "dtype": dtype}
        named = {f"{kind}s": names_of(kind, text) for kind, text in given.items()}
    except ValueError as error:
        raise InputError(f"{ids[0]}: {error}") from None
    for key, values in named.items():
        if getattr(selection, key) not in ([], (), values):
            raise InputError(f"the result id says {values[0]}, so leave out --{key[:-1]}")
    specs = [each for each in selection.names if each not in ids] or [name.partition("/")[0]]
    narrowed = dataclasses.replace(selection, names=specs, cases=(), **named)  # type: ignore[arg-type]
    checks = {f"{check.spec.op}/{check.case.name}": check for check in plan(narrowed)}
    if name not in checks:
        hint = "If its spec is not in ./specs, name the spec or its folder too."
        raise InputError(f"{unknown(f'{dtype} case', name, checks)} {hint}")
    return narrowed, [checks[name]], tensor


def chosen(results: Sequence[Result], tensor: str | None) -> list[Result]:
    if tensor and results and not (own := [each for each in results if each.tensor == tensor]):
        raise InputError(unknown("tensor", tensor, (each.tensor for each in results)))
    return own if tensor and results else list(results)


def worst_finding(results: Sequence[Result]) -> Result | None:
    """The worst result. A kernel that the library lacks counts, if there is nothing worse."""
    found = [r for r in results if r.verdict.is_finding or r.verdict.reason in _MISSING_KERNELS]
    return worst_of(found) if found else None
