"""Hints that are false, and what the interpreter assumes of Triton's compiler, against its PTX."""

import re

import pytest

pytestmark = pytest.mark.needs("triton", "torch")

ROWS = """
    at = tl.multiple_of(pid * stride, 16) + tl.arange(0, 512)
    x = tl.load(X + at, tl.arange(0, 512) < {})
    tl.store(OUT + pid * 512 + tl.arange(0, 512), x)
"""
GATHER = """
    at = tl.arange(0, 512)
    x = tl.load(X + tl.max_contiguous(tl.multiple_of(tl.load(INDICES + at), 4), 4))
    tl.store(OUT + at, x, at < {})
"""


def floats(count):
    import torch

    return torch.arange(float(count))


def test_a_row_that_is_not_the_multiple_that_it_is_said_to_be(fault):
    tensors, load = {"X": floats(2048), "OUT": floats(1024)}, ROWS.splitlines()[2].strip()
    assert fault(ROWS.format(512), 2, **tensors, stride=513) == ("false_hint", load.format(512))
    assert fault(ROWS.format(512), 2, **tensors, stride=528) is None
    assert fault(ROWS.format(512), 2, **tensors, stride=516) is None  # it is still 16 bytes
    assert fault(ROWS.format(511), 2, **tensors, stride=513) is None  # the mask forbids vectors


def test_a_pointer_is_a_multiple_in_bytes(fault):
    body = "p = tl.multiple_of(X + start + tl.arange(0, 64), 16)\ntl.store(p, 1)"
    assert fault(body, X=floats(99).half(), start=4) == ("false_hint", "tl.store(p, 1)")
    assert fault(body, X=floats(99).half(), start=8) is None


def test_indices_that_are_not_contiguous(fault):
    tensors, indices = {"X": floats(512), "OUT": floats(512)}, floats(512).int()
    assert fault(GATHER.format(512), **tensors, INDICES=indices.view(-1, 4).flip(0)) is None
    indices[-3:] = indices[-3:].flip(0)
    assert fault(GATHER.format(512), **tensors, INDICES=indices)[0] == "false_hint"
    assert fault(GATHER.format(508), **tensors, INDICES=indices) is None  # they are discarded
    scatter = "tl.store(X + tl.max_contiguous(tl.load(INDICES + tl.arange(0, 512)), 4), 1)"
    assert fault(scatter, X=floats(512), INDICES=indices) == ("false_hint", scatter)


@pytest.mark.parametrize("inside", ["rows % n", "tl.where(rows < n, rows, 0)"])
@pytest.mark.parametrize("strides", [(16, 1), (1, 21), (1, 32)])
def test_the_usual_hints_of_a_matmul_are_false_at_its_edge_but_seldom_harm(fault, inside, strides):
    body = f"""
        rows, k = pid * 16 + tl.arange(0, 16), tl.arange(0, 16)
        own = tl.max_contiguous(tl.multiple_of({inside}, 16), 16)
        x = tl.load(X + own[:, None] * {strides[0]} + k * {strides[1]})
        tl.store(OUT + rows, tl.sum(x, 1), rows < n)
    """
    found = fault(body, 2, X=floats(512).half(), OUT=floats(21), n=21)
    # Rows 24 to 31 wrap round to 3 to 10, where no vector can start.
    assert bool(found) == ("%" in inside and strides == (1, 32))


def test_a_hint_on_two_axes_speaks_of_the_contiguous_one(fault):
    body = """
        p = X + tl.arange(0, 4)[:, None] * stride + tl.arange(0, 16)
        tl.store(tl.multiple_of(p, [16, 16]), 1)
    """
    assert fault(body, X=floats(99), stride=20) is None
    assert fault(body, X=floats(99), stride=18)[0] == "false_hint"


def test_a_mask_that_is_not_constant(fault):
    body = "at = tl.arange(0, 64)\ntl.store(X + at, 1, tl.max_constancy(at < n, 4))"
    assert fault(body, X=floats(64), n=30) == ("false_hint", body.splitlines()[1])
    assert fault(body, X=floats(64), n=28) is None


def test_an_assumption_that_does_not_hold(fault):
    body = "tl.assume(pid < n)\ntl.store(X + pid, 1)"
    assert fault(body, 3, X=floats(3), n=2) == ("false_hint", "tl.assume(pid < n)")
    assert fault(body, 3, X=floats(3), n=3) is None


@pytest.fixture
def instructions(jit, monkeypatch, tmp_path_factory):
    """The PTX instructions of a body, for sm_89. It takes no GPU to compile them."""
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))

    def compiled(body, **types):
        aligned = {
            (n,): [["tt.divisibility", 16]] for n, x in enumerate(types.values()) if "*" in x
        }
        source = triton.compiler.ASTSource(jit(body, types), types, {}, aligned)
        ptx = triton.compile(source, GPUTarget("cuda", 89, 32)).asm["ptx"]
        return " ".join(re.findall(r"^\t(?:@%p\d+ )?([a-z][\w.]+)", ptx, re.M))

    return compiled


@pytest.mark.slow
def test_the_compiler_makes_vectors_where_the_interpreter_expects_them(instructions):
    types = {"X": "*fp32", "OUT": "*fp32"}
    assert "ld.global.v4" in instructions(ROWS.format(512), **types, stride="i32")
    assert "ld.global.v" not in instructions(ROWS.format(511), **types, stride="i32")
    assert "ld.global.v4.b32 " in instructions(GATHER.format(512), **types, INDICES="*i64")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x % y", "div.rn.f32 cvt.rzi.f32.f32 neg.f32 fma.rn.f32 testp.infinite.f32"),
        ("libdevice.fast_powf(x, y)", "lg2.approx.ftz.f32 mul.f32 ex2.approx.ftz.f32"),
        ("libdevice.fast_dividef(x, y)", "div.approx.ftz.f32"),
        ("tl.ceil(tl.rsqrt(tl.sqrt(tl.exp2(x))))", r"(\S+\.ftz\S+ ){4}"),
        ("tl.dot(x.to(tl.float16), y.to(tl.float16), out_dtype=tl.float16)", r"k16\S+\.f16 "),
        ("tl.dot(x, y, max_num_imprecise_acc=16)", r"mma\S+tf32"),
    ],
)
def test_the_compiler_emits_what_the_interpreter_computes(instructions, code, expected):
    shape = "[:, None] * 16 + tl.arange(0, 16)" if "dot" in code else ""
    body = f"at = tl.arange(0, 16){shape}\nx, y = tl.load(X + at), tl.load(Y + at)\n"
    assert re.search(
        expected, instructions(f"{body}tl.store(X + at, {code})", X="*fp32", Y="*fp32")
    )
