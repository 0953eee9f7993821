"""Every formula against witnesses that share no code with it."""

import functools
import itertools
import runpy

import mpmath
import numpy as np
import pytest
from helpers import HALVES, ROOT, catalogue, normal, outcome, reference, run_of, verdict

from ampcheck._audit.plan import plan
from ampcheck._audit.references import reference_for
from ampcheck._audit.selection import Selection
from ampcheck._formats import BF16, FP16, widen
from ampcheck._judge.judge import judge_tensor
from ampcheck._ops import OPS
from ampcheck._oracle.arithmetic import Float32
from ampcheck._oracle.budgets import defined
from ampcheck._oracle.ties import with_ties_like
from ampcheck._tensors import named_outputs
from ampcheck.backend import Unsupported

# Cases that leave an input out. In the bundled specs of older ops, they would break the kernels
# that users have written for those.
ALL_SPECS = [str(ROOT / "specs"), str(ROOT / "tests/oracle/optional")]


@pytest.mark.slow
@pytest.mark.longest
def test_builtin_fails_nowhere_and_no_op_is_blind():
    """One test, so that only one of pytest's processes runs the whole catalogue."""
    verdicts = catalogue("builtin")
    assert [key for key, found in verdicts.items() if found.status not in ("pass", "warn")] == []
    representable = {}
    for key, found in verdicts.items():
        op, *_, dtype, tensor = key.split("/")
        representable[op, dtype, tensor] = (
            representable.get((op, dtype, tensor)) or not found.reason
        )
    assert {op for op, _, _ in representable} == set(OPS)
    assert [key for key, sees in representable.items() if not sees] == []


@pytest.mark.slow
def test_builtin_passes_with_optional_inputs():
    assert {each.status for each in catalogue("builtin", ALL_SPECS[1]).values()} == {"pass"}


@functools.cache
def small_random_checks():
    """In fp32, where random values neither tie nor sit on a kink."""

    def suits(x):
        drawn = x.values.source in ("normal", "uniform") and not x.values.special
        drawn |= x.values.hide is not None
        drawn &= np.abs(x.values.normal or 0).max() < 1e6  # beyond, PyTorch's own forms cancel
        return np.prod(x.shape) <= (22_500 if x.values.hide else 15_000) and (
            drawn or x.dtype in ("int32", "int64", "bool")
        )

    checks = plan(Selection(ALL_SPECS, dtypes=["fp32"]))
    return [
        check
        for check in checks
        if all(map(suits, check.case.inputs.values())) or check.case.name == "planted"
    ]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("op", sorted(name for name, op in OPS.items() if not op.has_recipes))
def test_against_pytorch_in_float64(op):
    """PyTorch has no quantised ops in float64. Their witnesses are in tests/quantized."""
    import torch

    from ampcheck._backends.bindings import pytorch

    compared = 0
    for check in (each for each in small_random_checks() if each.spec.op == op):
        if op == "remainder" and "x" in check.case.attrs:
            continue  # PyTorch has no backward for a scalar dividend
        if (op, check.case.name) == ("cosine_similarity", "own_eps"):
            continue  # PyTorch's gradient is wrong there in every dtype: see library_faults.md
        if op in ("sort", "topk") and check.case.name == "masked":
            continue  # the hidden values tie, so any order of them is right
        ref, attrs = reference_for(check), dict(check.case.attrs)
        tensors = {name: torch.tensor(x) for name, x in ref.wide_inputs.items()}
        leaves = {
            f"grad:{n}": x.requires_grad_()
            for n, x in tensors.items()
            if f"grad:{n}" in ref.tight and n not in OPS[op].buffers
        }
        inputs = [tensors[name] if name in tensors else attrs.pop(name) for name in OPS[op].inputs]
        if OPS[op].told_dtype or not inputs:
            attrs |= {"dtype": torch.float64, "device": "cpu"}
        try:
            theirs = named_outputs(pytorch.bindings()[op](*inputs, **attrs))
        except Unsupported:
            continue
        if leaves:
            found = torch.autograd.grad(
                theirs["out"], [*leaves.values()], torch.tensor(widen(ref.cotangent))
            )
            theirs |= dict(zip(leaves, found, strict=True))
        tight = {n: x for n, x in ref.tight.items() if n[5:] not in OPS[op].buffers}
        theirs = dict(zip(tight, theirs.values(), strict=True))
        for name, estimate in tight.items():
            value, judged = widen(theirs[name].detach().numpy()), defined(ref, name)
            assert value.shape == estimate.value.shape
            ours = widen(estimate.value)
            with np.errstate(invalid="ignore"):
                # A thousandth of what fp32 may lose.
                close = np.abs(value - ours) <= 1e-3 * estimate.error + 1e-12 * np.abs(ours)
            close |= (value == ours) | (np.isnan(value) & np.isnan(ours))
            close |= np.isnan(ours) & (value == 0) & (not ref.op.defines_nan)  # a fully masked row
            assert close[judged].all(), (check.case.name, name)
            compared += judged.sum()
    assert compared


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


SAME_NAME = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh"
MPMATH = {
    **{name: getattr(mpmath, name) for name in SAME_NAME.split()},
    **{
        name: getattr(mpmath, name) for name in ("asinh", "acosh", "atanh", "erf", "erfc", "erfinv")
    },
    "digamma": mpmath.digamma,
    "lgamma": lambda x: mpmath.log(abs(mpmath.gamma(x))),
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "logit": lambda x: mpmath.log(x / (1 - x)),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * mpmath.ncdf(x),
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
    "log_sigmoid": lambda x: -mpmath.log1p(mpmath.exp(-x)),
    "mish": lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x))),
    "elu": lambda x: x if x > 0 else mpmath.expm1(x),
}


@pytest.mark.parametrize("op", MPMATH)
def test_unary_references_against_mpmath(op):
    x = widen(BF16.patterns())[::97]
    x = np.append(x[(np.abs(x) < 700) & (x != 0)], [-10, 0.99, -0.99])
    values = reference(op, x, fmt=BF16).tight["out"].value
    usable = np.isfinite(values)
    with mpmath.workdps(60):
        expected = [float(MPMATH[op](mpmath.mpf(each))) for each in BF16.nearest(x)[usable]]
    assert len(expected) > 10
    np.testing.assert_allclose(values[usable], expected, rtol=1e-11, atol=1e-300)


ONES, ZEROS = np.ones(2), np.zeros(2)
RIGHT_VALUES = [
    ("mean", BF16, [np.ones(4096)], {}, "out", 1),
    ("sum", FP16, [np.ones((4096, 2))], {"axis": 0}, "out", 4096),
    ("cumsum", FP16, [np.ones(4096)], {}, "out", 4096),
    ("var", FP16, [np.resize([1.0, -1], 70000)], {"correction": 0}, "out", 1),
    ("std", FP16, [[300.0, -300]], {"correction": 0}, "out", 300),
    ("std", FP16, [[1e-4, -1e-4]], {"correction": 0}, "out", 1.00017e-4),
    ("matmul", BF16, [np.ones((2, 2))] * 2, {}, "out", 2),
    ("linspace", FP16, [], {"start": -40000.0, "stop": 40000.0, "num": 5}, "out", 40000),
    ("index_select", BF16, [ONES, np.ones(4096, int)], {}, "grad:x", 4096),
    ("layer_norm", BF16, [np.resize([1.0, -1], (4096, 2)), ONES, ZEROS], {}, "grad:bias", 4096),
    ("log_softmax", FP16, [np.zeros(70000)], {}, "out", -11.15625),
    ("cross_entropy", FP16, [np.zeros((70000, 4)), np.zeros(70000, int)], {}, "out", 1.38629),
    ("prod", FP16, [[300, 300, 0.01, 0.01]], {}, "out", 9.00385),
    (
        "group_norm",
        FP16,
        [np.resize([200.0, 201], (1, 2, 32, 32)), ONES, ZEROS],
        {},
        "out",
        0.99998,
    ),
    ("gelu", BF16, [[np.inf, np.inf]], {}, "out", np.inf),
    ("bce_with_logits", BF16, [[-6.0], [0.0]], {}, "out", 0.00247569),
    ("sigmoid", BF16, [[6.25]], {}, "grad:x", 0.00192302),
    ("gelu", FP16, [[200.0]], {"approximate": "tanh"}, "grad:x", 1),
    ("exp2", BF16, [[10.0, 15]], {}, "out", 32768),
    ("log", BF16, [[2.0**-130]], {}, "out", -90.1091),
    ("max", FP16, [[1, np.nan, 2]], {}, "out", np.nan),
    ("softplus", FP16, [[2.0]], {"beta": 2.0**-20}, "out", 726818),
    ("median", FP16, [[1.0, 2, 4, 9]], {}, "out", 3),
]


@pytest.mark.parametrize(("op", "fmt", "inputs", "attrs", "tensor", "last"), RIGHT_VALUES)
def test_the_right_value_of_each_known_fault(op, fmt, inputs, attrs, tensor, last):
    value = reference(op, *inputs, fmt=fmt, cotangent=1, **attrs).tight[tensor].value
    assert value.ravel()[-1] == pytest.approx(last, rel=5e-6, nan_ok=True)


def test_the_right_values_inside_linspace():
    assert reference("linspace", start=0.0, stop=1.0, num=70000).tight["out"].value[
        35000
    ] == pytest.approx(35000 / 69999)
    assert reference("linspace", start=-1.0, stop=1.0, num=1001).tight["out"].value[
        499
    ] == pytest.approx(-0.002)


def judged_with_ties(ref, **gradients):
    got = {
        f"grad:{name}": ref.precision.working.round(values) for name, values in gradients.items()
    }
    return {judge_tensor(each, with_ties_like(ref, got), name).status for name, each in got.items()}


@pytest.mark.parametrize("fmt", HALVES)
def test_tied_gradients_keep_the_cotangents_sign_and_sum(fmt):
    ref = reference("max", [[3.0, 1, 3, 3], [3, 0, 2, 1]], fmt=fmt, axis=-1, cotangent=[1, -2])
    for right in ([1, 0, 0, 0], [0, 0, 0, 1], [1 / 3, 0, 1 / 3, 1 / 3], [0.25, 0, 0.75, 0]):
        assert judged_with_ties(ref, x=[right, [-2, 0, 0, 0]]) == {"pass"}
    for wrong in ([1, 0, 1, 1], [0, 0, 0, 0], [2, 0, -1, 0], [0.5, 0.5, 0, 0], [0.3, 0, 0.3, 0.3]):
        assert judged_with_ties(ref, x=[wrong, [-2, 0, 0, 0]]) == {"fail"}


def test_ties_between_two_inputs_and_in_a_sort():
    ref = reference("maximum", [1.0, 2], [1.0, 0], cotangent=1)
    assert judged_with_ties(ref, x=[0, 1], y=[1, 0]) == {"pass"}
    assert "fail" in judged_with_ties(ref, x=[1, 1], y=[1, 0])
    ref = reference("sort", [2.0, 1, 2], cotangent=[1, 2, -4])
    assert judged_with_ties(ref, x=[2, 1, -4]) == judged_with_ties(ref, x=[-4, 1, 2]) == {"pass"}
    assert judged_with_ties(ref, x=[2, 1, 2]) == {"fail"}


@pytest.mark.parametrize("formula", [lambda x: x.max(), lambda x: np.sort(x)[-1]])
def test_ties_in_a_users_op_share_one_gradient(formula):
    ref = reference(formula, [3.0, 1, 3], cotangent=1)
    shares = [1, 0, 0], [0, 0, 1], [0.5, 0, 0.5], [1, 0, 1]
    assert [verdict(x, ref, "grad:x").status for x in shares] == ["pass", "pass", "pass", "fail"]


def test_indices_are_judged_by_the_values_they_select():
    def status(op, indices, tensor="out", **attrs):
        ref = reference(op, [[3.0, 1, 3, 2]], axis=-1, **attrs)
        return judge_tensor(np.array(indices, np.int32), ref, tensor).status

    assert [status("argmax", [i]) for i in (0, 2, 3, 4, -2)] == ["pass"] * 2 + ["fail"] * 3
    assert status("topk", [[2, 0]], "out:indices", k=2) == "pass"
    assert status("topk", [[0, 0]], "out:indices", k=2) == "fail"
    assert status("sort", [[1, 3, 2, 0]], "out:indices") == "pass"


@pytest.mark.parametrize("op", ["logsumexp", "log_softmax"])
def test_a_backward_that_reads_the_rounded_output_is_a_warning(op):
    ref = reference(op, normal(4, 4099), fmt=BF16, cotangent=1, axis=-1)
    x, out = widen(ref.inputs["x"]), BF16.nearest(ref.tight["out"].value)
    got = np.exp(x - out[:, None]) if op == "logsumexp" else 1 - np.exp(out) * 4099
    assert outcome(got, ref, "grad:x") == ("warn", "stepwise_rounding")


def test_a_gradient_beside_a_nan_result_is_unjudged():
    found = verdict([7, 1], reference("maximum", [1.0, 1], [np.nan, 0], cotangent=1), "grad:x")
    assert (found.status, found.unjudged) == ("pass", 1)


def test_the_page_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "docs/generate_ops.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()
    assert is_current, f"docs/ops.md is out of date. Run: {script['COMMAND']}"


def test_every_attribute_takes_two_values_in_the_specs():
    """Or a kernel that ignores one would pass."""
    seen = {(name, key): set() for name, op in OPS.items() for key in op.attrs}
    for check in plan(Selection(ALL_SPECS)):
        for key in check.case.op.attrs:
            seen[check.spec.op, key].add(check.case.attrs.get(key))
    assert [key for key, values in seen.items() if len(values) < 2] == []


def test_below_eps_cosine_similarity_is_linear():
    ref = reference("cosine_similarity", [0.25], [1.0], eps=0.5, cotangent=1)
    assert (ref.tight["out"].value, ref.tight["grad:x"].value) == (0.5, [2])


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.variants])
def test_each_variant_computes_the_same_op(op):
    """A wrong one would widen the loose budget unnoticed."""
    first, *rest = (each for each in small_random_checks() if each.spec.op == op)
    optional = [
        each
        for each in rest
        if each.spec.path.parent.name == "optional" or OPS[op].later_attrs(each.case.attrs)
    ]
    references = map(reference_for, [first, *optional])
    for ref, variant in itertools.product(references, OPS[op].variants):
        for name, got in run_of(ref, Float32(), variant).items():
            judged, expected = defined(ref, name), ref.tight[name].value
            np.testing.assert_allclose(got[judged], expected[judged], rtol=1e-3, atol=1e-4)


def test_fp32_overflow_in_another_customary_algorithm_is_a_warning():
    assert outcome([np.inf], reference("hypot", [1e30], [1e30], fmt=BF16)) == (
        "warn",
        "fp32_overflow",
    )
    assert outcome([np.inf], reference("hypot", [300.0], [300.0], fmt=FP16)) == (
        "fail",
        "not_finite",
    )
