"""Paddle's ops."""

from collections.abc import Callable
from typing import Any

import paddle


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, keepdims, **rest: function(x, axis=axis, keepdim=keepdims, **rest)


OPS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(paddle.sum),
    "mean": _reduction(paddle.mean),
    "var": _reduction(paddle.var),
    "std": _reduction(paddle.std),
    "linspace": lambda start, stop, num, dtype, device: paddle.linspace(start, stop, num, dtype),
    "isnan": paddle.isnan,
    "isinf": paddle.isinf,
    "isfinite": paddle.isfinite,
    "has_nan": lambda x: paddle.isnan(x).any(),
    "has_inf": lambda x: paddle.isinf(x).any(),
    "all_finite": lambda x: paddle.isfinite(x).all(),
    "index_select": lambda x, index, axis: paddle.index_select(x, index, axis),
}
