"""Tells whether two calls of a kind have the same values, like ones, or another scale."""

import hashlib
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch

_ALIKE = 16  # a factor between largest values, within which one call stands for the other

Scales = tuple[float, ...]
Item = TypeVar("Item")


def scales_of(inputs: Iterable[Any]) -> Scales:
    """The largest finite magnitude of each float tensor."""
    floats = (x.detach() for x in inputs if torch.is_tensor(x) and x.is_floating_point())
    return tuple(_largest(x) if x.numel() else 0.0 for x in floats)


def _largest(x: Any) -> float:
    ends = torch.stack(x.aminmax()).abs().max()
    return float(ends) if ends.isfinite() else _largest(x.nan_to_num(0, 0, 0))


def digest_of(inputs: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for x in filter(torch.is_tensor, inputs):
        dense = x.detach().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(dense.view(torch.uint8).cpu().numpy())
    return digest.digest()


class ByScale(Generic[Item]):
    """A mapping from a kind of call and its scales, in which like scales are one key."""

    def __init__(self) -> None:
        self._items: dict[str, list[tuple[Scales, Item]]] = {}

    def get(self, kind: str, scales: Scales) -> Item | None:
        known = self._items.get(kind, [])
        return next((x for own, x in known if all(map(_are_alike, own, scales))), None)

    def add(self, kind: str, scales: Scales, item: Item) -> Item:
        self._items.setdefault(kind, []).append((scales, item))
        return item


def _are_alike(a: float, b: float) -> bool:
    return max(a, b) <= _ALIKE * min(a, b)
