"""Checks a case's tensors against the op and the limits, without making them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck._errors import KeyProblem, require
from ampcheck._formats import FORMATS, Array, Shape
from ampcheck._layouts import extent, far_rows, overlaps, strides_of
from ampcheck._ops.shapes import Operand
from ampcheck._spec import limits
from ampcheck._spec.cases import Tensor
from ampcheck._spec.generate import expand_quantiles, fill_of, read_tensor, special_index
from ampcheck._spec.schema import AnyValues, Input, Values

PATTERNS = 2**16


@dataclass(frozen=True)
class TensorChecks:
    folder: Path  # the spec's
    max_elements: int

    def input(self, name: str, entry: Input, role: str) -> tuple[Tensor, Operand]:
        """A checked input. `role` is `float`, `scalar`, its default dtype, or `any`."""
        values = self.values(entry)
        stored = read_tensor(values.file) if values.file else None
        shape = _shape(entry, stored)
        self.size(shape, name, "shape")
        require_fills(values, shape)
        has_channels = entry.layout != "channels_last" or len(shape) > 2
        require(has_channels, "layout", "channels_last needs at least three axes")
        if role == "any":
            whole = stored.dtype.name if stored is not None and stored.dtype.kind in "iub" else None
            dtype = entry.dtype or ("int64" if entry.integers else whole)
        else:
            usual = None if role in ("float", "scalar") else role
            dtype, kind = entry.dtype or usual, _kind(usual)
            require(_kind(dtype) == kind, "dtype", f"{name} must be of {kind} dtype, not {dtype}")
        span = None
        if dtype and dtype not in FORMATS and math.prod(shape):
            span = _span(name, values, dtype)
        layout = entry.layout if entry.strides is None else tuple(entry.strides)
        if layout == "huge_stride" or entry.strides is not None:
            self._memory(shape, strides_of(shape, layout), is_given=entry.strides is not None)
        tensor = Tensor(shape, expand_quantiles(values, math.prod(shape)), dtype, layout)
        return tensor, Operand(name, shape, span)

    def values(self, entry: AnyValues) -> AnyValues:
        """The entry with its file found and readable."""
        if entry.integers:
            low, high = _numbers(entry.integers, "integers")
            message = "integers is [low, high] with low < high; high is excluded"
            require(-(2**53) <= low < high <= 2**53, "integers", message)
        if entry.file is None:
            return entry
        path = str((self.folder / entry.file).absolute())
        try:
            read_tensor(path)
        except (OSError, ValueError, EOFError) as error:
            cause = getattr(error, "strerror", None) or "it is not a .npy file of real numbers"
            raise KeyProblem(f"cannot read {entry.file}: {cause}", "file") from None
        return entry.model_copy(update={"file": path})

    def size(self, shape: Shape, what: str, *where: str) -> None:
        # An empty tensor's other axes count, because its reductions and gradients have them.
        if (count := math.prod(max(size, 1) for size in shape)) > self.max_elements:
            amount = f"{count:,}" if count < 10**18 else "too many"
            message = f"{what} has {amount} elements, over the limit of {self.max_elements:,}"
            raise KeyProblem(f"{message}. Raise it with --max-elements.", *where)

    def _memory(self, shape: Shape, strides: Shape, is_given: bool) -> None:
        """Checks the memory under these strides. What lies between far rows does not count."""
        fits = len(strides) == len(shape) and min(strides, default=0) >= 0
        message = f"strides must give each element of the shape {list(shape)} its own place"
        require(fits and not (is_given and overlaps(shape, strides)), "strides", message)
        rows, span = far_rows(shape, strides), extent(shape, strides)
        message = f"these strides span too much memory: over the limit of {limits.SPAN:,} elements"
        require(span <= max(limits.SPAN, self.max_elements), "strides", message)
        self.size(rows[0] if rows else (span,), "the memory under these strides", "strides")


def _shape(entry: Input, stored: Array | None) -> Shape:
    if entry.shape is None:
        is_known = stored is not None or entry.exhaustive
        require(is_known, "shape", "shape is missing. A 0-d tensor has shape: []")
        return (PATTERNS,) if stored is None else stored.shape
    shape = _numbers(entry.shape, "shape")
    require(min(shape, default=0) >= 0, "shape", "a size must not be negative")
    return shape


def _numbers(sizes: Sequence[int | str], key: str) -> Shape:
    if words := [each for each in sizes if isinstance(each, str)]:
        raise KeyProblem(f"{words[0]} has a size only in a case with `sets`", key)
    return tuple(map(int, sizes))


def _span(name: str, values: Values, dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an input of integers or bools."""
    key, what = values.source, f"{name} is {dtype}"
    is_whole = key in ("integers", "values", "constant", "file")
    require(is_whole, key, f"{what}: give it integers, values, constant or file")
    require(not values.scaled, key, f"{what}, and only floats can be scaled")
    given: Any = read_tensor(values.file) if values.file else values.values or values.constant
    if values.integers:
        given = [values.integers[0], int(values.integers[1]) - 1]
    fills = [fill_of(values.hide, is_float=False)] if values.hide else []
    numbers = np.append(np.asarray(given, np.float64), [*values.special, *fills])
    are_whole = np.isfinite(numbers) & (numbers == np.rint(numbers))
    require(are_whole.all(), key, f"{what}, so its values must be whole numbers")
    low, high = int(numbers.min()), int(numbers.max())
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for end in (low, high):
        require(least <= end <= most, key, f"{end} does not fit {dtype}")
    return low, high


def require_fills(values: Values, shape: Shape) -> None:
    """Checks that `values` fill `shape` without losing any."""
    size, the_shape = math.prod(shape), f"the shape {list(shape)}"
    if values.values is not None:
        count = len(values.values)
        require(bool(size) <= count <= size, "values", f"{count} values cannot fill {the_shape}")
    if values.exhaustive and size < PATTERNS:
        raise KeyProblem(f"{the_shape} cannot hold all {PATTERNS:,} bit patterns", "exhaustive")
    if values.file and (stored := read_tensor(values.file).shape) != shape:
        raise KeyProblem(f"the file has the shape {list(stored)}, not {list(shape)}", "file")
    count, positions = len(values.special), special_index(values, size)
    require(count <= size, "special", f"{count} special values do not fit {the_shape}")
    is_inside = all(-size <= position < size for position in positions)
    require(is_inside, "special_at", f"a position is outside the {size:,} elements of {the_shape}")
    is_once = len({position % size for position in positions}) == len(positions)
    require(is_once, "special_at", "special_at names the same position twice")
    _require_structure_fits(values, shape)


def _require_structure_fits(source: Values, shape: Shape) -> None:
    written, rank = list(shape), len(shape)
    if scaled := source.scaled:
        axis = scaled.axis
        require(-rank <= axis < rank, "scaled", f"the shape {written} has no axis {axis}")
        message = f"scaled selects nothing on axis {axis} of the shape {written}"
        require(range(shape[axis])[scaled.span], "scaled", message)
    if hide := source.hide:
        by_query = bool(hide.causal or hide.window or hide.documents)
        axes = "queries, keys" if by_query else "keys"
        require(rank > by_query, "hide", f"hide needs the shape [..., {axes}]")
        length, total = shape[-1], sum(hide.documents)
        for key, counts in (("left", hide.left), ("right", hide.right)):
            message = f"{key} needs one count, or one for each row of axis 0 of {written}"
            require(len(counts) < 2 or (rank > 1 and len(counts) == shape[0]), "hide", message)
            most = max(counts, default=0)
            require(most <= length, "hide", f"{key} hides {most} of only {length} positions")
        require(total in (0, length), "hide", f"the documents add up to {total}, not {length}")


def _kind(dtype: str | None) -> str:
    if dtype is None or dtype in FORMATS:
        return "a float"
    return "the bool" if dtype == "bool" else "an integer"
