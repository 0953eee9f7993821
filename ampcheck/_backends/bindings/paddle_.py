"""Paddle's ops."""

from collections.abc import Callable
from typing import Any

import paddle

from ampcheck._backends.bindings import require


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, keepdims, **rest: function(x, axis=axis, keepdim=keepdims, **rest)


def _std(x: Any, axis: Any, correction: float, keepdims: bool) -> Any:
    require(correction in (0, 1), "paddle.std has a correction of 0 or 1 only")
    return paddle.std(x, axis, bool(correction), keepdims)


OPS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(paddle.sum),
    "mean": _reduction(paddle.mean),
    "var": _reduction(paddle.var),
    "std": _std,
    "linspace": lambda start, stop, num, dtype, device: paddle.linspace(start, stop, num, dtype),
    "isnan": paddle.isnan,
    "isinf": paddle.isinf,
    "isfinite": paddle.isfinite,
    "has_nan": lambda x: paddle.isnan(x).any(),
    "has_inf": lambda x: paddle.isinf(x).any(),
    "all_finite": lambda x: paddle.isfinite(x).all(),
    "index_select": lambda x, index, axis: paddle.index_select(x, index, axis),
}
