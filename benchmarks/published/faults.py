"""Proofs of the faults behind the benchmark's failures. They do not use ampcheck.

    python benchmarks/published/faults.py

Each runs a kernel on a tiny input in Triton's own interpreter, with plain PyTorch in float64 as the
truth. A control, the same call without the cause, must be right, so the interpreter is not to
blame. That interpreter has no bf16, so they use fp16 and fp32.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Fault:
    kernel: str
    rows: tuple[str, ...]  # patterns of "case tensor reason": the failures that it explains
    proof: Callable  # returns the kernel's result and the truth; `control=True` removes the cause
    error: float  # the relative error that it exceeds, and that the control stays 50 times below


FAULTS = []


def proves(kernel, *rows, error=0.05):
    def register(proof):
        FAULTS.append(Fault(kernel, rows, proof, error))
        return proof

    return register


def is_proven(kernel, row):
    """Whether a fault explains this row of that kernel's results."""
    failure = f"{row['case']} {row['tensor']} {row['reason']}"
    patterns = (each for fault in FAULTS if fault.kernel == kernel for each in fault.rows)
    return any(fnmatchcase(failure, each) for each in patterns)


def run(function, args, wrt=None, cotangent=1.0):
    """The output, or the gradient of argument number `wrt`."""
    args = [x.detach().requires_grad_(i == wrt or x.requires_grad) for i, x in enumerate(args)]
    out = function(*args)
    if wrt is None:
        return out.detach()
    incoming = torch.ones_like(out) * torch.tensor(cotangent)
    return torch.autograd.grad(out, args[wrt], incoming, materialize_grads=True)[0]


def both(kernel, reference, args, **which):
    """The kernel's result and the reference's in float64."""
    exact = run(reference, [x.double() for x in args], **which)
    return run(kernel, args, **which).double(), exact


@proves("liger_cross_entropy", "transposed grad:* *", "strided grad:* *", "strided_1 grad:* *")
def strided_logits_are_their_own_gradient(control):
    """ops/cross_entropy.py copies strided logits, then asks the copy if it `requires_grad`."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    logits, target = torch.full((2, 2), 3.0), torch.tensor([0, 0])
    return both(
        lambda x: LigerCrossEntropyFunction.apply(x, target, None)[0],
        lambda x: F.cross_entropy(x, target),
        [logits if control else logits.T],
        wrt=0,
    )


@proves("liger_cross_entropy", "*values=masked out *")
def a_masked_first_block_makes_the_loss_nan(control):
    """ops/cross_entropy.py takes exp(m - m_new), which is NaN while the running maximum is -inf."""
    from liger_kernel.ops.cross_entropy import MAX_FUSED_SIZE, LigerCrossEntropyFunction

    logits, target = torch.zeros(1, MAX_FUSED_SIZE + 2), torch.tensor([MAX_FUSED_SIZE])
    logits[0, : MAX_FUSED_SIZE - control] = -torch.inf
    return both(
        lambda x: LigerCrossEntropyFunction.apply(x, target, None)[0],
        lambda x: F.cross_entropy(x, target),
        [logits],
    )


@proves("liger_linear_cross_entropy", "* grad:weight frozen_input")
def a_head_on_a_frozen_model_gets_no_gradient(control):
    """ops/fused_linear_cross_entropy.py sums `grad_weight` only if `input_requires_grad`."""
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    target = torch.tensor([0])
    return both(
        lambda x, weight: LigerFusedLinearCrossEntropyFunction.apply(x, weight, target)[0],
        lambda x, weight: F.cross_entropy(F.linear(x, weight), target),
        [torch.ones(1, 1, requires_grad=control), torch.zeros(2, 1)],
        wrt=1,
    )


@proves("liger_rope", "* grad:* input_modified")
def rope_spoils_the_gradient_of_another_branch(control):
    """ops/rope.py's `rope_backward` turns the cotangent in place, and a sum shares it."""
    from liger_kernel.ops.rope import LigerRopeFunction

    def kernel(q):
        cos, sin = torch.zeros(1, 1, 2), torch.ones(1, 1, 2)  # a quarter turn
        turned = LigerRopeFunction.apply(q.clone(), q.detach().clone(), cos, sin)[0]
        return q + (turned * 1 if control else turned)  # a product makes a new cotangent

    def reference(q):
        return q + torch.stack([-q[..., 1], q[..., 0]], -1)

    return both(kernel, reference, [torch.ones(1, 1, 1, 2)], wrt=0)


def _group_norm(values, control, **which):
    """One channel, in fp16. The control is in fp32."""
    import triton.language as tl
    from liger_kernel.ops import group_norm

    args = torch.tensor(values)[:, None], torch.ones(1), torch.zeros(1)
    with patch.object(group_norm, "rsqrt", lambda x: tl.rsqrt(x)):  # there is no libdevice here
        return both(
            lambda x, w, b: group_norm.LigerGroupNormFunction.apply(x, w, b, 1, 1, 1e-5),
            lambda x, w, b: F.group_norm(x, 1, w, b),
            [x.float() if control else x.half() for x in args],
            **which,
        )


@proves("liger_group_norm", "* grad:bias over_budget")
def group_norm_sums_the_gradient_of_the_bias_in_bf16(control):
    """ops/group_norm.py casts each sample's `dB` to bf16, even in fp16, before it adds them."""
    return _group_norm([[0.0, 0.0]] * 2, control, wrt=2, cotangent=[[[257, 0]], [[-256, 0]]])


@proves("liger_group_norm", "* grad:weight over_budget")
def group_norm_sums_the_gradient_of_the_weight_in_bf16(control):
    """ops/group_norm.py does the same to `dW`."""
    return _group_norm([[8.0, -8.0]] * 2, control, wrt=1, cotangent=[[[257, 0]], [[-256, 0]]])


@proves("liger_group_norm", "* grad:x over_budget")
def group_norms_backward_is_in_16_bits(control):
    """ops/group_norm.py saves `Mean` and `RSTD` in the input's dtype, and computes with them."""
    return _group_norm([[4.0, 4.25, 5.0]], control, wrt=0, cotangent=[[[65, 64, 64]]])


@proves("liger_tvd", "* out over_budget", error=1e-4)
def the_fp32_loss_of_tvd_is_summed_in_16_bits(control):
    """ops/tvd.py subtracts and sums in the input's dtype, and only then widens the loss."""
    from liger_kernel.ops.tvd import LigerTVDLossFunction

    p, q = torch.tensor([[1.0, 0.0]]), torch.tensor([[2**-11, 1 - 2**-10]])
    args = [x if control else x.half() for x in (p, q)]
    return both(LigerTVDLossFunction.apply, lambda p, q: (p - q).abs().sum() / 2, args)


def check_that_maximum_drops_nan():
    """`tl.maximum` compiles to PTX's `max.f32`, which returns the operand that is not NaN."""
    import triton
    from liger_kernel.ops.relu_squared import _relu_squared_forward_kernel
    from triton.backends.compiler import GPUTarget

    types = {"Y_ptr": "*fp32", "Y_stride": "i32", "X_ptr": "*fp32", "X_stride": "i32"}
    sizes = {"n_cols": 2, "BLOCK_SIZE": 2}
    kernel = triton.JITFunction(_relu_squared_forward_kernel.fn)
    source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(sizes, "constexpr"), sizes)
    ptx = triton.compile(source, GPUTarget("cuda", 80, 32)).asm["ptx"]
    assert "max.f32" in ptx
    assert "max.NaN" not in ptx


def _maximum_as_compiled():
    """A patch that makes the interpreter drop NaN in `tl.maximum`, as compiled code does."""
    from triton.runtime.interpreter import InterpreterBuilder

    return patch.object(
        InterpreterBuilder, "create_maxnumf", lambda self, x, y: self.binary_op(x, y, np.fmax)
    )


@proves("liger_relu_squared", "nan out nan_lost")
def relu_squared_turns_nan_into_0(control):
    """ops/relu_squared.py calls `tl.maximum(x_row, 0)` without `propagate_nan`."""
    from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction

    x = torch.tensor([[-1 if control else torch.nan, 2.0]])
    with _maximum_as_compiled():
        return both(LigerReLUSquaredFunction.apply, lambda x: x.relu().square(), [x])


@proves("liger_sparsemax", "nan out nan_lost")
def sparsemax_turns_nan_into_0(control):
    """ops/sparsemax.py ends with `tl.maximum(..., 0.0)` without `propagate_nan`."""
    from liger_kernel.ops.sparsemax import LigerSparsemaxFunction

    x = torch.tensor([[1.5 if control else torch.nan, 2.0]])
    with _maximum_as_compiled():
        return both(
            lambda x: LigerSparsemaxFunction.apply(x, -1),
            lambda x: ((x - x.flip(-1) + 1) / 2).clamp(0, 1),  # the closed form for two logits
            [x],
        )


def is_near(got, exact, tolerance):
    return torch.allclose(got, exact, rtol=tolerance, atol=0, equal_nan=True)


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    check_that_maximum_drops_nan()  # nothing compiles once the interpreter has run
    for fault in FAULTS:
        got, exact = fault.proof(control=False)
        print(f"{fault.proof.__name__}: got {got.flatten().numpy()}, not {exact.flatten().numpy()}")
        assert not is_near(got, exact, fault.error)
        assert is_near(*fault.proof(control=True), fault.error / 50), "The control is wrong too."
