"""Faults that the interpreter sees whatever the values: each beside a sound kernel."""

import linecache
import pickle
import traceback

import pytest

from ampcheck._triton import KernelFault, Uninterpretable, mark_unwritten

pytestmark = pytest.mark.needs("triton", "torch")


def test_a_fault_raises_at_the_kernels_line_before_it_does_harm(kernels, launches):
    import torch

    launches.raises, x, out = True, torch.ones(100), torch.zeros(100)
    with pytest.raises(KernelFault, match="square_kernel writes outside out_ptr") as caught:
        kernels.square_kernel[(2,)](x, out, 100, "store", 64)
    fault, last = pickle.loads(pickle.dumps(caught.value)), traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("square_kernel", "tl.store(out_ptr + at, y)")
    assert linecache.getline(fault.file, fault.line).strip() == last.line
    assert (fault.reason, out.sum()) == ("wrote_outside", 64)
    kernels.square_kernel[(2,)](x, out, 100, "", 64)
    assert out.sum() == 100


def test_what_cannot_be_interpreted_names_its_cause(kernels, launches):
    import torch

    with pytest.raises(Uninterpretable, match=r"It is at .*triton_kernels\.py:22") as caught:
        kernels.launcher("assembly")(torch.ones(4))
    assert "inline assembly" in pickle.loads(pickle.dumps(caught.value)).cause


def test_a_loop_that_no_gpu_would_leave_is_a_fault(fault):
    import torch

    body = "for i in range(0, 4, step):\n    tl.store(X, i)"
    assert fault(body, X=torch.zeros(1), step=-1) == ("never_ends", "for i in range(0, 4, step):")
    assert fault(body, X=torch.zeros(1), step=0)[0] == "never_ends"
    assert fault(body, X=torch.zeros(1), step=2) is None


def empty(count, dtype="float32", written=0):
    import torch

    mark_unwritten(x := torch.empty(count, dtype=getattr(torch, dtype)))
    x[:written] = 1
    return x


HALF_WRITTEN = "at = tl.arange(0, 16)\nx = tl.load(X + at)\n"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "int8", "int64"])
def test_an_unwritten_value_may_be_loaded_but_not_stored(fault, dtype):
    x, out = empty(16, dtype, written=8), empty(16, dtype)
    use = "tl.store(OUT + at, x + 1)"
    assert fault(HALF_WRITTEN + use, X=x, OUT=out) == ("read_unwritten", use)
    assert fault(HALF_WRITTEN + "tl.store(OUT + at, x + 1, at < 8)", X=x, OUT=out) is None
    x[8:] = float("nan") if x.is_floating_point() else -1
    assert fault(HALF_WRITTEN + use, X=x, OUT=out) is None


@pytest.mark.parametrize(
    ("faulty", "sound"),
    [
        ("tl.store(OUT + at, x * (at < 8))", "tl.store(OUT + at, tl.where(at < 8, x, 0))"),
        ("tl.store(OUT, tl.max(x))", "tl.store(OUT, tl.max(tl.where(at < 8, x, 0)))"),
        (
            "tl.store(OUT + at, tl.cumsum(x, reverse=True), at < 8)",
            "tl.store(OUT + at, tl.cumsum(x), at < 8)",
        ),
        (
            "tl.store(OUT + at, tl.sum(tl.dot(ones, x[:, None] + ones), 1), at < 8)",
            "tl.store(OUT + at, tl.sum(tl.dot(x[:, None] + ones, ones), 1), at < 8)",
        ),
        ("tl.store(OUT + at, x < -5)", "tl.store(OUT + at, (x < -5) & (at < 8))"),
        ("tl.store(X + at, x + 1)", "tl.store(X + at, tl.where(at < 8, x + 1, x))"),
        ("tl.store(X + 15 - at, x)", "tl.store(X + at, x)"),
        ("tl.store(OUT + at, 1, x > 0)", "tl.store(OUT + at, 1, (x > 0) & (at < 8))"),
        ("tl.store(OUT + (x > 0), 1)", "tl.store(OUT + (x > 0), 1, at < 8)"),
        (
            "tl.store(OUT + at, tl.load(X + at, at < 4, x))",
            "tl.store(OUT + at, tl.load(X + at % 8, at > 4, x))",
        ),
        ("if tl.sum(x) > 0: tl.store(OUT, 1)", "if tl.load(X) > 0: tl.store(OUT, 1)"),
        (
            "for _ in range(tl.load(X + 8).to(tl.int32)): tl.store(OUT, 1)",
            "for _ in range(tl.load(X).to(tl.int32)): tl.store(OUT, 1)",
        ),
        ("while tl.load(X + 8) > 2: tl.store(X, 1)", "while tl.load(X) > 2: tl.store(X, 1)"),
        ("tl.atomic_add(X + at, 1.0)", "tl.atomic_add(X + at, 1.0, at < 8)"),
        ("tl.store(OUT, tl.atomic_xchg(X + 8, 1.0))", "tl.atomic_xchg(X + 8, 1.0)"),
    ],
)
def test_only_a_use_of_an_unwritten_lane_is_a_fault(fault, faulty, sound):
    start = HALF_WRITTEN + "ones = tl.full([16, 16], 1, tl.float32)\n"
    assert fault(start + faulty, X=empty(16, written=8), OUT=empty(16)) == (
        "read_unwritten",
        faulty,
    )
    assert fault(start + sound, X=empty(16, written=8), OUT=empty(16)) is None


def test_a_doubt_lasts_through_a_loop_and_an_earlier_launch_ends_it(fault):
    body = """
        total = 0
        for i in range(n):
            total += tl.load(X + i)
        tl.store(OUT + total % 2, 1)
    """
    x, out = empty(4, "int32", written=1), empty(2)
    assert fault(body, X=x, OUT=out, n=3) == ("read_unwritten", "tl.store(OUT + total % 2, 1)")
    assert fault("tl.store(X + pid, 0)", 3, X=x) is None
    assert fault(body, X=x, OUT=out, n=3) is None


def test_no_value_of_16_bits_is_taken_for_unwritten(fault):
    import torch

    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).repeat_interleave(2)
    body = "at = tl.arange(0, 2**17)\ntl.store(OUT + at, tl.load(X + at))"
    assert fault(body, X=x, OUT=empty(2**17, "bfloat16")) is None
