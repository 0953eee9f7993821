"""The two models' weights: that they are the same, and which stands for which."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._errors import InputError
from ampcheck._layers.recording import Weight, weights_of
from ampcheck._results.wording import listed
from ampcheck._torch.modules import buffers_of, parameters_of, plain_name
from ampcheck._torch.tensors import format_of_dtype


@contextlib.contextmanager
def with_weights_like(reference: Any, theirs: Mapping[str, Weight], dtype: Any) -> Iterator[None]:
    """A context in which the reference's weights have the model's dtypes, or else `dtype`.

    It raises if a parameter then differs. A buffer may: a wrong table is a fault like any other.
    """
    made: dict[int, Any] = {}
    differing = []
    with contextlib.ExitStack() as stack:
        for name, own in weights_of(reference).items():
            x, other = own.tensor, theirs.get(plain_name(name))
            wanted = getattr(torch, other.dtype, None) if other else dtype
            if _may_cast(x.dtype, wanted):
                new = made[id(x)] = made[id(x)] if id(x) in made else _cast(x, wanted, other)
                owner, _, key = name.rpartition(".")
                table_of = parameters_of if isinstance(x, torch.nn.Parameter) else buffers_of
                table = table_of(reference.get_submodule(owner))
                stack.callback(table.__setitem__, key, table[key])
                table[key] = x = new
            is_alike = other and (x.dtype, x.shape) == (wanted, other.shape)
            if other and is_alike and isinstance(x, torch.nn.Parameter) and not other.is_same(x):
                differing.append(name)
        if differing:
            raise InputError(
                f"the weights differ between the two models: {listed(differing, 5)}. Load both "
                "from one checkpoint. If one is stored in another form on purpose, leave it out "
                f"with names={{{differing[0]!r}: None}}."
            )
        yield


def _may_cast(own: Any, wanted: Any) -> bool:
    """A quantised weight is another weight, and no cast of the reference's."""
    usual = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    return own != wanted and own in usual and wanted in usual[1:]


def _cast(x: Any, dtype: Any, other: Weight | None) -> Any:
    new = x.detach().to(dtype)
    if not isinstance(x, torch.nn.Parameter):
        return new
    if other and other.tensor is not None and other.tensor.device == x.device:
        new = other.tensor.detach() if other.is_same(new) else new  # which needs no memory
    return torch.nn.Parameter(new, x.requires_grad)


@dataclass(frozen=True)
class Counterpart:
    """The model's parameter that holds one of the reference's."""

    parameter: Any
    part: Callable[[Any], Any] = lambda x: x  # from its gradient, that of the reference's


def counterparts(
    ours: Mapping[str, Any], named: Mapping[str, Weight], theirs: Collection[Any]
) -> dict[str, Counterpart | None]:
    """By name, or else by value among `theirs`: as it is, transposed, or packed with others."""
    found: dict[str, Counterpart | None] = dict.fromkeys(ours)
    for name, x in ours.items():
        other = named.get(plain_name(name))
        if other and (x.dtype, x.shape) == (other.tensor.dtype, other.shape):
            found[name] = Counterpart(other.tensor)
    taken = {(id(each.parameter), False, 0) for each in found.values() if each}
    for name, x in ours.items():
        for other, turned, start in _places(x, () if found[name] else theirs):
            if (key := (id(other), turned, start)) not in taken:
                taken.add(key)
                found[name] = Counterpart(other, _part(turned, start, len(x)))
                break
    return found


def _part(turned: bool, start: int, length: int) -> Callable[[Any], Any]:
    return lambda x: (x.t() if turned else x)[start : start + length]


def _places(x: Any, others: Collection[Any]) -> Iterator[tuple[Any, bool, int]]:
    """Each tensor that holds x, whether it is transposed, and the row at which x starts."""
    for other in others if x.ndim and x.numel() and format_of_dtype(x.dtype) else ():
        for turned in (False, True)[: 1 + (other.ndim == 2)]:
            rows = other.detach().t() if turned else other.detach()
            if (rows.dtype, rows.ndim, rows.shape[1:]) == (x.dtype, x.ndim, x.shape[1:]):
                own = x.detach().to(rows.device)
                starts = (rows == own[0]).reshape(len(rows), -1).all(1).nonzero().ravel().tolist()
                fitting = (n for n in starts if torch.equal(rows[n : n + len(own)], own))
                yield from ((other, turned, start) for start in fitting)
