"""PyTorch's ops."""

from collections.abc import Callable
from typing import Any

import torch


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, keepdims, **rest: function(x, dim=axis, keepdim=keepdims, **rest)


def _from_front(index: Any, length: int) -> Any:
    """PyTorch takes no negative indices."""
    return torch.where(index < 0, index + length, index) if (index < 0).any() else index


OPS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "var": _reduction(torch.var),
    "std": _reduction(torch.std),
    "linspace": lambda start, stop, num, **where: torch.linspace(start, stop, num, **where),
    "isnan": torch.isnan,
    "isinf": torch.isinf,
    "isfinite": torch.isfinite,
    "has_nan": lambda x: torch.isnan(x).any(),
    "has_inf": lambda x: torch.isinf(x).any(),
    "all_finite": lambda x: torch.isfinite(x).all(),
    "index_select": lambda x, i, axis: torch.index_select(x, axis, _from_front(i, x.shape[axis])),
}
