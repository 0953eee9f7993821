import importlib.util
import os
from pathlib import Path

# These tests import PyTorch at the top. In CI a missing one must fail, and not skip them.
if not (importlib.util.find_spec("torch") or os.environ.get("AMPCHECK_TEST_EVERYTHING")):
    collect_ignore = [each.name for each in Path(__file__).parent.glob("test_*.py")]
