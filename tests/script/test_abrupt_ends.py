"""What `ranges` and `capture` leave when they are killed, interrupted, or cannot write."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys

import pytest

from ampcheck._capture import folder
from ampcheck._errors import InputError
from ampcheck._spec.find import find_specs

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals"),
]
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
PAGE = ["--html", "r.html"]


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def limit_files_to(size):
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


@pytest.mark.parametrize("end", ["os._exit({})", "threading.Timer(0, os._exit, [{}]).start()"])
def test_os_exit_skips_no_report(watch, end):
    assert watch("ranges", "x.sin()", end.format(0)).code == 0
    ran = watch("ranges", "overflow()", end.format(0))
    assert (ran.code, ran.summary["first_overflow"]["op"]) == (1, "pow")
    ran = watch("capture", "overflow()", end.format(5))
    assert (ran.code, ran.summary["calls"], ran.summary["complete"]) == (5, 4, False)


def test_a_killed_ranges_leaves_no_earlier_report(watch, cli):
    assert watch("ranges", "x.sin()", options=PAGE).summary["complete"]
    assert "no overflow" in (cli.folder / "r.html").read_text()
    ran = watch("ranges", "overflow()", KILL, options=PAGE)
    assert (ran.code, ran.summary["complete"]) == (-signal.SIGKILL, False)
    assert "has not finished" in (cli.folder / "r.html").read_text()


def test_a_ranges_that_cannot_write_leaves_no_half_or_green_file(watch, cli):
    watch("ranges", "x.sin()", options=PAGE)
    full = "os.fsync = lambda _: open('/dev/full', 'wb', 0).write(b'0')"
    ran = watch("ranges", "overflow()", full, options=PAGE)
    assert (ran.code, ran.summary["complete"]) == (2, False)
    assert ran.said.count("No space left") == 2
    assert "First overflow" in ran.said
    assert "has not finished" in (cli.folder / "r.html").read_text()
    assert set(contents(cli.folder)) == {"s.py", "r.json", "r.html"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_scripts_end_waits_for_the_files(watch, command, number):
    late = f"""
        def on_event(event, arguments):
            if event == "os.rename":
                signal.raise_signal({int(number)})
        sys.addaudithook(on_event)
    """
    ran = watch(command, "x.sin()", late)
    assert (ran.code, ran.summary["complete"]) == (128 + number, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "code"),
    [
        ("1 / 0", 1),
        ("signal.raise_signal(signal.SIGTERM)", 143),
        ("try: signal.raise_signal(signal.SIGINT)\nexcept KeyboardInterrupt: pass", 130),
        ("os.wait() if os.fork() else overflow()", 3),
    ],
)
def test_the_audit_of_a_partial_capture_is_not_green(watch, cli, end, code):
    ran = watch("capture", "x.sin()", end)
    assert (ran.code, ran.summary["complete"]) == (code, False)
    audit = cli("run", "found")
    assert (audit.code, "partial capture" in audit.said) == (3, True)
    assert {row["status"] for row in audit.rows.values()} == {"pass"}
    (cli.folder / "results.json").rename("saved.json")
    assert cli("report", "--from", "saved.json").code == 3
    assert cli("report", "--from", "saved.json", "--update-baseline").code == 3
    spec = cli.folder / "found/sin.captured.yaml"
    spec.write_text(spec.read_text().replace("    partial: true\n", ""))
    assert cli("run", "found").code == 0


def test_a_capture_that_max_calls_ends_is_whole(watch):
    ran = watch("capture", "x.sin().cos().exp()", options=["--max-calls", "1"])
    assert (ran.code, ran.summary["complete"]) == (0, True)


@pytest.mark.slow
def test_a_killed_capture_keeps_the_earlier_one_and_outdates_it(watch, cli):
    watch("capture", "x.sin()")
    earlier = contents(cli.folder / "found")
    for script in ("x.cos(); " + KILL, "signal.raise_signal(signal.SIGTERM)"):
        assert watch("capture", script).code in (-signal.SIGKILL, 143)
        assert contents(cli.folder / "found") == earlier | {"captured.unfinished": b""}
        assert cli("run", "found").code == 3
        (cli.folder / "found/captured.unfinished").unlink()
    watch("capture", KILL)
    assert watch("capture", "x.cos()").code == 0
    audit = cli("run", "found")
    assert (audit.code, {row["op"] for row in audit.rows.values()}) == (0, {"cos"})


def test_a_capture_that_cannot_write_keeps_the_earlier_one(watch, cli):
    watch("capture", "x.sin(); torch.arange(40_000.0).exp()")
    earlier = contents(cli.folder / "found")
    ran = watch("capture", "x.cos(); torch.arange(40_000.0).exp()", limit_files_to(100_000))
    assert (ran.code, "File too large" in ran.said) == (2, True)
    assert contents(cli.folder / "found") == earlier


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_the_call_that_fails_is_kept_beside_a_like_one_that_passes(watch, cli, backend):
    script = """
        torch.manual_seed(0)
        for scale in (8, 0.01):
            torch.normal(0, scale, (70_000,)).half().log_softmax(-1)
    """
    assert watch("capture", script).summary["covered"] == 2
    audit = cli("run", "found", "--backend", backend)
    assert [row["status"] for row in audit.rows.values()] == ["pass", "fail"]


SHARED, OLD, NEW = (f"captured-tensors/{digit * 16}.npy" for digit in "012")
EARLIER = ["a.captured.yaml", "b.captured.yaml", "captured_calls.py", "captured.json"]
LATER = ["b.captured.yaml", "c.captured.yaml", "captured.json"]


def fail():
    raise OSError(errno.ENOSPC, "No space left on device")


def write_until(root, step, accident):
    """The exit code of a process that replaces a capture, with an accident at one file's step."""

    def child():
        steps = itertools.count()
        events = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
        sys.addaudithook(lambda event, _: event in events and next(steps) == step and accident())
        try:
            folder.write(root, dict.fromkeys(LATER, "new"), {SHARED: b"s", NEW: b"n"}, True)
        except InputError:
            os._exit(2)
        os._exit(0 if next(steps) > step else 9)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.slow
@pytest.mark.parametrize("accident", [fail, lambda: signal.raise_signal(signal.SIGKILL)])
def test_an_accident_at_any_step_leaves_one_whole_capture(tmp_path, accident):
    old = dict.fromkeys(EARLIER, b"old") | {SHARED: b"s", OLD: b"o", "mine.yaml": b"mine"}
    new = dict.fromkeys(LATER, b"new") | {SHARED: b"s", NEW: b"n", "mine.yaml": b"mine"}
    outcomes = set()
    for step in itertools.count():
        root = tmp_path / str(step)
        folder.write(root, dict.fromkeys(EARLIER, "old"), {SHARED: b"s", OLD: b"o"}, False)
        (root / "mine.yaml").write_text("mine")
        (root / "b.captured.yaml").chmod(0o600)
        if (code := write_until(root, step, accident)) == 9:  # there are no more steps
            break
        specs = [path.name for path in find_specs([str(root)])]
        whole = new if "c.captured.yaml" in specs else old
        shown = {k: x for k, x in contents(root).items() if k[0] != "." and "/." not in k}
        # Only a tensor that no spec uses may be left over.
        assert whole.items() <= shown.items()
        assert shown.keys() - whole.keys() <= {OLD, NEW}
        assert (root / "b.captured.yaml").stat().st_mode & 0o777 == 0o600
        assert code in (-signal.SIGKILL, 0 if whole is new else 2)
        outcomes.add(whole is new)
    assert (outcomes, contents(root)) == ({False, True}, new)
