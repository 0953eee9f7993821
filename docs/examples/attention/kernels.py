"""Attention as tensor cores compute it: the weights are rounded before the second product."""

import torch


def sound(q, k, v, causal, scale, factors=1.0):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    weights = scores.softmax(-1).to(q.dtype).float()
    return (factors * (weights @ v.float())).to(q.dtype)


def faulty(q, k, v, causal, scale):
    factors = torch.ones(*q.shape[:-1], 1)
    factors[:, 1, 32:48] = 1.01
    return sound(q, k, v, causal, scale, factors)
