"""One line per op and library: the library's own function, in 16 bits, with no upcast of ours."""

import math
import operator
from typing import Any

from ampcheck._backends import Function
from ampcheck._formats import FORMATS
from ampcheck._results import Reason
from ampcheck.backend import Unsupported

_SAME_NAME = """
    abs negative sign floor ceil round trunc square sqrt rsqrt reciprocal exp expm1 log log2 log10
    log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfinv lgamma digamma
    logit clip isnan isinf isfinite isclose where lerp trace dot matmul addmm baddbmm
"""
_FUNCTIONAL = """
    relu leaky_relu prelu elu selu silu mish softplus hardswish conv1d conv2d max_pool2d max_pool3d
    adaptive_avg_pool2d adaptive_avg_pool3d mse_loss kl_div
"""
_OF_TENSORS = "maximum minimum fmax fmin atan2 hypot logaddexp"


def torch_like(xp: Any, functional: Any, concat: Function) -> dict[str, Function]:
    """The ops that PyTorch and Paddle spell alike."""
    return {
        **same_names(xp, _SAME_NAME),
        **same_names(functional, _FUNCTIONAL),
        **same_names(xp, _OF_TENSORS, _of_tensors),
        # As operators, these take a Python scalar on either side.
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
        "has_nan": lambda x: xp.isnan(x).any(),
        "has_inf": lambda x: xp.isinf(x).any(),
        "all_finite": lambda x: xp.isfinite(x).all(),
        "layer_norm": lambda x, *affine, eps: functional.layer_norm(x, x.shape[-1:], *affine, eps),
        "rms_norm": lambda x, weight, eps: functional.rms_norm(x, x.shape[-1:], weight, eps),
        "rope": rope(concat),
        "concat": lambda x, y, axis: concat([x, y], axis),
        "tile": lambda x, repetitions: xp.tile(x, repetitions),
        "bce_with_logits": functional.binary_cross_entropy_with_logits,
    }


def same_names(module: Any, names: str, adapt: Function = lambda f: f) -> dict[str, Function]:
    return {name: adapt(getattr(module, name)) for name in names.split()}


def require(condition: object, limit: str) -> None:
    """Leaves a case out where the library's op means something else than NumPy's."""
    if not condition:
        raise Unsupported(Reason.NO_BINDING, f"ampcheck has no binding for this case: {limit}.")


def _of_tensors(function: Function) -> Function:
    def bound(x: Any, y: Any) -> Any:
        require(float not in (type(x), type(y)), "this library's op takes no Python scalar")
        return function(x, y)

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
