"""Quantised kernels in NumPy. Each faulty one differs from a sound one in one step."""

import numpy as np
from ml_dtypes import bfloat16

from ampcheck._oracle.tensor_cores import CARDS


def spread(scales, shape):
    """Blocks are even, or of 128 with a short last one."""
    scales = np.atleast_2d(scales.astype(np.float32))
    for axis, (length, count) in enumerate(zip(shape, scales.shape, strict=True)):
        block = 128 if length % count or -(-length // 128) == count else length // count
        scales = scales.take(np.arange(length) // block, axis)
    return scales


def dequantizing(x, y, x_scale, y_scale):
    x, y = x.astype(np.float32), y.astype(np.float32)
    return ((x * spread(x_scale, x.shape)) @ (y * spread(y_scale, y.shape))).astype(bfloat16)


def on_h100(x, y, x_scale, y_scale, every):
    """The simulated card is checked against recordings in tests/oracle."""
    a, b = np.broadcast_arrays(x.astype(np.float32)[:, None], y.astype(np.float32).T[None])
    core, zero = CARDS["H100"]["fp8"], np.zeros(a.shape[:2])
    parts = (slice(at, at + every) for at in range(0, len(y), every))
    total = sum(core.dot(a[..., at], b[..., at], zero, -6).astype(np.float32) for at in parts)
    return (total * x_scale * y_scale).astype(bfloat16)


def promoting(*inputs):
    return on_h100(*inputs, every=128)


def never_promoting(*inputs):
    return on_h100(*inputs, every=2**30)


def scale_of_the_block_before(x, y, x_scale, y_scale):
    return dequantizing(x, y, np.roll(x_scale, 1, axis=1), y_scale)


def transposed_scale(x, y, x_scale, y_scale):
    return dequantizing(x, y, x_scale, y_scale.T.reshape(y_scale.shape))


def stale_last_scale(x, y, x_scale, y_scale):
    return dequantizing(x, y, np.hstack([x_scale[:, :-1], x_scale[:, -2:-1]]), y_scale)


def int4(x, weight, scales, zeros, offsets, bits):
    codes = np.empty((2 * len(weight), weight.shape[1]), np.float32)
    codes[0::2], codes[1::2] = weight % 16, weight // 16
    codes -= 8 if zeros is None else spread(zeros, codes.shape)
    weights = codes * spread(scales, codes.shape)
    weights += 0 if offsets is None else spread(offsets, codes.shape)
    return (x.astype(np.float32) @ weights).astype(x.dtype)


def swapped_nibbles(x, weight, *rest, bits):
    return int4(x, weight << 4 | weight >> 4, *rest, bits)
