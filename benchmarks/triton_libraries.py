"""Audits kernels of liger-kernel and fla-core with `ampcheck.compare`, forward and backward.

    python benchmarks/triton_libraries.py [NAME]...

Each function returns a kernel, its reference and the example's arguments.
"""

import sys
import time
import warnings
from collections import Counter

import torch
from published import KERNELS

import ampcheck


def audit(name, dtype, vary=True):
    """The rows, and the text of the error or the warning."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            rows = ampcheck.compare(*KERNELS[name](dtype), vary=vary)
        except ampcheck.AuditError as error:
            return error.results, str(error)
    return rows, "\n".join(str(x.message) for x in caught if x.category is ampcheck.AuditWarning)


if __name__ == "__main__":
    for name in sys.argv[1:] or KERNELS:
        for dtype in (torch.float16, torch.bfloat16):
            start = time.process_time()
            rows, text = audit(name, dtype)
            counts = dict(Counter(str(row["status"]) for row in rows))
            noise = {r["tensor"]: round(r["noise"] or 0, 1) for r in rows if r["case"] == "example"}
            print(f"{name} {dtype}: {counts}, noise {noise}, {time.process_time() - start:.0f} s")
            print(text, flush=True)
