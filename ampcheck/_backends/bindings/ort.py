"""ONNX Runtime's ops, each as a graph. Where ONNX has no such op, the graph is an exporter's."""

import math
from collections.abc import Callable
from typing import Any

from ampcheck._backends.bindings import require
from ampcheck._backends.onnx_graph import Graph, Value


def _reduce(g: Graph, kind: str, x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    axes = [] if axis is None else [g.integers(axis)]
    return g.node(kind, x, *axes, keepdims=int(keepdims))


def _count(x: Value, axis: Any) -> int:
    axes = range(len(x.shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    return math.prod(x.shape[each] for each in axes)


def _mean(g: Graph, x: Value, axis: Any, keepdims: bool) -> Value:
    require(_count(x, axis), "ONNX leaves the mean of no elements undefined")
    return _reduce(g, "ReduceMean", x, axis, keepdims)


def _var(g: Graph, x: Value, axis: Any, correction: float, keepdims: bool) -> Value:
    deviations = g.Sub(x, _mean(g, x, axis, True))
    biased = _reduce(g, "ReduceMean", g.Mul(deviations, deviations), axis, keepdims)
    count = _count(x, axis)
    scale = count / (count - correction) if count > correction else math.inf
    return g.Mul(biased, g.scalar(scale)) if correction else biased


def _not_finite(g: Graph, x: Value) -> Value:
    return g.Or(g.IsNaN(x), g.IsInf(x))


def _any(g: Graph, mask: Value) -> Value:
    return g.Greater(_reduce(g, "ReduceSum", g.Cast(mask, to=g.INT32)), g.scalar(0, "int32"))


GRAPHS: dict[str, Callable[..., Any]] = {
    "sum": lambda g, x, **attrs: _reduce(g, "ReduceSum", x, **attrs),
    "mean": _mean,
    "var": _var,
    "std": lambda g, x, **attrs: g.Sqrt(_var(g, x, **attrs)),
    "isnan": lambda g, x: g.IsNaN(x),
    "isinf": lambda g, x: g.IsInf(x),
    "isfinite": lambda g, x: g.Not(_not_finite(g, x)),
    "has_nan": lambda g, x: _any(g, g.IsNaN(x)),
    "has_inf": lambda g, x: _any(g, g.IsInf(x)),
    "all_finite": lambda g, x: g.Not(_any(g, _not_finite(g, x))),
    "index_select": lambda g, x, index, axis: g.Gather(x, index, axis=axis),
}
