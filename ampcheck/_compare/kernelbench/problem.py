"""A problem's model and inputs, made once and then cast to each dtype."""

import contextlib
import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from ampcheck._compare.kernelbench.meta import on_meta
from ampcheck._compare.kernelbench.source import Source, seed_all
from ampcheck._compare.reach import Reach, positional_names
from ampcheck._compare.snapshot import initialise_lazy_modules
from ampcheck._errors import InputError
from ampcheck._formats import Format
from ampcheck._torch.modes import DispatchMode, unseen_constructors
from ampcheck._torch.tensors import pytree


@dataclass(frozen=True)
class Problem:
    model: Any
    inputs: list[Any]
    # Pickled for the solution: the constructor's arguments, and the inputs without their data.
    outline: bytes
    drops_out: bool  # whether it draws random numbers in training mode, and so is in eval mode

    @classmethod
    def load(cls, source: Source, seed: int, max_elements: int, device: str) -> Self:
        names = ", ".join(dict.fromkeys(source.names()))
        hint = f"Make it smaller with --set NAME=VALUE ({names}), or raise --max-elements."
        with unseen_constructors(), _SizeLimit(max_elements, hint), torch.no_grad():
            seed_all(seed)
            found = source.run("Model", "get_init_inputs", "get_inputs")
            with source.blamed("get_init_inputs() fails"):
                seed_all(seed)
                arguments = listed_by(found, "get_init_inputs")
            with source.blamed("get_inputs() fails"):
                seed_all(seed + 1)  # or the inputs would repeat the weights
                inputs = _mapped(lambda x: x.detach().to(device), listed_by(found, "get_inputs"))
            with source.blamed("its arguments cannot be sent to the solution"):
                zeros = _mapped(lambda x: x.new_zeros(()).expand(x.shape), inputs)
                outline = pickle.dumps((arguments, zeros))
            with source.blamed("Model cannot be built"):
                seed_all(seed)
                model = found["Model"](*arguments)
                if not isinstance(model, torch.nn.Module):
                    raise InputError("Model must be a torch.nn.Module")
                model.to(device)
            with source.blamed("Model fails on get_inputs()"):
                initialise_lazy_modules(Reach(model, inputs, {}, {}))
                drops_out = draws(*_cast(model, inputs, torch.float32))
        return cls(model.eval() if drops_out else model, inputs, outline, drops_out)

    @property
    def footprint(self) -> float:
        """Its memory, as a number of elements that are judged. Each of those takes far more."""
        leaves = pytree.tree_leaves([self.inputs, self.model.state_dict()])
        return sum(int(x.numel()) for x in leaves if isinstance(x, torch.Tensor)) / 32

    def reach(self, fmt: Format) -> Reach:
        """A copy of the model and its inputs in that format."""
        model, inputs = _cast(self.model, self.inputs, getattr(torch, fmt.numpy_name))
        for x in pytree.tree_leaves(inputs):
            if isinstance(x, torch.Tensor):
                x.requires_grad_(x.is_floating_point() and x.itemsize > 1)
        return Reach(model, inputs, {}, positional_names(model))


def listed_by(found: dict[str, Any], function: str) -> list[Any]:
    if not isinstance(returned := found[function](), list | tuple):
        raise InputError(f"{function}() must return a list, not {type(returned).__name__}")
    return list(returned)


def _mapped(function: Callable[[Any], Any], inputs: list[Any]) -> list[Any]:
    """A tensor that is passed twice stays one tensor."""
    made = {id(x): function(x) for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)}
    return list(pytree.tree_map_only(torch.Tensor, lambda x: made[id(x)], inputs))


def cast_inputs(inputs: list[Any], dtype: Any, device: Any = None) -> list[Any]:
    """Copies, with every float in `dtype` but for quantised ones."""

    def cast(x: Any) -> Any:
        is_cast = x.is_floating_point() and x.itemsize > 1
        return x.to(device, dtype if is_cast else None, copy=True)

    return _mapped(cast, inputs)


def _cast(model: Any, inputs: list[Any], dtype: Any) -> tuple[Any, list[Any]]:
    return copy.deepcopy(model).to(dtype), cast_inputs(inputs, dtype)


def draws(model: Any, inputs: list[Any]) -> bool:
    """Whether a call draws random numbers."""
    generators = torch.default_generator, *torch.cuda.default_generators
    before = [each.get_state() for each in generators]
    model(*inputs)
    return not all(map(torch.equal, before, (each.get_state() for each in generators)))


class _SizeLimit(DispatchMode):
    """Refuses a tensor that is too large before it is allocated."""

    def __init__(self, elements: int, hint: str) -> None:
        super().__init__()
        self._elements, self._hint = elements, hint

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not op.is_view:
            self._require_small(_planned(op, args, kwargs))
        return self._require_small(op(*args, **kwargs))

    def _require_small(self, result: Any) -> Any:
        for x in pytree.tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.numel() > self._elements:
                raise InputError(
                    f"a tensor of shape {list(x.shape)} has {x.numel():,} elements, over "
                    f"the limit of {self._elements:,}. {self._hint}"
                )
        return result


def _planned(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result without its memory. None where its shape depends on the data."""
    with contextlib.suppress(Exception):
        return on_meta(op, args, kwargs)
    return None
