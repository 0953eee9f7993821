"""However the work is split, the results are the same."""

import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import IN_FOREGROUND, ROOT, results_of, wait_until

from ampcheck._audit.plan import plan
from ampcheck._audit.run import gather, run
from ampcheck._audit.selection import Selection
from ampcheck._cli.collect import collect
from ampcheck._errors import InputError

SELECTION = [
    "sum",
    "max",
    "--backend",
    "numpy",
    "--place",
    "cpu",
    "--case",
    "rows*",
    "--case",
    "len*",
]
SPEC = "op: sum\ndtypes: [fp16]\nplaces: [cpu]\nkernel: k.py:kernel\ncases:\n" + "".join(
    f"  - {{name: c{n}, inputs: {{x: {{values: [{n}]}}}}}}\n" for n in range(12)
)


def kernel(cli, body):
    cli.write("k.py", f"import os, time\ndef kernel(x, **_):\n    {body}\n    return x.sum()\n")
    return cli.write("s.yaml", SPEC)


def logging(variable):
    return (
        f"print(os.environ.get({variable!r}), file=open('log', 'a'), flush=True); time.sleep(0.3)"
    )


def logged():
    return set(Path("log").read_text().split())


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_jobs_do_not_change_a_kernel_that_depends_on_its_threads(cli):
    args = ["run", "layer_norm", "--backend", "torch", "--place", "cpu", "--case", "bias_sum"]
    alone = cli(*args, "--jobs", 1)
    assert alone.document == cli(*args, "--jobs", 2).document
    row = "layer_norm/bias_sum/torch/cpu/bf16/grad:bias"
    threaded = cli(*args, "--threads", 2).rows[row]
    # Each thread's bf16 sum of ones stalls at 256.
    assert (alone.rows[row]["worst"]["got"], threaded["worst"]["got"]) == (256, 512)
    assert threaded["command"].endswith("--threads 2")


@pytest.mark.slow
def test_jobs_hold_kernels_to_one_thread_and_a_lone_kernel_has_all(cli, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    spec = kernel(cli, logging("OMP_NUM_THREADS"))
    for flags, seen in (([], "None"), (["--jobs", 2], "1"), (["--threads", 3], "3")):
        assert cli("run", spec, "--case", "c[01]", *flags).code == 0
        assert logged() == {seen}
        Path("log").unlink()


@pytest.mark.slow
def test_a_baseline_is_checked_with_the_threads_it_was_recorded_with(cli):
    spec = kernel(cli, logging("OMP_NUM_THREADS"))
    gate = ["report", spec, "--case", "c1", "--baseline", "b.yaml"]
    cli(*gate, "--update-baseline", "--threads", 3)
    Path("log").unlink()
    assert (cli(*gate).code, logged()) == (0, {"3"})


@pytest.mark.slow
def test_a_baseline_without_threads_leaves_them_to_the_library(cli):
    cli.write("b.yaml", "format: 1\nseed: 0\nfindings:\nmeasured:\nunsupported:\n")
    ran = cli("report", "mean", "--case", "ones", "--baseline", "b.yaml")
    assert (ran.code, ran.document["environment"]["threads"]) == (0, 0)


@pytest.mark.parametrize(("place", "seen"), [("cuda", {"4,7", "7,4"}), ("cuda:1", {"4,7"})])
@pytest.mark.slow
def test_jobs_spread_over_the_visible_gpus(cli, monkeypatch, place, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    spec = kernel(cli, logging("CUDA_VISIBLE_DEVICES"))
    cli("run", spec, "--jobs", 2, "--backend", "numpy", "--place", f"cpu,{place}")
    assert logged() == seen


@pytest.mark.parametrize(
    "make",
    [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, multiprocessing.get_context("spawn"))],
    ids=["threads", "processes"],
)
@pytest.mark.slow
def test_any_executor_of_the_standard_library_will_do(make):
    selection = Selection(["mean"], places=["cpu"], cases=["axes"])
    checks = plan(selection)
    with make(2) as executor:
        found = gather(selection, run(checks, executor)).results
    assert len(found) == 2 * len(checks) > 4
    assert found == results_of(checks)


@pytest.mark.slow
def test_a_lost_job_costs_one_check(cli):
    spec = kernel(cli, "x[0] == 11 and (os.kill(os.getppid(), 9), time.sleep(60))")
    ran = cli("run", spec, "--jobs", 2)
    errors = {key for key, (status, _) in ran.outcomes.items() if status == "error"}
    assert (ran.code, errors, len(ran.rows)) == (1, {"c11/out", "c11/grad:x"}, 24)


@pytest.mark.slow
def test_shards_add_up_to_the_whole_and_a_missing_one_is_named(cli):
    whole = cli("report", *SELECTION)
    for number in (1, 2, 3):
        cli("report", *SELECTION, "--shard", f"{number}/3", "--json", f"{number}.json")
    parts = [json.loads(Path(f"{n}.json").read_text())["results"] for n in (1, 2, 3)]
    assert sum(map(len, parts)) == len(whole.rows) > 3 * (max(map(len, parts)) - 3)
    merged = cli("report", "--from", "3.json", "--from", "1.json", "--from", "2.json")
    assert (merged.rows, merged.code, "lack" in merged.said) == (whole.rows, whole.code, False)
    assert "lack shard 2/3." in cli("report", "--from", "1.json", "--from", "3.json").said


@pytest.mark.slow
def test_a_missing_shard_is_never_green(cli):
    passing = ["mean", "--case", "axes", "--place", "cpu"]
    assert cli("report", *passing, "--shard", "1/2", "--json", "1.json").code == 0
    cli("report", *passing, "--shard", "2/2", "--dtype", "fp16", "--json", "other.json")
    ran = cli("report", "--from", "1.json", "--json", "again.json")
    assert (ran.code, cli("report", "--from", "again.json").code) == (3, 3)
    ran = cli("report", "--from", "1.json", "--from", "other.json", "--update-baseline")
    assert (ran.code, "with the same options" in ran.said) == (3, True)
    assert not Path("ampcheck-baseline.yaml").exists()


@pytest.mark.parametrize("other", [["--seed", 5], ["--threads", 2], ["--kernel", "k.py:twin"], []])
@pytest.mark.slow
def test_shards_of_different_runs_do_not_fit(cli, other):
    spec = kernel(cli, "pass")
    cli.write("k.py", Path("k.py").read_text() + "twin = kernel")
    cli("report", spec, "--shard", "1/2", "--json", "1.json")
    if not other:
        cli.write("s.yaml", SPEC.replace("[7]", "[8]"))
    cli("report", spec, "--shard", "2/2", "--json", "2.json", *other)
    assert cli("report", "--from", "1.json", "--from", "2.json").code == 3


@pytest.mark.slow
def test_a_shard_calls_no_entry_of_another_stale(cli):
    gate = ["report", "mean", "--backend", "numpy", "--dtype", "bf16", "--baseline", "b.yaml"]
    cli(*gate, "--update-baseline")
    before = Path("b.yaml").read_text()
    assert "0 stale" in cli(*gate, "--shard", "1/4", "--update-baseline").said
    assert Path("b.yaml").read_text() == before


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "1/0", "a/b", "-1/2"])
def test_a_bad_shard(cli, text):
    ran = cli("report", "mean", "--shard", text)
    assert (ran.code, "as in 1/4" in ran.said) == (2, True)


@pytest.mark.needs("distributed")
@pytest.mark.slow
def test_dask_gives_the_same_results_with_a_worker_killed(cli, cluster):
    address = ["--scheduler", cluster.scheduler_address]
    assert cli("run", *SELECTION, *address).document == cli("run", *SELECTION).document

    spec, victim = kernel(cli, logging("HOME")), cluster.workers[0].pid

    def kill():
        wait_until(lambda: Path("log").exists() and len(Path("log").read_text().split()) >= 4)
        os.kill(victim, signal.SIGKILL)

    (killer := threading.Thread(target=kill)).start()
    ran = cli("run", spec, *address)
    killer.join()
    assert cluster.workers[0].pid != victim
    assert (ran.code, ran.rows) == (0, cli("run", spec, "--jobs", 2).rows)


@pytest.mark.needs("distributed")
@pytest.mark.slow
def test_a_lost_scheduler_keeps_the_results_so_far(cli, cluster):
    spec = kernel(cli, logging("HOME"))
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "ampcheck",
            "run",
            spec,
            "--json",
            "r.json",
            "--scheduler",
            cluster.scheduler_address,
        ],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    # A check calls its kernel several times, and some must have ended.
    wait_until(lambda: Path("log").exists() and len(Path("log").read_text().split()) >= 20)
    cluster.close()
    _, said = process.communicate(timeout=100)
    saved = json.loads(Path("r.json").read_text())
    assert (process.returncode, "cut short" in said, saved["complete"]) == (2, True, False), said
    assert 0 < len(saved["results"]) < 24


@pytest.mark.needs("distributed")
@pytest.mark.slow
def test_an_interrupt_leaves_no_process_on_the_cluster(cli, cluster):
    import psutil

    spec = kernel(cli, logging("HOME"))
    process = subprocess.Popen(
        [
            sys.executable,
            "-c",
            IN_FOREGROUND,
            "run",
            spec,
            "--scheduler",
            cluster.scheduler_address,
        ],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
    )
    wait_until(Path("log").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert [psutil.Process(each.pid).children() for each in cluster.workers.values()] == [[], []]


LEAVING = """
import sys, time
from ampcheck._audit.cluster import DaskExecutor

with DaskExecutor(sys.argv[1]) as executor:
    for _ in range(1000):
        executor.submit(time.sleep, 100)
    time.sleep(0.3)
"""


@pytest.mark.needs("distributed")
@pytest.mark.slow
def test_a_run_that_leaves_many_tasks_waiting_exits_quietly(cluster):
    """With this many, some are still being dropped when Dask's client has closed."""
    command = [sys.executable, "-c", LEAVING, cluster.scheduler_address]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.needs("distributed")
@pytest.mark.parametrize("address", ["no address", "odd://a:1", "tcp://", "a:b", "::1", "a:99999"])
def test_a_malformed_address_starts_no_client(cli, monkeypatch, address):
    monkeypatch.setattr("distributed.Client", lambda *_, **__: pytest.fail("it was started"))
    ran = cli("run", "mean", "--scheduler", address)
    assert (ran.code, "--scheduler takes an address such as" in ran.said) == (2, True)


@pytest.mark.needs("distributed")
def test_no_scheduler(cli, monkeypatch):
    monkeypatch.setattr("ampcheck._audit.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as own:  # it does not listen
        own.bind(("127.0.0.1", 0))
        ran = cli("run", "mean", "--scheduler", f"tcp://127.0.0.1:{own.getsockname()[1]}")
    assert (ran.code, "no Dask scheduler answers" in ran.said) == (2, True)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "[dask]" in cli("run", "mean", "--scheduler", "tcp://127.0.0.1:1").said


def test_a_spec_that_differs_where_it_runs_is_refused(cli):
    spec = kernel(cli, "pass")
    task = pickle.dumps(plan(Selection([spec]))[0])
    cli.write("k.py", "def kernel(x, **_):\n    return 2 * x.sum()\n")
    with pytest.raises(InputError, match="same files at the same paths"):
        pickle.loads(task)


def test_a_check_keeps_the_places_it_was_planned_with():
    """`doctor` plans each backend's own places, which its selection does not name."""
    checks = plan(Selection(["mean"], dtypes=["fp16"], places=["cpu"], cases=["ones"]))
    found, _ = collect(Selection(), checks)
    assert {result.place for result in found.results} == {"cpu"}
