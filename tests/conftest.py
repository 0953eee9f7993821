import functools
import importlib.util
import os
import shutil
from importlib.metadata import version
from unittest import mock

import pytest
from forking import forked_workers
from helpers import Cli
from hypothesis import settings

from ampcheck._emulation import is_emulating
from ampcheck._spec import load
from ampcheck._spec.find import is_bundled

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

VERSIONS = {
    "numpy": ("numpy", "2.4."),
    "torch": ("torch", "2.13."),
    "jax": ("jax", "0.10."),
    "paddle": ("paddlepaddle", "3.3."),
    "onnxruntime": ("onnxruntime", "1.32."),
    "torchao": ("torchao", "0.18."),
}


def pytest_collection_modifyitems(items):
    """One that started late would leave the other cores idle at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for module in marker.args:
            if importlib.util.find_spec(module) is None:
                # CI installs them all, so there a missing one is a broken set-up and no skip.
                stop = pytest.fail if os.environ.get("AMPCHECK_TEST_EVERYTHING") else pytest.skip
                stop(f"{module} is not installed")
    if (gpu := item.get_closest_marker("gpu")) and is_emulating():
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if others := {*gpu.args, parameters.get("name")} & {"cupy", "jax", "paddle", "onnxruntime"}:
            pytest.skip(f"{others.pop()} needs a real GPU")
    elif gpu:
        from ampcheck._backends.cuda import open_cupy
        from ampcheck.backend import Unavailable

        try:
            open_cupy(0)
        except Unavailable as why:
            pytest.skip(f"needs a GPU: {why.reason}")


@pytest.fixture(scope="session", autouse=hasattr(os, "pidfd_open"))
def _quick_workers():
    with forked_workers():
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_triton_cache(tmp_path_factory):
    """Hundreds of kernels are written to files that last for one test."""
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))):
        yield


@pytest.fixture(autouse=True)
def _same_environment():
    """Libraries set variables as they load, and each new environment would need new templates."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


@pytest.fixture
def quick_xla(monkeypatch):
    """JAX compiles each op for each shape. This takes two fifths of the time, for slower code."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture(scope="session", autouse=True)
def _bundled_specs_load_once():
    """No test changes them, and dozens ask for all of them."""
    anew, once = load.load_spec, functools.cache(load.load_spec)

    def load_spec(path, *limit):
        return (once if is_bundled(path) else anew)(path, *limit)

    with mock.patch.object(load, "load_spec", load_spec):
        yield


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    return Cli(tmp_path)


@pytest.fixture
def in_this_process(monkeypatch):
    """Lets a test break the worker's side too, and spares it the start of a process."""
    from ampcheck._worker import client

    def worker(backend, threads, timeout, isolated):
        return real(backend, threads, timeout, False)

    real = client.Worker
    monkeypatch.setattr(client, "Worker", worker)


@pytest.fixture
def shared_references(monkeypatch):
    """For a test that audits several kernels on the same cases. A reference keeps its runs."""
    from ampcheck._audit.references import reference_for

    known = {}

    def once(check):
        if (key := (check.case_digest, check.key, check.selection.seed)) not in known:
            known[key] = reference_for(check)
        return known[key]

    monkeypatch.setattr("ampcheck._audit.check.reference_for", once)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in VERSIONS])
def backend(request):
    """Each library, in the version whose faults the tests know."""
    package, series = VERSIONS[request.param]
    if not version(package).startswith(series):
        pytest.skip(f"the faults are those of {package} {series}x")
    return request.param


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        stop = pytest.fail if os.environ.get("AMPCHECK_TEST_EVERYTHING") else pytest.skip
        stop("chromium is not on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        opened, trouble = browser.new_page(offline=True), []
        opened.on("pageerror", lambda error: trouble.append(error))
        opened.on("request", lambda sent: sent.url.startswith("file:") or trouble.append(sent.url))
        yield opened
        browser.close()
    assert trouble == []
