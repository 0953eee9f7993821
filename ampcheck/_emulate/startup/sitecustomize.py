"""Python imports this as it starts, since `ampcheck emulate` puts this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]  # noqa: PTH120

# A child may be another Python, which has no ampcheck and so no device.
if importlib.util.find_spec("ampcheck"):
    from ampcheck._emulate import start

    start()

# This file hides the installation's own of the same name.
if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules[__name__])
