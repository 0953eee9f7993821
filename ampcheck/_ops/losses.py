"""Loss functions. `reduction` is `"mean"`, `"sum"` or `"none"`."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import Shape
from ampcheck._ops import special
from ampcheck._ops.cuts import by_element, fixed
from ampcheck._ops.normalisation import log_softmax
from ampcheck._ops.registry import Attrs, Fold, Index, Inputs, Op, Tensor, Variant, op
from ampcheck._ops.shapes import Operand, require_index, require_rank, require_shape

Reduction = Literal["mean", "sum", "none"]


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return losses
    return np.mean(losses) if reduction == "mean" else losses.sum()


def _fold_loss(count: Callable[..., Any], op: Op, inputs: Inputs, attrs: Attrs) -> Fold | None:
    """Each block gives its sum. A mean divides their total by the `count` of its terms."""
    if attrs["reduction"] != "mean":
        return Fold(op, attrs) if attrs["reduction"] == "sum" else None
    terms = float(count(**inputs, **attrs))
    return Fold(op, {**attrs, "reduction": "sum"}, lambda parts, shares: np.sum(parts) / terms)


def _pair_shape(x: Operand, target: Operand, reduction: Reduction, **_: Any) -> Shape:
    require_shape(target, x.shape)
    return x.shape if reduction == "none" else ()


def _class_shape(
    x: Operand, target: Operand, reduction: Reduction, ignore_index: int | None = None
) -> Shape:
    require_rank(x, 2)
    require(x.shape[1], x.name, f"{x.name} must have at least one class")
    require_shape(target, x.shape[:1])
    if classes := [each for each in target.span or () if each != ignore_index]:
        require(min(classes) >= 0, target.name, "a class cannot be negative")
        require_index(Operand(target.name, target.shape, (min(classes), max(classes))), x.shape[1])
    return target.shape if reduction == "none" else ()


_fold_pairs = functools.partial(_fold_loss, lambda x, **_: x.size)
_fold_classes = functools.partial(
    _fold_loss, lambda target, ignore_index=None, **_: np.sum(target != ignore_index)
)
_pair_loss = functools.partial(op, _pair_shape, cut=by_element, fold=_fold_pairs)
_class_loss = functools.partial(
    op, _class_shape, cut=fixed(x=(0,), target=(0,)), fold=_fold_classes, optional=("ignore_index",)
)


@_class_loss(defines_nan=False)
def nll_loss(
    x: Tensor, target: Index, *, reduction: Reduction = "mean", ignore_index: int | None = None
) -> Tensor:
    """-x at the target class; x is [batch, classes]. Rows of class `ignore_index` do not count."""
    counted = target != ignore_index
    losses = -x[np.arange(len(x)), np.where(counted, target, 0)]
    if reduction == "none":
        return np.where(counted, losses, 0.0)
    return _reduce(losses[np.flatnonzero(counted)], reduction)


def _from_log_softmax(
    g: Tensor, out: Tensor, x: Tensor, target: Index, reduction: Reduction, **optional: int
) -> Tensor:
    counted = target != optional.get("ignore_index")
    each = np.reshape(g / int(counted.sum()) if reduction == "mean" else g, (-1, 1))
    each = np.where(counted[:, None], each, 0.0)
    return np.exp(log_softmax(x)) * each - (np.arange(x.shape[1]) == target[:, None]) * each


@_class_loss(defines_nan=False, variants=(Variant(backward=_from_log_softmax),))
def cross_entropy(
    x: Tensor, target: Index, *, reduction: Reduction = "mean", ignore_index: int | None = None
) -> Tensor:
    """-log_softmax(x) at the target class; x is [batch, classes].
    Rows of class `ignore_index` do not count. The mean of no rows may be NaN or 0,
    but its gradient is 0."""
    return nll_loss(log_softmax(x), target, reduction=reduction, ignore_index=ignore_index)


def _scale_first(slopes: Callable[..., tuple[Tensor, Tensor]]) -> tuple[Variant]:
    """The customary backward scales the slopes by 1/n before it applies the cotangent."""

    def backward(g: Tensor, _: Tensor, x: Tensor, reduction: Reduction, **rest: Any) -> Any:
        share = 1 / max(x.size, 1) if reduction == "mean" else 1.0
        return tuple(each * share * g for each in slopes(x, **rest))

    return (Variant(backward=backward),)


def _plus_minus(slope: Tensor) -> tuple[Tensor, Tensor]:
    return slope, -slope


@_pair_loss(
    defines_nan=False, variants=_scale_first(lambda x, target: (special.expit(x) - target, -x))
)
def bce_with_logits(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """Binary cross-entropy of sigmoid(x).
    Where an infinite operand makes the formula NaN, the limit is right too."""
    losses = (1 - target) * x + np.logaddexp(0.0, -x)
    return _reduce(np.where(np.isinf(x), np.nan, losses), reduction)  # forms disagree at inf


@_pair_loss(variants=_scale_first(lambda x, target: _plus_minus(2 * (x - target))))
def mse_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """(x - target)²."""
    return _reduce(np.square(x - target), reduction)


@_pair_loss(
    defines_nan=False,
    variants=_scale_first(lambda x, target, delta: _plus_minus(np.clip(x - target, -delta, delta))),
)
def huber_loss(
    x: Tensor, target: Tensor, *, delta: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """Quadratic within delta of the target, linear beyond."""
    gap = np.abs(x - target)
    return _reduce(np.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction)


@_pair_loss(defines_nan=False)
def kl_div(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """target · (log(target) - x), for log-probabilities x. `mean` is over all elements."""
    losses = target * np.log(np.where(target == 0, 1.0, target)) - target * x
    # At a target of 0 the value is its limit, 0, and the slope is infinite, as that of sqrt is.
    return _reduce(losses - np.sqrt(np.where(target == 0, target, 0.0)), reduction)
