import functools
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import normal

import ampcheck
from ampcheck import AuditError, AuditWarning, assert_accurate

X = normal(8, 4096).astype(np.float16)


def mean(x, axis, keepdims):
    return np.mean(x, axis, np.float32, keepdims=keepdims).astype(x.dtype)


def test_the_public_surface():
    assert ampcheck.__all__ == [
        "AuditError",
        "AuditWarning",
        "Row",
        "__version__",
        "assert_accurate",
        "check",
        "compare",
        "compare_layers",
        "explain",
        "isolate",
        "prepare",
        "record",
        "rounded",
    ]


class Doubled:
    def __call__(self, x, **attrs):
        return 2 * mean(x, **attrs)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, **attrs: 2 * mean(x, **attrs),
        functools.partial(Doubled.__call__, None),
        Doubled(),
        Doubled().__call__,
    ],
    ids=["lambda", "partial", "object", "method"],
)
def test_a_nameless_kernels_failure_is_repeated_by_the_call_that_is_printed(kernel):
    with pytest.raises(ampcheck.AuditError) as first:
        ampcheck.check(kernel, "mean", dtypes="fp16", places="cpu", cases="long_axis", seed=3)
    (call,) = re.findall(r"ampcheck[. ](?:check|run|explain).*", str(first.value))
    with pytest.raises(ampcheck.AuditError) as again:
        eval(call, {"ampcheck": ampcheck, "kernel": kernel})
    assert again.value.results == first.value.results


def test_check_takes_a_closure_and_warns_of_what_it_did_not_check():
    shapes = []

    def kernel(x, **attrs):
        shapes.append(x.shape)
        return mean(x, **attrs)

    with pytest.warns(AuditWarning, match="no gradient was checked"):
        rows = ampcheck.check(kernel, "mean", dtypes=np.float16, places="cpu", cases="long_axis")
    assert set(shapes) == {(16, 4096), (1, 4096)}  # the case, and its rows alone
    assert [(row["tensor"], row["status"]) for row in rows] == [
        ("out", "pass"),
        ("grad:x", "unsupported"),
    ]
    assert ampcheck.Row.__annotations__.keys() - rows[0].keys() == {
        "module",
        "inherited_error",
        "interpreted",
        "quantization_error",
    }


@pytest.mark.slow
def test_check_raises_where_report_is_red(cli):
    with pytest.raises(AuditError, match=r"got 0\.0625, expected 1") as caught:
        ampcheck.check(None, "mean", backend="numpy", cases="ones")
    assert "fail" in {row["status"] for row in caught.value.results}
    with pytest.raises(AuditError, match=r"not available: .*cuda:99"):
        ampcheck.check(mean, "mean", places="cuda:99")
    with pytest.raises(AuditError, match="grad:x"):
        ampcheck.check(mean, "mean", grad=lambda g, x, **_: 0 * x, cases="ones")
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        ampcheck.check(mean, "maen")
    cli("report", "mean", "--backend", "numpy", "--update-baseline")
    with pytest.warns(AuditWarning):
        ampcheck.check(None, "mean", backend="numpy", baseline="ampcheck-baseline.yaml")


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_check_and_arrays_with_pytorch():
    import torch

    def softmax(x, axis):
        return x.float().softmax(axis).to(x.dtype)

    rows = ampcheck.check(softmax, "softmax", backend="torch", dtypes=torch.float16, places="cpu")
    assert {row["status"] for row in rows} == {"pass"}
    x, g = torch.tensor(X).bfloat16().requires_grad_(), torch.tensor(X[::-1].copy()).bfloat16()
    out = softmax(x, -1)
    out.backward(g)
    rows = assert_accurate(out, "softmax", x, cotangent=g, gradients={"x": x.grad})
    assert [row["status"] for row in rows] == ["pass", "pass"]
    with pytest.raises(AuditError, match="grad:x"):
        assert_accurate(out, "softmax", x, cotangent=g, gradients={"x": 0 * x.grad})


@pytest.mark.parametrize(
    "library", [pytest.param(n, marks=pytest.mark.needs(n)) for n in ("jax", "paddle")]
)
def test_other_libraries_arrays(library):
    from ampcheck._backends.registry import backend_class
    from ampcheck._formats import BF16

    x = backend_class(library)("cpu").upload(BF16.round([1, 2, 4]))
    (row,) = assert_accurate(x.sum(), "sum", x)
    assert (row["dtype"], row["max_abs"]) == ("bf16", 0)


def test_assert_accurate():
    assert assert_accurate(mean(X, -1, False), "mean", X, axis=-1)[0]["judged"] == 8
    assert_accurate(X * np.float16(2), "multiply", X, 2)
    assert_accurate(np.arange(3, dtype=np.float16), "linspace", start=0, stop=2, num=3)
    assert_accurate(X.astype(np.float32).sum(-1), lambda x: x.sum(-1), X, out_dtype="fp32")
    with pytest.raises(AuditError, match="over_budget"):
        assert_accurate(np.cumsum(X, -1)[:, -1], "sum", X, axis=-1)
    with pytest.raises(AuditError, match="wrong_dtype"):
        assert_accurate(X.astype(np.float32), "abs", X)
    with pytest.raises(AuditError, match="Nothing was measured"):
        assert_accurate(X[:0], "abs", X[:0])
    with pytest.raises(AuditError, match="Every row is blind"):
        assert_accurate(0 * X, "relu", -abs(X))
    with pytest.warns(AuditWarning, match="stepwise"):
        assert_accurate(X * X * X, lambda x: x * x * x, X)
    with pytest.raises(AuditError, match="stepwise"):
        assert_accurate(X * X * X, lambda x: x * x * x, X, strict=True)


@pytest.mark.parametrize(
    ("args", "keywords", "words"),
    [
        (("mean", X.astype(float)), {}, "float64"),
        (("mean", X), {"axis": 5}, "axis 5 does not exist"),
        (("mean", X), {"axsi": 0}, "Did you mean 'axis'"),
        (("add", X), {}, r"takes the inputs \(x, y\)"),
        (("abs", X), {"cotangent": X}, "together"),
        (("abs", X), {"cotangent": X, "gradients": {"x": None}}, "is None"),
        ((lambda x: np.linalg.pinv(x), X[:2, :2]), {}, "cannot be traced"),
    ],
)
def test_misuse_is_a_value_error(args, keywords, words):
    with pytest.raises(ValueError, match=words):
        assert_accurate(X, *args, **keywords)


def test_the_plugin_and_help_import_no_numerics():
    code = "import sys, ampcheck._pytest_plugin, ampcheck._cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"numpy", "pydantic", "rich", "yaml"} & set(loaded.stdout.split())


SPEC = """
op: mean
dtypes: [bf16]
cases:
  - {name: short, inputs: {x: {values: [1, 2]}}}
  - {name: long, inputs: {x: {shape: [4096], constant: 1}}}
"""


@pytest.fixture
def suite(pytester):
    pytester.makefile(".yaml", spec=SPEC, other="a: !Ref {{ b")
    return pytester.runpytest_subprocess


@pytest.mark.slow
def test_the_plugin_collects_only_when_asked(suite):
    suite().assert_outcomes()
    assert suite("--ampcheck-backend=numpy").ret == pytest.ExitCode.USAGE_ERROR
    ran = suite("--ampcheck", "--ampcheck-backend=numpy")
    ran.assert_outcomes(passed=1, failed=1, skipped=2)
    ran.stdout.fnmatch_lines(
        ["*got 0.0625, expected 1*", "FAILED spec.yaml::long[[]numpy-cpu-bf16*"]
    )


@pytest.mark.slow
def test_the_plugin_honours_the_baseline_under_xdist(suite):
    record = ["report", "spec.yaml", "--backend", "numpy", "--update-baseline"]
    subprocess.run([sys.executable, "-m", "ampcheck", *record], check=True)
    options = ("--ampcheck", "--ampcheck-backend=numpy", "--ampcheck-place=cpu", "-n2")
    suite(*options, "--ampcheck-baseline=ampcheck-baseline.yaml").assert_outcomes(
        passed=1, xfailed=1
    )


@pytest.mark.slow
def test_the_plugin_fails_on_a_missing_place_and_a_bad_spec(suite, pytester):
    suite("--ampcheck", "--ampcheck-place=cuda:99").assert_outcomes(failed=2)
    pytester.makefile(".yaml", spec=SPEC.replace("shape", "shap"))
    ran = suite("--ampcheck")
    ran.assert_outcomes(errors=1)
    ran.stdout.fnmatch_lines(["spec.yaml:5: unknown key*"])


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
@pytest.mark.slow
def test_the_plugin_fails_if_nothing_was_measured(suite, pytester, workers):
    pytester.makefile(".yaml", spec=f"places: ['cuda:99']{SPEC}")
    ran = suite("--ampcheck", workers)
    ran.assert_outcomes(skipped=2)
    assert ran.ret == pytest.ExitCode.TESTS_FAILED


def test_an_unknown_dtype_is_refused_by_name():
    import ml_dtypes

    for x in (np.ones(8, ml_dtypes.float8_e3m4), np.ones(8, np.float16)):
        with pytest.raises(ValueError, match="is float8_e3m4, which ampcheck cannot judge"):
            ampcheck.assert_accurate(np.array(8, ml_dtypes.float8_e3m4), "sum", x)


def test_a_further_output_may_be_wider():
    def formula(x):
        return 2 * x, np.sum(x)

    x = np.float16([1, 2**-20])
    got = 2 * x, x.sum(dtype=np.float32)
    rows = ampcheck.assert_accurate(got, formula, x, out_dtype={1: "fp32"})
    assert [(row["status"], row["noise"]) for row in rows] == [("pass", 1), ("pass", 1)]
    with pytest.raises(ValueError, match="unknown output 'out:2'"):
        ampcheck.assert_accurate(got, formula, x, out_dtype={2: "fp32"})


SCALE = 2.0


def scaled(x):
    return x * SCALE


def test_a_formula_sees_its_modules_globals_as_they_are_now(monkeypatch):
    x = np.linspace(1, 2, 64).astype(np.float16)
    assert ampcheck.assert_accurate(x * np.float16(2), scaled, x)[0]["status"] == "pass"
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    assert ampcheck.assert_accurate(x * np.float16(4), scaled, x)[0]["status"] == "pass"
    with pytest.raises(ampcheck.AuditError):
        ampcheck.assert_accurate(x * np.float16(2), scaled, x)


@pytest.mark.slow
def test_pytest_main_takes_a_path(pytester):
    """The plugin loads in every pytest run on a machine that has ampcheck."""
    file = pytester.makepyfile("def test_nothing_of_ours(): assert True")
    assert pytest.main([file, "-q", "-p", "no:cacheprovider"]) == 0
    assert pytest.main([file, "--ampcheck-strict"]) == pytest.ExitCode.USAGE_ERROR
