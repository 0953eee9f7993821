"""Case sets: hard inputs that are declared once, in sets.yaml, and fill a spec's template."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from ampcheck._formats import FORMATS
from ampcheck._layouts import is_contiguous, strides_of
from ampcheck._spec.document import Document
from ampcheck._spec.schema import CaseEntry, Cotangent, Input, Model, Values

_WHOLE_TEMPLATE = Input(shape=["batch", "length"])
_NO_SPECIALS: dict[str, Any] = {"special": [], "special_at": []}


class SetCase(Model):
    name: str
    batch: int = 16
    length: int = 67
    values: Values = Values()
    second: Values | None = None
    indices: Values = Values(integers=(0, 1))
    index_dtype: str | None = None
    layout: str | None = None
    # Which inputs get the layout: the first float, all, all but the first, or one case for each.
    layout_of: Literal["first", "all", "others", "each"] = "first"
    cotangent: Cotangent = Cotangent()
    dtypes: list[str] | None = None


class CaseSet(Model):
    about: str
    cases: tuple[SetCase, ...] = ()
    sets: tuple[str, ...] = ()


@functools.cache
def case_sets() -> dict[str, CaseSet]:
    data = Document(Path(__file__).with_name("sets.yaml")).data
    return TypeAdapter(dict[str, CaseSet]).validate_python(data)


def members(names: Iterable[str]) -> dict[str, SetCase]:
    """The cases of these sets by name, each once."""
    found: dict[str, SetCase] = {}
    for each in map(case_sets().__getitem__, names):
        found |= members(each.sets) | {case.name: case for case in each.cases}
    return found


def fill_sets(
    entry: CaseEntry, roles: Mapping[str, str], has_gradients: bool
) -> Iterator[tuple[CaseEntry, int | None]]:
    """The entry itself, or an entry and its length for each case of its sets."""
    if not entry.sets:
        yield entry, None
        return
    template = {name: entry.inputs.get(name, _WHOLE_TEMPLATE) for name in roles}
    floats = unset_floats(entry, roles)
    for case in members(entry.sets).values():
        inputs = {key: _fill_input(x, key, roles[key], floats, case) for key, x in template.items()}
        if any(x.layout == "channels_last" and len(x.shape or ()) < 3 for x in inputs.values()):
            continue
        dtypes = case.dtypes or entry.dtypes
        own = entry.cotangent if "cotangent" in entry.model_fields_set else case.cotangent
        by_output = entry.cotangents.items()
        shared = {
            "cotangent": _laid_out_like(own, case.cotangent),
            "cotangents": {key: x and _laid_out_like(x, case.cotangent) for key, x in by_output},
            "dtypes": dtypes and [each for each in dtypes if each in (entry.dtypes or dtypes)],
        }
        for name, changed in _with_layouts(case, inputs, floats, has_gradients):
            name = f"{entry.name}.{name}" if entry.name else name
            update = {"name": name, "inputs": entry.inputs | inputs | changed, **shared}
            yield entry.model_copy(update=update), case.length


def _laid_out_like(own: Cotangent, of_set: Cotangent) -> Cotangent:
    """The template's cotangent in the set's layout, or the set's own if that is expanded."""
    laid_out = own.model_copy(update={"layout": of_set.layout})
    return {"contiguous": own, "expanded": of_set}.get(of_set.layout, laid_out)


def _with_layouts(
    case: SetCase, inputs: Mapping[str, Input], floats: list[str], has_gradients: bool
) -> Iterator[tuple[str, dict[str, Input]]]:
    """Names, and the inputs that each lays out. None that would only repeat an ordinary case."""
    if case.layout_of == "first":
        if has_gradients or case.cotangent.layout == "contiguous":
            yield case.name, {}
        return
    tensors = [name for name, x in inputs.items() if x.scalar is None]
    changed = {
        name: inputs[name].model_copy(update={"layout": case.layout, "strides": None})
        for name in tensors[case.layout_of == "others" :]
        if _differs(inputs[name], str(case.layout))
    }
    if case.layout_of == "each":
        for name in (name for name in changed if name not in floats[:1]):
            yield case.name.replace("INPUT", name), {name: changed[name]}
    elif changed or (has_gradients and case.layout_of == "others"):
        yield case.name, changed


def _differs(entry: Input, layout: str) -> bool:
    """Whether the layout may differ from the contiguous one. A file may give the shape."""
    shape = tuple(map(int, entry.shape or ()))
    is_dense = entry.shape is not None and is_contiguous(shape, strides_of(shape, layout))
    return layout == "offset" or not is_dense


def unset_floats(entry: CaseEntry, roles: Mapping[str, str]) -> list[str]:
    """The float inputs whose values a set chooses."""
    template = {name: entry.inputs.get(name, _WHOLE_TEMPLATE) for name in roles}
    return [name for name, x in template.items() if x.is_unset and _is_float(x, roles[name])]


def _is_float(entry: Input, role: str) -> bool:
    return entry.dtype in FORMATS if entry.dtype else role in ("float", "scalar", "any")


def _fill_input(entry: Input, name: str, role: str, floats: list[str], case: SetCase) -> Input:
    def sized(sizes: Any) -> Any:
        return [getattr(case, each) if isinstance(each, str) else each for each in sizes]

    update: dict[str, Any] = {"shape": entry.shape and sized(entry.shape)}
    if entry.integers:
        update["integers"] = tuple(sized(entry.integers))
    if name in floats[:1]:
        layout = case.layout if case.layout_of == "first" else None
        update |= dict(case.values) | {"layout": layout or entry.layout}
    elif name in floats:
        update |= dict(case.second) if case.second else dict(case.values) | _NO_SPECIALS
    elif entry.is_unset and role not in FORMATS:
        update |= dict(case.indices) | {"dtype": case.index_dtype or entry.dtype}
    return entry.model_copy(update=update)
