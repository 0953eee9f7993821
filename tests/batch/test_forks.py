"""Processes that are forked from a template, and those that are spawned where nothing forks."""

import functools
import importlib
import os
import signal
import time

import psutil
import pytest
from helpers import wait_until

from ampcheck._worker import forks
from ampcheck._worker.process import Limits, Lost, Process, Starter

only_forks = pytest.mark.skipif(not forks.CAN_FORK, reason="this platform does not fork")


@pytest.fixture(params=[pytest.param(True, marks=only_forks), False], ids=["forks", "spawns"])
def starter(request, monkeypatch):
    monkeypatch.setattr(forks, "CAN_FORK", request.param)
    warm_up = functools.partial(importlib.import_module, "wave")
    found = forks.starter_for({}, warm_up, Limits(2**28, 600))
    yield found
    found.close()


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_each_way_to_end_costs_one_call(starter):
    process = Process({}, starter=starter)
    endings = {
        "os._exit(0)": "with exit status 0",
        "os.abort()": "of signal 6",
        "kept = b'x' * 2**29; time.sleep(600)": "It took over 0.25 GiB",
    }
    for code, said in endings.items():
        with pytest.raises(Lost) as lost:
            process.call(exec, f"import os, time; {code}")
        assert said in lost.value.verdict.detail
    child = process.call(eval, "__import__('subprocess').Popen(['sleep', '600']).pid")
    with pytest.raises(Lost, match="timeout"):
        process.call(time.sleep, 600, timeout=0.01)
    wait_until(lambda: is_gone(child))
    process.close()


@pytest.mark.slow
def test_a_call_may_take_longer_while_it_waits_for_a_process():
    process = Process({}, starter=(starter := Starter()))
    process.call(os.getpid)
    starter.limits = Limits(2**40, 2)
    assert process.call(os.system, "sleep 2.5") == 0
    starter.limits = Limits(2**40, 0.2)
    with pytest.raises(Lost) as lost:
        process.call(time.sleep, 600, timeout=300)
    assert "No answer within 0.2 s" in lost.value.verdict.detail


@only_forks
@pytest.mark.parametrize("starter", [True], indirect=True)
def test_a_fork_is_warm_and_new_and_outlives_no_one(starter, monkeypatch):
    process, is_warm = Process({}, starter=starter), "'wave' in __import__('sys').modules"
    process.call(exec, "import sys; del sys.modules['wave']")
    process.kill()
    monkeypatch.setenv("LATER", "1")
    assert (process.call(eval, is_warm), process.call(os.getenv, "LATER")) == (True, "1")

    pid, template = process.call(os.getpid), process.call(os.getppid)
    os.kill(template, signal.SIGKILL)
    process.kill()
    wait_until(lambda: is_gone(pid))
    for expected in (False, True):  # one is spawned while a new template starts
        assert process.call(eval, is_warm) is expected
        process.kill()

    other = Process({"OMP_NUM_THREADS": "3"}, starter=starter)
    assert (other.call(eval, is_warm), other.call(os.getenv, "OMP_NUM_THREADS")) == (False, "3")
    other.close()
