"""Faulty NumPy kernels for `ampcheck explain`, which has since been tuned on them too.

They are model-written and model-labelled, without sight of the experiments: their author had read
the user documentation but not the code, and fixed the labels before running `explain` on any.
Each has one fault. Otherwise it computes in fp32 and rounds once to the type of its input.
"""

import itertools
import math

import numpy as np

_launches = itertools.count()


def _f32(x):
    return np.asarray(x).astype(np.float32)


def _dtype(*operands):
    return next(x.dtype for x in operands if hasattr(x, "dtype"))


def _smallest_normal(dtype):
    return 2.0**-14 if dtype == np.float16 else 2.0**-126


def _rows(x, axis):
    """Return x with the reduced axes merged into a last one."""
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    kept = moved.shape[: x.ndim - len(axes)]
    return moved.reshape(*kept, int(np.prod(moved.shape[len(kept) :])))


def _sum(x, axis=-1, keepdims=False):
    """Sum as well as a tree in fp32 does, in any layout."""
    return _f32(np.sum(x, axis=axis, keepdims=keepdims, dtype=np.float64))


def _running_sum(terms, dtype):
    """Sum along the last axis in one register of `dtype`."""
    if terms.shape[-1] == 0:
        return np.zeros((*terms.shape[:-1], 1), np.float32)
    return _f32(np.cumsum(terms.astype(dtype), axis=-1, dtype=dtype)[..., -1:])


def _shifted_exp(x, axis):
    return np.exp(_f32(x) - _f32(x).max(axis, keepdims=True, initial=-np.inf))


def _scheduler():
    """Return a generator that differs from launch to launch, and repeats from run to run."""
    return np.random.default_rng(next(_launches))


def softmax_narrow_denominator(x, axis):
    e = np.moveaxis(_shifted_exp(x, axis), axis, -1)
    return np.moveaxis(e / _running_sum(e, x.dtype), -1, axis).astype(x.dtype)


def embedding_grad_narrow_atomics(cotangent, weight, index):
    grad = np.zeros(weight.shape, weight.dtype)
    np.add.at(grad, index, cotangent)
    return grad


def matmul_narrow_between_tiles(x, y):
    total = np.matmul(_f32(x)[..., :0], _f32(y)[:0] if y.ndim == 1 else _f32(y)[..., :0, :])
    for k in range(0, x.shape[-1], 8):
        tile = y[k : k + 8] if y.ndim == 1 else y[..., k : k + 8, :]
        total = _f32((total + _f32(x[..., k : k + 8]) @ _f32(tile)).astype(x.dtype))
    return total.astype(x.dtype)


def hypot_narrow_squares(x, y):
    dtype = _dtype(x, y)
    squares = _f32(x) ** 2 + _f32(y) ** 2
    out = np.sqrt(_f32(squares.astype(dtype)))
    return np.where(np.isinf(_f32(x)) | np.isinf(_f32(y)), np.inf, out).astype(dtype)


def tanh_from_exp(x):
    e = np.expm1(2 * _f32(x))
    return (e / (e + 2)).astype(x.dtype)


def logsumexp_without_max(x, axis, keepdims):
    return np.log(_sum(np.exp(_f32(x)), axis, keepdims)).astype(x.dtype)


def var_from_moments(x, axis, correction, keepdims):
    n = np.float32(_rows(x, axis).shape[-1])
    mean, square = _sum(_f32(x), axis, keepdims) / n, _sum(_f32(x) ** 2, axis, keepdims) / n
    return ((square - mean * mean) * (n / np.maximum(n - correction, 0))).astype(x.dtype)


def elu_exp_minus_one(x, alpha):
    e = _f32(np.exp(_f32(x)).astype(x.dtype))
    return np.where(_f32(x) > 0, _f32(x), alpha * (e - 1)).astype(x.dtype)


def erfc_one_minus_erf(x):
    return (1 - _f32(np.vectorize(math.erf, otypes=[float])(_f32(x)))).astype(x.dtype)


def multiply_truncating_store(x, y):
    exact = _f32(x) * _f32(y)
    out = np.asarray(exact).astype(_dtype(x, y))
    away = np.isfinite(_f32(out)) & (np.abs(_f32(out)) > np.abs(exact))
    return (out.view(f"u{out.itemsize}") - away).view(out.dtype)


def log10_rounded_twice(x):
    return (_f32(np.log(_f32(x)).astype(x.dtype)) * np.float32(0.4342944819)).astype(x.dtype)


def rms_norm_rounded_before_weight(x, weight, eps):
    scale = 1 / np.sqrt(_sum(_f32(x) ** 2, keepdims=True) / x.shape[-1] + np.float32(eps))
    normed = (_f32(x) * scale).astype(x.dtype)
    return normed if weight is None else (_f32(normed) * _f32(weight)).astype(x.dtype)


def sqrt_denormals_are_zero(x):
    wide = _f32(x)
    wide = np.where(np.abs(wide) < _smallest_normal(x.dtype), wide * 0, wide)
    return np.sqrt(wide).astype(x.dtype)


def softmax_flushing_store(x, axis):
    e = _shifted_exp(x, axis)
    out = e / _sum(e, axis, True)
    return np.where(out < _smallest_normal(x.dtype), 0, out).astype(x.dtype)


def leaky_relu_grad_flushing_store(cotangent, x, negative_slope):
    grad = _f32(cotangent) * np.where(_f32(x) > 0, 1, np.float32(negative_slope))
    return np.where(np.abs(grad) < _smallest_normal(x.dtype), 0, grad).astype(x.dtype)


def expm1_grad_from_output(cotangent, x):
    saved = _f32(np.expm1(_f32(x)).astype(x.dtype))
    return (_f32(cotangent) * (saved + 1)).astype(x.dtype)


def log_softmax_grad_from_output(cotangent, x, axis):
    shifted = _f32(x) - _f32(x).max(axis, keepdims=True, initial=-np.inf)
    saved = _f32((shifted - np.log(_sum(np.exp(shifted), axis, True))).astype(x.dtype))
    return (_f32(cotangent) - np.exp(saved) * _sum(_f32(cotangent), axis, True)).astype(x.dtype)


def elu_grad_from_output(cotangent, x, alpha):
    saved = _f32((alpha * np.expm1(_f32(x))).astype(x.dtype))
    return (_f32(cotangent) * np.where(_f32(x) > 0, 1, saved + alpha)).astype(x.dtype)


def cumsum_assuming_row_major(x, axis):
    memory = x.ravel(order="K").reshape(x.shape)
    return np.cumsum(_f32(memory), axis, dtype=np.float64).astype(x.dtype)


def abs_without_vector_tail(x):
    out = _f32(x).ravel()
    body = out.size // 8 * 8
    out[:body] = np.abs(out[:body])
    return out.reshape(x.shape).astype(x.dtype)


def add_ignoring_strides(x, y):
    a, b = (np.ravel(v, order="K").reshape(np.shape(v)) for v in (x, y))
    return (_f32(a) + _f32(b)).astype(_dtype(x, y))


def sum_with_lost_updates(x, axis, keepdims):
    rows = _f32(_rows(x, axis))
    landed = _scheduler().random(rows.shape[-1] // 256 + 1) > 0.05
    landed[0] = True
    out = _sum(np.where(np.repeat(landed, 256)[: rows.shape[-1]], rows, 0))
    return out.reshape(np.sum(_f32(x), axis, keepdims=keepdims).shape).astype(x.dtype)


def relu_into_uninitialised_output(x):
    stale = _scheduler().standard_normal(x.shape)
    return np.where(_f32(x) < 0, stale, _f32(x)).astype(x.dtype)


def normalize_without_barrier(x, axis, eps):
    wide = np.moveaxis(_f32(x), axis, -1).astype(np.float64)
    full, partial = (np.linalg.norm(v, axis=-1, keepdims=True) for v in (wide, wide[..., :32]))
    norm = np.where(_scheduler().random(full.shape) < 0.1, partial, full)
    return np.moveaxis(wide / np.maximum(norm, eps), -1, axis).astype(x.dtype)


def layer_norm_unbiased_variance(x, weight, bias, eps):
    n = x.shape[-1]
    centred = _f32(x) - _sum(_f32(x), keepdims=True) / n
    out = centred / np.sqrt(_sum(centred**2, keepdims=True) / max(n - 1, 1) + np.float32(eps))
    out = out if weight is None else out * _f32(weight)
    return (out if bias is None else out + _f32(bias)).astype(x.dtype)


def remainder_with_sign_of_dividend(x, y):
    return np.fmod(_f32(x), _f32(y)).astype(_dtype(x, y))


def round_half_away_from_zero(x):
    wide = _f32(x)
    tie = np.abs(wide - np.trunc(wide)) == 0.5
    return np.where(tie, np.trunc(wide) + np.sign(wide), np.rint(wide)).astype(x.dtype)


HELD_OUT = [
    (softmax_narrow_denominator, "softmax", "kernel", "accumulator"),
    (embedding_grad_narrow_atomics, "embedding", "kernel_grad", "accumulator"),
    (matmul_narrow_between_tiles, "matmul", "kernel", "accumulator"),
    (hypot_narrow_squares, "hypot", "kernel", "range"),
    (tanh_from_exp, "tanh", "kernel", "range"),
    (logsumexp_without_max, "logsumexp", "kernel", "range"),
    (var_from_moments, "var", "kernel", "cancellation"),
    (elu_exp_minus_one, "elu", "kernel", "cancellation"),
    (erfc_one_minus_erf, "erfc", "kernel", "cancellation"),
    (multiply_truncating_store, "multiply", "kernel", "rounding"),
    (log10_rounded_twice, "log10", "kernel", "rounding"),
    (rms_norm_rounded_before_weight, "rms_norm", "kernel", "rounding"),
    (sqrt_denormals_are_zero, "sqrt", "kernel", "flush"),
    (softmax_flushing_store, "softmax", "kernel", "flush"),
    (leaky_relu_grad_flushing_store, "leaky_relu", "kernel_grad", "flush"),
    (expm1_grad_from_output, "expm1", "kernel_grad", "rounded_output"),
    (log_softmax_grad_from_output, "log_softmax", "kernel_grad", "rounded_output"),
    (elu_grad_from_output, "elu", "kernel_grad", "rounded_output"),
    (cumsum_assuming_row_major, "cumsum", "kernel", "layout"),
    (abs_without_vector_tail, "abs", "kernel", "layout"),
    (add_ignoring_strides, "add", "kernel", "layout"),
    (sum_with_lost_updates, "sum", "kernel", "nondeterminism"),
    (relu_into_uninitialised_output, "relu", "kernel", "nondeterminism"),
    (normalize_without_barrier, "normalize", "kernel", "nondeterminism"),
    (layer_norm_unbiased_variance, "layer_norm", "kernel", "logic"),
    (remainder_with_sign_of_dividend, "remainder", "kernel", "logic"),
    (round_half_away_from_zero, "round", "kernel", "logic"),
]
