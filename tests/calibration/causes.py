"""Explains the worst finding of each faulty kernel, and counts the causes named correctly.

python tests/calibration/causes.py [SEED]
"""

import dataclasses
import sys
from collections import Counter, defaultdict

import numpy as np
from calibrate import kernels_for, result_of
from cause_labels import CAUSES, label_of
from corpus_tools import F
from faulty_kernels import FAULTY
from held_out_kernels import HELD_OUT

from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.run import run
from ampcheck._audit.selection import Selection
from ampcheck._explain.causes import causes_of
from ampcheck._explain.target import worst_finding
from ampcheck._explain.trial import Trial
from ampcheck._formats import FP32, SPELLINGS, format_of
from ampcheck._judge.judge import judge_tensor
from ampcheck._oracle.ties import with_ties_like
from ampcheck._usercode import LiveCode


def worst_checks(kernels, seed):
    """By kernel, the check with its worst finding, as `explain` would choose it."""
    worst, by_op = {}, defaultdict(list)
    for kernel in kernels:
        by_op[kernel.op].append(kernel)
    for check in plan(Selection(list(by_op), seed=seed)):
        reference = reference_for(check)
        for kernel in kernels_for(check, by_op[check.spec.op]):
            if kernel in worst and worst[kernel][0][1] == np.inf:
                continue
            got = result_of(kernel, check, reference)
            tied = with_ties_like(reference, {} if kernel.tensor == "out" else {kernel.tensor: got})
            badness = judge_tensor(got, tied, kernel.tensor).badness
            if kernel not in worst or badness > worst[kernel][0]:
                worst[kernel] = badness, check
    return {kernel: check for kernel, (_, check) in worst.items()}


def as_users_kernel(kernel, check):
    """The check with the kernel as `--kernel` or `--kernel-grad`, templated on its dtype."""

    def call(*given, dtype=None, device=None, **attrs):
        floats = [x for x in given if not isinstance(x, float) and format_of(x)]
        fmt = SPELLINGS[np.dtype(dtype or floats[0].dtype).name]
        wide = [F(x) if isinstance(x, float) else x.astype(F) if format_of(x) else x for x in given]
        result = np.asarray(kernel.function(*wide, **attrs, fmt=fmt))
        result = result if result.dtype.kind == "i" else fmt.round(result)
        if kernel.tensor == "out":
            return result
        names = [name for name, x in check.case.inputs.items() if x.dtype in (None, FP32.name)]
        return [
            result if f"grad:{n}" == kernel.tensor else x
            for n, x in zip(names, floats[1:], strict=True)
        ]

    role = "kernel" if kernel.tensor == "out" else "kernel_grad"
    return dataclasses.replace(check, **{role: LiveCode(call)})


def named_causes(kernels, seed):
    for kernel, check in worst_checks(kernels, seed).items():
        finding = Trial.of(as_users_kernel(kernel, check), "builtin", "cpu", kernel.tensor)
        assert finding.verdict.is_finding, kernel.name
        yield kernel, causes_of(finding)


def held_out_causes(seed):
    for function, op, role, label in HELD_OUT:
        selection = Selection([op], places=["cpu"], seed=seed, **{role: function})
        checks = {check.key: check for check in plan(selection)}
        done = run(list(checks.values()), InlineExecutor())
        worst = worst_finding([result for each in done for result in each.results])
        check = checks[worst.op, worst.case, worst.dtype]
        runs = (Trial.of(check, "builtin", "cpu", worst.tensor) for _ in range(100))
        finding = next(each for each in runs if each.verdict.is_finding)
        yield function.__name__, label, causes_of(finding)


def tabulate(found):
    right, total = Counter(), Counter()
    for name, label, causes in found:
        named = label_of(causes)
        total[label] += 1
        right[label] += named == label
        if named != label:
            print(f"{name}: {label}, named {named}.", *(cause.evidence for cause in causes))
    print(*(f"{label}: {right[label]} of {count}" for label, count in total.items()), sep=", ")
    print(f"all: {right.total()} of {total.total()}\n", flush=True)


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    tabulate((k.name, CAUSES[k.name], causes) for k, causes in named_causes(FAULTY, seed))
    tabulate(held_out_causes(seed))
