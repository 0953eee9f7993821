"""The judge does only the work that a kernel needs. That changes no status."""

import functools

import numpy as np
import pytest
import torch
from expressions import nearest
from judging import BF16, FP16, FP32, by_formula, compared, in_fp32, randn, status, with_value
from kernel_families import exactly, uniform
from scipy import special

from ampcheck._formats import FORMATS
from ampcheck._judge import pool, pooling
from ampcheck._judge.judge import Judge
from ampcheck._oracle.blocks import Block
from ampcheck._oracle.distances import DerivedBudget
from ampcheck._torch import exact, shadows

OPS = {
    "gate": (lambda x, y: x * x.sigmoid() * y, lambda x, y: x * special.expit(x) * y),
    "softmax": (lambda x, y: (x + y).softmax(-1), lambda x, y: special.softmax(x + y, -1)),
    "product": (lambda x, y: (x * y) @ y.T @ x,) * 2,
}


def answers(function, *args):
    """Sound, noisy, biased and faulty ones, several of them near a limit."""
    dtype, exact, eager = args[0].dtype, exactly(function, *args), function(*args).double()
    rounding = exact * torch.finfo(dtype).eps / 2 * (32 if dtype is FP32 else 1)
    found = {
        "exact": exact,
        "in fp32": in_fp32(function)(*args).double(),
        "eager": eager,
        "noisy": exact + 0.2 * rounding * uniform(exact),
        "noisier": exact + 2.5 * (eager - exact),
        "biased": exact + 0.2 * rounding,
        "truncated": exact - rounding,
        "one row off": with_value(exact, 3, (exact + 2 * rounding)[3]),
        "one element lost": with_value(exact, (3, 5), 0),
    }
    return {name: nearest(x, dtype) for name, x in found.items()}


@pytest.mark.parametrize("oracle", ["pytorch", "numpy"])
@pytest.mark.parametrize(
    ("op", "dtype", "rows"),
    [
        ("gate", BF16, 12),
        ("gate", FP16, 48),
        ("softmax", FP32, 12),
        ("softmax", BF16, 48),
        ("product", FP16, 12),
        ("product", BF16, 48),
    ],
    ids=str,
)
@pytest.mark.slow
def test_shortcuts_change_no_status(op, dtype, rows, oracle, monkeypatch):
    (function, formula), args = OPS[op], [randn(rows, 32, dtype=dtype, seed=n) for n in range(2)]

    def statuses():
        return {
            name: status(
                by_formula(got, formula, *args)
                if oracle == "numpy"
                else compared(lambda *_, got=got: got, in_fp32(function), *args)
            )
            for name, got in answers(function, *args).items()
        }

    with_shortcuts = statuses()
    assert {"pass", "fail"} <= set(with_shortcuts.values())
    in_full = functools.partialmethod(Judge.__init__, takes_shortcuts=False)
    monkeypatch.setattr(Judge, "__init__", in_full)
    assert statuses() == with_shortcuts


def uncut(reference, names, _):
    """A block's evidence is made anew for each pass."""
    return [Block(names, dict.fromkeys(names, ()), lambda: reference)]


@pytest.mark.parametrize(("op", "dtype"), [("gate", BF16), ("softmax", FP32)])
def test_pooling_less_and_sharing_evidence_change_no_figure(op, dtype, monkeypatch):
    function, args = OPS[op][0], [randn(24, 32, dtype=dtype, seed=n) for n in range(2)]
    kernels = answers(function, *args)
    seen, real = set(), pooling._is_a_twin

    def spy(*given):
        seen.add(found := real(*given))
        return found

    def figures():
        keys = "status", "reason", "detail", "detects", "noise", "gain", "budget_used", "blind"
        return [
            row[key]
            for got in map(kernels.get, ("exact", "eager", "one row off"))
            for row in compared(lambda *_, got=got: got, in_fp32(function), *args)
            for key in keys
        ]

    monkeypatch.setattr(pooling, "_is_a_twin", spy)
    quick = figures()
    assert seen == {True, False}
    monkeypatch.setattr(pooling, "_is_a_twin", lambda *_: False)
    monkeypatch.setattr(pool, "_BATCH", 1)
    monkeypatch.setattr(Judge, "__init__", functools.partialmethod(Judge.__init__, slices=uncut))
    assert figures() == [pytest.approx(x, 1e-5) if isinstance(x, float) else x for x in quick]


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_every_element_that_may_be_zero_is_found(fmt):
    random = np.random.default_rng(0)
    true = 2 ** random.uniform(fmt.min_exponent - fmt.precision - 2, fmt.max_exponent + 2, 4096)
    true[:4] = 0, np.inf, np.nan, -1
    error = np.abs(true) * random.choice([0, 0.01, 0.5, 0.75, 0.999, 1, 3], true.shape)
    with np.errstate(all="ignore"):
        budget = DerivedBudget(true, np.nan_to_num(error, posinf=0), fmt)
        expected = np.flatnonzero(budget.used(np.zeros(true.shape)) <= 1)
        assert budget.admitting_zero().tolist() == expected.tolist() != []


@pytest.mark.parametrize("factor", [1, 1.001, 1.05])
def test_an_exact_run_that_copies_and_multiplies_less_gives_the_same(factor, monkeypatch):
    def reference(x, y, factor=1):
        product = torch.addmm(x[:, :1], x, y.T).mul_(factor)
        return torch.bmm(product[None], y[None])[0].T.sum(0)

    def rows():
        args = [randn(8, 16, grad=True, seed=n) for n in range(2)]
        kernel = in_fp32(functools.partial(reference, factor=factor))
        return list(compared(kernel, in_fp32(reference), *args))

    quick = rows()
    assert {row["logic"] for row in quick} == {"right" if factor == 1 else "wrong"}
    monkeypatch.setattr(exact, "_PRODUCTS", ())
    monkeypatch.setattr(shadows.Shadows, "_can_keep", lambda *_: False)
    assert rows() == quick
