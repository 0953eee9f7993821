"""The fast path must say what the plain one says."""

import inspect
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers import normal, reference, run_of, stepwise_run, uniform

from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._formats import BF16, format_of, widen
from ampcheck._judge import groups
from ampcheck._judge.judge import Judge
from ampcheck._ops import OPS
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.blocks import blocks_of
from ampcheck._oracle.reference import directly
from ampcheck._oracle.tables import Table
from ampcheck._oracle.tuning import keep_freed_memory
from ampcheck._oracle.values import Provenance
from ampcheck._spec.users_op import users_op

FIGURES = ("max_abs", "max_rel", "max_ulp", "rel_l2")
SHARES = ("budget_used", "finite_budget_used")
COUNTS = ("judged", "unjudged", "blind", "outside", "unbounded")


def spoiled(tensors):
    """With one element of each float tensor far off."""
    copies = {name: x.copy() for name, x in tensors.items()}
    for x in copies.values():
        if format_of(x) and x.size:
            x.flat[x.size * 2 // 3] = 777
    return copies


def assert_same(plain, fast, where, in_parts):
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
        # Where parts are added up, each has a last rounding of its own in the budget.
        shares = pytest.approx(
            [getattr(one, n) or 0 for n in SHARES], rel=0.05 if name in in_parts else 1e-4, abs=1e-6
        )
        assert [getattr(other, n) or 0 for n in SHARES] == shares, (where, name)
        if one.status != "warn" and one.outside in (0, 1):
            assert (other.status, other.reason) == (one.status, one.reason)
            assert other.detail == without_patterns(one, other).detail
        if one.outside == 1:
            assert other.worst.index == one.worst.index, (where, name)


def without_patterns(whole, in_blocks):
    """Where the errors lie, and what they look like, is told only of a tensor that is not cut."""
    findings = (
        replace(x, region=y.region, facts={name: x.facts[name] for name in y.facts})
        for x, y in zip(whole.findings, in_blocks.findings, strict=True)
    )
    return replace(whole, findings=tuple(findings))


def cut_axes(cuts):
    return [at for at in cuts.axes if cuts.extent[at] > 1] if cuts else []


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.cut or op.fold])
@pytest.mark.slow
def test_blocks_give_the_figures_of_the_whole(op):
    checks = plan(Selection([op], dtypes=["bf16"]))
    small = [c for c in checks if all(np.prod(x.shape) < 5000 for x in c.case.inputs.values())]
    # The first two that can be cut, with one case of each template and one with NaN in it.
    chosen = {}
    for check in small:
        key = check.case.line, check.case.name.endswith("nan")
        if key in chosen or len(chosen) == 2:
            continue
        ref = reference_for(check)
        if not cut_axes(ref.cuts):
            continue
        chosen[key] = check
        good = run_of(ref, Float32())
        answers = [good, spoiled(good)]
        fast = Judge(ref, large=0, block_size=ref.size // 3, threads=2).verdicts(answers)
        blocks = list(blocks_of(ref, list(good), ref.size // 3))
        # A fold's result is one block, which is computed from the parts that `regions` gives.
        parts = list(ref.cuts.regions(cut_axes(ref.cuts), ref.size // 3))
        assert min(len(blocks), len(parts)) > 1, check.case.name
        in_parts = {name for b in blocks if b.make().method is not directly for name in b.tensors}
        for one, other in zip(Judge(ref).verdicts(answers), fast, strict=True):
            assert_same(one, other, check.case.name, in_parts)
        # A kernel with no backward is cut along other axes, and more finely.
        (forward,) = Judge(ref, large=0, block_size=ref.size // 12).verdicts([{"out": good["out"]}])
        assert forward["out"].max_abs == pytest.approx(fast[0]["out"].max_abs, rel=1e-4, abs=1e-6)
    assert chosen


@pytest.mark.parametrize("op", ["softmax", "gelu", "layer_norm"])
@pytest.mark.slow
def test_stepwise_rounding_warns_in_blocks_too(op):
    inputs = [normal(64, 256), normal(256), normal(256)][: len(OPS[op].inputs)]
    ref = reference(op, *inputs, fmt=BF16)
    answers = [stepwise_run(ref)]
    (plain,), (fast,) = (
        Judge(ref).verdicts(answers),
        Judge(ref, large=0, block_size=4096).verdicts(answers),
    )
    assert len(list(blocks_of(ref, ["out"], 4096))) >= 8
    assert plain["out"].status == "warn"
    for name, one in plain.items():
        assert (fast[name].status, fast[name].detail) == (one.status, one.detail)
        assert [each.index for each in fast[name].next_worst] == [e.index for e in one.next_worst]


@pytest.mark.parametrize("op", ["layer_norm", "linear"])
@pytest.mark.slow
def test_shared_parameters_get_the_bounds_of_the_whole(op):
    weight = normal(9) if op == "layer_norm" else normal(2, 9)
    ref = reference(op, normal(3, 500, 9), weight, normal(len(weight)), cotangent=0.1)
    for block in blocks_of(ref, ["grad:weight", "grad:bias"], 100):
        assert block.make().method is not directly
        for name, region in block.regions.items():
            one, other = ref.tight[name], block.make().tight[name]
            np.testing.assert_allclose(other.value, one.value[region], rtol=1e-10)
            # Each part has a last rounding of its own.
            assert (abs(other.error / one.error[region] - 1.05) <= 0.05 + 1e-9).all()


FULL_REDUCTIONS = "sum mean nansum nanmean var std logsumexp vector_norm dot mse_loss cross_entropy"


@pytest.mark.parametrize("op", FULL_REDUCTIONS.split())
def test_a_full_reduction_is_judged_in_parts(op):
    x = uniform(6000) if op == "dot" else normal(300, 20, mean=1)
    second = np.arange(300) % 20 if op == "cross_entropy" else normal(*x.shape, seed=1) + 1
    attrs = {"ignore_index": 3} if op == "cross_entropy" else {}
    ref = reference(op, *[x, second][: len(OPS[op].inputs)], fmt=BF16, **attrs)
    assert len(list(blocks_of(ref, list(ref.tight), 1000))) > 6
    good = run_of(ref, Float32())
    off = {name: BF16.round(1.06 * widen(each)) for name, each in good.items()}
    answers = [good, stepwise_run(ref), off]
    passed, eager, failed = Judge(ref, large=0, block_size=1000).verdicts(answers)
    for name, whole in Judge(ref).verdicts([good])[0].items():
        assert (passed[name].status, failed[name].status) == ("pass", "fail"), name
        assert eager[name].status != "fail", name
        assert passed[name].rel_l2 == pytest.approx(whole.rel_l2, rel=1e-6)


def rms(x, weight):
    scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)
    return x * scale * weight, scale


def by_position(x):
    return x * np.cos(np.arange(len(x)))[:, None]


def late_rows_differ(x):
    return x * np.where(np.arange(len(x)) < 100, 1.0, 2.0)[:, None]


@pytest.mark.parametrize(
    ("formula", "follows"),
    [
        (rms, {"x": (0, None), "weight": (None,), "out": (0, None), "out:1": (0, None)}),
        (by_position, {"x": (None, 1), "out": (None, 1)}),
        (lambda x: x - x.mean(0) - x.mean(1, keepdims=True), None),
        (
            lambda x, weight: np.mean(np.square(x @ weight)),
            {"x": (0, None), "weight": (None,), "out": ()},
        ),
        # Its first rows look independent, which a failure has to check.
        (late_rows_differ, {"x": (0, 1), "out": (0, 1)}),
    ],
)
def test_a_users_op_is_cut_where_its_parts_are_independent(formula, follows):
    op = users_op("mine", formula, tuple(inspect.signature(formula).parameters))
    ref = reference(op, *[normal(128, 128), normal(128, seed=1)][: len(op.inputs)], fmt=BF16)
    assert (ref.cuts and ref.cuts.follows) == follows
    good = run_of(ref, Float32())
    passed, failed = Judge(ref, large=0, block_size=2000).verdicts([good, spoiled(good)])
    assert {each.status for each in passed.values()} == {"pass"}
    assert {each.status for each in failed.values()} == {"fail"}


def test_causal_attention_is_cut_along_its_queries():
    ref = reference("attention", *(normal(2, 96, 8, seed=n) for n in range(3)), causal=True)
    (plain,), (fast,) = (
        judge.verdicts([run_of(ref, Float32())])
        for judge in (Judge(ref), Judge(ref, large=0, block_size=5000))
    )
    assert len(list(blocks_of(ref, ["out"], 5000))) > 2
    for name, one in plain.items():
        assert (fast[name].status, fast[name].noise) == ("pass", pytest.approx(one.noise))


@pytest.mark.parametrize("cotangent", [None, 0.0, 1e-30, 1e30])
def test_a_table_is_left_where_a_gradient_is_not_proportional(cotangent):
    for x in (normal(4096, std=3), BF16.patterns()):
        ref = reference("gelu", x, fmt=BF16, cotangent=cotangent)
        for name, found in ref.but(method=Table(ref)).tight.items():
            np.testing.assert_allclose(found.value, ref.tight[name].value, rtol=1e-9)
            np.testing.assert_allclose(found.error, ref.tight[name].error, rtol=1e-6)


def test_a_table_reports_a_jump_only_where_the_block_has_one():
    for x, jumps in (([1.0, -2], False), ([1.0, 0], True)):
        ref = reference("relu", x, fmt=BF16)
        assert (Provenance.JUMP in ref.but(method=Table(ref)).tight["grad:x"].provenance) == jumps


def test_a_wrong_shape_or_dtype_fails_in_blocks():
    ref = reference("exp", normal(64, 64))
    good = run_of(ref, Float32())
    wrong = {"out": good["out"].ravel(), "grad:x": good["grad:x"].astype(np.float32)}
    (found,) = Judge(ref, large=0, block_size=1000).verdicts([wrong])
    assert [each.reason for each in found.values()] == ["wrong_shape", "wrong_dtype"]


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        *((name, {"axis": -1}) for name in ("mean", "softmax")),
        *((OPS[name], {}) for name in ("add", "rms_norm", "sum", "var", "mse_loss")),
        (users_op("mine", rms, ("x", "weight")), {}),
    ],
    ids=lambda each: getattr(each, "name", None),
)
@pytest.mark.slow
def test_working_memory_does_not_grow(op, attrs, monkeypatch, request):
    # The pooled slices have a ceiling, which these sizes would not reach.
    monkeypatch.setattr(groups, "_MOST_GROUPS", 256)
    groups.groups_of.cache_clear()
    request.addfinalizer(groups.groups_of.cache_clear)
    keep_freed_memory()  # its one large allocation is not working memory

    def peak(rows):
        names = (OPS[op] if isinstance(op, str) else op).inputs
        inputs = (normal(512) if name == "weight" else normal(rows, 512) for name in names)
        ref = reference(op, *inputs, **attrs)
        answers, cotangents = [run_of(ref, Float32())], ref.cotangents
        fresh = ref.but(draw_cotangent=lambda name, *_: cotangents[name])
        tracemalloc.start()
        Judge(fresh, large=0, block_size=2**16).verdicts(answers)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(2048) < 1.25 * peak(256)
