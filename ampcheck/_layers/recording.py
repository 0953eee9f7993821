"""What a model computed, by module: from a run here, or from a mapping of names to tensors."""

import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ampcheck._errors import InputError, shortened, unknown
from ampcheck._layers.scenes import Value, leaves, mapped
from ampcheck._layers.trace import Call
from ampcheck._results import grouped
from ampcheck._results.wording import listed
from ampcheck._torch.modules import is_saved, plain_name
from ampcheck._torch.tensors import from_array, is_plain, name_of, pytree

Names = Mapping[str, str | None] | Callable[[str], str | None] | None

_INPUT = "in."
_KEY = re.compile(r"(?P<name>[^:]*?)(#(?P<number>[1-9]\d{0,8}))?(:(?P<label>.*))?", re.S)


@dataclass(frozen=True)
class Weight:
    """A parameter, or a buffer that a checkpoint would hold."""

    dtype: str
    shape: tuple[int, ...]
    checksum: int | None = None  # in a file
    tensor: Any = None  # in a model that is here

    def is_same(self, x: Any) -> bool:
        if self.tensor is None:
            return self.checksum == checksum(x)
        return bool(np.array_equal(_bytes(x), _bytes(self.tensor)))


def checksum(x: Any) -> int:
    return zlib.crc32(_bytes(x))


def _bytes(x: Any) -> Any:
    return x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def weights_of(model: Any) -> dict[str, Weight]:
    found = dict(model.named_parameters(remove_duplicate=False))
    for prefix, module in model.named_modules(remove_duplicate=False):
        buffers = module.named_buffers(prefix, recurse=False)
        found |= {name: x for name, x in buffers if is_saved(module, name.rpartition(".")[2])}
    plain = (item for item in found.items() if is_plain(item[1]))
    return {name: Weight(name_of(x.dtype), tuple(x.shape), tensor=x) for name, x in plain}


@dataclass(frozen=True)
class Recording:
    """One forward pass."""

    calls: dict[str, list[Call]]  # by module
    weights: dict[str, Weight] = field(default_factory=dict)
    # Whether it has every call of a model, of which some may be none of the reference's.
    is_whole: bool = False
    place: str = "cpu"

    @classmethod
    def of(cls, outermost: Iterable[Call], weights: dict[str, Weight], place: str) -> "Recording":
        calls = sorted((x for each in outermost for x in each.calls()), key=lambda x: x.number or 0)
        return cls(dict(grouped(calls, lambda call: call.name)), weights, True, place)

    @classmethod
    def from_flat(cls, flat: Mapping[Any, Any]) -> "Recording":
        """From outputs under keys such as `mlp`, `mlp#2`, `attention:1` and `mlp:in.x`."""
        calls: dict[tuple[str, int | None], Call] = {}
        for key, given in flat.items():
            if not isinstance(key, str) or not (parts := _KEY.fullmatch(key)):
                raise InputError(f"the key {shortened(repr(key))} is no module's name")
            name, number = parts["name"], int(parts["number"]) if parts["number"] else None
            call = calls.setdefault((name, number), Call(name, number))
            if not (found := list(leaves(_as_values(given, key), parts["label"] or ""))):
                raise InputError(f"{key!r} holds no tensor: it is a {type(given).__name__}")
            for label, value, _ in found:
                if label.startswith(_INPUT):
                    call.inputs = (call.inputs or {}) | {label.removeprefix(_INPUT): value}
                else:
                    call.outputs[label] = value
        return cls(dict(grouped(calls.values(), lambda call: call.name)))

    def flat(self) -> dict[str, Value]:
        """The inverse of `from_flat`, with the outputs first."""
        outputs, inputs = dict[str, Value](), dict[str, Value]()
        for name, calls in self.calls.items():
            for call in calls:
                head = name + f"#{call.number}" * (len(calls) > 1)
                outputs |= {f"{head}:{k}" if k else head: x for k, x in call.outputs.items()}
                inputs |= {f"{head}:{_INPUT}{k}": x for k, x in (call.inputs or {}).items()}
        return {key: x for key, x in (outputs | inputs).items() if not x.is_opaque}

    def renamed(self, names: Names, modules: Collection[str]) -> "Recording":
        """Under the names of the reference's `modules`."""
        rename = renaming(names, [*self.calls, *self.weights])
        known = {plain_name(name): name for name in reversed(list(modules))}
        calls, origins, strangers = dict[str, list[Call]](), dict[str, str](), list[str]()
        for name, each in self.calls.items():
            if (new := rename(name)) is None:
                continue
            if new not in known:
                strangers.append(new)
            elif origins.get(new):  # the model itself gives way, if it is only a wrapper
                if name:
                    raise InputError(f"`names` maps both {origins[new]!r} and {name!r} to {new!r}")
            else:
                calls[known[new]], origins[new] = each, name
        # A fused module has children of its own, but a model must share more than its root.
        is_unrelated = len(known) > 1 and not any(calls)
        if strangers and (is_unrelated or not self.is_whole):
            raise InputError(_no_such_modules(strangers, known))
        weights = {new: x for name, x in self.weights.items() if (new := rename(name))}
        return replace(self, calls=calls, weights=weights)


def _no_such_modules(strangers: list[str], known: Collection[str]) -> str:
    more = f" Nor has it {listed(map(repr, strangers[1:]), 4)}." * bool(strangers[1:])
    return (
        f"the reference has no such module: {unknown('name', strangers[0], filter(None, known))}"
        f"{more} Use `names` to map each to one of its named_modules(), or to None."
    )


def renaming(names: Names, own: Collection[str]) -> Callable[[str], str | None]:
    """A mapping's key stands for a module and all under it, and the longest one counts."""
    if callable(names):
        return lambda name: names(plain_name(name)) if name else name
    if not isinstance(names, Mapping | None):
        raise InputError(f"`names` is a mapping or a function, and not a {type(names).__name__}")
    table = {key.strip("."): new for key, new in (names or {}).items()}

    def heads(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:end]) for end in range(len(parts), -1, -1)]

    every = dict.fromkeys(head for name in own for head in heads(plain_name(name)))
    for key in table.keys() - every:
        raise InputError(f"`names` matches nothing in the model: {unknown('name', key, every)}")

    def rename(name: str) -> str | None:
        name = plain_name(name)
        if (head := next((each for each in heads(name) if each in table), None)) is None:
            return name
        new, rest = table[head], name[len(head) :].strip(".")
        return None if new is None else ".".join(filter(None, [new.strip("."), rest]))

    return rename


def _as_values(given: Any, key: str) -> Any:
    """With Values in place of tensors and of any library's arrays. None is copied."""

    def value(x: Any) -> Any:
        if not torch.is_tensor(x) and hasattr(x, "__array__"):
            try:
                x = from_array(np.asarray(x), torch.tensor)
            except TypeError:
                raise InputError(
                    f"{key!r} has the dtype {x.dtype}, which holds no numbers"
                ) from None
        return x

    def held(x: Any) -> Any:
        if isinstance(x, Value):
            return x
        return Value(x.detach().cpu()) if is_plain(x) else Value.of(x)

    return mapped(pytree.tree_map(value, given), held)
