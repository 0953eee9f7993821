"""Each command that writes a file, under a signal, a failed write, and a second command.

`capture` and `ranges` have such tests in their own folders.
"""

import dataclasses
import json
import os
import re
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import filelock
import junitparser
import pytest
import yaml
from helpers import IN_FOREGROUND, ROOT, saved, verdict_of, wait_until

from ampcheck._cli import main
from ampcheck._cli.stale import superseding
from ampcheck._files import SCRIPT_MARK, locked, write_whole
from ampcheck._results import Status
from ampcheck._sweep.file import read_sweeps, to_json
from ampcheck._sweep.record import Found, Sweep
from ampcheck._usercode import CodeRef, digest_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and rlimits")
torch_only = pytest.mark.needs("torch")

PASSED = verdict_of(Status.PASS)
FAILED = verdict_of(Status.FAIL, "over_budget", "Much.", budget_used=9)
SPEC = """
    op: add
    dtypes: [fp16]
    places: [cpu]
    kernel: k.py:kernel
    cases:
      - {name: a, inputs: {x: {shape: [8]}, y: {shape: [8]}}, gradients: []}
      - {name: b, inputs: {x: {shape: [9]}, y: {shape: [9]}}, gradients: []}
      - {name: c, inputs: {x: {shape: [7]}, y: {shape: [7]}}, gradients: []}
"""
PROBLEM = """
    import torch
    class Model(torch.nn.Module):
        def forward(self, x): return -x, x + x, x * x
    ModelNew = Model
    def get_inputs(): return [torch.randn(8)]
    def get_init_inputs(): return []
"""
HANG = "open('hung', 'w'); import time; time.sleep(600)"
PAGES = "--junit r.xml --markdown r.md --html r.html"
UPDATE = "--baseline b.yaml --update-baseline"
# By command, its words and the files that they write.
WRITERS = {
    "run": ("run s.yaml --json r.json", "r.json"),
    "report": (f"report s.yaml --json r.json {PAGES} {UPDATE}", "r.json r.xml r.md r.html b.yaml"),
    "compare": ("compare p.py p.py --case example --json r.json", "r.json"),
    "layers": ("layers p.py p.py --no-grad --json r.json --html r.html", "r.json r.html"),
    "sweep": ("sweep add --dtype fp16 --jobs 1 --kernel k.py:kernel --json w.json", "w.json"),
    "explain": ("explain s.yaml --backend numpy --script bug.py", "bug.py"),
    "new": ("new mine --own --out mine.yaml", "mine.yaml mine_reference.py"),
}


def commands(*names):
    return [
        pytest.param(name, marks=[torch_only] * (name in ("compare", "layers"))) for name in names
    ]


@pytest.fixture
def project(cli):
    """A folder with an earlier, green output of each kind."""
    cli.write("s.yaml", SPEC)
    cli.write("p.py", PROBLEM)
    cli.write("bug.py", f"#!/usr/bin/env python3\n{SCRIPT_MARK}\n# an earlier finding\n")
    earlier = saved(cli, {"earlier": PASSED})
    assert cli("report", "--from", earlier, *f"--json r.json {PAGES} {UPDATE}".split()).code == 0
    kernel(cli, "return x - y")


def kernel(cli, body, slabs_left=1):
    """With it come a finished sweep, and a second that is all but finished."""
    cli.write("k.py", f"def kernel(x, y, **_):\n    {body}\n")
    code = CodeRef.parse("k.py:kernel", cli.folder)
    begun = Sweep("add", "fp16", "builtin", "cpu", str(code), digest_of([code]))
    finished = dataclasses.replace(begun, found=Found(tuple(range(256))), in_progress=False)
    begun = dataclasses.replace(begun, found=Found(tuple(range(slabs_left, 256))))
    cli.write("w.json", to_json([finished, begun]))


def start(words, limit=None, **options):
    """The command as a process, whose files may have up to `limit` bytes."""
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2); "
    return subprocess.Popen(
        [sys.executable, "-c", limited * bool(limit) + IN_FOREGROUND, *words.split()],
        # Under the limit, Python would leave bytecode that is cut off.
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"},
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options,
    )


def ended(process):
    said = process.communicate(timeout=120)[0]
    return process.returncode, said


def contents():
    files = (path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path): path.read_bytes() for path in files}


def is_green(name):
    text = Path(name).read_text(encoding="utf-8")
    if name.endswith(".json"):
        return json.loads(text)["complete"]
    if name.endswith(".xml"):
        return all(
            case.is_passed for suite in junitparser.JUnitXml.fromfile(name) for case in suite
        )
    if name.endswith(".md"):
        return text.startswith("# ampcheck: green")
    return not re.search("has not finished|Interrupted", text)


def test_every_option_that_writes_is_in_the_table():
    read = {"--specs", "--from", "--batch"}
    appended = {"compare": {"--out"}}  # it keeps earlier lines, as the tests of batches show
    for name in main.commands.keys() - {"capture", "ranges"}:
        options = (x for x in main.commands[name].params if isinstance(x, click.Option))
        paths = {x.opts[-1] for x in options if isinstance(x.type, click.Path)} - read
        assert paths - appended.get(name, set()) <= set(WRITERS.get(name, [""])[0].split()), name


@pytest.mark.slow
@pytest.mark.parametrize("sent", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("name", commands("run", "report", "compare", "layers", "sweep", "explain"))
def test_a_killed_command_leaves_no_earlier_result_as_its_own(cli, project, name, sent):
    words, written = WRITERS[name]
    kernel(cli, HANG)
    cli.write("p.py", HANG)
    finished = read_sweeps(Path("w.json"))[0]
    cli.write("w.json", to_json([finished]))
    results = {each for each in written.split() if each.startswith("r.")}
    assert all(map(is_green, results))
    before, process = contents(), start(words)
    wait_until(Path("hung").exists)
    process.send_signal(getattr(signal, sent))
    code, said = ended(process)
    assert code == (-9 if sent == "SIGKILL" else 130), said
    Path("hung").unlink()
    after = contents()
    assert after.keys() == before.keys()
    changed = {each for each in after if after[each] != before[each]}
    assert changed == ({"w.json"} if name == "sweep" else results)
    assert not any(is_green(each) or b"/earlier/" in after[each] for each in results)
    if name == "sweep":
        kept, own = read_sweeps(Path("w.json"))
        assert (kept, own.key, own.in_progress) == (finished, finished.key, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", commands(*WRITERS))
def test_a_disk_that_is_full_from_the_start_costs_no_file(project, name):
    before = contents()
    code, said = ended(start(WRITERS[name][0], limit=50))
    assert (code, "cannot write" in said, contents()) == (2, True, before), said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "name"),
    [
        (WRITERS["run"][0], "r.json"),
        pytest.param(WRITERS["compare"][0], "r.json", marks=torch_only),
        ("report --from many.json --json r.json", "r.json"),
        ("report --from many.json --junit r.xml", "r.xml"),
        ("report --from many.json --markdown r.md", "r.md"),
        ("report --from many.json --html r.html", "r.html"),
        (f"report --from many.json {UPDATE}", "b.yaml"),
    ],
)
def test_a_failed_write_keeps_the_earlier_output_but_not_green(cli, project, words, name):
    saved(cli, {f"op{n}:a": FAILED for n in range(40)}, "many.json")
    before = contents()
    code, said = ended(start(words, limit=len(before[name]) + 400))
    assert (code, f"cannot write {name}" in said) == (2, True), said
    after = contents()
    if name != "b.yaml":
        old, new = before.pop(name).splitlines(), after.pop(name).splitlines()
        assert len(set(old) - set(new)) <= 1  # the line with its verdict
        assert not is_green(name)
    assert after == before


@pytest.mark.slow
def test_new_writes_both_files_or_neither(cli):
    words, written = WRITERS["new"]
    cli(*words.split())
    smaller, larger = sorted(map(len, contents().values()))
    for each in written.split():
        Path(each).unlink()
    assert smaller < larger
    assert (ended(start(words, limit=smaller))[0], contents()) == (2, {})


@pytest.mark.parametrize("words", ["schema", "new mean --out -"])
def test_a_full_standard_output_is_no_success(cli, words):
    with Path("/dev/full").open("w") as full:
        process = start(words, stdout=full, stderr=subprocess.PIPE)
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, "No space left" in said) == (2, True)


def test_a_log_behind_standard_output_is_not_replaced(cli):
    words = f"report --from {saved(cli, {'a': PASSED})} --markdown /dev/stdout"
    with Path(cli.write("job.log", "earlier lines\n")).open("a") as log:
        assert ended(start(words, stdout=log))[0] == 0
    assert Path("job.log").read_text().startswith("earlier lines\n# ampcheck: green")


@torch_only
@pytest.mark.parametrize(
    ("problem", "solution"), [(PROBLEM, "class ModelNew(:"), ("import no_such", ""), ("", "")]
)
def test_a_kernelbench_file_that_does_not_load_outdates_the_results(
    cli, project, problem, solution
):
    files = cli.write("p.py", problem), cli.write("new.py", solution)
    assert cli("compare", *files, "--threads", 1, "--json", "r.json").code == 2
    assert cli("report", "--from", "r.json").code == 3


@pytest.mark.parametrize("sample", ["format1/results.json", "ranges1/ranges.json"])
def test_an_older_releases_output_is_marked_too(tmp_path, sample):
    (path := tmp_path / "r.json").write_bytes((ROOT / "tests/samples" / sample).read_bytes())
    with superseding([path]):
        assert json.loads(path.read_text())["complete"] is False


@pytest.mark.slow
@pytest.mark.parametrize("name", commands("report", "sweep", "explain"))
def test_links_modes_and_owners_stay(cli, project, name):
    words, written = WRITERS[name]
    kernel(cli, "return x - y", slabs_left=0)
    Path("real").mkdir()
    # Only root can give a file to another user.
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    modes = dict(zip(written.split(), (0o750, 0o664, 0o444, 0o640, 0o600), strict=False))
    for each, mode in modes.items():
        Path(each).rename(real := Path("real", each))
        Path(each).symlink_to(real)
        real.chmod(mode)
        os.chown(real, *owner)
    before = contents()
    assert cli(*words.split()).code == 0
    after = contents()
    assert after.keys() == before.keys()
    for each, mode in modes.items():
        status = Path(each).stat()
        assert (Path(each).is_symlink(), after[each] != before[each]) == (True, True)
        assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)


def test_a_new_file_gets_the_usual_mode_though_its_name_is_long(tmp_path):
    (usual := tmp_path / "usual").touch()
    with locked(path := tmp_path / ("x" * 255)):
        write_whole(path, "text")
    assert (path.read_text(), path.stat().st_mode) == ("text", usual.stat().st_mode)


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["b.yaml", "none_yet.yaml"])
def test_two_updates_at_once_keep_each_others_entries(cli, project, baseline):
    """Neither kernel returns before both commands have read the baseline."""
    meet = "import os, time; open(f'at_{x.dtype}', 'w')"
    wait = "while len([n for n in os.listdir() if n.startswith('at_')]) < 2: time.sleep(0.01)"
    kernel(cli, f"{meet}\n    {wait}\n    return x - y")
    words = f"report s.yaml --baseline {baseline} --dtype"
    before = contents().keys()
    both = [start(f"{words} {dtype} --update-baseline") for dtype in ("fp16", "bf16")]
    assert [ended(each)[0] for each in both] == [0, 0]
    assert set(yaml.safe_load(Path(baseline).read_text())["findings"]) == {
        f"add/{case}/builtin/cpu/{dtype}/out" for case in "abc" for dtype in ("fp16", "bf16")
    }
    assert contents().keys() - {baseline, "at_float16", "at_bfloat16"} == before - {baseline}


@pytest.mark.parametrize(("name", "shared"), [("report", "b.yaml"), ("sweep", "w.json")])
@pytest.mark.slow
def test_a_shared_file_is_replaced_only_under_its_lock(cli, project, monkeypatch, name, shared):
    kernel(cli, "return x - y", slabs_left=0)
    Path(f".{shared}.lock").touch()  # as a killed command leaves it
    replace, replaced = Path.replace, []

    def checked(draft, target):
        if target.name == shared:
            with pytest.raises(filelock.Timeout):
                filelock.FileLock(f".{shared}.lock").acquire(blocking=False)
            replaced.append(target)
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", checked)
    assert cli(*WRITERS[name][0].split()).code == 0
    assert (bool(replaced), list(Path().glob(".*"))) == (True, [])


def test_the_lock_admits_one_at_a_time_though_its_file_is_removed(tmp_path):
    (path := tmp_path / "count").write_text("0")
    (link := tmp_path / "link").symlink_to(path)

    def count(name):
        with locked(name):
            write_whole(name, str(int(name.read_text()) + 1))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count, [path, link] * 100))
    assert (path.read_text(), set(tmp_path.iterdir())) == ("200", {path, link})


def test_a_note_that_is_written_during_an_update_stays(cli, project):
    assert cli("report", "s.yaml", *UPDATE.split()).code == 0
    noted = Path("b.yaml").read_text().replace("{status: fail", "{note: mine, status: fail")
    kernel(cli, f"open('b.yaml', 'w').write({noted!r}); return x - y")
    assert cli("report", "s.yaml", *UPDATE.split()).code == 0
    findings = yaml.safe_load(Path("b.yaml").read_text())["findings"]
    assert [each["note"] for each in findings.values()] == ["mine"] * 3


@pytest.mark.parametrize(("name", "shared"), [("report", "b.yaml"), ("sweep", "w.json")])
def test_a_file_that_is_spoilt_during_the_run_is_left_and_the_results_are_kept(
    cli, project, monkeypatch, name, shared
):
    monkeypatch.setattr("tempfile.tempdir", str(cli.folder))
    kernel(cli, f"open({shared!r}, 'w').write('<<<<<<< HEAD'); raise ValueError")
    ran = cli(*WRITERS[name][0].split())
    assert (ran.code, Path(shared).read_text()) == (2, "<<<<<<< HEAD")
    if name == "sweep":
        (copy,) = Path().glob("ampcheck-*.json")
        assert (copy.name in ran.said, len(read_sweeps(copy))) == (True, 1)
    else:
        assert "b.yaml was not updated" in ran.said
        assert len(json.loads(Path("r.json").read_text())["results"]) == 3
        assert not is_green("r.xml")
