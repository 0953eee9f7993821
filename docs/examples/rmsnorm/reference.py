import numpy as np


def rmsnorm(x, weight, eps=1e-6):
    """RMSNorm over the last axis."""
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps) * weight
