import importlib.util
import os

import pytest

# These tests import PyTorch at the top. In CI a missing one must fail, and not skip them.
if not (importlib.util.find_spec("torch") or os.environ.get("AMPCHECK_TEST_EVERYTHING")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
