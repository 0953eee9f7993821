"""Reads and replaces what a Python object holds, whatever its kind."""

import functools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, cast

import torch

from ampcheck._torch.tensors import ScriptTable

Contents = dict[Any, Any]  # by key, position or attribute
Replacements = Mapping[int, Any]  # by the `id` of the tensor that each stands for

METHODS = (MethodType, BuiltinMethodType)
_IMMUTABLE = (tuple, frozenset, *METHODS)
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def contents_of(owner: Any) -> Contents:
    if isinstance(owner, (dict, ScriptTable)):
        return dict(owner.items())
    if isinstance(owner, (list, tuple, deque, set, frozenset)):
        return dict(zip(getattr(owner, "_fields", range(len(owner))), owner, strict=True))
    if isinstance(owner, METHODS):
        return _attributes(owner, "__self__", "__func__")
    if isinstance(owner, functools.partial):
        return _attributes(owner, "func", "args", "keywords")
    if isinstance(owner, CellType):
        return _attributes(owner, "cell_contents")
    if isinstance(owner, type):
        return dict(vars(owner))
    found = dict(_attributes(owner, "__dict__").get("__dict__", {}))
    if isinstance(owner, torch.Tensor):
        return found | {"grad": owner.grad if owner.is_leaf else None}
    if isinstance(owner, FunctionType):
        return found | _attributes(owner, *_DEFAULTS)
    # A lazy module changes its class at its first call.
    return found | _attributes(owner, *_slots(cast(Any, type(owner)))) | {"__class__": type(owner)}


def part_of(owner: Any, key: Any) -> Any:
    """One of its contents, or None."""
    if isinstance(owner, torch.nn.Module):
        return getattr(owner, key, None)
    if isinstance(owner, list | tuple) and isinstance(key, int):
        return owner[key] if key < len(owner) else None
    return (owner if isinstance(owner, dict) else contents_of(owner)).get(key)


def _attributes(owner: Any, *names: str) -> Contents:
    """Those that are set. None of the user's code runs."""
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(owner, name)
        except (AttributeError, ValueError):
            continue
    return found


@functools.cache
def _slots(kind: Any) -> tuple[str, ...]:
    own = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return tuple(k for each in own for k, x in each.items() if isinstance(x, MemberDescriptorType))


def fill(owner: Any, contents: Contents) -> None:
    """Makes these its contents."""
    if isinstance(owner, dict):
        owner.clear()
        for key, value in contents.items():
            owner[key] = value
    elif isinstance(owner, list | deque | set):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(contents.values())
    elif isinstance(owner, ScriptTable):
        for key in changed_keys(contents_of(owner), contents):
            owner[key] = contents[key]
    elif isinstance(owner, functools.partial):
        owner.__setstate__((*contents.values(), vars(owner)))  # type: ignore[attr-defined]
    else:
        now = contents_of(owner)
        for key in changed_keys(now, contents):
            assign(owner, key, contents.get(key, ABSENT))


ABSENT = object()


def assign(owner: Any, key: Any, value: Any) -> None:
    """Sets or deletes one entry, past any `__setattr__`, so also in a frozen dataclass."""
    if isinstance(owner, type):
        type.__delattr__(owner, key) if value is ABSENT else type.__setattr__(owner, key, value)
    elif not isinstance(owner, dict) and _is_field(owner, key):
        object.__delattr__(owner, key) if value is ABSENT else object.__setattr__(owner, key, value)
    elif value is ABSENT:
        del (owner if isinstance(owner, dict) else vars(owner))[key]
    else:
        (owner if isinstance(owner, dict) else vars(owner))[key] = value


def _is_field(owner: Any, key: str) -> bool:
    """Whether the attribute lies outside its owner's `__dict__`."""
    is_gradient = key == "grad" and isinstance(owner, torch.Tensor)
    return is_gradient or key in (
        "cell_contents",
        "__class__",
        *_DEFAULTS,
        *_slots(cast(Any, type(owner))),
    )


def changed_keys(before: Contents, after: Contents) -> list[Any]:
    return [
        key
        for key in before | after
        if (old := before.get(key, ABSENT)) is not (new := after.get(key, ABSENT))
        and not (type(old) is type(new) and type(old) in (int, float) and old == new)
    ]


def replaced(value: Any, new: Replacements) -> Any:
    """The value's replacement, or a tuple or method with the replacements inside, or the value."""
    if not isinstance(value, _IMMUTABLE):
        return new.get(id(value), value)
    before = contents_of(value)
    after = {key: replaced(part, new) for key, part in before.items()}
    if not changed_keys(before, after):
        return value
    if isinstance(value, METHODS):
        return getattr(after["__self__"], value.__name__)
    return _like(value, after)


def _like(value: Any, contents: Contents) -> Any:
    parts = contents.values()
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _with(value: Any, keys: Sequence[Any], part: Any) -> Any:
    """Nested tuples, with another part at these keys."""
    if not keys:
        return part
    contents = contents_of(value)
    return _like(value, contents | {keys[0]: _with(contents[keys[0]], keys[1:], part)})


@dataclass(eq=False)
class Holder:
    """An object that can hold tensors, and what it held when it was found."""

    owner: Any
    only: str | None = None  # the one entry that counts, if this is a global or a class's attribute
    # Whether it is part of the call. Anything else may be a log or a counter of the user's test.
    is_state: bool = False
    saved: Contents = field(init=False)

    def __post_init__(self) -> None:
        self.saved = self.read()

    @property
    def identity(self) -> tuple[int, str | None]:
        return id(self.owner), self.only

    def read(self) -> Contents:
        if self.only is None:
            return contents_of(self.owner)
        entries = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return {self.only: entries[self.only]} if self.only in entries else {}

    def write(self, contents: Contents) -> None:
        if self.only is None:
            fill(self.owner, contents)
        else:
            assign(self.owner, self.only, contents.get(self.only, ABSENT))

    def changes(self) -> Contents:
        """What it holds now in place of what it held, if that concerns the call. None is gone."""
        now = self.read()
        found = {key: now.get(key) for key in changed_keys(self.saved, now)}
        return found if found and (self.is_state or any(True for _ in tensors_under(found))) else {}

    def restore(self) -> None:
        if self.changes():
            self.write(self.saved)

    def restore_entry(self, key: Any) -> None:
        if isinstance(self.owner, list | deque | set):
            self.restore()
        elif (now := self.read()).get(key, ABSENT) is not (old := self.saved.get(key, ABSENT)):
            self.write({k: x for k, x in (now | {key: old}).items() if x is not ABSENT})

    def put(self, keys: Sequence[Any], value: Any) -> None:
        """Sets an entry, or a part of the tuple that lies there."""
        now = self.read()
        self.write(now | {keys[0]: _with(now.get(keys[0]), keys[1:], value)})

    def holds(self, tensors: Set[int]) -> bool:
        """Whether one of these, by `id`, is its owner, a key in it, or in it or its tuples."""
        return not tensors.isdisjoint(map(id, [self.owner, *self.saved, *_leaves(self.saved)]))

    def bind(self, new: Replacements) -> None:
        """Puts the replacements where the tensors were. A tensor's attributes go to its own."""
        if isinstance(self.owner, _IMMUTABLE):  # whatever holds it gets a new one
            return
        after = {new.get(id(key), key): replaced(x, new) for key, x in self.saved.items()}
        if id(self.owner) in new:
            tensor, gradient = new[id(self.owner)], after["grad"]
            if gradient is not None and id(self.saved["grad"]) not in new:  # it is no input
                fits = gradient.shape == tensor.shape
                after["grad"] = gradient.to(tensor.dtype, copy=True) if fits else None
            fill(tensor, after)
        elif any(isinstance(key, torch.Tensor) for key in after):  # as in an optimizer's state
            self.write(after)
        elif keys := changed_keys(self.saved, after):
            self.write(self.read() | {key: after[key] for key in keys})


def _leaves(contents: Contents) -> Iterator[Any]:
    for each in contents.values():
        yield from _leaves(contents_of(each)) if isinstance(each, _IMMUTABLE) else [each]


def tensors_under(value: Any) -> Iterator[Any]:
    """The tensors in a value that a call has made: in its containers and objects, at any depth."""
    todo, seen = [value], {}
    while todo:
        if isinstance(each := todo.pop(), torch.Tensor):
            yield each
        elif id(each) not in seen and is_data(each):
            seen[id(each)] = each
            todo += contents_of(each).values()


def is_data(value: Any) -> bool:
    """Whether it is a container or a plain object, and no code."""
    kind: Any = type(value)
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        return True
    has_attributes = kind.__dictoffset__ or _slots(kind)
    return bool(has_attributes) and not callable(value) and kind.__name__ != "module"
