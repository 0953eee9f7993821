import importlib
import json
import multiprocessing
import signal
import sys
import tempfile
import textwrap
from dataclasses import dataclass

import pytest

from ampcheck._cli import main

PRELUDE = """\
import os, signal, subprocess, sys, threading, multiprocessing, torch
x = torch.linspace(-2, 3, 12).half()
def overflow():
    return ((x * 300).square() + 1).rsqrt()  # it ends finite
"""
OUTPUTS = {"ranges": ["--json", "r.json"], "capture": ["--out", "found", "--overwrite"]}
SUMMARIES = {"ranges": "r.json", "capture": "found/captured.json"}


@dataclass
class Ended:
    code: int
    said: str
    summary: dict | None


@pytest.fixture(params=OUTPUTS)
def command(request):
    return request.param


@pytest.fixture
def watch(cli, capfd, tmp_path_factory):
    """Runs a command on a script in a process of its own, forked to spare it the imports."""
    if sys.platform != "linux":
        pytest.skip("forks a process that has imported PyTorch")
    for name in ("_capture.recorder", "_capture.session", "_ranges.watch", "_script.lookout"):
        importlib.import_module(f"ampcheck.{name}")
    scratch = tmp_path_factory.mktemp("scratch")

    def run(command, *parts, options=()):
        script = cli.write("s.py", PRELUDE + "\n".join(map(textwrap.dedent, parts)))

        def child():
            sys.modules["torch"].set_num_threads(1)  # the parent's threads are gone
            signal.signal(signal.SIGINT, signal.default_int_handler)  # even in a background job
            tempfile.tempdir = str(scratch)  # a killed command leaves its folder behind
            main([command, script, *OUTPUTS[command], *options])

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(120)
        process.kill()
        saved = cli.folder / SUMMARIES[command]
        summary = json.loads(saved.read_text()) if saved.exists() else None
        return Ended(process.exitcode, " ".join(capfd.readouterr().err.split()), summary)

    return run
