"""Functions of one element. Step functions have no gradient row, since it would be all zeros."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._errors import require
from ampcheck._ops import special
from ampcheck._ops.registry import Tensor, Variant, pointwise
from ampcheck._ops.shapes import Operand


def _unary(name: str, function: Callable[[Any], Any], doc: str, **traits: Any) -> None:
    @pointwise(name=name, doc=doc, **traits)
    def formula(x: Tensor) -> Tensor:
        return function(x)


# Other ways in which libraries compute these functions, or their gradients from the saved output.
_RSQRT = Variant(backward=lambda g, out, x: -0.5 * g * out**3)
_EXPM1 = Variant(backward=lambda g, out, x: g * out + g)
_LOG2 = Variant(lambda x: np.log(x) / np.log(2))
_SINH = Variant(lambda x: (np.exp(x) - np.exp(-x)) / 2)
_COSH = Variant(lambda x: (np.exp(x) + np.exp(-x)) / 2)
_TANH = Variant(backward=lambda g, out, x: (g + g * out) * (1 - out))
_ATANH = Variant(backward=lambda g, out, x: 1 / (1 + x) * (g / (1 - x)))

_unary("abs", np.abs, "Absolute value.")
_unary("negative", np.negative, "Negation.")
_unary("square", np.square, "Square.")
_unary("sqrt", np.sqrt, "Square root.")
_unary("rsqrt", lambda x: 1 / np.sqrt(x), "Reciprocal of the square root.", variants=(_RSQRT,))
_unary("reciprocal", lambda x: 1 / x, "Reciprocal.")
_unary("exp", np.exp, "Exponential.")
_unary("exp2", np.exp2, "Power of two.")
_unary("expm1", np.expm1, "exp(x) - 1.", variants=(_EXPM1,))
_unary("log", np.log, "Natural logarithm.")
_unary("log2", np.log2, "Logarithm to base 2.", variants=(_LOG2,))
_unary("log10", np.log10, "Logarithm to base 10.")
_unary("log1p", np.log1p, "log(1 + x).")
_unary("sin", np.sin, "Sine.")
_unary("cos", np.cos, "Cosine.")
_unary("tan", np.tan, "Tangent.")
_unary("asin", np.arcsin, "Inverse sine.")
_unary("acos", np.arccos, "Inverse cosine.")
_unary("atan", np.arctan, "Inverse tangent.")
_unary("sinh", np.sinh, "Hyperbolic sine.", variants=(_SINH,))
_unary("cosh", np.cosh, "Hyperbolic cosine.", variants=(_COSH,))
_unary("tanh", np.tanh, "Hyperbolic tangent.", variants=(_TANH,))
_unary("asinh", np.arcsinh, "Inverse hyperbolic sine.")
_unary("acosh", np.arccosh, "Inverse hyperbolic cosine.")
_unary("atanh", np.arctanh, "Inverse hyperbolic tangent.", variants=(_ATANH,))
_unary("erf", lambda x: special.erf(x), "Error function.")
_unary("erfc", lambda x: special.erfc(x), "1 - erf(x).")
_unary("erfinv", lambda x: special.erfinv(x), "Inverse error function.")
_unary("logit", lambda x: np.log(x / (1 - x)), "log(x / (1 - x)).")
_unary(
    "lgamma",
    lambda x: np.where(x == -np.inf, np.nan, special.gammaln(x)),
    "log|gamma(x)|.\nAt -inf, NaN and inf are both right.",
    defines_nan=False,
)
_unary(
    "digamma",
    lambda x: np.where(x == 0, np.nan, special.psi(x)),
    "The derivative of lgamma.\nAt its poles, NaN and inf are both right.",
    defines_nan=False,
)

_unary("sign", np.sign, "-1, 0 or 1.", differentiable=False)
_unary("floor", np.floor, "Round down.", differentiable=False)
_unary("ceil", np.ceil, "Round up.", differentiable=False)
_unary("round", np.rint, "Round to the nearest integer, ties to even.", differentiable=False)
_unary("trunc", np.trunc, "Round toward zero.", differentiable=False)
_unary("isnan", np.isnan, "Which elements are NaN.", differentiable=False)
_unary("isinf", np.isinf, "Which elements are infinite.", differentiable=False)
_unary(
    "isfinite", np.isfinite, "Which elements are neither NaN nor infinite.", differentiable=False
)


@pointwise()
def nan_to_num(
    x: Tensor, *, nan: float = 0.0, posinf: float = 65504.0, neginf: float = -65504.0
) -> Tensor:
    """Replace NaN and the infinities."""
    return np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def clip_shape(x: Operand, min: float | None, max: float | None) -> tuple[int, ...]:
    require(min is not None or max is not None, "min", "give min, max or both")
    require(min is None or max is None or min <= max, "max", "max must not be below min")
    return x.shape


@pointwise(clip_shape)
def clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    """Limit to [min, max]."""
    return np.clip(x, min, max)
