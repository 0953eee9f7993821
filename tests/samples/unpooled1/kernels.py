"""The baselines and results beside this file were written by the release with format 1."""

import numpy as np


def _product(factor):
    return lambda x, y: (x.astype(float) @ y.astype(float) * factor).astype(x.dtype)


def _flash(dropped=0, factor=1.0):
    def attention(q, k, v, causal, scale):
        keys = k.shape[-2] - dropped
        scores = q.astype(float) @ k[..., :keys, :].astype(float).mT * q.shape[-1] ** -0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out = weights.astype(np.float32).astype(q.dtype).astype(float) @ v[..., :keys, :].astype(
            float
        )
        return (factor * out / weights.sum(-1, keepdims=True)).astype(np.float32).astype(q.dtype)

    return attention


slightly_large, far_too_large = _product(1.002), _product(1.05)
flash, drops_a_key, scaled_flash = _flash(), _flash(dropped=1), _flash(factor=1.01)
