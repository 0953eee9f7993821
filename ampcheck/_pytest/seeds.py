"""Seeds the tests that a baseline knows, so that `torch.randn` gives them the same example.

Findings depend on the values. Without this, they would change from run to run, and with the order
and the choice of the tests.
"""

import contextlib
import random
import sys
import zlib
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import pytest

from ampcheck._gate.record import Baseline
from ampcheck._hooks import after_import
from ampcheck._pytest.names import file_of, name_of, name_of_fixture
from ampcheck._results.calls import test_of


class SeedPlugin:
    def __init__(self, baseline: Baseline | None, updates: bool) -> None:
        """An update cannot know which tests will make calls, and so seeds them all."""
        self._tests = set(map(test_of, baseline.calls if baseline else ()))
        self._files, self._updates = set(map(file_of, self._tests)), updates
        self._test = ""  # that is running

    def _seeded(self, name: str, seed: int = 0) -> contextlib.AbstractContextManager[None]:
        is_known = self._updates or name in self._tests or name in self._files
        return _seeding(seed) if is_known else contextlib.nullcontext()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        with self._seeded(name := name_of(collector), zlib.crc32(name.encode())):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._test = name_of(item)
        with self._seeded(self._test):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        """A shared fixture has a seed of its own, whichever test comes first."""
        if fixturedef.scope == "function":
            return (yield)
        seed = zlib.crc32(name_of_fixture(fixturedef, request).encode())
        with self._seeded(file_of(self._test), seed):
            value = yield
        with self._seeded(self._test):
            return value


@contextlib.contextmanager
def _seeding(seed: int) -> Iterator[None]:
    """PyTorch gets the seed when it is imported, if that is later."""

    def in_pytorch() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(sys.modules["torch"].manual_seed(seed))

    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002  (the user's)
    with after_import("torch", in_pytorch):
        yield
