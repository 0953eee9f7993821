"""A fused RMSNorm for PyTorch: one autograd node with a backward of its own."""

import torch


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, square):
        scale = torch.rsqrt(square(x).mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, scale)
        return (x.float() * scale * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, incoming):
        x, weight, scale = ctx.saved_tensors
        normed = x.float() * scale
        weighted = incoming.float() * weight.float()
        grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        grad_weight = (incoming.float() * normed).reshape(-1, x.shape[-1]).sum(0)
        return grad_x.to(x.dtype), grad_weight.to(weight.dtype), None, None


def faulty(x, weight, eps):
    """Sums in fp32, as it should, but widens one step too late."""
    return FusedRMSNorm.apply(x, weight, eps, lambda x: x.square().float())


def fixed(x, weight, eps):
    return FusedRMSNorm.apply(x, weight, eps, lambda x: x.float().square())
