"""What the tests of references in PyTorch share."""

import warnings

import pytest
import torch

import ampcheck

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PASS = {"pass"}
# `gpu` asks only for a driver.
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


def randn(*shape, dtype=BF16, grad=False, device="cpu"):
    return torch.randn(shape, device=device).to(dtype).requires_grad_(grad)


def rows_of(kernel, reference, *args, vary=False, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return ampcheck.compare(kernel, reference, args, vary=vary, **options)
    except ampcheck.AuditError as error:
        return error.results


def statuses(*args, **options):
    return {row["status"] for row in rows_of(*args, **options)}


def failing(*args, **options):
    return {row["tensor"] for row in rows_of(*args, **options) if row["status"] == "fail"}
