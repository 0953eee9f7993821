"""Judges the held-out quantised kernels, beside the rules that people use today.

python tests/calibration/narrow_formats.py [SEEDS]
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from held_out_quantized import PROBLEMS, spread

import ampcheck

# As torchao's and DeepGEMM's tests do, these two compare with the result before quantisation.
SQNR, SIMILARITY = "SQNR under 20 dB", "1 - similarity over 1e-3"
CLOSE = "`assert_close` defaults, against a sound kernel"


@dataclass(frozen=True)
class Trial:
    problem: str
    kernel: str
    is_sound: bool
    status: str
    objections: set  # the rules in use today that reject it


def stood_for(got):
    """A result in float64. A quantiser's values are multiplied by their scales."""
    values, *scales = got if isinstance(got, tuple) else (got,)
    found = (
        torch.tensor(values.astype(float)) if isinstance(values, np.ndarray) else values.double()
    )
    for each in scales:
        found = found * spread(each, found.shape)
    return found


def objections(got, sound, unquantized):
    dtype = torch.bfloat16 if isinstance(got, tuple) or got.itemsize == 1 else got.dtype
    got, sound = stood_for(got), stood_for(sound)
    try:
        torch.testing.assert_close(got.to(dtype), sound.to(dtype))
        is_close = True
    except AssertionError:
        is_close = False
    error = (got - unquantized).square().sum()
    rules = {
        CLOSE: is_close,
        SQNR: error <= unquantized.square().sum() / 100,
        SIMILARITY: error <= 1e-3 * (got.square() + unquantized.square()).sum(),
    }
    return {rule for rule, accepts in rules.items() if not accepts}


def status_of(problem, got, inputs):
    attrs = problem.attrs | ({"dtype": problem.dtype} if problem.dtype else {})
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = ampcheck.assert_accurate(got, problem.op, *inputs, **attrs)
    except ampcheck.AuditError as error:
        rows = error.results
    return max((row["status"] for row in rows), key=["pass", "warn", "fail"].index)


def trials(seed=0, only_sound=False):
    for problem in PROBLEMS:
        inputs, unquantized = problem.draw(torch.Generator().manual_seed(seed))
        kernels = problem.sound | ({} if only_sound else problem.faulty)
        results = {name: kernel(*inputs, **problem.attrs) for name, kernel in kernels.items()}
        first = next(iter(results.values()))
        for name, got in results.items():
            status, others = status_of(problem, got, inputs), objections(got, first, unquantized)
            yield Trial(problem.name, name, name in problem.sound, status, others)


def table(found):
    """Lines of Markdown."""
    faulty, sound = ([t for t in found if t.is_sound is each] for each in (False, True))
    judges = {
        "ampcheck `fail`": lambda t: t.status == "fail",
        "ampcheck `warn` or `fail`": lambda t: t.status != "pass",
    }
    for rule in (CLOSE, SQNR, SIMILARITY):
        judges[rule] = lambda t, rule=rule: rule in t.objections
    yield f"| Rejected by | Of {len(faulty)} faulty kernels | Of {len(sound)} sound kernels |"
    yield "|---|---|---|"
    for title, rejects in judges.items():
        yield f"| {title} | {sum(map(rejects, faulty))} | {sum(map(rejects, sound))} |"


def main(seeds=10):
    found = list(trials())
    print(*table(found), sep="\n", flush=True)
    again = [t for seed in range(1, int(seeds) + 1) for t in trials(seed, only_sound=True)]
    print(f"\nSound kernels over {seeds} more seeds: {dict(Counter(t.status for t in again))}")
    for t in found + again:
        if t.status != ("pass" if t.is_sound else "fail"):
            print(f"{'sound' if t.is_sound else 'faulty'} {t.status}: {t.problem}, {t.kernel}")


if __name__ == "__main__":
    main(*sys.argv[1:])
