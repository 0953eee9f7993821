"""A scene: all that a module's call can see and change, with copies in place of its tensors."""

import contextlib
import copy
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._compare.holders import Contents, contents_of, fill, is_data
from ampcheck._oracle.pytorch.attention import MASKED
from ampcheck._torch.modes import no_dispatch_modes, no_function_modes
from ampcheck._torch.modules import attributes_of, buffers_of, is_wrapper, unwrapped
from ampcheck._torch.tensors import is_plain

STATE = "self."  # before the label of what a module holds
NEW = "new."  # before the label of an argument, as it is after the call

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Weights:
    """An attribute that lists parameters, as an LSTM has. They are too large to copy."""

    value: Any


_ATOMS = (str, int, float, type(None), torch.dtype, torch.device, torch.Size, enum.Enum, _Weights)
_LISTS = (dict, list, tuple)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """A context for our own work on tensors, which is no part of the model."""
    with no_function_modes(), no_dispatch_modes():
        yield


@dataclass(eq=False)
class Value:
    """A tensor at one moment. As long as it keeps its bits, it has the same Value."""

    data: Any  # a copy on the host
    device: Any = "cpu"
    requires_grad: bool = False
    is_opaque: bool = False  # a sparse tensor or a subclass, say. Then `data` is no copy

    @classmethod
    def of(cls, x: Any) -> "Value":
        if not is_plain(x) or x.itemsize not in _BITS:
            return cls(x, x.device, is_opaque=True)
        return cls(x.detach().to("cpu", copy=True), x.device, x.requires_grad)

    def holds(self, x: Any) -> bool:
        """Whether x has these very bits."""
        if self.is_opaque or (x.dtype, x.shape) != (self.data.dtype, self.data.shape):
            return x is self.data
        now = x.detach().cpu().resolve_neg().view(_BITS[x.itemsize]).numpy()
        return bool((now == self._bits).all())  # many times as quick as `torch.equal`

    @functools.cached_property
    def _bits(self) -> Any:
        return self.data.view(_BITS[self.data.itemsize]).numpy()

    def tensor(self) -> Any:
        """A new one, where the original was."""
        return self.data if self.is_opaque else self.data.to(self.device, copy=True)

    @functools.cached_property
    @unseen()
    def is_data(self) -> bool:
        """Whether it has floats that rounding may move. An additive mask has none."""
        return bool(self.is_opaque or (self.data.is_floating_point() and not self.is_mask))

    @functools.cached_property
    @unseen()
    def is_mask(self) -> bool:
        x = self.data
        if self.is_opaque or not x.is_floating_point() or x.itemsize < 2 or x.ndim < 2:
            return False
        first = x[(0,) * x.ndim].item() if x.numel() else 0  # it rules out nearly every tensor
        return bool((masked(first) or first == 0) and (masked(x) | (x == 0)).all())


def masked(x: Any) -> Any:
    """Where an additive mask hides a score. Models differ in the number that does it."""
    return x < MASKED


@dataclass
class Scene:
    args: list[Any]
    kwargs: dict[str, Any]
    # Of the module and those under it, by name.
    attributes: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)
    result: Any = None

    @classmethod
    def of(cls, module: Any, args: Any, kwargs: Any, result: Any = None) -> "Scene":
        found = cls(list(args), dict(kwargs), result=result)
        for prefix, each in _owners(module):
            for key, x in attributes_of(each).items():
                found.attributes[prefix + key] = x if type(x) in _ATOM_TYPES else _held(x)
            for key, x in buffers_of(each).items():
                found.buffers[prefix + key] = x
        return found

    def put_state(self, module: Any) -> None:
        """Gives the module, and those under it, these attributes and buffers and no others."""
        owners = dict(_owners(module))
        for held, now, table_of in (
            (self.attributes, attributes_of, vars),
            (self.buffers, buffers_of, buffers_of),
        ):
            for prefix, each in owners.items():
                for key in [key for key in now(each) if prefix + key not in held]:
                    del table_of(each)[key]
            for name, x in held.items():
                prefix, dot, key = name.rpartition(".")
                table_of(owners[prefix + dot])[key] = x.value if type(x) is _Weights else x

    def inputs(self, module: Any) -> Iterator[tuple[str, Any, bool]]:
        """Each tensor with its label, and whether it lies in an object, such as a cache."""
        names = _parameter_names(getattr(type(unwrapped(module)), "forward", None))
        for at, each in enumerate(self.args):
            yield from leaves(each, names[at] if at < len(names) else f"arg{at}")
        for name, each in self.kwargs.items():
            yield from leaves(each, name)
        for name, each in _holders(self.attributes | self.buffers):
            yield from leaves(each, STATE + name, True)

    def outputs(self, module: Any) -> Iterator[tuple[str, Any, bool]]:
        """The same for the result, and then for the arguments as they are now."""
        yield from leaves(self.result, "")
        yield from ((NEW + label, x, inside) for label, x, inside in self.inputs(module))


def _owners(module: Any) -> Iterator[tuple[str, Any]]:
    for name, each in module.named_modules():
        if not (isinstance(each, torch.jit.ScriptModule) or is_wrapper(each)):
            yield name + "." * bool(name), each


def _held(value: Any) -> Any:
    if _kind_of(value) in (_Kind.ATOM, _Kind.PLAIN):
        return value
    parts = value if isinstance(value, list | tuple) else [value]
    return _Weights(value) if any(isinstance(x, torch.nn.Parameter) for x in parts) else value


@functools.cache
def _parameter_names(forward: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (ValueError, TypeError):  # as for TorchScript
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class _Kind(enum.Enum):
    TENSOR = enum.auto()  # or a Value
    ATOM = enum.auto()  # it holds none
    PLAIN = enum.auto()  # an object that is just its `__dict__`
    OTHER = enum.auto()


_COPYING = ("__new__", "__copy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_KINDS: dict[type, _Kind] = {}
_ATOM_TYPES: set[type] = set()


def _kind_of(value: Any) -> _Kind:
    """Found once for each type, since each call of a module has its cache and settings walked."""
    if (own := type(value)) not in _KINDS:
        special = (*_COPYING, "__slots__")
        if isinstance(value, torch.Tensor | Value):
            _KINDS[own] = _Kind.TENSOR
        elif isinstance(value, _ATOMS) or not is_data(value):
            _KINDS[own] = _Kind.ATOM
            _ATOM_TYPES.add(own)
        elif any(vars(base).get(name) for base in own.__mro__[:-1] for name in special):
            _KINDS[own] = _Kind.OTHER
        else:
            _KINDS[own] = _Kind.PLAIN
    return _KINDS[own]


def _contents(value: Any, kind: _Kind) -> Contents:
    """Not to be changed."""
    return object.__getattribute__(value, "__dict__") if kind is _Kind.PLAIN else contents_of(value)


def _holders(contents: Contents) -> list[tuple[Any, Any]]:
    """The items that may hold a tensor. Most are known to be numbers and flags."""
    return [item for item in contents.items() if type(item[1]) not in _ATOM_TYPES]


def leaves(
    value: Any, label: str, inside: bool = False, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """The tensors or Values in it, each with its label and whether it lies in an object."""
    if (kind := _kind_of(value)) is _Kind.TENSOR:
        yield label, value, inside
    elif kind is not _Kind.ATOM and id(value) not in above:
        own, above = type(value), (*above, id(value))
        inside = inside or not (issubclass(own, _LISTS) or hasattr(own, "__dataclass_fields__"))
        for key, part in _holders(_contents(value, kind)):
            yield from leaves(part, f"{label}.{key}" if label else str(key), inside, above)


def mapped(
    value: Any, change: Callable[[Any], Any], into: Any = None, made: dict[int, Any] | None = None
) -> Any:
    """A copy, with each tensor or Value changed. The objects of `into` are used where they fit."""
    if (kind := _kind_of(value)) is _Kind.TENSOR:
        return change(value)
    if kind is _Kind.ATOM:
        return value
    made = {} if made is None else made
    if id(value) in made:
        return made[id(value)]
    is_alike = type(into) is type(value)
    is_frozen = kind is _Kind.OTHER and isinstance(value, tuple | frozenset)
    if not is_frozen:
        try:
            made[id(value)] = new = into if is_alike else _shell(value, kind)
        except Exception:  # such as a lock or an open file, which holds no tensor
            return value
        if new is value and not is_alike:  # a logger is its own copy
            return value
    old, parts = _contents(into, kind) if is_alike else {}, dict(_contents(value, kind))
    for key, x in _holders(parts):
        parts[key] = mapped(x, change, old.get(key), made)
    if is_frozen:
        items = list(parts.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if kind is _Kind.PLAIN:
        (table := _contents(new, kind)).clear()
        table.update(parts)
    else:
        fill(new, parts)
    return new


def _shell(value: Any, kind: _Kind) -> Any:
    """Another object of its type, which is yet to be filled."""
    return object.__new__(type(value)) if kind is _Kind.PLAIN else copy.copy(value)
