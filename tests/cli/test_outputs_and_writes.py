"""Several cotangents, `mutates` and near ties, for formulas in NumPy."""

import functools

import numpy as np
import pytest
from helpers import normal

import ampcheck
from ampcheck._audit import verdicts
from ampcheck._backends.arrays import NumPy
from ampcheck._oracle import reference as oracle
from ampcheck._usercode import LiveCode
from ampcheck._worker.execute import execute
from ampcheck._worker.messages import Call

ONE = ("--place", "cpu", "--dtype", "fp16")
PASS = ("pass", None)
CODE = """
    import numpy as np

    F = np.float32

    def add_norm(x, r, w):
        h = x + r
        return h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + 1e-6) * w, h

    def forward(x, r, w):
        return [y.astype(x.dtype) for y in add_norm(x.astype(F), r.astype(F), w.astype(F))]

    def backward(cotangents, x, r, w):
        g, of_h = (0 if each is None else each.astype(F) for each in cotangents)
        h = x.astype(F) + r
        rstd = 1 / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + F(1e-6))
        unit, scaled = h * rstd, g * w.astype(F)
        dh = rstd * (scaled - unit * np.mean(scaled * unit, axis=-1, keepdims=True)) + of_h
        return [each.astype(x.dtype) for each in (dh, dh, np.sum(g * unit, axis=0))]

    def forgetful(cotangents, *inputs):
        return backward((cotangents[0], None), *inputs)

    def single(cotangent, *inputs):
        return backward((cotangent, None), *inputs)

    def step(p, m, g, lr=0.5):
        m *= 0.9
        m += g
        p -= lr * m

    def stepper(p, m, g, lr):
        new = F(0.9) * m.astype(F) + g
        m[...], p[...] = new, p - F(lr) * new

    def dense(p, m, g, lr):
        as_if = np.lib.stride_tricks.as_strided(p, p.shape, (p.shape[1] * p.itemsize, p.itemsize))
        stepper(as_if, m, g, lr)

    def zeroing(p, m, g, lr):
        stepper(p, m, g, lr)
        g[...] = 0

    def spilling(p, m, g, lr):
        stepper(p, m, g, lr)
        np.lib.stride_tricks.as_strided(p, (2,), (p.itemsize,))[1] = 0

    def route(x, w, k=2):
        logits = x @ w
        chosen = np.argsort(-logits, axis=-1)[:, :k]
        gates = np.zeros_like(logits)
        np.put_along_axis(gates, chosen, np.take_along_axis(logits, chosen, -1), -1)
        return chosen, gates

    def choose(x, w, k, skew=0):
        logits = x.astype(F) @ w.astype(F)
        scores = logits.astype(x.dtype).astype(F) + skew * np.arange(w.shape[1])
        chosen = np.argsort(scores, axis=-1, stable=True)[:, : -k - 1 : -1]
        return chosen, (chosen[..., None] == np.arange(w.shape[1])).any(1), logits

    def router(x, w, k, skew=0):
        chosen, mask, logits = choose(x, w, k, skew)
        return chosen, (mask * logits).astype(x.dtype)

    def router_grad(g, x, w, k, skew=0):
        g = choose(x, w, k, skew)[1] * g.astype(F)
        return (g @ w.T.astype(F)).astype(x.dtype), (x.T.astype(F) @ g).astype(x.dtype)

    def skewed(x, w, k):
        return router(x, w, k, 0.1)

    def skewed_grad(g, x, w, k):
        return router_grad(g, x, w, k, 0.1)
"""
ADD_NORM = "x: {shape: [24, 64]}, r: {shape: [24, 64]}, w: {shape: [64], normal: [1, 0.1]}"
STEP = "p: {shape: [8, 16], layout: %s}, m: {shape: [8, 16], dtype: fp32}, g: {shape: [8, 16]}"
ROUTE = "x: {shape: [512, 16]}, w: {shape: [16, 8]}"


def spec(cli, function, *cases, key="reference", more="", code=CODE):
    cli.write("k.py", code)
    listed = "".join(f"  - {{{case}}}\n" for case in cases)
    return cli.write("s.yaml", f"op: mine\n{key}: k.py:{function}\n{more}\ncases:\n{listed}")


def kernels(forward, backward=None):
    return "--kernel", f"k.py:{forward}", *(["--kernel-grad", f"k.py:{backward}"] * bool(backward))


def statuses(ran):
    return {name.partition("/")[2]: status for name, (status, _) in ran.outcomes.items()}


@pytest.fixture(params=["whole", "in_blocks"])
def size(request, monkeypatch):
    if request.param == "in_blocks":
        judge = functools.partial(verdicts.Judge, large=256, block_size=2**12)
        monkeypatch.setattr(oracle, "LARGE", 256)
        monkeypatch.setattr(verdicts, "Judge", judge)


@pytest.mark.slow
def test_every_float_output_gets_a_cotangent(cli, size):
    path = spec(cli, "add_norm", f"name: a, inputs: {{{ADD_NORM}}}")
    for code in ((), kernels("forward", "backward")):
        assert set(cli("run", path, *ONE, *code).outcomes.values()) == {PASS}
    found = statuses(cli("run", path, *ONE, *kernels("forward", "forgetful")))
    assert [name for name in found if found[name] != "pass"] == ["grad:x", "grad:r"]
    assert found["grad:x"] == "fail"


def test_null_takes_a_cotangent_away(cli):
    nulls = {"second": "1: null", "first": "out: null", "both": "out: null, 1: null"}
    cases = (f"name: {n}, inputs: {{{ADD_NORM}}}, cotangents: {{{x}}}" for n, x in nulls.items())
    found = cli("run", spec(cli, "add_norm", *cases), *ONE, *kernels("forward", "forgetful"))
    assert (found.outcomes["second/grad:x"], found.outcomes["first/grad:x"][0]) == (PASS, "fail")
    assert "both/grad:x" not in found.outcomes


def test_a_backward_for_one_cotangent_says_what_went_unchecked(cli):
    path = spec(cli, "add_norm", f"name: a, inputs: {{{ADD_NORM}}}")
    ran = cli("run", path, *ONE, *kernels("forward", "single"))
    assert (ran.code, ran.outcomes["a/grad:x"]) == (0, ("pass", "one_cotangent"))
    assert "The gradient through out:1 was not checked" in ran.said


def test_a_plugin_for_one_cotangent_gets_the_first():
    class Doubling(NumPy):
        def gradients(self, function, inputs, wrt, cotangent):
            assert function(*inputs).tolist() == [2, 2]
            return [2 * cotangent]

    x, kernel = np.ones(2, np.float16), LiveCode(lambda x: (2 * x, -x))
    cotangents = {"out": 3 * x, "out:1": 5 * x}
    call = Call("cpu", "mine", "fp16", ("x",), {}, {"x": x}, kernel=kernel, cotangents=cotangents)
    answer = execute(Doubling("cpu"), call)
    assert (answer.tensors["grad:x"].tolist(), answer.unchecked) == ([6, 6], ("out:1",))


DETACHING = """
    import numpy as np

    def squares(x):
        return x * x, x + x, np.ones(3)

    def kernel(x):
        import {library}

        return x * x, {detached}, {library}.full([3], 1, dtype=x.dtype)

    def attached(x):
        return x * x, x + x, kernel(x)[2]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "library", "detached"),
    [
        pytest.param("torch", "torch", "(x + x).detach()", marks=pytest.mark.needs("torch")),
        pytest.param("paddle", "paddle", "(x + x).detach()", marks=pytest.mark.needs("paddle")),
        pytest.param(
            "jax-jit", "jax.numpy", "jax.lax.stop_gradient(x + x)", marks=pytest.mark.needs("jax")
        ),
    ],
)
def test_a_detached_output(cli, name, library, detached):
    stated = {"unsaid": "", "saved": "1: null", "stated": "1: {constant: 1}"}
    x = "inputs: {x: {shape: [64], dtype: fp32}}"
    cases = (f"name: {case}, {x}, cotangents: {{{said}}}" for case, said in stated.items())
    code = DETACHING.format(library=library, detached=detached)
    # One run for both kernels, since a library takes seconds to start.
    code += "\n    def both(x):\n        return (kernel if len(x) == 64 else attached)(x)\n"
    path = spec(cli, "squares", *cases, f"name: attached, {x.replace('64', '65')}", code=code)
    ran = cli("run", path, "--place", "cpu", "--dtype", "fp32", "--backend", name, *kernels("both"))
    assert {case: ran.outcomes[f"{case}/grad:x"] for case in (*stated, "attached")} == {
        "unsaid": ("warn", "detached_output"),
        "saved": PASS,
        "stated": ("fail", "wrong_logic" if name == "torch" else "over_budget"),
        "attached": PASS,
    }
    assert "`cotangents: {1: null}`" in ran.said


def test_assert_accurate_takes_several_cotangents():
    x, g, h = (normal(256, seed=seed).astype(np.float16) for seed in range(3))
    first = 2 * x.astype(np.float32) * g

    def check(cotangent, gradient):
        given = {"cotangent": cotangent, "gradients": {"x": gradient.astype(np.float16)}}
        return ampcheck.assert_accurate((x * x, -x), lambda x: (x * x, -x), x, **given)[-1]

    for cotangent in ((g, h), {"out": g, 1: h}):
        assert check(cotangent, first - h)["reason"] is None
        with pytest.raises(ampcheck.AuditError):
            check(cotangent, first)
    assert check((g, None), first)["reason"] is None
    with pytest.warns(ampcheck.AuditWarning, match="through out:1 was not checked"):
        assert check(g, first)["reason"] == "one_cotangent"
    with pytest.raises(ValueError, match="2 outputs, and 3 cotangents"):
        check((g, h, h), first)


@pytest.mark.slow
def test_inputs_that_change_in_place(cli, size):
    layouts = ("contiguous", "transposed", "strided")
    cases = (f"name: {each}, inputs: {{{STEP % each}}}" for each in layouts)
    path = spec(cli, "step", *cases, more="mutates: [p, m]")
    sound = {f"{layout}/out:{name}": PASS for layout in layouts for name in "pm"}
    for code in ((), kernels("stepper")):
        assert cli("run", path, *ONE, *code).outcomes == sound
    dense = cli("run", path, *ONE, *kernels("dense")).outcomes
    assert [dense[f"{each}/out:p"][0] for each in layouts] == ["pass", "fail", "fail"]


def test_no_other_memory_may_change(cli):
    path = spec(cli, "step", f"name: a, inputs: {{{STEP % 'strided'}}}", more="mutates: [p, m]")
    for kernel, reason, words in (
        ("zeroing", "input_modified", "The kernel changed g."),
        ("spilling", "wrote_outside", "in the gaps of p"),
    ):
        ran = cli("run", path, *ONE, *kernels(kernel))
        assert set(ran.outcomes.values()) == {("fail", reason)}
        assert words in ran.said


def test_near_ties_are_judged_and_a_routing_bug_fails(cli, size):
    path = spec(cli, "route", f"name: a, inputs: {{{ROUTE}}}")
    bf16 = ("--place", "cpu", "--dtype", "bf16")
    ran = cli("run", path, *bf16, *kernels("router", "router_grad"))
    assert set(ran.outcomes.values()) == {PASS}
    assert {row["unjudged"] for row in ran.rows.values()} == {0}
    bug = cli("run", path, *bf16, *kernels("skewed", "skewed_grad"))
    assert set(statuses(bug).values()) == {"fail"}


@pytest.mark.parametrize("best", [lambda s: s.max(-1), lambda s: np.sort(s)[:, -1]])
def test_the_gradient_of_a_near_tie_may_go_to_either_side(best):
    def top(x, y):
        return best(x * y), np.argmax(x * y, -1)

    x, y = (normal(2048, 8, mean=4, std=0.1, seed=seed).astype(np.float16) for seed in (1, 2))
    scores = x * y  # rounded, so that some rows tie
    assert (scores.argmax(-1) != (x.astype(float) * y).argmax(-1)).any()

    def check(chosen):
        given = {"cotangent": np.ones(2048, np.float16)}
        given["gradients"] = {"x": y * (chosen[:, None] == np.arange(8))}
        return ampcheck.assert_accurate(scores.max(-1), top, x, y, **given)

    out, gradient = check(scores.argmax(-1))
    assert (out["unjudged"], gradient["status"]) == (0, "pass")
    with pytest.raises(ampcheck.AuditError):
        check(np.argsort(scores)[:, -2])


@pytest.mark.parametrize(
    ("function", "inputs", "more", "code", "shown"),
    [
        ("add_norm", ADD_NORM, "", ("forward", "forgetful"), "cotangent of out:1 [1, 1]"),
        ("step", STEP % "transposed", "mutates: [p, m]", ("dense",), "dependence on layout"),
    ],
    ids=["cotangents", "mutates"],
)
@pytest.mark.slow
def test_explain_writes_a_script(cli, function, inputs, more, code, shown):
    path = spec(cli, function, f"name: a, inputs: {{{inputs}}}", more=more)
    ran = cli("explain", path, *ONE, *kernels(*code), "--script", "bug.py")
    assert shown in ran.said
    assert "and it shows the fault" in ran.said


def test_a_baseline_with_one_cotangent_still_reads(cli):
    """Its rows have the same ids, so a backward that was never checked turns it red."""
    case = f"name: a, inputs: {{{ADD_NORM}}}"
    code = (*ONE, *kernels("forward", "forgetful"), "--baseline", "known.yaml")
    path = spec(cli, "add_norm", f"{case}, cotangents: {{1: null}}")
    assert cli("report", path, *code, "--update-baseline").code == 0
    assert cli("report", spec(cli, "add_norm", case), *code).code == 1


def test_pytorch_code_under_reference_is_told_where_to_go(cli):
    code = "def f(x):\n    return x.float().softmax(-1)\n"
    ran = cli("validate", spec(cli, "f", "name: a, inputs: {x: {shape: [4]}}", code=code))
    assert ran.code == 2
    assert "write `torch_reference` in place of `reference`" in ran.said
