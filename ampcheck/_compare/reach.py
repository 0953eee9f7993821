"""Finds the tensors that a call can reach, and what holds each of them.

It follows arguments, containers, objects, closures, defaults and globals. Of an object that is no
argument or module, it follows only the attributes that the code names, so a test's `self` does not
bring in all that the test has.
"""

import contextlib
import enum
import functools
import inspect
import sys
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from ampcheck._compare.holders import METHODS, Holder, Replacements, part_of
from ampcheck._torch.tensors import MODULE_TABLES, ScriptTable, is_plain

_LIBRARIES = {*sys.stdlib_module_names, "torch", "triton", "numpy", "pytest", "_pytest", "ampcheck"}
_ATOMS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device, enum.Enum)
_SCALARS = (str, int, float, type(None), enum.Enum)
_MOST_SCALARS = 16  # in one container. More are data, and no options
_CONTAINERS = (dict, list, tuple, deque, set, frozenset, UserDict, UserList, ChainMap)
_WHOLE = (*_CONTAINERS, *METHODS, functools.partial, torch.nn.Module, ScriptTable)
# They are opened by code that is not read here, as a BlockMask or an optimizer is.
_OPENED = ("torch.nn.", "torch.optim.")
# Python and PyTorch use these for the code, which need not name them.
_IMPLICIT = """
    __class__ __call__ __getattr__ __getitem__ __setitem__ __iter__ __next__ __enter__ __exit__
    __wrapped__ __defaults__ __kwdefaults__ forward backward setup_context grad
"""
# Code that uses one of these can reach an attribute without naming it.
_DYNAMIC = {"getattr", "attrgetter", "vars", "__dict__", "astuple", "asdict", "tree_leaves"}
_ANY = "*"
_WRAPPERS = (property, staticmethod, classmethod)
_UNNAMED = {*MODULE_TABLES, "_orig_mod", "__self__", "cell_contents"}

Slot = tuple[Holder, Any]  # and a key in it


@dataclass(frozen=True)
class Place:
    """A way to a value: from the call itself or from a variable, by keys and attributes."""

    start: Holder
    keys: tuple[Any, ...]
    labels: tuple[str, ...] = ()  # the same in the user's words
    through: tuple[Holder, ...] = ()
    module: int | None = None  # how many of the labels lead to the outermost module on the way
    in_arguments: bool = False
    in_library: bool = False  # inside a module or another object of PyTorch's
    in_subclass: bool = False  # inside a tensor, such as a quantised weight, that must stay whole

    @property
    def is_argument(self) -> bool:
        return self.in_arguments and not (self.in_library or self.in_subclass)

    def to(self, key: Any, holder: Holder, label: str | None = None) -> "Place":
        is_table = key in MODULE_TABLES if isinstance(key, str) else False
        keys = self.keys if is_table else (*self.keys, key)
        labels = (*self.labels, label) if label else self.labels
        return replace(self, keys=keys, labels=labels, through=(*self.through, holder))

    def value(self, new: Replacements, *further: Any) -> Any:
        """What lies there now, or None."""
        first, *rest = (*self.keys, *further)
        value = self.start.read().get(first)
        for key in rest:
            value = part_of(value, new.get(id(key), key))
        return value


@dataclass(frozen=True)
class Found:
    tensor: Any
    place: Place

    @property
    def slot(self) -> Slot:
        return self.place.through[-1], self.place.keys[-1]

    @property
    def gradient_of(self) -> Any:
        """The tensor whose `.grad` it is, or None."""
        holder, key = self.slot
        return holder.owner if isinstance(holder.owner, torch.Tensor) and key == "grad" else None

    @property
    def is_learned(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter) or bool(self.tensor.requires_grad)

    @property
    def is_declared(self) -> bool:
        """Whether it is a module's parameter or buffer."""
        module, table = ([None, None] + [each.owner for each in self.place.through])[-2:]
        tables = vars(module) if isinstance(module, torch.nn.Module) else {}
        return any(tables.get(name) is table for name in MODULE_TABLES)

    @property
    def group(self) -> int:
        """The same for the tensors of one module or one container."""
        modules = (x for x in self.place.through if isinstance(x.owner, torch.nn.Module))
        return id(next(modules, self.place.through[-1]))


class Reach:
    """All that `function(*args, **kwargs)` can reach. `positional` names the `args`."""

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        positional: Mapping[int, str],
    ) -> None:
        self.call: dict[str, Any] = {
            "function": function,
            "args": list(args),
            "kwargs": dict(kwargs),
        }
        self.holders: dict[Holder, Place] = {}
        self.names = set(_IMPLICIT.split())  # that the code uses
        self.repeats: list[tuple[Place, Any]] = []  # arguments that are an earlier one again
        self._atoms: list[tuple[Place, Any, bool]] = []  # with whether it counts, named or not
        self.code: list[CodeType] = []  # of the user's functions, the nearest first
        self._found: dict[int, Found] = {}
        self._seen: dict[object, Any] = {}
        self._code: deque[tuple[Any, Place]] = deque()
        # By name, what to follow once the code is seen to use it.
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        root = Holder(self.call, is_state=True)
        self.holders[root] = start = Place(root, ())
        self.function, self.positional = function, positional
        for side in ("args", "kwargs"):
            place = replace(start.to(side, root), in_arguments=True)
            holder = self._holder(self.call[side], place)
            for key, value in holder.saved.items():
                label = key if side == "kwargs" else positional.get(key, f"arg{key}")
                self._visit(value, place.to(key, holder, label))
        self._visit(function, start.to("function", root))
        while self._code:
            self._visit(*self._code.popleft(), with_code=True)
        self.tensors: dict[str, Found] = {}
        for each in self._found.values():
            name = self.label(each.place)
            while name in self.tensors:
                name = f"self.{name}"
            self.tensors[name] = each

    def run(self) -> Any:
        """Makes the call, with whatever lies in the holders now."""
        return self.call["function"](*self.call["args"], **self.call["kwargs"])

    def again(self) -> "Reach":
        """What the call reaches now."""
        return Reach(**self.call, positional=self.positional)

    @property
    def scalars(self) -> list[tuple[Place, Any]]:
        """The numbers, flags and words that the code may read."""
        return [(at, x) for at, x, counts in self._atoms if counts or at.keys[-1] in self.names]

    def name_of(self, tensor: Any) -> str:
        return self._names[id(tensor)]

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(each.tensor): name for name, each in self.tensors.items()}

    def slot_label(self, holder: Holder, key: Any) -> str:
        label = None if holder.only else _label(key, len(holder.saved))
        return self.label(self.holders[holder].to(key, holder, label))

    def label(self, place: Place) -> str:
        """As `named_parameters()` has it, if the call has one module."""
        skipped = place.module if len(self._modules) == 1 else None
        return ".".join(place.labels[skipped:]) or "self"

    @functools.cached_property
    def _modules(self) -> set[int]:
        return {each.group for each in self._found.values() if each.place.module is not None}

    def _visit(self, first: Any, at: Place, with_code: bool = False) -> None:
        """Depth first. Code waits, so that a tensor is named after the data that it lies in."""
        todo = [(first, at)]
        while todo:
            value, place = todo.pop()
            if isinstance(value, torch.Tensor):
                self._note(value, place)
            if isinstance(value, _SCALARS) and value is first and place.through:
                self._atoms.append((place, value, True))
            if isinstance(value, _ATOMS) or id(value) in self._seen:
                continue
            if isinstance(value, (FunctionType, ModuleType, type, *_WRAPPERS)):
                if not (with_code and value is first):
                    self._code.append((value, place))
                    continue
                self._read_code(value, place)
            self._seen[id(value)] = value
            if not isinstance(value, ModuleType | type):
                todo += reversed(list(self._parts(value, place)))

    def _note(self, tensor: Any, place: Place) -> None:
        if id(tensor) in self._found and place.is_argument:
            self.repeats.append((place, tensor))
        self._found.setdefault(id(tensor), Found(tensor, place))
        for holder in place.through:
            holder.is_state = True

    def _parts(self, value: Any, place: Place) -> Iterator[tuple[Any, Place]]:
        is_tensor, is_module = isinstance(value, torch.Tensor), isinstance(value, torch.nn.Module)
        is_users = not _is_library(type(value)) or isinstance(value, SimpleNamespace)
        if is_module and place.module is None:
            place = replace(place, module=len(place.labels))
        if is_tensor and not is_plain(value):
            place = replace(place, in_subclass=True)
        elif is_module or not (is_tensor or is_users or isinstance(value, _CONTAINERS)):
            place = replace(place, in_library=True)
        holder = self._holder(value, place)
        is_opened = is_tensor or any(x.__module__.startswith(_OPENED) for x in type(value).__mro__)
        holder.is_state |= is_opened
        is_whole = is_opened or isinstance(value, _WHOLE) or (is_users and place.in_arguments)
        for position, (key, part) in enumerate(holder.saved.items()):
            if isinstance(key, torch.Tensor):
                holder.is_state = True
            is_listed = isinstance(value, _CONTAINERS) and len(holder.saved) > _MOST_SCALARS
            if isinstance(part, _ATOMS) and (
                is_listed or is_tensor or not isinstance(part, _SCALARS)
            ):
                continue
            at = place.to(key, holder, _label(key, position))
            if isinstance(part, _SCALARS):
                self._atoms.append((at, part, is_whole))
                continue
            if is_whole or key in self.names or (is_users and _ANY in self.names):
                yield part, at
            else:
                for name in (key, _ANY) if is_users else (key,):
                    self._waiting[name].append(functools.partial(self._code.append, (part, at)))
        if isinstance(value, _CONTAINERS) and is_users:
            self._code.append((type(value), place))

    def _holder(self, owner: Any, place: Place) -> Holder:
        # A module's tables of hooks are its state too, though they hold no tensors.
        is_table = isinstance(owner, dict) and isinstance(place.through[-1].owner, torch.nn.Module)
        holder = Holder(owner, is_state=place.in_arguments or is_table)
        self.holders[holder] = place
        return holder

    def _read_code(self, code: Any, place: Place) -> None:
        if isinstance(code, _WRAPPERS):
            self._code.append((code.fget if isinstance(code, property) else code.__func__, place))
        elif isinstance(code, FunctionType):
            self._read_function(code)
        else:
            owners = code.__mro__ if isinstance(code, type) else [code]
            for owner in (each for each in owners if not _is_library(each)):
                entries = owner if isinstance(owner, type) else vars(owner)
                for name in list(vars(owner)):
                    self._variable(entries, name, (owner.__name__.rpartition(".")[2], name))

    def _read_function(self, function: FunctionType) -> None:
        # `functools.wraps` gives a library's wrapper the module of the user's function.
        is_library = _is_library(function.__globals__.get("__name__"))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if id(cell) not in self._seen:
                self._seen[id(cell)], holder = cell, Holder(cell)
                if not is_library or callable(holder.saved.get("cell_contents")):
                    self._start(holder, "cell_contents", (name,))
        if not is_library:
            names = list(_names_in(function.__code__))
            self.code.append(function.__code__)
            for name in (*names, *[_ANY] * bool(_DYNAMIC.intersection(names))):
                self.names.add(name)
                for follow in self._waiting.pop(name, ()):
                    follow()
            for name in names:
                if name in function.__globals__:
                    self._variable(function.__globals__, name, (name,))

    def _variable(self, owner: Any, name: str, labels: tuple[str, ...]) -> None:
        if name not in self.names:
            self._waiting[name].append(functools.partial(self._variable, owner, name, labels))
        elif (id(owner), name) not in self._seen:
            self._seen[id(owner), name] = owner
            self._start(Holder(owner, name), name, labels)

    def _start(self, holder: Holder, key: str, labels: tuple[str, ...]) -> None:
        self.holders[holder] = Place(holder, (), labels)
        self._code.append((holder.saved.get(key), Place(holder, (key,), labels, (holder,))))


def _label(key: Any, position: int) -> str | None:
    if not isinstance(key, str):
        return str(position if isinstance(key, torch.Tensor) else key)
    return None if key in _UNNAMED else repr(key) if "." in key or not key else key


def _is_library(owner: Any) -> bool:
    """For a module, a module's name or a class: whether its code is none of the user's."""
    name = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", owner)
    return str(name).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    """Its globals and attributes, and the strings that could name one."""
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)
        elif isinstance(each, str) and each.isidentifier():
            yield each


def positional_names(function: Any) -> dict[int, str]:
    with contextlib.suppress(ValueError, TypeError):  # PyTorch's own functions have no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        return {position: p.name for position, p in enumerate(named)}
    return {}
