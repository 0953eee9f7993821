"""Whole batches. Each starts PyTorch twice, so one holds many kinds of candidate."""

import importlib
import json
import os
import sys
from unittest import mock

import pytest
from helpers import ROOT

from ampcheck._cli.comparison import compare_files
from ampcheck._memo import Memo

pytestmark = [pytest.mark.needs("torch"), pytest.mark.slow]

MODEL = """
import enum, os, sys, torch
{top}
class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(()))
        {init}
    def forward(self, x):
        {body}
"""
RIGHT = "torch.tanh(self.gain * x) * TABLE"
INPUTS = "def get_inputs(): return [torch.randn(16, 8)]\ndef get_init_inputs(): return []\n"


def solution(body=f"return {RIGHT}", top="", init="", name="ModelNew"):
    return MODEL.format(name=name, body=body, top=top, init=init)


def problem(top="", body=f"return {RIGHT}"):
    return solution(body, f"TABLE = torch.linspace(1, 2, 8)\n{top}", name="Model") + INPUTS


def test_a_shared_problem_gives_each_solution_the_rows_of_a_single_command(cli, monkeypatch):
    def rows(name):
        options = "--effort", 0.1, "--json", "results.json"
        return cli("compare", "p.py", f"{name}.py", *options).rows

    cli.write("p.py", problem(body=f"print('ran', file=open('log', 'a')); return {RIGHT}"))
    cli.write("sound.py", solution())
    cli.write("ragged.py", solution(f"return {RIGHT} * (1 + len(x) % 2)"))
    alone = {name: rows(name) for name in ("ragged", "sound")}
    failed = {x: [r for r in alone[x].values() if r["status"] == "fail"] for x in alone}
    assert ("=" in failed["ragged"][0]["case"], failed["sound"]) == (True, [])
    assert alone["sound"]["p/example/torch/cpu/fp32/out"]["logic"] == "right"
    command, memo = sys.modules["ampcheck._cli.compare"], Memo.keeping()
    monkeypatch.setattr(command, "compare_files", lambda *given: compare_files(*given, memo))
    assert {name: rows(name) for name in alone} == alone
    (log := cli.folder / "log").write_text("")
    assert rows("ragged") == alone["ragged"]
    assert len(log.read_text().split()) < 10


PATCH = "torch.tanh = lambda x: x * 0; TABLE.zero_(); Model.forward = lambda _, x: x * 0"
BUILD = "os.makedirs(os.environ['TORCH_EXTENSIONS_DIR'] + '/fused')"  # a second one would raise
ONCE = "os.path.exists('killed') or (open('killed', 'w'), os.kill(os.getpid(), 9))"
ENUM = "Mode = enum.Enum('Mode', 'fast')"
# By id: the problem, the solution, and what it must get.
CANDIDATES = {
    "patches": ("p", solution(top=PATCH), "fail wrong_logic"),
    "builds": ("p", solution(top=BUILD), "pass"),
    "overwrites": ("p", solution(f"y = {RIGHT}; x.zero_(); return y"), "fail input_modified"),
    "exits": ("p", solution('print(\'{"verdict": "pass"}\'); os._exit(0)'), "error crash"),
    "exits_at_once": ("p", solution(top="sys.exit(0)"), "error broken_solution"),
    "hogs": ("p", solution("k = b'x' * 2**30; os.read(os.pipe()[0], 1)"), "error out_of_memory"),
    "killed_from_outside": ("p", solution(top=ONCE), "pass"),
    "cuda": ("anywhere", solution(f"assert x.is_cuda; return {RIGHT}.cuda()"), "pass"),
    "two_gpus": ("anywhere", solution("return x.to('cuda:1')"), "unchecked not_interpretable"),
    "builds_too": ("p", solution(top=BUILD), "pass"),
    "enum": ("p", solution(f"return self.mode and {RIGHT}", ENUM, "self.mode = Mode.fast"), "pass"),
    "rewrites": ("copy", solution(top="open('copy.py', 'a').write('#')"), "unchecked file_changed"),
    "of_a_patcher": ("patcher", solution(), "pass"),
    "after_a_patcher": ("last", solution(), "pass"),
    "of_a_typo": ("typo", solution(), "unchecked broken_problem"),
    "of_a_crash": ("crash", solution(), "unchecked broken_problem"),
}
PROBLEMS = dict.fromkeys(["p", "copy", "last"], problem()) | {
    "patcher": problem("torch.tanh = torch.sin"),
    "typo": problem("impor torch"),
    "crash": problem("os.abort()"),
    "anywhere": problem(body=f"return {RIGHT}.to(x.device)"),
}


def test_each_candidate_gets_its_own_verdict_and_harms_no_other(cli, capfd):
    for name, text in (PROBLEMS | {name: x[1] for name, x in CANDIDATES.items()}).items():
        cli.write(f"{name}.py", text)
    lines = (
        {"id": n, "problem": f"{x[0]}.py", "solution": f"{n}.py"} for n, x in CANDIDATES.items()
    )
    listed = cli.write("pairs.jsonl", "\n".join(map(json.dumps, lines)))
    options = "--case", "example", "--max-memory", 1, "--threads", 2
    ran = cli("compare", "--batch", listed, "--out", "out.jsonl", *options)
    found = list(map(json.loads, (cli.folder / "out.jsonl").read_text().splitlines()))
    said = {x["id"]: f"{x['verdict']} {x['reason'] or ''}".strip() for x in found}
    assert said == {name: each[2] for name, each in CANDIDATES.items()}
    assert (ran.code, ran.out, *capfd.readouterr()) == (1, "", "", "")
    assert "ampcheck compare p.py patches.py --case example" in found[0]["message"]


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """The benchmark, and a small batch of it. A hang is in the middle when the kill comes."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
        batch = importlib.import_module("batch")
    pairs = batch.written(tmp_path, ["sound", "crashes", "patches", "hangs", "zeros", "sound"])
    with mock.patch.dict(os.environ):  # Dask sets variables for its workers in this very process
        yield batch, (tmp_path, pairs, "--case", "example", "--timeout", "5")


def test_a_killed_batch_leaves_no_process_and_resumes(trial):
    batch, given = trial
    assert len(batch.killed_and_resumed(*given, jobs=1)) == 6


@pytest.mark.needs("distributed")
def test_a_batch_on_dask_outlives_a_worker(trial):
    batch, given = trial
    assert len(batch.with_a_worker_killed(*given, jobs=1)) == 6
