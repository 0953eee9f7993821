"""Mathematical functions in float64, by the names of MLIR's `math` dialect and of libdevice.

Rounded to fp32 they are as exact as can be, where a GPU's are a few ULPs off.
"""

import importlib
from typing import Any

import numpy as np

from ampcheck._triton import Function
from ampcheck._triton.casts import DType, float_to_integer, to_float, unsigned


def _special(name: str) -> Function:
    """A function of `scipy.special`, which is slow to import, and so is imported on use."""
    return lambda *x: getattr(importlib.import_module("scipy.special"), name)(*x)


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _fma(x: Any, y: Any, z: Any) -> Any:
    return (x.astype(np.longdouble) * y + z).astype(np.float64)


_AS_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isfinite isinf isnan "
    "log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc "
    "acos acosh asin asinh atan atan2 atanh pow"
)
_AS_IN_SCIPY = "erf erfc erfcinv erfcx erfinv j0 j1 y0 y1"
_IN_FLOAT64: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: _special(name) for name in _AS_IN_SCIPY.split()},
    "add": np.add,
    "cyl_bessel_i0": _special("i0"),
    "cyl_bessel_i1": _special("i1"),
    "div": np.divide,
    "exp10": lambda x: np.power(10.0, x),
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "fdivide": np.divide,
    "finite": np.isfinite,
    "fma": _fma,
    "ldexp": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    "lgamma": _special("gammaln"),
    "llrint": np.rint,
    "llround": _round_away,
    "mul": np.multiply,
    "nearbyint": np.rint,
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "powi": np.power,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rcp": np.reciprocal,
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "round": _round_away,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    "sub": np.subtract,
    "tgamma": _special("gamma"),
    "float2int_rn": np.rint,
    "float2int_rz": np.trunc,
    "float2int_rd": np.floor,
    "float2int_ru": np.ceil,
}
_BITCASTS = "float_as_int float_as_uint int_as_float uint_as_float"


def math_function(name: str, dtype: DType) -> Function | None:
    """The function of this name. None if it is not known, or does not round to nearest."""
    if name in _BITCASTS.split():
        return lambda x: x.view(dtype)
    if name in ("popc", "popcll"):
        return lambda x: np.bitwise_count(unsigned(x)).astype(dtype)
    if name in ("abs", "llabs", "absi"):
        return np.abs
    if name in ("nextafter", "nextafterf"):
        return np.nextafter
    # The type shows in a letter after the name, or before it if the rounding is named: fadd_rn.
    bare = name.removeprefix("fast_").removesuffix("_rn")
    spellings = [name, bare, *[bare[:-1]] * (bare[-1] in "fd"), *[bare[1:]] * name.endswith("_rn")]
    known = next((_IN_FLOAT64[each] for each in spellings if each in _IN_FLOAT64), None)
    rounded = float_to_integer if dtype.kind == "i" else to_float
    return known and (lambda *xs: rounded(known(*(x.astype(np.float64) for x in xs)), dtype))
