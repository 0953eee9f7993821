"""`ampcheck compare --batch`: what a candidate costs, and whether a batch survives being killed.

python benchmarks/batch.py cost [CANDIDATES]     beside `python -c "import torch"`
python benchmarks/batch.py trial [CANDIDATES]    killed midway, and resumed
python benchmarks/batch.py dask [CANDIDATES]     on a cluster on this machine, with a worker killed
python benchmarks/batch.py prepare               a later kernel of `prepare`, beside `compare`
"""

import contextlib
import copy
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

AMPCHECK = [sys.executable, "-m", "ampcheck", "compare"]
BATCH = [*AMPCHECK, "--batch", "pairs.jsonl", "--out", "verdicts.jsonl"]

MODEL = """
import os, sys, time, torch
class {name}(torch.nn.Module):
    def forward(self, x):
        {body}
"""
INPUTS = "def get_inputs(): return [torch.randn(4, 64)]\ndef get_init_inputs(): return []\n"
# By problem: its reference, and the same in other steps.
PROBLEMS = {
    "softmax": ("torch.softmax(x, 1)", "(e := (x - x.amax(1, True)).exp()) / e.sum(1, True)"),
    "swish": ("x * torch.sigmoid(x)", "torch.nn.functional.silu(x)"),
}
# By kind: how many of 100 candidates, the body, and the verdict that it must get.
KINDS = {
    "sound": (30, "return {}", "pass"),
    "scaled": (20, "return ({}) * 1.001", "fail"),
    "zeros": (15, "return x * 0", "fail"),
    "ragged": (5, "return ({}) * (1 if x.shape[1] % 8 == 0 else 2)", "fail"),
    "patches": (5, "torch.softmax = torch.sigmoid = lambda x, *_: x * 0; return x * 0", "fail"),
    "raises": (12, "return x.no_such_method()", "error"),
    "syntax": (4, "return (", "error"),
    "crashes": (4, "os.abort()", "error"),
    "exits": (4, "print('pass'); os._exit(0)", "error"),
    "hangs": (1, "time.sleep(1e6)", "error"),
}


def written(folder, kinds, problems=tuple(PROBLEMS)):
    """Writes a candidate of each of these kinds, and returns their pairs."""
    for name in problems:
        body = f"return {PROBLEMS[name][0]}"
        (folder / f"{name}.py").write_text(MODEL.format(name="Model", body=body) + INPUTS)
    pairs = []
    for number, kind in enumerate(kinds):
        problem = problems[number * len(problems) // len(kinds)]
        body = KINDS[kind][1].format(PROBLEMS[problem][1])
        (folder / f"s{number}.py").write_text(MODEL.format(name="ModelNew", body=body))
        pairs.append({"id": f"{number}-{kind}", "problem": f"{problem}.py"})
        pairs[-1]["solution"] = f"s{number}.py"
    (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in pairs))
    return pairs


def mixed(count):
    hundred = [kind for kind, (share, *_) in KINDS.items() for _ in range(share)]
    return [hundred[number * 37 % 100] for number in range(count)]


def verdicts_in(folder):
    path = folder / "verdicts.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def started(folder, *options):
    return psutil.Popen([*BATCH, *options], cwd=folder)


def wait_for(process, folder, count):
    """Returns once the batch has written so many verdicts."""
    path = folder / "verdicts.jsonl"
    while not (path.exists() and path.read_bytes().count(b"\n") >= count):
        assert process.poll() is None, "the batch has ended too soon"
        time.sleep(0.05)


def kill(process):
    """Kills that process alone, and sees to it that all its descendants end."""
    family = [process, *process.children(recursive=True)]
    process.kill()
    for _ in range(600):
        if not (family := list(filter(is_alive, family))):
            return
        time.sleep(0.1)
    raise AssertionError(f"left behind: {family}")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def require_verdicts(folder, pairs):
    """Each id has exactly one, which is that of its kind."""
    found = verdicts_in(folder)
    assert Counter(each["id"] for each in found) == Counter(each["id"] for each in pairs)
    wrong = [each for each in found if each["verdict"] != KINDS[each["id"].split("-")[1]][2]]
    assert not wrong, wrong
    return found


def require_as_alone(folder, verdicts, *options):
    """Each has the exit code, the worst status and a reason of a single command's results."""
    for each in verdicts:
        words = [*AMPCHECK, each["problem"], each["solution"], *options, "--json", "-"]
        ran = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
        if each["reason"] == "broken_solution":
            assert (ran.returncode, ran.stderr.strip()) == (2, each["message"])
            continue
        rows = json.loads(ran.stdout)["results"]
        worst = next(x for x in ("error", "fail", "warn", "pass") if x in statuses(rows))
        assert (each["verdict"], ran.returncode) == (worst, int(worst in ("error", "fail")))
        assert each["reason"] in {row["reason"] for row in rows if row["status"] == worst}


def statuses(rows):
    return {row["status"] for row in rows}


def killed_and_resumed(folder, pairs, *options, jobs=2):
    first = started(folder, "--jobs", str(jobs), *options)
    wait_for(first, folder, len(pairs) // 2)
    kill(first)
    first.wait()
    before = verdicts_in(folder)
    assert len(before) < len(pairs)
    assert started(folder, "--jobs", str(jobs), *options).wait() == 1
    found = require_verdicts(folder, pairs)
    assert found[: len(before)] == before
    return found


def with_a_worker_killed(folder, pairs, *options, jobs=2):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=jobs, threads_per_worker=1, **local) as cluster:
        process = started(folder, "--scheduler", cluster.scheduler_address, *options)
        wait_for(process, folder, len(pairs) // 2)
        assert len(verdicts_in(folder)) < len(pairs)
        kill(psutil.Process(cluster.workers[0].pid))
        assert process.wait() == 1
    return require_verdicts(folder, pairs)


def trial(folder, count, run):
    pairs, options, start = written(folder, mixed(count)), ("--timeout", "10"), time.monotonic()
    found = run(folder, pairs, *options)
    print(f"{len(found)} ids, each with one verdict, in {time.monotonic() - start:.0f} s:")
    print(dict(Counter(f"{each['verdict']} {each['reason'] or ''}".strip() for each in found)))
    sample = {each["id"].split("-")[1]: each for each in found}.values()
    require_as_alone(folder, sample, *options)
    print(f"{len(sample)} of them, one of each kind, agree with single commands.")


def cpu_of_children():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_of(command, folder):
    before = cpu_of_children()
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return cpu_of_children() - before


def cpu_of_family(process):
    """Of the process and of its descendants, also of those that have ended."""
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def cost(folder, count):
    """A last candidate hangs, so that all the processes are there to be asked for their time."""
    imports, rows = [], {}
    for kind in ("sound", "scaled"):
        (folder / "verdicts.jsonl").unlink(missing_ok=True)
        written(folder, [kind] * (count + 1) + ["hangs"], ["softmax"])
        imports += [cpu_of([sys.executable, "-c", "import torch"], folder) for _ in range(2)]
        rows[f"{kind}, a single command"] = cpu_of([*AMPCHECK, "softmax.py", "s0.py"], folder)
        process = started(folder)
        wait_for(process, folder, 1)
        rows[f"{kind}, the first of a batch"] = first = cpu_of_family(process)
        wait_for(process, folder, count + 1)
        rows[f"{kind}, each further one"] = (cpu_of_family(process) - first) / count
        kill(process)
        process.wait()
        assert {each["verdict"] for each in verdicts_in(folder)} == {KINDS[kind][2]}
    baseline = statistics.median(imports)
    for name, seconds in ({'python -c "import torch"': baseline} | rows).items():
        print(f"{name:32} {seconds:6.2f} CPU-seconds {seconds / baseline:6.2f}")


def prepared():
    """With the search, the exact run and gradients. The kernel is a copy of the reference."""
    import torch

    import ampcheck

    def seconds(function, *args):
        start = time.process_time()
        function(*args)
        return time.process_time() - start

    torch.manual_seed(0)
    nn = torch.nn
    examples = {
        "softmax": (nn.Softmax(1), torch.randn(4, 64)),
        "two layers": (
            nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 32)),
            torch.randn(32, 128),
        ),
    }
    for name, (model, x) in examples.items():
        judge = ampcheck.prepare(model, [x.requires_grad_()])
        judge(copy.deepcopy(model))
        alone = seconds(ampcheck.compare, copy.deepcopy(model), model, [x])
        later = seconds(judge, copy.deepcopy(model))
        print(f"{name:12} compare {alone:5.2f} s, prepared {later:5.2f} s: {later / alone:.2f}")


if __name__ == "__main__":
    what, *number = sys.argv[1:] or ["cost"]
    with tempfile.TemporaryDirectory() as name:
        if what == "cost":
            cost(Path(name), int(*number or [20]))
        elif what == "prepare":
            prepared()
        else:
            run = {"trial": killed_and_resumed, "dask": with_a_worker_killed}[what]
            trial(Path(name), int(*number or [1000]), run)
