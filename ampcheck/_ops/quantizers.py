"""Ops that narrow a tensor: the cast, and quantisation with scales."""

import functools
from typing import Any, Literal

import numpy as np

from ampcheck._errors import require
from ampcheck._formats import FORMATS, FP32, MX_SCALE, NVFP4_SCALE, Array, Format, Shape, widen
from ampcheck._ops.registry import Attrs, DtypeName, Inputs, Tensor, op, pointwise
from ampcheck._ops.scaling import block_maxima, exactly, per_element
from ampcheck._ops.shapes import Operand
from ampcheck._rounded import rounded
from ampcheck._tensors import OUT, output_label, output_name

Block = int | tuple[int, int] | Literal["row"] | None
Recipe = Literal["amax", "floor", "ceil", "rceil", "even", "nvfp4"]

SCALES, TENSOR_SCALE = output_name("scales"), output_name("tensor_scale")
# An fp32 log2 takes what is this near a power of two for that power.
_BY_LOG2 = {"floor": 1 + 2.0**-17, "ceil": 1 - 2.0**-17, "rceil": 1 - 2.0**-17}


def _to(attrs: Attrs, tested: Format) -> dict[str, Format]:
    return {OUT: FORMATS[attrs["to"]]} if attrs.get("to") else {}


def _other_overflow(attrs: Attrs) -> tuple[Attrs, str] | None:
    other = not attrs.get("saturate")
    note = f"This is the result with saturate={other}." + " It hides an overflow." * other
    return ({**attrs, "saturate": other}, note) if attrs.get("to") else None


def _cast_shape(x: Operand, to: str | None = None, saturate: bool = False) -> Shape:
    require(to or not saturate, "saturate", "saturate needs `to`, the format whose range is meant")
    return x.shape


@pointwise(
    _cast_shape,
    told_dtype=True,
    optional=("to", "saturate"),
    out_formats=_to,
    may_saturate=lambda attrs: not (attrs.get("to") or "saturate" in attrs),
    mistaken_for=_other_overflow,
)
def cast(x: Tensor, *, to: DtypeName | None = None, saturate: bool = False) -> Tensor:
    """Round to the format `to`, or else to the dtype under test or `out_dtype`.
    With `saturate`, which needs `to`, what is past the largest value becomes that value."""
    if not (saturate and to):
        return x
    return np.clip(x, -FORMATS[to].largest, FORMATS[to].largest)


def _quantize_shape(x: Operand, to: str, block: Block = None, scale: Recipe = "amax") -> Shape:
    fmt = FORMATS[to]
    require(fmt.is_quantized and fmt.signed, "to", "to must be an fp8 or fp4 format")
    require(x.shape and all(x.shape), x.name, f"{x.name} must have axes, and elements")
    lengths = () if block in (None, "row") else np.atleast_1d(block)
    require(all(n > 0 for n in lengths), "block", "a block must have elements")
    require(len(lengths) <= len(x.shape), "block", f"a tile needs two axes of {x.name}")
    require(block or scale != "nvfp4", "scale", "nvfp4 needs a block, such as 16")
    return x.shape


def _quantize_formats(attrs: Attrs, tested: Format) -> dict[str, Format]:
    by_recipe = {"amax": {SCALES: FP32}, "nvfp4": {SCALES: NVFP4_SCALE, TENSOR_SCALE: FP32}}
    return _to(attrs, tested) | by_recipe.get(attrs.get("scale", "amax"), {SCALES: MX_SCALE})


@op(
    _quantize_shape,
    differentiable=False,
    told_dtype=True,
    optional=("block", "scale"),
    has_recipes=True,
    out_formats=_quantize_formats,
    scales=(SCALES, TENSOR_SCALE),
    given_scales=lambda kernels: functools.partial(_quantized, kernels),
)
def quantize(x: Tensor, *, to: DtypeName, block: Block = None, scale: Recipe = "amax") -> Any:
    """Values in the format `to`, and the scales that they are to be multiplied by.
    `block` is a length on the last axis, a tile `[rows, columns]`, `row`, or null for the tensor.
    `scale` is `amax` (fp32), one of MX's ways to round to a power of two, or `nvfp4`, which
    returns the tensor's scale too. See [fp8 and narrower](fp8.md#quantize)."""
    return _quantized({}, x, to=to, block=block, scale=scale)


def _quantized(
    kernels: Inputs, x: Tensor, *, to: str, block: Block = None, scale: Recipe = "amax"
) -> dict[str, Any]:
    """`kernels` has a kernel's outputs. The values are then those that suit its scales."""
    kernels = {name: widen(each) for name, each in kernels.items()}
    fmt, lengths = FORMATS[to], _lengths(x.shape, block)
    amax = exactly(lambda x: block_maxima(np.abs(x), lengths), x)
    amax, outer, found = amax if block else amax.reshape(()), 1.0, {}
    is_empty = np.asarray(amax) == 0
    # A block of zeros takes any finite scale, and one with NaN or inf any at all.
    is_free = ~np.isfinite(np.asarray(amax))
    if scale == "nvfp4":
        own = np.max(amax) / (NVFP4_SCALE.largest * fmt.largest)
        theirs = kernels.get(TENSOR_SCALE)
        found[TENSOR_SCALE], outer = _settled(own, theirs, is_empty.all(), is_free.any(), FP32)
        is_free = is_free | ~np.isfinite(np.asarray(outer))
    held, theirs = _quantize_formats({"scale": scale}, fmt)[SCALES], kernels.get(SCALES)
    if held is MX_SCALE:
        own = exactly(functools.partial(_power_of_two, fmt, scale), amax)
        if theirs is not None and theirs.shape == amax.shape:
            moved = widen(amax) * _BY_LOG2.get(scale, 1)
            is_free = is_free | (theirs == _power_of_two(fmt, scale, moved))
    else:
        own = np.minimum(amax / (fmt.largest * outer), held.largest)
    found[SCALES], inner = _settled(own, theirs, is_empty, is_free, held)

    whole = per_element(inner * outer if scale == "nvfp4" else inner, x.shape, lengths)
    quotients = exactly(np.divide, x, whole) if held is MX_SCALE else x / whole
    values = np.where(np.asarray(whole) == 0, 0.0, np.clip(quotients, -fmt.largest, fmt.largest))
    if (got := kernels.get(OUT)) is not None and got.shape == x.shape:
        is_special = ~np.isfinite(np.asarray(exactly(np.positive, x)))
        lost = is_special & np.isfinite(FP32.nearest(got * np.asarray(whole)))
        # Beside a scale of 0, NaN or inf, every finite value stands for the same.
        is_moot = ~np.isfinite(np.asarray(whole)) | ((np.asarray(whole) == 0) & np.isfinite(got))
        values = np.where(lost, np.nan, np.where(is_special | is_moot, got, values))
        if not fmt.has_nan:  # then only the scale can tell
            tells = block_maxima(lost, lengths).reshape(amax.shape)
            found[SCALES] = np.where(tells, np.nan, found[SCALES])
    further = {output_label(name): found[name] for name in (SCALES, TENSOR_SCALE) if name in found}
    return {OUT: values, **further}


def _settled(
    own: Tensor, theirs: Array | None, is_empty: Any, is_free: Any, held: Format
) -> tuple[Tensor, Tensor]:
    """The scales that a kernel should have returned, and those to divide by."""
    own = np.where(is_empty, 1.0, own)
    if held is FP32:
        # Libraries divide in the input's format. That does no harm unless it underflows there.
        binade = exactly(lambda x: np.ldexp(np.ones_like(x), np.frexp(x)[1]), own)
        stored, own = own, exactly(np.multiply, rounded(exactly(np.divide, own, binade)), binade)
    else:
        stored = exactly(lambda x: held.nearest(x).astype(x.dtype), own)
    if theirs is None or theirs.size != own.size:
        return own, stored
    theirs = theirs.reshape(own.shape)
    is_finite = np.isfinite(theirs)
    return (
        np.where(is_free | (is_empty & is_finite), theirs, own),
        np.where(is_free | (is_finite & (theirs >= 0)), theirs, stored),
    )


def _lengths(shape: Shape, block: Block) -> Shape:
    if block is None:
        return shape
    last = shape[-1:] if block == "row" else (block,) if isinstance(block, int) else block
    last = tuple(map(min, last, shape[-len(last) :]))
    return (*[1] * (len(shape) - len(last)), *last)


def _power_of_two(fmt: Format, recipe: Recipe, amax: Array) -> Array:
    """An MX scale. `floor` is the standard's, under which the largest values may be clipped."""
    wide = widen(amax)
    fraction, exponent = np.frexp(wide / fmt.largest if recipe == "rceil" else wide)
    rounds_up = {
        "floor": False,
        "ceil": fraction > 0.5,
        "rceil": fraction > 0.5,
        "even": fraction >= 1 - fmt.unit_roundoff / 2,
    }[recipe]
    exponent = exponent - 1 + rounds_up - (0 if recipe == "rceil" else fmt.max_exponent)
    scales = np.ldexp(1.0, exponent).clip(MX_SCALE.smallest, MX_SCALE.largest)
    return np.asarray(np.where(np.isfinite(wide), scales, np.nan), amax.dtype)
