"""A tensor's memory on the host, between guards that give away a read or a write outside it."""

import contextlib
import functools
import math
import mmap
import sys
from collections.abc import Sequence

import numpy as np

from ampcheck._formats import BF16, Array, Shape, format_of, widen
from ampcheck._layouts import ALIGNMENT, INT32_RANGE, ROW_GUARD, Placed, far_rows, overlaps, view_of

_TILE_ROWS, _LEAST, _MOST = 128, 2**12, 2**19
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class CannotReserve(Exception):
    """Says why a tensor with huge strides cannot be made here."""


class Guarded:
    """One storage. `flat` is the memory, and the tensors' offsets count from `flat[origin]`."""

    def __init__(self, tensors: Sequence[Placed], position: int, zeros: bool) -> None:
        """With `zeros` the guards hold 0, which shows whether their values reach a result."""
        array, strides, _ = tensors[0]
        rows = far_rows(array.shape, strides) if len(tensors) == 1 else None
        # An offset that wraps in an int32 lands up to 2³¹ elements before the tensor.
        self.origin = guard = INT32_RANGE if rows else guard_size(array.shape, strides)
        self._tensors = [Placed(_bits(x), steps, guard + offset) for x, steps, offset in tensors]
        start, end = min(x.offset for x in self._tensors), max(x.end for x in self._tensors)
        if rows:
            bits = _reserved((end + ROW_GUARD) * array.itemsize).view(_bits(array).dtype)
            self._regions = {"beside the rows of": (*rows, start - ROW_GUARD)}
        else:
            bits = _aligned((end + guard) * array.itemsize).view(_bits(array).dtype)
            self._regions = {"before": ((start,), (1,), 0), "after": ((guard,), (1,), end)}
            if end - start != array.size or overlaps(array.shape, strides):
                self._regions["in the gaps of"] = (end - start,), (1,), start
        self.flat = bits.view(array.dtype)
        watched = self._watched(bits)
        for region in watched.values():
            region[...] = 0 if zeros else _sentinels(array.dtype, region.shape[-1], position)
        for each in self._tensors:
            each.within(bits)[...] = each.values
        self._before = {where: region.copy() for where, region in watched.items()}

    def written(self, flat: Array) -> str | None:
        """Where `flat`, this memory after a call, has changed outside the tensors' elements."""
        if not self._changed(bits := _bits(flat)):
            return None
        # The tensors' own elements may lie among the gaps, so they are put back for a moment.
        bits = bits if bits.flags.writeable else bits.copy()
        now = [each.within(bits).copy() for each in self._tensors]
        for each in self._tensors:
            each.within(bits)[...] = each.values
        where = self._changed(bits)
        for each, values in zip(self._tensors, now, strict=True):
            each.within(bits)[...] = values
        return where

    def _changed(self, bits: Array) -> str | None:
        regions = self._watched(bits).items()
        return next((at for at, x in regions if not np.array_equal(x, self._before[at])), None)

    def _watched(self, bits: Array) -> dict[str, Array]:
        return {where: view_of(bits, *region) for where, region in self._regions.items()}


def guard_size(shape: Shape, strides: Shape) -> int:
    """In elements: a tile's rows, within limits. It keeps the tensor aligned."""
    row = max([*shape[-1:], *strides[-2:]], default=1)
    return math.ceil(min(max(_TILE_ROWS * row, _LEAST), _MOST) / ALIGNMENT) * ALIGNMENT


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _sentinels(dtype: np.dtype[np.generic], count: int, position: int) -> Array:
    period = _period(dtype)
    position %= len(period)
    return np.concatenate([period[position:], *[period] * (count // len(period) + 1)])[:count]


@functools.cache
def _period(dtype: np.dtype[np.generic]) -> Array:
    """As bits. Each is a signalling NaN, true or a small negative integer.

    Arithmetic makes a NaN quiet, so `x[i] *= 2` on a guard changes its bits. The NaNs differ, so
    that a copy from another guard does too. As an index, the integer leads into another guard.
    """
    if dtype.kind in "iub":
        return _bits(np.full(4096, -3).astype(dtype))
    fmt = format_of(np.empty(0, dtype))
    if fmt and fmt.is_quantized:  # it has few NaNs, or none
        values = widen(fmt.patterns())
        odd = np.isnan(values) if fmt.has_nan else np.abs(values) == fmt.largest
        return np.resize(np.flatnonzero(odd).astype(np.uint8), 6 * 1024)
    wide = fmt is BF16
    infinity = _bits(np.array(np.inf, "f4")) >> 16 if wide else _bits(np.array(np.inf, dtype))
    return np.asarray(np.arange(61 * 64) % 61 + 1 + int(infinity), f"u{dtype.itemsize}")


def _aligned(size: int) -> Array:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def _reserved(size: int) -> Array:
    """Addresses that cost no memory until they are written to, and read as zeros."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError, AttributeError) as error:
        detail = (
            f"Huge strides need {size / 2**30:.0f} GiB of addresses, though no memory, and the "
            f"system refused them ({error}). See ulimit -v and vm.overcommit_memory."
        )
        raise CannotReserve(detail) from None
    for advice in ("MADV_NOHUGEPAGE", "MADV_DONTDUMP"):
        with contextlib.suppress(OSError, AttributeError):
            memory.madvise(getattr(mmap, advice))
    return np.frombuffer(memory, np.uint8)
