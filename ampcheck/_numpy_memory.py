"""Fills the arrays that NumPy leaves uninitialised, through its allocator hook (NEP 49).

Replacing `np.empty` would miss `from numpy import empty` and extensions, and break Numba.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_char_p, c_size_t, c_void_p, py_object
from typing import Any

import numpy as np

from ampcheck._layouts import MOST_FILLED

_Malloc = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_SetHandler = ctypes.PYFUNCTYPE(py_object, py_object)
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # places in NumPy's C API, which never change
_CAPSULE_NAME = b"mem_handler"


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", c_void_p),
        ("others", c_void_p * 3),  # calloc, realloc and free
    )


@contextlib.contextmanager
def filled_numpy_arrays(byte: int | None) -> Iterator[None]:
    """A context in which new arrays hold `byte`, or with None are not filled. It is per thread."""
    set_handler = _SetHandler(_api(_SET_HANDLER))
    previous = set_handler(_default() if byte is None else _filling(byte))
    try:
        yield
    finally:
        set_handler(previous)


def _default() -> Any:
    return py_object.from_address(_api(_DEFAULT_HANDLER)).value


@functools.cache
def _filling(byte: int) -> Any:
    default = _pointer(_default(), _CAPSULE_NAME)
    handler = _Handler.from_buffer_copy(_Handler.from_address(default))
    # NumPy's cache of small blocks counts on the GIL, which this kind of call keeps.
    allocate = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_size_t)(handler.malloc)

    def filled(context: int | None, size: int) -> Any:
        if (address := allocate(context, size)) and size <= MOST_FILLED:
            ctypes.memset(address, byte, size)
        return address

    malloc = _Malloc(filled)
    handler.name, handler.malloc = b"ampcheck", ctypes.cast(malloc, c_void_p)
    # An array is freed through its handler, perhaps after this module is gone.
    ctypes.pythonapi.Py_IncRef(py_object((handler, malloc, _CAPSULE_NAME)))
    new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(handler), _CAPSULE_NAME, None)


@functools.cache
def _api(index: int) -> int:
    table = _pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return int(ctypes.cast(table, ctypes.POINTER(c_void_p))[index])


def _pointer(capsule: Any, name: bytes | None) -> int:
    get = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)
    return int(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
