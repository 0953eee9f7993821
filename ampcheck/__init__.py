"""Audit fp16, bf16 and fp8 tensor kernels against derived error budgets.

The public Python surface is `__all__` and the module `ampcheck.backend`. Every module whose name
starts with an underscore is private and may change in any release.

Under `ampcheck emulate` it is imported before pytest, which need not warn: PYTEST_DONT_REWRITE
"""

from ampcheck._api import assert_accurate, check, compare, explain, prepare
from ampcheck._api.layers import compare_layers, isolate, record
from ampcheck._api.types import AuditError, AuditWarning, Row
from ampcheck._rounded import rounded
from ampcheck._version import __version__

__all__ = [
    "AuditError",
    "AuditWarning",
    "Row",
    "__version__",
    "assert_accurate",
    "check",
    "compare",
    "compare_layers",
    "explain",
    "isolate",
    "prepare",
    "record",
    "rounded",
]
