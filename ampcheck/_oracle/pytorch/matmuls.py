"""PyTorch's scaled, grouped and widening matrix products, in steps that can run in float64.

Each takes the arguments of its ATen op. None minds the device, or how its operands lie in memory.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ampcheck._errors import InputError
from ampcheck._formats import widen
from ampcheck._oracle.pytorch import scales
from ampcheck._oracle.pytorch.products import mark_quantized
from ampcheck._oracle.pytorch.scales import Recipe
from ampcheck._torch import ops
from ampcheck._torch.modes import no_autocast, no_dispatch_modes, no_function_modes
from ampcheck._torch.tensors import QUANTIZED, format_of_dtype, is_packed

Scales = Sequence[tuple[Any, Recipe]]


def with_out_dtype(product: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`mm`, `bmm`, `addmm` or `baddbmm` with an `out_dtype`."""
    *operands, dtype = (*args, kwargs.pop("out_dtype")) if "out_dtype" in kwargs else args
    named = {key: x.float() if torch.is_tensor(x) else x for key, x in kwargs.items()}
    with no_autocast():
        return product(*(x.float() for x in operands), **named).to(dtype)


def int8_mm(input: Any, mat2: Any, scales: Any) -> Any:
    with no_autocast():
        return (input.float() @ mat2.float().T * scales.float()).to(input.dtype)


def scaled_mm(
    input: Any,
    mat2: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    x, y = _values(input), _values(mat2.mT)

    def spread(scale: Any, operand: Any) -> list[Any]:
        if scale.dtype in QUANTIZED:
            return _spread([(scale, scales.implied_recipe(scale))], operand)
        return [scales.by_shape(scale.t() if operand is y else scale, *operand.shape)]

    product, dtype = _product(x, spread(scale_a, x), y, spread(scale_b, y), bias), input.dtype
    if scale_result is not None and (out_dtype or dtype) in QUANTIZED:
        power = _power_of_scale_result(input.device, dtype, mat2.dtype, out_dtype)
        product = product * scale_result.reshape(()) ** power
    return product.to(out_dtype or dtype)


@functools.cache
def _power_of_scale_result(device: Any, left: Any, right: Any, out_dtype: Any) -> int:
    """1, -1 or 0. The CPU divides by it, and CUDA multiplies, but in some releases ignores it."""
    with no_function_modes(), no_dispatch_modes():
        ones = torch.ones(16, 16, dtype=torch.float32, device=device)
        one = ones.mean()
        out = ops.scaled_mm(ones.to(left), ones.to(right).T, one, one, None, 2 * one, out_dtype)
        return round(float((out.float().mean() / 16).log2()))


def scaled_mm_v2(
    input: Any,
    mat2: Any,
    scale_a: Sequence[Any],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: Sequence[Any],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Any,
    out_dtype: Any,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> Any:
    x, y = _values(input), _values(mat2.mT)
    of_x = _spread(_paired(scale_a, recipe_a, swizzle_a), x)
    of_y = _spread(_paired(scale_b, recipe_b, swizzle_b), y)
    return _product(x, of_x, y, of_y, bias).to(out_dtype or input.dtype)


def grouped_mm(
    input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    return _grouped(input, [], mat2, [], offs, bias).to(out_dtype or input.dtype)


def scaled_grouped_mm(
    input: Any,
    mat2: Any,
    scale_a: Any,
    scale_b: Any,
    offs: Any = None,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    if scale_result is not None:
        raise InputError("it gives a grouped product a scale_result, which PyTorch does not take")
    of_x, of_y = ([(each, scales.implied_recipe(each))] for each in (scale_a, scale_b))
    return _grouped(input, of_x, mat2, of_y, offs, bias).to(out_dtype or torch.bfloat16)


def scaled_grouped_mm_v2(
    input: Any,
    mat2: Any,
    scale_a: Sequence[Any],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: Sequence[Any],
    recipe_b: list[int],
    swizzle_b: list[int],
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> Any:
    of_x, of_y = _paired(scale_a, recipe_a, swizzle_a), _paired(scale_b, recipe_b, swizzle_b)
    return _grouped(input, of_x, mat2, of_y, offs, bias).to(out_dtype or torch.bfloat16)


def _paired(tensors: Sequence[Any], kinds: list[int], swizzles: list[int]) -> Scales:
    return list(zip(tensors, scales.recipes(kinds, swizzles), strict=True))


def _spread(given: Scales, operand: Any) -> list[Any]:
    return [scales.by_recipe(scale.float(), recipe, *operand.shape) for scale, recipe in given]


def _values(x: Any) -> Any:
    """An operand in fp32. fp4 is unpacked along the last axis."""
    if not ((fmt := format_of_dtype(x.dtype)) and is_packed(fmt)):
        return x.float()
    table = widen(np.arange(16, dtype=np.uint8).view(fmt.dtype)).tolist()
    pairs = x.view(torch.uint8).long()
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    mark_quantized([values := torch.tensor(table, dtype=torch.float32, device=x.device)[codes]])
    return values


def _product(x: Any, of_x: list[Any], y: Any, of_y: list[Any], bias: Any = None) -> Any:
    """x @ y.T with their scales. As in a kernel, one that holds for a whole sum comes after it."""

    def scaled(operand: Any, factors: list[Any]) -> Any:
        return functools.reduce(torch.mul, (f for f in factors if f.shape[1] > 1), operand)

    with no_autocast():
        product = scaled(x, of_x) @ scaled(y, of_y).T
    after = [f for f in of_x if f.shape[1] == 1] + [f.T for f in of_y if f.shape[1] == 1]
    product = functools.reduce(torch.mul, after, product)
    return product if bias is None else product + bias


def _grouped(left: Any, of_x: Scales, right: Any, of_y: Scales, offs: Any, bias: Any) -> Any:
    """The product of each group. `offs` cuts a 2-D operand's rows, or the depth if both are 2-D."""
    if bias is not None:
        raise InputError("it gives a grouped product a bias, which PyTorch does not take")
    x, y = _values(left), _values(right.mT)
    if (offs is None) != (x.ndim == y.ndim == 3):
        raise InputError("a grouped product takes `offs` if, and only if, an operand is 2-D")
    axis = int(x.ndim == y.ndim)
    xs, ys = (each.unbind() if each.ndim == 3 else _cut(each, offs, axis) for each in (x, y))
    groups = zip(xs, _of_groups(of_x, xs), ys, _of_groups(of_y, ys), strict=True)
    products = list(itertools.starmap(_product, groups))
    if x.ndim == y.ndim:
        return torch.stack(products)
    # PyTorch leaves what lies past the last group uninitialised.
    if x.ndim == 2:
        rest = x.new_full((len(x) - sum(map(len, xs)), y.shape[1]), torch.nan)
        return torch.cat([*products, rest])
    rest = x.new_full((x.shape[1], len(y) - sum(map(len, ys))), torch.nan)
    return torch.cat([*products, rest], 1)


def _cut(x: Any, offs: Any, axis: int) -> Sequence[Any]:
    edges = [0, *offs.tolist(), x.shape[axis]]
    if edges != sorted(edges):
        raise InputError(f"the `offs` of its grouped product do not rise from 0 to {edges[-1]}")
    return list(x.split([end - start for start, end in itertools.pairwise(edges)], axis))[:-1]


def _of_groups(given: Scales, groups: Sequence[Any]) -> Iterator[list[Any]]:
    """Each group's scales. They are stored one after the other, each with its own padding."""
    rests = [(scale.float().flatten(), recipe) for scale, recipe in given]
    for group in groups:
        counts = [scales.count_of(recipe, *group.shape) for _, recipe in rests]
        pairs = list(zip(rests, counts, strict=True))
        yield _spread([(rest[:count], recipe) for (rest, recipe), count in pairs], group)
        rests = [(rest[count:], recipe) for (rest, recipe), count in pairs]
