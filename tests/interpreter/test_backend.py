"""`--backend triton` as its users meet it."""

import copy
import functools
import json
import linecache
import os
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from helpers import EXAMPLES

import ampcheck

pytestmark = pytest.mark.needs("triton", "torch")

KERNELS = Path(__file__).with_name("triton_kernels.py")
SPEC = """
    op: square
    dtypes: [bf16]
    places: [cpu]
    cases:
      - {name: ragged, inputs: {x: {shape: [3, 35]}}}
"""


def square(x):
    return x * x


def example(count=100):
    import torch

    return torch.randn(count, generator=torch.Generator().manual_seed(0)).bfloat16()


def compared(kernel, count=100):
    """The row of the example's output, whether or not it is red."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ampcheck.compare(kernel, square, [example(count)], vary=False)[0]
        except ampcheck.AuditError as error:
            return error.results[0]


def checked(kernel, spec, **options):
    with warnings.catch_warnings(action="ignore"):
        try:
            rows = ampcheck.check(kernel, spec, **{"backend": "triton"} | options)
        except ampcheck.AuditError as error:
            rows = error.results
    return {row["case"]: row for row in rows if row["tensor"] == "out"}


def test_compare_needs_no_option_and_says_that_it_interpreted(kernels):
    row = compared(kernels.sound)
    assert (row["status"], row["backend"], row["interpreted"]) == ("pass", "triton", True)
    assert row["noise"] == pytest.approx(1)
    with pytest.raises(ampcheck.AuditError, match="the kernels were interpreted"):
        ampcheck.compare(kernels.sound, abs, [example()], vary=False)


def test_compare_of_pytorch_code_is_the_same_with_triton_imported(kernels):
    row = compared(square)
    assert (row["id"], row["reason"]) == ("square/example/torch/cpu/bf16/out", None)
    assert "interpreted" not in row


def test_nothing_stays_patched(kernels):
    import torch
    from triton.compiler.code_generator import CodeGenerator
    from triton.runtime import Autotuner, JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    def state():
        owners = JITFunction, Autotuner, InterpretedFunction, CodeGenerator, torch.cuda.device
        caches = kernels.tuned.cache, kernels.square_kernel.device_caches, os.environ
        return [*(dict(vars(each)) for each in (*owners, torch.Tensor)), *map(dict, caches)]

    copy.copy(kernels.tuned)  # Python notes a class's slots at its first copy
    before = state()
    for kernel in (kernels.tuned_value, kernels.hides_a_refusal, kernels.ill_typed):
        assert compared(kernel)["status"] != "pass"
    assert state() == before
    with pytest.raises(AssertionError, match="only for GPUs"):
        kernels.sound(example())


@pytest.mark.parametrize(
    ("kernel", "reason", "tensor", "source"),
    [
        ("unmasked_load", "read_outside", "x_ptr", "x = tl.load(x_ptr + at)"),
        ("unmasked_store", "wrote_outside", "out_ptr", "tl.store(out_ptr + at, y)"),
    ],
)
def test_a_stray_access_fails_with_its_line(kernels, kernel, reason, tensor, source):
    row = compared(getattr(kernels, kernel))
    assert (row["status"], row["reason"]) == ("fail", reason)
    assert row["noise"] == pytest.approx(1)  # no value gives it away
    assert f"outside {tensor}." in row["detail"]
    assert f"`{source}`, program 1 reaches index 100 of 100 elements" in row["detail"]
    (line,) = re.findall(r"triton_kernels\.py:(\d+)", row["detail"])
    assert linecache.getline(str(KERNELS), int(line)).strip() == source
    assert compared(getattr(kernels, kernel), count=128)["status"] == "pass"


@pytest.mark.slow
def test_a_stray_access_gives_a_forward_only_kernel_no_gradient_to_lose(kernels, cli):
    spec = cli.write("square.yaml", SPEC + "      - {name: full, inputs: {x: {shape: [64]}}}\n")
    ran = cli("run", spec, "--backend", "triton", "--kernel", f"{KERNELS}:unmasked_load")
    assert ran.outcomes["ragged/out"] == ("fail", "read_outside")
    assert ran.outcomes["full/grad:x"] == ("unsupported", "no_backward")


def test_programs_that_store_different_values_to_one_element_race(kernels):
    row = compared(lambda x: kernels.spilling(x, fill=True))
    assert (row["status"], row["reason"]) == ("warn", "race")
    assert "mask=at < count)`, program 1 changes index 50." in row["detail"]
    assert compared(lambda x: kernels.adding(x, locks=False))["reason"] == "race"


def test_the_same_value_twice_is_no_race_and_nor_is_a_lock(kernels):
    assert compared(lambda x: kernels.spilling(x, fill=False))["status"] == "pass"
    assert compared(lambda x: kernels.adding(x, locks=True))["status"] == "pass"


def test_a_use_of_unwritten_memory_is_named_beside_the_wrong_values(kernels):
    import torch

    def square(x, new):
        kernels.square_kernel[(2,)](x, out := new(len(x)), len(x), "atomic", 64)
        return out.to(x.dtype)

    row = compared(functools.partial(square, new=torch.empty))
    assert (row["status"], row["reason"]) == ("fail", "not_finite")
    assert (
        "read_unwritten: square_kernel uses memory of out_ptr that nothing wrote" in row["detail"]
    )
    assert compared(functools.partial(square, new=torch.zeros))["status"] == "pass"


def test_a_false_hint_fails_though_the_values_are_right_here(kernels):
    row = compared(lambda x: kernels.hinted(x, 33), 66)
    assert (row["status"], row["reason"], row["noise"]) == ("fail", "false_hint", pytest.approx(1))
    assert compared(lambda x: kernels.hinted(x, 32), 64)["status"] == "pass"


def test_a_function_that_launches_only_in_backward_is_not_said_to_launch_nothing(kernels):
    import torch

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, g):
            return (kernels.plain(context.saved_tensors[0].float()) * 3 * g).to(g.dtype)

    with warnings.catch_warnings(action="error", category=ampcheck.AuditWarning):
        rows = ampcheck.compare(
            Cube.apply, lambda x: x**3, [example().requires_grad_()], vary=False
        )
    assert [(row["status"], row["reason"]) for row in rows] == [("pass", None)] * 2


def test_a_case_that_falls_back_is_named(kernels, cli):
    spec = cli.write("square.yaml", SPEC + "      - {name: full, inputs: {x: {shape: [64]}}}\n")
    rows = checked(lambda x: kernels.sound(x) if x.ndim == 1 else (x * x).detach(), spec)
    assert "The case ragged launched no Triton kernel" in rows["ragged"]["detail"]
    assert "no Triton kernel" not in str(rows["full"])


def test_an_offset_that_wraps_in_32_bits_is_no_crash(kernels, cli):
    spec = cli.write("square.yaml", SPEC.replace("35]", "35], layout: huge_stride"))
    narrow = checked(lambda x: kernels.by_rows(x, wide=False), spec)["ragged"]
    assert (narrow["reason"], "index -" in narrow["detail"]) == ("read_outside", True)
    assert checked(lambda x: kernels.by_rows(x, wide=True), spec)["ragged"]["status"] == "pass"


@pytest.mark.parametrize(
    ("fault", "reason"), [("tuned_value", "wrong_logic"), ("tuned_load", "read_outside")]
)
def test_each_autotune_configuration_is_audited(kernels, fault, reason):
    row = compared(kernels.launcher(fault, kernels.tuned))
    assert (row["status"], row["reason"]) == ("fail", reason)
    assert "1 of 4 autotune configurations, such as square_kernel(BLOCK=64)" in row["detail"]


def test_a_configuration_that_a_static_assertion_rules_out_is_no_fault(kernels):
    row = compared(kernels.launcher("", kernels.tuned))
    assert (row["status"], row["reason"]) == ("pass", None)


def test_the_autotuners_trial_shows_a_missing_reset_to_zero(kernels):
    row = compared(kernels.launcher("atomic", kernels.tuned))
    assert (row["reason"], "`reset_to_zero`" in row["detail"]) == ("unrepeatable", True)
    assert compared(kernels.launcher("atomic", kernels.resetting))["status"] == "pass"


def test_on_a_gpu_the_autotuners_own_choice_comes_first_and_then_every_configuration(kernels):
    from ampcheck._triton import Launches
    from ampcheck._triton.launchers import Autotuning

    def offered(tuning):
        launches = Launches(tuning)
        choose = Autotuning(lambda tuner: tuner.configs, launches, {}, is_interpreted=False)
        return choose.launch(kernels.tuned), len(launches.tunings)

    assert offered(0) == (kernels.CONFIGS, 9)
    assert [offered(n)[0] for n in range(1, 9)] == [[each] for each in kernels.CONFIGS]


def test_a_fallback_does_not_pass_for_the_kernel(kernels, cli):
    spec = cli.write("square.yaml", SPEC)
    row = checked(kernels.hides_a_refusal, spec)["ragged"]
    assert (row["status"], row["reason"]) == ("unsupported", "not_interpretable")
    assert "inline assembly" in row["detail"]
    with pytest.warns(ampcheck.AuditWarning, match="No Triton kernel was launched"):
        ampcheck.check(kernels.falls_back, spec, backend="triton")


def test_a_kernel_that_no_gpu_would_compile_is_an_error(kernels):
    row = compared(kernels.ill_typed)
    assert row["status"] == "error"
    assert "`tl.store(x_ptr, tl.exp(tl.load(x_ptr)))`: Expected dtype" in row["detail"]
    assert "Cast to tl.float32" in compared(lambda x: kernels.uncast_kernel[(1,)](x))["detail"]


def test_tf32_is_named_only_where_it_is_the_cause(kernels):
    import torch

    x, y = example(2 * 256).float().reshape(2, 16, 16) / 3

    def verdict(**options):
        try:
            kernel = functools.partial(kernels.product, **options)
            (row,) = ampcheck.compare(kernel, torch.matmul, [x, y], vary=False)
        except ampcheck.AuditError as error:
            (row,) = error.results
        return row["status"], 'With input_precision="ieee", the verdict is `pass`' in str(row)

    assert verdict(precision="tf32") == ("fail", True)
    assert verdict(precision="tf32", scale=1.01) == ("fail", False)
    assert verdict(precision="ieee") == ("pass", False)


def test_a_dot_that_the_compiler_makes_of_a_sum_is_not_blamed_on_tl_dot(kernels):
    import torch
    import triton

    def kernel(x, y):
        kernels.summed_product_kernel[(1,)](x, y, out := torch.empty_like(x))
        return out

    operands = list(example(2 * 256).float().reshape(2, 16, 16) / 3)
    if triton.__version__.startswith(("3.6.", "3.7.")):
        with pytest.raises(ampcheck.AuditError, match="compiler makes of a sum") as caught:
            ampcheck.compare(kernel, torch.matmul, operands, vary=False)
        assert "tl.dot's use" not in str(caught.value)
    else:
        assert ampcheck.compare(kernel, torch.matmul, operands, vary=False)[0]["status"] == "pass"


@pytest.mark.slow
def test_a_launcher_that_asks_for_a_gpu_gets_one_or_is_told_what_to_do(kernels, cli):
    row = compared(kernels.demands_a_device)
    assert (row["status"], row["place"]) == ("pass", "emulated")
    row = checked(kernels.sound, spec := cli.write("square.yaml", SPEC), backend="torch")["ragged"]
    assert (row["reason"], "--place emulated" in row["detail"]) == ("needs_cuda", True)

    def unguarded(x):
        kernels.square_kernel[(1,)](x, x.clone(), 1, "", 64)

    row = checked(unguarded, spec, backend="torch")["ragged"]
    assert (row["status"], "needs --backend triton" in row["detail"]) == ("error", True)


def test_an_assertion_of_cuda_passes_however_triton_is_imported(kernels, cli):
    source = "import torch, triton\ndef square(x):\n    assert x.is_cuda\n    return x * x\n"
    assert compared(runpy.run_path(str(cli.write("own.py", source)))["square"])["status"] == "pass"


def test_descriptors_and_tuples_as_arguments(kernels, launches):
    import torch

    x, first, second = torch.arange(24.0).reshape(3, 8), torch.empty(4, 4), torch.empty(4, 4)
    kernels.copy_corner(x, first, second)
    assert first.tolist() == [*(x[:, :4] / 2).tolist(), [0] * 4]
    assert torch.equal(second, first + 7)


def test_the_work_allowed_decides_how_much_is_checked(kernels, cli, monkeypatch):
    spec = cli.write("square.yaml", SPEC)
    seen = []
    for effort in (1, 2e-4, 1e-5):
        monkeypatch.setenv("AMPCHECK_TRITON_EFFORT", str(effort))
        row = checked(kernels.sound, spec)["ragged"]
        seen.append((row["status"], row["reason"]))
    assert seen == [("pass", None), ("pass", "called_once"), ("skipped", "too_large")]
    with pytest.raises(ampcheck.AuditError, match=r"Nothing was measured(?s:.*)square/ragged"):
        ampcheck.check(kernels.sound, spec, backend="triton")
    monkeypatch.setenv("AMPCHECK_TRITON_EFFORT", "much")
    with pytest.raises(ValueError, match="must be a positive number"):
        ampcheck.check(kernels.sound, spec, backend="triton")


def test_an_untested_version_is_refused_by_name(kernels, cli, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.10.0")
    row = checked(kernels.sound, cli.write("square.yaml", SPEC))["ragged"]
    assert (row["status"], row["reason"]) == ("skipped", "untested_version")
    assert "Triton 3.10.0 is untested" in row["detail"]
    assert "Triton 3.10.0 is untested" in compared(kernels.plain)["detail"]
    assert compared(square)["status"] == "pass"


@pytest.mark.parametrize("backend", ["torch", None])
def test_another_backend_says_which_one_to_use(kernels, cli, backend):
    row = checked(kernels.plain, cli.write("square.yaml", SPEC), backend=backend)["ragged"]
    assert row["status"] == "error"
    assert "--backend triton" in row["detail"]


@pytest.mark.usefixtures("in_this_process")
def test_skipped_cases_are_named_and_the_gate_notices_them(cli, monkeypatch):
    many = "      - {name: many, inputs: {x: {shape: [40, 640]}}}\n"
    options = [cli.write("square.yaml", SPEC + many), "--backend", "triton"]
    options += ["--kernel", f"{KERNELS}:sound", "--baseline", "known.yaml"]
    first = cli("report", *options, "--update-baseline", "--markdown", "r.md", "--junit", "r.xml")
    assert (first.code, first.outcomes["many/out"]) == (0, ("pass", None))
    assert first.rows["square/many/triton/cpu/bf16/out"]["interpreted"] is True
    cli.write("first.json", json.dumps(first.document))
    read_back = cli("report", "--from", "first.json").said
    for text in (first.said, read_back, Path("r.md").read_text(), Path("r.xml").read_text()):
        assert "the kernels were interpreted" in text

    monkeypatch.setenv("AMPCHECK_TRITON_EFFORT", "0.005")
    later = cli("report", *options)
    assert later.outcomes["many/out"] == ("skipped", "too_large")
    assert "1 case: square/many." in later.said
    assert (later.code, "no longer measures out" in later.said) == (1, True)


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_explain_follows_the_configuration_and_its_script_shows_the_fault(cli):
    options = "--backend", "triton", "--kernel", f"{KERNELS}:tuned_value", "--script", "bug.py"
    ran = cli("explain", cli.write("square.yaml", SPEC), *options)
    assert "x [2, 17] bf16" in ran.said
    assert "Wrote bug.py and ran it, and it shows the fault." in ran.said


@pytest.mark.slow
def test_a_kernelbench_solution_in_triton(cli):
    model = "import torch\nclass Model{}(torch.nn.Module):\n    def forward(self, x): return {}\n"
    inputs = "def get_inputs(): return [torch.randn(4, 25)]\ndef get_init_inputs(): return []"
    problem = cli.write("problem.py", model.format("", "x * x") + inputs)
    solution = cli.write("new.py", KERNELS.read_text() + model.format("New", "unmasked_load(x)"))
    options = "--backend", "triton", "--dtype", "bf16", "--case", "example", "--place", "cpu"
    ran = cli("compare", problem, solution, *options)
    assert ran.code == 1
    assert "read_outside: square_kernel reads outside x_ptr. At new.py:15" in ran.said


@pytest.mark.slow
def test_a_late_import_under_triton_interpret():
    """There even Triton's own library is decorated for its interpreter."""
    program = f"""if True:
        import sys, torch, ampcheck
        sys.path[:0] = {[str(EXAMPLES / "triton"), str(KERNELS.parent)]}
        def kernel(x):
            import softmax
            return softmax.fixed(x)
        x = torch.randn(4, 33).bfloat16()
        (row,) = ampcheck.compare(kernel, lambda x: x.softmax(-1), [x], vary=False)
        print(row["status"], row["backend"], row["interpreted"])
        import triton_kernels as k
        (row,) = ampcheck.compare(k.launcher("", k.tuned), torch.square, [x], vary=False)
        print(row["status"], row["backend"], row["interpreted"])
    """
    env = os.environ | {"TRITON_INTERPRET": "1"}
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=env)
    assert ran.stdout == "pass triton True\n" * 2, ran.stderr
