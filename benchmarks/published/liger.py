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
    from liger_kernel.transformers.layer_norm import LigerLayerNorm

    # A new module's weights are ones, so under cotangents of ones its gradient cancels to 0.
    kernel, reference = LigerLayerNorm(200, eps=1e-5, bias=True), torch.nn.LayerNorm(200)
    kernel.load_state_dict(reference.state_dict())
    return kernel.to(dtype), reference.to(dtype), (normal(14, 200, dtype=dtype),)


def liger_poly_norm(dtype):
    from liger_kernel.ops.poly_norm import LigerPolyNormFunction

    def kernel(x, weight, bias):
        return LigerPolyNormFunction.apply(x, weight, bias, 1e-6, False)

    def reference(x, weight, bias):
        cubic, square, linear = (F.rms_norm(x**n, x.shape[-1:], eps=1e-6) for n in (3, 2, 1))
        return weight[0] * cubic + weight[1] * square + weight[2] * linear + bias

    weight, bias = normal(3, dtype=dtype, mean=1 / 3, std=0.1), normal(dtype=dtype)
    return kernel, in_fp32(reference), (normal(18, 200, dtype=dtype), weight, bias)


def liger_group_norm(dtype):
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    return (
        lambda x, weight, bias: LigerGroupNormFunction.apply(x, weight, bias, len(bias), 3, 1e-5),
        in_fp32(lambda x, weight, bias: F.group_norm(x, 3, weight, bias)),
        (normal(4, 12, 50, dtype=dtype), normal(12, dtype=dtype, mean=1), normal(12, dtype=dtype)),
    )


def liger_softmax(dtype):
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (normal(18, 200, dtype=dtype),)


def liger_sparsemax(dtype):
    from liger_kernel.ops.sparsemax import LigerSparsemaxFunction

    def reference(x):
        ranked = x.sort(-1, descending=True).values
        thresholds = (ranked.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
        support = (ranked > thresholds).sum(-1, keepdim=True).clamp(min=1)
        return (x - thresholds.gather(-1, support - 1)).relu()

    args = (normal(18, 100, dtype=dtype),)
    return lambda x: LigerSparsemaxFunction.apply(x, -1), in_fp32(reference), args


def liger_rope(dtype):
    from liger_kernel.ops.rope import LigerRopeFunction

    def reference(q, k, cos, sin):
        def turned(x):
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

        return turned(q), turned(k)

    angles = (torch.arange(9.0)[:, None] * 1e4 ** -torch.linspace(0, 1, 16)).repeat(1, 1, 2)
    heads = normal(2, 6, 9, 32, dtype=dtype), normal(2, 3, 9, 32, dtype=dtype)
    args = *heads, angles.cos().to(dtype), angles.sin().to(dtype)
    # The cotangents are not named, since overwriting them does harm: see faults.py.
    return LigerRopeFunction.apply, reference, args, {"may_overwrite": ("q", "k")}


def liger_swiglu(dtype):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return (
        LigerSiLUMulFunction.apply,
        lambda a, b: F.silu(a) * b,
        [normal(18, 200, dtype=dtype) for _ in range(2)],
        {"may_overwrite": ("a", "b")},  # with their gradients
    )


def liger_geglu(dtype):
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return (
        LigerGELUMulFunction.apply,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        [normal(18, 200, dtype=dtype) for _ in range(2)],
        {"may_overwrite": ("a", "b")},  # with their gradients
    )


def liger_relu_squared(dtype):
    from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction

    args = (normal(18, 200, dtype=dtype),)
    return LigerReLUSquaredFunction.apply, lambda x: x.relu().square(), args


def _targets(rows, classes):
    return torch.randint(classes, (rows,)).index_fill_(0, torch.tensor([1, 4]), -100)


def liger_cross_entropy(dtype):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    return (
        lambda x, target: LigerCrossEntropyFunction.apply(x, target, None)[0],
        F.cross_entropy,
        (normal(18, 500, dtype=dtype), _targets(18, 500)),
        {"may_overwrite": "input"},  # with its gradient
    )


def liger_linear_cross_entropy(dtype):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return (
        lambda x, weight, target: LigerFusedLinearCrossEntropyFunction.apply(x, weight, target)[0],
        lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
        (normal(18, 64, dtype=dtype), normal(500, 64, dtype=dtype, std=0.125), _targets(18, 500)),
    )


def _log_probabilities(dtype):
    return torch.randn(18, 200).log_softmax(-1).to(dtype)


def liger_kl_div(dtype):
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    return (
        lambda x, target: LigerKLDivLossFunction.apply(x, target, "batchmean"),
        lambda x, target: F.kl_div(x.float(), target.float(), reduction="batchmean"),
        (_log_probabilities(dtype).requires_grad_(), _log_probabilities(dtype).exp()),
    )


def liger_jsd(dtype):
    from liger_kernel.ops.jsd import LigerJSDFunction

    def reference(log_q, log_p):
        log_m = ((log_p.exp() + log_q.exp()) / 2).log()
        halves = (
            F.kl_div(log_m, x, reduction="batchmean", log_target=True) for x in (log_p, log_q)
        )
        return sum(halves) / 2

    args = _log_probabilities(dtype).requires_grad_(), _log_probabilities(dtype)
    return LigerJSDFunction.apply, in_fp32(reference), args


def liger_tvd(dtype):
    from liger_kernel.ops.tvd import LigerTVDLossFunction

    return (
        LigerTVDLossFunction.apply,
        lambda p, q: (p.float() - q.float()).abs().sum() / 2 / len(p),
        (_log_probabilities(dtype).exp().requires_grad_(), _log_probabilities(dtype).exp()),
    )
