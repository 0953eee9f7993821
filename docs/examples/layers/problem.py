"""A stack of residual blocks in bf16, in KernelBench's format."""

import torch
from torch import nn

depth, width, tokens = 3, 64, 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.act = nn.RMSNorm(width, eps=1e-6), nn.GELU()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth))).bfloat16()

    def forward(self, x):
        return self.blocks(x)


def get_inputs():
    return [torch.randn(tokens, width, dtype=torch.bfloat16)]


def get_init_inputs():
    return [depth, width]
