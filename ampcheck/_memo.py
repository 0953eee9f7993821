"""Keeps a reference's runs for the next kernel, by all that went into them."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from ampcheck._machine import cores

Value = TypeVar("Value")

_MOST_ELEMENTS = 2**25
_BYTES_PER_ELEMENT = 256  # with all the twins that a failure needs, and their gradients
_LEAST_ELEMENTS = 2**8  # that any entry counts as


@dataclass
class _Store:
    room: float  # in elements
    values: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Memo:
    """Values by their keys, until it is full. `Memo()` keeps nothing.

    It drops no entry for another: each kernel asks for the same runs in the same order, so the one
    that was used longest ago is the next to be needed.
    """

    _store: _Store | None = None
    _scope: tuple[Any, ...] = ()

    @classmethod
    def keeping(cls) -> "Memo":
        """One that may take a core's share of the memory."""
        share = psutil.virtual_memory().total // cores() // _BYTES_PER_ELEMENT
        return cls(_Store(min(share, _MOST_ELEMENTS)))

    def within(self, *scope: Any) -> "Memo":
        """The same store, for values that also depend on these."""
        return Memo(self._store, (*self._scope, *scope))

    def get(
        self, key: Any, make: Callable[[], Value], elements: Callable[[Value], float] = lambda _: 0
    ) -> Value:
        """What `make` gave for this key, or gives now. Only a key of plain data is remembered."""
        if not (store := self._store):
            return make()
        try:
            key = _hashable((self._scope, key))
        except _NotPlain:
            return make()
        if key in store.values:
            return store.values[key]  # type: ignore[no-any-return]
        if (size := elements(value := make()) + _LEAST_ELEMENTS) <= store.room:
            store.values[key] = value
            store.room -= size
        return value


def elements_in(arrays: Mapping[str, Any]) -> int:
    return sum(x.size for x in arrays.values())


class _NotPlain(Exception):
    """A key has an object in it that may hold anything."""


def _hashable(x: Any) -> Hashable:
    """Equal only for equal data of the same types, so not for 1 and True, or 0.0 and -0.0."""
    if x is None or type(x) in (bool, int, float, str) or isinstance(x, enum.Enum | Path):
        return repr(x)
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.strides, hashlib.sha256(x.tobytes()).digest()
    if isinstance(x, tuple | list):
        return type(x), *map(_hashable, x)
    if isinstance(x, Mapping):
        return Mapping, *map(_hashable, x.items())
    if dataclasses.is_dataclass(x):
        parts = (getattr(x, each.name) for each in dataclasses.fields(x))
        return repr(type(x)), *map(_hashable, parts)
    raise _NotPlain
