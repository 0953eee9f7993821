"""Verdicts from both oracles, on PyTorch tensors."""

import warnings

import numpy as np
import torch

import ampcheck

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_ORDER = ["skipped", "pass", "unsupported", "warn", "fail", "error"]


def randn(*shape, dtype=BF16, grad=False, seed=None):
    random = torch.Generator().manual_seed(sum(shape) if seed is None else seed)
    return torch.randn(shape, generator=random).to(dtype).requires_grad_(grad)


def in_fp32(function, dtype=None):
    """The function between two casts, which is what a sound kernel computes."""

    def between_casts(*args):
        found = function(*(x.float() if x.is_floating_point() else x for x in args))
        return found.to(dtype or args[0].dtype)

    return between_casts


def _rows(judge, *args, **options):
    try:
        with warnings.catch_warnings(action="ignore", category=ampcheck.AuditWarning):
            return judge(*args, **options)
    except ampcheck.AuditError as error:
        return error.results


def compared(kernel, reference, *args, vary=False, **options):
    return _rows(ampcheck.compare, kernel, reference, args, vary=vary, **options)


def by_formula(got, formula, *inputs, **options):
    return _rows(ampcheck.assert_accurate, got, formula, *inputs, **options)


def worst(rows):
    return max(rows, key=lambda row: _ORDER.index(row["status"]))


def status(rows):
    return str(worst(rows)["status"])


def outcome(rows):
    """The worst row's reason, or `pass`."""
    row = worst(rows)
    return "pass" if row["status"] == "pass" else str(row["reason"])


def both(got, reference, formula, *inputs):
    """The statuses that a fixed answer gets from the two oracles."""
    options = (
        {} if got.dtype is inputs[0].dtype or not got.is_floating_point() else {"out_dtype": "fp32"}
    )
    with np.errstate(all="ignore"):
        rows = (
            compared(lambda *_: got, reference, *inputs),
            by_formula(got, formula, *inputs, **options),
        )
    return {status(each) for each in rows}


def with_value(x, index, value):
    x = x.clone()
    x[index] = value
    return x


class WithGradient(torch.autograd.Function):
    """`forward(*args)`, whose gradients are `backward(cotangent, *args)`."""

    @staticmethod
    def forward(ctx, forward, backward, *args):
        ctx.backward = backward
        ctx.save_for_backward(*args)
        return forward(*args)

    @staticmethod
    def backward(ctx, incoming):
        found = ctx.backward(incoming, *ctx.saved_tensors)
        return None, None, *(found if isinstance(found, tuple) else (found,))


def with_gradient(forward, backward):
    return lambda *args: WithGradient.apply(forward, backward, *args)
