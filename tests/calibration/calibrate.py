"""Runs the corpus on the shipped specs, beside two usual tolerances, and prints the table.

python tests/calibration/calibrate.py [SEEDS]
"""

import sys
from collections import defaultdict

import numpy as np
from corpus_tools import F
from correct_kernels import CORRECT
from faulty_kernels import FAULTY

from ampcheck._audit.calls import tensors_of
from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._formats import format_of, widen
from ampcheck._judge.judge import judge_tensor
from ampcheck._oracle.budgets import defined, tied
from ampcheck._oracle.special_values import special_values
from ampcheck._oracle.ties import with_ties_like


def result_of(kernel, check, reference):
    attrs = dict(check.case.attrs)
    given = {name: x.astype(F) if format_of(x) else x for name, x in reference.inputs.items()}
    inputs = [given[name] if name in given else F(attrs.pop(name)) for name in check.case.op.inputs]
    if kernel.tensor != "out":
        inputs.insert(0, reference.cotangent.astype(F))
    with np.errstate(all="ignore"):
        result = np.asarray(kernel.function(*inputs, **attrs, fmt=check.format))
    return result if result.dtype.kind == "i" else reference.format_of(kernel.tensor).round(result)


def kernels_for(check, kernels):
    """Those whose tensor the case has. Of what ops gained later, the corpus knows only `ord`."""
    if set(check.case.op.later_attrs(check.case.attrs)) - {"ord"}:
        return []
    return [kernel for kernel in kernels if kernel.tensor in tensors_of(check)]


def is_ordinary(check):
    """Normal or uniform values of order 1, as people's own tests have them."""

    def plain(values):
        random = values.source in ("normal", "uniform") and not values.special
        random &= not (values.scaled or values.hide)
        scale = np.abs(values.normal or values.uniform or 1).max()
        return random and 0.5 <= scale <= 2

    return all(plain(x.values) for x in check.case.inputs.values() if x.dtype in (None, "fp32"))


def alarms(kernels, seed, baselines=None):
    """By kernel: which judges raised which alarm, as (judge, on ordinary inputs) -> a case."""
    found, by_op = defaultdict(dict), defaultdict(list)
    for kernel in kernels:
        by_op[kernel.op].append(kernel)
    for check in plan(Selection(list(by_op), seed=seed)):
        reference = reference_for(check)
        for kernel in kernels_for(check, by_op[check.spec.op]):
            tensor, seen = kernel.tensor, found[kernel]
            got = result_of(kernel, check, reference)
            raised = [
                name
                for name, objects in (baselines or {}).items()
                if objects(got, reference, tensor)
            ]
            if ("fail", is_ordinary(check)) not in seen:
                tied = with_ties_like(reference, {} if tensor == "out" else {tensor: got})
                tolerance = check.case.tolerance(check.format.name, tensor)
                raised.append(judge_tensor(got, tied, tensor, tolerance).status.value)
            for name in raised:
                seen.setdefault(
                    (name, is_ordinary(check)), f"{check.case.name} {check.format.name}"
                )
    return found


def assert_close_objects(**tolerance):
    import torch

    def objects(got, reference, tensor):
        expected, judged = reference.tight[tensor].value, defined(reference, tensor)
        # These rules know one right answer, so they are spared the elements that have several.
        if tensor != "out":
            judged = judged & ~tied(reference, tensor)
        elif expected.dtype.kind == "f" and (special := special_values(reference, tensor)):
            judged = judged & ~special.where
        dtype = getattr(torch, got.dtype.name)
        pair = (torch.tensor(widen(each[judged])).to(dtype) for each in (got, expected))
        try:
            torch.testing.assert_close(*pair, equal_nan=True, **tolerance)
        except AssertionError:
            return True
        return False

    return objects


def main(seeds):
    baselines = {
        "defaults": assert_close_objects(),
        "flat": assert_close_objects(atol=1e-2, rtol=1e-2),
    }
    runs = [alarms(FAULTY + CORRECT, seed, baselines) for seed in range(seeds)]
    judges = {"ampcheck `fail`": {"fail"}, "ampcheck `warn` or `fail`": {"warn", "fail"}}
    judges |= {"`assert_close` defaults": {"defaults"}, "atol = rtol = 1e-2": {"flat"}}

    def raised(run, kernel, names, ordinary_only):
        return any(name in names and (plain or not ordinary_only) for name, plain in run[kernel])

    print(f"| Judge | Caught, of {len(FAULTY)} faulty | On ordinary inputs alone ", end="")
    print(
        f"| Alarms, on {len(CORRECT)} correct | On ordinary inputs alone |\n|---|---|---|---|---|"
    )
    for title, names in judges.items():
        cells = [
            sum(over_seeds(raised(run, kernel, names, only) for run in runs) for kernel in kernels)
            for kernels, over_seeds in ((FAULTY, all), (CORRECT, any))
            for only in (False, True)
        ]
        print(f"| {title} | {' | '.join(map(str, cells))} |")
    print("\nFaulty kernels that do not fail on every seed:")
    print(
        ", ".join(
            f"{k.name} ({k.op})"
            for k in FAULTY
            if not all(raised(r, k, {"fail"}, False) for r in runs)
        )
    )
    print("\nAlarms on correct kernels:")
    for kernel in CORRECT:
        if own := {
            key: case
            for run in runs
            for key, case in run[kernel].items()
            if key[0] in ("warn", "fail")
        }:
            print(f"{kernel.name}: {own}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
