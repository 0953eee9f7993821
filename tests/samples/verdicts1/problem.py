import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)


dim = 4096


def get_inputs():
    return [torch.randn(dim)]


def get_init_inputs():
    return []
