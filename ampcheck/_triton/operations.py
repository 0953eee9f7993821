"""The operations of Triton IR that only compute, each as a function of NumPy arrays."""

import functools
import importlib
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ampcheck._formats import Shape
from ampcheck._triton import Function, Uninterpretable
from ampcheck._triton.casts import (
    DType,
    float_to_integer,
    signed,
    to_float,
    to_float_toward_zero,
    to_integer,
    unsigned,
)
from ampcheck._triton.products import dot, dot_scaled
from ampcheck._triton.ttir import DTYPES, MOST_KNOWN, Operation


def _high_half(x: Any, y: Any) -> Any:
    wide = np.uint64 if x.itemsize < 8 else object
    return np.asarray(np.asarray(x, wide) * np.asarray(y, wide) >> 8 * x.itemsize, wide)


def _remainder(x: Any, y: Any) -> Any:
    """Unlike `fmod`, it rounds the quotient first, and so is far off where that is large."""
    return np.where(np.isinf(y), x, _fma(-np.trunc(x / y), y, x).astype(x.dtype))


def _extreme(choose: Function, of_bits: Function, x: Any, y: Any) -> Any:
    """-0 counts as less than 0, as on a GPU. NumPy's choice depends on the place in the array."""
    found = choose(x, y)
    if not np.count_nonzero(found == 0):
        return found
    return np.where(x == y, of_bits(unsigned(x), unsigned(y)).view(x.dtype), found)


_greater = functools.partial(_extreme, np.fmax, np.bitwise_and)
_lesser = functools.partial(_extreme, np.fmin, np.bitwise_or)

_PLAIN: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": _remainder,
    "arith.negf": np.negative,
    "arith.maxnumf": _greater,
    "arith.minnumf": _lesser,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.select": np.where,
    "math.absf": np.abs,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "tt.cat": lambda x, y: np.concatenate([x, y]),
    "tt.join": lambda x, y: np.stack([x, y], -1),
    "tt.split": lambda x: (x[..., 0], x[..., 1]),
    "tt.unsplat": lambda x: x.reshape(()),
}
# Each serves NAMEi and NAMEsi, which read their operands as signed, and NAMEui, which does not.
_ON_INTEGERS: dict[str, Function] = {
    "arith.add": np.add,
    "arith.sub": np.subtract,
    "arith.mul": np.multiply,
    "arith.div": lambda x, y: (x - np.fmod(x, y)) // y,
    "arith.rem": np.fmod,
    "arith.max": np.maximum,
    "arith.min": np.minimum,
    "arith.shl": np.left_shift,
    "arith.shr": np.right_shift,
    "tt.mulhi": lambda x, y: _high_half(x, y).astype(np.uint64),
}
_CASTS: dict[str, Callable[[Any, DType], Any]] = {
    "arith.extf": to_float,
    "arith.truncf": to_float,
    "arith.extsi": lambda x, dtype: signed(x).astype(dtype),
    "arith.extui": lambda x, dtype: unsigned(x).astype(dtype),
    "arith.trunci": to_integer,
    "arith.sitofp": lambda x, dtype: to_float(signed(x), dtype),
    "arith.uitofp": lambda x, dtype: to_float(unsigned(x), dtype),
    "arith.fptosi": float_to_integer,
    "arith.fptoui": lambda x, dtype: float_to_integer(x, np.dtype(f"u{dtype.itemsize}")),
    "arith.bitcast": lambda x, dtype: x.view(dtype),
    "tt.bitcast": lambda x, dtype: x.view(dtype),
    "tt.fp_to_fp": to_float,
}
_NAMES = {
    "tt.elementwise_inline_asm": "inline assembly (tl.inline_asm_elementwise)",
    "tt.map_elementwise": "tl.map_elementwise",
}


@functools.lru_cache(MOST_KNOWN)
def function_for(operation: Operation, flushes: bool) -> Function:
    """The operation as a function of its operands. Raises Uninterpretable.

    `flushes` is the launch's `enable_reflect_ftz`.
    """
    name, types = operation.name, operation.types
    if name in _PLAIN:
        return _PLAIN[name]
    if name == "arith.constant" and not types:  # the type of `true` and `false` is not written
        return _always("true" in operation.words, ())
    if not types or name in _NAMES:
        raise Uninterpretable(_NAMES.get(name, f"the operation {name}"))
    shape, dtype = types[-1].shape, types[-1].dtype
    if function := _ON_INTEGERS.get(re.sub("[su]?i$", "", name)):
        read = unsigned if name.endswith("ui") else signed
        if read is signed and dtype.kind != "b":
            return function
        return lambda x, y: to_integer(function(read(x), read(y)), dtype)
    if name in _CASTS:
        cast = to_float_toward_zero if operation.attribute("rounding") == "rtz" else _CASTS[name]
        return lambda x: cast(x, dtype)
    if name.startswith("math.") or name == "tt.extern_elementwise":
        symbol = operation.attribute("symbol") or name
        if known := _math_function(re.sub(r"^__nv_|^math\.", "", symbol), dtype):
            is_ftz = flushes and types[0].element == "f32" and _FLUSHING.fullmatch(symbol)
            return (lambda *xs: _flushed(known(*map(_flushed, xs)))) if is_ftz else known
        raise Uninterpretable(f"the library function {symbol}")
    match name:
        case "arith.constant" | "ub.poison":
            return _always(_constant(operation, dtype), shape)
        case "tt.make_range":
            ends = (int(operation.attribute(each)) for each in ("start", "end"))
            return _always(np.arange(*ends, dtype=dtype), shape)
        case "arith.cmpi" | "arith.cmpf":
            return _comparison(name, operation.words[0])
        case "tt.splat":
            strides = (0,) * len(shape)
            return lambda x: np.ndarray(shape, dtype, np.array(x), 0, strides)
        case "tt.broadcast":
            return lambda x: np.broadcast_to(x, shape)
        case "tt.expand_dims" | "tt.reshape":
            return lambda x: x.reshape(shape)
        case "tt.trans":
            order = order_of(operation)
            return lambda x: x.transpose(order)
        case "tt.addptr":
            size = np.int64(DTYPES[types[0].element].itemsize)
            return lambda pointer, offset: pointer + signed(offset) * size
        case "tt.clampf":
            keeps_nan = operation.attribute("propagateNan") == "all"
            most, least = (np.maximum, np.minimum) if keeps_nan else (_greater, _lesser)
            return lambda x, low, high: least(most(x, low), high)
        case "tt.gather":
            return functools.partial(gather, int(operation.attribute("axis")))
        case "tt.histogram":
            return functools.partial(histogram, shape[0])
        case "tt.dot":
            return dot(operation)
        case "tt.dot_scaled":
            return dot_scaled(operation)
    raise Uninterpretable(f"the operation {name}")


def order_of(transpose: Operation) -> list[int]:
    return [int(n) for n in re.findall(r"array<i32: (.*?)>", transpose.text)[0].split(",")]


def _constant(operation: Operation, dtype: DType) -> Any:
    found = re.match(r" +(?:dense<)?([\w.+-]+)>? :", operation.bare)
    if operation.name == "ub.poison":
        return np.zeros((), dtype)
    if not found:
        raise Uninterpretable(f"the constant {operation.text.strip()}")
    text = found[1]
    if text.startswith("0x"):
        return np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)
    if dtype.kind in "ib":
        return np.array({"true": 1, "false": 0}.get(text, text)).astype(np.int64).astype(dtype)
    return np.array(float(text)).astype(dtype)


def _always(value: Any, shape: Shape) -> Function:
    full = np.broadcast_to(value, shape)
    return lambda: full


def _comparison(name: str, predicate: str) -> Function:
    if predicate in ("ord", "uno"):
        return lambda x, y: (np.isnan(x) | np.isnan(y)) ^ (predicate == "ord")
    compare: Function = getattr(operator, predicate[-2:])
    if name == "arith.cmpi":
        read = unsigned if predicate[0] == "u" else signed
        return lambda x, y: compare(read(x), read(y))
    # An ordered comparison with NaN is false, and an unordered one is true.
    if predicate == "one":
        return lambda x, y: (x < y) | (x > y)
    if predicate[0] == "u":
        return lambda x, y: compare(x, y) | np.isnan(x) | np.isnan(y)
    return compare


def histogram(bins: int, x: Any, mask: Any = True) -> Any:
    return np.bincount(x[mask & (x >= 0) & (x < bins)], minlength=bins).astype(np.int32)


def gather(axis: int, x: Any, indices: Any) -> Any:
    """What an index outside the block gives is undefined. Here it is NaN, or the least integer."""
    inside = (indices >= 0) & (indices < x.shape[axis])
    undefined = np.iinfo(x.dtype).min if x.dtype.kind == "i" else np.nan
    found = np.take_along_axis(x, np.where(inside, indices, 0), axis)
    return np.where(inside, found, np.array(undefined).astype(x.dtype))


def _special(name: str) -> Function:
    """A function of `scipy.special`, which is slow to import, and so is imported on use."""
    return lambda *x: getattr(importlib.import_module("scipy.special"), name)(*x)


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _fma(x: Any, y: Any, z: Any) -> Any:
    return (x.astype(np.longdouble) * y + z).astype(np.float64)


def _flushed(x: Any) -> Any:
    """With zeros for what is subnormal in fp32."""
    if x.dtype.kind != "f" or np.count_nonzero(is_normal := np.abs(x) >= 2.0**-126) == x.size:
        return x
    return x * is_normal.astype(x.dtype)


def _fast_power(x: Any, y: Any) -> Any:
    """It goes through the logarithm, so a negative base gives NaN, and so does 0 to the 0."""
    return np.exp2(y * np.log2(x).astype(np.float32))


# Mathematical functions in float64, by the names of MLIR's `math` dialect and of libdevice.
# Rounded to fp32 they are as exact as can be, where a GPU's are a few ULPs off.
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
    "fast_fdividef": lambda x, y: x * _flushed(1 / y),
    "fast_powf": _fast_power,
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
    "saturate": lambda x: np.fmin(_greater(x, np.float64(0)), 1),
    "scalbn": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    "sub": np.subtract,
    "tgamma": _special("gamma"),
    "float2int_rn": np.rint,
    "float2int_rz": np.trunc,
    "float2int_rd": np.floor,
    "float2int_ru": np.ceil,
}
# Each of these compiles to an instruction with `.ftz`, which takes and gives no subnormal number.
_FLUSHING = re.compile(
    r"math\.(exp2|r?sqrt|floor|ceil)"
    r"|__nv_(fast_\w+|f\w+_rn|float2int_r.|(exp2|r?sqrt|floor|ceil|fabs|fma|saturate)f)"
)
_BITCASTS = "float_as_int float_as_uint int_as_float uint_as_float"


def _math_function(name: str, dtype: DType) -> Function | None:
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
