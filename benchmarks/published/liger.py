"""Kernels of liger-kernel, against the PyTorch code that they replace."""

import torch
import torch.nn.functional as F

from published.examples import in_fp32, normal


def liger_rms_norm(dtype):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    def kernel(x, weight):
        return LigerRMSNormFunction.apply(x, weight, 1e-6, 0.0, "llama", False)

    def reference(x, weight):  # Llama's, which rounds before the weight
        return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype) * weight

    return kernel, reference, (normal(2, 9, 200, dtype=dtype), normal(200, dtype=dtype, mean=1))


def liger_add_rms_norm(dtype):
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    def kernel(x, residual, weight):
        return LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-6)

    def reference(x, residual, weight):
        total = x + residual
        return F.rms_norm(total.float(), x.shape[-1:], eps=1e-6).to(x.dtype) * weight, total

    rows = [normal(2, 9, 200, dtype=dtype) for _ in range(2)]
    return kernel, reference, (*rows, normal(200, dtype=dtype, mean=1))


def liger_layer_norm(dtype):
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return (
        lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, 1e-5),
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
        (normal(18, 200, dtype=dtype), normal(200, dtype=dtype, mean=1), normal(200, dtype=dtype)),
    )


def liger_group_norm(dtype):
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    return (
        lambda x, weight, bias: LigerGroupNormFunction.apply(x, weight, bias, 12, 3, 1e-5),
        in_fp32(lambda x, weight, bias: F.group_norm(x, 3, weight, bias)),
        (normal(4, 12, 50, dtype=dtype), normal(12, dtype=dtype, mean=1), normal(12, dtype=dtype)),
    )


def liger_softmax(dtype):
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (normal(18, 200, dtype=dtype),)


def liger_rope(dtype):
    from liger_kernel.ops.rope import LigerRopeFunction

    def reference(q, k, cos, sin):
        def turned(x):
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

        return turned(q), turned(k)

    def kernel(q, k, cos, sin):  # it works in place
        return LigerRopeFunction.apply(q.clone(), k.clone(), cos, sin)

    angles = (torch.arange(9.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 16)).repeat(1, 1, 2)
    heads = normal(2, 6, 9, 32, dtype=dtype), normal(2, 3, 9, 32, dtype=dtype)
    return kernel, reference, (*heads, angles.cos().to(dtype), angles.sin().to(dtype))


def liger_swiglu(dtype):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return (
        lambda a, b: LigerSiLUMulFunction.apply(a.clone(), b.clone()),  # backward writes to them
        lambda a, b: F.silu(a) * b,
        [normal(18, 200, dtype=dtype) for _ in range(2)],
    )


def liger_geglu(dtype):
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return (
        lambda a, b: LigerGELUMulFunction.apply(a.clone(), b.clone()),  # backward writes to them
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        [normal(18, 200, dtype=dtype) for _ in range(2)],
    )


def _targets(rows, classes):
    return torch.randint(classes, (rows,)).index_fill_(0, torch.tensor([1, 4]), -100)


def liger_cross_entropy(dtype):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    return (
        # It writes the gradient over the logits.
        lambda x, target: LigerCrossEntropyFunction.apply(x.clone(), target, None)[0],
        F.cross_entropy,
        (normal(18, 500, dtype=dtype), _targets(18, 500)),
    )


def liger_linear_cross_entropy(dtype):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return (
        lambda x, weight, target: LigerFusedLinearCrossEntropyFunction.apply(x, weight, target)[0],
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
        (normal(18, 64, dtype=dtype), normal(500, 64, dtype=dtype, std=0.125), _targets(18, 500)),
    )
