import numpy as np
import pytest
from helpers import ROOT

from ampcheck._formats import FP16
from ampcheck._spec.generate import make_inputs
from ampcheck._spec.load import load_spec
from ampcheck._spec.sets import case_sets

ONE = ("--place", "cpu", "--dtype", "fp16")


def cases(cli, text):
    return {case.name: case for case in load_spec(cli.folder / cli.write("s.yaml", text)).cases}


def test_a_set_fills_the_template(cli):
    found = cases(
        cli,
        """
        op: layer_norm
        cases:
          - name: t
            sets: [special_values, long_batch, layouts]
            inputs: {weight: {shape: [length], constant: 2}, bias: {shape: [length]}}
        """,
    )
    inputs = make_inputs(found["t.nan"], FP16, 0)
    assert np.argwhere(np.isnan(inputs["x"])).tolist() == [[0, 0], [2, 33], [4, 66]]
    assert set(inputs["weight"].tolist()) == {2}
    assert np.isfinite(inputs["bias"]).all()
    assert [x.shape for x in found["t.batch4099"].inputs.values()] == [(4099, 4), (4,), (4,)]
    assert [x.layout for x in found["t.strided"].inputs.values()] == [
        "strided",
        *["contiguous"] * 2,
    ]
    assert "t.channels_last" not in found


def test_pairs_meet_in_every_way(cli):
    found = cases(cli, "op: add\ncases: [{sets: pairs}]")
    x, y = make_inputs(found["edge_pairs"], FP16, 0).values()
    assert len(set(zip(x.view("u2").ravel(), y.view("u2").ravel(), strict=True))) == 13 * 14
    x, y = make_inputs(found["pattern_pairs"], FP16, 0).values()
    assert sorted(x.view("u2").ravel()) == sorted(y.view("u2").ravel())
    assert (x == y).mean() < 0.01


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("{sets: [unray]}", "s.yaml:2: unknown case set 'unray'. Did you mean 'unary'?"),
        ("{name: a, inputs: {x: {shape: [batch]}}}", "only in a case with `sets`"),
        ("{inputs: {x: {shape: [1]}}}", "name is missing"),
        ("{name: a, inputs: {x: {scalar: 1}}}", "must be a tensor"),
    ],
)
def test_mistakes(cli, case, words):
    assert words in cli("validate", cli.write("s.yaml", f"op: exp\ncases: [{case}]")).said


@pytest.mark.slow
def test_an_own_op_gets_the_sets(cli):
    cli.write("my.py", "import numpy as np\ndef f(x, y, p=2): return np.mean((x - y) ** p, -1)")
    ran = cli("run", cli.write("s.yaml", "op: f\nreference: my.py:f\ncases: [{sets: rows}]"), *ONE)
    assert ran.code == 0
    assert ran.outcomes["len4099/grad:y"] == ran.outcomes["ties/grad:x"] == ("pass", None)


def test_a_scalar_reaches_the_kernel_as_a_float_in_its_position(cli):
    cli.write("k.py", "def f(x, y):\n    assert type(x) is float\n    return x - y")
    ran = cli("run", "subtract", "--case", "left.normal", "--kernel", "k.py:f", *ONE)
    assert ran.outcomes["left.normal/out"] == ("warn", "scalar_rounded")
    assert "left.normal/grad:x" not in ran.outcomes


def test_an_added_attribute_is_passed_only_when_a_case_sets_it(cli):
    cli.write("k.py", "def f(x, axis, keepdims): raise ValueError('called')")
    ran = cli("run", "vector_norm", "--case", "normal", "--kernel", "k.py:f", *ONE)
    assert "ValueError: called" in ran.said


@pytest.mark.slow
def test_figures_are_marked_exhaustive_or_sampled(cli):
    ran = cli(
        "run",
        "exp",
        "has_nan",
        "add",
        "--case",
        "*pattern*",
        "--place",
        "cpu",
        "--dtype",
        "bf16,fp32",
    )
    marked = {(r["op"], r["dtype"]) for r in ran.rows.values() if r["coverage"] == "exhaustive"}
    assert marked == {("exp", "bf16")}
    assert "patterns [all]" in ran.said


def test_every_set_is_documented(cli):
    page, listed = (ROOT / "docs/specs.md").read_text(), cli("list", "--sets").out
    assert [name for name in case_sets() if f"`{name}`" not in page or name not in listed] == []
