"""Makes a case's tensors. They depend on the seed, the op, the case and nothing else."""

import hashlib
import json
import math
from typing import Any

import numpy as np

from ampcheck._formats import BF16, FORMATS, Array, Format, Shape, widen
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import AnyValues, Hide, Values
from ampcheck._tensors import OUT

_PIECE = 2**14  # glibc gives the memory of a larger one back to the system each time
_MOST_POINTS = 2**14  # that quantiles are expanded to


def read_tensor(path: str) -> Array:
    """Maps a .npy file without reading it. Never unpickles."""
    stored = np.lib.format.open_memmap(path, mode="r")
    if stored.dtype == "V2":  # what np.save makes of bf16
        return np.asarray(stored.view(BF16.dtype))
    if stored.dtype.kind not in "fiub":
        raise ValueError(f"{stored.dtype} is no real dtype")
    return np.asarray(stored)


def make_inputs(case: Case, fmt: Format, seed: int) -> dict[str, Array]:
    return {
        name: x.make() if x.make else _make(x, fmt, _rng(seed, case, name))
        for name, x in case.inputs.items()
    }


def make_cotangent(case: Case, shape: Shape, fmt: Format, seed: int, output: str = OUT) -> Array:
    values = case.cotangents.get(output) or case.cotangent
    random = _rng(seed, case.values_of or case, None if output == OUT else output)
    if values.layout == "expanded":
        return np.full(shape, _make(Tensor((), values), fmt, random))
    return _make(Tensor(shape, values), fmt, random)


def special_index(source: Values, size: int) -> list[int]:
    words = {"first": 0, "middle": size // 2, "last": -1}
    return [words[each] if isinstance(each, str) else each for each in source.special_at]


def _rng(seed: int, case: Case, tensor: str | None) -> np.random.Generator:
    key = json.dumps([seed, case.op.name, case.name, tensor]).encode()
    return np.random.default_rng(int.from_bytes(hashlib.sha256(key).digest()))


def _make(tensor: Tensor, under_test: Format, random: np.random.Generator) -> Array:
    source, size = tensor.values, math.prod(tensor.shape)
    fmt = FORMATS.get(tensor.dtype) if tensor.dtype else under_test.stored
    if fmt is None:
        flat = np.asarray(_draw(source, 0, size, random)).astype(tensor.dtype)
    elif source.exhaustive:
        flat = np.resize(fmt.patterns(), size)
        if source.quiet_nans:
            flat[np.isnan(widen(flat))] = fmt.as_input(np.nan)
    elif source.values is not None:
        flat = np.resize(fmt.as_input(source.values), size)
    else:
        # In pieces, so that no float64 copy of a large tensor exists. The stream is the same.
        flat = np.empty(size, fmt.dtype)
        for start in range(0, size, _PIECE):
            count = min(_PIECE, size - start)
            flat[start : start + count] = fmt.as_input(_draw(source, start, count, random))
    if source.shuffle:
        flat = flat[random.permutation(size)]
    made = flat.reshape(tensor.shape)
    if source.scaled and fmt:
        part = np.moveaxis(made, source.scaled.axis, 0)[source.scaled.span]
        part[...] = fmt.as_input(widen(part) * source.scaled.by)
    if source.hide:
        fill, hidden = fill_of(source.hide, bool(fmt)), _hidden(source.hide, made.shape)
        np.copyto(made, fmt.as_input(fill) if fmt else fill, "unsafe", where=hidden)
    if source.special:
        at = special_index(source, size) or random.choice(size, len(source.special), replace=False)
        flat[at] = fmt.as_input(source.special) if fmt else source.special
    return made


def _draw(source: Values, start: int, size: int, random: np.random.Generator) -> Array:
    if source.uniform:
        return random.uniform(*source.uniform, size)
    if source.integers:
        return random.integers(int(source.integers[0]), int(source.integers[1]), size)
    if source.constant is not None:
        return np.full(size, source.constant)
    if source.values is not None:
        return np.resize(source.values, size)
    if source.file:
        return widen(read_tensor(source.file).flat[start : start + size])
    mean, deviation = source.normal or (0, 1)
    return random.normal(mean, deviation, size)


def expand_quantiles(source: AnyValues, size: int) -> AnyValues:
    """The same source as shuffled `values` for `size` elements. Any other source as it is."""
    if source.quantiles is None:
        return source
    known, count = np.array(source.quantiles), min(size, _MOST_POINTS)
    at = np.clip((np.arange(count) + 0.5) * len(known) / max(count, 1) - 0.5, 0, len(known) - 1)
    # Do not interpolate next to a repeated or infinite value: a mask holds only 0 and -inf.
    _, which, repeats = np.unique(known, return_inverse=True, return_counts=True)
    alone = np.isfinite(known) & (repeats[which] == 1)
    blended = np.interp(at, np.arange(len(known)), np.where(alone, known, np.nan))
    points = np.where(np.isnan(blended), known[np.rint(at).astype(int)], blended)
    # Permute, since the values repeat to fill a tensor and the last repeat may be cut short.
    values = np.random.default_rng(0).permutation(points).tolist()
    return source.model_copy(update={"quantiles": None, "values": values, "shuffle": True})


def fill_of(hide: Hide, is_float: bool) -> float:
    return hide.fill if hide.fill is not None else -np.inf if is_float else 0.0


def _hidden(hide: Hide, shape: Shape) -> Array:
    """A mask that broadcasts to `shape`. The last query is at the position of the last key."""
    length = shape[-1]
    keys = np.arange(length)

    def by_row(counts: list[int]) -> Any:
        return np.reshape(counts or 0, (-1, *[1] * (len(shape) - 1)))

    hidden = (keys < by_row(hide.left)) | (keys >= length - by_row(hide.right))
    queries = np.arange(length - shape[-2], length)[:, None] if len(shape) > 1 else keys
    if hide.causal:
        hidden = hidden | (keys > queries)
    if hide.window:
        hidden = hidden | (keys <= queries - hide.window) | (keys >= queries + hide.window)
    if hide.documents:
        starts = np.cumsum([0, *hide.documents])
        of_key, of_query = (np.searchsorted(starts, each, "right") for each in (keys, queries))
        hidden = hidden | (of_key != of_query)
    return np.asarray(hidden)
