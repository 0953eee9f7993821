"""Runs PyTorch code on the meta device, where tensors have shapes and no memory."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ampcheck._torch.modes import DispatchMode, unseen_constructors
from ampcheck._torch.ops import schema_of
from ampcheck._torch.tensors import pytree

Shape = tuple[int, ...]

_META = torch.device("meta")
_SMALL = 1024  # elements. Such a tensor may keep its values, since sizes may be computed from them
_MOST_OPS = 5000


class TooLong(BaseException):
    """The call has too many steps to follow. Users' code does not catch this."""


class Op(NamedTuple):
    name: str
    arguments: list[Any]  # by position, with None for a tensor
    operands: list[Shape]
    results: list[Shape]


class OnMeta(DispatchMode):
    """Puts each large result on the meta device, wherever the code asks for it."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = 0
        self.ops: list[Op] = []  # of the call, without views
        self._is_calling = False
        self._known: dict[str, Any] = {}  # a loop repeats its ops, and meta kernels are slow

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """What the code prints or warns of, it will again in a real run."""
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            unseen_constructors(),
            torch.no_grad(),
            self,
        ):
            yield

    def call(self, model: Any, inputs: list[Any]) -> None:
        model.to(_META)
        inputs = pytree.tree_map_only(torch.Tensor, _without_floats, inputs)
        self._is_calling = True
        try:
            model(*inputs)
        finally:
            self._is_calling = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, tensors_in((args, kwargs))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            result = op(*args, **kwargs)
        else:
            result = self._result(op, args, kwargs, operands)
            if self._is_calling:
                shapes = ([tuple(x.shape) for x in xs] for xs in (operands, tensors_in(result)))
                numbers = [None if isinstance(x, torch.Tensor) else x for x in args]
                self.ops.append(Op(schema_of(op).name, numbers, *shapes))
        if self._is_calling and len(self.ops) > _MOST_OPS:
            raise TooLong
        self.largest = max([self.largest, *(x.numel() for x in tensors_in(result))])
        return result

    def _result(self, op: Any, args: Any, kwargs: dict[str, Any], operands: list[Any]) -> Any:
        name, has_values = schema_of(op).name, all(map(self._may_stay, operands))
        has_values &= not any(x.is_meta for x in operands)
        if name == "_local_scalar_dense" and operands[0].is_meta:
            return torch.ones((), dtype=operands[0].dtype).item()
        is_in_place = name.endswith("_") and bool(args) and isinstance(args[0], torch.Tensor)
        if is_in_place and (has_values or len(operands) == 1):  # as when weights are initialised
            return op(*args, **kwargs) if has_values else args[0]
        try:
            planned = self._planned(op, args, kwargs)
        except Exception:
            if not (has_values and operands):
                raise
            planned = None  # its shape depends on the values
        if has_values and all(map(self._may_stay, tensors_in(planned))):
            return op(*args, **kwargs)
        return args[0] if is_in_place else planned

    def _planned(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = repr((op, pytree.tree_map_only(torch.Tensor, _layout, (args, kwargs))))
        if key not in self._known:
            self._known[key] = on_meta(op, args, kwargs)
        return pytree.tree_map_only(torch.Tensor, _like, self._known[key])

    def _may_stay(self, x: Any) -> bool:
        # Floats of both kinds would meet in ops that refuse two devices.
        return x.numel() <= _SMALL and not (self._is_calling and x.ndim and x.is_floating_point())


def on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An op's result without its memory."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(_META), (args, kwargs))
    return op(*args, **kwargs | ({"device": _META} if "device" in schema_of(op).parameters else {}))


def tensors_in(value: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def _without_floats(x: Any) -> Any:
    return x.to(_META) if x.is_floating_point() else x


def _layout(x: Any) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


def _like(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_META)
