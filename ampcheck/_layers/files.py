"""Recordings on disk. No file is read in a way that could run code."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel

from ampcheck._errors import InputError, described, is_out_of_memory
from ampcheck._files import require_writable, write_whole
from ampcheck._layers.recording import Recording, Weight, checksum, weights_of
from ampcheck._layers.scenes import Value
from ampcheck._layers.trace import tracing
from ampcheck._places import place_of_device

FORMAT = 1
SUFFIXES = (".safetensors", ".npz", ".pt", ".pth")
_OURS = "ampcheck"  # the key in a safetensors file's metadata


class _Header(BaseModel):
    format: int
    place: str
    # For each call of the model: where each tensor is stored. One that is handed on has two names.
    passes: list[dict[str, str]]
    checksums: dict[str, int]  # of those stored
    weights: dict[str, tuple[str, tuple[int, ...], int]]  # the dtype, the shape and a checksum


def place_of(model: Any) -> str:
    """Where its weights are, or most of them."""
    devices = [x.device for x in (*model.parameters(), *model.buffers())]
    return place_of_device(max(devices, key=devices.count, default="cpu"))


@contextlib.contextmanager
def recording_to(model: Any, path: Path) -> Iterator[None]:
    if path.suffix != SUFFIXES[0]:
        raise InputError(
            f"{path} must end in {SUFFIXES[0]}, which is the format that record writes"
        )
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    require_writable(path)
    if _holds_other_tensors(path):
        raise InputError(f"{path} is no recording, and may hold weights. Delete it to replace it.")
    weights = {  # now, since the block may go on to train the model
        name: (each.dtype, each.shape, checksum(each.tensor))
        for name, each in weights_of(model).items()
    }
    with tracing(model) as outermost:
        yield
    if not outermost:
        raise InputError(f"nothing was written to {path}: the block did not call the model")
    # After `model.forward(x)`, only its children's calls have been seen.
    passes = [[each] for each in outermost if not each.name] or [outermost]
    flats = [Recording.of(each, {}, "").flat() for each in passes]
    write_whole(path, _as_bytes(flats, weights, place_of(model)))


def _holds_other_tensors(path: Path) -> bool:
    with contextlib.suppress(Exception), safetensors.safe_open(path, "pt") as file:
        return _OURS not in (file.metadata() or {})
    return False


def _as_bytes(flats: Sequence[Mapping[str, Value]], weights: Any, place: str) -> bytes:
    keys: dict[Value, str] = {}
    for number, flat in enumerate(flats, 1):
        for key, value in flat.items():
            keys.setdefault(value, f"{number}/" * (number > 1) + key)
    tensors = {key: value.data.contiguous() for value, key in keys.items()}
    header = _Header(
        format=FORMAT,
        place=place,
        passes=[{key: keys[value] for key, value in flat.items()} for flat in flats],
        checksums={key: checksum(x) for key, x in tensors.items()},
        weights=weights,
    )
    return bytes(safetensors.torch.save(tensors, {_OURS: header.model_dump_json()}))


def load(path: Path) -> list[Recording]:
    """One for each call of the model that the file has."""
    if path.suffix not in SUFFIXES:
        raise InputError(f"{path} is no file of tensors: those end in {', '.join(SUFFIXES)}")
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        return _loaded(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if "weights_only" in str(error) or "allow_pickle" in str(error):
            raise InputError(
                f"{path} is damaged, or holds objects that only running its code could load. "
                "Save a plain dict of tensors."
            ) from None
        raise InputError(f"{path} is damaged, or is no {path.suffix}: {described(error)}") from None


def _loaded(path: Path) -> list[Recording]:
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return [Recording.from_flat({key: _known(x) for key, x in arrays.items()})]
    if path.suffix != ".safetensors":
        found = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(found, Mapping):
            raise InputError(f"it holds a {type(found).__name__}, and no dict of outputs by module")
        return [Recording.from_flat(found)]
    with safetensors.safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
        header = (file.metadata() or {}).get(_OURS)
    return _passes(header, tensors) if header else [Recording.from_flat(tensors)]


def _known(x: Any) -> Any:
    """NumPy stores bf16 as two bytes of no type."""
    is_bf16 = isinstance(x, np.ndarray) and x.dtype == np.dtype("V2")
    return torch.tensor(x.view(np.int16)).view(torch.bfloat16) if is_bf16 else x


def _passes(text: str, tensors: Mapping[str, Any]) -> list[Recording]:
    if (version := json.loads(text)["format"]) > FORMAT:
        raise InputError(f"it has format {version}, newer than {FORMAT}. Upgrade ampcheck.")
    header = _Header.model_validate_json(text)
    for key, known in header.checksums.items():
        if key not in tensors or checksum(tensors[key]) != known:
            raise InputError(f"it is damaged: the tensor {key!r} is not as it was recorded")
    values = {key: Value(x) for key, x in tensors.items()}
    weights = {name: Weight(*each) for name, each in header.weights.items()}
    flats = ({key: values[stored] for key, stored in each.items()} for each in header.passes)
    return [
        dataclasses.replace(
            Recording.from_flat(flat), weights=weights, is_whole=True, place=header.place
        )
        for flat in flats
    ]
