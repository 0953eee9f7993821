"""Launches kernels.cu through CuPy, with the signatures that ampcheck calls."""

import math
from pathlib import Path

import cupy
import numpy as np

MODULE = cupy.RawModule(code=Path(__file__).with_name("kernels.cu").read_text())
BLOCK = 256


def launch(name, dtype, arrays, sizes, threads):
    if threads:
        # CuPy does not check scalars against the signature, so each gets its exact C type.
        arguments = (*arrays, *map(np.int64, (*sizes, threads)))
        kernel = MODULE.get_function(f"{name}_{dtype.name}")
        kernel((math.ceil(threads / BLOCK),), (BLOCK,), arguments)


def split_axes(x, axis):
    """The axes that stay and those that are reduced."""
    named = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    reduced = sorted(each % x.ndim for each in named)
    return [each for each in range(x.ndim) if each not in reduced], reduced


def mean(x, axis, keepdims, name="mean"):
    kept, reduced = split_axes(x, axis)
    rows = cupy.ascontiguousarray(x.transpose(kept + reduced))
    out = cupy.empty([x.shape[each] for each in kept], x.dtype)
    length = math.prod(x.shape[each] for each in reduced)
    launch(name, x.dtype, (rows, out), (length, 1), out.size)
    ones = [1 if each in reduced else size for each, size in enumerate(x.shape)]
    return out.reshape(ones) if keepdims else out


def narrow_mean(x, axis, keepdims):
    return mean(x, axis, keepdims, name="narrow_mean")


def mean_grad(incoming, x, axis, keepdims):
    kept, reduced = split_axes(x, axis)
    grad = cupy.empty([x.shape[each] for each in kept + reduced], x.dtype)
    length = math.prod(x.shape[each] for each in reduced)
    launch("mean_grad", x.dtype, (cupy.ascontiguousarray(incoming), grad), (length, 1), grad.size)
    return grad.transpose(np.argsort(kept + reduced).tolist())


def index_sizes(x, index, axis):
    return index.size, x.shape[axis], math.prod(x.shape[axis % x.ndim + 1 :])


def index_select(x, index, axis):
    shape = list(x.shape)
    shape[axis] = index.size
    out = cupy.empty(shape, x.dtype)
    arrays = cupy.ascontiguousarray(x), cupy.ascontiguousarray(index, np.int64), out
    launch("index_select", x.dtype, arrays, index_sizes(x, index, axis), out.size)
    return out


def index_select_grad(incoming, x, index, axis):
    grad = cupy.zeros(x.shape, np.float32)
    arrays = cupy.ascontiguousarray(incoming), cupy.ascontiguousarray(index, np.int64), grad
    launch("index_select_grad", x.dtype, arrays, index_sizes(x, index, axis), incoming.size)
    return grad.astype(x.dtype)
