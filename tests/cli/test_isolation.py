import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import IN_FOREGROUND, ROOT, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sends signals")

SPEC = """
    op: sum
    dtypes: [fp16]
    places: [cpu]
    kernel: k.py:kernel
    cases:
      - {name: before, inputs: {x: {values: [1]}}}
      - {name: bad, inputs: {x: {values: [2]}}}
      - {name: after, inputs: {x: {values: [3]}}}
      - {name: last, inputs: {x: {values: [4]}}}
"""
KERNEL = """
    import ctypes, os, subprocess, sys, time

    def kernel(x, **attrs):
        print(os.getpid(), file=open("pids", "a"), flush=True)
        if x[0] == 2:
            FAULT
        return x.sum()
"""


def pids():
    return list(map(int, Path("pids").read_text().split())) if Path("pids").exists() else []


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("fault", "reason", "words"),
    [
        ("ctypes.string_at(0)", "crash", "Segmentation fault"),
        ("os.abort()", "crash", "Abort"),
        ("os._exit(0)", "crash", "exit status 0"),
        ("time.sleep(600)", "timeout", "raise --timeout"),
    ],
)
@pytest.mark.slow
def test_a_lost_worker_costs_one_check(cli, fault, reason, words):
    cli.write("k.py", KERNEL.replace("FAULT", fault))
    ran = cli("run", cli.write("s.yaml", SPEC), "--timeout", 5)
    statuses = [ran.outcomes[f"{case}/out"] for case in ("before", "bad", "after", "last")]
    assert statuses == [("pass", None), ("error", reason), ("pass", None), ("pass", None)]
    assert (ran.code, words in ran.said) == (1, True)
    # The bad case loses two: with perturbed inputs, and without. The last two share the third.
    assert len(set(pids())) == 3
    assert not any(map(alive, pids()))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupt_leaves_no_process_and_keeps_the_results(cli, sent):
    child = "print(subprocess.Popen(['sleep', '600']).pid, file=open('pids', 'a'), flush=True)"
    cli.write("k.py", KERNEL.replace("FAULT", f"{child}; time.sleep(600)"))
    process = subprocess.Popen(
        [sys.executable, "-c", IN_FOREGROUND, "run", cli.write("s.yaml", SPEC), "--json", "r.json"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
    )
    wait_until(lambda: len(set(pids())) == 2)
    process.send_signal(sent)
    out, _ = process.communicate(timeout=60)
    wait_until(lambda: not any(map(alive, pids())))
    if sent != signal.SIGKILL:
        saved = json.loads(Path("r.json").read_text())
        assert (process.returncode, saved["complete"], "before" in out) == (130, False, True)
        assert saved["results"][0]["id"] == "sum/before/builtin/cpu/fp16/out"


@pytest.mark.slow
def test_an_interrupt_ends_the_workers_of_jobs_though_they_hold_the_gil(cli):
    cli.write("k.py", KERNEL.replace("FAULT", "open('hung', 'w'); ctypes.PyDLL(None).sleep(600)"))
    process = subprocess.Popen(
        [sys.executable, "-c", IN_FOREGROUND, "run", cli.write("s.yaml", SPEC), "--jobs", "2"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
    )
    wait_until(Path("hung").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    wait_until(lambda: not any(map(alive, pids())))


@pytest.mark.parametrize("jobs", ["1", "2"])
@pytest.mark.slow
def test_a_killed_run_leaves_no_process_though_a_kernel_holds_the_gil(cli, jobs):
    children = (
        "[print(subprocess.Popen(['sleep', '90'], start_new_session=apart).pid, "
        "file=open('pids', 'a'), flush=True) for apart in (False, True)]"
    )
    parent = "print(os.getppid(), file=open('pids', 'a'), flush=True)"
    hang = "open('hung', 'w'); ctypes.PyDLL(None).sleep(90)"
    cli.write("k.py", KERNEL.replace("FAULT", f"{children}; {parent}; {hang}"))
    with subprocess.Popen(
        [sys.executable, "-m", "ampcheck", "run", cli.write("s.yaml", SPEC), "--jobs", jobs],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as process:
        wait_until(Path("hung").exists)
        process.kill()
    wait_until(lambda: not any(map(alive, pids())))
