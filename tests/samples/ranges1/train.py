import torch


class Gain(torch.nn.Module):
    def forward(self, x):
        return x * 256


x = torch.tensor([0.25, 4.0], dtype=torch.float16, requires_grad=True)
Gain()(x).backward(torch.tensor([1.0, 512.0], dtype=torch.float16))
