"""The keys that capture writes, as a person would write them."""

import pytest


def spec(case, op="exp"):
    return f"op: {op}\ndtypes: bf16\nplaces: cpu\ncases:\n  - {{name: a, {case}}}"


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("inputs: {x: {shape: [2, 3], strides: [0, 1]}}", "its own place"),
        ("inputs: {x: {shape: [2, 3], strides: [2, 1]}}", "its own place"),
        ("inputs: {x: {shape: [2, 3], strides: [1]}}", "its own place"),
        ("inputs: {x: {shape: [2, 3], strides: [1e12, 1]}}", "over the limit"),
        ("inputs: {x: {shape: [2], strides: [2], layout: offset}}", "not both"),
        ("inputs: {x: {shape: [9], quantiles: [1, 0]}}", "must ascend"),
        ("inputs: {x: {shape: [9]}}, gradients: [y]", "unknown gradient 'y'"),
    ],
)
def test_mistakes(cli, case, said):
    ran = cli("validate", cli.write("s.yaml", spec(case)))
    assert (ran.code, "s.yaml:5" in ran.said, said in ran.said) == (2, True, True)


@pytest.mark.slow
def test_a_kernel_gets_the_strides_and_none_for_what_is_left_out(cli):
    kernel = """
        def linear(x, weight, bias):
            assert (x.strides, bias) == ((2, 20), None)
            return (x.astype("f") @ weight.astype("f").T).astype(x.dtype)
    """
    inputs = "{x: {shape: [2, 3], strides: [1, 10]}, weight: {shape: [4, 3]}}"
    cli.write("s.yaml", spec(f"inputs: {inputs}, gradients: []", "linear"))
    ran = cli(
        "run", "s.yaml", "--backend", "numpy", "--kernel", cli.write("k.py", kernel) + ":linear"
    )
    assert ran.outcomes == {"a/out": ("pass", None)}
    assert "strides [1, 10]" in cli("list", "s.yaml").said


def test_a_captured_case_is_never_dropped_in_silence(cli):
    case = "{name: c, captured: {calls: 1}, dtypes: [bf16], inputs: {x: {shape: [2]}}}"
    ran = cli("run", cli.write("s.yaml", f"op: exp\ndtypes: [fp16]\ncases: [{case}]"))
    assert (ran.code, "s.yaml:3: this case would never run" in ran.said) == (2, True)
    ran = cli("run", cli.write("s.yaml", f"op: exp\ncases: [{case}]"), "--dtype", "fp16")
    assert (ran.code, "each case names other `dtypes`" in ran.said) == (3, True)
