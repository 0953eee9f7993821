import importlib.util
import os

# These tests import PyTorch at the top. In CI a missing one must fail,
if not (importlib.util.find_spec("torch") or os.environ.get("AMPCHECK_TEST_EVERYTHING")):
    collect_ignore_glob = ["test_*.py"]
