"""Short ways to call `compare` and read its rows."""

import torch

from ampcheck import AuditError, compare

BF16 = torch.bfloat16
QUIET = ("pass", "skipped")


def randn(*shape, dtype=BF16, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def rows_of(*args, vary=False, **options):
    try:
        return compare(*args, vary=vary, strict=True, **options)
    except AuditError as error:
        return error.results


def outcomes(*args, **options):
    """By tensor: its reason if it is no pass."""
    rows = rows_of(*args, **options)
    return {r["tensor"]: "pass" if r["status"] == "pass" else r["reason"] for r in rows}


def failing_cases(*args, **options):
    return {
        row["case"] for row in rows_of(*args, vary=True, **options) if row["status"] not in QUIET
    }


def in_fp32(function):
    return lambda *xs: function(*(x.float() for x in xs)).to(xs[0].dtype)


def opaque(kernel):
    """The kernel behind NumPy, where no exact run follows it. Only the usual rules judge it."""

    def hidden(*xs):
        out = kernel(*xs)
        return torch.from_numpy(out.float().numpy()).to(out.dtype)

    return hidden
