"""Refuses a tensor that is too large before it is allocated."""

import contextlib
from typing import Any

import torch

from ampcheck._errors import InputError
from ampcheck._torch.modes import DispatchMode
from ampcheck._torch.ops import schema_of
from ampcheck._torch.tensors import pytree


class SizeLimit(DispatchMode):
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
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        if "device" in schema_of(op).parameters:
            kwargs = kwargs | {"device": torch.device("meta")}
        return op(*args, **kwargs)
    return None
