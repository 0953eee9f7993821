"""The exact run of Triton kernels."""

import functools
import importlib
import warnings
from pathlib import Path

import pytest

import ampcheck

pytestmark = pytest.mark.needs("torch", "triton")
SOURCE = Path(__file__).with_name("logic_kernels.py").read_text(encoding="utf-8").splitlines()


@pytest.fixture
def torch():
    (module := importlib.import_module("torch")).manual_seed(0)
    return module


@pytest.fixture
def kernels():
    return importlib.import_module("logic_kernels")


def line_of(comment):
    return f"logic_kernels.py:{1 + [x.endswith(comment) for x in SOURCE].index(True)}"


def rows_of(audit, *args, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return audit(*args, **options)
    except ampcheck.AuditError as error:
        return error.results


def row_of(kernel, reference, *args):
    def in_fp32(*xs):
        return reference(*(x.float() for x in xs)).to(xs[0].dtype)

    (row,) = rows_of(ampcheck.compare, kernel, in_fp32, args, vary=False)
    return row


@pytest.mark.parametrize(
    ("fault", "words"),
    [({}, None), ({"fewer": 1}, "0.012% too small"), ({"eps": 2.01e-4}, "0.01% too small")],
)
def test_faults_of_a_norm_that_hide_under_bf16(torch, kernels, fault, words):
    def reference(x):
        return torch.nn.functional.rms_norm(x, [4096], eps=1e-6)

    x = torch.nn.functional.normalize(torch.randn(4, 4096)) * 64
    row = row_of(functools.partial(kernels.rms_norm, **fault), reference, x.bfloat16())
    assert (row["reason"], row["logic"]) == (("wrong_logic", "wrong") if fault else (None, "right"))
    assert not words or words in row["detail"]


@pytest.mark.parametrize("draw", ["rand", "randn"])
def test_one_term_of_a_long_sum(torch, kernels, draw):
    x = getattr(torch, draw)(4, 65536).bfloat16()
    assert row_of(kernels.row_sums, lambda x: x.sum(1), x)["logic"] == "right"
    row = row_of(lambda x: kernels.row_sums(x, fewer=1), lambda x: x.sum(1), x)
    assert row["reason"] == "wrong_logic"


def test_a_spec_checks_logic_too(kernels, tmp_path):
    def logic(tolerance="auto", **fault):
        spec = tmp_path / "rms_norm.yaml"
        inputs = "{x: {shape: [2, 4096]}, weight: {shape: [4096], constant: 1}}"
        case = "{name: wide, inputs: " + inputs + ", attrs: {eps: 1.0e-6}}"
        spec.write_text(f"op: rms_norm\ntolerance: {{forward: {tolerance}}}\ncases: [{case}]\n")
        given = {"backend": "triton", "dtypes": "bf16", "places": "cpu"}
        rows = rows_of(
            ampcheck.check, lambda x, *_, **__: kernels.rms_norm(x, **fault), spec, **given
        )
        return rows[0]["status"], rows[0].get("logic")

    assert [logic(), logic(fewer=1)] == [("pass", "right"), ("fail", "wrong")]
    assert logic("{ulp: 2}", fewer=1) == ("pass", None)


def test_the_programs_and_the_store_of_the_wrong_elements(torch, kernels):
    row = row_of(
        lambda x: kernels.mapped(x, "rows").clone(), lambda x: x * 0.1, torch.randn(8, 64).half()
    )
    assert f"{line_of('the store')}, by programs 2 to 3, 6 (3 of 8) of map_kernel." in row["detail"]


def test_each_autotune_configuration_has_its_logic(torch, kernels):
    assert row_of(kernels.tuned, lambda x: x * 0.1, torch.randn(8, 64).half())["logic"] == "wrong"


def test_an_accumulator_is_named(torch, kernels):
    kernel = functools.partial(kernels.row_sums, kind=kernels.tl.bfloat16, block=4)
    row = row_of(kernel, lambda x: x.sum(1), torch.rand(16, 256).bfloat16())
    assert (row["reason"], row["logic"]) == ("noisier", "right")
    assert f"{line_of('the sum')} accumulates in bf16: 100%" in row["detail"]


def test_an_atomic_and_tf32_are_named(torch, kernels):
    row = row_of(kernels.column_sums, lambda x: x.sum(0), torch.rand(64, 64).half())
    assert f"{line_of('the atomic')} accumulates in fp16" in row["detail"]
    row = row_of(kernels.product, torch.mm, torch.randn(32, 32), torch.randn(32, 32))
    assert f"{line_of('the product')} multiplies in tf32" in row["detail"]


def test_roundings_are_off_in_memory_between_launches(torch, kernels):
    def kernel(a, b):
        return kernels.product(kernels.product(a, b).t().contiguous() / 3, b)

    row = row_of(kernel, lambda a, b: (a @ b).t() / 3 @ b, *torch.randn(2, 32, 32).bfloat16())
    assert (row["noise"] > 1.3, row["logic"]) == (True, "right")


@pytest.mark.parametrize(
    ("way", "reference", "why"),
    [
        ("narrow_constant", lambda x: x * 0.1, None),
        ("exp2", lambda x: (8 * x).exp(), None),
        (
            "fp8",
            lambda x: (x * 3).to(importlib.import_module("torch").float8_e4m3fn).float() * 0.1,
            None,
        ),
        ("sort", lambda x: x.sort().values * 0.1, None),
        ("folded_constant", lambda x: x * 1.0001, "a constant"),
        ("bits", lambda x: x * 0.1, "the bits of floats"),
        ("random", lambda x: x * 0.1, "random numbers"),
        ("magic", lambda x: x.round(), "roundings are a part"),
        ("fp8", lambda x: x * 0.3, "rounds to e4m3"),
    ],
)
def test_sound_logic_is_right_or_said_to_be_unchecked(torch, kernels, way, reference, why):
    x = (torch.randn(8, 64) / (4 if way == "exp2" else 1)).half()
    row = row_of(lambda x: kernels.mapped(x, way), reference, x)
    assert row["logic"] == ("unchecked" if why else "right"), row["detail"]
    assert not why or why in row["detail"]


def test_an_atomic_maximum_works_on_bits_and_is_still_right(torch, kernels):
    x = torch.randn(8, 64).half()
    assert row_of(kernels.column_maxima, lambda x: x.amax(0) * 0.1, x)["logic"] == "right"


def test_a_baseline_that_knows_a_fault_as_over_budget_still_holds():
    from ampcheck._gate.record import Entry
    from ampcheck._gate.worsening import worsening
    from ampcheck._results import Finding, Reason, Status, Verdict

    verdict = Verdict((Finding(Reason.OVER_BUDGET, said=""), Finding(Reason.WRONG_LOGIC)))
    entry = Entry(status=Status.FAIL, reason=Reason.OVER_BUDGET)
    assert worsening(verdict, entry, varies=False) is None
    assert worsening(verdict, Entry(status=Status.WARN, reason=Reason.BIASED), varies=False)
