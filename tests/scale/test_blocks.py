"""The fast path must say what the plain one says."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from ampcheck._oracle.summed import Summed
from helpers import normal, reference

from ampcheck._audit.plan import Selection, plan
from ampcheck._audit.references import reference_for
from ampcheck._formats import BF16, format_of
from ampcheck._judge.jury import Jury
from ampcheck._ops import OPS
from ampcheck._oracle.arithmetic import Float32, Stepwise
from ampcheck._oracle.blocks import blocks_of, size_of
from ampcheck._oracle.tables import Table

FIGURES = ("max_abs", "max_rel", "max_ulp", "budget_used", "finite_budget_used")
COUNTS = ("judged", "unjudged", "blind", "outside", "unbounded")


def results_of(ref, arithmetic):
    with np.errstate(all="ignore"):
        found = ref.run(arithmetic)
    kinds = {name: each.value.dtype for name, each in ref.tight.items()}
    return {
        name: ref.format_of(name).round(x) if kinds[name].kind == "f" else x.astype(kinds[name])
        for name, x in found.items()
    }


def spoiled(tensors):
    """With one element of each float tensor far off."""
    copies = {name: x.copy() for name, x in tensors.items()}
    for x in copies.values():
        if format_of(x) and x.size:
            x.flat[x.size * 2 // 3] = 777
    return copies


def assert_same(plain, fast, where):
    assert plain.keys() == fast.keys()
    for name, one in plain.items():
        other = fast[name]
        assert (one.status == "pass") == (other.status == "pass"), (where, name)
        assert [getattr(other, n) for n in COUNTS] == [getattr(one, n) for n in COUNTS], (
            where,
            name,
        )
        # float64 sums in another order differ in their last bits, which is all of a zero error.
        figures = pytest.approx([getattr(one, n) or 0 for n in FIGURES], rel=1e-4, abs=1e-6)
        assert [getattr(other, n) or 0 for n in FIGURES] == figures, (where, name)
        if one.status != "warn" and one.outside in (0, 1):
            assert (other.status, other.reason, other.detail) == (
                one.status,
                one.reason,
                one.detail,
            )
        if one.outside == 1:
            assert other.worst.index == one.worst.index, (where, name)


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.inputs])
def test_blocks_give_the_figures_of_the_whole(op):
    checks = plan(Selection([op], dtypes=["bf16"]))
    small = [c for c in checks if all(np.prod(x.shape) < 5000 for x in c.case.inputs.values())]
    # One case of each template, and one with NaN in it.
    chosen = {(c.case.line, c.case.name.endswith("nan")): c for c in reversed(small)}
    for check in list(chosen.values())[-2:]:
        ref = reference_for(check)
        good = results_of(ref, Float32())
        answers = [good, spoiled(good)]
        fast = Jury(ref, large=0, block_size=size_of(ref) // 3, threads=2).verdicts(answers)
        for one, other in zip(Jury(ref).verdicts(answers), fast, strict=True):
            assert_same(one, other, check.case.name)
    assert chosen


@pytest.mark.parametrize("op", ["softmax", "gelu", "layer_norm"])
def test_stepwise_rounding_warns_in_blocks_too(op):
    inputs = [normal(64, 256), normal(256), normal(256)][: len(OPS[op].inputs)]
    ref = reference(op, *inputs, fmt=BF16)
    answers = [results_of(ref, Stepwise(BF16))]
    (plain,), (fast,) = (
        Jury(ref).verdicts(answers),
        Jury(ref, large=0, block_size=4096).verdicts(answers),
    )
    assert len(list(blocks_of(ref, ["out"], 4096))) >= 8
    assert plain["out"].status == "warn"
    for name, one in plain.items():
        assert (fast[name].status, fast[name].detail) == (one.status, one.detail)
        assert [each.index for each in fast[name].next_worst] == [e.index for e in one.next_worst]


@pytest.mark.parametrize("budget", ["tight", "sequential", "loose"])
def test_shared_parameters_get_the_bounds_of_the_whole(budget):
    ref = reference("layer_norm", normal(3, 500, 9), normal(9), normal(9), cotangent=0.1)
    summed = Summed(**ref.fields() | {"wrt": ("weight", "bias")}, block_size=1000)
    for name in ("grad:weight", "grad:bias"):
        one, other = getattr(ref, budget)[name], getattr(summed, budget)[name]
        np.testing.assert_allclose(other.value, one.value, rtol=1e-10)
        np.testing.assert_allclose(other.error, one.error, rtol=1e-10)


@pytest.mark.parametrize("cotangent", [None, 0.0, 1e-30, 1e30])
def test_a_table_is_left_where_a_gradient_is_not_proportional(cotangent):
    for x in (normal(4096, std=3), BF16.patterns()):
        ref = reference("gelu", x, fmt=BF16, cotangent=cotangent)
        for name, found in Table(ref).serving(ref).tight.items():
            np.testing.assert_allclose(found.value, ref.tight[name].value, rtol=1e-9)
            np.testing.assert_allclose(found.error, ref.tight[name].error, rtol=1e-6)


def test_a_wrong_shape_or_dtype_fails_in_blocks():
    ref = reference("exp", normal(64, 64))
    good = results_of(ref, Float32())
    wrong = {"out": good["out"].ravel(), "grad:x": good["grad:x"].astype(np.float32)}
    (found,) = Jury(ref, large=0, block_size=1000).verdicts([wrong])
    assert [each.reason for each in found.values()] == ["wrong_shape", "wrong_dtype"]


@pytest.mark.parametrize("op", ["mean", "softmax", "add", "rms_norm"])
def test_working_memory_does_not_grow(op):
    def peak(rows):
        shapes = {"x": (rows, 512), "y": (rows, 512), "weight": (512,)}
        attrs = {"axis": -1} if "axis" in OPS[op].attrs else {}
        ref = reference(op, *(normal(*shapes[name]) for name in OPS[op].inputs), **attrs)
        answers, cotangent = [results_of(ref, Float32())], ref.cotangent
        fresh = dataclasses.replace(ref, draw_cotangent=lambda _: cotangent)
        tracemalloc.start()
        Jury(fresh, large=0, block_size=2**16).verdicts(answers)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(2048) < 1.25 * peak(256)
