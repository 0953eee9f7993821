"""The layouts in which PyTorch's scaled products take their scales.

An operand is [rows, depth] here, so the right one is transposed. Each function gives scales that
broadcast to that shape.
"""

import math
from typing import Any

import torch
from torch.nn.functional import ScalingType, SwizzleType

from ampcheck._errors import InputError
from ampcheck._torch.tensors import QUANTIZED

Recipe = tuple[ScalingType, bool]  # and whether the scales are swizzled

_LENGTHS = {ScalingType.BlockWise1x16: 16, ScalingType.BlockWise1x32: 32}  # of NVFP4 and of MX
_BLOCK = 128  # of fp32 scales
_TILE = 128, 4  # swizzled scales are stored in tiles of this shape


def recipes(kinds: list[int], swizzles: list[int]) -> list[Recipe]:
    """The recipe of each of an operand's scales, from the numbers that the op is given."""
    swizzled = [SwizzleType(each) != SwizzleType.NO_SWIZZLE for each in swizzles]
    return list(zip(map(ScalingType, kinds), swizzled + [False] * len(kinds), strict=False))


def implied_recipe(scale: Any) -> Recipe:
    """What the older ops, which take no recipe, make of a scale in 8 bits. Any other is per row."""
    if scale.dtype not in QUANTIZED:
        return ScalingType.RowWise, False
    has_no_digits = torch.finfo(scale.dtype).eps == 1
    kind = ScalingType.BlockWise1x32 if has_no_digits else ScalingType.BlockWise1x16
    return kind, torch.version.hip is None


def by_shape(scale: Any, rows: int, depth: int) -> Any:
    """From one scale, or a grid whose shape says how large its blocks are."""
    if scale.numel() == 1:
        return scale.reshape(1, 1)
    pairs = list(zip(scale.shape, (rows, depth), strict=False))
    fits = all(count in (1, length, _blocks(length, _BLOCK)) for count, length in pairs)
    _require(scale.ndim == 2 and fits, scale, rows, depth)
    for axis, (count, length) in enumerate(pairs):
        scale = scale if count in (1, length) else _spread(scale, axis, _BLOCK, length)
    return scale


def by_recipe(scale: Any, recipe: Recipe, rows: int, depth: int) -> Any:
    """From a scale of `F.scaled_mm`. Whichever operand it is for, its layout is the same."""
    kind, is_swizzled = recipe
    if kind == ScalingType.BlockWise128x128:  # the depth comes first, padded to whole fours
        return by_shape(scale.T[:, : _blocks(depth, _BLOCK)], rows, depth)
    if kind == ScalingType.BlockWise1x128:
        return by_shape(scale, rows, depth)
    _require(scale.numel() == count_of(recipe, rows, depth), scale, rows, depth)
    if kind not in _LENGTHS:
        return scale.reshape(-1, 1)
    height, width = _stored_shape(recipe, rows, depth)
    if is_swizzled:  # in a tile, rows that are 32 apart lie side by side
        scale = scale.reshape(height // _TILE[0], width // _TILE[1], 32, 4, _TILE[1])
        scale = scale.permute(0, 3, 2, 1, 4)
    return _spread(scale.reshape(height, width)[:rows], 1, _LENGTHS[kind], depth)


def count_of(recipe: Recipe, rows: int, depth: int) -> int:
    """How many scales are stored for an operand, with their padding."""
    return math.prod(_stored_shape(recipe, rows, depth))


def _stored_shape(recipe: Recipe, rows: int, depth: int) -> tuple[int, int]:
    kind, is_swizzled = recipe
    if kind not in _LENGTHS:
        return 1 if kind == ScalingType.TensorWise else rows, 1
    height, width = _TILE if is_swizzled else (1, 1)
    return _blocks(rows, height) * height, _blocks(depth, _LENGTHS[kind] * width) * width


def _blocks(length: int, block: int) -> int:
    return -(-length // block)


def _spread(scale: Any, axis: int, block: int, length: int) -> Any:
    return scale.repeat_interleave(block, axis).narrow(axis, 0, length)


def _require(condition: bool, scale: Any, rows: int, depth: int) -> None:
    if not condition:
        raise InputError(
            f"its scaled product has {list(scale.shape)} scales, which do not fit an operand of "
            f"{rows} rows or columns with {depth} terms each"
        )
