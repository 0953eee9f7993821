"""Three properties of a verdict that hold for any reference and any input."""

import itertools
import random

import pytest
import torch
from expressions import Example, example, largest, nearest
from torch import inf, nan

ORACLES = pytest.mark.parametrize("oracle", [Example.by_pytorch, Example.by_numpy])
SEVERITY = {"pass": 0, "warn": 1, "fail": 2}


def _generator(seed):
    return torch.Generator().manual_seed(seed)


@ORACLES
@pytest.mark.parametrize("seed", [*range(50), 302, 493])  # those two have long runs of ties
def test_the_exact_result_passes(seed, oracle):
    given = example(seed)
    for name, row in oracle(given, lambda truth: truth.rounded).items():
        assert row["status"] == "pass", f"{name} is {row['status']} {row['reason']}: {given}"


def _ulp(truth):
    info = torch.finfo(truth.eager.dtype)
    return truth.exact.abs().clamp(min=info.smallest_normal) * info.eps


ERRORS = {
    "eager": lambda truth, noise: truth.eager.double() - truth.exact,
    "relative": lambda truth, noise: noise * _ulp(truth),
    "absolute": lambda truth, noise: noise * _ulp(truth).nan_to_num(0, 0, 0).mean(),
    "gain": lambda truth, noise: _ulp(truth) * truth.exact.sign(),
    "a few": lambda truth, noise: 4 * noise * _ulp(truth) * (noise.abs() > 2),
}


def shrunk(errors, size, shrinks, each_its_own, seed):
    """A kernel with such errors, shrunk so many times. Each time it gets closer, or stays."""

    def kernel(truth):
        exact, dtype, generator = truth.exact, truth.eager.dtype, _generator(seed)
        noise = torch.randn(exact.shape, generator=generator)
        got = nearest(exact + size * ERRORS[errors](truth, noise), dtype)
        got = torch.where(got.isfinite() & truth.rounded.isfinite(), got, truth.rounded)
        for _ in range(shrinks):
            factor = torch.rand(exact.shape, generator=generator) if each_its_own else 0.5
            got = torch.where(got.isfinite(), nearest(exact + factor * (got - exact), dtype), got)
        return got

    return kernel


@ORACLES
@pytest.mark.parametrize("seed", range(100, 116))
def test_a_closer_kernel_gets_no_worse_verdict(seed, oracle):
    """Shrinking only the errors of one sign is left out: that makes a bias, which is a finding."""
    rng = random.Random(seed)
    examples = map(example, itertools.count(seed, 10**6))
    given = next(each for each in examples if not each.truths()[0].scores)
    errors, each_its_own = rng.choice(list(ERRORS)), rng.random() < 0.5
    size = 2 ** rng.uniform(0, 6 if given.dtype is torch.float32 else 3)
    found = [oracle(given, shrunk(errors, size, n, each_its_own, seed)) for n in range(4)]
    for name in found[0]:
        severities = [SEVERITY[rows[name]["status"]] for rows in found]
        reasons = [str(rows[name]["reason"] or "pass") for rows in found]
        assert severities == sorted(severities, reverse=True), (
            f"{name} gets {reasons} for {errors} errors times {size:.2f}, {each_its_own=}: {given}"
        )


def _wrong_floats(truth, kind):
    """Garbage for each element, and where it differs from the right answer."""
    far = max(16 * truth.scale, 2.0**-10) if truth.scale else 1
    value = {"nan": nan, "inf": inf, "-inf": -inf, "far": far, "-far": -far}[kind]
    wrong = nearest(torch.full_like(truth.exact, value), truth.eager.dtype)
    is_right = torch.isclose(wrong, truth.rounded, 0, 0, equal_nan=True)
    # A fully masked row may have the probabilities 0, and so their logarithms.
    is_logarithm = truth.name == "out" and not (truth.exact > 0).any()
    return wrong, ~(is_right | (truth.exact.isnan() & wrong.isneginf() & is_logarithm))


def _wrong_indices(truth, kind):
    """The index of the score that is furthest from the right one, or one out of range."""
    scores, right = truth.scores.exact, truth.exact.reshape(len(truth.exact), -1)
    if "far" not in kind:
        wrong = torch.full_like(truth.exact, -1 if kind == "-inf" else scores.shape[-1])
        return wrong, wrong != truth.exact
    gap, wrong = (scores[:, None] - scores.gather(-1, right)[..., None]).abs().max(-1)
    rounding = torch.finfo(truth.scores.eager.dtype).eps * truth.scale
    is_untied = gap > 16 * max(largest(truth.scores.eager - scores), rounding, 2.0**-24)
    return wrong.view_as(truth.exact), is_untied.view_as(truth.exact)


@ORACLES
@pytest.mark.parametrize("seed", [*range(200, 236), 989, 1240])  # a NaN at a tie, and ties of NaNs
def test_garbage_in_one_element_fails(seed, oracle):
    given, spoiled = example(seed), {}
    kind = random.Random(-seed).choice(["nan", "inf", "-inf", "far", "-far"])

    def with_garbage(unjudged):
        def kernel(truth):
            wrong, differs = (_wrong_indices if truth.scores else _wrong_floats)(truth, kind)
            places = differs.flatten().nonzero()[:, 0]
            places = places[torch.randperm(len(places), generator=_generator(seed))]
            places = places[: unjudged.get(truth.name, 0) + 1]
            spoiled[truth.name] = places.tolist()  # `compare` takes back a tensor that is stored
            got = truth.rounded.flatten().index_put((places,), wrong.flatten()[places])
            return got.view_as(wrong)

        return oracle(given, kernel)

    rows = with_garbage({})
    # Of one element more than a row counts as unjudged, at least one is judged.
    missed = {name: row["unjudged"] for name, row in rows.items() if row["status"] != "fail"}
    if any(missed.values()):
        rows = with_garbage(missed)
    for name, row in rows.items():
        is_unjudged = row["status"] == "pass" and len(spoiled[name]) <= row["unjudged"]
        assert row["status"] == "fail" or is_unjudged, (
            f"{name} is {row['status']} {row['reason']} with {kind} at {spoiled[name][:3]}: {given}"
        )
