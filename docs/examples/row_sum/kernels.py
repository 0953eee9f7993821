"""A sum that works as a Triton kernel does: block by block, into an accumulator."""

import torch


def row_sum(x):
    total = torch.zeros(len(x), dtype=torch.float32)
    for block in range(max(x.shape[1] // 32, 1)):
        total += x[:, 32 * block : 32 * block + 32].float().sum(1)
    return total.to(x.dtype)
