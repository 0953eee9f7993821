"""Pickles on a pipe. Float arrays go as their bits, which NumPy writes without a copy."""

import pickle
from typing import IO, Any

import numpy as np

from ampcheck._formats import FORMATS, Array, bits_of, format_of


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and (fmt := format_of(value)):
            return _from_bits, (bits_of(value), fmt.name)
        return NotImplemented


def _from_bits(bits: Array, dtype: str) -> Array:
    return bits.view(FORMATS[dtype].dtype)


def send(message: Any, pipe: IO[bytes]) -> None:
    _Pickler(pipe, pickle.HIGHEST_PROTOCOL).dump(message)
    pipe.flush()
