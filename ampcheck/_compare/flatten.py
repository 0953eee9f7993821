"""Makes a PyTorch callable a function of named tensors: its arguments, parameters and buffers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._compare.pairing import Pair
from ampcheck._errors import InputError, unknown
from ampcheck._precision import unknown_dtype
from ampcheck._torch.autograd import as_intermediate
from ampcheck._torch.tensors import format_of_dtype, name_of, pytree

_GRAD = ".grad"


@dataclass(frozen=True)
class Arguments:
    """An example call. A tensor that is passed twice has one name."""

    tensors: dict[str, Any]  # with `NAME.grad` for a gradient that an optimizer would read
    leaves: list[Any]
    names: list[str | None]  # of each leaf. None for one that is passed as it is
    structure: Any
    computed: frozenset[str]  # the tensors that are no leaves in autograd's graph
    labels: list[str]  # of each leaf, by its place in the call

    @classmethod
    def of(cls, reference: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        paths, structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        positional, known, tensors, labels = _positional_names(reference), {}, {}, []
        for (side, key, *rest), x in paths:
            first = key.key if side.idx else positional.get(key.idx, f"arg{key.idx}")
            name = first + "".join(f".{str(each).strip('[].').strip(chr(39))}" for each in rest)
            labels.append(name)
            if not isinstance(x, torch.Tensor) or x.dtype is torch.float64 or id(x) in known:
                continue
            if x.is_complex() or (x.is_floating_point() and not format_of_dtype(x.dtype)):
                raise InputError(unknown_dtype(name, name_of(x.dtype)))
            if x.layout is not torch.strided or x.is_meta or x.is_nested:
                raise InputError(f"{name} is a sparse, nested or meta tensor. Pass a dense one.")
            known[id(x)], tensors[name] = name, x
            if x.is_leaf and x.grad is not None:
                tensors[name + _GRAD] = x.grad
        leaves = [x for _, x in paths]
        computed = frozenset(name for name, x in tensors.items() if not x.is_leaf)
        names = [known.get(id(x)) for x in leaves]
        return cls(tensors, leaves, names, structure, computed, labels)

    @property
    def not_inputs(self) -> dict[str, str]:
        """For each tensor in the call that has no values of its own in a case, why."""
        return {
            label: f"it is the same tensor as {name}" if name else "it is in float64"
            for label, name, x in zip(self.labels, self.names, self.leaves, strict=True)
            if isinstance(x, torch.Tensor) and name != label
        }

    def filled(self, given: Mapping[str, Any]) -> tuple[Any, Any]:
        """The args and kwargs, with these tensors in place of the example's."""
        own = {name: given[name] for name in self.tensors}
        for name in self.tensors:
            if name + _GRAD in own and name not in self.computed:
                own[name].grad = own[name + _GRAD]
            if name in self.computed:  # like the example, it may be changed in place
                own[name] = as_intermediate(own[name])
        leaves = (
            own[name] if name else x.clone() if isinstance(x, torch.Tensor) else x
            for name, x in zip(self.names, self.leaves, strict=True)
        )
        return pytree.tree_unflatten(leaves, self.structure)  # type: ignore[no-any-return]


def _positional_names(function: Any) -> dict[int, str]:
    with contextlib.suppress(ValueError, TypeError):  # PyTorch's own functions have no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        return {position: p.name for position, p in enumerate(named)}
    return {}


def held_by(function: Any, name: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The modules and tensors that a callable is, is bound to, closes over or names as a global."""
    if isinstance(function, torch.nn.Module | torch.Tensor):
        yield name, function
        return
    parts: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        parts = dict(enumerate((function.func, *function.args))) | function.keywords  # type: ignore[assignment]
    elif inspect.ismethod(function):
        parts = {name: function.__self__}
    elif inspect.isfunction(function) and not function.__module__.startswith("torch."):
        with contextlib.suppress(ValueError):  # a variable of the closure is not set yet
            found = inspect.getclosurevars(function)
            parts = {**found.globals, **found.nonlocals}
    elif inspect.isfunction(function):  # a wrapper, such as torch.compile's
        parts = {name: getattr(function, "__wrapped__", None)}
    for key, part in parts.items() if depth else ():
        yield from held_by(part, str(key), depth - 1)


class _Holder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Any, modules: Sequence[Any]) -> None:
        super().__init__()
        self.parts, self._function = torch.nn.ModuleList(modules), [function]

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self._function[0](*args, **kwargs)


@dataclass
class Flat:
    """A callable on example arguments. Calling it never changes the user's tensors or modules."""

    function: Callable[..., Any]
    arguments: Arguments
    state: dict[str, Any] = field(init=False)  # parameters and buffers
    loose: dict[str, Any] = field(init=False)  # the tensors that it holds outside any module

    def __post_init__(self) -> None:
        held = [*held_by(self.function), *(("module", x) for x in self.arguments.leaves)]
        modules = {id(x): (name, x) for name, x in held if isinstance(x, torch.nn.Module)}
        self._holder = _Holder(self.function, [module for _, module in modules.values()])
        self._paths, self.state = {}, {}
        labels = [name for name, _ in modules.values()]
        for path, x in [*self._holder.named_parameters(), *self._holder.named_buffers()]:
            _, number, name = path.replace("_orig_mod.", "").split(".", 2)
            name = f"{labels[int(number)]}.{name}" if len(labels) > 1 else name
            while name in self.state or name in self.arguments.tensors:
                name = f"self.{name}"
            self._paths[name], self.state[name] = path, x
        self.loose = {name: x for name, x in held_by(self.function) if isinstance(x, torch.Tensor)}

    def overwritable(self, wanted: Sequence[str], synonyms: Sequence[str] = ()) -> list[str]:
        """The inputs that `may_overwrite` names. `synonyms` are the kernel's labels."""
        known = {name: [name] for name in (*self.arguments.tensors, *self.state, "cotangents")}
        for labels in (self.arguments.labels, synonyms):
            found: dict[str, list[str]] = {}
            for label, name in zip(labels, self.arguments.names, strict=False):
                for each in (label, label.partition(".")[0]):  # also a whole list
                    found.setdefault(each, []).extend([name] if name else [])
            known = found | known
        if mistakes := [each for each in wanted if each not in known]:
            raise InputError(f"may_overwrite: {unknown('tensor argument', mistakes[0], known)}")
        return list(dict.fromkeys(name for each in wanted for name in known[each]))

    def taking(self, weights: Sequence[Pair | None]) -> Callable[..., Any]:
        """A function of the arguments' tensors and then the reference's weights, by position."""

        def call(*tensors: Any) -> Any:
            given = dict(zip(self.arguments.tensors, tensors, strict=False))
            shared = [(p, x) for p, x in zip(weights, tensors[len(given) :], strict=True) if p]
            for pair, x in shared:
                shape = self.state[pair.theirs].shape
                given[pair.theirs] = x.t().contiguous() if pair.transposed else _shaped(x, shape)
            state = {
                path: given[name] if name in given else self.state[name].detach().clone()
                for name, path in self._paths.items()
            }
            before = dict(state)
            call = self.arguments.filled(given)
            returned = torch.func.functional_call(self._holder, state, call)
            for path, x in before.items():
                if state[path] is not x:  # `self.buffer = new` is a change in place too
                    x.detach().copy_(state[path].detach())
            for pair, x in shared:
                if pair.transposed and not torch.equal(copy := given[pair.theirs].t(), x):
                    x.detach().copy_(copy.detach())
            return pytree.tree_map(_as_tensor, returned)

        return call


def _shaped(x: Any, shape: Any) -> Any:
    return x if x.shape == shape else x.reshape(shape)


def _as_tensor(leaf: Any) -> Any:
    """Numbers are outputs too. Anything else, such as a name, cannot be judged."""
    if isinstance(leaf, bool | int | float):
        return torch.tensor(leaf)
    if leaf is None or isinstance(leaf, torch.Tensor | str):
        return None if isinstance(leaf, str) else leaf
    if hasattr(leaf, "__dataclass_fields__"):
        return pytree.tree_map(_as_tensor, vars(leaf))
    raise TypeError(f"it returns a {type(leaf).__name__}, which is no tensor, tuple or dict")
