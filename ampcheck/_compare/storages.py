"""Where an example's tensors lie in memory, so that their copies can lie the same way."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ampcheck._compare.snapshot import has_memory
from ampcheck._formats import Array
from ampcheck._layouts import ALIGNMENT, Layout, Placed, View, far_rows
from ampcheck._torch.tensors import format_of_dtype, is_packed, strides_in_elements

_VECTOR = 16  # bytes of the widest load. An allocator's further alignment differs from run to run


@dataclass(frozen=True)
class Storages:
    layouts: dict[str, Layout]
    overlapping: set[str]  # the tensors that have an element in common with another
    separated: list[str]  # those that share memory with another, and whose copies cannot

    @classmethod
    def of(cls, tensors: Mapping[str, Any], arrays: Mapping[str, Array]) -> "Storages":
        shared = defaultdict(list)
        for name, x in tensors.items():
            if has_memory(x):
                shared[x.untyped_storage()].append(name)
        found = cls(dict.fromkeys(tensors, "contiguous"), set(), [])
        for names in shared.values():
            placed = {name: _placed(tensors[name], arrays[name]) for name in names}
            by_dtype: dict[object, dict[str, Placed]] = defaultdict(dict)
            for name, each in placed.items():
                by_dtype[name if tensors[name].dtype is torch.float64 else each.values.dtype][
                    name
                ] = each
            groups = [part for group in by_dtype.values() for part in _near(group)]
            for group in groups:
                found.layouts.update(_views(group, tensors))
                found.overlapping.update(_overlapping(group))
            found.separated.extend(_crossing(groups, tensors))
        return found


def _placed(x: Any, values: Array) -> Placed:
    per_element = 2 if is_packed(format_of_dtype(x.dtype)) else 1
    return Placed(values, strides_in_elements(x), per_element * x.storage_offset())


def _near(group: dict[str, Placed]) -> list[dict[str, Placed]]:
    """The group, or each tensor alone if most of the memory between them belongs to none."""
    span = max(x.end for x in group.values()) - min(x.offset for x in group.values())
    is_far = any(far_rows(x.values.shape, x.strides) for x in group.values())
    if is_far or span > max(2**24, 16 * sum(x.values.size for x in group.values())):
        return [{name: each} for name, each in group.items()]
    return [group]


def _views(group: dict[str, Placed], tensors: Mapping[str, Any]) -> Iterator[tuple[str, Layout]]:
    """They keep their distances, their alignment, and whether they begin their storage."""
    x, start = tensors[first := next(iter(group))], min(each.offset for each in group.values())
    period = 2 * ALIGNMENT  # elements, also of fp4
    skipped = (
        max(start // period - 1, 0) * period
        - x.untyped_storage().data_ptr() % _VECTOR // x.itemsize
    )
    for name, (values, strides, offset) in group.items():
        dense = tuple(math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim))
        if len(group) > 1 or offset - skipped:
            yield name, View(strides, offset - skipped, first)
        elif strides != dense:
            yield name, strides


def _overlapping(group: dict[str, Placed]) -> Iterator[str]:
    if len(group) == 1:
        return
    start = min(each.offset for each in group.values())
    marks = np.zeros(max(each.end for each in group.values()) - start, np.int32)
    own = [x._replace(offset=x.offset - start).within(marks) for x in group.values()]
    for order in (1, -1):  # the last to write an element hides the others
        for number, view in list(enumerate(own))[::order]:
            view[...] = number
        yield from (name for n, name in enumerate(group) if (own[n] != n).any())


def _crossing(groups: list[dict[str, Placed]], tensors: Mapping[str, Any]) -> Iterator[str]:
    """The first tensor of each group whose bytes begin before those of an earlier one end."""
    spans = []
    for group in groups:
        x = tensors[name := next(iter(group))]
        size = x.itemsize / (2 if is_packed(format_of_dtype(x.dtype)) else 1)
        ends = min(x.offset for x in group.values()), max(x.end for x in group.values())
        spans.append((ends[0] * size, ends[1] * size, name))
    reached = 0.0
    for start, end, name in sorted(spans):
        yield from [name] * (start < reached)
        reached = max(reached, end)
