"""What a failure says: first what is wrong, where and by how much, and then all else."""

import importlib
import pickle
import threading

import pytest
import torch
from comparing import BF16, in_fp32, opaque, randn, rows_of
from torch.nn import functional

import ampcheck
from ampcheck._results import Finding, Reason
from ampcheck._results.wording import cause_of, percent


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def error_of(*args, vary=False, **options):
    with pytest.raises(ampcheck.AuditError) as raised:
        ampcheck.compare(*args, vary=vary, effort=0, **options)
    return raised.value


def lines_of(*args, **options):
    return [line.strip() for line in str(error_of(*args, **options)).splitlines()]


def changed(index, change):
    def kernel(y):
        y[index] = change(y[index])
        return y

    return kernel


ALL = slice(None)
PATTERNS = {
    "is 25% too small throughout": lambda y: 0.75 * y,
    "It is the right result times -1.": lambda y: -y,
    "It is the right result minus 1.": lambda y: y - 1,
    "shifted by 1 towards the end of dim 1.": lambda y: y.roll(1, 1),
    "shifted by 2 towards the start of dim 0.": lambda y: y.roll(-2, 0),
    "reversed along dim 1.": lambda y: y.flip(1),
    "with the last two dims swapped.": lambda y: y.T,
    "repeats the right result's first index along dim 0.": lambda y: y[:1].expand_as(y),
    "the right values in another order.": lambda y: y.roll(7, 1),
    "a factor for each row, from 0.5 to 2.": lambda y: y * torch.linspace(0.5, 2, 32)[:, None],
    "a number for each column, from 1 to 3.": lambda y: y + torch.linspace(1, 3, 32),
    "off by 100% in columns 24 to 31, and by": changed((ALL, slice(24, None)), lambda y: 0),
    "256 of 1,024 elements. There it is all 0.": changed((ALL, slice(24, None)), lambda y: 0),
    "off by 50% in columns 1, 3, ... 31,": changed((ALL, slice(1, None, 2)), lambda y: 1.5 * y),
    "There it is the right result times 2.": changed(5, lambda y: 2 * y),
    "off by 25% in column 7 of row 3,": changed((3, 7), lambda y: 1.25 * y),
    "The wrong elements lie above the diagonal.": lambda y: y.tril(),
    "The error is in row 3. It affects 32 of": changed(3, lambda y: torch.nan),
}


@pytest.mark.parametrize("words", PATTERNS)
def test_the_first_line_has_the_place_the_size_and_the_relation(words):
    kernel = in_fp32(lambda x: PATTERNS[words](x.exp()))
    first = lines_of(kernel, in_fp32(torch.exp), (randn(32, 32),))[0]
    assert first.startswith("fail: out")
    assert words in first


def test_mere_noise_is_given_in_percent_and_has_no_relation():
    noise, x = torch.randn(32, 32), randn(32, 32)
    kernel = opaque(in_fp32(lambda x: x.exp() * (1 + 0.04 * noise)))
    exact = x.double().exp()
    error = 100 * float((kernel(x) - exact).norm() / exact.norm())
    first = lines_of(kernel, lambda x: in_fp32(torch.exp)(x), (x,))[0]
    assert first.startswith(
        f"fail: out is off by {error:.2g}%, where a sound kernel may be off by 0.1"
    )
    assert first.count(". ") == 0


def attend(q, k, v):
    return (q @ k.T).softmax(-1) @ v


@pytest.mark.parametrize(
    ("kernel", "reference", "shapes", "terms"),
    [
        (lambda x: x[:, :-1].sum(1), lambda x: x.sum(1), [(16, 40)], "index along dim 1 of x"),
        (lambda x: x[:32].sum(), lambda x: x.sum(), [(40,)], "8 indices along dim 0 of x"),
        (
            lambda q, k, v: attend(q, k[:-1], v[:-1]),
            attend,
            [(8, 4), (9, 4), (9, 4)],
            "index along dim 0 of k, dim 0 of v",
        ),
    ],
)
def test_missing_last_terms_are_named(kernel, reference, shapes, terms):
    lines = lines_of(kernel, reference, [torch.randn(each) for each in shapes])
    assert lines[1] == f"It is the right result without the last {terms}."


def test_a_gradient_that_lacks_the_last_row_says_so():
    def kernel(x, w):
        return torch.cat([x[:-1] * w, x[-1:] * w.detach()])

    lines = lines_of(
        kernel, lambda x, w: x * w, (torch.randn(9, 32), torch.randn(32).requires_grad_())
    )
    assert lines[0].startswith("fail: grad:w is off by")
    assert lines[1].startswith("It is the right result without the last index along dim 0 of")


def test_a_missing_middle_term_is_not_called_the_last():
    kernel = lambda x: x.sum(1) - x[:, 5]  # noqa: E731
    assert "without" not in str(error_of(kernel, lambda x: x.sum(1), (torch.randn(16, 40),)))


def test_a_changed_input_comes_before_autograds_refusal_of_it():
    def kernel(x, w):
        out = x * w
        x.zero_()
        return out

    lines = lines_of(kernel, lambda x, w: x * w, (randn(8, 64), randn(64, grad=True)))
    assert lines[0] == "fail: out: The kernel changed x."
    assert any("modified by an inplace operation" in line for line in lines)


@pytest.mark.parametrize("factor", [3, 6])
def test_an_overwritten_cotangent_does_not_hide_the_values(factor):
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 3)
        backward = staticmethod(lambda _, g: g.mul_(factor))

    first, *rest = lines_of(Triple.apply, lambda x: x * 3, (randn(8, 64, grad=True),))
    if factor == 3:
        assert (first, rest[0]) == (
            "fail: grad:x: The kernel changed the cotangent.",
            "Its values are right.",
        )
    else:
        assert first.startswith("fail: grad:x is off by 100%")
        assert "Also input_modified: The kernel changed the cotangent." in rest


def test_the_argument_with_the_wrong_stride_is_named():
    def reference(logits, labels):
        return functional.cross_entropy(logits.float(), labels, reduction="none")

    def kernel(logits, labels):
        return reference(logits, labels.as_strided(labels.shape, (1,)).clamp(0, 63))

    lines = lines_of(kernel, reference, (randn(16, 64), torch.randint(64, (16,))), vary=True)
    assert "The case `strided_2` changes labels: every second element of a buffer." in lines
    assert not any("logits" in line or line.startswith("skipped") for line in lines)


def test_warnings_come_after_the_failures_and_each_has_its_size():
    def reference(x):
        return tuple((x.float().sin() * 1.3).to(BF16) for _ in range(4))

    def kernel(x):
        twice = (x.sin().float() * 1.3).to(BF16)
        return twice, 2 * reference(x)[0], twice.clone(), 1.5 * reference(x)[0]

    first, _, also, warned, *_ = lines_of(kernel, reference, (randn(16, 64),))
    assert first.startswith("fail: out:1 is off by 100%")
    assert also == "Also in out:3 (off by 50%)."
    assert warned.startswith("Only a warning in out (off by 0.2")


def test_a_tiny_error_on_the_example_does_not_hide_a_large_one():
    def norm(eps):
        return in_fp32(lambda x: functional.rms_norm(x, x.shape[-1:], eps=eps))

    x = functional.rms_norm(torch.randn(8, 256), (256,)).to(BF16)
    lines = lines_of(norm(1e-3), norm(1e-6), (x,), vary=True)
    assert lines[0].startswith("fail: out is 0.05% too small throughout. It is")  # half of eps
    # A variance of 2⁻¹⁸ and the two eps give √(4.8e-6 / 1.0e-3) = 0.07.
    assert "In the case `small` it is off by 93%." in lines


def test_a_result_that_rightly_repeats_is_not_called_stale():
    x = torch.tensor([1, -2], dtype=BF16)
    assert "call before" not in str(error_of(lambda x: x.sign() * 2, torch.sign, (x,)))


def test_a_sound_kernel_is_not_blind_on_inputs_for_gross_faults():
    softmax = in_fp32(lambda x: x.softmax(-1))
    rows = rows_of(softmax, softmax, (randn(4, 256, grad=True),), vary=True, effort=0)
    assert max(row["detects"] or 0 for row in rows) > 0.05
    assert [row["id"] for row in rows if row["reason"] == "blind"] == []


LIBRARY = """
import torch

def launch(x):
    assert x.shape[-1] == 3
    return x

def wrapped(x):
    try:
        return torch.nn.functional.layer_norm(x, (3,))
    except RuntimeError as error:
        raise ValueError("no launch") from error
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / f"{(name := 'ops_' + tmp_path.name)}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(name)


def test_an_exception_has_the_librarys_line_and_is_the_cause(library):
    error = error_of(lambda x: library.launch(x), torch.exp, (randn(4, 8),), vary=True)
    first = str(error).splitlines()[0]
    assert f"{library.__file__}:5: AssertionError in `assert x.shape[-1] == 3`" in first
    assert "test_messages.py:" in first.partition("It was called at")[2]
    assert type(error.__cause__) is AssertionError
    assert "refused_input" not in str(error)


def test_an_exception_names_what_it_was_raised_from(library):
    error = error_of(library.wrapped, torch.exp, (randn(4, 8),))
    assert f"{library.__file__}:12: ValueError: no launch" in str(error)
    assert f"from {library.__file__}:10: RuntimeError: Given normalized_shape" in str(error)
    assert type(error.__cause__.__cause__) is RuntimeError


@pytest.mark.slow
def test_an_exception_in_a_worker_comes_with_its_traceback(library):
    with pytest.raises(ampcheck.AuditError) as raised:
        ampcheck.check(f"{library.__file__}:launch", "exp", dtypes="fp16")
    assert "line 5, in launch" in str(raised.value.__cause__)


def test_an_exception_that_cannot_be_pickled_still_travels():
    sent = Finding(Reason.EXCEPTION, raised=ValueError(threading.Lock()))
    assert "ValueError: <unlocked" in str(pickle.loads(pickle.dumps(sent)).raised)


def test_a_baseline_knows_an_exception_whatever_is_said_of_its_place():
    facts = {"exception": "ValueError", "message": "no launch", "source": "a.py:1"}
    more = {"caller": "b.py:2", "root": "c.py:3: KeyError: 1", "line": "in `raise`"}
    assert cause_of(Finding(Reason.EXCEPTION, facts | more)) == "ValueError: no launch"


@pytest.mark.needs("triton")
def test_what_triton_cannot_compile_has_the_kernels_line(tmp_path, monkeypatch):
    source = [
        "import triton, triton.language as tl",
        "@triton.jit",
        "def helper(x):",
        "    return x + tl.arange(0, 3)",
        "@triton.jit",
        "def kernel(x):",
        "    tl.store(x, helper(tl.load(x)))",
        "def launch(x):",
        "    kernel[(1,)](x)",
    ]
    (tmp_path / "uncompilable.py").write_text("\n".join(source) + "\n")
    monkeypatch.syspath_prepend(tmp_path)
    error = error_of(importlib.import_module("uncompilable").launch, torch.exp, (randn(4),))
    assert "uncompilable.py:4: DoesNotCompile" in str(error)


def test_percent():
    shown = [percent(x) for x in (1.234e-7, 0.0123, 1, 25.4, 1e30)]
    assert shown == ["0.000012%", "1.2%", "100%", "2,500%", "1e+30 times its size"]
