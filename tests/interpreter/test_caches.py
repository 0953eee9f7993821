"""A launch that is recalled, and a kernel that was lowered before, must never be stale."""

import runpy
import sys
import types
from unittest.mock import patch

import pytest

pytestmark = pytest.mark.needs("triton", "torch")

SOURCE = """\
import triton
import triton.language as tl
import settings
FACTOR = tl.constexpr(2)
WIDE = tl.float32
@triton.jit
def helper(x, by=1):
    return x + by + 10
def make(shift):
    @triton.jit
    def kernel(X, OUT, GIVEN: tl.constexpr):
        x = tl.load(X).to(WIDE) * FACTOR
        tl.store(OUT, helper(x) + settings.OFFSET + shift + GIVEN + settings.twice(x))
    return kernel
kernel = make(tl.constexpr(100))
"""
SETTINGS = """\
import triton
import triton.language as tl
OFFSET = tl.constexpr(1000)
@triton.jit
def twice(x):
    return 2 * x
"""
USUAL = 3 + 11 + 1000 + 100 + 0 + 6  # of 1.5


def launching(**options):
    from ampcheck._backends.triton_ import Triton
    from ampcheck._triton import Launches

    return Triton("cpu").launching(Launches(**options))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def spy_on(kind, name):
    return patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    """Loads the kernel anew, with an edit. Returns its result, and whether it was compiled."""
    import torch

    from ampcheck._triton.lowering import Lowering

    def found(old="", new="", given=0, dtype=torch.float32, file="kernel.py", size=1):
        for name, text in ((file, SOURCE), ("settings.py", SETTINGS)):
            (tmp_path / name).write_text(text.replace(old, new))
        vars(settings := types.ModuleType("settings")).update(
            runpy.run_path(str(tmp_path / "settings.py"))
        )
        monkeypatch.setitem(sys.modules, "settings", settings)
        kernel, out = runpy.run_path(str(tmp_path / file))["kernel"], torch.zeros(1)
        with spy_on(Lowering, "_compiled") as compiled, launching(raises=True):
            kernel[(1,)](torch.full([size], 1.5).to(dtype), out, given)
        return out.item(), compiled.called

    return found


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("* FACTOR", "- FACTOR", USUAL - 3 * 3.5),
        ("by + 10", "by + 20", USUAL + 10),
        ("by=1", "by=2", USUAL + 1),
        ("constexpr(2)", "constexpr(4)", USUAL + 3 * 3),
        ("tl.float32", "tl.int32", USUAL - 3),
        ("constexpr(100)", "constexpr(200)", USUAL + 100),
        ("constexpr(1000)", "constexpr(3000)", USUAL + 2000),
        ("2 * x", "3 * x", USUAL + 3),
    ],
)
def test_any_edit_is_compiled_anew_and_nothing_else(run, old, new, expected):
    assert [run(), run(old, new)] == [(USUAL, True), (expected, True)]
    assert [run(), run(old, new)] == [(USUAL, False), (expected, False)]


def test_so_are_other_arguments_and_settings(run, monkeypatch):
    import torch

    assert [run(), run(given=5)] == [(USUAL, True), (USUAL + 5, True)]
    assert run(dtype=torch.int32) == (USUAL - 3, True)
    for name, value in ("TRITON_F32_DEFAULT", "ieee"), ("TRITON_DISABLE_LINE_INFO", "1"):
        monkeypatch.setenv(name, value)
        assert [run()[1], run()[1]] == [True, False]
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    assert [run()[1], run()[1]] == [True, True]


def test_a_fault_is_placed_where_the_kernel_is_now(run):
    from ampcheck._triton import KernelFault

    for file, line, edit in ("a.py", 12, ""), ("b.py", 12, ""), ("b.py", 13, "\n"):
        with pytest.raises(KernelFault) as caught:
            run("WIDE = ", f"{edit}WIDE = ", file=file, size=0)
        assert (caught.value.file.endswith(file), caught.value.line) == (True, line)


def test_a_kernel_that_runs_the_users_python_is_not_kept(run, monkeypatch):
    edit = "@triton.jit\ndef twice(x):\n    return 2 * x"
    python = "@triton.constexpr_function\ndef k():\n    return int(__import__('os').environ['K'])\n"
    for k in (2, 3):
        monkeypatch.setenv("K", str(k))
        assert run(edit, python + edit.replace("2 *", "k() *"))[0] == USUAL + 3 * (k - 2)


def test_a_patched_compiler_shares_nothing_with_the_usual_one(run):
    from triton.language.semantic import TritonSemantic

    assert run() == (USUAL, True)
    with patch.object(TritonSemantic, "mul", lambda self, *xs: self.add(*xs)):
        assert run() == (3.5 + 11 + 1100 + 5.5, True)
    assert run() == (USUAL, False)


def test_a_damaged_file_is_replaced(run, folder):
    run(given=5)
    (other,) = folder.rglob("*.gz")
    run()
    (path,) = set(folder.rglob("*.gz")) - {other}
    whole = path.read_bytes()
    flipped = bytes([*whole[:99], whole[99] ^ 4, *whole[100:]])
    for content in (b"", whole[:-9], flipped, b"text", other.read_bytes()):
        path.write_bytes(content)
        assert [run(), run()] == [(USUAL, True), (USUAL, False)]


def test_a_folder_that_cannot_be_made_does_no_harm(run, folder):
    folder.write_text("a file")
    assert [run(), run()] == [(USUAL, True)] * 2


def test_a_stored_kernel_has_its_constants_and_its_products(folder, jit):
    import torch

    from ampcheck._formats import FP32
    from ampcheck._triton.lowering import Lowering

    body = "p = X + tl.arange(0, 256).reshape(16, 16)\nx = tl.load(p)\n"
    kernel = jit(body + "tl.store(p, tl.dot(x, x) * 0.1)", ["X"])
    for _ in range(2):
        found, *_ = (lowering := Lowering())._lower(kernel, [torch.zeros(256)], {})
        assert (0.1, FP32) in found.constants.written
        assert lowering.seen_tf32 == {"dot"}
        assert not found.without_tf32("dot").tf32
    assert len([*folder.rglob("*.gz")]) == 1


@pytest.fixture
def interpreted():
    """The launches that were not recalled."""
    from ampcheck._triton.kernel import Kernel

    with spy_on(Kernel, "launch") as spy:
        yield spy.call_args_list


def test_only_the_same_launch_is_recalled(jit, launches, interpreted):
    import torch

    kernel = jit("tl.store(Y + pid, tl.load(X + pid) * k + tl.load(Y + pid))", ["X", "Y", "k"])

    def launch(x=(1, 2, 3), y=(0, 0, 0), k=2.0, grid=2, first=0, is_in_place=False):
        x, y, before = torch.tensor(x).float(), torch.tensor(y).float(), len(interpreted)
        kernel[(grid,)](x[first:], y := x if is_in_place else y, k)
        return y.tolist(), len(interpreted) > before

    for is_new in (True, False):
        assert launch() == ([2, 4, 0], is_new)
        assert launch(x=(1, 5, 3)) == ([2, 10, 0], is_new)
        assert launch(y=(1, 0, 7)) == ([3, 4, 7], is_new)
        assert launch(k=3.0) == ([3, 6, 0], is_new)
        assert launch(grid=3) == ([2, 4, 6], is_new)
        assert launch(first=1) == ([4, 6, 0], is_new)
        assert launch(y=(1, 2, 3)) == ([3, 6, 3], is_new)
        assert launch(is_in_place=True) == ([3, 6, 3], is_new)


@pytest.mark.parametrize(
    "body",
    [
        "tl.store(X + pid, pid)",
        "tl.store(X, pid)",
        "tl.store(X + pid + 1, pid)",
        "for i in range((pid == 0) * 20):\n    tl.store(X, i)",
    ],
)
def test_a_recalled_launch_has_its_work_its_faults_and_its_limit(jit, body):
    import torch

    from ampcheck._backends.triton_ import Triton
    from ampcheck._triton import KernelFault, Launches, TooLarge

    kernel, backend = jit(body, ["X"]), Triton("cpu")

    def outcome(**options):
        launches, x, raised = Launches(**options), torch.ones(4, dtype=torch.int32), None
        try:
            with backend.launching(launches):
                kernel[(4,)](x)
        except (KernelFault, TooLarge) as error:
            raised = type(error)
        return launches.spent, launches.fault, launches.hazards, raised or x.tolist()

    work = outcome()[0]
    for options in ({}, {"raises": True}, {"seconds": 0.9 * work}, {"seconds": 1.1 * work}):
        assert outcome(**options) == outcome(**options) == outcome(recalls=False, **options)


def test_a_kernel_that_sees_addresses_is_not_recalled(jit, launches):
    import torch

    kernel = jit("tl.store(X, X.to(tl.int64))", ["X"])
    for x in [torch.zeros(1, dtype=torch.int64) for _ in range(2)]:
        kernel[(1,)](x)
        assert x.item() == x.data_ptr()


def test_a_hint_is_checked_again_at_another_alignment(jit, launches):
    import torch

    from ampcheck._triton import confine

    kernel = jit("tl.store(Y, tl.sum(tl.load(tl.multiple_of(X + tl.arange(0, 4), 16))))", "XY")
    for first, reason in (0, None), (1, "false_hint"):
        confine(x := torch.ones(8)[first : first + 4])
        kernel[(1,)](x, torch.zeros(1))
        assert (launches.fault and launches.fault.reason) == reason
