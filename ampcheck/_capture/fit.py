"""Checks a call against the rules for specs, so that every written case can be loaded."""

import math
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._capture import folder
from ampcheck._capture.record import Entry, NoFormula, NotCovered, Record
from ampcheck._capture.specs import spec_texts
from ampcheck._capture.translate import Draft
from ampcheck._errors import InputError, described
from ampcheck._formats import USUAL, Shape
from ampcheck._layouts import extent, overlaps, strides_of
from ampcheck._ops import OPS
from ampcheck._ops.registry import role_of
from ampcheck._ops.shapes import Operand
from ampcheck._spec import limits
from ampcheck._spec.attributes import converted
from ampcheck._torch.tensors import is_dense

FLOATS = {getattr(torch, fmt.numpy_name): fmt.name for fmt in USUAL}
OTHERS = {getattr(torch, name): name for name in ("bool", "uint8", "int32", "int64")}
DTYPES = FLOATS | OTHERS | {torch.int8: "int8", torch.int16: "int16"}


def normalise(draft: Draft) -> Draft:
    """The call with scalars and attributes as a loaded spec has them. It reads no tensor."""
    op = OPS[draft.op]
    inputs = {name: _input(x, role_of(op.inputs[name])) for name, x in draft.inputs.items()}
    if any(map(torch.is_tensor, draft.attrs.values())):
        raise NoFormula
    try:
        attrs = {key: converted(op.attrs[key].annotation, x, key) for key, x in draft.attrs.items()}
    except InputError:
        raise NoFormula from None
    return replace(draft, inputs=inputs, attrs=attrs)


def _input(x: Any, role: str) -> Any:
    if x is None or (role == "scalar" and isinstance(x, int | float)):
        return x if x is None else float(x)
    allowed = {"float": FLOATS, "scalar": FLOATS, "any": FLOATS | OTHERS}.get(role, OTHERS)
    if not (torch.is_tensor(x) and x.dtype in allowed and x.numel()):
        raise NoFormula
    _require_plain(x)
    return x


def _require_plain(x: Any) -> None:
    if not is_dense(x):
        raise NotCovered("a sparse, nested, subclassed or torch.func tensor")
    if x.ndim > limits.RANK:
        raise NotCovered(f"a tensor of over {limits.RANK} axes")


def require_storable(tensors: Iterable[Any], verb: str, max_elements: int) -> None:
    """Refuses tensors that a case with no formula could not take or return."""
    for x in tensors:
        _require_plain(x)
        if x.dtype not in DTYPES:
            raise NotCovered(f"it {verb} {x.dtype}")
        _require_within(extent(x.shape, strides_for(x)), max_elements)


def require_fit(draft: Draft, max_elements: int) -> None:
    op = OPS[draft.op]
    operands = [_operand(name, x) for name, x in draft.inputs.items()]
    try:
        shapes = [rule(*operands, **draft.attrs) for rule in (op.shape, op.scratch) if rule]
    except InputError:
        raise NoFormula from None
    tensors = filter(torch.is_tensor, draft.inputs.values())
    sizes = [*map(math.prod, shapes), *(extent(x.shape, strides_for(x)) for x in tensors)]
    _require_within(max(sizes), max_elements)


def _require_within(size: int, max_elements: int) -> None:
    if size > max_elements:
        raise NotCovered(f"over the limit of {max_elements:,} elements; see --max-elements")


def _operand(name: str, x: Any) -> Operand | None:
    if not torch.is_tensor(x):
        return None if x is None else Operand(name, ())
    span = None if x.is_floating_point() else (int(x.min()), int(x.max()))
    return Operand(name, tuple(x.shape), span)


def strides_for(x: Any) -> Shape:
    """x's strides, or dense ones if its elements overlap in memory, which a spec cannot say."""
    shape, strides = tuple(x.shape), tuple(x.stride())
    # Convolutions detect channels-last even from the strides of axes of size 1, so keep those.
    if x.ndim > 3 and strides == strides_of(shape, "channels_last"):
        return strides
    if x.is_contiguous():
        return strides_of(shape, "contiguous")
    dense = torch.empty_like(x, device="meta") if overlaps(shape, strides) else x
    return tuple(dense.stride())


def layout_of(x: Any) -> dict[str, Any]:
    """The keys of a spec's input that give this layout."""
    strides = strides_for(x)
    for name in ("contiguous", "transposed", "channels_last", "strided"):
        if (name != "channels_last" or x.ndim > 2) and strides == strides_of(tuple(x.shape), name):
            return {} if name == "contiguous" else {"layout": name}
    return {"strides": list(strides)}


def drop_invalid(record: Record, max_elements: int) -> None:
    """Drops the cases whose reference, the call itself in float64, cannot be run.

    This waits for the end of the script. Only then are the gradients known, and the reference's
    runs, which change PyTorch's global settings, can no longer disturb it.
    """
    kept = []
    for entry in record.entries:
        try:
            kept.append(_validated(entry, record.files, max_elements))
        except NotCovered as cause:
            record.missed[entry.op.removeprefix("torch."), str(cause)] += entry.calls
    record.entries, record.files = kept, _files_of(kept, record.files)


def _validated(entry: Entry, files: dict[str, bytes], max_elements: int) -> Entry:
    """The entry, once it has been written and loaded: one bad reference would stop an audit."""
    if not entry.expression:
        return entry
    with tempfile.TemporaryDirectory() as place, torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            texts = spec_texts(Record([replace(entry, out_dtypes={})]))
            folder.write(Path(place), texts, _files_of([entry], files), overwrite=False)
            (check,) = plan(Selection([place], max_elements=max_elements))
            reference = reference_for(check)
        except Exception as error:
            cause = error.__cause__ or error
            said = str(cause) if isinstance(cause, InputError) else f"it fails: {described(cause)}"
            # The advice that may follow is for the author of a reference.
            raise NotCovered(f"as a reference, {said.partition('. ')[0]}") from None
    # The twin keeps a norm's saved statistics in fp32, and some kernels return them in 16 bits.
    own = entry.out_dtypes.items()
    other = {name: dtype for name, dtype in own if reference.format_of(name).name != dtype}
    return replace(entry, out_dtypes=other)


def _files_of(entries: Iterable[Entry], files: dict[str, bytes]) -> dict[str, bytes]:
    sources = (x for each in entries for x in (*each.inputs.values(), *each.cotangents.values()))
    return {x["file"]: files[x["file"]] for x in sources if x and "file" in x}
