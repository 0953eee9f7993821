"""State between calls, the two forward passes, and the properties that can be required."""

import json

import numpy as np
import pytest
from helpers import results_of, verdict_of

import ampcheck
from ampcheck._audit.plan import plan
from ampcheck._audit.selection import Selection
from ampcheck._explain.report import explain_result
from ampcheck._formats import BF16, BF16_BITS, FP16, widen
from ampcheck._results import Status, worst_of
from ampcheck._worker.client import Worker
from ampcheck._worker.perturbations import perturbations_of

torch_only = pytest.mark.needs("torch")
pytestmark = pytest.mark.filterwarnings("error::ampcheck.AuditWarning")

SPEC = """
op: scaled
reference: reference.py:scaled
dtypes: fp16
places: cpu
cases:
  - {name: example, inputs: {x: {shape: [16, 64]}, weight: {shape: [64]}}}
  - {name: transposed, inputs: {x: {shape: [16, 64], layout: transposed}, weight: {shape: [64]}}}
"""


@pytest.fixture
def spec(cli):
    cli.write("reference.py", "def scaled(x, weight):\n    return x * weight\n")
    return cli.write("spec.yaml", SPEC)


def by_tensor(audit):
    try:
        rows = audit()
    except ampcheck.AuditError as error:
        rows = error.results
    return {row["tensor"]: row for row in rows}


@pytest.fixture(params=["check", "compare"])
def audit(request, spec):
    """Audits a kernel of state_kernels.py on one case, or on all."""
    import state_kernels
    import torch

    def run(name, case="example", **options):
        kernel = getattr(state_kernels, name)()
        if request.param == "check":
            return ampcheck.check(kernel, spec, backend="torch", cases=case or (), **options)
        torch.manual_seed(0)
        args = [torch.randn(shape).half().requires_grad_() for shape in ((16, 64), 64)]
        return ampcheck.compare(kernel, state_kernels.product, args, vary=case or True, **options)

    return run


@torch_only
@pytest.mark.parametrize(
    ("kernel", "tensor", "words"),
    [
        ("one_buffer", "out", "A later call changed"),
        ("two_buffers", "out", "A later call changed"),
        ("one_gradient_buffer", "grad:x", "A later call changed"),
        ("by_address", "out", "bits of the call before"),
        ("by_id", "out", "bits of the call before"),
        ("by_shape", "out", "bits of the call before"),
        ("weight_by_address", "out", ""),
        ("weight_by_shape_in_backward", "grad:x", ""),
        ("accumulator", "grad:weight", ""),
        ("saved_in_a_global", "grad:weight", "Another forward pass ran before"),
        ("asks_only_x", "grad:weight", "another input requires no gradient"),
        ("asks_only_weight", "grad:x", "another input requires no gradient"),
        ("first_call_wrong", "out", "only the first is wrong"),
        ("wrong_with_gradients", "out", "forward pass with gradients"),
        ("wrong_without_gradients", "out", "forward pass without gradients"),
        ("wrong_in_no_grad", "out", "forward pass without gradients"),
    ],
)
def test_a_fault_fails_its_own_tensor_on_one_case(audit, kernel, tensor, words):
    rows = by_tensor(lambda: audit(kernel))
    assert {name for name, row in rows.items() if row["status"] != "pass"} == {tensor}
    assert rows[tensor]["status"] == "fail"
    assert words in rows[tensor]["detail"]


@torch_only
@pytest.mark.parametrize(
    "kernel", ["fused", "workspace_that_is_reset", "by_version", "by_value", "constants_by_shape"]
)
def test_a_sound_kernel_passes_and_has_both_properties(audit, kernel):
    rows = audit(kernel, require=["deterministic", "batch_invariant"])
    found = {r["tensor"]: (r["status"], r["deterministic"], r["batch_invariant"]) for r in rows}
    by_row, summed = ("pass", True, True), ("pass", True, None)
    assert found == {"out": by_row, "grad:x": by_row, "grad:weight": summed}


@torch_only
@pytest.mark.parametrize(
    ("kernel", "lacks", "tensor"),
    [("varying", "deterministic", "grad:weight"), ("by_batch_size", "batch_invariant", "out")],
)
def test_a_property_is_reported_and_fails_only_if_required(audit, kernel, lacks, tensor):
    assert [row["tensor"] for row in audit(kernel) if row[lacks] is False] == [tensor]
    rows = by_tensor(lambda: audit(kernel, require=lacks))
    failed = {name: row["reason"] for name, row in rows.items() if row["status"] != "pass"}
    assert failed == {tensor: f"not_{lacks}"}


@torch_only
def test_a_kernel_that_refuses_a_lone_row_is_red_only_if_that_is_required(audit):
    assert {row["batch_invariant"] for row in audit("only_batches")} == {None}
    with pytest.raises(ampcheck.AuditError, match="a batch, please"):
        audit("only_batches", require="batch_invariant")
    with pytest.raises(ValueError, match="deterministic"):
        audit("fused", require="determinstic")


@torch_only
def test_a_gradient_must_be_there_in_all_cases_or_in_none(audit):
    with pytest.warns(ampcheck.AuditWarning, match="forward only") as caught:
        audit("forward_only", case=None)
    assert len(str(caught[0].message).splitlines()) == 1
    with pytest.raises(ampcheck.AuditError) as raised:
        audit("loses_gradient", case=None)
    failed = [row for row in raised.value.results if row["status"] not in ("pass", "skipped")]
    assert {row["reason"] for row in failed} == {"gradient_lost"}
    assert "transposed" in {row["case"] for row in failed}


@torch_only
def test_views_changes_in_place_and_autograd_inside_are_no_state():
    import torch

    def step(param, grad):
        param.data = param.data - grad  # the tensor gets another storage
        return param[1:]

    def reference(param, grad):
        return param.sub_(grad)[1:]

    def slope(x):
        x.requires_grad_().float().square().sum().backward()
        return x.grad

    torch.manual_seed(0)
    x, y = torch.randn(2, 8, 32).half()
    trained = x.clone().requires_grad_()
    for kernel, own, args in [
        (lambda x: x.t(), lambda x: x.t().clone(), [trained]),
        (lambda x: x.split(4), lambda x: x.split(4), [trained]),
        (lambda x, y: x + y, torch.add, [trained, y]),
        (reference, reference, [x, y]),
        (step, reference, [x, y]),
        (slope, lambda x: 2 * x, [x]),
    ]:
        rows = ampcheck.compare(kernel, own, args, vary=False)
        assert {(row["status"], row["deterministic"]) for row in rows} == {("pass", True)}


@torch_only
def test_frozen_weights_may_be_cached_and_autocast_forgets_trained_ones():
    import torch

    class Packed(torch.nn.Linear):
        packed = None

        def forward(self, x):
            self.packed = self.weight.t().float() if self.packed is None else self.packed
            return (x.float() @ self.packed + self.bias).to(x.dtype)

    torch.manual_seed(0)
    x, plain, packed = torch.randn(8, 32), torch.nn.Linear(32, 32), Packed(32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        rows = ampcheck.compare(plain, plain, x, vary=False)
    modules = (each.half().requires_grad_(False) for each in (packed, plain))
    rows += ampcheck.compare(*modules, x.half(), vary=False)
    assert {row["status"] for row in rows} == {"pass"}


@torch_only
def test_the_reference_tells_which_inputs_have_rows():
    import torch

    def invariance(function, *args, **options):
        return ampcheck.compare(function, function, args, vary=False, **options)[0][
            "batch_invariant"
        ]

    torch.manual_seed(0)
    x, y = torch.randn(2, 16, 16).half()
    assert invariance(lambda x, weight: x * weight, x, y[0]) is True
    assert invariance(lambda weight, x: x * weight, y[0], x) is True
    assert invariance(lambda x: x.float().cumsum(0).half(), x) is None
    with pytest.raises(ampcheck.AuditError, match="batch_invariant is required, but was not"):
        invariance(lambda x: x - x.amax(0), x, require="batch_invariant")


@torch_only
@pytest.mark.slow
def test_a_large_case_still_shows_state():
    import state_kernels
    import torch

    torch.manual_seed(0)
    x, weight = torch.randn(2050, 1024).half(), torch.randn(1024).half()
    with pytest.raises(ampcheck.AuditError, match="bits of the call before"):
        ampcheck.compare(state_kernels.by_id(), state_kernels.product, (x, weight), vary=False)


@pytest.mark.needs("jax")
@pytest.mark.slow
def test_the_forward_rule_of_a_custom_vjp_is_judged(spec):
    import jax

    def kernel(offset):
        scaled = jax.custom_vjp(lambda x, weight: x * weight)

        def backward(saved, g):
            x, weight = saved
            return g * weight, (g.astype("f") * x.astype("f")).sum(0).astype(x.dtype)

        scaled.defvjp(lambda x, weight: (x * weight + offset, (x, weight)), backward)
        return scaled

    ampcheck.check(kernel(0), spec, backend="jax-jit", cases="example")
    with pytest.raises(ampcheck.AuditError, match="forward pass with gradients"):
        ampcheck.check(kernel(1), spec, backend="jax-jit", cases="example")


def perturbed(x):
    found = next(perturbations_of({"x": x})).get("x", x)
    return widen(found) if found.dtype.kind not in "iub" else found


@pytest.mark.parametrize("fmt", [FP16, BF16])
def test_perturbed_inputs_keep_what_an_input_means(fmt):
    random = np.random.default_rng(0)
    indices, offsets = random.permutation(40), np.array([0, 3, 4, 9])
    assert sorted(perturbed(indices)) == list(range(40)) != list(perturbed(indices))
    assert list(perturbed(offsets)) == list(offsets)
    causal = np.tril(np.ones((8, 8), bool))
    assert (perturbed(causal) == causal).all()
    for hidden in (1, -np.inf):
        mask = fmt.round(np.where(random.random((6, 8)) < 0.5, hidden, 0))
        assert sorted(perturbed(mask).tolist()) == sorted(widen(mask).tolist())
    probabilities = fmt.round(random.dirichlet(np.ones(8), 6))
    assert np.allclose(perturbed(probabilities).sum(1), 1, 0.01)
    assert not np.triu(perturbed(fmt.round(np.tril(random.normal(size=(8, 8))))), 1).any()
    tiny = fmt.smallest_normal
    scales = fmt.round([3, tiny / 4, 1, tiny, np.inf])
    assert list(perturbed(scales)) == [np.inf, 1.75, tiny / 4, 0.625, tiny]
    assert perturbed(fmt.round(3)) == 1.75


def test_perturbed_inputs_need_only_the_bits_of_bf16():
    (found,) = next(perturbations_of({"x": BF16.round([1, -4, 3]).view(BF16_BITS)})).values()
    assert list(widen(found.view(BF16.dtype))) == [1.75, 0.625, -2.5]


def test_a_kernel_that_refuses_some_perturbed_inputs_gets_the_others(cli, spec):
    cli.write("spec.yaml", SPEC.replace("[64]}", "[64], uniform: [1, 2]}"))
    cache = {}

    def strict(x, weight):
        assert (weight >= 1).all()
        return x * weight

    def stale(x, weight):
        return cache.setdefault(x.shape, strict(x, weight))

    with pytest.warns(ampcheck.AuditWarning, match="no_autodiff"):
        assert ampcheck.check(strict, spec, cases="example")[0]["deterministic"]
    with pytest.raises(ampcheck.AuditError, match="bits of the call before"):
        ampcheck.check(stale, spec, cases="example")


NUMPY_KERNELS = """
import os
import numpy as np

cache = {}

def sound(x, weight):
    return x * weight

def by_batch(x, weight):
    return x * weight if len(x) > 1 else x * (weight * 3) / 3

def by_shape(x, weight):
    return cache.setdefault(x.shape, x * weight)

def by_address(x, weight):
    return cache.setdefault(x.ctypes.data, (x * weight, x))[0]

def not_reset(x, weight):
    total = cache.setdefault(x.shape, np.zeros(x.shape, "f"))
    total += x * weight
    return total.astype(x.dtype)

def first_call_wrong(x, weight):
    factor, cache[x.shape] = cache.get(x.shape, 3), 1
    return x * weight * factor

def by_width(x, weight):
    return x * weight * (cache.setdefault("width", len(weight)) / len(weight))

def dies_below_one(x, weight):
    return x * weight if weight.min() >= 1 else os._exit(1)

def one_buffer(x, weight):
    return np.multiply(x, weight, out=cache.setdefault(x.shape, np.empty_like(x)))
"""


@pytest.fixture
def kernels(cli, spec):
    cli.write("k.py", NUMPY_KERNELS)
    return lambda name: (spec, "--kernel", f"k.py:{name}")


@pytest.mark.slow
def test_require_in_a_spec_on_the_command_line_and_on_saved_results(cli, spec, kernels):
    ran = cli("run", *kernels("by_batch"))
    assert ran.code == 0
    assert (
        "deterministic in 2 of 2, NOT batch_invariant in 2 of 2 (example, transposed)" in ran.said
    )
    saved = cli.write("saved.json", json.dumps(ran.document))
    assert cli("report", "--from", saved, "--require", "deterministic").code == 0
    assert cli("report", "--from", saved, "--require", "batch_invariant").code == 1

    both = ("--require", "deterministic", "--require", "batch_invariant")
    ran = cli("run", *kernels("by_batch"), *both)
    assert (ran.code, ran.outcomes["example/out"]) == (1, ("fail", "not_batch_invariant"))
    assert "--require deterministic,batch_invariant" in ran.said
    assert cli("run", *kernels("sound"), "--require", "fast").code == 2
    cli.write(spec, f"require: [batch_invariant]{SPEC}")
    assert cli("run", *kernels("by_batch")).code == 1
    assert cli("run", *kernels("sound")).code == 0


def test_a_required_property_that_was_not_measured_is_not_green(cli):
    options = ("--dtype", "fp16", "--place", "cpu", "--require", "batch_invariant")
    cli.write("sum.yaml", "op: sum\ncases: [{name: all, inputs: {x: {shape: [8, 8]}}}]")
    ran = cli("run", "sum.yaml", *options)
    assert (ran.code, set(ran.outcomes.values())) == (3, {("pass", None)})
    assert "batch_invariant is required, but was not measured" in ran.said

    document = ran.document
    for row in document["results"]:  # as a file from before these fields has them
        del row["deterministic"], row["batch_invariant"], row["required"]
    saved = cli.write("saved.json", json.dumps(document))
    assert cli("report", "--from", saved).code == 0
    assert cli("report", "--from", saved, "--require", "deterministic").code == 3


@pytest.mark.slow
def test_a_crash_on_the_perturbed_inputs_is_not_the_cases(cli, spec, kernels):
    cli.write(spec, SPEC.replace("[64]}", "[64], uniform: [1, 2]}"))
    ran = cli("run", *kernels("dies_below_one"), "--case", "example")
    assert (ran.code, ran.outcomes["example/out"]) == (0, ("pass", "called_once"))


@pytest.mark.parametrize(("limit", "expected"), [(0, "called_once"), (1e6, "timeout")])
def test_the_timeout_is_for_one_call(spec, monkeypatch, limit, expected):
    """Each series times out. One call is then either slow beside the limit, or quick."""
    run, late = Worker.run, verdict_of(Status.ERROR, "timeout", "No answer.")
    monkeypatch.setattr(
        Worker, "run", lambda self, task, call: late if call.steps[1:] else run(self, task, call)
    )
    chosen = Selection([spec], cases=["example"], kernel=np.multiply, timeout=limit)
    assert results_of(plan(chosen))[0].verdict.reason == expected


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("by_shape", "a stale cache that is keyed by shape"),
        ("by_address", "a stale cache that is keyed by data_ptr or id"),
        ("not_reset", "an accumulator or workspace that is not reset"),
        ("first_call_wrong", "a first call that differs from the later ones"),
        ("one_buffer", "an output buffer that is used again"),
    ],
)
@pytest.mark.slow
def test_explain_names_the_state(cli, kernels, kernel, cause):
    ran = cli("explain", *kernels(kernel), "--case", "example")
    assert (ran.code, f"Likely cause: {cause}" in ran.said) == (0, True), ran.said


@pytest.mark.slow
def test_explain_names_what_an_earlier_case_left(cli, kernels):
    narrow = "  - {name: narrow, inputs: {x: {shape: [16, 32]}, weight: {shape: [32]}}}\n"
    cli.write("spec.yaml", SPEC + narrow)
    ran = cli("explain", *kernels("by_width"))
    assert "Likely cause: state that an earlier case left behind" in ran.said


@torch_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("saved_in_a_global", "global state between forward and backward"),
        ("asks_only_x", "a gradient that depends on which inputs are trained"),
        ("wrong_with_gradients", "a forward pass that depends on requires_grad"),
        ("wrong_without_gradients", "a forward pass that depends on requires_grad"),
    ],
)
def test_explain_names_faults_of_autograd(spec, capsys, kernel, cause):
    """In this process, since each worker would import PyTorch again."""
    import state_kernels

    function = getattr(state_kernels, kernel)()
    checks = plan(Selection([spec], backends=["torch"], cases=["example"], kernel=function))
    explain_result(worst_of(results_of(checks)), checks[0], None)
    assert f"Likely cause: {cause}" in capsys.readouterr().out


@torch_only
@pytest.mark.slow
def test_the_compare_command_requires_too(cli):
    model = """
        import torch
        class {}(torch.nn.Module):
            def forward(self, x):
                return {}
        def get_inputs(): return [torch.randn(8, 64)]
        def get_init_inputs(): return []
    """
    problem = cli.write("problem.py", model.format("Model", "x * 3"))
    solution = cli.write("new.py", model.format("ModelNew", "x * 3 if len(x) > 1 else x / 7 * 21"))
    options = ("--case", "example", "--dtype", "fp16", "--json", "results.json")
    ran = cli("compare", problem, solution, *options, "--require", "batch_invariant")
    assert (ran.code, ran.outcomes) == (1, {"example/out": ("fail", "not_batch_invariant")})
    assert "--require batch_invariant" in ran.said


@pytest.mark.slow
def test_the_pytest_plugin_requires_too(pytester):
    pytester.makepyfile(k=NUMPY_KERNELS, reference="def scaled(x, weight):\n    return x * weight")
    pytester.makefile(".yaml", spec=f"kernel: k.py:by_batch{SPEC}")
    options = "--ampcheck", "--ampcheck-require=batch_invariant"
    pytester.runpytest_subprocess(*options).assert_outcomes(failed=2)
    pytester.makefile(".yaml", spec=f"kernel: k.py:sound{SPEC}".replace("[16, 64]", "[1, 64]"))
    ran = pytester.runpytest_subprocess(*options)
    ran.assert_outcomes(passed=2)
    assert ran.ret == pytest.ExitCode.TESTS_FAILED
    ran.stdout.fnmatch_lines(["ampcheck: batch_invariant is required, but was not measured*"])


@torch_only
@pytest.mark.slow
def test_the_pytest_plugin_misses_a_gradient_that_another_test_had(pytester):
    kernel = "def k(x, w):\n    return x * w if x.is_contiguous() else (x * w).detach()"
    pytester.makepyfile(k=kernel, reference="def scaled(x, weight):\n    return x * weight")
    pytester.makefile(".yaml", spec=f"kernel: k.py:k{SPEC}")
    ran = pytester.runpytest_subprocess("--ampcheck", "--ampcheck-backend=torch")
    assert ran.ret == pytest.ExitCode.TESTS_FAILED
    ran.stdout.fnmatch_lines(["*gradient_lost*"])


@pytest.mark.needs("paddle")
@pytest.mark.slow
def test_paddle_gets_new_values_in_the_same_tensors(cli, spec):
    kernels = """
        cache = {}
        def sound(x, weight):
            return (x.astype("float32") * weight.astype("float32")).astype(x.dtype)
        def by_address(x, weight):
            return cache.setdefault(x.data_ptr(), (sound(x, weight), x))[0]
    """
    cli.write("k.py", kernels)
    options = "--backend", "paddle", "--case", "example"
    assert cli("run", spec, "--kernel", "k.py:sound", *options).code == 0
    stale = cli("run", spec, "--kernel", "k.py:by_address", *options, "--json", "results.json")
    assert stale.outcomes["example/out"][0] == "fail"
