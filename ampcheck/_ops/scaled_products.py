"""Matrix products of quantised operands. They are for inference, and have no gradients."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ampcheck._errors import InputError, require
from ampcheck._formats import BF16, Array, Shape, format_of, widen
from ampcheck._ops.cuts import Cut
from ampcheck._ops.registry import OPS, Attrs, Inputs, MaskOrTensor, Op, Scale, Tensor, Variant, op
from ampcheck._ops.scaling import block_length, block_shape, exactly, per_element
from ampcheck._ops.shapes import Operand, require_rank
from ampcheck._rounded import rounded
from ampcheck._tensors import OUT

_USUAL_BLOCK = 128
_SAMPLE = 32  # rows and columns, for the quantisation error


def _require_blocks(scale: Operand | None, of: str, shape: Shape) -> None:
    if scale is None or (math.prod(scale.shape) == 1 and len(scale.shape) <= 2):
        return
    fits = len(scale.shape) == 2 and all(map(block_length, shape, scale.shape))
    message = (
        f"{scale.name} {list(scale.shape)} does not cut {of} {list(shape)} into blocks. "
        "Give it the shape [], or two axes with the number of blocks along each"
    )
    require(fits, scale.name, message)


def _require_columns(scale: Operand | None, shape: Shape) -> None:
    """Libraries keep a weight as [N, K], so its [N, 1] scales easily come untransposed."""
    inner, columns = shape
    if scale and scale.shape == (columns, 1) and columns > 1:
        message = f"{scale.name} is [{columns}, 1]. For a scale per column, transpose it"
        require(inner == _USUAL_BLOCK * columns, scale.name, message)


def _product_shape(x: Operand, y: Operand, inner: int) -> Shape:
    message = f"{x.name} {list(x.shape)} and {y.name} {list(y.shape)} differ in the inner axis"
    require(x.shape[1] == inner, y.name, message)
    return x.shape[0], y.shape[1]


def _scaled_shape(x: Operand, y: Operand, x_scale: Operand, y_scale: Operand) -> Shape:
    for each, scale in ((x, x_scale), (y, y_scale)):
        require_rank(each, 2)
        _require_blocks(scale, each.name, each.shape)
    _require_columns(y_scale, y.shape)
    return _product_shape(x, y, y.shape[0])


def _cut(out: Shape, *operands: Operand | None, **_: Any) -> Cut:
    """What belongs to x goes by row, and the rest by column."""
    found: dict[str, tuple[int | None, ...]] = {}
    for each in (each for each in operands if each and len(each.shape) == 2):
        axis = int(not each.name.startswith("x"))
        found[each.name] = ((0,), (None, 1))[axis] if each.shape[axis] == out[axis] else ()
    return found


def _with_a_scale_each(name: str, inputs: Inputs, attrs: Attrs) -> tuple[Op, Inputs, Attrs] | None:
    """A block of the result needs the scales of its own rows and columns."""
    (x, y, *_), repeated = inputs.values(), {}
    for key, scales in list(inputs.items())[2:]:
        axis = int(not key.startswith("x"))
        if scales.ndim == 2 and 1 < scales.shape[axis] < (length := (x, y)[axis].shape[axis]):
            shape = (length, scales.shape[1]) if axis == 0 else (len(scales), length)
            repeated[key] = per_element(scales, shape)
    # Another op, if a row alone no longer has its scales where the case has them.
    own = dataclasses.replace(OPS[name]) if "x_scale" in repeated else OPS[name]
    return (own, {**inputs, **repeated}, attrs) if repeated else None


def _block_lengths(shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
    """Each axis that has scales, as its length and their number."""
    (rows, inner), (_, columns), *_ = shapes.values()
    scales, sizes = list(shapes.items())[2:], {True: (rows, inner), False: (inner, columns)}
    return [pair for name, n in scales for pair in zip(sizes[name[0] == "x"], n, strict=False)]


def _dequantized(x: Array, scales: Array) -> Array:
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        return _dequantized(x.T, scales.T).T
    if scales.size > 1 and not any(np.mod(x.shape, block := block_shape(x.shape, scales.shape))):
        tiles = x.reshape(len(scales), block[0], scales.shape[1], block[1])
        return (tiles * scales[:, None, :, None]).reshape(x.shape)  # the same, in one pass
    return np.asarray(x * per_element(scales, x.shape))


def _as_floats(x: Tensor) -> Tensor:
    """x as floats, since integers would wrap around."""
    return x if x.dtype.kind == "f" else x * 1.0


def _dequantized_first(x: Tensor, y: Tensor, x_scale: Tensor, y_scale: Tensor) -> Tensor:
    """As libraries do it where there are no fp8 tensor cores."""
    return (x * per_element(x_scale, x.shape)) @ (y * per_element(y_scale, y.shape))


def _scaled_error(inputs: Inputs, attrs: Attrs) -> float | None:
    x, y, x_scale, y_scale = inputs.values()
    return _expected_error(*_sampled(x, x_scale), *_sampled(y.T, y_scale.T))


@op(
    _scaled_shape,
    cut=_cut,
    cut_as=lambda inputs, attrs: _with_a_scale_each("scaled_matmul", inputs, attrs),
    blocks=_block_lengths,
    variants=(Variant(_dequantized_first),),
    differentiable=False,
    defines_nan=False,
    told_dtype=True,
    has_recipes=True,
    out_formats=lambda attrs, tested: {OUT: BF16} if tested.is_quantized else {},
    quantization_error=_scaled_error,
)
def scaled_matmul(x: MaskOrTensor, y: MaskOrTensor, x_scale: Scale, y_scale: Scale) -> Tensor:
    """(x · x_scale) @ (y · y_scale), for x of [M, K] and y of [K, N], in floats or int8.
    A scale's shape is `[]`, or the number of blocks along each axis. The result is in `out_dtype`,
    by default bf16 for fp8 and fp4. See [fp8 and narrower](fp8.md#scaled-products)."""
    x, y = _as_floats(x), _as_floats(y)
    if x_scale.shape[1:] in ((), (1,)) and y_scale.shape[:1] in ((), (1,)):
        shape = len(x), y.shape[1]
        return (x @ y) * per_element(x_scale, shape) * per_element(y_scale, shape)
    # A kernel scales each block's sum. The budget of the whole sum covers those few roundings.
    return exactly(_dequantized, x, x_scale) @ exactly(_dequantized, y, y_scale)


def _weight_only_shape(
    x: Operand, weight: Operand, *groups: Operand | None, bits: int = 8, **_: Any
) -> Shape:
    require_rank(x, 2)
    require_rank(weight, 2)
    low, high = weight.span or (0, 0)
    require(-128 <= low <= high < 256, weight.name, "weight must hold bytes, as int8 or uint8")
    shape = weight.shape[0] * 8 // bits, weight.shape[1]
    for each in groups:
        _require_blocks(each, "the weights", shape)
        _require_columns(each, shape)
    return _product_shape(x, weight, shape[0])


def unpacked(weight: Array, bits: int) -> Array:
    """The weights, one to an element. The low half of a byte is the even row."""
    if bits == 8:
        return weight
    if weight.dtype.kind not in "iu":
        raise InputError("with bits=4, weight must be int8 or uint8")
    halves = np.stack([weight & 15, weight >> 4 & 15], axis=1)
    return halves.reshape(2 * len(weight), weight.shape[1])


def _weight_only_error(inputs: Inputs, attrs: Attrs) -> float | None:
    x, at = inputs["x"], _spread(inputs["weight"].shape[1])
    given = {name: widen(each) for name, each in inputs.items() if name not in ("x", "weight")}
    shape = x.shape[1], inputs["weight"].shape[1]
    own = {name: _of_rows(each.T, shape[::-1], at).T for name, each in given.items()}
    codes = inputs["weight"][:, at]
    weights = _weights(widen(codes) if format_of(codes) else codes, bits=attrs["bits"], **own)
    rows = widen(x[_spread(len(x))])
    return _expected_error(rows, np.zeros(rows.shape), weights.T, (_gaps(codes) * own["scales"]).T)


def _weights(
    weight: Array, scales: Tensor, zeros: Tensor = None, offsets: Tensor = None, *, bits: int
) -> Tensor:
    codes = _as_floats(unpacked(weight, bits))
    middle = 8 * (bits == 4) if zeros is None else per_element(zeros, codes.shape)
    scaled = (codes - middle) * per_element(scales, codes.shape)
    return scaled if offsets is None else rounded(scaled) + per_element(offsets, codes.shape)


@op(
    _weight_only_shape,
    cut=_cut,
    cut_as=lambda inputs, attrs: _with_a_scale_each("weight_only_matmul", inputs, attrs),
    blocks=_block_lengths,
    differentiable=False,
    defines_nan=False,
    has_recipes=True,
    quantization_error=_weight_only_error,
)
def weight_only_matmul(
    x: Tensor,
    weight: MaskOrTensor,
    scales: Tensor,
    zeros: MaskOrTensor = None,
    offsets: Tensor = None,
    *,
    bits: Literal[4, 8] = 8,
) -> Tensor:
    """x @ ((weight - zeros) · scales + offsets), for integer or fp8 weights of [K, N].
    With `bits: 4`, `weight` is [K/2, N] of uint8, the low half of a byte is the even row, and the
    zero point is 8 unless given. The other inputs are [groups along K, N].
    See [fp8 and narrower](fp8.md#scaled-products)."""
    return x @ rounded(_weights(weight, scales, zeros, offsets, bits=bits))


def _spread(length: int) -> Array:
    return np.arange(0, length, length // _SAMPLE + 1)


def _of_rows(scales: Array, shape: Shape, rows: Array) -> Array:
    """The scale of each element of these rows."""
    if scales.size > 1:
        scales = scales[rows // block_shape(shape, scales.shape)[0]]
        scales = per_element(scales, (len(rows), shape[1]))
    return np.broadcast_to(scales, (len(rows), shape[1]))


def _sampled(x: Array, scales: Array) -> tuple[Array, Array]:
    """Some rows as the values that they stand for, and the gap to each one's neighbours."""
    rows = _spread(len(x))
    scales = _of_rows(widen(scales), x.shape, rows)
    return widen(x[rows]) * scales, _gaps(x[rows]) * scales


def _gaps(x: Array) -> Array | float:
    """The gap to each element's neighbours, or 0 if x is not quantised."""
    fmt = format_of(x)
    return 1.0 if fmt is None else fmt.ulp(x) if fmt.is_quantized else 0.0


def _expected_error(x: Array, x_gaps: Array, y: Array, y_gaps: Array) -> float | None:
    """The relative L2 error of x @ y.T, if each element was rounded by up to half its gap."""
    variance = np.square(x_gaps).sum(0) @ np.square(y).sum(0)
    variance += np.square(x).sum(0) @ np.square(y_gaps).sum(0)
    error = float(np.sqrt(variance / 12 / np.square(x @ y.T).sum()))
    return error if 0 < error < math.inf else None
