"""Audits kernels of liger-kernel and fla-core with a default `ampcheck.compare`.

    python benchmarks/triton_libraries.py [NAME]... [--dtype fp16|bf16] [--example-only] [--verbose]

Each kernel is interpreted on the CPU, forward and backward, and gets one line. Beside the verdict
stands what `torch.testing.assert_close` makes of the example. The exit status is 1 if a kernel
could not be audited, or has a `fail` that published/faults.py does not prove.
"""

import argparse
import contextlib
import sys
import time
import warnings
from collections import Counter
from unittest.mock import patch

import torch
from published import DTYPES, IN_FP16, KERNELS, example
from published.faults import is_proven

import ampcheck
from ampcheck._audit import check
from ampcheck._backends.triton_ import Triton
from ampcheck._triton import Launches

WORST_FIRST = "error", "fail", "warn", "pass"
TOLERANCES = {"default": {}, "1e-2": {"atol": 1e-2, "rtol": 1e-2}}


def audit(name, dtype, vary=True):
    """The rows, and the text of the error or the warning."""
    *call, options = example(name, dtype)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            rows = ampcheck.compare(*call, vary=vary, **options)
        except ampcheck.AuditError as error:
            return error.results, str(error)
    return rows, "\n".join(str(x.message) for x in caught if x.category is ampcheck.AuditWarning)


@contextlib.contextmanager
def time_in_exact_runs():
    """A context with a list of the seconds spent on the logic and on naming lines."""
    spent, with_logic = [], check.with_logic

    def timed(*args):
        start = time.process_time()
        found = with_logic(*args)
        spent.append(time.process_time() - start)
        return found

    with patch.object(check, "with_logic", timed):
        yield spent


def outputs_and_gradients(function, args):
    """What a user's test would compare, under seeded normal cotangents."""
    leaves = [x for x in args if x.requires_grad]
    if isinstance(function, torch.nn.Module):
        leaves += function.parameters()
    found = function(*(x.clone() for x in args))  # some kernels work in place
    outputs = found if isinstance(found, tuple) else (found,)
    values = [x.detach().clone() for x in outputs]
    torch.manual_seed(1)
    cotangents = [torch.randn(x.shape).to(x.dtype) for x in outputs]
    return [*values, *torch.autograd.grad(outputs, leaves, cotangents)]


def is_close(got, expected, tolerances):
    try:
        torch.testing.assert_close(got, expected, **tolerances)
    except AssertionError:
        return False
    return True


def closeness(name, dtype):
    """How many of the example's tensors `assert_close` accepts under each of TOLERANCES."""
    kernel, reference, args, _ = example(name, dtype)
    with Triton("cpu").launching(Launches()):
        got = outputs_and_gradients(kernel, args)
    pairs = list(zip(got, outputs_and_gradients(reference, args), strict=True))
    return ", ".join(
        f"{label} {sum(is_close(*pair, tolerances) for pair in pairs)}/{len(pairs)}"
        for label, tolerances in TOLERANCES.items()
    )


def verdict(rows):
    """The worst status, with its reasons."""
    statuses = {row["status"] for row in rows}
    worst = next((each for each in WORST_FIRST if each in statuses), "unchecked")
    if worst in ("pass", "unchecked"):
        return worst
    reasons = {row["reason"] for row in rows if row["status"] == worst}
    return f"{worst} ({', '.join(sorted(reasons))})"


def report(name, dtype, vary, verbose):
    """Prints a kernel's line, and returns whether it was audited and each `fail` has a proof."""
    start = time.process_time()
    with time_in_exact_runs() as exact:
        rows, text = audit(name, DTYPES[dtype], vary)
    seconds = time.process_time() - start
    counts = Counter(str(row["status"]) for row in rows)
    errors = [row["rel_l2"] for row in rows if row["case"] == "example"]
    error = max((each for each in errors if each is not None), default=float("nan"))
    unproven = [row for row in rows if row["status"] == "fail" and not is_proven(name, row)]
    fields = [
        f"{name:26} {dtype}",
        verdict(rows) + (f", {len(unproven)} WITHOUT PROOF" if unproven else ""),
        ", ".join(f"{count} {status}" for status, count in sorted(counts.items())),
        f"relative error {error:.1e}",
        f"{seconds:.1f} s, exact runs add {sum(exact) / (seconds - sum(exact)):.0%}",
        f"assert_close accepts: {closeness(name, DTYPES[dtype])}",
    ]
    print(" | ".join(fields), flush=True)
    if verbose:
        for row in unproven:
            print(f"  without proof: {row['case']} {row['tensor']} {row['reason']}")
        print(text, flush=True)
    return not (unproven or counts["error"]) and verdict(rows) != "unchecked"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(KERNELS))
    parser.add_argument("--dtype", choices=DTYPES, help="in place of each kernel's own")
    parser.add_argument("--example-only", action="store_true", help="compare with vary=False")
    parser.add_argument("--verbose", action="store_true", help="also print what compare says")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in KERNELS]:
        parser.error(f"no kernel is named {', '.join(unknown)}; --help lists them")
    explained = []
    for name in given.names or KERNELS:
        dtype = given.dtype or ("fp16" if name in IN_FP16 else "bf16")
        explained.append(report(name, dtype, not given.example_only, given.verbose))
    return 0 if all(explained) else 1


if __name__ == "__main__":
    sys.exit(main())
