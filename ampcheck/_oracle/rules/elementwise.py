"""NumPy's elementwise primitives. In a pullback, g is the cotangent and y the result."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape
from ampcheck._oracle.arithmetic import Rounds
from ampcheck._oracle.primitive import Errors, Primitive, additive, bilinear, by_probing
from ampcheck._oracle.traced import HANDLERS, Traced, apply, as_traced, call, concrete, handles
from ampcheck._oracle.values import Provenance, Value

LN2, LN10 = math.log(2), math.log(10)
NOT_NEGATIVE, UNIT = (0.0, math.inf), (-1.0, 1.0)


def define(name: str, *pullbacks: Callable[..., Any] | None, **traits: Any) -> None:
    traits.setdefault("compute", lambda xp, *operands: getattr(xp, name)(*operands))
    step = Primitive(pullbacks=pullbacks, elementwise=True, **traits)
    HANDLERS[name] = functools.partial(apply, step)


exact = functools.partial(define, roundings=0)
# Vendors document errors of a few ULPs for these, where arithmetic has half of one.
elementary = functools.partial(define, fp32_roundings=2)
# Eager frameworks build these from the others, as log2(x) is log(x) / log(2), rounding each step.
derived = functools.partial(elementary, roundings=4)

_SUBGRADIENT = Primitive(
    lambda xp, chosen, low, high: chosen,
    spread=additive,
    roundings=0,
    jumps=True,
    interval=lambda chosen, low, high: ((low + high) / 2, (high - low) / 2),
)


_ROOT = Primitive(lambda xp, y: y, spread=additive, roundings=0, may_be_cubed=True)


def subgradient(chosen: Any, low: Any, high: Any, tie: bool = False, jumps: bool = True) -> Traced:
    """A slope that `builtin` takes as `chosen`, and that is right anywhere from low to high."""
    step = dataclasses.replace(_SUBGRADIENT, shares_a_tie=tie, jumps=jumps)
    return apply(step, chosen, low, high)


def indicator(condition: Any) -> Any:
    return np.where(condition, 1.0, 0.0)


def _only_where(taken: Any, g: Any) -> Any:
    """g where taken, else 0. A NaN marks an undefined gradient, and goes to both branches."""
    undefined = np.isnan(concrete(g))
    return np.where(taken | undefined if undefined.any() else taken, g, 0.0)


def _maximum_pullback(tie: bool, g: Any, mine: Any, other: Any) -> Any:
    """The cotangent where an operand is the larger, and any part of it where they are equal."""
    wins, equal = mine > other, mine == other
    if not np.any(concrete(equal)):
        return _only_where(wins, g)
    share = subgradient(0.5 * indicator(equal), 0.0, indicator(equal), tie)
    return np.where(equal, g * share, _only_where(wins, g))


def _provenance_of(x: Traced) -> Provenance:
    """`builtin` computes on bare arrays, which record no provenance."""
    return x.node.data.provenance if isinstance(x.node.data, Value) else Provenance.NONE


def _divisor_pullback(g: Any, y: Any, a: Any, b: Any) -> Any:
    """Allows for tiled attention, which gets the sum of these terms from its rounded output."""
    is_shared = b.size < y.size and Provenance.SUM in _provenance_of(b)
    if is_shared and g.arithmetic.rounds is not Rounds.NOWHERE:
        if Provenance.ROUNDED in _provenance_of(y):  # the quotient is that output
            y = call("rounded", y)
        elif Provenance.PRODUCT in _provenance_of(g):  # a product lies between them
            g = _with_another_rounding(g, b.shape)
    return -g * (y / b)


def _with_another_rounding(g: Any, shared: Shape) -> Any:
    """Adds an independent rounding error to g, as large as that of the row's typical value."""
    values, padded = concrete(g), (1,) * (g.ndim - len(shared)) + shared
    along = tuple(axis for axis, length in enumerate(padded) if length == 1)
    usual = np.sqrt(np.mean(np.square(values), axis=along, keepdims=True))
    offset = np.copysign(1.5 * np.nan_to_num(usual, posinf=0), values).astype(np.float32)
    is_rounded = Provenance.ROUNDED in _provenance_of(g)
    return (call("rounded", g + offset) if is_rounded else g + offset) - offset


def _quotient_spread(_: Primitive, y: Array, values: Sequence[Array], errors: Errors) -> Any:
    top, bottom = (0.0 if error is None else error for error in errors)
    spread = (top + np.abs(y) * bottom) / np.maximum(np.abs(values[1]) - bottom, 0)
    return np.fmax(spread, 0)  # an exact zero stays exact over any divisor


def _exp_spread(step: Primitive, y: Array, values: Sequence[Array], errors: Errors) -> Any:
    """y · (exp(e) - 1). Its series is quicker than probing, and within 1e-7 of it up to 1/8."""
    (e,) = errors
    assert e is not None
    most = float(e.max()) if e.size else 0.0
    if not most <= 1 / 8:
        return by_probing(step, y, values, errors)
    if most <= 2**-11:
        return y * e * (1 + e / 2)
    return y * e * (1 + e * (1 / 2 + e * (1 / 6 + e * (1 / 24 + e * (1 / 120)))))


def _sine_spread(_: Primitive, y: Array, __: Sequence[Array], errors: Errors) -> Any:
    """Probing the two ends would miss a peak between them."""
    (error,) = errors
    assert error is not None
    return np.minimum(np.sqrt(1 - y * y) * error + error * error / 2, 2)


def _tan_spread(step: Primitive, y: Array, values: Sequence[Array], errors: Errors) -> Any:
    (error,) = errors
    assert error is not None
    reaches_pole = error >= np.pi / 2 - np.abs(np.arctan(y))
    return np.where(reaches_pole & (error > 0), np.inf, by_probing(step, y, values, errors))


def _modulo_spread(_: Primitive, y: Array, values: Sequence[Array], errors: Errors) -> Any:
    """A remainder that is within its error of 0 or of the divisor may be anywhere between them."""
    top, bottom = (0.0 if error is None else error for error in errors)
    divisor = np.abs(values[1])
    drift = np.fmax(top + np.ceil(np.abs(values[0]) / divisor) * bottom, 0)
    wraps = (drift > 0) & (drift >= np.minimum(np.abs(y), divisor - np.abs(y)))
    return np.where(wraps, divisor + bottom, drift)


def _floored(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy's `a // b` and `a % b`, from the exact fmod.

    CuPy's own start from floor(a / b). That is wrong if the quotient rounds up to a whole number,
    overflows or underflows, and its remainder is lost in the rounding of a large quotient.
    """
    rest = xp.fmod(a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    nearly = (a - rest) / b - wraps  # a whole number, but for rounding
    whole = xp.copysign(xp.floor(nearly) + (nearly - xp.floor(nearly) > 0.5), a / b)
    return xp.where(b == 0, a / b, whole), xp.copysign(xp.where(wraps, rest + b, rest), b)


def _as_in_numpy(name: str, xp: Any, a: Any, b: Any) -> Any:
    if xp is np or "f" not in (a.dtype.kind, b.dtype.kind):
        return getattr(xp, name)(a, b)
    return _floored(xp, a, b)[name == "remainder"]


def _power_spread(step: Primitive, y: Array, values: Sequence[Array], errors: Errors) -> Any:
    """A negative base has no value just beside a whole exponent, so probe its magnitude."""
    return by_probing(step, np.abs(y), [np.abs(values[0]), values[1]], errors)


def _where_spread(_: Primitive, __: Array, values: Sequence[Array], errors: Errors) -> Any:
    condition, yes, no = values
    doubt, yes_error, no_error = (0.0 if error is None else error for error in errors)
    taken = np.where(condition, yes_error, no_error)
    if not np.any(doubt):
        return taken
    # Where rounding could tip the condition, a kernel may take the other branch.
    either = np.abs(yes * 1.0 - no) + np.maximum(yes_error, no_error)
    return np.where(doubt, np.fmax(either, taken), taken)


def _logic_spread(step: Primitive, y: Array, values: Sequence[Array], errors: Errors) -> Any:
    """1 where flipping an uncertain operand changes the result."""
    flipped = [v if e is None else v ^ (e > 0) for v, e in zip(values, errors, strict=True)]
    trials = [[*values[:i], flipped[i], *values[i + 1 :]] for i in range(len(values))] + [flipped]
    return 1.0 * functools.reduce(np.logical_or, (step.compute(np, *t) != y for t in trials))


def _absolute_pullback(g: Any, y: Any, x: Any) -> Any:
    slope = subgradient(np.sign(x), np.where(x > 0, 1.0, -1.0), np.where(x < 0, -1.0, 1.0))
    return np.where(x > 0, g, np.where(x < 0, -g, g * slope))


def _power_base_pullback(g: Any, y: Any, x: Any, p: Any) -> Any:
    lowered = x ** (p - 1)
    if np.any(np.abs(concrete(p)) > 2**24):
        # Even in fp32, p - 1 then loses its parity, and with it the sign for a negative base.
        lowered = np.where((x < 0) & (np.abs(p) > 2**24), np.nan, lowered)
    return np.where(p == 0, 0.0, g * (p * lowered))


def _power_exponent_pullback(g: Any, y: Any, x: Any, p: Any) -> Any:
    return np.where((x == 0) & (p > 0), 0.0, g * (y * np.log(x)))


define("add", lambda g, y, a, b: g, lambda g, y, a, b: g, spread=additive, adds=True)
define("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g, spread=additive, adds=True)
define(
    "multiply",
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    spread=bilinear,
    marks=Provenance.TERM,
)
# A division is often a reciprocal and a product, so it may round twice.
define("divide", lambda g, y, a, b: g / b, _divisor_pullback, spread=_quotient_spread, roundings=2)
_modulo = functools.partial(define, spread=_modulo_spread, jumps=True)
_modulo(
    "remainder",
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g * (a // b),
    compute=functools.partial(_as_in_numpy, "remainder"),
)
_modulo("fmod", lambda g, y, a, b: g, lambda g, y, a, b: -g * np.trunc(a / b))
# It is often (x - x mod y) / y.
define(
    "floor_divide", roundings=3, jumps=True, compute=functools.partial(_as_in_numpy, "floor_divide")
)
define("square", lambda g, y, x: g * (2 * x))
define("sqrt", lambda g, y, x: g / (2 * apply(_ROOT, y)), domain=NOT_NEGATIVE)
define("as_float32", lambda g, y, x: g, spread=additive, compute=lambda xp, x: x)

elementary(
    "power", _power_base_pullback, _power_exponent_pullback, spread=_power_spread, roundings=2
)
derived("cbrt", lambda g, y, x: g / (3 * y * y))
elementary("exp", lambda g, y, x: g * y, spread=_exp_spread)
derived("exp2", lambda g, y, x: g * y * LN2)
derived("expm1", lambda g, y, x: g * (y + 1))
elementary("log", lambda g, y, x: g / x, domain=NOT_NEGATIVE)
derived("log2", lambda g, y, x: g / (x * LN2), domain=NOT_NEGATIVE)
derived("log10", lambda g, y, x: g / (x * LN10), domain=NOT_NEGATIVE)
derived("log1p", lambda g, y, x: g / (1 + x), domain=(-1.0, math.inf))
elementary("sin", lambda g, y, x: g * np.cos(x), spread=_sine_spread)
elementary("cos", lambda g, y, x: -g * np.sin(x), spread=_sine_spread)
derived("tan", lambda g, y, x: g * (1 + y * y), spread=_tan_spread)
derived("arcsin", lambda g, y, x: g / np.sqrt(1 - x * x), domain=UNIT)
derived("arccos", lambda g, y, x: -g / np.sqrt(1 - x * x), domain=UNIT)
derived("arctan", lambda g, y, x: g / (1 + x * x))
derived("sinh", lambda g, y, x: g * np.cosh(x))
derived("cosh", lambda g, y, x: g * np.sinh(x))
elementary("tanh", lambda g, y, x: g * (1 - y * y))
derived("arcsinh", lambda g, y, x: g / np.sqrt(x * x + 1))
derived("arccosh", lambda g, y, x: g / np.sqrt(x * x - 1), domain=(1.0, math.inf))
derived("arctanh", lambda g, y, x: g / (1 - x * x), domain=UNIT)
derived("hypot", lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y))
derived(
    "arctan2",
    lambda g, y, a, b: g * (b / (a * a + b * b)),
    lambda g, y, a, b: -g * (a / (a * a + b * b)),
)

exact(
    "rounded", lambda g, y, x: call("rounded", g), compute=lambda xp, x: x, marks=Provenance.ROUNDED
)
exact("negative", lambda g, y, x: -g, spread=additive)
exact("absolute", _absolute_pullback, spread=additive)
exact("copysign", lambda g, y, a, b: g * np.sign(a) * np.sign(y))
exact(
    "where",
    None,
    lambda g, y, condition, a, b: _only_where(truth(condition), g),
    lambda g, y, condition, a, b: _only_where(~truth(condition), g),
    spread=_where_spread,
    selects=True,
)
_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
for _name in ("sign", "floor", "ceil", "trunc", "rint", "signbit", *_COMPARISONS):
    exact(_name, jumps=True)
for _name in ("isnan", "isinf", "isfinite"):
    exact(_name, spread=lambda *_: 0.0)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    exact(_name, spread=_logic_spread)
    HANDLERS[_name] = functools.partial(
        lambda logic, *operands: logic(*map(truth, as_traced(*operands))), HANDLERS[_name]
    )


def truth(x: Any) -> Any:
    return x if x.dtype == bool else x != 0


@handles("exactly")
def _exactly(function: Callable[..., Any], *operands: Any) -> Any:
    return apply(Primitive(lambda xp, *x: function(*x), roundings=0), *operands).detached()


@handles("maximum")
def _maximum(a: Any, b: Any) -> Any:
    # Against a constant, equality is a kink. Between two variables it is a tie.
    tie = all(operand.node.differentiable for operand in as_traced(a, b))
    pullbacks = (
        lambda g, y, a, b: _maximum_pullback(tie, g, a, b),
        lambda g, y, a, b: _maximum_pullback(tie, g, b, a),
    )
    step = Primitive(lambda xp, a, b: xp.maximum(a, b), pullbacks, roundings=0, selects=True)
    return apply(step, a, b)


@handles("logaddexp")
def _logaddexp(a: Any, b: Any) -> Any:
    """max(a, b) + log1p(exp(-|a - b|)), whose two terms may cancel, but without the kink."""
    a, b = as_traced(a, b)
    first = concrete(a) > concrete(b)  # both orders give the same value, so there is no doubt
    larger, smaller = np.where(first, a, b), np.where(first, b, a)
    gap = np.where(np.isinf(larger) & (concrete(a) == concrete(b)), 0.0, smaller - larger)
    return larger + np.log1p(np.exp(gap))
