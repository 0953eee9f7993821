"""Elementwise functions of two or three operands, which broadcast."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._formats import Array
from ampcheck._ops.registry import Mask, Tensor, TensorOrScalar, Variant, pointwise


def _binary(name: str, function: Callable[[Any, Any], Any], doc: str, **traits: Any) -> None:
    @pointwise(name=name, doc=doc, **traits)
    def formula(x: TensorOrScalar, y: TensorOrScalar) -> Tensor:
        return function(x, y)


def _element_ids(x: Any, y: Any) -> list[Array] | None:
    """Ties are between x and y at one position. With broadcasting, there are no such pairs."""
    if np.shape(x) != np.shape(y) or isinstance(x, float) or isinstance(y, float):
        return None
    return [np.arange(x.size).reshape(x.shape)] * 2


def _scaled_hypot(x: Tensor, y: Tensor) -> Tensor:
    longer, shorter = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    return longer * np.sqrt(1 + np.square(shorter / longer))


_HYPOTS = (Variant(lambda x, y: np.sqrt(x * x + y * y)), Variant(_scaled_hypot))
_FROM_LOGADDEXP = Variant(
    backward=lambda g, out, x, y: {"x": g * np.exp(x - out), "y": g * np.exp(y - out)}
)
_FROM_FMOD = Variant(
    backward=lambda g, out, x, y: {
        "x": g,
        "y": g * (x * np.sign(y) < 0) * (out != 0) - g * np.trunc(x / y),
    }
)
_QUOTIENT_RULE = Variant(backward=lambda g, out, x, y: {"x": g / y, "y": -g * (1 / (y * y)) * x})

_binary("add", np.add, "x + y.")
_binary("subtract", np.subtract, "x - y.")
_binary("multiply", np.multiply, "x · y.")
_binary("divide", np.divide, "x / y.", variants=(_QUOTIENT_RULE,))
_binary(
    "floor_divide",
    np.floor_divide,
    "floor(x / y).\nIts gradient would be all zeros.",
    variants=(Variant(lambda x, y: np.floor(x / y)),),
    differentiable=False,
    defines_nan=False,
)
_binary("remainder", np.remainder, "x mod y, with the sign of y.", variants=(_FROM_FMOD,))
_POW_NOTE = "For a negative base and an exponent beyond 2²⁴, the gradient is not judged."
_binary("pow", np.power, f"x to the power y.\n{_POW_NOTE}")
_binary("maximum", np.maximum, "The larger; NaN wins.", tie_groups=_element_ids)
_binary("minimum", np.minimum, "The smaller; NaN wins.", tie_groups=_element_ids)
_binary("fmax", np.fmax, "The larger; NaN loses.", tie_groups=_element_ids)
_binary("fmin", np.fmin, "The smaller; NaN loses.", tie_groups=_element_ids)
_binary("atan2", np.arctan2, "The angle of the point (y, x).")
_binary("hypot", np.hypot, "sqrt(x² + y²).", variants=_HYPOTS)
_binary("logaddexp", np.logaddexp, "log(exp(x) + exp(y)).", variants=(_FROM_LOGADDEXP,))

_binary("equal", np.equal, "x == y.", differentiable=False)
_binary("not_equal", np.not_equal, "x != y.", differentiable=False)
_binary("less", np.less, "x < y.", differentiable=False)
_binary("less_equal", np.less_equal, "x <= y.", differentiable=False)
_binary("greater", np.greater, "x > y.", differentiable=False)
_binary("greater_equal", np.greater_equal, "x >= y.", differentiable=False)


@pointwise(differentiable=False)
def isclose(x: Tensor, y: Tensor, *, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    """|x - y| <= atol + rtol · |y|."""
    return (np.abs(x - y) <= atol + rtol * np.abs(y)) & np.isfinite(y) | (x == y)


@pointwise(
    defines_nan=False, variants=(Variant(lambda x, y, weight: (1 - weight) * x + weight * y),)
)
def lerp(x: Tensor, y: Tensor, weight: TensorOrScalar) -> Tensor:
    """x + weight · (y - x).
    Where an operand is infinite, NaN and inf are both right."""
    is_infinite = np.isinf(x) | np.isinf(y) | np.isinf(weight)  # where the customary forms disagree
    return np.where(is_infinite, np.nan, x + weight * (y - x))


@pointwise()
def where(condition: Mask, x: TensorOrScalar, y: TensorOrScalar) -> Tensor:
    """x where the condition holds, else y."""
    return np.where(condition, x, y)
