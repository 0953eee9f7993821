import importlib.util
import os

# These tests import PyTorch at the top. In CI a missing one must fail, and not skip them.
if not (importlib.util.find_spec("torch") or os.environ.get("AMPCHECK_TEST_EVERYTHING")):
    collect_ignore = ["test_compare.py", "test_variations.py", "test_worked_examples.py"]
