"""--kernel, --kernel-grad and `reference`."""

import pytest

ONE = ("--place", "cpu", "--dtype", "fp16")
PASS = ("pass", None)
KERNELS = """
    import numpy as np

    def mean(x, *, axis, keepdims):
        print("a kernel may print")
        return x.astype(np.float32).mean(axis, keepdims=keepdims).astype(x.dtype)

    def grad(g, x, *, axis, keepdims):
        return np.repeat(g[:, None] / np.float32(x.shape[1]), x.shape[1], 1).astype(x.dtype)

    def zero(g, x, **attrs):
        return (np.zeros_like(x),)

    def in_place(x, **attrs):
        result = mean(x, **attrs)
        x[0, 0] = 7
        return result

    def wide(x, **attrs):
        return mean(x, **attrs).astype(np.float32)

    def raises(x, **attrs):
        raise NotImplementedError("[bold]\\x1b[2J")

    def forgets(x, **attrs):
        pass

    def spaced(start, stop, num, dtype, device):
        assert device == "cpu"
        return np.linspace(start, stop, num).astype(dtype)
"""


@pytest.fixture
def run_mean(cli):
    cli.write("k.py", KERNELS)
    return lambda *args: cli("run", "mean", "--case", "offset", *ONE, *args)


@pytest.mark.parametrize(
    ("args", "forward", "backward"),
    [
        ("--kernel k.py:mean", PASS, ("unsupported", "no_autodiff")),
        ("--kernel k:mean --kernel-grad k.py:grad", PASS, PASS),
        ("--kernel-grad k.py:zero", PASS, ("fail", "over_budget")),
        ("--kernel k.py:in_place --kernel-grad k.py:grad", ("fail", "input_modified"), PASS),
        ("--kernel k.py:wide --kernel-grad k.py:grad", ("fail", "wrong_dtype"), PASS),
        ("--kernel k.py:forgets --kernel-grad k.py:grad", ("error", "exception"), PASS),
    ],
)
def test_kernels(run_mean, args, forward, backward):
    assert run_mean(*args.split()).outcomes == {"offset/out": forward, "offset/grad:x": backward}


def test_an_exception_is_an_error_with_its_line_and_message(run_mean):
    ran = run_mean("--kernel", "k.py:raises")
    assert ran.code == 1
    assert r"k.py:22: NotImplementedError: [bold]\x1b[2J" in ran.out


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("k.py:maen", "Did you mean 'mean'?"),
        ("gone.py:mean", "there is no file gone.py"),
        ("k.py", "not of the form"),
        ("bad.py:mean", "bad.py:2: cannot be imported: ModuleNotFoundError"),
    ],
)
def test_a_kernel_that_cannot_be_loaded_is_bad_usage(cli, run_mean, kernel, words):
    cli.write("bad.py", "x = 1\nimport not_a_module")
    ran = run_mean("--kernel", kernel)
    assert ran.code == 2
    assert words in ran.said


def test_a_kernel_is_for_one_op(cli):
    assert cli("run", "--kernel", cli.write("k.py", KERNELS) + ":mean").code == 2


def test_an_op_without_inputs_gets_dtype_and_device(cli):
    assert (
        cli("run", "linspace", *ONE, "--kernel", cli.write("k.py", KERNELS) + ":spaced").code == 0
    )


def test_kernels_as_keys_of_a_spec(cli):
    cli.write("sub/k.py", KERNELS)
    spec = """
        op: mean
        kernel: k.py:mean
        kernel_grad: k.py:zero
        cases: [{name: a, inputs: {x: {shape: [2, 3]}}, attrs: {axis: 1}}]
    """
    ran = cli("run", cli.write("sub/s.yaml", spec), *ONE)
    assert ran.outcomes == {"a/out": PASS, "a/grad:x": ("fail", "over_budget")}


def own_op(cli, body, tolerance="{}", case=""):
    header = "import numpy as np\nfrom scipy.special import expit, softmax\n"
    cli.write("my.py", f"{header}def f(x, y, beta=1.0):\n    {body}\n")
    inputs = "{y: {shape: [3]}, x: {shape: [3, 3], uniform: [1, 2]}}"
    cases = f"[{{name: a, inputs: {inputs}, attrs: {{beta: 1e-1}}{case}}}]"
    return cli.write(
        "s.yaml", f"op: mine\nreference: my.py:f\ntolerance: {tolerance}\ncases: {cases}"
    )


def test_an_own_op_needs_no_further_code(cli):
    spec = own_op(cli, "return softmax(np.asarray(x) * expit(beta * y), axis=-1), x.argmax(0)")
    ran = cli("run", spec, *ONE)
    assert ran.outcomes == dict.fromkeys(["a/out", "a/out:1", "a/grad:x", "a/grad:y"], PASS)
    ran = cli("run", spec, *ONE, "--backend", "numpy")
    assert (ran.code, ran.outcomes["a/out"]) == (3, ("unsupported", "no_binding"))


SOLVER = """
    import numpy as np

    def solve(x, y, beta):
        return np.linalg.solve(x.astype(float) + np.eye(3), y.astype(float)).astype(x.dtype)

    def grad(g, x, y, beta):
        a = x.astype(float) + np.eye(3)
        grad_y = np.linalg.solve(a.T, g.astype(float))
        return (-np.outer(grad_y, np.linalg.solve(a, y.astype(float)))).astype(x.dtype), 0 * y
"""


@pytest.mark.slow
def test_an_untraceable_op_goes_on_with_a_tolerance(cli):
    body = "return np.linalg.solve(x + np.eye(3), y)"
    for command in ("validate", "run"):
        ran = cli(command, own_op(cli, body))
        assert ran.code == 2
        assert "my.py:4: solve() cannot be traced in `return np.linalg.solve(" in ran.said
    kernels = ("--kernel", cli.write("k.py", SOLVER) + ":solve", "--kernel-grad", "k.py:grad")
    ran = cli("run", own_op(cli, body, "{forward: {ulp: 1}, grad: {ulp: 1}}"), *ONE, *kernels)
    assert ran.outcomes == {"a/out": PASS, "a/grad:x": PASS, "a/grad:y": ("fail", "over_tolerance")}
    ran = cli("run", own_op(cli, body, "{forward: {ulp: 1}}"), *ONE, *kernels)
    assert ran.outcomes["a/grad:x"] == ("unsupported", "no_reference_gradient")
    ran = cli("run", "s.yaml", *ONE)
    assert ran.outcomes["a/out"] == ("unsupported", "no_binding")


@pytest.mark.parametrize(
    ("body", "case", "words"),
    [
        ("row = x[0]; row += 1; return x", "", "traced and plain runs differ"),
        ("return x.reshape(7)", "", "my.py:4: the reference fails on case 'a': ValueError"),
        ("x + y", "", "must return an array"),
        ("return x", ", cotangent: {exhaustive: true}", "cotangent: the shape [3, 3] cannot hold"),
    ],
)
def test_a_reference_that_cannot_be_trusted_is_refused(cli, body, case, words):
    ran = cli("validate", own_op(cli, body, case=case))
    assert ran.code == 2
    assert words in ran.said


def test_a_wrong_signature_is_told_the_right_one(cli, run_mean):
    ran = run_mean("--kernel", cli.write("s.py", "def f(x): pass") + ":f")
    assert "It is called as f(x, axis, keepdims)" in ran.said


def test_a_reference_that_overflows_float64_judges_nothing(cli):
    cli.write("k.py", "def f(x, y, beta): return x[0] * float('inf')")
    spec = own_op(cli, "return np.log(np.exp(1000 * x).sum(-1))")
    assert cli("run", spec, *ONE, "--kernel", "k.py:f").outcomes["a/out"] == (
        "pass",
        "nothing_judged",
    )


def test_a_partly_judged_row_says_so(cli):
    ran = cli("run", own_op(cli, "return np.sqrt(x - 1.5)"), *ONE)
    assert "pass*" in ran.said
    assert "were not judged" in ran.said


def test_tables_of_constants_get_a_budget(cli):
    body = "np.cos(np.arange(3, dtype=np.{0}) * np.{0}(70000 / 3))"
    product = f"(x * {body.format('float32')}).astype(x.dtype)"
    cli.write("k.py", f"import numpy as np\ndef f(x, y, beta): return {product}")
    ran = cli(
        "run", own_op(cli, f"return x * {body.format('float64')}"), *ONE, "--kernel", "k.py:f"
    )
    assert ran.outcomes["a/out"][0] == "pass"


def test_the_noise_of_central_differences_is_no_alarm(cli):
    cli.write(
        "k.py",
        """
        import numpy as np
        def grad(g, x, y, beta):
            slope = 8 / np.sqrt(np.pi) * np.exp(-16 * x.astype(float) ** 2)
            return (g.astype(float) * slope).astype(x.dtype), 0 * y
    """,
    )
    body = "import math; return np.vectorize(math.erf)(4 * x)"
    spec = own_op(cli, body, "{forward: {ulp: 1}, grad: {ulp: 2}}")
    ran = cli("run", spec, "--place", "cpu", "--dtype", "bf16", "--kernel-grad", "k.py:grad")
    assert ran.outcomes["a/grad:x"][0] == "pass"


def test_each_output_may_have_its_own_dtype(cli):
    cli.write("k.py", "def f(x, y, beta): return x, x.astype('float32').sum(-1)")
    spec = own_op(cli, "return x, x.sum(-1)", case=", out_dtype: {1: fp32}")
    for kernel in ((), ("--kernel", "k.py:f")):
        outcomes = cli("run", spec, *ONE, *kernel).outcomes
        assert outcomes["a/out"] == outcomes["a/out:1"] == PASS
