"""Judges kernels at the sizes of models, beside the rules that people use today.

python tests/calibration/model_sizes.py tuning|held_out [SEEDS AT SMALL SIZES] [AT MODEL SIZES]
"""

import functools
import importlib
import inspect
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from ampcheck._backends.registry import backend_class
from ampcheck._formats import FORMATS, format_of
from ampcheck._judge.judge import Judge
from ampcheck._machine import cores
from ampcheck._ops import OPS
from ampcheck._oracle.reference import Reference
from ampcheck._precision import Precision
from ampcheck._spec.users_op import users_op
from ampcheck._tensors import is_gradient, named_outputs

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Trial:
    """One kernel on one draw of the inputs."""

    problem: str
    kernel: str
    dtype: str
    is_sound: bool
    rows: dict  # ampcheck's verdicts, by output and gradient
    objections: set  # the rules in use today that reject it
    is_gross: bool  # 3 times the error of eager PyTorch, or a gain of 3 roundings

    @property
    def status(self):
        return max((each.status for each in self.rows.values()), key=lambda status: status.severity)


def tensors_of(kernel, inputs, problem, cotangent):
    """The outputs, then the gradients."""
    given = {
        name: x.clone().requires_grad_(name in problem.gradients) for name, x in inputs.items()
    }
    found = named_outputs(kernel(*given.values(), **problem.attrs))
    if problem.gradients:
        leaves = [given[name] for name in problem.gradients]
        incoming = cotangent(found["out"].shape).to(found["out"].dtype)
        gradients = torch.autograd.grad(found["out"], leaves, incoming, materialize_grads=True)
        found |= {f"grad:{name}": g for name, g in zip(problem.gradients, gradients, strict=True)}
    return {name: x.detach() for name, x in found.items()}


def audited(problem, dtype, inputs, answers, cotangent):
    """Each kernel's verdicts. They share one reference, as the backends of a run do."""
    download = backend_class("torch")("cpu").download
    arrays, *answers = ({n: download(x) for n, x in each.items()} for each in (inputs, *answers))
    op = OPS.get(problem.op) or users_op(problem.name, problem.op, tuple(inputs))
    attrs = {name: each.default for name, each in op.attrs.items()} | dict(problem.attrs)
    attrs |= dict.fromkeys(op.inputs.keys() - inputs.keys())
    formats = {name: format_of(x) for name, x in answers[0].items() if not is_gradient(name)}
    precision = Precision.of(FORMATS[dtype], arrays, formats)
    incoming = functools.cache(lambda _, shape, __: download(cotangent(shape)))
    reference = Reference(op, arrays, attrs, precision, incoming, problem.gradients)
    return Judge(reference, threads=cores()).verdicts(answers)


def objections(got, exact, eager):
    def differs(**tolerance):
        try:
            torch.testing.assert_close(got, exact.to(got.dtype), **tolerance)
        except AssertionError:
            return True
        return False

    ours, theirs = ((x.double() - exact).abs().max() for x in (got, eager))
    rules = {
        "`assert_close` defaults": differs(),
        "atol = rtol = 1e-2": differs(atol=1e-2, rtol=1e-2),
        "At most twice eager PyTorch's max error": not ours <= 2 * theirs,
    }
    return {rule for rule, objects in rules.items() if objects}


def is_gross(got, exact, eager):
    error, once = got.double() - exact, exact.to(got.dtype).double() - exact
    usual = max((eager.double() - exact).norm(), once.norm())
    gain = (error * exact).sum() / exact.square().sum()
    return bool(not error.norm() < 3 * usual or gain.abs() >= 3 * torch.finfo(got.dtype).eps / 2)


def trials(problem, size, dtype, seed, kernels, with_rules=True):
    random = np.random.default_rng(seed)

    def tensor(x):
        if x.dtype != np.float64:
            return torch.tensor(x)
        return torch.tensor(FORMATS[dtype].nearest(x)).to(DTYPES[dtype])

    def cotangent(shape):
        return tensor(np.asarray(np.random.default_rng([seed, 1]).normal(size=shape)))

    drawn = problem.draw(random, **size)
    inputs = {
        name: tensor(np.asarray(x)) for name, x in zip(names_of(problem), drawn, strict=False)
    }
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact, eager = (tensors_of(problem.eager, each, problem, cotangent) for each in (wide, inputs))
    answers = [tensors_of(kernel, inputs, problem, cotangent) for kernel in kernels.values()]
    verdicts = audited(problem, dtype, inputs, answers, cotangent)
    for name, got, rows in zip(kernels, answers, verdicts, strict=True):
        compared = list(zip(got.values(), exact.values(), eager.values(), strict=True))
        yield Trial(
            problem.name,
            name,
            dtype,
            name in problem.sound,
            rows,
            set().union(*(objections(*each) for each in compared if with_rules)),
            any(is_gross(*each) for each in compared),
        )


def names_of(problem):
    formula = OPS[problem.op].formula if isinstance(problem.op, str) else problem.op
    return list(inspect.signature(formula).parameters)


def at_model_sizes(problem, seed=0, with_rules=True):
    kernels = {**problem.sound, **problem.faulty}
    for size in problem.model_sizes:
        for dtype in problem.dtypes:
            yield from trials(problem, size, dtype, seed, kernels, with_rules)


def sound_over_seeds(problem, seeds, sizes):
    for seed in seeds:
        for size in sizes:
            for dtype in problem.dtypes:
                yield from trials(problem, size, dtype, seed, problem.sound)


def table(found):
    """Lines of Markdown."""
    columns = {
        "gross faults": [t for t in found if not t.is_sound and t.is_gross],
        "slight faults": [t for t in found if not t.is_sound and not t.is_gross],
        "sound kernels": [t for t in found if t.is_sound],
    }
    judges = {
        "ampcheck `fail`": lambda t: t.status == "fail",
        "ampcheck `warn` or `fail`": lambda t: t.status != "pass",
    }
    for rule in sorted(set().union(*(t.objections for t in found))):
        judges[rule] = lambda t, rule=rule: rule in t.objections
    yield f"| Rejected by | {' | '.join(f'Of {len(t)} {name}' for name, t in columns.items())} |"
    yield "|---|---|---|---|"
    for title, rejects in judges.items():
        yield f"| {title} | {' | '.join(str(sum(map(rejects, t))) for t in columns.values())} |"


def main(name, small_seeds=20, model_seeds=2):
    torch.set_num_threads(1)
    problems = importlib.import_module(f"{name}_problems").PROBLEMS
    found = [trial for problem in problems for trial in at_model_sizes(problem)]
    print(*table(found), sep="\n", flush=True)
    print_misses(found)
    for sizes, count in (("small_sizes", small_seeds), ("model_sizes", model_seeds)):
        seeds = range(1, int(count) + 1)
        again = [t for p in problems for t in sound_over_seeds(p, seeds, getattr(p, sizes))]
        statuses = Counter(str(row.status) for trial in again for row in trial.rows.values())
        print(f"\nRows of sound kernels at {sizes}, over {count} more seeds: {dict(statuses)}")
        print_misses(again)


def print_misses(found):
    for t in found:
        if t.status != ("pass" if t.is_sound else "fail"):
            kind = "sound" if t.is_sound else "gross" if t.is_gross else "slight"
            rows = {
                n: (r.reason, r.judged, round(r.noise, 1))
                for n, r in t.rows.items()
                if r.is_finding
            }
            print(f"{kind} {t.status}: {t.problem}, {t.kernel}, {t.dtype} {rows}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
