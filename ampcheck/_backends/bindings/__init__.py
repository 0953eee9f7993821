"""One line per op and library: the library's own function, in 16 bits, with no upcast of ours."""

import math
import operator
from typing import Any

from ampcheck._backends import Function
from ampcheck._formats import FORMATS
from ampcheck._results import Reason
from ampcheck.backend import Unsupported

# As operators, these take a Python scalar on either side.
OPERATORS: dict[str, Function] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def require(condition: object, limit: str) -> None:
    """Leaves a case out where the library's op means something else than NumPy's."""
    if not condition:
        raise Unsupported(Reason.NO_BINDING, f"ampcheck has no binding for this case: {limit}.")


def of_tensors(function: Function) -> Function:
    def bound(x: Any, y: Any) -> Any:
        require(float not in (type(x), type(y)), "this library's op takes no Python scalar")
        return function(x, y)

    return bound


def only_axis(x: Any, axis: Any) -> tuple[Any, int]:
    """The tensor and one axis, for a library whose op takes just one."""
    require(not isinstance(axis, tuple) or len(axis) == 1, "this library's op takes one axis")
    return (x.reshape([-1]), 0) if axis is None else (x, axis if isinstance(axis, int) else axis[0])


def over_one_axis(function: Function) -> Function:
    """Adapts function(x, axis, keepdims) to `axis=None`."""

    def bound(x: Any, axis: Any, keepdims: bool) -> Any:
        out = function(*only_axis(x, axis), keepdims)
        return out.reshape([1] * x.ndim) if axis is None and keepdims else out

    return bound


def casting(xp: Any, convert: Function = lambda x, dtype: x.astype(dtype)) -> Function:
    """`cast` for a library that has no switch for overflow, whose users clip first."""
    wide = xp.float32

    def bound(x: Any, dtype: Any, device: Any, to: Any = None, saturate: bool = False) -> Any:
        if to is None or not FORMATS[to].has_nan:
            return convert(x, dtype)
        fmt = FORMATS[to]
        require(not fmt.rounds_operands, f"this library has no cast to {to}")
        saturates = bool(convert(convert(xp.full([1], math.inf), dtype), wide).sum() <= fmt.largest)
        if saturate and not saturates:
            return convert(xp.clip(convert(x, wide), -fmt.largest, fmt.largest), dtype)
        is_moot = saturate or not (saturates and (xp.abs(convert(x, wide)) > fmt.largest).any())
        require(is_moot, f"this library's cast to {to} always saturates")
        return convert(x, dtype)

    return bound


def attention_by_position(xp: Any, attend: Function) -> Function:
    """`attention` from attend(q, k, v, mask, causal, scale), which has heads after positions."""

    def bound(q: Any, k: Any, v: Any, mask: Any = None, *, scale: Any, **attrs: Any) -> Any:
        require(not attrs.get("empty_rows"), "this library may not give zeros where no key is seen")
        group = int(q.shape[-3]) // int(k.shape[-3]) if attrs.get("grouped") else 1
        queries, keys, causal = q.shape[-2], k.shape[-2], attrs.get("causal", False)
        if causal == "bottom_right":
            mask, causal = xp.tril(xp.ones([queries, keys], "bool"), keys - queries), False
        if mask is not None:
            mask = xp.broadcast_to(mask, [*q.shape[:-1], keys]).reshape([-1, group, queries, keys])
        # Each head of k, with its group of heads of q, is one of a batch.
        rows = q.reshape([-1, group, queries, q.shape[-1]]).transpose([0, 2, 1, 3])
        shared = (each.reshape([-1, keys, 1, each.shape[-1]]) for each in (k, v))
        out = attend(rows, *shared, mask, causal, scale)
        return out.transpose([0, 2, 1, 3]).reshape([*q.shape[:-1], v.shape[-1]])

    return bound


def classifying(function: Function) -> Function:
    """Leaves the library its own default for `ignore_index`, which is no class."""

    def bound(x: Any, target: Any, reduction: str, ignore_index: int | None = None) -> Any:
        ignoring = {} if ignore_index is None else {"ignore_index": ignore_index}
        return function(x, target, reduction=reduction, **ignoring)

    return bound


def rope(concat: Function) -> Function:
    """`rope` as the expression that models use, since no framework has it as one op."""

    def bound(x: Any, cos: Any, sin: Any) -> Any:
        first, second = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        return concat([first * cos - second * sin, second * cos + first * sin], -1)

    return bound
