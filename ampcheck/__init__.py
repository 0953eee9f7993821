"""Audit fp16 and bf16 tensor kernels against derived error budgets.

The public Python surface is `__version__` and `ampcheck.backend`. Every module whose name starts
with an underscore is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
