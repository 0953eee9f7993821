"""Programs that run together give, bit for bit, what they give one at a time."""

import contextlib
import functools
import importlib
import math
import sys
import textwrap
from unittest.mock import patch

import pytest
from helpers import ROOT

pytestmark = pytest.mark.needs("triton", "torch")
GRID = 5, 2, 2
START = """\
pid += 5 * tl.program_id(1) + 10 * tl.program_id(2)
i = tl.arange(0, 16)
at = pid * 16 + i
x = tl.load(X + at)
"""
SQUARE = "m = x[:, None] * tl.load(X + i)[None, :] + i[None, :].to(x.dtype)\n"

# X has numbers, OUT zeros and N small integers. Nothing has written the second half of E's rows.
TOGETHER = {
    "masks": "tl.store(OUT + at, tl.load(X + at + 3, at < 301, 7) * x, (at % 3 > 0) & (pid != 4))",
    "all masked": "tl.store(OUT + at, tl.load(X - 999 + i, i < 0, 2) + tl.load(X + i, pid < 0))",
    "in place": "tl.store(X + at, x * 3)\ntl.store(OUT + at, tl.load(X + pid * 16 + 15 - i))",
    "lanes with one address": "tl.store(OUT + pid * 16 + i // 4, x)",
    "gathered rows": "tl.store(OUT + at, tl.load(X + tl.load(N + pid) * 16 + i))",
    "early returns": """
        if pid % 3 == 0:
            return
        tl.store(OUT + at, x)
        if tl.sum(x) > 0:
            return
        tl.store(OUT + at, x * tl.num_programs(0), i < 9)""",
    "branches": """
        y = tl.zeros([16], x.dtype)
        if pid % 2 == 0:
            y = x * tl.load(X + i)
            if pid > 9:
                tl.store(X2 + at, y)
        elif pid < 9:
            y += tl.load(X + pid)
        tl.store(OUT + at, y if pid % 5 > 0 else x)""",
    "loops of many lengths": """
        p = X + i
        for j in range(pid % 3, tl.load(N + pid), 1 + pid % 2):
            x += tl.load(p) * j
            p += 16
            for k in range(j):
                tl.store(X2 + pid * 16 + k, tl.max(x))
        tl.store(OUT + at, x)""",
    "while": """
        n = pid
        while n > 1:
            x += tl.load(X + n)
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            n = n % 29
        tl.store(OUT + at, x)""",
    "reductions": SQUARE
    + "y = tl.sum(m, 0) + tl.argmax(m, 1) + tl.cumsum(x, 0, reverse=True) + tl.sum(i * 0 + pid)\n"
    + "tl.store(OUT + at, y + tl.sort(x) + tl.min(tl.cumprod(m, 1), 0))",
    "zeros of both signs": "z = x.to(tl.float32) * 0\ntl.store(OUT + pid * 2, tl.max(z))\n"
    + "tl.store(OUT + pid * 2 + 1, tl.min(z))",
    "products": SQUARE
    + "w = tl.dot(m.to(tl.float32), tl.trans(m).to(tl.float32)) + tl.dot(m, m * 0 + x[None, :])\n"
    + "tl.store(OUT + at, tl.sum(w + tl.dot(tl.full([16, 16], 0.1, x.dtype), m), 1))",
    "shapes": """
        a, b = tl.split(tl.reshape(tl.join(x, tl.full([16], 2, x.dtype)), [16, 2]))
        c = tl.reshape(tl.broadcast_to(tl.load(X + pid + tl.arange(0, 4))[:, None], [4, 4]), [16])
        n = tl.load(N + at)
        d = tl.gather(x, n, 0) + tl.gather(i, n, 0) + tl.histogram(n, 16) + tl.flip(x, 0)
        e = tl.cat(tl.arange(0, 8), pid + tl.zeros([8], tl.int32), can_reorder=True)
        tl.store(OUT + at, a * b + c + d + e)""",
    "functions": "w = x.to(tl.float32)\n"
    + "tl.store(OUT + at, tl.exp(w) * tl.sin(w) + libdevice.tanh(w * 0.1) + tl.rand(7, at))",
    "a cast to fp8": "tl.store(OUT + at, (x.to(tl.float32) * 3).to(tl.float8e4nv).to(tl.float32))",
    "atomics": """
        for j in range(pid % 4):
            tl.atomic_add(OUT + i % 3 + j, x, i != pid)
        tl.atomic_add(OUT + i * 0, x * 0.01)
        tl.atomic_max(N + i, at % 23)""",
    "true hints": """
        tl.assume(pid >= 0)
        first = tl.multiple_of(pid * 16, 16)
        p = X + tl.max_contiguous(tl.multiple_of(first + i, 16), 16)
        tl.store(OUT + tl.multiple_of(at, 16), tl.load(p) + tl.max_constancy(at // 4, 4))""",
    "discarded doubts": """
        e = tl.load(E + at, (pid % 2 == 0) | (i < 8))
        if pid > 6:
            e *= tl.load(X + i)
        sums = tl.sum(e[:, None] * x[None, :], 1)
        tl.store(OUT + at, tl.where(i < 8, sums, 0))""",
}
APART = {
    "a stray load": "tl.store(OUT + at, x)\ntl.store(X2 + at, tl.load(X + at + 1))",
    "a stray store": "tl.store(X + at, x + 1)\ntl.store(OUT + at - (pid == 17) * 999, x)",
    "a race of stores": "tl.store(OUT + at - (pid == 17), x)",
    "a load before a store": "tl.store(X + at, x + tl.load(X + at + 16, pid == 0, 0))",
    "a load in an early gang": "tl.store(X + at, x + tl.load(X + at + 288, pid == 1, 0))",
    "a load in a late gang": "tl.store(X + at, x + tl.load(X + i, pid == 19, 0))",
    "a store in a late gang": "tl.store(OUT + at % 304, x)",
    "stores of one value": "tl.store(OUT + i, tl.load(X + i))",
    "a store and an atomic": "tl.atomic_add(OUT + i, x)\ntl.store(OUT + i, x, pid == 3)",
    "two kinds of atomic": "tl.atomic_add(N + i, pid)\ntl.atomic_xor(N + i, at)",
    "an atomic's result": "tl.store(OUT + at, x + tl.atomic_add(N, 1))",
    "another width": "tl.store(N + at, pid)\n"
    + "tl.store(OUT + pid, tl.load(N.to(tl.pointer_type(tl.int64)) + (pid + 1) % 20 * 8))",
    "two tensors": "tl.store((OUT if pid % 2 == 0 else X2) + at, x)",
    "a used doubt": "tl.store(OUT + at, x + tl.load(E + at, pid == 13, 0))",
    "a doubtful branch": "if tl.load(E + pid * 16 + 9) > 0:\n    tl.store(OUT + at, x)",
    "a doubt that is put back": "tl.store(E + at, tl.where(i < 8, x, tl.load(E + at)))",
    "an atomic on unwritten memory": "tl.atomic_add(E + at, x)",
    "a word that another program writes half of": """
        tl.store(E + 9, 1.0, pid == 19)
        tl.store(OUT + pid, tl.load(E + 8, pid == 18, 0))""",
    "a false hint": "tl.store(OUT + at, tl.load(X + tl.max_contiguous(at % 317, 16)))",
    "a false assumption": "tl.store(OUT + at, x)\ntl.assume(pid != 18)",
    "a loop that counts away": "for j in range(0, 4, 12 - pid):\n    tl.store(OUT + at, x + j)",
    "a loop that spins": """
        n = tl.load(N + pid)
        while n < 1:
            n = n * n
        tl.store(OUT + at, x + n)""",
}


@contextlib.contextmanager
def watched(in_gangs, exact=None, inputs=(), **options):
    """A context of launches, with those that run one program at a time as `launches.alone`."""
    from ampcheck._backends.triton_ import Triton
    from ampcheck._torch.exact import ExactMode
    from ampcheck._triton import Launches, TooLarge
    from ampcheck._triton.interpreter import Interpreter

    run_all, launches = Interpreter._run_all, Launches(in_gangs=in_gangs, recalls=False, **options)
    launches.alone, launches.exact, launches.mode = [], exact, None

    def counted(*arguments):
        launches.alone.append(arguments)
        run_all(*arguments)

    with contextlib.suppress(TooLarge), contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(Interpreter, "_run_all", counted))
        stack.enter_context((backend := Triton("cpu")).launching(launches))
        if exact:
            launches.mode = mode = ExactMode(exact, dict(enumerate(inputs)))
            launches.lend, launches.shadow_at = mode.lend, mode.shadow_at
            stack.enter_context(mode.entered())
        else:
            stack.enter_context(backend.filled_allocations(0xFF, math.inf))
        yield launches


def outcome(launches, tensors):
    """All that can be seen of some launches. Writers count by who they are, and in which order."""
    import numpy as np
    import torch

    found = {"work": launches.spent, "fault": launches.fault, "hazards": launches.hazards}
    found["bits"] = [x.detach().flatten().view(torch.uint8).tolist() for x in tensors]
    if run := launches.exact:
        wide = [each for x in tensors if (each := launches.mode.result(x))]
        found["wide"] = [values.tobytes() for values, _ in wide]
        found["writers"] = [[run.writers[n] for n in x.flat] for _, x in wide]
        in_order = ([run.writers[n] for n in np.unique(x)] for _, x in wide)
        found["order"] = [list(dict.fromkeys(each)) for each in in_order]
        found["notes"] = list(run.roundings.items()), run.inexact, run.quantizes
    return found


def arguments():
    import torch

    from ampcheck._triton import mark_unwritten

    torch.manual_seed(0)
    x, n = torch.randn(20, 16).half(), torch.randint(9, [20 * 16], dtype=torch.int32)
    mark_unwritten(e := torch.empty_like(x))
    e[:, :8], n[11] = 2, 0
    return [x, torch.zeros_like(x), torch.zeros_like(x), n, e]


@pytest.fixture
def both_ways(jit):
    """Asserts that a body's launch is the same either way. Returns the launches of the gangs."""

    @functools.cache
    def kernel_of(body):
        return jit(START + textwrap.dedent(body), ["X", "X2", "OUT", "N", "E"])

    def run(body, make_run=lambda kernel: None, lanes=2**17, **options):
        kernel, found = kernel_of(body), []
        for in_gangs in (False, True):
            tensors = arguments()
            with (
                patch("ampcheck._triton.gangs.LANES", lanes),
                watched(in_gangs, make_run(kernel), tensors, **options) as launches,
            ):
                kernel[GRID](*tensors)
            found.append(outcome(launches, () if launches.refusal else tensors))
            found[-1]["refusal"] = type(launches.refusal)
        assert found[1] == found[0]
        return launches

    return run


def exact(seed=0, keeps=False):
    from ampcheck._exact import ExactRun, Line

    def make(kernel):
        lines = (Line(kernel.fn.__code__.co_filename, n) for n in range(1, 30 * keeps))
        return ExactRun(frozenset(lines), seed)

    return make


@pytest.mark.parametrize("name", TOGETHER)
def test_sound_kernels_run_in_gangs(both_ways, name):
    for options in ({}, {"lanes": 100}, {"make_run": exact(seed=1), "lanes": 1500}):
        launches = both_ways(TOGETHER[name], **options)
        assert (launches.alone, launches.fault, launches.hazards) == ([], None, {})


@pytest.mark.parametrize("name", ["atomics", "products", "loops of many lengths"])
@pytest.mark.parametrize("keeps", [False, True])
def test_exact_runs_with_no_line_that_rounds_and_with_all(both_ways, name, keeps):
    assert not both_ways(TOGETHER[name], exact(keeps=keeps)).alone


@pytest.mark.parametrize("name", APART)
def test_what_needs_an_order_or_a_place_is_undone_and_run_again(both_ways, name):
    assert both_ways(APART[name]).alone
    both_ways(APART[name], lanes=100)
    both_ways(APART[name], exact(), lanes=100)


def test_an_exact_run_notes_what_the_first_program_meets(both_ways):
    body = """
        if pid == 7:
            tl.store(X2 + at, x.to(tl.float32).to(tl.float8e4nv).to(x.dtype))
        tl.store(OUT + at, x.to(tl.float32).to(tl.float8e5).to(x.dtype))"""
    assert "rounds to e5m2" in both_ways(body, exact()).exact.quantizes


@pytest.mark.parametrize("rounds", ["pid", "19 - pid", "(pid == 0) * 30"])
def test_the_same_launches_are_too_large_after_the_same_work(both_ways, rounds):
    body = f"for j in range({rounds}):\n    x += tl.load(X + j)\ntl.store(OUT + at, x)"
    work = both_ways(body).spent
    for share in (0.05, 0.45, 0.55, 0.999, 1, 3):
        for lanes in (100, 2**17):
            is_cut = both_ways(body, lanes=lanes, seconds=share * work).refusal
            assert is_cut or share >= 1


def test_a_failed_assertion_names_its_line(jit, launches):
    import torch

    kernel, x = jit("tl.store(X + pid, 1)\nassert pid != 2", ["X"]), torch.zeros(4)
    with pytest.raises(AssertionError, match="assert pid != 2"):
        kernel[(4,)](x, debug=True)
    assert x.tolist() == [1, 1, 1, 0]


def test_of_two_zeros_the_negative_one_is_less(evaluate):
    """So says PTX, of `min` and `max`."""
    import numpy as np

    x = np.array([0.0, -0.0] * 16, np.float32)
    assert not np.signbit(evaluate("tl.maximum(x, y)", x, -x, like=x)).any()
    assert np.signbit(evaluate("tl.minimum(x, y)", x, -x, like=x)).all()


@pytest.mark.slow
@pytest.mark.needs("liger_kernel", "fla")
@pytest.mark.parametrize(
    "name", ["liger_group_norm", "liger_cross_entropy", "liger_sparsemax", "fla_chunk_gla"]
)
def test_published_kernels(name):
    import torch

    from ampcheck._exact import ExactRun

    with patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
        script = importlib.import_module("triton_libraries")
    for is_exact in (False, True):
        found = []
        for in_gangs in (False, True):
            kernel, _, args, _ = script.example(name, torch.float16)
            with watched(in_gangs, ExactRun() if is_exact else None, args) as launches:
                tensors = script.outputs_and_gradients(kernel, args)
            found.append(outcome(launches, tensors))
        assert found[1] == found[0]
        assert not launches.alone


def test_a_row_alone_may_have_other_nans_than_in_its_gang(jit):
    import torch

    import ampcheck

    row = "pid * 64 + tl.arange(0, 64)"
    kernel = jit(f"tl.store(Y + pid, tl.sum(tl.load(X + {row})))", "XY")

    def sums(x):
        kernel[(len(x),)](x, y := x.new_empty(len(x)))
        return y

    x = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    x[::3, 0], x[::3, 1] = math.nan, -math.nan
    (row,) = ampcheck.compare(sums, lambda x: x.sum(1), [x], vary=False, require="batch_invariant")
    assert row["batch_invariant"]


def test_a_large_block_of_fp16_is_widened_as_a_small_one(evaluate):
    import numpy as np

    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    found = evaluate("x.to(tl.float32)", x, like=x.astype(np.float32))
    assert found.tobytes() == x.astype(np.float32).tobytes()
