"""Kernels of fla-core other than its chunked ops."""

import torch
import torch.nn.functional as F

from published.examples import in_fp32, normal


def fla_l2norm(dtype):
    from fla.modules.norm.l2norm import l2norm

    reference = in_fp32(lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6))
    return l2norm, reference, (normal(2, 9, 3, 60, dtype=dtype),)


def fla_rms_norm(dtype):
    from fla.modules.norm.layernorm import rms_norm, rms_norm_ref

    return (
        lambda x, weight: rms_norm(x, weight, None),
        lambda x, weight: rms_norm_ref(x, weight, None, upcast=True),
        (normal(2, 9, 200, dtype=dtype), normal(200, dtype=dtype, mean=1)),
    )


def fla_rotary(dtype):
    from fla.modules.rotary.ops import rotary_embedding, rotary_embedding_ref

    angles = torch.arange(9.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 16)
    args = normal(2, 9, 3, 32, dtype=dtype), angles.cos().to(dtype), angles.sin().to(dtype)
    return rotary_embedding, rotary_embedding_ref, args


def fla_hgrn(dtype):
    from fla.ops.hgrn import fused_recurrent_hgrn

    def reference(x, g):
        states = [torch.zeros_like(x[:, 0])]
        for step in range(x.shape[1]):
            states.append(g[:, step].exp() * states[-1] + x[:, step])
        return torch.stack(states[1:], 1)

    decay = F.logsigmoid(torch.randn(2, 20, 48)).to(dtype).requires_grad_()
    args = normal(2, 20, 48, dtype=dtype), decay
    return lambda x, g: fused_recurrent_hgrn(x, g)[0], in_fp32(reference), args
