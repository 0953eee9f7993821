"""Makes a case's tensors. They depend on the seed, the op, the case and nothing else."""

import hashlib
import json
import math

import numpy as np

from ampcheck._formats import BF16, FORMATS, Array, Format, Shape, widen
from ampcheck._spec.cases import Case, Tensor
from ampcheck._spec.schema import Values
from ampcheck._spec.structure import with_structure
from ampcheck._tensors import OUT

_PIECE = 2**16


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
        name: _make(tensor, fmt, _rng(seed, case, name)) for name, tensor in case.inputs.items()
    }


def make_cotangent(case: Case, shape: Shape, fmt: Format, seed: int, output: str = OUT) -> Array:
    values = case.cotangents.get(output) or case.cotangent
    random = _rng(seed, case, None if output == OUT else output)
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
    if tensor.make:
        return tensor.make()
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
    flat = with_structure(flat.reshape(tensor.shape), source, fmt).reshape(size)
    if source.special:
        at = special_index(source, size) or random.choice(size, len(source.special), replace=False)
        flat[at] = fmt.as_input(source.special) if fmt else source.special
    return flat.reshape(tensor.shape)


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
