"""Reductions over everything, as a reduction of each part and then one of the parts' results."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._ops.registry import OPS, Op, Tensor


@dataclass(frozen=True)
class Fold:
    op: Op  # for a part
    attrs: Mapping[str, Any]
    # (the parts' results along a first axis, each part's share of the elements) -> the result
    combine: Callable[..., Tensor]


def fold_of(op: Op, inputs: Mapping[str, Array], attrs: Mapping[str, Any]) -> Fold | None:
    """For an op whose result is one number. Those that choose among elements have none."""
    whole = {**attrs, "axis": None, "keepdims": False}
    if op.name in ("sum", "nansum", "dot") or attrs.get("reduction") == "sum":
        return Fold(op, whole if "axis" in attrs else attrs, lambda parts, shares: np.sum(parts))
    if op.name in ("mean", "nanmean") or attrs.get("reduction") == "mean":
        count = float(_counted(op, inputs, attrs))
        summing = {**attrs, "reduction": "sum"} if "reduction" in attrs else whole
        return Fold(
            OPS[op.name.replace("mean", "sum")],
            summing,
            lambda parts, shares: np.sum(parts) / count,
        )
    if op.name == "logsumexp" or (op.name == "vector_norm" and 0 < attrs["ord"] < math.inf):
        return Fold(op, whole, lambda parts, shares: op.formula(parts, **whole))
    if op.name in ("var", "std"):
        return Fold(Op(op.name, _moments), {}, _variance(op, inputs["x"].size, attrs["correction"]))
    return None


def _counted(op: Op, inputs: Mapping[str, Array], attrs: Mapping[str, Any]) -> int:
    """The terms of a mean."""
    if "ignore_index" in op.attrs:
        return int(np.count_nonzero(inputs["target"] != attrs.get("ignore_index")))
    x = inputs["x"]
    return x.size - (int(np.count_nonzero(np.isnan(x))) if op.name == "nanmean" else 0)


def _moments(x: Tensor) -> Tensor:
    return np.stack([np.mean(x), np.var(x)])


def _variance(op: Op, count: int, correction: float) -> Callable[..., Tensor]:
    def combine(parts: Tensor, shares: Array) -> Tensor:
        """The variance within the parts, and that between them."""
        means, variances = parts[:, 0], parts[:, 1]
        between = np.square(means - np.sum(means * shares))
        variance = np.sum((variances + between) * shares) * (count / (count - correction))
        return np.sqrt(variance) if op.name == "std" else variance

    return combine
