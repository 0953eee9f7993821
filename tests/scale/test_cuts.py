"""Each op's declared cut and fold are true. This slices by hand, without the oracle's blocks."""

import dataclasses
import math

import numpy as np
import pytest
from helpers import ROOT, normal, reference, run_of

from ampcheck._formats import FP32, format_of
from ampcheck._judge.judge import Judge
from ampcheck._ops import OPS, Fold
from ampcheck._ops.cuts import by_element
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.regions import cuts_of
from ampcheck._spec.generate import make_inputs
from ampcheck._spec.load import load_spec
from ampcheck._tensors import named_outputs


def small_cases(name):
    """(inputs, attrs) of the op's specs, with random floats: constants would hide a wrong cut."""
    paths = [ROOT / folder / f"{name}.yaml" for folder in ("specs", "tests/oracle/optional")]
    random = np.random.default_rng(0)
    for case in (case for path in paths if path.exists() for case in load_spec(path).cases):
        if all(0 < math.prod(x.shape) < 5000 for x in case.inputs.values()):
            inputs = {
                key: random.uniform(0.1, 1.9, x.shape) if format_of(x) else x
                for key, x in make_inputs(case, FP32, seed=0).items()
            }
            yield inputs, case.attrs


def outputs(op, inputs, attrs):
    with np.errstate(all="ignore"):
        return named_outputs(op.formula(**inputs, **attrs))


def sliced(cuts, tensors, axis, span):
    return {
        name: x[tuple(span if at == axis else slice(None) for at in cuts.follows[name])]
        for name, x in tensors.items()
    }


def assert_close(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(1.0 * got, 1.0 * expected, rtol=1e-9, atol=1e-12)


def check_blocks(op, inputs, attrs):
    """Cuts each axis in two unequal blocks. Returns "cut" or "fold", or None if nothing splits."""
    cuts = cuts_of(op, inputs, attrs)
    axes = {at for name in cuts.inputs for at in cuts.follows[name]} - {None} if cuts else set()
    axes = [at for at in axes if cuts.extent[at] > 1]
    whole = outputs(op, inputs, attrs)
    for axis in axes:
        length = cuts.extent[axis]
        middle = max(length // 3, 1)
        spans = slice(middle), slice(middle, None)
        blocks = [sliced(cuts, cuts.inputs, axis, span) for span in spans]
        if fold := cuts.fold:
            parts = np.stack([outputs(fold.op, each, fold.attrs)["out"] for each in blocks])
            shares = np.array([middle, length - middle]) / length
            assert_close(fold.combine(parts, shares=shares), np.squeeze(whole["out"]))
            continue
        for block, span in zip(blocks, spans, strict=True):
            found = outputs(cuts.op, block, cuts.attrs)
            for name, expected in sliced(cuts, whole, axis, span).items():
                assert_close(found[name], expected)
    return ("fold" if cuts.fold else "cut") if axes else None


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.cut or op.fold])
@pytest.mark.filterwarnings("ignore:Degrees of freedom")  # the variance of one element
def test_blocks_give_what_the_whole_gives(name):
    op = OPS[name]
    checked = {check_blocks(op, *case) for case in small_cases(name)} - {None}
    declared = {rule for rule in ("cut", "fold") if getattr(op, rule)}
    assert checked == declared, f"specs/{name}.yaml needs a small case for each of {declared}"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("softmax", {"cut": by_element}),
        ("mean", {"fold": lambda op, inputs, attrs: Fold(op, attrs)}),
    ],
)
def test_a_wrong_rule_is_noticed(name, wrong):
    op = dataclasses.replace(OPS[name], **wrong)
    attrs = {key: parameter.default for key, parameter in op.attrs.items()}
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_blocks(op, {"x": normal(6, 9)}, attrs)


def test_an_op_that_declares_no_cut_is_judged_whole():
    ref = reference(dataclasses.replace(OPS["softmax"], cut=None), normal(64, 64))
    (verdicts,) = Judge(ref, large=0, block_size=100).verdicts([run_of(ref, Float32())])
    assert ref.cuts is None
    assert {each.status for each in verdicts.values()} == {"pass"}


def test_a_norm_folds_when_the_case_leaves_out_its_order():
    attrs = {"axis": None, "keepdims": False}
    assert check_blocks(OPS["vector_norm"], {"x": normal(6, 9)}, attrs) == "fold"
