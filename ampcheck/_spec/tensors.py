"""Checks a case's tensors against the op and the limits, without making them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck._formats import FORMATS, Shape
from ampcheck._layouts import extent, far_rows, overlaps, strides_of
from ampcheck._ops.shapes import Operand
from ampcheck._spec import limits
from ampcheck._spec.cases import Tensor
from ampcheck._spec.document import Document, KeyPath
from ampcheck._spec.generate import read_tensor, special_index
from ampcheck._spec.quantiles import expand_quantiles
from ampcheck._spec.schema import AnyValues, Input, Values
from ampcheck._spec.structure import fill_of, structure_error

PATTERNS = 2**16


@dataclass(frozen=True)
class TensorChecks:
    document: Document
    max_elements: int

    def input(self, name: str, entry: Input, role: str, at: KeyPath) -> tuple[Tensor, Operand]:
        """A checked input. `role` is `float`, its default dtype, or `any` in a user's op."""
        role = "float" if role == "scalar" else role
        values = self.values(entry, at)
        stored = read_tensor(values.file) if values.file else None
        shape = self._shape(entry, None if stored is None else stored.shape, at)
        self.size(shape, name, (*at, "shape"))
        self.fills(values, shape, at)
        if entry.layout == "channels_last" and len(shape) < 3:
            raise self.document.error((*at, "layout"), "channels_last needs at least three axes")
        dtype = entry.dtype or (None if role in ("float", "any") else role)
        if role == "any" and not dtype:
            whole = stored is not None and stored.dtype.kind in "iub"
            dtype = stored.dtype.name if stored is not None and whole else None
            dtype = "int64" if entry.integers else dtype
        if role != "any" and _kind(dtype) != _kind(None if role == "float" else role):
            message = f"{name} must be of {_kind(None if role == 'float' else role)} dtype"
            raise self.document.error((*at, "dtype"), f"{message}, not {dtype}")
        span = None
        if dtype and dtype not in FORMATS and math.prod(shape):
            span = self._span(name, values, dtype, (*at, values.source))
        layout = entry.layout if entry.strides is None else self._strides(entry.strides, shape, at)
        if layout == "huge_stride" or entry.strides:
            self._memory(shape, strides_of(shape, layout), (*at, "strides"))
        tensor = Tensor(shape, expand_quantiles(values, math.prod(shape)), dtype, layout)
        return tensor, Operand(name, shape, span)

    def values(self, entry: AnyValues, at: KeyPath) -> AnyValues:
        """The entry with its file found and readable."""
        if entry.integers:
            low, high = self._numbers(entry.integers, (*at, "integers"))
            if not -(2**53) <= low < high <= 2**53:
                message = "integers is [low, high] with low < high; high is excluded"
                raise self.document.error((*at, "integers"), message)
        if entry.file is None:
            return entry
        path = str((self.document.path.parent / entry.file).absolute())
        try:
            read_tensor(path)
        except (OSError, ValueError, EOFError) as error:
            cause = getattr(error, "strerror", None) or "it is not a .npy file of real numbers"
            raise self.document.error((*at, "file"), f"cannot read {entry.file}: {cause}") from None
        return entry.model_copy(update={"file": path})

    def size(self, shape: Shape, what: str, at: KeyPath) -> None:
        # An empty tensor's other axes count, because its reductions and gradients have them.
        if (count := math.prod(max(size, 1) for size in shape)) > self.max_elements:
            amount = f"{count:,}" if count < 10**18 else "too many"
            message = f"{what} has {amount} elements, over the limit of {self.max_elements:,}"
            raise self.document.error(at, f"{message}. Raise it with --max-elements.")

    def fills(self, values: Values, shape: Shape, at: KeyPath) -> None:
        if error := fill_error(values, shape):
            raise self.document.error((*at, error[0]), error[1])

    def _shape(self, entry: Input, stored: Shape | None, at: KeyPath) -> Shape:
        if entry.shape is not None:
            shape = self._numbers(entry.shape, (*at, "shape"))
            if min(shape, default=0) < 0:
                raise self.document.error((*at, "shape"), "a size must not be negative")
            return shape
        if stored is None and not entry.exhaustive:
            raise self.document.error(at, "shape is missing. A 0-d tensor has shape: []")
        return (PATTERNS,) if stored is None else stored

    def _strides(self, strides: list[int], shape: Shape, at: KeyPath) -> Shape:
        at = (*at, "strides")
        if len(strides) != len(shape) or min(strides, default=0) < 0 or overlaps(shape, strides):
            message = f"strides must give each element of the shape {list(shape)} its own place"
            raise self.document.error(at, message)
        return tuple(strides)

    def _memory(self, shape: Shape, strides: Shape, at: KeyPath) -> None:
        """Checks the memory under these strides. What lies between far rows does not count."""
        rows, span = far_rows(shape, strides), extent(shape, strides)
        if span > max(limits.SPAN, self.max_elements):
            message = f"these strides span too much memory: over the limit of {limits.SPAN:,}"
            raise self.document.error(at, f"{message} elements")
        self.size(rows[0] if rows else (span,), "the memory under these strides", at)

    def _numbers(self, sizes: Sequence[int | str], at: KeyPath) -> Shape:
        if words := [each for each in sizes if isinstance(each, str)]:
            raise self.document.error(at, f"{words[0]} has a size only in a case with `sets`")
        return tuple(map(int, sizes))

    def _span(self, name: str, values: Values, dtype: str, at: KeyPath) -> tuple[int, int]:
        if values.source in ("uniform", "normal", "exhaustive", "quantiles"):
            message = f"{name} is {dtype}: give it integers, values, constant or file"
            raise self.document.error(at, message)
        given: Any = read_tensor(values.file) if values.file else values.values or values.constant
        if values.integers:
            given = [values.integers[0], int(values.integers[1]) - 1]
        if values.scaled:
            raise self.document.error(at, f"{name} is {dtype}, and only floats can be scaled")
        fills = [fill_of(values.hide, is_float=False)] if values.hide else []
        numbers = np.append(np.asarray(given, np.float64), [*values.special, *fills])
        if not (np.isfinite(numbers) & (numbers == np.rint(numbers))).all():
            raise self.document.error(at, f"{name} is {dtype}, so its values must be whole numbers")
        low, high = int(numbers.min()), int(numbers.max())
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low < least or high > most:
            raise self.document.error(at, f"{low if low < least else high} does not fit {dtype}")
        return low, high


def fill_error(values: Values, shape: Shape) -> tuple[str, str] | None:
    """The key at fault and the cause, if `values` cannot fill `shape` without losing any."""
    size, written = math.prod(shape), list(shape)
    if values.values is not None and (len(values.values) > size or (size and not values.values)):
        return "values", f"{len(values.values)} values cannot fill the shape {written}"
    if values.exhaustive and size < PATTERNS:
        return "exhaustive", f"the shape {written} cannot hold all {PATTERNS:,} bit patterns"
    if values.file and (stored := read_tensor(values.file).shape) != shape:
        return "file", f"the file has the shape {list(stored)}, not {written}"
    if len(values.special) > size:
        return "special", f"{len(values.special)} special values do not fit the shape {written}"
    positions = special_index(values, size)
    if any(not -size <= position < size for position in positions):
        return "special_at", f"a position is outside the {size:,} elements of the shape {written}"
    if len({position % size for position in positions}) < len(positions):
        return "special_at", "special_at names the same position twice"
    return structure_error(values, shape)


def _kind(dtype: str | None) -> str:
    if dtype is None or dtype in FORMATS:
        return "a float"
    return "the bool" if dtype == "bool" else "an integer"
