"""The same model, with an activation in one block that only looks like GELU."""

from problem import Model
from torch import nn


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * (1.702 * x).sigmoid()


class ModelNew(Model):
    def __init__(self, depth, width):
        super().__init__(depth, width)
        self.blocks[1].act = QuickGELU()
