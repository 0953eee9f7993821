"""Choices that rounding could turn the other way: a top-k, a rounding to integers, a kink's side.

A twin records the operand of each. Its error says which are near, and exact runs then turn those.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck import _thresholds as thresholds
from ampcheck._oracle.near_ties import Order, ranks
from ampcheck._torch.tensors import is_dense

_CASTS = "to type type_as int long short char byte"


class Kind(enum.Enum):
    RANK = "topk sort argsort argmax argmin max min amax amin kthvalue median cummax cummin"
    POOL = """
        max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    """
    ROUND = f"round floor ceil trunc {_CASTS}"
    KINK = """
        relu relu_ leaky_relu leaky_relu_ prelu elu selu hardtanh hardswish hardsigmoid relu6
        threshold softshrink clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_
        abs abs_ __abs__ l1_loss maximum minimum fmax fmin gt lt ge le __gt__ __lt__ __ge__ __le__
    """


_NAMES = {
    function: (kind, name)
    for kind in Kind
    for name in kind.value.split()
    for owner in (torch, torch.Tensor, torch.nn.functional)
    if callable(function := getattr(owner, name, None))
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Operands = list[tuple[Kind, Any]]


class Choices:
    """Leaves every choice as it is."""

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        return function(*args, **kwargs)


class Recorder(Choices):
    def __init__(self) -> None:
        self.operands: Operands = []

    def has(self, *kinds: Kind) -> bool:
        return any(kind in kinds for kind, _ in self.operands)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if kind := _kind_of(function, args, kwargs):
            self.operands.append((kind, args[0].detach().clone()))
        return function(*args, **kwargs)


@dataclass
class _Choice:
    kind: Kind
    x: Any
    other: Any  # the operand in the run that was recorded, if it has the same shape
    make: Callable[[Any], Any]  # the result for another operand
    axis: int | None
    is_stable: bool
    most_tied: int = 2

    @property
    def error(self) -> Any:
        """A twin's. After a turn, shapes may differ, and then bf16's rounding stands in."""
        error = self.x * 2.0**-8 if self.other is None else self.other.double() - self.x
        return error.detach().abs().nan_to_num(0, 0, 0)

    def in_order(self, order: Order) -> Any:
        """The result with near ties broken in that order."""
        x, error = self.x.detach(), self.error
        if self.kind is Kind.ROUND:
            side = 1 if order.turn % 2 else -1
            if order.seed:
                random = torch.Generator().manual_seed(order.seed)
                side = (2 * torch.randint(2, x.shape, generator=random) - 1).to(x.device)
            is_computed = bool(error.any() and x.frac().nan_to_num(0).any())
            return self.make(self.x + x * side * thresholds.FP32_FLOOR * is_computed)
        if self.kind is Kind.POOL:
            # A window's near ties count as kinks. Its equal values lie among all the others.
            error, order = 0 * error, Order(seed=order.seed or order.turn % 97)
        scores, errors = x.numpy(force=True), error.numpy(force=True)
        found, most_tied = ranks(scores, errors, self.axis, order, self.is_stable)
        self.most_tied = most_tied if self.kind is Kind.RANK else 3
        return self.by_scores(torch.tensor(found, device=x.device))

    def by_scores(self, scores: Any) -> Any:
        return self.make(scores + _only_gradient(self.x.double()))


class _Turning(Recorder):
    """Makes the choices of some `kinds` on another operand than the true one."""

    kinds: Sequence[Kind] = (Kind.RANK, Kind.POOL, Kind.ROUND)

    def __init__(self, recorded: Operands) -> None:
        super().__init__()
        self._recorded = iter(recorded)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if not (kind := _kind_of(function, args, kwargs)):
            return function(*args, **kwargs)
        (x, *rest), name, (_, other) = args, _NAMES[function][1], next(self._recorded, (0, None))
        self.operands.append((kind, x.detach().clone() if kind is Kind.RANK else None))
        if kind not in self.kinds:
            return function(*args, **kwargs)
        choice = _Choice(
            kind,
            x,
            other if other is not None and other.shape == x.shape else None,
            lambda operand: function(operand, *rest, **kwargs),
            _axis(name, args, kwargs) if kind is Kind.RANK else None,
            bool(kwargs.get("stable")),
        )
        result = self._chosen(choice, choice.make(x.clone()))
        is_in_place = name.endswith("_") and not name.endswith("__")
        return x.copy_(result) if is_in_place or kwargs.get("inplace") else result

    def _chosen(self, choice: _Choice, result: Any) -> Any:
        raise NotImplementedError


class TieFinder(_Turning):
    """Changes nothing, and notes which near ties would change a result."""

    most_tied, changes_values, is_in_a_rounding = 1, False, False

    def _chosen(self, choice: _Choice, result: Any) -> Any:
        picks_values = choice.kind is not Kind.ROUND and torch.is_tensor(result)
        picks_values = picks_values and result.is_floating_point()
        for turn in (0, 1) if not picks_values or result.requires_grad else ():
            other = choice.in_order(Order(turn))
            # The value is the same wherever it is picked from, but its gradient goes there.
            if choice.most_tied > 1 and (picks_values or _differ(result, other)):
                self.most_tied = max(self.most_tied, choice.most_tied)
                self.changes_values |= not picks_values
                self.is_in_a_rounding |= choice.kind is Kind.ROUND
                break
        return result


class TieBreaker(_Turning):
    def __init__(self, twins: Operands, order: Order) -> None:
        super().__init__(twins)
        self._order = order

    def _chosen(self, choice: _Choice, result: Any) -> Any:
        return _with_true_values(choice.in_order(self._order), result, choice.kind)


class Follower(_Turning):
    """Has a twin rank scores as the exact run did, so that its errors are rounding alone."""

    kinds = (Kind.RANK,)

    def _chosen(self, choice: _Choice, result: Any) -> Any:
        if choice.other is None:
            return result
        return _with_true_values(choice.by_scores(choice.other), result, choice.kind)


class UndefinedCasts(Choices):
    """Casts NaN and inf to this integer. C++ leaves the result open, and devices differ in it."""

    def __init__(self, value: int) -> None:
        self._value = value

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if _kind_of(function, args, kwargs) is not Kind.ROUND:
            return result
        is_integer = not (result.is_floating_point() or result.is_complex())
        is_lost = ~args[0].isfinite().to(result.device)
        return result.masked_fill(is_lost, self._value) if is_integer else result


class Crossing(enum.Enum):
    """Which operands cross a kink."""

    AT = enum.auto()  # those that are exactly at it, and have a gradient
    NEAR = enum.auto()  # those that are near it, with neighbours going in opposite directions
    ALL_NEAR = enum.auto()  # those that are near it or near a rounding's step, in one direction


class KinkCrosser(_Turning):
    def __init__(self, twins: Operands, crossing: Crossing, side: int) -> None:
        super().__init__(twins)
        other = {Crossing.NEAR: [Kind.POOL], Crossing.ALL_NEAR: [Kind.ROUND]}.get(crossing, [])
        self.kinds = [Kind.KINK, *other]
        self._crossing, self._side = crossing, side

    def _chosen(self, choice: _Choice, result: Any) -> Any:
        x, error = choice.x, choice.error
        size = x.detach().abs().nan_to_num(0, 0, 0)
        if self._crossing is Crossing.AT:
            shift = (size * 1e-12 + 1e-100) * x.requires_grad
        else:
            shift = thresholds.NEAR_TIE * error.square().mean(-1, keepdim=True).sqrt()
            shift = shift + thresholds.FP32_FLOOR * size.mean() * error.any()
        if self._crossing is Crossing.NEAR:  # this also swaps the near ties in a pooling window
            is_odd = torch.arange(x.numel(), device=x.device).reshape(x.shape) * 40503 // 1024 % 2
            shift = shift * (2 * is_odd - 1)
        return _with_true_values(choice.make(x + self._side * shift), result, choice.kind)


def _kind_of(function: Any, args: Sequence[Any], kwargs: Any) -> Kind | None:
    if function not in _NAMES or not args or getattr(args[0], "dtype", None) not in _FLOATS:
        return None
    kind, name = _NAMES[function]
    # Under `vmap` an operand cannot be kept for another run.
    if not (is_dense(args[0]) and args[0].numel()) or kwargs.get("out") is not None:
        return None
    if name in ("to", "type", "type_as"):
        given = (getattr(each, "dtype", each) for each in (*args, *kwargs.values()))
        dtypes = (each for each in given if isinstance(each, torch.dtype))
        return kind if any(each not in (*_FLOATS, torch.bool) for each in dtypes) else None
    if kind is Kind.RANK:
        axis = kwargs.get("other", _axis(name, args, kwargs))
        # `max(x, y)` is elementwise.
        along_axis = kind if isinstance(axis, int | None) else None
        return Kind.KINK if torch.is_tensor(axis) else along_axis
    return kind


def _axis(name: str, args: Sequence[Any], kwargs: Any) -> Any:
    given = args[2:3] if name in ("topk", "kthvalue") else args[1:2]
    default = -1 if name in ("topk", "kthvalue", "sort", "argsort") else None
    return given[0] if given else kwargs.get("dim", kwargs.get("axis", default))


def _differ(result: Any, other: Any) -> bool:
    if isinstance(result, tuple):
        return not torch.equal(result[1], other[1])
    return not torch.equal(result.double().nan_to_num(), other.double().nan_to_num())


def _only_gradient(x: Any) -> Any:
    """Zeros, through which the gradient of `x` flows."""
    return (x - x.detach()).nan_to_num(0, 0, 0)


def _with_true_values(turned: Any, result: Any, kind: Kind) -> Any:
    """The other operand must change what is chosen, and no value beside that."""
    if isinstance(turned, tuple):
        parts = [_with_true_values(turned[0], result[0], kind), turned[1]]
        return type(turned)(parts)
    if kind is not Kind.ROUND and turned.is_floating_point():
        return result.detach() + _only_gradient(turned).to(result.dtype)
    return turned
