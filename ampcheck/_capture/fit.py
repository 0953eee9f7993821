"""Checks a call against the rules for specs, so that every written case can be loaded."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ampcheck._capture.record import NoFormula, NotCovered
from ampcheck._capture.translate import Draft
from ampcheck._errors import InputError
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
